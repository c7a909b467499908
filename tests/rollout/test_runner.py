"""The runner and its scheduler on a simulated clock, with a policy whose inference takes a fixed time."""

import numpy as np
import pytest

from clapboard.images.headers import UnreadableImageError
from clapboard.rig.policy import PolicySettings
from clapboard.rollout.policy_client import PolicyInfo
from clapboard.rollout.runner import PolicyRunner
from clapboard.timeline.live.rows import LiveRow

TICK_S, TICKS_PER_ROW, LATENCY_S = 0.01, 4, 0.09
PERIOD_S = TICK_S * TICKS_PER_ROW
SETTINGS = PolicySettings(limits={"joint": {"min": -1, "max": 1, "max_speed": 1}})


class SimulatedRollout:
    """Also acts as the policy client. Each action is the time at which it is due, plus `bias`."""

    def __init__(self, inference_s=0.15, chunk_length=32, execution_length=12, history_length=1):
        self.inference_s, self.chunk_length, self.bias = inference_s, chunk_length, 0
        self.requests, self.is_busy, self.tick_index, self.hold_reason = [], False, 0, ""
        self.is_image_readable = True
        info = PolicyInfo("simulated", history_length, chunk_length, execution_length, uses_rtc=False)
        self.runner = PolicyRunner(self, info, SETTINGS, 1 / PERIOD_S, self.build_observation)
        self.scheduler = self.runner.scheduler

    @property
    def now_s(self):
        return self.tick_index * TICK_S

    def build_observation(self, row):
        if not self.is_image_readable:
            raise UnreadableImageError("the JPEG is truncated")
        return {"time_s": row.time_ns / 1e9}

    def request_chunk(self, observations, task, elapsed_rows, delay_rows):
        self.requests.append(([observation["time_s"] for observation in observations], elapsed_rows, delay_rows))
        self.is_busy, self.reply_s = True, self.now_s + self.inference_s

    def poll_chunk(self):
        if not self.is_busy or self.now_s < self.reply_s - 1e-9:
            return None
        self.is_busy = False
        return (self.requests[-1][0][-1] + PERIOD_S * np.arange(self.chunk_length) + self.bias)[:, None]

    def reset(self):
        pass

    def simulate(self, duration_s, has_rows=True):
        """Return the planned action minus the current time at each tick, which is NaN while there is no plan."""
        errors = []
        for _ in range(round(duration_s / TICK_S)):
            self.tick_index += 1
            if has_rows and self.tick_index % TICKS_PER_ROW == 0:
                row_s = self.now_s - LATENCY_S
                self.runner.add_row(LiveRow(round(row_s * 1e9)), row_s, self.now_s)
            self.runner.poll_inference("task", self.now_s)
            plan, self.hold_reason = self.runner.get_plan(self.now_s)
            errors.append(plan.interpolate_values(self.now_s)[0] - self.now_s if plan else np.nan)
        return np.array(errors)


@pytest.mark.parametrize(("inference_s", "execution_length"), [(0.03, 12), (0.15, 1), (0.15, 32), (0.5, 32)])
def test_runner_with_any_delay_executes_each_action_at_its_time(inference_s, execution_length):
    rollout = SimulatedRollout(inference_s, execution_length=execution_length)
    rollout.simulate(inference_s + PERIOD_S)
    assert rollout.simulate(5) == pytest.approx(0, abs=1e-6)
    assert not rollout.scheduler.underrun_reason


def test_runner_infers_once_per_execution_length_and_passes_rtc_arguments():
    rollout = SimulatedRollout(inference_s=0.14)
    rollout.simulate(2)
    assert [request[1:] for request in rollout.requests] == [(None, 0), *[(12, 6)] * 4]


def test_chunks_that_disagree_are_blended():
    rollout = SimulatedRollout()
    rollout.simulate(1)
    rollout.bias = 1
    errors = rollout.simulate(1)
    assert errors[[0, -1]] == pytest.approx([0, 1], abs=1e-6)
    assert np.abs(np.diff(errors)).max() < 0.08


def test_history_has_consecutive_rows_although_inference_skips_them():
    rollout = SimulatedRollout(history_length=3)
    rollout.simulate(2)
    first_history, *histories = (request[0] for request in rollout.requests)
    assert np.diff(first_history) == pytest.approx(0)
    assert np.diff(histories) == pytest.approx(PERIOD_S)


def test_history_with_lost_row_keeps_the_other_rows_at_their_indices():
    rollout = SimulatedRollout(inference_s=0.01, execution_length=1, history_length=3)
    rollout.simulate(1)
    rollout.simulate(PERIOD_S, has_rows=False)
    rollout.simulate(PERIOD_S)
    oldest_s, _, newest_s = rollout.requests[-1][0]
    assert newest_s - oldest_s == pytest.approx(2 * PERIOD_S)


@pytest.mark.parametrize("clear_plan", [False, True])
def test_reset_uses_only_later_rows(clear_plan):
    rollout = SimulatedRollout()
    rollout.simulate(1.05)
    request_count, reset_s = len(rollout.requests), rollout.now_s
    rollout.runner.reset_policy(reset_s, clear_plan=clear_plan)
    assert np.isnan(rollout.simulate(0.2)).tolist() == [clear_plan] * 20
    (row_s,), elapsed_rows, _ = rollout.requests[request_count]
    assert reset_s <= row_s <= reset_s + PERIOD_S
    assert elapsed_rows is None


def test_missing_rows_end_the_plan_after_command_timeout():
    rollout = SimulatedRollout()
    rollout.simulate(1)
    assert np.isnan(rollout.simulate(SETTINGS.stale_s + 2 * TICK_S, has_rows=False)[-1])
    assert "no input" in rollout.hold_reason
    assert rollout.simulate(0.5)[-1] == pytest.approx(0, abs=1e-6)


def test_unreadable_images_end_the_plan_with_their_error():
    rollout = SimulatedRollout(chunk_length=1000)
    rollout.simulate(1)
    rollout.is_image_readable = False
    assert np.isnan(rollout.simulate(1)[-1])
    assert "the JPEG is truncated" in rollout.hold_reason
    rollout.is_image_readable = True
    assert rollout.simulate(0.3)[-1] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("is_reset", [False, True])
def test_inference_overdue_by_command_timeout_ends_the_plan(is_reset):
    rollout = SimulatedRollout(inference_s=0.5, chunk_length=1000, execution_length=1)
    while len(rollout.requests) < 2:
        rollout.simulate(TICK_S)
    rollout.reply_s += 1
    if is_reset:
        rollout.runner.reset_policy(rollout.now_s, clear_plan=False)
    moving_s = np.isfinite(rollout.simulate(1.2)).sum() * TICK_S
    assert moving_s == pytest.approx(0.5 + SETTINGS.stale_s, abs=2 * TICK_S)
    assert rollout.hold_reason == "its inference has stalled"
    assert rollout.simulate(1)[-1] == pytest.approx(0, abs=1e-6)


def test_policy_slower_than_its_chunk_executes_nothing_and_says_why():
    rollout = SimulatedRollout(inference_s=1, chunk_length=11)
    assert np.isnan(rollout.simulate(4)).all()
    assert "slower than its chunk: 11 actions last 0.40 s, and arrive 1.09 s" in rollout.hold_reason


def test_policy_without_chunks_executes_each_action_on_arrival():
    rollout = SimulatedRollout(inference_s=0.2, chunk_length=1, execution_length=1)
    rollout.simulate(0.3)
    assert not np.isnan(rollout.simulate(2)).any()
    assert not rollout.scheduler.underrun_reason
