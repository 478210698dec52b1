from sledger.protocol.units import HOUR
from tests.contracts.calls import plain, refusal
from tests.contracts.helpers import MACHINE, SITE, logged, mine_at
from tests.contracts.market.helpers import BOND, FUNDS, NO_LIMIT, NOTICE, PENDING, RATE, Money, ref_of


def test_book__as_quoted__locks_the_whole_term_from_the_next_hour_and_pays_nothing(
    rentals, open_lease, money, renter, hour
):
    mine_at(hour + HOUR - 1)
    open_lease()
    start, end, total = hour + HOUR, hour + 6 * HOUR, 10 * RATE
    assert plain(rentals.quote(MACHINE, 2, 5)) == (start, end, RATE, 2 * RATE, total, 0b1111_1110, 7)

    receipt = rentals.book(MACHINE, 0b1010, 5, total, start, NOTICE, sender=renter)

    assert plain(logged(receipt)) == (
        ("Booked", SITE, 2, rentals, ref_of(rentals, 2), (renter, MACHINE, 0b1010, RATE, total, start, end)),
        ("RentalBooked", 2, start, 5, 2 * RATE),
    )
    assert [plain(rentals.getRental(number)) for number in (1, 2)] == [(0,) * 6, (5, 0, 0, 0, 0, 2 * RATE)]
    pages = [rentals.getEpochs(2, first, count) for first, count in ((0, 2), (2, 99), (9, 1))]
    assert pages == [[PENDING] * 2, [PENDING] * 3, []]
    assert [plain(rentals.getAccount(number)) for number in (1, 2, 3)] == [
        (0,) * 6,
        (total, 0, 0, 0, NOTICE, 0),
        (0,) * 6,
    ]
    assert money() == Money(locked=RATE + total)


def test_book__discounts__apply_from_a_day_and_from_a_week(market, rentals, offer, book, money):
    assert rentals.quote(MACHINE, 1, 168).total == 168 * RATE
    offer(day_discount_bps=1000, week_discount_bps=2501)

    rates = [rentals.quote(MACHINE, 1, epochs).rate for epochs in (23, 24, 167, 168)]
    book(168, gpus=0b11)

    assert rates == [RATE, 719_280, 719_280, 599_320]
    assert (market.getBooking(1).rate, money()) == (599_320, Money(locked=2 * 168 * 599_320))


def test_book__notice_price_or_hour_changed_since_the_quote__reverts(rentals, offer, renter, hour):
    def booking(max_total):
        return refusal(rentals.book, MACHINE, 1, 2, max_total, hour + HOUR, NOTICE, sender=renter)

    assert booking(2 * RATE) is None
    for notice in (NOTICE - 1, NOTICE + 1):
        offer(notice=notice)
        assert booking(2 * RATE) == ("NoticeChanged", notice, NOTICE)
    offer(RATE + 1)
    assert booking(2 * RATE + 1) == ("PriceAboveMaximum", 2 * RATE + 2, 2 * RATE + 1)
    mine_at(hour + HOUR)
    assert booking(FUNDS) == ("StartTooLate", hour + 2 * HOUR, hour + HOUR)


def test_book__term_empty_or_too_long__reverts(rentals, leases, offer, quoted, renter):
    def booking(epochs):
        return refusal(rentals.book, MACHINE, 1, epochs, FUNDS, NO_LIMIT, NOTICE, sender=renter)

    assert [booking(0), booking(336), booking(337)] == [
        ("InvalidTerm", 0, 336),
        None,
        ("InvalidTerm", 337, 336),
    ]
    offer(max_epochs=0)
    assert booking(1) == ("InvalidTerm", 1, 0)
    assert refusal(leases.open, *quoted(), sender=renter) is None


def test_book__bond_cannot_cover_it_on_top_of_the_others__reverts(
    market, rentals, open_lease, book, operator, renter, stranger
):
    market.unbond(SITE, BOND - 6 * RATE, sender=operator)
    open_lease()
    book(2, gpus=2)

    def booking(epochs, sender=renter):
        return refusal(rentals.book, MACHINE, 4, epochs, FUNDS, NO_LIMIT, NOTICE, sender=sender)

    assert [booking(3), booking(4)] == [None, ("BondTooLow", SITE, 3 * RATE, 4 * RATE)]
    assert booking(3, stranger) == ("BalanceTooLow", stranger, 0, 3 * RATE)
