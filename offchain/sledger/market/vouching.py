"""Which of a site's keys a provider has yet to vouch for."""

from typing import NamedTuple

from sledger.chain.contracts import Contracts
from sledger.protocol.fields import pack_id


class Unvouched(NamedTuple):
    """`keys` says what each is for, by its address. The other two are what vouching for them all sends."""

    keys: dict[str, str]
    custodian_key: str | None
    revision: int


def unvouched(contracts: Contracts, site: str, provider: str) -> Unvouched:
    """The custodian key is the present one, unless that is vouched for and another is named to follow it."""
    node, block = contracts.node, contracts.node.head()
    listed, functions = (
        contracts.registry.site(site, block.number),
        contracts.market.require_current().functions,
    )
    candidates = [key for key in (listed.key, listed.next_key) if key]
    answers = node.call_all(
        [functions.vouchOf(pack_id(site), provider, key) for key in (*candidates, provider)]
    )
    _, vouched_at, revision = answers.pop()
    new = next(
        (key for key, (is_vouched, *_) in zip(candidates, answers, strict=True) if not is_vouched), None
    )
    keys = {new: "custodian key"} if new else {}
    if not vouched_at or revision != listed.revision:
        for machine in contracts.registry.listing(site, block.number)[1].values():
            known = {key.address for key in machine.meter_keys if key.from_hour <= vouched_at}
            keys |= {
                key.address: f"meter key of {machine.machine_id}"
                for key in machine.meter_keys
                if key.address not in known
            }
    return Unvouched(keys, new or listed.key, listed.revision)
