"""Setting up what meters read: `sledger probe`, `slurm`, `meter init` and `meter doctor`."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from sledger.cli.options import (
    ID,
    PATH,
    URL,
    example,
    from_environment,
    group_with_example,
    json_option,
    rpc_option,
)
from sledger.cli.output import print_fields, print_json, print_list, print_table, warn
from sledger.cli.services import (
    clock_option,
    config_option,
    log_option,
    open_clock,
    report_findings,
    start_service,
)
from sledger.devices.bmc import BmcReader
from sledger.devices.exporters import read_exporter
from sledger.devices.gpus import GpuReading, health_of
from sledger.devices.nvml import read_nvml
from sledger.devices.pdu import Pdu, read_pdu
from sledger.devices.redfish import Bmc
from sledger.holders.slurm.cluster import Unknown
from sledger.holders.slurm.relay import RelayConfig, ask_slurm, run_relay
from sledger.meter.config import MeterConfig, read_keys
from sledger.meter.doctor import examine_meter
from sledger.meter.sources import Sources
from sledger.meter.template import create_meter
from sledger.protocol.codec import explain
from sledger.protocol.fields import to_hex
from sledger.system.config import S, read_toml


@group_with_example("sledger probe nvml")
def probe() -> None:
    """Read one device once, to check its set-up.

    A reading that the device does not give is shown as "-", or as null in JSON.
    """


@probe.command(epilog=example("sledger probe dcgm http://127.0.0.1:9400/metrics"))
@click.argument("url", type=URL)
@json_option
def dcgm(url: str, as_json: bool) -> None:
    """Show the GPUs that a dcgm-exporter reports."""
    print_list("gpus", [_gpu_row(gpu) for gpu in read_exporter(url)], as_json)


@probe.command(epilog=example("sledger probe amd http://127.0.0.1:5000/metrics"))
@click.argument("url", type=URL)
@json_option
def amd(url: str, as_json: bool) -> None:
    """Show the cards that AMD's device-metrics-exporter reports."""
    print_list("gpus", [_gpu_row(gpu) for gpu in read_exporter(url)], as_json)


@probe.command(epilog=example("sledger probe nvml --json"))
@json_option
def nvml(as_json: bool) -> None:
    """Show this machine's GPUs, from the NVIDIA driver."""
    print_list("gpus", [_gpu_row(gpu) for gpu in read_nvml()], as_json)


@probe.command(epilog=example("sledger probe pdu pdu-a:161 --outlet 3 --outlet 4"))
@click.argument("address", metavar="HOST:PORT")
@click.option(
    "--outlet",
    "outlets",
    type=int,
    multiple=True,
    required=True,
    help="An outlet's number. Repeat to add several up.",
)
@click.option("--unit", type=int, help="The PDU's number, if several are chained.")
@click.option("--cord", type=int, help="The input cord, on a Server Technology PDU.")
@click.option(
    "--vendor",
    help="apc, eaton, raritan, raritan-px1, sentry3, sentry4 or vertiv. By default, the PDU is asked.",
)
@click.option("--oid", help="For another make: the OID of an outlet's power, with {outlet} in it.")
@click.option("--scale", help="What to multiply the OID's value by to get watts.")
@from_environment(
    "--community",
    click.STRING,
    "The SNMP v2c community. Other users can see a command line, so prefer the variable.",
)
@click.option("--community-file", type=PATH, help="A file that holds the SNMP v2c community.")
@click.option("--user", help="The SNMPv3 user.")
@click.option("--auth-protocol", help="The SNMPv3 authentication protocol. By default, sha.")
@click.option("--auth-password-file", type=PATH, help="A file that holds the SNMPv3 authentication password.")
@click.option("--privacy-protocol", help="The SNMPv3 privacy protocol. By default, aes.")
@click.option("--privacy-password-file", type=PATH, help="A file that holds the SNMPv3 privacy password.")
@click.option("--context", help="The SNMPv3 context.")
@json_option
def pdu(community: str | None, as_json: bool, **settings: Any) -> None:
    """Show the watts of a PDU's outlets, over SNMP.

    The options are the keys of a [[pdu]] table in a meter's configuration.
    """
    watts = read_pdu(_from_options(Pdu, settings), community)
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
@click.option("--user", help="The user to log in as. Leave it out if the BMC needs no login.")
@click.option("--password-file", type=PATH, help="A file that holds the user's password.")
@click.option("--ca-file", type=PATH, help="The authority that signed the BMC's certificate, as PEM.")
@click.option("--fingerprint", help="The SHA-256 of the BMC's certificate, in place of --ca-file.")
@click.option("--insecure", is_flag=True, help="Do not check the BMC's certificate at all.")
@click.option("--chassis", help="The server's chassis, like /redfish/v1/Chassis/1. By default it is found.")
@click.option("--power", help="The Redfish resource with the server's watts. By default it is found.")
@click.option("--power-property", help="A vendor's own property for the watts, like Oem/Acme/Watts.")
@json_option
def redfish(as_json: bool, **settings: Any) -> None:
    """Show a server's power, health, intrusion and GPUs, from its BMC.

    The options are keys of the [bmc] table in a meter's configuration.
    """
    with closing(BmcReader(_from_options(Bmc, settings))) as reader:
        layout = reader.layout()
        fields = {**reader.chassis()._asdict(), "celsius": reader.celsius(), "chassis": layout.chassis}
        gpus = [
            {**_gpu_row(reader.gpu(path, uuid or "")), "uuid": uuid, "resource": path}
            for path, uuid in layout.gpus.items()
        ]
    if fields["watts"] is None:
        warn(
            "The BMC gave no watts for the server. Name its chassis with --chassis, the resource that has "
            "them with --power, or a vendor's own property with --power-property."
        )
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
    """Show who holds each of a meter's GPUs, from its holder source."""
    settings = read_toml(MeterConfig, config)
    with closing(Sources(settings)) as sources:
        held = sources.holders(time.time())
    rows = [
        {"uuid": uuid, "account": holder and holder.account, "holder": holder and to_hex(holder.id)}
        for uuid in settings.gpus.uuids
        for holder in [held.get(uuid)]
    ]
    print_list("gpus", rows, as_json)


def _from_options(shape: type[S], settings: dict[str, Any]) -> S:
    try:
        return shape(**settings)
    except ValidationError as error:
        raise explain(error, "The options") from None


def _gpu_row(gpu: GpuReading) -> dict[str, object]:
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


@click.command(
    epilog=example(
        "sledger meter init --config meter.toml --machine CR-01 --custodian https://custodian:8710"
    )
)
@config_option
@click.option("--machine", type=ID, required=True, help="The machine's id in the Registry.")
@click.option(
    "--custodian", "custodians", type=URL, multiple=True, help="The custodian's URL. Repeat for standbys."
)
@click.option(
    "--gpu",
    "uuids",
    metavar="UUID",
    multiple=True,
    help="A GPU's UUID, as `sledger probe` shows it. Repeat for each.",
)
@from_environment("--deployment", PATH, "The deployment file. By default deployment.json.")
@click.option("--key-file", type=PATH, help="The meter's key, made if it is absent.  [default: meter.key]")
@click.option("--data", type=PATH, help="The folder in which samples wait to be sent.  [default: meter-data]")
@click.option("--ca-file", type=PATH, help="The authority that signed the custodian's certificate, as PEM.")
@click.option("--monitor", metavar="HOST:PORT", help="Where to serve /metrics and /health.")
@json_option
def init(
    config: Path,
    machine: str,
    custodians: tuple[str, ...],
    uuids: tuple[str, ...],
    monitor: str | None,
    as_json: bool,
    **paths: Path | None,
) -> None:
    """Write a meter's configuration file and key, and print the key's address.

    Governance needs that address to register the meter. Nothing is overwritten. By default, the key and the
    data folder are beside the configuration file.
    """
    given: dict[str, str | list[str] | None] = {
        "machine": machine,
        "custodian": custodians[0] if len(custodians) == 1 else list(custodians),
        "monitor": monitor,
        **{name: str(path.absolute()) for name, path in paths.items() if path},
    }
    settings = create_meter(config, {name: value for name, value in given.items() if value}, uuids)
    address = read_keys(settings)(0).address
    print_fields({"file": str(config), "keyFile": str(settings.key_file), "address": address}, as_json)
    if not as_json:
        click.echo("Give that address to governance, edit the file, and run `sledger meter doctor`.")


@click.command(epilog=example("sledger meter doctor --config meter.toml --rpc http://127.0.0.1:8545"))
@config_option
@rpc_option("An RPC endpoint, to check the machine against the Registry.")
@clock_option
@json_option
def doctor(config: Path, rpc: Sequence[str], clock_file: Path | None, as_json: bool) -> int:
    """Check the key, disk, devices, custodian and clock, and say how to fix any fault."""
    settings = read_toml(MeterConfig, config)
    return report_findings(examine_meter(settings, open_clock(clock_file, settings.deployment), rpc), as_json)


@group_with_example("sledger slurm relay --config relay.toml")
def slurm() -> None:
    """Tell a site's meters who holds their GPUs under Slurm."""


@slurm.command(epilog=example("sledger slurm relay --config relay.toml"))
@config_option
@log_option
def relay(config: Path, log_format: str) -> None:
    """Ask Slurm each minute who holds the GPUs, and tell the meters, until stopped."""
    run_relay(read_toml(RelayConfig, config), start_service(log_format))


@slurm.command(epilog=example("sledger slurm show --config relay.toml"))
@config_option
@json_option
def show(config: Path, as_json: bool) -> None:
    """Ask Slurm once, and show who holds which GPUs.

    It also lists the Slurm hosts whose holders are unknown. Their meters would take no samples.
    """
    rows: list[dict[str, object]] = []
    for node, state in ask_slurm(read_toml(RelayConfig, config)).items():
        if isinstance(state, Unknown):
            rows.append({"node": node, "account": None, "indexes": None, "problem": state.reason})
            continue
        for account in sorted(set(state.accounts.values())):
            indexes = sorted(index for index, holder in state.accounts.items() if holder == account)
            rows.append({"node": node, "account": account, "indexes": indexes, "problem": None})
    print_list("allocations", rows, as_json)
