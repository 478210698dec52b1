import csv
import io

import pytest

from sledger.errors import InputError
from sledger.governance.machines_file import Enrolment, read_machines_file
from tests.support.docs import code_block

CLEAN = code_block("governance.md", "machine_id,")
FIRST_KEY, SECOND_KEY = (
    "0x3C44CdDdB6a900fa2b585dd299e03d12FA4293BC",
    "0x90F79bf6EB2c4f870365E785982E1f101E93b906",
)
EXPECTED = [
    Enrolment("CR-IAD4-07-04", 8, 0, FIRST_KEY, "NVIDIA L40S", ("SN-0001", "GPU-0001", "GPU-0002")),
    Enrolment("CR-IAD4-07-05", 8, 1_799_053_200, SECOND_KEY, "NVIDIA L40S", ("SN-0002",)),
]


def quoted(text):
    out = io.StringIO()
    csv.writer(out, quoting=csv.QUOTE_ALL).writerows(csv.reader(text.splitlines()))
    return out.getvalue()


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
        ("Machines, rack 7 (Zürich)\n\n" + CLEAN.replace("\n", "\n,,,,,\n\n")).encode("cp1252"),
        CLEAN.replace("machine_id", "Machine ID")
        .replace("meter_key", "meterKey")
        .replace(",", " , ")
        .encode(),
        CLEAN.replace(FIRST_KEY, FIRST_KEY.lower()).replace(",8,", ",8.0,").encode(),
        CLEAN.replace("2027-01-04T09:00Z", "4 Jan 2027 09:00").encode(),
        "".join(f"{line},rack\n" for line in CLEAN.splitlines()).encode(),
        quoted(CLEAN).encode(),
    ],
    ids=["clean", "windows", "utf16", "semicolon", "title", "header", "numbers", "date", "column", "quoted"],
)
def test_read_enrolments__as_people_save_it__gives_the_same_machines(tmp_path, saved):
    (tmp_path / "machines.csv").write_bytes(saved)

    assert read_machines_file(tmp_path / "machines.csv", "IAD-4")[0] == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("07-05,8", "07-05,65", "line 3: gpus: '65' is not a whole number from 1 to 64"),
        ("07-05", "07 05", "line 3: machine_id: an id is"),
        ("07-05", "07-04", "line 3: machine_id: line 2 has the same"),
        (SECOND_KEY, FIRST_KEY, "line 3: meter_key: line 2 has the same"),
        (SECOND_KEY, SECOND_KEY[:-1] + "7", "line 3: meter_key: its capitals do not match its checksum"),
        ("2027-01-04T09:00Z", "04/01/2027 09:00", "line 3: first_hour: .* more than one date"),
        ("SN-0002", "1.65432E+12", "line 3: serials: a spreadsheet rounded it"),
        ("SN-0002", "#N/A", "line 3: serials: a spreadsheet's formula gave #N/A"),
        ("NVIDIA L40S", "#REF!", "line 2: model: a spreadsheet's formula gave #REF!"),
        ("SN-0002", "", "line 3: serials: give 1 to 80"),
        ("SN-0001 GPU-0001 ", "SN-0001,GPU-0001,", "line 2: it has more cells than the header"),
        (",SN-0001", ',"SN-0001', "unclosed quote"),
        ("first_hour", "frist_hour", "frist_hour.*first_hour"),
        ("meter_key", "owner", "the header has no column meter_key"),
        ("machine_id", "name", "no header row names machine_id"),
        (CLEAN, CLEAN.splitlines()[0], "no machines"),
    ],
)
def test_read_enrolments__wrong__names_the_file_line_and_cure(tmp_path, old, new, said):
    (tmp_path / "machines.csv").write_text(CLEAN.replace(old, new))

    with pytest.raises(InputError, match=rf"machines\.csv: .*{said}"):
        read_machines_file(tmp_path / "machines.csv", "IAD-4")[0]


def with_owners(tmp_path, header, cells):
    path = tmp_path / "machines.csv"
    path.write_text(f"machine_id;gpus;model;meter_key;serials;{header}\nM1;8;L40S;{FIRST_KEY};SN;{cells}\n")
    return read_machines_file(path, "IAD-4")[1]


@pytest.mark.parametrize("shares", ["62.5 37.5", "62,5 37,5", "62.5%, 37.5%", "62.5,37.5", "62,5 % / 37,5 %"])
def test_read__owners_as_people_type_them__gives_their_millionths(tmp_path, shares):
    owners = with_owners(tmp_path, "Owners;Share", f"{FIRST_KEY.lower()}, {SECOND_KEY};{shares}")

    assert owners == {"M1": {FIRST_KEY: 625_000, SECOND_KEY: 375_000}}
    assert (with_owners(tmp_path, "owner", FIRST_KEY), with_owners(tmp_path, "owner", "")) == (
        {"M1": {FIRST_KEY: 10**6}},
        {},
    )


@pytest.mark.parametrize(
    ("header", "cells", "said"),
    [
        ("owners;shares", f"{FIRST_KEY} {SECOND_KEY};0.6 0.4", "at least 1%"),
        ("owners;shares", f"{FIRST_KEY} {SECOND_KEY};60 30", "add up to 90%"),
        ("owners", f"{FIRST_KEY} {SECOND_KEY}", "one percentage for each of the 2"),
        ("owners;shares", f"{FIRST_KEY} {FIRST_KEY};50 50", "named twice"),
        ("owner", "Example Fund", "give each owner's address"),
        ("Owner 1;Owner 2", f"{FIRST_KEY};{SECOND_KEY}", "one column named owners"),
    ],
)
def test_read__wrong_owners__are_refused_and_never_dropped(tmp_path, header, cells, said):
    with pytest.raises(InputError, match=said):
        with_owners(tmp_path, header, cells)
