from contextlib import suppress

import pytest

from sledger.chain.contracts import Contracts
from sledger.chain.fees import GWEI, gwei
from sledger.chain.rpc import NodeError
from sledger.chain.sending import FeeCapError, Request, gas_limit
from sledger.custodian import schema
from sledger.demo.site import SITE
from sledger.errors import SledgerError
from sledger.protocol.fields import pack_id
from sledger.protocol.listings import Summary
from tests.support.outside import outside, pass_by


@pytest.fixture
def stuck(rig, site):
    """The first hour's post waits in the pool, and no block is mined until a test says so."""
    rig.meter(0)
    site.advance_to(site.hour_start(1))
    rig.anvil("evm_setAutomine", False)
    rig.custodian.catch_up(site.contracts, site.now)

    def pool_after(seconds, blocks=0):
        if blocks:
            pass_by(site.chain.node, blocks)
        rig.custodian.catch_up(site.contracts, site.now + seconds)
        pending = rig.anvil("txpool_content")["pending"]
        return [each for by_nonce in pending.values() for each in by_nonce.values()]

    return pool_after


def fee(transaction):
    return int(transaction["maxFeePerGas"], 16)


def test_push__not_mined__outbids_itself_on_the_same_nonce_and_posts_once(rig, stuck):
    (first,), (early,), (second,), (third,) = [stuck(seconds, 2) for seconds in (0, 44, 45, 90)]

    assert early == first
    assert len({(each["nonce"], each["input"]) for each in (first, second, third)}) == 1
    assert fee(first) * 1.1 < fee(second) < fee(third) / 1.1
    rig.anvil("evm_mine")
    assert (stuck(200), rig.hours_posted) == ([], 1)


def test_push__no_block_is_made__raises_no_fee(rig, stuck):
    assert stuck(0) == stuck(45) == stuck(3000)
    assert rig.rows(schema.transactions) == 1


@pytest.mark.parametrize("silent", [False, True], ids=["refused", "swallowed"])
def test_push__the_sequencer_takes_nothing__raises_no_fee_and_posts_once_it_does(rig, site, silent):
    rig.meter(0)
    site.advance_to(site.hour_start(1))
    with outside(site.rpc, halt_share=1, silent=silent) as proxy:
        contracts, complaints = Contracts.open(site.deployment, proxy.url), []
        for seconds in range(0, 300, 50):
            rig.anvil("anvil_mine", 3)
            try:
                rig.custodian.catch_up(contracts, site.now + seconds)
            except NodeError as error:
                complaints.append(error)
        proxy.halt_share = 0
        rig.custodian.catch_up(contracts, site.now + 300)

    assert (len({each["hash"] for each in proxy.sent}), rig.hours_posted) == (1, 1)
    assert len(complaints) >= 5


def test_push__lookups_fail_and_besu_knows_it__counts_as_held_and_is_outbid(rig, site, stuck):
    (first,) = stuck(0)
    with outside(site.rpc, indexing_share=1, besu=True) as proxy:
        contracts = Contracts.open(site.deployment, proxy.url)
        pass_by(site.chain.node, 2)
        rig.custodian.catch_up(contracts, site.now + 45)

    assert proxy.troubles["besu"]
    assert proxy.sent[-1]["maxFeePerGas"] > fee(first) * 1.1


def test_push__the_l1_price_rose_since_the_estimate__estimates_again_at_the_same_fee(rig, site):
    rig.meter(0)
    site.advance_to(site.hour_start(1))
    with outside(site.rpc, l1_gas=50_000, l1_gas_then=900_000) as proxy:
        contracts = Contracts.open(site.deployment, proxy.url)
        for _ in range(2):
            with suppress(NodeError):
                rig.custodian.catch_up(contracts, site.now)

    first, last = proxy.sent[0], proxy.sent[-1]
    assert (rig.hours_posted, last["maxFeePerGas"]) == (1, first["maxFeePerGas"])
    assert first["gas"] < 900_000 < last["gas"]


def test_push__restarted_and_the_node_dropped_it__sends_the_stored_bytes(rig, stuck):
    (first,) = stuck(0)
    rig.anvil("anvil_dropAllTransactions")
    rig.restart()

    assert [each["hash"] for each in stuck(10)] == [first["hash"]]
    assert rig.rows(schema.transactions) == 1


def test_push__at_the_cap__bids_no_more_and_keeps_the_last_try_alive(rig, stuck):
    (first,) = stuck(0)
    rig.restart(max_fee_gwei=gwei(fee(first) * 6 // 5))
    stuck(0)
    (second,) = stuck(45, 2)
    rig.anvil("anvil_dropAllTransactions")
    assert stuck(90) == [second]

    with pytest.raises(FeeCapError, match="max_fee_gwei"):
        stuck(135, 2)
    assert fee(second) == fee(first) * 6 // 5
    rig.anvil("evm_mine")
    assert rig.hours_posted == 1


def test_push__database_lost_with_a_try_in_the_pool__leaves_no_gap(rig, stuck):
    (first,) = stuck(0)
    rig.lose_database()
    rig.restart()
    rig.deliver()

    assert [each["nonce"] for seconds in (10, 60) for each in stuck(seconds)] == [first["nonce"]] * 2
    rig.anvil("evm_mine")
    assert (stuck(200), rig.verify(0).valid) == ([], True)


def test_push__someone_else_used_the_nonce__takes_the_next(rig, site, stuck):
    rig.anvil("anvil_dropAllTransactions")
    used = site.chain.node.web3.eth.get_transaction_count(site.keys[0].address) + 1
    rig.anvil("anvil_setNonce", site.keys[0].address, hex(used))

    assert [int(each["nonce"], 16) for each in stuck(10)] == [used]


def test_push__base_fee_above_the_cap__signs_nothing_until_it_falls(rig, site):
    def work_at(gwei, seconds):
        rig.anvil("anvil_setNextBlockBaseFeePerGas", hex(gwei * GWEI))
        return rig.work(1, seconds)

    rig.meter(0)
    with pytest.raises(FeeCapError, match="max_fee_gwei = 100"):
        work_at(101, 0)

    assert rig.rows(schema.transactions) == 0
    assert work_at(90, 60) == 1


def test_push__no_gas__names_the_address_and_goes_on_once_funded(rig, site):
    rig.anvil("anvil_setBalance", site.keys[0].address, "0x0")
    with pytest.raises(SledgerError, match=f"{site.keys[0].address} cannot pay for gas"):
        rig.work(2, 120)
    site.chain.fund(site.keys[0].address)

    assert rig.work(2, 130) == 2


def test_gas_limit__hour_is_over_but_no_block_says_so__estimates_on_the_next_block(rig, site):
    site.advance_to(site.hour_start(1) - 60)
    rig.anvil("evm_setNextBlockTimestamp", site.hour_start(1))
    post = rig.ledger.functions.postHour(
        pack_id(SITE), site.first_hour, Summary(b"\1" * 32, b"\1" * 32, 2, 0, 0, 0)
    )

    assert (
        gas_limit(site.chain.node, Request.of(post), site.keys[0].address, site.chain.node.head()) > 100_000
    )
