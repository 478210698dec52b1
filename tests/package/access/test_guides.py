"""The commands of the pages for providers and renters."""

import json
import re
import shlex
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from sledger.demo.workload import MODEL
from tests.package.access.stand import QemuLauncher
from tests.support.docs import code_block
from tests.support.guides import follow, in_this_process
from tests.support.market import FIRST, RATE
from tests.support.programs import BIN, running, wait_for


@pytest.fixture
def at_the_stand(stand, monkeypatch):
    monkeypatch.chdir(stand.folder)
    settings = {
        "DEPLOYMENT": "deployment.json",
        "RPC": stand.shop.site.rpc,
        "PASSWORD_FILE": "password.txt",
        "NODE": stand.url,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"SLEDGER_{name}", value)
    stand.launcher.configure(images=["pytorch:2.5"])


def typed_by(person):
    def run(line):
        ended = person.run("-c", line, program="bash")
        return ended.returncode, ended.stdout, ended.stderr

    return run


def forked_for(person):
    """The same, without the imports of each command. It knows only `< FILE` of the shell."""

    def run(line):
        command, _, file = line.partition(" < ")
        given = Path(file).read_bytes() if file else b""
        ended = person.run(*shlex.split(command, comments=True)[1:], given=given)
        return ended.returncode, ended.stdout, ended.stderr

    return run


def test_guide__launchers__runs(image, tmp_path, renter, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(QemuLauncher(tmp_path, image)):
        files = code_block("launchers.md", "make-trial-image").partition("\n")[2]
        assert typed_by(renter)(files.replace("/srv/trial", str(image)))[0] == 0

        follow("launchers.md", typed_by(renter), {}, prints={" stop ": ""})


def test_guide__renters__runs(stand, at_the_stand, renter, stranger):
    shop = stand.shop
    names = {"0xRENTER": renter.address, "0xCOLLEAGUE": stranger.address, "colleague.json": "stranger.json"}
    names |= {"--for 20m": "--for 20m --yes", "--for 30m": "--for 30m --yes"}
    names |= {"https://gpus.example.com": stand.url, "NVIDIA L40S": MODEL}
    Path("data.tar").write_bytes(bytes(10240))
    mint = shop.token.functions.mint(renter.address, 40 * 10**6)

    def start_the_term():
        shop.site.advance_to(shop.market.rental(3).booking.start)
        stand.wait_for_state(3, "ready")

    before = {
        "lease show": lambda: shop.meter(0, 1),
        "open 3 --image": lambda: renter.party.deposit(RATE) or renter.party.book(FIRST, 1, 1, RATE),
        "shell 3 --wallet 0xRENTER": start_the_term,
        "deposit 40": lambda: shop.site.chain.send(mint, renter.key),
    }
    with stand.process():
        stand.wait_for_free_gpus(4)

        prints = {"colleague.json": "addedAt", "--service-key-file": "To sign in, open"}
        follow("renters.md", forked_for(renter), names, before, prints=prints)

    assert (shop.market.lease(2).duration, shop.market.rental(3).ending) == (9000, "cancelled")


def test_guide__providers__runs(stand, at_the_stand, sledger, tmp_path):
    shop = stand.shop
    number, config = shop.lease(600), tmp_path / "node.toml"
    shop.signing("provider")
    names = {"https://gpus.example.com": stand.url, "node.toml": config, "operator.json": "provider.json"}
    names |= {
        "admin-token.txt": tmp_path / "admin-token.txt",
        "7.key": tmp_path / "7.key",
        " 7 ": f" {number} ",
        "7          0xRENTER": f"{number} {shop.renter.address}",
    }
    names |= {"0xRENTER": shop.renter.address, "NVIDIA L40S": MODEL}

    def edit_and_fund():
        for role in ("keeper", "agent"):
            address = "0x" + json.loads((tmp_path / f"{role}.json").read_text())["address"]
            shop.site.chain.fund(address)
        names["0xAGENT"] = address
        text = re.sub(
            "# launcher = .*", f"launcher = {json.dumps(stand.launcher.command)}", config.read_text()
        )
        text = re.sub("(?m)^kubo = .*", f'bundles = "{shop.site.bundles}"', text).replace(":8751", ":0")
        text = text.replace("# requests_per_second = 20", "requests_per_second = 1000")
        config.write_text(text.replace("cores_per_gpu = 8", "cores_per_gpu = 1").replace("65536", "192"))

    def serve():
        node = stack.enter_context(
            running([BIN / "sledger", "node", "run", "--config", config], tmp_path / "log")
        )
        node.wait_for_log("Serving")
        wait_for(stand.offers, "its launcher")
        opening = "access", "open", number, "--image", "pytorch:2.5", "--out", tmp_path / "first.key"
        assert sledger(*opening, "--token-file", tmp_path / "admin-token.txt").code == 0
        stand.wait_for_state(number, "ready")

    with ExitStack() as stack:
        follow(
            "providers.md",
            in_this_process(sledger),
            names,
            {"bond agent": edit_and_fund, "access list": serve},
            prints={"node run": "", "bond vouch": "Nothing to do"},
        )
        wait_for(lambda: not shop.market.has_time_left(number), "the revoked lease to end")
