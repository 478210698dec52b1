"""Every read goes to a real snmpsim process, with the recordings or with the made-up PDUs in pdus/."""

import gc
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from pysnmp.entity.engine import SnmpEngine

from sledger.devices import snmp
from sledger.devices.pdu import Pdu, outlet_ids, read_pdu
from sledger.errors import InputError, UnreachableError
from sledger.system.config import parse_toml
from tests.support.devices import V3_AUTH_PASSWORD, V3_PRIVACY_PASSWORD, V3_USER, snmp_agent
from tests.support.shared import shared

CUSTOM = ".1.3.6.1.4.1.3180.2.{outlet}.0"


@pytest.fixture(scope="module")
def recorded():
    with snmp_agent(shared("devices/pdu")) as address:
        yield address


@pytest.fixture(scope="module")
def made_up():
    with snmp_agent(Path(__file__).with_name("pdus")) as address:
        yield address


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(snmp, "_RETRY_SECONDS", 0.5)
    monkeypatch.setattr(snmp, "_RETRIES", 0)


@pytest.fixture
def silent():
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.settimeout(30)
        yield listener


@pytest.fixture
def v3(made_up, tmp_path):
    def pdu(auth=V3_AUTH_PASSWORD, privacy=V3_PRIVACY_PASSWORD, **keys):
        (tmp_path / "auth").write_text(f"{auth}\n")
        (tmp_path / "privacy").write_text(f"{privacy}\n")
        files = {"auth_password_file": tmp_path / "auth", "privacy_password_file": tmp_path / "privacy"}
        return Pdu(address=made_up, outlets=[1, 2], **{"user": V3_USER, "context": "px1", **files, **keys})

    return pdu


def behind(listener):
    return Pdu(address=f"127.0.0.1:{listener.getsockname()[1]}", outlets=[1])


def table(**keys):
    return Pdu(**{"address": "pdu-a", "outlets": [1], **keys})


def test_read_pdu__recording__gives_the_right_watts(recorded, outlet_row):
    # Selectors look like "outlet 3", "unit 0 outlet 3" or "outlet 1.1.3". All are on the first unit.
    outlet = int(outlet_row["selector"].replace(".", " ").split()[-1])

    watts = read_pdu(Pdu(address=recorded, outlets=[outlet]), Path(outlet_row["file"]).stem)

    value = outlet_row["value"]
    assert watts == (None if value == "unavailable" else float(value.removesuffix(" W")))


def test_read_pdu__all_recorded_apc_outlets__sum_to_the_known_total(recorded):
    assert read_pdu(Pdu(address=recorded, outlets=range(1, 25)), "apc-ap8641-metered-outlets") == 1117


def test_read_pdu__more_values_than_one_request_holds__reads_them_all(recorded):
    def watts(outlets):
        return read_pdu(Pdu(address=recorded, outlets=outlets), "raritan-px3")

    assert watts(range(1, 13)) == watts(range(1, 7)) + watts(range(7, 13))


@pytest.mark.parametrize(
    ("name", "keys", "watts"),
    [
        ("vertiv", {"outlets": [1, 2]}, 805),
        ("vertiv", {"outlets": [3]}, 0),
        ("px1", {"outlets": [1, 2]}, 250),
        ("eaton", {"outlets": [1]}, 80),
        ("eaton", {"outlets": [1], "unit": 0}, 80),
        ("eaton", {"outlets": [1], "unit": 1}, 90),
        ("sentry3", {"outlets": [1]}, 300),
        ("sentry3", {"outlets": [1], "unit": 2}, 500),
        ("sentry3", {"outlets": [1], "cord": 2}, 700),
        ("sentry4", {"outlets": [1], "unit": 2, "cord": 3}, 800),
        pytest.param("sentry4", {"outlets": [1, 2, 3]}, 700, id="threshold alarms"),
        pytest.param("raritan", {"outlets": [1, 2]}, 323.5, id="decimal digits"),
        ("raritan", {"outlets": [1], "unit": 2}, 640),
        ("apc-chain", {"outlets": [1, 2]}, 30),
        ("apc-chain", {"outlets": [1, 2], "unit": 2}, 120),
        ("apc-bare", {"outlets": [2], "vendor": "APC"}, 20),
        ("unknown", {"outlets": [1], "oid": CUSTOM}, 1234),
        pytest.param("unknown", {"outlets": [1, 2], "oid": CUSTOM, "scale": "0.1"}, 129.06, id="scaled text"),
    ],
)
def test_read_pdu__each_layout__sums_its_outlets(made_up, name, keys, watts):
    assert read_pdu(Pdu(address=made_up, **keys), name) == watts


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        pytest.param("px1", {"outlets": [1, 9]}, id="absent outlet"),
        pytest.param("px1", {"outlets": [1], "vendor": "eaton"}, id="wrong vendor"),
        pytest.param("vertiv", {"outlets": [1, 4]}, id="out of range"),
        pytest.param("eaton", {"outlets": [1, 2]}, id="eaton negative"),
        pytest.param("sentry3", {"outlets": [1, 2]}, id="sentry3 negative"),
        pytest.param("sentry4", {"outlets": [1, 6]}, id="sentry4 negative"),
        pytest.param("sentry4", {"outlets": [4]}, id="status below the alarms"),
        pytest.param("sentry4", {"outlets": [5]}, id="status above the alarms"),
        pytest.param("raritan", {"outlets": [3]}, id="not available"),
        pytest.param("raritan", {"outlets": [4]}, id="state unavailable"),
        pytest.param("raritan", {"outlets": [5]}, id="digits unknown"),
        pytest.param("apc-chain", {"outlets": [3]}, id="row of the next unit"),
        pytest.param("apc-chain", {"outlets": [3], "unit": 2}, id="apc negative"),
        pytest.param("apc-chain", {"outlets": [1], "unit": 3}, id="absent unit"),
        pytest.param("apc-bare", {"outlets": [1], "unit": 2, "vendor": "apc"}, id="units not listed"),
        pytest.param("unknown", {"outlets": [1, 3], "oid": CUSTOM}, id="text"),
        pytest.param("unknown", {"outlets": [1, 4], "oid": CUSTOM}, id="custom negative"),
    ],
)
def test_read_pdu__an_outlet_has_no_reading__is_none(made_up, name, keys):
    assert read_pdu(Pdu(address=made_up, **keys), name) is None


@pytest.mark.parametrize(("name", "shown"), [("unknown", "1.3.6.1.4.1.3180.1"), ("apc-bare", "absent")])
def test_read_pdu__unknown_make__names_the_cure(made_up, name, shown):
    with pytest.raises(InputError, match=f"sysObjectID {shown}.*`vendor`.*`oid`"):
        read_pdu(Pdu(address=made_up, outlets=[1]), name)


def test_read_pdu__cord_on_a_make_without_cords__is_refused(made_up):
    with pytest.raises(InputError, match="remove `cord`"):
        read_pdu(Pdu(address=made_up, outlets=[1], cord=2), "eaton")


def test_read_pdu__community_file__is_used_unless_overridden(made_up, tmp_path):
    (tmp_path / "community").write_text("px1\n")
    text = f'address = "{made_up}"\noutlets = [1]\ncommunity_file = "community"'
    pdu = parse_toml(Pdu, text, tmp_path / "meter.toml")

    assert (read_pdu(pdu), read_pdu(pdu, "vertiv")) == (120, 410)


def test_read_pdu__empty_community__is_refused(made_up):
    with pytest.raises(InputError, match="community is empty"):
        read_pdu(Pdu(address=made_up, outlets=[1]), "")


@pytest.mark.usefixtures("impatient")
def test_read_pdu__wrong_community__is_unreachable_and_keeps_the_secret(made_up):
    with pytest.raises(UnreachableError, match=f"{made_up} did not answer.*community") as caught:
        read_pdu(Pdu(address=made_up, outlets=[1]), "sésame")

    assert "sésame" not in str(caught.value)


def test_read_pdu__deadline_passes__gives_up(silent, monkeypatch):
    monkeypatch.setattr(snmp, "_DEADLINE_SECONDS", 0.5)

    with pytest.raises(UnreachableError, match="took more than"):
        read_pdu(behind(silent))


@pytest.mark.usefixtures("impatient")
def test_read_pdu__no_community__sends_public(silent):
    with pytest.raises(UnreachableError):
        read_pdu(behind(silent))

    assert b"\x04\x06public" in silent.recv(2048)


@pytest.mark.usefixtures("impatient")
def test_read_pdu__mangled_answer__logs_no_secret(silent, caplog):
    def answer():
        request, sender = silent.recvfrom(2048)
        silent.sendto(request[:-4], sender)
        silent.sendto(b"\x60" + request[1:], sender)

    device = threading.Thread(target=answer)
    device.start()
    with pytest.raises(UnreachableError):
        read_pdu(behind(silent), "hunter2")
    device.join()

    assert not caplog.records


@pytest.mark.parametrize("keys", [{}, {"auth_protocol": "SHA", "privacy_protocol": "Aes"}])
def test_read_pdu__v3__reads(v3, keys):
    assert read_pdu(v3(**keys)) == 250


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    "keys",
    [
        {"auth": "wrong-password"},
        {"privacy": "wrong-password"},
        {"user": "stranger"},
        {"auth_protocol": "SHA-256"},
        {"privacy_protocol": "des"},
        {"privacy_password_file": None},
        {"context": "absent"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_read_pdu__v3_wrong_credentials__is_unreachable_and_keeps_the_secrets(v3, keys, caplog):
    pdu = v3(**keys)

    with pytest.raises(UnreachableError, match="the user, its passwords") as caught:
        read_pdu(pdu)

    assert "-password" not in f"{caught.value} {pdu!r} {caplog.text}"


def test_read_pdu__v3_short_password__names_the_file(v3):
    with pytest.raises(InputError, match=r"privacy: .* at least 8"):
        read_pdu(v3(privacy="short"))


def test_read_pdu__several_threads__each_get_their_own(made_up):
    pdu = Pdu(address=made_up, outlets=[1])

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(read_pdu, [pdu] * 3, ["px1", "vertiv", "eaton"])) == [120, 410, 80]


@pytest.mark.filterwarnings("error::ResourceWarning", "error::pytest.PytestUnraisableExceptionWarning")
def test_read_pdu__repeated__leaks_nothing(made_up, silent, v3, monkeypatch):
    def resources():
        descriptors = len(list(Path("/dev/fd").iterdir()))
        gc.collect()
        engines = sum(type(thing) is SnmpEngine for thing in gc.get_objects())
        return descriptors, engines, threading.active_count()

    gc.collect()
    before = resources()
    for _ in range(3):
        read_pdu(Pdu(address=made_up, outlets=[1]), "apc-chain")
        read_pdu(v3())
    monkeypatch.setattr(snmp, "_DEADLINE_SECONDS", 0.2)
    with suppress(UnreachableError):
        read_pdu(behind(silent))

    assert resources() == before


@pytest.mark.parametrize(
    ("address", "host_port"),
    [("pdu-a", ("pdu-a", 161)), ("192.0.2.7:1161", ("192.0.2.7", 1161)), ("[::1]", ("::1", 161))],
)
def test_pdu__address__has_a_default_port(address, host_port):
    assert table(address=address).host_port == host_port


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("outlets = []", "outlets: list each"),
        ("outlets = [1, 1]", "outlets: list each"),
        ("outlets = [0]", r"outlets\[0\]"),
        ("outlets = [true]", r"outlets\[0\]"),
        ('address = "::1"', "address: write it as HOST:PORT"),
        ('vendor = "acme"', "vendor: write one of apc, raritan"),
        ('vendor = "vertiv"\nunit = 2', "remove `unit`"),
        ('vendor = "apc"\nunit = 0', "count from 1"),
        ('oid = "1.3.6.1.4.1.9.1"', "oid: write numbers"),
        ('oid = "1.3.6.{unit}.{outlet}"', "oid: write numbers"),
        (f'oid = "{CUSTOM}"\nunit = 0', "`oid` replaces"),
        (f'oid = "{CUSTOM}"\nscale = 0', "scale"),
        (f'oid = "{CUSTOM}"\nscale = nan', "scale"),
        ("scale = 0.1", "without `oid`"),
        ('user = "u"\ncommunity_file = "c"', "keep one"),
        ('auth_password_file = "a"', "without `user`"),
        ('user = "u"\nprivacy_password_file = "p"', "without `auth_password_file`"),
        ('user = "u"\nauth_password_file = "a"\nprivacy_protocol = "aes"', "without `privacy_password_file`"),
        ('community = "hunter2"', "community: there is no such field"),
    ],
)
def test_pdu__bad_table__says_what_to_change(text, message):
    rest = [line for line in ('address = "pdu-a"', "outlets = [1]") if line.split()[0] not in text]

    with pytest.raises(InputError, match=message) as caught:
        parse_toml(Pdu, "\n".join([*rest, text]), Path("meter.toml"))

    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("one", "other", "shared_outlet"),
    [
        ({"outlets": [1, 2]}, {"outlets": [2, 3]}, True),
        ({}, {"address": "PDU-A:161", "vendor": "Raritan-PX1"}, True),
        ({"address": "[::1]"}, {"address": "[0:0::1]"}, True),
        ({}, {"unit": 1, "cord": 1}, True),
        ({}, {"unit": 0}, True),
        ({"vendor": "eaton"}, {"unit": 0}, True),
        ({"oid": CUSTOM}, {"oid": CUSTOM[1:], "scale": 10}, True),
        ({}, {"outlets": [2]}, False),
        ({}, {"address": "pdu-b"}, False),
        ({}, {"address": "pdu-a:162"}, False),
        ({}, {"unit": 2}, False),
        ({}, {"cord": 2}, False),
        ({"unit": 0}, {"unit": 1}, False),
        ({"vendor": "eaton"}, {"vendor": "eaton", "unit": 1}, False),
    ],
)
def test_outlet_ids__two_tables__overlap_if_they_may_share_an_outlet(one, other, shared_outlet):
    ids = outlet_ids(table(**one)) + outlet_ids(table(**other))

    assert (len(set(ids)) < len(ids)) == shared_outlet
