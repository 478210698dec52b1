import os
from contextlib import contextmanager

import pytest

from sledger.demo.site import SITE
from tests.support.programs import BIN, finished, running


@contextmanager
def exploring(site, index, *source):
    """Audits the site's own folder, and yields the URL of an explorer that reads from `source`."""
    audit = [BIN / "sledger", "audit", SITE, "--index", index, "--bundles", site.bundles, *site.options]
    finished(audit)
    command = [
        BIN / "sledger",
        "explorer",
        "--index",
        index,
        *source,
        *site.options,
        "--listen",
        "127.0.0.1:0",
    ]
    with running(command, site.bundles.with_name(f"explorer-{os.urandom(4).hex()}.log")) as explorer:
        yield explorer.wait_for_log(r"(http://\S+)/ ")[1]
        assert (explorer.stop(), "Traceback" in explorer.log) == (0, False), explorer.log


@pytest.fixture(scope="session")
def explore():
    return exploring


@pytest.fixture(scope="session")
def url(settled, kubo, tmp_path_factory):
    with exploring(settled, tmp_path_factory.mktemp("index") / "index.db", "--bundles", kubo.gateway) as url:
        yield url


@pytest.fixture
def page(browser, url):
    """Fails if a page asks another host for anything, breaks its own policy, or opens a dialog."""
    page, trouble = browser.new_page(base_url=url), []
    page.on("request", lambda request: request.url.startswith(f"{url}/") or trouble.append(request.url))
    page.on("console", lambda message: "Content Security" in message.text and trouble.append(message.text))
    page.on("dialog", lambda dialog: trouble.append(dialog.message) or dialog.dismiss())
    page.on("pageerror", lambda error: trouble.append(error))
    yield page
    page.close()
    assert trouble == []
