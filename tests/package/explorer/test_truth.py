"""What an owner or a lender must be told, in a browser."""

import csv
import io
import re
from decimal import Decimal
from pathlib import Path
from threading import Event

from playwright.sync_api import expect

from sledger.bundles.layout import folder_cid
from sledger.bundles.sources import Gateway
from sledger.demo.site import SITE
from sledger.protocol.fields import format_cid, pack_id
from sledger.protocol.units import DAY
from tests.support.business import FIRST_DAY, TERMS
from tests.support.gateways import folders_in, gateway
from tests.support.pages import assert_described, assert_usable, explored
from tests.support.settled import png

SEAL_BROKEN = 3


def headline(page, path):
    page.goto(path)
    banner = page.get_by_role("status")
    return banner.get_attribute("class").split()[1], banner.locator("strong").inner_text()


def amounts(within):
    """Each labelled amount, in dollars."""
    pairs = within.locator("dt").evaluate_all(
        "all => all.map(it => [it.innerText, it.nextElementSibling.innerText])"
    )
    spelled = str.maketrans("\N{MINUS SIGN}", "-", "$,")
    return {name: Decimal(text.translate(spelled)) for name, text in pairs if "$" in text}


def log(site, function, *arguments):
    site.chain.send(site.contracts.registry.functions[function](*arguments), site.operator)


def test_banner__an_honest_site_that_then_posts_nothing_for_nine_days__says_so(
    business, browser, monkeypatch
):
    business.agree("a", "--rate 2")
    business.meter(0, 1)
    paths = f"/sites/{SITE}", "/machines/SIM-0001"
    with explored(business.site, browser) as page:
        assert {headline(page, path) for path in paths} == {("good", "Every record this month verifies")}

    business.site.advance_to(business.site.hour_start(2) + 9 * DAY)

    with explored(business.site, browser) as page:
        assert {headline(page, path) for path in paths} == {("bad", "The site has posted nothing for 9 days")}
        expect(page.get_by_role("status")).to_contain_text(
            "The hours from 28 Sep 2026, 23:00 on have no records"
        )
        page.goto("/")
        expect(page.get_by_role("row", name=SITE)).to_contain_text("posted nothing for 9 days")
        # An audit that has stopped does not notice, so on a real chain the page looks at the clock.
        monkeypatch.setattr("sledger.explorer.app.Explorer._now", lambda _, state: state.checked_at + 3 * DAY)
        assert headline(page, paths[0]) == ("bad", "This page is 3 days old")


def test_findings__a_new_broken_seal_among_hundreds__comes_first_there_and_in_the_audit(business, browser):
    site, names = business.site, [f"idle-{n:02}" for n in range(58)]
    rows = [(pack_id(name), 1, 0, site.meter_keys[0].address, "Plain", []) for name in names]
    business.rig.govern("enrolMachines", pack_id(SITE), rows)
    business.post(5)
    log(site, "logStatus", pack_id("idle-57"), SEAL_BROKEN, bytes(32), "")

    printed = business.run(f"audit {SITE} --bundles bundles --jobs 1").out.splitlines()

    assert ("idle-57: the operator logged a broken seal" in printed[1], len(printed) < 40) == (True, True)
    assert any(re.search(r"idle-00: the meter signed nothing.*\(5 times since", line) for line in printed), (
        printed
    )
    with explored(site, browser) as page:
        assert headline(page, f"/sites/{SITE}") == ("bad", "A tamper seal is broken")
        assert page.request.get(f"/api/v1/sites/{SITE}").json()["levels"]["warning"] > 200
        findings, seen = page.locator("#findings li"), []
        expect(findings.first).to_contain_text("idle-57")
        while True:
            seen += findings.filter(has_text="Unfinished").locator("em > a:first-child").all_inner_texts()
            if not (more := page.get_by_role("link", name="More findings")).count():
                break
            more.click()
        assert sorted(seen) == ["SIM-0001", "SIM-0002", *names]

        page.get_by_label("Id, model or status").fill("Seal broken")
        page.get_by_role("button", name="Find").click()
        rows = page.get_by_role("region", name="Machines").locator("tbody tr")
        expect(rows).to_have_text([re.compile("idle-57.*seal broken", re.DOTALL)])


def test_figures__paid_hours_are_voided_beside_a_short_and_an_open_day__add_up(business, browser):
    site, payer = business.site, business.keys["a"]
    business.run(f"settlement set-terms {SITE} {TERMS}", "governance")
    business.agree("a", "--rate 2")
    business.meter(0, 1, 2)
    site.chain.send(business.token.mint(payer.address, 10**9), payer)
    business.run(f"settlement pay {SITE} 48 --day 2026-09-28", "a")
    business.run(f"settlement close {SITE}", "a")
    business.rig.govern("revokeKey", site.keys[0].address, 0)
    business.rig.name_next_key()
    business.post(3)
    business.meter(3, 4, until=27)
    business.meter(27)
    business.run(f"settlement pay {SITE} 10.005 --day 2026-09-29", "a")
    business.run(f"settlement close {SITE}", "a")

    with explored(site, browser) as page:
        assert headline(page, f"/sites/{SITE}") == ("bad", "3 hours are void")
        assert amounts(page.locator(".figures")) == {
            "Rent earned": 48,
            "Received": Decimal("58.01"),
            "Unpaid": Decimal("37.99"),
        }
        for words in (
            "$48.00 is above its days' rent",
            "$21.99 short on closed days, and $16.00 on open ones",
        ):
            expect(page.locator(".figures")).to_contain_text(words)
        states = page.get_by_role("region", name="Each day").locator(".badge")
        assert [each.lower() for each in states.all_inner_texts()] == ["open", "short", "overpaid"]

        assert headline(page, "/machines/SIM-0001") == ("bad", "3 hours are void")
        shown = amounts(page.locator(".sums"))
        assert (shown["Received"], shown["Rent earned"] + shown["Received above the rent"]) == (
            Decimal("58.01"),
        ) * 2
        parts = ("Paid for power", "Paid as the fee", "Credited to the owners", "Not yet credited to anyone")
        assert (sum(shown.get(name, 0) for name in parts), shown[parts[2]] > 40) == (shown["Received"], True)


def test_pages__an_invoice_with_a_true_up_is_half_paid__name_the_unpaid_rent(business, browser):
    business.open()
    business.agree("a", "--rate 2")
    business.agree("b", "--rate 2 --minimum-gpus 6")
    business.meter(0, 1, 2)
    business.invoice()
    business.pay(2, "18", by="b")
    business.wait_out_the_hold()
    owner = business.keys["B"].address

    with explored(business.site, browser) as page:
        page.goto("/machines/SIM-0002")
        shown = amounts(page.locator(".sums"))
        names = "Rent earned", "Invoices' true-ups and rounding", "Unpaid rent", "Received"
        assert [shown[name] for name in names] == [24, 12, -18, 18]

        page.get_by_role("link", name=owner).click()
        shown, printed = (
            amounts(page.locator(".sums")),
            business.json(f"statement owner @B {FIRST_DAY} --bundles bundles"),
        )
        assert [shown[name] for name in ("Invoiced", "Unpaid by tenants", "Owner's part")] == [
            *map(Decimal, ("14.40", "-7.20", "6.05"))
        ]
        assert page.request.get(f"/api/v1/owners/{owner}").json()["machines"] == printed["machines"]
        assert_usable(page)
        page.goto("/")
        page.get_by_label("Your wallet's address").fill(f" {business.keys['C'].address.lower()} ")
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("has no share of an invoiced machine")

        page.goto(f"/sites/{SITE}")
        page.get_by_role("link", name="Invoice 2").click()
        assert headline(page, page.url) == ("good", "Every line matches the verified records")
        assert [*amounts(page.locator(".figures")).values(), *amounts(page.locator(".sums")).values()] == [
            *(36, 18, 18, 24, 12, 0, 36)
        ]
        assert_usable(page)
        assert_described(page, [f"/owners/{owner}", f"/invoices/{SITE}/2", f"/sites/{SITE}"])

        business.run("contract change b --minimum-gpus 0 --from 2026-09-28T21")
        business.invoice()
        assert headline(page, page.url) == ("warn", "This invoice has not been audited yet")


def test_machine__retired__says_so_and_its_history_file_has_what_the_page_shows(business, browser):
    business.open()
    business.meter(0)
    last_hour = business.site.hour_start(2)
    business.rig.govern("retireMachine", pack_id("SIM-0002"), last_hour)
    business.post(4)

    with explored(business.site, browser) as page:
        page.goto("/machines/SIM-0002")
        expect(page.get_by_role("heading", level=1)).to_contain_text("retired")
        with page.expect_download() as saved:
            page.locator("a[href$='history.csv']").click()
        rows = list(csv.DictReader(io.StringIO(Path(saved.value.path()).read_text("utf-8-sig"))))

    cells = {
        name: row[name] for row in rows for name in ("key", "firstHour", "lastHour", "owners") if row[name]
    }
    assert cells == {
        "key": business.site.meter_keys[1].address,
        "firstHour": "2026-09-28T21:00:00Z",
        "lastHour": "2026-09-28T23:00:00Z",
        "owners": f"{business.keys['A'].address}=60% {business.keys['B'].address}=40%",
    }


def test_photos__one_folder_never_arrives__holds_up_nothing_and_the_others_keep_their_names(
    business, browser
):
    site, name, released = business.site, "Prüfbericht 検査.pdf", Event()
    business.meter(0)
    folders = {}
    for folder, files in {"lost": {"a.png": png()}, "found": {name: b"%PDF", "seal.png": png()}}.items():
        Path(folder).mkdir()
        for file, content in files.items():
            Path(folder, file).write_bytes(content)
        folders[folder] = format_cid(cid := folder_cid(Path(folder)))
        log(site, "logInspection", pack_id("SIM-0001"), True, cid, "")

    def searching(path, content):
        return None if path.name == "lost" and released.wait(60) else content

    served = folders_in("bundles") | {cid: Path(folder).absolute() for folder, cid in folders.items()}
    with gateway(served, searching) as url, explored(site, browser, Gateway(url)) as page:
        lost, found = (f"/machines/SIM-0001/photos/{cid}" for cid in folders.values())
        page.goto("/machines/SIM-0001")
        assert {page.request.get(f"{lost}/{n}").status for n in range(20)} == {502}
        assert headline(page, "/records/SIM-0001/2026-09-28T21") == ("good", "This record is valid")
        page.goto(found)
        with page.expect_download() as saved:
            page.get_by_role("link", name=name).click()
        assert saved.value.suggested_filename == name
        released.set()


def test_errors__the_bundles_are_gone__show_no_path_of_the_server(business, browser, tmp_path):
    business.open()
    business.agree("a", "--rate 2")
    business.meter(0, 1, 2)
    business.invoice()
    log(business.site, "logInspection", pack_id("SIM-0001"), True, b"\1" * 32, "")
    (business.site.bundles / SITE).rename("elsewhere")
    record, photos = "/records/SIM-0001/2026-09-28T21", "/machines/SIM-0001/photos/" + format_cid(b"\1" * 32)
    pages = f"/sites/{SITE}", "/machines/SIM-0001", record, photos, f"/invoices/{SITE}/1"
    pages += (f"/owners/{business.keys['A'].address}",)

    with explored(business.site, browser) as page:
        assert headline(page, pages[0]) == ("warn", "This month is not fully checked")
        for path in (*pages, *(f"/api/v1{each}" for each in pages), f"{record}/proof.json"):
            answer = page.request.get(path)
            assert (answer.status != 500, tmp_path.name in answer.text()) == (True, False), path
