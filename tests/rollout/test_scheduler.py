"""The duration of the scheduler's blend. The runner's tests cover the rest of the scheduler."""

import numpy as np
import pytest

from clapboard.rollout.scheduler import ActionScheduler, ScheduleSettings


@pytest.mark.parametrize(
    ("blend_s", "delay_s", "expected_duration_s"), [(0.2, 0.1, 0.2), (0.2, 0.4, 0.4), (0.6, 0.4, 0.6)]
)
def test_add_chunk_after_delay_blends_for_at_least_that_delay(blend_s, delay_s, expected_duration_s):
    scheduler = ActionScheduler(ScheduleSettings(0.1, 4, blend_s, 0.25))
    scheduler.add_chunk(np.zeros((20, 1)), 0, delay_s)
    scheduler.add_chunk(np.ones((20, 1)), 0.4, 0.4 + delay_s)
    times_s = 0.4 + delay_s + expected_duration_s * np.array([0, 0.5, 1])
    assert scheduler.plan.interpolate_values(times_s)[:, 0] == pytest.approx([0, 0.5, 1])


def test_add_chunk_with_zero_blend_switches_at_once():
    scheduler = ActionScheduler(ScheduleSettings(0.1, 4, 0, 0.25))
    scheduler.add_chunk(np.zeros((20, 1)), 0, 0.4)
    scheduler.add_chunk(np.ones((20, 1)), 0.4, 0.8)
    assert scheduler.plan.interpolate_values(0.8) == pytest.approx([1])
