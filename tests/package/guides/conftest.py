"""A folder that holds what a page takes its reader to have."""

from contextlib import closing

import pytest
from sqlalchemy import make_url

from sledger.bundles.kubo import Kubo
from sledger.protocol.units import hour_name
from tests.support.guides import in_this_process
from tests.support.rig import Rig
from tests.support.sites import set_environment, simulated_site, write_keystore


@pytest.fixture
def enter(monkeypatch, tmp_path, sledger):
    """Gives a way to run a line, with these keystores at hand."""

    def enter(site, **keys):
        (folder := tmp_path / "reader").mkdir()
        monkeypatch.chdir(folder)
        (folder / "bundles").symlink_to(site.bundles)
        for name, key in keys.items():
            write_keystore(folder / f"{name}.json", key)
        set_environment(monkeypatch, site.deployment, site.rpc)
        return in_this_process(sledger)

    return enter


@pytest.fixture(scope="module")
def published(tmp_path_factory, kubo):
    """Two hours on Kubo. The first has a supplement."""
    folder = tmp_path_factory.mktemp("published")
    with (
        simulated_site(folder, machines=2, hours=100) as site,
        closing(Rig(site, folder, make_url(f"sqlite:///{folder}/custodian.db"))) as rig,
    ):
        rig.restart([Kubo(kubo.api)])
        rig.cut_off(0)
        rig.meter(1)
        rig.work(2, 120)
        site.names = {
            "2026-09-27T14": hour_name(site.first_hour),
            "http://127.0.0.1:8080": kubo.gateway,
            "http://127.0.0.1:5001": kubo.api,
            "127.0.0.1:8730": "127.0.0.1:0",
            "127.0.0.1:8740": "127.0.0.1:0",
        }
        yield site
