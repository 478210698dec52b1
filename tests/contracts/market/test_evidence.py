"""Both rules take evidence alike. Booking 1 is of the rule under test, for three hours from `start`."""

from dataclasses import astuple, replace

import pytest

from sledger.protocol.records import LeaseLine, Supplement, combine, record_hash
from sledger.protocol.units import DAY, HOUR
from sledger.protocol.verdicts import Verdict
from tests.contracts.helpers import (
    MACHINE,
    MACHINE_IDS,
    SITE,
    TENANT_REF,
    domain_of,
    line_structs,
    make_record,
    make_records,
    mine_at,
    record_struct,
    seal,
)
from tests.contracts.market.helpers import RATE, events, line, refusal


@pytest.fixture
def start(hour):
    return hour + HOUR


@pytest.fixture(params=["leases", "rentals"])
def rule(request, leases, rentals, start_lease, book, start):
    if request.param == "rentals":
        book(3)
        return rentals
    start_lease(start, duration=3 * HOUR)
    return leases


def charge(receipt):
    """What left the renter, and what went back."""
    [(_, _, paid, fee, released)] = events(receipt, "Unlocked")
    return paid + fee, released


def test_prove__bad_evidence__reverts_and_the_hour_is_still_paid(
    rule, ledger, post_records, custodian, stranger, start
):
    own, other = line(rule, 1, 60), LeaseLine(TENANT_REF, 600, RATE)
    lines = sorted([own, other], key=lambda each: each.tenant_ref)
    records = [
        make_record(start, MACHINE_IDS[0], lines),
        *(make_record(start, n, ()) for n in MACHINE_IDS[1:]),
    ]
    [(good, idle, _)] = post_records(start, records)
    forged = seal(ledger, stranger, records)[1][0]
    unposted = seal(ledger, custodian, make_records(start + HOUR))[1][0]
    emptied = seal(ledger, custodian, [make_record(start, MACHINE_IDS[0], ()), *records[1:]])[1][0]

    def proving(evidence, lines):
        return refusal(rule.prove, 1, evidence.arguments, line_structs(lines))

    assert proving(idle, []) == ("WrongMachine", MACHINE)
    assert proving(forged, lines) == ("RecordInvalid", Verdict.WrongSigner)
    assert proving(unposted, []) == ("RecordInvalid", Verdict.HourNotPosted)
    assert proving(emptied, []) == ("RecordInvalid", Verdict.BadProof)
    assert proving(good.altered(samples=61), lines) == ("RecordInvalid", Verdict.TooManySamples)
    for wrong in ([], [own], [other], lines[::-1], [replace(each, gpu_seconds=2100) for each in lines]):
        assert proving(good, wrong) == ("WrongLines",)
    assert proving(good, [LeaseLine(*combine(lines))]) == ("AmbiguousLine",)
    assert refusal(rule.prove, 2, good.arguments, line_structs(lines)) == ("NotOpen", 2)

    assert charge(rule.prove(1, good.arguments, line_structs(lines), sender=stranger)) == (RATE, 0)
    assert proving(good, lines) == ("AlreadyProved", 1, start)


def test_prove__supplement__reverts_and_the_original_is_still_paid(
    rule, ledger, post_records, custodian, stranger, start
):
    first, late = line(rule, 1, 57), line(rule, 1, 3)
    [(original, *_)] = post_records(start, [make_record(start, n, [first], samples=57) for n in MACHINE_IDS])
    rest = make_record(
        start, lines=[late], samples=3, prev_hash=record_hash(original.record, domain_of(ledger))
    )
    summary, [supplement] = seal(ledger, custodian, [Supplement(*record_struct(rest))])
    ledger.postSupplements(SITE, 1, summary, sender=custodian)
    assert ledger.verifySupplement(1, supplement.arguments, original.arguments)

    refused = refusal(rule.prove, 1, supplement.arguments, [astuple(late)])

    assert refused == ("RecordInvalid", Verdict.WrongSigner)
    assert charge(rule.prove(1, original.arguments, [astuple(first)], sender=stranger))[0] >= 57 * 60 * 222


def test_prove__outside_the_booking_or_a_day_late__reverts(rule, post, stranger, start):
    before, first, second, _, after = post(start - HOUR, *[[line(rule, 1, 60)]] * 5)
    assert refusal(rule.prove, 1, *before) == ("HourNotBooked", 1, start - HOUR)
    assert refusal(rule.prove, 1, *after) == ("HourNotBooked", 1, start + 3 * HOUR)
    deadline = start + HOUR + DAY
    mine_at(deadline - 1)
    assert refusal(rule.prove, 1, *first) is None

    mine_at(deadline)

    assert refusal(rule.prove, 1, *first) == ("EvidenceTooLate", start, deadline)
    assert charge(rule.prove(1, *second, sender=stranger)) == (RATE, RATE)


def test_prove__one_line_of_another__shows_absence_only_if_that_is_a_booking(
    rule, leases, open_lease, post, stranger, start
):
    open_lease(gpus=2)
    booked, unknown = post(start, [line(leases, 2, 60)], [LeaseLine(TENANT_REF, 3600, RATE)])

    assert charge(rule.prove(1, *booked, sender=stranger)) == (0, RATE)
    assert refusal(rule.prove, 1, *unknown) == ("AmbiguousLine",)
