"""A meter's tallies as a file, for a keeper that cannot get them from the custodian."""

from contextlib import ExitStack, closing
from typing import NamedTuple

from sledger.errors import InputError
from sledger.meter.buffer import Buffer, reading
from sledger.meter.config import MeterConfig, read_keys
from sledger.meter.sampler import Sampler
from sledger.meter.status import require_buffer
from sledger.protocol.codec import decode
from sledger.protocol.signing import Domain
from sledger.protocol.tallies import TALLY_WINDOW, Tally, TallyFile
from sledger.protocol.units import HOUR
from sledger.system.files import exclusive


class Export(NamedTuple):
    file: TallyFile
    # The hours of bookings that it lacks, since they are not signed yet or are damaged on disk.
    left_out: int


def export_tallies(config: MeterConfig, domain: Domain, now: float) -> Export:
    """The fewest tallies that cover every hour which has ended, and which the market still takes."""
    require_buffer(config)
    _end_hours(config, domain, now)
    tallies: list[Tally] = []
    covered_from: dict[bytes, int] = {}
    left_out = 0
    with reading(config.database, domain, config.machine) as db:
        for hour_start, holder, body in db.execute(
            "SELECT hour_start, holder, coalesce(tally, '') FROM bookings JOIN hours USING (hour_start)"
            " WHERE NOT withheld AND hour_start BETWEEN ? AND ? ORDER BY 1 DESC, 2 DESC",
            (now - HOUR - TALLY_WINDOW, now - HOUR),
        ):
            if hour_start < covered_from.get(holder, now):
                try:
                    tallies.append(decode(Tally, body, ""))
                    covered_from[holder] = tallies[-1].first_hour
                except InputError:
                    left_out += 1
    return Export(TallyFile(1, domain.chain_id, domain.ledger, tuple(reversed(tallies))), left_out)


def _end_hours(config: MeterConfig, domain: Domain, now: float) -> None:
    """In the buffer itself, so that the meter finds them ended when it starts, and signs no other value."""
    with ExitStack() as stack:
        try:
            stack.enter_context(exclusive(config.data))
        except InputError:
            # The meter runs and ends its own hours, or this user may only read.
            return
        buffer = stack.enter_context(closing(Buffer(config.database, domain, config.machine)))
        Sampler(buffer, domain, config.machine, config.gpus.uuids, read_keys(config)).end_hours(now)
