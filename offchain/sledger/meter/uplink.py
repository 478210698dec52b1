"""The way to the site's custodian, at whichever of its addresses answers."""

import ssl
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from requests import Session

from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.protocol.codec import decode, encode
from sledger.protocol.uplink import UPLOAD_PATH, Receipt, Upload
from sledger.system.http import StatusError, fetch, origin

_ANSWER_SECONDS = 20


class Uplink:
    def __init__(self, urls: Sequence[str], ca_file: Path | None = None) -> None:
        if ca_file:
            _check_authorities(ca_file)
        self._urls = list(urls)
        self._ca_file = ca_file
        self._session = Session()

    @property
    def custodian(self) -> str:
        """The one that answered last, without any password."""
        return origin(self._urls[0])

    def send(self, upload: Upload) -> Receipt:
        failures = []
        for index, url in enumerate(self._urls):
            try:
                receipt = self.ask(url, upload)
            except SledgerError as error:
                if isinstance(error, StatusError) and error.status == HTTPStatus.TOO_MANY_REQUESTS:
                    self._prefer(index)
                    raise StatusError(f"{origin(url)} is busy, and asks for a pause.", error.status) from None
                failures.append(str(error))
            else:
                self._prefer(index)
                return receipt
        raise UnreachableError(" ".join(failures))

    def hang_up(self) -> None:
        """Close the connection. The next upload opens another."""
        self._session.close()

    def _prefer(self, index: int) -> None:
        self._urls = self._urls[index:] + self._urls[:index]

    def ask(self, url: str, upload: Upload) -> Receipt:
        answer = fetch(
            url.rstrip("/") + UPLOAD_PATH,
            body=encode(upload),
            limit=4096,
            seconds=_ANSWER_SECONDS,
            ca_file=self._ca_file,
            session=self._session,
        )
        return decode(Receipt, answer, f"The answer of {origin(url)}")


def _check_authorities(ca_file: Path) -> None:
    try:
        ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(
            f"{ca_file}: {cause}. Set `ca_file` to the PEM certificate of the custodian's issuer."
        ) from None
