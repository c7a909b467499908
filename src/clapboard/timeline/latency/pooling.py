"""Combine the lag estimates of several recordings of one camera."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from clapboard.timeline.latency.result import MIN_FOUND_SCORE, LagEstimate, SearchScore

# Two lags belong to one pool if they differ by at most this many combined standard errors, plus the margin.
AGREEMENT_SIGMAS = 3
AGREEMENT_MARGIN_MS = 15
# A weak lag is confirmed by independent evidence for a lag within this distance.
CONFIRMATION_DISTANCE_MS = 40
# Latencies are stored to 0.1 ms, so no standard error is smaller.
MIN_STANDARD_ERROR_MS = 0.1


@dataclass(frozen=True)
class PooledLag:
    """The random-effects mean of several recordings' lags."""

    lag_ms: float
    standard_error_ms: float
    # The standard deviation of the true lag between recordings.
    scatter_ms: float
    recording_count: int
    # The smallest of the recordings' values: one recording that rules out the leader does so for all that agree.
    leader_offset_ms: float
    # The mean of the recordings' values.
    backlash_ms: float

    def predict_lag(self, estimate: LagEstimate) -> tuple[float, float]:
        """Return one recording's posterior lag and standard error in ms, given its own `estimate`."""
        prior_variance = self.scatter_ms**2 + self.standard_error_ms**2
        if not estimate.is_poolable:
            return self.lag_ms, prior_variance**0.5
        variance = max(estimate.standard_error_ms, MIN_STANDARD_ERROR_MS) ** 2
        weight = self.scatter_ms**2 / (self.scatter_ms**2 + variance)
        error_ms = (weight * variance + ((1 - weight) * self.standard_error_ms) ** 2) ** 0.5
        return self.lag_ms + weight * (estimate.lag_ms - self.lag_ms), error_ms


def pool_lags(estimates: Sequence[LagEstimate]) -> PooledLag:
    """Return the DerSimonian-Laird mean of the lags of the non-empty `estimates`."""
    lags_ms = np.array([estimate.lag_ms for estimate in estimates])
    variances = np.array([max(estimate.standard_error_ms, MIN_STANDARD_ERROR_MS) for estimate in estimates]) ** 2
    count, weights = len(estimates), 1 / variances
    chi_square = weights @ np.square(lags_ms - np.average(lags_ms, weights=weights))
    scatter_variance = max(chi_square - (count - 1), 0) / (weights.sum() - weights @ weights / weights.sum() + 1e-9)
    weights = 1 / (variances + scatter_variance)
    return PooledLag(
        lag_ms=float(np.average(lags_ms, weights=weights)),
        standard_error_ms=float(weights.sum() ** -0.5),
        scatter_ms=float(scatter_variance**0.5),
        recording_count=count,
        leader_offset_ms=min(estimate.leader_offset_ms for estimate in estimates),
        backlash_ms=float(np.mean([estimate.backlash_ms for estimate in estimates])),
    )


def are_lags_consistent(first: LagEstimate, second: LagEstimate) -> bool:
    """Return whether two lags can come from one camera with unchanged settings."""
    error_ms = (first.standard_error_ms**2 + second.standard_error_ms**2) ** 0.5
    return bool(abs(first.lag_ms - second.lag_ms) <= AGREEMENT_SIGMAS * error_ms + AGREEMENT_MARGIN_MS)


def sum_search_curves(estimates: Sequence[LagEstimate]) -> tuple[SearchScore, ...]:
    """Return the search curve of all windows of `estimates` together.

    Each curve's median is removed. Episodes of one task resemble each other at every lag, and that would add up too.
    """
    estimates = [estimate for estimate in estimates if estimate.search_curve]
    if not estimates:
        return ()
    lags_ms = np.array(estimates[0].search_curve)[:, 0]
    total_scores = np.zeros(len(lags_ms))
    for estimate in estimates:
        curve_lags_ms, scores = np.transpose(estimate.search_curve)
        total_scores += estimate.window_count**0.5 * np.interp(lags_ms, curve_lags_ms, scores - np.median(scores), 0, 0)
    total_scores /= sum(estimate.window_count for estimate in estimates) ** 0.5
    return tuple(map(SearchScore._make, np.column_stack([lags_ms, total_scores]).round(2).tolist()))


def find_supported_lags_ms(estimates: Sequence[LagEstimate]) -> list[float]:
    """Return the lags that `estimates` establish, each alone or all together."""
    lags_ms = [estimate.lag_ms for estimate in estimates if estimate.is_poolable]
    peak = max(sum_search_curves(estimates), key=lambda point: point.score, default=None)
    return [*lags_ms, peak.lag_ms] if peak and peak.score >= MIN_FOUND_SCORE else lags_ms


def confirm_weak_lag(estimate: LagEstimate, supported_lags_ms: Sequence[float]) -> LagEstimate:
    """Return `estimate`, with the status "found" if it is "weak" and near one of `supported_lags_ms`."""
    is_near = any(abs(estimate.lag_ms - lag_ms) <= CONFIRMATION_DISTANCE_MS for lag_ms in supported_lags_ms)
    return replace(estimate, status="found") if estimate.status == "weak" and is_near else estimate


def pool_estimates(estimates: Sequence[LagEstimate]) -> LagEstimate:
    """Return one estimate for the non-empty `estimates`, which must be relative to the same kind of timestamps.

    Its lag is the mean of those that agree with their median. If none is usable, it is the best-scoring of `estimates`.
    """
    supported_lags_ms = find_supported_lags_ms(estimates)
    usable = [lag for estimate in estimates if (lag := confirm_weak_lag(estimate, supported_lags_ms)).is_poolable]
    if not usable:
        return max(estimates, key=lambda estimate: estimate.score)
    median = sorted(usable, key=lambda estimate: estimate.lag_ms)[len(usable) // 2]
    pooled = pool_lags([estimate for estimate in usable if are_lags_consistent(estimate, median)])
    return replace(
        median,
        lag_ms=round(pooled.lag_ms, 2),
        standard_error_ms=round(pooled.standard_error_ms, 2),
        leader_offset_ms=pooled.leader_offset_ms,
        frame_count=sum(estimate.frame_count for estimate in estimates),
        search_curve=sum_search_curves(estimates),
        window_count=sum(estimate.window_count for estimate in estimates),
        changes=(),
    )
