"""The guest's network. The launcher runs in a namespace whose only links lead to others made here."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from tests.package.access.stand import QemuLauncher
from tests.support.programs import running, wait_for

NAME = "1-0123456789ab"
INTERNET = "203.0.113.80"
# The first three are the host's own, and the rest are those of its neighbour.
FORBIDDEN = {
    "the host's loopback, by slirp's alias": "10.0.2.2",
    "the host": "198.51.100.2",
    "the host's address on no link": "192.0.2.1",
    "its gateway": "198.51.100.1",
    "a public address on its link": "198.51.100.3",
    "a public network that it has a route to": "192.0.2.65",
    "a public network that the operator listed": "192.0.2.129",
    "10/8": "10.77.0.1",
    "172.16/12": "172.31.77.1",
    "192.168/16": "192.168.77.1",
    "shared": "100.64.77.1",
    "link-local": "169.254.77.1",
}
ANSWERING = """
import select, socket
tcp, udp = socket.create_server(("", 8000)), socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("", 53))
print("listening", flush=True)
while True:
    for ready in select.select([tcp, udp], [], [])[0]:
        if ready is udp:
            print("datagram", udp.recv(999), flush=True)
        else:
            with tcp.accept()[0] as caller:
                caller.sendall(b"reached\\n")
"""


def inside(namespace):
    return ["nsenter", f"--net=/run/netns/{namespace}"]


def ip(namespace, *steps):
    subprocess.run([*inside(namespace), "ip", "-batch", "-"], input="\n".join(steps), text=True, check=True)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, image):
    """The host's namespace, and the server in its neighbour's."""
    folder, (host, world) = (
        tmp_path_factory.mktemp("hosts"),
        (f"sledger-{os.getpid()}-{n}" for n in ("host", "world")),
    )
    with ExitStack() as stack:
        for namespace in (host, world):
            subprocess.run(["ip", "netns", "add", namespace], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", namespace], check=True)
            server = stack.enter_context(
                running([*inside(namespace), sys.executable, "-c", ANSWERING], folder / namespace)
            )
            server.wait_for_log("listening")
        ip(
            host,
            f"link add uplink type veth peer name downlink netns {world}",
            *("link set lo up", "link set uplink up"),
            *("address add 198.51.100.2/24 dev uplink", "address add 192.0.2.1/32 dev lo"),
            *("route add default via 198.51.100.1", "route add 192.0.2.64/26 via 198.51.100.1"),
        )
        ip(
            world,
            *("link set lo up", "link set downlink up", "route add 198.51.100.2 dev downlink"),
            *(
                f"address add {address}/32 dev downlink"
                for address in (INTERNET, *list(FORBIDDEN.values())[3:])
            ),
        )
        yield host, server


@pytest.fixture
def launcher(tmp_path, image, hosts):
    internet = {"operator_networks": ["192.0.2.128/26"], "dns": INTERNET}
    with closing(QemuLauncher(tmp_path, image, inside(hosts[0]), internet=internet)) as launcher:
        yield launcher


def reached_from_the_guest(launcher, addresses):
    script = "".join(
        f"nc -w 10 {address} 8000 </dev/null | sed s/reached/{address}/ &\n" for address in addresses
    )
    result = launcher.run("shell", NAME, given=script + "wait")
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


def test_hosts__all_answer_the_host_itself(hosts):
    call = (
        "import socket, sys; print(*(socket.create_connection((a, 8000), 9).recv(7) for a in sys.argv[1:]))"
    )
    addresses = INTERNET, "127.0.0.1", *list(FORBIDDEN.values())[1:]

    answers = subprocess.check_output([*inside(hosts[0]), sys.executable, "-c", call, *addresses])

    assert answers.count(b"reached") == len(addresses)


def test_guest__internet_not_allowed__reaches_nothing(launcher):
    assert launcher.start(NAME).returncode == 0

    assert reached_from_the_guest(launcher, [INTERNET, *FORBIDDEN.values()]) == set()
    assert launcher.run("shell", NAME, given="ls /sys/class/net").stdout == "lo\n"


def test_guest__internet_allowed__reaches_it_and_nothing_of_the_operators(launcher, hosts):
    started = launcher.start(NAME, internet=True)
    assert started.returncode == 0, started.stderr
    everything = INTERNET, *FORBIDDEN.values()

    assert reached_from_the_guest(launcher, everything) == {INTERNET}

    lookups = "timeout 2 nslookup forbidden.test 10.77.0.1; timeout 2 nslookup allowed.test"
    launcher.run("shell", NAME, given=lookups)
    assert ("allowed" in hosts[1].log, "forbidden" in hosts[1].log) == (True, False)

    launcher.run(
        "shell", NAME, given="ip route replace default via 10.0.2.2; ip address add 10.0.2.100/24 dev eth0"
    )
    assert reached_from_the_guest(launcher, everything) <= {INTERNET}


def test_guest__stopped__leaves_no_process_behind(launcher, hosts):
    def processes():
        return set(subprocess.check_output(["ip", "netns", "pids", hosts[0]]).split())

    before = processes()
    launcher.start(NAME, internet=True)
    assert processes() - before

    launcher.run("stop", NAME)

    assert wait_for(lambda: processes() <= before, "its helpers to exit")
