import os
import re
import shlex
import subprocess
import sys

import click
import pytest

from sledger.chain.signers import open_keystore
from sledger.cli import SECTIONS
from sledger.cli import sledger as root
from tests.support.devices import serve_folder, snmp_agent
from tests.support.docs import PAGES, code_block
from tests.support.programs import closed_port
from tests.support.shared import shared


def commands(command=root, path=()):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*path, name))


def unknown_words(line):
    """The subcommands and flags of an example that the real command lacks."""
    command, words = root, shlex.split(line, comments=True)[1:]
    while words and isinstance(command, click.Group) and not words[0].startswith("-"):
        if words[0] not in command.commands:
            return words[:1]
        command = command.commands[words.pop(0)]
    flags = {flag for parameter in command.params for flag in parameter.opts} | {"--help", "--"}
    return [word for word in words if word.startswith("--") and word not in flags]


@pytest.mark.parametrize("path", [path for path, _ in commands()], ids=" ".join)
def test_help__every_command__has_an_example_of_its_own_flags(sledger, path):
    result = sledger(*path, "--help")

    examples = re.findall(r"^ +(sledger .*)", result.out.partition("Example:")[2], re.MULTILINE)
    assert result.code == 0
    assert examples
    assert [word for line in examples for word in unknown_words(line)] == []


def test_help__every_option__says_what_it_is():
    options = [(path, each) for path, command in commands() for each in command.params]

    assert [
        (*path, each.name) for path, each in options if isinstance(each, click.Option) and not each.help
    ] == []


def test_help__the_summaries_at_the_top__are_the_commands_own(sledger):
    listed = {name: summary for section in SECTIONS.values() for name, (_, summary) in section.items()}
    shown = " ".join(sledger("--help").out.split())

    assert listed == {name: command.get_short_help_str(200) for name, command in root.commands.items()}
    assert [name for name, summary in listed.items() if f"{name} {summary}" not in shown] == []


def modules_loaded_by(*arguments, **variables):
    script = (
        "import atexit, sys, sledger.cli; atexit.register(lambda: print(*sys.modules)); sledger.cli.main()"
    )
    command = [sys.executable, "-c", script, *arguments]
    return set(
        subprocess.check_output(command, text=True, env=os.environ | variables).splitlines()[-1].split()
    )


def test_help_and_completion__at_the_top__load_no_command():
    completing = {"_SLEDGER_COMPLETE": "bash_complete", "COMP_WORDS": "sledger ", "COMP_CWORD": "1"}

    for loaded in (modules_loaded_by("--help"), modules_loaded_by(**completing)):
        assert {name for name in loaded if name.startswith("sledger.")} == {
            "sledger.cli",
            "sledger.cli.output",
            "sledger.errors",
        }


@pytest.mark.parametrize("command", ["meter run", "qemu start"])
def test_command__of_a_small_host__loads_nothing_heavy(command):
    heavy = {"web3", "eth_account", "sqlalchemy", "aiohttp", "sledger.meter.doctor"}

    assert modules_loaded_by(*command.split(), "--help") & heavy == set()


def test_option__of_one_value_given_twice__is_refused_by_every_command(sledger):
    tried = {
        (*path, flag): sledger(*path, flag, "1", f"{flag}=2")
        for path, command in commands()
        for option in command.params
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag)
        for flag in option.opts
    }

    assert ("settlement", "set-terms", "--owner") in tried
    for (*path, flag), result in tried.items():
        assert (result.code, result.out) == (2, "")
        assert result.err.startswith(f"Usage: sledger {' '.join(path)} ")
        assert f"{flag} takes one value, and was given 2 times" in result.err


def test_option__repeatable_or_a_flag_or_also_in_the_environment__is_not_refused(
    sledger, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLEDGER_DEPLOYMENT", "other.json")
    options = "--config", tmp_path / "meter.toml", "--machine", "M", "--deployment", "deployment.json"

    result = sledger("meter", "init", *options, "--gpu", "GPU-a", "--gpu", "GPU-b", "--json", "--json")

    assert (result.code, result.err) == (0, "")


def test_option__twice_in_a_command_for_the_workspace__is_passed_on(sledger):
    assert "Give the provider's --node" in sledger("shell", 7, "--", "x", "--wallet", 1, "--wallet", 2).err


def test_command__its_reader_has_gone__exits_2_and_not_as_a_failed_check():
    reading, writing = os.pipe()
    os.close(reading)

    assert subprocess.run(["sledger", "completion", "bash"], stdout=writing, check=False).returncode == 2


def test_listen__a_bare_number__is_not_taken_for_every_address(sledger, tmp_path):
    sledger("allocations", "configure", "--db", tmp_path / "db")

    assert "HOST:PORT" in sledger("allocations", "serve", "--db", tmp_path / "db", "--listen", "8740").err


def test_completion__in_bash__offers_commands_and_flags():
    script = """
        source <(sledger completion bash)
        for line in "sledger custod" "sledger rent --mem"; do
          COMP_WORDS=($line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMPREPLY=()
          _sledger_completion sledger; echo "${COMPREPLY[@]}"
        done"""

    assert subprocess.check_output(["bash", "-c", script], text=True).split() == ["custodian", "--memory"]


def test_docs__every_command_shown__exists_with_those_flags():
    text = "".join(page.read_text() for page in PAGES.values()).replace("\\\n", "")
    lines = re.findall(r"(?:^ *(?:\$ )?|`)(sledger [^`\n]*)", text, re.MULTILINE)

    assert len(lines) > 30
    assert {line: unknown_words(line) for line in lines if unknown_words(line)} == {}


def test_docs__python_example__verifies_a_record(posted_site, monkeypatch, capsys):
    monkeypatch.chdir(posted_site.deployment.parent)
    code = code_block("verifying.md", "import Verifier").replace("http://127.0.0.1:8545", posted_site.rpc)

    exec(code.replace("IAD-4", "SIM-1").replace("CR-IAD4-07-04", "SIM-0001"))

    assert capsys.readouterr().out.startswith("valid 27,360 GPU-seconds")


@pytest.mark.real_keystores
def test_keygen__keystore__is_private_opens_and_is_never_overwritten(sledger, tmp_path):
    (tmp_path / "password.txt").write_text("pass word\r\n")
    command = (
        "keygen",
        "keystore",
        tmp_path / "key.json",
        "--password-file",
        tmp_path / "password.txt",
        "--json",
    )

    address, again = sledger(*command).json["address"], sledger(*command)

    assert (again.code, (tmp_path / "key.json").stat().st_mode & 0o777) == (2, 0o600)
    assert open_keystore(tmp_path / "key.json", "pass word").address == address


def test_probe_dcgm__prints_readings_and_null_for_those_unavailable(sledger):
    with serve_folder(shared("devices/dcgm")) as url:
        (l4,) = sledger("probe", "dcgm", f"{url}/l4-driver580-no-xid-series.prom", "--json").json["gpus"]
        (vgpu,) = sledger("probe", "dcgm", f"{url}/vgpu-a100-no-power.prom", "--json").json["gpus"]
        table = sledger("probe", "dcgm", f"{url}/h100-8gpu-k8s-one-pod.prom").out

    assert l4.items() >= {"watts": 16.365, "activity": 0, "celsius": 31, "healthy": True}.items()
    assert (vgpu["watts"], vgpu["healthy"]) == (None, None)
    assert "113.611" in table


def test_probe_pdu__prints_watts_or_null(sledger):
    with snmp_agent(shared("devices/pdu")) as address:
        results = [
            sledger("probe", "pdu", address, "--outlet", 1, "--community", community, "--json")
            for community in ("eaton-epdu-ma-24", "sentry4-cord-only")
        ]

    assert [(result.code, result.json) for result in results] == [(0, {"watts": 80}), (0, {"watts": None})]


def test_probe__unreachable_or_wrong__exits_2(sledger):
    with closed_port() as port:
        assert sledger("probe", "dcgm", f"http://127.0.0.1:{port}").code == 2
        assert (
            "vendor: write one of"
            in sledger("probe", "pdu", f"127.0.0.1:{port}", "--outlet", 1, "--vendor", "x").err
        )


def test_option__missing_in_a_rehearsal_or_left_empty_by_the_shell__says_so(sledger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert sledger("site", "show", "IAD-4").err.endswith("Give it, or set SLEDGER_DEPLOYMENT.\n")
    for name in ("activate", "deployment.json"):
        (tmp_path / name).touch()

    assert "source ./activate" in sledger("site", "show", "IAD-4").err
    assert "'--key': its value is missing" in sledger("site", "add", "IAD-4", "--key", "--json").err
