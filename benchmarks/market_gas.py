"""Gas of each step on the market, on anvil, beside a plain transfer of its token."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any

from eth_typing import HexStr
from figures import Figure, report
from gas import MODEL, START, add_site, enrol, key
from web3.contract.contract import ContractFunction
from web3.types import RPCEndpoint

from sledger.chain.market import Policy
from sledger.demo.chain import DevChain, anvil
from sledger.protocol.fields import keccak, pack_id
from sledger.protocol.listings import summarise
from sledger.protocol.quotes import Quote
from sledger.protocol.records import LeaseLine, Record, charge_down, record_hash, sign_record, signed_values
from sledger.protocol.signing import Domain, Key, abi_words
from sledger.protocol.tree import Tree
from sledger.protocol.units import DAY, HOUR, MINUTE

SITE = "IAD-4"
MACHINE_IDS = [f"CR-{number:05}" for number in range(1024)]
RATE, BOND, FUNDS = 799_200, 10**10, 10**11
MOST_SHED = 16

GOVERNANCE, PROVIDER, CUSTODIAN = key("governance"), key("operator"), key("custodian")
RENTER, KEEPER, CHALLENGER = key("renter"), key("keeper"), key("challenger")

PERMIT = keccak(b"Permit(address owner,address spender,uint256 value,uint256 nonce,uint256 deadline)")


class Site:
    """A site on a new market. Its clock moves only when told to, so every run gives the same figures."""

    def __init__(self, chain: DevChain) -> None:
        self.chain, self.node = chain, chain.node
        self.node.web3.manager.request_blocking(RPCEndpoint("anvil_setBlockTimestampInterval"), [0])
        for account in (GOVERNANCE, PROVIDER, RENTER, KEEPER, CHALLENGER):
            chain.fund(account.address)
        self.contracts = chain.deploy(GOVERNANCE, market=True)
        self.market, self.token = self.contracts.market, self.contracts.settlement.token()
        self.deployed_by = self.node.web3.eth.block_number
        first_hour = add_site(chain, self.contracts, SITE, CUSTODIAN)
        enrol(self.contracts, SITE, MACHINE_IDS)
        chain.advance_to(first_hour)

    def step(self, what: str, call: ContractFunction, sender: Key, event: str, times: int = 1) -> Figure:
        """A step that did something else, as an early `settle` does, must not pass for a cheap one."""
        market, receipt = self.market, self.chain.send(call, sender)
        parts = (market.contract, market.leases, market.rentals, market.challenges, self.token)
        topics = {each.topic for part in parts for each in part.all_events() if each.event_name == event}
        logged = sum(HexStr(log["topics"][0].to_0x_hex()) in topics for log in receipt["logs"])
        if logged != times:
            sys.exit(f"'{what}' logged {event} {logged} times and not {times}, so its gas means nothing.")
        return Figure(what, receipt["gasUsed"])

    def wait(self, seconds: int) -> None:
        self.chain.advance_to(self.node.time() + seconds)

    def opening(self, gpus: int) -> ContractFunction:
        """A lease of an hour on the first machine."""
        leases, chain_id = self.market.leases, self.contracts.domain.chain_id
        quote = Quote(
            version=1,
            chain_id=chain_id,
            leases=leases.address,
            renter=RENTER.address,
            machine_id=MACHINE_IDS[0],
            gpus=tuple(range(gpus)),
            image="pytorch/pytorch:2.4",
            rate_usdc_per_gpu_hour=RATE,
            seconds=HOUR,
            max_cost_usdc=gpus * RATE,
            issued_at=self.node.time(),
            salt=keccak(abi_words(self.market.booking_count())),
            signature=bytes(65),
        )
        return leases.functions.open((RENTER.address, *quote.signed_values()), PROVIDER.sign(quote.digest()))

    def booking(self, gpus: int, epochs: int, machine: int = 0) -> ContractFunction:
        quote = self.market.quote_rental(MACHINE_IDS[machine], gpus, epochs)
        return self.market.rentals.functions.book(
            pack_id(MACHINE_IDS[machine]), 2**gpus - 1, epochs, quote.total, quote.start
        )

    def next_records(self) -> list[Record]:
        """Those of the next hour to post. They are not chained, which only a challenge looks at."""
        start, ref = self.contracts.ledger.next_hour(SITE), keccak(b"tenant")
        return [
            Record(1, name, SITE, start, 60, 28_800, 3412, RATE, 8 * RATE, ref, ref) for name in MACHINE_IDS
        ]

    def post(self, records: Sequence[Record]) -> Tree:
        start = records[0].hour_start
        tree = Tree([record_hash(record, self.contracts.domain) for record in records])
        self.chain.advance_to(start + HOUR)
        self.contracts.ledger.post_hour(
            SITE, start, summarise(records, tree.root, keccak(tree.root)), CUSTODIAN
        )
        return tree

    def evidence(self, rule: str, number: int, gpu_seconds: int) -> tuple[object, ...]:
        """Posts the next hour, with this booking alone on the first machine. Gives `prove`'s arguments."""
        domain, (first, *others) = self.contracts.domain, self.next_records()
        ref = keccak(abi_words(domain.chain_id, int(rule, 16), number))
        gross = charge_down(gpu_seconds, RATE)
        record = replace(first, gpu_seconds=gpu_seconds, gross_usdc=gross, tenant_ref=ref)
        proof = list(self.post([record, *others]).proof(0))
        claim = signed_values(record), sign_record(record, domain, CUSTODIAN).signature, 0, proof
        return number, claim, [astuple(LeaseLine(ref, gpu_seconds, RATE))]

    def fault(self, **changes: Any) -> tuple[int, list[tuple[object, ...]]]:
        """Posts the next hour with its first record changed. Gives the hour, and its first two leaves."""
        first, *others = self.next_records()
        records = [replace(first, **changes), *others]
        tree = self.post(records)
        return first.hour_start, [(signed_values(records[n]), n, list(tree.proof(n))) for n in (0, 1)]


def baseline_figures(site: Site) -> Iterator[Figure]:
    token = site.token.functions
    site.chain.send(token.mint(KEEPER.address, FUNDS), KEEPER)
    for payee in ("a new holder", "a holder"):
        transfer = token.transfer(key("payee").address, RATE)
        yield site.step(f"Baseline: an ERC-20 transfer to {payee}", transfer, KEEPER, "Transfer")


def deployment_figures(site: Site) -> Iterator[Figure]:
    eth = site.node.web3.eth
    names = {address: name for name, address in site.contracts.deployment.contracts.items()}
    # The market's four are the last to be deployed, each in a block of its own.
    for block in range(site.deployed_by - 3, site.deployed_by + 1):
        (receipt,) = eth.get_block_receipts(block)
        yield Figure(f"Deploy the {names[str(receipt['contractAddress'])]}", receipt["gasUsed"])


def vault_figures(site: Site) -> Iterator[Figure]:
    token, vault, send = site.token.functions, site.market.functions, site.chain.send
    address = site.market.contract.address
    for account in (GOVERNANCE, CHALLENGER, PROVIDER, RENTER, KEEPER):
        send(token.mint(account.address, 2 * FUNDS), account)
    # A payee's first credit fills a new slot, so the treasury and the challenger start with a balance too.
    for account in (GOVERNANCE, CHALLENGER, PROVIDER):
        send(token.approve(address, FUNDS), account)
        send(vault.deposit(FUNDS), account)
    yield site.step("Anyone: approve", token.approve(address, FUNDS), RENTER, "Approval")
    yield site.step("Anyone: first deposit", vault.deposit(FUNDS), RENTER, "Deposited")

    domain = Domain(site.contracts.domain.chain_id, site.token.address, site.node.call(token.name()))
    deadline = site.node.time() + HOUR
    signed = KEEPER.sign(domain.digest(PERMIT, int(KEEPER.address, 16), int(address, 16), FUNDS, 0, deadline))
    permitted = vault.depositWithPermit(FUNDS, deadline, signed[64], signed[:32], signed[32:64])
    yield site.step("Anyone: first deposit, with a permit", permitted, KEEPER, "Deposited")
    yield site.step("Anyone: withdraw", vault.withdraw(RATE, KEEPER.address), KEEPER, "Withdrawn")


def offer_figures(site: Site) -> Iterator[Figure]:
    market, name = site.market.functions, pack_id(SITE)
    # A rate that follows utilisation costs more gas than a fixed one.
    policy = Policy(8 * len(MACHINE_IDS), RATE // 2, 2 * RATE, max_epochs=10_000)
    yield site.step("Provider: bond", market.addBond(name, BOND), PROVIDER, "Bonded")
    yield site.step("Provider: name an agent", market.setAgent(name, KEEPER.address), PROVIDER, "AgentSet")
    for what, rate in (("offer a class", 2 * RATE), ("change an offer", RATE)):
        yield site.step(f"Provider: {what}", market.setOffer(name, MODEL, rate, policy), PROVIDER, "OfferSet")


def paid_figures(site: Site, gpus: int) -> Iterator[Figure]:
    """A lease and a rental that are served. Every past hour must have been posted."""
    market, size = site.market, f"{gpus} of 8 GPUs"
    leases, rentals = market.leases.functions, market.rentals.functions
    yield site.step(f"Renter: open a lease, {size}", site.opening(gpus), RENTER, "LeaseOpened")
    lease = market.booking_count()
    site.wait(MINUTE)
    yield site.step(f"Provider: report ready, {size}", leases.reportReady(lease), PROVIDER, "Rescheduled")
    site.wait(20 * MINUTE)
    yield site.step(f"Renter: end a lease, {size}", leases.end(lease), RENTER, "Vacated")
    yield site.step(f"Renter: book a rental, {size}", site.booking(gpus, 3), RENTER, "RentalBooked")
    rental = market.booking_count()

    proving = leases.prove(*site.evidence(market.leases.address, lease, 20 * MINUTE * gpus))
    yield site.step(f"Keeper: prove and close a lease, {size}", proving, KEEPER, "Receipt")
    for what in ("a first epoch", "a later epoch", "the last epoch and close"):
        proving = rentals.prove(*site.evidence(market.rentals.address, rental, HOUR * gpus))
        yield site.step(f"Keeper: prove {what}, {size}", proving, KEEPER, "EpochJudged")
    if market.rental(rental).settled != 3:
        sys.exit("The rental missed an epoch, so its gas means nothing.")


def challenge_figures(site: Site) -> Iterator[Figure]:
    challenges, name = site.market.challenges.functions, pack_id(SITE)
    hour, (inflated, _) = site.fault(gross_usdc=9 * RATE)
    proving = challenges.challengeRecord(name, hour, inflated)
    yield site.step("Challenger: a broken rule", proving, CHALLENGER, "Slashed")
    hour, twins = site.fault(machine_id=MACHINE_IDS[1])
    proving = challenges.challengeDuplicate(name, hour, *twins)
    yield site.step("Challenger: a duplicate", proving, CHALLENGER, "Slashed")
    hour, (_, unchained) = site.fault()
    proving = challenges.challengeChain(name, hour, unchained, twins[1])
    yield site.step("Challenger: a broken chain", proving, CHALLENGER, "Slashed")


def shedding_figures(site: Site) -> Iterator[Figure]:
    """One long rental fills the bond but for the short ones, which are newer and so are shed first."""
    market = site.market
    epochs = market.bond(SITE).amount // market.quote_rental(MACHINE_IDS[0], 8, 1).total
    site.chain.send(site.booking(8, epochs - 2 * MOST_SHED, machine=1), RENTER)
    for machine in range(2, 2 + MOST_SHED):
        site.chain.send(site.booking(8, 2, machine), RENTER)
    for count in (MOST_SHED, 1):
        hour, (inflated, _) = site.fault(gross_usdc=9 * RATE)
        proving = market.challenges.functions.challengeRecord(pack_id(SITE), hour, inflated)
        what = f"Challenger: a broken rule, shedding {count} of the rentals"
        yield site.step(what, proving, CHALLENGER, "Shed", count)


def timeout_figures(site: Site, gpus: int) -> Iterator[Figure]:
    """Bookings that are never served."""
    market, send, size = site.market, site.chain.send, f"{gpus} of 8 GPUs"
    leases, rentals = market.leases.functions, market.rentals.functions
    send(site.opening(gpus), RENTER)
    site.wait(market.terms.ready_timeout)
    yield site.step(
        f"Keeper: expire a lease, {size}", leases.expire(market.booking_count()), KEEPER, "Receipt"
    )

    send(site.opening(gpus), RENTER)
    lease = market.booking_count()
    send(leases.reportReady(lease), PROVIDER)
    site.wait(2 * HOUR + DAY)
    yield site.step(f"Keeper: time out a lease, {size}", leases.settle(lease), KEEPER, "Receipt")

    send(site.booking(gpus, 168), RENTER)
    site.wait(4 * HOUR + DAY)
    closing = rentals.settle(market.booking_count())
    yield site.step(f"Keeper: time out three epochs and close, {size}", closing, KEEPER, "RentalClosed")


def leaving_figures(site: Site) -> Iterator[Figure]:
    market, name = site.market.functions, pack_id(SITE)
    yield site.step("Provider: unbond", market.unbond(name, BOND // 10), PROVIDER, "Unbonding")
    site.wait(site.market.terms.cool_down)
    yield site.step("Provider: collect", market.collectBond(name), PROVIDER, "Unbonded")
    # By now the rate has the most hours to catch up on that it ever can.
    yield site.step(
        "Renter: open a lease after an idle week, 1 of 8 GPUs", site.opening(1), RENTER, "LeaseOpened"
    )


def figures(site: Site) -> Iterator[Figure]:
    yield from baseline_figures(site)
    yield from deployment_figures(site)
    yield from vault_figures(site)
    yield from offer_figures(site)
    for gpus in (1, 8):
        yield from paid_figures(site, gpus)
    yield from challenge_figures(site)
    yield from shedding_figures(site)
    for gpus in (1, 8):
        yield from timeout_figures(site, gpus)
    yield from leaving_figures(site)


def main() -> int:
    with anvil(START) as url:
        return report(figures(Site(DevChain.running_at(url))))


if __name__ == "__main__":
    sys.exit(main())
