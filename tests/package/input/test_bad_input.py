"""Absurd input, given to a process that the kernel stops if it takes much memory or CPU time."""

import json
from itertools import combinations
from pathlib import Path
from urllib.parse import quote

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from sledger.billing.agreements import Agreement, Agreements, read_agreements
from sledger.custodian.config import configuration
from sledger.demo.site import SITE
from sledger.protocol.units import HOUR, format_time
from sledger.system.config import Section, parse_toml
from tests.support.programs import BIN, finished, running

CASES = Path(__file__).with_name("cases")
START = 1_790_517_600

# Each is a file, and what is said of it.
TOML = {
    "dotted-key": ("a" + ".a" * 20_000 + " = 1\n", "line 1: a key or a value has over 8 dotted parts"),
    "quoted-key": ('\na = {"a"' + '."a"' * 200_000 + " = 1}", "line 2: a key or a value has over 8"),
    "dotted-table": ("[a" + " . a" * 200_000 + "]", "over 8 dotted parts"),
    "long-integer": ("version = " + "9" * 5000 + "\n", "line 1: a number or a key has over 80 characters"),
    "long-hex": ("version = 0x" + "f" * 500_000, "over 80 characters"),
    "huge-exponent": ((CASES / "toml-huge-exponent.toml").read_text(), "line 1: a number's exponent"),
    "tilde": ((CASES / "custodian-unknown-tilde.toml").read_text(), "it is missing; add it"),
    "large-exponent": ("version = 1e999_999_999", "exponent has over two digits"),
    "nesting": ("a = " + "[" * 30_000, "it is not valid TOML"),
    "long-list": ("rpc = [" + "1," * 520_000 + "]", "keys, values and tables"),
    "many-keys": ("".join(f"k{n} = 1\n" for n in range(30_000)), "30,000 keys in one table"),
}
UNKNOWN_HOME = "no user has the name after its ~"


def run_capped(*commands):
    """Each one's exit status and what it said. They share one process, and its limits."""
    listed = json.dumps(commands, default=str)
    ended = finished([BIN / "sledger", listed], entry="tests.support.capped:each_command")
    assert (ended.returncode, ended.stderr) == (0, "")
    return [tuple(json.loads(line)) for line in ended.stdout.splitlines()]


def assert_refused(folder, files, command):
    """`files` gives each name's content and complaint, and `command` the words that read a path."""
    for name, (content, _) in files.items():
        (folder / name).write_text(content)

    results = run_capped(*(command(folder / name) for name in files))

    for (name, (_, complaint)), (code, said) in zip(files.items(), results, strict=True):
        assert (code, f"{name}: " in said, complaint in said) == (2, True, True), said[:2000]
        assert "Traceback" not in said
        assert len(said.splitlines()) <= 11
        assert len(said) < 5000


def custodian_config(contracts):
    path = contracts.with_name(f"custodian-of-{contracts.name}")
    text = configuration("IAD-4", "deployment.json", "http://127.0.0.1:1")
    path.write_text(text.replace("contracts.toml", contracts.name))
    return path


@pytest.mark.parametrize(
    ("command", "home"),
    [
        ("contract list --config {}", 'deployment = "~no-such-user/x"'),
        ("meter status --config {}", 'deployment = "~no-such-user/x"'),
        ("node status --config {}", 'deployment = "~no-such-user/x"'),
        ("slurm show --config {}", 'holder_key_file = "~no-such-user/x"'),
        ("qemu --config {} status", 'data = "~no-such-user/x"'),
    ],
    ids=["custodian", "meter", "node", "relay", "qemu"],
)
def test_configuration__absurd__is_refused(tmp_path, command, home):
    paths = {"home": (home, UNKNOWN_HOME), "nul": (home.replace("~", "\\u0000"), "the character NUL")}

    assert_refused(tmp_path, TOML | paths, lambda path: [w.format(path) for w in command.split()])


def test_gpu_models__absurd__is_refused(tmp_path, posted_site):
    audit = "audit", SITE, "--bundles", posted_site.bundles, *posted_site.options

    assert_refused(tmp_path, TOML, lambda path: [*audit, "--models", path])


def test_contracts_file__absurd__is_refused(tmp_path):
    larger = {
        "long-list": ("rpc = [" + "1," * 600_000 + "]", "over 524,288 keys, values and tables"),
        "empty-entries": ("version = 1\n" + "[[contract]]\n" * 100_000, "contract[0].holders: it is missing"),
        "wrong-holders": ("[[contract]]\nholders = [" + "1," * 300_000 + "]", "contract[0].holders[0]"),
    }

    assert_refused(
        tmp_path, TOML | larger, lambda path: ["contract", "list", "--config", custodian_config(path)]
    )


def test_parse_toml__dots_and_long_words_in_text_or_comments__are_no_fault():
    class Notes(Section):
        notes: list[str]

    odd = "1.3.6.1.4.1.318.1.1.26 1e999 " + "a" * 200
    text = f'# it\'s {odd}\nnotes = ["\\"{odd}", \'{odd}\', """\n"{odd}"""", \'\'\'{odd}\n\'\'\']'

    assert parse_toml(Notes, text, Path("x")).notes == [f'"{odd}', odd, f'"{odd}"', f"{odd}\n"]


def test_json_file__absurd__is_refused(tmp_path):
    files = {
        "long-integer": ('{"note": ' + "9" * 500_000 + "}", "number out of range"),
        "nesting": ('{"note": ' + "[" * 500_000, "recursion limit"),
        "wrong-addresses": (
            json.dumps({"chainId": 1, "block": 0, "contracts": dict.fromkeys(range(80_000), 0)}),
            "contracts.0: write it as text",
        ),
    }
    rpc = "--rpc", "http://127.0.0.1:1"

    assert_refused(tmp_path, files, lambda path: ["site", "show", SITE, "--deployment", path, *rpc])


def test_machines_file__megabytes_of_wrong_rows__names_the_first_ten(tmp_path, posted_site):
    header = "machine_id,gpus,model,meter_key,serials\n"
    files = {
        "wrong-rows": (header + "x\n" * 3_000_000, "line 11: gpus"),
        "one-long-row": (header + "," * 30_000_000, "the next line is over 1 MiB"),
        "many-columns": (header[:-1] + ",note" * 100_000, "100,005 columns"),
        "long-cell": (f"first_hour,{header}{'9' * 100_000},a,8", "first_hour: '999"),
    }
    options = *posted_site.options, "--safe-file", tmp_path / "safe.json"

    assert_refused(tmp_path, files, lambda path: ["machine", "enrol", SITE, path, *options])


def test_allocations__megabytes_of_nothing__are_refused(tmp_path):
    empties = "{}," * 7_000_000 + "{}"
    files = {
        "lines": ("{}\n" * 7_000_000, "line 10: it is read as intervals"),
        "list": (f"[{empties}]", "line 1: it is read as intervals"),
        "listing": (
            f'{{"apiVersion": "v1", "items": [{empties}]}}',
            "line 1: the pod: metadata: it is missing",
        ),
        "inside-an-event": (f'{{"event": [{empties}]}}', "over 100,000 parts"),
        "inside-a-pod": ('{"items": [{"spec": {"containers": [' + "1," * 10**7 + "1]}}]}", "100,000 parts"),
        "after-a-listing": ('{"items": [], "metadata": ' + "[" * 10**6, "nested too deeply"),
        "wrong-rows": ("resource_id,tenant,start,end\n" + "x\n" * 10**7, "line 11: it has 1 cells"),
    }

    assert_refused(tmp_path, files, lambda path: ["allocations", "import", path, "--db", tmp_path / "db"])


def test_contracts_file__7000_successive_agreements_for_one_holder__works(tmp_path):
    entries = (
        f'[[contract]]\nname = "a{n}"\nholders = ["0x{1:064}"]\ntenant_ref = "0x{2:064}"\nrate = "{n}.50"\n'
        f"start = {format_time(START + 2 * n * HOUR)}\nend = {format_time(START + (2 * n + 2) * HOUR)}\n"
        for n in range(7000)
    )
    (path := tmp_path / "contracts.toml").write_text("version = 1\n" + "".join(entries))
    config, last = custodian_config(path), START + 13_998 * HOUR

    listed, ended = run_capped(
        ["contract", "list", "--json", "--config", config],
        ["contract", "end", "a6999", format_time(last + HOUR), "--config", config],
    )

    assert (listed[0], ended[0], len(json.loads(listed[1])["contracts"])) == (0, 0, 7000)
    agreements = read_agreements(path)
    assert [terms.rate_usdc_per_gpu_hour for terms in agreements.terms_at(last).values()] == [6_999_500_000]
    assert agreements.terms_at(last + HOUR) == {}


@given(st.lists(st.tuples(*[st.integers(1, 2)] * 3, st.integers(0, 9), st.integers(0, 4)), max_size=5))
def test_agreements__any_few__are_refused_just_when_some_pair_conflicts(drawn):
    entries = [
        Agreement(
            holders=[f"0x{holder:064}"],
            tenant_ref=f"0x{ref:064}",
            rate=rate,
            start=START + start * HOUR,
            end=START + (start + hours) * HOUR if hours else None,
        )
        for holder, ref, rate, start, hours in drawn
    ]
    conflicts = any(
        (one.holders == other.holders or (one.tenant_ref == other.tenant_ref and one.rate != other.rate))
        and (one.covers(other.start) or other.covers(one.start))
        for one, other in combinations(entries, 2)
    )

    if conflicts:
        with pytest.raises(ValidationError, match="end the earlier"):
            Agreements(version=1, contract=entries)
    else:
        assert list(Agreements(version=1, contract=entries).contract) == entries


@pytest.fixture(scope="module")
def explorer(posted_site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("explorer")
    options = "--index", folder / "index.db", "--bundles", posted_site.bundles, *posted_site.options
    finished([BIN / "sledger", "audit", SITE, *options]).check_returncode()
    # Starting takes about 100 MB of this, and each of its threads has a stack.
    cap = "sh", "-c", f'ulimit -d {450 * 1024} && ulimit -t 30 && exec "$@"', "sh"
    command = [*cap, BIN / "sledger", "explorer", *options, "--listen", "127.0.0.1:0"]
    with running(command, folder / "log") as process:
        yield process.wait_for_log(r"(http://\S+)/ ")[1]
        assert (process.stop(), "Traceback" in process.log) == (0, False), process.log


@pytest.mark.parametrize(
    "path",
    [
        *("/sites/{}", f"/sites/{SITE}?month={{}}", "/machines/SIM-0001?month={}"),
        *("/machines/SIM-0001/statement.csv?month={}", "/machines/SIM-0001/photos/{}"),
        *(
            "/records/SIM-0001/{}",
            "/records/SIM-0001/{}/proof.json",
            "/records/SIM-0001/2026-09-27T12?batch={}",
        ),
        *("/rentals/{}", "/rentals?before={}", "/receipts?before={}", "/static/{}"),
    ],
)
def test_explorer__an_absurd_address__is_the_askers_fault(explorer, path):
    times = "2026-09-01 " + "9" * 32 + "h", "2026-09-01 14:00+99:00", "0001-01-01T00:00+14:00", "9999-12"
    for value in (*times, "9" * 5000, "a" * 300, "\0", "²", "-1"):
        answer = requests.get(explorer + path.format(quote(value, safe="")), timeout=60)

        assert (answer.status_code in (400, 404), len(answer.text) < 4000) == (True, True), value[:40]


def test_explorer__a_static_file__is_served_whatever_the_headers_say(explorer):
    absurd = {"If-Modified-Since": "Mon, 01 Jan 99999999999999 00:00:00 GMT", "Range": "bytes=9-1"}

    answer = requests.get(f"{explorer}/static/style.css", headers=absurd, timeout=60)

    assert (answer.status_code, answer.headers["Content-Type"], bool(answer.text)) == (200, "text/css", True)


@pytest.mark.parametrize(
    "header",
    [
        *(b"no colon", b"\xff: \0", b"X: " + b"a" * 20_000, b"\r\n".join([b"A: b"] * 2000)),
        *(b"Content-Type: multipart/mixed; boundary=c", b"Content-Transfer-Encoding: x"),
    ],
    ids=range(6),
)
def test_explorer__a_malformed_form__asks_for_the_file_again(explorer, header):
    part = b'--b\r\nContent-Disposition: form-data; name="record"; filename="r"\r\n%b\r\n\r\n{}\r\n--b--\r\n'
    form = {"Content-Type": "multipart/form-data; boundary=b"}

    answer = requests.post(f"{explorer}/api/v1/check", data=part % header, headers=form, timeout=60)

    assert (answer.status_code, "No file came" in answer.json()["error"]) == (400, True)
