"""The site's three machines have posted nothing yet, and `day` is its first with terms."""

import pytest

from sledger.protocol.units import DAY, FINALITY, HOUR
from tests.contracts.calls import clock_stopped, events, refusal
from tests.contracts.helpers import (
    CID,
    OTHER_SITE,
    SITE,
    ZERO_ADDRESS,
    Enrolment,
    Summary,
    Terms,
    call_back,
    deploy_settlement,
    logged,
    mine_at,
    next_address,
    next_block_at,
    pack,
    parts_of,
    reverts,
    rotate,
)

# Each hour grosses $20 and draws 10 kWh, so a day grosses $480 and its power line is $24.
USUAL = Summary(energy_wh=10_000, gross_usdc=20_000_000)
GROSS, POWER = 480_000_000, 24_000_000
IDLE = USUAL._replace(gross_usdc=0)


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
def settlement(governance, registry, ledger, dollar, terms, tenant):
    settlement = deploy_settlement(governance, ledger, dollar)
    settlement.setTerms(SITE, (registry.getSite(SITE).firstHour // DAY + 1) * DAY, terms, sender=governance)
    dollar.mint(tenant, 2**100, sender=tenant)
    dollar.approve(settlement, 2**100, sender=tenant)
    return settlement


@pytest.fixture(scope="module")
def payouts(settlement):
    return parts_of(settlement)[0]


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
        for n in range(0, len(summaries), 240):
            ledger.postHours(SITE, start + n * HOUR, summaries[n : n + 240], sender=key)

    return post


@pytest.fixture
def pay(settlement, tenant, day):
    return lambda amount, later=0: settlement.pay(SITE, [(day + later * DAY, amount)], sender=tenant)


@pytest.fixture
def close(settlement, tenant, day):
    return lambda later=0: settlement.closeDay(SITE, day + later * DAY, sender=tenant)


@pytest.fixture
def shown(settlement, day):
    return lambda: settlement.getDays(SITE, day, 1)[0]


@pytest.fixture
def credits(settlement, terms):
    return lambda: [settlement.creditOf(payee) for payee in (terms.power_payee, terms.fee_payee, terms.owner)]


@pytest.mark.parametrize("later", [0, 29])
def test_pay__a_month_into_one_day__pays_the_whole_months_power(post, pay, close, credits, later):
    post([USUAL._replace(energy_wh=5500)] * 30 * 24)
    pay(30 * GROSS, later)

    close(later)

    assert credits() == [396_000_000, 2_100_600_000, 11_903_400_000]


def test_pay__after_an_idle_day__pays_that_days_power_too(post, pay, close, credits):
    post([IDLE] * 24 + [USUAL] * 48)
    for later in range(3):
        close(later)

    pay(GROSS, 1)
    assert credits() == [2 * POWER, 64_800_000, 367_200_000]
    pay(GROSS, 2)
    assert credits()[0] == 3 * POWER


def test_pay__no_more_than_the_gross__leaves_later_days_their_own_power(post, pay, close, credits):
    post([USUAL] * 48)
    close()

    pay(GROSS)
    assert credits()[0] == POWER
    pay(5)
    assert credits()[0] == POWER + 5


@pytest.mark.parametrize(("later", "hours"), [(0, 20), (2, 44)])
def test_pay__hours_voided_since_the_close__credits_none_of_their_energy(
    registry, governance, custodian, successor, post, pay, close, credits, day, later, hours
):
    """The last four hours of the first day are void, and all of the second."""
    post([USUAL] * 20)
    post([USUAL] * 28)
    rotate(registry, governance, successor)
    post([USUAL] * 24, successor)
    for each in range(3):
        close(each)
    registry.revokeKey(custodian, day + 22 * HOUR, sender=governance)

    pay(100_000_000, later)

    assert credits()[0] == hours * 1_000_000


def test_pay__void_hours_between_two_keys_hours__finds_them(
    registry, governance, custodian, successor, post, pay, close, credits, day
):
    post([USUAL] * 5)
    post([USUAL] * 5)
    rotate(registry, governance, successor)
    post([USUAL] * 14, successor)
    close()
    registry.revokeKey(custodian, day + 7 * HOUR, sender=governance)

    pay(GROSS // 2)

    assert credits()[0] == 19_000_000


def test_pay__the_sites_first_day__is_credited(
    settlement, registry, ledger, governance, operator, successor, tenant, terms, credits, day
):
    registry.addSite(OTHER_SITE, day + 20 * HOUR, operator, successor, sender=governance)
    registry.acceptKey(OTHER_SITE, sender=successor)
    registry.enrolMachines(OTHER_SITE, [Enrolment(pack("sled-9"))], sender=governance)
    next_block_at(day + 3 * DAY)
    hours = [Summary(record_count=1, energy_wh=1000, gross_usdc=2_000_000)] * 4
    ledger.postHours(OTHER_SITE, day + 20 * HOUR, hours, sender=successor)
    settlement.setTerms(OTHER_SITE, 0, terms, sender=governance)

    settlement.pay(OTHER_SITE, [(day, 8_000_000)], sender=tenant)
    settlement.closeDay(OTHER_SITE, day, sender=tenant)

    assert (settlement.firstDayOf(OTHER_SITE), credits()) == (day, [400_000, 1_140_000, 6_460_000])


def test_pay__above_the_gross__pays_no_power_of_other_terms(
    settlement, governance, stranger, terms, post, pay, close, credits, day
):
    next_block_at(day)
    settlement.setTerms(SITE, 0, terms._replace(power_payee=stranger.address), sender=governance)
    post([USUAL] * 33 * 24)
    close()

    pay(33 * GROSS)

    assert (credits()[0], settlement.creditOf(stranger)) == (30 * POWER, 0)


@pytest.mark.parametrize("changed", ["owner", "power_payee", "fee_payee", "fee_bps", "cap"])
def test_close_day__the_first_of_new_terms__pays_earlier_power_only_if_they_pay_alike(
    settlement, governance, stranger, terms, post, pay, close, day, changed
):
    next_block_at(day)
    value = 5000 if changed in ("fee_bps", "cap") else stranger.address
    settlement.setTerms(SITE, 0, terms._replace(**{changed: value}), sender=governance)
    post([USUAL._replace(energy_wh=500)] * 31 * 24)
    mine_at(day + 40 * DAY)
    settlement.recountDay(SITE, day + 15 * DAY, sender=stranger)
    pay(GROSS, 30)
    pay(GROSS, 29)

    paid = [events(close(later), "Credited")[0][2] // 1_200_000 for later in (30, 29)]

    assert paid == ([31, 0] if changed == "cap" else [1, 30])


def test_recount_day__not_begun__reverts(settlement, stranger, day):
    assert refusal(settlement.recountDay, SITE, day) == ("DayNotBegun", day)
    next_block_at(day)
    assert logged(settlement.recountDay(SITE, day, sender=stranger)) == []


def test_pay__days_in_any_order__are_paid_until_the_latest(settlement, pay, day):
    mine_at(day + DAY)

    for later, until in ((0, 1), (1, 2), (0, 2)):
        pay(1, later)
        assert settlement.progressOf(SITE)[1] == day + until * DAY


def test_pay__above_the_gross_of_a_day_half_posted__pays_those_hours_power(
    post, pay, close, credits, shown, day
):
    post([USUAL] * 12)
    mine_at(day + 15 * DAY)
    close()

    pay(GROSS)

    assert (credits()[0], shown().hoursCounted) == (POWER // 2, 2**12 - 1)


def test_pay__power_paid_ahead_is_voided__takes_no_further_day_from_invoices(
    settlement, registry, governance, custodian, post, pay, close, day
):
    post([USUAL] * 48)
    close()
    pay(2 * GROSS)
    registry.revokeKey(custodian, 0, sender=governance)

    pay(GROSS)

    assert settlement.progressOf(SITE)[1] == day + 2 * DAY


def test_pay__only_a_keys_last_hour_is_void__finds_it(
    registry, governance, custodian, successor, post, pay, close, credits, day
):
    post([USUAL] * 9)
    post([USUAL])
    rotate(registry, governance, successor)
    post([USUAL] * 14, successor)
    close()
    registry.revokeKey(custodian, day + 10 * HOUR, sender=governance)

    pay(GROSS // 2)

    assert credits()[0] == 23_000_000


def test_pay__void_in_the_last_second_before_it_is_final__pays_none_of_its_power(
    registry, governance, custodian, post, pay, close, credits, day
):
    post([USUAL] * 47)
    post([USUAL])
    with clock_stopped():
        mine_at(day + 2 * DAY + FINALITY)
        close(1)
        registry.revokeKey(custodian, 0, sender=governance)

        pay(GROSS, 1)

        assert credits()[0] == 47_000_000


def test_pay__day_is_invoiced__reverts(settlement, payouts, governance, stranger, tenant, post, pay, day):
    post([USUAL] * 72)
    pay(1, 1)

    payouts.setIssuer(SITE, stranger, sender=governance)

    first = day + 2 * DAY
    assert refusal(settlement.pay, SITE, [(first, 1)], sender=tenant) == ("DayInvoiced", SITE, first)
    for method in (settlement.closeDay, settlement.recountDay):
        assert refusal(method, SITE, first) == ("DayInvoiced", SITE, first)
        assert refusal(method, SITE, first - DAY) is None
    closing = SITE, first - DAY, first, CID, 1, CID
    assert refusal(payouts.closePeriod, *closing, sender=stranger) == ("InvalidPeriod", SITE, first)


def test_pay__above_the_gross__pays_no_power_of_invoiced_days(
    payouts, governance, stranger, post, pay, close, credits
):
    post([USUAL] * 72)
    pay(3 * GROSS)
    payouts.setIssuer(SITE, stranger, sender=governance)

    close()

    assert credits()[0] == POWER


@pytest.mark.parametrize(("extra", "days"), [(0, 1), (1, 2), (POWER, 2), (POWER + 1, 3), (9 * GROSS, 4)])
def test_set_issuer__later_days_power_is_paid__leaves_those_days_out_of_invoices(
    payouts, governance, stranger, post, pay, close, day, extra, days
):
    post([USUAL] * 96)
    close()
    pay(GROSS + extra)

    payouts.setIssuer(SITE, stranger, sender=governance)

    assert payouts.invoicedFrom(SITE) == day + days * DAY


def test_push__by_anyone__pays_only_the_payee(settlement, dollar, terms, post, pay, close, credits, stranger):
    post([USUAL] * 24)
    pay(GROSS)
    close()

    receipt = settlement.push(terms.power_payee, sender=stranger)

    assert events(receipt, "Withdrawn") == [(terms.power_payee, terms.power_payee, POWER)]
    assert (dollar.balanceOf(terms.power_payee), credits()[0]) == (POWER, 0)
    assert refusal(settlement.push, terms.power_payee) == ("ZeroAmount",)


def test_move_money__not_one_of_its_parts__reverts(settlement, governance, tenant):
    refused = "NotSettlementPart", governance
    for method in (settlement.take, settlement.credit, settlement.send):
        assert refusal(method, tenant, 1, sender=governance) == refused
    assert refusal(settlement.welcome, tenant, sender=governance) == refused


def test_deploy__wrong_token_or_payouts__reverts(project, governance, ledger, dollar, payouts):
    token = governance.deploy(project.TestDollar, 18)
    of_no_registry = governance.deploy(project.Payouts, dollar, next_address(governance, 1))

    assert refusal(project.Settlement, ledger, token, payouts) == ("WrongDecimals", 18)
    for wrong in (payouts, of_no_registry):
        refused = refusal(project.Settlement, ledger, dollar, wrong, sender=governance)
        assert refused == ("NotSettlementPart", wrong)


@pytest.mark.parametrize(("second", "days"), [(0, 30), (1, 31)])
def test_set_terms__others_have_begun__gives_30_days_notice(settlement, governance, terms, day, second, days):
    dearer = terms._replace(tariff=200_000)
    next_block_at(day + second)

    [(*event, _)] = logged(settlement.setTerms(SITE, day, dearer, sender=governance))

    assert event == ["TermsSet", SITE, day + days * DAY]
    found = [tuple(settlement.getTerms(SITE, day + n * DAY)) for n in (0, days - 1, days, 99)]
    assert found == [terms, terms, dearer, dearer]


def test_set_terms__again_before_they_begin__replaces_them(settlement, governance, terms, day):
    mine_at(day)
    for from_day, fee in ((day + 45 * DAY, 1), (day + 42 * DAY, 2)):
        settlement.setTerms(SITE, from_day, terms._replace(fee_bps=fee), sender=governance)

    assert [settlement.getTerms(SITE, day + n * DAY).feeBps for n in (41, 42, 45)] == [1500, 2, 2]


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
        for payee in (ZERO_ADDRESS, settlement.address, *settlement.parts()):
            lost = terms._replace(**{field: payee})
            assert refusal(settlement.setTerms, SITE, 0, lost, sender=governance) == ("InvalidPayee", payee)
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


def test_close_day__hours_missing__waits_14_days_and_counts_them_when_they_come(
    settlement, post, pay, close, shown, credits, day
):
    post([USUAL] * 23)
    pay(GROSS // 2)
    timeout = day + 15 * DAY
    next_block_at(timeout - 60)
    with reverts(settlement.DayNotPosted, day, timeout):
        close()
    next_block_at(timeout)

    close()

    assert credits()[0] == 23_000_000
    post([USUAL], at=timeout + HOUR)
    pay(GROSS // 2)
    assert (shown().hoursCounted, shown().gap, credits()[0]) == (2**24 - 1, 0, POWER)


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


@pytest.mark.parametrize(("early", "power"), [(1, 20_000_000), (22_000_000, 22_000_000), (GROSS, POWER)])
def test_recount_day__hours_voided_since__stops_only_what_is_not_yet_credited(
    settlement, registry, governance, custodian, post, pay, close, shown, credits, day, early, power
):
    post([USUAL] * 20)
    post([USUAL] * 4)
    close()
    pay(early)
    before = credits()
    assert logged(settlement.recountDay(SITE, day, sender=governance)) == []
    registry.revokeKey(custodian, day + 22 * HOUR, sender=governance)

    receipt = settlement.recountDay(SITE, day, sender=governance)

    assert logged(receipt) == [("DayCounted", SITE, day, 2**20 - 1, 400_000_000, 200_000, 20_000_000)]
    assert (shown().grossUsdc, shown().powerLine, credits()) == (400_000_000, 20_000_000, before)
    pay(GROSS)
    assert (credits()[0], sum(credits()), list(shown().credited)) == (power, early + GROSS, credits())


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


def test_set_terms__others_begin_tomorrow__replaces_them_with_new_notice(settlement, governance, terms, day):
    for later, fee in ((0, 1), (30 * DAY - 60, 2)):
        next_block_at(day + later)
        settlement.setTerms(SITE, 0, terms._replace(fee_bps=fee), sender=governance)

    assert [settlement.getTerms(SITE, day + n * DAY).feeBps for n in (30, 59, 60)] == [1500, 1500, 2]


def test_get_terms__changed_every_month__finds_each_days_own(settlement, governance, terms, day):
    for n in range(4):
        next_block_at(day + n * 30 * DAY)
        settlement.setTerms(SITE, 0, terms._replace(fee_bps=n), sender=governance)

    assert [settlement.getTerms(SITE, day + n * 30 * DAY).feeBps for n in range(6)] == [1500, 0, 1, 2, 3, 3]
    assert settlement.firstDayOf(SITE) == day


def test_pay__closed_day__logs_only_what_this_payment_adds(settlement, post, pay, day, tenant):
    post([USUAL] * 24)
    assert [event[0] for event in logged(settlement.closeDay(SITE, day, sender=tenant))] == [
        "DayCounted",
        "Credited",
    ]
    pay(POWER + 100)

    assert logged(pay(200))[1] == ("Credited", SITE, day, 0, 30, 170)


def test_close_day__one_unit_received__credits_it_only_then(settlement, post, pay, shown, day, tenant):
    post([USUAL] * 24)
    pay(1)
    assert (shown().closed, list(shown().credited)) == (False, [0, 0, 0])

    assert logged(settlement.closeDay(SITE, day, sender=tenant))[1] == ("Credited", SITE, day, 1, 0, 0)


def test_recount_day__in_steps__counts_each_posted_day_once(settlement, post, pay, stranger, day):
    post([USUAL] * 72)
    pay(1)

    def counted(later):
        receipt = settlement.recountDay(SITE, day + later * DAY, sender=stranger)
        return [(each[1] - day) // DAY for each in events(receipt, "DayCounted")]

    assert [counted(1), counted(3), counted(3), counted(0)] == [[0, 1], [2], [], []]
    assert tuple(settlement.progressOf(SITE))[1:] == (day + DAY, day + 3 * DAY)


def test_pay__token_calls_back__reverts(settlement, dollar, pay, stranger, day):
    mine_at(day)
    call_back(dollar, settlement.withdraw.encode_input(stranger))

    with reverts(settlement.ReentrancyGuardReentrantCall):
        pay(1)
