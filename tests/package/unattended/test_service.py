import re
import signal

import pytest
import requests
import trustme
from prometheus_client.parser import text_string_to_metric_families

from sledger.billing.agreements import amend_agreement
from sledger.demo.site import SITE
from sledger.protocol.fields import pack_id
from tests.package.unattended.launcher import MARK
from tests.package.unattended.plant import Plant
from tests.support.link import link
from tests.support.programs import BIN, closed_port, finished, wait_for
from tests.support.sites import write_keystore


@pytest.fixture
def plant(site, tmp_path):
    with Plant(site, tmp_path, drain_seconds=0) as plant:
        yield plant


def meter_an_hour(plant, hour):
    plant.meter_minutes(hour, [0, 1, 58, 59])
    plant.set_time(plant.site.hour_start(hour + 1) - 20)


def finish(plant, hour):
    plant.set_time(plant.site.hour_start(hour + 1))
    plant.wait_for_hours(hour + 1)


def ask(custodian, path):
    return requests.get(f"http://127.0.0.1:{custodian.port('monitoring')}/{path}", timeout=30)


def metric(custodian, name):
    samples = (
        sample
        for family in text_string_to_metric_families(ask(custodian, "metrics").text)
        for sample in family.samples
    )
    return sum(sample.value for sample in samples if sample.name == f"sledger_custodian_{name}")


def test_run__out_of_gas__is_unhealthy_until_funded_and_stops_cleanly(plant, site):
    custodian, key = plant.custodian, site.keys[0].address
    site.chain.node.web3.manager.request_blocking("anvil_setBalance", [key, "0x0"])
    plant.start()
    meter_an_hour(plant, 0)
    plant.set_time(site.hour_start(1))
    custodian.wait_for("failed")

    assert ask(custodian, "health").status_code == 503
    assert f"{key} cannot pay for gas" in ask(custodian, "health").json()["problems"][0]
    assert [metric(custodian, name) for name in ("leader", "failing", "posts_affordable")] == [1, 1, 0]
    site.chain.fund(key)
    custodian.wait_for("posted")
    wait_for(lambda: ask(custodian, "health").json() == {"healthy": True, "problems": []}, "health")
    assert metric(custodian, "next_hour_timestamp_seconds") == site.hour_start(1)
    assert metric(custodian, "samples_total") >= 8
    assert (custodian.stop(), custodian.log[-1]["event"]) == (0, "stopped")


@pytest.mark.parametrize("state", ["down", "stalled"])
def test_run__first_node_fails__posts_through_the_second_and_logs_no_api_key(plant, site, state):
    plant.custodian.configure(rpc=[f"{plant.rpc.url}/?key=hunter2", site.rpc], rpc_seconds=1)
    plant.start()
    meter_an_hour(plant, 0)
    plant.rpc.state = state

    finish(plant, 0)

    assert plant.verified()[0]
    assert "hunter2" not in str(plant.custodian.log)


def test_run__no_node_answers__still_takes_samples(plant):
    plant.start()
    wait_for(lambda: plant.meters[0].events("receipt"), "a receipt")
    plant.rpc.state = "down"

    meter_an_hour(plant, 0)

    wait_for(lambda: metric(plant.custodian, "samples_total") == 8, "the samples")


def test_run__key_added_and_named__is_taken_up_with_no_restart(plant, site):
    plant.start()
    meter_an_hour(plant, 0)
    plant.add_key(site.keys[1])
    name = site.contracts.registry.functions.nameKey(pack_id(SITE), site.keys[1].address)
    site.chain.send(name, site.governance)

    wait_for(lambda: site.contracts.registry.site(SITE).key == site.keys[1].address, "the new key")
    finish(plant, 0)

    assert plant.ledger.hour(SITE, site.first_hour).key == site.keys[1].address
    assert len(plant.custodian.events("started")) == 1


def test_run__tls__takes_samples_from_meters_that_trust_its_issuer(plant, tmp_path):
    issuer = trustme.CA()
    issuer.cert_pem.write_to_path(tmp_path / "ca.pem")
    issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    plant.custodian.configure(tls={"certificate": "../server.pem", "key_file": "../server.pem"})
    trusting, doubting = plant.meters
    trusting.configure(ca_file="../ca.pem")
    for meter in plant.meters:
        meter.configure(custodian=plant.custodian.link.url.replace("http:", "https:"))
    plant.start()

    plant.meter_minutes(0, [0])

    wait_for(lambda: 1 in [line["count"] for line in trusting.events("receipt")], "a receipt")
    wait_for(lambda: "not trusted" in doubting.last_messages(), "a complaint")
    assert doubting.events("receipt") == []


@pytest.mark.parametrize("data", ["data", "other-data"])
def test_run__second_custodian_with_sqlite__is_refused(plant, data):
    plant.start()
    plant.custodian.configure(data=data)

    second = finished([BIN / "sledger", "custodian", "run", *plant.custodian.options])

    assert (second.returncode, "another process is using it" in second.stderr) == (2, True)


def test_standby__leader_freezes_in_a_transaction__takes_over_and_only_one_signs(
    site, tmp_path, postgres, kubo
):
    settings = {"database": postgres.new_database(), "kubo": kubo.api, "takeover_seconds": 2}
    with Plant(site, tmp_path, 2, drain_seconds=0, **settings) as plant:
        first, second = plant.custodians
        first.start()
        first.wait_for("leading")
        for service in (second, *plant.meters):
            service.start()
        second.wait_for("standby")
        meter_an_hour(plant, 0)
        wait_for(lambda: metric(first, "samples_total") == 8, "the samples")
        finish(plant, 0)
        plant.meter_minutes(1, [0, 1, 2])
        assert (second.events("signing"), metric(second, "leader")) == ([], 0)
        wait_for(lambda: metric(first, "samples_total") == 14, "the samples")
        first.link.state = "down"

        (plant.traps / f"SIGSTOP after {MARK}").touch()
        plant.meter_minutes(1, [3])
        first.wait_for("trapped")
        second.wait_for("leading")
        plant.meter_minutes(1, [59])
        wait_for(lambda: metric(second, "samples_total") >= 4, "the samples to find the new leader")
        plant.set_time(site.hour_start(2))
        first.signal(signal.SIGCONT)
        first.wait_for("deposed")
        plant.wait_for_hours(2)

        signed = [{line["what"][2] for line in each.events("signing")} for each in plant.custodians]
        assert signed == [{site.hour_start(0)}, {site.hour_start(1)}]
        assert plant.billed(kubo.api).items() <= plant.seen().items()
        assert len(plant.verified(kubo=kubo.api)[0]) == 2
        assert second.stop() == 0
        first.wait_for("leading", 2)


def test_run__postgresql_drops_its_connections__goes_on(site, tmp_path, postgres):
    url = postgres.new_database()
    with link(url) as wire, Plant(site, tmp_path, drain_seconds=0) as plant:
        plant.custodian.configure(database=url.replace(f":{postgres.port}", wire.url[wire.url.rindex(":") :]))
        plant.start()
        plant.meter_minutes(0, [0])
        wire.state = "down"
        plant.meter_minutes(0, [1])
        plant.custodian.wait_for("failed")
        wire.state = "up"
        plant.meter_minutes(0, [59])
        wait_for(lambda: metric(plant.custodian, "samples_total") == 6, "the samples")

        finish(plant, 0)

        assert [len(samples) for samples in plant.billed().values()] == [3, 3]


def test_status__beside_the_service__shows_the_last_hour_the_backlog_and_silent_meters(plant, site, sledger):
    assert "has not run here yet" in sledger("custodian", "status", *plant.custodian.options).err
    plant.start()
    meter_an_hour(plant, 0)
    finish(plant, 0)
    plant.meters.pop().stop()
    plant.rpc.state = "down"
    plant.custodian.configure(rpc=[plant.rpc.url, site.rpc])
    plant.meter_minutes(3, [10])
    wait_for(
        lambda: {"event": "receipt", "hour": site.hour_start(3), "count": 1} in plant.meters[0].log, "it"
    )

    status = sledger("custodian", "status", *plant.custodian.options, "--json").json

    assert (status["lastHourPosted"], status["hoursBehind"]) == ("2026-09-27T12:00:00Z", 2)
    assert [meter["machineId"] for meter in status["silentMeters"]] == ["SIM-0002"]
    assert "SIM-0002" in sledger("custodian", "status", *plant.custodian.options).out


def test_init_and_doctor__a_new_custodian__is_told_each_thing_to_mend(site, sledger, tmp_path, kubo):
    config, clock = tmp_path / "etc" / "custodian.toml", tmp_path / "clock"
    init = ("custodian", "init", "--config", config, "--site", SITE, *site.options, "--json")
    address, text = sledger(*init).json["address"], config.read_text()

    def doctor(settings="", off=0):
        config.write_text(settings + text)
        clock.write_text(str(site.chain.node.time() + off))
        result = sledger("custodian", "doctor", "--config", config, "--clock-file", clock, "--json")
        failed = [check for check in result.json["checks"] if check["status"] == "failed"]
        assert result.code == bool(failed)
        return {check["name"]: check["detail"] for check in failed}

    assert sledger(*init).code == 2
    assert {path.stat().st_mode & 0o777 for path in config.parent.iterdir()} == {0o600}
    assert f"sledger key rotate {SITE} {address}" in doctor()["listing"]
    site.chain.send(site.contracts.registry.functions.nameKey(pack_id(SITE), address), site.governance)
    with closed_port() as port:
        failed = doctor(f'kubo = "http://127.0.0.1:{port}"\n', off=600)
    cures = {"gas": "Fund it", "clock": "NTP", "ipfs": "ipfs daemon"}
    assert {name: cures[name] in detail for name, detail in failed.items()} == dict.fromkeys(cures, True)
    site.chain.fund(address)
    assert doctor(f'kubo = "{kubo.api}"\n') == {}

    # A revoked key can never serve again, so the advice must lead to another.
    signing = "--password-file", config.with_name("password.txt"), *site.options
    assert (
        sledger("key", "accept", SITE, "--keystore", config.with_name("custodian.json"), *signing).code == 0
    )
    site.chain.send(site.contracts.registry.functions.revokeKey(address, 0), site.governance)
    advice = doctor()["listing"]
    assert "sledger keygen keystore" in advice
    assert address not in advice
    new = sledger("keygen", "keystore", config.with_name("new.json"), *signing[:2], "--json").json["address"]
    text = text.replace(
        "\n[[key]]", '\n[[key]]\nkeystore = "new.json"\npassword_file = "password.txt"\n[[key]]'
    )
    advised = re.search(r"`sledger (key rotate .*)`", doctor()["listing"])[1].split()
    governance = write_keystore(tmp_path / "governance.json", site.governance)
    password = "--password-file", tmp_path / "password.txt"
    assert sledger(*advised, "--keystore", governance, *password, *site.options).code == 0
    site.chain.fund(new)
    assert doctor() == {}


def test_run__fee_cap_holds_a_post_with_two_nodes__goes_on_measuring(plant, site):
    plant.custodian.configure(rpc=[site.rpc, plant.rpc.url], max_fee_gwei="0.000000001")
    plant.start()
    plant.meters.pop().stop()
    meter_an_hour(plant, 0)
    plant.set_time(site.hour_start(1) + 30)
    wait_for(lambda: metric(plant.custodian, "fee_capped") == 1, "the cap")

    plant.set_time(site.hour_start(1) + 630)

    wait_for(lambda: metric(plant.custodian, "silent_meters") == 2, "the count of silent meters")


def test_run__holder_with_no_agreement__shows_in_the_metrics_and_is_corrected_while_it_runs(plant, site):
    custodian, path = plant.custodian, plant.folder / "contracts.toml"
    amend_agreement(path, "tenant-a", start=site.hour_start(1))
    amend_agreement(path, "tenant-b", end=site.hour_start(48))
    plant.start()
    meter_an_hour(plant, 0)
    finish(plant, 0)
    wait_for(lambda: metric(custodian, "unbilled_gpus") == 16, "the GPUs of both machines")
    assert metric(custodian, "expiring_agreements") == 1
    amend_agreement(path, "tenant-a", start=site.hour_start(0))

    command = [BIN / "sledger", "correct", "--month", "2026-09", "--yes", "--config", custodian.config]
    corrected = finished(command)

    assert "Posted 2 corrections." in corrected.stdout, corrected.stderr
    assert plant.ledger.batch(SITE, 1).summary.gpu_seconds == 16 * 4 * 60
