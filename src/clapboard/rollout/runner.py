"""Runs a policy on live rows without blocking: inference overlaps the execution of the previous chunk.

Times are seconds on one monotonic clock, which the caller passes in.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Floats32
from clapboard.images.headers import UnreadableImageError
from clapboard.rig.policy import PolicySettings
from clapboard.rollout.observations import Observation
from clapboard.rollout.plan import ActionPlan
from clapboard.rollout.policy_client import PolicyClient, PolicyInfo
from clapboard.rollout.scheduler import DELAY_SAMPLE_COUNT, ActionScheduler, JumpRemoval, ScheduleSettings
from clapboard.timeline.live.rows import LiveRow


class _TimedRow(NamedTuple):
    time_s: float
    row: LiveRow


class InferenceRequest(NamedTuple):
    """The input of one inference. `observation` is that of its newest row."""

    row_ns: int
    row_s: float
    start_s: float
    observation: Observation
    task: str


class InferenceResult(NamedTuple):
    """A chunk in the dataset's units, with the request that it answers."""

    request: InferenceRequest
    chunk: Floats32


class PolicyRunner:
    """Passes rows to the loaded `policy`, and schedules its chunks. Call `poll_inference` every few milliseconds.

    The policy was trained on `fps` rows per second. `build_observation` converts a row to its input.
    """

    def __init__(
        self,
        policy: PolicyClient,
        info: PolicyInfo,
        settings: PolicySettings,
        fps: float,
        build_observation: Callable[[LiveRow], Observation],
        remove_jumps: JumpRemoval | None = None,
    ) -> None:
        # Real-time chunking already makes a chunk continue the previous one.
        blend_s = 0 if info.uses_rtc else settings.blend_s
        schedule_settings = ScheduleSettings(1 / fps, info.execution_length, blend_s, settings.stale_s)
        self.scheduler = ActionScheduler(schedule_settings, remove_jumps)
        self.info = info
        # Why the last row could not be used. It is empty after a valid row.
        self.input_error = ""
        # Images are decoded only for an inference, so an unreadable one is found later than a stale row.
        self._image_error = ""
        self._policy, self._settings = policy, settings
        self._build_observation = build_observation
        self._history: deque[_TimedRow] = deque(maxlen=info.history_length)
        self._has_unused_row = False
        self._last_input_s = self._reset_s = -math.inf
        self._request: InferenceRequest | None = None
        self._inference_durations_s: deque[float] = deque([0.0], maxlen=DELAY_SAMPLE_COUNT)
        # When the inference that is due counts as stalled. It outlasts a reset, which cannot interrupt the policy.
        self._stall_deadline_s = math.inf

    def reset_policy(self, now_s: float, *, clear_plan: bool) -> None:
        """Discard the policy's state and any running inference, and ignore rows that were captured before `now_s`.

        Unless `clear_plan` is set, the robot follows the current plan until the next chunk arrives.
        """
        self._policy.reset()
        self._history.clear()
        self._request, self._has_unused_row, self._reset_s = None, False, now_s
        self.scheduler.invalidate_chunk()
        if clear_plan:
            self.scheduler.clear()

    def add_row(self, row: LiveRow, row_s: float, now_s: float) -> None:
        """Store `row`, whose time is `row_s`, unless it is stale or older than policy.max_age_s."""
        errors, max_age_s = list(row.stale), self._settings.max_age_s
        if (age_s := now_s - row_s) > max_age_s:
            errors.append(f"its rows are {age_s:.1f} s old, and policy.max_age_s is {max_age_s:g}")
        self.input_error = "; ".join(errors)
        if errors:
            return
        self._last_input_s = now_s
        if row_s >= self._reset_s:
            self._history.append(_TimedRow(row_s, row))
            self._has_unused_row = True

    def has_input(self, now_s: float) -> bool:
        """Return whether a valid row has arrived within policy.stale_s."""
        return now_s - self._last_input_s <= self._settings.stale_s

    def poll_inference(self, task: str, now_s: float) -> InferenceResult | None:
        """Schedule and return a chunk that has arrived, and start the next inference if it is due.

        Raises ClapboardError if the policy's process has failed.
        """
        was_busy = self._policy.is_busy
        chunk, result = self._policy.poll_chunk(), None
        if was_busy and not self._policy.is_busy:
            self._stall_deadline_s = math.inf
        if chunk is not None and self._request is not None:
            result, self._request = InferenceResult(self._request, chunk), None
            self._inference_durations_s.append(now_s - result.request.start_s)
            self.scheduler.add_chunk(chunk, result.request.row_s, now_s)
        if not self.has_input(now_s):
            # The robot holds without input, so the plan no longer starts from its position.
            self.scheduler.clear()
        elif self._has_unused_row and not self._policy.is_busy:
            self._start_inference_if_due(task, now_s)
        return result

    def get_plan(self, now_s: float) -> tuple[ActionPlan | None, str]:
        """Return the plan to execute at `now_s`, or None with the reason why the robot must hold.

        The rest of a chunk is not executed once the next one is overdue by policy.stale_s.
        """
        if not self.has_input(now_s):
            return None, f"it has no input: {self.input_error or 'no row arrives'}"
        plan = self.scheduler.get_plan(now_s)
        if plan is not None and now_s <= self._stall_deadline_s:
            return plan, ""
        if self._image_error:
            return None, f"it has no input: {self._image_error}"
        if self.scheduler.underrun_reason:
            return None, self.scheduler.underrun_reason
        if self.scheduler.plan is None:
            return None, "its first inference has not finished"
        return None, "its inference has stalled"

    def _start_inference_if_due(self, task: str, now_s: float) -> None:
        scheduler, (row_s, row) = self.scheduler, self._history[-1]
        if now_s - row_s > self._settings.max_age_s or not scheduler.is_inference_due(row_s, now_s):
            return
        self._has_unused_row = False
        timeout_s = min(max(self._inference_durations_s) + self._settings.stale_s, self._settings.disarm_timeout_s)
        self._stall_deadline_s = min(self._stall_deadline_s, now_s + timeout_s)
        try:
            observations = [self._build_observation(history_row) for history_row in self._select_history()]
        except UnreadableImageError as error:
            self._image_error = str(error)
            self._history.clear()
            return
        self._image_error = ""
        self._policy.request_chunk(observations, task, scheduler.count_elapsed_rows(row_s), scheduler.delay_row_count)
        self._request = InferenceRequest(row.time_ns, row_s, now_s, observations[-1], task)

    def _select_history(self) -> list[LiveRow]:
        """Return one row per period up to the newest, oldest first. A missing row is replaced by the nearest one."""
        times_s = np.array([entry.time_s for entry in self._history])
        offsets_s = self.scheduler.settings.period_s * np.arange(1 - self.info.history_length, 1)
        return [self._history[int(np.abs(times_s - time_s).argmin())].row for time_s in times_s[-1] + offsets_s]
