"""Joins a policy's chunks into one plan, and decides when the next inference starts.

Action `i` of a chunk is due `i` row periods after the row that it was predicted from, as in the training dataset. Times
are seconds on one monotonic clock, which the caller passes in.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from clapboard.common.arrays import Floats
from clapboard.rollout.plan import ActionPlan

# The expected delay of a chunk is the maximum over this many chunks.
DELAY_SAMPLE_COUNT = 5
# Inference starts early enough for a delay that is this many times the expected one.
DELAY_MARGIN_FACTOR = 1.25

# Given actions and the action before them, returns equivalent actions that can be interpolated as plain numbers.
JumpRemoval = Callable[[Floats, Floats], Floats]


@dataclass(frozen=True)
class ScheduleSettings:
    """The timing of a policy's actions."""

    # The time between two rows of the dataset, and so between two actions of a chunk.
    period_s: float
    # The maximum number of rows from one inference to the next: the checkpoint's n_action_steps.
    execution_length: int
    # The minimum duration of the transition from one chunk to the next. Zero disables blending.
    blend_s: float
    # How long the last action of a plan stays valid.
    command_timeout_s: float


class ActionScheduler:
    """Maintains the plan of one policy. Call `add_chunk` with the result of each inference."""

    def __init__(self, settings: ScheduleSettings, remove_jumps: JumpRemoval | None = None) -> None:
        self.settings = settings
        self._remove_jumps = remove_jumps
        self.plan: ActionPlan | None = None
        # Describes the timing of the last chunk if the plan had ended before it arrived. Otherwise it is empty.
        self.underrun_reason = ""
        self._chunk_row_s = -math.inf
        # The time from each recent chunk's row to its arrival: sensor latency plus inference.
        self._delays_s: deque[float] = deque([0.0], maxlen=DELAY_SAMPLE_COUNT)

    @property
    def delay_row_count(self) -> int:
        """The number of actions of the next chunk that are expected to have expired when it arrives."""
        return math.ceil(max(self._delays_s) / self.settings.period_s)

    @property
    def blend_duration_s(self) -> float:
        """The duration of the transition to the next chunk: `blend_s`, or the expected delay if that is longer.

        After a long delay, a chunk's row shows motion that the chunk before the previous one commanded. With a short
        blend, odd and even chunks would then follow separate trajectories, and the robot would alternate between them.
        """
        return max(self.settings.blend_s, *self._delays_s) if self.settings.blend_s else 0.0

    def count_elapsed_rows(self, row_s: float) -> int | None:
        """Return the number of rows from the last chunk's row to `row_s`, or None if a chunk would not continue it."""
        if self.plan is None or self._chunk_row_s == -math.inf:
            return None
        return round((row_s - self._chunk_row_s) / self.settings.period_s)

    def is_inference_due(self, row_s: float, now_s: float) -> bool:
        """Return whether to predict a chunk from the row at `row_s`.

        That is so after `execution_length` rows, or earlier if a later chunk could not be blended before the plan ends.
        """
        settings, elapsed_row_count = self.settings, self.count_elapsed_rows(row_s)
        if self.plan is None or elapsed_row_count is None or elapsed_row_count >= settings.execution_length:
            return True
        next_arrival_s = max(row_s + DELAY_MARGIN_FACTOR * max(self._delays_s), now_s) + settings.period_s
        return next_arrival_s + self.blend_duration_s >= self.plan.end_s

    def add_chunk(self, actions: ArrayLike, row_s: float, now_s: float) -> None:
        """Replace the plan from `now_s` on with `actions`, which were predicted from the row at `row_s`."""
        actions = np.asarray(actions, np.float64)
        if self._remove_jumps and np.isfinite(actions).all():
            reference = self.plan.interpolate_values(row_s) if self.plan else actions[0]
            actions = self._remove_jumps(actions, np.nan_to_num(reference))
        chunk = ActionPlan.from_rows(actions, row_s, self.settings.period_s)
        delay_s, action_count = now_s - row_s, len(chunk.values)
        self._delays_s.append(delay_s)
        self.underrun_reason = ""
        if action_count == 1:
            # A policy without chunks predicts nothing for the present, so its only action is due on arrival.
            chunk = ActionPlan.from_rows(actions, now_s, self.settings.period_s)
        elif chunk.end_s < now_s or (self.plan is not None and self.plan.end_s + self.settings.period_s < now_s):
            self.underrun_reason = (
                f"it is slower than its chunk: {action_count} actions last {chunk.end_s - row_s:.2f} s, and arrive "
                f"{delay_s:.2f} s after their row. Use a faster device, or train with a longer chunk"
            )
        self.plan = blend_plans(self.get_plan(now_s), chunk, now_s, self.blend_duration_s)
        self._chunk_row_s = row_s

    def get_plan(self, now_s: float) -> ActionPlan | None:
        """Return the plan, or None if there is none or its last action has expired at `now_s`."""
        if self.plan is None or now_s - self.plan.end_s > self.settings.command_timeout_s:
            return None
        return self.plan

    def invalidate_chunk(self) -> None:
        """Make the next row start an inference that does not continue the last chunk. The plan runs until then."""
        self._chunk_row_s = -math.inf

    def clear(self) -> None:
        """Discard the plan."""
        self.plan = None


def blend_plans(previous_plan: ActionPlan | None, chunk: ActionPlan, now_s: float, blend_s: float) -> ActionPlan:
    """Return a plan that starts at `previous_plan`'s value at `now_s`, and equals `chunk` after at most `blend_s`.

    The actions of `chunk` that were due before `now_s` are dropped.
    """
    blend_s = min(blend_s, chunk.end_s - now_s)
    if previous_plan is None or blend_s <= 0 or not np.isfinite(previous_plan.values).all():
        return chunk.slice_interval(now_s, math.inf)
    times_s = np.append(now_s, chunk.times_s[chunk.times_s > now_s])
    progress = np.minimum((times_s - now_s) / blend_s, 1)[:, None]
    # The weight's slope is zero at both ends, so the blend adds no step in velocity.
    weights = progress**2 * (3 - 2 * progress)
    # After the end of `previous_plan`, its last difference from `chunk` is what fades out.
    overlap_s = np.minimum(times_s, max(previous_plan.end_s, now_s))
    differences = previous_plan.interpolate_values(overlap_s) - chunk.interpolate_values(overlap_s)
    return ActionPlan(times_s, chunk.interpolate_values(times_s) + (1 - weights) * differences)
