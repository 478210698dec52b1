"""The device and lease tables of a new meter's TOML file."""

SOURCES_TOML = """\
[gpus]
source = "nvml"                    # or "dcgm", with url = "http://127.0.0.1:9400/metrics"
# As many as the Registry lists. `sledger probe nvml` shows them. This one is made up.
uuids = ["GPU-00000000-0000-0000-0000-000000000000"]

[holders]
key_file = "holders.key"           # a copy of the custodian's
file = "holders.json"              # the scheduler writes it

# One for each PDU that feeds the machine.
# [[pdu]]
# address = "pdu-a"
# outlets = [3, 4]
"""
