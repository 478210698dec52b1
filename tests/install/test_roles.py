"""Each role, installed with its own extra alone, outside the checkout and with no tool of ours on PATH."""

import json
import os
import re
import subprocess
from contextlib import ExitStack

import pytest
import requests

from sledger.cli import COMMANDS
from sledger.demo.site import SITE
from sledger.demo.workload import machine_id
from tests.package.unattended.plant import Plant
from tests.support.programs import BIN, running, wait_for
from tests.support.shared import ROOT
from tests.support.sites import simulated_site

# Imports all that these commands import when they run.
IMPORT_ALL = """
import ast, importlib, inspect, sys
from sledger.cli import COMMANDS
for command in COMMANDS[sys.argv[1]]:
    for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(command.callback)))):
        if isinstance(node, ast.ImportFrom):
            importlib.import_module(node.module)
"""


class Installed:
    def __init__(self, folder, requirement):
        self.folder = folder
        subprocess.run([BIN / "uv", "venv", "--quiet", "--python", BIN / "python", folder], check=True)
        locked = "--constraint", ROOT / "requirements-dev.txt"
        subprocess.run(
            [BIN / "uv", "pip", "install", "--quiet", "--python", folder, *locked, requirement], check=True
        )
        self.options = {"cwd": folder, "env": {"PATH": str(folder / "bin"), "HOME": str(folder)}}

    def run(self, *command):
        return subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=300, **self.options
        )

    def has(self, package):
        return any(self.folder.glob(f"lib/*/site-packages/{package}"))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """From the wheel, or with SLEDGER_INSTALL=git, from the last commit."""
    folder, made = tmp_path_factory.mktemp("installed"), {}
    source = f"git+{ROOT.as_uri()}"
    if os.environ.get("SLEDGER_INSTALL") != "git":
        subprocess.run([BIN / "uv", "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
        source = next(folder.glob("*.whl")).as_uri()

    def install(extra):
        if extra not in made:
            made[extra] = Installed(folder / extra, f"sledger[{extra}] @ {source}")
        return made[extra]

    return install


@pytest.mark.parametrize("extra", filter(None, COMMANDS))
def test_extra__holds_all_that_its_commands_import(installed, extra):
    result = installed(extra).run("python", "-c", IMPORT_ALL, extra)

    assert (result.returncode, result.stderr) == (0, "")


def test_meter_and_verifier__get_nothing_that_only_others_need(installed):
    others = {"sqlalchemy", "alembic", "jinja2", "webauthn", "eth_tester", "ape"}

    assert [name for name in others | {"web3", "aiohttp", "pymerkle"} if installed("meter").has(name)] == []
    assert [name for name in others | {"pysnmp", "prometheus_client"} if installed("verify").has(name)] == []


def test_command__extra_is_missing__gives_a_one_line_cure(installed):
    result = installed("meter").run("sledger", "demo")

    assert result.returncode == 2
    assert re.fullmatch(r"Error: \w+ is not installed. Run: pip install 'sledger\[demo]'\n", result.stderr)


def test_demo__runs_with_no_anvil(installed):
    result = installed("demo").run("sledger", "demo")

    assert (result.returncode, "inside this process" in result.stdout) == (0, True), result.stderr


def test_meter_custodian_verifier_and_explorer__carry_an_hour_between_them(installed, tmp_path):
    with (
        simulated_site(tmp_path, machines=1, hours=100) as site,
        Plant(site, tmp_path) as plant,
        ExitStack() as stack,
    ):

        def start(role, *arguments):
            command = ["sledger", role, *map(str, arguments)]
            return stack.enter_context(running(command, tmp_path / f"{role}.log", **installed(role).options))

        custodian = start("custodian", "run", *plant.custodian.options)
        plant.custodian.link.to = "http://" + custodian.wait_for_log(r"Taking samples .* on (\S+)\.")[1]
        meter = start("meter", "run", *plant.meters[0].options)
        meter.wait_for_log("INFO")
        plant.set_time(site.first_hour)
        wait_for(lambda: plant.buffered(plant.meters[0]), "a sample")
        plant.set_time(site.first_hour + 3600 + 60)
        plant.wait_for_hours(1)

        record = site.bundles / SITE / "2026-09-27T12" / f"{machine_id(0)}.json"
        verified = installed("verify").run("sledger", "verify", record, *site.options)
        assert (verified.returncode, json.loads(record.read_text())["gpuSeconds"]) == (0, 480), verified

        source = "--index", tmp_path / "index.db", "--bundles", site.bundles, *site.options
        assert installed("explorer").run("sledger", "audit", SITE, *source).returncode == 0
        url = start("explorer", *source, "--listen", "127.0.0.1:0").wait_for_log(r"(http://\S+)/ ")[1]
        for path in (f"/machines/{machine_id(0)}", "/static/style.css"):
            assert requests.get(url + path, timeout=30).status_code == 200
        assert (meter.stop(), custodian.stop()) == (0, 0)
