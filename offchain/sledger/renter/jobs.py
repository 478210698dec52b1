"""Work with nobody watching: warnings of a booking's end, and a command with its files."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from threading import Event, Lock, Thread
from typing import NamedTuple

from sledger.errors import SledgerError, UnreachableError
from sledger.protocol.units import HOUR, MINUTE, count, format_time
from sledger.renter.access import check_token
from sledger.renter.client import POLL_SECONDS, patiently
from sledger.renter.copying import Progress, copy_in, copy_out
from sledger.renter.terminal import Workspace, run_shell
from sledger.wire.node_api import AccessToken, Bearer, WorkspaceStatus
from sledger.wire.terminal import Closed

# How long before the end each warning comes. Only a rental gets the first.
_WARNINGS = (HOUR, 10 * MINUTE, 2 * MINUTE)
_LOOK_SECONDS, _ENDING_SECONDS = 30, 180


class ResultsLeftError(UnreachableError):
    """Some of a job's outputs may exist only in the workspace."""


class Job(NamedTuple):
    """`inputs` go into the workspace's home folder, and `outputs` come into `folder`."""

    words: Sequence[str]
    inputs: Sequence[Path]
    outputs: Sequence[str]
    folder: Path
    showing: Callable[[str], AbstractContextManager[Progress]]


def run_job(workspace: Workspace, job: Job) -> Closed:
    """The outputs are copied even if the command fails. Just before the booking ends, they are rescued."""
    one_copy = Lock()

    def fetch(*, is_final: bool) -> list[str]:
        """Gives what went wrong."""
        failures = []
        with one_copy:
            for source in job.outputs:
                try:
                    with job.showing(source) as progress:
                        left_out = copy_out(workspace, source, job.folder, progress, is_final=is_final)
                    failures += [left_out_warning(left_out)] if left_out else []
                except SledgerError as error:
                    failures.append(str(error))
        return failures

    def rescue() -> None:
        for line in (failures := fetch(is_final=False)):
            workspace.say(line)
        if job.outputs and not failures:
            workspace.say(f"The results so far are in {job.folder}, under names that end in .partial.")

    if job.outputs:
        expires_at = check_token(workspace.node, workspace.booking_id, workspace.token).expires_at
        if expires_at < time.time() + (_status(workspace).seconds_left or 0):
            workspace.say(
                f"The results can be copied out only until {format_time(expires_at)}, when this sign-in ends."
            )
    for source in job.inputs:
        with job.showing(str(source)) as progress:
            copy_in(workspace, source, "", progress)
    closed = None
    try:
        with warning_of_the_end(workspace, rescue):
            closed = run_shell(workspace, job.words)
        failures = fetch(is_final=True) if closed.ending == "exited" else []
    except BaseException as error:
        # To stop the command is to give up its results. To stop their copy is not.
        if not (job.outputs and (closed or isinstance(error, Exception))):
            raise
        raise ResultsLeftError(f"The results were not copied out. {error}".strip()) from None
    if failures:
        raise ResultsLeftError(" ".join(failures))
    return closed


def left_out_warning(names: Sequence[str]) -> str:
    more = f" and {len(names) - 1:,} more" * bool(names[1:])
    return f"Left out {names[0][:200]}{more}. Devices, pipes and links that point outside are not copied."


@contextmanager
def warning_of_the_end(
    workspace: Workspace, at_the_last: Callable[[], None] = lambda: None
) -> Iterator[None]:
    stop = Event()

    def watch() -> None:
        warned, rest = float("inf"), 0.0
        while not stop.wait(rest):
            rest = _LOOK_SECONDS
            with suppress(SledgerError, OSError):
                status = _status(workspace)
                if (left := status.seconds_left) is None:
                    continue
                times = _WARNINGS[status.is_lease :]
                # After an extension, the warnings start again.
                due, before = min((each for each in times if left <= each), default=float("inf")), warned
                rest, warned = min([rest, *(left - each for each in times if each < left)]), due
                if due < before and not stop.is_set():
                    workspace.say(_warning(status, left))
                    if due == times[-1]:
                        at_the_last()

    Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _warning(status: WorkspaceStatus, left: int) -> str:
    number, soon = status.booking_id, count(max(1, round(left / MINUTE)), "minute")
    cure = f"extend {number} --for 1h" if status.is_lease else f"rental extend {number} --term 1d"
    return (
        f"Booking {number} ends in {soon}. Its files are then deleted. "
        f"To extend it: sledger {cure} --keystore FILE"
    )


def end_by_token(workspace: Workspace) -> None:
    """The node's agent sends the transaction, so this is only the node's word that the charge has stopped."""
    workspace.node.ask(AccessToken, "POST", "/v1/tokens/end-lease", Bearer(workspace.token))
    deadline = time.monotonic() + _ENDING_SECONDS
    while patiently(lambda: _status(workspace), _ENDING_SECONDS, UnreachableError).state != "ended":
        if time.monotonic() > deadline:
            number = workspace.booking_id
            raise UnreachableError(f"Lease {number} may still be running. Run `sledger lease end {number}`.")
        time.sleep(POLL_SECONDS)


def _status(workspace: Workspace) -> WorkspaceStatus:
    return workspace.node.ask(WorkspaceStatus, "GET", f"/v1/bookings/{workspace.booking_id}")
