"""Infer a step of the recorder's clock from the streams alone, in a bag that has no readings of a monotonic clock.

At such a step, a stream that the same clock stamps changes its phase, and any other stream changes its delay. Both
change by the size of the step, at the same time, which no fault of one stream or link causes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints
from clapboard.timeline.clocks.envelope import MAX_DELIVERY_DELAY_NS, MIN_DELIVERY_DELAY_NS
from clapboard.timeline.clocks.model import StreamTimestamps
from clapboard.timeline.clocks.stamp_validation import find_stamp_fault
from clapboard.timeline.clocks.statistics import estimate_median, estimate_robust_std

MIN_INFERRED_STEP_NS = 6 * NS_PER_MS
# The streams are compared over this long before and after a step.
WINDOW_NS = NS_PER_S // 2
MIN_WINDOW_MESSAGE_COUNT = 3
# Messages that arrive this near a step may have been stamped on its other side.
IN_FLIGHT_NS = 350 * NS_PER_MS
# A change equals a step if it differs by at most this much plus NOISE_RATIO times the stream's noise.
STEP_TOLERANCE_NS = 2 * NS_PER_MS
NOISE_RATIO = 3
# If no stream changes its delay, a longer forward step cannot be distinguished from a pause, and remains a gap.
MAX_FORWARD_PHASE_STEP_NS = 100 * NS_PER_MS
# Streams whose periods differ by less than this ratio may be published by one loop.
MIN_PERIOD_RATIO = 1.1
# Only this many of each stream's largest changes are examined.
MAX_CANDIDATE_COUNT = 20
MAX_WIDENING_COUNT = 10


class InferredStep(NamedTuple):
    """A step of `size_ns`, near the arrival time `time_ns`."""

    time_ns: int
    size_ns: int


class _Change(NamedTuple):
    """How a stream's stamp phase and minimum delay differ between two windows."""

    phase_ns: float
    delay_ns: float
    # The smaller of the two windows' minimum delays.
    min_delay_ns: int


@dataclass(frozen=True)
class _PeriodicStream:
    """A stream's timestamps, with the statistics that make a step visible. Without stamps, it uses its arrivals."""

    arrival_ns: Ints
    stamp_ns: Ints
    period_ns: float
    window_size: int
    phase_tolerance_ns: float
    delay_tolerance_ns: float
    is_camera: bool

    def measure_change(self, step: InferredStep) -> _Change | None:
        """Return the change across `step`, or None if the stream lacks a window on either side."""
        margin_ns = IN_FLIGHT_NS + abs(step.size_ns)
        before, after = np.searchsorted(self.arrival_ns, [step.time_ns - margin_ns, step.time_ns + margin_ns]).tolist()
        if before < self.window_size or after + self.window_size > len(self.arrival_ns):
            return None
        windows = np.arange(before - self.window_size, before), np.arange(after, after + self.window_size)
        delays_ns = [int((self.arrival_ns[window] - self.stamp_ns[window]).min()) for window in windows]
        elapsed_ns = self.stamp_ns[windows[1]] - self.stamp_ns[windows[0]]
        phase_ns = estimate_median(elapsed_ns - (windows[1] - windows[0]) * self.period_ns)
        return _Change(phase_ns, delays_ns[1] - delays_ns[0], min(delays_ns))

    def is_whole_periods(self, duration_ns: float) -> bool:
        """Return whether lost messages could explain a phase change of `duration_ns`."""
        return (
            abs(duration_ns - max(round(duration_ns / self.period_ns), 0) * self.period_ns) <= self.phase_tolerance_ns
        )

    def has_lost_messages_at_step(self, phase_ns: float, size_ns: int) -> bool:
        """Return whether a step of `size_ns` with lost messages explains `phase_ns` better than no step does.

        Without a step, a change by whole periods is lost messages, or repeated ones if it is negative.
        """
        lost_ns = phase_ns - size_ns
        return not self.is_whole_periods(abs(phase_ns)) or lost_ns <= min(abs(size_ns) / 2, abs(phase_ns))

    def iter_candidates(self) -> Iterator[InferredStep]:
        """Yield the largest changes of phase or delay that lost messages do not explain, in descending size."""
        size = self.window_size
        count = len(self.arrival_ns) // size * size
        delays_ns = (self.arrival_ns - self.stamp_ns)[:count].reshape(-1, size).min(axis=1)
        # Each change spans a whole window, so that the step and its in-flight messages are within it.
        delay_changes_ns = delays_ns[2:] - delays_ns[:-2]
        first_stamps_ns = self.stamp_ns[:count:size]
        phase_changes_ns = first_stamps_ns[2:] - first_stamps_ns[:-2] - 2 * size * self.period_ns
        excess_ns = phase_changes_ns - np.maximum(np.rint(phase_changes_ns / self.period_ns), 0) * self.period_ns
        is_delay_step = np.abs(delay_changes_ns) > max(MIN_INFERRED_STEP_NS, 2 * self.delay_tolerance_ns)
        is_phase_step = np.abs(excess_ns) > self.phase_tolerance_ns
        sizes_ns = np.where(is_delay_step, delay_changes_ns, phase_changes_ns * is_phase_step)
        for window in np.argsort(-np.abs(sizes_ns), kind="stable")[:MAX_CANDIDATE_COUNT].tolist():
            if abs(size_ns := round(float(sizes_ns[window]))) < MIN_INFERRED_STEP_NS:
                return
            arrival_ns = self.arrival_ns[window * size : (window + 3) * size]
            index = int(np.argmax(np.diff(arrival_ns) * np.sign(size_ns)))
            step = InferredStep(int(arrival_ns[index]), size_ns)
            yield step
            # In a bag that is sorted by time, a backward step doubles the rate for its length, which can span windows.
            for _ in range(MAX_WIDENING_COUNT):
                change = self.measure_change(step) if step.size_ns < 0 else None
                if change is None or change.phase_ns + change.delay_ns > step.size_ns - self.phase_tolerance_ns:
                    break
                step = step._replace(size_ns=round(change.phase_ns + change.delay_ns))
                yield step


def infer_wall_step(streams: Sequence[StreamTimestamps]) -> InferredStep | None:
    """Return a step of the recorder's clock that the periodic ones of `streams` agree on, or None if there is none."""
    periodic = sorted(filter(None, map(_build_periodic_stream, streams)), key=lambda stream: stream.period_ns)
    if len(periodic) < 2:
        return None
    candidates = (candidate for stream in periodic for candidate in stream.iter_candidates())
    return next(filter(None, (_confirm_step(candidate, periodic) for candidate in candidates)), None)


def _build_periodic_stream(stream: StreamTimestamps) -> _PeriodicStream | None:
    """Return None for a stream that is too short or too irregular to show a step."""
    stamp_ns, arrival_ns = stream.stamp_ns, stream.arrival_ns
    if find_stamp_fault(stream):
        stamp_ns = arrival_ns
    elif not stamp_ns.all():
        stamp_ns, arrival_ns = stamp_ns[stamp_ns != 0], arrival_ns[stamp_ns != 0]
    if (period_ns := estimate_median(np.diff(stamp_ns))) <= 0:
        return None
    size = max(MIN_WINDOW_MESSAGE_COUNT, round(WINDOW_NS / period_ns))
    count = len(stamp_ns) // size * size
    if count < 4 * size:
        return None
    # Whole windows give the period more precisely than single intervals do. Lost messages are counted as periods.
    spans_ns = np.diff(stamp_ns[:count:size])
    period_ns = estimate_median(spans_ns / np.maximum(np.rint(spans_ns / period_ns), 1))
    if period_ns <= 0:
        return None
    phase_noise_ns = estimate_robust_std(spans_ns - np.rint(spans_ns / period_ns) * period_ns)
    delay_noise_ns = estimate_robust_std(np.diff((arrival_ns - stamp_ns)[:count].reshape(-1, size).min(axis=1)))
    phase_tolerance_ns, delay_tolerance_ns = (
        STEP_TOLERANCE_NS + NOISE_RATIO * noise_ns for noise_ns in (phase_noise_ns, delay_noise_ns)
    )
    return _PeriodicStream(
        arrival_ns, stamp_ns, period_ns, size, phase_tolerance_ns, delay_tolerance_ns, stream.is_camera
    )


def _confirm_step(step: InferredStep, streams: Sequence[_PeriodicStream]) -> InferredStep | None:
    """Return `step` with a refined size if at least two of `streams` show it and none contradicts it.

    `streams` must be sorted by period.
    """
    delay_changes_ns, phase_changes_ns = [], []
    stepped_streams = []
    has_new_phase = has_other_clock = False
    max_error_ns = abs(step.size_ns) / 3
    delay_error_ns = min(max(stream.delay_tolerance_ns for stream in streams), max_error_ns)
    for stream in streams:
        if (change := stream.measure_change(step)) is None:
            continue
        phase_error_ns = min(stream.phase_tolerance_ns + delay_error_ns, max_error_ns)
        if abs(change.delay_ns - step.size_ns) <= delay_error_ns:
            if abs(change.phase_ns + change.delay_ns) <= phase_error_ns:
                return None  # The arrivals are continuous, so the stream's own clock stepped.
            delay_changes_ns.append(change.delay_ns)
            has_other_clock |= not MIN_DELIVERY_DELAY_NS <= change.min_delay_ns <= MAX_DELIVERY_DELAY_NS
        elif abs(change.delay_ns) > 2 * stream.delay_tolerance_ns:
            return None
        elif abs(change.phase_ns - step.size_ns) <= phase_error_ns:
            phase_changes_ns.append(change.phase_ns)
            has_new_phase |= not stream.is_whole_periods(change.phase_ns)
        elif abs(change.phase_ns) <= phase_error_ns or not stream.is_whole_periods(change.phase_ns - step.size_ns):
            return None
        elif stream.has_lost_messages_at_step(change.phase_ns, step.size_ns):
            phase_changes_ns.append(step.size_ns)
        else:
            continue
        stepped_streams.append(stream)
    # A change of exposure time changes the phase or the delay of every camera at once.
    if len(stepped_streams) < 2 or all(stream.is_camera for stream in stepped_streams):
        return None
    if not delay_changes_ns:
        # One loop that publishes all streams also changes their phase, whenever it overruns its period.
        has_two_timers = stepped_streams[-1].period_ns > MIN_PERIOD_RATIO * stepped_streams[0].period_ns
        is_step = has_new_phase and step.size_ns <= (MAX_FORWARD_PHASE_STEP_NS if has_two_timers else 0)
    else:
        # Congestion also changes every delay, but is harmless if all stamps can be on the recorder's clock.
        is_step = bool(phase_changes_ns) or has_other_clock
    if not is_step:
        return None
    return InferredStep(step.time_ns, round(estimate_median(np.array(delay_changes_ns or phase_changes_ns))))
