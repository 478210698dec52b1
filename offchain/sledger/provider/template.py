"""The configuration that `sledger node init` writes."""

import tomlkit

_TEMPLATE = """\
# A Sledger provider's node. Paths are relative to this file.
version = 1
site = {site}
deployment = {deployment}
# One URL, or a list to fail over through. If it holds an API key, keep this file private.
rpc = {rpc}

# Where renters reach it. Passkeys are tied to this address, and all must be made again if it changes.
url = {url}
# Put a proxy that does TLS in front of this, or listen publicly with [tls] below.
listen = {listen}
# Set this if that proxy adds X-Forwarded-For, so that each renter has a rate limit of its own.
behind_proxy = false
# /metrics and /health.
monitor = "127.0.0.1:8751"
# The issuer of the certificate at `url`, unless it is a public one.
# ca_file = "ca.pem"

# Holds the SQLite database.
data = "node-data"

# The agent quotes, reports readiness and ends leases. The keeper submits evidence. Neither can move money.
agent_keystore = "agent.json"
keeper_keystore = "keeper.json"
password_file = "password.txt"
# Whoever has this can open and revoke access to every workspace.
admin_token_file = "admin-token.txt"

# Where the keeper reads the site's records. Keep one.
kubo = "http://127.0.0.1:5001"
# gateway = "http://127.0.0.1:8080"
# bundles = "bundles"

# An audit's index, from which offers show the price index.
# index = "index.db"

# How often the chain is read, and so how soon a lease's end closes its shells.
# poll_seconds = 1
# keeper_seconds = 60
# For each network address.
# requests_per_second = 20

# [tls]
# certificate = "node.pem"
# key_file = "node-key.pem"

# One for each machine that is let. These figures are an example.
[[machine]]
id = {machine}
gpu_memory_gib = 48
# A workspace gets this much of the host for each of its GPUs. Leave some for the host.
cores_per_gpu = 8
memory_mib_per_gpu = 65536
# Without a launcher, the machine gives no quotes and no shells.
# launcher = ["sudo", "-n", "/usr/local/bin/sledger", "qemu"]
# Whether its workspaces can reach the internet.
internet = false
# Set this if it also serves an enclave. It then gives no shells.
trusted_execution = false
"""


def configuration(**values: str) -> str:
    return _TEMPLATE.format(**{name: tomlkit.string(value).as_string() for name, value in values.items()})
