"""Kubo's RPC API: publishing a folder, and fetching one."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from aleph_cid import write_folder_car
from ipfshttpclient import Client
from ipfshttpclient.exceptions import Error as KuboError

from sledger.bundles.copies import Limits, unpack_tar
from sledger.bundles.layout import MAX_FILE_BYTES, folder_cid
from sledger.bundles.sources import BUNDLE_SECONDS, FILE_SECONDS, Location
from sledger.errors import UnreachableError
from sledger.protocol.codec import decode
from sledger.protocol.fields import format_cid, is_cid, parse_cid
from sledger.system.http import fetch, origin, stream

# ipfshttpclient causes this on every call. Our urllib3 stops short of the version that it warns of.
warnings.filterwarnings("ignore", "The 'strict' parameter", FutureWarning)


# A century of hours.
_MAX_PIN_LIST_BYTES = 256 * 1024 * 1024


@dataclass(frozen=True)
class _PinList:
    Keys: dict[str, object] | None = None


@dataclass(frozen=True)
class Kubo:
    url: str

    def read(self, location: Location, name: str) -> bytes:
        command = self._command("cat", location.cid) + f"/{name}"
        return fetch(command, body=b"", limit=MAX_FILE_BYTES, seconds=FILE_SECONDS)

    def download(self, location: Location, target: Path, limits: Limits) -> None:
        self._get(self._command("get", location.cid), target, limits)

    def pins(self, name: str = "") -> set[bytes]:
        """The CIDs of the pinned folders whose pin has this in its name."""
        command = f"{self._api}/pin/ls?type=recursive&name={quote(name, safe='')}"
        answer = fetch(command, body=b"", limit=_MAX_PIN_LIST_BYTES, seconds=BUNDLE_SECONDS)
        listed = decode(_PinList, answer, f"The pins of {origin(self.url)}").Keys
        return {parse_cid(cid) for cid in listed or () if is_cid(cid)}

    def publish(self, folder: Path, limits: Limits, name: str = "") -> bytes:
        """Pin the folder under `name`, read it back from Kubo's own disk, and return its CID."""
        with tempfile.TemporaryDirectory() as scratch:
            car, copy = Path(scratch, "folder.car"), Path(scratch, "copy")
            cid = parse_cid(write_folder_car(folder, car, cid_version=1))
            self._import(car, cid, name)
            copy.mkdir()
            self._get(self._command("get", cid) + "&offline=true", copy, limits)
            if folder_cid(copy) != cid:
                raise UnreachableError(
                    f"Kubo at {origin(self.url)} gave other bytes back for {format_cid(cid)}."
                )
        return cid

    def _import(self, car: Path, cid: bytes, name: str) -> None:
        parts = urlsplit(self.url)
        family = "ip6" if ":" in str(parts.hostname) else "dns"
        port = parts.port or (443 if parts.scheme == "https" else 80)
        try:
            with Client(
                f"/{family}/{parts.hostname}/tcp/{port}/{parts.scheme}",
                base=f"{parts.path.rstrip('/')}/api/v0".lstrip("/"),
                auth=(unquote(parts.username), unquote(parts.password or "")) if parts.username else None,
                timeout=(10, BUNDLE_SECONDS),
            ) as client:
                # Pinned apart, since an import cannot name its pin. The client insists on some answer.
                client.dag.imprt(str(car), opts={"pin-roots": "false", "stats": "true"})
                client.pin.add(format_cid(cid), opts={"name": name}, offline=True)
        except KuboError as error:
            raise UnreachableError(
                f"Kubo at {origin(self.url)} did not pin {format_cid(cid)} ({type(error).__name__}). "
                "Check that it is up, and that this is its API address and not its gateway."
            ) from None

    def _get(self, command: str, target: Path, limits: Limits) -> None:
        chunks = stream(command, body=b"", limit=limits.archive_bytes, seconds=BUNDLE_SECONDS)
        unpack_tar(chunks, target, limits, origin(self.url))

    @property
    def _api(self) -> str:
        return f"{self.url.rstrip('/')}/api/v0"

    def _command(self, name: str, cid: bytes) -> str:
        return f"{self._api}/{name}?arg=/ipfs/{format_cid(cid)}"
