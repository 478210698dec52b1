import json
import logging
import shutil
from contextlib import closing
from functools import partial
from typing import NamedTuple

import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright
from sqlalchemy import create_engine, make_url

from sledger.bundles.kubo import Kubo
from sledger.chain import rpc
from sledger.cli import main
from sledger.protocol.fields import format_cid
from tests.support.business import open_business
from tests.support.market import open_shop
from tests.support.postgres import postgres_server
from tests.support.programs import kubo_node
from tests.support.rig import Rig
from tests.support.settled import settled_site
from tests.support.sites import copied_site, simulated_site

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session", autouse=True)
def own_settings_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLEDGER_INDEX_KEY", str(tmp_path_factory.mktemp("settings") / "index.key"))
        yield


class _CompiledOnce(dict):
    """SQLAlchemy's cache of statements, by the kind of database and not by the one engine."""

    def get(self, key):
        return super().get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


@pytest.fixture(scope="session", autouse=True)
def statements_compiled_once():
    """A real process opens its database once. This one opens thousands."""
    with pytest.MonkeyPatch.context() as patch:
        shared = partial(create_engine, execution_options={"compiled_cache": _CompiledOnce()})
        patch.setattr("sledger.system.sql.create_engine", shared)
        yield


@pytest.fixture(autouse=True)
def cheap_keystores(request, monkeypatch):
    """A keystore's real work factor costs a second each time that it is made or opened."""
    if not request.node.get_closest_marker("real_keystores"):
        monkeypatch.setattr("eth_keyfile.keyfile.get_default_work_factor_for_kdf", lambda _: 2)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    """As many tries of an RPC endpoint as in real use, in a twentieth of the time."""
    for name in ("_FIRST_PAUSE", "_LONGEST_PAUSE", "COMMAND_PATIENCE"):
        monkeypatch.setattr(rpc, name, getattr(rpc, name) / 20)


@pytest.fixture
def sledger(capsys, monkeypatch):
    """Runs the command in this process. No input may ever end in a traceback."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["sledger", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        result = Result(ended.value.code, *capsys.readouterr())
        assert "Traceback" not in result.err, result.err
        return result

    yield run
    logging.getLogger("sledger").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def kubo(tmp_path_factory):
    with kubo_node(tmp_path_factory.mktemp("kubo")) as node:
        yield node


@pytest.fixture(autouse=True)
def no_pins_of_other_copies(request):
    """Copies of a site share a Ledger's address and keys, so a custodian would take up another's bundles."""
    used = {*request.fixturenames}
    for name in used & {"site", "shop", "business"} if "kubo" in used else ():
        kubo, ledger = request.getfixturevalue("kubo"), request.getfixturevalue(name).contracts.domain.ledger
        if pinned := Kubo(kubo.api).pins(f"/{ledger}/"):
            kubo.run("pin", "rm", *map(format_cid, pinned))


@pytest.fixture
def nodes(rig, kubo):
    """Kubo, for the rig's custodian."""
    nodes = [Kubo(kubo.api)]
    rig.restart(nodes)
    return nodes


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def posted_site(tmp_path_factory):
    """Five machines and three posted hours, from 2026-09-27T12. Tests must leave it as it is."""
    with simulated_site(tmp_path_factory.mktemp("site"), machines=5, hours=3) as site:
        list(site.run())
        yield site


@pytest.fixture(scope="session")
def settled(tmp_path_factory, kubo):
    """Tests must leave it as it is."""
    with settled_site(tmp_path_factory.mktemp("settled"), kubo) as site:
        yield site


@pytest.fixture
def bundles(posted_site, tmp_path):
    """A copy of the posted site's bundles, to tamper with."""
    return shutil.copytree(posted_site.bundles, tmp_path / "bundles")


@pytest.fixture
def site(tmp_path):
    """Two machines, with nothing metered or posted."""
    with copied_site(tmp_path, machines=2, hours=100) as site:
        yield site


@pytest.fixture
def rig(site, tmp_path):
    with closing(Rig(site, tmp_path, make_url(f"sqlite:///{tmp_path}/custodian.db"))) as rig:
        yield rig


@pytest.fixture
def shop(tmp_path):
    with open_shop(tmp_path) as shop:
        yield shop


@pytest.fixture(scope="module")
def browser():
    # The same engine, without the windows that take a quarter of these tests' time.
    chromium = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if not chromium:
        pytest.skip("Chromium is not installed: there is no `chromium` on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def business(tmp_path, sledger, monkeypatch):
    with open_business(tmp_path, sledger, monkeypatch) as business:
        yield business
