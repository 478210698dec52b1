from hashlib import sha256

import pytest

from sledger.protocol.fields import ZERO_HASH, keccak
from sledger.protocol.records import record_hash
from sledger.protocol.signing import CURVE_ORDER, Domain
from sledger.protocol.tree import Tree, leaf_hash
from sledger.protocol.units import HOUR, MAX_GPUS, MAX_RATE
from sledger.protocol.verdicts import Verdict
from tests.contracts.helpers import (
    MACHINE,
    MACHINE_IDS,
    OTHER_SITE,
    SITE,
    ZERO_ADDRESS,
    Enrolment,
    Summary,
    domain_of,
    make_record,
    make_records,
    next_block_at,
    pack,
    post,
    record_struct,
    seal,
    sign,
    verdict,
)


@pytest.fixture
def posted(ledger, custodian, first_hour):
    return post(ledger, custodian, first_hour)


@pytest.fixture
def post_first(ledger, custodian, first_hour):
    """Signs and posts a record, however wrong, as the first of the site's first hour."""
    return lambda record: post(ledger, custodian, first_hour, [record, *make_records(first_hour)[1:]])[0]


def test_record_hash__any_record__is_the_eip712_digest(ledger, first_hour):
    record = make_record(first_hour, prev_hash=keccak(b"previous"))

    assert ledger.recordHash(record_struct(record)) == record_hash(record, domain_of(ledger))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
def test_check_record__every_leaf_of_a_tree__is_valid(
    registry, ledger, governance, operator, successor, first_hour, size
):
    names = [str(number).ljust(32, "x") for number in range(size)]
    registry.addSite(OTHER_SITE, first_hour, operator, successor, sender=governance)
    registry.acceptKey(OTHER_SITE, sender=successor)
    registry.enrolMachines(OTHER_SITE, [Enrolment(pack(name)) for name in names], sender=governance)
    records = [make_record(first_hour, name, site="FRA-1") for name in names]

    hour = post(ledger, successor, first_hour, records, site=OTHER_SITE)

    assert [verdict(ledger, evidence) for evidence in hour] == [Verdict.Valid] * size


RULES = [
    ({"version": 0}, Verdict.WrongVersion),
    ({"version": 2}, Verdict.WrongVersion),
    ({"samples": 61}, Verdict.TooManySamples),
    ({"gpu_seconds": 27_361}, Verdict.PartialMinute),
    ({"rate_usdc_per_gpu_hour": MAX_RATE}, Verdict.Valid),
    ({"rate_usdc_per_gpu_hour": MAX_RATE + 1}, Verdict.RateAboveLimit),
    ({"energy_wh": 100_000}, Verdict.Valid),
    ({"energy_wh": 100_001}, Verdict.EnergyAboveLimit),
    ({"samples": 1, "gpu_seconds": 0, "energy_wh": 1666}, Verdict.Valid),
    ({"samples": 1, "gpu_seconds": 0, "energy_wh": 1667}, Verdict.EnergyAboveLimit),
    ({"gpu_seconds": 60, "rate_usdc_per_gpu_hour": 119, "gross_usdc": 0}, Verdict.WrongGross),
    ({"gpu_seconds": 60, "rate_usdc_per_gpu_hour": 119, "gross_usdc": 1}, Verdict.Valid),
    ({"gpu_seconds": 60, "rate_usdc_per_gpu_hour": 119, "gross_usdc": 2}, Verdict.WrongGross),
    ({"gpu_seconds": 28_800}, Verdict.Valid),
    ({"gpu_seconds": 28_860}, Verdict.AboveCeiling),
    ({"samples": 57, "gpu_seconds": 27_360}, Verdict.Valid),
    ({"samples": 57, "gpu_seconds": 27_420}, Verdict.AboveCeiling),
    ({"samples": 0, "energy_wh": 0, "lines": ()}, Verdict.Valid),
    ({"samples": 0, "energy_wh": 0, "gpu_seconds": 60}, Verdict.AboveCeiling),
]


@pytest.mark.parametrize(("changes", "expected"), RULES, ids=str)
def test_check_record__signed_and_posted__is_held_to_the_rules(
    ledger, first_hour, post_first, changes, expected
):
    assert verdict(ledger, post_first(make_record(first_hour, **changes))) == expected


def test_check_record__largest_machine_at_the_highest_rate__is_valid(
    registry, ledger, governance, custodian, first_hour
):
    registry.enrolMachines(SITE, [Enrolment(pack("sled-4"), gpus=MAX_GPUS)], sender=governance)
    record = make_record(first_hour, "sled-4", gpu_seconds=MAX_GPUS * HOUR, rate_usdc_per_gpu_hour=MAX_RATE)

    hour = post(ledger, custodian, first_hour, [*make_records(first_hour), record])

    assert verdict(ledger, hour[-1]) == Verdict.Valid


def test_check_record__faults_mended_one_by_one__names_them_in_order(ledger, posted, first_hour):
    good = posted[0]
    faults = [
        (Verdict.WrongVersion, "version", 255),
        (Verdict.PartialHour, "hour_start", 2**64 - 1),
        (Verdict.TooManySamples, "samples", 255),
        (Verdict.PartialMinute, "gpu_seconds", 2**32 - 1),
        (Verdict.RateAboveLimit, "rate_usdc_per_gpu_hour", 2**64 - 1),
        (Verdict.EnergyAboveLimit, "energy_wh", 2**32 - 1),
        (Verdict.WrongGross, "gross_usdc", 2**64 - 1),
        (Verdict.MachineNotListed, "machine_id", "x" * 1000),
    ]
    unproved = good._replace(signature=b"", index=2**32 - 1)

    for mended, (expected, _, _) in enumerate(faults):
        left = {field: value for _, field, value in faults[mended:]}
        assert verdict(ledger, unproved.altered(**left)) == expected
    assert verdict(ledger, unproved.altered(samples=56, hour_start=first_hour + HOUR)) == Verdict.AboveCeiling
    assert verdict(ledger, unproved.altered(hour_start=first_hour + HOUR)) == Verdict.HourNotPosted
    assert verdict(ledger, unproved) == Verdict.MalformedSignature
    assert verdict(ledger, unproved._replace(signature=posted[1].signature)) == Verdict.WrongSigner
    assert verdict(ledger, unproved._replace(signature=good.signature)) == Verdict.BadProof


@pytest.mark.parametrize(
    "changes",
    [
        {"machine_id": "sled-9"},
        {"machine_id": "SLED-1"},
        {"machine_id": "sled-1\0"},
        {"machine_id": "sled-1".ljust(32, "\0") + "x"},
        {"site": "IAD-4\0"},
        {"site": "", "machine_id": ""},
    ],
    ids=ascii,
)
def test_check_record__other_spelling_of_an_id__is_not_listed(ledger, first_hour, post_first, changes):
    assert verdict(ledger, post_first(make_record(first_hour, **changes))) == Verdict.MachineNotListed


def test_check_record__machine_of_another_site__is_not_listed(
    registry, ledger, governance, operator, first_hour, post_first
):
    registry.addSite(OTHER_SITE, 0, operator, ZERO_ADDRESS, sender=governance)
    registry.enrolMachines(OTHER_SITE, [Enrolment(pack("foreign"))], sender=governance)

    assert verdict(ledger, post_first(make_record(first_hour, "foreign"))) == Verdict.MachineNotListed


def test_check_record__first_and_last_hour__are_both_inclusive(
    registry, ledger, governance, custodian, first_hour
):
    registry.enrolMachines(SITE, [Enrolment(pack("brief"), first_hour=first_hour + HOUR)], sender=governance)
    registry.retireMachine(pack("brief"), first_hour + 2 * HOUR, sender=governance)

    verdicts = []
    for number, count in enumerate([3, 4, 4, 3]):
        hour = first_hour + number * HOUR
        records = make_records(hour, ["brief", *MACHINE_IDS][:count])
        verdicts.append(verdict(ledger, post(ledger, custodian, hour, records)[0]))

    assert verdicts == [Verdict.MachineNotListed, Verdict.Valid, Verdict.Valid, Verdict.MachineNotListed]


@pytest.mark.parametrize("hour_start", [0, 2**64 // HOUR * HOUR])
def test_check_record__extreme_hour__is_not_listed(ledger, posted, hour_start):
    assert verdict(ledger, posted[0].altered(hour_start=hour_start)) == Verdict.MachineNotListed


def test_check_record__machine_retired_since__stays_valid(registry, ledger, governance, posted):
    registry.retireMachine(MACHINE, 0, sender=governance)

    assert verdict(ledger, posted[0]) == Verdict.Valid


def test_check_record__signed_but_not_posted__says_so(ledger, custodian, first_hour):
    _, hour = seal(ledger, custodian, make_records(first_hour))

    assert verdict(ledger, hour[0]) == Verdict.HourNotPosted


def test_check_record__record_of_the_next_hour_in_this_tree__is_not_posted(ledger, first_hour, post_first):
    assert verdict(ledger, post_first(make_record(first_hour + HOUR))) == Verdict.HourNotPosted


def mirrored(signature):
    """The other encoding of the same signature, which `ecrecover` also accepts."""
    high_s = CURVE_ORDER - int.from_bytes(signature[32:64])
    return signature[:32] + high_s.to_bytes(32) + bytes([27 + 28 - signature[64]])


def compact(signature):
    """The 64-byte form of EIP-2098."""
    return signature[:32] + (int.from_bytes(signature[32:64]) | (signature[64] - 27) << 255).to_bytes(32)


MALFORMED = {
    "high s": mirrored,
    "v of 0 or 1": lambda signature: signature[:64] + bytes([signature[64] - 27]),
    "v of 29 or 30": lambda signature: signature[:64] + bytes([signature[64] + 2]),
    "64 bytes": compact,
    "66 bytes": lambda signature: signature + b"\0",
    "empty": lambda signature: b"",
    "r of zero": lambda signature: bytes(32) + signature[32:],
    "s of zero": lambda signature: signature[:32] + bytes(32) + signature[64:],
    "r off the curve": lambda signature: (5).to_bytes(32) + signature[32:],
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_check_record__other_form_of_signature__is_malformed(ledger, posted, fault):
    evidence = posted[0]._replace(signature=MALFORMED[fault](posted[0].signature))

    assert verdict(ledger, evidence) == Verdict.MalformedSignature


def test_check_record__signed_by_a_stranger__has_the_wrong_signer(ledger, stranger, posted, first_hour):
    _, forged = seal(ledger, stranger, make_records(first_hour))

    assert verdict(ledger, forged[0]) == Verdict.WrongSigner


def test_check_record__any_field_altered__has_the_wrong_signer(ledger, custodian, first_hour):
    idle = [make_record(first_hour, name, lines=()) for name in MACHINE_IDS]
    evidence = post(ledger, custodian, first_hour, idle)[0]
    post(ledger, custodian, first_hour + HOUR)
    alterations = {
        "machine_id": MACHINE_IDS[1],
        "hour_start": first_hour + HOUR,
        "samples": 59,
        "gpu_seconds": 60,
        "energy_wh": 1,
        "rate_usdc_per_gpu_hour": 1,
        "tenant_ref": keccak(b"other"),
        "prev_hash": keccak(b"other"),
    }

    for field, value in alterations.items():
        assert verdict(ledger, evidence.altered(**{field: value})) == Verdict.WrongSigner, field


def test_check_record__signed_for_another_chain_or_ledger__has_the_wrong_signer(
    chain, registry, ledger, custodian, posted
):
    for domain in Domain(chain.chain_id + 1, ledger.address), Domain(chain.chain_id, registry.address):
        signature = sign(record_hash(posted[0].record, domain), custodian)
        assert verdict(ledger, posted[0]._replace(signature=signature)) == Verdict.WrongSigner


def test_check_record__signed_but_not_in_the_tree__has_a_bad_proof(ledger, custodian, posted, first_hour):
    _, [other] = seal(ledger, custodian, [make_record(first_hour, gpu_seconds=28_800)])

    assert verdict(ledger, other._replace(proof=posted[0].proof)) == Verdict.BadProof


BAD_PROOFS = {
    "empty": lambda proof: (),
    "shortened at the leaf": lambda proof: proof[1:],
    "shortened at the root": lambda proof: proof[:-1],
    "lengthened": lambda proof: (*proof, ZERO_HASH),
    "reversed": lambda proof: proof[::-1],
    "wrong sibling": lambda proof: (ZERO_HASH, *proof[1:]),
}


@pytest.mark.parametrize("fault", BAD_PROOFS)
def test_check_record__altered_proof__is_bad(ledger, posted, fault):
    assert verdict(ledger, posted[0]._replace(proof=BAD_PROOFS[fault](posted[0].proof))) == Verdict.BadProof


def test_check_record__any_other_index__has_a_bad_proof(ledger, posted):
    for evidence in posted:
        for index in {0, 1, 2, 3, 4, 2**32 - 1} - {evidence.index}:
            assert verdict(ledger, evidence._replace(index=index)) == Verdict.BadProof


def test_check_record__more_leaves_than_the_count__admits_none_beyond_it(ledger, custodian, first_hour):
    records = [*make_records(first_hour), make_record(first_hour, gpu_seconds=28_800)]
    summary, hour = seal(ledger, custodian, records)
    next_block_at(first_hour + HOUR)
    ledger.postHour(SITE, first_hour, summary._replace(record_count=3), sender=custodian)

    assert [verdict(ledger, hour[3]._replace(index=index)) for index in range(4)] == [Verdict.BadProof] * 4


def test_check_record__leaf_in_the_place_of_an_inner_node__has_a_bad_proof(ledger, custodian, first_hour):
    # In a tree of three, the root's left child is an inner node. In this one it is a leaf.
    summary, hour = seal(ledger, custodian, make_records(first_hour)[:2])
    next_block_at(first_hour + HOUR)
    ledger.postHour(SITE, first_hour, summary._replace(record_count=3), sender=custodian)

    assert [verdict(ledger, hour[0]._replace(index=index)) for index in range(3)] == [Verdict.BadProof] * 3


def test_check_record__record_hash_as_a_bare_node__has_a_bad_proof(ledger, custodian, first_hour):
    _, hour = seal(ledger, custodian, make_records(first_hour))
    hashes = [record_hash(evidence.record, domain_of(ledger)) for evidence in hour]
    left = Tree(hashes[:2]).root
    bare, prefixed = (sha256(b"\x01" + left + node).digest() for node in (hashes[2], leaf_hash(hashes[2])))
    assert prefixed == Tree(hashes).root
    next_block_at(first_hour + HOUR)
    ledger.postHour(SITE, first_hour, Summary(root=bare), sender=custodian)

    assert verdict(ledger, hour[2]) == Verdict.BadProof
