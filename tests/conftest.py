"""Sorts the tests for the queue, and with SLEDGER_NO_SKIPS set, as in CI, makes a skipped test fail."""

import gc
import os
import tempfile
from functools import cache
from secrets import token_hex
from zlib import crc32

import pytest

from tests.support.shared import ABSENT, SHARED

ALLOWED_SKIPS = ["needs a real NVIDIA GPU", *([] if SHARED.exists() else [ABSENT])]
_IN_MEMORY = "/dev/shm"
# A worker takes one file at a time. These go first, so that none is left to run alone at the end. Those that
# mostly wait are set among those that mostly compute.
LONGEST = [
    *("test_guests", "install/", "test_forgeries", "test_faults"),
    *("test_invoices", "test_work", "test_outages", "test_check_page"),
    *("test_node", "test_findings", "test_evidence", "test_charges"),
    *("test_truth", "test_forged_invoices", "test_collector", "test_stored"),
    *("test_end_to_end", "test_deploy", "test_keeper", "test_terms"),
    *("test_bad_input", "test_outside", "test_audit", "test_factors"),
    *("test_demo", "test_market", "test_wallet", "test_metering"),
    *("test_tallies", "test_pdu", "test_prices", "test_properties"),
    *("test_api",),
]

# No proxy could reach what the tests start, and looking for one takes a fifth of each request's time.
os.environ["no_proxy"] = f"127.0.0.1,localhost,{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"
# web3 hashes every address and selector that it meets. This backend is five times as fast as its usual one.
os.environ["ETH_HASH_BACKEND"] = "pysha3"


def pytest_configure():
    """The services flush every write, which on a disk takes a tenth of the tests' time."""
    if "TMPDIR" not in os.environ and os.access(_IN_MEMORY, os.W_OK):
        room = os.statvfs(_IN_MEMORY)
        if room.f_bavail * room.f_frsize > 8 * 2**30 and not room.f_flag & os.ST_NOEXEC:
            os.environ["TMPDIR"] = tempfile.tempdir = _IN_MEMORY


@pytest.fixture(autouse=True)
def own_transactions_folder(tmp_path_factory, monkeypatch):
    """Copies of a site have the same keys, so one test's unfinished transaction must not reach the next."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "settings" / token_hex(8)))


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "image" in item.fixturenames:
            item.add_marker("guests")
        if item.nodeid.startswith("tests/install/"):
            item.add_marker("installs")
    items.sort(key=lambda item: _place_in_the_queue(item.nodeid.partition("::")[0]))


@cache
def _place_in_the_queue(file):
    # The others are mixed, since a folder's tests wait for the same things. The contracts' are short.
    return [name not in file for name in LONGEST], file.startswith("tests/contracts/"), crc32(file.encode())


def pytest_collection_finish():
    # Or else each full collection would walk all that has been imported.
    gc.freeze()
    gc.set_threshold(100_000)


def _refuse_skip(report):
    is_allowed = not report.skipped or any(reason in str(report.longrepr) for reason in ALLOWED_SKIPS)
    if os.environ.get("SLEDGER_NO_SKIPS") and not is_allowed:
        report.outcome, report.longrepr = "failed", f"Skipped, with SLEDGER_NO_SKIPS set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))
