"""The QEMU launcher by itself. Passthrough is tested on a made-up sysfs, and on no hardware."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from sledger.qemu import vfio
from sledger.qemu.command import qemu_command
from sledger.qemu.config import QemuConfig
from sledger.system.config import read_toml
from sledger.wire.launcher import Specification
from tests.package.access.stand import QemuLauncher

NAME, GPU, AUDIO = "1-0123456789ab", "0000:41:00.0", "0000:41:00.1"


@pytest.fixture
def launcher(tmp_path, image):
    with closing(QemuLauncher(tmp_path, image)) as launcher:
        yield launcher


@pytest.fixture
def bus(tmp_path, monkeypatch):
    """A GPU, its audio and their bridge, in one IOMMU group."""
    devices, group = tmp_path / "devices", tmp_path / "iommu_groups" / "99999"
    (group / "devices").mkdir(parents=True)
    for address, kind in {GPU: "0x030200", AUDIO: "0x040300", "0000:40:01.1": "0x060400"}.items():
        (device := devices / address).mkdir(parents=True)
        (device / "class").write_text(kind)
        (device / "reset").touch()
        (device / "driver").symlink_to("../../vfio-pci")
        (device / "iommu_group").symlink_to(group)
        (group / "devices" / address).symlink_to(device)
    monkeypatch.setattr(vfio, "DEVICES", devices)
    return devices


def test_start__runs_qemu_without_root_or_network_and_keeps_its_gpus_from_others(launcher):
    first, again = launcher.start(NAME, gpus=[1, 3]), launcher.start(NAME, gpus=[1, 3])
    other = launcher.start("2-0123456789ab", gpus=[3])

    process = Path("/proc", (launcher.data / NAME / "pid").read_text().split()[0])
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    assert (json.loads(first.stdout)["gpus"], again.stdout) == (2, first.stdout)
    assert [status[field].split()[-1] for field in ("Uid", "NoNewPrivs", "Seccomp")] == ["70001", "1", "2"]
    assert not (process / "ns/net").samefile("/proc/self/ns/net")
    assert (other.returncode, "Only the GPUs [0, 2] are free" in other.stderr) == (2, True)

    launcher.run("shell", NAME, given="killall sshd")
    with ExitStack() as stack:
        shells = []
        for _ in range(2):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            shells.append(
                stack.enter_context(
                    subprocess.Popen([*launcher.command, "shell", NAME], start_new_session=True, **pipes)
                )
            )
            shells[-1].stdin.write(b"echo back\n")
            assert shells[-1].stdout.readline() == b"back\n"
        os.killpg(shells[0].pid, signal.SIGTERM)
        shells[0].wait()
        assert shells[1].communicate(b"echo still", timeout=60)[0] == b"still\n"
    assert [launcher.run("stop", NAME).returncode for _ in range(2)] == [0, 0]
    assert (launcher.workspaces(), launcher.run("shell", NAME).returncode) == ([], 255)


def test_start__guest_gets_less_than_was_specified__prints_what_it_has(launcher):
    launcher.configure(arguments=["-m", "128M"])

    assert 64 < json.loads(launcher.start(NAME).stdout)["memoryMib"] <= 128


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("../1-0123456789ab", {}, "give a name"),
        (NAME, {"image": "../../etc"}, "There is no image"),
        (NAME, {"internet": True}, "Add [internet]"),
        (NAME, {"cores": "1,maxcpus=9"}, "cores"),
    ],
)
def test_start__what_the_file_does_not_allow__is_refused(launcher, name, change, words):
    result = launcher.start(name, **change)

    assert (result.returncode, words in result.stderr, launcher.workspaces()) == (2, True, [])


def test_start__guest_talks_at_length_and_never_answers__fails_with_its_last_words(launcher):
    talker = launcher.settings["image"]["busybox"] | {"append": "loglevel=7 rdinit=/nothing"}
    launcher.configure(image={"busybox": talker})

    result = launcher.start(NAME)

    assert (result.returncode, "Kernel Offset" in result.stderr) == (2, True), result.stderr


def test_status__through_sudo_with_a_file_that_others_can_change__is_refused(launcher, monkeypatch):
    monkeypatch.setenv("SUDO_UID", "1000")
    assert launcher.run("status").returncode == 0
    launcher.config.parent.chmod(0o775)

    assert "users other than root can change it" in launcher.run("status").stderr


def test_stop__number_now_of_another_process__leaves_that_alone(launcher):
    (launcher.data / NAME).mkdir(parents=True)
    (launcher.data / NAME / "pid").write_text(f"{os.getpid()} 1 another-boot")

    assert (launcher.run("stop", NAME).returncode, launcher.workspaces()) == (0, [])


@pytest.mark.parametrize(
    ("board", "lacking", "words"),
    [
        ([GPU], None, f"shares its IOMMU group with {AUDIO}"),
        (["0000:99:00.0"], None, "not on the PCI bus"),
        ([GPU, AUDIO], "driver", "not bound to vfio-pci"),
        ([GPU, AUDIO], "iommu_group", "in no IOMMU group"),
        ([GPU, AUDIO], "reset", "cannot be reset"),
    ],
)
def test_board__that_cannot_be_given_alone_and_clean__is_not_usable(bus, board, lacking, words):
    assert vfio.obstacle([GPU, AUDIO]) is None
    if lacking:
        (bus / GPU / lacking).unlink()

    assert words in vfio.obstacle(board)


def test_passthrough__its_options_are_ones_that_qemu_takes_as_far_as_opening_the_device(launcher):
    absent = "ffff:41:00.0"
    launcher.configure(simulated_gpus=0, gpus=[[absent, "ffff:41:00.1"]])
    command = qemu_command(
        read_toml(QemuConfig, launcher.config),
        NAME,
        Specification(1, "busybox", (0,), 1, 128, False),
        "",
        0,
        0,
        None,
    )
    first = command.index("pcie-root-port,id=gpu0,chassis=1") - 1
    devices = command[first : first + 6]

    ended = subprocess.run(
        ["qemu-system-x86_64", "-M", "q35", "-nodefaults", "-display", "none", *devices],
        capture_output=True,
        text=True,
        timeout=60,
    )

    assert f"{absent}: no such host device" in ended.stderr
    assert (command[0], json.loads(launcher.run("status").stdout)["gpus"]) == ("prlimit", [])
