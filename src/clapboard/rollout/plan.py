"""A plan: actions with the times at which they are due."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from clapboard.common.arrays import NS_PER_S, Floats
from clapboard.common.clock_pair import ClockPair


@dataclass(frozen=True)
class ActionPlan:
    """`values[i]` is due at `times_s[i]`, in seconds on the monotonic clock. There is at least one action.

    The plan is linear between two actions, and constant before the first and after the last.
    """

    times_s: Floats
    values: Floats

    @classmethod
    def from_rows(cls, actions: ArrayLike, start_s: float, period_s: float) -> "ActionPlan":
        """Return the plan in which row `i` of `actions` is due at `start_s + i * period_s`."""
        values = np.asarray(actions, np.float64)
        return cls(start_s + period_s * np.arange(len(values), dtype=np.float64), values)

    @property
    def end_s(self) -> float:
        """The time of the last action."""
        return float(self.times_s[-1])

    def interpolate_values(self, times_s: ArrayLike) -> Floats:
        """Return the action at each of `times_s`. The last axis of the result is the action's columns."""
        query_s = np.asarray(times_s, np.float64)
        return np.stack([np.interp(query_s, self.times_s, column) for column in self.values.T], axis=-1)

    def slice_interval(self, start_s: float, end_s: float) -> "ActionPlan":
        """Return the shortest part of the plan that equals it from `start_s` to `end_s`."""
        start_index = max(int(np.searchsorted(self.times_s, start_s, "right")) - 1, 0)
        end_index = int(np.searchsorted(self.times_s, end_s)) + 1
        return ActionPlan(self.times_s[start_index:end_index], self.values[start_index:end_index])


def convert_to_wall_ns(monotonic_s: Floats, clocks: ClockPair) -> list[int]:
    """Return the times `monotonic_s` on the wall clock, given one reading of both `clocks`."""
    monotonic_ns, wall_ns = clocks
    return [round(time_s * NS_PER_S) - monotonic_ns + wall_ns for time_s in monotonic_s.tolist()]


def convert_to_monotonic_s(times_ns: list[int], clocks: ClockPair) -> Floats:
    """Return the wall-clock `times_ns` on the monotonic clock, given one reading of both `clocks`."""
    monotonic_ns, wall_ns = clocks
    return np.array([(time_ns - wall_ns + monotonic_ns) / NS_PER_S for time_ns in times_ns], np.float64)
