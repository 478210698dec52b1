"""Every store can be migrated: each is opened with made-up migrations added to its real format."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from sqlalchemy import make_url

from sledger.allocations import schema as allocations
from sledger.audit import schema as index
from sledger.custodian import schema as custodian
from sledger.errors import InputError, UnreachableError
from sledger.meter import buffer
from sledger.provider import database as node
from sledger.system.sql import Store, sqlite_url
from tests.support.vectors import DOMAIN

FORMATS = {"allocations": allocations, "index": index, "custodian": custodian, "node": node}
STEPS = ("CREATE TABLE steps (taken INTEGER)", "INSERT INTO steps VALUES (3)")


def later(form, *statements):
    def step(sql):
        return lambda db: getattr(db, "exec_driver_sql", db.execute)(sql)

    return replace(form, migrations=(*form.migrations, *map(step, statements)))


@pytest.fixture(
    params=[*FORMATS, "allocations on PostgreSQL", "index on PostgreSQL", "custodian on PostgreSQL"]
)
def stored(request, tmp_path):
    name, _, server = request.param.partition(" on ")
    url = (
        make_url(request.getfixturevalue("postgres").new_database())
        if server
        else sqlite_url(tmp_path / "db")
    )
    with closing(Store(url)) as store:
        store.upgrade(FORMATS[name].FORMAT, "us")
        yield store, FORMATS[name].FORMAT


def test_upgrade__by_several_at_once__takes_each_step_once_and_shuts_out_the_older_release(stored):
    store, form = stored

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: store.upgrade(later(form, *STEPS), "us"), range(3)))

    with store.reading() as db:
        assert db.exec_driver_sql("SELECT * FROM steps").all() == [(3,)]
    assert store.version(later(form, *STEPS), "us") == form.version + 2
    with pytest.raises(InputError, match="Upgrade Sledger"):
        store.upgrade(form, "us")


def test_upgrade__a_step_fails__leaves_the_database_as_it_was(stored):
    store, form = stored

    with pytest.raises(UnreachableError):
        store.upgrade(later(form, STEPS[0], "DROP TABLE absent"), "us")

    assert store.version(form, "us") == form.version
    store.upgrade(later(form, *STEPS), "us")


def test_buffer__is_migrated_all_or_nothing_and_only_by_the_meter(tmp_path, monkeypatch):
    arguments, form = (tmp_path / "meter.db", DOMAIN, "M-1"), buffer.FORMAT
    buffer.Buffer(*arguments).close()
    monkeypatch.setattr(buffer, "FORMAT", later(form, STEPS[0], "DROP TABLE absent"))
    with pytest.raises(UnreachableError):
        buffer.Buffer(*arguments)

    monkeypatch.setattr(buffer, "FORMAT", later(form, *STEPS))
    with pytest.raises(InputError, match="an older Sledger wrote it"), buffer.reading(*arguments):
        pass
    buffer.Buffer(*arguments).close()

    with buffer.reading(*arguments) as db:
        assert db.execute("SELECT * FROM steps").fetchall() == [(3,)]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("version", [0, 1])
def test_upgrade__another_programs_file__is_refused_and_gets_no_tables(tmp_path, name, version):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.executescript(f"CREATE TABLE recipes (name); PRAGMA user_version = {version}")
        with (
            closing(Store(sqlite_url(tmp_path / "db"))) as store,
            pytest.raises(InputError, match="it is not a"),
        ):
            store.upgrade(FORMATS[name].FORMAT, "us")

        assert db.execute("SELECT name FROM sqlite_master").fetchall() == [("recipes",)]
