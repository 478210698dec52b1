"""Turns an audit's findings into challenges, and sends them."""

import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

from sqlalchemy import select
from web3.contract.contract import ContractFunction

from sledger.audit.index import Index
from sledger.audit.reading import load
from sledger.audit.results import Level
from sledger.audit.schema import findings
from sledger.bundles.layout import HOUR_FILE, MAX_FILE_BYTES, Hour, ProofFile, proof_file
from sledger.bundles.sources import Location, Source, bundle_limits, on_disk
from sledger.chain.contracts import Contracts
from sledger.errors import InputError, RefusedError, SledgerError
from sledger.market.parties import Step
from sledger.protocol.fields import pack_id
from sledger.protocol.listings import Machine, PostedHour
from sledger.protocol.records import SignedRecord, record_hash, signed_values
from sledger.protocol.signing import Key
from sledger.protocol.tree import Tree, root_of
from sledger.protocol.units import FINALITY, HOUR, hour_name
from sledger.protocol.verdicts import Verdict, check_proof, check_rules
from sledger.system.files import read_bytes

T = TypeVar("T")

_RETRY_SECONDS = 600


class _Leaf(NamedTuple):
    record: SignedRecord
    digest: bytes
    position: int
    proof: tuple[bytes, ...]

    @property
    def struct(self) -> tuple[object, ...]:
        return signed_values(self.record), self.position, list(self.proof)


class Challenger:
    def __init__(self, contracts: Contracts, key: Key, site: str, source: Source) -> None:
        self._contracts, self._market, self._key = contracts, contracts.market, key
        self._site, self._source = site, source
        self._examined: set[tuple[int, PostedHour]] = set()
        self._retry_at: dict[int, float] = {}

    def round(self, index: Index, since: int, until: int) -> Iterator[Step]:
        """Of the hours that failed or are void, each that can still be slashed for gets one step."""
        found = findings.c
        suspect = (found.level == Level.FAILED.value) | (found.cause == "void")
        within = found.site == self._site, found.batch == 0, found.hour_start.between(since, until - 1)
        with index.reading() as db:
            hours = list(
                db.scalars(
                    select(found.hour_start).where(*within, suspect).distinct().order_by(found.hour_start)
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
        for fault, call in self._faults(hour, posted):
            try:
                transaction = node.send(call, self._key)["transactionHash"].to_0x_hex()
            except RefusedError as error:
                if error.reason == "NoFault":
                    continue
                self._examined.add((hour, posted))
                raise
            yield Step(f"Challenge {hour_name(hour)} for {fault}", transaction)
            return
        self._examined.add((hour, posted))
        if not posted.voided:
            yield Step(f"{hour_name(hour)} has no fault of a kind that the chain can check")

    def _faults(self, hour: int, posted: PostedHour) -> Iterator[tuple[str, ContractFunction]]:
        functions, where = self._market.challenges.functions, (pack_id(self._site), hour)
        leaves, machines = self._leaves(hour, posted), self._contracts.registry.machines(self._site)
        for leaf in leaves:
            if self._breaks_a_rule(leaf.record, hour, machines.get(leaf.record.machine_id)):
                yield (
                    f"a broken rule in {leaf.record.machine_id}",
                    functions.challengeRecord(*where, leaf.struct),
                )
        for one, other in pairwise(leaves):
            if one.record.machine_id == other.record.machine_id and one.position != other.position:
                yield (
                    f"two records of {one.record.machine_id}",
                    functions.challengeDuplicate(*where, one.struct, other.struct),
                )

        before = self._contracts.ledger.hour(self._site, hour - HOUR)
        if before is None or before.voided or posted.voided or posted.posted_at > before.posted_at + FINALITY:
            return
        previous = {leaf.record.machine_id: leaf for leaf in self._leaves(hour - HOUR, before)}
        for leaf in leaves:
            if (earlier := previous.get(leaf.record.machine_id)) and leaf.record.prev_hash != earlier.digest:
                yield (
                    f"a broken chain of {leaf.record.machine_id}",
                    functions.challengeChain(*where, leaf.struct, earlier.struct),
                )

    def _breaks_a_rule(self, record: SignedRecord, hour: int, machine: Machine | None) -> bool:
        return (
            (record.site, record.hour_start) != (self._site, hour)
            or check_rules(record, machine) is not Verdict.Valid
            or bool(machine and machine.first_hour == hour and any(record.prev_hash))
        )

    def _leaves(self, hour: int, posted: PostedHour) -> list[_Leaf]:
        """The records that can be shown to be in the posted tree, by machine."""
        location, summary = Location(Hour(self._site, hour), posted.summary.cid), posted.summary
        with on_disk(self._source, location, bundle_limits(summary.record_count)) as folder:
            names = sorted(path.stem for path in folder.glob("*.json") if path.name != HOUR_FILE)
            records = {
                name: record for name in names if (record := _read(SignedRecord, folder, f"{name}.json"))
            }
            digests = {name: record_hash(record, self._contracts.domain) for name, record in records.items()}
            # A cheat may leave the proofs out, or publish only some of its records.
            if root_of(list(digests.values())) == summary.root:
                tree = Tree(list(digests.values()))
                places = {name: (position, tree.proof(position)) for position, name in enumerate(digests)}
            else:
                proofs = {name: _read(ProofFile, folder, proof_file(name)) for name in records}
                places = {name: (proof.index, proof.proof) for name, proof in proofs.items() if proof}
        leaves = (_Leaf(records[name], digests[name], *place) for name, place in places.items())
        proved = (leaf for leaf in leaves if check_proof(*leaf[1:], posted) is Verdict.Valid)
        return sorted(proved, key=lambda leaf: leaf.record.machine_id)


def _read(shape: type[T], folder: Path, name: str) -> T | None:
    try:
        return load(shape, lambda name: read_bytes(folder / name, MAX_FILE_BYTES), name)
    except InputError:
        return None
