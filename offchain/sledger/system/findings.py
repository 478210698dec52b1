"""What a `doctor` command finds."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from sledger.errors import SledgerError


class Finding(NamedTuple):
    """Unless it passed, `detail` says how to mend it."""

    name: str
    status: Literal["passed", "warning", "failed", "skipped"]
    detail: str


class Caution(SledgerError):  # noqa: N818 (it is no error)
    """A check raises this for what works now, and should still be seen to."""


def examine(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "passed", check())
    except Caution as caution:
        return Finding(name, "warning", str(caution))
    except SledgerError as error:
        return Finding(name, "failed", str(error))
