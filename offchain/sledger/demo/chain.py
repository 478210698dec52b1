"""A development chain: one that hands out ether and lets its clock be moved forward."""

import ast
import re
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from eth_tester import EthereumTester
from eth_tester.exceptions import TransactionFailed
from eth_typing import HexStr
from eth_utils.address import to_checksum_address
from web3 import EthereumTesterProvider, Web3
from web3.contract.contract import ContractConstructor, ContractFunction
from web3.types import Nonce, RPCEndpoint, RPCResponse, TxParams, TxReceipt, Wei
from web3.utils import get_create_address

from sledger.chain.abi import artifact, calldata
from sledger.chain.contracts import Contracts
from sledger.chain.deployment import Deployment
from sledger.chain.market import PARTS, MarketTerms
from sledger.chain.node import Node
from sledger.chain.rpc import DeclinedError
from sledger.chain.sending import next_nonce
from sledger.chain.wallet import Wallet
from sledger.errors import InputError, UnreachableError
from sledger.protocol.fields import to_hex
from sledger.protocol.signing import Key
from sledger.protocol.units import HOUR, day_of
from sledger.system.files import reporting

_START_SECONDS = 30


class DevChain:
    def __init__(self, node: Node) -> None:
        self.node = node
        # Its keys end with it.
        self._journals = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self._journals, ignore_errors=True)

    @classmethod
    def running_at(cls, url: str | list[str]) -> "DevChain":
        node = Node.at(url)
        # Taking a snapshot changes nothing, and only a development chain can.
        if isinstance(node.attempt("evm_snapshot"), DeclinedError) or not node.ask("eth_accounts"):
            raise InputError(f"{node.name} is not a development chain. Start `anvil`, or leave --rpc out.")
        return cls(node)

    def wallet(self, key: Key) -> Wallet:
        return Wallet(self.node, key, folder=self._journals)

    def send(self, action: ContractFunction | ContractConstructor, key: Key) -> TxReceipt:
        return self.wallet(key).send(action)

    def fund(self, address: str) -> None:
        self._from_the_faucet({"to": address, "value": Wei(10**19)})

    def transact(self, call: ContractFunction) -> None:
        """For a call that anyone may make."""
        self._from_the_faucet({"to": call.address, "data": HexStr(calldata(call))})

    def _from_the_faucet(self, transaction: TxParams) -> None:
        with self.node.talking() as web3:
            sent = web3.eth.send_transaction({"from": web3.eth.accounts[0], **transaction})
        while not self.node.receipt(sent.to_0x_hex()):
            time.sleep(0.01)

    def advance_to(self, timestamp: int) -> None:
        if timestamp > self.node.time():
            self.node.ask("evm_mine", timestamp)

    def deploy(self, governance: Key, *, settles: bool = False, market: bool = False) -> Contracts:
        """A market has the default terms, and governance as its treasury."""

        def create(name: str, *arguments: object) -> tuple[str, int]:
            compiled = artifact(name)
            factory = self.node.web3.eth.contract(abi=compiled["abi"], bytecode=compiled["bytecode"])
            receipt = self.send(factory.constructor(*arguments), governance)
            return str(receipt["contractAddress"]), receipt["blockNumber"]

        def address_after(others: int) -> str:
            nonce = Nonce(next_nonce(self.node, governance.address) + others)
            return get_create_address(to_checksum_address(governance.address), nonce)

        registry, block = create("Registry", governance.address)
        ledger, _ = create("Ledger", registry)
        addresses = {"Registry": registry, "Ledger": ledger}
        if settles or market:
            token, _ = create("TestDollar", 6)
            payouts, _ = create("Payouts", registry, address_after(1))
            settlement, _ = create("Settlement", ledger, token, payouts)
            invoices = get_create_address(to_checksum_address(payouts), Nonce(1))
            addresses |= {"Settlement": settlement, "Payouts": payouts, "Invoices": invoices}
        if market:
            addresses |= {name: address_after(n) for n, name in enumerate(PARTS)}
            for name, arguments in MarketTerms(governance.address).constructors(addresses).items():
                create(name, *arguments)
        return Contracts(self.node, Deployment(chain_id=self.node.chain_id, block=block, contracts=addresses))


class _InProcessProvider(EthereumTesterProvider):
    def make_request(self, method: RPCEndpoint, params: Any) -> RPCResponse:
        if method == "eth_estimateGas" and str(params[-1]).startswith("0x"):
            params = [params[0], int(params[-1], 16)]
        try:
            return super().make_request(method, params)
        except TransactionFailed as error:
            # eth-tester gives a revert's data only as Python source, inside its message.
            data = ast.literal_eval(str(error).removeprefix("execution reverted: "))
            return {"error": {"code": 3, "message": "execution reverted", "data": to_hex(data)}}


class InProcessChain(DevChain):
    """py-evm, for a machine with no anvil."""

    def __init__(self) -> None:
        self._tester = EthereumTester()
        super().__init__(Node.over(Web3(_InProcessProvider(self._tester))))

    def advance_to(self, timestamp: int) -> None:
        if timestamp > self.node.time():
            self._tester.time_travel(timestamp)


def start_anvil(
    start_time: int, log: IO[bytes], port: int, *options: str, **how: Any
) -> tuple[subprocess.Popen[bytes], str]:
    """The process, once it listens on loopback, and its URL. Port 0 is any free one."""
    command = ["anvil", "--host", "127.0.0.1", "--port", str(port), "--timestamp", str(start_time), *options]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **how)
    deadline = time.monotonic() + _START_SECONDS
    while not (listening := re.search(rb"Listening on (\S+)\n", said := Path(log.name).read_bytes())):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            process.wait()
            cure = f"If port {port} is in use, choose another with --port." if port else ""
            raise UnreachableError(f"anvil did not start: {said[-300:].decode(errors='replace')}{cure}")
        time.sleep(0.02)
    return process, f"http://{listening[1].decode()}"


@contextmanager
def anvil(start_time: int, *options: str) -> Iterator[str]:
    """Run anvil on a free loopback port, and yield its URL."""
    with tempfile.NamedTemporaryFile() as log:
        process, url = start_anvil(start_time, log, 0, *options)
        with process:
            try:
                yield url
            finally:
                process.terminate()


SAVED_CHAIN = "anvil-state.json"
INDEX = "index.db"
INVOICES = "simulated-invoices"

_LABEL = "SIMULATED.txt"
_LABEL_TEXT = "`sledger demo` wrote this folder. Its machines, tenants and readings are simulated.\n"


def _prepare_folder(out: Path) -> None:
    """Only what an earlier demo wrote is ever removed."""
    with reporting(out, "write"):
        out.mkdir(parents=True, exist_ok=True)
        if (out / _LABEL).exists():
            for name in ("bundles", INVOICES):
                shutil.rmtree(out / name, ignore_errors=True)
            for path in (out / SAVED_CHAIN, *out.glob(f"{INDEX}*")):
                path.unlink(missing_ok=True)
        elif taken := [
            name
            for name in ("bundles", "deployment.json", SAVED_CHAIN, INDEX, INVOICES)
            if (out / name).exists()
        ]:
            raise InputError(f"{out}: it has a {taken[0]} that the demo did not write. Choose another --out.")
        (out / _LABEL).write_text(_LABEL_TEXT)


@contextmanager
def open_chain(rpc: list[str] | None, out: Path, hours: int) -> Iterator[tuple[DevChain, str]]:
    """The chain, and what to call it. `out` is cleared only once a chain that was named has answered."""
    chain = DevChain.running_at(rpc) if rpc else None
    _prepare_folder(out)
    if chain:
        yield chain, f"the chain at {chain.node.name}"
    elif shutil.which("anvil"):
        # On the day before the site's first, so that the simulated hours end last midnight.
        start = day_of(day_of(time.time()) - hours * HOUR) - 12 * HOUR
        with anvil(start, "--dump-state", str(out / SAVED_CHAIN)) as url:
            yield DevChain.running_at(url), "anvil"
    else:
        yield InProcessChain(), "an EVM inside this process"
