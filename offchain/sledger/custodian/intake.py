"""Takes the samples and tallies that a listed meter signed, and nothing else."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from sqlalchemy import Connection

from sledger.chain.contracts import Contracts, Position
from sledger.custodian import inbox, metrics
from sledger.custodian.database import Database
from sledger.custodian.inbox import Chain
from sledger.custodian.schema import MAX_LATENESS, chains, meters
from sledger.protocol.listings import Machine
from sledger.protocol.samples import Head, InvalidSampleError, Readings, Sample, SampleChain
from sledger.protocol.signing import Domain, recover
from sledger.protocol.tallies import TALLY_HOURS, Tally
from sledger.protocol.units import DAY, HOUR, MINUTE, hour_name
from sledger.system import log
from sledger.system.sql import upsert
from sledger.wire.uplink import TOO_EARLY, Receipt, SignedSample, Upload

# The machines are read again this long after a change: once no reorg can move it, and before the first
# hour that it affects is closed.
_SECOND_LOOK = 30 * MINUTE


class Roster:
    def __init__(self, site: str) -> None:
        self.site = site
        self.machines: dict[str, Machine] | None = None
        self.next_hour = 0
        self._revision: int | None = None
        self._second_look_at = inf
        self._serving: dict[int, dict[str, str]] = {}

    def follow(self, contracts: Contracts, position: Position) -> None:
        site, block_time = position.site, position.head.time
        # A reorg can move a change to another hour, and leave the revision as it was.
        if site.revision != self._revision or block_time >= self._second_look_at:
            revision, self.machines = contracts.registry.listing(self.site, position.head.number)
            self._second_look_at = inf if revision == self._revision else block_time + _SECOND_LOOK
            self._revision, self._serving = revision, {}
        self.next_hour = position.next_hour

    def meters_in(self, hour_start: int) -> dict[str, str]:
        """The meter key of each machine that serves in the hour, in the order of the tree."""
        if hour_start not in self._serving:
            listed = sorted((self.machines or {}).items())
            meters = {
                name: machine.meter_key_at(hour_start)
                for name, machine in listed
                if machine.serves(self.site, hour_start)
            }
            self._serving = {hour_start: meters}
        return self._serving[hour_start]


# A working site sends a sample every minute.
_SILENCE = 3 * MINUTE
_LONGEST_DRAIN = 6 * HOUR


class Drain:
    """The time that meters are given after an outage: `seconds`, and longer while backlogs still arrive."""

    def __init__(self, seconds: int, now: float) -> None:
        self._seconds = seconds
        self._heard_at = self._looked_at = now
        self.begin(now)

    def begin(self, now: float) -> None:
        self._began_at, self._until = now, now + self._seconds

    def heard(self, now: float, *, backlog: bool) -> None:
        if now - self._heard_at > _SILENCE:
            self.begin(now)
        elif backlog and now < self._until:
            self._until = max(
                self._until, min(now + min(self._seconds, MINUTE), self._began_at + _LONGEST_DRAIN)
            )
        self._heard_at = now

    def looked(self, now: float) -> None:
        """The chain has answered. If it and the meters were both gone, the fault was here."""
        stepped_back = now < self._began_at - MINUTE
        if stepped_back or now - max(self._heard_at, self._looked_at) > _SILENCE:
            self.begin(now)
        self._looked_at = now

    def is_on(self, now: float) -> bool:
        return now < self._until


# How far a meter's clock may run ahead of the custodian's.
_MAX_LEAD = 2 * MINUTE


class _Outcome(NamedTuple):
    length: int
    ended: bool
    refused: str | None
    # Set if the chain has moved on.
    extended: tuple[Chain, Sequence[Sample]] | None = None
    # Each with its signer.
    tallies: Sequence[tuple[Tally, str]] = ()


class Intake:
    def __init__(self, database: Database, domain: Domain, roster: Roster, drain: Drain) -> None:
        self._database = database
        self._domain = domain
        self._roster = roster
        self._drain = drain
        self._run = secrets.token_hex(8)
        self._refusals_logged: tuple[int, set[str]] = (0, set())

    def take(self, uploads: Sequence[Upload], now: float) -> list[Receipt]:
        """Store the valid samples of uploads from different machines, with one write to the disk."""
        machines, ids = self._roster.machines or {}, [upload.machine_id for upload in uploads]
        hours = {upload.hour_start for upload in uploads}
        with self._database.writing() as db:
            found = inbox.find_chains(db, chains.c.machine_id.in_(ids), chains.c.hour_start.in_(hours))
            held = {(chain.machine_id, chain.hour_start): chain for chain in found}
            outcomes = [
                self._judge(
                    db, sent, machines.get(sent.machine_id), held.get((sent.machine_id, sent.hour_start)), now
                )
                for sent in uploads
            ]
            extended = [outcome.extended for outcome in outcomes if outcome.extended]
            inbox.extend_chains(db, extended)
            inbox.store_tallies(db, [signed for outcome in outcomes for signed in outcome.tallies])
            upsert(
                db,
                meters,
                [
                    _heard(sent, now)
                    for sent, outcome in zip(uploads, outcomes, strict=True)
                    if outcome.extended
                ],
            )
            oldest = inbox.oldest_hours(db, ids)

        if extended:
            self._drain.heard(now, backlog=any(chain.hour_start + HOUR < now for chain, _ in extended))
            metrics.SAMPLES.inc(sum(len(added) for _, added in extended))
        for sent, outcome in zip(uploads, outcomes, strict=True):
            if outcome.refused:
                self._report(sent, outcome.refused, now, listed=sent.machine_id in machines)
        return [
            Receipt(outcome.length, outcome.ended, outcome.refused, now, self._run, oldest.get(machine_id))
            for machine_id, outcome in zip(ids, outcomes, strict=True)
        ]

    def _judge(
        self, db: Connection, upload: Upload, machine: Machine | None, stored: Chain | None, now: float
    ) -> _Outcome:
        hour_start = upload.hour_start
        if machine and hour_start < machine.first_hour:
            return _Outcome(0, False, TOO_EARLY)
        if machine is None or hour_start % HOUR or not machine.serves(machine.site, hour_start):
            return _Outcome(0, False, "the Registry does not list this machine at this site in that hour")
        if hour_start > now + _MAX_LEAD:
            return _Outcome(0, False, "the hour has not begun; check both clocks")
        if hour_start < self._roster.next_hour - MAX_LATENESS:
            return _Outcome(0, False, f"the hour closed over {MAX_LATENESS // DAY} days ago")

        for number, tally in enumerate(upload.tallies):
            fits = tally.last_hour == hour_start and len(tally.hours) <= TALLY_HOURS
            if not (fits and tally.is_of(machine, self._domain)):
                # Without its end, the meter goes on offering the hour.
                outcome = self._judge_samples(db, replace(upload, end=None), machine, stored, now)
                refused = f"tally {number}: the listed meter did not sign it at the end of this hour"
                return outcome._replace(refused=outcome.refused or refused)
        # A tally stands on its own signature, so it is kept even if the samples are refused.
        signed = [(tally, machine.meter_key_at(hour_start)) for tally in upload.tallies]
        return self._judge_samples(db, upload, machine, stored, now)._replace(tallies=signed)

    def _judge_samples(
        self, db: Connection, upload: Upload, machine: Machine, stored: Chain | None, now: float
    ) -> _Outcome:
        hour_start = upload.hour_start
        rules = SampleChain(self._domain, machine.machine_id, hour_start, machine.gpus)
        meter = machine.meter_key_at(hour_start)
        # What another key signed does not count: governance replaced it, and this custodian heard late.
        held = (
            stored
            if stored and stored.meter == meter
            else Chain(machine.machine_id, hour_start, meter, rules.start())
        )
        repeated = held.head.length - upload.offset
        if repeated < 0:
            return _Outcome(held.head.length, held.ended, "earlier samples are missing; send them first")
        if repeated and upload.samples and _contradicts(upload, inbox.read_samples(db, held)):
            return _Outcome(upload.offset, False, "other samples of this hour were signed first")

        reached, added, refused = _follow(rules, held, upload.samples[repeated:], upload.end, now)
        if reached is held:
            return _Outcome(held.head.length, held.ended, refused)
        if stored and stored is not held:
            inbox.drop_chains(db, hour_start, [machine.machine_id])
        return _Outcome(reached.head.length, reached.ended, refused, (reached, added))

    def _report(self, upload: Upload, reason: str, now: float, *, listed: bool) -> None:
        metrics.UPLOADS_REFUSED.labels("invalid").inc()
        # Anyone can be refused, so a machine is logged once an hour, and a stranger never.
        if self._refusals_logged[0] != now // HOUR:
            self._refusals_logged = (int(now // HOUR), set())
        if listed and upload.machine_id not in self._refusals_logged[1]:
            self._refusals_logged[1].add(upload.machine_id)
            hour, machine_id = hour_name(upload.hour_start), upload.machine_id
            log.warning("refused", f"Refused {hour} of {machine_id}: {reason}", machine=machine_id, hour=hour)


def _heard(upload: Upload, now: float) -> dict[str, object]:
    skew = None if upload.sent_at is None else round(upload.sent_at - now)
    return {"machine_id": upload.machine_id, "heard_at": int(now), "skew": skew}


def _contradicts(upload: Upload, stored: Sequence[Sample]) -> bool:
    pairs = zip(upload.samples, stored[upload.offset :], strict=False)
    return any(sent is None or sent.sample != sample for sent, sample in pairs)


def _follow(
    rules: SampleChain, held: Chain, offered: Sequence[SignedSample | None], end: bytes | None, now: float
) -> tuple[Chain, list[Sample], str | None]:
    """Follow the chain up to the first sample that is not acceptable, and say why that one is not."""

    def signed(head: Head, signature: bytes, *, ended: bool) -> bool:
        return recover(rules.checkpoint(head, ended=ended), signature) == held.meter

    steps, refused = _well_formed(rules, held, offered, now)
    # A signature covers every sample before it, so an earlier one is tried only if the later ones fail.
    end = None if refused or held.ended else end
    if end and signed(steps[-1][0] if steps else held.head, end, ended=True):
        held = held._replace(ended=True, signature=end)
    elif steps and not signed(steps[-1][0], steps[-1][1].signature, ended=False):
        bad = next(
            index for index, (head, sent) in enumerate(steps) if not signed(head, sent.signature, ended=False)
        )
        steps = steps[:bad]
        refused = f"sample {held.head.length + bad}: the listed meter {held.meter} did not sign it"
    elif end:
        refused = f"the listed meter {held.meter} did not sign the hour's end"

    if not steps:
        return held, [], refused
    (head, last), added = steps[-1], [sent.sample for _, sent in steps]
    signature = held.signature if held.ended else last.signature
    return (
        held._replace(head=head, signature=signature, sums=held.sums.plus(Readings.of(added))),
        added,
        refused,
    )


def _well_formed(
    rules: SampleChain, held: Chain, offered: Sequence[SignedSample | None], now: float
) -> tuple[list[tuple[Head, SignedSample]], str | None]:
    steps: list[tuple[Head, SignedSample]] = []
    head, last_minute = held.head, (now + _MAX_LEAD - held.hour_start) // MINUTE
    try:
        for sent in offered:
            if held.ended:
                raise InvalidSampleError("the meter has ended this hour")
            if sent is None:
                raise InvalidSampleError("it is malformed or a reading is out of range")
            if sent.sample.minute > last_minute:
                raise InvalidSampleError("its minute has not begun; check both clocks")
            head = rules.extend(head, sent.sample)
            steps.append((head, sent))
    except InvalidSampleError as error:
        return steps, f"sample {head.length}: {error}"
    return steps, None
