"""Each kind of database, behind a real PgBouncer."""

from contextlib import closing

import pytest
from sqlalchemy import make_url

from sledger.demo.site import SITE
from tests.support.postgres import pgbouncer
from tests.support.rig import Rig


def pooled(postgres, port):
    return postgres.new_database().replace(f":{postgres.port}/", f":{port}/")


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_pgbouncer__custodian_and_audit__work_as_they_do_without_it(sledger, site, postgres, tmp_path, mode):
    with (
        pgbouncer(postgres, mode) as port,
        closing(Rig(site, tmp_path, make_url(pooled(postgres, port)))) as rig,
    ):
        rig.cut_off()
        rig.deliver()
        # Its connections are new to the pooler's sessions, as a standby's would be.
        rig.restart()
        rig.meter(1)
        rig.work(2)
        audit = ["audit", SITE, "--bundles", site.bundles, *site.options, "--json"]
        indexed = [*audit, "--index", pooled(postgres, port)]

        assert (rig.hours_posted, rig.batches_posted) == (2, 1)
        assert sledger(*indexed).json == sledger(*indexed).json == sledger(*audit).json
        with rig.database.writing() as db:
            assert db.exec_driver_sql("SHOW idle_in_transaction_session_timeout").scalar() == "2min"


@pytest.mark.parametrize(
    ("mode", "query", "cure"),
    [
        ("statement", "", "set pool_mode to session"),
        ("session", "?options=-cwork_mem%3D1MB", "take it out of the URL"),
    ],
)
def test_pgbouncer__cannot_work__gives_the_reason(sledger, posted_site, postgres, mode, query, cure):
    with pgbouncer(postgres, mode) as port:
        options = (
            "--bundles",
            posted_site.bundles,
            *posted_site.options,
            "--index",
            pooled(postgres, port) + query,
        )
        result = sledger("audit", SITE, *options)

    assert (result.code, cure in result.err, "free space" in result.err) == (2, True, False), result.err
