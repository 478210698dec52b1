import io
import json
from datetime import datetime
from functools import partial

import pytest
from eth_account import Account

from sledger.chain.abi import calldata
from sledger.demo.site import SITE
from sledger.demo.workload import MODEL
from sledger.market import Policy
from sledger.protocol.fields import pack_id, to_hex
from sledger.protocol.units import DAY, HOUR, format_time
from tests.support.docs import code_block
from tests.support.market import FIRST, FUNDS, RATE, SECOND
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

    assert (kept.code, kept.out.partition(":")[0]) == (0, "Claim lease 1")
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
    assert refused(quote("--for", "6h", "--gpus", 8, "--rate", 2)[1], "would lock $96.00")
    assert refused(quote("--gpus", 9)[1], "has 8 GPUs on offer")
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
        noticeHours=24,
        penaltyPercent="10.00",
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
    assert refused(act("renter", "rental", "book", *terms, "--max-total", 87), "has 2 GPUs on offer")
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
    shop.node.web3.manager.request_blocking("evm_increaseTime", [20 * HOUR])

    assert has(
        read("rental", "quote", FIRST, "--term", "1h"), rateUsd="1.000000", start="2026-09-28T09:00:00Z"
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
    assert has(read("market", "terms"), penaltyPercent="10.00")
    assert refused(offer("--rate", 1, "--notice", "4d"), "72 hours at most")
    assert refused(offer("--rate", 1, "--notice", "90m"), "whole hours")
    assert refused(offer("--rate", 1, "--node-url", "http://gpus.example.com"), "need https://")


def test_offer__notice_and_url__are_listed_and_outlive_each_others_changes(act, read):
    def offer(*options):
        return act("provider", "offer", "set", SITE, MODEL, *options)

    url = "https://gpus.example.com"
    assert has(offer("--node-url", f"{url}/"), nodeUrl=url, noticeHours=24, capacity=16, rateUsd="0.799200")
    assert has(offer("--notice", "2d"), nodeUrl=url, noticeHours=48, capacity=16)
    assert has(offer("--capacity", 4, "--rate", 1), nodeUrl=url, noticeHours=48, capacity=4)
    (listed,) = read("offer", "list").json["offers"]
    assert [listed[key] for key in ("nodeUrl", "noticeHours", "settledHours", "missedHours")] == [
        url,
        48,
        0,
        0,
    ]

    assert has(offer("--notice", 0, "--node-url", ""), nodeUrl=None, noticeHours=0)
    for options in ((), ("--notice", "1h", "--rate", 2), ("--notice", "1h", "--target", 70)):
        assert refused(offer(*options), "Give --capacity")


def test_offer_list__a_url_with_control_codes__is_shown_as_text(sledger, shop):
    shop.provider.set_offer(SITE, MODEL, Policy(16, RATE, RATE), node_url="\x1b[2Jgpus")

    assert "\\x1b[2Jgpus" in sledger("offer", "list", *shop.site.options).out


def test_lease__extended_at_another_rate__runs_on_and_locks_more(shop, act, quote):
    lease = shop.lease(1200, gpus=[2, 3])
    end = shop.market.lease(lease).booking.end
    assert refused(act("renter", "lease", "extend", lease, quote()[0]), "--extend 1")
    path, quoted = quote("--extend", lease, "--for", "30m", "--rate", 1)
    assert has(quoted, positions=[2, 3], escrowUsd="1.000000")

    assert has(
        act("renter", "lease", "extend", lease, path), escrowUsd="1.532800", end=format_time(end + 1800)
    )

    assert refused(act("renter", "lease", "extend", lease, path), "works only once")
    assert refused(quote("--extend", 9)[1], "There is no lease 9")
    assert refused(
        quote("--extend", lease, "--renter", shop.provider.address)[1], "Give that machine and --renter"
    )


def test_rental__extended_and_then_ended_by_its_provider__pays_the_penalty_for_the_notice(shop, act, read):
    rental = shop.renter.book(FIRST, 1, 20, FUNDS)
    extend = ("rental", "extend", rental, "--term", "10h", "--max-total")
    assert refused(act("renter", *extend, 7), "now $7.992, above your maximum")
    assert has(act("renter", *extend, 8), hours=30, totalUsd="23.976000", end="2026-09-28T19:00:00Z")
    assert refused(act("renter", "rental", "end", rental), "may not do this")

    ended = act("provider", "rental", "end", rental)

    assert has(ended, closure="ended by the provider", refundedUsd="23.976000", penaltyUsd="1.918080")
    assert read("rental", "list").json["rentals"][0]["penaltyUsd"] == "1.918080"


@pytest.fixture
def answer(monkeypatch):
    """What a person at a terminal types."""

    def answer(text):
        monkeypatch.setattr("sys.stdin", typed := io.StringIO(f"{text}\n"))
        typed.isatty = lambda: True

    return answer


def test_cancel__says_what_it_costs_and_asks__and_then_costs_that(sledger, shop, act, read, answer):
    shop.provider.set_offer(
        SITE, MODEL, Policy(16, 10**6, 10**6, day_discount_bps=1000, week_discount_bps=1000)
    )
    rental = shop.renter.book(FIRST, 1, 72, FUNDS)
    assert refused(act("stranger", "rental", "cancel", rental), "may not do this")
    shop.site.advance_to(shop.site.hour_start(7))
    shop.node.ask("anvil_setBlockTimestampInterval", 0)

    answer("n")
    declined = act("renter", "rental", "cancel", rental)
    assert (declined.code != 0, shop.market.rental(rental).ending) == (True, None)
    assert declined.err.splitlines()[:4] == [
        "If you cancel now, rental 1 ends at 2026-09-28T19:00:00Z.",
        "You get $34.80 back at once.",
        "You pay at most $27.00 more, for the hours until then that are not yet paid.",
        "You also repay $3.00 of the term's discount, unless an hour is missed.",
    ]

    answer("y")
    assert sledger("rental", "cancel", rental, *shop.signing("renter")).code == 0
    shown = read("rental", "show", rental)
    assert has(shown, ending="cancelled", refundedUsd="34.800000", heldUsd="30.000000")
    assert refused(act("renter", "rental", "cancel", rental, "--yes"), "no later than its notice")


def test_vouch__governance_lists_new_keys__they_take_no_bookings_until_the_provider_confirms_them(
    sledger, shop, act, read, answer
):
    meter, custodian = shop.site.funded_key().address, shop.site.keys[1].address
    assert has(read("bond", "show", SITE), keysVouched=True, unvouchedKeys=[], formerBonds=[])
    assert has(act("provider", "bond", "vouch", SITE), transactions=[])
    shop.govern("setMeterKey", pack_id(FIRST), meter, 0)
    shop.govern("nameKey", pack_id(SITE), custodian)
    shop.site.advance_to(shop.site.hour_start(1))
    act("provider", "vault", "mint", 1), act("provider", "vault", "deposit", 1)
    assert has(act("provider", "bond", "add", SITE, 1), keysVouched=False, unvouchedKeys=[custodian, meter])
    assert refused(read("rental", "quote", FIRST, "--term", "1h"), "sledger bond vouch")

    unasked = act("provider", "bond", "vouch", SITE)
    assert refused(unasked, f"{custodian}  custodian key\n  {meter}  meter key of {FIRST}\n")
    answer("n")
    assert act("provider", "bond", "vouch", SITE).code != 0
    assert has(read("bond", "show", SITE), keysVouched=False)
    answer("y")
    assert sledger("bond", "vouch", SITE, *shop.signing("provider")).code == 0

    shop.site.chain.send(shop.contracts.registry.functions.acceptKey(pack_id(SITE)), shop.site.keys[1])
    assert has(read("bond", "show", SITE), keysVouched=True)
    assert has(read("rental", "quote", FIRST, "--term", "1h"), hours=1)


def test_vouch__a_stolen_key_is_disowned_and_suspended__takes_only_its_successor(shop, act, read):
    stolen, successor = (key.address for key in shop.site.keys)
    assert has(act("provider", "bond", "disown", SITE, stolen), unvouchedKeys=[stolen])
    assert refused(read("rental", "quote", FIRST, "--term", "1h"), "does not vouch for the key")
    assert refused(act("provider", "bond", "disown", SITE, stolen), "does not vouch for the key")
    shop.govern("suspendKey", pack_id(SITE))
    shop.govern("nameKey", pack_id(SITE), successor)

    assert has(act("provider", "bond", "vouch", SITE, "--yes"), keysVouched=True)

    vouch_of = partial(shop.market.require_current().functions.vouchOf, pack_id(SITE), shop.provider.address)
    assert [shop.node.call(vouch_of(key))[0] for key in (stolen, successor)] == [False, True]


def test_bond_show__operator_replaced__shows_the_former_bond_too(sledger, shop, act, read):
    shop.govern("setOperator", pack_id(SITE), shop.renter.address)
    assert has(act("renter", "bond", "add", SITE, 30), provider=shop.renter.address, keysVouched=True)
    assert has(act("provider", "bond", "unbond", SITE), provider=shop.provider.address, keysVouched=None)

    shown = read("bond", "show", SITE).json

    (former,) = shown["formerBonds"]
    assert (shown["amountUsd"], former["leavingUsd"], former["evictedAt"][:13]) == (
        "30.000000",
        "100.000000",
        "2026-09-27T12",
    )
    assert shop.provider.address in sledger("bond", "show", SITE, *shop.site.options).out


def test_offers__a_model_that_is_not_text__does_not_hide_the_others(shop, read):
    call = shop.market.functions.setOffer(pack_id(SITE), "ZZZZ", 0, Policy(1, 1000, 1000), 24, "ZZZZ")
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
