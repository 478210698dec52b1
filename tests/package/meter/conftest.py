from contextlib import closing

import pytest

from sledger.chain.deployment import Deployment, write_deployment
from sledger.meter.buffer import Buffer
from sledger.meter.sampler import Sampler
from tests.package.meter.installed import Installed
from tests.package.meter.scripted import KEY, scripted_custodian
from tests.support.sites import START
from tests.support.vectors import DOMAIN


@pytest.fixture
def buffer(tmp_path):
    with closing(Buffer(tmp_path / "meter.db", DOMAIN, "sled")) as buffer:
        yield buffer


@pytest.fixture
def sampler(buffer):
    return Sampler(buffer, DOMAIN, "sled", ["gpu-a", "gpu-b"], lambda _: KEY)


@pytest.fixture
def custodian():
    with scripted_custodian() as custodian:
        yield custodian


@pytest.fixture
def install(sledger, tmp_path):
    """Takes more options of `sledger meter init`."""

    def install(*options):
        contracts = {"Registry": DOMAIN.ledger, "Ledger": DOMAIN.ledger}
        write_deployment(
            tmp_path / "deployment.json", Deployment(chain_id=31337, block=0, contracts=contracts)
        )
        meter = Installed(sledger, tmp_path, *options)
        meter.set_clock(START)
        return meter

    return install
