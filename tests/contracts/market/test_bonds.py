import pytest

from sledger.protocol.units import DAY, HOUR
from tests.contracts.calls import events, plain, refusal
from tests.contracts.helpers import MACHINE, OTHER_SITE, SITE, ZERO_ADDRESS, logged, mine_at
from tests.contracts.market.helpers import BOND, COOL_DOWN, MODEL, RATE, Policy, fund, provide

# Only a provider's first bond vouches for anything.
NO_KEYS = ZERO_ADDRESS, 0


@pytest.fixture
def appoint(registry, governance):
    return lambda operator: registry.setOperator(SITE, operator, sender=governance)


def test_add_bond__by_the_operator__locks_its_free_balance(market, dollar, operator, renter, agent, hour):
    def adding(site, amount, sender=operator):
        return refusal(market.addBond, site, amount, *NO_KEYS, sender=sender)

    fund(market, dollar, operator, 700)
    assert adding(SITE, 1, renter) == ("NotOperator", SITE, renter)
    assert adding(OTHER_SITE, 1) == ("UnknownSite", OTHER_SITE)
    assert [adding(SITE, 0), adding(SITE, 701)] == [("ZeroAmount",), ("BalanceTooLow", operator, 700, 701)]
    mine_at(hour + 60)

    assert logged(market.addBond(SITE, 500, *NO_KEYS, sender=operator)) == [("Bonded", SITE, operator, 500)]

    assert plain(market.getBond(SITE)) == (operator, hour, 0, agent, 0, BOND + 500, 0, 0, 0)
    assert plain(market.getBalance(operator)) == (200, BOND + 500)
    assert plain(market.getBond(OTHER_SITE)) == (ZERO_ADDRESS, 0, 0, ZERO_ADDRESS, 0, 0, 0, 0, 0)
    assert plain(market.bondOf(SITE, renter)) == (renter, 0, 0, ZERO_ADDRESS, 0, 0, 0, 0, 0)


def test_add_bond__first_at_another_site__vouches_and_is_a_bond_apart(
    market, registry, dollar, governance, operator, successor
):
    registry.addSite(OTHER_SITE, 0, operator, successor, sender=governance)
    fund(market, dollar, operator, 1)
    assert refusal(market.addBond, OTHER_SITE, 1, successor, 1, sender=operator) == (
        "ListingChanged",
        OTHER_SITE,
    )

    assert logged(market.addBond(OTHER_SITE, 1, successor, 0, sender=operator)) == [
        ("Vouched", OTHER_SITE, operator, successor, 0),
        ("Bonded", OTHER_SITE, operator, 1),
    ]
    assert [market.getBond(site).amount for site in (SITE, OTHER_SITE)] == [BOND, 1]


def test_unbond__with_bookings__takes_only_the_free_part_which_then_covers_nothing(
    market, leases, quoted, open_lease, book, cover, operator, renter, agent, hour
):
    open_lease()
    book(2, gpus=2)
    free = BOND - 3 * RATE
    assert refusal(market.unbond, SITE, free + 1, sender=operator) == ("BondTooLow", SITE, free, free + 1)
    assert refusal(market.unbond, SITE, 0, sender=operator) == ("ZeroAmount",)
    assert refusal(market.unbond, SITE, 1, sender=agent) == ("NotProvider", SITE, agent)

    receipt = market.unbond(SITE, free, sender=operator)

    assert logged(receipt) == [("Unbonding", SITE, operator, free, hour + COOL_DOWN)]
    assert cover() == (3 * RATE, 3 * RATE, free)
    assert refusal(leases.open, *quoted(gpus=4), sender=renter) == ("BondTooLow", SITE, 0, RATE)


def test_collect_bond__unbonded_twice__waits_for_the_second_cool_down(market, operator, stranger, hour):
    market.unbond(SITE, 300, sender=operator)
    mine_at(hour + DAY)
    market.unbond(SITE, 1, sender=operator)
    leaves_at = hour + DAY + COOL_DOWN
    mine_at(leaves_at - 1)
    assert refusal(market.collectBond, SITE, operator, sender=operator) == ("CoolingDown", SITE, leaves_at)
    mine_at(leaves_at)

    assert logged(market.collectBond(SITE, operator, sender=stranger)) == [("Unbonded", SITE, operator, 301)]

    assert plain(market.getBalance(operator)) == (301, BOND - 301)
    assert refusal(market.collectBond, SITE, operator, sender=operator) == ("ZeroAmount",)


def test_set_agent__dismissed__no_longer_speaks_and_its_quotes_lapse(
    market, leases, quoted, operator, agent, renter
):
    quote = quoted(signer=agent)
    assert refusal(leases.open, *quote, sender=renter) is None
    assert refusal(market.setAgent, SITE, renter, sender=agent) == ("NotProvider", SITE, agent)

    assert logged(market.setAgent(SITE, ZERO_ADDRESS, sender=operator)) == [("AgentSet", SITE, ZERO_ADDRESS)]

    assert [market.speaksFor(1, who) for who in (operator, agent, ZERO_ADDRESS)] == [True, False, False]
    for arguments in (quote, (quote[0], b"")):
        assert refusal(leases.open, *arguments, sender=renter) == ("QuoteNotSigned",)


def test_evict_bond__no_bond_or_its_provider_still_operates__reverts(market, governance, operator, newcomer):
    for provider in (operator, newcomer):
        assert refusal(market.evictBond, SITE, provider, sender=governance) == ("NoFormerBond", SITE)


def test_evict_bond__operator_changed_after_a_lease__leaves_the_former_its_pay_and_its_bond(
    market, leases, appoint, start_lease, claim, operator, newcomer, stranger, hour
):
    def evict():
        return logged(market.evictBond(SITE, operator, sender=stranger))

    start_lease()
    time = hour + HOUR
    mine_at(time)
    appoint(newcomer)
    assert refusal(leases.end, 1, sender=newcomer) == ("NotParty", 1, newcomer)

    assert evict() == [
        ("Evicted", SITE, operator),
        ("Unbonding", SITE, operator, BOND - RATE, time + COOL_DOWN),
    ]

    claim(leases, hour, 60)
    # The lease's part is free now, but unbonding it would put off the rest.
    assert evict() == []
    mine_at(time + COOL_DOWN)
    market.collectBond(SITE, operator, sender=stranger)
    assert evict() == [("Unbonding", SITE, operator, RATE, time + 2 * COOL_DOWN)]
    mine_at(time + 2 * COOL_DOWN)
    market.collectBond(SITE, operator, sender=stranger)
    assert plain(market.getBalance(operator)) == (BOND + 719_280, 0)
    assert market.getBond(SITE).until == time


@pytest.mark.parametrize("free", [0, 1])
def test_evict_bond__little_or_nothing_free__unbonds_just_that(
    market, appoint, offer, book, cover, operator, newcomer, free
):
    offer(BOND - free)
    book(1)
    appoint(newcomer)

    market.evictBond(SITE, operator, sender=newcomer)

    assert cover() == (BOND - free, BOND - free, free)


def test_unbond__no_longer_operator__takes_even_one_unit(market, appoint, operator, newcomer, hour):
    appoint(newcomer)

    market.unbond(SITE, 1, sender=operator)

    mine_at(hour + COOL_DOWN)
    market.collectBond(SITE, operator, sender=operator)
    assert plain(market.getBalance(operator)) == (1, BOND - 1)


def test_add_bond__new_operator__evicts_the_former_at_once_and_inherits_nothing(
    market, leases, registry, dollar, appoint, quoted, operator, newcomer, custodian, renter, agent, hour
):
    fund(market, dollar, newcomer, 2 * RATE)
    mine_at(hour + 60)
    appoint(newcomer)
    offering = SITE, MODEL, 0, Policy(), 0, ""
    assert refusal(market.setOffer, *offering, sender=newcomer) == ("NotProvider", SITE, newcomer)

    receipt = market.addBond(SITE, RATE, custodian, registry.getSite(SITE).revision, sender=newcomer)

    assert events(receipt, "Evicted") == [(SITE, operator)]
    assert plain(market.getBond(SITE)) == (newcomer, hour + 60, 0, ZERO_ADDRESS, 0, RATE, 0, 0, 0)
    assert plain(market.bondOf(SITE, operator)) == (operator, hour, 0, agent, 0, BOND, 0, 0, hour + 60)
    assert refusal(market.availability, MACHINE, 0) == ("NotOffered", MACHINE)
    market.setOffer(*offering, sender=newcomer)
    opening = [
        refusal(leases.open, *quoted(signer=who), sender=renter) for who in (newcomer, operator, agent)
    ]
    assert opening == [None, ("QuoteNotSigned",), ("QuoteNotSigned",)]
    assert refusal(leases.open, *quoted(signer=newcomer, gpus=0b11), sender=renter) == (
        "BondTooLow",
        SITE,
        RATE,
        2 * RATE,
    )


def test_add_bond__evicted_operator_returns__waits_for_its_bookings_and_evicts_its_successor(
    market, leases, core, dollar, appoint, open_lease, operator, newcomer
):
    open_lease()
    fund(market, dollar, operator, 2)
    market.addBond(SITE, 1, *NO_KEYS, sender=operator)
    appoint(newcomer)
    provide(market, core, newcomer)
    appoint(operator)
    assert refusal(market.availability, MACHINE, 0) == ("NotOffered", MACHINE)
    assert refusal(market.addBond, SITE, 1, *NO_KEYS, sender=operator) == ("FormerBookingsRemain", SITE, 1)
    leases.settle(1, sender=operator)

    assert events(market.addBond(SITE, 1, *NO_KEYS, sender=operator), "Evicted") == [(SITE, newcomer)]

    bond = market.getBond(SITE)
    assert (bond.provider, bond.amount, bond.until) == (operator, BOND + 2, 0)
    assert market.availability(MACHINE, 0).offerId == 1
