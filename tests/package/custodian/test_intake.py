import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import requests

from sledger.custodian import inbox, schema
from sledger.custodian.database import Database
from sledger.custodian.intake import Drain, Intake, Roster
from sledger.custodian.server import serving
from sledger.custodian.status import meter_states
from sledger.errors import InputError, UnreachableError
from sledger.protocol.codec import encode
from sledger.protocol.listings import Machine, MeterKey
from sledger.protocol.samples import GpuSample, Sample, SampleChain
from sledger.protocol.signing import Domain, Key
from sledger.wire.uplink import MAX_UPLOAD_BYTES, SignedSample, Upload
from tests.support.sites import START
from tests.support.vectors import DOMAIN

METER, NEXT_METER = Key(b"\1" * 32), Key(b"\2" * 32)
KEYS = (MeterKey(METER.address, START), MeterKey(NEXT_METER.address, START + 3600))
MACHINE = Machine("sled", "IAD-4", 1, START, START + 3600, "in-service", "L40S", KEYS)
LATER = START + 86_400


def upload(minutes, *, offset=0, ended=False, key=METER, hour_start=START, watts=500, domain=DOMAIN):
    chain = SampleChain(domain, "sled", hour_start, gpus=1)
    head, signed = chain.start(), []
    for minute in minutes:
        sample = Sample(minute, watts, "pdu", None, {}, (GpuSample(0, 70, 30, "ok", 0),))
        # As a faulty meter would, without minding the order of minutes.
        head = chain.extend(head._replace(minute=-1), sample)
        signed.append(SignedSample(sample, key.sign(chain.checkpoint(head, ended=False))))
    end = key.sign(chain.checkpoint(head, ended=True)) if ended else None
    return Upload(1, "sled", hour_start, offset, tuple(signed[offset:]), end)


@pytest.fixture
def database(database_url):
    with closing(Database(database_url)) as database:
        database.prepare(DOMAIN, "IAD-4")
        yield database


@pytest.fixture
def roster():
    roster = Roster("IAD-4")
    roster.machines, roster.next_hour = {"sled": MACHINE}, START
    return roster


@pytest.fixture
def intake(database, roster):
    return Intake(database, DOMAIN, roster, Drain(0, START))


@pytest.fixture
def send(intake):
    return lambda sent, now=LATER: intake.take([sent], now)[0]


@pytest.fixture
def stored(database):
    def stored(hour_start=START):
        with database.reading() as db:
            chains = list(inbox.find_chains(db, schema.chains.c.hour_start == hour_start))
            return [sample for chain in chains for sample in inbox.read_samples(db, chain)]

    return stored


@pytest.fixture
def url(intake):
    with serving("127.0.0.1", 0, lambda uploads: intake.take(uploads, LATER)) as port:
        yield f"http://127.0.0.1:{port}/v1/samples"


def outcome(receipt):
    return receipt.count, receipt.ended, receipt.refused


def test_take__in_parts_with_repeats__stores_each_sample_once(send, stored):
    sent = [
        upload([0, 1]),
        upload([0, 1]),
        upload([0, 1, 5], offset=1),
        upload([0, 1, 5], offset=3, ended=True),
    ]

    assert [outcome(send(each)) for each in sent] == [
        (count, ended, None) for count, ended in [(2, False), (2, False), (3, False), (3, True)]
    ]
    assert [sample.minute for sample in stored()] == [0, 1, 5]


def test_take__gap__says_how_many_it_has(send):
    send(upload([0]))

    assert send(upload([0, 1, 2], offset=2)).count == 1


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (upload([0], key=NEXT_METER), "did not sign"),
        (upload([0], hour_start=START + 3600), "did not sign"),
        (upload([0], domain=Domain(1, DOMAIN.ledger)), "did not sign"),
        (upload([], ended=True, key=NEXT_METER), "did not sign the hour's end"),
        (upload([0], hour_start=START - 3600), "does not list"),
        (upload([0], hour_start=START + 7200, key=NEXT_METER), "does not list"),
        (upload([0], hour_start=START + 60), "does not list"),
    ],
)
def test_take__not_from_the_listed_meter__stores_nothing(send, stored, sent, cause):
    assert cause in send(sent).refused
    assert stored(sent.hour_start) == []


def test_take__unknown_machine__is_refused(send):
    assert "does not list" in send(replace(upload([0]), machine_id="stranger")).refused


def test_take__next_meter_key_in_its_hour__is_taken(send):
    assert outcome(send(upload([0], hour_start=START + 3600, key=NEXT_METER))) == (1, False, None)


def test_take__meter_key_replaced_after_it_signed__starts_the_hour_anew(send, stored, roster):
    send(upload([0, 1]))
    roster.machines["sled"] = replace(MACHINE, meter_keys=(MeterKey(NEXT_METER.address, START),))

    assert outcome(send(upload([5], key=NEXT_METER))) == (1, False, None)
    assert [sample.minute for sample in stored()] == [5]


def test_take__invalid_sample__keeps_those_before_and_drops_the_rest(send):
    receipt = send(upload([0, 1, 1, 2], ended=True))

    assert (receipt.count, receipt.ended) == (2, False)
    assert "sample 2: minute 1 does not come after" in receipt.refused


def test_take__altered_on_the_way__is_refused_and_does_not_block_the_real_one(send):
    real = upload([0])
    altered = replace(real.samples[0], sample=replace(real.samples[0].sample, watts=1))

    assert send(replace(real, samples=(altered,))).count == 0
    assert outcome(send(real)) == (1, False, None)


def test_take__second_version_of_an_hour__keeps_the_first(send, stored):
    send(upload([0, 1]))

    receipt = send(upload([0, 1, 2], watts=999))

    assert (receipt.count, receipt.refused) == (0, "other samples of this hour were signed first")
    assert [sample.watts for sample in stored()] == [500, 500]


def test_take__after_the_end__is_refused(send):
    send(upload([0], ended=True))

    assert "has ended" in send(upload([0, 1], offset=1)).refused


def test_take__minutes_still_to_come__wait_for_their_time(send):
    assert send(upload([0, 2, 3]), now=START).count == 2
    assert outcome(send(upload([0, 2, 3], offset=2), now=START + 60)) == (3, False, None)


def test_server__reading_out_of_range__keeps_the_samples_before_it(url):
    body = json.loads(encode(upload([0, 1, 2])))
    body["samples"][1]["sample"]["watts"] = 100_001

    receipt = requests.post(url, json=body, timeout=30).json()

    assert (receipt["count"], receipt["refused"]) == (
        1,
        "sample 1: it is malformed or a reading is out of range",
    )


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"\xff", 400),
        (b"[" * 50_000, 400),
        (b'{"version": 2}', 400),
        (b" " * (MAX_UPLOAD_BYTES + 1), 413),
    ],
    ids=["empty", "binary", "nested", "version", "large"],
)
def test_server__malformed_request__is_refused_and_it_goes_on(url, body, status):
    assert requests.post(url, data=body, timeout=30).status_code == status
    assert requests.post(url, data=encode(upload([0])), timeout=30).json()["count"] == 1


def test_server__port_in_use__says_what_to_change(url, send):
    port = int(url.split(":")[2].split("/")[0])

    with pytest.raises(InputError, match="Change `listen`"), serving("127.0.0.1", port, send):
        pass


def test_take__over_90_days_late__is_refused(send, roster):
    roster.next_hour = START + 91 * 86_400

    assert "over 90 days ago" in send(upload([0]), now=roster.next_hour).refused


def test_take__meter_with_a_wrong_clock__is_reported_but_not_on_a_strangers_word(send, database):
    send(replace(upload([0]), sent_at=LATER - 45))
    send(replace(upload([0, 1], key=NEXT_METER, offset=1), sent_at=LATER + 999), now=LATER + 400)

    with database.reading() as db:
        states = meter_states(db, ["sled", "other"], LATER + 400)
    assert states == ({"sled": LATER, "other": None}, {"sled": -45})


def test_server__one_machine_many_times_at_once__stores_each_sample_once(url, stored):
    bodies = [encode(upload(range(count))) for count in range(1, 41)]

    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda body: requests.post(url, data=body, timeout=30).json(), bodies))

    assert {answer["refused"] for answer in answers} == {None}
    assert [sample.minute for sample in stored()] == list(range(40))


def test_server__over_the_rate_limit__says_when_to_come_back():
    with serving("127.0.0.1", 0, lambda _: [], uploads_per_second=1) as port:
        answers = (requests.post(f"http://127.0.0.1:{port}/v1/samples", timeout=30) for _ in range(100))
        refused = next(answer for answer in answers if answer.status_code != 400)

    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")


def test_server__cannot_store__acknowledges_nothing():
    def fail(_):
        raise UnreachableError("The disk is full.")

    with serving("127.0.0.1", 0, fail) as port:
        answer = requests.post(f"http://127.0.0.1:{port}/v1/samples", data=encode(upload([0])), timeout=30)

    assert answer.status_code == 503
