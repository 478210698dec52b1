import io
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sledger.bundles.copies import Limits, copy_folder, is_plain, unpack_tar
from sledger.errors import UnreachableError
from tests.package.fuzz.mutations import by_bytes, fuzz, no_hang, only_clear_errors

LIMITS = Limits(files=8, file_bytes=2000, total_bytes=3000)
FILES = {"_hour.json": b"{}", "sled.json": b"1" * 600, f"proofs/{'long' * 30}.json": b"[]"}
NAME, SIZE, CHECKSUM, TYPE, MORE_HOLES = (0, 100), (124, 136), (148, 156), (156, 157), (482, 483)


def entry(name, content=b"", kind=tarfile.REGTYPE, form=tarfile.PAX_FORMAT, pax=()):
    member = tarfile.TarInfo(name)
    member.size, member.type, member.pax_headers = len(content), kind, dict(pax)
    return member.tobuf(form) + content + bytes(-len(content) % 512)


def with_field(block, field, value):
    """With the checksum mended, or the header would be refused unread."""
    header = bytearray(block[:512])
    header[slice(*field)] = value.ljust(field[1] - field[0], b"\0")[: field[1] - field[0]]
    header[slice(*CHECKSUM)] = b" " * 8
    header[slice(*CHECKSUM)] = b"%06o\0 " % sum(header)
    return bytes(header) + block[512:]


def size(number):
    return tarfile.itn(number, 12, tarfile.GNU_FORMAT)


def entries(form=tarfile.PAX_FORMAT):
    files = [entry(f"cid/{name}", content, form=form) for name, content in FILES.items()]
    return [entry("cid", kind=tarfile.DIRTYPE), *files]


def archive(blocks):
    return b"".join(blocks) + bytes(1024)


_SIZES = st.sampled_from([-(2**70), -1536, -1024, -512, -1, 0, 1, 513, 2001, 2**40, 2**63, 2**80])
_NAMES = st.sampled_from(
    [
        "",
        ".",
        "cid/..",
        "cid/../out",
        "/out",
        "cid/a/b/c",
        "cid/proofs",
        "cid/sled.json/a",
        "cid/.a",
        "cid/\0",
    ]
)
_FIELDS = (
    st.tuples(st.just(SIZE), _SIZES.map(size))
    | st.tuples(st.just(TYPE), st.sampled_from([bytes([kind]) for kind in b"\x0001234567LKSxgX"]))
    | st.tuples(st.just(NAME), _NAMES.map(str.encode))
    | st.just((MORE_HOLES, b"\1"))
)
_PAX = st.dictionaries(
    st.sampled_from(
        ["path", "size", "mtime", "hdrcharset"]
        + [f"GNU.sparse.{key}" for key in ("map", "size", "realsize", "major", "minor", "name")]
    ),
    _SIZES.map(str) | _NAMES | st.sampled_from(["0,1", "0,-5", f"{2**70},1", "BINARY", "1" * 100_000]),
    max_size=3,
)


@st.composite
def by_headers(draw):
    blocks = entries(draw(st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])))
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(blocks) - 1))
        change = draw(st.sampled_from(["field", "field", "field", "pax", "repeat"]))
        if change == "field":
            blocks[at] = with_field(blocks[at], *draw(_FIELDS))
        elif change == "pax":
            blocks[at] = entry("cid/a", b"1\n0\n1\n", pax=draw(_PAX))
        else:
            blocks[at] = blocks[at][:1024] * draw(st.sampled_from([2, 20, 600]))
    return archive(blocks)[: draw(st.sampled_from([None, None, -1024, 1024]))]


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_unpack_tar__undamaged_archive__gives_its_files(form, tmp_path):
    unpack_tar(io.BytesIO(archive(entries(form))), tmp_path, LIMITS, "gateway")

    assert files_in(tmp_path) == FILES


@pytest.mark.parametrize("damage", ["headers", "bytes"])
@fuzz
@given(data=st.data())
def test_unpack_tar__damaged_archive__stays_within_its_folder_and_limits(damage, data):
    content = data.draw(by_headers() if damage == "headers" else by_bytes(archive(entries())))

    with TemporaryDirectory() as scratch:
        target, copy = Path(scratch, "in/bundle"), Path(scratch, "copy")
        target.mkdir(parents=True)
        with only_clear_errors():
            unpack_tar([content], target, LIMITS, "gateway")

        files = files_in(target)
        assert len(files_in(Path(scratch))) == len(files) <= LIMITS.files + 1
        assert sum(map(len, files.values())) <= LIMITS.total_bytes
        assert all(len(file) <= LIMITS.file_bytes for file in files.values())
        with only_clear_errors():
            copy_folder(target, copy, LIMITS)
        assert not is_plain(target, LIMITS) or files_in(copy) == files


@pytest.mark.parametrize(
    "blocks",
    [
        pytest.param([with_field(entry("a", kind=b"L"), SIZE, size(2**40))], id="name of a terabyte"),
        pytest.param([with_field(entry("a", kind=b"x"), SIZE, size(2**80))], id="header beyond any memory"),
        pytest.param([entry("cid/a"), with_field(entry("cid/b"), SIZE, size(-512))], id="negative size"),
        pytest.param([entry("cid/a", b"1", pax={"size": "-1"})], id="negative size in pax"),
        pytest.param([with_field(entry("cid/a", kind=b"S"), MORE_HOLES, b"\1")], id="sparse and cut short"),
        pytest.param([entry("cid/a", b"1", pax={"GNU.sparse.map": f"0,{2**70}"})], id="sparse in pax"),
        pytest.param([entry("a", b"1" * 200_000, kind=b"x"), entry("cid/a")], id="pax header of digits"),
        pytest.param([entry("a", kind=b"x") * 40_000, entry("cid/a")], id="chain of headers"),
        pytest.param([entry("cid/a"), entry("cid/a/b")], id="file used as a folder"),
    ],
)
def test_unpack_tar__hostile_header__blames_the_source(blocks, tmp_path):
    with no_hang(), pytest.raises(UnreachableError, match="gateway"):
        unpack_tar(blocks, tmp_path, LIMITS, "gateway")
