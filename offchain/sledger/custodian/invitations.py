"""The one-time tokens with which meters join, and the key that each machine has joined with.

Each invitation is a file in the custodian's `data`. It has only the hash of its token's secret.
"""

import hmac
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from sledger.custodian.config import CustodianConfig
from sledger.errors import InputError
from sledger.governance.machines_file import Enrolment
from sledger.protocol.codec import encode
from sledger.protocol.fields import Address, Hash, Time, json_object
from sledger.protocol.listings import Machine
from sledger.protocol.signing import recover
from sledger.protocol.units import DAY, count
from sledger.system import log
from sledger.system.files import make_folder, read_json, read_text, reporting, waiting_for, write_atomically
from sledger.wire.joining import GpuCount, Join, Token, Welcome, join_digest

TOKEN_DAYS = 7


class UnwelcomeError(InputError):
    """Its message is for whoever tried to join."""


@json_object
@dataclass(frozen=True)
class Invitation:
    version: Literal[1]
    digest: Hash
    # By the wall clock, even in a rehearsal.
    expires_at: Time
    url: str
    ca: str | None
    gpus: GpuCount
    holders: dict[str, str]
    key: Address | None = None
    gpus_found: GpuCount | None = None


class Invitations:
    def __init__(self, config: CustodianConfig) -> None:
        self._config, self.folder = config, config.data / "invitations"

    def find(self, machine_id: str) -> Invitation | None:
        path = self._path(machine_id)
        return read_json(Invitation, path) if path.exists() else None

    def any_open(self) -> bool:
        # A damaged file must not keep a custodian from starting.
        with suppress(InputError):
            return any(not each.gpus_found for each in self._all())
        return False

    def invite(
        self, rows: Sequence[Enrolment], url: str, ca: str | None, holders: dict[str, str], tokens: Path
    ) -> Iterator[str]:
        """A token that has been used, or that still works, is never replaced. Yields what to warn of."""
        with reporting(self.folder, "write"):
            make_folder(self.folder)
        with waiting_for(self.folder):
            ports = {urlsplit(each.url).port for each in self._all()}
            if ports and urlsplit(url).port not in {*ports, self._config.listen[1]}:
                raise InputError(
                    f"--url: the custodian listens on port {self._config.listen[1]}. Give the --url that you "
                    "gave at first, or change `listen` in its configuration."
                )
            for row in rows:
                name, old = row.machine_id, self.find(row.machine_id)
                if old and (old.key or ((old.url, old.ca) == (url, ca) and time.time() < old.expires_at)):
                    new = replace(old, gpus=row.gpus, holders=holders)
                else:
                    token = Token(1, name, url, ca, secrets.token_bytes(32))
                    write_atomically(tokens / f"{name}.token", encode(token), mode=0o600)
                    expires_at = int(time.time()) + TOKEN_DAYS * DAY
                    new = Invitation(1, token.digest, expires_at, url, ca, row.gpus, holders)
                if new != old:
                    self._save(name, new)
                if old and old.digest != new.digest:
                    yield f"{name} has a new token, since its old one would not work any more."
                if old and old.gpus_found and old.holders != holders:
                    yield f"{name} joined with another holder source. Change [holders] in its meter.toml."

    def joined_key(self, row: Enrolment) -> str | None:
        """Only once its meter has found as many GPUs as the row has, since an enrolment cannot be mended."""
        invitation = self.find(row.machine_id)
        return invitation.key if invitation and invitation.gpus_found == row.gpus else None

    def answer(self, join: Join, listed: Mapping[str, Machine]) -> Welcome:
        name, key = join.machine_id, recover(join_digest(join.secret), join.signature)
        if key is None or not self.folder.exists():
            raise _unknown(name)
        machine, config = listed.get(name), self._config
        with waiting_for(self.folder):
            invitation = self._accept(join, key, machine)
        on_market = invitation.holders["source"] == "market"
        return Welcome(
            config.site,
            invitation.gpus,
            invitation.holders,
            read_text(config.deployment),
            None if on_market else read_text(config.holder_key_file),
            max(each.from_hour for each in machine.meter_keys if each.address == key) if machine else None,
        )

    def _accept(self, join: Join, key: str, machine: Machine | None) -> Invitation:
        name, old = join.machine_id, self.find(join.machine_id)
        if not (old and hmac.compare_digest(old.digest, join_digest(join.secret))):
            raise _unknown(name)
        if machine and all(each.address != key for each in machine.meter_keys):
            raise UnwelcomeError(
                f"{name} is enrolled with another meter key. Run this command in the folder that has that "
                f"key. If it is lost, have governance run `sledger machine set-meter {name} {key}` first."
            )
        if not machine and old.key not in (None, key):
            raise UnwelcomeError(
                f"The token of {name} has been used by the key {old.key}. If that key is lost or not yours, "
                f"delete {self._path(name)} on the custodian's host, and run `sledger site setup` again."
            )
        if old.key is None and time.time() >= old.expires_at:
            raise UnwelcomeError(
                f"The token of {name} is over {TOKEN_DAYS} days old. Run `sledger site setup` for a new one."
            )
        new = replace(old, key=key, gpus_found=join.gpus or old.gpus_found)
        if new != old:
            self._save(name, new)
        if new.gpus_found != old.gpus_found:
            joined = f"{name} has joined with {count(join.gpus or 0, 'GPU')} and the key {key}."
            log.info("joined", f"{joined} Next, governance runs `sledger site approve`.", machine=name)
        return new

    def _all(self) -> Iterator[Invitation]:
        return (read_json(Invitation, path) for path in self.folder.glob("*.json"))

    def _path(self, machine_id: str) -> Path:
        return self.folder / f"{machine_id}.json"

    def _save(self, machine_id: str, invitation: Invitation) -> None:
        write_atomically(self._path(machine_id), encode(invitation, indent=2), mode=0o600)


def _unknown(machine_id: str) -> UnwelcomeError:
    return UnwelcomeError(
        f"This custodian has no such token for {machine_id}. Use the newest that `sledger site setup` wrote."
    )
