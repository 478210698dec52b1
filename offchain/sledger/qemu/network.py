"""A guest's way out: a network namespace of its own, whose rules no firewall reload on the host can remove.

guest -- tap "guest" -- rules -- tap0 -- slirp4netns -- the host's ordinary sockets
"""

import fcntl
import json
import os
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv4Network, collapse_addresses
from pathlib import Path
from typing import IO

from sledger.errors import UnreachableError
from sledger.qemu.config import Internet
from sledger.system.files import reporting
from sledger.system.processes import run_program

GUEST, GATEWAY = "10.0.2.15", "10.0.2.1"

_TAP, _TUN = "guest", Path("/dev/net/tun")
# From linux/if_tun.h: TUNSETIFF, and IFF_TAP | IFF_NO_PI | IFF_VNET_HDR.
_MAKE_DEVICE, _TAP_FLAGS = 0x400454CA, 0x5002

# Private, shared, loopback, link-local, benchmarking, multicast and reserved, and a cloud's host services.
_NOT_THE_INTERNET = (
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 "
    "192.0.0.0/24 192.168.0.0/16 198.18.0.0/15 224.0.0.0/3"
)
_SETTINGS = (
    "ip_forward=1 conf.all.rp_filter=0 conf.tap0.rp_filter=0 conf.tap0.proxy_arp=1 neigh.tap0.proxy_delay=0"
)
_SECONDS = 30


@contextmanager
def namespace() -> Iterator[str]:
    """The path of a new and empty one. It lasts for as long as a process is in it."""
    with subprocess.Popen(
        ["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as holder:
        assert holder.stdin
        assert holder.stdout
        # The echo shows that it has left the host's.
        if not (holder.stdin.write(b".") and holder.stdout.read(1)):
            raise UnreachableError("A network namespace cannot be made. Run the launcher as root.")
        yield f"/proc/{holder.pid}/ns/net"


@contextmanager
def tap(path: str) -> Iterator[int]:
    """The guest's end of its link, for QEMU to inherit: not every host lets QEMU's user open one."""
    with reporting(_TUN, "open"):
        device = _TUN.open("r+b", buffering=0)
    with device:
        made = fcntl.ioctl(device, _MAKE_DEVICE, struct.pack("16sH22x", b"sledger%d", _TAP_FLAGS))
        name = made.partition(b"\0")[0].decode()
        run_program(["ip", "link", "set", name, "netns", path, "name", _TAP], seconds=_SECONDS)
        yield device.fileno()


@contextmanager
def way_out(path: str, internet: Internet, log: IO[bytes]) -> Iterator[int]:
    """Yields a descriptor for QEMU to inherit. The way closes when the last copy of it does."""
    (exit_read, exit_write), (ready_read, ready_write) = os.pipe(), os.pipe()
    try:
        subprocess.Popen(
            [
                # Its sandbox unmounts everything, which would otherwise spread to the host's shared mounts.
                *("unshare", "--mount", "--propagation=private"),
                *("slirp4netns", "--configure", "--disable-host-loopback", "--disable-dns"),
                *("--enable-sandbox", "--enable-seccomp", "--netns-type=path"),
                *(f"--exit-fd={exit_read}", f"--ready-fd={ready_write}", path, "tap0"),
            ],
            stdin=subprocess.DEVNULL,
            # Its banner comes out as it exits, and would bury QEMU's last words.
            stdout=subprocess.DEVNULL,
            stderr=log,
            pass_fds=(exit_read, ready_write),
            start_new_session=True,
        )
    finally:
        os.close(exit_read)
        os.close(ready_write)
    with os.fdopen(ready_read, "rb") as ready, os.fdopen(exit_write, "wb"):
        if not ready.read(1):
            raise UnreachableError("slirp4netns did not start.")
        steps = [
            f"address add {GATEWAY} peer {GUEST} dev {_TAP}",
            f"link set {_TAP} up",
            f"rule add to {GUEST} lookup main priority 1",
            *(f"rule add to {network} prohibit priority 2" for network in forbidden(internet)),
        ]
        inside = ["nsenter", f"--net={path}"]
        run_program([*inside, "ip", "-batch", "-"], given="\n".join(steps).encode(), seconds=_SECONDS)
        run_program(
            [*inside, "sysctl", *(f"net.ipv4.{each}" for each in _SETTINGS.split())], seconds=_SECONDS
        )
        yield exit_write


def forbidden(internet: Internet) -> list[IPv4Network]:
    """With the host's own addresses, its gateways, and every network that it has a route of its own to."""
    routes = json.loads(run_program(["ip", "-4", "-json", "route", "show", "table", "all"], seconds=_SECONDS))
    hops = [hop for route in routes for hop in (route, *route.get("nexthops", ()))]
    near = {hop.get(part, "default") for hop in hops for part in ("dst", "gateway")} - {"default"}
    listed = map(IPv4Network, (*_NOT_THE_INTERNET.split(), *near))
    return list(collapse_addresses([*listed, *internet.operator_networks]))
