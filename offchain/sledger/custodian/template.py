"""The configuration that `sledger custodian init` writes."""

import tomlkit

_TEMPLATE = """\
# A Sledger custodian. Paths are relative to this file.
version = 1
site = {site}
deployment = {deployment}
# One node's URL, or a list to fail over through. If it holds an API key, keep this file private.
rpc = {rpc}

# Where meters send. Those on other hosts need a management address here, and [tls] below.
listen = "127.0.0.1:8710"
# /metrics and /health.
monitor = "127.0.0.1:8711"

# Holds the SQLite database.
data = "custodian-data"
# PostgreSQL instead, which allows a standby. Put its password in ~/.pgpass.
# database = "postgresql://sledger@127.0.0.1/sledger"

bundles = "bundles"
# The API of a Kubo node, or a list. Without it, bundles are only in the folder.
# kubo = "http://127.0.0.1:5001"

# Who is billed at what rate. `sledger contract add` writes it.
contracts = "contracts.toml"
# Every meter of the site needs a copy of this file.
holder_key_file = "holders.key"

# How long after the hour a meter that was working is waited for. At most 480.
# grace_seconds = 120
# How long the meters get after the custodian's own outage. It is extended while backlogs arrive.
# drain_seconds = 300
# The least time between two batches of supplements.
# supplement_seconds = 600
# The most that a unit of gas may cost, and how long a transaction may wait before it is outbid.
# max_fee_gwei = 100
# bump_seconds = 45
# How long a node may take to answer before the next is tried.
# rpc_seconds = 20
# How long a standby waits for a leader that has gone quiet.
# takeover_seconds = 30
# For each network address. Raise it if all meters come through one proxy.
# uploads_per_second = 500

# [tls]
# certificate = "custodian.pem"
# key_file = "custodian-key.pem"

# To rotate, add another [[key]]. It is taken up when governance names it, with no restart.
[[key]]
keystore = "custodian.json"
password_file = "password.txt"

# Or a remote signer. token_file is optional, and holds a bearer token.
# [[key]]
# signer = "http://127.0.0.1:9000"
# address = "0x70997970C51812dc3A010C7d01b50e0d17dc79C8"
# token_file = "signer-token.txt"
"""


def configuration(site: str, deployment: str, rpc: str) -> str:
    values = {"site": site, "deployment": deployment, "rpc": rpc}
    return _TEMPLATE.format(**{name: tomlkit.string(value).as_string() for name, value in values.items()})
