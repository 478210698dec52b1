"""What is offered, what can be booked, and the table of who holds each GPU."""

from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.units import HOUR, MAX_RATE
from tests.contracts.calls import events, plain, refusal
from tests.contracts.helpers import MACHINE, SITE, TENANT_REF, ZERO_ADDRESS, Enrolment, mine_at, pack
from tests.contracts.market.helpers import (
    ALL_GPUS,
    FUNDS,
    MODEL,
    NO_LIMIT,
    NOTICE,
    RATE,
    SECOND_MACHINE,
    Money,
    Policy,
    ref_of,
)

NOBODY = ZERO_HASH, 0, 0
URL = "https://node.example:8443"


def test_set_offer__new_class__lets_only_its_machines_from_their_first_hour(
    market, registry, vouch, governance, operator, hour
):
    machine, policy = pack("sled-4"), Policy(capacity=3)
    registry.enrolMachines(SITE, [Enrolment(machine, gpus=4, model="L40S")], sender=governance)
    assert refusal(market.availability, machine, 0) == ("NotOffered", machine)

    receipt = market.setOffer(SITE, "L40S", RATE, policy, 48, URL, sender=operator)
    vouch()

    assert events(receipt, "OfferSet") == [(SITE, 2, "L40S", RATE, policy)]
    assert plain(market.getOffer(2)) == (SITE, operator, "L40S", policy, (RATE, 5 * 10**17, 0, hour, 0))
    assert (plain(market.detailsOf(2)), plain(market.detailsOf(1))) == ((48, URL), (NOTICE, ""))
    assert plain(market.getOffer(3)) == (ZERO_HASH, ZERO_ADDRESS, "", (0,) * 7, (0, 0, 0, hour, 0))
    assert refusal(market.availability, machine, 0) == ("NotInService", machine)
    mine_at(hour + HOUR)
    assert plain(market.availability(machine, 0)) == (2, 0b1111, 3)
    assert plain(market.availability(MACHINE, 0)) == (1, ALL_GPUS, 8)


def test_set_offer__again__bounds_the_rate_and_leaves_bookings_theirs(market, rentals, book, operator):
    book(2)
    policy = Policy(floor=500_000, ceiling=2_000_000)

    receipts = [
        market.setOffer(SITE, MODEL, rate, policy, 0, URL, sender=operator) for rate in (0, 1, 9_000_000)
    ]

    assert (plain(market.detailsOf(1)), rentals.getAccount(1).noticeHours) == ((0, URL), NOTICE)
    shown = [events(receipt, "OfferSet")[0][1:4] for receipt in receipts]
    assert shown == [(1, MODEL, rate) for rate in (RATE, 500_000, 2_000_000)]
    assert (market.offerCount(), market.getBooking(1).rate, rentals.getRental(1).epochPrice) == (
        1,
        RATE,
        RATE,
    )


def test_set_offer__not_the_provider_or_out_of_range__reverts(market, operator, agent):
    def setting(sender=operator, notice=72, url="é" * 100, **changes):
        return refusal(market.setOffer, SITE, MODEL, 0, Policy(**changes), notice, url, sender=sender)

    assert setting(agent) == ("NotProvider", SITE, agent)
    assert setting(floor=1000, ceiling=MAX_RATE, target_percent=99, week_discount_bps=9000) is None
    assert setting(target_percent=1) is None
    for change in (
        {"notice": 73},
        {"url": "é" * 100 + "/"},
        {"floor": 999},
        {"floor": RATE + 1},
        {"ceiling": MAX_RATE + 1},
        {"target_percent": 0},
        {"target_percent": 100},
        {"day_discount_bps": 1},
        {"week_discount_bps": 9001},
    ):
        assert setting(**change) == ("InvalidPolicy",), change


def test_open__beyond_the_pledge__reverts_on_any_machine_of_the_class(leases, offer, quoted, book, renter):
    offer(capacity=4)
    book(1, gpus=0b111)

    def opening(gpus):
        return refusal(leases.open, *quoted(machine_id=SECOND_MACHINE, gpus=gpus), sender=renter)

    assert (opening(0b1), opening(0b11)) == (None, ("CapacityReached", SECOND_MACHINE, 1))
    offer(capacity=0)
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
        assert refusal(rentals.book, MACHINE, gpus, 1, FUNDS, NO_LIMIT, NOTICE, sender=renter) == expected
    assert refusal(rentals.book, MACHINE, 0, 1, FUNDS, NO_LIMIT, NOTICE, sender=renter) == (
        "GpusNotFree",
        MACHINE,
        free,
        0,
    )
    assert refusal(leases.open, *quoted(gpus=free), sender=renter) is None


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


def test_open__gpu_of_an_ended_lease__takes_it_and_keeps_it_when_that_lease_closes(
    market, leases, rentals, offer, start_lease, book, claim, money, holders, free_gpus, hour
):
    offer(capacity=2)
    start_lease(gpus=0b11)
    mine_at(hour + HOUR - 1)
    assert plain(market.availability(MACHINE, 0)) == (1, 0b1111_1100, 0)
    mine_at(hour + HOUR)
    assert [market.availability(each, 0).freeSlots for each in (MACHINE, SECOND_MACHINE)] == [2, 0]

    assert events(book(1, gpus=0b110), "Vacated") == [(SITE, 1)]

    assert money() == Money(locked=4 * RATE)
    claim(leases, hour, 0)
    assert not market.getBooking(1).isOpen
    assert (free_gpus(), market.getOffer(1).price.inUse) == (0b1111_1001, 2)
    assert holders()[:3] == [None, ref_of(rentals, 2), ref_of(rentals, 2)]


def test_open__gpus_of_two_ended_leases__takes_both(rentals, start_lease, book, holders, hour):
    start_lease(gpus=0b01)
    start_lease(gpus=0b10)
    mine_at(hour + HOUR)

    assert events(book(1, gpus=0b11), "Vacated") == [(SITE, 1), (SITE, 2)]
    assert holders()[:3] == [ref_of(rentals, 3), ref_of(rentals, 3), None]


def test_settle__last_gpu_of_the_largest_machine__frees_only_that(
    market, rentals, registry, vouch, book, governance, hour
):
    machine = pack("sled-4")
    registry.enrolMachines(SITE, [Enrolment(machine, gpus=64)], sender=governance)
    vouch()
    assert plain(market.holdersOf(machine)) == (hour, (NOBODY,) * 64)
    mine_at(hour + HOUR)
    book(1, gpus=1 << 63, machine=machine)
    book(2, gpus=1 << 8, machine=machine)
    last, first = ((ref_of(rentals, n), hour + 2 * HOUR, hour + (2 + n) * HOUR) for n in (1, 2))
    assert plain(market.availability(machine, 0)) == (1, 2**63 - 1 - 2**8, 22)
    mine_at(hour + 3 * HOUR)
    assert plain(market.holdersOf(machine))[1] == (*[NOBODY] * 8, first, *[NOBODY] * 54, last)

    rentals.settle(1, sender=governance)

    assert plain(market.holdersOf(machine))[1] == (*[NOBODY] * 8, first, *[NOBODY] * 55)
