"""A folder's CID."""

from pathlib import Path

from aleph_cid import hash_folder

from sledger.errors import InputError
from sledger.protocol.fields import parse_cid


def folder_cid(folder: Path) -> bytes:
    """Equals `ipfs add -r --cid-version 1` for a folder with no hidden file and no empty subfolder."""
    try:
        return parse_cid(hash_folder(folder, cid_version=1))
    except ValueError:
        raise InputError(
            "A file in the bundle has a name that is not UTF-8, so its CID cannot be checked."
        ) from None
