"""Builds signed hours, moves the chain's clock, and reads reverts and events strictly."""

from contextlib import contextmanager
from dataclasses import astuple, fields, replace
from typing import NamedTuple

import pytest
from ape import chain, project
from ape.exceptions import ContractLogicError

from sledger.protocol.fields import ZERO_HASH, keccak, to_address
from sledger.protocol.records import LeaseLine, Record, charge_down, combine, record_hash
from sledger.protocol.signing import Domain, Key
from sledger.protocol.tree import Tree
from sledger.protocol.units import HOUR
from sledger.protocol.verdicts import Verdict

WEEK = 7 * 24 * HOUR
NO_LAST_HOUR = 2**40 - 1
ZERO_ADDRESS = to_address(bytes(20))


def pack(text):
    return text.encode().ljust(32, b"\0")


def address_for(name):
    return to_address(keccak(name.encode())[:20])


SITE_ID = "IAD-4"
MACHINE_IDS = ("sled-1", "sled-2", "sled-3")
SITE = pack(SITE_ID)
OTHER_SITE = pack("FRA-1")
MACHINE = pack(MACHINE_IDS[0])
METER_KEY = address_for("meter")
TENANT_REF = keccak(b"tenant")
CID = keccak(b"bundle")
ONE_LEASE = (LeaseLine(TENANT_REF, 27_360, 900_000),)


def next_address(account, ahead=0):
    return account.get_deployment_address(account.nonce + ahead)


def deploy_settlement(governance, ledger, token):
    """After its Payouts, which creates the Invoices."""
    payouts = governance.deploy(project.Payouts, ledger.registry(), next_address(governance, 1))
    return governance.deploy(project.Settlement, ledger, token, payouts)


def parts_of(settlement):
    payouts, invoices = settlement.parts()
    return tuple(
        chain.contracts.instance_at(address, contract_type=source.contract_type)
        for source, address in ((project.Payouts, payouts), (project.Invoices, invoices))
    )


@contextmanager
def undone_afterwards():
    snapshot = chain.snapshot()
    try:
        yield
    finally:
        chain.restore(snapshot)


def next_block_at(time):
    chain.provider.set_timestamp(time)


def mine_at(time):
    """Views read the clock of the latest block, so moving it takes a block."""
    next_block_at(time)
    chain.provider.mine()


@contextmanager
def reverts(error, *inputs):
    """Unlike `ape.reverts`, this fails on a panic and on an input that is left out."""
    with pytest.raises(error) as caught:
        yield
    assert tuple(caught.value.inputs.values()) == inputs


def view_reverts(error):
    """Ape does not decode the custom errors of a view, so look for the selector."""
    return pytest.raises(ContractLogicError, match=keccak(error.abi.selector.encode())[:4].hex())


def logged(receipt):
    return [(log.event_name, *log.event_arguments.values()) for log in receipt.events]


class Enrolment(NamedTuple):
    machine_id: bytes
    gpus: int = 8
    first_hour: int = 0
    meter_key: str = METER_KEY
    model: str = "H100"
    serials: tuple[str, ...] = ("chassis-1", "board-1")


class Summary(NamedTuple):
    root: bytes = ZERO_HASH
    cid: bytes = CID
    record_count: int = len(MACHINE_IDS)
    gpu_seconds: int = 0
    energy_wh: int = 0
    gross_usdc: int = 0


class Terms(NamedTuple):
    owner: str
    tariff: int
    cap: int
    fee_bps: int
    power_payee: str
    fee_payee: str


class Evidence(NamedTuple):
    """The arguments of `checkRecord`."""

    record: Record
    signature: bytes
    index: int
    proof: tuple[bytes, ...]

    @property
    def arguments(self):
        return record_struct(self.record), self.signature, self.index, list(self.proof)

    def altered(self, **changes):
        return self._replace(record=replace(self.record, **changes))


def record_struct(record):
    return tuple(getattr(record, field.name) for field in fields(Record))


def line_structs(lines):
    return [astuple(line) for line in lines]


def make_record(hour_start, machine_id=MACHINE_IDS[0], lines=ONE_LEASE, **changes):
    """A full hour on `lines`. The gross follows any changed usage or rate, unless it is given too."""
    ref, gpu_seconds, rate = combine(lines)
    record = Record(1, machine_id, SITE_ID, hour_start, 60, gpu_seconds, 3412, rate, 0, ref, ZERO_HASH)
    record = replace(record, **changes)
    gross = changes.get("gross_usdc", charge_down(record.gpu_seconds, record.rate_usdc_per_gpu_hour))
    return replace(record, gross_usdc=gross)


def make_records(hour_start, machine_ids=MACHINE_IDS):
    return [make_record(hour_start, machine_id) for machine_id in machine_ids]


def domain_of(ledger):
    return Domain(chain.chain_id, ledger.address)


def sign(digest, account):
    return Key(int(account.private_key, 16).to_bytes(32)).sign(digest)


def seal(ledger, signer, records):
    """The summary of an hour of these records, and the evidence for each."""
    domain = domain_of(ledger)
    hashes = [record_hash(record, domain) for record in records]
    tree = Tree(hashes)
    summary = Summary(
        root=tree.root,
        record_count=len(records),
        gpu_seconds=sum(record.gpu_seconds for record in records),
        energy_wh=sum(record.energy_wh for record in records),
        gross_usdc=sum(record.gross_usdc for record in records),
    )
    return summary, [
        Evidence(record, sign(hashes[index], signer), index, tree.proof(index))
        for index, record in enumerate(records)
    ]


def post(ledger, key, hour_start, records=None, *, site=SITE, at=None):
    """Post an hour, by default the moment that it ends, and return the evidence for each record."""
    summary, evidence = seal(ledger, key, make_records(hour_start) if records is None else records)
    next_block_at(at or hour_start + HOUR)
    ledger.postHour(site, hour_start, summary, sender=key)
    return evidence


def post_counts(ledger, key, hour_start, counts):
    """Post consecutive hours that hold these numbers of records, the moment that the last one ends."""
    next_block_at(hour_start + len(counts) * HOUR)
    return ledger.postHours(SITE, hour_start, [Summary(record_count=count) for count in counts], sender=key)


def rotate(registry, governance, key, site=SITE):
    registry.nameKey(site, key, sender=governance)
    return registry.acceptKey(site, sender=key)


def verdict(ledger, evidence):
    found = Verdict(ledger.checkRecord(*evidence.arguments))
    assert ledger.verifyRecord(*evidence.arguments) == (found == Verdict.Valid)
    return found


def call_back(token, data):
    """Makes `token` answer any call by sending `data` to its caller, and reverting with what comes back."""
    size = len(data).to_bytes(2).hex()
    copy, call, pass_on = f"61{size}601a5f39", f"5f5f61{size}5f5f335af1", "3d5f5f3e3d5ffd"
    chain.provider.set_code(token.address, bytes.fromhex(copy + call + pass_on).ljust(0x1A, b"\0") + data)
