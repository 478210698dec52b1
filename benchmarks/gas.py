"""Gas of the main operations on anvil, beside baselines and targets. Exits with 1 if a target is missed."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from eth_abi.abi import encode
from eth_typing import HexStr
from figures import Figure, report
from web3.contract.contract import Contract
from web3.types import RPCEndpoint

from sledger.chain.abi import artifact
from sledger.chain.contracts import Contracts
from sledger.chain.wallet import Wallet
from sledger.demo.chain import DevChain, anvil
from sledger.governance.machines import enrolment_actions
from sledger.governance.machines_file import Enrolment
from sledger.protocol.fields import keccak, pack_id
from sledger.protocol.invoices import HOLD, MILLION, Amounts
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
POST_TARGET, BATCH_TARGET, VERIFY_TARGET = 103_000, 85_000, 28_000
COLLECT_TARGET = 200_000
BATCH = 24
MONTH = 30 * DAY
MODEL = "NVIDIA L40S"
NOBODY = "0x" + "00" * 20
EAS = Path(__file__).parent.parent / ".cache/published/eas/artifacts/contracts"

# Deploys code that stores three words and does nothing else.
THREE_SLOTS = HexStr("0x6e600160005560016001556001600255600052600f6011f3")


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
    functions, send = contracts.registry.functions, chain.send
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
    return sum(Wallet(contracts.node, key("governance")).send(action.call)["gasUsed"] for action in actions)


def site_figures(chain: DevChain, contracts: Contracts, count: int) -> Iterator[Figure]:
    site, custodian = f"IAD-{count}", key(f"custodian {count}")
    ledger, send = contracts.ledger, chain.send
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
    yield Figure(
        f"Post, for each of {BATCH} hours of {count:,}",
        send(batch, custodian)["gasUsed"] // BATCH,
        BATCH_TARGET,
    )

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

    # The one post that looks up both the hour before and a change in the count.
    send(
        contracts.registry.functions.retireMachine(pack_id(ids[0]), first_hour + 365 * DAY), key("governance")
    )
    chain.advance_to(first_hour + (4 + BATCH) * HOUR)
    posted = ledger.post_hour(site, first_hour + (3 + BATCH) * HOUR, hour(3 + BATCH)[2], custodian)
    yield Figure(f"Post an hour of {count:,} while a change of machines is due", posted["gasUsed"])


def attestation_figures(chain: DevChain) -> Iterator[Figure]:
    """The Ethereum Attestation Service's published bytecode, given what a post of 1,024 machines is given."""
    send, web3, attester = chain.send, chain.node.web3, key("attester")
    chain.fund(attester.address)

    def create(name: str, *arguments: str) -> Contract:
        compiled = json.loads((EAS / f"{name}.sol" / f"{name}.json").read_bytes())
        factory = web3.eth.contract(abi=compiled["abi"], bytecode=compiled["bytecode"])
        address = send(factory.constructor(*arguments), attester)["contractAddress"]
        assert address
        return web3.eth.contract(address, abi=compiled["abi"])

    schemas = create("SchemaRegistry")
    attestations = create("EAS", schemas.address).functions
    fields = "bytes32 site,uint64 hourStart,bytes32 root,bytes32 cid,uint24 recordCount,"
    fields += "uint40 gpuSeconds,uint40 energyWh,uint64 grossUsdc"
    register = schemas.functions.register(fields, NOBODY, True)
    schema = chain.node.call(register)
    send(register, attester)

    def hour(number: int) -> tuple[object, ...]:
        root, totals = keccak(number.to_bytes(1)), (1024 * each for each in (1, 27_360, 3412, 6_840_000))
        values = pack_id("IAD-1024"), START + number * HOUR, root, keccak(root), *totals
        return (
            NOBODY,
            0,
            True,
            bytes(32),
            encode([field.split()[0] for field in fields.split(",")], values),
            0,
        )

    yield Figure(
        "Baseline: EAS attests the same hour",
        send(attestations.attest((schema, hour(0))), attester)["gasUsed"],
    )
    batch = attestations.multiAttest([(schema, [hour(1 + number) for number in range(BATCH)])])
    yield Figure(f"Baseline: EAS, for each of {BATCH} hours", send(batch, attester)["gasUsed"] // BATCH)


def settlement_figures(chain: DevChain, contracts: Contracts) -> Iterator[Figure]:
    """On the site of one machine."""
    site, send, settlement = pack_id("IAD-1"), chain.send, contracts.settlement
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


class InvoicedSite:
    """One tenant rents all of its machines. None of its parties has been paid before."""

    def __init__(self, chain: DevChain, contracts: Contracts, count: int) -> None:
        name, send, governance = f"FRA-{count}", chain.send, key("governance")
        self._chain, self._site, self._ref = chain, pack_id(name), keccak(name.encode())
        self._issuer, self._tenant = key(f"issuer {count}"), key(f"tenant {count}")
        settlement, token = contracts.settlement.contract, contracts.settlement.token().functions
        self._payouts, self._invoices = (
            chain.node.web3.eth.contract(address, abi=artifact(part)["abi"]).functions
            for part, address in zip(
                ("Payouts", "Invoices"), chain.node.call(settlement.functions.parts()), strict=True
            )
        )
        self.ids = [f"{name}-{number:05}" for number in range(count)]
        add_site(chain, contracts, name, key(f"custodian {name}"))
        enrol(contracts, name, self.ids)
        owner, power, fee = (key(f"{role} {count}").address for role in ("owner", "power", "fee"))
        send(self._payouts.setIssuer(self._site, self._issuer.address), governance)
        send(
            settlement.functions.setTerms(self._site, 0, (owner, 110_000, 4000, 1500, power, fee)), governance
        )
        self._first_day = int(chain.node.call(settlement.functions.firstDayOf(self._site)))
        for account in (self._issuer, self._tenant):
            chain.fund(account.address)
        send(token.mint(self._tenant.address, 10**15), self._tenant)
        send(token.approve(settlement.address, 10**15), self._tenant)
        send(self._invoices.openAccount(self._site, self._ref, self._tenant.address), self._issuer)

    def list_owners(self, machine: int, count: int) -> int:
        owners = [(key(f"owner {n} of {machine}").address, MILLION // count) for n in range(count)]
        listing = self._payouts.setOwners(self._site, [pack_id(self.ids[machine])], owners)
        return self._chain.send(listing, key("governance"))["gasUsed"]

    def bill(self, number: int) -> list[int]:
        """The gas of closing that month, of issuing its invoice, and of paying it."""
        start, total, send = self._first_day + (number - 1) * MONTH, 4_924_800_000, self._chain.send
        parts = self._parts = Amounts(dict.fromkeys(self.ids, total))
        power = self._power = Amounts(dict.fromkeys(self.ids, number * 270_230_400))
        self._number, total = number, total * parts.count
        self._chain.advance_to(start + MONTH)
        closing = start, start + MONTH, power.root, power.count, keccak(power.root)
        bill = total, 0, parts.count, parts.root, keccak(parts.root)
        return [
            send(self._payouts.closePeriod(self._site, *closing), self._issuer)["gasUsed"],
            send(self._invoices.issue(self._site, number, self._ref, start, bill), self._issuer)["gasUsed"],
            send(self._invoices.pay(self._site, number, total), self._tenant)["gasUsed"],
        ]

    def collect(self, machine: int) -> int:
        name = self.ids[machine]
        leaves = self._parts.leaf(name), self._power.leaf(name)
        call = self._invoices.collect(self._site, self._number, pack_id(name), *leaves)
        return self._chain.send(call, self._tenant)["gasUsed"]


def invoice_figures(chain: DevChain, contracts: Contracts) -> Iterator[Figure]:
    """A first month is the dearest: its slots are empty, and its machines start after it does."""
    small, large = (InvoicedSite(chain, contracts, count) for count in (6, 1024))
    yield Figure("List a machine's one owner", large.list_owners(1, 1))
    large.list_owners(2, 2)
    large.list_owners(4, 4)
    steps = "Close a first period", "Issue a first invoice", "Pay a first invoice"
    for step, few, many in zip(steps, small.bill(1), large.bill(1), strict=True):
        yield Figure(f"{step} of 6 machines", few)
        yield Figure(f"{step} of 1,024 machines", many, few * 11 // 10, few * 9 // 10)

    for number, month in enumerate(("first", "second"), start=1):
        if number > 1:
            large.bill(number)
        chain.advance_to(chain.node.time() + HOLD)
        for count, owners in {
            1: "one owner",
            2: "two owners",
            0: "no listed owner",
            4: "four owners",
        }.items():
            what = f"Collect a machine's {month} month among 1,024, with {owners}"
            yield Figure(what, large.collect(count), COLLECT_TARGET if count <= 2 else None)


def main() -> int:
    with anvil(START) as url:
        chain = DevChain.running_at(url)
        chain.fund(key("governance").address)
        contracts = chain.deploy(key("governance"), settles=True)
        figures = [baseline(chain), *site_figures(chain, contracts, 1), *site_figures(chain, contracts, 1024)]
        figures += [*settlement_figures(chain, contracts), *attestation_figures(chain)]
        return report([*figures, *invoice_figures(chain, contracts)])


if __name__ == "__main__":
    sys.exit(main())
