"""An indexer that reads only logs and the times of their blocks must reach what the views show."""

from collections import defaultdict

from sledger.protocol.fields import ZERO_HASH
from sledger.protocol.units import HOUR, MINUTE
from tests.contracts.helpers import (
    MACHINE,
    NO_LAST_HOUR,
    OTHER_SITE,
    SITE,
    WEEK,
    ZERO_ADDRESS,
    Enrolment,
    Summary,
    address_for,
    make_records,
    mine_at,
    next_block_at,
    pack,
    post,
    rotate,
)


class Index:
    """Names and orders the fields as the contracts' structs do."""

    def __init__(self):
        self.owner = None
        self.sites, self.machines, self.posts, self.batches = {}, {}, {}, {}
        self.keys = defaultdict(list)

    def apply(self, log, time):
        site = self.sites.get(log.get("site"))
        machine = self.machines.get(log.get("machineId"))
        match log.event_name:
            case "OwnershipTransferred":
                self.owner = log.newOwner
            case "SiteAdded":
                self.sites[log.site] = {
                    "key": ZERO_ADDRESS,
                    "keyCount": 0,
                    "firstHour": log.firstHour,
                    "suspended": False,
                    "operator": None,
                    "machineCount": 0,
                    "revision": 0,
                    "nextKey": None,
                }
            case "OperatorSet":
                site["operator"] = log.operator
            case "KeyNamed":
                site["nextKey"] = log.key
            case "KeyAccepted":
                site.update(key=log.key, keyCount=log.keyIndex + 1, nextKey=ZERO_ADDRESS, suspended=False)
                self.keys[log.site].append({"key": log.key, "acceptedAt": time, "voidSince": 0})
            case "KeySuspended" | "KeyResumed":
                site["suspended"] = log.event_name == "KeySuspended"
            case "KeyRevoked":
                self._key(log.site, log.key)["voidSince"] = log.voidSince
                if site["key"] == log.key:
                    site.update(key=ZERO_ADDRESS, suspended=False)
            case "MachineEnrolled":
                site["machineCount"] += 1
                self.machines[log.machineId] = {
                    "site": log.site,
                    "gpus": log.gpus,
                    "firstHour": log.firstHour,
                    "lastHour": NO_LAST_HOUR,
                    "status": 0,
                    "model": log.model,
                    "meterKeys": [],
                }
            case "MachineRetired":
                site["revision"] += 1
                machine["lastHour"] = log.lastHour
            case "MeterKeySet":
                site["revision"] += 1
                kept = [(key, start) for key, start in machine["meterKeys"] if start < log.fromHour]
                machine["meterKeys"] = [*kept, (log.key, log.fromHour)]
            case "StatusLogged":
                machine["status"] = log.status
            case "HourPosted":
                self.posts[log.site, log.hourStart] = (tuple(log.summary), time, log.key)
            case "SupplementsPosted":
                self.batches[log.site, log.batch] = (tuple(log.summary), time, log.key)

    def hour(self, site, hour_start):
        summary, posted_at, key = self.posts[site, hour_start]
        late = posted_at > hour_start + HOUR + 10 * MINUTE
        return summary, posted_at, key, late, 0 < self._key(site, key)["voidSince"] <= posted_at

    def batch(self, site, number):
        summary, posted_at, key = self.batches[site, number]
        return summary, posted_at, key, False, 0 < self._key(site, key)["voidSince"] <= posted_at

    def _key(self, site, address):
        return next(key for key in self.keys[site] if key["key"] == address)


def read_index(chain, registry, ledger):
    contracts = registry, ledger
    abis = [abi for contract in contracts for abi in contract.contract_type.events]
    query = {"address": [contract.address for contract in contracts], "fromBlock": 0}
    index = Index()
    for log in chain.provider.network.ecosystem.decode_logs(chain.provider.web3.eth.get_logs(query), *abis):
        index.apply(log, chain.blocks[log.block_number].timestamp)
    return index


def assert_views_match(index, now, registry, ledger):
    assert registry.owner() == index.owner
    for site_id, site in index.sites.items():
        assert dict(registry.getSite(site_id).items()) == site
        keys = [dict(registry.getKey(site_id, number).items()) for number in range(site["keyCount"])]
        assert keys == index.keys[site_id]
        enrolled = [
            machine_id for machine_id, machine in index.machines.items() if machine["site"] == site_id
        ]
        assert list(registry.getMachines(site_id, 0, 100).machineIds) == enrolled
        posted = sum(poster == site_id for poster, _ in index.posts)
        assert ledger.nextHour(site_id) == site["firstHour"] + posted * HOUR
        assert ledger.nextBatch(site_id) == 1 + sum(poster == site_id for poster, _ in index.batches)
    for machine_id, machine in index.machines.items():
        shown = registry.getMachine(machine_id)
        assert dict(shown.items()) | {"meterKeys": [tuple(key) for key in shown.meterKeys]} == machine
    for place in index.posts:
        summary, *rest = ledger.getHour(*place)
        assert (tuple(summary), *rest) == index.hour(*place)
        _, posted_at, _, _, voided = index.hour(*place)
        assert ledger.isFinal(*place) == (now > posted_at + WEEK and not voided)
    for place in index.batches:
        summary, posted_at, key, late, voided = ledger.getBatch(*place)
        assert (tuple(summary), posted_at, key, late, voided) == index.batch(*place)
        assert ledger.isBatchFinal(*place) == (now > posted_at + WEEK and not voided)


def test_events__a_history_with_every_event__rebuild_the_state(
    chain, accounts, registry, ledger, governance, operator, custodian, successor, stranger, first_hour
):
    def check():
        index = read_index(chain, registry, ledger)
        assert_views_match(index, chain.blocks.head.timestamp, registry, ledger)
        return index

    other_key, spare_key = accounts[5], accounts[6]
    registry.addSite(OTHER_SITE, 0, operator, other_key, sender=governance)
    registry.acceptKey(OTHER_SITE, sender=other_key)
    registry.enrolMachines(OTHER_SITE, [Enrolment(pack("far"), 4, first_hour + HOUR)], sender=governance)
    registry.retireMachine(pack("sled-3"), first_hour + 9 * HOUR, sender=governance)
    registry.setMeterKey(MACHINE, address_for("dropped"), first_hour + 9 * HOUR, sender=governance)
    post(ledger, custodian, first_hour)
    ledger.postSupplements(SITE, 1, Summary(), sender=custodian)
    # These three ask for an hour that has passed, so their events must give the hour that was used.
    registry.enrolMachines(OTHER_SITE, [Enrolment(pack("farther"))], sender=governance)
    registry.retireMachine(pack("sled-3"), 0, sender=governance)
    registry.setMeterKey(MACHINE, address_for("kept"), 0, sender=governance)
    registry.logStatus(pack("far"), 1, ZERO_HASH, "", sender=operator)
    registry.logInspection(MACHINE, False, ZERO_HASH, "", sender=operator)
    registry.nameKey(SITE, spare_key, sender=governance)
    registry.suspendKey(SITE, sender=operator)
    registry.suspendKey(OTHER_SITE, sender=operator)
    check()

    registry.resumeKey(OTHER_SITE, other_key, sender=governance)
    post(ledger, other_key, first_hour, [], site=OTHER_SITE, at=first_hour + 2 * HOUR)
    rotate(registry, governance, successor)
    post(ledger, successor, first_hour + HOUR, at=first_hour + 3 * HOUR - MINUTE)
    post(ledger, successor, first_hour + 2 * HOUR, make_records(first_hour + 2 * HOUR)[:2])
    ledger.postSupplements(SITE, 2, Summary(record_count=1), sender=successor)
    check()

    registry.suspendKey(SITE, sender=operator)
    registry.revokeKey(successor, first_hour + 3 * HOUR, sender=governance)
    next_block_at(first_hour + WEEK + 2 * HOUR - MINUTE)
    registry.revokeKey(custodian, 0, sender=governance)
    registry.nameKey(SITE, spare_key, sender=governance)
    registry.setOperator(OTHER_SITE, address_for("new operator"), sender=governance)
    registry.transferOwnership(stranger, sender=governance)
    registry.acceptOwnership(sender=stranger)
    mine_at(first_hour + WEEK + 2 * HOUR + MINUTE)
    index = check()

    assert (len(index.sites), len(index.machines)) == (2, 5)
    assert [index.hour(*place)[-1] for place in index.posts] == [False, False, False, True]
    assert [index.batch(*place)[-1] for place in index.batches] == [False, True]
