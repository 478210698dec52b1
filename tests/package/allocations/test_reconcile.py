from fractions import Fraction

import pytest

from sledger.allocations.facts import HOUR, SECOND
from sledger.allocations.reconciling import Holding, Signed, balance
from sledger.demo.site import SITE
from tests.support.allocations import interval

FIGURES = ("allocated", "sampling", "missed", "unverified", "unexplained", "signed")


@pytest.mark.parametrize(
    ("signed", "minutes"),
    [
        ({0: Signed(60, 91 * 60)}, (90.5, 0.5, 0, 0, 0, 91)),
        ({0: Signed(57, 85 * 60)}, (90.5, 0.5, -6, 0, 0, 85)),
        ({0: Signed(57, 88 * 60)}, (90.5, 0.5, -3, 0, 0, 88)),
        ({0: Signed(57, 80 * 60)}, (90.5, 0.5, -6, 0, -5, 80)),
        ({0: Signed(57, 91 * 60)}, (90.5, 0.5, -3, 0, 3, 91)),
        ({0: Signed(0, 0), HOUR: Signed(60, 120)}, (90.5, 0.5, -91, 0, 2, 2)),
        ({}, (90.5, 0, 0, -90.5, 0, 0)),
    ],
)
def test_balance__one_gpu_all_hour_and_one_for_a_part__separates_each_cause(signed, minutes):
    found = balance([Holding(0, HOUR, Fraction(1)), Holding(0, 1830 * SECOND, Fraction(1))], signed)

    assert tuple(getattr(found, figure) * 60 for figure in FIGURES) == minutes


def test_reconcile__a_real_site__explains_sampling_and_missed_samples_and_fails_on_the_rest(
    allocations, command, posted_site
):
    def reconcile(*options):
        result = command(
            "reconcile", SITE, "--from=2026-09-27T13:00Z", "--until=2026-09-27T14:00Z", *options, *site
        )
        return (
            result.code,
            {row["machine"]: [row[name] for name in FIGURES] for row in result.json["machines"]},
            result.json,
        )

    site = ("--bundles", posted_site.bundles, *posted_site.options, "--json", "--machine", "node3=SIM-0003")
    for machine in ("sim-0001", "node3", "SIM-0004", "SIM-0005"):
        allocations.add([interval("12:00", "15:00", machine, gpu=7, machine=machine)])
        allocations.add([interval("13:00", "13:35:24", f"{machine}+", gpu=1, machine=machine)])
    allocations.add([interval("13:00", "14:00", "slice", gpu=1, gpu_profile="1g.10gb", machine="node3")])
    allocations.add(
        [
            interval("13:00", "14:00", "away", gpu=2, machine="cloud"),
            interval("13:00", "14:00", gpu=4, machine="SIM-0002"),
        ]
    )

    code, machines, said = reconcile()

    assert machines["SIM-0001"] == ["7.590000", "0.010000", "0.000000", "0.000000", "0.000000", "7.600000"]
    assert machines["SIM-0003"] == ["7.590000", "0.010000", "-0.400000", "0.000000", "0.000000", "7.200000"]
    assert machines["SIM-0002"] == ["4.000000", "0.000000", "0.000000", "0.000000", "2.000000", "6.000000"]
    assert (code, said["elsewhere"], reconcile("--tolerance", 120)[0]) == (1, {"cloud": "2.000000"}, 0)
    allocations.add([interval("13:30", "14:00", "forgotten", gpu=4, machine="SIM-0002")])
    assert reconcile()[0] == 0
