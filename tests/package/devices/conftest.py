import csv

import pytest

from tests.support.shared import shared


def pytest_generate_tests(metafunc):
    """These arguments run over the table of right readings that comes with the recordings."""
    tables = {
        "gpu_row": _is_gpu_row,
        "outlet_row": _is_outlet_row,
        "pod_row": lambda row: row["quantity"] == "pod",
        "redfish_row": lambda row: row["file"].startswith("redfish/"),
        "scontrol_row": lambda row: row["file"].startswith("slurm/scontrol"),
        "slurmrestd_row": lambda row: row["file"].startswith("slurm/rest"),
        "sinfo_row": lambda row: row["file"].startswith("slurm/sinfo"),
    }
    for name, wanted in tables.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, _rows(wanted))


def _rows(wanted):
    try:
        table = shared("devices/EXPECTED.tsv")
    except pytest.skip.Exception as absent:
        return [pytest.param(None, marks=pytest.mark.skip(reason=absent.msg), id="absent")]
    rows = csv.DictReader(table.read_text().splitlines(), delimiter="\t")
    cases = [
        pytest.param(row, id="{file}, {selector}, {quantity}".format(**row)) for row in rows if wanted(row)
    ]
    assert cases, f"{table} has no rows for this test"
    return cases


def _is_gpu_row(row):
    return row["file"].startswith("dcgm/") and row["quantity"] != "pod"


def _is_outlet_row(row):
    return row["file"].startswith("pdu/") and "outlet" in row["selector"] and row["quantity"] == "power"
