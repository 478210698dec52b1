"""Where the services get the time."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sledger.errors import InputError
from sledger.system.files import read_bytes

DEVELOPMENT_CHAINS = (1337, 31337)


class Clock(NamedTuple):
    """`now` gives Unix time. A service looks at it every `tick` real seconds.

    `steady` counts seconds and never steps. A clock without it is meant to jump, and is always believed.
    """

    now: Callable[[], float]
    tick: float
    steady: Callable[[], float] | None = None


WALL_CLOCK = Clock(time.time, tick=1, steady=time.monotonic)


def file_clock(path: Path, chain_id: int) -> Clock:
    """A clock that another program drives by writing Unix seconds to a file, for rehearsals."""
    if chain_id not in DEVELOPMENT_CHAINS:
        raise InputError(
            f"--clock-file is for development chains, and this is chain {chain_id}. Leave it out."
        )

    def now() -> float:
        try:
            return int(read_bytes(path))
        except ValueError:
            raise InputError(f"{path}: write the time in it as whole Unix seconds.") from None

    return Clock(now, tick=0.02)
