"""`Node.call` and `calldata` do web3's work with less of it, so web3 is their reference."""

import re
from contextlib import suppress
from itertools import product

import pytest
from web3.exceptions import MismatchedABI

from sledger.chain.abi import calldata
from sledger.chain.rpc import NodeError
from sledger.demo.site import SITE
from sledger.protocol.fields import pack_id
from tests.support.market import FIRST


def test_call__every_view_of_every_contract__gives_what_web3_gives(shop):
    site, market = shop.site, shop.market
    lease = shop.lease(600)
    shop.meter(0, 1)
    samples = {
        "address": [shop.renter.address],
        "bytes32": [pack_id(SITE), pack_id(FIRST)],
        "uint": [lease, 0, site.first_hour],
    }
    parts = shop.contracts.registry, shop.contracts.ledger, shop.contracts.settlement, market, market.leases
    compared = set()

    for contract in (getattr(part, "contract", part) for part in parts):
        for view in (each for each in contract.abi if each.get("stateMutability") == "view"):
            choices = [samples.get(re.sub(r"uint\d+", "uint", each["type"]), []) for each in view["inputs"]]
            for arguments in product(*choices):
                with suppress(NodeError, MismatchedABI):
                    expected = (call := contract.functions[view["name"]](*arguments)).call()
                    assert repr(shop.node.call(call)) == repr(expected)
                    assert calldata(call) == contract.encode_abi(view["name"], arguments)
                    compared.add(view["name"])

    assert compared >= {"getSite", "getMachine", "getHour", "getBooking", "parts", "holdersOf"}


def test_call__no_code_at_the_address__is_a_fault_of_the_node(site):
    registry = site.contracts.registry
    site.chain.node.web3.manager.request_blocking("anvil_setCode", [registry.contract.address, "0x"])

    with pytest.raises(NodeError, match="no usable answer"):
        registry.site(SITE)


def test_call__web3_with_a_default_block__reads_that_block(site):
    node, ledger = site.contracts.node, site.contracts.ledger
    before, first = node.head().number, ledger.next_hour(SITE)
    next(iter(site.run()))
    assert ledger.next_hour(SITE) > first

    node.web3.eth.default_block = before

    assert ledger.next_hour(SITE) == first
