import json
import re

import pytest
from playwright.sync_api import expect

from sledger.demo.site import SITE
from tests.support.programs import BIN, running
from tests.support.settled import NOTE, SERIAL

HOUR = "2026-09-28T23"


@pytest.fixture
def record(settled):
    return (settled.bundles / SITE / HOUR / "SIM-0002.json").read_text()


def test_pages__from_the_site_to_a_record__end_at_its_verdict(page):
    page.goto("/")
    page.get_by_role("link", name=SITE).click()
    expect(page.get_by_role("row").filter(has_text="29 Sep")).to_contain_text("short")
    page.get_by_role("link", name="SIM-0002", exact=True).click()
    expect(page.get_by_role("status")).to_contain_text("Every record this month verifies")
    page.locator("summary", has_text="28 Sep 2026").click()
    page.get_by_role("region", name="Hours of 2026-09-28").get_by_role("link", name="23:00").click()

    expect(page.get_by_role("status")).to_contain_text("This record is valid")
    expect(page.locator("main")).to_contain_text("The contract accepts the published file.")
    expect(page.get_by_role("region", name="Leases")).to_contain_text("$1.5984")
    expect(page.locator("svg.minutes rect")).to_have_count(8 * 60)


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "This record is valid"),
        ({"energyWh": 1}, "This record is not valid.*signature check failed"),
        ({"samples": "<b>"}, "could not be checked.*samples: Input should be a valid integer"),
    ],
)
def test_check__a_chosen_file__gets_its_verdict(page, record, tmp_path, changes, verdict):
    (tmp_path / "record.json").write_text(json.dumps(json.loads(record) | changes), "utf-16")
    page.goto("/check")

    page.get_by_label("Drop a record's file here").set_input_files(tmp_path / "record.json")
    page.get_by_role("button", name="Check it").click()

    expect(page.get_by_role("status")).to_contain_text(re.compile(verdict, re.DOTALL))


def test_check__a_tampered_file_is_dropped__says_that_it_is_not_valid(page, record):
    page.goto("/check")
    carry = (
        "text => { const data = new DataTransfer(); data.items.add(new File([text], 'r.json')); return data }"
    )

    dropped = page.evaluate_handle(carry, record.replace('"samples": 60', '"samples": 59'))
    page.dispatch_event("h1", "drop", {"dataTransfer": dropped})

    expect(page.get_by_role("status")).to_contain_text("This record is not valid")


def test_machine__markup_in_a_serial_a_model_and_a_note__stays_text_beside_its_photo(page):
    page.goto("/machines/odd")

    for text in (SERIAL, NOTE, "<b>X1", "seal broken"):
        expect(page.locator("main")).to_contain_text(text)
    assert (page.title(), page.locator("main script, img[onerror]").count()) == ("odd · Sledger", 0)
    page.get_by_role("link", name="Photos").first.click()
    expect(page.get_by_role("img", name="seal.png")).to_have_js_property("naturalWidth", 3)


@pytest.mark.parametrize(
    "path", ["/", f"/sites/{SITE}", "/machines/odd", f"/records/SIM-0002/{HOUR}", "/check"]
)
def test_pages__on_a_phone__never_scroll_sideways_and_follow_its_theme(page, path):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(path)
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))

    assert (page.evaluate("document.documentElement.scrollWidth"), len(colours)) == (340, 2)


def test_site__by_keyboard_alone__leads_to_a_machine(page):
    page.goto(f"/sites/{SITE}")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    for _ in range(12):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "SIM-0001":
            break
    page.keyboard.press("Enter")

    expect(page.get_by_role("heading", level=1)).to_contain_text("SIM-0001")


def test_demo__serve__shows_an_underpaid_day_and_an_idle_gpu_labelled_as_simulated(browser, tmp_path):
    command = [BIN / "sledger", "demo", "--out", tmp_path, "--serve", "--listen", "127.0.0.1:0"]
    with running(command, tmp_path / "log") as demo, browser.new_page() as page:
        page.goto(demo.wait_for_log(r"explorer is at (\S+)")[1])

        for text in ("Simulated site", "short", "Billed and idle"):
            expect(page.locator("body")).to_contain_text(text)
        assert demo.stop() == 0
