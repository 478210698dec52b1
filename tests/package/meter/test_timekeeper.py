import pytest

from sledger.meter.timekeeper import Timekeeper
from sledger.protocol.units import HOUR
from sledger.system.clock import Clock
from tests.support.sites import START


class World:
    """`time` is true, and the machine's clock is `error` ahead of it."""

    def __init__(self, error=0, synchronised=False):
        self.time, self.error = START, error
        self.keeper = Timekeeper(
            Clock(lambda: self.time + self.error, 1, lambda: self.time - START + 500, lambda: synchronised)
        )

    def receipt(self, error=0):
        return self.keeper.hear(self.time + error)

    def signs_after(self, seconds):
        """How wrong the time is that the meter would sign for, or None."""
        self.time += seconds
        now = self.keeper.now()
        return None if now is None else now - self.time


def test_now__offline_from_the_start__believes_the_clock_after_a_moment():
    world = World()

    assert [world.signs_after(seconds) for seconds in (1, 3, 9 * 24 * HOUR)] == [None, 0, 0]


@pytest.mark.parametrize("step", [90, 5 * HOUR, 10**9, -5 * HOUR])
@pytest.mark.parametrize("online", [True, False])
def test_now__confirmed_clock_steps__keeps_the_earlier_time(step, online):
    world = World()
    world.receipt()
    assert world.signs_after(1) == 0

    world.error = step
    for _ in range(3):
        assert world.signs_after(HOUR) == 0
        if online:
            assert world.receipt() == step
    assert "keeps the earlier time" in world.keeper.doubt.standing

    world.error = 0
    assert (world.signs_after(1), world.keeper.doubt.standing) == (0, None)


@pytest.mark.parametrize("error", [5 * HOUR, -5 * HOUR])
def test_now__boots_with_a_wrong_clock__signs_nothing_until_it_is_set(error):
    world = World(error)
    world.receipt()
    assert world.signs_after(60) is None

    world.error = 0

    assert world.signs_after(1) == 0


@pytest.mark.parametrize("error", [5 * HOUR, -5 * HOUR])
def test_now__synchronised_and_the_custodian_is_wrong__goes_on_and_reports_it(error):
    world = World(synchronised=True)
    world.receipt(error)

    assert (world.signs_after(60), world.keeper.confirmed) == (0, False)
    assert "18,000.0 s" in world.keeper.skew.standing


def test_now__both_were_wrong_and_ntp_sets_this_one__follows_once_the_step_has_lasted():
    world = World(HOUR, synchronised=True)
    world.receipt(HOUR)
    world.signs_after(1)
    world.error = 0

    assert [world.signs_after(seconds) for seconds in (1, 60, 180)] == [HOUR, HOUR, 0]


def test_now__machine_was_paused__follows_the_step_that_the_custodian_confirms():
    world = World()
    world.receipt()
    world.signs_after(1)
    world.error = HOUR

    world.receipt(HOUR)

    assert world.signs_after(1) == HOUR


def test_now__custodian_jumps__is_reported_and_not_followed():
    world = World()
    world.receipt()
    world.signs_after(1)

    world.receipt(-HOUR)

    assert world.signs_after(1) == 0
    assert "3,600.0 s ahead of" in world.keeper.skew.standing


def test_now__wrong_custodian_then_a_dead_link__samples_after_an_hour():
    world = World()
    world.receipt(-5 * HOUR)

    assert [world.signs_after(seconds) for seconds in (60, HOUR)] == [None, 0]


def test_now__step_ahead_with_no_witness__is_followed_only_if_it_lasts():
    world = World()
    world.signs_after(5)
    world.error = HOUR
    assert [world.signs_after(60) for _ in range(3)] == [None] * 3
    world.error = 0
    assert world.signs_after(1) == 0

    world.error = HOUR

    assert [world.signs_after(seconds) for seconds in (1, 179, 1)] == [None, None, HOUR]


def test_now__file_clock__follows_every_jump():
    times = [START]
    keeper = Timekeeper(Clock(lambda: times[-1], 0.02))
    keeper.hear(START)

    times.append(START + 10**7)

    assert keeper.now() == times[-1]
