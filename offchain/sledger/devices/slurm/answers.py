"""What the relay tells a meter about its node, and the meter's side of asking."""

import hmac
import secrets
from dataclasses import dataclass, replace
from typing import Literal
from urllib.parse import urlencode

from sledger.errors import UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import ZERO_HASH, Hash, json_object
from sledger.system.http import fetch, origin

ROUTE = "/v1/holders"

_LIMIT = 64 * 1024
_SECONDS = 15
# The relay asks every 60 s, and the controller has 30 s to answer.
_OLDEST_SECONDS = 90


@json_object
@dataclass(frozen=True)
class Answer:
    """`holders` gives the holder id by Slurm's index. With a `problem`, the node's state is not known."""

    version: Literal[1]
    node: str
    nonce: str
    age_seconds: int
    gpus: int
    holders: dict[int, Hash]
    problem: str | None
    mac: Hash = ZERO_HASH


def sealed(answer: Answer, holder_key: bytes) -> Answer:
    # No UTF-8 text starts with this byte, so no account's holder id is a valid seal.
    message = b"\xff" + encode(replace(answer, mac=ZERO_HASH))
    return replace(answer, mac=hmac.digest(holder_key, message, "sha256"))


def ask_relay(url: str, node: str, holder_key: bytes) -> Answer:
    """The nonce makes the answer's age good without a shared clock."""
    nonce, name = secrets.token_hex(16), origin(url)
    query = urlencode({"node": node, "nonce": nonce})
    answer = decode(Answer, fetch(f"{url.rstrip('/')}{ROUTE}?{query}", limit=_LIMIT, seconds=_SECONDS), name)
    genuine = hmac.compare_digest(answer.mac, sealed(answer, holder_key).mac)
    if not genuine or (answer.node, answer.nonce) != (node, nonce):
        raise UnreachableError(
            f"{name} did not seal this answer with this meter's holder key. Give both the custodian's key."
        )
    if answer.problem:
        raise UnreachableError(f"{name} does not know who holds {node}: {answer.problem}.")
    if answer.age_seconds > _OLDEST_SECONDS:
        raise UnreachableError(
            f"{name} last heard from Slurm {answer.age_seconds} s ago. See the relay's log."
        )
    return answer
