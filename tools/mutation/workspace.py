"""A throwaway Ape project that holds the tests and the mutants' build, and a chain for it."""

import json
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .solc import Json

# The switches make the code several times larger than a real chain allows.
_ANVIL = "anvil --port 0 --hardfork cancun --base-fee 0 --gas-price 0 --disable-code-size-limit"
_GAS_LIMIT = 100_000_000


class Anvil(NamedTuple):
    url: str
    log: Path


def make_project(folder: Path, build: Json) -> Path:
    project = folder / "project"
    # The compiler's test runs no contract, and needs tools that are not copied.
    unwanted = shutil.ignore_patterns("__pycache__", "test_compiler.py")
    shutil.copytree("tests", project / "tests", ignore=unwanted)
    shutil.copy("pyproject.toml", project)
    (folder / "shared").symlink_to(Path("../shared").resolve())
    (project / "ape-config.yaml").write_text("ethereum: {local: {default_provider: foundry}}\n")
    (project / "contracts").mkdir()
    for file, contracts in build["contracts"].items():
        for name, contract in contracts.items() if file.startswith("contracts/") else ():
            built = {
                "contractName": name,
                "abi": contract["abi"],
                "deploymentBytecode": {"bytecode": "0x" + contract["evm"]["bytecode"]["object"]},
                "runtimeBytecode": {"bytecode": "0x" + contract["evm"]["deployedBytecode"]["object"]},
            }
            (project / "contracts" / f"{name}.json").write_text(json.dumps(built))
    return project


@contextmanager
def running_anvil(folder: Path) -> Iterator[Anvil]:
    log = folder / "anvil.log"
    command = [*_ANVIL.split(), "--gas-limit", str(_GAS_LIMIT)]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output) as process:
        try:
            while not (found := re.search(r"Listening on (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit("anvil did not start")
                time.sleep(0.1)
            yield Anvil(f"http://{found[1]}", log)
        finally:
            process.kill()
