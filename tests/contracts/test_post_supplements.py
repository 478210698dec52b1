import pytest

from sledger.protocol.fields import ZERO_HASH, keccak
from sledger.protocol.units import HOUR
from tests.contracts.helpers import (
    CID,
    OTHER_SITE,
    SITE,
    WEEK,
    ZERO_ADDRESS,
    Summary,
    logged,
    mine_at,
    next_block_at,
    reverts,
    rotate,
    view_reverts,
)


def test_post_supplements__first_batch__is_stored_and_logged_and_never_late(ledger, custodian, first_hour):
    summary = Summary(keccak(b"root"), CID, 7, 46_020, 5_892, 11_385_715)
    assert ledger.nextBatch(SITE) == 1
    next_block_at(first_hour + WEEK)

    receipt = ledger.postSupplements(SITE, 1, summary, sender=custodian)

    [(*event, logged_summary)] = logged(receipt)
    assert (*event, tuple(logged_summary)) == ("SupplementsPosted", SITE, 1, custodian, summary)
    stored, *rest = ledger.getBatch(SITE, 1)
    assert (tuple(stored), *rest) == (summary, first_hour + WEEK, custodian, False, False)
    assert (ledger.nextBatch(SITE), ledger.nextHour(SITE)) == (2, first_hour)


@pytest.mark.parametrize("batch", [0, 1, 3, 2**32 - 1])
def test_post_supplements__any_number_but_the_next__reverts(ledger, custodian, batch):
    ledger.postSupplements(SITE, 1, Summary(), sender=custodian)

    with reverts(ledger.BatchOutOfOrder, 2, batch):
        ledger.postSupplements(SITE, batch, Summary(), sender=custodian)


def test_post_supplements__no_supplements__reverts(ledger, custodian):
    with reverts(ledger.EmptyBatch, 1):
        ledger.postSupplements(SITE, 1, Summary(record_count=0), sender=custodian)


def test_post_supplements__another_role_or_site__reverts(ledger, governance, operator, stranger, custodian):
    for site, caller in ((SITE, governance), (SITE, operator), (SITE, stranger), (OTHER_SITE, custodian)):
        with reverts(ledger.NotPostingKey, site, caller):
            ledger.postSupplements(site, 1, Summary(), sender=caller)


@pytest.mark.parametrize("fate", ["suspended", "replaced", "revoked"])
def test_post_supplements__key_out_of_office__reverts(
    registry, ledger, governance, operator, custodian, successor, fate
):
    {
        "suspended": lambda: registry.suspendKey(SITE, sender=operator),
        "replaced": lambda: rotate(registry, governance, successor),
        "revoked": lambda: registry.revokeKey(custodian, 0, sender=governance),
    }[fate]()

    with reverts(ledger.NotPostingKey, SITE, custodian):
        ledger.postSupplements(SITE, 1, Summary(), sender=custodian)


def test_post_supplements__second_site__counts_its_own(
    registry, ledger, governance, operator, custodian, successor
):
    registry.addSite(OTHER_SITE, 0, operator, successor, sender=governance)
    registry.acceptKey(OTHER_SITE, sender=successor)
    ledger.postSupplements(SITE, 1, Summary(), sender=custodian)

    ledger.postSupplements(OTHER_SITE, 1, Summary(), sender=successor)

    assert [ledger.getBatch(site, 1).key for site in (SITE, OTHER_SITE)] == [custodian, successor]


def test_post_supplements__after_a_revocation__voids_from_its_time_and_keeps_the_numbers(
    registry, ledger, governance, custodian, successor, first_hour
):
    for batch, time in ((1, first_hour - 1), (2, first_hour)):
        next_block_at(time)
        ledger.postSupplements(SITE, batch, Summary(), sender=custodian)
    registry.revokeKey(custodian, first_hour, sender=governance)
    rotate(registry, governance, successor)

    ledger.postSupplements(SITE, 3, Summary(), sender=successor)

    mine_at(first_hour + WEEK + HOUR)
    assert [ledger.getBatch(SITE, batch).voided for batch in (1, 2, 3)] == [False, True, False]
    assert [ledger.isBatchFinal(SITE, batch) for batch in (1, 2, 3)] == [True, False, True]


def test_is_batch_final__seven_days_after_the_post__turns_true(ledger, custodian, first_hour):
    next_block_at(first_hour)
    ledger.postSupplements(SITE, 1, Summary(), sender=custodian)

    mine_at(first_hour + WEEK)
    assert not ledger.isBatchFinal(SITE, 1)
    mine_at(first_hour + WEEK + 1)
    assert ledger.isBatchFinal(SITE, 1)


@pytest.mark.parametrize("batch", [0, 1])
def test_get_batch__not_posted__is_all_zero_and_not_final(ledger, batch):
    summary, *rest = ledger.getBatch(SITE, batch)

    assert (*summary, *rest) == (ZERO_HASH, ZERO_HASH, 0, 0, 0, 0, 0, ZERO_ADDRESS, False, False)
    assert not ledger.isBatchFinal(SITE, batch)


def test_next_batch__unknown_site__reverts(registry, ledger):
    with view_reverts(registry.UnknownSite):
        ledger.nextBatch(OTHER_SITE)
