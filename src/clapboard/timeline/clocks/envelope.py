"""The lower envelope of a stream's delay (arrival minus stamp), and the clock map that is fitted to it.

Delivery can only add delay, so the fastest messages reveal the offset between the sender's and the recorder's clocks.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import sqrt

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints
from clapboard.timeline.clocks.statistics import MAX_MEDIAN_SAMPLE_COUNT, estimate_median, estimate_robust_std

# The delivery range. A constant delay within it is attributed to transport, and one outside it to another clock.
MIN_DELIVERY_DELAY_NS = -2 * NS_PER_MS
MAX_DELIVERY_DELAY_NS = 250 * NS_PER_MS
# A smaller window is unlikely to contain a message that was delivered without queueing.
MIN_WINDOW_MESSAGE_COUNT = 3
# Drift is not estimated from an envelope with fewer points or a shorter span.
MIN_DRIFT_POINT_COUNT = 6
MIN_DRIFT_SPAN_NS = 3 * NS_PER_S
# A short recording's drift is corrected only if it is this many standard errors from zero.
MIN_DRIFT_Z_SCORE = 4
# Drift varies with temperature, so a long envelope is fitted in sections of this many points (about a minute).
POINTS_PER_SECTION = 60
# The Theil-Sen estimator is quadratic in the point count, so longer envelopes are subsampled.
MAX_TREND_POINT_COUNT = 120
# How far a clock map continues beyond its first and last knot.
EXTRAPOLATION_NS = 86_400 * NS_PER_S


def is_delivery_delay(delay_ns: float) -> bool:
    """Return whether message transport alone could explain `delay_ns`."""
    return MIN_DELIVERY_DELAY_NS <= delay_ns <= MAX_DELIVERY_DELAY_NS


def compute_window_size(times_ns: Ints, window_ns: int = NS_PER_S) -> int:
    """Return how many of the messages at `times_ns` span `window_ns`, but at least MIN_WINDOW_MESSAGE_COUNT."""
    interval_ns = estimate_median(np.diff(times_ns[:MAX_MEDIAN_SAMPLE_COUNT]))
    return max(MIN_WINDOW_MESSAGE_COUNT, round(window_ns / interval_ns) if interval_ns > 0 else 0)


@dataclass(frozen=True)
class ClockMap:
    """A piecewise linear map between two clocks: t -> t + offset(t), with the offset interpolated between knots."""

    # On the source clock, ascending. The first and last knots exist only for extrapolation.
    knot_ns: Ints
    offset_ns: Ints

    @classmethod
    def from_knots(cls, knot_ns: Ints, offset_ns: Ints, slope_before: float = 0, slope_after: float = 0) -> "ClockMap":
        """Build a map through the knots, whose offset continues at `slope_before` and `slope_after` outside them."""
        first_offset_ns = offset_ns[0] - round(slope_before * EXTRAPOLATION_NS)
        last_offset_ns = offset_ns[-1] + round(slope_after * EXTRAPOLATION_NS)
        return cls(
            np.r_[knot_ns[0] - EXTRAPOLATION_NS, knot_ns, knot_ns[-1] + EXTRAPOLATION_NS],
            np.r_[first_offset_ns, offset_ns, last_offset_ns],
        )

    def __call__(self, times_ns: Ints) -> Ints:
        """Return `times_ns` on the target clock."""
        # Interpolate relative to the first real knot: float64 cannot hold nanoseconds since 1970 exactly.
        origin_ns, base_offset_ns = self.knot_ns[1], self.offset_ns[1]
        offsets_ns = np.interp(times_ns - origin_ns, self.knot_ns - origin_ns, self.offset_ns - base_offset_ns)
        mapped_ns: Ints = times_ns + base_offset_ns + np.rint(offsets_ns).astype(np.int64)
        return mapped_ns

    def with_offset(self, extra_offset_ns: int) -> "ClockMap":
        """Return a copy whose results are later by `extra_offset_ns`."""
        return ClockMap(self.knot_ns, self.offset_ns + extra_offset_ns)


@dataclass(frozen=True)
class DelayTrend:
    """A straight line fitted to a delay envelope."""

    # Nanoseconds of delay per nanosecond of stamp time.
    slope: float
    # The line's value at the envelope's first and last point.
    first_ns: int
    last_ns: int
    # The robust standard deviation of the points around the line.
    noise_ns: float

    @property
    def change_ns(self) -> int:
        """The absolute change in delay from the first point to the last."""
        return abs(self.last_ns - self.first_ns)


@dataclass(frozen=True)
class DelayEnvelope:
    """The stamp and delay of the fastest message in each window of a stream."""

    stamp_ns: Ints
    delay_ns: Ints

    @classmethod
    def from_timestamps(
        cls, stamp_ns: Ints, arrival_ns: Ints, window_ns: int = NS_PER_S, slope: float = 0
    ) -> "DelayEnvelope":
        """Select the minimum-delay message of each `window_ns`. Windows shrink to give a short stream enough points.

        `slope` is the known trend of the delay. It is removed before the selection, which would otherwise always pick
        the same end of each window.
        """
        delay_ns = arrival_ns - stamp_ns
        window_size = max(1, min(compute_window_size(stamp_ns, window_ns), len(stamp_ns) // MIN_DRIFT_POINT_COUNT))
        used_count = len(stamp_ns) // window_size * window_size
        detrended_ns = delay_ns - delay_ns[0] - slope * (stamp_ns - stamp_ns[0]) if slope else delay_ns
        window_starts = np.arange(0, used_count, window_size)
        fastest_indexes = detrended_ns[:used_count].reshape(-1, window_size).argmin(axis=1) + window_starts
        return cls(stamp_ns[fastest_indexes], delay_ns[fastest_indexes])

    def __len__(self) -> int:
        return len(self.stamp_ns)

    @property
    def can_estimate_drift(self) -> bool:
        """Whether the envelope has enough points, over a long enough span, to fit a slope."""
        return len(self) >= MIN_DRIFT_POINT_COUNT and self.stamp_ns[-1] - self.stamp_ns[0] >= MIN_DRIFT_SPAN_NS

    @property
    def min_delay_ns(self) -> int:
        """The delay of the earliest arrivals: the median of the window minima, or the lowest of a short envelope."""
        lowest_ns = int(self.delay_ns.min())
        return lowest_ns + round(estimate_median(self.delay_ns - lowest_ns)) if self.can_estimate_drift else lowest_ns

    def fit_trend(self) -> DelayTrend:
        """Fit a line with the Theil-Sen estimator, which a stall of a few seconds does not bias.

        The line is horizontal if the envelope is too short to estimate drift.
        """
        if not self.can_estimate_drift:
            delay_ns = self.min_delay_ns
            return DelayTrend(0.0, delay_ns, delay_ns, estimate_robust_std(self.delay_ns - delay_ns))
        stride = -(-len(self) // MAX_TREND_POINT_COUNT)
        base_delay_ns = int(self.delay_ns[0])
        x, y = (self.stamp_ns - self.stamp_ns[0])[::stride], (self.delay_ns - base_delay_ns)[::stride]
        dx, dy = x[:, None] - x, y[:, None] - y
        slope = estimate_median(dy[dx > 0] / dx[dx > 0])
        residuals_ns = y - slope * x
        first_ns = base_delay_ns + round(estimate_median(residuals_ns))
        span_ns = int(self.stamp_ns[-1] - self.stamp_ns[0])
        return DelayTrend(slope, first_ns, first_ns + round(slope * span_ns), estimate_robust_std(residuals_ns))

    def is_significant_trend(self, trend: DelayTrend, min_z_score: float) -> bool:
        """Return whether the change along `trend`, which was fitted to this envelope, exceeds `min_z_score` errors."""
        # For n evenly spaced points, the standard error of a line's total change is noise * sqrt(12 / n).
        return trend.change_ns > min_z_score * trend.noise_ns * sqrt(12 / min(len(self), MAX_TREND_POINT_COUNT))

    def fit_clock_map(self) -> ClockMap:
        """Fit the map from stamps to their earliest arrival times, with one line per POINTS_PER_SECTION points.

        An envelope shorter than two sections, whose drift is not significant, gives a constant offset.
        """
        if not self.is_significant_trend(self.fit_trend(), MIN_DRIFT_Z_SCORE) and len(self) < 2 * POINTS_PER_SECTION:
            return ClockMap.from_knots(self.stamp_ns[:1], np.array([self.min_delay_ns]))
        # Sections are counted from the start, so early times do not change while a recording grows.
        first_indexes = np.arange(max(1, len(self) // POINTS_PER_SECTION)) * POINTS_PER_SECTION
        last_indexes = np.r_[first_indexes[1:], len(self) - 1]
        trends = [
            DelayEnvelope(self.stamp_ns[first : last + 1], self.delay_ns[first : last + 1]).fit_trend()
            for first, last in zip(first_indexes, last_indexes, strict=True)
        ]
        boundary_offsets_ns = [(before.last_ns + after.first_ns) // 2 for before, after in pairwise(trends)]
        offsets_ns = np.array([trends[0].first_ns, *boundary_offsets_ns, trends[-1].last_ns])
        return ClockMap.from_knots(self.stamp_ns[np.r_[0, last_indexes]], offsets_ns, trends[0].slope, trends[-1].slope)
