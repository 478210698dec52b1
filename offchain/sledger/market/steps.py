"""What a keeper or a challenger reports."""

from typing import NamedTuple


class Step(NamedTuple):
    """With neither a transaction nor an error, there was nothing to send."""

    description: str
    transaction: str | None = None
    error: str | None = None
