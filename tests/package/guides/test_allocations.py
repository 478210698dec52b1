"""The commands of the pages about allocations, devices and holders."""

import re
from pathlib import Path

from tests.support.devices import serve_folder
from tests.support.docs import code_block
from tests.support.guides import follow, in_this_process
from tests.support.shared import shared
from tests.support.slurm import job, node, scontrol

COLUMNS = "resource_id,tenant,start,end"
LATE = ["vm-9,research,2026-09-28T08:00Z,2026-09-28T10:00Z,1,"]
AT_THE_SITE = [
    "a,research,2026-09-27T12:00Z,2026-09-27T14:00Z,7,SIM-0001",
    "b,research,2026-09-27T13:00Z,2026-09-27T13:35:24Z,1,SIM-0001",
    "c,research,2026-09-27T12:00Z,2026-09-27T12:35:24Z,1,SIM-0001",
    "d,research,2026-09-27T12:00Z,2026-09-27T14:00Z,6,SIM-0002",
]


def test_guide__allocations__runs(published, enter):
    run = enter(published)
    Path("intervals.csv").write_text(code_block("allocations.md", COLUMNS))

    def importing(rows):
        def happen():
            Path("more.csv").write_text("\n".join([f"{COLUMNS},gpu,machine", *rows]))
            assert run("sledger allocations import more.csv --db allocations.db").code == 0

        return happen

    before = {"adjust list": importing(LATE), "reconcile": importing(AT_THE_SITE)}
    follow("allocations.md", run, published.names | {"CR-IAD4-07-05": "SIM-0002"}, before, {"reconcile": 1})


def test_guide__chargeback_and_declarations__run(sledger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = in_this_process(sledger)
    Path("intervals.csv").write_text(code_block("allocations.md", COLUMNS))
    Path("rates.csv").write_text(code_block("chargeback.md", "first_day"))
    for step in ("import intervals.csv", "run"):
        run(f"sledger allocations {step} --db allocations.db")

    follow("allocation-schedulers.md", run, {})
    prints = {"--net": '"GPU-hours","reserved",2.5,1.250000', "focus": '"gpu/whole, reserved",1.25000000'}
    follow("chargeback.md", run, {" > focus.csv": ""}, prints=prints)

    assert "1.60 USD" in Path("reports/2026-09-research.html").read_text()


def test_guide__devices__runs(sledger):
    with serve_folder(shared("devices/dcgm")) as url:
        names = {"http://gpu-7:9400": f"{url}/t4-2gpu-k8s-empty-pod-labels.prom"}
        follow("devices.md", in_this_process(sledger), names)


def test_guide__holder_sources__runs(site, enter, tmp_path, caplog):
    gpus, uuid = "gpu:h100:2(IDX:0-1)", "GPU-00000000-0000-4000-8000-00000000000"
    run, program = enter(site), scontrol(tmp_path, job(gpus, hosts="gpu-7"), node(gpus, "gpu-7"))
    text = code_block("holders.md", "# relay.toml").replace('"scontrol"', f'"{program}"')
    Path("relay.toml").write_text(re.sub(r"(?m)^listen = .*", 'listen = "127.0.0.1:0"', text))
    Path("holders.key").write_text("11" * 32)
    Path("holders.json").write_text(code_block("holders.md", '"holders":'))
    run(
        "sledger meter init --config meter.toml --machine SIM-0001 --custodian http://127.0.0.1:1"
        f" --gpu {uuid}1 --gpu {uuid}2"
    )

    prints = {"slurm relay": "Serving Slurm's holders on 127.0.0.1"}
    follow("holders.md", lambda line: (*run(line), caplog.text), {}, prints=prints)
