import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sledger.audit.reading import load
from sledger.bundles.layout import Batch, BatchFile, Hour, HourFile, ProofFile, SupplementProofFile
from sledger.protocol.billing import Evidence, LateEvidence, build_record, require_meter_signature
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import ZERO_HASH, parse_hash, to_hex
from sledger.protocol.listings import Machine, MeterKey, PostedHour, summarise
from sledger.protocol.records import SignedRecord, SignedSupplement, lines_match, record_hash
from sledger.protocol.samples import InvalidSampleError
from sledger.protocol.verdicts import check_record
from tests.package.fuzz.mutations import damaged_json, fuzz, only_clear_errors
from tests.support.shared import ROOT
from tests.support.vectors import CUSTODIAN, DOMAIN, HOUR, RECORDS

RECORD, VECTOR = RECORDS[1], HOUR["records"][1]
SAMPLES = json.loads((ROOT / "tests/vectors/samples.json").read_text())
SUMMARY = summarise(RECORDS, parse_hash(HOUR["root"]), ZERO_HASH)
POSTED = PostedHour(SUMMARY, RECORD.hour_start + 3700, CUSTODIAN.address, late=False, voided=False)
PROOF = {key: VECTOR[key] for key in ("index", "proof", "leases")}
ORIGINAL = {key: VECTOR[key] for key in ("record", "index", "proof")}
FILES = {
    SignedRecord: VECTOR["record"],
    SignedSupplement: VECTOR["record"] | {"batch": 1},
    ProofFile: PROOF,
    SupplementProofFile: PROOF | {"original": ORIGINAL},
    Evidence: SAMPLES["file"],
    LateEvidence: SAMPLES["file"] | {"afterCount": 3, "afterHead": to_hex(ZERO_HASH)},
    HourFile: json.loads(encode(Hour(RECORD.site, RECORD.hour_start).cover(DOMAIN, SUMMARY))),
    BatchFile: json.loads(encode(Batch(RECORD.site, 1).cover(DOMAIN, SUMMARY))),
}


def machine(gpus):
    keys = (MeterKey(SAMPLES["meter"], RECORD.hour_start),)
    return Machine("sled", RECORD.site, gpus, RECORD.hour_start, None, "in-service", "H100", keys)


def judge(file):
    """What parses goes on to the rules, which must take it too."""
    if isinstance(file, SignedRecord):
        check_record(file, 1, list(map(parse_hash, PROOF["proof"])), DOMAIN, machine(8), POSTED)
    elif isinstance(file, ProofFile):
        check_record(RECORD, file.index, file.proof, DOMAIN, machine(8), POSTED)
        lines_match(file.leases, RECORD)
    elif isinstance(file, Evidence):
        # A faulty meter can sign anything.
        with patch("sledger.protocol.billing.recover", lambda *_: SAMPLES["meter"]):
            require_meter_signature(file, DOMAIN, machine(2))
        record_hash(build_record(file, RECORD.site, ZERO_HASH), DOMAIN)


@pytest.mark.parametrize("shape", FILES)
def test_load__undamaged_example__parses(shape):
    assert json.loads(encode(load(shape, lambda _: json.dumps(FILES[shape]).encode(), "f"))) == FILES[shape]


@pytest.mark.parametrize("shape", FILES)
@fuzz
@given(data=st.data())
def test_load__damaged_file__is_refused_clearly_or_judged(shape, data):
    content = data.draw(damaged_json(json.dumps(FILES[shape]).encode()))

    with only_clear_errors(InvalidSampleError):
        file = load(shape, lambda _: content, "file.json")
        judge(file)
        written = encode(file)
        assert encode(decode(shape, written, "again")) == written
