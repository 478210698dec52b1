"""`sledger probe`: what one device says, for whoever is cabling a rack."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from sledger.cli.options import PATH, URL, example, from_environment, group_with_example, json_option
from sledger.cli.output import print_json, print_list

if TYPE_CHECKING:
    from sledger.devices.gpus import GpuReading


@group_with_example("sledger probe nvml")
def probe() -> None:
    """Read one device once. A reading that it lacks is "-", or null in JSON."""


@probe.command(epilog=example("sledger probe dcgm http://127.0.0.1:9400/metrics"))
@click.argument("url", type=URL)
@json_option
def dcgm(url: str, as_json: bool) -> None:
    """The GPUs that a dcgm-exporter reports."""
    from sledger.devices.dcgm import read_dcgm

    _print_gpus(read_dcgm(url), as_json)


@probe.command(epilog=example("sledger probe nvml --json"))
@json_option
def nvml(as_json: bool) -> None:
    """This machine's GPUs, from the NVIDIA driver."""
    from sledger.devices.nvml import read_nvml

    _print_gpus(read_nvml(), as_json)


@probe.command(epilog=example("sledger probe pdu pdu-a:161 --outlet 3 --outlet 4"))
@click.argument("address", metavar="HOST:PORT")
@click.option("--outlet", "outlets", type=int, multiple=True, required=True, help="Repeat to add outlets up.")
@click.option("--unit", type=int, help="The unit, in a chain of PDUs.")
@click.option("--cord", type=int, help="The input cord, on a Server Technology PDU.")
@click.option(
    "--vendor", help="apc, eaton, raritan, raritan-px1, sentry3, sentry4 or vertiv. By default it is asked."
)
@click.option("--oid", help="For another make: the OID of an outlet's power, with {outlet} in it.")
@click.option("--scale", help="What to multiply the OID's value by to get watts.")
@from_environment(
    "--community", click.STRING, "The v2c community. Other users can see it here: prefer the variable."
)
@click.option("--community-file", type=PATH, help="Holds the v2c community.")
@click.option("--user", help="The v3 user.")
@click.option("--auth-protocol", help="For v3. By default sha.")
@click.option("--auth-password-file", type=PATH, help="For v3.")
@click.option("--privacy-protocol", help="For v3. By default aes.")
@click.option("--privacy-password-file", type=PATH, help="For v3.")
@click.option("--context", help="For v3.")
@json_option
def pdu(community: str | None, as_json: bool, **settings: Any) -> None:
    """The watts of a PDU's outlets, over SNMP. The options are the keys of a meter's [[pdu]] table."""
    from pydantic import ValidationError

    from sledger.devices.pdu import Pdu, read_pdu
    from sledger.protocol.codec import explain

    try:
        target = Pdu(**settings)
    except ValidationError as error:
        raise explain(error, "The options") from None
    watts = read_pdu(target, community)
    if as_json:
        print_json({"watts": watts})
    elif watts is None:
        click.echo(
            "The PDU answered, with no reading for an outlet. Check its number, and that it is metered."
        )
    else:
        click.echo(f"{watts:g} W")


def _print_gpus(readings: Sequence["GpuReading"], as_json: bool) -> None:
    from sledger.devices.gpus import health_of

    rows = [
        {
            "uuid": gpu.uuid,
            "watts": gpu.watts,
            "activity": gpu.activity,
            "celsius": gpu.celsius,
            "healthy": None if (health := health_of(gpu)) is None else health in ("ok", "warning"),
            "health": health,
            "lastXid": gpu.xid,
        }
        for gpu in readings
    ]
    print_list("gpus", rows, as_json)
