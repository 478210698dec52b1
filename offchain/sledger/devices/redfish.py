"""Redfish: a BMC's settings, one login to it, and its resources and collections."""

import json
import re
import time
from threading import Lock
from typing import Annotated, Any, Self
from urllib.parse import urljoin, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sledger.devices.endpoint import Endpoint, header_token
from sledger.devices.gpus import Uuid
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.system import log
from sledger.system.config import RelativePath
from sledger.system.files import MIB
from sledger.system.http import Reply, json_object_in, origin
from sledger.system.secrets import read_password

ROOT = "/redfish/v1"

_SECONDS = 10
_MOST_REDIRECTS = 3
_MOST_PAGES = 32
_MOST_MEMBERS = 1024
# BMCs lock an account after a few refused logins.
_LOGIN_PAUSE_SECONDS = 600

Resource = dict[str, Any]


def _resource_path(text: str) -> str:
    path = "/" + text.strip().strip("/")
    if not path.startswith(f"{ROOT}/"):
        raise ValueError(f"write a resource's path, like {ROOT}/Chassis/1")
    return path


def _property_keys(text: object) -> list[str]:
    # A name may have dots in it, so they separate only where there is no slash.
    keys = re.split("/" if "/" in str(text) else r"\.", str(text).strip().strip("/"))
    if not isinstance(text, str) or not all(keys):
        raise ValueError('write the path of a property, like "Oem/Acme/Name"')
    return keys


ResourcePath = Annotated[str, AfterValidator(_resource_path)]
Property = Annotated[tuple[str, ...], BeforeValidator(_property_keys)]


class Bmc(Endpoint):
    """The `[bmc]` table. The keys from `chassis` on replace what would be discovered."""

    user: Annotated[str, Field(min_length=1)] | None = None
    password_file: RelativePath | None = None
    #: The Redfish path of the server's chassis, if the meter does not find it by itself.
    chassis: ResourcePath | None = None
    #: The Redfish path of the resource with the server's watts, if the meter does not find it by itself.
    power: ResourcePath | None = None
    #: The path to a vendor's own property that holds the watts, in place of the standard ones.
    power_property: Property | None = None
    #: Each GPU's Redfish path, by its UUID, for a BMC that does not report UUIDs.
    gpus: dict[Uuid, ResourcePath] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_bmc(self) -> Self:
        if urlsplit(self.url).path.rstrip("/") not in ("", "/redfish", ROOT):
            raise ValueError("`url` is the BMC's address alone, like https://10.0.0.7; remove its path")
        if bool(self.user) != bool(self.password_file):
            raise ValueError("`user` and `password_file` go together; give both, or neither")
        if self.user:
            self.refuse_clear_text("password")
        if len(set(self.gpus.values())) < len(self.gpus):
            raise ValueError("`gpus` gives two GPUs one resource; give each its own")
        return self


def dig(value: object, *keys: str) -> Any:
    """None where a key or a list's index is absent. BMCs leave out, and mistype, almost anything."""
    for key in keys:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key) if isinstance(value, dict) else None
    return value


def links(value: object, *keys: str) -> list[str]:
    """Where a property leads, be it one link or a list of them."""
    found = dig(value, *keys)
    targets = (dig(item, "@odata.id") for item in (found if isinstance(found, list) else [found]))
    return [target.rstrip("/") for target in targets if isinstance(target, str)]


class Session:
    """Threads share its one login, since a BMC has few."""

    def __init__(self, bmc: Bmc) -> None:
        self.bmc = bmc
        self.name = origin(bmc.url)
        self._lock = Lock()
        self._token: str | None = None
        self._location: str | None = None
        self._refused: tuple[str, float] | None = None
        self._closed = False

    def get(self, link: str) -> Resource | None:
        """None if the BMC has no such resource."""
        token = self._login(expired=None)
        reply = self._get(link, token)
        if reply.status == 401 and token:
            reply = self._get(link, self._login(expired=token))
        if reply.status == 404:
            return None
        if reply.status in (401, 403):
            cure = "Let `user` read it." if token else "Set `user` and `password_file`."
            raise UnreachableError(f"{self.name} refused to show {link!r} (HTTP {reply.status}). {cure}")
        if reply.status != 200:
            raise UnreachableError(f"{self.name} answered HTTP {reply.status} for {link!r}. See its log.")
        return json_object_in(reply.body, self.name)

    def members(self, link: str) -> list[str]:
        """A collection's members, each once, from all its pages."""
        members: dict[str, None] = {}
        page = self.get(link)
        if page is None:
            return []
        for _ in range(_MOST_PAGES):
            members |= dict.fromkeys(links(page, "Members"))
            following = page.get("Members@odata.nextLink")
            if len(members) > _MOST_MEMBERS:
                break
            if not following:
                return list(members)
            if (page := self.get(str(following))) is None:
                raise UnreachableError(f"{self.name} lacks a page of {link!r}. Try again.")
        raise UnreachableError(
            f"{self.name}: {link!r} has over {_MOST_PAGES} pages or {_MOST_MEMBERS} members. "
            "Check that the address is one server's BMC."
        )

    def close(self) -> None:
        with self._lock:
            self._closed = True
            token, self._token = self._token, None
        if token and self._location:
            try:
                self._send("DELETE", self._location, {"X-Auth-Token": token})
            except SledgerError as error:
                log.warning(
                    "logout_failed",
                    f"Logging out of the BMC failed, so the session is left to time out. {error}",
                )

    def _login(self, expired: str | None) -> str | None:
        with self._lock:
            if self._closed:
                raise UnreachableError(f"{self.name}: the session is closed.")
            if self.bmc.password_file and self._token in (None, expired):
                self._token = None
                self._token = self._new_token(read_password(self.bmc.password_file))
            return self._token

    def _new_token(self, password: str) -> str:
        refusal = InputError(f"{self.name} refused the login. Check `user` and {self.bmc.password_file}.")
        if self._refused and self._refused[0] == password and time.monotonic() < self._refused[1]:
            raise refusal
        body = json.dumps({"UserName": self.bmc.user, "Password": password}).encode()
        sessions = f"{ROOT}/SessionService/Sessions"
        reply = self._send("POST", sessions, {}, body)
        if reply.status in (400, 401, 403):
            self._refused = password, time.monotonic() + _LOGIN_PAUSE_SECONDS
            raise refusal
        if reply.status not in (200, 201, 204):
            raise UnreachableError(
                f"{self.name} answered HTTP {reply.status} to the login. "
                "Check that Redfish is turned on, and that the BMC has a session free."
            )
        self._location = reply.headers.get("Location")
        return header_token(reply.headers.get("X-Auth-Token", ""), self.name)

    def _get(self, link: str, token: str | None) -> Reply:
        for _ in range(_MOST_REDIRECTS + 1):
            reply = self._send("GET", link, {"X-Auth-Token": token} if token else {})
            if reply.status not in (301, 302, 307, 308):
                break
            link = reply.headers.get("Location", "")
        return reply

    def _send(self, method: str, link: str, headers: dict[str, str], body: bytes | None = None) -> Reply:
        return self.bmc.send(
            self._path(link), method=method, headers=headers, limit=MIB, seconds=_SECONDS, body=body
        )

    def _path(self, link: str) -> str:
        try:
            target = urljoin(f"{self.name}/", link)
            at_home = _server(target) == _server(self.name)
        except ValueError:
            at_home = False
        if not at_home:
            raise UnreachableError(
                f"{self.name} points to another host, port or scheme, which is not followed. "
                "Set `url` to the address that the BMC calls itself by."
            )
        return urlsplit(target)._replace(scheme="", netloc="", fragment="").geturl() or "/"


def _server(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
