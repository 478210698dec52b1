"""Recognises an hour that the database has forgotten, as after restoring a backup, by its bundle on disk."""

from pathlib import Path

from sledger.bundles.cids import folder_cid
from sledger.bundles.layout import (
    HOUR_FILE,
    MAX_FILE_BYTES,
    Hour,
    HourFile,
    hour_folder,
    samples_file,
)
from sledger.custodian.store import Store
from sledger.protocol.billing import Evidence, build_record
from sledger.protocol.codec import decode
from sledger.protocol.listings import Summary
from sledger.protocol.records import Record, SignedRecord
from sledger.protocol.signing import Domain
from sledger.system.files import read_bytes, read_json


def recover_hour(
    store: Store, bundles: Path, domain: Domain, site: str, hour_start: int, posted: Summary
) -> bool:
    """Only the custodian writes its bundles, so one that matches the post in full is its own work."""
    folder = hour_folder(bundles, site, hour_start)
    if not folder.is_dir() or folder_cid(folder) != posted.cid:
        return False
    if read_json(HourFile, folder / HOUR_FILE) != Hour(site, hour_start).cover(domain, posted):
        return False

    def content(path: Path) -> tuple[Record, Evidence]:
        signed, samples = decode(SignedRecord, read_bytes(path), str(path)), folder / samples_file(path.stem)
        evidence = decode(Evidence, read_bytes(samples, MAX_FILE_BYTES), str(samples))
        return build_record(evidence, site, signed.prev_hash), evidence

    # The next hour's `prevHash` needs these records.
    if not store.is_frozen(hour_start):
        store.freeze(hour_start, (content(path) for path in folder.glob("*.json") if path.name != HOUR_FILE))
    store.remember_summary(hour_start, posted)
    return True
