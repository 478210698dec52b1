"""Gas of the main operations on anvil, beside baselines and targets. Exits with 1 if a target is missed."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from eth_typing import HexStr
from web3.types import RPCEndpoint

from sledger.chain.contracts import Contracts
from sledger.demo.chain import DevChain, anvil
from sledger.governance.enrolling import enrolment_actions
from sledger.governance.machines_file import Enrolment
from sledger.protocol.fields import keccak
from sledger.protocol.ids import pack_id
from sledger.protocol.listings import Summary, summarise
from sledger.protocol.records import (
    Record,
    SignedSupplement,
    Supplement,
    record_hash,
    sign_record,
    signed_values,
)
from sledger.protocol.signing import Key
from sledger.protocol.tree import Tree
from sledger.protocol.units import DAY, HOUR
from sledger.protocol.verdicts import Claim

START = 1_790_503_200
POST_TARGET, VERIFY_TARGET = 103_000, 28_000
BATCH = 24
MODEL = "NVIDIA L40S"

# Deploys code that stores three words and does nothing else.
THREE_SLOTS = HexStr("0x6e600160005560016001556001600255600052600f6011f3")


class Figure(NamedTuple):
    what: str
    gas: int
    target: int | None = None


def key(name: str) -> Key:
    """The same in every run, so that the figures are too."""
    return Key(keccak(name.encode()))


def baseline(chain: DevChain) -> Figure:
    eth = chain.node.web3.eth
    created = eth.wait_for_transaction_receipt(
        eth.send_transaction({"from": eth.accounts[0], "data": THREE_SLOTS})
    )
    stored = eth.send_transaction({"from": eth.accounts[0], "to": str(created["contractAddress"])})
    return Figure(
        "Baseline: a transaction that fills three new slots",
        eth.wait_for_transaction_receipt(stored)["gasUsed"],
    )


def execution_gas(chain: DevChain, to: str, calldata: str) -> int:
    """From the first step of the trace to the last, with every slot cold."""
    call = {"to": to, "data": calldata}
    trace = chain.node.web3.manager.request_blocking(RPCEndpoint("debug_traceCall"), [call, "latest", {}])
    if int(trace["returnValue"], 16) != 1:
        sys.exit("The record did not verify, so its gas means nothing.")
    first, *_, last = trace["structLogs"]
    return int(first["gas"] - last["gas"] + last["gasCost"])


def supplement_figures(
    chain: DevChain, contracts: Contracts, custodian: Key, records: list[Record]
) -> Iterator[Figure]:
    """Posts half of each of these records as the site's next hour, and the other half as a batch."""
    ledger, domain, site, count = contracts.ledger, contracts.domain, records[0].site, len(records)
    halves = [replace(each, samples=30, gpu_seconds=13_680, gross_usdc=3_420_000) for each in records]
    hashes = [record_hash(half, domain) for half in halves]
    added = [
        replace(Supplement(*signed_values(half)), prev_hash=hashes[index])
        for index, half in enumerate(halves)
    ]
    hour, batch = Tree(hashes), Tree([record_hash(each, domain) for each in added])
    chain.advance_to(records[0].hour_start + HOUR)
    ledger.post_hour(site, records[0].hour_start, summarise(halves, hour.root, keccak(hour.root)), custodian)

    # A site's first batch is its dearest, since it also fills the slot that counts them.
    posted = ledger.post_supplements(site, 1, summarise(added, batch.root, keccak(batch.root)), custodian)
    yield Figure(f"Post a site's first batch, of {count:,}", posted["gasUsed"])

    def verifying(index: int) -> int:
        supplement = sign_record(added[index], domain, custodian, batch=1)
        assert isinstance(supplement, SignedSupplement)
        original = Claim(sign_record(halves[index], domain, custodian), index, hour.proof(index))
        call = ledger.supplement_calldata(supplement, index, batch.proof(index), original)
        return execution_gas(chain, ledger.contract.address, call)

    dearest = max(map(verifying, {0, count // 3, count - 1}))
    yield Figure(f"verifySupplement among {count:,}, execution only", dearest)


def add_site(chain: DevChain, contracts: Contracts, site: str, custodian: Key) -> int:
    """Returns its first hour."""
    functions, send = contracts.registry.functions, chain.node.send
    first_hour = (chain.node.time() // HOUR + 2) * HOUR
    chain.fund(custodian.address)
    send(
        functions.addSite(pack_id(site), first_hour, key("operator").address, custodian.address),
        key("governance"),
    )
    send(functions.acceptKey(pack_id(site)), custodian)
    return first_hour


def enrol(contracts: Contracts, site: str, ids: list[str]) -> int:
    """Returns the gas that it took."""
    machines = [Enrolment(name, 8, 0, key(name).address, MODEL, (f"SN-{name}",)) for name in ids]
    actions = enrolment_actions(contracts.registry, site, machines)
    return sum(contracts.node.send(action.call, key("governance"))["gasUsed"] for action in actions)


def site_figures(chain: DevChain, contracts: Contracts, count: int) -> Iterator[Figure]:
    site, custodian = f"IAD-{count}", key(f"custodian {count}")
    ledger, send = contracts.ledger, chain.node.send
    first_hour = add_site(chain, contracts, site, custodian)
    ids = [f"CR-{count}-{number:05}" for number in range(count)]
    yield Figure(f"Enrol, for each of {count:,} machines", enrol(contracts, site, ids) // count)

    def hour(number: int) -> tuple[list[Record], Tree, Summary]:
        start, ref = first_hour + number * HOUR, keccak(b"tenant")
        records = [
            Record(1, name, site, start, 60, 27_360, 3412, 900_000, 6_840_000, ref, ref) for name in ids
        ]
        tree = Tree([record_hash(record, contracts.domain) for record in records])
        return records, tree, summarise(records, tree.root, keccak(tree.root))

    chain.advance_to(first_hour + (2 + BATCH) * HOUR)
    posts = [ledger.post_hour(site, first_hour + n * HOUR, hour(n)[2], custodian)["gasUsed"] for n in (0, 1)]
    yield Figure(f"Post an hour of {count:,}", max(posts), POST_TARGET)
    batch = ledger.functions.postHours(
        pack_id(site), first_hour + 2 * HOUR, [hour(2 + n)[2] for n in range(BATCH)]
    )
    yield Figure(f"Post, for each of {BATCH} hours of {count:,}", send(batch, custodian)["gasUsed"] // BATCH)

    records, tree, _ = hour(1)
    calls = (
        ledger.verify_calldata(
            sign_record(records[index], contracts.domain, custodian), index, tree.proof(index)
        )
        for index in {0, count // 3, count - 1}
    )
    verifying = max(execution_gas(chain, ledger.contract.address, call) for call in calls)
    yield Figure(f"verifyRecord among {count:,}, execution only", verifying, VERIFY_TARGET)
    yield from supplement_figures(chain, contracts, custodian, hour(2 + BATCH)[0])


def settlement_figures(chain: DevChain, contracts: Contracts) -> Iterator[Figure]:
    """On the site of one machine."""
    site, send, settlement = pack_id("IAD-1"), chain.node.send, contracts.settlement
    governance, tenant, payees = (
        key("governance"),
        key("tenant"),
        [key(role) for role in ("owner", "power", "fee")],
    )
    terms = (payees[0].address, 110_000, 4000, 1500, payees[1].address, payees[2].address)
    send(settlement.functions.setTerms(site, 0, terms), governance)
    first = settlement.first_day("IAD-1") or 0
    chain.advance_to(first + 31 * DAY)
    start = contracts.ledger.next_hour("IAD-1")
    hours = [Summary(bytes(32), bytes(32), 1, 27_360, 3412, 6_840_000)] * ((first + DAY - start) // HOUR)
    send(contracts.ledger.functions.postHours(site, start, hours), key("custodian 1"))
    for account in (tenant, payees[0]):
        chain.fund(account.address)
    send(settlement.token().functions.mint(tenant.address, 10**12), tenant)
    send(settlement.token().functions.approve(settlement.contract.address, 10**12), tenant)

    month = [(first + number * DAY, 164_160_000) for number in range(31)]
    yield Figure("Pay for 31 open days", send(settlement.functions.pay(site, month), tenant)["gasUsed"])
    yield Figure(
        "Close a paid day of 24 hours", send(settlement.functions.closeDay(site, first), tenant)["gasUsed"]
    )
    yield Figure("Pay for one closed day", send(settlement.functions.pay(site, month[:1]), tenant)["gasUsed"])
    yield Figure("Withdraw", send(settlement.functions.withdraw(payees[0].address), payees[0])["gasUsed"])


def main() -> int:
    with anvil(START) as url:
        chain = DevChain.running_at(url)
        chain.fund(key("governance").address)
        contracts = chain.deploy(key("governance"), settles=True)
        figures = [baseline(chain), *site_figures(chain, contracts, 1), *site_figures(chain, contracts, 1024)]
        figures += settlement_figures(chain, contracts)
    missed = [figure for figure in figures if figure.target and figure.gas > figure.target]
    for figure in figures:
        target = f"  {'MISSES' if figure in missed else 'within'} {figure.target:,}" if figure.target else ""
        print(f"{figure.what:<52}{figure.gas:>9,}{target}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
