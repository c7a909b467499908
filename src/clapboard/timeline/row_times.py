"""Choose the times of a take's rows: the lead camera's exposures, else the control samples, else a uniform grid.

docs/design/clocks.md describes the placement algorithm.
"""

from bisect import bisect_left
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_S, Bools, Ints
from clapboard.timeline.clocks.statistics import estimate_period_ns

# A stream can set the row times if its rate is within this fraction of a multiple of the dataset's rate.
RATE_TOLERANCE = 0.02
# Keeps a rate of exactly RATE_TOLERANCE within the limit despite rounding.
RATE_EPSILON = 1e-6
# A rate estimate includes samples around a take that has fewer than this many.
MIN_RATE_SAMPLE_COUNT = 60
# Represents NTSC rates such as 30000/1001 exactly.
MAX_FPS_DENOMINATOR = 1001

# The following are in row periods.
# A sample becomes a row if it is at most this far from one period after the previous row.
MAX_SAMPLE_DISTANCE = 0.5
# The largest distance of a row from its nominal time before a row is dropped or inserted. It exceeds 0.5 so that
# jitter cannot trigger the opposite correction on the next row.
MAX_ROW_SLIP = 0.6
# A row without a sample is at least this far from both ends of the take, so that it does not replace a jittered frame.
MIN_EDGE_DISTANCE = 0.25

_NO_SAMPLE = -1


class RowTimes(NamedTuple):
    """The times of a take's rows."""

    time_ns: Ints
    # True for a row that has no sample of the reference stream, or that follows a dropped row.
    is_adjusted: Bools


def slice_interval(capture_ns: Ints, start_ns: int, end_ns: int, margin: int = 0) -> slice:
    """Return the slice of the sorted `capture_ns` within [start_ns, end_ns], plus `margin` samples on each side."""
    start, stop = np.searchsorted(capture_ns, [start_ns, end_ns + 1])
    return slice(max(int(start) - margin, 0), min(int(stop) + margin, len(capture_ns)))


def select_rate_samples(capture_ns: Ints, start_ns: int, end_ns: int) -> Ints:
    """Return the times within [start_ns, end_ns], extended on both sides if they are too few to estimate a rate."""
    sample_count = len(capture_ns[slice_interval(capture_ns, start_ns, end_ns)])
    return capture_ns[slice_interval(capture_ns, start_ns, end_ns, max(0, MIN_RATE_SAMPLE_COUNT - sample_count))]


def compute_samples_per_row(capture_ns: Ints, fps: float) -> int:
    """Return the integer n for which the stream's rate is n * `fps` within RATE_TOLERANCE, or 0 if there is none.

    A stream with too few samples to have a rate gives 1.
    """
    period_ns = estimate_period_ns(capture_ns)
    ratio = NS_PER_S / (period_ns * fps) if period_ns else 1.0
    multiple = round(ratio)
    return multiple if multiple and abs(ratio / multiple - 1) <= RATE_TOLERANCE + RATE_EPSILON else 0


def build_uniform_grid(start_ns: int, end_ns: int, fps: float) -> Ints:
    """Return the integer multiples of 1 / `fps` within [start_ns, end_ns].

    The grid is anchored at time 0, so every take and the live synchronizer use the same one.
    """
    period_ns = Fraction(NS_PER_S) / Fraction(fps).limit_denominator(MAX_FPS_DENOMINATOR)
    ticks = range(-(-start_ns // period_ns), -(-(end_ns + 1) // period_ns))
    return np.array([tick * period_ns.numerator // period_ns.denominator for tick in ticks], dtype=np.int64)


def compute_row_times(
    lead_ns: Ints | None, control_ns: Ints | None, start_ns: int, end_ns: int, fps: float
) -> RowTimes:
    """Return at least one row for the take [start_ns, end_ns].

    Rows are placed on the lead camera's capture times `lead_ns` if its rate is a multiple of `fps`, else on the
    control series' `control_ns` if its rate equals `fps`, else on a uniform grid. Pass None for an absent stream.
    """
    for capture_ns, allows_multiples in ((lead_ns, True), (control_ns, False)):
        if capture_ns is None or not len(sample_ns := capture_ns[slice_interval(capture_ns, start_ns, end_ns)]):
            continue
        samples_per_row = compute_samples_per_row(select_rate_samples(capture_ns, start_ns, end_ns), fps)
        if samples_per_row == 1 or (samples_per_row > 1 and allows_multiples):
            return place_rows_on_samples(sample_ns, start_ns, end_ns, fps)
    time_ns = build_uniform_grid(start_ns, end_ns, fps)
    if not len(time_ns):
        time_ns = np.array([start_ns], dtype=np.int64)
    return RowTimes(time_ns, np.zeros(len(time_ns), dtype=np.bool_))


def place_rows_on_samples(sample_ns: Ints, start_ns: int, end_ns: int, fps: float) -> RowTimes:
    """Place rows on the times `sample_ns`, which must be sorted, non-empty and within [start_ns, end_ns].

    A missing sample gets a row at its expected time. If the stream is slightly fast or slow, a row is dropped or
    inserted, so that the row count matches the take's duration to within one row.
    """
    period_ns = NS_PER_S / fps
    placer = _RowPlacer(((sample_ns - start_ns) / period_ns).tolist(), (end_ns - start_ns) / period_ns)
    while placer.place_next_row():
        pass
    placer.match_duration()
    sample_indexes = np.array(placer.sample_indexes)
    is_adjusted = sample_indexes == _NO_SAMPLE
    position_ns = start_ns + np.rint(np.array(placer.positions) * period_ns).astype(np.int64)
    time_ns = np.where(is_adjusted, position_ns, sample_ns[sample_indexes])
    is_adjusted[[row for row in placer.rows_after_drop if row < len(time_ns)]] = True
    return RowTimes(time_ns, is_adjusted)


class _RowPlacer:
    """Places a take's rows one at a time. All positions are in row periods since the start of the take."""

    def __init__(self, sample_positions: list[float], duration: float) -> None:
        """Place a row on the first sample, and fill the time before it with rows one period apart."""
        self._sample_positions, self._duration = sample_positions, duration
        first_position = sample_positions[0]
        fill_count = int(first_position - MIN_EDGE_DISTANCE) if first_position > 1 + MIN_EDGE_DISTANCE else 0
        # The nominal position of row i is `_origin + i`.
        self._origin = first_position - fill_count
        self._last_sample_index = 0
        # These two have an entry for each row.
        self.positions = [self._origin + row for row in range(fill_count + 1)]
        self.sample_indexes = [_NO_SAMPLE] * fill_count + [0]
        self.rows_after_drop: list[int] = []

    def place_next_row(self) -> bool:
        """Append the next row, or two rows if the stream is slow. Returns False at the end of the take."""
        previous, nominal = self.positions[-1], self._origin + len(self.positions)
        expected = previous + 1
        if expected < nominal - MAX_ROW_SLIP:  # The stream is fast, so drop one row.
            expected += 1
            self.rows_after_drop.append(len(self.positions))
        index = self._find_unused_sample(expected)
        if index is not None and (position := self._sample_positions[index]) > nominal - 1:
            if position > nominal + MAX_ROW_SLIP:  # The stream is slow, so insert one row.
                self._append_row((previous + position) / 2)
            self._append_row(position, index)
            self._last_sample_index = index
        elif expected <= self._duration - MIN_EDGE_DISTANCE:  # The sample was lost.
            self._append_row(expected)
        else:
            return False
        return True

    def match_duration(self) -> None:
        """Add a last row, or remove trailing rows, until the row count is within one row of the take's duration."""
        if len(self.positions) < self._duration - 1:
            self._append_row(self._duration)
        # A row exactly at the end has a wider limit, so that a take that was ended at a frame keeps that frame.
        while len(self.positions) > self._duration + (1 if self.positions[-1] < self._duration else 1 + MAX_ROW_SLIP):
            del self.positions[-1], self.sample_indexes[-1]

    def _find_unused_sample(self, position: float) -> int | None:
        """Return the index of the unused sample nearest to `position`, if it is within MAX_SAMPLE_DISTANCE."""
        samples, first_unused = self._sample_positions, self._last_sample_index + 1
        index = bisect_left(samples, position, first_unused)
        if index == len(samples) or (
            index > first_unused and position - samples[index - 1] <= samples[index] - position
        ):
            index -= 1
        return index if index >= first_unused and abs(samples[index] - position) <= MAX_SAMPLE_DISTANCE else None

    def _append_row(self, position: float, sample_index: int = _NO_SAMPLE) -> None:
        self.positions.append(position)
        self.sample_indexes.append(sample_index)
