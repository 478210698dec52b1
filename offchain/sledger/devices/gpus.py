"""What a GPU reader returns."""

from dataclasses import dataclass

from sledger.protocol.samples import Health


@dataclass(frozen=True)
class GpuReading:
    """One physical board at one moment. None means that it was not seen, or was out of range."""

    uuid: str
    watts: float | None = None
    millijoules: int | None = None
    activity: int | None = None
    celsius: int | None = None
    ecc_errors: int | None = None
    # From the board's counters alone. `xid` is the last one that the driver raised, however long ago.
    health: Health | None = None
    xid: int | None = None
