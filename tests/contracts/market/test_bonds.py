import pytest

from sledger.protocol.units import DAY
from tests.contracts.helpers import MACHINE, OTHER_SITE, SITE, ZERO_ADDRESS, logged, mine_at
from tests.contracts.market.helpers import BOND, COOL_DOWN, MODEL, RATE, Policy, fund, line, plain, refusal


def test_add_bond__by_the_operator__locks_its_free_balance(market, dollar, operator, renter, agent, hour):
    fund(market, dollar, operator, 700)
    assert refusal(market.addBond, SITE, 1, sender=renter) == ("NotOperator", SITE, renter)
    assert refusal(market.addBond, OTHER_SITE, 1, sender=operator) == ("UnknownSite", OTHER_SITE)
    assert refusal(market.addBond, SITE, 0, sender=operator) == ("ZeroAmount",)
    assert refusal(market.addBond, SITE, 701, sender=operator) == ("BalanceTooLow", operator, 700, 701)
    mine_at(hour + 60)

    assert logged(market.addBond(SITE, 500, sender=operator)) == [("Bonded", SITE, operator, 500)]

    assert plain(market.getBond(SITE)) == (operator, hour, 0, agent, 0, BOND + 500, 0, 0, 0)
    assert plain(market.getBalance(operator)) == (200, BOND + 500)
    assert plain(market.getBond(OTHER_SITE)) == (ZERO_ADDRESS, 0, 0, ZERO_ADDRESS, 0, 0, 0, 0, 0)


def test_unbond__with_bookings__takes_only_the_free_part_which_then_covers_nothing(
    market, leases, quoted, open_lease, book, cover, operator, renter, agent, hour
):
    open_lease()
    book(2, gpus=2)
    free = BOND - 3 * RATE
    assert refusal(market.unbond, SITE, free + 1, sender=operator) == ("BondTooLow", SITE, free, free + 1)
    assert refusal(market.unbond, SITE, 0, sender=operator) == ("ZeroAmount",)
    assert refusal(market.unbond, SITE, 1, sender=agent) == ("NotProvider", SITE, agent)

    assert logged(market.unbond(SITE, free, sender=operator)) == [("Unbonding", SITE, free, hour + COOL_DOWN)]

    assert cover() == (3 * RATE, 3 * RATE, free)
    assert refusal(leases.open, *quoted(gpus=4), sender=renter) == ("BondTooLow", SITE, 0, RATE)


def test_collect_bond__unbonded_twice__waits_for_the_second_cool_down(market, operator, stranger, hour):
    market.unbond(SITE, 300, sender=operator)
    mine_at(hour + DAY)
    market.unbond(SITE, 200, sender=operator)
    leaves_at = hour + DAY + COOL_DOWN
    mine_at(leaves_at - 1)
    assert refusal(market.collectBond, SITE, sender=operator) == ("CoolingDown", SITE, leaves_at)
    mine_at(leaves_at)

    assert logged(market.collectBond(SITE, sender=stranger)) == [("Unbonded", SITE, operator, 500)]

    assert plain(market.getBalance(operator)) == (500, BOND - 500)
    assert refusal(market.collectBond, SITE, sender=operator) == ("ZeroAmount",)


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


def test_evict_bond__no_bond_or_its_provider_still_operates__reverts(
    market, registry, governance, operator, newcomer, stranger
):
    registry.addSite(OTHER_SITE, 0, newcomer, stranger, sender=governance)

    for caller in (operator, governance, stranger):
        for site in (SITE, OTHER_SITE):
            assert refusal(market.evictBond, site, sender=caller) == ("NoFormerBond", site)


def test_evict_bond__operator_changed_mid_lease__leaves_the_former_its_pay_and_its_bond(
    market, leases, registry, start_lease, post, governance, operator, newcomer, stranger, hour
):
    start_lease()
    registry.setOperator(SITE, newcomer, sender=governance)
    assert refusal(leases.end, 1, sender=newcomer) == ("NotParty", 1, newcomer)

    assert logged(market.evictBond(SITE, sender=stranger)) == [
        ("Evicted", SITE, operator),
        ("Unbonding", SITE, BOND - RATE, hour + COOL_DOWN),
    ]

    leases.prove(1, *post(hour, [line(leases, 1, 60)])[0], sender=operator)
    # The lease's part is free now, but unbonding it would put off the rest.
    assert logged(market.evictBond(SITE, sender=stranger)) == []
    mine_at(hour + COOL_DOWN)
    market.collectBond(SITE, sender=stranger)
    assert logged(market.evictBond(SITE, sender=stranger)) == [
        ("Unbonding", SITE, RATE, hour + 2 * COOL_DOWN)
    ]
    mine_at(hour + 2 * COOL_DOWN)
    market.collectBond(SITE, sender=stranger)
    assert plain(market.getBalance(operator)) == (BOND + 719_280, 0)
    assert market.getBond(SITE).until == hour


def test_unbond__evicted__cannot_put_off_the_leaving_until_it_is_operator_again(
    market, registry, governance, operator, newcomer
):
    market.unbond(SITE, 1, sender=operator)
    registry.setOperator(SITE, newcomer, sender=governance)
    market.evictBond(SITE, sender=newcomer)

    assert refusal(market.unbond, SITE, 1, sender=operator) == ("NotOperator", SITE, operator)

    registry.setOperator(SITE, operator, sender=governance)
    market.unbond(SITE, 1, sender=operator)
    assert market.getBond(SITE).leaving == 2


def test_add_bond__new_operator__waits_for_the_former_bond_and_inherits_nothing(
    market, leases, registry, dollar, quoted, governance, operator, newcomer, renter, agent, hour
):
    fund(market, dollar, newcomer, BOND)
    registry.setOperator(SITE, newcomer, sender=governance)
    remains, left_at = ("FormerBondRemains", SITE, operator), hour + COOL_DOWN
    assert refusal(market.availability, MACHINE, 0) == ("NotOffered", MACHINE)
    assert refusal(market.addBond, SITE, BOND, sender=newcomer) == remains
    offering = refusal(market.setOffer, SITE, MODEL, 0, Policy(), sender=newcomer)
    assert offering == ("NotProvider", SITE, newcomer)
    market.evictBond(SITE, sender=newcomer)
    mine_at(left_at)
    assert refusal(market.addBond, SITE, BOND, sender=newcomer) == remains
    market.collectBond(SITE, sender=newcomer)

    market.addBond(SITE, BOND, sender=newcomer)

    bond = market.getBond(SITE)
    assert (bond.provider, bond.since, bond.until, bond.agent) == (newcomer, left_at, 0, ZERO_ADDRESS)
    assert refusal(market.availability, MACHINE, 0) == ("NotOffered", MACHINE)
    market.setOffer(SITE, MODEL, 0, Policy(), sender=newcomer)
    opening = [
        refusal(leases.open, *quoted(signer=who), sender=renter) for who in (newcomer, operator, agent)
    ]
    assert opening == [None, ("QuoteNotSigned",), ("QuoteNotSigned",)]


def test_availability__evicted_operator_returns__is_offered_only_once_it_bonds_again(
    market, registry, dollar, governance, operator, newcomer
):
    registry.setOperator(SITE, newcomer, sender=governance)
    market.evictBond(SITE, sender=newcomer)
    registry.setOperator(SITE, operator, sender=governance)
    assert refusal(market.availability, MACHINE, 0) == ("NotOffered", MACHINE)
    fund(market, dollar, operator, RATE)

    market.addBond(SITE, RATE, sender=operator)

    assert (market.getBond(SITE).until, market.availability(MACHINE, 0).offerId) == (0, 1)


def test_availability__operator_returns_after_another_bonded__is_not_offered_on_that_bond(
    market, registry, dollar, governance, operator, newcomer, agent, hour
):
    market.unbond(SITE, BOND, sender=operator)
    mine_at(hour + COOL_DOWN)
    market.collectBond(SITE, sender=operator)
    registry.setOperator(SITE, newcomer, sender=governance)
    fund(market, dollar, newcomer, BOND)
    market.addBond(SITE, BOND, sender=newcomer)
    market.setAgent(SITE, agent, sender=newcomer)

    registry.setOperator(SITE, operator, sender=governance)

    assert refusal(market.availability, MACHINE, 0) == ("NotOffered", MACHINE)
    assert not market.speaksFor(1, agent)


def test_add_bond__former_provider_has_only_a_booking_left__reverts(
    market, leases, registry, start_lease, cover, governance, operator, newcomer, renter, hour
):
    start_lease(rate=1000)
    mine_at(hour + 1)
    # Its one second costs nothing, so it stays open with nothing locked.
    leases.end(1, sender=renter)
    market.unbond(SITE, BOND, sender=operator)
    mine_at(hour + 1 + COOL_DOWN)
    market.collectBond(SITE, sender=operator)
    registry.setOperator(SITE, newcomer, sender=governance)

    assert cover() == (0, 0, 0)
    assert refusal(market.addBond, SITE, 1, sender=newcomer) == ("FormerBondRemains", SITE, operator)


@pytest.mark.parametrize("free", [0, 1])
def test_evict_bond__little_or_nothing_free__unbonds_just_that(
    market, registry, open_lease, cover, governance, operator, newcomer, hour, free
):
    market.unbond(SITE, BOND - RATE - free, sender=operator)
    mine_at(hour + COOL_DOWN)
    market.collectBond(SITE, sender=operator)
    open_lease()
    registry.setOperator(SITE, newcomer, sender=governance)

    market.evictBond(SITE, sender=newcomer)

    assert cover() == (RATE, RATE, free)


def test_unbond__no_longer_operator_but_not_evicted__takes_even_one_unit(
    market, registry, governance, operator, newcomer, hour
):
    registry.setOperator(SITE, newcomer, sender=governance)

    market.unbond(SITE, 1, sender=operator)

    mine_at(hour + COOL_DOWN)
    market.collectBond(SITE, sender=operator)
    assert plain(market.getBalance(operator)) == (1, BOND - 1)
