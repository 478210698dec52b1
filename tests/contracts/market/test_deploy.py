import pytest

from sledger.protocol.units import DAY, HOUR
from tests.contracts.calls import plain, refusal
from tests.contracts.helpers import MACHINE, SITE, WEEK, ZERO_ADDRESS, mine_at, next_address
from tests.contracts.market.helpers import NO_LIMIT, RATE, LeaseTerms, MarketTerms, RentalTerms, deploy_parts


@pytest.fixture
def terms(treasury):
    return MarketTerms(treasury.address)


def test_deploy__defaults__shows_its_terms_and_wiring(deployment, terms, settlement, ledger, dollar):
    market, *parts = deployment

    shown = [plain(each.terms()) for each in (market, deployment.leases, deployment.rentals)]
    assert (shown, deployment.rentals.penaltyBps()) == ([terms, LeaseTerms(), RentalTerms()], 1000)
    assert plain(market.parts()) == (settlement, *parts[1:])
    assert market.token() == dollar
    assert [(part.market(), part.ledger()) for part in parts] == [(market, ledger)] * 4


def test_deploy_rules__terms_out_of_range__revert(project, admissions):
    def deploying(rule, *terms):
        return refusal(rule, admissions, *terms)

    zeros = [{field: 0} for field in LeaseTerms._fields if field != "fee_bps"]
    for change in (*zeros, {"max_duration": DAY + 1}, {"fee_bps": 10_001}):
        assert deploying(project.Leases, LeaseTerms(**change)) == ("InvalidTerms",), change
    for terms in (((0, 3), 0), ((61, 3), 0), ((57, 0), 0), ((57, 3), 10_001)):
        assert deploying(project.Rentals, *terms) == ("InvalidTerms",), terms
    assert deploying(project.Leases, LeaseTerms(max_duration=DAY, fee_bps=10_000)) is None
    assert deploying(project.Leases, (1, 1, 1, 1, 0)) is None
    assert deploying(project.Rentals, (60, 1), 10_000) is deploying(project.Rentals, (1, 255), 0) is None


def test_deploy_market__bad_terms_or_wiring__reverts(
    project, governance, stranger, registry, ledger, settlement, deployment, terms
):
    other_ledger = stranger.deploy(project.Ledger, registry)
    parts = deploy_parts(governance, ledger)
    address = next_address(governance)
    misled = stranger.deploy(project.Admissions, address, other_ledger)

    def deploying(parts=parts, **changes):
        return refusal(project.Market, settlement, *parts, terms._replace(**changes), sender=governance)

    assert deploying(cool_down=WEEK + 1, slash_bps=10_000, reward_bps=9999, max_step_bps=10_000) is None
    assert deploying(slash_bps=1, reward_bps=0, max_step_bps=0) is None
    for field, value in (
        ("cool_down", WEEK),
        ("slash_bps", 0),
        ("slash_bps", 10_001),
        ("reward_bps", 10_000),
        ("max_step_bps", 10_001),
    ):
        assert deploying(**{field: value}) == ("InvalidTerms",), field
    for payee in (ZERO_ADDRESS, address):
        assert deploying(treasury=payee) == ("InvalidPayee", payee)
    for place, foreign in enumerate(deployment[1:]):
        assert deploying((*parts[:place], foreign, *parts[place + 1 :])) == ("WrongWiring", foreign)
    assert deploying((misled, *parts[1:])) == ("WrongWiring", misled)


def test_market__called_by_any_but_the_right_part__reverts(
    market, admissions, leases, rentals, challenges, open_lease, governance, operator, renter, hour
):
    open_lease()
    request = renter.address, MACHINE, 2, RATE, 1, hour, NO_LIMIT
    admission = plain(admissions.admit(MACHINE, 0))

    for caller in (governance, challenges):
        assert refusal(market.open, request, admission, sender=caller) == ("NotMarketContract", caller)
    for caller in (governance, leases):
        assert refusal(market.slash, SITE, operator, caller, sender=caller) == ("NotMarketContract", caller)
    for caller in (renter, rentals):
        assert refusal(market.begin, 1, operator, DAY, sender=caller) == ("NotOpen", 1)
        assert refusal(market.extend, 1, hour + DAY, 1, sender=caller) == ("NotOpen", 1)
        assert refusal(market.update, 1, (hour, 0, 0, 0, 0, True), sender=caller) == ("NotOpen", 1)


def test_market__booking_vacated_or_closed__takes_no_change_even_from_its_rule(
    market, leases, start_lease, open_lease, renter, hour
):
    start_lease()
    open_lease(gpus=2)
    leases.end(2, sender=renter)
    mine_at(hour + HOUR)
    leases.settle(1, sender=renter)

    assert refusal(market.extend, 1, hour + DAY, 1, sender=leases) == ("NotOpen", 1)
    assert refusal(market.update, 2, (hour, 0, 0, 0, 0, True), sender=leases) == ("NotOpen", 2)
