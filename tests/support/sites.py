"""Simulated sites on a real anvil."""

import json
from contextlib import contextmanager
from pathlib import Path

from eth_account import Account

from sledger.demo.chain import DevChain, anvil
from sledger.demo.site import SimulatedSite
from sledger.demo.workload import Workload

# 2026-09-27T10:00:00Z, so that a simulated site's first hour is 12:00.
START = 1_790_503_200
PASSWORD = "correct horse"


@contextmanager
def simulated_site(folder, machines, hours, **options):
    """Deployed and enrolled, with nothing metered yet. Its `rpc` is the chain's URL."""
    (folder / "scratch").mkdir()
    with anvil(START) as url:
        site = SimulatedSite(
            DevChain.running_at(url), Workload(machines, hours), folder, folder / "scratch", **options
        )
        site.rpc = url
        site.options = ["--deployment", site.deployment, "--rpc", url]
        yield site


def write_keystore(path, key):
    """With a cheap key derivation, to keep the tests quick. Its password is in password.txt beside it."""
    path.write_text(json.dumps(Account.encrypt(key.secret, PASSWORD, kdf="pbkdf2", iterations=2)))
    path.with_name("password.txt").write_text(PASSWORD + "\n")
    return path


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
