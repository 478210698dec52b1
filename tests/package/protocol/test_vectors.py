"""Python against vectors that other implementations computed."""

import json
import re

import pytest
from eth_account import Account

from sledger.audit.words import arithmetic
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import pack_id, parse_hash
from sledger.protocol.records import LeaseLine, charge_down, lines_match, record_hash, sign_record
from sledger.protocol.signing import CURVE_ORDER, recover
from sledger.protocol.tallies import Tally
from sledger.protocol.tree import Tree, includes
from tests.support.shared import ROOT, shared
from tests.support.vectors import CUSTODIAN, DOMAIN, HOUR, RECORDS, development_key, published_example


@pytest.mark.parametrize("index", range(3))
def test_hour_vector__record__has_its_hash_signature_lines_and_bytes(index):
    vector, record = HOUR["records"][index], RECORDS[index]
    lines = [decode(LeaseLine, json.dumps(line), "vector") for line in vector["leases"]]

    assert record_hash(record, DOMAIN) == parse_hash(vector["recordHash"])
    assert sign_record(record, DOMAIN, CUSTODIAN) == record
    assert lines_match(lines, record)
    assert encode(record, indent=2).decode() == json.dumps(vector["record"], indent=2) + "\n"


def test_hour_vector__tree__has_its_root_and_proofs():
    tree = Tree([record_hash(record, DOMAIN) for record in RECORDS])

    assert tree.root == parse_hash(HOUR["root"])
    assert [tree.proof(vector["index"]) for vector in HOUR["records"]] == [
        tuple(map(parse_hash, vector["proof"])) for vector in HOUR["records"]
    ]


def documented_type(name):
    text = re.search(rf"    {name}\((.*)\)", (ROOT / "docs/reference/formats.md").read_text())[1]
    return [dict(zip(("type", "name"), field.split(), strict=True)) for field in text.split(",")]


def test_tally_vector__has_the_digest_and_the_signature_that_eth_account_gives():
    vector, key = json.loads((ROOT / "tests/vectors/tally.json").read_text()), development_key(2)
    tally = decode(Tally, json.dumps(vector["tally"]), "vector")
    message = vector["tally"] | {"machineId": pack_id(tally.machine_id), "firstHour": tally.first_hour}

    signed = Account.sign_typed_data(
        key.secret, vector["domain"], {"Tally": documented_type("Tally")}, message
    )

    assert tally.digest(DOMAIN) == signed.message_hash == parse_hash(vector["digest"])
    assert key.sign(tally.digest(DOMAIN)) == signed.signature == tally.signature
    assert (tally.signer(DOMAIN), json.loads(encode(tally))) == (vector["meter"], vector["tally"])


def test_sign_record__agrees_with_eth_account():
    record = HOUR["records"][0]["record"]
    types = documented_type("Record")
    message = {field["name"]: record[field["name"]] for field in types} | {"hourStart": RECORDS[0].hour_start}

    signed = Account.sign_typed_data(CUSTODIAN.secret, HOUR["domain"], {"Record": types}, message)

    assert signed.signature == RECORDS[0].signature


def test_includes__rfc9162_cases__agree():
    cases = json.loads(shared("vectors/rfc9162.json").read_text())["cases"]

    def accepted(case):
        proof = [parse_hash(sibling) for sibling in case["proof"]]
        root, leaf = parse_hash(case["root"]), parse_hash(case["leafHash"])
        return includes(root, int(case["size"]), int(case["index"]), leaf, proof)

    assert {case["valid"] for case in cases} == {True, False}
    assert [case["case"] for case in cases if accepted(case) != case["valid"]] == []


def test_published_example__parses_adds_up_and_has_its_high_s_refused():
    record = published_example()

    assert record.gross_usdc == charge_down(record.gpu_seconds, record.rate_usdc_per_gpu_hour)
    assert arithmetic(record, 8) == (
        "27,360 GPU-seconds are 7.6 GPU-hours, 95% of 8 GPUs, which at $0.90 make $6.84. Energy: 3.412 kWh."
    )
    assert int.from_bytes(record.signature[32:64]) > CURVE_ORDER // 2
    assert recover(record_hash(record, DOMAIN), record.signature) is None
