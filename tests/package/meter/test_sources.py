import json
import os
from contextlib import closing
from threading import Event

import pytest

from sledger.chain.deployment import Deployment, write_deployment
from sledger.errors import SledgerError
from sledger.holders import holder_id
from sledger.holders.file import read_holders
from sledger.meter.buffer import Buffer
from sledger.meter.config import MeterConfig
from sledger.meter.service import run_meter
from sledger.meter.sources import Sources
from sledger.protocol.samples import SampleChain
from sledger.protocol.signing import Domain, Key, recover
from sledger.system.clock import Clock
from sledger.system.config import read_toml
from sledger.system.files import exclusive
from sledger.system.secrets import create_secret, read_secret
from tests.support.devices import serve_folder, snmp_agent
from tests.support.sites import START
from tests.support.vectors import DOMAIN

UUID = "gpu-c4529c8d-69c4-b61d-e0bc-7b2460096005"
OID = "1.3.6.1.4.1.99999.1"
METER = """
version = 1
machine = "CR-IAD4-07-04"
deployment = "deployment.json"
custodian = "{url}"
key_file = "meter.key"
data = "meter-data"

[gpus]
source = "DCGM"
url = "{url}"
uuids = ["{uuid}"]

[holders]
file = "holders.json"
key_file = "holders.key"
"""


@pytest.fixture
def config(tmp_path):
    """A meter on an exporter that has no page and with no PDU."""
    create_secret(tmp_path / "meter.key"), create_secret(tmp_path / "holders.key")
    contracts = {"Registry": DOMAIN.ledger, "Ledger": DOMAIN.ledger}
    write_deployment(tmp_path / "deployment.json", Deployment(chain_id=1, block=0, contracts=contracts))
    write_holders(
        tmp_path / "holders.json", json.dumps({"version": 1, "holders": {UUID.upper(): "research"}})
    )
    with serve_folder(tmp_path / "exporter") as url:
        (tmp_path / "meter.toml").write_text(METER.format(url=url, uuid=UUID))
        yield tmp_path / "meter.toml"


def write_holders(path, text):
    path.write_text(text)
    os.utime(path, (START, START))


def append(path, text):
    path.write_text(path.read_text() + text)


def test_observe__exporter_fails__costs_only_the_gpu_readings(config):
    seen = Sources(read_toml(MeterConfig, config)).observe(START)

    assert seen[:3] == (
        {UUID: holder_id(read_secret(config.with_name("holders.key")), "research")},
        None,
        None,
    )


def test_observe__one_pdu_of_two_has_no_reading__sled_watts_are_unknown(config, tmp_path):
    (tmp_path / "pdu").mkdir()
    (tmp_path / "pdu/public.snmprec").write_text(f"{OID}.1|2|400\n{OID}.2|2|350\n")
    totals = []
    with snmp_agent(tmp_path / "pdu") as address:
        for outlet in (1, 2, 3):
            append(
                config, f'[[pdu]]\naddress = "{address}"\noid = "{OID}.{{outlet}}"\noutlets = [{outlet}]\n'
            )
            totals.append(Sources(read_toml(MeterConfig, config)).observe(START).watts)

    assert totals == [400, 750, None]


def test_observe__scheduler_stopped_writing__has_no_lease_state(config, caplog):
    assert Sources(read_toml(MeterConfig, config)).observe(START + 181).holders is None
    assert "181 s ago" in caplog.text


def test_read_holders__null_and_empty__are_free(tmp_path):
    holders = {"GPU-A": " research ", "GPU-B": None, "GPU-C": ""}
    write_holders(tmp_path / "holders.json", json.dumps({"version": 1, "holders": holders}))

    assert read_holders(tmp_path / "holders.json", START, 180) == {"gpu-a": "research"}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{}",
        '{"version": 1, "holders": {"a": "x", "a": "y"}}',
        '{"version": 1, "holders": {"a": "x", "A": "y"}}',
    ],
)
def test_read_holders__half_written_or_contradictory__is_not_read_as_all_free(tmp_path, text):
    write_holders(tmp_path / "holders.json", text)

    with pytest.raises(SledgerError, match=r"holders\.json"):
        read_holders(tmp_path / "holders.json", START, 180)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda text: text.replace("machine =", "machine_name ="), "meter.toml: machine: it is missing"),
        (lambda text: text.replace('"CR-IAD4-07-04"', "CR-IAD4-07-04"), "meter.toml: it is not valid TOML"),
        (lambda text: text.replace("uuids = [", f'uuids = ["{UUID}", '), "lists one GPU twice"),
        (lambda text: text + '[[pdu]]\naddress = "127.0.0.1"\noutlets = [1]\n' * 2, "would count twice"),
        (
            lambda text: text.replace('"meter.key"', '"holders.json"'),
            "holders.json: it should hold 64 hex digits",
        ),
        (lambda text: text.replace('"meter.key"', '"absent.key"'), "absent.key: cannot read it"),
    ],
)
def test_run__wrong_configuration__exits_2_naming_the_cause(sledger, config, edit, said):
    config.write_text(edit(config.read_text()))

    result = sledger("meter", "run", "--config", config)

    assert result.code == 2
    assert said in result.err


def test_run__clock_file_on_a_real_chain__is_refused(sledger, config):
    assert (
        "for development chains" in sledger("meter", "run", "--config", config, "--clock-file", "clock").err
    )


def test_run__data_folder_in_use__is_refused(sledger, config):
    with exclusive(config.with_name("meter-data")):
        assert "another process is using it" in sledger("meter", "run", "--config", config).err


def test_run__next_key__signs_from_its_hour_and_a_late_start_skips_the_minute(config):
    next_key = Key(create_secret(config.with_name("meter-2.key")))
    append(config, '[next_key]\nkey_file = "meter-2.key"\nfrom_hour = 2026-09-27T10:00:00Z\n')
    times, tick = iter([START - 90, START - 60, START]), 0.001

    class ScriptedStop(Event):
        now = next(times)

        def wait(self, seconds):
            if seconds == tick:
                self.now = next(times, None) or self.set() or self.now
            return super().wait(seconds)

    stop = ScriptedStop()
    run_meter(read_toml(MeterConfig, config), Clock(lambda: stop.now, tick), stop)

    domain, signed = Domain(1, DOMAIN.ledger), []
    with closing(Buffer(config.with_name("meter-data") / "meter.db", domain, "CR-IAD4-07-04")) as buffer:
        for hour_start in (START - 3600, START):
            chain = SampleChain(domain, "CR-IAD4-07-04", hour_start, 1)
            (only,) = buffer.undelivered(hour_start).samples
            digest = chain.checkpoint(chain.extend(chain.start(), only.sample), ended=False)
            signed.append((only.sample.minute, recover(digest, only.signature)))
    assert signed == [(59, Key(read_secret(config.with_name("meter.key"))).address), (0, next_key.address)]
