"""Which machines can be booked, and which keys a provider stands behind."""

import pytest

from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.units import DAY, HOUR
from tests.contracts.calls import plain, refusal
from tests.contracts.helpers import (
    MACHINE,
    NO_LAST_HOUR,
    OTHER_SITE,
    SITE,
    ZERO_ADDRESS,
    Enrolment,
    logged,
    make_records,
    mine_at,
    pack,
    rotate,
)
from tests.contracts.market.helpers import (
    FUNDS,
    METER,
    MODEL,
    NEXT_METER,
    NO_LIMIT,
    NOTICE,
    SECOND_MACHINE,
    Policy,
    provide,
)

NOT_POSTING, OUT_OF_SERVICE = ("SiteNotPosting", SITE), ("NotInService", MACHINE)


@pytest.fixture
def booking(market, leases, rentals, quoted, renter):
    """Why the machine cannot be booked for an hour. Both rules and the view must say the same."""

    def booking(machine=MACHINE):
        [reason] = {
            refusal(market.availability, machine, 0),
            refusal(leases.open, *quoted(machine_id=machine), sender=renter),
            refusal(rentals.book, machine, 1, 1, FUNDS, NO_LIMIT, NOTICE, sender=renter),
        }
        return reason

    return booking


def test_market__site_is_invoiced__takes_no_booking_bond_or_offer(
    market, settlement, booking, governance, operator, treasury
):
    settlement.setTerms(SITE, 0, (treasury, 100_000, 4000, 1500, treasury, treasury), sender=governance)

    assert booking() == ("SiteInvoiced", SITE)
    assert refusal(market.addBond, SITE, 1, ZERO_ADDRESS, 0, sender=operator) == ("SiteInvoiced", SITE)
    assert refusal(market.setOffer, SITE, MODEL, 0, Policy(), 0, "", sender=operator) == (
        "SiteInvoiced",
        SITE,
    )
    assert refusal(market.unbond, SITE, 1, sender=operator) is None


def test_admit__key_suspended_or_revoked__reverts(registry, booking, governance, custodian, hour):
    registry.suspendKey(SITE, sender=governance)
    assert booking() == NOT_POSTING
    registry.resumeKey(SITE, custodian, sender=governance)
    assert booking() is None
    registry.revokeKey(custodian, hour, sender=governance)
    assert booking() == NOT_POSTING


def test_admit__hour_that_ended_a_day_ago_is_not_posted__reverts_until_it_is(booking, post_records, hour):
    for late in (hour, hour + HOUR):
        mine_at(late + HOUR + DAY - 1)
        assert booking() is None
        mine_at(late + HOUR + DAY)
        assert booking() == NOT_POSTING

        post_records(late, make_records(late))

        assert booking() is None


@pytest.mark.parametrize("lag", [0, 1, 2, 23])
def test_admit__booking_was_made_as_the_site_fell_behind__reverts_at_the_same_second(
    book, booking, post_records, hour, lag
):
    """A booking notes how long the site cannot be behind, which must never be too long."""
    post_records(hour, make_records(hour))
    mine_at(hour + (1 + lag) * HOUR + 1800)
    book(1, gpus=2)

    mine_at(hour + 2 * HOUR + DAY - 1)
    assert booking() is None
    book(1, gpus=4)
    mine_at(hour + 2 * HOUR + DAY)
    assert booking() == NOT_POSTING


@pytest.mark.parametrize("change", ["retirement", "meter key"])
def test_admit__machine_retires_or_gets_a_new_meter_key__takes_only_what_ends_by_then(
    leases, rentals, registry, quoted, governance, renter, hour, change
):
    if change == "retirement":
        registry.retireMachine(MACHINE, hour + HOUR, sender=governance)
    else:
        registry.setMeterKey(MACHINE, NEXT_METER.address, hour + 2 * HOUR, sender=governance)
    expected = [None, OUT_OF_SERVICE]

    assert [refusal(rentals.quote, MACHINE, 1, n) for n in (1, 2)] == expected
    assert [
        refusal(rentals.book, MACHINE, 1, n, FUNDS, NO_LIMIT, NOTICE, sender=renter) for n in (1, 2)
    ] == expected
    # A lease may start as late as its deadline for readiness.
    durations = 2 * HOUR - 600, 2 * HOUR - 599
    assert [refusal(leases.open, *quoted(duration=each), sender=renter) for each in durations] == expected


def test_admit__machine_retired_in_maintenance_or_unknown__reverts(
    market, registry, booking, governance, operator, hour
):
    registry.retireMachine(MACHINE, hour, sender=governance)
    registry.logStatus(SECOND_MACHINE, 1, ZERO_HASH, "", sender=operator)
    mine_at(hour + HOUR - 1)
    assert refusal(market.availability, MACHINE, 0) is None
    mine_at(hour + HOUR)

    assert booking() == OUT_OF_SERVICE
    assert booking(SECOND_MACHINE) == ("NotInService", SECOND_MACHINE)
    assert booking(pack("sled-9")) == ("UnknownMachine", pack("sled-9"))


def test_vouch__new_custodian_key__is_needed_for_bookings_and_answers_from_then(
    admissions, registry, vouch, booking, governance, operator, custodian, successor, hour
):
    revision = registry.getSite(SITE).revision
    rotate(registry, governance, successor)
    mine_at(hour + 60)
    assert booking() == ("KeyNotVouched", SITE, successor)
    assert plain(admissions.vouchOf(SITE, operator, successor)) == (False, hour, revision)

    assert logged(vouch(successor)) == [("Vouched", SITE, operator, successor, revision)]

    assert booking() is None
    assert plain(admissions.vouchOf(SITE, operator, successor)) == (True, hour + 60, revision)
    assert [admissions.answerFor(SITE, successor, hour + n) for n in (59, 60)] == [ZERO_ADDRESS, operator]
    assert admissions.answerFor(SITE, custodian, hour + DAY) == operator
    assert (admissions.providersOf(SITE), admissions.providersOf(OTHER_SITE)) == ([operator], [])


def test_vouch__not_by_the_operator_or_for_another_revision__reverts(
    admissions, market, registry, governance, operator, custodian, agent
):
    revision = registry.getSite(SITE).revision

    for provider, caller in ((operator, governance), (operator, agent), (agent, agent), (agent, market)):
        refused = refusal(admissions.vouch, SITE, provider, custodian, revision, sender=caller)
        assert refused == ("NotOperator", SITE, caller)
    for other in (revision - 1, revision + 1):
        assert refusal(admissions.vouch, SITE, operator, custodian, other, sender=operator) == (
            "ListingChanged",
            SITE,
        )


def test_disown__custodian_key__stops_bookings_and_answers_only_for_posts_until_then(
    admissions, vouch, booking, governance, operator, custodian, hour
):
    not_vouched = "KeyNotVouched", SITE, custodian
    assert refusal(admissions.disown, SITE, custodian, sender=governance) == not_vouched
    mine_at(hour + 60)

    assert logged(admissions.disown(SITE, custodian, sender=operator)) == [
        ("Disowned", SITE, operator, custodian)
    ]

    assert booking() == refusal(admissions.disown, SITE, custodian, sender=operator) == not_vouched
    assert not admissions.vouchOf(SITE, operator, custodian).isKeyVouched
    assert [admissions.answerFor(SITE, custodian, hour + n) for n in (60, 61)] == [operator, ZERO_ADDRESS]
    # Vouching again wipes out no earlier post.
    mine_at(hour + 120)
    vouch()
    assert ([admissions.answerFor(SITE, custodian, hour + n) for n in (0, 61)], booking()) == (
        [operator] * 2,
        None,
    )


def test_disown__another_key__leaves_the_present_one_vouched_for(
    admissions, vouch, booking, operator, successor
):
    vouch(successor)
    assert booking() is None

    admissions.disown(SITE, successor, sender=operator)

    assert booking() is None


def test_admit__meter_key_or_machine_listed_by_governance__waits_for_the_providers_word(
    registry, vouch, booking, governance, hour
):
    added = pack("sled-4")
    registry.setMeterKey(MACHINE, NEXT_METER.address, 0, sender=governance)
    registry.enrolMachines(SITE, [Enrolment(added)], sender=governance)
    mine_at(hour + HOUR)
    unvouched = [("MeterNotVouched", MACHINE), ("MeterNotVouched", added), None]
    assert [booking(each) for each in (MACHINE, added, SECOND_MACHINE)] == unvouched

    vouch()

    # Both keys have started, so a later revision leaves them vouched for.
    registry.retireMachine(SECOND_MACHINE, 0, sender=governance)
    assert [booking(MACHINE), booking(added)] == [None, None]


def test_admit__meter_key_vouched_for_before_it_starts__counts_only_until_the_next_revision(
    registry, vouch, booking, governance, hour
):
    registry.setMeterKey(MACHINE, NEXT_METER.address, 0, sender=governance)
    mine_at(hour + HOUR - 1)
    vouch()
    mine_at(hour + HOUR)
    assert booking() is None

    registry.retireMachine(SECOND_MACHINE, 0, sender=governance)

    assert booking() == ("MeterNotVouched", MACHINE)


def test_signs_until__keys_listed_and_taken_back__is_when_another_starts_or_the_machine_retires(
    admissions, registry, booking, governance, hour
):
    assert admissions.signsUntil(MACHINE, 0) == NO_LAST_HOUR + HOUR
    # The second takes back the first, and leaves one key listed twice.
    for key, hours in ((NEXT_METER, 1), (METER, 1), (NEXT_METER, 5), (METER, 7)):
        registry.setMeterKey(MACHINE, key.address, hour + hours * HOUR, sender=governance)
    mine_at(hour + HOUR)
    assert booking() is None

    registry.retireMachine(MACHINE, hour + 5 * HOUR, sender=governance)

    assert [admissions.signsUntil(MACHINE, index) for index in range(4)] == [
        hour + n * HOUR for n in (5, 5, 6, 6)
    ]


def test_answer_for__one_key_and_two_providers__names_the_one_that_was_bonded_then(
    admissions, market, core, registry, vouch, governance, operator, newcomer, custodian, hour
):
    registry.setOperator(SITE, newcomer, sender=governance)
    vouch(provider=newcomer)
    assert admissions.answerFor(SITE, custodian, hour) == operator
    mine_at(hour + 60)
    market.evictBond(SITE, operator, sender=newcomer)
    mine_at(hour + 120)

    provide(market, core, newcomer)

    answers = [admissions.answerFor(SITE, custodian, hour + n) for n in (-1, 0, 60, 61, 119, 120)]
    assert answers == [ZERO_ADDRESS, operator, operator, ZERO_ADDRESS, ZERO_ADDRESS, newcomer]
    assert admissions.providersOf(SITE) == [operator, newcomer]


def test_answer_for__post_in_the_second_of_a_handover__names_the_successor(
    admissions, market, core, registry, governance, newcomer, custodian, hour
):
    registry.setOperator(SITE, newcomer, sender=governance)
    provide(market, core, newcomer)

    assert admissions.answerFor(SITE, custodian, hour) == newcomer
