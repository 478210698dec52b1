"""Runs the commands that a page of the manual shows, as they stand there, and checks what they print.

A `console` block shows each command after `$`, with lines of its output below. An `sh` block shows only
commands, so the test must say what each of those prints.
"""

import re
import shlex
import signal
from contextlib import contextmanager
from threading import Event, current_thread, main_thread
from unittest.mock import patch

from tests.support.docs import code_blocks

_STOPS = signal.SIGTERM, signal.SIGINT
# Only what the page says of its reader's world is changed, to what the test has.
NAMES = {"CR-IAD4-07-04": "SIM-0001", "IAD-4": "SIM-1"}
# What differs in every run: an address or a hash, a CID, and a date with its time. They match their like.
_VARYING = r"0x[0-9a-fA-F…]+", r"baf[a-z2-7…]+", r"\d{4}-\d\d(?:-\d\d(?:T[\d:]+Z?)?)?"


def shown_steps(page, *languages):
    """Each command in blocks of those languages, with the output that the page shows for it."""
    for language, block in code_blocks(page):
        if language in languages:
            steps = re.split(r"(?m)^\$ " if language == "console" else "\n", block.replace("\\\n", ""))
            yield from (step.partition("\n")[::2] for step in steps if step)


def shown_commands(page):
    return [step for step in shown_steps(page, "sh", "console") if step[0].startswith("sledger ")]


def follow(page, run, names, before=None, statuses=None, prints=None):
    """By words in a command: what happens `before` it, its status if not 0, and part of what it `prints`.

    `run` gives the status, and then each stream of output.
    """
    assert shown_commands(page)
    for line, shown in shown_commands(page):
        for happen in _given(before, line):
            happen()
        status, *streams = result = run(typed := _renamed(line, NAMES | names))
        assert status == next(iter(_given(statuses, line)), 0), f"{typed}\n{result}"
        expected = [*shown.splitlines(), *(f"…{part}…" for part in _given(prints, line))]
        printed = "\n".join(text.decode() if isinstance(text, bytes) else text for text in streams)
        assert expected, f"Show in {page}, or give in `prints`, what this prints: {line}\n{printed}"
        missing = missing_lines(printed, [_renamed(text, NAMES | names) for text in expected])
        assert not missing, f"{typed}\nIt did not print {missing}, but:\n{printed}"


def missing_lines(printed, expected):
    """Those that are not a whole line of the output, but for their spacing. … stands for anything."""
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    if expected == ["……"]:
        return ["nothing"] if any(lines) else []

    def is_printed(text):
        parts = re.split(f"({'|'.join(_VARYING)}|…)", " ".join(text.split()))
        pattern = "".join(_like(part) if odd % 2 else re.escape(part) for odd, part in enumerate(parts))
        return any(re.fullmatch(pattern, line) for line in lines)

    return [text for text in expected if text.strip() and not is_printed(text)]


def _like(part):
    return next((kind for kind in _VARYING if re.fullmatch(kind, part)), ".*")


def _given(by_words, line):
    return [value for words, value in (by_words or {}).items() if words in line]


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
