"""Simulated sites on a real anvil."""

import atexit
import json
import shutil
from contextlib import contextmanager
from copy import copy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from eth_account import Account

from sledger.chain.contracts import Contracts
from sledger.demo.chain import DevChain, anvil
from sledger.demo.site import SimulatedSite
from sledger.demo.workload import Workload

# 2026-09-27T10:00:00Z, so that a simulated site's first hour is 12:00.
START = 1_790_503_200
PASSWORD = "correct horse"
# Deriving the usual ten takes a third of anvil's start.
_FEW_ACCOUNTS = "--accounts", "2"


@contextmanager
def simulated_site(folder, machines, hours, **options):
    """Deployed and enrolled, with nothing metered yet. Its `rpc` is the chain's URL."""
    (folder / "scratch").mkdir()
    with anvil(START, *_FEW_ACCOUNTS) as url:
        site = SimulatedSite(
            DevChain.running_at(url), Workload(machines, hours), folder, folder / "scratch", **options
        )
        site.rpc = url
        site.options = ["--deployment", site.deployment, "--rpc", url]
        yield site


@contextmanager
def copied_site(folder, machines, hours, **options):
    """The same, in a third of the time. All copies with the same arguments have the same keys."""
    original, files, blocks = _original(machines, hours, **options)
    shutil.copytree(files.name, folder, dirs_exist_ok=True)
    with anvil(START, *_FEW_ACCOUNTS) as url:
        site = copy(original)
        for name, value in vars(original).items():
            if isinstance(value, Path | list | dict):
                setattr(site, name, folder / value if isinstance(value, Path) else copy(value))
        site.chain = DevChain.running_at(url)
        _mine_again(site.chain.node.web3.provider, blocks)
        site.contracts = Contracts(site.chain.node, original.contracts.deployment)
        site.rpc, site.options = url, ["--deployment", site.deployment, "--rpc", url]
        yield site


@cache
def _original(machines, hours, **options):
    """A site whose paths are relative, its files, and the time and the transactions of each of its blocks."""
    files = TemporaryDirectory()
    atexit.register(files.cleanup)
    with simulated_site(folder := Path(files.name), machines, hours, **options) as site:
        eth = site.chain.node.web3.eth
        blocks = [
            (
                block["timestamp"],
                [eth.get_raw_transaction(each).to_0x_hex() for each in block["transactions"]],
            )
            for block in map(eth.get_block, range(1, eth.block_number + 1))
        ]
    for name, value in vars(site).items():
        if isinstance(value, Path):
            setattr(site, name, value.relative_to(folder))
    return site, files, blocks


def _mine_again(provider, blocks):
    def ask(method, parameter):
        assert "error" not in (answer := provider.make_request(method, [parameter])), answer

    ask("evm_setAutomine", False)
    for time, transactions in blocks:
        for transaction in transactions:
            ask("eth_sendRawTransaction", transaction)
        ask("evm_mine", time)
    ask("evm_setAutomine", True)


def write_keystore(path, key):
    """With a cheap key derivation, to keep the tests quick. Its password is in password.txt beside it."""
    path.write_text(json.dumps(Account.encrypt(key.secret, PASSWORD, kdf="pbkdf2", iterations=2)))
    path.with_name("password.txt").write_text(PASSWORD + "\n")
    return path


def set_environment(monkeypatch, deployment, rpc):
    """The password is the one that `write_keystore` leaves in the working folder."""
    for name, value in {"DEPLOYMENT": deployment, "RPC": rpc, "PASSWORD_FILE": "password.txt"}.items():
        monkeypatch.setenv(f"SLEDGER_{name}", str(value))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def execute_safe_file(site, path):
    """Sends a Safe file's calls from the address that it was written for."""
    batch, web3 = json.loads(Path(path).read_text()), site.chain.node.web3
    sender = batch["meta"]["createdFromSafeAddress"]
    web3.manager.request_blocking("anvil_impersonateAccount", [sender])
    for call in batch["transactions"]:
        sent = web3.eth.send_transaction({"from": sender, "to": call["to"], "data": call["data"]})
        assert web3.eth.wait_for_transaction_receipt(sent)["status"] == 1
