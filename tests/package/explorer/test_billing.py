import requests

from tests.support.business import FIRST_DAY


def test_pages__a_correction_an_invoice_and_a_move__show_each_beside_the_original(business, explore, browser):
    business.open()
    business.agree("a", "--rate 2")
    business.meter(0, 1, 2)
    business.agree("b", "--rate 2")
    business.correct(f"{FIRST_DAY} --reason '<b>Entered late</b>'")
    business.invoice()
    business.transfer(2, 12_000_000)
    business.run("machine move SIM-0002 SIM-0009", "governance")

    with explore(
        business.site, business.site.bundles.with_name("index.db"), "--bundles", business.site.bundles
    ) as url:
        site, machine, moved = (
            requests.get(f"{url}/api/v1/{path}", timeout=30).json()
            for path in ("sites/SIM-1", "machines/SIM-0002", "machines/SIM-0009")
        )
        page = browser.new_page(base_url=url)
        page.goto("/sites/SIM-1")
        invoices = page.get_by_role("region", name="Invoices").inner_text()
        page.goto("/machines/SIM-0002")
        assert page.get_by_role("region", name="Corrections").get_by_role("row").count() == 4
        page.goto("/records/SIM-0002/2026-09-28T21")
        page.get_by_role("link", name="A correction").click()
        shown = page.inner_text("main")
        page.close()

    assert [site[name] for name in ("postedGrossUsd", "addedUsd", "receivedUsd", "gapUsd")] == [
        "48.00",
        "24.00",
        "12.00",
        "60.00",
    ]
    assert ("$48.00" in invoices, [each["dueUsd"] for each in site["invoices"]]) == (True, ["48.00", "12.00"])
    assert ([each["state"] for each in machine["hours"]], machine["statement"]["earnedUsd"]) == (
        ["replaced"] * 3,
        "24.00",
    )
    assert (machine["movedTo"], moved["movedFrom"], moved["serials"]) == (
        "SIM-0009",
        "SIM-0002",
        ["SIMULATED-2"],
    )
    assert ("This correction is valid" in shown, "<b>Entered late</b>" in shown) == (True, True)
