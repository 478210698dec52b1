"""Several nodes of one chain, of which one is in use until it fails."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sledger.chain.contracts import Contracts
from sledger.chain.deployment import Deployment
from sledger.chain.node import Node, NodeError
from sledger.errors import SledgerError


class Endpoints:
    """A whole piece of work runs on one node, so that it never mixes two views of the chain."""

    def __init__(self, deployment: Deployment, urls: Sequence[str], seconds: float) -> None:
        self._deployment = deployment
        self._nodes = [Node.at(url, seconds) for url in urls]
        self._opened: dict[int, Contracts] = {}
        self._current = 0

    def __len__(self) -> int:
        return len(self._nodes)

    def move_on(self) -> None:
        self._current = (self._current + 1) % len(self._nodes)

    @contextmanager
    def connected(self) -> Iterator[Contracts]:
        try:
            if self._current not in self._opened:
                self._opened[self._current] = Contracts(self._nodes[self._current], self._deployment)
        except SledgerError:
            self.move_on()
            raise
        try:
            yield self._opened[self._current]
        except NodeError:
            self.move_on()
            raise
