"""A real Safe, from its makers' published bytecode, of which two owners in three must sign."""

import json
from pathlib import Path

import pytest

from tests.support.shared import ROOT

ARTIFACTS = ROOT / ".cache/published/safe/build/artifacts/contracts"
NOBODY = "0x" + "00" * 20


class Safe:
    def __init__(self, site):
        if not ARTIFACTS.exists():
            pytest.skip("The Safe's contracts are not fetched: run `make test`")
        self.node, self.chain_id = site.chain.node, site.contracts.deployment.chain_id
        self._send = site.chain.send
        self.owners = sorted((site.funded_key() for _ in range(3)), key=lambda key: int(key.address, 16))
        singleton, factory = (
            self._create("Safe.sol/Safe"),
            self._create("proxies/SafeProxyFactory.sol/SafeProxyFactory"),
        )
        owners = [key.address for key in self.owners]
        setup = singleton.encode_abi("setup", [owners, 2, NOBODY, b"", NOBODY, NOBODY, 0, NOBODY])
        create = factory.functions.createProxyWithNonce(singleton.address, setup, 0)
        self.address = self.node.call(create)
        self._send(create, self.owners[0])
        self.functions = self.node.web3.eth.contract(self.address, abi=singleton.abi).functions

    def execute(self, path, signers=2):
        """What the Transaction Builder does with a file of one call."""
        batch = json.loads(Path(path).read_text())
        (call,) = batch["transactions"]
        assert (batch["chainId"], batch["meta"]["createdFromSafeAddress"]) == (
            str(self.chain_id),
            self.address,
        )
        fields = call["to"], int(call["value"]), call["data"], 0, 0, 0, 0, NOBODY, NOBODY
        digest = self.node.call(
            self.functions.getTransactionHash(*fields, self.node.call(self.functions.nonce()))
        )
        signatures = b"".join(key.sign(digest) for key in self.owners[:signers])
        self._send(self.functions.execTransaction(*fields, signatures), self.owners[2])

    def _create(self, name):
        compiled, eth = json.loads((ARTIFACTS / f"{name}.json").read_text()), self.node.web3.eth
        receipt = self._send(
            eth.contract(abi=compiled["abi"], bytecode=compiled["bytecode"]).constructor(), self.owners[0]
        )
        return eth.contract(receipt["contractAddress"], abi=compiled["abi"])
