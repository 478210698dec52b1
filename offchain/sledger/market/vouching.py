"""Which of a site's keys a provider has yet to vouch for."""

from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from sledger.chain.contracts import Contracts
from sledger.protocol.fields import pack_id


class Unvouched(NamedTuple):
    """`keys` says what each is for, by its address. The other two are what vouching for them all sends."""

    keys: dict[str, str]
    custodian_key: str | None
    revision: int


def unvouched(contracts: Contracts, site: str, provider: str) -> Unvouched:
    """The custodian key is the present one, unless that is vouched for and another is named to follow it.

    A suspended key may have been stolen, so it is never offered.
    """
    functions, block = contracts.market.require_current().functions, contracts.node.head().number
    listed = contracts.registry.site(site, block)
    present = None if listed.suspended else listed.key
    candidates = [key for key in (present, listed.next_key) if key]
    calls = [functions.vouchOf(pack_id(site), provider, key) for key in (*candidates, provider)]
    *answers, (_, vouched_at, revision) = contracts.node.call_all(calls, block=block)
    new = next(
        (key for key, (is_vouched, *_) in zip(candidates, answers, strict=True) if not is_vouched), None
    )
    keys = {new: "custodian key"} if new else {}
    if not vouched_at or revision != listed.revision:
        for machine in contracts.registry.listing(site, block)[1].values():
            # A key that is listed twice in a row is one key.
            for address, listings in groupby(machine.meter_keys, attrgetter("address")):
                if next(listings).from_hour > vouched_at:
                    keys[address] = f"meter key of {machine.machine_id}"
    return Unvouched(keys, new or present, listed.revision)
