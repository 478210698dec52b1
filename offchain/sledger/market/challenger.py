"""Turns an audit's findings into challenges, and sends them."""

import time
from collections.abc import Iterator
from dataclasses import replace

from sqlalchemy import select
from web3.contract.contract import ContractFunction

from sledger.audit.bundle_checks import Whole, fetched, limits_of
from sledger.audit.cases import Case, Fault
from sledger.audit.checks import link_record, run_checks
from sledger.audit.index import Index, read_site
from sledger.audit.reading import open_bundle
from sledger.audit.report import Level
from sledger.audit.schema import bundles, findings
from sledger.bundles.layout import Hour, bundle_of
from sledger.bundles.sources import Source
from sledger.chain.contracts import Contracts
from sledger.chain.wallet import Wallet, as_wallet, hash_of
from sledger.errors import InputError, RefusedError, SledgerError, UnreachableError
from sledger.market.parties import Step
from sledger.protocol.fields import pack_id
from sledger.protocol.listings import PostedHour
from sledger.protocol.records import signed_values
from sledger.protocol.signing import Key
from sledger.protocol.tree import Tree
from sledger.protocol.units import FINALITY, HOUR, hour_name

_RETRY_SECONDS = 600
# Refusals that are no failure of the challenger.
_UNPUNISHABLE = {
    "SlashedThatDay": "the bond was slashed for another post within a day of it",
    "NothingToSlash": "no bond answers for the key that posted it",
    "AlreadySlashed": "another challenger was first",
    "ChallengeTooLate": "the time for challenging it has passed",
}
# The contract judges a record by its signed fields alone: the checks of rules, machine and ceiling.
_BEYOND_THE_FIELDS = frozenset(
    {"posted", "signature", "proof", "contract", "custodian", "leases", "samples", "link"}
)


class _Leaves:
    """An hour's records that can be shown to be in its posted tree, each checked by its signed fields."""

    def __init__(self, contracts: Contracts, source: Source, hour: Hour) -> None:
        context = replace(open_bundle(contracts, source, hour), leave_out=_BEYOND_THE_FIELDS)
        if context.posted is None:
            raise InputError(f"{hour.name} is not posted.")
        with fetched(source, context, limits_of(context), context.posted.summary.cid) as fetch:
            whole = Whole(*fetch)
            self.cases = [run_checks(case) for case in whole.found if case.is_in_tree()]
            self.twins = list(whole.twins())
        # A cheat may leave the proofs out, or publish only some of its records.
        self._tree = Tree([case.digest for case in self.cases]) if whole.gives_root else None
        self.are_all = whole.gives_root or bool(whole.context.known)

    def struct(self, case: Case) -> tuple[object, ...]:
        """As the Challenges take it."""
        position = next(place for place, each in enumerate(self.cases) if each is case)
        index, proof = (position, self._tree.proof(position)) if self._tree else case.claim()[:2]
        return signed_values(case.record), index, list(proof)


class Challenger:
    def __init__(self, contracts: Contracts, key: Key | Wallet, site: str, source: Source) -> None:
        self._contracts, self._market, self._wallet = (
            contracts,
            contracts.market,
            as_wallet(contracts.node, key),
        )
        self._market.require_current()
        self._site, self._source = site, source
        self._examined: set[tuple[int, PostedHour]] = set()
        self._retry_at: dict[int, float] = {}

    def round(self, index: Index, since: int, until: int) -> Iterator[Step]:
        """Of the hours that failed or are void, each that can still be slashed for gets one step."""
        found = findings.c
        suspect = (found.level == Level.FAILED.value) | (found.cause == "void")
        within = found.site == self._site, found.batch == 0, found.hour_start.between(since, until - 1)
        with index.reading() as db:
            # So that the hours which are past challenging cost no calls.
            state = read_site(db, self._site)
            open_since = state.checked_at - FINALITY if state else 0
            is_open = (
                select(bundles.c.hour_start)
                .filter_by(site=self._site, batch=0)
                .where(bundles.c.posted_at >= open_since)
            )
            hours = list(
                db.scalars(
                    select(found.hour_start)
                    .where(*within, suspect, found.hour_start.in_(is_open))
                    .distinct()
                    .order_by(found.hour_start)
                )
            )
        for hour in hours:
            if time.monotonic() < self._retry_at.get(hour, 0):
                continue
            try:
                yield from self._challenge(hour)
            except SledgerError as error:
                self._retry_at[hour] = time.monotonic() + _RETRY_SECONDS
                yield Step(f"Challenge {hour_name(hour)}", error=str(error))

    def _challenge(self, hour: int) -> Iterator[Step]:
        node, posted = self._contracts.node, self._contracts.ledger.hour(self._site, hour)
        if (
            posted is None
            or (hour, posted) in self._examined
            or node.present()[1] > posted.posted_at + FINALITY
            or node.call(self._market.challenges.functions.isSlashed(pack_id(self._site), hour))
        ):
            return
        leaves = _Leaves(self._contracts, self._source, Hour(self._site, hour))
        for fault, call in self._faults(hour, posted, leaves):
            try:
                transaction = hash_of(self._wallet.send(call, f"Challenge {hour_name(hour)}"))
            except RefusedError as error:
                if error.reason == "NoFault":
                    continue
                self._examined.add((hour, posted))
                if error.reason not in _UNPUNISHABLE:
                    raise
                yield Step(f"{hour_name(hour)} has {fault}, but {_UNPUNISHABLE[error.reason]}")
                return
            yield Step(f"Challenge {hour_name(hour)} for {fault}", transaction)
            return
        if not leaves.are_all:
            raise UnreachableError("The source gave only some of its records, and those show no such fault.")
        self._examined.add((hour, posted))
        if not posted.voided:
            yield Step(f"{hour_name(hour)} has no fault of a kind that the chain can check")

    def _faults(
        self, hour: int, posted: PostedHour, leaves: _Leaves
    ) -> Iterator[tuple[str, ContractFunction]]:
        """The call that proves each failed check of a kind that the Challenges take."""
        functions, where = self._market.challenges.functions, (pack_id(self._site), hour)
        for case in leaves.cases:
            is_first = case.machine and case.machine.first_hour == hour
            if (
                case.faults
                or bundle_of(case.record) != (self._site, hour)
                or (is_first and _is_unlinked(case, None))
            ):
                yield (
                    f"a broken rule in {case.record.machine_id}",
                    functions.challengeRecord(*where, leaves.struct(case)),
                )
        for one, other in leaves.twins:
            call = functions.challengeDuplicate(*where, leaves.struct(one), leaves.struct(other))
            yield f"two records of {one.record.machine_id}", call

        before = self._contracts.ledger.hour(self._site, hour - HOUR)
        if before is None or before.voided or posted.voided or posted.posted_at > before.posted_at + FINALITY:
            return
        earlier = _Leaves(self._contracts, self._source, Hour(self._site, hour - HOUR))
        previous = {case.record.machine_id: case for case in earlier.cases}
        for case in leaves.cases:
            if (last := previous.get(case.record.machine_id)) and _is_unlinked(case, last.digest):
                call = functions.challengeChain(*where, leaves.struct(case), earlier.struct(last))
                yield f"a broken chain of {case.record.machine_id}", call


def _is_unlinked(case: Case, before: bytes | None) -> bool:
    try:
        if case.machine:
            link_record(case.entry(), case.machine, before)
    except Fault:
        return True
    return False
