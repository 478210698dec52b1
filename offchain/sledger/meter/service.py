"""The meter's two loops. Delivery has its own thread, so that a slow link never costs a minute."""

import logging
import random
from collections.abc import Callable
from contextlib import closing
from threading import Event, Thread

from sledger.chain.deployment import read_deployment
from sledger.errors import SledgerError
from sledger.meter.buffer import Buffer
from sledger.meter.config import MeterConfig
from sledger.meter.courier import Courier
from sledger.meter.sampler import Sampler
from sledger.meter.sources import Sources
from sledger.protocol.signing import Key
from sledger.protocol.units import MINUTE, hour_of
from sledger.system.clock import Clock
from sledger.system.lock import exclusive
from sledger.system.secrets import read_secret

log = logging.getLogger(__name__)

# A reading taken later into the minute than this would not stand for its top.
_LATEST_SECOND = 10


def run_meter(config: MeterConfig, clock: Clock, stop: Event) -> None:
    domain = read_deployment(config.deployment).domain
    key_at = _keys(config)
    sources = Sources(config)
    with exclusive(config.data), closing(Buffer(config.data / "meter.db", domain, config.machine)) as buffer:
        sampler = Sampler(buffer, domain, config.machine, config.gpus.uuids, key_at)
        try:
            sampler.end_hours(clock.now())
        except SledgerError as error:
            log.error("Past hours are not ended yet. %s", error)
        due = Event()
        due.set()
        Thread(target=_deliver, args=(Courier(buffer, config.custodian), clock, due), daemon=True).start()
        log.info("Metering %s with the key %s.", config.machine, key_at(hour_of(clock.now())).address)
        if not config.pdu:
            log.warning("No [[pdu]] is configured, so the sled's watts are null and no energy is recorded.")

        last_minute = None
        while not stop.is_set():
            now = clock.now()
            minute, second = divmod(now, MINUTE)
            if minute != last_minute and second <= _LATEST_SECOND:
                last_minute = minute
                try:
                    sampler.record(now, sources.observe(now))
                except SledgerError as error:
                    log.error("No sample this minute. %s", error)
                due.set()
            stop.wait(min(clock.tick, MINUTE - clock.now() % MINUTE))


def _keys(config: MeterConfig) -> Callable[[int], Key]:
    key = Key(read_secret(config.key_file))
    if config.next_key is None:
        return lambda _: key
    next_key, from_hour = Key(read_secret(config.next_key.key_file)), config.next_key.from_hour
    return lambda hour_start: next_key if hour_start >= from_hour else key


def _deliver(courier: Courier, clock: Clock, due: Event) -> None:
    retry = None
    while True:
        due.wait(retry)
        due.clear()
        # At random, so that a site's meters do not all come back at once.
        retry = clock.tick * random.uniform(5, 15)
        try:
            courier.deliver(clock.now())
            retry = None
        except SledgerError as error:
            log.warning("Samples stay buffered. %s", error)
        except Exception:
            log.exception("Samples stay buffered after an unexpected error.")
