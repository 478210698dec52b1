"""Who holds which GPU by the market's table. It speaks JSON-RPC itself, since web3 would double a meter."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle

from pydantic import Field

from sledger.chain.deployment import read_deployment
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.holders import Holder, Host, Read, Source
from sledger.protocol.fields import keccak, pack_id, parse_hex, to_hex
from sledger.protocol.units import MINUTE
from sledger.system.config import RelativePath, Urls
from sledger.system.http import fetch_object, origin

_ANSWER_SECONDS = 6
_BLOCK_ARRIVAL_SECONDS = 5
_MAX_BYTES = 64 * 1024


class MarketSource(Source):
    rpc: Urls
    max_age_seconds: int = Field(default=180, ge=1, strict=True)
    # Allowed, since the file that `meter init` writes has it. A booking's ref is its own holder id.
    key_file: RelativePath | None = None

    def reader(self, host: Host) -> Read:
        market = read_deployment(host.deployment).contracts.get("Market")
        if market is None:
            raise InputError(
                f"{host.deployment}: contracts.Market: it is missing; use the file that has the market"
            )
        table = MarketTable(self.rpc, market, host.machine, host.uuids, self.max_age_seconds)
        return lambda now: {uuid: Holder(ref) for uuid, ref in table.holders(now).items()}


def holders_call(machine_id: str) -> bytes:
    return keccak(b"holdersOf(bytes32)")[:4] + pack_id(machine_id)


def held_in_minute(answer: bytes, uuids: Sequence[str], now: float, max_age: int) -> dict[str, bytes]:
    """The ref of each GPU whose booking covers the top of this minute, by UUID."""
    words = [answer[offset : offset + 32] for offset in range(0, len(answer), 32)]
    if len(words) < 3:
        raise UnreachableError(
            "The RPC endpoint has no Market there. Check holders.rpc and the deployment file."
        )
    if len(words) != 3 + 3 * len(uuids):
        raise InputError(
            f"The Registry lists {int.from_bytes(words[2])} GPUs, and gpus.uuids has {len(uuids)}. "
            "List every GPU there."
        )
    if (age := now - int.from_bytes(words[0])) > max_age:
        raise UnreachableError(
            f"The RPC endpoint's last block is {age:.0f} s old, over the {max_age} s limit. Let it catch up."
        )
    top = now - now % MINUTE
    return {
        uuid: ref
        for uuid, ref, start, end in zip(uuids, words[3::3], words[4::3], words[5::3], strict=True)
        if int.from_bytes(start) <= top < int.from_bytes(end)
    }


class MarketTable:
    """Stays with one RPC endpoint until it fails."""

    def __init__(
        self, urls: Sequence[str], market: str, machine_id: str, uuids: Sequence[str], max_age: int
    ) -> None:
        call = {"to": market, "data": to_hex(holders_call(machine_id))}
        self._request = json.dumps(
            {"jsonrpc": "2.0", "id": 1, "method": "eth_call", "params": [call, "latest"]}
        ).encode()
        self._machine_id, self._uuids, self._max_age = machine_id, uuids, max_age
        self._node_count, self._urls = len(urls), cycle(urls)
        self._url = next(self._urls)

    def holders(self, now: float) -> dict[str, bytes]:
        started = time.monotonic()
        block_time, held = self._read(now)
        # A block from the minute's last seconds may still be on its way, with a lease that it starts.
        wait = _BLOCK_ARRIVAL_SECONDS - now % MINUTE - (time.monotonic() - started)
        if block_time < now - now % MINUTE and len(held) < len(self._uuids) and wait > 0:
            time.sleep(wait)
            with suppress(SledgerError):
                held |= held_in_minute(self._ask(), self._uuids, now, self._max_age)
        return held

    def _read(self, now: float) -> tuple[int, dict[str, bytes]]:
        failures = []
        for _ in range(self._node_count):
            try:
                answer = self._ask()
                return int.from_bytes(answer[:32]), held_in_minute(answer, self._uuids, now, self._max_age)
            except SledgerError as error:
                failures.append(str(error))
                self._url = next(self._urls)
        raise UnreachableError(" ".join(failures))

    def _ask(self) -> bytes:
        answer = fetch_object(self._url, body=self._request, limit=_MAX_BYTES, seconds=_ANSWER_SECONDS)
        try:
            return parse_hex(answer["result"])
        except (ValueError, LookupError, TypeError):
            raise UnreachableError(
                f"{origin(self._url)} did not give the holders: {str(answer)[:200]!r}. "
                f"Check holders.rpc, and that the Registry lists {self._machine_id}."
            ) from None
