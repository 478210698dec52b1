"""Files as people and programs save them. Those in cases/ must keep their exact bytes."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from sledger.allocations.readers.text import opened
from sledger.demo.site import SITE
from sledger.errors import InputError
from sledger.governance.machines_file import read_machines_file
from sledger.holders.file import read_holders
from sledger.protocol.fields import format_cid, parse_cid
from sledger.system.config import Section, parse_toml
from sledger.system.files import decode_text, read_bytes, read_text, replace_folder
from sledger.system.secrets import read_password

CASES = Path(__file__).with_name("cases")
CIDS = (CASES / "cid-spellings.txt").read_text().split()


@pytest.mark.parametrize(
    ("name", "model"),
    [("machines-utf8-registered-sign.csv", "NVIDIA® H100"), ("machines-cp1252-nbsp.csv", "H100 SXM")],
)
def test_read_enrolments__a_model_beyond_ascii__is_spelled_as_typed(name, model):
    assert [machine.model for machine in read_machines_file(CASES / name, "IAD-4")[0]] == [model]


@pytest.mark.parametrize(
    ("name", "accounts"), [("holders-utf8-8-gpus.json", ["acme®"] * 8), ("holders-cp1252.json", ["søren"])]
)
def test_read_holders__an_account_beyond_ascii__is_spelled_as_typed(tmp_path, name, accounts):
    path = Path(shutil.copyfile(CASES / name, tmp_path / name))

    assert list(read_holders(path, time.time(), 3600).values()) == accounts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["søren", "acme®", "5 €", "São Paulo", "“Müller”", ""])
def test_decode_text__whatever_else_the_file_holds__spells_a_name_the_same(name, encoding):
    texts = [json.dumps([name] * times, ensure_ascii=False) for times in (1, 8, 500)]

    assert [decode_text(text.encode(encoding)) for text in texts] == texts


@pytest.mark.parametrize(
    "data",
    ["、研究所".encode("shift_jis"), "vm-1".encode("utf-16-le"), b"\xef\xbb\xbfs\xf8ren", b"PK\3\4\0\0"],
    ids=["another code page", "UTF-16 with no mark", "not what its mark says", "a workbook"],
)
def test_read_text__in_none_of_the_encodings__is_refused_and_not_guessed(tmp_path, data):
    (tmp_path / "file").write_bytes(data)

    with pytest.raises(InputError, match=r"file: it is not text in utf-8.*Save it as UTF-8"):
        read_text(tmp_path / "file")


@pytest.mark.parametrize("encoding", ["ascii", "no-such-encoding", "base64"])
def test_import__the_encoding_given_does_not_fit__tries_no_other(tmp_path, encoding):
    (tmp_path / "file").write_text("søren")

    with pytest.raises(InputError, match=f"not text in {encoding}"), opened(tmp_path / "file", encoding):
        pass


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('# Café\nname =\u00a0"a"', "line 2: it has a no-break space outside plain quotes"),
        ("name = “a”", "line 1: it has a left double quotation mark"),
        ('# A comment\rname = "a"\r', "a line ends in CR alone"),
        ("name = a", r"line 1, column 8\). Write each setting as key = value, with quotes around text"),
    ],
)
def test_parse_toml__pasted_from_a_document__names_what_cannot_be_seen(text, said):
    with pytest.raises(InputError, match=said):
        parse_toml(Section, text, Path("meter.toml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_password__as_an_editor_or_powershell_saves_it__is_the_same(tmp_path, encoding):
    (tmp_path / "password").write_bytes("blåbær \r\n".encode(encoding))

    assert read_password(tmp_path / "password") == "blåbær "


def test_decode_text__empty__is_empty_and_logs_nothing(caplog):
    assert (decode_text(b""), decode_text(b"\xef\xbb\xbf"), caplog.text) == ("", "", "")


@pytest.mark.parametrize("size", [0, 1, 2**16, 2**16 + 1, 300_000])
def test_read_bytes__at_its_limit__is_whole_and_one_more_is_refused(tmp_path, size):
    (tmp_path / "file").write_bytes(data := (bytes(range(251)) * 1200)[:size])
    assert read_bytes(tmp_path / "file", size) == data

    (tmp_path / "file").write_bytes(data + b"x")
    with pytest.raises(InputError, match="over the limit"):
        read_bytes(tmp_path / "file", size)


@pytest.mark.parametrize("text", CIDS)
def test_parse_cid__each_spelling__is_the_same_folder(text):
    assert format_cid(parse_cid(text)) == "bafybeibem62jtu4itgodv4r63jgqlglay6pz6okxxor3hrh5qj4i26idfe"


def test_verify__a_cid_in_each_spelling__checks_the_same_hour(sledger, settled, kubo):
    cid = format_cid(settled.contracts.ledger.hour(SITE, settled.first_hour).summary.cid)
    spellings = [
        kubo.run("cid", "format", "-v", version, "-b", base, cid)
        for version, base in (
            ("0", "base58btc"),
            ("1", "base58btc"),
            ("1", "base64url"),
            ("1", "base32upper"),
        )
    ]

    reports = [
        sledger("verify", text, "--bundles", kubo.gateway, *settled.options, "--json")
        for text in (cid, *spellings)
    ]

    assert [text[0] for text in spellings] == [text[0] for text in CIDS]
    assert [(report.code, report.out) for report in reports] == [(0, reports[0].out)] * 5


def test_replace_folder__flushes_all_of_the_draft_before_it_is_named_and_then_the_name(tmp_path, monkeypatch):
    draft, folder = tmp_path / ".hour", tmp_path / "hour"
    for path in (folder / "stale", *(draft / "proofs" / str(n) for n in range(40)), draft / "cover"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)
    inodes = sorted(path.stat().st_ino for path in (draft, *draft.rglob("*")))
    flushed, fsync = [], os.fsync

    def noting(descriptor):
        flushed.append((os.fstat(descriptor).st_ino, draft.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    monkeypatch.delattr(os, "sync")

    replace_folder(draft, folder)

    assert sorted(flushed[:-1]) == [(inode, True) for inode in inodes]
    assert flushed[-1] == (tmp_path.stat().st_ino, False)
    assert (list(tmp_path.iterdir()), sorted(path.name for path in folder.iterdir())) == (
        [folder],
        ["cover", "proofs"],
    )


def test_replace_folder__a_flush_fails__leaves_the_old_folder_whole(tmp_path, monkeypatch):
    for name in (".hour", "hour"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cover").write_text(name)

    def failing(_):
        raise OSError("the disk is full")

    monkeypatch.setattr(os, "fsync", failing)

    with pytest.raises(OSError, match="the disk is full"):
        replace_folder(tmp_path / ".hour", tmp_path / "hour")
    assert (tmp_path / "hour" / "cover").read_text() == "hour"
