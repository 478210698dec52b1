"""`sledger slurm`."""

from pathlib import Path

from sledger.cli.options import example, group_with_example, json_option
from sledger.cli.output import print_list
from sledger.cli.services import config_option, log_option, start_service
from sledger.holders.slurm.cluster import Unknown
from sledger.holders.slurm.relay import RelayConfig, ask_slurm, run_relay
from sledger.system.config import read_toml


@group_with_example("sledger slurm relay --config relay.toml")
def slurm() -> None:
    """Tell a site's meters who holds their GPUs under Slurm."""


@slurm.command(epilog=example("sledger slurm relay --config relay.toml"))
@config_option
@log_option
def relay(config: Path, log_format: str) -> None:
    """Ask the controller once a minute, and answer the meters, until stopped."""
    run_relay(read_toml(RelayConfig, config), start_service(log_format))


@slurm.command(epilog=example("sledger slurm show --config relay.toml"))
@config_option
@json_option
def show(config: Path, as_json: bool) -> None:
    """Ask the controller once, and list the GPUs that are held and the nodes that would not be sampled."""
    rows: list[dict[str, object]] = []
    for node, state in ask_slurm(read_toml(RelayConfig, config)).items():
        if isinstance(state, Unknown):
            rows.append({"node": node, "account": None, "indexes": None, "problem": state.reason})
            continue
        for account in sorted(set(state.accounts.values())):
            indexes = sorted(index for index, holder in state.accounts.items() if holder == account)
            rows.append({"node": node, "account": account, "indexes": indexes, "problem": None})
    print_list("allocations", rows, as_json)
