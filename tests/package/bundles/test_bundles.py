import io
import tarfile

import pytest

from sledger.bundles.copies import Limits, copy_folder, unpack_tar
from sledger.bundles.kubo import Kubo
from sledger.bundles.layout import folder_cid
from sledger.errors import InputError, UnreachableError
from sledger.protocol.fields import format_cid, is_cid, parse_cid
from sledger.system.http import fetch
from tests.support.devices import serve_folder

LIMITS = Limits(files=3, file_bytes=10)


def archive(*members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, content, kind in members:
            member = tarfile.TarInfo(name)
            member.size, member.type = len(content), kind
            tar.addfile(member, io.BytesIO(content))
    return [data.getvalue()]


@pytest.mark.parametrize("files", [1, 4000])
def test_publish__plain_and_sharded_folders__have_kubos_cid_and_are_pinned(kubo, tmp_path, files):
    for number in range(files):
        (tmp_path / f"a-machine-with-a-long-id-{number:07}.json").write_text(str(number))
    (tmp_path / "big").write_bytes(bytes(range(256)) * 3000)

    cid = format_cid(Kubo(kubo.api).publish(tmp_path, Limits(files + 2, 10**6)))

    assert is_cid(cid)
    assert parse_cid(cid) == folder_cid(tmp_path)
    assert cid == kubo.run("add", "-r", "-Q", "--only-hash", "--cid-version", "1", str(tmp_path))
    assert cid in kubo.run("pin", "ls", "--type=recursive")


def test_publish__the_gateways_address__says_so(kubo, tmp_path):
    (tmp_path / "file").write_text("x")

    with pytest.raises(UnreachableError, match="not its gateway"):
        Kubo(kubo.gateway).publish(tmp_path, LIMITS)


@pytest.mark.parametrize(
    "members",
    [
        [("cid/../outside", b"x", tarfile.REGTYPE)],
        [("cid/a/b/deep", b"x", tarfile.REGTYPE)],
        [("cid/link", b"", tarfile.SYMTYPE)],
        [("cid/big", b"x" * 11, tarfile.REGTYPE)],
        [(f"cid/{number}", b"x", tarfile.REGTYPE) for number in range(5)],
    ],
)
def test_unpack_tar__what_no_bundle_holds__is_refused(tmp_path, members):
    with pytest.raises(UnreachableError, match="no bundle holds"):
        unpack_tar(archive(*members), tmp_path / "copy", LIMITS, "The gateway")

    assert not (tmp_path / "outside").exists()


def test_unpack_tar__a_web_page__is_refused(tmp_path):
    with pytest.raises(UnreachableError, match="tar archive"):
        unpack_tar([b"<html>"], tmp_path, LIMITS, "The gateway")


def test_copy_folder__too_large_a_file__is_refused(tmp_path):
    (tmp_path / "big").write_bytes(bytes(11))

    with pytest.raises(InputError, match="over the limit of 10 bytes"):
        copy_folder(tmp_path, tmp_path / ".copy", LIMITS)


def test_fetch__too_large_an_answer__is_refused_without_the_urls_secrets(tmp_path):
    (tmp_path / "key-123").write_bytes(bytes(11))

    with serve_folder(tmp_path) as url, pytest.raises(UnreachableError, match="limit of 10 bytes") as refused:
        fetch(url.replace("//", "//user:hunter2@") + "/key-123", limit=10, seconds=5)

    assert "hunter2" not in str(refused.value)
    assert "key-123" not in str(refused.value)
