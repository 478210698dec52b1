import json
from contextlib import closing
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import make_url

from sledger.custodian import inbox
from sledger.custodian.database import Database
from sledger.custodian.intake import Drain, Intake, Roster
from sledger.errors import InputError
from sledger.protocol.codec import decode, encode
from sledger.protocol.listings import Machine, MeterKey
from sledger.protocol.samples import Sample, SampleChain
from sledger.protocol.signing import Key
from sledger.wire.uplink import Receipt, SignedSample, Upload
from tests.package.fuzz.mutations import by_values, damaged_json, fuzz, only_clear_errors
from tests.support.vectors import DOMAIN, RECORDS

START, METER = RECORDS[0].hour_start, Key(b"\1" * 32)
NOW = START + 7200.0
MACHINE = Machine("sled", "IAD-4", 2, START, None, "in-service", "L40S", (MeterKey(METER.address, START),))
GPUS = ((97, 341, 61, "ok", 0), (None,) * 5)
SAMPLES = [Sample(minute, 900, "pdu", False, {b"\7" * 32: (0,)}, GPUS) for minute in (0, 1, 59)]


def upload(samples, *, ended):
    chain = SampleChain(DOMAIN, "sled", START, MACHINE.gpus)
    head, signed = chain.start(), []
    for sample in samples:
        head = chain.extend(head, sample)
        signed.append(SignedSample(sample, METER.sign(chain.checkpoint(head, ended=False))))
    end = METER.sign(chain.checkpoint(head, ended=True)) if ended else None
    return Upload(1, "sled", START, 0, tuple(signed), end, NOW)


WHOLE, FIRST = upload(SAMPLES, ended=True), upload(SAMPLES[:1], ended=False)


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    url = make_url(f"sqlite:///{tmp_path_factory.mktemp('intake')}/custodian.db")
    with closing(Database(url)) as database:
        database.prepare(DOMAIN, "IAD-4")
        yield database


def emptied_intake(database):
    with database.writing() as db:
        for chain in list(inbox.find_chains(db)):
            inbox.drop_chains(db, chain.hour_start, ["sled"])
    roster = Roster("IAD-4")
    roster.machines, roster.next_hour = {"sled": MACHINE}, START
    return Intake(database, DOMAIN, roster, Drain(0, START))


@fuzz
@given(body=by_values(encode(WHOLE)) | damaged_json(encode(WHOLE)), before=st.sampled_from([[], [FIRST]]))
def test_intake__damaged_upload__keeps_only_what_was_signed_and_then_takes_the_rest(database, body, before):
    intake, uploads = emptied_intake(database), list(before)
    with only_clear_errors():
        uploads.append(decode(Upload, body, "The upload"))

    # Not even a clear error may come out here: it would fail the uploads of other meters too.
    receipts = [intake.take([sent], NOW)[0] for sent in (*uploads, WHOLE)]

    assert [decode(Receipt, encode(receipt), "receipt") for receipt in receipts] == receipts
    assert (receipts[-1].count, receipts[-1].ended, receipts[-1].refused) == (3, True, None)
    with database.reading() as db:
        [chain] = inbox.find_chains(db)
        assert list(inbox.read_samples(db, chain)) == SAMPLES


@fuzz
@given(body=by_values(encode(WHOLE)))
def test_intake__damaged_upload_that_a_faulty_meter_signed__stores_what_it_acknowledges(database, body):
    uploads = []
    with only_clear_errors():
        uploads.append(decode(Upload, body, "The upload"))

    for sent in uploads:
        with patch("sledger.custodian.intake.recover", lambda *_: METER.address):
            [receipt] = emptied_intake(database).take([sent], NOW)

        with database.reading() as db:
            stored = [sample for chain in inbox.find_chains(db) for sample in inbox.read_samples(db, chain)]
        assert stored == [each.sample for each in sent.samples[: receipt.count]]


@fuzz
@given(damaged_json(encode(Receipt(3, True, "why", NOW, "run", START))))
def test_decode__damaged_receipt__is_refused_clearly_or_has_a_usable_clock(body):
    with only_clear_errors():
        assert 0 <= decode(Receipt, body, "The receipt").time < 1e11


@pytest.mark.parametrize("clock", [float("nan"), float("inf")])
def test_decode__clock_that_is_no_number__is_refused(clock):
    with pytest.raises(InputError, match="sentAt"):
        decode(Upload, json.dumps(json.loads(encode(WHOLE)) | {"sentAt": clock}), "The upload")
