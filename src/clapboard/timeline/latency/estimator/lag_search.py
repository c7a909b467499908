"""Score every lag in each short window of a video, against a null distribution from other times of the same joints.

Within a window, the flow of a point is nearly a linear function of a few joint velocities. How well such a function
fits by chance depends on the footage and the motion, so it is measured, with joint windows from the wrong times.
"""

from dataclasses import dataclass

import numpy as np

from clapboard.common.arrays import Floats, Floats32
from clapboard.timeline.latency.estimator.sampling import build_sampler
from clapboard.timeline.latency.joint_trajectory import JointTrajectory

LAG_STEP_S = 0.025
MAX_LAG_S = 0.55
SAMPLE_PERIOD_S = 0.07
WINDOW_S = 2.5
MIN_WINDOW_SAMPLE_COUNT = 20
# Each sample is in this many windows.
WINDOW_OVERLAP = 2
# Each sample has this fraction of the previous one subtracted. Slow motion is alike in all episodes of a task.
PREWHITENING_COEFFICIENT = 0.4
# A track counts in a window if this fraction of it was observed, with at least this RMS flow per frame.
MIN_OBSERVED_FRACTION = 0.6
MIN_FLOW_PX = 0.05
# Each signal is fitted with this many joints, and a window's score is the mean over this many best-fitting signals.
SELECTED_JOINT_COUNT = 3
BEST_SIGNAL_COUNT = 10
RIDGE_PENALTY = 0.01
NULL_WINDOW_COUNT = 100
MIN_NULL_SHIFT_S = 0.3
MIN_NULL_DEVIATION = 0.03
# One window contributes at most this many standard deviations, so that one coincidence cannot decide the result.
MAX_WINDOW_SCORE = 6.0
# The excess only breaks ties, so that a strong peak has no plateau.
EXCESS_SCORE_WEIGHT = 0.02
# Episodes of one task resemble each other at every lag, so this fraction of the median score is subtracted.
MEDIAN_SCORE_WEIGHT = 0.5

# A fit is close if, in windows of this many samples, this many best signals have at most this unexplained fraction.
CLOSE_FIT_SAMPLE_PERIOD_S = 0.1
CLOSE_FIT_SAMPLE_COUNT = 60
CLOSE_FIT_SIGNAL_COUNT = 4
MAX_CLOSE_FIT_UNEXPLAINED_FRACTION = 0.1


@dataclass(frozen=True)
class LagSearch:
    """The scores of the windows in which the image moves."""

    lags_s: Floats
    # The center of each window.
    times_s: Floats
    # [windows, lags]: standard deviations above the mean of the null distribution.
    window_scores: Floats

    def compute_total_scores(self) -> Floats:
        """Return the score of each lag over all windows."""
        # The extra windows discount a short video, whose null distribution rests on few independent samples.
        divisor = np.sqrt(WINDOW_OVERLAP * (len(self.times_s) + 2))
        excess = np.maximum(self.window_scores - MAX_WINDOW_SCORE, 0)
        scores = (self.window_scores - (1 - EXCESS_SCORE_WEIGHT) * excess).sum(axis=0) / divisor
        return np.asarray(scores - MEDIAN_SCORE_WEIGHT * np.median(scores))


def search_lags(flow: Floats32, frame_times_s: Floats, trajectory: JointTrajectory, min_lag_s: float) -> LagSearch:
    """Score the multiples of LAG_STEP_S from `min_lag_s` to MAX_LAG_S. `flow` is from `FlowExtractor.get_flow`."""
    lags_s = LAG_STEP_S * np.arange(round(min_lag_s / LAG_STEP_S), round(MAX_LAG_S / LAG_STEP_S) + 1)
    sampler = build_sampler(frame_times_s, SAMPLE_PERIOD_S)
    times_s = sampler.times_s
    if len(times_s) < MIN_WINDOW_SAMPLE_COUNT or not trajectory.joint_count:
        return LagSearch(lags_s, np.zeros(0), np.zeros((0, len(lags_s))))
    length = min(max(round(WINDOW_S / float(np.median(np.diff(times_s)))), MIN_WINDOW_SAMPLE_COUNT) + 1, len(times_s))
    last_start = len(times_s) - length
    starts = np.linspace(0, last_start, round(last_start * WINDOW_OVERLAP / length) + 1).round().astype(int)
    sampled_flow, velocities = sampler.sample_steps(flow), sampler.sample_joint_velocities(trajectory, lags_s)
    velocities /= np.sqrt(np.square(velocities).mean(axis=(0, 1))) + 1e-12

    null_starts = np.linspace(0, last_start, NULL_WINDOW_COUNT).round().astype(int)
    # The golden ratio spreads the lags evenly, whatever their number.
    null_lag_indexes = (np.arange(NULL_WINDOW_COUNT) * 0.618 % 1 * len(lags_s)).astype(int)
    null_windows = _normalize_columns(velocities[null_lag_indexes[:, None], null_starts[:, None] + np.arange(length)])
    null_times_s = times_s[null_starts] - lags_s[null_lag_indexes]

    window_times_s, window_scores = [], []
    for start in starts.tolist():
        rows = slice(start, start + length)
        if len(signals := _extract_signals(sampled_flow[:, rows])):
            is_null = np.abs(null_times_s - times_s[start]) > MIN_NULL_SHIFT_S
            joint_windows = np.concatenate([_normalize_columns(velocities[:, rows]), null_windows[is_null]])
            # Each signal is standardized first, because a smooth one fits any joints better than a rough one.
            signal_scores = _standardize_scores(_score_fits(signals, joint_windows), len(lags_s))
            scores = np.sort(signal_scores, axis=1)[:, -BEST_SIGNAL_COUNT:].mean(axis=1)
            window_scores.append(_standardize_scores(scores, len(lags_s))[: len(lags_s)])
            window_times_s.append(times_s[rows].mean())
    return LagSearch(lags_s, np.array(window_times_s), np.array(window_scores, float).reshape(-1, len(lags_s)))


def score_close_fits(
    flow: Floats32, frame_times_s: Floats, trajectory: JointTrajectory, lags_s: Floats
) -> Floats | None:
    """Return -ln(unexplained fraction) of the best signals at each of `lags_s`, or None if no lag fits them closely.

    Motion as smooth as a few sine waves fits any short window at any time, so `search_lags` cannot detect it.
    """
    sampler = build_sampler(frame_times_s, CLOSE_FIT_SAMPLE_PERIOD_S)
    sample_count = len(sampler.times_s)
    if sample_count < CLOSE_FIT_SAMPLE_COUNT or not trajectory.joint_count:
        return None
    sampled_flow, velocities = sampler.sample_steps(flow), sampler.sample_joint_velocities(trajectory, lags_s)
    velocities /= np.sqrt(np.square(velocities).mean(axis=(0, 1))) + 1e-12
    window_count = round(WINDOW_OVERLAP * sample_count / CLOSE_FIT_SAMPLE_COUNT) - 1
    scores = np.zeros(len(lags_s))
    for start in np.linspace(0, sample_count - CLOSE_FIT_SAMPLE_COUNT, window_count).astype(int).tolist():
        rows = slice(start, start + CLOSE_FIT_SAMPLE_COUNT)
        if len(signals := _extract_signals(sampled_flow[:, rows])):
            signal_scores = _score_fits(signals, _normalize_columns(velocities[:, rows]))
            scores += np.sort(signal_scores, axis=1)[:, -CLOSE_FIT_SIGNAL_COUNT:].mean(axis=1) / window_count
    return scores if scores.max() > -np.log(MAX_CLOSE_FIT_UNEXPLAINED_FRACTION) else None


def _standardize_scores(scores: Floats32, lag_count: int) -> Floats32:
    """Return `scores` relative to the mean and standard deviation of its null rows, which follow `lag_count` others."""
    null_scores = scores[lag_count:]
    return np.asarray((scores - null_scores.mean(axis=0)) / (null_scores.std(axis=0) + MIN_NULL_DEVIATION))


def _whiten_columns(windows: Floats) -> Floats32:
    """Prewhiten and center the columns of `windows`, [windows, samples, columns]. Missing samples become 0."""
    whitened = windows[:, 1:] - PREWHITENING_COEFFICIENT * windows[:, :-1]
    return np.asarray(np.nan_to_num(whitened - np.nanmean(whitened, axis=1, keepdims=True)), np.float32)


def _normalize_columns(windows: Floats) -> Floats32:
    """Like `_whiten_columns`, with each column scaled to unit norm unless it is nearly constant."""
    whitened = _whiten_columns(windows)
    return np.asarray(whitened / np.sqrt(np.square(whitened).sum(axis=1, keepdims=True) + 1e-3))


def _extract_signals(flow: Floats) -> Floats32:
    """Return [signals, samples - 1]: the whitened flow of each moving track along its two principal axes."""
    flow = flow[np.isfinite(flow[..., 0]).mean(axis=1) >= MIN_OBSERVED_FRACTION]
    flow = flow[np.nanmean(np.square(flow).sum(axis=2), axis=1) > MIN_FLOW_PX**2]
    components = np.linalg.svd(_whiten_columns(flow), full_matrices=False)[0]
    return np.asarray(components.swapaxes(1, 2).reshape(-1, flow.shape[1] - 1))


def _score_fits(signals: Floats32, joint_windows: Floats32) -> Floats32:
    """Return -ln(unexplained fraction) as [windows, signals], by greedy forward selection among the joints.

    `signals` is [signals, samples] and `joint_windows` is [windows, samples, joints]. Both have unit norm over samples.
    """
    gram = joint_windows.swapaxes(1, 2) @ joint_windows
    # These two are [windows, signals, joints], for the part of each joint that the selected ones do not explain.
    correlations = signals @ joint_windows
    energies = np.broadcast_to(np.einsum("wjj->wj", gram)[:, None] + RIDGE_PENALTY, correlations.shape)
    window_indexes, signal_indexes = np.indices(correlations.shape[:2], sparse=True)
    unexplained = np.ones(correlations.shape[:2], np.float32)
    cholesky_columns: list[Floats32] = []
    for _ in range(SELECTED_JOINT_COUNT):
        joint_indexes = (np.square(correlations) / energies).argmax(axis=2)
        selection = (window_indexes, signal_indexes, joint_indexes, None)
        column = gram[window_indexes, joint_indexes]
        for previous_column in cholesky_columns:
            column -= previous_column * previous_column[selection]
        norms = np.sqrt(energies[selection])
        column /= norms
        coefficients = correlations[selection] / norms
        unexplained -= np.square(coefficients[..., 0])
        correlations -= column * coefficients
        energies = np.maximum(energies - np.square(column), 1e-4)
        cholesky_columns.append(column)
    return np.asarray(-np.log(unexplained.clip(min=1e-4)))
