"""Outlier-resistant statistics of timestamps."""

import numpy as np

from clapboard.common.arrays import Floats, Ints

# Longer arrays are subsampled, which bounds the cost of a median on long recordings.
MAX_MEDIAN_SAMPLE_COUNT = 20_000
# The standard deviation of a normal distribution divided by its median absolute deviation.
MAD_TO_STD = 1.4826
# An interval of more periods than this is a dropout, and its period count is too uncertain to use.
MAX_PERIODS_PER_INTERVAL = 3


def estimate_median(values: Ints | Floats) -> float:
    """Return the median of `values`, or 0 if it is empty. Long arrays are subsampled at a regular stride."""
    if not len(values):
        return 0.0
    # The stride is odd so that both of two alternating values are sampled.
    sample = np.sort(values[:: len(values) // MAX_MEDIAN_SAMPLE_COUNT | 1])
    return (float(sample[len(sample) // 2]) + float(sample[(len(sample) - 1) // 2])) / 2


def estimate_robust_std(values: Ints | Floats) -> float:
    """Return the standard deviation of `values` as estimated from their median absolute deviation."""
    return MAD_TO_STD * estimate_median(np.abs(values - estimate_median(values)))


def estimate_period_ns(times_ns: Ints) -> float:
    """Return the publishing period of the messages at `times_ns`, ignoring lost messages. Returns 0 if unknown."""
    intervals_ns = np.diff(times_ns)
    median_ns = estimate_median(intervals_ns)
    if median_ns <= 0:
        return float(max(intervals_ns.mean(), 0)) if len(intervals_ns) else 0.0
    # Jitter biases the median, but cancels in a sum of adjacent intervals.
    period_counts = np.rint(intervals_ns / median_ns)
    is_regular = (period_counts >= 0) & (period_counts <= MAX_PERIODS_PER_INTERVAL)
    total_period_count = period_counts.sum(where=is_regular)
    return float(intervals_ns.sum(where=is_regular) / total_period_count) if total_period_count else median_ns
