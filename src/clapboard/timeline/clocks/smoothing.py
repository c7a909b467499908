"""Recover the ticks of a periodic publisher's timer from jittery arrival times, for streams without stamps."""

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import NS_PER_MS, Floats, Ints
from clapboard.timeline.clocks.statistics import estimate_period_ns, estimate_robust_std

MIN_MESSAGE_COUNT = 20
# Smaller jitter may come from the timer itself, and is kept.
MIN_JITTER_NS = 0.3 * NS_PER_MS
# With more jitter than either limit, the publisher is not considered periodic.
MAX_JITTER_NS = 15 * NS_PER_MS
MAX_JITTER_PERIODS = 0.6
# With less jitter than this, each message can be assigned its tick even if some messages are lost.
MAX_COUNTABLE_JITTER_PERIODS = 0.2

# Moving-average radii, in messages.
WIDE_RADIUS = 30
NARROW_RADIUS = 10
COARSE_PHASE_RADIUS = 4

# A longer interval starts a new run, because a restarted timer has a new phase. If ticks cannot be counted, a single
# lost message starts a new run too.
MAX_COUNTABLE_INTERVAL_PERIODS = 5
MAX_UNCOUNTABLE_INTERVAL_PERIODS = 1.5
# A message is assigned to a tick if it arrives at most this fraction of a period early: most messages are late.
MAX_EARLY_PERIODS = 0.35

# The following are multiples of the jitter's standard deviation.
UNCOUNTABLE_INTERVAL_MARGIN_STDS = 6
# Residuals are clipped at this value, so that one delayed message does not shift its neighbors.
RESIDUAL_CLIP_STDS = 2.5
OUTLIER_STDS = 3
# A message that arrived this long before its estimated tick keeps its arrival time.
MAX_EARLY_STDS = 5
# Delay is one-sided, so the true tick precedes the mean arrival. For exponential delay, it does so by one deviation.
MEAN_DELAY_STDS = 1.0

CLIP_ITERATION_COUNT = 2
# Where more of the neighboring messages are outliers, the stream is not periodic and is not smoothed.
MAX_OUTLIER_FRACTION = 0.4


def should_smooth_arrivals(arrival_ns: Ints) -> bool:
    """Return whether `arrival_ns` looks like a periodic timer with enough jitter to be worth removing."""
    if len(arrival_ns) < MIN_MESSAGE_COUNT:
        return False
    max_jitter_ns = min(MAX_JITTER_NS, MAX_JITTER_PERIODS * estimate_period_ns(arrival_ns))
    return MIN_JITTER_NS < _estimate_jitter_ns(arrival_ns) < max_jitter_ns


def smooth_arrivals(arrival_ns: Ints) -> Ints:
    """Return the estimated time of the timer tick that produced each arrival.

    A lost message leaves an unused tick. Intervals in which the stream is not periodic are not smoothed.
    """
    period_ns, jitter_ns = estimate_period_ns(arrival_ns), _estimate_jitter_ns(arrival_ns)
    if len(arrival_ns) < MIN_MESSAGE_COUNT or period_ns <= 0:
        return arrival_ns
    elapsed_ns = (arrival_ns - arrival_ns[0]).astype(np.float64)
    can_count_ticks = jitter_ns < MAX_COUNTABLE_JITTER_PERIODS * period_ns
    if can_count_ticks:
        max_interval_ns = MAX_COUNTABLE_INTERVAL_PERIODS * period_ns
    else:
        max_interval_ns = MAX_UNCOUNTABLE_INTERVAL_PERIODS * period_ns + UNCOUNTABLE_INTERVAL_MARGIN_STDS * jitter_ns
    runs = np.split(elapsed_ns, np.flatnonzero(np.diff(elapsed_ns) > max_interval_ns) + 1)
    mean_arrival_ns = np.concatenate([_smooth_run(run, period_ns, jitter_ns, can_count_ticks) for run in runs])
    tick_ns: Ints = arrival_ns[0] + np.rint(mean_arrival_ns - MEAN_DELAY_STDS * jitter_ns).astype(np.int64)
    return tick_ns


def _estimate_jitter_ns(arrival_ns: Ints) -> float:
    """Return the standard deviation of one arrival. An interval between two arrivals has twice the variance."""
    return estimate_robust_std(np.diff(arrival_ns)) / 2**0.5


def _smooth_run(times_ns: Floats, period_ns: float, jitter_ns: float, can_count_ticks: bool) -> Floats:
    """Return each message's expected arrival: a line over the tick indexes, plus the moving mean of the residuals."""
    if len(times_ns) < NARROW_RADIUS:
        return times_ns
    ticks = _assign_ticks(times_ns, period_ns) if can_count_ticks else np.arange(len(times_ns), dtype=np.float64)
    centered_ticks = ticks - ticks.mean()
    line_ns = centered_ticks * (centered_ticks @ times_ns / (centered_ticks @ centered_ticks))
    residual_ns = times_ns - line_ns
    radius = WIDE_RADIUS if can_count_ticks else NARROW_RADIUS
    baseline_ns = _compute_moving_mean(residual_ns, radius)
    for _ in range(CLIP_ITERATION_COUNT):
        clipped_ns = np.minimum(residual_ns, baseline_ns + RESIDUAL_CLIP_STDS * jitter_ns)
        baseline_ns = _compute_moving_mean(clipped_ns, radius)
    is_outlier = np.abs(residual_ns - baseline_ns) > OUTLIER_STDS * jitter_ns
    is_aperiodic = _compute_moving_mean(is_outlier.astype(np.float64), NARROW_RADIUS) > MAX_OUTLIER_FRACTION
    is_too_early = baseline_ns - residual_ns > MAX_EARLY_STDS * jitter_ns
    return np.where(is_aperiodic | is_too_early, times_ns, line_ns + baseline_ns)


def _assign_ticks(times_ns: Floats, period_ns: float) -> Floats:
    """Return a strictly increasing tick index for each message, from the phase of its neighbors."""
    coarse_cycles = _remove_phase(times_ns / period_ns, COARSE_PHASE_RADIUS)
    # The first pass counts the cycles in the whole run, which gives a more precise period for the second.
    cycle_count, duration_ns = coarse_cycles[-1] - coarse_cycles[0], max(times_ns[-1] - times_ns[0], 1)
    cycles = _remove_phase(times_ns * cycle_count / duration_ns, NARROW_RADIUS)
    # If two messages get the same tick, the earlier one was late, and moves back by one tick.
    indexes = np.arange(len(times_ns))
    ticks: Floats = np.minimum.accumulate((np.floor(cycles + MAX_EARLY_PERIODS) - indexes)[::-1])[::-1] + indexes
    return ticks


def _remove_phase(cycles: Floats, radius: int) -> Floats:
    """Subtract the local circular mean phase from `cycles` (time in periods), so that ticks fall on integers."""
    phase_rad = np.unwrap(np.angle(_compute_moving_mean(np.exp(2j * np.pi * cycles), radius)))
    aligned_cycles: Floats = cycles - phase_rad / (2 * np.pi)
    return aligned_cycles


def _compute_moving_mean(values: NDArray[np.inexact], radius: int) -> Floats:
    """Return the mean of the values within `radius` indexes of each value. The window is truncated at both ends."""
    cumulative_sums = np.concatenate([[0], np.cumsum(values)])
    centers = np.arange(len(values))
    starts, stops = np.maximum(centers - radius, 0), np.minimum(centers + radius + 1, len(values))
    means: Floats = (cumulative_sums[stops] - cumulative_sums[starts]) / (stops - starts)
    return means
