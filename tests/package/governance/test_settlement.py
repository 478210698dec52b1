import pytest

from sledger.demo.site import SITE
from sledger.protocol.fields import pack_id
from sledger.protocol.listings import Summary
from tests.support.sites import copied_site, execute_safe_file, write_keystore

# So that a day grosses $480, and its power line is $13.20.
USUAL = Summary(bytes(32), bytes(32), 2, 0, 5000, 20_000_000)


@pytest.fixture
def site(tmp_path):
    """2026-09-28 and 29 are posted, and 30 has begun."""
    with copied_site(tmp_path, machines=2, hours=48, settles=True) as site:
        site.advance_to(site.hour_start(48))
        post = site.contracts.ledger.functions.postHours(pack_id(SITE), site.first_hour, [USUAL] * 48)
        site.chain.send(post, site.keys[0])
        site.tenant = site.funded_key()
        site.chain.send(
            site.contracts.settlement.token().functions.mint(site.tenant.address, 10**9), site.tenant
        )
        yield site


@pytest.fixture
def run(sledger, site, tmp_path):
    def run(*arguments, by=None):
        signing = (
            [
                "--keystore",
                write_keystore(tmp_path / "key.json", by),
                "--password-file",
                tmp_path / "password.txt",
            ]
            if by
            else []
        )
        return sledger("settlement", *arguments, *signing, *site.options, "--json")

    return run


def column(run, name):
    return [day[name] for day in run("show", SITE).json["days"]]


def test_pay_close_and_withdraw__one_payment_for_two_days__reaches_the_owner(run, site):
    owner = site.payees["owner"]
    assert run("pay", SITE, "$900", "--month", "2026-09", by=site.tenant).code == 0
    assert (column(run, "gapUsd"), column(run, "ownerUsd")) == (["0.00", "60.00", "0.00"], [None] * 3)

    assert len(run("close", SITE, by=site.operator).json["transactions"]) == 2

    second = {"day": "2026-09-29", "closed": True, "hours": 24, "grossUsd": "480.00", "receivedUsd": "420.00"}
    split = {"gapUsd": "60.00", "powerUsd": "13.20", "feeUsd": "61.02", "ownerUsd": "345.78"}
    assert run("show", SITE, "--day", "29 Sep 2026").json["days"] == [second | split]
    assert run("credit", owner.address).json["creditUsd"] == "742.56"
    assert run("withdraw", by=owner).code == 0
    assert site.contracts.settlement.token().functions.balanceOf(owner.address).call() == 742_560_000
    assert "has no credit" in run("withdraw", by=owner).err


def test_pay__twice__is_refused_unless_it_is_meant(run, site):
    payment = ("pay", SITE, "480", "--day", "2026-09-28")

    codes = [run(*payment, *more, by=site.tenant).code for more in ((), (), ("--overpay",))]

    assert (codes, column(run, "gapUsd")[0]) == ([0, 2, 0], "-480.00")


def test_pay__from_a_safe__writes_an_approval_and_a_payment(run, site, tmp_path):
    safe = ("--safe-file", tmp_path / "pay.json", "--safe", site.tenant.address)

    files = run("pay", SITE, "100", "--day", "2026-09-28", *safe).json["files"]
    for file in files:
        execute_safe_file(site, file)

    assert (len(files), column(run, "receivedUsd")[0]) == (2, "100.00")


def test_safe_file__no_safe_named__is_governances_for_terms_and_refused_for_a_payment(run, site, tmp_path):
    payees = [
        part for role in ("owner", "power-payee", "fee-payee") for part in (f"--{role}", site.tenant.address)
    ]
    terms = (*payees, "--tariff", "0.11", "--max-wh", 4000, "--fee", 15)

    written = run("set-terms", SITE, *terms, "--safe-file", tmp_path / "terms.json")
    refused = run("pay", SITE, "100", "--day", "2026-09-28", "--safe-file", tmp_path / "pay.json")

    assert written.json["safe"] == site.governance.address
    assert (refused.code, "needs --safe" in refused.err) == (2, True)


def test_close__hours_voided_since__has_nothing_to_do_since_days_follow_the_ledger(run, site):
    run("close", SITE, by=site.tenant)
    site.chain.send(site.contracts.registry.functions.revokeKey(site.keys[0].address, 0), site.governance)

    assert run("close", SITE, by=site.tenant).json["transactions"] == []
    assert column(run, "grossUsd") == ["0.00"] * 3


def test_set_terms__by_governance__hold_after_30_days(run, site):
    payee = site.operator.address
    terms = (
        "--owner",
        payee,
        "--power-payee",
        payee,
        "--fee-payee",
        payee,
        "--tariff",
        "0,2",
        "--max-wh",
        9000,
        "--fee",
        "12.5%",
    )

    assert "is not governance" in run("set-terms", SITE, *terms, by=site.operator).err
    assert run("set-terms", SITE, *terms, by=site.governance).code == 0

    shown = [run("terms", SITE, *day).json for day in (("--day", "2026-10-29"), ("--day", "2026-10-31"))]
    assert [(each["tariffUsdPerKwh"], each["feePercent"]) for each in shown] == [
        ("0.11", "15.00"),
        ("0.20", "12.50"),
    ]


def test_commands__bad_input__exit_2_with_the_cure(run, site):
    for arguments, cure in [
        (("pay", SITE, "1"), "which days"),
        (("pay", SITE, "1,234", "--month", "2026-09"), "decimals or thousands"),
        (("pay", SITE, "0", "--month", "2026-09"), "an amount above zero"),
        (("pay", SITE, "1", "--month", "2026-10"), "from 2026-09-28 on"),
        (("pay", SITE, "1", "--from", "2026-09-28T05"), "whole UTC days"),
        (("pay", SITE, "2000", "--month", "2026-09", "--overpay"), "holds $1,000.00"),
        (("close", SITE, "--day", "2026-09-30"), "from 2026-10-15"),
    ]:
        result = run(*arguments, by=site.tenant)
        assert (result.code, cure in result.err) == (2, True), result.err


def test_close__a_long_backlog__counts_its_power_in_steps(run, site):
    site.advance_to(site.hour_start(24 * 40))
    for first in range(48, 24 * 40, 152):
        post = site.contracts.ledger.functions.postHours(pack_id(SITE), site.hour_start(first), [USUAL] * 152)
        site.chain.send(post, site.keys[0])
    run("pay", SITE, "1000", "--day", "2026-09-28", "--overpay", by=site.tenant)

    sent = run("close", SITE, "--day", "2026-09-28", by=site.tenant).json["transactions"]

    assert [each["description"].split()[0] for each in sent] == ["Count", "Close"]
    assert column(run, "powerUsd")[0] == "528.00"
