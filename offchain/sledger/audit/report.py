"""The result of verifying a record or an hour."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from sledger.protocol.verdicts import Verdict


class Status(StrEnum):
    PASSED = "passed"
    # Passed, with something that a reader should know.
    WARNING = "warning"
    FAILED = "failed"
    # Needed, and could not be made.
    UNKNOWN = "unknown"
    # Not reached after a failure, or an extra check whose files were not at hand.
    SKIPPED = "skipped"


class Outcome(StrEnum):
    VALID = "valid"
    INVALID = "invalid"
    UNKNOWN = "could not check"


class Check(NamedTuple):
    name: str
    status: Status
    detail: str


def judge(name: str, passed: bool, if_passed: str, if_failed: str) -> Check:
    return Check(name, Status.PASSED, if_passed) if passed else Check(name, Status.FAILED, if_failed)


@dataclass(frozen=True, kw_only=True)
class Report:
    site: str
    hour_start: int
    checks: tuple[Check, ...]
    arithmetic: str
    # The rest is for a single record. `records` is for an hour.
    machine_id: str | None = None
    verdict: Verdict | None = None
    calldata: str | None = None
    records: tuple["Report", ...] = ()

    @property
    def outcome(self) -> Outcome:
        statuses = {check.status for check in self.checks}
        if Status.FAILED in statuses:
            return Outcome.INVALID
        return Outcome.UNKNOWN if Status.UNKNOWN in statuses else Outcome.VALID

    @property
    def valid(self) -> bool:
        return self.outcome is Outcome.VALID

    def __bool__(self) -> bool:
        """So that `if verifier.record(path):` cannot pass a bad record."""
        return self.valid
