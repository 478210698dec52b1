"""The result of verifying a record, an hour, a supplement or a batch."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

from sledger.protocol.units import hour_name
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
    # Zero for a whole batch, which can hold many hours.
    hour_start: int = 0
    # Set for a supplement and for a whole batch, and for nothing else.
    batch: int | None = None
    checks: tuple[Check, ...]
    arithmetic: str
    # For a single record or supplement.
    machine_id: str | None = None
    verdict: Verdict | None = None
    calldata: str | None = None
    # For a supplement that the contract accepts: the arithmetic of its original, and of the two together.
    original: str | None = None
    together: str | None = None
    # An hour's.
    records: tuple["Report", ...] = ()
    # A batch's, or the one that was found for a record.
    supplements: tuple["Report", ...] = ()

    @property
    def kind(self) -> Literal["record", "hour", "supplement", "batch"]:
        if self.batch is None:
            return "record" if self.machine_id else "hour"
        return "supplement" if self.machine_id else "batch"

    @property
    def entry(self) -> str | None:
        """What a record's or a supplement's files are called."""
        return (
            f"{self.machine_id}@{hour_name(self.hour_start)}"
            if self.kind == "supplement"
            else self.machine_id
        )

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
