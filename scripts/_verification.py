"""Writes what Sourcify and Etherscan need to verify the deployed contracts' source."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ape import compilers, project

from sledger.system.files import write_atomically


def write_verification(folder: Path, addresses: Mapping[str, str], arguments: Mapping[str, str]) -> None:
    """`arguments` has the constructor's, in hex, of each contract that this run made. Others' files stay."""
    solidity: Any = compilers.registered_compilers[".sol"]
    for name, encoded in arguments.items():
        source = str(project.get_contract(name).contract_type.source_id)
        ((version, standard_input),) = solidity.get_standard_input_json([project.path / source]).items()
        write_atomically(folder / f"{name}.input.json", json.dumps(standard_input, indent=2).encode())
        facts = {
            "address": addresses[name],
            "contractIdentifier": f"{source}:{name}",
            "compilerVersion": str(version),
            "constructorArguments": encoded,
        }
        write_atomically(folder / f"{name}.json", json.dumps(facts, indent=2).encode() + b"\n")
