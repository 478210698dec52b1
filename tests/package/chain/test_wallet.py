"""Sending from commands and from Python, through endpoints that lag and fail."""

import re

import pytest

from sledger.chain import rpc, wallet
from sledger.chain.contracts import Contracts
from sledger.chain.fees import GWEI
from sledger.chain.wallet import PendingError
from sledger.custodian.status import posts_affordable
from sledger.market import Renter
from tests.support.market import FIRST, FUNDS
from tests.support.outside import outside, pass_by
from tests.support.programs import BIN, running, wait_for

DOLLAR = 10**6


@pytest.fixture
def proxy(shop):
    shop.site.chain.send(shop.token.functions.mint(shop.renter.address, FUNDS), shop.site.governance)
    with outside(shop.site.rpc, seed=1) as proxy:
        shop.site.options = ["--deployment", shop.site.deployment, "--rpc", proxy.url]
        yield proxy


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(rpc, "COMMAND_PATIENCE", 0.05)
    monkeypatch.setattr(wallet, "WAIT_SECONDS", 0.7)


def deposited(shop):
    return (sum(shop.market.balance(shop.renter.address)) - FUNDS) // DOLLAR


@pytest.mark.parametrize(
    "behaviour",
    [{"limit_every": 2}, {"lag_calls": 8}, {"lost_share": 1}, {"indexing_share": 0.7}, {"halt_share": 0.6}],
    ids=str,
)
def test_deposit__endpoint_misbehaves__deposits_once_and_shows_the_new_balance(
    sledger, shop, proxy, behaviour
):
    vars(proxy).update(behaviour)

    result = sledger("vault", "deposit", 7, *shop.signing("renter"), "--json")

    assert (result.code, result.json["freeUsd"], deposited(shop)) == (0, "107.000000", 7)
    assert len({each["hash"] for each in proxy.sent}) == 2
    assert all(each["transaction"] in result.err for each in result.json["transactions"])


@pytest.mark.parametrize(
    "command",
    [
        ["vault", "deposit", 7, "--permit"],
        ["vault", "withdraw", 7],
        ["rental", "book", FIRST, "--term", "2h", "--max-total", 7],
    ],
    ids=lambda command: command[1],
)
def test_command__endpoint_goes_down_after_sending__run_again_it_reports_and_does_not_repeat(
    sledger, shop, proxy, impatient, command
):
    command = *command, *shop.signing("renter"), "--json"
    proxy.down_after_sending = True
    doubtful = sledger(*command)
    after_one, (sent,) = shop.market.balance(shop.renter.address), {each["hash"] for each in proxy.sent}
    proxy.down = proxy.down_after_sending = False

    again = sledger(*(each for each in command if each != "--permit"))

    assert (doubtful.code, f"{sent} is not known to be mined" in doubtful.err) == (2, True)
    assert (again.code, [each["transaction"] for each in again.json["transactions"]]) == (0, [sent])
    assert len(again.json) > 1
    assert shop.market.balance(shop.renter.address) == after_one != (FUNDS, 0)
    # Once it has been reported, the same command is a new wish.
    assert (sledger(*command).code, shop.market.balance(shop.renter.address) != after_one) == (0, True)


@pytest.mark.parametrize("meanwhile", ["evm_mine", "anvil_dropAllTransactions"])
def test_deposit__killed_while_it_waits__run_again_it_deposits_once(
    sledger, shop, proxy, tmp_path, meanwhile
):
    command = "vault", "deposit", 7, "--permit", *shop.signing("renter")
    shop.node.ask("evm_setAutomine", False)
    with running([BIN / "sledger", *command], tmp_path / "log") as first:
        sent = first.wait_for_log("sending (0x[0-9a-f]{64})")[1]
        wait_for(lambda: shop.node.ask("eth_getTransactionByHash", sent), "the transaction")
    shop.node.ask(meanwhile)
    shop.node.ask("evm_setAutomine", True)

    again = sledger(*command)

    assert (again.code, f"done in {sent}" in again.out, deposited(shop)) == (0, True, 7)


def test_command__an_earlier_one_is_in_doubt__reports_that_and_does_its_own_work(
    sledger, shop, proxy, impatient
):
    proxy.down_after_sending = True
    sledger("vault", "deposit", 7, "--permit", *shop.signing("renter"))
    proxy.down = proxy.down_after_sending = False

    other = sledger("vault", "withdraw", 2, *shop.signing("renter"))

    assert (other.code, deposited(shop)) == (0, 5)
    assert "Deposit $7.00, from an earlier run: done in 0x" in other.err


def test_command__an_earlier_one_never_reached_the_chain__takes_its_nonce(sledger, shop, proxy, impatient):
    proxy.halt_share = 1
    assert sledger("vault", "deposit", 7, "--permit", *shop.signing("renter")).code == 2
    proxy.halt_share = 0

    other = sledger("vault", "withdraw", 2, *shop.signing("renter"))

    assert (other.code, deposited(shop), f"the place of {proxy.sent[0]['hash']}" in other.err) == (
        0,
        -2,
        True,
    )
    assert len({each["nonce"] for each in proxy.sent}) == 1


def test_deposit__nonce_is_used_and_no_receipt_is_given__sends_nothing_more(
    sledger, shop, proxy, impatient, monkeypatch
):
    monkeypatch.setattr(wallet, "_RECEIPT_SECONDS", 0)
    proxy.indexing_share = 1
    command = "vault", "deposit", 7, "--permit", *shop.signing("renter")

    results = [sledger(*command), sledger(*command)]
    proxy.indexing_share = 0

    assert [(each.code, "has no receipt of 0x" in each.err) for each in results] == [(2, True)] * 2
    assert (sledger(*command).code, deposited(shop)) == (0, 7)


def test_deposit__mined_and_its_result_cannot_be_read__is_a_success(
    sledger, shop, proxy, impatient, monkeypatch
):
    send = wallet.Wallet.send

    def then_down(*arguments, **options):
        receipt, proxy.down = send(*arguments, **options), True
        return receipt

    monkeypatch.setattr(wallet.Wallet, "send", then_down)
    result = sledger("vault", "deposit", 7, "--permit", *shop.signing("renter"))

    assert (result.code, "done in 0x" in result.out, deposited(shop)) == (0, True, 7)


def test_renter__a_step_ends_in_doubt__repeated_it_is_done_once(shop, proxy, impatient):
    renter = Renter(Contracts.open(shop.site.deployment, proxy.url), shop.keys["renter"])

    def twice(step):
        proxy.down_after_sending = True
        with pytest.raises(PendingError):
            step()
        proxy.down = proxy.down_after_sending = False
        return step()

    twice(lambda: renter.deposit(7 * DOLLAR, permit=True))
    twice(renter.withdraw)
    renter.deposit(FUNDS + 5 * DOLLAR)

    assert (twice(lambda: renter.book(FIRST, 1, 2, FUNDS)), shop.market.booking_count(), deposited(shop)) == (
        1,
        1,
        5,
    )


def test_deposit__run_again_where_nonces_lag_behind_the_state__does_not_repeat(
    sledger, shop, proxy, impatient
):
    command = "vault", "deposit", 7, *shop.signing("renter")
    shop.site.chain.send(
        shop.token.functions.approve(shop.market.contract.address, 7 * DOLLAR), shop.keys["renter"]
    )
    proxy.down_after_sending, block = True, shop.node.head().number
    sledger(*command)
    proxy.down = proxy.down_after_sending = False

    proxy.behind = {"eth_getTransactionCount": block}
    lagging = sledger(*command)
    proxy.behind = {}

    assert (lagging.code, sledger(*command).code, deposited(shop)) == (2, 0, 7)


def test_command__endpoint_has_not_seen_the_command_before__signs_no_used_nonce(
    sledger, shop, proxy, impatient
):
    command, block = ("vault", "withdraw", 1, *shop.signing("renter")), shop.node.head().number
    sledger(*command)

    proxy.behind = dict.fromkeys(("eth_getTransactionCount", "eth_getBlockByNumber"), block)
    lagging = sledger(*command)
    proxy.behind = {}

    assert (lagging.code, len(proxy.sent)) == (2, 1)
    assert (sledger(*command).code, deposited(shop)) == (0, -2)


def test_send__a_reorg_frees_the_nonce_before_one_in_doubt__goes_on_and_repeats_nothing(
    shop, proxy, impatient, monkeypatch
):
    renter = Renter(Contracts.open(shop.site.deployment, proxy.url), shop.keys["renter"])
    snapshot = shop.node.ask("evm_snapshot")
    renter.withdraw(DOLLAR)
    proxy.halt_share = 1
    with pytest.raises(PendingError):
        renter.withdraw(2 * DOLLAR)
    shop.node.ask("evm_revert", snapshot)
    shop.node.ask("anvil_mine", 3)
    proxy.halt_share = 0
    monkeypatch.setattr("sledger.chain.node.DEVELOPMENT_CHAINS", ())
    for node in (shop.node, renter.contracts.node):
        node.expect(31337, 10**9)

    with pytest.raises(PendingError, match="which the chain has dropped"):
        renter.withdraw(2 * DOLLAR)
    renter.withdraw(4 * DOLLAR)
    renter.withdraw(2 * DOLLAR)

    assert deposited(shop) == -6


def test_withdraw__the_endpoint_has_come_to_want_a_higher_tip__is_signed_again(
    sledger, shop, proxy, impatient
):
    command, proxy.halt_share = ("vault", "withdraw", 1, *shop.signing("renter")), 1
    sledger(*command)
    proxy.halt_share, proxy.least_tip = 0, 3 * GWEI

    assert (sledger(*command).code, deposited(shop)) == (0, -1)


def test_send__blocks_pass_it_by__outbids_it_and_gives_the_receipt_of_the_one_that_is_mined(shop):
    told = []

    def tell(words):
        told.append(words)
        shop.node.ask("evm_setAutomine", False)

    sender = wallet.Wallet(shop.node, shop.keys["renter"], tell=tell)
    sender._sender.bump_seconds, push = 0, sender._sender.push

    def push_between_blocks(*arguments, **options):
        pushed = push(*arguments, **options)
        pass_by(shop.node, 2) if len(told) < 2 else shop.node.ask("evm_mine")
        return pushed

    sender._sender.push = push_between_blocks
    receipt = sender.send(shop.market.functions.withdraw(DOLLAR, sender.address))

    assert (len(told), wallet.hash_of(receipt) in told[1], deposited(shop)) == (2, True, -1)


def test_deposit__fee_is_above_the_cap__signs_nothing_until_the_cap_is_raised(sledger, shop, proxy):
    shop.node.ask("anvil_setNextBlockBaseFeePerGas", hex(200 * GWEI))
    shop.node.ask("evm_mine")
    command = "vault", "deposit", 7, "--permit", *shop.signing("renter")

    refused = sledger(*command)

    assert (refused.code, "--max-fee-gwei = 100" in refused.err, proxy.sent) == (2, True, [])
    assert (sledger(*command, "--max-fee-gwei", "250").code, proxy.sent[0]["maxFeePerGas"]) == (0, 250 * GWEI)


def test_deposit__fee_cap_of_zero__says_how_to_write_one(sledger, shop, proxy):
    result = sledger("vault", "deposit", 7, "--max-fee-gwei", "0", *shop.signing("renter"))

    assert "'0' is not gwei above 0 and at most a million; write it like 0.05 or 100" in result.err
    assert (result.code, proxy.sent) == (2, [])


def test_deposit__gas_is_covered_and_the_l1_fee_is_not__says_how_much_to_fund(sledger, shop, proxy):
    shop.node.ask("anvil_setBalance", shop.renter.address, hex(10**15))
    node, proxy.l1_fee = Contracts.open(shop.site.deployment, proxy.url).node, 10**15

    result = sledger("vault", "deposit", 7, "--permit", *shop.signing("renter"))

    assert int(re.search("at least ([0-9,]+) wei", result.err)[1].replace(",", "")) > 10**15
    assert (proxy.sent, posts_affordable(node, shop.renter.address)) == ([], 0)


def test_deposit__usdc_and_a_delegated_account__approves_in_place_of_the_permit(sledger, shop, proxy):
    proxy.usdc = True
    shop.node.ask("anvil_setCode", shop.renter.address, "0xef0100" + "11" * 20)

    result = sledger("vault", "deposit", 7, "--permit", *shop.signing("renter"))

    assert (result.code, "Let the vault take" in result.out, deposited(shop)) == (0, True, 7)


def test_withdraw__usdc_refuses_with_a_text__shows_the_text(sledger, shop, proxy):
    proxy.usdc = proxy.nethermind = True
    shop.site.chain.send(shop.token.functions.setFrozen(shop.renter.address, True), shop.site.governance)

    result = sledger("vault", "withdraw", *shop.signing("renter"))

    assert (result.code, "'Blacklistable: account is blacklisted'" in result.err) == (2, True)
