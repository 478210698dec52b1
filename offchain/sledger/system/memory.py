"""For a process that handles samples or rows in bulk."""

import gc


def collect_rarely() -> None:
    """They make no cycles, and looking for them at the usual rate takes a third of the time."""
    gc.set_threshold(200_000)
