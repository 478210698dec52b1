"""`sledger probe`: what one device says, for whoever is cabling a rack."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sledger.cli.options import PATH, URL, example, from_environment, group_with_example, json_option
from sledger.cli.output import print_fields, print_json, print_list, print_table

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

    print_list("gpus", [_gpu_row(gpu) for gpu in read_dcgm(url)], as_json)


@probe.command(epilog=example("sledger probe nvml --json"))
@json_option
def nvml(as_json: bool) -> None:
    """This machine's GPUs, from the NVIDIA driver."""
    from sledger.devices.nvml import read_nvml

    print_list("gpus", [_gpu_row(gpu) for gpu in read_nvml()], as_json)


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


@probe.command(
    epilog=example(
        "sledger probe redfish https://bmc-7 --ca-file ca.pem --user meter --password-file bmc.txt"
    )
)
@click.argument("url", type=URL)
@click.option("--user", help="Leave it out if the BMC needs no login.")
@click.option("--password-file", type=PATH, help="Holds the user's password.")
@click.option("--ca-file", type=PATH, help="The authority that signed the BMC's certificate, as PEM.")
@click.option("--fingerprint", help="Or the SHA-256 of that certificate.")
@click.option("--insecure", is_flag=True, help="Or trust whatever answers.")
@click.option("--chassis", help="The server's chassis, like /redfish/v1/Chassis/1. By default it is found.")
@click.option("--power", help="The resource with the server's watts. By default it is found.")
@json_option
def redfish(as_json: bool, **settings: Any) -> None:
    """A server's power, health, intrusion and GPUs, from its BMC. The options are keys of [bmc]."""
    from pydantic import ValidationError

    from sledger.devices.bmc import BmcReader
    from sledger.devices.redfish import Bmc
    from sledger.protocol.codec import explain

    try:
        bmc = Bmc(**settings)
    except ValidationError as error:
        raise explain(error, "The options") from None
    with closing(BmcReader(bmc)) as reader:
        layout = reader.layout()
        fields = {**reader.chassis()._asdict(), "celsius": reader.celsius(), "chassis": layout.chassis}
        gpus = [
            {**_gpu_row(reader.gpu(path, uuid or "")), "uuid": uuid, "resource": path}
            for path, uuid in layout.gpus.items()
        ]
    if as_json:
        print_json({**fields, "gpus": gpus})
    else:
        print_fields(fields, as_json=False)
        click.echo("\nGPUs")
        print_table(gpus)


@probe.command(epilog=example("sledger probe holders --config meter.toml"))
@click.option("--config", type=PATH, required=True, help="The meter's TOML file.")
@json_option
def holders(config: Path, as_json: bool) -> None:
    """Who holds each of a meter's GPUs, from its lease source."""
    import time

    from sledger.meter.config import MeterConfig
    from sledger.meter.sources import Sources
    from sledger.protocol.fields import to_hex
    from sledger.system.config import read_toml

    settings = read_toml(MeterConfig, config)
    with closing(Sources(settings)) as sources:
        held = sources.holders(time.time())
    rows = [
        {"uuid": uuid, "account": holder and holder.account, "holder": holder and to_hex(holder.id)}
        for uuid in settings.gpus.uuids
        for holder in [held.get(uuid)]
    ]
    print_list("gpus", rows, as_json)


def _gpu_row(gpu: "GpuReading") -> dict[str, object]:
    from sledger.devices.gpus import health_of

    health = health_of(gpu)
    return {
        "uuid": gpu.uuid,
        "watts": gpu.watts,
        "activity": gpu.activity,
        "celsius": gpu.celsius,
        "healthy": None if health is None else health in ("ok", "warning"),
        "health": health,
        "lastXid": gpu.xid,
    }
