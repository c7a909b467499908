"""Find and undo steps of the recorder's wall clock, as when NTP sets it during a recording."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from clapboard.common.arrays import NS_PER_MS, Ints
from clapboard.recording.topic import MIN_BACKWARD_STEP_NS
from clapboard.timeline.clocks.envelope import MAX_DELIVERY_DELAY_NS, compute_window_size
from clapboard.timeline.clocks.model import StreamTimestamps
from clapboard.timeline.clocks.statistics import estimate_median
from clapboard.timeline.clocks.step_inference import InferredStep, infer_wall_step

MIN_WALL_STEP_NS = 2 * NS_PER_MS
# NTP slews a clock by up to 500 ppm, which is not a step.
MAX_SLEW_RATE = 0.0005
# Receive times that go backward more often than once in this many intervals are not readings of a clock.
MIN_INTERVALS_PER_BACKWARD_STEP = 50
# Messages that were stamped before a step can keep arriving for this long after it.
MAX_IN_FLIGHT_NS = 2 * MAX_DELIVERY_DELAY_NS
MAX_INFERRED_STEP_COUNT = 20
MAX_MISASSIGNED_COUNT = 2
# A backward step of more than this many periods makes the receive times decrease, unless the bag sorts them.
MIN_INTERLEAVED_PERIODS = 1.2


@dataclass(frozen=True)
class WallStep:
    """One step of the recorder's clock."""

    # The clock's reading just before the step, with earlier steps undone.
    time_ns: int
    # Negative for a step backward.
    size_ns: int
    # True if the bag sorts its messages by time, which mixes those from before and after a backward step. `time_ns` is
    # then only within the step's size of the truth.
    is_interleaved: bool = False

    @property
    def interleaved_range_ns(self) -> tuple[int, int]:
        """The times, with the step undone, of the messages that are mixed if `is_interleaved`."""
        return (
            self.time_ns + self.size_ns - MAX_DELIVERY_DELAY_NS,
            self.time_ns - 2 * self.size_ns + MAX_DELIVERY_DELAY_NS,
        )

    def find_first_index_after(self, times_ns: Ints) -> int:
        """Return the index of the first reading that was taken after the step, or `len(times_ns)` if there is none.

        `times_ns` must be in the order in which the readings were taken.
        """
        midpoint_ns = self.time_ns + self.size_ns // 2
        if self.size_ns > 0:
            is_after = times_ns > midpoint_ns
        else:
            # After a backward step the clock repeats some readings, so look for the decrease in the sequence.
            is_ambiguous = np.abs(times_ns - midpoint_ns) <= MAX_DELIVERY_DELAY_NS - self.size_ns // 2
            is_decrease = is_ambiguous & np.r_[False, times_ns[1:] < times_ns[:-1] + self.size_ns // 4]
            is_after = is_decrease if is_decrease.any() else times_ns > self.time_ns
        return int(is_after.argmax()) if is_after.any() else len(times_ns)

    def undo(self, times_ns: Ints, first_index: int | None = None) -> Ints:
        """Return `times_ns` with the step subtracted from `first_index` onward. By default that index is detected."""
        if first_index is None:
            first_index = self.find_first_index_after(times_ns)
        corrected_ns = times_ns.copy()
        corrected_ns[first_index:] -= self.size_ns
        return corrected_ns


def find_wall_steps(clock_pairs: Ints, streams: Sequence[StreamTimestamps]) -> tuple[WallStep, ...]:
    """Return the steps of the recorder's clock, in order.

    `clock_pairs` holds simultaneous (monotonic_ns, wall_ns) readings, which give each step's size. The stream with the
    most messages locates the step between two readings. Without pairs, only large backward steps are found.
    """
    arrival_ns = max((stream.arrival_ns for stream in streams), key=len, default=np.empty(0, np.int64))
    if len(clock_pairs) < 2:
        return _find_backward_steps(arrival_ns)
    monotonic_ns, wall_ns = clock_pairs.T
    sizes_ns = np.diff(wall_ns - monotonic_ns)
    steps: list[WallStep] = []
    for index in np.flatnonzero(np.abs(sizes_ns) > MIN_WALL_STEP_NS + MAX_SLEW_RATE * np.diff(monotonic_ns)):
        earliest_ns = int(wall_ns[index]) - sum(step.size_ns for step in steps)
        latest_ns = earliest_ns + int(monotonic_ns[index + 1] - monotonic_ns[index])
        steps.append(_locate_step(arrival_ns, int(sizes_ns[index]), earliest_ns, latest_ns))
        arrival_ns = steps[-1].undo(arrival_ns)
    return tuple(steps)


def undo_wall_step(stream: StreamTimestamps, step: WallStep) -> StreamTimestamps:
    """Return `stream` with `step` removed from its arrival times, and from its stamps if they stepped too."""
    first_index = _find_first_message_after(step, stream.arrival_ns)
    stamp_ns, arrival_ns = stream.stamp_ns, step.undo(stream.arrival_ns, first_index)
    if first_index == len(stamp_ns) or not stamp_ns.any():
        return replace(stream, arrival_ns=arrival_ns)
    window_size = compute_window_size(arrival_ns)
    # The first message that was certainly stamped after the step.
    stable_index = min(int(np.searchsorted(arrival_ns, arrival_ns[first_index] + MAX_IN_FLIGHT_NS)), len(stamp_ns) - 1)
    if step.is_interleaved:
        indexes = np.searchsorted(arrival_ns, step.interleaved_range_ns).clip(0, len(stamp_ns) - 1)
        first_index, stable_index = map(int, indexes)
        # Without stamps, the mixed messages do not disturb the fit.
        stamp_ns = stamp_ns.copy()
        stamp_ns[first_index:stable_index] = 0
    delay_ns = arrival_ns - stamp_ns
    # The last messages before `first_index` may have been assigned to the wrong side.
    before_ns = delay_ns[
        max(first_index - MAX_MISASSIGNED_COUNT - window_size, 0) : max(first_index - MAX_MISASSIGNED_COUNT, 1)
    ]
    delay_change_ns = int(
        delay_ns[stable_index : stable_index + window_size].min() - (before_ns.min() if first_index else 0)
    )
    # The stamps came from the stepped clock if the delay changed by closer to -size_ns than to 0.
    if abs(delay_change_ns + step.size_ns) < abs(delay_change_ns):
        if first_index and not step.is_interleaved:
            delay_jumps_ns = np.diff(delay_ns[first_index - 1 : stable_index + 1])
            first_index += int(np.argmin(delay_jumps_ns * np.sign(step.size_ns)))
        stamp_ns = np.where(stamp_ns == 0, 0, step.undo(stamp_ns, first_index))
    return replace(stream, stamp_ns=stamp_ns, arrival_ns=arrival_ns)


def _find_first_message_after(step: WallStep, arrival_ns: Ints) -> int:
    """Return the index of a stream's first message after `step`. A step within one period shows only in an interval."""
    index = step.find_first_index_after(arrival_ns)
    if not 1 < index < len(arrival_ns) - 1:
        return index
    errors_ns = np.abs(np.diff(arrival_ns[index - 2 : index + 2]) - estimate_median(np.diff(arrival_ns)) - step.size_ns)
    return index - 1 + int(errors_ns.argmin()) if errors_ns.min() < abs(step.size_ns) / 2 <= errors_ns[1] else index


def infer_wall_steps(streams: Sequence[StreamTimestamps]) -> tuple[WallStep, ...]:
    """Return the steps of the recorder's clock that `streams` show, in the order in which to undo them."""
    steps: list[WallStep] = []
    while len(steps) < MAX_INFERRED_STEP_COUNT and (inferred := infer_wall_step(streams)):
        steps.append(_locate_inferred_step(max((stream.arrival_ns for stream in streams), key=len), inferred))
        streams = [undo_wall_step(stream, steps[-1]) for stream in streams]
    return tuple(steps)


def _locate_inferred_step(arrival_ns: Ints, inferred: InferredStep) -> WallStep:
    """Return the step near `inferred` in `arrival_ns`. It is interleaved if no single interval accounts for it."""
    time_ns, size_ns = inferred
    step = _locate_step(arrival_ns, size_ns, time_ns - MAX_DELIVERY_DELAY_NS, time_ns + MAX_DELIVERY_DELAY_NS)
    intervals_ns = np.diff(arrival_ns)
    nearby_ns = intervals_ns[np.abs(arrival_ns[:-1] - time_ns) <= MAX_IN_FLIGHT_NS]
    is_interleaved = -size_ns > MIN_INTERLEAVED_PERIODS * estimate_median(intervals_ns) and not (nearby_ns < 0).any()
    return replace(step, is_interleaved=bool(is_interleaved))


def _locate_step(arrival_ns: Ints, size_ns: int, earliest_ns: int, latest_ns: int) -> WallStep:
    """Return the step of `size_ns`, located at the largest jump in `arrival_ns` between the two bounds."""
    starts_ns = arrival_ns[:-1]
    indexes = np.flatnonzero((starts_ns >= earliest_ns - MAX_DELIVERY_DELAY_NS) & (starts_ns <= latest_ns))
    if not len(indexes):
        return WallStep((earliest_ns + latest_ns) // 2, size_ns)
    index = indexes[np.argmax((arrival_ns[indexes + 1] - arrival_ns[indexes]) * np.sign(size_ns))]
    midpoint_ns = (arrival_ns[index] + arrival_ns[index + 1] - size_ns) // 2
    return WallStep(int(np.clip(midpoint_ns, earliest_ns, latest_ns)), size_ns)


def _find_backward_steps(arrival_ns: Ints) -> tuple[WallStep, ...]:
    """Return a step for each decrease in `arrival_ns` of more than MIN_BACKWARD_STEP_NS."""
    intervals_ns = np.diff(arrival_ns)
    indexes = np.flatnonzero(intervals_ns < -MIN_BACKWARD_STEP_NS)
    if len(indexes) > len(intervals_ns) / MIN_INTERVALS_PER_BACKWARD_STEP:
        return ()
    steps: list[WallStep] = []
    for index in indexes:
        time_ns = int(arrival_ns[index]) - sum(step.size_ns for step in steps)
        steps.append(WallStep(time_ns, int(intervals_ns[index]) - round(estimate_median(intervals_ns))))
    return tuple(steps)
