"""The site's one client of the Slurm controller. However many meters ask it, it asks once a minute."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from typing import Annotated, Literal, Self

from aiohttp import web
from pydantic import Field, StrictBool, model_validator

from sledger.errors import SledgerError
from sledger.holders import holder_id
from sledger.holders.slurm import ROUTE, Answer, sealed
from sledger.holders.slurm.cluster import Held, Unknown, read_cluster
from sledger.holders.slurm.controllers import Scontrol, Slurmrestd
from sledger.protocol.codec import encode
from sledger.protocol.units import MINUTE
from sledger.system import log
from sledger.system.config import RelativePath, Section, host_and_port
from sledger.system.secrets import read_secret
from sledger.system.service import Tasks
from sledger.system.web import application, in_background

# So that the answer is fresh at the top of the minute, when the meters sample.
_ASK_AT_SECOND = 50


class RelayConfig(Section):
    version: Literal[1]
    #: Where the meters reach the relay.
    listen: Annotated[tuple[str, int], host_and_port(8720)] = "127.0.0.1"  # type: ignore[assignment]
    #: A copy of the custodian's `holder_key_file`, the secret that hides the names of accounts.
    holder_key_file: RelativePath
    #: The `scontrol` program to run, if it is not on the PATH.
    scontrol: Annotated[str, Field(min_length=1)] | None = None
    #: Ask Slurm's REST service, in place of running `scontrol`.
    slurmrestd: Slurmrestd | None = None
    #: Leave a GPU unbilled if a job has only part of it. Otherwise its machine takes no samples.
    skip_shared: StrictBool = False

    @model_validator(mode="after")
    def _one_way_to_ask(self) -> Self:
        if self.scontrol and self.slurmrestd:
            raise ValueError("`scontrol` and [slurmrestd] are two ways to ask Slurm; keep one")
        return self


def ask_slurm(config: RelayConfig) -> dict[str, Held | Unknown]:
    controller = config.slurmrestd or Scontrol(config.scontrol or "scontrol")
    return read_cluster(controller, skip_shared=config.skip_shared)


class Relay:
    def __init__(self, config: RelayConfig) -> None:
        self._config = config
        self._key = read_secret(config.holder_key_file)
        self._latest: tuple[float, dict[str, Held | Unknown] | None] = time.monotonic(), None

    def refresh(self) -> None:
        asked = time.monotonic()
        try:
            nodes = ask_slurm(self._config)
        except SledgerError as error:
            # The last answer goes too, or a dead controller would go on billing.
            self._latest = asked, None
            log.error("unsampled", f"No host is sampled this minute. {error}")
            return
        self._latest = asked, nodes
        if unknown := [(name, state) for name, state in nodes.items() if isinstance(state, Unknown)]:
            name, state = unknown[0]
            log.warning(
                "unsampled",
                f"{len(unknown)} of {len(nodes)} hosts are not sampled. {name!r}: {state.reason}.",
            )

    def answer(self, node: str, nonce: str) -> Answer:
        asked, nodes = self._latest
        age = int(time.monotonic() - asked)
        if nodes is None:
            state: Held | Unknown = Unknown("Slurm has not answered. See the relay's log")
        else:
            state = nodes.get(node, Unknown("Slurm has no such node. Set holders.node to its NodeName"))
        if isinstance(state, Unknown):
            return sealed(Answer(1, node, nonce, age, 0, {}, state.reason), self._key)
        holders = {index: holder_id(self._key, account) for index, account in state.accounts.items()}
        return sealed(Answer(1, node, nonce, age, state.gpus, holders, None), self._key)


def run_relay(config: RelayConfig, stop: Event) -> None:
    relay = Relay(config)

    def refresh() -> float:
        relay.refresh()
        # The second is added since a wait can end a little early by the wall clock.
        return 1 + (_ASK_AT_SECOND - 1 - time.time()) % MINUTE

    with serving(relay, config.listen) as port:
        log.info("started", f"Serving Slurm's holders on {config.listen[0]}:{port}.")
        Tasks(stop).repeat("slurm", refresh, MINUTE)


@contextmanager
def serving(relay: Relay, address: tuple[str, int]) -> Iterator[int]:
    """Serve in the background, and yield the port."""

    async def holders(request: web.Request) -> web.Response:
        answer = relay.answer(request.query.get("node", ""), request.query.get("nonce", ""))
        return web.Response(body=encode(answer), content_type="application/json")

    app = application()
    app.router.add_get(ROUTE, holders)
    with in_background(app, *address, "`listen`") as port:
        yield port
