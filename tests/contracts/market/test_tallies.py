"""Python and Solidity agree on a tally's digest, its signature and its range."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from sledger.errors import InputError
from sledger.protocol.codec import decode, encode
from sledger.protocol.listings import Machine, MeterKey
from sledger.protocol.signing import CURVE_ORDER
from sledger.protocol.tallies import TALLY_WINDOW, Tally
from sledger.protocol.units import HOUR, MAX_GPUS
from tests.contracts.calls import refusal
from tests.contracts.helpers import MACHINE_IDS, SITE_ID, domain_of
from tests.contracts.market.helpers import METER, MODEL, NEXT_METER, ref_of

# No example changes the chain, so all of them can share one booking.
quick = settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)

LISTED = Machine(MACHINE_IDS[0], SITE_ID, 8, 0, None, "in-service", MODEL, (MeterKey(METER.address, 0),))
MOST_HOURS = TALLY_WINDOW // HOUR
some_minutes = st.lists(st.integers(0, 60 * MAX_GPUS), min_size=1, max_size=30)


@pytest.fixture
def domain(ledger):
    return domain_of(ledger)


@pytest.fixture
def signed(rule, domain):
    def signed(first_hour, gpu_minutes, meter=METER):
        tally = Tally(MACHINE_IDS[0], ref_of(rule, 1), first_hour, tuple(gpu_minutes), b"")
        return replace(tally, signature=meter.sign(tally.digest(domain)))

    return signed


@pytest.fixture
def verdicts(rule, domain):
    """Whether Python would take the tally from a file, and the error with which the contract refuses it."""

    def verdicts(tally):
        try:
            is_taken = decode(Tally, encode(tally), "tally").is_of(LISTED, domain)
        except InputError:
            is_taken = False
        return is_taken, refusal(rule.claim, [struct(tally)])

    return verdicts


def struct(tally):
    return 1, tally.first_hour, list(tally.gpu_minutes), tally.signature


def spellings(signature):
    """The signature, and others that are near it."""
    r, s, v = signature[:32], int.from_bytes(signature[32:64]), signature[64]
    words = st.sampled_from([0, 1, CURVE_ORDER // 2, CURVE_ORDER // 2 + 1, CURVE_ORDER, 2**256 - 1])
    high_s = r + (CURVE_ORDER - s).to_bytes(32)
    twins = [high_s + bytes([55 - v]), high_s + bytes([v]), r + (s | (v - 27) << 255).to_bytes(32)]
    twins += [signature[:64] + bytes([other]) for other in (v - 27, 55 - v, v + 2, v + 10)]
    twins += [b"", signature[:64], signature + b"\0", bytes(65)]
    odd = st.one_of(
        st.builds(lambda word: r + word.to_bytes(32) + bytes([v]), words),
        st.builds(lambda word: word.to_bytes(32) + signature[32:], words),
        st.builds(lambda bit: (int.from_bytes(signature) ^ 1 << bit).to_bytes(65), st.integers(0, 519)),
    )
    return twins, odd


@quick
@given(first_hour=st.integers(0, 2**64 - 1), gpu_minutes=st.lists(st.integers(0, 2**16 - 1), max_size=200))
@example(first_hour=0, gpu_minutes=[])
@example(first_hour=2**64 - 1, gpu_minutes=[2**16 - 1] * MOST_HOURS)
def test_tally_hash__any_hours_and_minutes__is_pythons_digest(rule, signed, domain, first_hour, gpu_minutes):
    tally = signed(first_hour, gpu_minutes)

    assert rule.tallyHash(struct(tally)) == tally.digest(domain)


@settings(quick, max_examples=12)
@given(data=st.data(), gpu_minutes=some_minutes)
def test_claim__signature_in_any_other_form__is_refused_by_both(signed, verdicts, start, data, gpu_minutes):
    tally = signed(start - len(gpu_minutes) * HOUR, gpu_minutes)
    twins, odd = spellings(tally.signature)
    foreign = signed(tally.first_hour, gpu_minutes, NEXT_METER).signature

    assert verdicts(tally) == (True, None)
    for signature in (*twins, foreign, *data.draw(st.lists(odd, min_size=3, max_size=3))):
        assert verdicts(replace(tally, signature=signature)) == (False, ("TallyNotSigned", 1, METER.address))


@quick
@given(
    hours=st.integers(0, 3) | st.integers(MOST_HOURS - 2, MOST_HOURS + 2),
    age=st.integers(-2, 2) | st.integers(0, 2 * MOST_HOURS),
    offset=st.just(0) | st.sampled_from([0, 1, 60, HOUR - 1]),
)
@example(hours=0, age=0, offset=0)
@example(hours=1, age=-1, offset=0)
@example(hours=1, age=1, offset=1)
@example(hours=MOST_HOURS, age=0, offset=0)
@example(hours=MOST_HOURS + 1, age=0, offset=0)
def test_claim__any_range__takes_what_python_takes_once_it_has_ended(
    signed, verdicts, start, hours, age, offset
):
    tally = signed(start - (hours + age) * HOUR + offset, [60] * hours)

    is_taken, error = verdicts(tally)

    assert error == (None if is_taken and tally.last_hour + HOUR <= start else ("InvalidTally", 1))
