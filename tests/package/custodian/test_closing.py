from concurrent.futures import ThreadPoolExecutor

from sledger.billing.agreements import read_agreements
from sledger.custodian import frozen
from sledger.custodian.closing import close_hour


def test_close__samples_come_while_rates_are_read__are_taken_and_billed(rig_on_each_database, site):
    rig, hour = rig_on_each_database, rig_on_each_database.hour(0)
    contracts = read_agreements(site.contracts_file).terms_at(hour.start)
    site.holder_ids, everyone = dict.fromkeys(site.holder_ids, b"\1" * 32), site.holder_ids
    rig.meter(0, [0])
    site.holder_ids = everyone
    rig.sample(0, [1])

    with ThreadPoolExecutor(1) as meter:

        def terms_of(holders):
            meter.submit(rig.deliver, [1]).result(timeout=15)
            return {holder: contracts[holder] for holder in holders if holder in contracts}

        meters = rig.custodian.roster.meters_in(hour.start)
        close_hour(rig.database, site.contracts.domain, hour, meters, terms_of, {}, {}, set())

    records = frozen.read_records(rig.database, hour)
    assert [(each.samples, each.gross_usdc > 0) for each in records] == [(60, False), (60, True)]
