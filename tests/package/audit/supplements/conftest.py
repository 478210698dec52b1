import shutil

import pytest

from sledger.demo.site import SITE
from tests.package.audit.supplements.books import BATCH, Books
from tests.support.sites import simulated_site


@pytest.fixture(scope="session")
def honest(tmp_path_factory):
    """Three hours and two batches, the second under a new key. Tests must leave it as it is."""
    with simulated_site(tmp_path_factory.mktemp("late"), machines=2, hours=100) as site:
        books = Books(site)
        books.post_hour(0, (40, 0))
        books.post_hour(1, (10, 30))
        books.post_batch(books.late(0, 0), books.late(0, 1), books.late(1, 0))
        books.rotate()
        books.post_hour(2, (60, 20), ended=(True, False))
        books.post_batch(books.late(1, 1, count=45, ended=False))
        yield books


@pytest.fixture
def bundles(honest, tmp_path):
    return shutil.copytree(honest.site.bundles, tmp_path / "bundles")


@pytest.fixture
def folder(bundles):
    return bundles / SITE / BATCH


@pytest.fixture
def verify(sledger, honest):
    return lambda *arguments: sledger("verify", *arguments, *honest.site.options)
