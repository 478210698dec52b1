import json
import shutil

import pytest

from sledger.audit import Verdict, Verifier
from tests.support.programs import closed_port
from tests.support.sites import edit_json

HOUR = "SIM-1/2026-09-27T13"


@pytest.fixture
def verify(sledger, posted_site):
    return lambda *arguments: sledger("verify", *arguments, *posted_site.options)


@pytest.fixture
def record(bundles):
    return bundles / HOUR / "SIM-0001.json"


def statuses(result):
    return {check["name"]: check["status"] for check in result.json["checks"]}


def test_verify__honest_record__prints_each_check_and_the_arithmetic(verify, record):
    result = verify(record)

    assert result.code == 0
    assert result.out.count("\n  ok ") == 11
    assert "27,360 GPU-seconds are 7.6 GPU-hours, 95% of 8 GPUs, which at $0.90 make $6.84." in result.out


def test_verify__calldata__makes_the_ledger_say_true(verify, record, posted_site):
    call = {
        "to": posted_site.contracts.domain.ledger,
        "data": verify(record, "--calldata", "--json").json["calldata"],
    }

    assert int.from_bytes(posted_site.chain.node.web3.eth.call(call)) == 1


def test_verifier__from_python__is_true_only_for_a_valid_record(posted_site, record):
    verifier = Verifier(posted_site.deployment, posted_site.rpc)
    honest = verifier.record(record)
    edit_json(record, energyWh=1)
    forged = verifier.record(str(record))

    assert (bool(honest), honest.verdict, honest.outcome) == (True, Verdict.Valid, "valid")
    assert (bool(forged), forged.verdict, forged.outcome) == (False, Verdict.WrongSigner, "invalid")


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({"version": 2}, "rules"),
        ({"hourStart": "2026-09-27T13:30:00Z"}, "rules"),
        ({"samples": 61}, "rules"),
        ({"gpuSeconds": 27_361}, "rules"),
        ({"energyWh": 10**6}, "rules"),
        ({"rateUsdcPerGpuHour": "99999999999"}, "rules"),
        ({"grossUsdc": "6840001"}, "rules"),
        ({"machineId": "nobody"}, "machine"),
        ({"site": "elsewhere"}, "machine"),
        ({"hourStart": "1970-01-01T00:00:00Z"}, "machine"),
        ({"samples": 10}, "ceiling"),
        ({"hourStart": "2030-01-01T00:00:00Z"}, "posted"),
        ({"machineId": "SIM-0005"}, "signature"),
        ({"tenantRef": "0x" + "11" * 32}, "signature"),
        ({"prevHash": "0x" + "11" * 32}, "signature"),
        ({"signature": "0x1234"}, "signature"),
        ({"custodian": "0x" + "11" * 20}, "custodian"),
    ],
)
def test_verify__changed_field__exits_1_and_names_the_check(verify, record, changes, failed):
    edit_json(record, **changes)

    result = verify(record, "--json")

    assert (result.code, result.json["valid"]) == (1, False)
    assert [name for name, status in statuses(result).items() if status == "failed"] == [failed]


@pytest.mark.parametrize(
    ("file", "change", "failed"),
    [
        ("proofs", lambda proof: proof.update(index=1), "proof"),
        ("proofs", lambda proof: proof["proof"].pop(), "proof"),
        ("proofs", lambda proof: proof["leases"][0].update(rateUsdcPerGpuHour="1"), "leases"),
        ("samples", lambda hour: hour["samples"].pop(), "samples"),
        ("samples", lambda hour: hour["samples"][3]["gpus"][0].__setitem__(0, 1), "samples"),
        ("samples", lambda hour: hour.update(ended=False), "samples"),
        ("samples", lambda hour: hour.update(signature=None), "samples"),
        ("samples", lambda hour: hour.update(contracts={}), "samples"),
    ],
)
def test_verify__changed_companion_file__exits_1(verify, record, file, change, failed):
    path = record.parent / file / record.name
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))

    result = verify(record, "--json")

    assert (result.code, statuses(result)[failed]) == (1, "failed")


def test_verify__mixed_hour_shown_as_one_line__is_caught_by_the_samples(verify, bundles):
    record = bundles / HOUR / "SIM-0002.json"
    fields = json.loads(record.read_text())
    merged = {name: fields[name] for name in ("tenantRef", "gpuSeconds", "rateUsdcPerGpuHour")}
    edit_json(record.parent / "proofs" / record.name, leases=[merged])

    assert statuses(verify(record, "--json"))["samples"] == "failed"


def test_verify__record_without_its_proof__could_not_check_until_a_source_is_given(
    verify, record, bundles, tmp_path
):
    alone = shutil.copy(record, tmp_path / "emailed.json")

    result = verify(alone, "--json")

    assert (result.code, result.json["valid"], result.json["verdict"]) == (2, None, None)
    assert verify(alone, "--bundles", bundles).code == 0


def test_verify__no_samples_and_no_earlier_hour__is_valid_and_says_what_it_skipped(verify, record, bundles):
    shutil.rmtree(record.parent / "samples")
    shutil.rmtree(bundles / "SIM-1/2026-09-27T12")

    result = verify(record, "--json")

    assert (result.code, statuses(result)["samples"], statuses(result)["link"]) == (0, "skipped", "skipped")


def test_verify__forged_copy_of_the_hour_before__does_not_count_against_the_record(verify, record, bundles):
    edit_json(bundles / "SIM-1/2026-09-27T12" / record.name, energyWh=1)

    result = verify(record, "--json")

    assert (result.code, statuses(result)["link"]) == (0, "skipped")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_verify__record_saved_on_windows__is_valid(verify, record, encoding):
    fields = json.loads(record.read_text())
    fields["signature"] = "0x" + fields["signature"][2:].upper()
    record.write_text(json.dumps(fields, indent=4, sort_keys=True), encoding=encoding, newline="\r\n")

    assert verify(record).code == 0


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (lambda text: "", "Invalid JSON"),
        (lambda text: text[:100], "Invalid JSON"),
        (lambda text: "[" * 100_000, "Invalid JSON"),
        (lambda text: " " * 2_000_000, "over the limit"),
        (lambda text: text.replace('"6840000"', "6.84"), "grossUsdc: write it as whole base units"),
        (lambda text: text.replace('"samples": 60', '"samples": true'), "samples:"),
        (
            lambda text: text.replace('"samples": 60', '"samples": 60, "paid": true'),
            "paid: there is no such field",
        ),
        (lambda text: text.replace('"samples": 60', '"samples": 1, "samples": 60'), "samples"),
        (lambda text: text.replace('"SIM-0001"', '"../../x"'), "machineId: an id is"),
        (lambda text: text.replace(":00Z", ":00"), "hourStart: write it as a time with its zone"),
    ],
)
def test_verify__malformed_record__exits_2_naming_the_file_and_field(verify, record, content, said):
    record.write_text(content(record.read_text()))

    result = verify(record)

    assert result.code == 2
    assert f"{record}: " in result.err
    assert said in result.err


def test_verify__node_down__exits_2_and_keeps_the_api_key_out(sledger, posted_site, record):
    with closed_port() as port:
        rpc = f"http://127.0.0.1:{port}/v2/secret-key"
        result = sledger("verify", record, "--deployment", posted_site.deployment, "--rpc", rpc)

    assert (result.code, result.out) == (2, "")
    assert "secret-key" not in result.err


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"chainId": 1}, "on chain 31337, not 1"),
        ({"contracts": {"Registry": "0x" + "11" * 20, "Ledger": "0x" + "22" * 20}}, "has no Registry"),
        ({"contracts": {}}, "contracts.Registry: it is missing"),
    ],
)
def test_verify__wrong_deployment__exits_2(sledger, posted_site, record, tmp_path, changes, said):
    deployment = shutil.copy(posted_site.deployment, tmp_path / "other.json")
    edit_json(deployment, **changes)

    result = sledger("verify", record, "--deployment", deployment, "--rpc", posted_site.rpc)

    assert result.code == 2
    assert said in result.err


def test_verify__source_lacks_the_samples__could_not_check(verify, record, bundles):
    shutil.rmtree(record.parent / "samples")

    assert verify("--machine", "SIM-0001", "--hour", "2026-09-27T13", "--bundles", bundles).code == 2
    assert "VALID, without the check of samples" in verify(record).out


def test_verify__genuine_record_copied_over_another__is_invalid(verify, record):
    result = verify(shutil.copy(record, record.with_name("SIM-0002.json")), "--json")

    assert (result.code, statuses(result)["path"]) == (1, "failed")


def test_verify__samples_with_a_holder_of_nothing__are_invalid(verify, record):
    path = record.parent / "samples" / record.name
    content = json.loads(path.read_text())
    for sample in content["samples"]:
        sample["holders"] = {holder: [] for holder in sample["holders"]}
    path.write_text(json.dumps(content))

    assert statuses(verify(record, "--json"))["samples"] == "failed"


def test_verify__wrong_target__exits_2_with_the_cause(verify, record, bundles):
    fetch = ("--site", "SIM-1", "--hour", "2026-09-28T13", "--bundles")
    results = {
        "it is not a record": verify(record.with_name("_hour.json")),
        "no such folder": verify(*fetch, bundles / "typo"),
        "has posted 2026-09-27T12 to 2026-09-27T14": verify(*fetch, bundles),
        "percent-encode": verify(*fetch, "http://user:hunter/2@127.0.0.1"),
    }

    assert [said for said, result in results.items() if result.code != 2 or said not in result.err] == []
    assert "hunter" not in results["percent-encode"].err
