"""A meter that takes both its readings and its holders from an exporter."""

import json
from pathlib import Path

import pytest

from sledger.devices.gpus import GpuTracker
from sledger.meter.config import Gpus, MeterConfig
from sledger.meter.sources import Sources
from sledger.system.config import read_toml
from tests.package.meter.test_service import events, monitored
from tests.support.devices import amd_series, serve_folder
from tests.support.sites import START

CASES = Path(__file__).parents[1] / "devices" / "cases"
CASE_UUID = "GPU-00000000-0000-4000-8000-000000000001"
BUSY = {"gfx_activity": 90, "package_power": 600, "health": 1}


@pytest.fixture
def meter(install, custodian, tmp_path):
    meter = install("--custodian", custodian.url, "--monitor", "127.0.0.1:0")
    (tmp_path / "exporter").mkdir()
    with serve_folder(tmp_path / "exporter") as url:
        meter.edit('source = "none"', f'source = "amd"\nurl = "{url}"')
        meter.edit('\nfile = "holders.json"', "")
        meter.edit('source = "file"', 'source = "kubernetes"')
        yield meter


def show(meter, first, second="", values=BUSY):
    """The namespaces on the two cards, of which the second is idle."""
    lines = amd_series(values, serial_number="gpu-a", namespace=first)
    lines += amd_series(BUSY | {"gfx_activity": 2}, serial_number="gpu-b", gpu_id=1, namespace=second)
    (meter.folder / "exporter" / "metrics").write_text("\n".join(lines))


def allow(meter, setting):
    meter.edit('\nsource = "kubernetes"', f'\nsource = "kubernetes"\n{setting} = true')


def serve_case(meter, name):
    (meter.folder / "exporter" / "metrics").write_text((CASES / f"{name}.prom").read_text())
    meter.edit('source = "amd"', 'source = "dcgm"')
    meter.edit('"gpu-a",\n    "gpu-b"', json.dumps(CASE_UUID))


@pytest.mark.parametrize(("source", "port"), [("dcgm", 9400), ("nvml", 9400), ("AMD", 5000)])
def test_settings__no_url__is_that_exporters_usual_port(source, port):
    assert Gpus(source=source, uuids=["a"]).exporter_url == f"http://127.0.0.1:{port}/metrics"


def test_probe_holders__placeholder_pod__is_a_shared_gpu(sledger, meter):
    serve_case(meter, "holder-reservation")

    refused = sledger("probe", "holders", "--config", meter.config)
    allow(meter, "skip_shared")
    skipped = sledger("probe", "holders", "--config", meter.config, "--json")

    assert (refused.code, "is shared" in refused.err) == (2, True)
    assert skipped.json["gpus"] == [{"uuid": CASE_UUID.lower(), "account": None, "holder": None}]


def test_doctor__amd_cards_with_their_pods__pass(meter):
    show(meter, "research")

    checks = meter.doctor()[1]

    assert (checks["GPUs"], checks["Leases"]) == (
        "passed: amd lists 2 of 2 GPUs.",
        "passed: 1 of 2 GPUs are held.",
    )


def test_doctor__no_health_metric_and_a_busy_gpu_with_no_pod__warns_of_both(meter):
    show(meter, "", "research", {"gfx_activity": 90})

    checks = meter.doctor()[1]

    assert checks["GPUs"].startswith("warning: amd gives no health for gpu-a and no power for gpu-a")
    assert checks["Leases"].startswith("warning: Busy with no holder, and so not billed: gpu-a.")


@pytest.mark.parametrize(
    ("values", "health", "paid"),
    [({"package_power": 600}, None, 2), ({"health": 0}, "fault", 1), ({"used_vram": 9}, None, 1)],
)
def test_sample__unknown_health__is_paid_on_the_market_only_if_the_gpu_is_seen(meter, values, health, paid):
    show(meter, "research", "research", values)
    seen = Sources(read_toml(MeterConfig, meter.config)).observe(START)

    off, on = (
        seen._replace(on_market=on).sample(START, GpuTracker(["gpu-a", "gpu-b"])) for on in (False, True)
    )

    assert on.gpus[0].health == health
    assert [len(*sample.holders.values()) for sample in (off, on)] == [2, paid]


def test_observe__only_unknown_metrics__loses_the_readings_and_keeps_the_holders(meter, caplog):
    serve_case(meter, "dcgm-old-namespace")
    page = meter.folder / "exporter" / "metrics"
    page.write_text(page.read_text().replace("POWER_USAGE", "RENAMED_AGAIN"))

    seen = Sources(read_toml(MeterConfig, meter.config)).observe(START)

    assert (seen.gpus, list(seen.holders)) == (None, [CASE_UUID.lower()])
    assert "DCGM_FI_DEV_RENAMED_AGAIN" in caplog.text


@pytest.mark.parametrize(
    ("setting", "namespace", "unheld"),
    [(None, "", ["gpu-a"]), ("skip_shared", "runai-reservation", []), (None, "runai-reservation", ["gpu-a"])],
)
def test_observe__busy_gpu__is_unheld_unless_it_is_skipped_on_purpose(meter, setting, namespace, unheld):
    if setting:
        allow(meter, setting)
    show(meter, namespace)
    sources = Sources(read_toml(MeterConfig, meter.config))

    sources.observe(START)

    assert sources.unheld == unheld


def test_run__exporter_drops_its_pod_labels__is_counted_and_logged_once(meter):
    allow(meter, "trust_idle")
    show(meter, "research")
    counts = []
    with monitored(meter) as process:
        process.wait_for("samples_total", 1)
        for minute, namespace in enumerate(["research", "", "", "research"], 1):
            show(meter, namespace)
            meter.set_clock(START + 60 * minute)
            process.wait_for("samples_total", minute + 1)
            counts.append(process.metrics()["sledger_meter_gpus_unheld"])

    assert counts == [0, 1, 1, 0]
    assert [event for event in events(process) if "unheld" in event] == ["gpus_unheld", "gpus_unheld_ended"]
