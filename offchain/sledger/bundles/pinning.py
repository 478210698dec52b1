"""A hosted service that speaks the IPFS Pinning Service API. It fetches what it pins over IPFS."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal
from urllib.parse import quote, urlencode

from sledger.errors import UnreachableError
from sledger.protocol.codec import decode
from sledger.protocol.fields import format_cid, is_cid, parse_cid
from sledger.system.files import MIB
from sledger.system.http import origin, request

_PAGE, _MOST_PAGES = 1000, 1000
_STATUSES = ("failed", "queued", "pinning", "pinned")


@dataclass(frozen=True)
class _Pin:
    cid: str


@dataclass(frozen=True)
class PinStatus:
    requestid: str
    status: Literal["failed", "queued", "pinning", "pinned"]
    created: datetime
    pin: _Pin
    # The service's own IPFS addresses.
    delegates: tuple[str, ...] | None = None


@dataclass(frozen=True)
class _PinResults:
    count: int
    results: tuple[PinStatus, ...] | None


@dataclass(frozen=True)
class PinningService:
    url: str = field(repr=False)
    token: str = field(repr=False)

    @property
    def name(self) -> str:
        return f"The pinning service at {origin(self.url)}"

    def pins(self, most_pages: int = _MOST_PAGES) -> dict[bytes, PinStatus]:
        """By CID. Of several requests for one, that which has got furthest."""
        found: list[PinStatus] = []
        query = {"status": ",".join(_STATUSES), "limit": str(_PAGE)}
        for _ in range(most_pages):
            page = decode(_PinResults, self._ask(f"?{urlencode(query, safe=',')}"), self.name)
            found += page.results or ()
            if not page.results or len(page.results) >= page.count:
                break
            query["before"] = min(each.created for each in page.results).isoformat()
        found.sort(key=lambda each: _STATUSES.index(each.status))
        return {parse_cid(each.pin.cid): each for each in found if is_cid(each.pin.cid)}

    def add(self, cid: bytes, name: str, origins: list[str], failed: PinStatus | None) -> PinStatus:
        """In place of a request that has `failed`, if there is one."""
        path = f"/{quote(failed.requestid, safe='')}" if failed else ""
        pin = {"cid": format_cid(cid), "name": name, "origins": origins[:20]}
        return decode(PinStatus, self._ask(path, pin), self.name)

    def _ask(self, path: str, pin: dict[str, Any] | None = None) -> bytes:
        status, _, body = request(
            self.url.rstrip("/").removesuffix("/pins") + "/pins" + path,
            body=json.dumps(pin).encode() if pin else None,
            headers={"Authorization": f"Bearer {self.token}"},
            limit=16 * MIB,
            seconds=60,
        )
        if status not in (200, 202):
            cure = (
                "Check the account's funds"
                if status == 409
                else "Check its address, its token and its limits"
            )
            raise UnreachableError(f"{self.name} answered HTTP {status}. {cure}.")
        return body
