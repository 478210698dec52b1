"""Who holds which GPU, by a file that a scheduler writes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from sledger.errors import InputError, UnreachableError
from sledger.holders import AccountSource, Host
from sledger.protocol.fields import json_object
from sledger.system.config import RelativePath
from sledger.system.files import read_json, reporting


@json_object
@dataclass(frozen=True)
class _HoldersFile:
    version: Literal[1]
    holders: dict[str, str | None]


class FileSource(AccountSource):
    file: RelativePath
    #: If the file is older than this, the meter takes no sample, so billing stops if the scheduler dies.
    max_age_seconds: int = Field(default=180, ge=1, strict=True)

    def accounts(self, host: Host) -> Callable[[float], Mapping[str, str]]:
        return lambda now: read_holders(self.file, now, self.max_age_seconds)


def read_holders(path: Path, now: float, max_age: int) -> dict[str, str]:
    """The account that holds each GPU, by lower-case UUID. A GPU that is left out, null or "" is free."""
    with reporting(path, "read"):
        age = now - path.stat().st_mtime
    if abs(age) > max_age:
        raise UnreachableError(
            f"{path}: it was last written {age:.0f} s ago, and the limit is {max_age} s. "
            "Have the scheduler rewrite or touch it every minute."
        )
    listed = read_json(_HoldersFile, path).holders
    accounts = {uuid.strip().lower(): (account or "").strip() for uuid, account in listed.items()}
    if len(accounts) != len(listed):
        raise InputError(f"{path}: holders: one GPU is listed in two spellings; keep one")
    return {uuid: account for uuid, account in accounts.items() if account}
