import shutil
import ssl

import pytest
import trustme

from sledger.demo.site import new_key
from sledger.demo.workload import gpu_uuids, machine_id
from sledger.meter.config import MeterConfig
from sledger.system.config import read_toml
from tests.package.meter.installed import Installed
from tests.package.meter.scripted import scripted_custodian
from tests.support.programs import closed_port
from tests.support.sites import START


def test_init__makes_a_private_key_once_and_overwrites_nothing(sledger, tmp_path):
    def init(name):
        return sledger("meter", "init", "--config", tmp_path / name, "--machine", "sled", "--json")

    first, second = init("meter.toml"), init("other.toml")
    (tmp_path / "other.toml").write_text("mine")
    again = init("other.toml")

    assert first.json["address"] == second.json["address"]
    assert (tmp_path / "meter.key").stat().st_mode & 0o777 == 0o600
    assert read_toml(MeterConfig, tmp_path / "meter.toml").monitor is None
    assert (again.code, (tmp_path / "other.toml").read_text()) == (2, "mine")


def test_init__options__reach_the_file_with_paths_as_typed(sledger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = "--custodian https://127.0.0.1:1 --custodian https://127.0.0.1:2 --ca-file ca.pem --data d"
    options += " --monitor 127.0.0.1 --gpu GPU-A --gpu GPU-B"

    made = sledger("meter", "init", "--config", "etc/meter.toml", "--machine", "sled", *options.split())

    assert "run `sledger meter doctor`" in made.out
    config = read_toml(MeterConfig, tmp_path / "etc" / "meter.toml")
    assert (len(config.custodian), config.ca_file, config.data) == (2, tmp_path / "ca.pem", tmp_path / "d")
    assert (config.monitor, config.gpus.uuids) == (("127.0.0.1", 8712), ("gpu-a", "gpu-b"))


@pytest.mark.parametrize(
    ("option", "said"), [(("--monitor", "a b"), "monitor: write it as"), (("--ca-file", "ca"), "https://")]
)
def test_init__wrong_option__writes_nothing(sledger, tmp_path, option, said):
    result = sledger("meter", "init", "--config", tmp_path / "meter.toml", "--machine", "sled", *option)

    assert (result.code, list(tmp_path.iterdir())) == (2, [])
    assert said in result.err


def test_status__never_run__says_so_and_creates_nothing(sledger, install):
    meter = install()

    result = sledger("meter", "status", "--config", meter.config)

    assert (result.code, (meter.folder / "meter-data").exists()) == (2, False)
    assert "has never run" in result.err


def test_doctor__real_custodian_and_registry__passes_and_names_each_mismatch(sledger, site, tmp_path):
    (tmp_path / "meter.key").write_text(site.meter_keys[0].secret.hex())
    (tmp_path / "meter.key").chmod(0o600)
    with site.custodian() as (_, url):
        meter = Installed(sledger, tmp_path, "--custodian", url, machine=machine_id(0), uuids=gpu_uuids(0))
        meter.set_clock(site.now)

        def listing():
            return meter.doctor("--rpc", site.rpc)[1]["listing"]

        code, checks = meter.doctor("--rpc", site.rpc)
        assert code == 0
        assert {checks[name][:6] for name in ("key", "data", "custodian", "clock", "listing")} == {"passed"}
        assert not (tmp_path / "meter-data").exists()

        (tmp_path / "meter-2.key").write_text(new_key().secret.hex())
        meter.edit("# [next_key]", '[next_key]\nkey_file = "meter-2.key"\nfrom_hour = 2027-01-04T09:00:00Z')
        assert listing().startswith("warning: For 2027-01-04T09 the Registry lists the key")
        meter.edit(machine_id(0), machine_id(1))
        assert listing().startswith("failed: For 2026-09-27T12 the Registry lists the key")
        meter.edit(f'"{gpu_uuids(0)[-1]}",', "")
        assert listing().startswith("failed: The Registry lists 8 GPUs, and gpus.uuids has 7")
        meter.edit(machine_id(1), "stranger")
        assert listing().startswith("failed: The Registry does not list stranger")


@pytest.mark.parametrize(
    ("skew", "said"), [(1, "passed"), (-30, "warning: This clock is 30.0 s behind"), (600, "failed")]
)
def test_doctor__skew__is_judged_by_its_size(install, custodian, skew, said):
    custodian.time = START - skew

    assert install("--custodian", custodian.url).doctor()[1]["clock"].startswith(said)


def test_doctor__several_custodians__a_standby_is_fine_and_a_dead_one_is_not(install, custodian):
    with scripted_custodian() as standby:
        meter = install("--custodian", standby.url, "--custodian", custodian.url)
        standby.status = lambda: 503
        assert meter.doctor()[1]["custodian"].startswith("passed")
        standby.status = lambda: 500
        assert meter.doctor()[1]["custodian"].startswith("warning")
        custodian.refused = {START}
        assert "would refuse this hour" in meter.doctor()[1]["custodian"]


def test_doctor__everything_wrong__reports_each_and_no_password(install, monkeypatch):
    with closed_port() as port:
        meter = install("--custodian", f"http://user:hunter2@127.0.0.1:{port}")
        (meter.folder / "meter.key").chmod(0o644)
        (meter.folder / "holders.key").unlink()
        usage = shutil.disk_usage(meter.folder)._replace(free=2**20)
        monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
        code, checks = meter.doctor()

    assert code == 1
    assert {name: said.partition(":")[0] for name, said in checks.items()} == {
        "key": "warning",
        "data": "failed",
        "sources": "failed",
        "custodian": "failed",
        "clock": "skipped",
        "listing": "skipped",
    }
    assert "hunter2" not in str(checks)


@pytest.mark.parametrize(
    ("host", "trusted", "said"),
    [
        ("127.0.0.1", "issuer", "passed"),
        ("127.0.0.1", "other", "not trusted: unable to get local issuer certificate"),
        ("other.test", "issuer", "not trusted: IP address mismatch"),
        ("127.0.0.1", "nothing", "holds no certificate"),
    ],
)
def test_doctor__tls__needs_the_right_issuer_and_name(install, tmp_path, host, trusted, said):
    issuer, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    issuer.issue_cert(host).configure_cert(context)
    pems = {"issuer": issuer.cert_pem.bytes(), "other": trustme.CA().cert_pem.bytes(), "nothing": b"text"}
    (tmp_path / "ca.pem").write_bytes(pems[trusted])

    with scripted_custodian(context) as custodian:
        meter = install("--custodian", custodian.url, "--ca-file", tmp_path / "ca.pem")
        assert said in meter.doctor()[1]["custodian"]
