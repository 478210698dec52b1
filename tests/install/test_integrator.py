"""Another project, made from the blocks of the integrator's guide."""

import json
import shutil
import subprocess
from dataclasses import replace

import pytest

from sledger.bundles.layout import ProofFile
from sledger.demo.site import SITE
from sledger.errors import RefusedError
from sledger.protocol.records import SignedRecord, signed_values
from sledger.system.files import read_json
from tests.support.docs import code_block
from tests.support.programs import BIN
from tests.support.shared import ROOT
from tests.support.sites import simulated_site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with simulated_site(tmp_path_factory.mktemp("site"), machines=2, hours=1) as site:
        list(site.run())
        yield site


def with_foundry(project):
    (project / "remappings.txt").write_text(code_block("integrator.md", "@sledger/="))
    (project / "foundry.toml").write_text(
        f'[profile.default]\nsrc = "contracts"\nsolc = "{ROOT}/tools/solc.js"\noffline = true'
    )
    subprocess.run([BIN / "forge", "build"], cwd=project, check=True)
    built = json.loads((project / "out/Checker.sol/Checker.json").read_text())
    return built["abi"], built["bytecode"]["object"]


def with_ape(project):
    version = json.loads((ROOT / "package.json").read_text())["devDependencies"]["solc"]
    (project / "ape-config.yaml").write_text(
        code_block("integrator.md", "dependencies:") + f"  version: {version}\n  evm_version: cancun\n"
    )
    subprocess.run(["env", f"APE_DATA_FOLDER={project}/ape", BIN / "ape", "compile"], cwd=project, check=True)
    built = json.loads((project / ".build/__local__.json").read_text())["contractTypes"]["Checker"]
    return built["abi"], built["deploymentBytecode"]["bytecode"]


@pytest.mark.parametrize("build", [with_foundry, with_ape])
def test_guide__followed_in_another_project__verifies_a_record(site, tmp_path, build):
    shutil.copytree(
        ROOT / "contracts", tmp_path / "lib/sledger/contracts", ignore=shutil.ignore_patterns(".cache")
    )
    for name in ("ape-config.yaml", "foundry.toml"):
        shutil.copy(ROOT / name, tmp_path / "lib/sledger")
    (tmp_path / "contracts").mkdir()
    (tmp_path / "contracts/Checker.sol").write_text(code_block("integrator.md", "contract Checker"))
    node, hour = site.chain.node, site.bundles / SITE / "2026-09-27T12"
    record, proof = (
        read_json(SignedRecord, hour / "SIM-0001.json"),
        read_json(ProofFile, hour / "proofs/SIM-0001.json"),
    )

    abi, bytecode = build(tmp_path)
    created = site.chain.send(
        node.web3.eth.contract(abi=abi, bytecode=bytecode).constructor(), site.governance
    )
    checker = node.web3.eth.contract(created["contractAddress"], abi=abi).functions

    def proved(record):
        claim = signed_values(record), record.signature, proof.index, list(proof.proof)
        return node.call(checker.provedGpuSeconds(site.contracts.ledger.contract.address, claim))

    assert proved(record) == record.gpu_seconds > 0
    with pytest.raises(RefusedError):
        proved(replace(record, energy_wh=record.energy_wh + 1))
