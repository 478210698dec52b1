"""The check page, as one file on disk, on what the month's demo leaves."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import requests
from playwright.sync_api import expect

from sledger.demo.chain import anvil
from sledger.demo.site import SITE
from tests.support.evidence import altered
from tests.support.gateways import folders_in, gateway
from tests.support.pages import assert_usable
from tests.support.programs import BIN, closed_port, finished
from tests.support.shared import ROOT
from tests.support.sites import START

STATIC = ROOT / "offchain/sledger/explorer/check.html"
CANNOT = "Could not be checked"


@pytest.fixture(scope="module")
def month(tmp_path_factory, explore):
    """With a copy of the page that its explorer gave before it was stopped."""
    out = tmp_path_factory.mktemp("month")
    with anvil(START) as rpc:
        assert finished([BIN / "sledger", "demo", "--month", "--rpc", rpc, "--out", out]).returncode == 0
        month = SimpleNamespace(rpc=rpc, deployment=out / "deployment.json", bundles=out / "bundles")
        month.options = ["--deployment", month.deployment, "--rpc", rpc]
        month.invoice, month.saved = out / f"simulated-invoices/{SITE}-000002.json", out / "saved.html"
        month.evidence, month.hour = out / "invoice.zip", min((month.bundles / SITE).glob("2*"))
        check = [BIN / "sledger", "invoice", "check", month.invoice, "--bundles", month.bundles]
        assert finished([*check, "--evidence", month.evidence, *month.options]).returncode == 0
        with explore(month, out / "index.db", "--bundles", month.bundles) as url:
            month.saved.write_bytes(requests.get(f"{url}/check?save", timeout=60).content)
        yield month


class Visitor:
    def __init__(self, page, month):
        self.page, self.month, self.hosts = page, month, set()
        page.on("request", lambda request: self.hosts.update(re.findall(r"^http://[^/]+", request.url)))

    def open(self, address=None, gateway=None):
        self.page.goto(address or self.month.saved.as_uri())
        self.page.get_by_label("RPC endpoint").fill(self.month.rpc)
        if gateway:
            self.page.get_by_label("IPFS gateway or explorer").fill(gateway)
        return self

    def check(self, *files):
        """Each file's name and verdict."""
        self.page.get_by_label("Drop invoices").set_input_files(files)
        self.page.get_by_role("button", name="Check them").click()
        return self.verdicts()

    def verdicts(self):
        self.page.locator("#results .banner").first.wait_for()
        cards = self.page.get_by_role("article").all()
        return [
            (card.get_by_role("heading").inner_text(), card.locator("strong").inner_text()) for card in cards
        ]

    @property
    def text(self):
        return self.page.inner_text("#results")


@pytest.fixture
def visitor(browser, month):
    trouble = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: trouble.append(error))
        page.on(
            "console", lambda message: "Content Security" in message.text and trouble.append(message.text)
        )
        yield Visitor(page, month)
    assert trouble == []


def changed(path, to, old, new):
    assert old in path.read_text()
    to.write_text(path.read_text().replace(old, new))
    return to


def test_page__from_disk_with_no_explorer__verifies_the_invoice_and_rejects_an_altered_one(visitor, month):
    dearer = altered(month.evidence, "invoice.json", lambda text: text.replace(b'"2100000"', b'"2200000"'))

    found = visitor.open().check(month.evidence, dearer)

    assert found == [("invoice.zip", "Valid"), ("altered.zip", "Not valid")]
    assert "is $2.20 here, and was published as $2.10" in visitor.text
    assert "$403.20 is still due on it" in visitor.text
    assert visitor.hosts == {month.rpc}
    deployment = json.loads(month.deployment.read_text())
    for shown in (
        "deployment.json, which came with this page",
        "31337, a development chain",
        deployment["contracts"]["Ledger"],
    ):
        assert shown in visitor.text
    assert_usable(visitor.page)


def test_page__as_it_is_shipped__uses_only_the_deployment_and_the_endpoint_that_the_visitor_chose(
    visitor, month, tmp_path
):
    page, contracts = (
        visitor.open(STATIC.as_uri()).page,
        json.loads(month.deployment.read_text())["contracts"],
    )
    elsewhere = changed(month.deployment, tmp_path / "other.json", contracts["Ledger"], "0x" + "11" * 20)

    def refusal(deployment=None):
        if deployment:
            page.get_by_label("Deployment file").set_input_files(deployment)
        assert visitor.check(month.evidence) == []
        return visitor.text

    assert "Choose the deployment file" in refusal()
    assert "not a deployment file" in refusal(month.invoice)
    assert "does not hold this deployment" in refusal(elsewhere)
    page.get_by_label("Deployment file").set_input_files(month.deployment)
    assert (visitor.check(month.evidence), "which you chose" in visitor.text) == (
        [("invoice.zip", "Valid")],
        True,
    )
    with closed_port() as port:
        page.get_by_label("RPC endpoint").fill(f"http://127.0.0.1:{port}/secret")
        assert ("The RPC endpoint did not answer" in refusal(), "secret" in visitor.text) == (True, False)


def test_page__a_genuine_and_a_forged_record_together__each_get_their_own_verdict(visitor, month, tmp_path):
    genuine = month.hour / "SIM-0005.json"
    forged = changed(genuine, tmp_path / "<b>forged.json", '"energyWh": 1000', '"energyWh": 1001')
    broken = changed(genuine, tmp_path / "broken.json", '"samples": 60', '"samples": "sixty"')
    saved = tmp_path / "notepad.json"
    saved.write_text(genuine.read_text(), "utf-16", newline="\r\n")
    beside = [
        shutil.copy(month.hour / part / genuine.name, tmp_path / part) for part in ("proofs", "samples")
    ]

    found = dict(
        visitor.open().check(genuine, forged, broken, saved, *beside, month.invoice.with_suffix(".pdf"))
    )

    # With no gateway, it cannot look for corrections.
    assert found == {
        "SIM-0005.json": "Valid, with something to know",
        "<b>forged.json": "Not valid",
        "broken.json": "Not the file that was published",
        "notepad.json": "Valid, with something to know",
        "proofs": "Valid",
        "samples": "Valid",
        f"{SITE}-000002.pdf": CANNOT,
    }
    assert "energyWh is 1001 here, and was published as 1000" in visitor.text
    assert not re.search(r"(?i)\b(write|add|remove|edit|keep) (it|one)", visitor.text)


def test_page__other_files_are_chosen_during_a_check__never_shows_the_first_ones_verdict(visitor, month):
    page, waiting, record = visitor.open().page, [], month.hour / "SIM-0005.json"
    page.route(f"{month.rpc}/", lambda route: route.continue_() if waiting else waiting.append(route))
    page.get_by_label("Drop invoices").set_input_files(month.evidence)
    with page.expect_request(f"{month.rpc}/"):
        page.get_by_role("button", name="Check them").click()

    assert visitor.check(record) == [(record.name, CANNOT)]
    waiting[0].continue_()
    page.wait_for_timeout(1500)

    assert visitor.verdicts() == [(record.name, CANNOT)]


def test_page__a_lying_explorer__never_turns_a_verdict_round(visitor, month, tmp_path):
    record = month.hour / "SIM-0001.json"
    forged = changed(record, tmp_path / "forged.json", '"energyWh": 4000', '"energyWh": 1')
    invoice = changed(month.invoice, tmp_path / "invoice.json", '"2100000"', '"2200000"')
    files = month.invoice, invoice, forged, month.evidence

    def verdicts(lie):
        with gateway(folders_in(month.bundles), lie) as url:
            return [verdict for _, verdict in visitor.open(gateway=url).check(*files[:3])], visitor.check(
                files[3]
            )[0][1]

    def agrees_with_the_forgeries(_, content):
        return content.replace(b'"2100000"', b'"2200000"').replace(b'"energyWh": 4000', b'"energyWh": 1')

    def hides_the_corrections(path, content):
        return None if path.name.startswith("supplements") else content

    assert verdicts(lambda _, content: content) == (["Valid", "Not valid", "Not valid"], "Valid")
    for lie in (agrees_with_the_forgeries, hides_the_corrections):
        assert verdicts(lie) == ([CANNOT, "Not valid", "Not valid"], "Valid")


def test_page__served_by_the_explorer__checks_its_statement_and_saves_evidence_that_python_verifies(
    visitor, month, explore, tmp_path, sledger
):
    page, record = visitor.page, (month.hour / "SIM-0001.json").read_text()
    carry = (
        "text => { const data = new DataTransfer(); data.items.add(new File([text], 'r.json')); return data }"
    )
    with explore(month, month.bundles.with_name("index.db"), "--bundles", month.bundles) as url:
        page.goto(f"{url}/machines/SIM-0004")
        with page.expect_download() as statement:
            page.get_by_role("link", name="save this statement").click()
        statement.value.save_as(file := tmp_path / statement.value.suggested_filename)
        visitor.open(f"{url}/check")
        for each in (file, month.invoice):
            assert visitor.check(each) == [(each.name, "Valid")]
            with page.expect_download() as evidence:
                page.get_by_role("button", name="Save it with its evidence").click()
            assert sledger("verify", evidence.value.path(), *month.options).code == 0

        page.dispatch_event("h1", "drop", {"dataTransfer": page.evaluate_handle(carry, record)})

        expect(page.get_by_role("article", name="r.json")).to_contain_text("bills this hour again")
        assert "which this explorer supplied" in visitor.text


def test_page__an_agreement_and_its_salt__show_whose_invoice_it_is(visitor, month, tmp_path):
    (agreement := tmp_path / "lease.pdf").write_text("Someone else's")
    page = visitor.open().page
    page.get_by_text("Also check that an invoice bills my agreement").click()
    page.get_by_label("Your agreement").set_input_files(agreement)
    page.get_by_label("Its salt").fill("11" * 32)

    assert visitor.check(month.evidence) == [("invoice.zip", "Not valid")]
    assert "It bills another agreement" in visitor.text
