import json
from datetime import datetime

import pytest
from eth_account import Account

from sledger.chain.abi import calldata
from sledger.demo.site import SITE
from sledger.demo.workload import MODEL
from sledger.market import Policy
from sledger.protocol.fields import to_hex
from sledger.protocol.units import DAY, HOUR
from tests.support.docs import code_block
from tests.support.market import FIRST, FUNDS, SECOND
from tests.support.sites import PASSWORD, edit_json, execute_safe_file


@pytest.fixture
def act(sledger, shop):
    return lambda role, *arguments: sledger(*arguments, *shop.signing(role), "--json")


@pytest.fixture
def read(sledger, shop):
    return lambda *arguments: sledger(*arguments, *shop.site.options, "--json")


@pytest.fixture
def quote(act, shop, tmp_path):
    def quote(*options, role="provider"):
        path = tmp_path / "quote.json"
        terms = {"--renter": shop.renter.address, "--image": "pytorch:2.5", "--for": "20m", "--out": path}
        unchanged = [word for pair in terms.items() if pair[0] not in options for word in pair]
        return path, act(role, "lease", "quote", FIRST, *unchanged, *options)

    return quote


def has(result, **fields):
    assert result.code == 0, result.err
    return {name: result.json[name] for name in fields} == fields


def refused(result, words):
    assert words in result.err
    return result.code == 2


def test_lease__twenty_metered_minutes__cost_0_266400_and_reach_the_provider(sledger, shop, act, read, quote):
    path, quoted = quote()
    assert has(
        quoted, escrowUsd="0.266400", rateUsd="0.799200", positions=[0], state="current", indexUsd=None
    )
    assert has(act("renter", "lease", "open", path), id=1, state="waiting", heldUsd="0.266400")
    assert has(act("provider", "lease", "ready", 1), state="started")
    shop.meter(0, 21)

    kept = sledger("market", "keep", SITE, "--bundles", shop.site.bundles, *shop.signing("stranger"))

    assert (kept.code, kept.out.partition(":")[0]) == (0, "Prove 2026-09-27T12 of lease 1")
    money = {"chargedUsd": "0.266400", "paidUsd": "0.239760", "feeUsd": "0.026640", "refundedUsd": "0.000000"}
    assert has(read("lease", "show", 1), state="settled", confirmedSeconds=1200, **money)
    assert has(act("provider", "vault", "withdraw"), freeUsd="0.000000", lockedUsd="100.000000")
    assert shop.node.call(shop.token.functions.balanceOf(shop.provider.address)) == 239_760
    assert has(read("lease", "inspect", path), state="used")
    assert refused(act("renter", "lease", "open", path), "works only once")


def test_quote__file__is_plain_eip712_that_any_wallet_can_sign(shop, quote):
    file = json.loads(quote("--positions", "1,3")[0].read_text())
    fields = "address renter,bytes32 machineId,uint64 gpus,string image,uint64 rate,uint32 duration,"
    fields += "uint64 maxCost,uint40 issuedAt,bytes32 salt"
    members = [dict(zip(("type", "name"), field.split(), strict=True)) for field in fields.split(",")]
    issued = int(datetime.fromisoformat(file["issuedAt"]).timestamp())
    values = (
        file["renter"],
        FIRST.encode().ljust(32, b"\0"),
        0b1010,
        "pytorch:2.5",
        799_200,
        1200,
        532_800,
        issued,
        file["salt"],
    )
    domain = {"name": "Sledger Leases", "version": "1", "chainId": 31337, "verifyingContract": file["leases"]}

    message = dict(zip((member["name"] for member in members), values, strict=True))
    signed = Account.sign_typed_data(shop.site.operator.secret, domain, {"Quote": members}, message)

    assert to_hex(bytes(signed.signature)) == file["signature"]


def test_open__a_quote_that_is_changed_stale_or_for_another__is_refused_and_locks_nothing(shop, act, quote):
    path, _ = quote()
    genuine = path.read_text()
    for changes, words in [
        ({"rateUsdcPerGpuHour": "1"}, "quote.json: The quote was changed"),
        ({"gpus": [0, 0]}, "names a GPU twice"),
        ({"chainId": 1}, "another deployment"),
        ({"gpus": [64]}, "quote.json: gpus[0]"),
        ({"version": 2}, "quote.json: version"),
    ]:
        edit_json(path, **changes)
        assert refused(act("renter", "lease", "open", path), words)
        path.write_text(genuine)

    assert refused(act("stranger", "lease", "open", path), f"The quote is for {shop.renter.address}")
    shop.node.web3.manager.request_blocking("evm_increaseTime", [301])
    assert refused(act("renter", "lease", "open", path), "Get a new one")
    assert shop.market.balance(shop.renter.address) == (FUNDS, 0)


def test_quote__beyond_a_limit_or_by_a_stranger__names_the_cause(shop, quote, tmp_path):
    assert refused(quote("--for", "7h")[1], "at most 21,600 seconds")
    assert refused(quote("--for", "20")[1], "write it like 90s")
    assert refused(quote("--for", "6h", "--gpus", 8, "--rate", 2)[1], "would escrow $96.00")
    assert refused(quote("--gpus", 9)[1], "has 8 GPUs to let")
    assert refused(quote(role="stranger")[1], "is not the provider")
    assert refused(quote("--out", tmp_path / "provider.json")[1], "it exists")


def test_agent__named_then_dismissed__quotes_and_ends_only_meanwhile(shop, act, quote):
    assert has(act("provider", "bond", "agent", SITE, shop.keys["stranger"].address))
    assert has(act("renter", "lease", "open", quote(role="stranger")[0]), id=1)
    assert refused(act("stranger", "lease", "expire", 1), "has until")
    assert has(act("stranger", "lease", "end", 1), state="cancelled", refundedUsd="0.266400")
    path, _ = quote(role="stranger")

    assert has(act("provider", "bond", "agent", SITE, "--dismiss"), agent=None)

    assert refused(act("renter", "lease", "open", path), "not signed by the provider")


def test_rental__quoted_and_booked__has_its_discount_and_needs_a_price_and_a_bond_that_fit(
    sledger, shop, act, read
):
    offer = ("offer", "set", SITE, MODEL, "--capacity", 6, "--rate", "$1", "--day-discount", "10%")
    assert has(act("provider", *offer), rateUsd="1.000000", weekDiscountPercent="10.00")
    terms = (SECOND, "--gpus", 4, "--term", "1 day")
    assert has(
        read("rental", "quote", *terms),
        hours=24,
        totalUsd="86.400000",
        freeSlots=6,
        start="2026-09-27T13:00:00Z",
    )
    assert refused(
        act("renter", "rental", "book", *terms, "--max-total", 86), "now $86.40, above your maximum of $86.00"
    )

    assert has(
        act("renter", "rental", "book", *terms, "--max-total", 87),
        id=1,
        totalUsd="86.400000",
        paidUsd="0.000000",
    )

    assert has(read("rental", "show", 1), verdicts=["pending"] * 24)
    assert "2026-09-27T13  24     pending" in sledger("rental", "show", 1, *shop.site.options).out
    assert [each["id"] for each in read("rental", "list", "--site", SITE).json["rentals"]] == [1]
    assert read("lease", "list").json == {"leases": []}
    assert refused(read("lease", "show", 1), "There is no lease 1")
    assert refused(read("rental", "quote", SECOND, "--term", "90m"), "whole hours")
    assert refused(read("rental", "quote", SECOND, "--term", "5w"), "at most 672 hours")
    assert refused(act("renter", "rental", "book", *terms, "--max-total", 87), "has 2 GPUs to let")
    assert has(act("renter", "vault", "mint", 100))
    assert has(act("renter", "vault", "deposit", 100), freeUsd="113.600000")
    again = ("rental", "book", FIRST, "--term", "1d", "--max-total", 87)
    assert refused(act("renter", *again), "has $13.60 that no booking reserves, and this needs $21.60")


def test_rental__on_a_chain_that_has_been_idle_for_hours__is_quoted_and_booked_as_of_now(shop, act, read):
    assert has(
        act(
            "provider",
            "offer",
            "set",
            SITE,
            MODEL,
            "--capacity",
            8,
            "--rate",
            2,
            "--floor",
            1,
            "--ceiling",
            3,
        )
    )
    shop.node.web3.manager.request_blocking("evm_increaseTime", [100 * HOUR])

    assert has(
        read("rental", "quote", FIRST, "--term", "1h"), rateUsd="1.000000", start="2026-10-01T17:00:00Z"
    )
    assert has(act("renter", "rental", "book", FIRST, "--term", "1h", "--max-total", 1), rateUsd="1.000000")


def test_bond__unbonded__is_collected_after_the_cool_down_and_only_then_can_the_site_be_invoiced(
    shop, act, read
):
    payees = [
        word for flag in ("--owner", "--power-payee", "--fee-payee") for word in (flag, shop.renter.address)
    ]
    invoice = ("settlement", "set-terms", SITE, *payees, "--tariff", 0, "--max-wh", 0, "--fee", 0)
    assert refused(act("governance", *invoice), "is on the market")
    assert refused(act("renter", "bond", "add", SITE, 1), "is not the operator")
    assert has(act("provider", "bond", "unbond", SITE), amountUsd="0.000000", leavingUsd="100.000000")
    assert refused(act("provider", "bond", "collect", SITE), "can be collected from 2026-10-05T12:00")
    assert refused(act("provider", "vault", "withdraw"), "nothing in the vault that is not locked")
    shop.site.advance_to(shop.site.now + 8 * DAY + 60)

    assert has(act("stranger", "bond", "collect", SITE), leavingUsd="0.000000")

    assert has(read("vault", "show", shop.provider.address), freeUsd="100.000000", lockedUsd="0.000000")
    assert has(act("governance", *invoice))
    assert refused(read("rental", "quote", FIRST, "--term", "1h"), "is invoiced")


def test_offer__wrong_figures__name_the_cure(act, read):
    def offer(*options, model=MODEL):
        return act("provider", "offer", "set", SITE, model, "--capacity", 8, *options)

    assert refused(offer("--rate", 1, model="l40s"), f"It has ['{MODEL}']")
    assert refused(offer("--floor", 1), "both --floor and --ceiling")
    assert refused(offer("--floor", 2, "--ceiling", 1), "not above the ceiling")
    assert refused(offer("--rate", 1, "--day-discount", 20, "--week-discount", 10), "at least the day's")
    assert [(each["capacity"], each["rateUsd"]) for each in read("offer", "list").json["offers"]] == [
        (16, "0.799200")
    ]
    assert has(read("market", "terms"), maxEscrowUsd="50.000000", feePercent="10.00", maxStepPercent="12.50")


def test_offers__a_model_that_is_not_text__does_not_hide_the_others(shop, read):
    call = shop.market.functions.setOffer(SITE.encode().ljust(32, b"\0"), "ZZZZ", 0, Policy(1, 1000, 1000))
    shop.node.web3.manager.request_blocking("anvil_impersonateAccount", [shop.provider.address])
    data = calldata(call).replace(b"ZZZZ".hex(), "fffefdfc")
    shop.node.web3.eth.send_transaction({"from": shop.provider.address, "to": call.address, "data": data})

    assert [each["model"] for each in read("offer", "list").json["offers"]] == [
        MODEL,
        "\N{REPLACEMENT CHARACTER}" * 4,
    ]


def test_deposit__from_a_safe__writes_the_approval_and_the_deposit(sledger, shop, tmp_path):
    safe, path = shop.keys["stranger"].address, tmp_path / "deposit.json"
    command = ("vault", "deposit", 5, "--safe", safe, "--safe-file", path, *shop.site.options, "--json")
    assert refused(sledger(*command), "holds $0.00")
    shop.site.chain.send(shop.token.functions.mint(safe, 5 * 10**6), shop.site.governance)
    assert refused(sledger(*command, "--permit"), "a Safe cannot give")

    for file in sledger(*command).json["files"]:
        execute_safe_file(shop.site, file)

    assert shop.market.balance(safe).free == 5 * 10**6


def test_commands__deployment_without_a_market__say_how_to_add_one(sledger, posted_site):
    assert refused(sledger("offer", "list", *posted_site.options), "ape run deploy --market")


def test_docs__python_example__opens_and_ends_a_lease(shop, monkeypatch, capsys):
    shop.signing("renter"), shop.signing("provider")
    shop.site.chain.send(shop.token.functions.mint(shop.renter.address, FUNDS), shop.site.governance)
    monkeypatch.chdir(shop.folder)
    monkeypatch.setattr("getpass.getpass", lambda *_: PASSWORD)
    code = code_block("market.md", "from sledger.market import").replace(
        "http://127.0.0.1:8545", shop.site.rpc
    )

    exec(code.replace("CR-IAD4-07-04", FIRST))

    assert capsys.readouterr().out.split()[-1] == "266400"
