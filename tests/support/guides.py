"""Runs the commands that a page of the manual shows, as they stand there."""

import re
import shlex
import signal
from contextlib import contextmanager
from threading import Event, current_thread, main_thread
from unittest.mock import patch

from tests.support.shared import ROOT

_STOPS = signal.SIGTERM, signal.SIGINT
# Only what the page says of its reader's world is changed, to what the test has.
NAMES = {"CR-IAD4-07-04": "SIM-0001", "IAD-4": "SIM-1"}


def shown_commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return [line for line in "".join(blocks).replace("\\\n", "").splitlines() if line.startswith("sledger ")]


def follow(page, run, names, before=None, statuses=None):
    """By words in a command, `before` gives what happens ahead of it, and `statuses` its exit if not 0."""
    assert shown_commands(page)
    for line in shown_commands(page):
        for words, happen in (before or {}).items():
            if words in line:
                happen()
        expected = next((status for words, status in (statuses or {}).items() if words in line), 0)
        result = run(typed := _renamed(line, NAMES | names))
        assert result[0] == expected, f"{typed}\n{result}"


def _renamed(line, names):
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda name: str(names[name[0]]), line)


def in_this_process(sledger):
    def run(line):
        words = shlex.split(re.split(r" [|&]", line)[0], comments=True)
        with _stopping_any_service():
            return sledger(*words[1:])

    return run


class _SetAtRest(Event):
    def wait(self, timeout=None):
        if timeout != 0 and current_thread() is main_thread():
            self.set()
        return super().wait(timeout)


@contextmanager
def _stopping_any_service():
    """A command that runs until it is stopped ends when it has started, and first has nothing to do."""
    handlers = [*map(signal.getsignal, _STOPS)]
    try:
        with patch("sledger.cli.services.Event", _SetAtRest):
            yield
    finally:
        for number, handler in zip(_STOPS, handlers, strict=True):
            signal.signal(number, handler)
