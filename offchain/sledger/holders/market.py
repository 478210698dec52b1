"""Who holds which GPU by the market's table. It does without web3, which would double a meter."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import ClassVar

from pydantic import Field

from sledger.chain.deployment import MAX_BLOCK_AGE, read_deployment
from sledger.chain.rpc import BRIEFLY, Endpoint, NodeError, RevertError, Rpc
from sledger.errors import InputError, SledgerError
from sledger.holders import Holder, Host, Read, Source
from sledger.protocol.fields import keccak, pack_id, parse_hex, to_hex
from sledger.protocol.units import MINUTE
from sledger.system.clock import DEVELOPMENT_CHAINS
from sledger.system.config import RelativePath, Urls
from sledger.system.files import read_bytes, write_atomically

_ANSWER_SECONDS = 6
# A block from a minute's last seconds may still be on its way, with a lease that it starts.
_BLOCK_ARRIVAL_SECONDS, _SPREAD_SECONDS = 5, 30
# A call is tried again until this second of the minute.
_LAST_SECOND, _LEAST_PATIENCE = 45, 5


class MarketSource(Source):
    read_seconds: ClassVar[int] = 55

    rpc: Urls
    #: An endpoint whose last block is older counts as stalled. The deployment file can change the default.
    max_age_seconds: int = Field(default=MAX_BLOCK_AGE, ge=1, strict=True)
    #: Not used by this source. It is allowed because the file that `sledger meter init` writes has it.
    key_file: RelativePath | None = None

    def reader(self, host: Host) -> Read:
        deployment = read_deployment(host.deployment)
        market = deployment.contracts.get("Market")
        if market is None:
            raise InputError(
                f"{host.deployment}: contracts.Market: it is missing; "
                "use a deployment file that includes the market"
            )
        max_age = (
            self.max_age_seconds
            if "max_age_seconds" in self.model_fields_set
            else deployment.max_block_age_seconds
        )
        delay = 0 if deployment.chain_id in DEVELOPMENT_CHAINS else turn_of(host.machine)
        table = MarketTable(self.rpc, market, host.machine, host.uuids, max_age, delay)
        owner, saved = _owner(host), None

        def read(now: float) -> Mapping[str, Holder]:
            nonlocal saved
            held = table.holders(now)
            # The first word is the block's time, which is not worth a write.
            if host.memory and table.last and table.last[32:] != saved:
                write_atomically(host.memory, owner + table.last)
                saved = table.last[32:]
            return {uuid: Holder(ref) for uuid, ref in held.items()}

        return read

    def last_seen(self, host: Host, now: float) -> Mapping[str, Holder] | None:
        with suppress(SledgerError):
            if host.memory and (kept := read_bytes(host.memory)).startswith(_owner(host)):
                return {
                    uuid: Holder(ref) for uuid, ref in held_in_minute(kept[32:], host.uuids, now, inf).items()
                }
        return None


def _owner(host: Host) -> bytes:
    """Heads the saved table, so that one of another market or machine is not believed."""
    deployment = read_deployment(host.deployment)
    return keccak(f"{deployment.chain_id} {deployment.contracts.get('Market')} {host.machine}".encode())


def turn_of(machine_id: str) -> float:
    """The second of each minute at which this machine calls."""
    return _BLOCK_ARRIVAL_SECONDS + _SPREAD_SECONDS * int.from_bytes(keccak(machine_id.encode())[:2]) / 2**16


def holders_call(machine_id: str) -> bytes:
    return keccak(b"holdersOf(bytes32)")[:4] + pack_id(machine_id)


def held_in_minute(answer: bytes, uuids: Sequence[str], now: float, max_age: float) -> dict[str, bytes]:
    """The ref of each GPU whose booking covers the top of this minute, by UUID."""
    words = [answer[offset : offset + 32] for offset in range(0, len(answer), 32)]
    if len(words) < 3:
        raise NodeError(
            "The chain has no Market at the deployment file's address. Check that file and holders.rpc.", 1
        )
    if len(words) != 3 + 3 * len(uuids):
        raise InputError(
            f"The Registry lists {int.from_bytes(words[2])} GPUs, and gpus.uuids has {len(uuids)}. "
            "List all of the machine's GPUs in gpus.uuids."
        )
    if (age := now - int.from_bytes(words[0])) > max_age:
        raise NodeError(
            f"The RPC endpoint's last block is {age:.0f} s old, over the {max_age} s limit. Let it catch up.",
            BRIEFLY,
        )
    top = now - now % MINUTE
    return {
        uuid: ref
        for uuid, ref, start, end in zip(uuids, words[3::3], words[4::3], words[5::3], strict=True)
        if int.from_bytes(start) <= top < int.from_bytes(end)
    }


class MarketTable:
    """One call a minute, `delay` seconds after its top, so that a site's meters do not all call at once."""

    def __init__(
        self,
        urls: Sequence[str],
        market: str,
        machine_id: str,
        uuids: Sequence[str],
        max_age: int,
        delay: float = 0,
    ) -> None:
        self._rpc = Rpc([Endpoint(url, _ANSWER_SECONDS) for url in urls], patience=0)
        self._market, self._machine_id, self._uuids = market, machine_id, uuids
        self._max_age, self._delay = max_age, delay
        self.last: bytes | None = None

    def holders(self, now: float) -> dict[str, bytes]:
        started, second = time.monotonic(), now % MINUTE
        # Not the first time, when a person may be waiting for `doctor`.
        if self.last is not None:
            time.sleep(max(0, self._delay - second))
        # The last round must end before the meter stops waiting.
        last_second = min(
            _LAST_SECOND, MarketSource.read_seconds - 1 - _ANSWER_SECONDS * len(self._rpc.endpoints)
        )
        patience = max(_LEAST_PATIENCE, last_second - second - (time.monotonic() - started))
        self.last, held = self._rpc.run(partial(self._read, now), patience)
        return held

    def _read(self, now: float, endpoint: Endpoint) -> tuple[bytes, dict[str, bytes]]:
        try:
            table = self._call(endpoint, holders_call(self._machine_id))
            held = held_in_minute(table, self._uuids, now, self._max_age)
            before = held_in_minute(self.last, self._uuids, now, inf) if self.last else {}
            # A lease that was ended since the top of the minute has already left the table.
            for ref in {*before.values()} - {*held.values()}:
                number = self._call(endpoint, keccak(b"idOf(bytes32)")[:4] + ref)
                booking = self._call(endpoint, keccak(b"getBooking(uint256)")[:4] + number)
                if int.from_bytes(booking[64:96]) > now - now % MINUTE:
                    held |= {uuid: ref for uuid in before if before[uuid] == ref}
        except (RevertError, ValueError, TypeError):
            raise NodeError(
                f"The RPC endpoint {endpoint.name} did not give the holders. "
                f"Check holders.rpc, and that the Registry lists {self._machine_id}.",
                rounds=1,
            ) from None
        return table, held

    def _call(self, endpoint: Endpoint, data: bytes) -> bytes:
        return parse_hex(endpoint.ask("eth_call", {"to": self._market, "data": to_hex(data)}, "latest"))
