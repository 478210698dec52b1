"""A simulated site on the market, whose meters read their holders from the chain."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from sledger.bundles.layout import Hour, samples_file
from sledger.bundles.writing import Companions, write_bundle
from sledger.custodian.custodian import Custodian
from sledger.custodian.recovery import load, read_signed
from sledger.demo.site import SITE, SimulatedSite
from sledger.demo.workload import GPUS, gpu_readings, gpu_uuids, machine_id, sled_watts
from sledger.devices.market import held_in_minute, holders_call
from sledger.meter.courier import Courier
from sledger.meter.observation import Observation
from sledger.meter.sampler import Sampler
from sledger.protocol.billing import Evidence
from sledger.protocol.records import charge_down, sign_record
from sledger.protocol.units import HOUR, MINUTE

# Within a minute, the meters sample at its top, and people act later.
_ACTING_SECOND = 20
_BELIEVED_SECONDS = 180


class MarketSite:
    def __init__(
        self, site: SimulatedSite, custodian: Custodian, meters: list[tuple[Sampler, Courier]]
    ) -> None:
        self._site, self._custodian, self.meters = site, custodian, meters
        self._next_minute = site.first_hour
        site.advance_to(site.first_hour)

    def run_until(self, hour: int, minute: int, faulty: Collection[str] = ()) -> None:
        """Meter up to and including that minute. `faulty` has the UUIDs of GPUs that fail meanwhile."""
        while self._next_minute <= self._site.hour_start(hour) + minute * MINUTE:
            self._site.advance_to(self._next_minute)
            for number, (sampler, _) in enumerate(self.meters):
                sampler.record(self._next_minute, self._observe(number, faulty))
            self._next_minute += MINUTE
        self._site.advance_to(self._next_minute - MINUTE + _ACTING_SECOND)

    def post(self) -> None:
        self._deliver()
        self._custodian.catch_up(self._site.contracts, self._site.now)

    def post_a_cheat(self) -> None:
        """In the next hour to be posted, the site's own key bills one GPU more than the last machine has."""
        site, contracts, key = self._site, self._site.contracts, self._site.keys[0]
        hour = Hour(SITE, contracts.ledger.next_hour(SITE))
        self._deliver()
        # Its first step closes the hour and writes the bundle, and does not post it.
        self._custodian.post(self._custodian.look(contracts, site.now))
        folder = self._custodian.archive.folder(hour)
        *others, last = records = read_signed(folder, hour, contracts.domain)
        companions = [
            Companions.of(load(Evidence, folder / samples_file(each.machine_id))) for each in records
        ]
        seconds, rate = (GPUS + 1) * HOUR, next(contracts.market.offers()).rate
        inflated = replace(
            last, gpu_seconds=seconds, rate_usdc_per_gpu_hour=rate, gross_usdc=charge_down(seconds, rate)
        )
        forged = [*others, sign_record(inflated, contracts.domain, key)]
        contracts.ledger.post_hour(
            *hour, write_bundle(folder, hour, contracts.domain, forged, companions), key
        )

    def _deliver(self) -> None:
        for _, courier in self.meters:
            courier.deliver(self._site.now)

    def _observe(self, number: int, faulty: Collection[str]) -> Observation:
        contracts, uuids = self._site.contracts, gpu_uuids(number)
        with contracts.node.talking() as web3:
            table = web3.eth.call(
                {"to": contracts.market.contract.address, "data": holders_call(machine_id(number))}
            )
        holders = held_in_minute(bytes(table), uuids, self._next_minute, _BELIEVED_SECONDS)
        working = [uuid in holders and uuid not in faulty for uuid in uuids]
        gpus = [
            replace(gpu, health="fault") if gpu.uuid in faulty else gpu
            for gpu in gpu_readings(number, self._next_minute // MINUTE, working)
        ]
        return Observation(holders, gpus, sled_watts(gpus), bills_faults=False)


@contextmanager
def running(site: SimulatedSite) -> Iterator[MarketSite]:
    with ExitStack() as stack:
        custodian, url = stack.enter_context(site.custodian())
        meters = [stack.enter_context(site.meter(number, url)) for number in range(site.workload.machines)]
        yield MarketSite(site, custodian, meters)
