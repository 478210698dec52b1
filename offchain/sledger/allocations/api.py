"""The allocation database, as the commands and Python use it."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Self

from sqlalchemy import Connection, true

from sledger.allocations import adjustments, closing, history, metering, queries, schema
from sledger.allocations.adjustments import ACCEPTED, DECLINED, MANUAL, Adjustment, Subject
from sledger.allocations.caveats import Caveats, read_caveats, unmatched
from sledger.allocations.closing import PeriodStatus
from sledger.allocations.database import Database
from sledger.allocations.declared import (
    KINDS,
    SLICE,
    Declaration,
    Declared,
    not_counted_among,
    read_declarations,
)
from sledger.allocations.encoding import encode
from sledger.allocations.facts import (
    FOR_EVER,
    NETWORK,
    NETWORK_UNIT,
    RESERVED,
    UNITS,
    WHOLE,
    Fact,
    format_time,
    now,
    profile_named,
    rounded,
)
from sledger.allocations.focus import FOCUS_COLUMNS, read_charges
from sledger.allocations.listings import follow_listings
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
from sledger.allocations.rates import Card, current_card, frozen_cards
from sledger.allocations.readers.files import Reader, Reading
from sledger.allocations.rows import View, read_records, read_rows
from sledger.errors import InputError
from sledger.system.typed import parse_fixed

_MAX_REASON = 2000
_EVERYTHING, _AS_IT_IS = Query(), Reading()


class Imported(NamedTuple):
    """`unlisted_pods` are still counted, though a listing that was imported lacks them.

    `not_counted` names every resource in the history that waits to be declared.
    """

    read: int
    new: int
    waiting: int
    closed_periods: list[str]
    ignored_columns: list[str]
    unlisted_pods: int
    read_as_windows_1252: list[str]
    replaced: int
    not_counted: list[str]
    warnings: list[str]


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
                        f"A period is closed, so periods must stay {old.length}s in {old.zone}. "
                        "To change that, start another allocation database."
                    )
                db.execute(schema.about.update().values(timezone=new[0], period=new[1]))
                metering.mark_unfinished(db, [(0, FOR_EVER)])
        return new

    def import_files(
        self,
        *paths: str | Path,
        reading: Reading = _AS_IT_IS,
        end_unlisted: When | None = None,
        replace: bool = False,
    ) -> Imported:
        """All of them or none. `end_unlisted` is when the pods that their listings lack ended.

        With `replace`, an earlier record that one of them contradicts is withdrawn.
        """
        reader = Reader(reading)
        sources = (
            (str(path).encode(errors="replace").decode(), reader.of_file(Path(path))) for path in paths
        )
        return self._import(reader, sources, end_unlisted, replace)

    def add(
        self,
        records: Iterable[Mapping[str, object]],
        *,
        source: str = "Python",
        reading: Reading = _AS_IT_IS,
        replace: bool = False,
    ) -> Imported:
        """The same, of objects such as the lines of an NDJSON file."""
        reader = Reader(reading)
        return self._import(
            reader, [(checked_text(source, "source"), reader.of_objects(records, source))], None, replace
        )

    def withdraw(
        self, *, resource_id: str | None = None, tenant: str | None = None, time: When | None = None
    ) -> tuple[int, list[str]]:
        """Takes back a resource's records or a tenant's own events, or those of them from one time.

        Gives how many there were, and the closed periods that this reaches into.
        """
        if (resource_id is None) == (tenant is None):
            raise InputError("Give either a resource or a tenant.")
        facts = schema.facts.c
        whose = facts.resource_id == (_optional(resource_id, "resource") or "")
        with self.database.writing() as db:
            whose &= true() if tenant is None else facts.series == checked_text(tenant, "tenant")
            whose &= true() if time is None else facts.time == instant(db, time, "time")
            withdrawn, reopened = history.withdraw(db, whose, now())
        if not withdrawn:
            raise InputError(
                "There is no such entry, or it is already withdrawn. "
                "`sledger allocations explain` shows ids and times."
            )
        return withdrawn, reopened

    def declare(self, name: str, kind: str, *, profile: str = "") -> list[str]:
        """Says what a resource name or a profile counts as. Gives the closed periods that it changes."""
        if kind not in KINDS or (profile and kind not in (WHOLE, SLICE)):
            raise InputError(f"Declare it as one of {', '.join(KINDS)}, and give a profile only for a GPU.")
        profile = profile and profile_named(checked_text(profile, "profile"))
        declaration = Declaration(profile_named(checked_text(name, "name")), kind, profile)
        with self.database.writing() as db:
            return history.declare(db, declaration, now())

    def declarations(self) -> list[Declaration]:
        with self.database.snapshot() as db:
            return read_declarations(db)

    def set_rates(self, path: str | Path) -> Card:
        """The file's rates replace the whole rate card."""
        # Only here, since `run` would load its libraries for nothing.
        from sledger.allocations.readers.rate_card import read_card

        card = read_card(Path(path))
        with self.database.writing() as db:
            db.execute(schema.about.update().values(rates=card.stored()))
        return card

    def rates(self, period: str | None = None) -> Card:
        """The rate card, or the one that prices a period."""
        with self.database.snapshot() as db:
            return frozen_cards(db).get(find_period(db, period).name if period else "") or _require_card(db)

    def unmatched_rates(self) -> list[str]:
        """The tenants and the profiles that the rate card names, and the history does not."""
        with self.database.snapshot() as db:
            return unmatched(db, _require_card(db))

    def long_run(self, until: When | None = None) -> str | None:
        """A warning, if one resource would take `run` through years."""
        with self.database.snapshot() as db:
            return _long_run(db, now() if until is None else instant(db, until, "until"))

    def run(self, until: When | None = None, *, recompute: str | None = None) -> Metered:
        """Meters all that is due, by default up to now. `recompute` names an open period to meter anew."""
        with self.database.writing() as db:
            end = now() if until is None else instant(db, until, "until")
            if end > now():
                raise InputError(f"{format_time(end)} is in the future. Only the past can be metered.")
            if recompute:
                period = find_period(db, recompute)
                if period.name in closed_periods(db):
                    raise InputError(
                        f"{period.name} is closed for good. To correct it, use `sledger allocations adjust`."
                    )
                metering.mark_unfinished(db, [(period.since, period.until)])
        return metering.run(self.database, end)

    def rows(
        self,
        query: Query = _EVERYTHING,
        group_by: Sequence[str] | None = None,
        *,
        priced: bool = False,
        net: bool = False,
    ) -> Iterator[dict[str, str | Decimal]]:
        """`priced` adds each row's rate and cost, and `net` adds the adjustments in."""
        view = View.of(group_by, priced=priced, net=net)
        with self._reading(priced=priced) as db:
            yield from read_records(db, query.resolve(db), view)

    def export(
        self,
        form: str = "csv",
        query: Query = _EVERYTHING,
        group_by: Sequence[str] | None = None,
        *,
        priced: bool = False,
        net: bool = False,
    ) -> Generator[bytes, None, None]:
        """`form` is csv, json or ndjson."""
        view = View.of(group_by, priced=priced, net=net)
        with self._reading(priced=priced) as db:
            yield from encode(form, view.columns, read_rows(db, query.resolve(db), view))

    def export_focus(
        self, query: Query = _EVERYTHING, provider: str = "Sledger"
    ) -> Generator[bytes, None, None]:
        """As CSV. `provider` is the name of whoever charges."""
        with self._reading(priced=True) as db:
            yield from encode(
                "csv", FOCUS_COLUMNS, read_charges(db, query.resolve(db), checked_text(provider, "provider"))
            )

    def caveats(self, query: Query = _EVERYTHING, *, priced: bool = False, net: bool = False) -> Caveats:
        """What such an export leaves out."""
        with self._reading(priced=priced) as db:
            return read_caveats(db, query.resolve(db), priced=priced, net=net)

    @contextmanager
    def _reading(self, *, priced: bool) -> Iterator[Connection]:
        with self.database.snapshot() as db:
            if priced:
                _require_card(db)
            yield db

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

    def close_period(self, period: str, *, allow_unpriced: bool = False) -> PeriodStatus:
        with self.database.writing() as db:
            return closing.close(db, find_period(db, period), now(), allow_unpriced=allow_unpriced)

    def verify(self, period: str) -> bool:
        """Whether a closed period's rows still give its digest."""
        with self.database.snapshot() as db:
            frozen = _closed(db, period)
            return closing.digest_of(db, frozen)[1] == closing.status_of(db, frozen).digest

    def proposals(self, period: str | None = None, tenant: str | None = None) -> list[Adjustment]:
        """What late events would change in closed periods."""
        with self.database.snapshot() as db:
            return [
                Adjustment(None, *subject, rounded(adjustments.total(parts)), "proposed")
                for each in ([_closed(db, period)] if period else closed_periods(db).values())
                for subject, parts in adjustments.proposals(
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
            proposed = adjustments.proposals(
                db, _closed(db, period), _optional(tenant, "tenant"), _optional(resource_id, "resource")
            )
            if not proposed:
                raise InputError(
                    "No such adjustment is proposed. `sledger allocations adjust list` shows the proposals."
                )
            return adjustments.record(
                db, proposed, ACCEPTED if accept else DECLINED, *_signed(author, reason), now()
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
        """Corrects a closed period by an amount that no event gives."""
        amount = _signed_amount(str(quantity).strip())
        if meter not in (*UNITS, NETWORK) or (profile and meter not in ("gpu", NETWORK)):
            raise InputError(
                f"Give a meter of {', '.join(UNITS)} or {NETWORK}, and a profile only for gpu or {NETWORK}."
            )
        profile = profile_named(checked_text(profile, "profile")) if profile else WHOLE * (meter == "gpu")
        who = checked_text(tenant, "tenant"), resource_id and checked_text(resource_id, "resource")
        with self.database.writing() as db:
            closed = _closed(db, period)
            how = (
                (NETWORK_UNIT, "reported")
                if meter == NETWORK
                else (Declared.read(db).unit(meter, profile), RESERVED)
            )
            change = {
                Subject(closed.name, *who, meter, profile, *how): adjustments.on_the_last_day(
                    db, closed, *who, amount
                )
            }
            return adjustments.record(db, change, MANUAL, *_signed(author, reason), now())[0]

    def adjustments(self, period: str | None = None, tenant: str | None = None) -> list[Adjustment]:
        """Those that were made, and the proposals that were declined."""
        with self.database.snapshot() as db:
            wanted = {
                "period": period and find_period(db, period).name,
                "tenant": _optional(tenant, "tenant"),
            }
            conditions = (schema.adjustments.c[name] == value for name, value in wanted.items() if value)
            return adjustments.read_adjustments(db, *conditions)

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
        self,
        reader: Reader,
        sources: Iterable[tuple[str, Iterable[Fact]]],
        end_unlisted: When | None,
        replace: bool,
    ) -> Imported:
        with self.database.writing() as db:
            added = history.add(db, sources, now(), replacing=replace)
            end = None if end_unlisted is None else instant(db, end_unlisted, history.END_UNLISTED)
            added, unlisted, warnings = follow_listings(db, reader, added, end, replace=replace)
            warnings += filter(None, [*reader.all_warnings(), _long_run(db, now())])
            not_counted = not_counted_among(read_declarations(db))
        about_files = sorted(reader.ignored), unlisted, reader.read_as_windows
        return Imported(*added[:4], *about_files, added.replaced, not_counted, warnings)


def _long_run(db: Connection, until: int) -> str | None:
    if not (found := metering.longest_unmetered(db, until)):
        return None
    return (
        f"{found[0]!r} starts at {format_time(found[1])}, and has {found[2]:,} hours to meter. "
        "If that start is a mistake, take it back with `sledger allocations withdraw`."
    )


def _require_card(db: Connection) -> Card:
    if not (card := current_card(db)):
        raise InputError("There is no rate card. Give one with `sledger allocations rates set FILE`.")
    return card


def _closed(db: Connection, name: str) -> Period:
    period = find_period(db, name)
    if period.name not in closed_periods(db):
        raise InputError(
            f"{period.name} is not closed. To change its rows, import the corrections "
            "and use `sledger allocations run`."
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
