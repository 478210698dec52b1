"""Brings the index's picture of a site up to the chain's."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime

from sqlalchemy import Connection, func, select

from sledger.audit.reading import find_post
from sledger.audit.site import schema
from sledger.audit.site.gpu_models import GpuModels
from sledger.audit.site.history import forget_events, read_events, site_events
from sledger.audit.site.index import Index, SiteState, drop, read_bundles, read_site, store_findings
from sledger.audit.site.results import Finding, Level
from sledger.audit.site.sealing import Sealer
from sledger.chain.contracts import Contracts
from sledger.protocol.codec import encode
from sledger.protocol.listings import Machine
from sledger.protocol.units import FINALITY, HOUR, POSTING_WINDOW, count, hour_name, hour_of
from sledger.system.sql import upsert

# The batch of the findings that come from the chain alone.
OF_THE_CHAIN = -1
# The Ledger marks a post as late after this.


class ChainState:
    def __init__(
        self, index: Index, sealer: Sealer, contracts: Contracts, site: str, models: GpuModels | None
    ) -> None:
        self._index, self._contracts, self._site, self._models = index, contracts, site, models
        self._sealer = sealer
        # The Registry's revision and the next hour, when the machines were read.
        self._listed_at: tuple[int, int] | None = None
        self.machines: Mapping[str, Machine] = {}

    def refresh(self) -> SiteState:
        contracts, site = self._contracts, self._site
        # In this order, so that every hour counted is one whose machines are fixed and whose voiding is seen.
        checked_at, next_batch = contracts.node.last_block_time(), contracts.ledger.next_batch(site)
        next_hour, listed = contracts.ledger.next_hour(site), contracts.registry.site(site)
        self._drop_changed_posts()
        # Also for each new hour, since a reorg can move a change and leave the revision as it was.
        if self._listed_at != (listed.revision, next_hour):
            revision, self.machines = contracts.registry.listing(site)
            self._listed_at = (revision, next_hour)
            rows = [
                {"machine_id": name, "site": site, "body": encode(each).decode()}
                for name, each in self.machines.items()
            ]
            with self._index.changing() as db:
                db.execute(schema.machines.delete().filter_by(site=site))
                upsert(db, schema.machines, rows)

        keys = tuple(contracts.registry.keys(site))
        state = SiteState(
            site,
            checked_at,
            listed.first_hour,
            next_hour,
            next_batch,
            listed.operator,
            listed.key,
            listed.suspended,
            keys,
        )
        has_events = self._read_events()
        days = (
            contracts.settlement.days(site, 0, checked_at + 1)
            if "Settlement" in contracts.deployment.contracts
            else ()
        )
        day_rows = [{"site": site, "start": day.start, "body": json.dumps(day)} for day in days]
        with self._index.changing() as db:
            db.execute(schema.days.delete().filter_by(site=site))
            upsert(db, schema.days, day_rows)
            upsert(db, schema.sites, [{"site": site, "body": encode(state).decode()}])
            db.execute(schema.findings.delete().filter_by(site=site, batch=OF_THE_CHAIN))
            store_findings(db, site, list(self._findings(db, state, has_events)))
        return state

    def _drop_changed_posts(self) -> None:
        """Until it is final, a post can be voided, or replaced by a reorg."""
        with self._index.reading() as db:
            known = read_site(db, self._site)
            recent = schema.bundles.c.posted_at >= (known.checked_at - FINALITY if known else 0)
            unsettled = list(read_bundles(db, self._site, recent))
        for bundle, posted, *_ in unsettled:
            if find_post(self._contracts, bundle) != posted:
                with self._index.changing() as db:
                    drop(db, bundle)

    def _read_events(self) -> bool:
        """Whether they are whole, as far as the Registry's state can tell."""
        enrolments = (
            select(func.count()).select_from(schema.events).filter_by(site=self._site, name="MachineEnrolled")
        )
        read_events(self._index, self._sealer, self._contracts, self._site)
        with self._index.reading() as db:
            whole = (db.scalar(enrolments) or 0) >= len(self.machines)
        if not whole:
            forget_events(self._index, self._site)
        return whole

    def _findings(self, db: Connection, state: SiteState, has_events: bool) -> Iterator[Finding]:
        if not has_events:
            detail = "the node left out logs, so seals are not checked. Check it, and the deployment's block"
            yield Finding(OF_THE_CHAIN, 0, "", Level.UNKNOWN, "logs", detail)
        if state.checked_at >= state.next_hour + HOUR + POSTING_WINDOW:
            hours = count((state.checked_at - state.next_hour) // HOUR, "hour")
            detail = f"the site is {hours} behind, from {hour_name(state.next_hour)} on"
            yield Finding(OF_THE_CHAIN, state.next_hour, "", Level.WARNING, "overdue", detail)
        for model in sorted({each.model for each in self.machines.values()}):
            if self._models and not self._models.find(model):
                detail = f"there are no thresholds for the model {model[:64]!a}, so its work is not judged"
                yield Finding(OF_THE_CHAIN, 0, "", Level.FLAG, "unrated", detail)
        for event in site_events(
            db, schema.events.c.site == self._site, schema.events.c.name == "StatusLogged"
        ):
            if event["status"] == "seal-broken":
                hour = hour_of(datetime.fromisoformat(event["time"]).timestamp())
                detail = f"the operator logged a broken seal at {event['time']}"
                yield Finding(OF_THE_CHAIN, hour, event["machineId"], Level.FLAG, "seal", detail)
