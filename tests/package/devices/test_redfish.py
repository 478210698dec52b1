"""Every read goes to a Redfish service on loopback that replays a recording, changed where a test says so."""

import hashlib
import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trustme

from sledger.devices.bmc import BmcReader
from sledger.devices.redfish import Bmc, Session
from sledger.errors import SledgerError
from tests.support.bmc import PASSWORD, USER, fake_bmc, recording

DELL = "/redfish/v1/Chassis/System.Embedded.1"
SXM = "/redfish/v1/Systems/HGX_Baseboard_0/Processors/GPU_SXM_"
THINGS = "/redfish/v1/Things"
FUJITSU = "Oem/ts_fujitsu/ChassisPowerConsumption/CurrentPowerConsumptionW"


def case(name):
    return json.loads((Path(__file__).with_name("cases") / f"{name}.json").read_text())


@pytest.fixture
def login(tmp_path):
    (tmp_path / "password").write_text(f"{PASSWORD}\r\n")
    return {"user": USER, "password_file": tmp_path / "password"}


@pytest.fixture
def dell():
    with fake_bmc(recording("dell-r750-h100"), login=True) as bmc:
        yield bmc


@pytest.fixture
def probe(sledger):
    def run(resources, *options):
        with fake_bmc(resources) as bmc:
            result = sledger("probe", "redfish", bmc.url, "--json", *options)
        assert result.code == 0, result.err
        return result.json

    return run


def test_probe__recordings__give_the_expected_readings(probe, redfish_row):
    resources = recording(redfish_row["file"].removeprefix("redfish/"))
    path, quantity, text = redfish_row["selector"], redfish_row["quantity"], redfish_row["value"]
    word = None if text == "unavailable" else text.split()[0]
    number = float(word) if word and word[0].isdigit() else None
    if quantity == "distinct members":
        with fake_bmc(resources) as bmc:
            assert len(Session(Bmc(url=bmc.url)).members(path)) == number
        return

    seen = probe(resources)
    gpu = next((gpu for gpu in seen["gpus"] if path.startswith(gpu["resource"])), None)
    match quantity:
        case "chassis power" | "system power" | "GPU tray power (not the server)":
            assert probe(resources, "--power", path)["watts"] == number
        case "chassis health":
            assert (seen["chassis"], seen["health"]) == (path, word)
        case "intrusion":
            assert seen["intrusion"] is {"Normal": False, None: None}[word]
        case "GPU processors" | "GPU devices":
            assert sum(gpu["resource"].startswith(f"{path}/") for gpu in seen["gpus"]) == number
        case "GPU health":
            assert gpu["health"] == (word and word.lower())
        case _:
            assert gpu[{"GPU power": "watts", "GPU temperature": "celsius"}[quantity]] == number


@pytest.mark.parametrize(
    ("name", "watts"),
    [
        ("dell-r750-h100", 614),
        ("hpe-dl385-critical", 531),
        ("lenovo-8gpu", 708),
        ("supermicro-x13-h100", 2161),
        ("nvidia-dgx-h100", 1950),
    ],
)
def test_probe__no_options__finds_the_whole_servers_watts(probe, name, watts):
    assert probe(recording(name))["watts"] == watts


def test_probe__only_the_gpu_tray_has_power__watts_are_null(probe):
    resources = recording("nvidia-dgx-h100")
    del resources["/redfish/v1/Chassis/DGX/Sensors/PWR_SYSTEM"]

    assert probe(resources)["watts"] is None


@pytest.mark.parametrize("lists_chassis", [True, False])
def test_probe__no_server_chassis__gives_the_gpus_and_no_watts_for_the_server(probe, lists_chassis):
    resources = case("bmc-no-server-chassis")
    if not lists_chassis:
        del resources["/redfish/v1"]["Chassis"]

    seen = probe(resources)

    assert (seen["chassis"], seen["watts"], [gpu["watts"] for gpu in seen["gpus"]]) == (None, None, [88.5])


def test_probe__no_server_chassis__still_reads_the_power_that_is_named(probe):
    resources = case("bmc-no-server-chassis") | {THINGS: {"Reading": 900}}

    assert probe(resources, "--power", THINGS)["watts"] == 900


def test_probe__chassis_that_is_named_and_absent__is_refused(sledger):
    with fake_bmc(case("bmc-no-server-chassis")) as bmc:
        assert "was not found" in sledger("probe", "redfish", bmc.url, "--chassis", THINGS).err


def test_probe__watts_in_an_oem_property__are_read_once_it_is_named(sledger, probe):
    with fake_bmc(case("bmc-oem-watts")) as bmc:
        unnamed = sledger("probe", "redfish", bmc.url, "--json")

    assert unnamed.json["watts"] is None
    assert "--power-property" in unnamed.err
    assert probe(case("bmc-oem-watts"), "--power-property", FUJITSU)["watts"] == 310


@pytest.mark.parametrize(
    ("value", "watts"), [(310.5, 310.5), ("310", 310), ("310 W", 310), ("3 kW", None), (0, None), ({}, None)]
)
@pytest.mark.parametrize("path", [DELL, f"{DELL}/Power", THINGS])
def test_probe__named_property__replaces_the_standard_one(probe, path, value, watts):
    resources = recording("dell-r750-h100")
    resources.setdefault(path, {})["Oem"] = {"Meters": [{}, {"Watts": value}]}
    options = ["--power", path] if path == THINGS else []

    assert probe(resources, "--power-property", "Oem.Meters.1.Watts", *options)["watts"] == watts


def test_probe__power_has_only_subsystems__takes_environment_metrics(probe):
    resources = recording("lenovo-8gpu")
    del resources["/redfish/v1/Chassis/1/Power"]["PowerControl"][0]

    seen = probe(resources)

    assert (seen["watts"], seen["celsius"]) == (700, 19)


@pytest.mark.parametrize("value", [0, -1, None, "614", True, 1e9, float("nan"), {}])
def test_probe__watts_that_are_no_reading__are_null(probe, value):
    resources = recording("dell-r750-h100")
    resources[f"{DELL}/Power"]["PowerControl"][0]["PowerConsumedWatts"] = value

    assert probe(resources)["watts"] is None


@pytest.mark.parametrize(
    ("sensor", "opened"),
    [("HardwareIntrusion", True), ("TamperingDetected", True), ("Unknown", None), ([], None)],
)
def test_probe__intrusion_sensor__is_true_false_or_unknown(probe, sensor, opened):
    resources = recording("dell-r750-h100")
    resources[DELL]["PhysicalSecurity"]["IntrusionSensor"] = sensor

    assert probe(resources)["intrusion"] is opened


def test_probe__two_gpus_with_one_uuid__matches_neither(probe):
    resources = recording("nvidia-dgx-h100")
    resources[f"{SXM}2"]["UUID"] = resources[f"{SXM}1"]["UUID"]

    uuids = [gpu["uuid"] for gpu in probe(resources)["gpus"]]

    assert uuids[:3] == [None, None, "gpu-" + resources[f"{SXM}3"]["UUID"]]


def test_probe__with_a_login__prints_text_and_logs_out(sledger, dell, login):
    result = sledger("probe", "redfish", dell.url, "--user", USER, "--password-file", login["password_file"])

    assert "614" in result.out
    assert "Video.Slot.2-1" in result.out
    assert (dell.logins(), dell.sessions) == (1, {})


def test_probe__login_needed_and_not_given__exits_2(sledger, dell):
    result = sledger("probe", "redfish", dell.url)

    assert result.code == 2
    assert "Set `user` and `password_file`" in result.err


def test_chassis__later_minutes__keep_the_login_and_ask_twice(dell, login):
    reader = BmcReader(Bmc(url=dell.url, **login))
    reader.chassis()
    dell.requests.clear()

    assert reader.chassis().watts == 614
    assert dell.requests == [("GET", DELL), ("GET", f"{DELL}/Power")]


def test_get__session_expired_under_several_threads__logs_in_once_more(dell, login):
    session = Session(Bmc(url=dell.url, **login))
    session.get(DELL)
    dell.sessions.clear()

    with ThreadPoolExecutor() as threads:
        assert all(threads.map(session.get, [DELL] * 4))
    assert dell.logins() == 2


def test_get__wrong_password__is_tried_once_until_the_file_changes(dell, login):
    login["password_file"].write_text("not-this-one")
    session = Session(Bmc(url=dell.url, **login))
    for _ in range(3):
        with pytest.raises(SledgerError, match="refused the login") as refusal:
            session.get(DELL)
    assert dell.logins() == 1
    assert "not-this-one" not in str(refusal.value)

    login["password_file"].write_text(PASSWORD)
    assert session.get(DELL)["Id"] == "System.Embedded.1"


def test_get__after_close__does_not_log_in_again(dell, login):
    session = Session(Bmc(url=dell.url, **login))
    session.close()

    with pytest.raises(SledgerError, match="closed"):
        session.get(DELL)
    assert dell.requests == []


@pytest.mark.parametrize(
    "lead",
    [
        lambda url: url + THINGS,
        lambda url: {"Members": [], "Members@odata.nextLink": url + THINGS},
        lambda url: {"Members": [], "Members@odata.nextLink": url.removeprefix("http:") + THINGS},
    ],
)
def test_members__redirect_or_link_to_another_server__is_not_followed(dell, login, lead):
    with fake_bmc({THINGS: {"Members": []}}) as other:
        dell.resources[THINGS] = lead(other.url)

        with pytest.raises(SledgerError, match="another host"):
            Session(Bmc(url=dell.url, **login)).members(THINGS)
        assert other.requests == []


def test_get__redirect_on_the_same_server__is_followed(dell, login):
    dell.resources[THINGS] = dell.url + DELL

    assert Session(Bmc(url=dell.url, **login)).get(THINGS) == dell.resources[DELL]


@pytest.mark.parametrize(
    ("resource", "said"),
    [
        ({"Members@odata.nextLink": THINGS}, "over 32 pages"),
        ({"Members@odata.nextLink": f"{THINGS}?$skip=50"}, "lacks a page"),
        ({"Members": [{"@odata.id": f"/{number}"} for number in range(1025)]}, "1024 members"),
        ({"Name": "x" * 2**20}, "more than the limit"),
        (b"<html>", "JSON object"),
        (b"[" * 100_000, "JSON object"),
        (THINGS, "HTTP 308"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_members__endless_partial_or_garbled__is_an_error(resource, said):
    with fake_bmc({THINGS: resource}) as bmc, pytest.raises(SledgerError, match=said):
        Session(Bmc(url=bmc.url)).members(THINGS)


def test_get__tls__sends_the_password_only_to_a_trusted_certificate(tmp_path, login):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    (tmp_path / "empty.pem").touch()
    digest = hashlib.sha256(
        ssl.PEM_cert_to_DER_cert(certificate.cert_chain_pems[0].bytes().decode())
    ).digest()
    wrong_files = [{"ca_file": tmp_path / name} for name in ("other.pem", "empty.pem", "password")]
    pinned = {"fingerprint": f"sha256 Fingerprint={digest.hex(':').upper()}"}

    with fake_bmc(recording("dell-r750-h100"), login=True, certificate=certificate) as bmc:
        for trust in ({}, {"fingerprint": "0" * 64}, *wrong_files):
            with pytest.raises(SledgerError, match=r"is not trusted|holds no certificate"):
                Session(Bmc(url=bmc.url, **login, **trust)).get(DELL)
        assert bmc.requests == []
        for trust in ({"ca_file": tmp_path / "ca.pem"}, pinned, {"insecure": True}):
            assert Session(Bmc(url=bmc.url, **login, **trust)).get(DELL) == bmc.resources[DELL]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"url": "https://meter:secret@bmc.invalid"}, "has a login in it"),
        ({"url": "http://bmc.invalid", "user": "a", "password_file": "b"}, "in the clear"),
        ({"url": "http://bmc.invalid", "ca_file": "ca.pem"}, "no effect on http"),
        ({"url": "https://bmc.invalid/index.html"}, "remove its path"),
        ({"user": "a"}, "go together"),
        ({"fingerprint": "ab:cd"}, "64 hex digits"),
        ({"ca_file": "ca.pem", "insecure": True}, "keep one"),
        ({"power_property": "Oem//Watts"}, "the path of a property"),
        ({"chassis": "1"}, "a resource's path"),
        ({"gpus": {"GPU-a": THINGS, "GPU-b": THINGS}}, "give each its own"),
    ],
)
def test_settings__wrong__name_the_cure(settings, said):
    with pytest.raises(ValueError, match=said):
        Bmc(**{"url": "https://bmc.invalid", **settings})
