"""`ape run artifacts`: copy the compiled contracts into the Python package."""

import json

import click
from ape import project

from sledger.chain.market import PARTS

_FOLDER = project.path / "offchain" / "sledger" / "chain" / "artifacts"
_SHIPPED = ("Registry", "Ledger", "Settlement", "Payouts", "Invoices", *PARTS, "TestDollar")


@click.command()
@click.option(
    "--check", is_flag=True, help="Change nothing, and fail if the package's copies are out of date."
)
def cli(check: bool) -> None:
    """Copy the compiled contracts into the Python package."""
    contracts = project.load_contracts(use_cache=False)
    for name in _SHIPPED:
        compiled = contracts[name].contract_type.model_dump(mode="json", by_alias=True)
        artifact = {"abi": compiled["abi"], "bytecode": compiled["deploymentBytecode"]["bytecode"]}
        path, text = _FOLDER / f"{name}.json", json.dumps(artifact, indent=1, sort_keys=True) + "\n"
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            raise click.ClickException(f"{path} does not match the Solidity source. Run `make artifacts`.")
    click.echo("The package's contracts match the source.")
