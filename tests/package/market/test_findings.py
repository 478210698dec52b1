"""Nobody is paid on their own word, and neither side can be trapped.

The terms are the defaults. Hours count from the site's first, so a rental booked in hour 0 starts at hour 1.
"""

from contextlib import suppress
from dataclasses import replace

import pytest
from hexbytes import HexBytes

from sledger.bundles.layout import Hour, samples_file
from sledger.bundles.sources import Folder
from sledger.bundles.writing import Companions, write_bundle
from sledger.chain.settlement import Terms
from sledger.demo.site import SITE
from sledger.demo.workload import GPUS, MODEL, gpu_readings, gpu_uuids
from sledger.errors import RefusedError, SledgerError
from sledger.holders.market import held_in_minute, holders_call
from sledger.holders.simulated import simulated_watts
from sledger.market import Policy, Provider, Renter
from sledger.market.keeper import Keeper
from sledger.meter.config import MeterConfig
from sledger.meter.sampler import Observation
from sledger.meter.sources import Sources
from sledger.protocol.billing import Evidence
from sledger.protocol.codec import encode
from sledger.protocol.fields import ZERO_HASH, keccak, pack_id, to_hex
from sledger.protocol.records import LeaseLine, Record, charge_down, record_hash, sign_record, signed_values
from sledger.protocol.signing import abi_words
from sledger.protocol.tallies import Tally
from sledger.protocol.units import DAY, HOUR, MINUTE
from sledger.system.config import read_toml
from tests.support.market import FIRST, RATE
from tests.support.programs import closed_port
from tests.support.sites import copied_site, write_keystore

BOND = FUNDS = 5000 * 10**6
# Of one hour of all eight GPUs.
PRICE, PENALTY = 6_393_600, 639_360
SLASH = 500 * 10**6
FOUR_WEEKS = 672
UUIDS = gpu_uuids(0)


class Yard:
    """A site of one machine, whose hours are metered without moving the chain each minute."""

    def __init__(self, site, custodian, sampler, courier):
        self.site, self.custodian, self.sampler, self.courier = site, custodian, sampler, courier
        self.contracts, self.market, self.node = site.contracts, site.contracts.market, site.contracts.node
        self.registry, self.stranger = site.contracts.registry.functions, site.funded_key()
        self.provider, self.renter = (
            self.party(Provider, site.operator),
            self.party(Renter, site.funded_key()),
        )
        self.keeper = Keeper(site.contracts, keeper_key := site.funded_key(), SITE, Folder(site.bundles))
        self._keeper_address, self._last_forged = keeper_key.address, ZERO_HASH

    def party(self, role, key):
        self.govern(self.contracts.settlement.token().functions.mint(key.address, FUNDS))
        party = role(self.contracts, key)
        party.deposit(FUNDS, permit=True)
        return party

    def govern(self, call):
        self.site.chain.send(call, self.site.governance)

    def go_to(self, hour, minute=0):
        self.site.advance_to(self.site.hour_start(hour) + minute * MINUTE)

    def send_next_at(self, hour, minute=0):
        """To the second, since a part hour is priced by its seconds."""
        self.node.ask("evm_setNextBlockTimestamp", self.site.hour_start(hour) + minute * MINUTE)

    def book(self, hours, gpus=GPUS):
        return self.renter.book(FIRST, gpus, hours, FUNDS)

    def lease(self, seconds):
        quote = self.provider.quote_lease(self.renter.address, FIRST, GPUS, "image", seconds)
        self.provider.report_ready(self.renter.open_lease(quote))

    def ref_of(self, rental):
        return keccak(abi_words(self.node.chain_id, int(self.market.rentals.address, 16), rental))

    def meter(self, *hours, minutes=range(60), health="ok"):
        call = {"to": self.market.contract.address, "data": to_hex(holders_call(FIRST))}
        gpus = [replace(gpu, health=health) for gpu in gpu_readings(0, 0, [True] * GPUS)]
        for hour in hours:
            self.go_to(hour, minutes[0])
            table = bytes(HexBytes(self.node.read("eth_call", call)))
            for minute in minutes:
                now = self.site.hour_start(hour) + minute * MINUTE
                holders = held_in_minute(table, UUIDS, now, HOUR)
                self.sampler.record(now, Observation(holders, gpus, simulated_watts(gpus), on_market=True))
            self.go_to(hour, minutes[-1])

    def deliver(self):
        self.courier.deliver(self.site.now)

    def post(self, hour, deliver=True):
        """The custodian posts up to this hour, two minutes after its end."""
        self.go_to(hour + 1, 2)
        if deliver:
            self.deliver()
        self.site.post(self.custodian)
        assert self.contracts.ledger.next_hour(SITE) == self.site.hour_start(hour + 1)

    def forge(self, hour, line=None, key=None, evidence=None, **changes):
        """Whoever holds the posting key posts a record of their own making."""
        key, bundle = key or self.site.keys[0], Hour(SITE, self.site.hour_start(hour))
        ref, seconds, rate = (line.tenant_ref, line.gpu_seconds, RATE) if line else (ZERO_HASH, 0, 0)
        usage = seconds, 0, rate, charge_down(seconds, rate), ref
        record = replace(Record(1, FIRST, SITE, bundle.start, 60, *usage, self._last_forged), **changes)
        folder, domain = self.custodian.archive.folder(bundle), self.contracts.domain
        evidence = evidence or encode(Evidence(1, FIRST, bundle.start, False, None, {}, ()))
        summary = write_bundle(
            folder,
            bundle,
            domain,
            [sign_record(record, domain, key)],
            [Companions((line,) if line else (), evidence)],
        )
        self.contracts.ledger.post_hour(*bundle, summary, self.site.chain.wallet(key))
        self._last_forged = record_hash(record, domain)
        return record

    def invent(self, rental, hours):
        """From hour 0, with every minute of the rental's hours."""
        self.go_to(hours + 1, 2)
        self.forge(0)
        for hour in range(1, hours + 1):
            self.forge(hour, LeaseLine(self.ref_of(rental), GPUS * HOUR, RATE))

    def post_a_fault(self, hour, key=None):
        return self.forge(hour, key=key, gross_usdc=1)

    def challenge(self, *records):
        """Straight to the contract, so that it is the contract that refuses."""
        for record in records:
            leaf = signed_values(record), 0, []
            call = self.market.challenges.functions.challengeRecord(pack_id(SITE), record.hour_start, leaf)
            with suppress(RefusedError):
                self.site.chain.send(call, self.stranger)

    def revoke_the_key(self):
        """This voids all that it posted. The custodian takes up its next key by itself."""
        self.govern(self.registry.revokeKey(self.site.keys[0].address, 0))
        self.govern(self.registry.nameKey(pack_id(SITE), self.site.keys[1].address))

    def replace_the_operator(self):
        successor = self.party(Provider, self.site.funded_key())
        self.govern(self.registry.setOperator(pack_id(SITE), successor.address))
        return successor

    def invoice(self):
        payee = self.stranger.address
        terms = Terms(
            payee, tariff=0, max_wh_per_machine_hour=0, fee_bps=0, power_payee=payee, fee_payee=payee
        )
        self.govern(self.contracts.settlement.functions.setTerms(pack_id(SITE), 0, terms))

    def keep(self, **options):
        assert [step.error for step in self.keeper.round(**options) if step.error] == []

    def keeper_transactions(self):
        return self.node.web3.eth.get_transaction_count(self._keeper_address)

    def balance(self, party):
        """Free, and locked. A provider's earnings are free, and its bond is locked."""
        return tuple(self.market.balance(party.address))


@pytest.fixture
def unbonded(tmp_path):
    with (
        copied_site(tmp_path, machines=1, hours=100, market=True) as site,
        site.custodian() as (custodian, url),
        site.meter(0, url) as meter,
    ):
        site.advance_to(site.first_hour)
        yield Yard(site, custodian, *meter)


@pytest.fixture
def yard(unbonded):
    unbonded.provider.add_bond(SITE, BOND)
    unbonded.provider.set_offer(SITE, MODEL, Policy(GPUS, RATE, RATE))
    return unbonded


@pytest.fixture
def as_operator(sledger, unbonded, tmp_path):
    keystore = write_keystore(tmp_path / "operator.json", unbonded.site.operator)
    signing = "--keystore", keystore, "--password-file", tmp_path / "password.txt"
    return lambda *arguments: sledger(*arguments, *unbonded.site.options, *signing)


# Only what a meter saw is paid


def test_rental__custodian_without_a_meter__is_paid_nothing(yard):
    yard.invent(yard.book(6), hours=6)

    yard.keep(at_once=True)
    assert yard.balance(yard.provider) == (0, BOND)
    yard.go_to(7 + 7 * 24)
    yard.keep()

    assert yard.balance(yard.provider) == (0, BOND - 6 * PENALTY)
    assert yard.balance(yard.renter) == (FUNDS + 6 * PENALTY, 0)


def test_claim__tally_signed_by_the_custodian_or_the_provider__is_refused(yard):
    rental, start = yard.book(1), yard.site.hour_start(1)
    digest = Tally(FIRST, yard.ref_of(rental), start, (480,), b"").digest(yard.contracts.domain)
    yard.go_to(2)

    def claim(signer):
        call = yard.market.rentals.functions.claim([(rental, start, [480], signer.sign(digest))])
        yard.site.chain.send(call, yard.stranger)

    for signer in (yard.site.keys[0], yard.site.operator):
        with pytest.raises(RefusedError):
            claim(signer)
    assert yard.balance(yard.provider) == (0, BOND)
    claim(yard.site.meter_keys[0])
    assert yard.balance(yard.provider) == (PRICE, BOND)


def test_rental__no_gpu_answers_the_meter__is_missed(yard, tmp_path):
    yard.book(1)
    yard.go_to(1)
    start, config = yard.site.now, tmp_path / "meter.toml"
    with closed_port() as port:
        config.write_text(
            f"""version = 1
            machine = "{FIRST}"
            deployment = "deployment.json"
            custodian = "{yard.site.rpc}"
            key_file = "meter.key"
            data = "data"
            gpus = {{ source = "dcgm", url = "http://127.0.0.1:{port}", uuids = {UUIDS} }}
            holders = {{ source = "market", rpc = "{yard.site.rpc}" }}"""
        )
        seen = Sources(read_toml(MeterConfig, config)).observe(start)
    assert (len(seen.holders), seen.gpus) == (GPUS, None)
    for now in range(start, start + HOUR, MINUTE):
        yard.sampler.record(now, seen)
    yard.post(1)

    yard.keep()

    assert yard.balance(yard.provider) == (0, BOND - PENALTY)
    assert yard.balance(yard.renter) == (FUNDS + PENALTY, 0)


def test_rental__record_gives_one_gpu_the_minutes_of_eight__is_missed(yard):
    rental = yard.book(1, gpus=1)
    yard.post(0)
    yard.meter(1, minutes=range(8))
    yard.go_to(2, 2)
    yard.sampler.end_hours(yard.site.now)
    yard.deliver()
    # The custodian's first step writes the honest bundle, and does not post it.
    yard.custodian.post(yard.custodian.look(yard.contracts, yard.site.now))
    folder = yard.custodian.archive.folder(Hour(SITE, yard.site.hour_start(1)))
    line = LeaseLine(yard.ref_of(rental), 8 * MINUTE * GPUS, RATE)
    yard.forge(1, line, evidence=(folder / samples_file(FIRST)).read_bytes(), samples=8)

    yard.keep()

    assert yard.balance(yard.provider) == (0, BOND - 79_920)
    assert yard.balance(yard.renter) == (FUNDS + 79_920, 0)


# All that a meter saw is paid


def test_rental__good_hours_after_three_misses__are_paid(yard):
    yard.book(5)
    yard.meter(1, 2, 3, health="fault")
    yard.meter(4, 5)
    yard.post(5)

    yard.keep()

    assert yard.balance(yard.provider) == (2 * PRICE, BOND - 3 * PENALTY)
    assert yard.balance(yard.renter) == (FUNDS - 2 * PRICE + 3 * PENALTY, 0)


def test_rental__custodian_is_down_for_27_hours__all_are_paid(yard):
    yard.book(27)
    yard.meter(*range(1, 28))
    yard.go_to(28, 1)
    yard.keep()
    yard.post(27)

    yard.keep()

    assert yard.balance(yard.provider) == (27 * PRICE, BOND)
    assert yard.balance(yard.renter) == (FUNDS - 27 * PRICE, 0)


def test_rental__three_hours_are_void__they_and_the_next_24_are_paid(yard):
    yard.book(27)
    yard.meter(1, 2, 3)
    yard.post(3)
    yard.revoke_the_key()
    yard.meter(*range(4, 28))
    yard.post(27)
    assert yard.contracts.ledger.hour(SITE, yard.site.hour_start(3)).voided

    yard.keep()

    assert yard.balance(yard.provider) == (27 * PRICE, BOND)
    assert yard.balance(yard.renter) == (FUNDS - 27 * PRICE, 0)


def cut_the_link(yard, first_minute, late_minute):
    """In hour 1, whose minutes from `late_minute` on reach the custodian after it has posted that hour."""
    yard.meter(1, minutes=range(first_minute, late_minute))
    yard.deliver()
    yard.meter(1, minutes=range(late_minute, 60))
    yard.post(1, deliver=False)
    yard.keep()
    yard.meter(2)
    yard.post(2)


def test_rental__four_minutes_reach_the_custodian_late__is_paid(yard):
    yard.book(1)
    cut_the_link(yard, first_minute=0, late_minute=56)

    yard.keep()

    assert yard.balance(yard.provider) == (PRICE, BOND)
    assert yard.balance(yard.renter) == (FUNDS - PRICE, 0)


def test_lease__half_its_minutes_reach_the_custodian_late__is_paid_in_full(yard):
    yard.site.advance_to(yard.site.hour_start(1) + 1)
    yard.lease(20 * MINUTE)
    cut_the_link(yard, first_minute=1, late_minute=11)

    yard.keep()

    assert yard.balance(yard.provider) == (1_918_080, BOND)
    assert yard.balance(yard.renter) == (FUNDS - 2_131_200, 0)


def test_rental__shed_at_half_past__is_paid_for_the_half_hour(yard):
    # Its 720 hours lock $4,603, which is more than a slash leaves of the bond.
    yard.provider.set_offer(SITE, MODEL, Policy(GPUS, RATE, RATE, max_epochs=720))
    rental = yard.book(720)
    yard.meter(1, minutes=range(30))
    fault = yard.post_a_fault(0)
    yard.send_next_at(1, 30)
    yard.challenge(fault)
    booking = yard.market.rental(rental).booking
    assert (booking.shed, booking.end - booking.start) == (True, 30 * MINUTE)
    yard.revoke_the_key()
    yard.meter(1, minutes=range(30, 60))
    yard.post(1)

    yard.keep()

    assert yard.balance(yard.provider) == (PRICE // 2, BOND - SLASH)
    assert yard.balance(yard.renter) == (FUNDS - PRICE // 2, 0)


# A renter can leave, and misses cost the provider


def test_cancel__custodian_without_a_meter__frees_all_but_the_notice_and_that_comes_back(yard):
    rental = yard.book(FOUR_WEEKS)
    yard.invent(rental, hours=1)
    yard.send_next_at(3)

    yard.renter.cancel_rental(rental)

    # The two hours so far, and 24 of notice.
    assert yard.balance(yard.renter) == (FUNDS - 26 * PRICE, 26 * PRICE)
    yard.go_to(27 + 7 * 24)
    yard.keep()
    assert yard.balance(yard.renter) == (FUNDS + 26 * PENALTY, 0)


def serve_one_hour_in_three(yard):
    """Six hours of a four-week rental."""
    rental = yard.book(FOUR_WEEKS)
    for hour in range(1, 7):
        yard.meter(hour, health="fault" if hour % 3 else "ok")
    yard.post(6)
    yard.keep(at_once=True)
    return rental


def test_rental__one_good_hour_in_three__each_miss_pays_the_renter_from_the_bond(yard):
    serve_one_hour_in_three(yard)

    assert yard.balance(yard.provider) == (2 * PRICE, BOND - 4 * PENALTY)
    assert sum(yard.balance(yard.renter)) == FUNDS - 2 * PRICE + 4 * PENALTY


def test_cancel__one_good_hour_in_three__holds_the_renter_only_for_the_notice(yard):
    rental = serve_one_hour_in_three(yard)
    yard.send_next_at(7, 30)

    yard.renter.cancel_rental(rental)

    assert yard.market.balance(yard.renter.address).locked == PRICE // 2 + 24 * PRICE
    assert yard.market.rental(rental).booking.end == yard.site.hour_start(7) + 30 * MINUTE + DAY


# Whose faults a bond answers for


def test_challenge__governance_posts_48_faulty_hours_with_its_own_key__takes_nothing(yard):
    own_key = yard.site.funded_key()
    yard.govern(yard.registry.suspendKey(pack_id(SITE)))
    yard.go_to(48)
    yard.govern(yard.registry.nameKey(pack_id(SITE), own_key.address))
    yard.site.chain.send(yard.registry.acceptKey(pack_id(SITE)), own_key)

    yard.challenge(*[yard.post_a_fault(hour, own_key) for hour in range(48)])

    assert yard.balance(yard.provider) == (0, BOND)


def test_challenge__stolen_key_posts_a_day_of_backlog__slashes_once(yard):
    yard.go_to(24)

    yard.challenge(*[yard.post_a_fault(hour) for hour in range(24)])

    assert yard.balance(yard.provider) == (0, BOND - SLASH)


def test_rental__operator_is_replaced__pays_it_only_until_then(yard):
    yard.book(4)
    yard.meter(1)
    successor = yard.replace_the_operator()
    yard.send_next_at(2)
    successor.evict_bond(SITE)
    yard.meter(2, 3, 4)
    yard.post(4)

    yard.keep()

    assert yard.balance(yard.provider) == (PRICE, BOND)
    assert yard.balance(yard.renter) == (FUNDS - PRICE, 0)


def test_add_bond__former_operators_bond_remains__the_successor_bonds_and_is_paid_at_once(yard):
    successor = yard.replace_the_operator()

    successor.add_bond(SITE, BOND)
    successor.set_offer(SITE, MODEL, Policy(GPUS, RATE, RATE))
    yard.book(1)
    yard.meter(1)
    yard.post(1)
    yard.keep()

    assert (yard.balance(yard.provider), yard.balance(successor)) == ((0, BOND), (PRICE, BOND))


def test_challenge__faults_before_and_after_a_new_operator__each_slashes_the_operator_of_its_time(yard):
    yard.go_to(1)
    before = yard.post_a_fault(0)
    yard.go_to(1, 30)
    successor = yard.replace_the_operator()
    successor.add_bond(SITE, BOND)
    yard.go_to(2)
    after = yard.post_a_fault(1)

    yard.challenge(before)
    assert (yard.balance(yard.provider), yard.balance(successor)) == ((0, BOND - SLASH), (0, BOND))
    yard.challenge(after)
    assert (yard.balance(yard.provider), yard.balance(successor)) == ((0, BOND - SLASH), (0, BOND - SLASH))


# Sites that cannot serve


@pytest.mark.parametrize(
    "book", [lambda yard: yard.book(1), lambda yard: yard.lease(20 * MINUTE)], ids=["rental", "lease"]
)
def test_booking__site_has_not_posted_for_a_month__is_refused(yard, book):
    yard.post(0)
    yard.go_to(1 + 30 * 24)

    with pytest.raises(SledgerError, match="post"):
        book(yard)

    assert yard.balance(yard.renter) == (FUNDS, 0)


def test_bond_add__invoiced_site__is_refused(unbonded, as_operator):
    unbonded.invoice()

    result = as_operator("bond", "add", SITE, 5000)

    assert unbonded.balance(unbonded.provider) == (FUNDS, 0)
    assert (result.code, "is invoiced" in result.err) == (2, True)


def test_offer_set__invoiced_site__is_refused(unbonded, as_operator):
    unbonded.provider.add_bond(SITE, BOND)
    unbonded.invoice()

    result = as_operator("offer", "set", SITE, MODEL, "--capacity", GPUS, "--rate", "0.7992")

    assert list(unbonded.market.offers()) == []
    assert (result.code, "is invoiced" in result.err) == (2, True)


# What a keeper sends


def test_round__a_day_of_a_rental__is_claimed_in_one_transaction(yard):
    yard.book(FOUR_WEEKS)

    for hours in (range(1, 2), range(2, 24), range(24, 25)):
        yard.meter(*hours)
        yard.post(hours[-1])
        yard.keep()

    assert (yard.keeper_transactions(), yard.balance(yard.provider)) == (1, (24 * PRICE, BOND))


def test_round__eight_rentals__are_claimed_in_one_transaction(yard):
    for _ in range(GPUS):
        yard.book(FOUR_WEEKS, gpus=1)
    yard.meter(1)
    yard.post(1)

    yard.keep(at_once=True)

    assert (yard.keeper_transactions(), yard.balance(yard.provider)) == (1, (PRICE, BOND))


def test_round__an_hour_has_no_tally__the_others_are_still_claimed_once_a_day(yard):
    yard.book(FOUR_WEEKS)

    for hours in ((1, 3, 4, 24), (25,)):
        yard.meter(*hours)
        yard.post(hours[-1])
        yard.keep(thorough=False)

    assert (yard.keeper_transactions(), yard.balance(yard.provider)) == (1, (4 * PRICE, BOND))
