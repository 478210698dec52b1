"""Valid examples, damaged by bytes and by structure, and what a parser may answer to them."""

import json
import os
import re
import signal
from contextlib import contextmanager
from functools import reduce
from operator import getitem

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from sledger.errors import SledgerError

fuzz = settings(
    max_examples=int(os.environ.get("SLEDGER_FUZZ_EXAMPLES") or 30),
    derandomize=True,
    database=None,
    deadline=None,
    # An example is only a few edits from a valid one, and to shrink a hang takes minutes.
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)

_MOST_CPU_SECONDS = 3
_MOST_REPEATED_BYTES = 40_000
_NUMBERS = [-1, 0, 1, 2, 59, 60, 61, 64, 255, 256, 65_535, 2**31, 2**32, 2**63, 2**64, 10**30, 0.5, 1e308]
_WORDS = [
    *map(str, _NUMBERS),
    *("", " ", "-", ".", "..", "/", "NaN", "+Inf", "1e999", "9" * 5000, "a" * 300, "null", "N/A", "(null)"),
    # Digits that only some of str.isdigit, str.isdecimal and int accept.
    *("\u00b2", "\u0663", "1_0", "0x", "0x" + "00" * 32, "0x" + "ff" * 65, "\0", "\u2028", "\U0001f600"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "1970-01-01T00:00:00Z", "2026-02-30"),
    *("27 Sep 2026 14:00 +9999", "9/27/2026 2:00 PM", "1,024", "1.024,5", "1e-99", "0-99999", "9-0"),
]
_TOKENS = [
    *(word.encode() for word in _WORDS),
    *(bytes([mark]) for mark in b"{}[]()\"',:;=|\\#\n\r\t\xff"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\xed\xa0\x80", b"\\ud800", b"\\u0000"),
]
_VALUES = [None, True, False, [], {}, [[]], [None], {"": {}}, float("nan"), "\ud800", *_NUMBERS, *_WORDS]


class HangError(Exception):
    pass


@contextmanager
def no_hang():
    """Processor time is counted, so that a busy machine does not look like a hang."""

    def give_up(*_):
        raise HangError(f"it computed for over {_MOST_CPU_SECONDS} s")

    before = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@contextmanager
def only_clear_errors(*documented):
    try:
        with no_hang():
            yield
    except (SledgerError, *documented) as error:
        # Encoding shows that a terminal or an HTTP answer can take the message.
        if not str(error).encode().strip():
            raise


@st.composite
def by_bytes(draw, data):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.sampled_from(range(len(data) + 1)))
        end = start + draw(st.sampled_from([0, 1, 1, 2, 5, 40, len(data)]))
        new = draw(st.sampled_from(_TOKENS) | st.binary(max_size=3) | st.just(data[start:end]))
        times = draw(st.sampled_from([1, 1, 1, 1, 0, 2, 300, 100_000]))
        data = data[:start] + new * min(times, _MOST_REPEATED_BYTES // (len(new) or 1)) + data[end:]
    return data


@st.composite
def by_fields(draw, data):
    """Text in which lines, cells or words are replaced, dropped or swapped."""
    for _ in range(draw(st.integers(1, 3))):
        separators = draw(st.sampled_from([rb"(\n)", rb'([\n,|;"= ])', rb"(\W)"]))
        parts = re.split(separators, data)
        places = st.sampled_from(range(0, len(parts), 2))
        parts[draw(places)] = draw(st.sampled_from(_TOKENS) | places.map(parts.__getitem__))
        data = b"".join(parts)
    return data


@st.composite
def by_values(draw, data):
    """JSON in which values are replaced, dropped, nested, repeated or given another key."""
    root = [json.loads(data)]
    for _ in range(draw(st.integers(1, 3))):
        paths = list(_paths(root))
        *way, key = draw(st.sampled_from(paths[1:] or paths))
        parent = reduce(getitem, way, root)
        change = draw(st.sampled_from(["replace", "replace", "borrow", "drop", "nest", "repeat"]))
        if change == "borrow":
            parent[key] = _copy(reduce(getitem, draw(st.sampled_from(paths)), root))
        elif change == "nest":
            parent[key] = [parent[key]]
        elif change == "drop" and way:
            del parent[key]
        elif change == "repeat" and isinstance(parent, dict):
            parent[draw(st.sampled_from(_WORDS))] = _copy(parent[key])
        elif change == "repeat":
            parent.append(_copy(parent[key]))
        else:
            parent[key] = _copy(draw(st.sampled_from(_VALUES)))
    return json.dumps(root[0]).encode()


def damaged_text(data):
    return by_fields(data) | by_bytes(data)


def damaged_json(data):
    return by_values(data) | by_fields(data) | by_bytes(data)


def _copy(value):
    return json.loads(json.dumps(value))


def _paths(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (key,)
            yield from ((key, *path) for path in _paths(value[key]))
