"""The renter's commands, against a node's own process and real guests."""

import json
import os
import random
import re
import signal
import termios
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from sledger.protocol.units import HOUR
from sledger.wire.node_api import Access
from tests.package.access.people import ask, ending, shell
from tests.package.access.stand import CORES, MEMORY_MIB, RENT, QemuLauncher
from tests.support.market import RATE
from tests.support.programs import wait_for

LOOK_AROUND = """nproc; awk '/MemTotal/ {print int($2 / 1024)}' /proc/meminfo
grep -l 0x0005 /sys/bus/pci/devices/*/device | wc -l; ls /sys/class/net; netstat -tuln | tail -n +3"""
SECRET = "the-first-renter's-secret"


@pytest.fixture(scope="module")
def stand_launcher(tmp_path_factory, image):
    with closing(QemuLauncher(tmp_path_factory.mktemp("launcher"), image)) as launcher:
        yield launcher


def stored_by(stand):
    return [path for path in (stand.folder / "node-data").rglob("*") if path.is_file()]


def newest_lease(stand):
    return stand.shop.market.lease(stand.shop.market.booking_count())


def test_rent__from_a_quote__to_a_commands_output_a_receipt_and_a_clean_next_guest(
    stand, node, renter, stranger
):
    shop, work = (
        stand.shop,
        f'{LOOK_AROUND}; echo "{SECRET}" | tee /root/note /dev/vda; sync; head -n 1 /dev/vda; read _; exit 3',
    )
    reading, writing = os.pipe()
    with (
        (stand.folder / "out").open("wb") as out,
        renter.command(*RENT, "--gpus", 2, *renter.signing, "--", work, stdin=reading, stdout=out) as rent,
    ):
        rent.follow_links_until(lambda: (stand.folder / "out").read_text().count(SECRET) == 2)
        (workspace,) = stand.launcher.workspaces()
        assert SECRET.encode() in (stand.launcher.data / workspace / "disk.qcow2").read_bytes()
        shop.metering.run_until(0, 20)
        os.write(writing, b"\n")
        assert rent.process.wait(60) == 3
        said = rent.said

    cores, memory, gpus, *links = (stand.folder / "out").read_text().splitlines()[:-2]
    assert (int(cores), gpus, links) == (2 * CORES, "2", ["lo"])
    assert 1.5 * MEMORY_MIB < int(memory) <= 2 * MEMORY_MIB
    assert re.search(
        r"Rate +\$0.7992 .*\nPrice index +none known\nMaximum +\$0.7992, .*\nExpires +2026-09-27T12", said
    )
    assert "sledger lease show 1 --wait" in said

    shop.meter(0, 25)
    receipt = json.loads(renter.run("lease", "show", 1, "--wait", "--json", *shop.site.options).stdout)
    booking = shop.market.lease(1).booking
    assert (receipt["state"], receipt["confirmedSeconds"]) == ("settled", booking.end - booking.start)
    assert 19 * 60 < receipt["confirmedSeconds"] < 21 * 60
    assert shop.market.lease(1).charged == 2 * receipt["confirmedSeconds"] * RATE // HOUR

    (visit,) = json.loads(renter.run("access", "shells", 1, "--json", *renter.wallet).stdout)["shells"]
    assert (visit["wallet"], visit["ending"]) == (renter.address, "exited")
    wait_for(lambda: not stand.launcher.workspaces(), "the workspace to go")
    kept = [stand.folder / "node.log", *stored_by(stand)]
    assert [path.name for path in kept if SECRET.encode() in path.read_bytes()] == []

    stand.wait_for_free_gpus(4)
    search = "ls -A /root /tmp; tr -d '\\0' </dev/vda | wc -c; nproc"
    after = stranger.run(*RENT, *stranger.signing, "--", search)
    assert (after.returncode, after.stdout.split()) == (0, [b"/root:", b"/tmp:", b"0", b"1"]), after.stderr
    assert newest_lease(stand).booking.gpus & booking.gpus


def test_shell__through_a_killed_node_and_a_reboot__finds_the_same_workspace(stand, renter):
    data = random.Random(1).randbytes(3_000_000)
    with stand.process() as node:
        stand.wait_for_free_gpus(4)
        stored = renter.run(
            *RENT,
            "--keep",
            *renter.signing,
            "--",
            "cat >/root/data; echo kept >/dev/vda; echo oops >&2",
            given=data,
        )
        number = newest_lease(stand).booking.id
        again = "shell", number, "--wallet", renter.address
        (key_file,) = renter.settings.rglob(f"{number}.key")
        with shell(stand, renter.sign_in(number, key_file.read_text().strip())) as socket:
            ask(socket, "sync")
            node.popen.kill()
    assert (stored.returncode, "oops\n" in stored.stderr, key_file.stat().st_mode & 0o777) == (0, True, 0o600)
    assert not any(key_file.read_bytes().strip() in path.read_bytes() for path in stored_by(stand))

    with stand.process() as node:
        stand.wait_for_state(number, "ready")
        assert renter.run(*again, "--", "cat", "/root/data").stdout == data
        assert "connection to the workspace was lost" in renter.run(*again, given=b"reboot -f\n").stderr
        node.wait_for_log("Started the workspace")
        assert renter.run(*again, "--", "head -n 1 /dev/vda").stdout == b"kept\n"
        visits = json.loads(renter.run("access", "shells", number, "--json", *stand.as_operator).stdout)[
            "shells"
        ]
        assert (visits[-2]["ending"], visits[-2]["closedAt"]) == ("node stopped", None)

    renter.party.end_lease(number)
    with stand.process():
        wait_for(lambda: not stand.launcher.workspaces(), "the workspace to go")


def test_rent__on_a_terminal__asks_first_follows_its_size_and_passes_ctrl_c_on(stand, node, renter):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (30, 100))
    os.set_blocking(ours, False)
    modes, screen = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        def look():
            with suppress(BlockingIOError):
                screen.extend(os.read(ours, 4096))
            return text in screen

        return look

    with renter.command(*RENT[:-1], *renter.signing, stdin=theirs, stdout=theirs) as rent:
        rent.follow_links_until(lambda: "Take it?" in rent.said)
        os.write(ours, b"y\n")
        rent.follow_links_until(shows(b"# "))
        os.write(ours, b"stty size\r")
        rent.follow_links_until(shows(b"30 100"))
        termios.tcsetwinsize(ours, (40, 120))
        rent.process.send_signal(signal.SIGWINCH)
        os.write(
            ours, b"until stty size | grep 120; do sleep 1; done; sh -c 'echo sleep''ing; exec sleep 1000'\r"
        )
        rent.follow_links_until(shows(b"sleeping"))
        os.write(ours, b"\x03")
        rent.follow_links_until(lambda: shows(b"# ")() and b"# " in screen.rpartition(b"sleeping")[2])
        os.write(ours, b"exit 0\r")
        assert rent.process.wait(60) == 0

    assert b"40 120" in screen
    assert termios.tcgetattr(theirs) == modes
    assert newest_lease(stand).booking.end <= stand.shop.node.time()


def test_rent__guest_fails_its_gpu_check__is_never_ready_and_refunds_everything(stand, node, renter, sledger):
    result = renter.run("rent", "--image", "driverless", "--for", "30m", "--yes", *renter.signing)

    lease = newest_lease(stand)
    assert (result.returncode, lease.state, lease.charged, lease.booking.locked) == (2, "cancelled", 0, 0)
    assert "failed its checks" in result.stderr
    assert str(stand.folder) not in result.stderr
    node.wait_for_log("did not come up")
    status = sledger("node", "status", "--config", stand.config)
    assert (status.code, "nvidia-smi: not found" in status.out) == (1, True)


def test_rent__hung_up_on_again_and_again_before_readiness__cancels_the_lease(stand, node, renter):
    with renter.command(*RENT, *renter.signing) as rent:
        rent.follow_links_until(stand.launcher.workspaces)
        for _ in range(20):
            rent.process.send_signal(signal.SIGHUP)
            rent.process.poll(0.005)
        assert rent.process.wait(60) == 2

    assert newest_lease(stand).state == "cancelled"
    stand.wait_for_free_gpus(4)
    assert "ERROR" not in node.log


def test_revoke__live_shell_in_a_guest__ends_within_a_second_with_all_that_it_started(stand, node, renter):
    renter.add_passkey()
    number, service_key = renter.lease()
    (qemu,) = (path.read_text().split()[0] for path in stand.launcher.data.glob("*/pid"))
    with shell(stand, renter.sign_in(number, service_key)) as socket:
        assert ask(socket, "hostname") == "workspace"
        pid = ask(socket, "sleep 1000 & echo $!")
        socket.send(b"wait\n")
        started = time.monotonic()
        stand.client.ask(Access, "DELETE", f"/v1/bookings/{number}/access", by=renter.key)
        assert (ending(socket), time.monotonic() - started < 1) == ("revoked", True)

    with shell(stand, renter.sign_in(number, stand.open_access(number))) as socket:
        assert ask(socket, f"test -e /proc/{pid}/exe || echo gone") == "gone"
        stand.revoke(number)
        assert ending(socket) == "revoked"
    wait_for(lambda: not stand.launcher.workspaces(), "the workspace to go")
    assert not Path(f"/proc/{qemu}/exe").exists()
    assert not stand.shop.market.has_time_left(number)
