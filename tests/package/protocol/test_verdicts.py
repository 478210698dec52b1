"""Each verdict at its boundary, with the limits as docs/reference/formats.md gives them."""

import re
from dataclasses import replace

import pytest

from sledger.protocol.fields import ZERO_HASH, parse_hash
from sledger.protocol.listings import STATUSES, Machine, MeterKey, PostedHour, summarise
from sledger.protocol.records import Supplement, record_hash, sign_record, signed_values
from sledger.protocol.signing import Key
from sledger.protocol.tree import Tree
from sledger.protocol.verdicts import Claim, Verdict, check_record, check_rules
from tests.package.audit.books import listed_verdict
from tests.support.shared import ROOT
from tests.support.vectors import CUSTODIAN, DOMAIN, HOUR, RECORDS

RECORD, START, STRANGER = RECORDS[1], RECORDS[1].hour_start, Key(b"\7" * 32)
PROOF = [parse_hash(sibling) for sibling in HOUR["records"][1]["proof"]]
MACHINE = Machine(RECORD.machine_id, "IAD-4", 8, START, START + 3600, "in-service", "H100", ())
IDLE = replace(RECORD, samples=60, gpu_seconds=0, energy_wh=0, rate_usdc_per_gpu_hour=0, gross_usdc=0)


def post(records):
    tree = Tree([record_hash(record, DOMAIN) for record in records])
    return PostedHour(summarise(records, tree.root, ZERO_HASH), START + 3700, CUSTODIAN.address, False, False)


POSTED = post(RECORDS)


def solidity_enum(file, name):
    text = re.sub("//.*", "", (ROOT / "contracts/interfaces" / file).read_text())
    return re.findall(r"\w+", re.search(rf"enum {name} {{(.*?)}}", text, re.DOTALL)[1])


def test_enums__names_and_order__are_the_contracts():
    assert [(each.value, each.name) for each in Verdict] == [
        *enumerate(solidity_enum("Types.sol", "Verdict"))
    ]
    assert [each.title().replace("-", "") for each in STATUSES] == solidity_enum("IRegistry.sol", "Status")


@pytest.mark.parametrize(
    ("allowed", "beyond", "verdict"),
    [
        ({"version": 1}, {"version": 0}, "WrongVersion"),
        ({"version": 1}, {"version": 2}, "WrongVersion"),
        ({}, {"hour_start": START + 1800}, "PartialHour"),
        ({"samples": 60}, {"samples": 61}, "TooManySamples"),
        ({"gpu_seconds": 60}, {"gpu_seconds": 61}, "PartialMinute"),
        ({"rate_usdc_per_gpu_hour": 10**10}, {"rate_usdc_per_gpu_hour": 10**10 + 1}, "RateAboveLimit"),
        ({"energy_wh": 100_000}, {"energy_wh": 100_001}, "EnergyAboveLimit"),
        ({"samples": 1, "energy_wh": 1666}, {"energy_wh": 1667}, "EnergyAboveLimit"),
        (
            {"gpu_seconds": 60, "rate_usdc_per_gpu_hour": 119, "gross_usdc": 1},
            {"gross_usdc": 2},
            "WrongGross",
        ),
        (
            {"gpu_seconds": 60, "rate_usdc_per_gpu_hour": 120, "gross_usdc": 2},
            {"gross_usdc": 1},
            "WrongGross",
        ),
        ({"hour_start": START}, {"hour_start": START - 3600}, "MachineNotListed"),
        ({"hour_start": START + 3600}, {"hour_start": START + 7200}, "MachineNotListed"),
        ({}, {"site": "IAD-5"}, "MachineNotListed"),
        ({"samples": 3, "gpu_seconds": 1440}, {"gpu_seconds": 1500}, "AboveCeiling"),
    ],
)
def test_check_rules__one_step_past_a_limit__gives_that_verdict(allowed, beyond, verdict):
    assert check_rules(replace(IDLE, **allowed), MACHINE) is Verdict.Valid
    assert check_rules(replace(IDLE, **allowed | beyond), MACHINE).name == verdict


def test_check_record__every_fault_mended_in_turn__gives_the_verdicts_in_order():
    faults = [
        {"version": 2},
        {"hour_start": START + 1},
        {"samples": 61},
        {"gpu_seconds": 1},
        {"rate_usdc_per_gpu_hour": 10**11},
        {"energy_wh": 10**6},
        {"gross_usdc": 1},
        {"machine": None},
        {"machine": replace(MACHINE, gpus=1)},
        {"hour": None},
        {"hour": POSTED._replace(voided=True)},
        {"signature": b""},
        {"signature": sign_record(RECORD, DOMAIN, STRANGER).signature},
        {"index": 0},
    ]

    def verdict(left):
        given = {name: value for fault in reversed(left) for name, value in fault.items()}
        index, machine, hour = given.pop("index", 1), given.pop("machine", MACHINE), given.pop("hour", POSTED)
        return check_record(replace(RECORD, **given), index, PROOF, DOMAIN, machine, hour)

    assert [verdict(faults[mended:]) for mended in range(15)] == [*range(1, 15), Verdict.Valid]


def supplement_verdict(*, key=CUSTODIAN, index=0, claim=None, hour=POSTED, batch=lambda it: it, **changes):
    """Of three minutes added to the vector's record of 57."""
    fields = {"samples": 3, "prev_hash": record_hash(RECORD, DOMAIN)} | changes
    unsigned = Supplement(*signed_values(replace(IDLE, **fields)))
    supplement = sign_record(unsigned, DOMAIN, key, batch=1)
    original = claim or Claim(RECORD, 1, PROOF)
    posted = batch(post([supplement, RECORDS[0]]))
    proof = Tree([record_hash(each, DOMAIN) for each in (supplement, RECORDS[0])]).proof(0)
    return listed_verdict(supplement, index, proof, original, DOMAIN, MACHINE, hour, posted)


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "Valid"),
        ({"samples": 1}, "Valid"),
        ({"version": 2}, "WrongVersion"),
        ({"samples": 0}, "NothingAdded"),
        ({"batch": lambda _: None}, "BatchNotPosted"),
        ({"batch": lambda posted: posted._replace(voided=True)}, "BatchVoid"),
        ({"key": STRANGER}, "WrongSigner"),
        ({"index": 1}, "BadProof"),
        ({"prev_hash": ZERO_HASH}, "WrongOriginal"),
        ({"hour_start": START + 3600}, "WrongOriginal"),
        ({"machine_id": "other"}, "WrongOriginal"),
        ({"claim": Claim(RECORD, 0, PROOF)}, "OriginalInvalid"),
        ({"hour": POSTED._replace(voided=True)}, "OriginalInvalid"),
        ({"samples": 4}, "TooManyTogether"),
    ],
)
def test_check_supplement__one_fault__gives_its_verdict(changes, verdict):
    assert supplement_verdict(**changes).name == verdict


def test_summarise__the_vectors_hour__adds_up_its_records():
    files, cid = [vector["record"] for vector in HOUR["records"]], b"\1" * 32
    totals = [sum(int(file[key]) for file in files) for key in ("gpuSeconds", "energyWh", "grossUsdc")]

    assert summarise(RECORDS, ZERO_HASH, cid) == (ZERO_HASH, cid, 3, *totals)


def test_serves__machine_that_was_never_retired__has_no_last_hour():
    assert replace(MACHINE, last_hour=None).serves("IAD-4", START + 10**9)


def test_meter_key_at__replaced_key__counts_until_the_hour_of_the_next():
    machine = replace(MACHINE, meter_keys=(MeterKey("old", START), MeterKey("new", START + 7200)))

    assert [machine.meter_key_at(START + 3600 * hours) for hours in range(4)] == ["old", "old", "new", "new"]
