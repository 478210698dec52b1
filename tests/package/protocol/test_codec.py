"""What files may say, and that a refusal names the file, the field and the cure."""

import json
import re
from dataclasses import dataclass
from typing import Annotated

import pytest
from eth_utils import to_checksum_address
from pydantic import Field, TypeAdapter

from sledger.errors import InputError
from sledger.protocol.codec import decode, decode_file, encode, encode_items
from sledger.protocol.fields import Address, Amount, Hash, Hex, Id, Time, Uint8, Uint32, Uint64, keccak
from sledger.protocol.quotes import Position
from sledger.protocol.records import LeaseLine, SignedRecord
from sledger.protocol.samples import Sample
from sledger.wire.uplink import Count, Receipt, Upload
from tests.support.vectors import CUSTODIAN, HOUR, RECORDS

RECORD, ADDRESS = HOUR["records"][0]["record"], CUSTODIAN.address
SAMPLE = {"minute": 0, "watts": 0, "powerSource": "pdu", "intrusion": None, "holders": {}, "gpus": []}
HEX_CURE = "write it as text: 0x and pairs of hex digits"
ID_CURE = "an id is 1 to 32 letters, digits, '.', '_' or '-', starting with a letter or digit"
TIME_CURE = "write it as a time with its zone, like 2026-09-27T14:00:00Z"
AMOUNT_CURE = 'write it as whole base units in quotes, like "900000" for $0.90'
CHECKSUM_CURE = "its capitals do not match its checksum, so a character is mistyped; copy it again"


@dataclass
class Lease:
    lines: Annotated[tuple[LeaseLine, ...], Field(min_length=1)]


def read(shape, value):
    return decode(shape, json.dumps(value), "a.json")


def refusal(shape, value):
    with pytest.raises(InputError) as raised:
        read(shape, value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("shape", "text", "value"),
    [
        (Hex, "0x", b""),
        (Hex, "0XaB01", b"\xab\x01"),
        (Hash, "0x" + "Ff" * 32, b"\xff" * 32),
        (Address, ADDRESS, ADDRESS),
        (Address, ADDRESS.lower(), ADDRESS),
        (Address, ADDRESS.upper(), ADDRESS),
        (Id, "0", "0"),
        (Id, "a._-" * 8, "a._-" * 8),
        (Amount, "0", 0),
        (Amount, "18446744073709551615", 2**64 - 1),
        (Time, "1970-01-01T00:00:00Z", 0),
        (Time, "1970-01-01t01:00:00z", 3600),
        (Time, "1970-01-01T03:00:00+02:00", 3600),
        (Time, "9999-12-31T23:59:59Z", 253_402_300_799),
    ],
)
def test_decode__allowed_spelling__gives_the_value(shape, text, value):
    assert read(shape, text) == value


@pytest.mark.parametrize(
    ("field", "values", "cure"),
    [
        ("signature", [5, None, "ab", "0xa", "0xzz", "0x ab ", "0x\u00e9\u00e9"], HEX_CURE),
        ("prevHash", ["0x" + "00" * 31], "it has 62 hex digits after 0x and needs 64"),
        ("prevHash", ["0x" + "00" * 33], "it has 66 hex digits after 0x and needs 64"),
        ("custodian", [ADDRESS[:-2]], "it has 38 hex digits after 0x and an address has 40"),
        ("custodian", [ADDRESS + "00"], "it has 42 hex digits after 0x and an address has 40"),
        ("custodian", [ADDRESS.replace("C", "c", 1)], CHECKSUM_CURE),
        ("site", [4, "", "-a", "..", "a/b", "a\n", "a" * 33, "\u00e9"], ID_CURE),
        ("grossUsdc", [5, "", "-1", "01", "1.5", "1_0", "1\n", "\u0663", str(2**64)], AMOUNT_CURE),
        ("hourStart", [0, None, "noon", "2026-09-27T14:00:00", "2026-09-27T14:00:00.5Z"], TIME_CURE),
        ("hourStart", ["1969-12-31T23:59:59Z", "9999-12-31T23:00:00-01:00"], TIME_CURE),
        ("colour", ["red"], "there is no such field; check its spelling or remove it"),
    ],
)
def test_decode__wrong_value__names_the_file_the_field_and_the_cure(field, values, cure):
    assert {refusal(SignedRecord, RECORD | {field: value}) for value in values} == {
        f"a.json: {field}: {cure}"
    }


@pytest.mark.parametrize(
    ("shape", "most"), [(Uint8, 255), (Uint32, 2**32 - 1), (Uint64, 2**64 - 1), (Position, 63), (Count, 60)]
)
def test_decode__whole_number__must_fit_its_type_and_be_spelled_as_one(shape, most):
    assert (read(shape, 0), read(shape, most)) == (0, most)
    for wrong in (-1, most + 1, "1", 1.0, True):
        assert refusal(shape, wrong).startswith("a.json: Input should be")


@pytest.mark.parametrize(
    ("place", "most", "path"),
    [
        (lambda value: {"minute": value}, 59, "minute"),
        (lambda value: {"watts": value}, 100_000, "watts"),
        (lambda value: {"gpus": [[value, 0, 0, "ok", 0]]}, 100, "gpus[0][0]"),
        (lambda value: {"gpus": [[0, value, 0, "ok", 0]]}, 10_000, "gpus[0][1]"),
        (lambda value: {"gpus": [[0, 0, value, "ok", 0]]}, 150, "gpus[0][2]"),
        (lambda value: {"gpus": [[0, 0, 0, "ok", value]]}, 65_534, "gpus[0][4]"),
    ],
)
def test_decode__reading_past_its_published_range__is_refused_by_its_place(place, most, path):
    for allowed in (0, most):
        assert json.loads(encode(read(Sample, SAMPLE | place(allowed)))) == SAMPLE | place(allowed)
    for wrong in (-1, most + 1):
        assert refusal(Sample, SAMPLE | place(wrong)).startswith(f"a.json: {path}: ")


@pytest.mark.parametrize(
    ("shape", "key"), [(Amount, "grossUsdc"), (Hash, "prevHash"), (Hex, "signature"), (Address, "custodian")]
)
def test_json_schema__field_spelled_as_text__has_a_pattern_for_the_whole_of_it(shape, key):
    schema = TypeAdapter(shape).json_schema()

    assert (schema["type"], bool(schema["description"])) == ("string", True)
    assert re.search(schema["pattern"], RECORD[key])
    assert not any(re.search(schema["pattern"], text) for text in (f"-{RECORD[key]}", f"{RECORD[key]}-"))


def test_decode__upload_with_a_malformed_sample__keeps_the_others():
    good = {"sample": SAMPLE, "signature": "0x01"}
    upload = {"version": 1, "machineId": "a", "hourStart": RECORD["hourStart"], "offset": 0, "end": None}

    first, second = read(Upload, upload | {"samples": [good, {"sample": 5}]}).samples

    assert (first.signature, second) == (b"\1", None)
    assert len(read(Upload, upload | {"samples": [good] * 60}).samples) == 60
    assert "samples: " in refusal(Upload, upload | {"samples": [good] * 61})


def test_decode__receipt_from_a_later_release__ignores_its_new_keys():
    receipt = Receipt(3, False, None, 1.5, "run", None)

    assert read(Receipt, json.loads(encode(receipt)) | {"new": 1}) == receipt


def test_decode__many_problems__shows_the_first_five_one_to_a_line():
    assert refusal(SignedRecord, {}).split("\n") == [
        f"a.json: {field}: it is missing; add it" for field in list(RECORD)[:5]
    ]


def test_decode__wrong_only_item_of_a_list__does_not_call_the_list_too_short():
    line = HOUR["records"][0]["leases"][0] | {"tenantRef": 5}

    assert refusal(Lease, {"lines": [line]}) == f"a.json: lines[0].tenantRef: {HEX_CURE}"
    assert refusal(Lease, {"lines": []}).startswith("a.json: lines: Tuple should have at least 1 item")
    assert refusal(Lease, {"lines": 5}) == "a.json: lines: write it as a list, in square brackets"


def test_decode__hostile_key__is_shown_escaped_and_cut_to_80_characters():
    assert refusal(SignedRecord, RECORD | {"X\x1b[2J\u202e": 0}).startswith(r"a.json: X\x1b[2J\u202e: ")
    assert refusal(SignedRecord, RECORD | {"k" * 500: 0}).startswith(f"a.json: {'k' * 80}: ")


def test_decode__secret_in_the_wrong_place__is_in_neither_the_error_nor_its_traceback():
    with pytest.raises(InputError) as raised:
        read(SignedRecord, RECORD | {"samples": "hunter2"})

    assert "hunter2" not in str(raised.value)
    assert raised.value.__suppress_context__


@pytest.mark.parametrize("count_keys", [None, len, lambda _: None])
@pytest.mark.parametrize("form", [str, str.encode])
@pytest.mark.parametrize("gap", ["", " ", "\t", "\r\n"])
def test_decode_file__repeated_key__is_refused_however_it_is_spaced(count_keys, form, gap):
    text = f'{{"a": 1, "b": 2, "b"{gap}: 3, "b"{gap}: 4}}'

    with pytest.raises(InputError, match=r"^a\.json: 'b' appears 3 times in one object; keep one$"):
        decode_file(dict[str, int], form(text), "a.json", count_keys)
    assert decode_file(dict[str, int], form(f'{{"a"{gap}: 1}}'), "a.json", count_keys) == {"a": 1}


def test_decode_file__long_repeated_key__is_cut_to_80_characters():
    with pytest.raises(InputError, match=r"'k{80}' appears 2 times"):
        decode_file(dict[str, int], f'{{"{"k" * 500}": 1, "{"k" * 500}": 2}}', "a.json")


def test_decode_file__every_key_accounted_for__parses_only_once(monkeypatch):
    monkeypatch.setattr("sledger.protocol.codec.json", None)

    assert decode_file(dict[str, int], b'{"a": 1, "b" : 2}', "a.json", len) == {"a": 1, "b": 2}


def test_decode_file__cut_short__names_the_file_and_the_place():
    with pytest.raises(InputError, match=r"^a\.json: Invalid JSON: .* line 2 column"):
        decode_file(SignedRecord, b'{\n"version": ', "a.json")


def test_encode_items__two_runs_joined_by_a_comma__are_the_inside_of_one_list():
    runs = [encode_items(SignedRecord, run) for run in (RECORDS[:1], RECORDS[1:])]

    assert json.loads(b"[" + b",".join(runs) + b"]") == [vector["record"] for vector in HOUR["records"]]


def test_decode__address_in_lower_case__gets_the_checksum_that_eth_utils_gives():
    for raw in (keccak(bytes([number]))[:20] for number in range(20)):
        assert read(Address, f"0x{raw.hex()}") == to_checksum_address(raw)
