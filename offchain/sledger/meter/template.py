"""A new meter's TOML file, and its key."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from sledger.errors import InputError
from sledger.meter.config import MeterConfig
from sledger.system.config import parse_toml
from sledger.system.files import write_atomically
from sledger.system.secrets import create_secret

SOURCES_TOML = """\
# The machine's GPUs, and where their readings come from.
[gpus]
# "nvml" for NVIDIA's driver, "dcgm" for dcgm-exporter, "amd" for AMD's device-metrics-exporter,
# "none" if this host sees no GPU, or "simulated" in a rehearsal.
source = "nvml"
# The exporter's address. For "amd", the default port is 5000.
# url = "http://127.0.0.1:9400/metrics"

# One UUID for each GPU that the Registry lists. `sledger probe nvml`, `dcgm` or `amd` shows them.
uuids = ["GPU-00000000-0000-0000-0000-000000000000"]

# The GPUs that may be passed through to a VM. They are billed to their holder, and never reported missing.
# passed_through = ["GPU-00000000-0000-0000-0000-000000000000"]

# The PCI address of each passed-through GPU. On the market, such a GPU earns only while it is on the PCI bus,
# and with these addresses one that drops off does not stop the others from earning.
# pci = { "GPU-00000000-0000-0000-0000-000000000000" = "0000:17:00.0" }

# Who holds each GPU. Keep one source, and check it with `sledger probe holders`.
[holders]
# A copy of the custodian's `holder_key_file`, the secret that hides the names of accounts.
key_file = "holders.key"

# Read the holders from a file that your scheduler rewrites every minute. This is the default source.
source = "file"
# The JSON file that names each GPU's holder.
file = "holders.json"

# Ask the site's `sledger slurm relay` for the holders.
# source = "slurm"
# The relay's address.
# url = "http://slurm-relay:8720"
# How Slurm numbers the GPUs: "minor", which is the default, "pci" if gres.conf has AutoDetect=nvml,
# or a list of UUIDs in Slurm's order.
# gpu_order = "minor"

# Take each GPU's holder from the namespace in the exporter's pod labels.
# source = "kubernetes"
# Count every GPU as free when none has a pod. Set this only once the probe has shown a namespace.
# trust_idle = true

# Read the holder from a property that your provisioning sets on the BMC. This needs [bmc].
# source = "bmc"
# The Redfish resource whose property names the holder of every GPU. Without it, each GPU's own is read.
# resource = "/redfish/v1/Systems/1"
# The path to the property, which must be under Oem.
# property = "Oem/Acme/Tenant"

# Take the holders from the market's leases and rentals. This needs no key_file.
# source = "market"
# One RPC endpoint, or a list to fail over through.
# rpc = ["http://rpc-a:8545", "http://rpc-b:8545"]

# Give every GPU to the made-up account research. This works only in a rehearsal.
# source = "simulated"

# One table for each power distribution unit (PDU) that feeds the machine.
# [[pdu]]
# The PDU's host name or address. Add :PORT unless its SNMP port is 161.
# address = "pdu-a"
# The numbers of the outlets that feed this machine.
# outlets = [3, 4]
# A file that holds the SNMP v2c community. Without it or a `user`, the community is "public".
# community_file = "pdu-a.community"

# The server's management controller (BMC). It reports chassis intrusion, the readings of GPUs that are
# in a VM, and the machine's watts if there is no [[pdu]].
# [bmc]
# url = "https://bmc-7"
# ca_file = "bmc-ca.pem"                  # or fingerprint = "its certificate's SHA-256"
# The user that the meter logs in as.
# user = "meter"
# A file that holds that user's password.
# password_file = "bmc.password"
"""


_METER_TOML = """\
# A Sledger meter. Paths are relative to this file. Check it with `sledger meter doctor`.
version = 1

# The machine's id, as the Registry lists it.
machine = ""

# The deployment file, which gives the chain's id and the contracts' addresses.
deployment = "deployment.json"

# The custodian's address, or a list of the custodian and its standbys.
custodian = "http://127.0.0.1:8710"

# For https: the issuer of the custodian's certificate, unless that is a public one.
# ca_file = "custodian-ca.pem"

# The key that signs the samples. Governance enrols its address with the machine.
key_file = "meter.key"

# The folder that buffers samples. It needs a local disk that outlasts a power cut.
data = "meter-data"

# Where /metrics and /health are served, with no password.
# monitor = "127.0.0.1:8712"

"""

_NEXT_KEY_TOML = """
# Add this table to change the meter's key.
# [next_key]
# The new key.
# key_file = "meter-2.key"
# The first hour that the new key signs, as governance set it with `sledger machine set-meter`.
# from_hour = 2027-01-04T09:00:00Z
"""


def create_meter(
    path: Path,
    settings: Mapping[str, str | list[str]],
    uuids: Sequence[str],
    tables: Mapping[str, Mapping[str, str]] = {},
) -> MeterConfig:
    """Write the file with these settings and keys of tables, and make the key unless it is there."""
    if path.exists():
        raise InputError(f"{path}: it exists and is left as it is. Edit it, or choose another name.")
    text = _METER_TOML
    for name in settings:
        text = text.replace(f"\n# {name} = ", f"\n{name} = ")
    document: Any = tomlkit.parse(text + SOURCES_TOML + _NEXT_KEY_TOML)
    document.update(settings)
    if "holders" in tables and "file" not in tables["holders"]:
        del document["holders"]["file"]
    for name, keys in tables.items():
        document[name].update(keys)
    if uuids:
        document["gpus"]["uuids"] = tomlkit.item(list(uuids)).multiline(True)
    text = tomlkit.dumps(document)

    config = parse_toml(MeterConfig, text, path)
    if not config.key_file.exists():
        create_secret(config.key_file)
    write_atomically(path, text.encode(), mode=0o640, replace=False)
    return config
