"""Writes what Sourcify and Etherscan need to verify the deployed contracts' source."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ape import compilers, project

from scripts._creating import compiled
from sledger.protocol.fields import keccak
from sledger.system.files import write_atomically


def write_verification(folder: Path, addresses: Mapping[str, str], arguments: Mapping[str, str]) -> None:
    """`arguments` has the constructor's, in hex, of each contract that this run made. Others' files stay."""
    solidity: Any = compilers.registered_compilers[".sol"]
    # Every source, since the optimiser can give other code for a part of them.
    sources = [path for path in project.sources.paths if path.suffix == ".sol"]
    ((version, standard_input),) = solidity.get_standard_input_json(sources).items()
    text = json.dumps(standard_input).encode()
    write_atomically(folder / (input_name := f"input-{keccak(text).hex()[:8]}.json"), text)
    for name, encoded in arguments.items():
        facts = {
            "address": addresses[name],
            "contractIdentifier": f"{compiled()[name].source_id}:{name}",
            "compilerVersion": str(version),
            "input": input_name,
            "constructorArguments": encoded,
        }
        write_atomically(folder / f"{name}.json", json.dumps(facts, indent=2).encode() + b"\n")
