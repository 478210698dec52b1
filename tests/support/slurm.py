"""A script in place of scontrol, made-up text for it to print, and a relay that asks it."""

from contextlib import contextmanager

from sledger.holders.slurm.relay import Relay, RelayConfig, serving

# If the folder has node.next, that is what the following question about nodes gets.
_SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
echo "$*" >> calls
[ "$1 $2 $3" = "--all --details show" ] && cat "$4" || exit 1
if [ "$4" = node ] && [ -e node.next ]; then mv node.next node; fi
"""


def scontrol(folder, jobs, nodes):
    (folder / "job").write_text(jobs or "No jobs in the system\n")
    (folder / "node").write_text(nodes)
    script = folder / "scontrol"
    script.write_text(_SCRIPT)
    script.chmod(0o755)
    return str(script)


def job(gres, account="research", state="RUNNING", hosts="n1", name="train", comment="none"):
    return (
        f"JobId=7 JobName={name}\n"
        "   UserId=ada(1000) GroupId=ada(1000) MCS_label=N/A\n"
        f"   Priority=1 Nice=0 Account={account} QOS=normal\n"
        f"   JobState={state} Reason=None Dependency=(null)\n"
        f"     Nodes={hosts} CPU_IDs=0-3 Mem=1024 GRES={gres}\n"
        "   MinCPUsNode=1 MinMemoryNode=0 MinTmpDiskNode=0\n"
        f"   Comment={comment}\n\n"
    )


def node(used, name="n1", gres="gpu:h100:4(S:0-1)"):
    return f"NodeName={name} Arch=x86_64\n   Gres={gres}\n   GresDrain=N/A\n   GresUsed={used}\n\n"


@contextmanager
def running_relay(program, key_file):
    """Yields the relay, which has asked once, and its URL."""
    relay = Relay(RelayConfig(version=1, holder_key_file=key_file, scontrol=program))
    relay.refresh()
    with serving(relay, ("127.0.0.1", 0)) as port:
        yield relay, f"http://127.0.0.1:{port}"
