from contextlib import closing

import pytest
from sqlalchemy import make_url

from tests.support.rig import Rig


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return make_url(f"sqlite:///{tmp_path}/custodian.db")
    return make_url(request.getfixturevalue("postgres").new_database())


@pytest.fixture
def rig_on_each_database(site, tmp_path, database_url):
    with closing(Rig(site, tmp_path, database_url)) as rig:
        yield rig
