"""With SLEDGER_NO_SKIPS set, as in CI, a skipped test fails unless it needs a GPU."""

import os

import pytest

ALLOWED_SKIP = "needs a real NVIDIA GPU"


def _refuse_skip(report):
    if os.environ.get("SLEDGER_NO_SKIPS") and report.skipped and ALLOWED_SKIP not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"Skipped, with SLEDGER_NO_SKIPS set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))
