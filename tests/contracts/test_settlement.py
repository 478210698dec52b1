"""The site's three machines have posted nothing yet, and `day` is its first with terms."""

from typing import NamedTuple

import pytest

from sledger.protocol.units import DAY, HOUR
from tests.contracts.helpers import (
    OTHER_SITE,
    SITE,
    ZERO_ADDRESS,
    Summary,
    call_back,
    logged,
    mine_at,
    next_block_at,
    reverts,
    rotate,
    view_reverts,
)

# Each hour grosses $20 and draws 10 kWh, so a day grosses $480 and its power line is $24.
USUAL = Summary(energy_wh=10_000, gross_usdc=20_000_000)
GROSS, POWER = 480_000_000, 24_000_000


class Terms(NamedTuple):
    owner: str
    tariff: int
    cap: int
    fee_bps: int
    power_payee: str
    fee_payee: str


@pytest.fixture(scope="module")
def tenant(accounts):
    return accounts[5]


@pytest.fixture(scope="module")
def terms(accounts):
    return Terms(accounts[6].address, 100_000, 4000, 1500, accounts[7].address, accounts[8].address)


@pytest.fixture(scope="module")
def dollar(project, governance):
    return governance.deploy(project.TestDollar, 6)


@pytest.fixture(scope="module")
def settlement(project, governance, ledger, dollar, terms, tenant):
    settlement = governance.deploy(project.Settlement, ledger, dollar)
    settlement.setTerms(SITE, 0, terms, sender=governance)
    dollar.mint(tenant, 2**100, sender=tenant)
    dollar.approve(settlement, 2**100, sender=tenant)
    return settlement


@pytest.fixture
def day(settlement):
    return settlement.firstDayOf(SITE)


@pytest.fixture
def post(ledger, custodian, day):
    """Posts these as the next hours, and anything that comes before `day`."""

    def post(summaries, key=custodian, at=0):
        start = ledger.nextHour(SITE)
        summaries = [Summary()] * max(0, (day - start) // HOUR) + summaries
        next_block_at(at or start + len(summaries) * HOUR)
        ledger.postHours(SITE, start, summaries, sender=key)

    return post


@pytest.fixture
def pay(settlement, tenant, day):
    return lambda amount: settlement.pay(SITE, [(day, amount)], sender=tenant)


@pytest.fixture
def shown(settlement, day):
    return lambda: settlement.getDays(SITE, day, 1)[0]


@pytest.fixture
def credits(settlement, terms):
    return lambda: [settlement.creditOf(payee) for payee in (terms.power_payee, terms.fee_payee, terms.owner)]


def test_deploy__token_with_other_decimals__reverts(project, governance, ledger, settlement):
    token = governance.deploy(project.TestDollar, 18)

    with view_reverts(settlement.WrongDecimals):
        governance.deploy(project.Settlement, ledger, token)


def test_set_terms__for_a_day_that_has_begun__is_moved_up_and_leaves_that_day(
    settlement, governance, terms, day
):
    dearer = terms._replace(tariff=200_000)
    next_block_at(day)

    [(*event, _)] = logged(settlement.setTerms(SITE, day, dearer, sender=governance))

    assert event == ["TermsSet", SITE, day + DAY]
    assert [tuple(settlement.getTerms(SITE, day + n * DAY)) for n in (0, 1, 9)] == [terms, dearer, dearer]


def test_set_terms__again_before_they_begin__replaces_them(settlement, governance, terms, day):
    mine_at(day)
    for from_day, fee in ((day + 5 * DAY, 1), (day + 2 * DAY, 2)):
        settlement.setTerms(SITE, from_day, terms._replace(fee_bps=fee), sender=governance)

    assert [settlement.getTerms(SITE, day + n * DAY).feeBps for n in (1, 2, 5)] == [1500, 2, 2]


def test_set_terms__site_starts_later__begin_with_it(settlement, registry, governance, operator, terms, day):
    registry.addSite(OTHER_SITE, day + 3 * DAY + HOUR, operator, ZERO_ADDRESS, sender=governance)
    assert settlement.firstDayOf(OTHER_SITE) == 0

    settlement.setTerms(OTHER_SITE, 0, terms, sender=governance)

    assert settlement.firstDayOf(OTHER_SITE) == day + 3 * DAY


def test_set_terms__not_governance_or_out_of_bounds__reverts(settlement, governance, operator, terms, day):
    with reverts(settlement.NotGovernance, operator):
        settlement.setTerms(SITE, 0, terms, sender=operator)
    with reverts(settlement.NotWholeDay, day + HOUR):
        settlement.setTerms(SITE, day + HOUR, terms, sender=governance)
    for field in ("owner", "power_payee", "fee_payee"):
        for payee in (ZERO_ADDRESS, settlement.address):
            with reverts(settlement.InvalidPayee, payee):
                settlement.setTerms(SITE, 0, terms._replace(**{field: payee}), sender=governance)
    for change in ({"tariff": 10**8 + 1}, {"cap": 100_001}, {"fee_bps": 10_001}):
        with reverts(settlement.TermsAboveLimit):
            settlement.setTerms(SITE, 0, terms._replace(**change), sender=governance)


def test_pay__open_day__is_held_until_it_closes(settlement, post, pay, shown, credits, day, tenant, stranger):
    post([USUAL] * 12)
    assert logged(pay(400_000_000))[0] == ("Paid", SITE, day, tenant, 400_000_000)
    assert (shown().grossUsdc, shown().gap, credits()) == (GROSS // 2, -160_000_000, [0, 0, 0])
    post([USUAL] * 12)

    receipt = settlement.closeDay(SITE, day, sender=stranger)

    split = [POWER, 56_400_000, 319_600_000]
    assert logged(receipt) == [
        ("DayCounted", SITE, day, 2**24 - 1, GROSS, 240_000, POWER),
        ("Credited", SITE, day, *split),
    ]
    assert (shown().gap, list(shown().credited), credits()) == (80_000_000, split, split)
    assert logged(settlement.closeDay(SITE, day, sender=stranger)) == []


def test_pay__in_instalments__fills_the_power_line_first_and_rounds_once(
    settlement, post, pay, credits, day, tenant
):
    post([USUAL] * 24)
    settlement.closeDay(SITE, day, sender=tenant)

    pay(POWER - 1)
    assert credits() == [POWER - 1, 0, 0]
    settlement.pay(SITE, [(day, 1)] * 21, sender=tenant)

    assert credits() == [POWER, 3, 17]


def test_pay__many_days__takes_one_transfer(settlement, dollar, tenant, day):
    next_block_at(day + 30 * DAY)

    receipt = settlement.pay(SITE, [(day + n * DAY, n + 1) for n in range(31)], sender=tenant)

    assert [event[0] for event in logged(receipt)] == ["Paid"] * 31 + ["Transfer"]
    assert [each.received for each in settlement.getDays(SITE, day, 31)] == list(range(1, 32))
    assert dollar.balanceOf(settlement) == 496


def test_pay__for_no_day_that_can_take_it__reverts(settlement, tenant, day):
    mine_at(day)
    for site, payments, error, *inputs in [
        (SITE, [(day + DAY, 1)], settlement.DayNotBegun, day + DAY),
        (SITE, [(day - DAY, 1)], settlement.NoTerms, SITE, day - DAY),
        (OTHER_SITE, [(day, 1)], settlement.NoTerms, OTHER_SITE, day),
        (SITE, [(day + 1, 1)], settlement.NotWholeDay, day + 1),
        (SITE, [(day, 1), (day, 0)], settlement.ZeroAmount),
        (SITE, [], settlement.ZeroAmount),
    ]:
        with reverts(error, *inputs):
            settlement.pay(site, payments, sender=tenant)


def test_pay__token_keeps_a_fee__reverts(settlement, dollar, tenant, pay, day):
    mine_at(day)
    dollar.setTransferFee(1, sender=tenant)

    with reverts(settlement.WrongAmountReceived, 100, 99):
        pay(100)


def test_close_day__hours_missing__waits_14_days_and_then_keeps_what_it_had(
    settlement, post, shown, stranger, day
):
    post([USUAL] * 23)
    timeout = day + 15 * DAY
    next_block_at(timeout - 60)
    with reverts(settlement.DayNotPosted, day, timeout):
        settlement.closeDay(SITE, day, sender=stranger)
    next_block_at(timeout)

    settlement.closeDay(SITE, day, sender=stranger)

    post([USUAL], at=timeout + HOUR)
    assert (shown().hoursCounted, shown().grossUsdc) == (2**23 - 1, GROSS - 20_000_000)


def test_close_day__the_largest_totals__hold_the_energy_to_the_cap(settlement, post, shown, stranger, day):
    post([Summary(energy_wh=2**40 - 1, gross_usdc=2**64 - 1)] * 24)

    settlement.closeDay(SITE, day, sender=stranger)

    assert (shown().grossUsdc, shown().energyWh) == (24 * (2**64 - 1), 24 * 3 * 4000)


def test_close_day__void_hours_and_supplements__are_not_counted(
    settlement, registry, ledger, governance, custodian, successor, post, shown, day
):
    post([USUAL] * 20)
    registry.revokeKey(custodian, 0, sender=governance)
    rotate(registry, governance, successor)
    post([USUAL] * 4, successor)
    ledger.postSupplements(SITE, 1, USUAL, sender=successor)

    settlement.closeDay(SITE, day, sender=governance)

    assert (shown().hoursCounted, shown().grossUsdc, shown().powerLine) == (0xF00000, 80_000_000, 4_000_000)


@pytest.mark.parametrize(("early", "line"), [(1, 20_000_000), (22_000_000, 22_000_000), (GROSS, POWER)])
def test_recount_day__hours_voided_since__stops_only_what_is_not_yet_credited(
    settlement, registry, governance, custodian, post, pay, shown, credits, day, early, line
):
    post([USUAL] * 20)
    post([USUAL] * 4)
    with reverts(settlement.DayNotClosed, day):
        settlement.recountDay(SITE, day, sender=governance)
    settlement.closeDay(SITE, day, sender=governance)
    pay(early)
    before = credits()
    with reverts(settlement.NothingVoid, day):
        settlement.recountDay(SITE, day, sender=governance)
    registry.revokeKey(custodian, day + 22 * HOUR, sender=governance)

    settlement.recountDay(SITE, day, sender=governance)

    assert (shown().grossUsdc, shown().powerLine, credits()) == (400_000_000, line, before)
    pay(GROSS)
    assert (credits()[0], sum(credits()), list(shown().credited)) == (line, early + GROSS, credits())


def test_withdraw__one_payee_frozen__blocks_nobody_else(
    settlement, dollar, accounts, terms, post, pay, credits, day, stranger
):
    post([USUAL] * 24)
    dollar.setFrozen(terms.power_payee, True, sender=stranger)
    pay(GROSS)
    settlement.closeDay(SITE, day, sender=stranger)
    owner, (_, fee, due) = accounts[6], credits()

    with reverts(dollar.Frozen):
        settlement.withdraw(terms.power_payee, sender=accounts[7])
    with reverts(settlement.InvalidPayee, settlement):
        settlement.withdraw(settlement, sender=owner)
    assert logged(settlement.withdraw(stranger, sender=owner))[0] == ("Withdrawn", owner, stranger, due)
    assert (dollar.balanceOf(stranger), credits()) == (due, [POWER, fee, 0])
    with reverts(settlement.ZeroAmount):
        settlement.withdraw(owner, sender=owner)


def test_deploy__defaults__names_its_ledger_and_token(settlement, ledger, dollar):
    assert (settlement.ledger(), settlement.token()) == (ledger, dollar)


def test_set_terms__each_at_its_limit__is_accepted(settlement, governance, terms, day):
    highest = terms._replace(tariff=10**8, cap=100_000, fee_bps=10_000)

    settlement.setTerms(SITE, day, highest, sender=governance)

    assert tuple(settlement.getTerms(SITE, day)) == highest


def test_set_terms__others_begin_tomorrow__replaces_them(settlement, governance, terms, day):
    mine_at(day + DAY - 60)
    for from_day, fee in ((day + DAY, 1), (day + 2 * DAY, 2)):
        settlement.setTerms(SITE, from_day, terms._replace(fee_bps=fee), sender=governance)

    assert [settlement.getTerms(SITE, day + n * DAY).feeBps for n in range(3)] == [1500, 1500, 2]


def test_get_terms__changed_every_day__finds_each_days_own(settlement, governance, terms, day):
    for n in range(4):
        next_block_at(day + n * DAY)
        settlement.setTerms(SITE, 0, terms._replace(fee_bps=n), sender=governance)

    assert [settlement.getTerms(SITE, day + n * DAY).feeBps for n in range(6)] == [1500, 0, 1, 2, 3, 3]
    assert settlement.firstDayOf(SITE) == day


def test_pay__closed_day__logs_only_what_this_payment_adds(settlement, post, pay, day, tenant):
    post([USUAL] * 24)
    assert [event[0] for event in logged(settlement.closeDay(SITE, day, sender=tenant))] == ["DayCounted"]
    pay(POWER + 100)

    assert logged(pay(200))[1] == ("Credited", SITE, day, 0, 30, 170)


def test_close_day__one_unit_received__credits_it_only_then(settlement, post, pay, shown, day, tenant):
    post([USUAL] * 24)
    pay(1)
    assert (shown().closed, list(shown().credited)) == (False, [0, 0, 0])

    assert logged(settlement.closeDay(SITE, day, sender=tenant))[1] == ("Credited", SITE, day, 1, 0, 0)


def test_recount_day__hour_posted_after_the_close__does_not_count_it(settlement, post, stranger, day):
    post([USUAL] * 23)
    next_block_at(day + 15 * DAY)
    settlement.closeDay(SITE, day, sender=stranger)
    post([USUAL], at=day + 16 * DAY)

    with reverts(settlement.NothingVoid, day):
        settlement.recountDay(SITE, day, sender=stranger)


def test_pay__token_calls_back__reverts(settlement, dollar, pay, stranger, day):
    mine_at(day)
    call_back(dollar, settlement.withdraw.encode_input(stranger))

    with reverts(settlement.ReentrancyGuardReentrantCall):
        pay(1)
