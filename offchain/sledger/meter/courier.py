"""Delivers the buffer to the custodian, oldest hour first."""

from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from threading import Event

from sledger.errors import InputError, SledgerError, UnreachableError
from sledger.meter.buffer import MOST_HOURS, Buffer
from sledger.meter.timekeeper import Timekeeper
from sledger.protocol.codec import decode, encode
from sledger.protocol.units import HOUR, hour_name, hour_of
from sledger.system import log
from sledger.system.health import Complaint
from sledger.system.http import Client, StatusError, fetch, origin
from sledger.wire.uplink import UPLOAD_PATH, Receipt, Upload

_ANSWER_SECONDS = 20


class Uplink:
    def __init__(self, urls: Sequence[str], ca_file: Path | None = None) -> None:
        self._urls = list(urls)
        self._client = Client(ca_file)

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
        self._client.close()

    def _prefer(self, index: int) -> None:
        self._urls = self._urls[index:] + self._urls[:index]

    def ask(self, url: str, upload: Upload) -> Receipt:
        answer = fetch(
            url.rstrip("/") + UPLOAD_PATH,
            body=encode(upload),
            limit=4096,
            seconds=_ANSWER_SECONDS,
            client=self._client,
        )
        return decode(Receipt, answer, f"The answer of {origin(url)}")


# A custodian whose run changes with every answer must not keep the newest hours waiting for ever.
_MOST_FRESH_STARTS = 3


class Courier:
    def __init__(
        self,
        buffer: Buffer,
        custodian: str | Sequence[str],
        *,
        ca_file: Path | None = None,
        timekeeper: Timekeeper | None = None,
        stop: Event | None = None,
    ) -> None:
        self._buffer = buffer
        self._uplink = Uplink([custodian] if isinstance(custodian, str) else custodian, ca_file)
        self._timekeeper = timekeeper
        self._stop = stop or Event()
        self._refusal = Complaint(log.error, "hour_refused")
        self._refused_in: dict[int, int] = {}
        self._now: float | None = None

    def deliver(self, now: float) -> None:
        """Raises if the custodian is out of reach. A refused hour stays buffered and holds up no other."""
        self._now = now
        try:
            self._drain(hour_of(now))
        finally:
            # Ten thousand idle connections would only burden the custodian.
            self._uplink.hang_up()
            for hour_start in self._buffer.forget(hour_of(now)):
                lost = f"the undelivered hour {hour_name(hour_start)} is lost"
                log.error("hour_lost", f"The buffer is at its cap of {MOST_HOURS} hours, so {lost}.")

    def _drain(self, this_hour: int) -> None:
        run, fresh_starts = self._buffer.last_run(), 0
        # With nothing to send, a receipt still tells of a new run, and of the time.
        queue = self._due(this_hour) or [this_hour]
        while queue and not self._stop.is_set():
            hour_start = queue.pop(0)
            try:
                upload = self._buffer.undelivered(hour_start)
            except InputError as error:
                self._refused_in[hour_start] = this_hour
                self._refusal.make(f"The hour {hour_name(hour_start)} is damaged on disk. {error}")
                continue
            receipt = self._send(upload)
            if run not in (None, receipt.run) and fresh_starts < _MOST_FRESH_STARTS:
                changed = f"{self._uplink.custodian} has started or taken over"
                log.info("custodian_changed", f"{changed}, and is offered the unanchored hours again.")
                fresh_starts += 1
                self._refused_in.clear()
                queue = self._due(this_hour)
            else:
                if receipt.count < upload.offset:
                    # The custodian has lost samples that it once had.
                    receipt = self._send(self._buffer.undelivered(hour_start))
                if receipt.refused:
                    self._refused_in[hour_start] = this_hour
                    self._refusal.make(
                        f"The custodian refused the hour {hour_name(hour_start)}: {receipt.refused[:300]!r}"
                    )
            run = receipt.run

    def _due(self, this_hour: int) -> list[int]:
        # An old refusal is unlikely to lift, so it is tried once an hour.
        self._refused_in = {hour: when for hour, when in self._refused_in.items() if when == this_hour}
        return [
            hour_start
            for hour_start in self._buffer.undelivered_hours()
            if hour_start >= this_hour - HOUR or hour_start not in self._refused_in
        ]

    def _send(self, upload: Upload) -> Receipt:
        sent_at = self._timekeeper.clock.now() if self._timekeeper else self._now
        receipt = self._uplink.send(replace(upload, sent_at=sent_at))
        skew = self._timekeeper.hear(receipt.time) if self._timekeeper else None
        self._buffer.acknowledge(upload.hour_start, receipt, self._uplink.custodian, skew)
        return receipt
