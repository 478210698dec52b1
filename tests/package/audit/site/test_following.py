"""An auditor that stays up, and follows the chain."""

from contextlib import closing

from sledger.audit import Outcome
from sledger.audit.auditor import Auditor
from sledger.audit.findings import read_tally
from sledger.audit.index import Index
from sledger.bundles.sources import Folder
from sledger.demo.site import SITE
from sledger.protocol.fields import pack_id


def test_catch_up__reorg_moves_a_retirement_and_keeps_the_revision__accuses_nobody(rig, site, tmp_path):
    since, until = site.hour_start(0), site.hour_start(2)
    with closing(Index.open(str(tmp_path / "index.db"), site.contracts.domain, create=True)) as index:
        auditor = Auditor(index, b"key", site.contracts, SITE, Folder(site.bundles), models=None, jobs=1)
        snapshot = rig.anvil("evm_snapshot")
        rig.govern("retireMachine", pack_id("SIM-0002"), site.hour_start(0))
        auditor.audit(since, until, lambda *_: None)
        rig.anvil("evm_revert", snapshot)
        rig.govern("retireMachine", pack_id("SIM-0002"), site.hour_start(1))
        rig.work(2, 120)

        auditor.catch_up(since, until, retry=False)

        with index.reading() as db:
            tally = read_tally(db, SITE, since, until)
    assert (tally.outcome, tally.records) == (Outcome.VALID, 4)
