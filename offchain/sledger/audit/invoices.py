"""Checks each closed period's invoices and power against the records that an audit has verified."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from sqlalchemy import select

from sledger.audit import schema, words
from sledger.audit.findings import count_levels, in_range, is_unread
from sledger.audit.index import Index, SiteState, read_bundles, read_hours
from sledger.audit.report import Level
from sledger.audit.usage import Usage, read_usage
from sledger.bundles.attachments import P, WrongFileError, fetch
from sledger.bundles.sources import Source
from sledger.chain.contracts import Contracts
from sledger.chain.invoicing import Account, Invoice, Period
from sledger.errors import SledgerError
from sledger.protocol.invoices import Bill, Line, Power, charged, parts_of, power_totals
from sledger.protocol.listings import Machine
from sledger.protocol.units import DAY, FINALITY, HOUR, day_name, hour_name, money


class Remark(NamedTuple):
    level: Level
    cause: str
    detail: str


class Books:
    """One site's closed periods and invoices, with their published files and the records behind them."""

    def __init__(
        self,
        contracts: Contracts,
        source: Source,
        index: Index,
        state: SiteState,
        machines: Mapping[str, Machine],
        only: Collection[str] | None = None,
    ) -> None:
        """With `only`, the usage is that of those machines, and nothing is said of the others."""
        self.only = only
        self.contracts, self.state, self.machines = contracts, state, machines
        self.site, self.last_batch, self.index = state.site, state.next_batch - 1, index
        self.periods = contracts.invoicing.periods(self.site)
        # As they will stand once plain transfers are swept in.
        self.invoices, self._sweeps = contracts.invoicing.swept(self.site) if self.periods else ([], [])
        self.bill: Callable[[bytes], Bill] = cache(partial(self._fetch, Bill, source))
        self.power: Callable[[bytes], Power] = cache(partial(self._fetch, Power, source))
        self.terms = cache(partial(contracts.settlement.terms, self.site))
        self._usages: dict[tuple[int, int, int], Usage] = {}

    def accounts(self) -> dict[bytes, Account]:
        refs = [each.tenant_ref for each in self.invoices]
        return self.contracts.invoicing.accounts(self.site, refs, self._sweeps)

    def of_period(self, start: int) -> list[Invoice]:
        return [each for each in self.invoices if each.start == start and not each.cancelled]

    def usage(self, start: int, end: int, last_batch: int | None = None) -> Usage:
        """With the batches up to that one, or with all."""
        if last_batch is None or last_batch >= max(self.usage(start, end).batches, default=0):
            last_batch = self.last_batch
        if (key := (start, end, last_batch)) not in self._usages:
            with self.index.reading() as db:
                self._usages[key] = read_usage(
                    db, self.site, self.machines, self.terms(start), *key, self.only
                )
        return self._usages[key]

    def unread_batches(self, start: int, end: int) -> dict[int, int]:
        """Those that may hide a correction or a supplement of these hours, with the time of each post."""
        found = schema.findings.c
        unread = select(found.batch).where(*in_range(self.site, start, end), is_unread())
        with self.index.reading() as db:
            batches = read_bundles(
                db, self.site, schema.bundles.c.batch.in_(unread.where(found.batch > 0).correlate(None))
            )
            return {each.bundle[1]: each.posted.posted_at for each in batches}

    def record_levels(self, start: int, end: int, last_batch: int | None = None) -> set[str]:
        """Of the findings in the period's records. It is unknown if an hour is not posted or not audited."""
        last = self.last_batch if last_batch is None else last_batch
        with self.index.reading() as db:
            counted = schema.findings.c.batch.between(0, last)
            levels = count_levels(db, *in_range(self.site, start, end), counted)
            hours = read_hours(db, self.site, start, end)
        lacks_hours = len(hours) < len(range(max(start, self.state.first_hour), end, HOUR))
        is_in_doubt = lacks_hours or any(number <= last for number in self.unread_batches(start, end))
        return {level for level, found in levels.items() if found} | (
            {Level.UNKNOWN} if is_in_doubt else set()
        )

    def check_invoice(self, invoice: Invoice, period: Period) -> Remark | None:
        """As its latest note leaves it."""
        version = invoice.current
        try:
            bill = self.bill(version.cid)
            earlier = self.bill(invoice.versions[version.follows].cid)
        except SledgerError as error:
            return _unread(error)
        held = (version.total, version.tax, version.root, version.machines, invoice.tenant_ref)
        published = (bill.total, bill.tax_usdc, bill.tree.root, bill.tree.count, bill.tenant_ref)
        if (published, bill.start, bill.end) != (held, period.start, period.end):
            return Remark(Level.FAILED, "commitment", "its published file does not match the chain")
        first = next(each for each in self.of_period(period.start) if each.tenant_ref == invoice.tenant_ref)
        if first != invoice:
            # A note that waives all of it is the cure.
            detail = f"invoice {first.number} bills this tenant for the same hours"
            return Remark(Level.FAILED, "twice", detail) if bill.total else None
        if fault := _repeated(bill, period) or _wrong_parts(bill, earlier, self._may_be_listed):
            return fault

        def compare(usage: Usage) -> Remark | None:
            return _wrong_lines([*self._own(bill.lines)], usage.lines.get(invoice.tenant_ref, ()))

        return self._judged(compare, period, bill.last_batch, version.issued_at)

    def check_power(self, period: Period) -> Remark | None:
        if not period.machines:
            return Remark(
                Level.WARNING, "power", "it is cancelled, so nothing is paid out until it is issued again"
            )
        try:
            stated = [self.power(each.cid) for each in self.periods]
            billed = {
                name for each in self.of_period(period.start) for name in self.bill(each.current.cid).parts
            }
        except SledgerError as error:
            return _unread(error)
        own = stated[place := self.periods.index(period)]
        if (own.tree.root, own.tree.count, own.start) != (period.root, period.machines, period.start):
            return Remark(Level.FAILED, "commitment", "its published file does not match the chain")
        if (
            own.totals != power_totals(each.costs for each in stated[: place + 1])
            or billed - own.totals.keys()
        ):
            return Remark(Level.FAILED, "power", "its totals are not the sums of each machine's costs so far")
        # A later period restates this one's costs if they have changed.
        last = max((n for n, each in enumerate(stated) if period.start in each.costs), default=place)

        def compare(usage: Usage) -> Remark | None:
            costs = stated[last].costs.get(period.start, {})
            for name in sorted(costs.keys() | usage.power.keys()):
                if self._concerns(name) and costs.get(name) != usage.power.get(name):
                    given, due = (money(each.get(name, 0)) for each in (costs, usage.power))
                    return Remark(
                        Level.FAILED, "power", f"it charges {name} {given}, and the records give {due}"
                    )
            return None

        return self._judged(compare, period, stated[last].last_batch, self.periods[last].committed_at)

    def _judged(
        self, compare: Callable[[Usage], Remark | None], period: Period, last_batch: int, issued_at: int
    ) -> Remark | None:
        """What was right when it was issued is only out of date."""
        now = self.usage(period.start, period.end)
        if (fault := compare(now)) is None:
            return None
        cure = f"`sledger invoice draft` for the period from {day_name(period.start)} mends it"
        if Level.UNKNOWN in self.record_levels(period.start, period.end, last_batch):
            return Remark(Level.UNKNOWN, "unchecked", "some of the period's records could not be checked")
        with self.index.reading() as db:
            posts = list(read_bundles(db, self.site, schema.bundles.c.posted_at >= period.start))
        if not compare(self.usage(period.start, period.end, last_batch)):
            first = min(number for number in now.batches if number > last_batch)
            posted_at = next(each.posted.posted_at for each in posts if each.bundle == (self.site, first))
            # A Safe may take a day to gather its signatures.
            level = Level.FAILED if posted_at < issued_at - DAY else Level.WARNING
            return Remark(level, "outdated", f"it does not count batch {first}: {fault.detail}. {cure}")
        # A revocation comes up to seven days after the time from which it voids.
        later = {
            key.address
            for key in self.state.keys
            if key.void_since and key.void_since + FINALITY >= issued_at
        }
        if any(
            each.posted.voided and each.posted.key in later and each.posted.posted_at <= issued_at
            for each in posts
        ):
            return Remark(
                Level.UNKNOWN, "outdated", f"posts may have been voided since: {fault.detail}. {cure}"
            )
        return fault._replace(detail=f"{fault.detail}. {cure}")

    def shared_hours(self, period: Period) -> Iterator[Remark]:
        """A correction can move an hour to another tenant, whose invoice must not join the first one's."""
        bills = [self.bill(each.current.cid) for each in self.of_period(period.start)]
        views = [
            self.usage(period.start, period.end, number) for number in {each.last_batch for each in bills}
        ]
        if len(set(map(id, views))) > 1:
            invoiced = _seconds(line for bill in bills for line in self._own(bill.lines))
            used = [_seconds(line for lines in view.lines.values() for line in lines) for view in views]
            if names := [
                name for name in sorted(invoiced) if all(invoiced[name] > each[name] for each in used)
            ]:
                yield Remark(
                    Level.FAILED, "twice", f"two tenants are billed for one hour of {words.some(names)}"
                )

    def _concerns(self, machine_id: str) -> bool:
        return self.only is None or machine_id in self.only

    def _may_be_listed(self, machine_id: str) -> bool:
        return machine_id in self.machines or not self._concerns(machine_id)

    def _own(self, lines: Iterable[Line]) -> Iterator[Line]:
        return (line for line in lines if self._concerns(line.machine_id))

    def _fetch(self, shape: type[P], source: Source, cid: bytes) -> P:
        found = fetch(shape, source, self.site, cid)
        if not found.is_of(self.contracts.domain) or found.site != self.site:
            raise WrongFileError("its published file is of another site or deployment")
        return found


def _unread(error: SledgerError) -> Remark:
    if isinstance(error, WrongFileError):
        return Remark(Level.FAILED, "commitment", ascii(str(error))[1:-1])
    return Remark(
        Level.UNKNOWN, "missing", f"a published file could not be fetched: {ascii(str(error))[1:-1]}"
    )


def _seconds(lines: Iterable[Line]) -> Counter[str]:
    seconds = Counter[str]()
    for line in lines:
        seconds[line.machine_id] += line.gpu_seconds
    return seconds


def _repeated(bill: Bill, period: Period) -> Remark | None:
    seen = Counter((line.machine_id, line.rate_usdc_per_gpu_hour) for line in bill.lines)
    for line in bill.lines:
        if seen[line.machine_id, line.rate_usdc_per_gpu_hour] > 1:
            return Remark(Level.FAILED, "twice", f"two lines bill {line.machine_id} at one rate")
        for hour in (line.first_hour, line.last_hour):
            if not period.start <= hour < period.end:
                detail = f"it bills {hour_name(hour)} of {line.machine_id}, which belongs to another period"
                return Remark(Level.FAILED, "twice", detail)
    return None


def _wrong_lines(given: Sequence[Line], due: Sequence[Line]) -> Remark | None:
    if omitted := sorted({name for name, _, _ in charged(due)} - _seconds(given).keys()):
        return Remark(Level.FAILED, "omitted", f"it leaves out {words.some(omitted)}, which the tenant used")
    if not (wrong := sorted({name for name, _, _ in charged(given) ^ charged(due)})):
        return None
    excess = sum(line.amount for line in given) - sum(line.amount for line in due)
    billed, owed = (
        money(sum(it.amount for it in each if it.machine_id == wrong[0])) for each in (given, due)
    )
    cause = "inflated" if excess > 0 else "shifted" if len(wrong) > 1 and not excess else "misstated"
    return Remark(Level.FAILED, cause, f"it bills {billed} for {wrong[0]}, and the records give {owed}")


def _wrong_parts(bill: Bill, earlier: Bill, is_listed: Callable[[str], bool]) -> Remark | None:
    given = {name: part for name, part in bill.parts.items() if part}
    # With no usage, only the tenant can tell which machines its agreement names.
    due = parts_of(bill.lines, bill.true_up_usdc, list(filter(is_listed, given)))
    if omitted := sorted((due.keys() | earlier.parts.keys()) - bill.parts.keys()):
        return Remark(Level.FAILED, "omitted", f"its parts leave out {words.some(omitted)}")
    for name in sorted(given.keys() | due.keys()):
        if given.get(name) != due.get(name):
            detail = (
                f"it gives {name} {money(given.get(name, 0))}, and its lines give {money(due.get(name, 0))}"
            )
            return Remark(Level.FAILED, "shifted", detail)
    if sum(given.values()) != bill.total - bill.tax_usdc:
        return Remark(Level.FAILED, "omitted", "its true-up goes to no machine")
    return None
