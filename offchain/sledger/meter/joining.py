"""A new meter joins its site with a token, writes its own files, and waits for governance to enrol it."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from threading import Event
from typing import Literal

from sledger.devices.exporters import read_exporter
from sledger.devices.nvml import read_nvml
from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.holders.simulated import simulated_uuids
from sledger.meter.config import Gpus, MeterConfig
from sledger.meter.template import create_meter
from sledger.protocol.codec import decode, encode
from sledger.protocol.fields import Time, json_object
from sledger.protocol.signing import Key
from sledger.protocol.units import count
from sledger.system import log
from sledger.system.clock import Clock
from sledger.system.config import read_toml
from sledger.system.files import MIB, read_json, read_text, write_atomically
from sledger.system.health import Complaint
from sledger.system.http import Client, StatusError, TlsError, fetch, origin
from sledger.system.secrets import create_secret, read_secret
from sledger.wire.joining import JOIN_PATH, Join, Token, Welcome

_TICKS_BETWEEN_QUESTIONS, _SECONDS_BEFORE_RETRY = 30, 3
_ANSWER_SECONDS = 20


@json_object
@dataclass(frozen=True)
class _Approval:
    version: Literal[1]
    first_hour: Time


class Joining:
    """Each step keeps what an earlier run did, so the same token serves again on the same machine."""

    def __init__(self, token: Token, path: Path, stop: Event) -> None:
        self._token, self._path, self._stop = token, path, stop
        self._approval = path.with_suffix(".approved")
        self._unreached = Complaint(log.warning, "delivery_failed")
        if not token.custodian.startswith("https://"):
            raise InputError("The token names no https:// address. Use it as `sledger site setup` wrote it.")
        self._config = read_toml(MeterConfig, path) if path.exists() else None
        if self._config and self._config.machine != token.machine_id:
            raise InputError(
                f"{path}: machine: it is {self._config.machine}. Name another file with --config."
            )
        key_file = self._config.key_file if self._config else path.with_name("meter.key")
        self.key = Key(read_secret(key_file) if key_file.exists() else create_secret(key_file))
        self._ca_file = path.with_name("custodian-ca.pem") if token.ca else None
        if self._config:
            self._ca_file = self._config.ca_file
        elif self._ca_file and token.ca:
            write_atomically(self._ca_file, token.ca.encode())

    def set_up(self, gpus: Mapping[str, str], settings: Mapping[str, str]) -> MeterConfig:
        """`gpus` and `settings` go into a new configuration, the first as its `[gpus]` table."""
        # A meter that was approved must go on sampling while its custodian is down.
        if self._config and self._approval.exists():
            return self._config
        welcome = self._ask(None)
        config = self._config or self._create(welcome, gpus, settings)
        self._require_all(len(config.gpus.uuids), welcome, f"{self._path} lists")
        self._ask(len(config.gpus.uuids))
        return config

    def first_hour(self, clock: Clock) -> int:
        """Waits until governance has enrolled the machine."""
        if self._config and self._approval.exists():
            return read_json(_Approval, self._approval).first_hour
        while not (hour := self._ask(None).first_hour):
            self._rest(clock.tick * _TICKS_BETWEEN_QUESTIONS)
        write_atomically(self._approval, encode(_Approval(1, hour)))
        return hour

    def _create(self, welcome: Welcome, given: Mapping[str, str], settings: Mapping[str, str]) -> MeterConfig:
        token, is_simulated = self._token, welcome.holders["source"] == "simulated"
        gpus = {"source": "simulated" if is_simulated else "nvml", **given}
        if gpus["source"] == "simulated":
            uuids = simulated_uuids(token.machine_id, welcome.gpus)
        elif gpus["source"] == "nvml":
            uuids = [gpu.uuid for gpu in read_nvml()]
        else:
            exporter = Gpus.model_validate({**gpus, "uuids": ["none yet"]}).exporter_url
            uuids = [gpu.uuid for gpu in read_exporter(exporter)]
        self._require_all(len(uuids), welcome, f"{gpus['source']} shows")

        self._keep("deployment.json", welcome.deployment, 0o644)
        if welcome.holder_key:
            self._keep("holders.key", welcome.holder_key, 0o600)
        link = {"custodian": token.custodian, **({"ca_file": self._ca_file.name} if self._ca_file else {})}
        top = {"machine": token.machine_id, **link, **settings}
        return create_meter(self._path, top, uuids, {"gpus": gpus, "holders": welcome.holders})

    def _require_all(self, found: int, welcome: Welcome, source: str) -> None:
        if found != welcome.gpus:
            raise InputError(
                f"{source} {count(found, 'GPU')}, and the site's machines file gives "
                f"{self._token.machine_id} {welcome.gpus}. Mend the machine, or mend that file and run "
                "`sledger site setup` again. Then repeat this command."
            )

    def _keep(self, name: str, text: str, mode: int) -> None:
        path = self._path.with_name(name)
        if not path.exists():
            write_atomically(path, text.encode(), mode=mode, replace=False)
        elif read_text(path).strip() != text.strip():
            raise InputError(f"{path}: it is not this site's. Move it, or give a --config in another folder.")

    def _ask(self, gpus: int | None) -> Welcome:
        """Waits for a custodian that is not running. One that cannot be trusted is never sent the token."""
        token = self._token
        body = encode(Join(1, token.machine_id, token.secret, self.key.sign(token.digest), gpus))
        url = token.custodian + JOIN_PATH
        while True:
            try:
                with closing(Client(self._ca_file)) as client:
                    answer = fetch(url, body=body, limit=MIB, seconds=_ANSWER_SECONDS, client=client)
                break
            except TlsError:
                raise
            except UnreachableError as error:
                if isinstance(error, StatusError) and error.status == HTTPStatus.FORBIDDEN:
                    raise InputError(error.body.decode(errors="replace")[:1000]) from None
                self._unreached.make(f"{token.machine_id} is waiting for the custodian. {error}")
                self._rest(_SECONDS_BEFORE_RETRY)
        self._unreached.settle("The custodian is reached.")
        return decode(Welcome, answer, f"The answer of {origin(url)}")

    def _rest(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise SledgerError("Stopped before the machine was approved. Run the same command to go on.")
