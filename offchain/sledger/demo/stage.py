"""Where the demo runs: its output folder and its chain."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sledger.demo.chain import DevChain, InProcessChain, anvil
from sledger.errors import InputError
from sledger.protocol.units import HOUR, day_of
from sledger.system.files import reporting

SAVED_CHAIN = "anvil-state.json"
INDEX = "index.db"

_LABEL = "SIMULATED.txt"
_LABEL_TEXT = "`sledger demo` wrote this folder. Its machines, tenants and readings are simulated.\n"


def _prepare_folder(out: Path) -> None:
    """Only what an earlier demo wrote is ever removed."""
    with reporting(out, "write"):
        out.mkdir(parents=True, exist_ok=True)
        if (out / _LABEL).exists():
            shutil.rmtree(out / "bundles", ignore_errors=True)
            for path in (out / SAVED_CHAIN, *out.glob(f"{INDEX}*")):
                path.unlink(missing_ok=True)
        elif taken := [
            name for name in ("bundles", "deployment.json", SAVED_CHAIN, INDEX) if (out / name).exists()
        ]:
            raise InputError(f"{out}: it has a {taken[0]} that the demo did not write. Choose another --out.")
        (out / _LABEL).write_text(_LABEL_TEXT)


@contextmanager
def open_chain(rpc: str | None, out: Path, hours: int) -> Iterator[tuple[DevChain, str]]:
    """The chain, and what to call it. `out` is cleared only once a chain that was named has answered."""
    chain = DevChain.running_at(rpc) if rpc else None
    _prepare_folder(out)
    if chain:
        yield chain, f"the chain at {chain.node.name}"
    elif shutil.which("anvil"):
        # On the day before the site's first, so that the simulated hours end last midnight.
        start = day_of(day_of(time.time()) - hours * HOUR) - 12 * HOUR
        with anvil(start, "--dump-state", str(out / SAVED_CHAIN)) as url:
            yield DevChain.running_at(url), "anvil"
    else:
        yield InProcessChain(), "an EVM inside this process"
