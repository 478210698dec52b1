"""A day's work of one keeper, on anvil, for a site with many rentals. Exits with 1 if it could not keep up.

Each rental has one GPU. They begin evenly over a day, and no two of a machine in the same hour, so the keeper
reads a samples file for each. It makes a round every minute, as `--follow` does.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from figures import Figure, report
from gas import MODEL, START, add_site, enrol, key

from sledger.bundles.layout import hour_folder, samples_file
from sledger.bundles.sources import Folder
from sledger.chain.abi import calldata
from sledger.chain.contracts import Contracts
from sledger.chain.market import NOTICE_HOURS, Booking, Policy
from sledger.chain.node import Node
from sledger.demo.chain import DevChain, anvil
from sledger.demo.workload import GPUS, gpu_readings, gpu_uuids
from sledger.devices.gpus import GpuTracker
from sledger.market import Provider, Renter
from sledger.market.keeper import Keeper
from sledger.protocol.billing import Evidence
from sledger.protocol.codec import encode
from sledger.protocol.fields import keccak, pack_id
from sledger.protocol.listings import Summary
from sledger.protocol.samples import Sample
from sledger.protocol.tallies import TALLY_HOURS, Tally
from sledger.protocol.units import DAY, HOUR, MINUTE, hour_of
from tests.support.outside import outside

SITE, RATE, TERM = "IAD-4", 799_200, 168
# Ethereum's. The keeper waits for each transaction before it sends the next.
BLOCK_SECONDS = 12
POSTED_AT_MINUTE, BASELINE_CLAIMS = 2, 48
GOVERNANCE, PROVIDER, CUSTODIAN, RENTER, KEEPER = map(
    key, ("governance", "operator", "custodian", "renter", "keeper")
)


class Site:
    def __init__(self, chain: DevChain, bundles: Path, rentals: int) -> None:
        self.chain, self.node, self.bundles = chain, chain.node, bundles
        self.node.ask("anvil_setBlockTimestampInterval", 0)
        for account in (GOVERNANCE, PROVIDER, RENTER, KEEPER):
            chain.fund(account.address)
        self.contracts = chain.deploy(GOVERNANCE, market=True)
        self.market, self._machines = (
            self.contracts.market,
            [f"CR-{n:05}" for n in range(-(-rentals // GPUS))],
        )
        first_hour = add_site(chain, self.contracts, SITE, CUSTODIAN)
        enrol(self.contracts, SITE, self._machines)
        provider, funds = Provider(self.contracts, chain.wallet(PROVIDER)), rentals * TERM * RATE
        for party in (provider, Renter(self.contracts, chain.wallet(RENTER))):
            chain.send(self.contracts.settlement.token().functions.mint(party.address, funds), GOVERNANCE)
            party.deposit(funds)
        provider.add_bond(SITE, funds)
        provider.set_offer(SITE, MODEL, Policy(rentals, RATE, RATE))
        self.node.ask("anvil_impersonateAccount", RENTER.address)
        for hour in range(TALLY_HOURS):
            chain.advance_to(first_hour + hour * HOUR)
            self._book(range(hour, rentals, TALLY_HOURS))
        self.bookings = list(self.market.bookings(range(1, self.market.booking_count() + 1)))
        if len(self.bookings) != rentals:
            sys.exit("Some rentals were not booked, so the figures would mean nothing.")
        self.day = first_hour + DAY + HOUR
        self.post_until(self.day - HOUR)
        tracker = GpuTracker(gpu_uuids(0))
        self._readings = [
            tracker.sample(gpu_readings(0, n, [True] * GPUS), n * MINUTE, ()) for n in range(60)
        ]

    def _book(self, numbers: range) -> None:
        """Many to a block, and without the client's checks, to spare the time."""
        node, book = self.node, self.market.rentals.functions.book
        terms = TERM, TERM * RATE, hour_of(node.time()) + HOUR, NOTICE_HOURS
        sending = {"from": RENTER.address, "to": self.market.rentals.address, "gas": hex(10**6)}
        calls = (book(pack_id(self._machines[n // GPUS]), 1 << n % GPUS, *terms) for n in numbers)
        node.ask("evm_setAutomine", False)
        for call in calls:
            node.ask("eth_sendTransaction", {**sending, "data": calldata(call)})
        while int(node.ask("txpool_status")["pending"], 16):
            node.ask("evm_mine")
        node.ask("evm_setAutomine", True)

    def post_until(self, end: int) -> None:
        """With any root, since no payment reads it."""
        ledger, root = self.contracts.ledger, keccak(b"root")
        self.chain.advance_to(end)
        first = ledger.next_hour(SITE)
        summaries = [Summary(root, root, len(self._machines), 0, 0, 0)] * ((end - first) // HOUR)
        self.chain.send(ledger.functions.postHours(pack_id(SITE), first, summaries), CUSTODIAN)

    def tally(self, booking: Booking, end: int, hours: int = TALLY_HOURS) -> Tally:
        first = max(booking.start, end - hours * HOUR)
        tally = Tally(
            booking.machine_id, self.market.ref(booking), first, (60,) * ((end - first) // HOUR), b""
        )
        return replace(tally, signature=key(booking.machine_id).sign(tally.digest(self.contracts.domain)))

    def publish(self, end: int) -> None:
        """Only the files that the keeper needs of the hour that ends then. It fails if it reads another."""
        needed = {each.machine_id: list[Tally]() for each in self.bookings if each.start == end - DAY}
        for booking in self.bookings:
            if booking.machine_id in needed:
                needed[booking.machine_id].append(self.tally(booking, end))
        for machine_id, tallies in needed.items():
            holders: dict[bytes, tuple[int, ...]] = {each.holder: (n,) for n, each in enumerate(tallies)}
            samples = tuple(Sample(n, 3000, "pdu", False, holders, self._readings[n]) for n in range(60))
            path = hour_folder(self.bundles, SITE, end - HOUR) / samples_file(machine_id)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(
                encode(Evidence(1, machine_id, end - HOUR, True, None, {}, samples, tallies=tuple(tallies)))
            )
        self.post_until(end)


def baseline(site: Site) -> Iterator[Figure]:
    """One transaction for each hour of each rental, scaled up from the next hour of a few."""
    end, wallet, gas = site.day + DAY, site.chain.wallet(KEEPER), []
    site.chain.advance_to(end)
    for booking in site.bookings[:BASELINE_CLAIMS]:
        tally = site.tally(booking, end, hours=1)
        claim = booking.id, tally.first_hour, list(tally.gpu_minutes), tally.signature
        gas.append(wallet.send(site.market.rentals.functions.claim([claim]))["gasUsed"])
    transactions = len(site.bookings) * TALLY_HOURS
    yield Figure("Baseline: a claim for each rental and hour, transactions", transactions)
    yield Figure("  gas for each rental hour", sum(gas) / len(gas))
    yield Figure(f"  hours of waiting for {BLOCK_SECONDS}-second blocks", transactions * BLOCK_SECONDS / HOUR)


def figures(folder: Path, rentals: int) -> Iterator[Figure]:
    logging.disable()
    with anvil(START, "--prune-history", "8") as rpc, outside(rpc) as proxy:
        site = Site(DevChain.running_at(rpc), folder, rentals)
        contracts = Contracts(Node.at(proxy.url), site.contracts.deployment)
        keeper = Keeper(contracts, DevChain(contracts.node).wallet(KEEPER), SITE, Folder(folder))
        # Its start is not counted, and nothing is due yet.
        steps, seconds, own_seconds, gas = list(keeper.round()), 0.0, 0.0, 0
        proxy.calls.clear()
        for now in range(site.day, site.day + DAY, MINUTE):
            if now % HOUR == POSTED_AT_MINUTE * MINUTE:
                site.publish(hour_of(now))
            site.chain.advance_to(now)
            began, own = time.perf_counter(), time.thread_time()
            done = list(keeper.round(thorough=False))
            seconds += time.perf_counter() - began
            own_seconds += time.thread_time() - own
            steps += done
            gas += sum(
                receipt["gasUsed"] for each in done if (receipt := site.node.receipt(str(each.transaction)))
            )
        if errors := [step.error for step in steps if step.error]:
            sys.exit(f"The keeper failed, so its figures mean nothing: {errors[0]}")
        if site.market.balance(PROVIDER.address).free != rentals * TALLY_HOURS * RATE:
            sys.exit("The provider was not paid for a day of each rental, so the figures mean nothing.")

        yield from baseline(site)
        yield Figure(f"A day of {rentals:,} rentals, transactions", len(steps))
        yield Figure("  gas for each rental hour", gas / (rentals * TALLY_HOURS), at_most=5000)
        yield Figure("  gas in all, millions", gas / 10**6)
        yield Figure("  RPC calls", proxy.calls.total())
        yield Figure("  seconds in its rounds, with anvil's answers", seconds)
        yield Figure("  seconds of its own processor time", own_seconds)
        busy = seconds + len(steps) * BLOCK_SECONDS
        yield Figure(f"  hours in its rounds, with {BLOCK_SECONDS}-second blocks", busy / HOUR, at_most=24)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rentals", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report(figures(Path(scratch), parser.parse_args().rentals)))
