"""Sessions, tokens, copies and jobs, on a scripted launcher. test_day.py has what needs a real guest."""

import io
import json
import os
import random
import signal
import tarfile
import time
from contextlib import ExitStack, nullcontext, suppress
from hashlib import sha256
from pathlib import Path
from threading import Thread

import pytest
from websockets.exceptions import InvalidStatus

from sledger.errors import InputError, UnreachableError
from sledger.renter import access, copying, jobs
from sledger.renter.client import NodeClient
from sledger.renter.terminal import Workspace, run
from sledger.system import resumable
from sledger.wire.node_api import Access, Bearer, IssuedToken
from sledger.wire.terminal import Closed
from tests.package.access.people import ask, ending, shell
from tests.package.access.stand import RENT
from tests.support.link import link
from tests.support.programs import BIN, wait_for


@pytest.fixture(scope="module")
def served(stand, renter):
    with stand.in_this_process():
        stand.wait_for_free_gpus(4)
        renter.party.deposit(1)
        renter.add_passkey()
        yield


@pytest.fixture
def lease(stand, served, renter, monkeypatch):
    """With its service key saved, as `rent` leaves it."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(renter.settings))
    number, service_key = renter.lease()
    access.save_service_key(stand.client, number, service_key)
    yield number, service_key
    renter.party.stop_charge(number)
    wait_for(lambda: not stand.launcher.workspaces(), "the workspace to go")


@pytest.fixture
def workspace(stand, renter, lease):
    said = []
    return Workspace(stand.client, lease[0], renter.token(*lease).secret, said.append)


def is_refused(stand, secret):
    try:
        with shell(stand, secret):
            return False
    except InvalidStatus:
        return True


def test_session__one_sign_in__opens_every_later_shell_until_it_is_given_up(
    stand, renter, lease, monkeypatch
):
    number = lease[0]
    assert "Give your --wallet" in renter.run("shell", number, "--", "true").stderr
    assert "open http" in renter.run("shell", number, "--wallet", renter.address, "--", "true").stderr
    monkeypatch.setattr(renter, "names_the_node", False)

    again = renter.run("shell", number, "--", "echo again")

    assert (again.stdout, again.stderr) == (b"again\n", "")
    assert {path.stat().st_mode & 0o777 for path in renter.settings.rglob(f"{number}.*")} == {0o600}
    renter.run("token", "revoke", number, "--session")
    assert "open http" in renter.run("shell", number, "--", "true").stderr


def test_token__made_by_a_sign_in__opens_one_booking_is_in_the_receipts_and_makes_no_other(
    stand, renter, lease, tmp_path
):
    number, file = lease[0], tmp_path / "ci.token"
    create = (
        "token",
        "create",
        number,
        "--label",
        "nightly",
        "--for",
        "8h",
        "--out",
        file,
        "--wallet",
        renter.address,
    )
    made = json.loads(renter.run(*create, "--json").stdout)
    assert 'token "nightly", which opens booking' in renter.page.inner_text("h1")

    used = renter.run("shell", number, "--token-file", file, "--", "echo in")

    (receipt,) = json.loads(renter.run("access", "shells", number, "--json", *renter.wallet).stdout)["shells"]
    assert (used.stdout, used.stderr) == (b"in\n", "")
    assert (receipt["wallet"], receipt["token"], receipt["tokenLabel"]) == (
        renter.address,
        made["id"],
        "nightly",
    )
    assert f"not for {number + 1}" in renter.run("shell", number + 1, "--token-file", file).stderr
    assert f"not for {number + 1}" in renter.run("token", "revoke", number + 1, "--token-file", file).stderr
    secret = file.read_text().strip()
    assert not is_refused(stand, secret)
    for given in (secret, renter.sign_in(*lease)):
        with pytest.raises(InputError, match="Sign in again"):
            stand.client.ask(IssuedToken, "POST", "/v1/tokens", Bearer(given))
    assert not any(
        secret.encode() in path.read_bytes() for path in (stand.folder / "node-data").glob("node.db*")
    )
    renter.run("token", "revoke", number, "--id", made["id"], *renter.wallet)
    (listed,) = json.loads(renter.run("token", "list", number, "--json", *renter.wallet).stdout)["tokens"]
    assert (bool(listed["revokedAt"]), is_refused(stand, secret)) == (True, True)


@pytest.mark.parametrize("cause", ["revoked", "replaced", "token revoked", "booking ended"])
def test_token__whatever_takes_access_away__closes_its_shells_and_copies_within_a_second(
    stand, renter, lease, workspace, cause
):
    number, endings, chunks = lease[0], [], []
    copy = Thread(target=lambda: endings.append(run(workspace, "yes", lambda _: None, chunks.extend)))
    copy.start()
    wait_for(lambda: chunks, "the copy")
    with shell(stand, workspace.token) as socket:
        ask(socket, "true")
        {
            "revoked": lambda: stand.client.ask(
                Access, "DELETE", f"/v1/bookings/{number}/access", by=renter.key
            ),
            "replaced": lambda: stand.open_access(number),
            "token revoked": lambda: access.give_up_token(stand.client, number, workspace.token),
            "booking ended": lambda: renter.party.end_lease(number),
        }[cause]()
        since = time.monotonic()
        said = ending(socket)
        copy.join(60)

        assert (said, endings, time.monotonic() - since < 1) == (cause, [Closed(cause)], True)
    assert is_refused(stand, workspace.token)


def test_expiry__closes_a_tokens_shell__and_leaves_a_sessions_open(stand, renter, lease):
    session, token = renter.token(*lease, seconds=5, label=None), renter.token(*lease, seconds=5)

    with shell(stand, session.secret) as persons, shell(stand, token.secret) as scripts:
        assert ending(scripts) == "token expired"
        assert ask(persons, "echo still") == "still"

    assert (is_refused(stand, session.secret), is_refused(stand, token.secret)) == (True, True)


@pytest.mark.parametrize("fault", ["down", "deaf", "stalled"])
def test_shell__the_network_fails_twice_in_mid_copy__loses_and_repeats_nothing(
    stand, workspace, monkeypatch, fault
):
    monkeypatch.setattr(resumable, "_SILENCE_SECONDS", 0.6)
    monkeypatch.setattr(resumable, "_HEARTBEAT_SECONDS", 0.1)
    data, said, echoed = random.Random(1).randbytes(24 * 2**20), [], sha256()
    with link(stand.url) as network:

        def drain(chunks):
            size, faults = 0, [2**20, 12 * 2**20]
            for chunk in chunks:
                echoed.update(chunk)
                if faults and (size := size + len(chunk)) > faults[0]:
                    del faults[0]
                    network.state, before = fault, len(said)
                    wait_for(lambda before=before: len(said) > before, "the loss to be noticed")
                    network.state = "up"

        through = workspace._replace(node=NodeClient(network.url), say=said.append)
        closed = run(through, "cat; exit 3", lambda write: write(data), drain)

    assert (closed, echoed.digest()) == (Closed("exited", 3), sha256(data).digest())
    assert said.count("The connection is back.") >= 2


def test_shell__its_client_is_stopped_or_never_comes_back__is_hung_up_on(
    stand, renter, lease, tmp_path, monkeypatch
):
    (file := tmp_path / "token").write_text(renter.token(*lease).secret)
    for stop, patience in ((signal.SIGTERM, 1000), (signal.SIGKILL, 0.2)):
        monkeypatch.setattr(resumable, "RESUME_SECONDS", patience)
        with renter.command(
            "shell", lease[0], "--token-file", file, "--", "echo $$ >&2; sleep 1000"
        ) as visit:
            visit.follow_links_until(lambda visit=visit: visit.said.endswith("\n"))
            visit.process.send_signal(stop)
            wait_for(
                lambda visit=visit: not Path(f"/proc/{visit.said.strip()}/exe").exists(), "the shell to end"
            )


def tree(folder):
    def content(path):
        return (
            path.readlink()
            if path.is_symlink()
            else path.is_file() and (path.read_bytes(), path.stat().st_mode & 0o100)
        )

    return {str(path.relative_to(folder)): content(path) for path in folder.rglob("*")}


def test_copy__a_folder_with_odd_names_and_links__comes_back_the_same(stand, renter, lease, tmp_path):
    (source := tmp_path / "-my $(data) 'é'" / "empty").mkdir(parents=True)
    source = source.parent
    (source / ("long" * 50)).write_bytes(random.Random(1).randbytes(3_000_000))
    (source / "run\n.sh").write_text("true"), (source / "run\n.sh").chmod(0o755)
    (source / "empty" / "latest").symlink_to("../run\n.sh"), os.link(source / "run\n.sh", source / "same")
    copy = "copy", lease[0], "--wallet", renter.address, "--"

    sent = renter.run(*copy, source, ":new folder")
    fetched = renter.run(
        *copy, f":~/new folder/{source.name}", f":new folder/{source.name}/empty/latest", tmp_path / "back"
    )

    assert (sent.returncode, fetched.returncode, "3.0 MB" in sent.stderr) == (0, 0, True), (
        sent.stderr + fetched.stderr
    )
    assert tree(tmp_path / "back" / source.name) == tree(source)
    assert (tmp_path / "back" / "latest").read_text() == "true"
    assert [
        renter.run(*copy, *paths).returncode for paths in ((":absent", tmp_path), (tmp_path / "absent", ":"))
    ] == [2, 2]


@pytest.mark.parametrize(
    "entries",
    [
        [("../secret", None)],
        [("secret", None)],
        [("results/../secret", None)],
        [("{folder}/secret", None)],
        [("results/up", ".."), ("results/up/secret", None)],
        [("results/up", "{folder}"), ("results/up/secret", None)],
        [("results/here", "."), ("results/up", "here/.."), ("results/up/secret", None)],
        [("results/planted/secret", None)],
        [("results/copy", "hard:secret")],
    ],
)
def test_copy_out__the_workspace_sends_more_than_was_asked__touches_nothing_else(
    tmp_path, monkeypatch, entries
):
    (tmp_path / "secret").write_text("mine"), (tmp_path / "results").mkdir()
    (tmp_path / "results" / "planted").symlink_to(tmp_path)
    with tarfile.open(fileobj=(sent := io.BytesIO()), mode="w") as archive:
        archive.add(tmp_path / "results", "results", recursive=False)
        for name, target in entries:
            entry = tarfile.TarInfo(name.format(folder=tmp_path))
            if target:
                entry.type = tarfile.LNKTYPE if target.startswith("hard:") else tarfile.SYMTYPE
                entry.linkname = target.removeprefix("hard:").format(folder=tmp_path)
            archive.addfile(entry)
    monkeypatch.setattr(
        copying, "run", lambda *given: given[3](iter([b"1\n", sent.getvalue()])) or Closed("exited", 0)
    )

    with suppress(UnreachableError, InputError):
        assert copying.copy_out(Workspace(None, 1, "", print), "results", tmp_path, lambda *_: None)

    assert tree(tmp_path) == {"secret": (b"mine", 0), "results": False, "results/planted": tmp_path}


def test_copy_out__cut_short_or_not_final__replaces_nothing(stand, workspace, tmp_path, monkeypatch):
    (theirs := stand.launcher.folder_of(workspace.booking_id) / "results").mkdir()
    (theirs / "model").write_text("new"), (theirs / "loop").symlink_to("loop")
    (tmp_path / "results").mkdir(), (tmp_path / "results" / "model").write_text("old")

    copying.copy_out(workspace, "results", tmp_path, lambda *_: None, is_final=False)
    with monkeypatch.context() as patch, pytest.raises(UnreachableError, match="not copied whole"):  # noqa: PT012
        patch.setattr(copying, "run", lambda *given: run(*given) and Closed("exited", 1))
        copying.copy_out(workspace, "results", tmp_path, lambda *_: None)

    assert [(tmp_path / name / "model").read_text() for name in ("results", "results.partial")] == [
        "old",
        "new",
    ]
    assert copying.copy_out(workspace, "results", tmp_path, lambda *_: None) == []
    assert tree(tmp_path / "results") == tree(theirs)


@pytest.mark.parametrize("cut", [None, "in a file", "between files", "by a hang-up"])
def test_copy_in__a_folder_that_is_there__is_merged_or_if_cut_short_left_as_it_was(
    stand, workspace, tmp_path, monkeypatch, cut
):
    home = stand.launcher.folder_of(workspace.booking_id)
    for folder, files in ((home, {"model": b"old", "kept": b""}), (tmp_path, {"model": bytes(2**21)})):
        (folder / "data/.deep").mkdir(parents=True)
        for name, content in files.items():
            (folder / "data/.deep" / name).write_bytes(content)
    expected = tree(home) | ({} if cut else tree(tmp_path))

    def run_cut_short(workspace, command, feed, drain):
        feed((sent := bytearray()).extend)
        end = {None: len(sent), "between files": sent.index(b"whole")}.get(cut, 2**20)

        def feed_a_part(write):
            write(bytes(sent[:end]))
            if cut == "by a hang-up":
                wait_for(lambda: [*home.glob(".sledger.*/new")], "the copy to begin")
                raise UnreachableError("Stopped.")

        return run(workspace, command, feed_a_part, drain)

    monkeypatch.setattr(copying, "run", run_cut_short)
    with pytest.raises(UnreachableError) if cut else nullcontext():
        copying.copy_in(workspace, tmp_path / "data", "", lambda *_: None)

    wait_for(lambda: not [*home.glob(".sledger.*")], "the draft to go")
    assert tree(home) == expected


def test_shell__its_streams_are_closed__still_runs_the_command(renter, workspace, tmp_path):
    (file := tmp_path / "token").write_text(workspace.token)
    line = (
        f"{BIN}/sledger shell {workspace.booking_id} --token-file {file} -- 'cat; echo a; echo b >&2; exit 3'"
    )

    assert renter.run("-c", f"{line} <&- >&- 2>&-", program="sh").returncode == 3


def test_shell__streams_that_do_not_block__lose_nothing(renter, lease, tmp_path):
    (file := tmp_path / "token").write_text(renter.token(*lease).secret)
    (their_input, ours), (output, theirs) = os.pipe(), os.pipe()
    os.set_blocking(their_input, False), os.set_blocking(theirs, False)
    line = "head -c 3000000 /dev/zero; cat"

    with (
        renter.command("shell", lease[0], "--token-file", file, "--", line, stdin=their_input, stdout=theirs),
        os.fdopen(output, "rb") as printed,
    ):
        os.close(theirs), os.close(their_input)
        assert printed.read(3_000_000) == bytes(3_000_000)
        os.write(ours, b"late"), os.close(ours)
        assert printed.read() == b"late"


def test_job__fails__gives_its_results_and_ends_the_lease_unless_they_could_not_be_had(
    stand, renter, lease, tmp_path
):
    (file := tmp_path / "token").write_text(renter.token(*lease).secret)
    (tmp_path / "input").write_text("work")
    job = "job", lease[0], "--token-file", file, "--copy-in", tmp_path / "input", "--out", tmp_path, "--end"

    lost = renter.run(*job, "--copy-out", "misspelt", "--", "true")
    linked = renter.run(*job, "--copy-out", "best", "--", "mkdir best; ln -s ../input best/model")
    twice = renter.run(*job, "--copy-out", "a/model", "--copy-out", "b/model", "--", "true")
    assert [each.returncode for each in (lost, linked, twice)] == [2] * 3
    assert ("Left out best/model" in linked.stderr, stand.shop.market.has_time_left(lease[0])) == (True, True)
    ended = renter.run(*job, "--copy-out", "result", "--", "tr a-z A-Z <input >result; exit 3")

    assert (ended.returncode, (tmp_path / "result").read_text()) == (3, "WORK"), ended.stderr
    assert not stand.shop.market.has_time_left(lease[0])


def test_job__a_colleagues_token__cannot_end_the_lease(stand, renter, stranger, lease):
    service_key = stand.open_access(lease[0], renter.address, stranger.address)
    stranger.add_passkey()

    with pytest.raises(InputError, match="a token that its renter made"):
        jobs.end_by_token(
            Workspace(stand.client, lease[0], stranger.token(lease[0], service_key).secret, print)
        )


def test_rent__its_results_cannot_be_copied__leaves_the_lease_running(stand, served, renter, tmp_path):
    ended = renter.run(*RENT, *renter.signing, "--copy-out", "misspelt", "--out", tmp_path, "--", "true")

    number = stand.shop.market.booking_count()
    assert (ended.returncode, stand.shop.market.has_time_left(number)) == (2, True)
    renter.party.end_lease(number)
    wait_for(lambda: not stand.launcher.workspaces(), "the workspace to go")


def test_end__draws_near__warns_each_time_saves_a_jobs_results_and_closes_on_time(
    stand, renter, lease, workspace, tmp_path, monkeypatch
):
    monkeypatch.setattr(jobs, "_LOOK_SECONDS", 0.1)
    number, said, saved = lease[0], [], []

    def near(seconds):
        stand.shop.site.advance_to(stand.shop.market.lease(number).booking.end - seconds)

    with ExitStack() as stack:
        stack.enter_context(
            jobs.warning_of_the_end(workspace._replace(say=said.append), lambda: saved.append(1))
        )
        socket = stack.enter_context(shell(stand, workspace.token))
        near(590)
        wait_for(lambda: said, "the first warning")
        assert renter.run("extend", number, "--for", "20m", "--yes", *renter.signing).returncode == 0
        wait_for(lambda: stand.workspace(number).seconds_left > 1200, "the extension")
        for count, seconds in enumerate((590, 110), 2):
            near(seconds)
            wait_for(lambda count=count: len(said) == count, "a warning")
        near(2)
        since = time.monotonic()

        assert (ending(socket), time.monotonic() - since < 4) == ("booking ended", True)

    assert [text.partition(" in ")[2].partition(".")[0] for text in said] == [
        "10 minutes",
        "10 minutes",
        "2 minutes",
    ]
    assert (f"sledger extend {number}" in said[0], saved) == (True, [1])
