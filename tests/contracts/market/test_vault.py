import pytest

from tests.contracts.calls import events, plain, refusal
from tests.contracts.helpers import ZERO_ADDRESS, call_back, deploy_settlement, logged
from tests.contracts.market.helpers import BOND, FUNDS, RATE, Money, deploy_market, fund, sign_typed

PERMIT_TYPE = "address owner,address spender,uint256 value,uint256 nonce,uint256 deadline"


@pytest.fixture
def permit(market, dollar, stranger, hour):
    """The stranger's, for the 500 that it holds: the arguments of `depositWithPermit`."""
    dollar.mint(stranger, 500, sender=stranger)
    values = stranger.address, market.address, 500, 0, hour + 60
    signed = sign_typed(stranger.private_key, "Simulated dollar", dollar, "Permit", PERMIT_TYPE, values)
    return 500, hour + 60, signed.v, signed.r.to_bytes(32), signed.s.to_bytes(32)


def test_deposit__approved__adds_to_the_free_balance(market, dollar, operator):
    dollar.mint(operator, 700, sender=operator)
    dollar.approve(market, 500, sender=operator)
    assert refusal(market.deposit, 0, sender=operator) == ("ZeroAmount",)
    assert refusal(market.deposit, 501, sender=operator) == ("ERC20InsufficientAllowance", market, 500, 501)

    assert events(market.deposit(500, sender=operator), "Deposited") == [(operator, 500)]

    assert plain(market.getBalance(operator)) == (500, BOND)
    assert dollar.balanceOf(market) == FUNDS + BOND + 500


def test_deposit__token_charges_for_transfers__reverts(market, dollar, stranger, permit):
    dollar.setTransferFee(1, sender=stranger)

    assert refusal(market.depositWithPermit, *permit, sender=stranger) == ("WrongAmountReceived", 500, 499)
    dollar.approve(market, 500, sender=stranger)
    assert refusal(market.deposit, 500, sender=stranger) == ("WrongAmountReceived", 500, 499)


@pytest.mark.parametrize("front_run", [False, True])
def test_deposit_with_permit__front_run_or_not__deposits_for_its_signer_only(
    market, dollar, stranger, renter, permit, front_run
):
    if front_run:
        dollar.permit(stranger, market, *permit, sender=renter)
    unapproved = "ERC20InsufficientAllowance", market, 0, 500
    assert refusal(market.depositWithPermit, *permit, sender=renter) == unapproved

    assert events(market.depositWithPermit(*permit, sender=stranger), "Deposited") == [(stranger, 500)]

    assert plain(market.getBalance(stranger)) == (500, 0)
    assert refusal(market.depositWithPermit, *permit, sender=stranger) == unapproved


def test_withdraw__with_money_in_a_lease__takes_only_the_rest(market, dollar, open_lease, renter, stranger):
    open_lease()
    free = FUNDS - RATE
    assert refusal(market.withdraw, free + 1, renter, sender=renter) == (
        "BalanceTooLow",
        renter,
        free,
        free + 1,
    )
    assert refusal(market.withdraw, 1, renter, sender=stranger) == ("BalanceTooLow", stranger, 0, 1)
    assert refusal(market.withdraw, 0, renter, sender=renter) == ("ZeroAmount",)
    for payee in (ZERO_ADDRESS, market):
        assert refusal(market.withdraw, 1, payee, sender=renter) == ("InvalidPayee", payee)

    receipt = market.withdraw(free, stranger, sender=renter)

    assert logged(receipt) == [("Withdrawn", renter, stranger, free), ("Transfer", market, stranger, free)]
    assert plain(market.getBalance(renter)) == (0, RATE)


def test_withdraw__provider_blacklisted__blocks_nobody_else(
    market, leases, dollar, start_lease, claim, operator, treasury, renter, stranger, hour
):
    dollar.setFrozen(operator, True, sender=stranger)
    start_lease()
    claim(leases, hour, 60)

    market.withdraw(79_920, treasury, sender=treasury)
    market.withdraw(FUNDS - RATE, renter, sender=renter)
    assert refusal(market.withdraw, 719_280, operator, sender=operator) == ("Frozen",)
    market.withdraw(719_280, stranger, sender=operator)

    held = [dollar.balanceOf(account) for account in (treasury, renter, stranger, market)]
    assert held == [79_920, FUNDS - RATE, 719_280, BOND]


def test_market__token_paused__stops_only_deposits_and_withdrawals(
    market, leases, rentals, dollar, permit, start_lease, book, claim, money, operator, stranger, hour, start
):
    dollar.setPaused(True, sender=stranger)
    assert refusal(market.depositWithPermit, *permit, sender=stranger) == ("Paused",)
    start_lease()
    book(1, gpus=2)
    claim(leases, hour, 60)
    claim(rentals, start, 60, number=2)

    assert money() == Money(719_280 + RATE, 79_920)
    assert refusal(market.withdraw, RATE, operator, sender=operator) == ("Paused",)
    dollar.setPaused(False, sender=stranger)
    market.withdraw(RATE, operator, sender=operator)
    assert dollar.balanceOf(operator) == RATE


def test_vault__token_returns_nothing__deposits_and_withdraws(project, governance, ledger, treasury, renter):
    silent = governance.deploy(project.SilentDollar)
    settlement = deploy_settlement(governance, ledger, silent)
    market = deploy_market(governance, ledger, settlement, treasury).market

    fund(market, silent, renter, 500)
    market.withdraw(200, renter, sender=renter)

    assert plain(market.getBalance(renter)) == (300, 0)
    assert (silent.balanceOf(market), silent.balanceOf(renter)) == (300, 200)


def test_vault__token_calls_back__reverts(market, dollar, permit, renter):
    call_back(dollar, market.withdraw.encode_input(0, renter))

    calls = (market.deposit, 1), (market.depositWithPermit, *permit), (market.withdraw, 1, renter)
    assert [refusal(*call, sender=renter) for call in calls] == [("ReentrancyGuardReentrantCall",)] * 3


def test_deposit__again__adds_to_the_first(market, dollar, renter):
    fund(market, dollar, renter, 500)

    assert plain(market.getBalance(renter)) == (FUNDS + 500, 0)
