"""Whatever the order, repeats and crashes, a history gives one export, and a plain sum agrees with it."""

import itertools
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from decimal import Decimal
from fractions import Fraction
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import event as sql_event

from sledger.allocations import Allocations, Query, metering
from tests.support.allocations import ndjson

# Five hours before a month ends in India, on a half hour.
START = 1_790_775_000
END = START + 12 * 3600

instants = st.integers(START, END - 1) | st.integers(0, 23).map(lambda halves: START + halves * 1800)
amounts = st.decimals(0, 64, places=3)
shapes = st.fixed_dictionaries(
    {
        "gpu": st.integers(0, 8),
        "gpu_profile": st.sampled_from(["whole", "1g.10gb"]),
        "vcpu": amounts,
        "storage_gib": amounts,
    }
)


@st.composite
def resource(draw, name):
    """Its records, and what it holds in amount-seconds, by a model that shares no code with the database."""
    times = sorted(draw(st.sets(instants, min_size=1, max_size=6)))
    as_intervals, tenant, ends = (
        draw(st.booleans()),
        draw(st.sampled_from("ab")),
        len(times) > 1 and draw(st.booleans()),
    )
    records, held, stopped, shape = [], Counter(), False, None
    for since, until in itertools.pairwise(times if ends else [*times, END]):
        kind = (
            "create"
            if shape is None or as_intervals
            else draw(st.sampled_from(["resize", "stop", "start", "rename"]))
        )
        fields = (
            draw(shapes)
            if kind in ("create", "resize")
            else {"name": f"n{since}"}
            if kind == "rename"
            else {}
        )
        shape, stopped = (
            fields if "gpu" in fields else shape,
            {"stop": True, "start": False}.get(kind, stopped),
        )
        named = {"resource_id": name, "tenant": tenant, **fields}
        if not as_intervals:
            records.append({"event": kind, "time": since, **named})
        else:
            records.append({"start": since, "end": None if until == END else until, **named})
        levels = {("storage", ""): shape["storage_gib"]}
        levels |= (
            {} if stopped else {("gpu", shape["gpu_profile"]): shape["gpu"], ("vcpu", ""): shape["vcpu"]}
        )
        for what, amount in levels.items():
            held[tenant, *what] += Fraction(amount) * (until - since)
    if ends and not as_intervals:
        records.append({"event": "delete", "time": times[-1], "resource_id": name})
    return records, held


histories = st.integers(1, 4).flatmap(lambda count: st.tuples(*(resource(f"r{n}") for n in range(count))))


class CrashError(Exception):
    pass


@contextmanager
def fresh_database():
    with tempfile.TemporaryDirectory() as folder, Allocations(f"{folder}/allocations.db") as allocations:
        allocations.configure(timezone="Asia/Kolkata")
        yield allocations


@contextmanager
def crashing_after(allocations, statements):
    left = itertools.count(statements, -1)

    def count(*_):
        if next(left) == 0:
            raise CrashError

    sql_event.listen(allocations.database._engine, "after_cursor_execute", count)
    with (
        suppress(CrashError),
        patch.object(metering, "_WORK_IN_A_TRANSACTION", 2 * metering._WORK_OF_AN_HOUR),
    ):
        yield
    sql_event.remove(allocations.database._engine, "after_cursor_execute", count)


@settings(max_examples=60)
@given(histories)
def test_pieces__of_every_hour__sum_to_the_whole(history):
    whole = {key: seconds / 3600 for key, seconds in sum((held for _, held in history), Counter()).items()}
    with fresh_database() as allocations:
        allocations.add(record for records, _ in history for record in records)
        allocations.run(str(END))

        hourly = Counter()
        for hour, tenant in {(row["hour"], row["tenant"]) for row in allocations.rows()}:
            for total in allocations.explain(Query(hour=hour, tenant=tenant)).totals:
                hourly[tenant, total["meter"], total["profile"]] += Fraction(total["exact"])
        grouped = {
            (row["tenant"], row["meter"], row["profile"]): row["quantity"]
            for row in allocations.rows(group_by=["tenant"])
        }

    assert hourly == whole
    assert grouped == {key: Decimal(round(hours * 10**6)).scaleb(-6) for key, hours in whole.items()}


@settings(max_examples=60)
@given(histories, st.data())
def test_export__any_order_repeats_and_crashes__is_the_same(history, data):
    records = [record for records, _ in history for record in records]
    records += [{"event": "rename", "time": data.draw(instants), "tenant": "a", "name": "A"}]
    records += [{"event": "offboard", "time": data.draw(instants), "tenant": "b"}]
    with fresh_database() as allocations:
        allocations.add(records)
        allocations.run(str(END))
        expected = ndjson(allocations)

    arriving = data.draw(st.permutations(records + data.draw(st.lists(st.sampled_from(records), max_size=5))))
    with fresh_database() as allocations:
        while arriving:
            size = data.draw(st.integers(1, 5))
            with crashing_after(allocations, data.draw(st.integers(0, 40))):
                allocations.add(arriving[:size])
            allocations.add(arriving[:size])
            arriving = arriving[size:]
            with crashing_after(allocations, data.draw(st.integers(0, 80))):
                allocations.run(str(data.draw(instants)))
        allocations.run(str(END))

        assert ndjson(allocations) == expected
