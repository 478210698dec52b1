import pytest

from sledger.protocol.units import DAY
from tests.contracts.helpers import MACHINE, SITE, WEEK, ZERO_ADDRESS
from tests.contracts.market.helpers import (
    NO_LIMIT,
    RATE,
    LeaseTerms,
    MarketTerms,
    RentalTerms,
    deploy_parts,
    next_address,
    plain,
    refusal,
)


@pytest.fixture
def terms(treasury):
    return MarketTerms(treasury.address)


def test_deploy__defaults__shows_its_terms_and_wiring(deployment, terms, settlement, ledger, dollar):
    market, *parts = deployment

    assert [plain(each.terms()) for each in deployment[:3]] == [terms, LeaseTerms(), RentalTerms()]
    assert plain(market.parts()) == (settlement, *parts)
    assert market.token() == dollar
    assert [(part.market(), part.ledger()) for part in parts] == [(market, ledger)] * 3


def test_deploy_rules__terms_out_of_range__revert(project, market, ledger):
    def deploying(rule, terms):
        return refusal(rule, market, ledger, terms)

    zeros = [{field: 0} for field in LeaseTerms._fields if field != "fee_bps"]
    for change in (*zeros, {"max_duration": DAY + 1}, {"fee_bps": 10_001}):
        assert deploying(project.Leases, LeaseTerms(**change)) == ("InvalidTerms",), change
    for terms in ((0, 3), (61, 3), (57, 0)):
        assert deploying(project.Rentals, terms) == ("InvalidTerms",), terms
    assert deploying(project.Leases, LeaseTerms(max_duration=DAY, fee_bps=10_000)) is None
    assert deploying(project.Rentals, (60, 1)) is None


def test_deploy_market__bad_terms_or_wiring__reverts(
    project, governance, stranger, registry, ledger, settlement, deployment, terms
):
    other_ledger = stranger.deploy(project.Ledger, registry)
    parts = deploy_parts(governance, ledger)
    address = next_address(governance)
    misled = stranger.deploy(project.Challenges, address, other_ledger)

    def deploying(parts=parts, **changes):
        return refusal(project.Market, settlement, *parts, terms._replace(**changes), sender=governance)

    assert deploying(cool_down=WEEK + 1, slash_bps=10_000, reward_bps=9999, max_step_bps=10_000) is None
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
    assert deploying((*parts[:2], misled)) == ("WrongWiring", misled)


def test_market__called_by_any_but_the_right_part__reverts(
    market, leases, rentals, challenges, open_lease, governance, renter, hour
):
    open_lease()
    request = (renter.address, MACHINE, 2, RATE, 1, hour, NO_LIMIT)

    for caller in (governance, challenges):
        assert refusal(market.open, request, sender=caller) == ("NotMarketContract", caller)
    for caller in (governance, leases):
        assert refusal(market.slash, SITE, hour, caller, sender=caller) == ("NotMarketContract", caller)
    for caller in (renter, rentals):
        assert refusal(market.reschedule, 1, hour, NO_LIMIT, sender=caller) == ("NotOpen", 1)
        assert refusal(market.unlock, 1, 0, 0, 1, sender=caller) == ("NotOpen", 1)
        assert refusal(market.close, 1, sender=caller) == ("NotOpen", 1)
