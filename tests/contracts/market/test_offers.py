"""What is offered, what can be booked, and the table of who holds each GPU."""

from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.units import HOUR, MAX_RATE
from tests.contracts.helpers import (
    MACHINE,
    MACHINE_IDS,
    SITE,
    TENANT_REF,
    ZERO_ADDRESS,
    Enrolment,
    logged,
    mine_at,
    pack,
)
from tests.contracts.market.helpers import (
    ALL_GPUS,
    FUNDS,
    MODEL,
    NO_LIMIT,
    RATE,
    Policy,
    events,
    plain,
    ref_of,
    refusal,
)

SECOND_MACHINE = pack(MACHINE_IDS[1])
NOBODY = ZERO_HASH, 0, 0


def test_set_offer__new_class__lets_only_its_machines_from_their_first_hour(
    market, registry, governance, operator, hour
):
    machine, policy = pack("sled-4"), Policy(capacity=3)
    registry.enrolMachines(SITE, [Enrolment(machine, gpus=4, model="L40S")], sender=governance)
    assert refusal(market.availability, machine, 0) == ("NotOffered", machine)

    receipt = market.setOffer(SITE, "L40S", RATE, policy, sender=operator)

    assert events(receipt, "OfferSet") == [(SITE, 2, "L40S", RATE, policy)]
    assert plain(market.getOffer(2)) == (SITE, operator, "L40S", policy, (RATE, 5 * 10**17, 0, hour, 0))
    assert plain(market.getOffer(3)) == (ZERO_HASH, ZERO_ADDRESS, "", (0,) * 7, (0, 0, 0, hour, 0))
    assert refusal(market.availability, machine, 0) == ("NotInService", machine)
    mine_at(hour + HOUR)
    assert plain(market.availability(machine, 0)) == (2, 0b1111, 3)
    assert plain(market.availability(MACHINE, 0)) == (1, ALL_GPUS, 8)


def test_set_offer__again__bounds_the_rate_and_leaves_bookings_theirs(market, rentals, book, operator):
    book(2)
    policy = Policy(floor=500_000, ceiling=2_000_000)

    receipts = [market.setOffer(SITE, MODEL, rate, policy, sender=operator) for rate in (0, 1, 9_000_000)]

    shown = [events(receipt, "OfferSet")[0][1:4] for receipt in receipts]
    assert shown == [(1, MODEL, rate) for rate in (RATE, 500_000, 2_000_000)]
    assert (market.offerCount(), market.getBooking(1).rate, rentals.getRental(1).epochPrice) == (
        1,
        RATE,
        RATE,
    )


def test_set_offer__not_the_provider_or_out_of_range__reverts(market, operator, agent):
    def setting(sender=operator, **changes):
        return refusal(market.setOffer, SITE, MODEL, 0, Policy(**changes), sender=sender)

    assert setting(agent) == ("NotProvider", SITE, agent)
    assert setting(floor=1000, ceiling=MAX_RATE, target_percent=99, week_discount_bps=9000) is None
    for change in (
        {"floor": 999},
        {"floor": RATE + 1},
        {"ceiling": MAX_RATE + 1},
        {"target_percent": 0},
        {"target_percent": 100},
        {"day_discount_bps": 1},
        {"week_discount_bps": 9001},
    ):
        assert setting(**change) == ("InvalidPolicy",), change


def test_open__beyond_the_pledge__reverts_on_any_machine_of_the_class(
    market, leases, quoted, book, operator, renter
):
    market.setOffer(SITE, MODEL, 0, Policy(capacity=4), sender=operator)
    book(1, gpus=0b111)

    def opening(gpus):
        return refusal(leases.open, *quoted(machine_id=SECOND_MACHINE, gpus=gpus), sender=renter)

    assert (opening(0b1), opening(0b11)) == (None, ("CapacityReached", SECOND_MACHINE, 1))
    market.setOffer(SITE, MODEL, 0, Policy(capacity=0), sender=operator)
    assert opening(0b1) == ("CapacityReached", SECOND_MACHINE, 0)


def test_open__gpu_taken_under_either_rule_or_absent__reverts(
    leases, rentals, quoted, open_lease, book, renter
):
    open_lease(gpus=0b0001)
    book(1, gpus=0b0100)
    free = 0b1111_1010

    for gpus in (0b0011, 0b0110, 1 << 8):
        expected = "GpusNotFree", MACHINE, free, gpus
        assert refusal(leases.open, *quoted(gpus=gpus), sender=renter) == expected
        assert refusal(rentals.book, MACHINE, gpus, 1, FUNDS, NO_LIMIT, sender=renter) == expected
    assert refusal(rentals.book, MACHINE, 0, 1, FUNDS, NO_LIMIT, sender=renter) == (
        "GpusNotFree",
        MACHINE,
        free,
        0,
    )
    assert refusal(leases.open, *quoted(gpus=free), sender=renter) is None


def test_open__site_is_invoiced__reverts(leases, rentals, settlement, quoted, governance, renter, treasury):
    settlement.setTerms(SITE, 0, (treasury, 100_000, 4000, 1500, treasury, treasury), sender=governance)

    assert refusal(leases.open, *quoted(), sender=renter) == ("SiteInvoiced", SITE)
    assert refusal(rentals.book, MACHINE, 1, 1, FUNDS, NO_LIMIT, sender=renter) == ("SiteInvoiced", SITE)


def test_availability__key_suspended_or_revoked__reverts(market, registry, governance, custodian, hour):
    registry.suspendKey(SITE, sender=governance)
    assert refusal(market.availability, MACHINE, 0) == ("SiteNotPosting", SITE)
    registry.resumeKey(SITE, custodian, sender=governance)
    assert refusal(market.availability, MACHINE, 0) is None
    registry.revokeKey(custodian, hour, sender=governance)
    assert refusal(market.availability, MACHINE, 0) == ("SiteNotPosting", SITE)


def test_open__machine_retiring_or_in_maintenance__takes_only_what_it_can_serve(
    market, leases, rentals, registry, quoted, governance, operator, renter, hour
):
    registry.retireMachine(MACHINE, hour + HOUR, sender=governance)
    registry.logStatus(SECOND_MACHINE, 1, ZERO_HASH, "", sender=operator)
    out = "NotInService", MACHINE

    assert [refusal(rentals.quote, MACHINE, 1, epochs) for epochs in (1, 2)] == [None, out]
    # A lease may start as late as its deadline for readiness.
    durations = 2 * HOUR - 600, 2 * HOUR - 599
    assert [refusal(leases.open, *quoted(duration=each), sender=renter) for each in durations] == [None, out]
    assert refusal(market.availability, SECOND_MACHINE, 0) == ("NotInService", SECOND_MACHINE)
    assert refusal(market.availability, pack("sled-9"), 0) == ("UnknownMachine", pack("sled-9"))


def test_holders_of__leases_and_a_rental__names_each_once_it_has_a_start(
    market, leases, rentals, start_lease, open_lease, book, hour
):
    start_lease(hour + 70, gpus=0b0000_0101, rate=500_000)
    open_lease(gpus=0b0000_0010)
    book(2, gpus=0b1000_0000)
    refs = ref_of(leases, 1), ref_of(rentals, 3), ref_of(leases, 3), TENANT_REF
    lease, rental = (refs[0], hour + 70, hour + 70 + HOUR), (refs[1], hour + HOUR, hour + 3 * HOUR)

    assert plain(market.holdersOf(MACHINE)) == (hour + 70, (lease, NOBODY, lease, *[NOBODY] * 4, rental))
    assert market.ratesOf(refs) == [500_000, RATE, 0, 0]
    assert [market.idOf(ref) for ref in refs] == [1, 3, 0, 0]
    shown = [(each.rule, each.older, each.newer) for each in market.getBookings([3, 1, 2, 4])]
    assert shown == [(rentals, 2, 0), (leases, 0, 2), (leases, 1, 3), (ZERO_ADDRESS, 0, 0)]


def test_vacate__booking_has_ended__frees_its_gpus_once_and_leaves_its_money(
    market, start_lease, money, stranger, hour
):
    start_lease(gpus=0b11)
    mine_at(hour + HOUR - 1)
    assert refusal(market.vacate, 1) == ("NotOver", 1, hour + HOUR)
    mine_at(hour + HOUR)

    assert logged(market.vacate(1, sender=stranger)) == [("Vacated", SITE, 1)]

    assert logged(market.vacate(1, sender=stranger)) == []
    assert market.getOffer(1).price.inUse == 0
    assert money() == (0, 0, 2 * RATE)


def test_open__gpu_of_an_ended_lease__takes_it_and_keeps_it_when_that_lease_closes(
    market, leases, start_lease, book, post, free_gpus, operator, stranger, hour
):
    market.setOffer(SITE, MODEL, 0, Policy(capacity=2), sender=operator)
    start_lease(gpus=0b11)
    [evidence] = post(hour, [])

    assert events(book(1, gpus=0b110), "Vacated") == [(SITE, 1)]
    leases.prove(1, *evidence, sender=stranger)

    assert not market.getBooking(1).isOpen
    assert (free_gpus(), market.getOffer(1).price.inUse) == (0b1111_1001, 2)


def test_open__rate_of_nothing__reverts(market, leases, renter):
    def opening(rate):
        return refusal(market.open, (renter.address, MACHINE, 1, rate, 1, 0, NO_LIMIT), sender=leases)

    assert [opening(0), opening(1)] == [("InvalidRate", 0), None]


def test_open__last_gpu_of_the_largest_machine__takes_it(market, rentals, registry, book, governance, hour):
    machine = pack("sled-4")
    registry.enrolMachines(SITE, [Enrolment(machine, gpus=64)], sender=governance)
    mine_at(hour + HOUR)

    book(1, gpus=1 << 63, machine=machine)

    rental = ref_of(rentals, 1), hour + 2 * HOUR, hour + 3 * HOUR
    assert plain(market.holdersOf(machine)) == (hour + HOUR, (*[NOBODY] * 63, rental))
    assert plain(market.availability(machine, 0)) == (1, 2**63 - 1, 23)


def test_vacate__no_such_booking__does_nothing(market, stranger):
    assert [logged(market.vacate(number, sender=stranger)) for number in (0, 1)] == [[], []]


def test_vacate__last_gpu_of_the_largest_machine__frees_only_that(
    market, rentals, registry, book, governance, hour
):
    machine = pack("sled-4")
    registry.enrolMachines(SITE, [Enrolment(machine, gpus=64)], sender=governance)
    mine_at(hour + HOUR)
    book(1, gpus=1 << 63, machine=machine)
    book(2, gpus=1, machine=machine)
    mine_at(hour + 3 * HOUR)

    market.vacate(1, sender=governance)

    other = ref_of(rentals, 2), hour + 2 * HOUR, hour + 4 * HOUR
    assert plain(market.holdersOf(machine))[1] == (other, *[NOBODY] * 63)
