"""Photos of a machine or its seal, published as one IPFS folder."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from sledger.bundles.copies import Limits
from sledger.bundles.kubo import Kubo
from sledger.errors import InputError
from sledger.system.files import MIB, read_bytes

_LIMITS = Limits(files=100, file_bytes=64 * MIB)


def publish_photos(photos: Sequence[Path], kubo: Kubo) -> bytes:
    """The digest in the folder's CID."""
    if len(photos) > _LIMITS.files:
        raise InputError(f"{len(photos)} photos are over the limit of {_LIMITS.files}. Log them in parts.")
    with tempfile.TemporaryDirectory() as folder:
        for photo in photos:
            content = read_bytes(photo, _LIMITS.file_bytes)
            copy = Path(folder, photo.name.lstrip("."))
            if copy.exists():
                raise InputError(f"{photo}: another photo has the same name. Rename one.")
            copy.write_bytes(content)
        return kubo.publish(Path(folder), _LIMITS)
