"""Delivers the buffer to the custodian, oldest hour first."""

import logging

from sledger.meter.buffer import Buffer
from sledger.protocol.codec import decode, encode
from sledger.protocol.units import HOUR, hour_name, hour_of
from sledger.protocol.uplink import UPLOAD_PATH, Receipt, Upload
from sledger.system.http import fetch, origin

log = logging.getLogger(__name__)

_KEEP_DELIVERED = 7 * 24 * HOUR


class Courier:
    def __init__(self, buffer: Buffer, custodian: str) -> None:
        self._buffer = buffer
        self._url = custodian.rstrip("/") + UPLOAD_PATH
        self._refused_in: dict[int, int] = {}

    def deliver(self, now: float) -> None:
        """Raises if the custodian is out of reach. A refused hour stays buffered and holds up no other."""
        this_hour = hour_of(now)
        for hour_start in self._buffer.undelivered_hours():
            # An old refusal is unlikely to lift, so it is tried once an hour.
            if hour_start < this_hour - HOUR and self._refused_in.get(hour_start) == this_hour:
                continue
            if refusal := self._deliver_hour(hour_start):
                self._refused_in[hour_start] = this_hour
                log.error("The custodian refused the hour %s: %r", hour_name(hour_start), refusal[:300])
        self._buffer.forget_delivered(before=this_hour - _KEEP_DELIVERED)

    def _deliver_hour(self, hour_start: int) -> str | None:
        upload = self._buffer.undelivered(hour_start)
        receipt = self._send(upload)
        if receipt.count < upload.offset:
            # The custodian has lost samples that it once had.
            receipt = self._send(self._buffer.undelivered(hour_start))
        return receipt.refused

    def _send(self, upload: Upload) -> Receipt:
        answer = fetch(self._url, body=encode(upload), limit=4096, seconds=20)
        receipt = decode(Receipt, answer, f"The answer of {origin(self._url)}")
        self._buffer.acknowledge(upload.hour_start, receipt)
        return receipt
