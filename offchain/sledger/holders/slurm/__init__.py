"""Who holds which GPU under Slurm: one relay asks the controller, and the meters ask the relay."""

import hmac
import re
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlencode

from pydantic import AfterValidator, Field

from sledger.devices.gpus import Uuids
from sledger.errors import UnreachableError
from sledger.holders import Holder, Host, Read, Source
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import ZERO_HASH, Hash, json_object
from sledger.system.config import ONE_OR_MORE, RelativePath, Text, Url
from sledger.system.files import read_bytes
from sledger.system.http import fetch, origin
from sledger.system.secrets import read_secret

ROUTE = "/v1/holders"

DRIVER_GPUS = Path("/proc/driver/nvidia/gpus")

_CURE = "List the UUIDs in Slurm's order as holders.gpu_order."
_LIMIT = 64 * 1024
_SECONDS = 15
# The relay asks every 60 s, and the controller has 30 s to answer.
_OLDEST_SECONDS = 90


def _gpu_order(order: tuple[str, ...]) -> tuple[str, ...]:
    # AMD's cards go by their serial numbers. An index or a mistyped word is neither.
    is_list = order and all(re.match(r"gpu-|(?=.*[0-9]).{3}", uuid) for uuid in order)
    if order not in (("minor",), ("pci",)) and not is_list:
        raise ValueError('write "minor", "pci", or a list of UUIDs, as `sledger probe` shows them')
    return order


class SlurmSource(Source):
    key_file: RelativePath
    url: Url
    #: This machine's name in Slurm. The default is its host name, without the domain.
    node: Annotated[Text, Field(min_length=1)] | None = None
    gpu_order: Annotated[Uuids, ONE_OR_MORE, AfterValidator(_gpu_order)] | None = None

    def reader(self, host: Host) -> Read:
        name, order = self.node or socket.gethostname().partition(".")[0], self.gpu_order or ("minor",)
        ask = partial(node_holders, self.url, name, read_secret(self.key_file), order)
        return lambda _: {uuid: Holder(holder) for uuid, holder in ask().items()}

    def caution(self) -> str | None:
        if self.gpu_order or driver_order("minor") == driver_order("pci"):
            return None
        return (
            "The GPUs' minor numbers are not in PCI order. Set holders.gpu_order to "
            '"pci" if gres.conf has AutoDetect=nvml, and to "minor" if it lists the files.'
        )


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
            f"{name} did not sign its answer with this meter's holder key. "
            "Give the relay and the meter copies of the custodian's holders.key."
        )
    if answer.problem:
        raise UnreachableError(f"{name} does not know who holds {node}: {answer.problem}.")
    if answer.age_seconds > _OLDEST_SECONDS:
        raise UnreachableError(
            f"{name} last heard from Slurm {answer.age_seconds} s ago. See the relay's log."
        )
    return answer


def node_holders(url: str, node: str, holder_key: bytes, order: Sequence[str]) -> dict[str, bytes]:
    """`order` is the UUIDs themselves, or one word for `driver_order`."""
    answer = ask_relay(url, node, holder_key)
    # Read each time, since minor numbers can change when the driver restarts.
    uuids = driver_order(order[0]) if order[0] in ("minor", "pci") else order
    if answer.gpus != len(uuids) or not all(0 <= index < len(uuids) for index in answer.holders):
        raise UnreachableError(
            f"Slurm has {answer.gpus} GPUs on {node} and this meter knows the order of {len(uuids)}, "
            f"so it cannot tell which GPU an index means. {_CURE} MIG instances cannot be metered."
        )
    return {uuids[index]: holder for index, holder in answer.holders.items()}


def driver_order(order: str) -> list[str]:
    """This machine's lower-case UUIDs, by "minor" number or by "pci" address."""
    # The folders are named by PCI address.
    gpus = [_minor_and_uuid(path) for path in sorted(DRIVER_GPUS.glob("*/information"))]
    if not gpus:
        raise UnreachableError(f"{DRIVER_GPUS} lists no GPU, so Slurm's indexes cannot be mapped. {_CURE}")
    return [uuid for _, uuid in (sorted(gpus) if order == "minor" else gpus)]


def _minor_and_uuid(path: Path) -> tuple[int, str]:
    text = read_bytes(path).decode(errors="replace")
    minor = re.search(r"^Device Minor:\s+([0-9]+)\s*$", text, re.MULTILINE)
    uuid = re.search(r"^GPU UUID:\s+(GPU-[0-9a-fA-F-]+)\s*$", text, re.MULTILINE)
    if not minor or not uuid:
        raise UnreachableError(f"{path} lacks the GPU's minor number or its UUID. {_CURE}")
    return int(minor[1]), uuid[1].lower()
