"""Where the services get the time."""

import ctypes
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sledger.errors import InputError
from sledger.system.files import read_bytes

# geth's, anvil's and eth-tester's.
DEVELOPMENT_CHAINS = (1337, 31337, 131277322940537)
# More than any struct timex takes, and the state that means unsynchronised.
_TIMEX_BYTES, _TIME_ERROR = 512, 5


class Clock(NamedTuple):
    """`now` gives Unix time. A service looks at it every `tick` real seconds.

    `steady` counts seconds and never steps. A clock without it is meant to jump, and is always believed.
    """

    now: Callable[[], float]
    tick: float
    steady: Callable[[], float] | None = None
    is_synchronised: Callable[[], bool] = lambda: False


def _is_synchronised() -> bool:
    """Whether the kernel says that NTP keeps this clock. Zeros ask, and set nothing."""
    adjtimex = getattr(ctypes.CDLL(None), "adjtimex", None)
    return bool(adjtimex and 0 <= adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES)) < _TIME_ERROR)


WALL_CLOCK = Clock(time.time, tick=1, steady=time.monotonic, is_synchronised=_is_synchronised)


def file_clock(path: Path, chain_id: int) -> Clock:
    """A clock that another program drives by writing Unix seconds to a file, for rehearsals."""
    if chain_id not in DEVELOPMENT_CHAINS:
        raise InputError(
            f"A clock file is for development chains, and this is chain {chain_id}. "
            "Leave out --clock-file, and clockFile in the deployment file."
        )

    def now() -> float:
        try:
            return int(read_bytes(path))
        except ValueError:
            raise InputError(f"{path}: write the time in it as whole Unix seconds.") from None

    return Clock(now, tick=0.02)
