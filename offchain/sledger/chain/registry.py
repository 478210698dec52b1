"""The Registry, read as Python values."""

from typing import Any, NamedTuple

from web3.contract.contract import Contract

from sledger.chain.node import Node
from sledger.errors import RefusedError
from sledger.protocol.fields import pack_id, unpack_id
from sledger.protocol.listings import STATUSES, Machine, MeterKey
from sledger.protocol.units import YEAR_10000

_PAGE = 500


class Site(NamedTuple):
    key: str | None
    key_count: int
    first_hour: int
    suspended: bool
    operator: str
    machine_count: int
    revision: int
    next_key: str | None

    @classmethod
    def of(cls, fields: Any) -> "Site":
        listed = cls(*fields)
        return listed._replace(key=_or_none(listed.key), next_key=_or_none(listed.next_key))


class CustodianKey(NamedTuple):
    address: str
    accepted_at: int
    void_since: int | None


class Registry:
    def __init__(self, node: Node, contract: Contract) -> None:
        self.node = node
        self.contract = contract
        self.functions = contract.functions

    def owner(self) -> str:
        return str(self.node.call(self.functions.owner()))

    def pending_owner(self) -> str | None:
        return _or_none(self.node.call(self.functions.pendingOwner()))

    def site(self, site: str, block: int | None = None) -> Site:
        return Site.of(self.node.call(self.functions.getSite(pack_id(site)), block=block))

    def keys(self, site: str, block: int | None = None) -> list[CustodianKey]:
        calls = [self.functions.getKey(pack_id(site), n) for n in range(self.site(site, block).key_count)]
        found = self.node.call_all(calls, block=block)
        return [
            CustodianKey(address, accepted_at, void_since or None)
            for address, accepted_at, void_since in found
        ]

    def machine(self, machine_id: str, block: int | None = None) -> Machine:
        return _machine(
            machine_id, self.node.call(self.functions.getMachine(pack_id(machine_id)), block=block)
        )

    def find_machine(self, machine_id: str, block: int | None = None) -> Machine | None:
        try:
            return self.machine(machine_id, block)
        except RefusedError as error:
            if error.reason != "UnknownMachine":
                raise
            return None

    def machines(self, site: str) -> dict[str, Machine]:
        """Every machine that the site ever enrolled."""
        return self.listing(site)[1]

    def listing(self, site: str, block: int | None = None) -> tuple[int, dict[str, Machine]]:
        """With its revision. Both are of one block, since one URL can hide nodes at several heights."""
        block, machines = block or self.node.head().number, {}
        state = self.site(site, block)
        for offset in range(0, state.machine_count, _PAGE):
            ids, listed = self.node.call(
                self.functions.getMachines(pack_id(site), offset, _PAGE), block=block
            )
            for machine_id, fields in zip(map(unpack_id, ids), listed, strict=True):
                machines[machine_id] = _machine(machine_id, fields)
        return state.revision, machines


def _or_none(address: str | None) -> str | None:
    return address if address and int(address, 16) else None


def _machine(machine_id: str, fields: Any) -> Machine:
    site, gpus, first_hour, last_hour, status, model, meter_keys = fields
    return Machine(
        machine_id,
        unpack_id(site),
        gpus,
        first_hour,
        None if last_hour >= YEAR_10000 else last_hour,
        STATUSES[status],
        model,
        tuple(MeterKey(*key) for key in meter_keys),
    )
