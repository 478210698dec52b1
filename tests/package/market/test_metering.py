"""The meter and the custodian, on the market."""

import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Timer

import pytest

from sledger.billing.agreements import Agreements
from sledger.bundles.layout import ProofFile
from sledger.chain.rpc import NodeError
from sledger.custodian.closing import terms_of
from sledger.custodian.posts import View
from sledger.demo.site import SITE
from sledger.demo.workload import MODEL, gpu_uuids
from sledger.devices.gpus import GpuReading, GpuTracker
from sledger.errors import InputError
from sledger.holders.market import MarketSource, MarketTable, turn_of
from sledger.market import Policy
from sledger.meter.config import MeterConfig
from sledger.meter.sources import Sources
from sledger.protocol.fields import keccak
from sledger.protocol.signing import abi_words
from sledger.protocol.units import HOUR, MINUTE
from sledger.system.config import read_toml
from sledger.system.files import read_json
from tests.package.meter.installed import Installed
from tests.package.meter.test_service import monitored
from tests.support.market import FIRST, FUNDS, RATE, SECOND
from tests.support.outside import outside
from tests.support.programs import closed_port
from tests.support.sites import edit_json

UUIDS = gpu_uuids(0)
ADDRESSES = [f"0000:1{number}:00.0" for number in range(8)]


@pytest.fixture
def configure(shop, tmp_path):
    def configure(*urls, machine=FIRST, uuids=UUIDS, rpc=None, pci=None):
        path = tmp_path / "meter.toml"
        addresses = ", ".join(f'{uuid} = "{address}"' for uuid, address in (pci or {}).items())
        path.write_text(
            f"""version = 1
            machine = "{machine}"
            deployment = "deployment.json"
            custodian = "{shop.site.rpc}"
            key_file = "meter.key"
            data = "data"
            gpus = {{ source = "none", uuids = {uuids}, pci = {{ {addresses} }} }}
            holders = {{ source = "Market", rpc = {rpc or [*urls, shop.site.rpc]} }}"""
        )
        return path

    return configure


@pytest.fixture
def sources(configure):
    return lambda *urls, **options: Sources(read_toml(MeterConfig, configure(*urls, **options)))


def ref_of(shop, rule, number):
    return keccak(abi_words(31337, int(rule.address, 16), number))


def test_observe__bookings__hold_their_gpus_only_at_the_tops_of_minutes_within_them(shop, sources):
    meter, start = sources(), shop.site.first_hour
    (
        shop.lease(90, gpus=[1, 2]),
        shop.lease(600, gpus=[3], ready=False),
        shop.renter.book(FIRST, [7], 1, FUNDS),
    )
    lease, rental = ref_of(shop, shop.market.leases, 1), ref_of(shop, shop.market.rentals, 3)

    def held_at(seconds):
        shop.site.advance_to(start + seconds)
        return meter.observe(start + seconds).holders

    assert held_at(59) == {}
    assert held_at(MINUTE + 55) == {UUIDS[1]: lease, UUIDS[2]: lease}
    assert (held_at(2 * MINUTE), held_at(HOUR - 1)) == ({}, {})
    assert (held_at(HOUR), held_at(2 * HOUR)) == ({UUIDS[7]: rental}, {})


def test_sample__a_gpu_is_faulty_or_gone__has_no_holder_there(shop, sources):
    shop.lease(600, gpus=4)
    shop.site.advance_to(now := shop.site.first_hour + MINUTE)
    readings = [
        GpuReading(UUIDS[0], health="fault"),
        GpuReading(UUIDS[1], health="warning"),
        GpuReading(UUIDS[2], watts=70),
    ]

    seen = sources().observe(now)._replace(gpus=readings, passed_through=())

    assert list(seen.sample(now, GpuTracker(UUIDS)).holders.values()) == [(1, 2)]


def test_observe__first_node_is_down__asks_the_next_and_believes_none_that_is_behind(shop, sources, caplog):
    with closed_port() as port:
        meter = sources(f"http://user:secret@127.0.0.1:{port}/secret")

        assert meter.observe(shop.site.now).holders == {}
        assert meter.observe(shop.site.now + 300).holders is None

    assert ("Let it catch up" in caplog.text, "secret" in caplog.text) == (True, False)


def test_observe__the_deployment_allows_older_blocks__believes_them(shop, sources):
    edit_json(shop.site.deployment, maxBlockAgeSeconds=600)

    assert sources().observe(shop.site.now + 300).holders == {}


def test_probe__wrong_machine_or_too_few_gpus__names_the_cure(sledger, configure):
    unlisted = sledger("probe", "holders", "--config", configure(machine="nobody"))
    short = sledger("probe", "holders", "--config", configure(uuids=UUIDS[:4]))

    assert (unlisted.code, "that the Registry lists nobody" in unlisted.err) == (2, True)
    assert (short.code, "lists 8 GPUs, and gpus.uuids has 4" in short.err) == (2, True)


def test_meter__does_not_load_web3():
    check = "import sys, sledger.meter.service; sys.exit('web3' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_close__two_bookings_on_one_machine__bills_each_under_its_ref_at_its_rate(shop):
    shop.lease(120)
    shop.provider.report_ready(
        shop.renter.open_lease(shop.provider.quote_lease(shop.renter.address, FIRST, 2, "", 60, 10**6))
    )

    shop.meter(0, 3)

    lines = read_json(ProofFile, shop.site.bundles / SITE / f"2026-09-27T12/proofs/{FIRST}.json").leases
    assert {(line.tenant_ref, line.gpu_seconds, line.rate_usdc_per_gpu_hour) for line in lines} == {
        (ref_of(shop, shop.market.leases, 1), 120, RATE),
        (ref_of(shop, shop.market.leases, 2), 120, 10**6),
    }


def test_close__a_rental_is_extended_at_another_rate__bills_each_hour_at_its_own(shop):
    rental = shop.renter.book(FIRST, 1, 1, FUNDS)
    shop.provider.set_offer(SITE, MODEL, Policy(16, 10**6, 10**6))
    shop.metering.run_until(1, 1)
    shop.renter.extend_rental(rental, 1, FUNDS)

    shop.meter(2, 1)

    files = (shop.site.bundles / SITE / f"2026-09-27T{hour}/proofs/{FIRST}.json" for hour in (13, 14))
    lines = [line for file in files for line in read_json(ProofFile, file).leases]
    assert [line.rate_usdc_per_gpu_hour for line in lines] == [RATE, 10**6]


def test_terms__node_may_not_have_seen_a_booking__are_not_given_until_it_has_caught_up(shop):
    hour, unseen = shop.site.first_hour, ref_of(shop, shop.market.leases, 1)

    def terms(last_block_time):
        view = View(shop.contracts, SITE, None, hour, 1, last_block_time, hour + HOUR, hour + HOUR)
        return terms_of(view, Agreements(version=1), hour, [unseen])

    with pytest.raises(NodeError, match="may lack its bookings"):
        terms(hour + 30 * MINUTE)
    assert terms(hour + HOUR) == {}


def table_of(shop, url, delay=0):
    return MarketTable([url], shop.market.contract.address, FIRST, UUIDS, 180, delay)


def test_holders__the_block_that_starts_a_lease_arrives_after_the_top_of_the_minute__still_counts_it(shop):
    table, top, lease = (
        table_of(shop, shop.site.rpc, delay=5),
        shop.site.first_hour + MINUTE,
        shop.lease(600, ready=False),
    )
    table.holders(top - MINUTE)
    late_block = Timer(0.1, shop.provider.report_ready, [lease])

    late_block.start()
    held = table.holders(top + 2)
    late_block.join()

    assert held == {UUIDS[0]: ref_of(shop, shop.market.leases, lease)}


@pytest.mark.parametrize(("ended_at", "counts"), [(-10, False), (10, True)])
def test_holders__a_lease_has_left_the_table__counts_if_it_covered_the_top_of_the_minute(
    shop, ended_at, counts
):
    lease, table, top = shop.lease(600), table_of(shop, shop.site.rpc), shop.site.first_hour + 2 * MINUTE
    assert table.holders(top - MINUTE)
    shop.site.advance_to(top + ended_at)
    shop.renter.end_lease(lease)

    assert bool(table.holders(top)) is counts


def test_holders__forty_meters_at_once_on_fifteen_calls_a_second__none_loses_its_minute(shop):
    shop.lease(600)
    with outside(shop.site.rpc, calls_a_second=15, limits_vary=True) as proxy, ThreadPoolExecutor(40) as pool:
        held = list(
            pool.map(lambda _: table_of(shop, proxy.url).holders(shop.site.first_hour + MINUTE), range(40))
        )

    assert ([len(each) for each in held], proxy.troubles["limit"] > 0) == ([1] * 40, True)


@pytest.mark.parametrize(
    ("outage", "why"), [("paused", "a pause"), ("stalled", "catch up"), ("hung", "is up")]
)
def test_observe__the_chain_is_out_of_reach__counts_the_last_bookings_until_their_end(
    shop, configure, outage, why, monkeypatch
):
    lease, top = shop.lease(600), shop.site.first_hour + MINUTE
    held, memory = {UUIDS[0]: ref_of(shop, shop.market.leases, lease)}, shop.folder / "holders.last"
    with outside(shop.site.rpc) as proxy:
        config = read_toml(MeterConfig, configure(rpc=[proxy.url]))
        meter = Sources(config, memory)
        assert (meter.observe(top).holders, meter.stale.standing) == (held, None)
        if outage == "paused":
            proxy.limit_every, proxy.retry_after = 1, "600"
        elif outage == "hung":
            monkeypatch.setattr(MarketSource, "read_seconds", 0)

        # The chain has had no block since.
        assert [meter.observe(top + n * MINUTE).holders for n in (4, 9, 10)] == [held, held, {}]
        assert why in meter.stale.standing.removeprefix("It counts the bookings that it last saw")
        assert Sources(config, memory).observe(top + 5 * MINUTE).holders == held
        other_machine = read_toml(MeterConfig, configure(rpc=[proxy.url], machine=SECOND))
        assert Sources(other_machine, memory).observe(top + 5 * MINUTE).holders is None


def test_run__restarts_while_the_chain_is_stalled__goes_on_sampling_and_says_so(shop, sledger):
    shop.lease(HOUR)
    meter, top = (
        Installed(
            sledger,
            shop.folder,
            "--monitor",
            "127.0.0.1:0",
            "--custodian",
            shop.site.rpc,
            machine=FIRST,
            uuids=UUIDS,
        ),
        shop.site.first_hour,
    )
    meter.edit('\nfile = "holders.json"', "")
    meter.edit('source = "file"', f'source = "market"\nrpc = "{shop.site.rpc}"')
    meter.set_clock(top + MINUTE)
    with monitored(meter) as process:
        process.wait_for("samples_total", 1)
        assert process.metrics()["sledger_meter_holders_stale"] == 0

    meter.set_clock(top + 10 * MINUTE)
    with monitored(meter) as process:
        process.wait_for("samples_total", 1)
        process.wait_for("gpus_unseen", 1)
        metrics, health = process.metrics(), process.health().text
        assert (metrics["sledger_meter_holders_stale"], metrics["sledger_meter_source_up leases"]) == (1, 0)
        assert ("that it last saw" in health, "does not see 1 booked GPU" in health) == (True, True)

        shop.site.advance_to(top + 11 * MINUTE)
        meter.set_clock(top + 11 * MINUTE)
        process.wait_for("samples_total", 2)
        assert process.metrics()["sledger_meter_holders_stale"] == 0


@pytest.fixture
def bus(tmp_path, monkeypatch):
    """A simulated sysfs, with the machine's GPUs bound to vfio among other devices."""
    monkeypatch.setattr("sledger.devices.pci.DEVICES", devices := tmp_path / "devices")
    others = {
        "0000:10:00.1": ("0x040300", "vfio-pci"),
        "0000:02:00.0": ("0x030000", "ast"),
        "0000:03:00.0": ("0x030200", None),
        "0000:04:00.0": ("0x068000", "vfio-pci"),
    }
    for address, (kind, driver) in (dict.fromkeys(ADDRESSES, ("0x030200", "vfio-pci")) | others).items():
        (device := devices / address).mkdir(parents=True)
        (device / "class").write_text(f"{kind}\n")
        (device / "config").write_bytes(b"\xde\x10" + bytes(62))
        if driver:
            (device / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
    return devices


def fall_off(device):
    (device / "config").write_bytes(b"\xff" * 64)


@pytest.mark.parametrize(
    ("named", "befall", "counted", "said"),
    [
        (0, lambda _: None, range(8), "passed"),
        (8, lambda _: None, range(8), "passed"),
        (0, fall_off, (), "failed: It sees no working GPU, so it would earn nothing"),
        (0, lambda gpu: shutil.copytree(gpu, gpu.with_name("0000:99:00.0"), symlinks=True), (), "failed"),
        (8, fall_off, range(1, 8), f"warning: It does not see {UUIDS[0]} working"),
        (1, shutil.rmtree, range(1, 8), "warning"),
        (8, lambda gpu: (gpu / "driver").unlink(), range(1, 8), "warning"),
    ],
    ids=["default", "named", "one of the unnamed falls off", "a stranger", "falls off", "removed", "unbound"],
)
def test_sample__passed_through_gpus__count_while_they_are_surely_on_the_bus(
    shop, sources, bus, named, befall, counted, said
):
    shop.lease(600, gpus=8)
    shop.site.advance_to(now := shop.site.first_hour + MINUTE)
    meter = sources(pci=dict(zip(UUIDS[:named], ADDRESSES, strict=False)))
    befall(bus / ADDRESSES[0])

    sample = meter.observe(now).sample(now, GpuTracker(UUIDS))

    assert [gpu for gpus in sample.holders.values() for gpu in gpus] == [*counted]
    assert next(f"{it.status}: {it.detail}" for it in meter.examine(now) if it.name == "Earning").startswith(
        said
    )


@pytest.mark.parametrize(
    ("pci", "said"),
    [
        ({"gpu-other": ADDRESSES[0]}, "not in gpus.passed_through"),
        (dict.fromkeys(UUIDS[:2], ADDRESSES[0]), "two GPUs one address"),
        ({UUIDS[0]: "17:00.0"}, "gpus.pci.gpu-simulated-0-0"),
    ],
)
def test_config__wrong_pci_addresses__are_refused(sources, pci, said):
    with pytest.raises(InputError, match=said):
        sources(pci=pci)


def test_turn_of__a_site_of_three_hundred__has_at_most_twenty_calls_in_any_second():
    seconds = Counter(int(turn_of(f"CR-IAD4-{number:03}")) for number in range(300))

    assert (min(seconds), max(seconds), max(seconds.values()) <= 20) == (5, 34, True)
