import pytest

from sledger.demo.site import SITE


@pytest.fixture
def audit(sledger, site):
    def audit(*options, source=("--bundles", site.bundles), rpc=site.rpc):
        chain = ("--deployment", site.deployment, "--rpc", rpc)
        return sledger("audit", SITE, *source, *chain, *options, "--json")

    return audit


@pytest.fixture(params=["sqlite", "postgresql"])
def index(request, tmp_path):
    return (
        tmp_path / "index.db"
        if request.param == "sqlite"
        else request.getfixturevalue("postgres").new_database()
    )
