from dataclasses import replace

import pytest

from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.records import Supplement, record_hash
from sledger.protocol.units import HOUR, MAX_RATE
from sledger.protocol.verdicts import Verdict
from tests.contracts.helpers import (
    MACHINE_IDS,
    SITE,
    domain_of,
    make_record,
    post,
    record_struct,
    rotate,
    seal,
    verdict,
)


@pytest.fixture
def originals(ledger, custodian, first_hour):
    """Forty samples of each machine."""
    records = [make_record(first_hour, name, samples=40, gpu_seconds=19_200) for name in MACHINE_IDS]
    return post(ledger, custodian, first_hour, records)


def adding_to(ledger, original, **changes):
    record = original.record
    fields = {"samples": 20, "gpu_seconds": 9_600, "prev_hash": record_hash(record, domain_of(ledger))}
    fields |= {"hour_start": record.hour_start, "machine_id": record.machine_id}
    return Supplement(*record_struct(make_record(**fields | changes)))


def post_batch(ledger, key, supplements, signer=None):
    summary, evidence = seal(ledger, signer or key, supplements)
    ledger.postSupplements(SITE, ledger.nextBatch(SITE), summary, sender=key)
    return evidence


def supplement_verdict(ledger, supplement, original, batch=1):
    arguments = batch, supplement.arguments, original.arguments
    found = Verdict(ledger.checkSupplement(*arguments))
    assert ledger.verifySupplement(*arguments) == (found == Verdict.Valid)
    return found


def test_check_supplement__each_with_its_own_original__is_valid_and_with_no_other(
    ledger, custodian, originals
):
    added = post_batch(ledger, custodian, [adding_to(ledger, original) for original in originals])

    for place, supplement in enumerate(added):
        expected = [Verdict.Valid if n == place else Verdict.WrongOriginal for n in range(len(originals))]
        assert [supplement_verdict(ledger, supplement, original) for original in originals] == expected


def test_supplement_hash__same_fields_as_a_record__differs_and_equals_pythons(ledger, originals):
    supplement = adding_to(ledger, originals[0])

    assert ledger.supplementHash(record_struct(supplement)) == record_hash(supplement, domain_of(ledger))
    assert ledger.supplementHash(record_struct(supplement)) != ledger.recordHash(record_struct(supplement))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"samples": 1, "gpu_seconds": 0, "energy_wh": 0}, Verdict.Valid),
        ({"version": 2}, Verdict.WrongVersion),
        ({"samples": 255}, Verdict.TooManySamples),
        ({"rate_usdc_per_gpu_hour": MAX_RATE + 1}, Verdict.RateAboveLimit),
        ({"energy_wh": 33_334}, Verdict.EnergyAboveLimit),
        ({"gross_usdc": 1}, Verdict.WrongGross),
        ({"machine_id": "sled-1\0"}, Verdict.MachineNotListed),
        ({"site": "FRA-1"}, Verdict.MachineNotListed),
        ({"gpu_seconds": 9_660}, Verdict.AboveCeiling),
        ({"samples": 0, "gpu_seconds": 0, "energy_wh": 0}, Verdict.NothingAdded),
        ({"prev_hash": ZERO_HASH}, Verdict.WrongOriginal),
        ({"machine_id": MACHINE_IDS[1]}, Verdict.WrongOriginal),
        ({"hour_start": 1_000_000 * HOUR}, Verdict.WrongOriginal),
        ({"samples": 21}, Verdict.TooManyTogether),
    ],
)
def test_check_supplement__signed_and_posted__is_judged_by_its_fields(
    ledger, custodian, originals, changes, expected
):
    [added] = post_batch(ledger, custodian, [adding_to(ledger, originals[0], **changes)])

    assert supplement_verdict(ledger, added, originals[0]) is expected


def test_check_supplement__wrong_batch_signature_or_proof__says_which(ledger, custodian, stranger, originals):
    original, supplements = originals[0], [adding_to(ledger, each) for each in originals]
    added, *_ = post_batch(ledger, custodian, supplements)
    [foreign] = post_batch(ledger, custodian, supplements[:1], signer=stranger)

    assert [supplement_verdict(ledger, added, original, batch) for batch in (0, 2, 3)] == [
        Verdict.BatchNotPosted,
        Verdict.BadProof,
        Verdict.BatchNotPosted,
    ]
    assert supplement_verdict(ledger, foreign, original, batch=2) is Verdict.WrongSigner
    assert supplement_verdict(ledger, added._replace(signature=b""), original) is Verdict.MalformedSignature
    assert supplement_verdict(ledger, added._replace(index=1), original) is Verdict.BadProof
    assert supplement_verdict(ledger, added, original._replace(index=1)) is Verdict.OriginalInvalid
    assert supplement_verdict(ledger, added, original._replace(signature=b"")) is Verdict.OriginalInvalid


def test_check_supplement__original_that_was_signed_and_not_posted__is_refused(ledger, custodian, originals):
    _, [emptier] = seal(ledger, custodian, [replace(originals[0].record, energy_wh=0)])
    [added] = post_batch(ledger, custodian, [adding_to(ledger, emptier)])

    assert supplement_verdict(ledger, added, emptier) is Verdict.OriginalInvalid


def test_check_supplement__supplement_of_a_supplement__is_refused(ledger, custodian, originals):
    [first] = post_batch(ledger, custodian, [adding_to(ledger, originals[0])])
    [second] = post_batch(ledger, custodian, [adding_to(ledger, first)])

    assert supplement_verdict(ledger, second, first, batch=2) is Verdict.WrongOriginal


def test_check__record_in_a_batch_or_supplement_in_an_hour__passes_neither(
    ledger, custodian, originals, first_hour
):
    misplaced = [adding_to(ledger, each, hour_start=first_hour + HOUR) for each in originals]
    in_hour, *_ = post(ledger, custodian, first_hour + HOUR, misplaced)
    as_record = replace(originals[0].record, **vars(adding_to(ledger, originals[0])))
    [in_batch] = post_batch(ledger, custodian, [as_record])

    assert verdict(ledger, in_hour) is Verdict.WrongSigner
    assert supplement_verdict(ledger, in_batch, originals[0]) is Verdict.WrongSigner


def test_check_supplement__second_for_one_record__is_valid_too(ledger, custodian, originals):
    """Uniqueness is left to whoever pays."""
    twice = post_batch(ledger, custodian, [adding_to(ledger, originals[0], energy_wh=n) for n in (1, 2)])

    assert [supplement_verdict(ledger, each, originals[0]) for each in twice] == [Verdict.Valid] * 2


@pytest.mark.parametrize(("revoked", "expected"), [(0, Verdict.OriginalInvalid), (1, Verdict.BatchVoid)])
def test_check_supplement__across_a_rotation__is_valid_until_either_key_is_revoked(
    registry, ledger, governance, custodian, successor, originals, revoked, expected
):
    rotate(registry, governance, successor)
    [added] = post_batch(ledger, successor, [adding_to(ledger, originals[0])])
    assert supplement_verdict(ledger, added, originals[0]) is Verdict.Valid

    registry.revokeKey((custodian, successor)[revoked], 0, sender=governance)

    assert supplement_verdict(ledger, added, originals[0]) is expected


def test_check_supplement__original_names_another_site__has_the_wrong_original(ledger, custodian, originals):
    elsewhere = originals[0].altered(site="FRA-1")
    [added] = post_batch(ledger, custodian, [adding_to(ledger, elsewhere)])

    assert supplement_verdict(ledger, added, elsewhere) is Verdict.WrongOriginal
