"""Listing a machine's owners, and selling a share."""

from collections import defaultdict
from collections.abc import Mapping

from sledger.chain.abi import Action
from sledger.chain.contracts import Contracts
from sledger.errors import InputError
from sledger.governance.sending import Plan, plan_one
from sledger.protocol.fields import pack_id
from sledger.protocol.invoices import MILLION, share_percent
from sledger.protocol.units import YEAR_10000, count

LEAST_SHARE = MILLION // 100

# Each costs about 25,000 gas, and each machine as much as three more.
_SHARES_IN_A_TRANSACTION = 300

# Each owner's millionths.
Shares = Mapping[str, int]


def whole_machine(shares: list[tuple[str, int | None]]) -> dict[str, int]:
    """A sole owner needs no share. Raises ValueError."""
    if len(shares) == 1 and shares[0][1] is None:
        return {shares[0][0]: MILLION}
    owners = {owner: parts or 0 for owner, parts in shares}
    if len(owners) < len(shares):
        raise ValueError("an owner is named twice; add its shares together")
    if min(owners.values()) < LEAST_SHARE:
        raise ValueError("give each owner a share of at least 1%, as a percentage like 60")
    if (total := sum(owners.values())) != MILLION:
        raise ValueError(f"the shares add up to {share_percent(total)}%; make them add up to 100%")
    return owners


def listing_actions(contracts: Contracts, site: str, owners: Mapping[str, Shares]) -> list[Action]:
    """Machines that have just those owners are left out, so it can be run again."""
    if not owners:
        return []
    groups = defaultdict(list)
    for name, standing in contracts.invoicing.standings(list(owners), YEAR_10000).items():
        if not standing.owners:
            groups[tuple(owners[name].items())].append(name)
        elif standing.owners != owners[name]:
            raise InputError(
                f"{name} has other owners, and only they can change that, with `sledger owner sell`. "
                f"`sledger owner list {site}` shows them. Nothing was sent."
            )
    actions = []
    for shares, names in groups.items():
        size = _SHARES_IN_A_TRANSACTION // (len(shares) + 3)
        who = ", ".join(f"{owner} ({share_percent(parts)}%)" for owner, parts in shares)
        for page in (names[at : at + size] for at in range(0, len(names), size)):
            call = contracts.invoicing.payouts.setOwners(pack_id(site), list(map(pack_id, page)), shares)
            actions.append(Action(f"List {who} for {count(len(page), 'machine')} from {page[0]}", call))
    return actions


def sell(contracts: Contracts, seller: str, machine_id: str, buyer: str, parts: int | None) -> Plan:
    """With no `parts`, all of the seller's share."""
    contracts.registry.machine(machine_id)
    parts = parts or contracts.invoicing.standings([machine_id], YEAR_10000)[machine_id].owners.get(seller, 0)
    description = f"Give {share_percent(parts)}% of {machine_id} to {buyer}, from the next period on"
    return plan_one(
        description, contracts.invoicing.payouts.transferShare(pack_id(machine_id), buyer, parts), seller
    )
