"""The custodian as a process: it takes samples all the time, and keeps trying to post."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from threading import Event

from sledger.bundles.kubo import Kubo
from sledger.chain.contracts import Contracts
from sledger.chain.keystore import open_keystore
from sledger.custodian.config import CustodianConfig
from sledger.custodian.custodian import Custodian, ForeignRootError
from sledger.custodian.outages import Outages
from sledger.custodian.server import serving
from sledger.custodian.store import Store
from sledger.custodian.tenancies import read_tenancies
from sledger.errors import SledgerError
from sledger.protocol.uplink import Receipt, Upload
from sledger.system.clock import Clock
from sledger.system.lock import exclusive
from sledger.system.secrets import read_password

log = logging.getLogger(__name__)

_TICKS_BETWEEN_STEPS = 5
_REPEAT_COMPLAINT_SECONDS = 60


def run_custodian(config: CustodianConfig, clock: Clock, stop: Event) -> None:
    read_tenancies(config.contracts)
    keys = [open_keystore(key.keystore, read_password(key.password_file)) for key in config.key]
    contracts = Contracts.open(config.deployment, config.rpc)
    with (
        exclusive(config.data),
        closing(Store(config.data / "custodian.db", contracts.domain, config.site)) as store,
    ):
        custodian = Custodian(
            site=config.site,
            contracts=contracts,
            store=store,
            keys=keys,
            contracts_file=config.contracts,
            bundles=config.bundles,
            kubo=Kubo(config.kubo) if config.kubo else None,
            grace_seconds=config.grace_seconds,
        )
        custodian.follow_registry()
        outages = Outages()

        def take(upload: Upload) -> Receipt:
            with outages.storing():
                return custodian.take(upload, clock.now())

        def step() -> bool:
            with outages.stepping() as recovering:
                if recovering:
                    custodian.drain_until = clock.now() + config.drain_seconds
                return custodian.step(clock.now())

        host, port = config.listen
        with serving(host, port, take) as port:
            log.info("Taking samples for %s on %s:%d.", config.site, host, port)
            _keep_posting(step, clock, stop)


def _keep_posting(step: Callable[[], bool], clock: Clock, stop: Event) -> None:
    complaint, repeat_at = "", 0.0
    while not stop.is_set():
        try:
            if step():
                continue
            complaint = ""
        except SledgerError as error:
            if str(error) != complaint or time.monotonic() >= repeat_at:
                complaint, repeat_at = str(error), time.monotonic() + _REPEAT_COMPLAINT_SECONDS
                log.log(logging.CRITICAL if isinstance(error, ForeignRootError) else logging.ERROR, complaint)
        stop.wait(clock.tick * _TICKS_BETWEEN_STEPS)
