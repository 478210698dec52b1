"""`ape run deploy`, as a deployer runs it."""

import json
import os
import re
import subprocess
import time
from dataclasses import replace

import pytest

from sledger.chain.contracts import Contracts
from sledger.chain.deployment import write_deployment
from sledger.chain.market import MarketTerms
from sledger.chain.node import Node
from sledger.demo.chain import DevChain, anvil
from tests.support.outside import KEY, outside
from tests.support.programs import BIN, closed_port, finished, running, wait_for
from tests.support.shared import ROOT
from tests.support.sites import PASSWORD, START, write_keystore
from tests.support.vectors import DOMAIN, development_key

DEPLOYER, SAFE = development_key(0).address, development_key(5).address


@pytest.fixture
def rpc():
    with anvil(START) as url:
        yield url


@pytest.fixture
def out(tmp_path):
    return tmp_path / "deployment.json"


@pytest.fixture
def command(rpc, out):
    return [BIN / "ape", "run", "deploy", "--network", rpc, "--out", out, "--governance", SAFE]


def run(command, *options):
    result = finished([*command, *options], cwd=ROOT)
    return result.returncode, result.stdout + result.stderr


def test_deploy__writes_the_file_offers_governance_and_overwrites_only_when_told(command, rpc, out):
    code, said = run(command)
    assert code == 0, said
    first, contracts = out.read_bytes(), Contracts.open(out, rpc)
    assert (contracts.domain, contracts.registry.owner(), contracts.registry.pending_owner()) == (
        DOMAIN,
        DEPLOYER,
        SAFE,
    )

    code, said = run(command)
    assert (code, out.read_bytes()) == (2, first)
    assert "--replace" in said

    assert run(command, "--replace")[0] == 0
    assert Contracts.open(out, rpc).domain != DOMAIN
    assert [backup.read_bytes() for backup in out.parent.glob("*.bak")] == [first]


def test_deploy__killed_before_it_sees_the_receipt__resumes_with_the_same_registry(command, rpc, out):
    web3 = Node.at(rpc).web3
    web3.manager.request_blocking("evm_setAutomine", [False])
    with running(command, out.with_name("ape.log"), cwd=ROOT) as ape:
        wait_for(
            lambda: web3.eth.get_transaction_count(DEPLOYER, "pending") or ape.popen.poll() is not None,
            "the Registry's transaction",
            300,
        )
    web3.manager.request_blocking("evm_mine", [])
    web3.manager.request_blocking("evm_setAutomine", [True])
    assert not out.exists()

    code, said = run(command)

    assert code == 0, said
    assert (Contracts.open(out, rpc).domain, web3.eth.get_transaction_count(DEPLOYER)) == (DOMAIN, 3)
    assert not out.with_suffix(".partial").exists()


def test_deploy__other_code_at_the_address__is_noticed(command, rpc, out):
    Node.at(rpc).web3.eth.send_transaction({"from": DEPLOYER, "data": "0x60016000f3"})
    journal = {"version": 1, "chainId": 31337, "deployer": DEPLOYER, "block": 0, "nonces": {"Registry": 0}}
    out.with_suffix(".partial").write_text(json.dumps(journal))

    code, said = run(command)

    assert (code, out.exists()) == (2, False)
    assert "is not this checkout's Registry" in said


def test_deploy__stablecoin_that_is_no_token__sends_nothing(command, rpc):
    chain = DevChain.running_at(rpc)
    registry, sent = (
        chain.deploy(development_key(1)).registry,
        chain.node.web3.eth.get_transaction_count(DEPLOYER),
    )

    code, said = run(command, "--stablecoin", registry.contract.address)

    assert (code, "no token of 6 decimals" in said) == (2, True)
    assert chain.node.web3.eth.get_transaction_count(DEPLOYER) == sent


@pytest.mark.parametrize("flag", ["--governance", "--network"])
def test_deploy__an_option_given_twice__is_refused_and_sends_nothing(command, rpc, flag):
    code, said = run(command, flag, DEPLOYER if flag == "--governance" else rpc)

    assert (code, f"{flag} takes one value" in said) == (2, True), said
    assert Node.at(rpc).web3.eth.get_transaction_count(DEPLOYER) == 0


def test_deploy__no_node__exits_2_without_a_traceback(out):
    with closed_port() as port:
        code, said = run(
            [BIN / "ape", "run", "deploy", "--network", f"http://127.0.0.1:{port}", "--out", out]
        )

    assert (code, "Traceback" in said, "Check --network" in said) == (2, False, True)


def test_deploy__existing_deployment__gets_only_the_settlement_and_then_only_the_market(command, rpc, out):
    chain = DevChain.running_at(rpc)
    contracts = chain.deploy(development_key(1), settles=True)
    token, core = (
        contracts.settlement.token().address,
        {name: contracts.deployment.contracts[name] for name in ("Registry", "Ledger")},
    )
    write_deployment(out, replace(contracts.deployment, contracts=core))

    code, said = run(command[:-2], "--stablecoin", token)

    assert code == 0, said
    added = Contracts.open(out, rpc)
    assert (added.domain, added.deployment.block) == (contracts.domain, contracts.deployment.block)
    assert (added.settlement.token().address, chain.node.web3.eth.get_transaction_count(DEPLOYER)) == (
        token,
        2,
    )

    code, said = run(command[:-2], "--market")

    assert code == 0, said
    added = Contracts.open(out, rpc)
    assert (added.domain, added.settlement.token().address) == (contracts.domain, token)
    assert (added.market.terms, chain.node.web3.eth.get_transaction_count(DEPLOYER)) == (
        MarketTerms(DEPLOYER),
        7,
    )


def test_deploy__market_interrupted_and_its_nonces_spoilt__starts_its_parts_again(command, rpc, out):
    web3 = Node.at(rpc).web3
    web3.manager.request_blocking("evm_setAutomine", [False])
    with running([*command, "--market", "--fee", "5"], out.with_name("ape.log"), cwd=ROOT) as ape:
        # The Registry, the Ledger, the token, the Payouts, the Settlement and the Admissions.
        for sent in range(6):
            wait_for(
                lambda sent=sent: (
                    web3.eth.get_transaction_count(DEPLOYER, "pending") > sent or ape.popen.poll() is not None
                ),
                "a transaction",
                300,
            )
            if sent < 5:
                web3.manager.request_blocking("evm_mine", [])
    web3.manager.request_blocking("evm_mine", [])
    web3.manager.request_blocking("evm_setAutomine", [True])
    web3.eth.send_transaction({"from": DEPLOYER, "to": SAFE})

    code, said = run(command, "--market", "--fee", "5", "--penalty", "2.5")

    assert code == 0, said
    contracts = Contracts.open(out, rpc)
    assert (contracts.domain, contracts.market.terms) == (
        DOMAIN,
        MarketTerms(DEPLOYER, fee_bps=500, penalty_bps=250),
    )
    assert (contracts.registry.pending_owner(), web3.eth.get_transaction_count(DEPLOYER)) == (SAFE, 13)


def test_deploy__market_on_a_chain_that_is_not_local__takes_no_test_token(out):
    with anvil(int(time.time()), "--chain-id", "999999") as rpc:
        token = DevChain.running_at(rpc).deploy(development_key(1), settles=True).settlement.token().address
        command = [
            BIN / "ape",
            "run",
            "deploy",
            "--network",
            rpc,
            "--out",
            out,
            "--market",
            "--treasury",
            SAFE,
        ]

        (code, said), (other_code, other_said) = run(command), run(command, "--stablecoin", token)

    assert (code, "only on a local chain" in said) == (2, True)
    assert (other_code, "anyone can mint" in other_said) == (2, True)


def test_deploy__through_a_provider_to_a_delegated_account__warns_and_writes_sources_that_give_the_code(out):
    with anvil(int(time.time()), "--chain-id", "999999") as rpc, outside(rpc) as proxy:
        node, home = Node.at(rpc), out.with_name("ape")
        node.ask("anvil_setCode", SAFE, "0xef0100" + "11" * 20)
        # Any call to this answers 6, as a dollar's decimals() does.
        node.ask("anvil_setCode", token := development_key(7).address, "0x600660005260206000f3")
        (home / "accounts").mkdir(parents=True)
        write_keystore(home / "accounts" / "payer.json", development_key(0))
        proxy.lag_calls, proxy.lost_share, proxy.indexing_share = 4, 0.5, 0.3
        command = [BIN / "ape", "run", "deploy", "--network", proxy.url, "--out", out, "--account", "payer"]
        options = "--governance", SAFE, "--market", "--treasury", SAFE, "--stablecoin", token
        environment = os.environ | {"APE_DATA_FOLDER": str(home)}
        (answers := out.with_name("answers")).write_text(f"y\n{PASSWORD}\nn\n" * 10)
        with answers.open() as typed:
            result = finished([*command, *options], cwd=ROOT, env=environment, stdin=typed)

        said = result.stdout + result.stderr
        assert (result.returncode, "is not a multisig" in said, KEY in said) == (0, True, False), said
        assert node.web3.eth.get_transaction_count(DEPLOYER) == 10

    # In an empty folder, so that the compiler has only what the file holds.
    (empty := out.with_name("empty")).mkdir()
    (sources,) = out.with_suffix(".verify").glob("input-*.json")
    command = [ROOT / "tools/solc.js", "--standard-json"]
    built = json.loads(subprocess.check_output(command, input=sources.read_bytes(), cwd=empty))["contracts"]
    created = {bytes(each["data"]).hex() for each in proxy.sent}
    for name, address in json.loads(out.read_text())["contracts"].items():
        facts = json.loads(sources.with_name(f"{name}.json").read_text())
        code = built[facts["contractIdentifier"].partition(":")[0]][name]["evm"]["bytecode"]["object"]
        assert (facts["address"], facts["input"]) == (address, sources.name)
        # The Payouts creates the Invoices, and so holds its code.
        assert code + facts["constructorArguments"] in created or name == "Invoices"
        assert any(code in each for each in created)
        assert re.fullmatch(r"0\.8\.\d+\+commit\.[0-9a-f]{8}", facts["compilerVersion"])
    assert str(ROOT) not in sources.read_text()
