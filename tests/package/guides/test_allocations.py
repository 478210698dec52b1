"""The commands of the pages about allocations and holders."""

import re
from pathlib import Path

from tests.support.docs import code_block
from tests.support.guides import follow, in_this_process
from tests.support.slurm import job, node, scontrol


def test_guide__allocations__runs(published, enter):
    run, intervals = enter(published), code_block("allocations.md", "resource_id,tenant,start,end")
    Path("intervals.csv").write_text(intervals)

    def late_event():
        Path("late.csv").write_text(intervals.replace("vm-", "late-"))
        assert run("sledger allocations import late.csv --db allocations.db").code == 0

    # Its two made-up machines do not account for what the site's meters signed.
    follow("allocations.md", run, published.names, {"adjust list": late_event}, {"reconcile": 1})


def test_guide__chargeback_and_declarations__run(sledger, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = in_this_process(sledger)
    Path("intervals.csv").write_text(code_block("allocations.md", "resource_id,tenant,start,end"))
    Path("rates.csv").write_text(code_block("chargeback.md", "first_day"))
    for step in ("import intervals.csv", "run"):
        run(f"sledger allocations {step} --db allocations.db")

    follow("allocation-schedulers.md", run, {})
    follow("chargeback.md", run, {" > focus.csv": ""})

    assert "1.60 USD" in Path("reports/2026-09-research.html").read_text()


def test_guide__holder_sources__runs(site, enter, tmp_path):
    run, program = enter(site), scontrol(tmp_path, job("gpu:h100:1(IDX:0)"), node("gpu:h100:1(IDX:0)"))
    text = code_block("holders.md", "# relay.toml").replace('"scontrol"', f'"{program}"')
    Path("relay.toml").write_text(re.sub(r"(?m)^listen = .*", 'listen = "127.0.0.1:0"', text))
    Path("holders.key").write_text("11" * 32)

    follow("holders.md", run, {})
