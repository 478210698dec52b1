"""Brings a site's Ledger up to date, one small step at a time.

Each step starts from what the chain and the database say, so a crash or a reorg needs no case of its own.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from web3.contract.contract import ContractFunction

from sledger.billing.agreements import read_agreements
from sledger.bundles.layout import Batch, Bundle, Hour
from sledger.chain.contracts import Contracts
from sledger.chain.node import Node
from sledger.chain.rpc import NodeError
from sledger.chain.sending import FeeCapError, Request, Sender
from sledger.chain.signers import Signer
from sledger.custodian import corrections, frozen, metrics
from sledger.custodian.archive import Archive, read_entries, read_signed
from sledger.custodian.closing import close_hour, is_due, terms_of
from sledger.custodian.config import Rules
from sledger.custodian.database import Database, Mark, read_mark, set_mark
from sledger.custodian.frozen import SETTLING_SECONDS, prune_samples, settle
from sledger.custodian.intake import Drain, Intake, Roster
from sledger.custodian.posts import View, Witness
from sledger.custodian.publishing import Publisher
from sledger.custodian.supplements import Supplements
from sledger.custodian.tallies import Unpublished, find_late
from sledger.custodian.transactions import Transactions, log_attempt
from sledger.errors import RefusedError, SledgerError, UnreachableError
from sledger.protocol.fields import pack_id
from sledger.protocol.listings import PostedHour
from sledger.protocol.records import record_hash
from sledger.protocol.units import HOUR, MINUTE
from sledger.system import log

_MOST_HOURS_IN_A_POST, _MINING_SECONDS = 24, 1
# The chain moved between the look and the call.
_OVERTAKEN = ("HourNotOver", "HourOutOfOrder", "BatchOutOfOrder", "NotNamedKey")


class Custodian:
    def __init__(
        self,
        site: str,
        database: Database,
        archive: Archive,
        signer_for: Callable[[str], Signer | None],
        contracts_file: Path,
        rules: Rules,
        now: float,
    ) -> None:
        self.site, self.database, self.archive, self._domain = site, database, archive, archive.domain
        self._signer_for, self._contracts_file, self._rules = signer_for, contracts_file, rules
        self.roster, self.drain = Roster(site), Drain(rules.drain_seconds, now)
        self.intake = Intake(database, self._domain, self.roster, self.drain)
        self.unpublished = Unpublished(database, archive, site)
        self._witness = Witness(database, archive)
        self._supplements = Supplements(database, archive)
        self._publisher = Publisher(database, archive, self.roster)
        self._sender = Sender(rules.fee_cap, "max_fee_gwei", log_attempt, rules.bump_seconds)
        # Whether a transaction may be on its way, so that the chain is worth another look soon.
        self.is_sending, self._block = False, 0

    def look(self, contracts: Contracts, now: float) -> View:
        node = contracts.node
        head, site, next_hour, next_batch = position = contracts.position(self.site, node.head())
        self._refuse_lagging(node, head.time, now)
        self.roster.follow(contracts, position)
        self.drain.looked(now)
        self.is_sending, self._block = False, head.number
        metrics.NEXT_HOUR.set(next_hour)
        return View(
            contracts, self.site, site, next_hour, next_batch, head.time, min(now, node.time(head)), now
        )

    def _refuse_lagging(self, node: Node, block_time: int, now: float) -> None:
        """Such an endpoint would show posted hours as unposted, and a replaced key as the site's."""
        with self.database.reading() as db:
            newest = read_mark(db, Mark.BLOCK_TIME)
        if block_time < newest - MINUTE:
            name = node.move_on()
            raise NodeError(f"The RPC endpoint {name} is behind what was seen before. Let it catch up.")
        if (seen := min(block_time, int(now))) >= newest + MINUTE:
            with self.database.writing() as db:
                set_mark(db, Mark.BLOCK_TIME, seen)

    def catch_up(self, contracts: Contracts, now: float) -> None:
        """Do all that can be done now, and raise the first failure."""
        while True:
            view = self.look(contracts, now)
            if not (self.accept_key(view) or self.post(view) or self.prune(view)):
                return
            # Even a chain that mines at once does so a moment after it has answered.
            deadline = time.monotonic() + _MINING_SECONDS
            while (
                self.is_sending
                and contracts.node.head().number == self._block
                and time.monotonic() < deadline
            ):
                time.sleep(0.005)

    # Each task takes a look and says whether it changed something, after which the look is out of date.

    def accept_key(self, view: View) -> bool:
        signer = self._signer_for(view.site.next_key) if view.site.next_key else None
        if signer is None:
            return False
        return self._push(view, signer, view.contracts.registry.functions.acceptKey(pack_id(self.site)))

    def post(self, view: View) -> bool:
        self._witness.review(view)
        # The two share the key's nonce, and hours come first.
        post = self._post_hours if view.next_hour + HOUR <= view.now else self._post_supplements
        changed = post(view, self._posting_key(view))
        metrics.FEE_CAPPED.set(0)
        return changed

    def prune(self, view: View) -> bool:
        with self.database.reading() as db:
            hour = Hour(self.site, read_mark(db, Mark.UNSETTLED_HOUR))
            batch = Batch(self.site, read_mark(db, Mark.UNSETTLED_BATCH))
        return (
            (0 < hour.start < view.next_hour and self._settle_if_due(view, hour))
            or (0 < batch.number < view.next_batch and self._settle_if_due(view, batch))
            or prune_samples(self.database, view.now)
        )

    def _settle_if_due(self, view: View, bundle: Bundle) -> bool:
        posted = self._witness.require_own(view, bundle)
        if view.now < posted.posted_at + SETTLING_SECONDS:
            return False
        self._secure(view, bundle, posted)
        settle(self.database, bundle)
        self._publisher.forget(bundle)
        return True

    def _post_hours(self, view: View, signer: Signer) -> bool:
        ready: list[tuple[object, ...]] = []
        for start in range(view.next_hour, view.next_hour + _MOST_HOURS_IN_A_POST * HOUR, HOUR):
            hour = Hour(self.site, start)
            if self._is_frozen(hour) and (summary := self._publisher.published(hour, signer)):
                ready.append(tuple(summary))
            elif self._is_frozen(hour) or self._close(view, hour):
                self._publisher.publish(view, hour, signer)
                return True
            else:
                break
        if not ready:
            return False
        ledger, site = view.contracts.ledger.functions, pack_id(self.site)
        if len(ready) == 1:
            return self._push(view, signer, ledger.postHour(site, view.next_hour, ready[0]))
        return self._push(view, signer, ledger.postHours(site, view.next_hour, ready))

    def _post_supplements(self, view: View, signer: Signer) -> bool:
        batch = Batch(self.site, view.next_batch)
        if summary := self._publisher.published(batch, signer):
            call = view.contracts.ledger.functions.postSupplements(
                pack_id(self.site), batch.number, tuple(summary)
            )
            return self._push(view, signer, call)
        if not self._is_frozen(batch) and not self._gather(view, batch):
            return False
        self._publisher.publish(view, batch, signer)
        return True

    def _close(self, view: View, hour: Hour) -> bool:
        # An endpoint with no block from that hour may not know its machines yet.
        if view.now < hour.start + HOUR or (
            hour.start > view.next_hour and view.last_block_time < hour.start
        ):
            return False
        meters, draining = self.roster.meters_in(hour.start), self.drain.is_on(view.own_time)
        if not is_due(
            self.database, hour.start, len(meters), view.now, self._rules.grace_seconds, draining=draining
        ):
            return False
        with self.database.reading() as db:
            previous = frozen.read_links(db, hour.start - HOUR)
        links = self._links_before(view, hour) if previous is None else previous
        self._publisher.forget(hour)
        if not self._thaw(hour, links, ask_every_node=previous is None):
            terms = partial(terms_of, view, read_agreements(self._contracts_file), hour.start)
            late = find_late(self.database, self.archive, view, hour)
            close_hour(
                self.database, self._domain, hour, meters, terms, links, self.roster.machines or {}, late
            )
        return True

    def _links_before(self, view: View, hour: Hour) -> Mapping[str, bytes]:
        before = Hour(self.site, hour.start - HOUR)
        if hour.start == view.site.first_hour or (posted := view.post(before)).voided:
            return {}
        # Its hashes are unknown, and it is too late to void it. A broken link is better than no more hours.
        if self.archive.is_written_off(before, posted) and view.contracts.ledger.is_final(*before):
            return {}
        records = read_signed(self.archive.restore(before, posted.summary), before, self._domain)
        return {record.machine_id: record_hash(record, self._domain) for record in records}

    def _gather(self, view: View, batch: Batch) -> bool:
        if corrections.waiting(self.database):
            return self._thaw(batch, {}, ask_every_node=False) or corrections.freeze_batch(
                self.database, batch, self._domain
            )
        # A batch that a deep reorg dropped has only its folder left.
        if not (self._supplements.hours_waiting(view) or self.archive.folder(batch).is_dir()):
            return False
        last = view.post(Batch(self.site, batch.number - 1)).posted_at if batch.number > 1 else 0
        if view.now < last + self._rules.supplement_seconds:
            return False
        return self._thaw(batch, {}, ask_every_node=False) or self._supplements.freeze_batch(
            view, self.roster.machines or {}, read_agreements(self._contracts_file)
        )

    def _thaw(self, bundle: Bundle, links: Mapping[str, bytes], *, ask_every_node: bool) -> bool:
        """Freeze the content that was signed before the database lost it, if there is such."""
        folder = self.archive.find_unposted(bundle, ask_every_node=ask_every_node)
        if folder is None:
            return False
        # After another custodian's version of the hour before was posted, this one can never be.
        if any(
            links.get(each.machine_id, each.prev_hash) != each.prev_hash
            for each in read_signed(folder, bundle, self._domain)
        ):
            return False
        with self.database.writing() as db:
            frozen.freeze(db, bundle, self._domain, read_entries(folder, bundle, self._domain))
        log.info("thawed", f"{bundle.name} was signed before, and keeps that content.", bundle=bundle.name)
        return True

    def _secure(self, view: View, bundle: Bundle, posted: PostedHour) -> None:
        """Before its content is pruned, make sure that the folder is the bundle that was posted."""
        if posted.voided or not self._is_frozen(bundle):
            return
        try:
            self.archive.restore(bundle, posted.summary)
        except UnreachableError:
            signer = self._signer_for(posted.key)
            if signer is None or self._publisher.write(view, bundle, signer) != posted.summary:
                raise

    def _push(self, view: View, signer: Signer, call: ContractFunction) -> bool:
        self.is_sending, node = True, view.contracts.node
        try:
            return self._sender.push(
                node, Transactions(self.database), signer, Request.of(call), view.own_time
            )
        except FeeCapError:
            self.is_sending = False
            metrics.FEE_CAPPED.set(1)
            raise
        except RefusedError as error:
            if error.reason in _OVERTAKEN:
                return False
            raise

    def _is_frozen(self, bundle: Bundle) -> bool:
        with self.database.reading() as db:
            return frozen.is_frozen(db, bundle)

    def _posting_key(self, view: View) -> Signer:
        signer = self._signer_for(view.site.key) if view.site.key else None
        if signer is None:
            raise SledgerError(
                f"The key of {self.site} is {view.site.key or 'not set'}, and no [[key]] holds it. "
                "Add it to the configuration, or run `sledger custodian doctor` to see how to name another."
            )
        if view.site.suspended:
            raise SledgerError(f"The key {view.site.key} is suspended. Governance can resume or rotate it.")
        return signer
