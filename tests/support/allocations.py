"""Short ways to write a history, and to read its totals."""

from sledger.allocations import Query

HEADER = "resource_id,tenant,start,end,gpu,gpu_profile,vcpu,memory_gib,storage_gib,public_ips\n"


def at(time):
    """A time of day is on 2026-09-27."""
    return f"2026-09-27T{time}Z" if len(time) <= 8 else time


def event(kind, time, resource_id="vm", **fields):
    named = {"tenant": "a"} if kind == "create" else {}
    return {"event": kind, "time": at(time), "resource_id": resource_id, **named, **fields}


def interval(start, end, resource_id="vm", **fields):
    return {"resource_id": resource_id, "tenant": "a", "start": at(start), "end": end and at(end), **fields}


def totals(allocations, columns="meter,profile", **query):
    names = columns.split(",")
    rows = allocations.rows(Query(**query), names)
    return {" ".join(filter(None, map(row.get, names))): f"{row['quantity'].normalize():f}" for row in rows}


def ndjson(allocations, **query):
    return b"".join(allocations.export("ndjson", Query(**query)))
