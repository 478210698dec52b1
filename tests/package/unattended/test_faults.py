"""Kills and faults, on the real processes. The seed fixes the schedule, though not where threads stand.

SLEDGER_KILLS sets the least number of kills, and SLEDGER_SEED the seed.
"""

import os
import random
import signal
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import pytest

from sledger.demo.site import SITE
from sledger.demo.workload import machine_id
from sledger.protocol.fields import pack_id
from tests.package.unattended.launcher import STEPS
from tests.package.unattended.plant import Plant
from tests.support.link import link
from tests.support.programs import kubo_node, wait_for

LEAST_KILLS = int(os.environ.get("SLEDGER_KILLS", "0"))
SEED = int(os.environ.get("SLEDGER_SEED", "1"))
TRAPS = [f"{side} {step}" for steps in STEPS.values() for step in steps for side in ("before", "after")]


class Storm:
    """Each fault is a context that lasts from before the top of an hour until after it."""

    def __init__(self, plant, kubo_link):
        self.plant, self.site, self.dice = plant, plant.site, random.Random(SEED)
        self._kubo_link, self._kubo = kubo_link, plant.enter_context(ExitStack())
        self._start_kubo()
        self.faults = [
            self.link_dropped,
            self.receipts_lost,
            self.ipfs_stopped,
            self.rpc_stalled,
            self.reorg,
            self.custodian_disk_full,
            self.meter_disk_full,
            self.key_rotated_mid_close,
        ]

    def _start_kubo(self):
        self._kubo_link.to = self._kubo.enter_context(kubo_node(self.plant.folder)).api

    def minutes(self, hour, minutes, kill_chance=0.0):
        for minute in minutes:
            holders = self.dice.choices(["tenant-a", "tenant-b", "no-contract", None], k=8)
            self.plant.set_time(self.site.hour_start(hour) + 60 * minute, holders)
            victim, pause = self.dice.choice(self.plant.services), self.dice.uniform(0, 0.06)
            # So that a kill falls anywhere in the minute's work.
            time.sleep(pause)
            if self.dice.random() < kill_chance:
                victim.signal(signal.SIGKILL)
            # A meter that is down for longer misses the minute, as it would.
            with suppress(TimeoutError):
                wait_for(self.plant.all_sampled, "the samples", seconds=0.5)

    def until(self, condition, what):
        """With the clock running slowly, so that graces and drains run out."""
        for _ in range(90):
            with suppress(TimeoutError):
                return wait_for(condition, what, seconds=1)
            self.plant.set_time(self.site.now + 30)
        raise TimeoutError("\n".join([what, *(each.last_messages() for each in self.plant.services)]))

    def until_posted(self, hour):
        self.until(lambda: self.plant.hours_posted > hour, f"the post of hour {hour}")

    def until_logged(self, services, *events):
        def logged():
            return sum(len(service.events(event)) for service in services for event in events)

        before = logged()
        return lambda: self.until(lambda: logged() > before, f"one of {events}")

    @contextmanager
    def _links(self, state):
        for custodian in self.plant.custodians:
            custodian.link.state = state
        yield
        for custodian in self.plant.custodians:
            custodian.link.state = "up"

    @contextmanager
    def link_dropped(self, hour):
        with self._links("down"):
            yield
            self.until_posted(hour)

    @contextmanager
    def receipts_lost(self, hour):
        with self._links("deaf"):
            yield

    @contextmanager
    def ipfs_stopped(self, hour):
        self._kubo_link.to = None
        self._kubo.close()
        failed = self.until_logged(self.plant.custodians, "failed")
        yield
        failed()
        assert self.plant.hours_posted <= hour
        self._start_kubo()

    @contextmanager
    def rpc_stalled(self, hour):
        """From just before a transaction is sent, so that it reaches the node after its sender gave up."""
        with self._held_at("before chain.sending:Sender._send") as held:
            yield
            held()
            self.plant.rpc.state = "stalled"
            failed = self.until_logged(self.plant.custodians, "failed")
        failed()
        self.plant.rpc.state = "up"

    @contextmanager
    def reorg(self, hour):
        request = self.site.chain.node.web3.manager.request_blocking
        snapshot = request("evm_snapshot", [])
        yield
        self.until_posted(hour)
        posted = self.plant.ledger.hour(SITE, self.site.hour_start(hour)).summary
        request("evm_revert", [snapshot])
        self.site.chain.advance_to(self.site.now)
        self.until_posted(hour)
        assert self.plant.ledger.hour(SITE, self.site.hour_start(hour)).summary == posted

    @contextmanager
    def _disk_full(self, services, event):
        failed = self.until_logged(services, event)
        for service in services:
            service.fill_disk(True)
        yield
        failed()
        for service in services:
            service.fill_disk(False)

    def custodian_disk_full(self, hour):
        return self._disk_full(self.plant.custodians, "failed")

    def meter_disk_full(self, hour):
        return self._disk_full(self.plant.meters[:1], "sampling_failed")

    @contextmanager
    def key_rotated_mid_close(self, hour):
        key, functions = self.site.funded_key(), self.site.contracts.registry.functions
        with self._held_at("after bundles.writing:proof_file") as held:
            yield
            held()
            self.plant.add_key(key)
            self.site.chain.send(functions.nameKey(pack_id(SITE), key.address), self.site.governance)
            self.site.chain.send(functions.acceptKey(pack_id(SITE)), key)
        self.until_posted(hour)
        assert self.plant.ledger.hour(SITE, self.site.hour_start(hour)).key == key.address

    @contextmanager
    def _held_at(self, step):
        trap = self.plant.traps / f"SIGSTOP {step}"
        trap.touch()
        yield lambda: self.until(lambda: any(each.is_frozen for each in self.plant.custodians), step)
        for custodian in self.plant.custodians:
            custodian.signal(signal.SIGCONT)

    def run(self):
        """Returns the number of hours. Each round has every fault, and then a kill at every step."""
        hours = count()
        while True:
            for fault in self.dice.sample(self.faults, len(self.faults)):
                self._hour(next(hours), fault, kill_chance=0.15)
            waiting = self.dice.sample(TRAPS, len(TRAPS))
            while waiting or any(self.plant.traps.iterdir()):
                for trap in waiting[:15]:
                    (self.plant.traps / f"SIGKILL {trap}").touch()
                del waiting[:15]
                # So that every hour has a supplement's steps too.
                self._hour(hour := next(hours), self.link_dropped, kill_chance=0)
                assert hour < 99, list(self.plant.traps.iterdir())
            if self.kills >= LEAST_KILLS:
                return hour + 1

    def _hour(self, hour, fault, kill_chance):
        minutes = [
            minute for minute in range(0, 50, 3) if self.site.hour_start(hour) + 60 * minute > self.site.now
        ]
        self.minutes(hour, minutes, kill_chance)
        with fault(hour):
            self.minutes(hour, [51, 54, 57, 59, 60])
        self.minutes(
            hour,
            [minute for minute in (61, 62) if self.site.hour_start(hour) + 60 * minute > self.site.now],
            kill_chance * 4,
        )
        self.until_posted(hour)

    @property
    def kills(self):
        return sum(service.kills for service in self.plant.services)


@pytest.mark.parametrize(
    "standby", [False, True] if LEAST_KILLS else [False], ids=lambda on: "postgresql" if on else "sqlite"
)
def test_site__killed_at_every_step_and_beset_by_faults__bills_every_sample_once(
    site, tmp_path, request, standby
):
    settings = {"rpc_seconds": 1, "drain_seconds": 60, "supplement_seconds": 0, "takeover_seconds": 1}
    if standby:
        settings["database"] = request.getfixturevalue("postgres").new_database()
    with link() as kubo, Plant(site, tmp_path, 1 + standby, kubo=kubo.url, **settings) as plant:
        storm = Storm(plant, kubo)
        plant.start()

        hours = storm.run()
        storm.minutes(hours + 1, [0])
        storm.until_posted(hours)
        seen = plant.seen()
        with suppress(TimeoutError):
            storm.until(lambda: plant.billed(kubo.url) == seen, "the last supplements")

        assert plant.billed(kubo.url) == seen
        posted_hours, batches = plant.verified(kubo=kubo.url)
    assert len(posted_hours) == hours + 1
    assert batches
    for number, meter in enumerate(plant.meters):
        for receipt in meter.events("receipt"):
            if receipt["hour"] <= site.hour_start(hours):
                assert receipt["count"] <= len(seen.get((machine_id(number), receipt["hour"]), ()))
    contents = defaultdict(set)
    for line in (line for custodian in plant.custodians for line in custodian.events("signing")):
        contents[tuple(line["what"])].add(line["content"])
    assert len(contents) > 2 * hours
    assert [what for what, signed in contents.items() if len(signed) > 1] == []
    log = [line for service in plant.services for line in service.log]
    assert {line["step"] for line in log if line.get("action") == "SIGKILL"} == set(TRAPS)
    assert [line for line in log if "traceback" in line or line.get("event") == "alarm"] == []
    samples = sum(map(len, seen.values()))
    print(f"{storm.kills} kills, {hours + 1} hours, {len(batches)} batches of supplements, {samples} samples")
