"""A folder's CID."""

from pathlib import Path

from aleph_cid import hash_folder

from sledger.protocol.cids import parse_cid


def folder_cid(folder: Path) -> bytes:
    """Equals `ipfs add -r --cid-version 1` for a folder with no hidden file and no empty subfolder."""
    return parse_cid(hash_folder(folder, cid_version=1))
