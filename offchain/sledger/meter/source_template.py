"""The device and lease tables of a new meter's TOML file."""

SOURCES_TOML = """\
[gpus]
# "nvml", "dcgm", or "none" if this host sees no GPU.
source = "nvml"
# url = "http://127.0.0.1:9400/metrics"   # for "dcgm"

# As many as the Registry lists. `sledger probe nvml` shows them. This one is made up.
uuids = ["GPU-00000000-0000-0000-0000-000000000000"]

# Those that may be given to a VM. They are billed by their holder, and never reported missing.
# passed_through = ["GPU-00000000-0000-0000-0000-000000000000"]

# Who holds each GPU. Keep one source, and check it with `sledger probe holders`.
[holders]
# A copy of the custodian's.
key_file = "holders.key"

# A file that your scheduler rewrites every minute.
source = "file"
file = "holders.json"

# Or the site's `sledger slurm relay`.
# source = "slurm"
# url = "http://slurm-relay:8720"
# gpu_order = "minor"                     # "pci" if gres.conf has AutoDetect=nvml

# Or the namespaces in dcgm-exporter's pod labels.
# source = "kubernetes"
# trust_idle = true                       # only once the probe has shown a namespace

# Or a property that your provisioning sets on the BMC. It needs [bmc].
# source = "bmc"
# resource = "/redfish/v1/Systems/1"
# property = "Oem/Acme/Tenant"

# Or the market's leases and rentals. It needs no key_file.
# source = "market"
# rpc = ["http://node-a:8545", "http://node-b:8545"]

# One for each PDU that feeds the machine.
# [[pdu]]
# address = "pdu-a"
# outlets = [3, 4]
# community_file = "pdu-a.community"

# Gives chassis intrusion, readings of GPUs that are in a VM, and watts if there is no [[pdu]].
# [bmc]
# url = "https://bmc-7"
# ca_file = "bmc-ca.pem"                  # or fingerprint = "its certificate's SHA-256"
# user = "meter"
# password_file = "bmc.password"
"""
