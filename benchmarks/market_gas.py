"""Gas of each step on the market, on anvil, beside a plain transfer of its token."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from eth_typing import HexStr
from figures import Figure, report
from gas import MODEL, START, add_site, enrol, key
from web3.contract.contract import ContractFunction
from web3.types import RPCEndpoint

from sledger.chain.market import Policy
from sledger.demo.chain import DevChain, anvil
from sledger.protocol.fields import keccak, pack_id
from sledger.protocol.listings import Summary, summarise
from sledger.protocol.quotes import Quote
from sledger.protocol.records import Record, record_hash, signed_values
from sledger.protocol.signing import Domain, Key, abi_words
from sledger.protocol.tallies import TALLY_WINDOW, Tally
from sledger.protocol.tree import Tree
from sledger.protocol.units import DAY, HOUR, MINUTE

SITE = "IAD-4"
MACHINE_IDS = [f"CR-{number:05}" for number in range(1024)]
RATE, BOND, FUNDS = 799_200, 10**11, 10**12
MOST_SHED, BATCH = 16, 50

GOVERNANCE, PROVIDER, CUSTODIAN = key("governance"), key("operator"), key("custodian")
RENTER, KEEPER, CHALLENGER, AGENT = key("renter"), key("keeper"), key("challenger"), key("agent")

PERMIT = keccak(b"Permit(address owner,address spender,uint256 value,uint256 nonce,uint256 deadline)")


class Site:
    """A site on a new market. Its clock moves only when told to, so every run gives the same figures."""

    def __init__(self, chain: DevChain) -> None:
        self.chain, self.node = chain, chain.node
        self.node.web3.manager.request_blocking(RPCEndpoint("anvil_setBlockTimestampInterval"), [0])
        for account in (GOVERNANCE, PROVIDER, RENTER, KEEPER, CHALLENGER, AGENT):
            chain.fund(account.address)
        self.contracts = chain.deploy(GOVERNANCE, market=True)
        self.market, self.token = self.contracts.market, self.contracts.settlement.token()
        self.deployed_by = self.node.web3.eth.block_number
        first_hour = add_site(chain, self.contracts, SITE, CUSTODIAN)
        enrol(self.contracts, SITE, MACHINE_IDS)
        # A site in its first day is cheaper to book, since it cannot be behind yet.
        chain.advance_to(first_hour + 2 * DAY)
        self.catch_up()

    def step(self, what: str, call: ContractFunction, sender: Key, event: str, times: int = 1) -> Figure:
        """A step that did something else, as an early `settle` does, must not pass for a cheap one."""
        market, receipt = self.market, self.chain.send(call, sender)
        parts = (
            market.contract,
            market.require_current(),
            market.leases,
            market.rentals,
            market.challenges,
            self.token,
        )
        topics = {each.topic for part in parts for each in part.all_events() if each.event_name == event}
        logged = sum(HexStr(log["topics"][0].to_0x_hex()) in topics for log in receipt["logs"])
        if logged != times:
            sys.exit(f"'{what}' logged {event} {logged} times and not {times}, so its gas means nothing.")
        return Figure(what, receipt["gasUsed"])

    def wait(self, seconds: int) -> None:
        self.chain.advance_to(self.node.time() + seconds)

    def catch_up(self) -> None:
        """Posts every hour that has ended, with any root. No payment reads it."""
        ledger, root = self.contracts.ledger, keccak(b"root")
        first = ledger.next_hour(SITE)
        summaries = [Summary(root, root, len(MACHINE_IDS), 0, 0, 0)] * ((self.node.time() - first) // HOUR)
        for offset in range(0, len(summaries), 100):
            posting = ledger.functions.postHours(
                pack_id(SITE), first + offset * HOUR, summaries[offset : offset + 100]
            )
            self.chain.send(posting, CUSTODIAN)

    def quoted(self, gpus: int) -> tuple[tuple[object, ...], bytes]:
        """For an hour on the first machine."""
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
        return (RENTER.address, *quote.signed_values()), PROVIDER.sign(quote.digest())

    def opening(self, gpus: int) -> ContractFunction:
        return self.market.leases.functions.open(*self.quoted(gpus))

    def booking(self, gpus: int, epochs: int, machine: int = 0) -> ContractFunction:
        quote = self.market.quote_rental(MACHINE_IDS[machine], gpus, epochs)
        return self.market.rentals.functions.book(
            pack_id(MACHINE_IDS[machine]), 2**gpus - 1, epochs, quote.total, quote.start, 24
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

    def tally(self, number: int, first_hour: int, minutes: Sequence[int]) -> tuple[object, ...]:
        """As `claim` takes it. Each of the booking's GPUs was seen for these minutes."""
        (booking,) = self.market.bookings([number])
        counts = [each * booking.gpus.bit_count() for each in minutes]
        tally = Tally(booking.machine_id, self.market.ref(booking), first_hour, tuple(counts), b"")
        return number, first_hour, counts, key(booking.machine_id).sign(tally.digest(self.contracts.domain))

    def fault(self, **changes: Any) -> tuple[int, list[tuple[object, ...]]]:
        """Posts the next hour with its first record changed. Gives the hour, and its first two leaves."""
        # A bond is slashed once for a day of posts.
        self.wait(DAY)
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
    # The market's five are the last to be deployed, each in a block of its own.
    for block in range(site.deployed_by - 4, site.deployed_by + 1):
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
    policy = Policy(8 * len(MACHINE_IDS), RATE // 2, 2 * RATE, max_epochs=65_000)
    keys = CUSTODIAN.address, site.contracts.registry.site(SITE).revision
    yield site.step("Provider: first bond, and vouch", market.addBond(name, BOND, *keys), PROVIDER, "Vouched")
    vouching = site.market.require_current().functions.vouch(name, PROVIDER.address, KEEPER.address, keys[1])
    yield site.step("Provider: vouch for new keys", vouching, PROVIDER, "Vouched")
    yield site.step("Provider: name an agent", market.setAgent(name, AGENT.address), PROVIDER, "AgentSet")
    for what, rate in (("offer a class", 2 * RATE), ("change an offer", RATE)):
        offering = market.setOffer(name, MODEL, rate, policy, 24, "https://gpus.example")
        yield site.step(f"Provider: {what}", offering, PROVIDER, "OfferSet")


def lease_figures(site: Site, gpus: int) -> list[Figure]:
    """A lease of 20 minutes, which its renter ends. It begins in an hour whose rate has yet to move."""
    leases, size = site.market.leases.functions, f"{gpus} of 8 GPUs"
    steps = [site.step(f"Renter: open a lease, {size}", site.opening(gpus), RENTER, "LeaseOpened")]
    lease, hour = site.market.booking_count(), site.node.time()
    site.wait(MINUTE)
    steps.append(
        site.step(f"Provider: report ready, {size}", leases.reportReady(lease), PROVIDER, "Rescheduled")
    )
    site.wait(20 * MINUTE)
    steps.append(site.step(f"Renter: end a lease, {size}", leases.end(lease), RENTER, "Vacated"))
    site.chain.advance_to(hour + HOUR)
    claim = leases.claim([site.tally(lease, hour, [20])])
    steps.append(site.step(f"Keeper: claim and close a lease, {size}", claim, KEEPER, "Receipt"))
    if site.market.lease(lease).seconds != 20 * MINUTE:
        sys.exit("The lease was not paid in full, so its gas means nothing.")
    return steps


def paid_figures(site: Site) -> Iterator[Figure]:
    site.wait(HOUR)
    first = sum(step.value for step in lease_figures(site, 1))
    yield from (steps := lease_figures(site, 1))
    yield Figure("A whole lease, from opening to settled", sum(step.value for step in steps), at_most=450_000)
    yield Figure("The same, as the first booking that its machine ever has", first)
    yield from lease_figures(site, 8)

    rentals = site.market.rentals.functions
    yield site.step("Renter: book a rental", site.booking(8, 2 * 168), RENTER, "RentalBooked")
    rental = site.market.booking_count()
    site.wait(HOUR)
    days = []
    for _ in range(14):
        site.wait(DAY)
        claim = rentals.claim([site.tally(rental, site.node.time() - DAY, [60] * 24)])
        days.append(site.step("", claim, KEEPER, "EpochsJudged").value)
    if site.market.rental(rental).settled != 2 * 168:
        sys.exit("The rental missed an hour, so its gas means nothing.")
    yield Figure("Keeper: a rental hour, claimed daily", sum(days) // (2 * 168), at_most=5000)

    site.catch_up()
    for machine in range(BATCH):
        site.chain.send(site.booking(1, 48, machine), RENTER)
    ids = range(rental + 1, rental + 1 + BATCH)
    site.wait(HOUR)
    days = []
    for _ in range(2):
        site.wait(DAY)
        claim = rentals.claim([site.tally(each, site.node.time() - DAY, [60] * 24) for each in ids])
        days.append(site.step("", claim, KEEPER, "EpochsJudged", BATCH).value)
    yield Figure(f"The same, for {BATCH} rentals in one transaction", sum(days) // (48 * BATCH))


def change_figures(site: Site) -> Iterator[Figure]:
    leases, rentals = site.market.leases.functions, site.market.rentals.functions
    site.catch_up()
    site.chain.send(site.opening(1), RENTER)
    lease = site.market.booking_count()
    site.chain.send(leases.reportReady(lease), AGENT)
    yield site.step("Renter: extend a lease", leases.extend(lease, *site.quoted(1)), RENTER, "LeaseExtended")
    site.chain.send(leases.end(lease), RENTER)

    site.chain.send(site.booking(8, 48), RENTER)
    rental = lease + 1
    site.wait(HOUR)
    yield site.step("Renter: extend a rental", rentals.extend(rental, 24, FUNDS), RENTER, "RentalExtended")
    yield site.step("Renter: cancel a rental", rentals.cancel(rental), RENTER, "RentalCutShort")
    yield site.step("Agent: end a rental", rentals.end(rental), AGENT, "Penalised")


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
    site.catch_up()
    epochs = market.bond(SITE).amount // market.quote_rental(MACHINE_IDS[0], 8, 1).total
    site.chain.send(site.booking(8, epochs - 3 * 24 * MOST_SHED, machine=1), RENTER)
    for machine in range(2, 2 + MOST_SHED):
        site.chain.send(site.booking(8, 3 * 24, machine), RENTER)
    for count in (MOST_SHED, 1):
        hour, (inflated, _) = site.fault(gross_usdc=9 * RATE)
        proving = market.challenges.functions.challengeRecord(pack_id(SITE), hour, inflated)
        what = f"Challenger: a broken rule, shedding {count} of the rentals"
        yield site.step(what, proving, CHALLENGER, "Shed", count)


def timeout_figures(site: Site) -> Iterator[Figure]:
    """Bookings that are never served."""
    market, send = site.market, site.chain.send
    leases, rentals = market.leases.functions, market.rentals.functions
    site.catch_up()
    send(site.opening(1), RENTER)
    site.wait(market.terms.ready_timeout)
    yield site.step("Keeper: expire a lease", leases.settleMany([market.booking_count()]), KEEPER, "Receipt")

    send(site.opening(1), RENTER)
    lease = market.booking_count()
    send(leases.reportReady(lease), AGENT)
    send(site.booking(8, 24, machine=2), RENTER)
    site.wait(TALLY_WINDOW + DAY + HOUR)
    yield site.step("Keeper: time out a lease", leases.settleMany([lease]), KEEPER, "Receipt")
    closing = rentals.settleMany([lease + 1])
    yield site.step("Keeper: time out a day of a rental, and close it", closing, KEEPER, "RentalClosed")


def leaving_figures(site: Site) -> Iterator[Figure]:
    market, name = site.market.functions, pack_id(SITE)
    yield site.step("Provider: unbond", market.unbond(name, BOND // 10), PROVIDER, "Unbonding")
    site.wait(site.market.terms.cool_down)
    yield site.step("Provider: collect", market.collectBond(name, PROVIDER.address), PROVIDER, "Unbonded")
    site.catch_up()
    # By now the rate has the most hours to catch up on that it ever can.
    yield site.step(
        "Renter: open a lease after an idle week, 1 of 8 GPUs", site.opening(1), RENTER, "LeaseOpened"
    )


def figures(site: Site) -> Iterator[Figure]:
    yield from baseline_figures(site)
    yield from deployment_figures(site)
    yield from vault_figures(site)
    yield from offer_figures(site)
    yield from paid_figures(site)
    yield from change_figures(site)
    yield from challenge_figures(site)
    yield from shedding_figures(site)
    yield from timeout_figures(site)
    yield from leaving_figures(site)


def main() -> int:
    with anvil(START) as url:
        return report(figures(Site(DevChain.running_at(url))))


if __name__ == "__main__":
    sys.exit(main())
