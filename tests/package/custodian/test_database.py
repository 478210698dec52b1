from contextlib import ExitStack, closing

import pytest
from sqlalchemy import make_url, text

from sledger.custodian.database import Database, DeposedError, Leadership, Mark, read_mark, set_mark
from sledger.custodian.schema import identity
from sledger.errors import InputError, UnreachableError
from tests.support.programs import closed_port, wait_for
from tests.support.vectors import DOMAIN


@pytest.fixture
def connect(database_url):
    with ExitStack() as stack:

        def connect(site="IAD-4"):
            database = stack.enter_context(closing(Database(database_url)))
            database.prepare(DOMAIN, site)
            return database

        yield connect


def test_prepare__of_another_site__is_refused(connect):
    connect()

    with pytest.raises(InputError, match="belongs to site IAD-4"):
        connect("SJC-1")


def test_prepare__written_by_a_newer_release__is_refused(connect):
    with connect().writing() as db:
        db.execute(text("UPDATE alembic_version SET version_num = 'future'"))

    with pytest.raises(InputError, match="Upgrade Sledger"):
        connect()


def test_prepare__server_is_down__says_so_without_the_password():
    with closed_port() as port, pytest.raises(UnreachableError, match="can be reached") as error:
        Database(make_url(f"postgresql://sledger:hunter2@127.0.0.1:{port}/site")).prepare(DOMAIN, "IAD-4")

    assert "hunter2" not in str(error.value)


def test_leadership__leader_keeps_beating__the_standby_waits(connect):
    leader, standby = Leadership(connect(), "a", 0), Leadership(connect(), "b", 0)
    assert leader.try_to_lead()

    for _ in range(3):
        leader.beat()
        assert not standby.try_to_lead()


def test_leadership__leader_goes_quiet__the_standby_leads_and_the_old_one_commits_nothing(connect):
    old, new = connect(), connect()
    leader, standby = Leadership(old, "a", 0.05), Leadership(new, "b", 0.05)
    assert (leader.try_to_lead(), standby.try_to_lead()) == (True, False)

    wait_for(standby.try_to_lead, "the standby to lead")
    with pytest.raises(DeposedError), old.writing() as db:
        set_mark(db, Mark.UNSETTLED_HOUR, 1)
    with pytest.raises(DeposedError):
        leader.beat()
    with new.writing() as db:
        assert read_mark(db, Mark.UNSETTLED_HOUR) == 0


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("successor", ["standby", "leader"])
def test_leadership__leader_freezes_before_a_commit__holds_up_no_successor_and_spares_readers(
    connect, successor
):
    old, new, reader = connect(), connect(), connect()
    assert Leadership(old, "leader", 0).try_to_lead()

    with reader.reading() as reading, ExitStack() as frozen:
        read_mark(reading, Mark.BLOCK_TIME)
        db = frozen.enter_context(old.changing())
        set_mark(db, Mark.BLOCK_TIME, 1)
        db.execute(identity.update().values(beats=identity.c.beats + 1))

        wait_for(Leadership(new, successor, 0).try_to_lead, "its successor to lead")
        with new.writing() as db:
            set_mark(db, Mark.BLOCK_TIME, 2)

        assert read_mark(reading, Mark.BLOCK_TIME) == 2
        with pytest.raises(UnreachableError, match=r"terminating connection|closed the connection"):
            frozen.close()


def test_leadership__released_or_its_holder_restarted__is_taken_at_once(connect):
    assert Leadership(connect(), "a", 3600).try_to_lead()
    restarted, standby = Leadership(connect(), "a", 3600), Leadership(connect(), "b", 3600)

    assert (restarted.try_to_lead(), standby.try_to_lead()) == (True, False)
    restarted.release()
    assert standby.try_to_lead()
