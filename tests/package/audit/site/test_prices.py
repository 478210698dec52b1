from contextlib import closing

from sledger.audit import schema
from sledger.audit.index import Index
from sledger.audit.prices import Price, read_prices
from sledger.protocol.codec import encode
from sledger.protocol.listings import Machine
from sledger.protocol.units import DAY, HOUR
from tests.support.sites import START
from tests.support.vectors import DOMAIN


def add_machine(db, site, name, model, *records):
    """Each record is its hours before START, its rate, and any other columns."""
    db.execute(schema.sites.insert().prefix_with("OR IGNORE").values(site=site))
    body = encode(Machine(name, site, 8, 0, None, "in-service", model, ())).decode()
    db.execute(schema.machines.insert().values(machine_id=name, site=site, body=body))
    usual = {"machine_id": name, "site": site, "batch": 0, "gpu_seconds": 60, "standing": "good"}
    for age, rate, *changes in records:
        db.execute(
            schema.entries.insert(), usual | {"hour_start": START - age * HOUR, "rate": rate} | dict(changes)
        )


def test_read_prices__each_site_counts_once_and_only_by_its_verified_billed_records_of_a_day(tmp_path):
    with (
        closing(Index.open(str(tmp_path / "index.db"), DOMAIN, create=True)) as index,
        index.changing() as db,
    ):
        add_machine(db, "large", "a", "H100", *((age, 9000) for age in range(1, 25)))
        add_machine(db, "small", "b", "H100", (1, 100), (2, 100), (3, 5000))
        add_machine(db, "mixed", "c", "H100", (1, 200), (0, 1), (25, 1), (2, 1, ("standing", "void")))
        add_machine(db, "mixed", "d", "H100", (24, 301), (2, 0, ("gpu_seconds", 0)), (3, 1, ("batch", 1)))
        add_machine(db, "mixed", "e", "L40S", (1, 70))

        assert read_prices(db, START + 59) == {
            "H100": Price("H100", 250, sites=3, records=29, until=START),
            "L40S": Price("L40S", 70, sites=1, records=1, until=START),
        }
        assert read_prices(db, START + 2 * DAY) == {}
