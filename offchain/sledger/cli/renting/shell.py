"""`sledger shell` and `sledger gpus`."""

from pathlib import Path

import click

from sledger.cli.options import ADDRESS, PATH, example, from_environment, json_option
from sledger.cli.output import print_list
from sledger.cli.renting.shared import (
    ENDINGS,
    at_node,
    booking_argument,
    command_argument,
    command_line,
    invite,
    usual_key_file,
)
from sledger.errors import InputError, UnreachableError
from sledger.protocol.units import micro_dollars
from sledger.renter.ceremonies import sign_in
from sledger.renter.client import NodeClient
from sledger.renter.terminal import run_shell
from sledger.system.secrets import read_token
from sledger.wire.node_api import Offers


@click.command(epilog=example("sledger gpus --node https://gpus.example.com"))
@at_node
@json_option
def gpus(node: NodeClient, as_json: bool) -> None:
    """Show the free GPUs that a provider's node reports."""
    rows = [
        {
            "machineId": each.machine_id,
            "model": each.model,
            "gpuMemoryGib": each.gpu_memory_gib,
            "freeGpus": each.free_gpus,
            "rateUsd": micro_dollars(each.rate_usdc_per_gpu_hour),
            "indexUsd": each.index_usdc_per_gpu_hour and micro_dollars(each.index_usdc_per_gpu_hour),
            "internet": each.internet,
            "simulated": each.simulated,
            "images": each.images,
        }
        for each in node.ask(Offers, "GET", "/v1/offers").offers
    ]
    print_list("offers", rows, as_json)


@click.command(
    epilog=example("sledger shell 7 --node https://gpus.example.com --wallet 0xRENTER -- nvidia-smi")
)
@booking_argument
@at_node
@from_environment("--wallet", ADDRESS, "Yours, which is on the booking's list.", required=True)
@click.option(
    "--service-key-file", type=PATH, help="By default the one that was saved when you opened access."
)
@command_argument
def shell(
    node: NodeClient, booking_id: int, wallet: str, service_key_file: Path | None, words: tuple[str, ...]
) -> int:
    """Open a shell in a booking's workspace.

    You sign in with a passkey. Give a command to run that in place of a shell. The exit status is the
    shell's. The booking goes on afterwards.
    """
    file = service_key_file or usual_key_file(node, booking_id)
    if not (service_key_file or file.exists()):
        raise InputError(
            f"No service key of booking {booking_id} is saved here. "
            f"Give --service-key-file, or as its renter run `sledger access open {booking_id}`."
        )
    grant = sign_in(node, booking_id, wallet, read_token(file), invite("sign in"))
    closed = run_shell(node, grant, command_line(words))
    if closed.status is None:
        raise UnreachableError(ENDINGS[closed.ending])
    return closed.status
