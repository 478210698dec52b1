from sledger.protocol.fields import keccak
from sledger.protocol.signing import CURVE_ORDER
from sledger.protocol.units import HOUR, MAX_RATE
from tests.contracts.calls import plain, refusal
from tests.contracts.helpers import MACHINE, MACHINE_IDS, SITE, logged, mine_at, pack
from tests.contracts.market.helpers import ALL_GPUS, FUNDS, RATE, WAITING, LeaseTerms, Money, Quote, ref_of

NOT_SIGNED = ("QuoteNotSigned",)


def test_open__quote_signed_by_a_wallet__escrows_its_cost_and_takes_the_gpus(
    market, leases, money, free_gpus, renter, operator, hour
):
    quote = Quote(renter.address, gpus=0b101, rate=900_000, duration=1800, issued_at=hour)
    signed = quote.signed_by(operator, leases)
    digest, ready_by = signed.message_hash, hour + 600
    assert (leases.quoteHash(quote.struct), leases.leaseOf(digest)) == (digest, 0)

    receipt = leases.open(quote.struct, signed.signature, sender=renter)

    request = renter, MACHINE, 0b101, 900_000, 900_000, 0, ready_by
    assert plain(logged(receipt)) == (
        ("Booked", SITE, 1, leases, ref_of(leases, 1), request),
        ("LeaseOpened", 1, digest, 900_000, ready_by),
    )
    assert plain(leases.getLease(1)) == (WAITING, 1800, 0, 0, 900_000, 0, 0)
    assert plain(leases.getLease(2)) == (0,) * 7
    booking = renter, 0, ready_by, True, False, SITE, MACHINE, leases, 0b101, 1, 900_000, 900_000, 0, 0
    assert plain(market.getBooking(1)) == booking
    assert (leases.leaseOf(digest), money(), free_gpus()) == (1, Money(locked=900_000), 0b1111_1010)


def test_open__quote_replayed__reverts_even_once_its_gpus_are_free(leases, quoted, renter, agent):
    quote = quoted()
    leases.open(*quote, sender=renter)
    assert refusal(leases.open, *quote, sender=renter) == ("QuoteUsed", 1)

    leases.end(1, sender=renter)

    for again in (quote, quoted(signer=agent)):
        assert refusal(leases.open, *again, sender=renter) == ("QuoteUsed", 1)
    assert refusal(leases.open, *quoted(salt=keccak(b"another")), sender=renter) is None


def test_open__quote_post_dated_or_expired__works_only_in_its_five_minutes(leases, quoted, renter, hour):
    issued = hour + 100
    quote, stale = quoted(issued_at=issued), ("QuoteNotCurrent", issued, issued + 300)

    for age, expected in ((-1, stale), (0, None), (299, None), (300, stale)):
        mine_at(issued + age)
        assert refusal(leases.open, *quote, sender=renter) == expected, age


def test_open__anothers_quote_or_a_foreign_signer__reverts(
    leases, quoted, renter, stranger, custodian, governance
):
    assert refusal(leases.open, *quoted(), sender=stranger) == ("NotQuotedRenter", renter, stranger)
    for signer in (renter, custodian, governance):
        assert refusal(leases.open, *quoted(signer=signer), sender=renter) == NOT_SIGNED


def test_open__any_field_altered__reverts(leases, renter, operator, stranger, hour):
    quote = Quote(renter.address, issued_at=hour)
    signature = quote.signed_by(operator, leases).signature
    others = stranger.address, pack(MACHINE_IDS[1]), 2, "miner", RATE - 1, 60, RATE, hour - 1, keccak(b"salt")

    for field, value in zip(Quote._fields, others, strict=True):
        altered, sender = quote._replace(**{field: value}), stranger if field == "renter" else renter
        assert refusal(leases.open, altered.struct, signature, sender=sender) == NOT_SIGNED, field


def test_open__signature_in_another_encoding__reverts(leases, quoted, renter):
    quote, signature = quoted()
    r, s, v = signature[:32], int.from_bytes(signature[32:64]), signature[64]
    high_s = r + (CURVE_ORDER - s).to_bytes(32) + bytes([55 - v])
    compact = r + (s | (v - 27) << 255).to_bytes(32)

    for twin in (high_s, compact, signature[:64] + bytes([v - 27]), bytes(65)):
        assert refusal(leases.open, quote, twin, sender=renter) == NOT_SIGNED


def test_open__quote_for_another_deployment_or_chain__reverts(
    project, chain, admissions, leases, renter, operator, hour
):
    other = operator.deploy(project.Leases, admissions, LeaseTerms())
    quote = Quote(renter.address, issued_at=hour)

    for signed in (quote.signed_by(operator, other), quote.signed_by(operator, leases, chain.chain_id + 1)):
        assert refusal(leases.open, quote.struct, signed.signature, sender=renter) == NOT_SIGNED
    signature = quote.signed_by(operator, other).signature
    assert refusal(other.open, quote.struct, signature, sender=renter) == ("NotMarketContract", other)


def test_open__at_and_over_each_cap__reverts_only_over_it(leases, quoted, renter):
    for changes, expected in (
        ({"duration": 6 * HOUR}, None),
        ({"duration": 6 * HOUR + 1}, ("InvalidDuration", 6 * HOUR + 1, 6 * HOUR)),
        ({"duration": 2**24 + 1}, ("InvalidDuration", 2**24 + 1, 6 * HOUR)),
        ({"duration": 0}, ("InvalidDuration", 0, 6 * HOUR)),
        ({"gpus": ALL_GPUS, "rate": 6_250_000}, None),
        ({"gpus": ALL_GPUS, "rate": 6_250_001}, ("InvalidEscrow", 50_000_008, 50_000_000)),
        ({"max_cost": RATE}, None),
        ({"max_cost": RATE - 1}, ("InvalidEscrow", RATE, RATE - 1)),
        ({"rate": 3599, "duration": 1}, ("InvalidEscrow", 0, 50_000_000)),
        ({"rate": 3600, "duration": 1}, None),
        ({"gpus": 0}, ("InvalidEscrow", 0, 50_000_000)),
        ({"rate": MAX_RATE, "duration": 1}, None),
        ({"rate": MAX_RATE + 1, "duration": 1}, ("InvalidRate", MAX_RATE + 1)),
    ):
        assert refusal(leases.open, *quoted(**changes), sender=renter) == expected, changes


def test_open__renter_one_unit_short__reverts(market, leases, quoted, renter):
    market.withdraw(FUNDS - RATE + 1, renter, sender=renter)

    assert refusal(leases.open, *quoted(), sender=renter) == ("BalanceTooLow", renter, RATE - 1, RATE)
