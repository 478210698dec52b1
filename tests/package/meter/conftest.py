from contextlib import closing

import pytest

from sledger.meter.buffer import Buffer
from sledger.meter.sampler import Sampler
from tests.package.meter.scripted import KEY, scripted_custodian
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
