"""The allocation database, as the commands and Python use it."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Self

from sqlalchemy import Connection

from sledger.allocations import closing, history, metering, queries, schema
from sledger.allocations.closing import ACCEPTED, DECLINED, MANUAL, Adjustment, PeriodStatus, Subject
from sledger.allocations.database import Database
from sledger.allocations.facts import (
    FOR_EVER,
    RESERVED,
    SECOND,
    UNITS,
    WHOLE,
    Fact,
    Kind,
    format_time,
    profile_named,
    rounded,
    unit_of,
)
from sledger.allocations.metering import Metered
from sledger.allocations.periods import (
    LENGTHS,
    Period,
    closed_periods,
    find_period,
    parse_zone,
    read_calendar,
)
from sledger.allocations.queries import Explanation, Query, When, checked_text, instant
from sledger.allocations.readers.files import Reader, Reading
from sledger.allocations.rows import columns_for, encode, read_rows
from sledger.errors import InputError
from sledger.system.typed import parse_fixed

_MAX_REASON = 2000
_EVERYTHING, _AS_IT_IS = Query(), Reading()


class Imported(NamedTuple):
    """`unlisted_pods` are still counted, though a listing that was imported lacks them."""

    read: int
    new: int
    waiting: int
    closed_periods: list[str]
    ignored_columns: list[str]
    unlisted_pods: int
    read_as_windows_1252: list[str]


class Allocations:
    """Each method is one transaction, but for `run`. Bad input raises `sledger.errors.InputError`."""

    def __init__(self, db: str | Path, *, create: bool = True) -> None:
        """`db` is an SQLite file or a URL."""
        self.database = Database.open(str(db), create=create)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def configure(self, *, timezone: str | None = None, period: str | None = None) -> tuple[str, str]:
        """Sets those that are given, until the first period is closed. Gives both."""
        if period not in (None, *LENGTHS):
            raise InputError(f"A period is one of {', '.join(LENGTHS)}.")
        with self.database.writing() as db:
            old = read_calendar(db)
            new = parse_zone(timezone).key if timezone else old.zone.key, period or old.length
            if new != (old.zone.key, old.length):
                if closed_periods(db):
                    raise InputError(
                        f"A period is closed, so they stay {old.length}s in {old.zone}. "
                        "Start another allocation database."
                    )
                db.execute(schema.about.update().values(timezone=new[0], period=new[1]))
                metering.mark_unfinished(db, [(0, FOR_EVER)])
        return new

    def import_files(
        self, *paths: str | Path, reading: Reading = _AS_IT_IS, end_unlisted: When | None = None
    ) -> Imported:
        """All of them or none. `end_unlisted` is when the pods that their listings lack ended."""
        reader = Reader(reading)
        sources = (
            (str(path).encode(errors="replace").decode(), reader.of_file(Path(path))) for path in paths
        )
        return self._import(reader, sources, end_unlisted)

    def add(
        self, records: Iterable[Mapping[str, object]], *, source: str = "Python", reading: Reading = _AS_IT_IS
    ) -> Imported:
        """The same, of objects such as the lines of an NDJSON file."""
        reader = Reader(reading)
        return self._import(
            reader, [(checked_text(source, "source"), reader.of_objects(records, source))], None
        )

    def run(self, until: When | None = None, *, recompute: str | None = None) -> Metered:
        """Meters all that is due, by default up to now. `recompute` names an open period to meter anew."""
        with self.database.writing() as db:
            end = _now() if until is None else instant(db, until, "until")
            if end > _now():
                raise InputError(f"{format_time(end)} has not come. Only the past is metered.")
            if recompute:
                period = find_period(db, recompute)
                if period.name in closed_periods(db):
                    raise InputError(
                        f"{period.name} is closed for good. See `sledger allocations adjust --help`."
                    )
                metering.mark_unfinished(db, [(period.since, period.until)])
        return metering.run(self.database, end)

    def rows(
        self, query: Query = _EVERYTHING, group_by: Sequence[str] | None = None
    ) -> Iterator[dict[str, str | Decimal]]:
        columns = columns_for(group_by)
        with self.database.snapshot() as db:
            yield from (
                dict(zip(columns, row, strict=True)) for row in read_rows(db, query.resolve(db), columns)
            )

    def export(
        self, form: str = "csv", query: Query = _EVERYTHING, group_by: Sequence[str] | None = None
    ) -> Generator[bytes, None, None]:
        """`form` is csv, json or ndjson."""
        columns = columns_for(group_by)
        with self.database.snapshot() as db:
            yield from encode(form, columns, read_rows(db, query.resolve(db), columns))

    def unfinished_from(self, query: Query = _EVERYTHING) -> str | None:
        """From when its rows wait for `run`. Time after the last run counts only if the query has an end."""
        with self.database.snapshot() as db:
            selection, last_run = query.resolve(db), metering.metered_until(db)
            finished = metering.finished_until(db, selection.since)
        end = selection.until if selection.until != FOR_EVER or not last_run else last_run
        return format_time(max(finished, selection.since, 0)) if finished < end else None

    def explain(self, query: Query) -> Explanation:
        with self.database.snapshot() as db:
            return queries.explain(db, query.resolve(db))

    def periods(self) -> list[PeriodStatus]:
        with self.database.snapshot() as db:
            return closing.list_periods(db)

    def close_period(self, period: str) -> PeriodStatus:
        with self.database.writing() as db:
            return closing.close(db, find_period(db, period), _now())

    def verify(self, period: str) -> bool:
        """Whether a closed period's rows still give its digest."""
        with self.database.snapshot() as db:
            frozen = _closed(db, period)
            return closing.digest_of(db, frozen)[1] == closing.status_of(db, frozen).digest

    def proposals(self, period: str | None = None, tenant: str | None = None) -> list[Adjustment]:
        """What late events would change in closed periods."""
        with self.database.snapshot() as db:
            return [
                Adjustment(None, *subject, rounded(quantity), "proposed")
                for each in ([_closed(db, period)] if period else closed_periods(db).values())
                for subject, quantity in closing.proposals(
                    db, each, _optional(tenant, "tenant"), None
                ).items()
            ]

    def decide(
        self,
        period: str,
        *,
        accept: bool,
        author: str,
        reason: str,
        tenant: str | None = None,
        resource_id: str | None = None,
    ) -> list[Adjustment]:
        """Accepts or declines a period's proposals, or those of one tenant or resource."""
        with self.database.writing() as db:
            proposed = closing.proposals(
                db, _closed(db, period), _optional(tenant, "tenant"), _optional(resource_id, "resource")
            )
            if not proposed:
                raise InputError("Nothing like that is proposed. See `sledger allocations adjust list`.")
            return closing.record(
                db, proposed, ACCEPTED if accept else DECLINED, *_signed(author, reason), _now()
            )

    def adjust(
        self,
        period: str,
        tenant: str,
        meter: str,
        quantity: Decimal | int | str,
        *,
        author: str,
        reason: str,
        profile: str = "",
        resource_id: str = "",
    ) -> Adjustment:
        """Corrects a reservation by an amount that no event gives."""
        amount = _signed_amount(str(quantity).strip())
        if meter not in UNITS or (profile and meter != "gpu"):
            raise InputError(f"Give a meter of {', '.join(UNITS)}, and a profile only for gpu.")
        profile = profile_named(checked_text(profile or WHOLE, "profile")) if meter == "gpu" else ""
        who = checked_text(tenant, "tenant"), resource_id and checked_text(resource_id, "resource")
        with self.database.writing() as db:
            subject = Subject(
                _closed(db, period).name, *who, meter, profile, unit_of(meter, profile), RESERVED
            )
            return closing.record(db, {subject: amount}, MANUAL, *_signed(author, reason), _now())[0]

    def adjustments(self, period: str | None = None, tenant: str | None = None) -> list[Adjustment]:
        """Those that were made, and the proposals that were declined."""
        with self.database.snapshot() as db:
            wanted = {
                "period": period and find_period(db, period).name,
                "tenant": _optional(tenant, "tenant"),
            }
            conditions = (schema.adjustments.c[name] == value for name, value in wanted.items() if value)
            return closing.read_adjustments(db, *conditions)

    def export_adjustments(
        self, form: str = "csv", period: str | None = None, tenant: str | None = None
    ) -> Generator[bytes, None, None]:
        """Without the declined ones, which change nothing."""
        yield from encode(
            form,
            Adjustment._fields,
            (each for each in self.adjustments(period, tenant) if each.decision != DECLINED),
        )

    def _import(
        self, reader: Reader, sources: Iterable[tuple[str, Iterable[Fact]]], end_unlisted: When | None
    ) -> Imported:
        with self.database.writing() as db:
            added = history.add(db, sources, _now())
            unlisted = [] if reader.listed_pods is None else history.running_pods(db, reader.listed_pods)
            if end_unlisted is not None:
                if reader.listed_pods is None:
                    raise history.refusal(["--end-unlisted needs a listing of pods."])
                end = instant(db, end_unlisted, "--end-unlisted")
                ends = [Fact(pod, "", end, Kind.DEADLINE, {}) for pod, since in unlisted if since <= end]
                ended, unlisted = history.add(db, [("--end-unlisted", ends)], _now()), []
                added = added._replace(
                    new=added.new + ended.new,
                    closed_periods=sorted({*added.closed_periods, *ended.closed_periods}),
                )
        return Imported(*added, sorted(reader.ignored), len(unlisted), reader.read_as_windows)


def _now() -> int:
    return time.time_ns() // 10**9 * SECOND


def _closed(db: Connection, name: str) -> Period:
    period = find_period(db, name)
    if period.name not in closed_periods(db):
        raise InputError(
            f"{period.name} is not closed. Its rows still follow the history: import events, and run."
        )
    return period


def _signed_amount(text: str) -> Fraction:
    complaint = "a quantity other than zero, with at most six decimals; write it like -2.5"
    try:
        millionths = parse_fixed(text.removeprefix("-"), 6, range(1, 10**24), complaint)
    except ValueError as error:
        raise InputError(f"quantity: {error}.") from None
    return Fraction(-millionths if text.startswith("-") else millionths, 10**6)


def _optional(text: str | None, what: str) -> str | None:
    return None if text is None else checked_text(text, what)


def _signed(author: str, reason: str) -> tuple[str, str]:
    return checked_text(author, "author"), checked_text(reason, "reason", _MAX_REASON)
