"""Checks that the state tracks the action. Values are finite, of shape [rows, columns], with rows at `fps`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Floats, Ints
from clapboard.common.names import ACTION, STATE
from clapboard.dataset.column_names import iter_pose_columns
from clapboard.episodes.segmentation.motion import find_runs
from clapboard.quality.checks.findings import Finding, format_list
from clapboard.quality.checks.tables.joint_baseline import JointBaseline
from clapboard.rig.naming import split_words

# A state column tracks an action column only if they correlate this well.
MIN_TRACKING_CORRELATION = 0.8
# Reporting swapped columns needs stronger evidence.
MIN_SWAP_CORRELATION = 0.95
# Two columns whose scales differ by this factor are in different units.
MIN_UNIT_RATIO = 8

# A tracking error is reported if it exceeds this fraction of the joint's range, plus twice its median, for this long.
MIN_ERROR_FRACTION = 0.25
MIN_ERROR_DURATION_S = 0.4

# An object in the hand stops these short of their command, as it stops a gripper.
FINGER_WORDS = frozenset({"index", "middle", "ring", "pinky", "little"})
COPIED_STATE_ADVICE = "Take the action from a command topic, or from the next row's state (`from: next_state`)."

MAX_LAG_S = 0.6
# An episode's lag is unusual if it differs from the median by more than both of these.
LAG_TOLERANCE_S = 0.12
LAG_TOLERANCE_ROWS = 1.5
# The lag is estimated from differences over this interval. The recording loop's jitter is common to the state and the
# action, and in differences of adjacent rows it would bias the lag toward zero.
DIFFERENCE_INTERVAL_S = 0.1


@dataclass(frozen=True)
class TrackingBaseline:
    """The state columns that track an action column, and how closely they do so in a typical episode."""

    state_columns: Ints
    # The action column that each of `state_columns` tracks.
    action_columns: Ints
    # The mean absolute error of each pair, as a fraction of the joint's range.
    median_error: Floats
    median_lag_s: float
    # The median lag of each pair. Joints with a slower motor or sensor than the rest have a larger one.
    pair_lag_rows: Ints


class _ErrorInterval(NamedTuple):
    """Consecutive rows in which one pair of columns has a large tracking error. The longest compares greatest."""

    row_count: int
    first_row: int
    pair_index: int


def match_columns(state_names: Sequence[str], action_names: Sequence[str]) -> list[tuple[int, int]]:
    """Return (state column, action column) pairs with equal names, or else with equal indices.

    Indices are matched only if the widths are equal, and if either both features have a pose or neither has.
    """
    pairs = [(state_names.index(name), column) for column, name in enumerate(action_names) if name in state_names]
    is_same_space = any(iter_pose_columns(state_names)) == any(iter_pose_columns(action_names))
    if not pairs and len(state_names) == len(action_names) and is_same_space:
        return [(column, column) for column in range(len(state_names))]
    return pairs


def estimate_tracking_baseline(
    state_baseline: JointBaseline, action_baseline: JointBaseline, episodes: Sequence[tuple[Floats, Floats]], fps: float
) -> tuple[TrackingBaseline | None, list[Finding]]:
    """Estimate the baseline from the (state, action) values of sample `episodes`, and report defects common to them.

    The baseline is None if no column is tracked, as with an action of velocities or poses. That is not a defect.
    """
    pairs, findings = _select_tracked_pairs(state_baseline, action_baseline, episodes)
    if not pairs:
        return None, findings
    state_columns, action_columns = np.array(pairs).T
    scale = state_baseline.scale[state_columns]
    normalized = [(state[:, state_columns] / scale, action[:, action_columns] / scale) for state, action in episodes]
    if all(np.array_equal(state, action) for state, action in normalized):
        message = "The action is a copy of the state, so a policy would learn not to move."
        findings.append(Finding("action_timing", "warning", message, ACTION, cause_advice=COPIED_STATE_ADVICE))
    lag_s = float(np.median([_estimate_lag_rows(state, action, fps) for state, action in normalized])) / fps
    if lag_s < 0:
        message = f"The state moves {-1000 * lag_s:.0f} ms before the action that should cause it."
        findings.append(Finding("action_timing", "warning", message, ACTION))
    median_error = np.median([np.abs(state - action).mean(axis=0) for state, action in normalized], axis=0)
    pair_lags = np.median([_estimate_column_lags(state, action, fps) for state, action in normalized], axis=0)
    return TrackingBaseline(state_columns, action_columns, median_error, lag_s, pair_lags.astype(np.int64)), findings


def _select_tracked_pairs(
    state_baseline: JointBaseline, action_baseline: JointBaseline, episodes: Sequence[tuple[Floats, Floats]]
) -> tuple[list[tuple[int, int]], list[Finding]]:
    """Return the matching columns that correlate and share a unit, and findings for swapped or rescaled columns."""
    candidates = [
        (state_column, action_column)
        for state_column, action_column in match_columns(state_baseline.names, action_baseline.names)
        if not (state_baseline.is_rate[state_column] or action_baseline.is_rate[action_column])
    ]
    if not candidates or not episodes:
        return [], []
    correlation = np.median([correlate_columns(state, action) for state, action in episodes], axis=0)
    pairs, swapped, rescaled = [], [], []
    for state_column, action_column in candidates:
        action_name = action_baseline.names[action_column]
        if correlation[state_column, action_column] < MIN_TRACKING_CORRELATION:
            best_column = int(correlation[:, action_column].argmax())
            if correlation[best_column, action_column] > MIN_SWAP_CORRELATION:
                swapped.append(f"{action_name} correlates with the state's {state_baseline.names[best_column]}")
        elif not state_baseline.is_binary[state_column] and not action_baseline.is_binary[action_column]:
            scale_ratio = action_baseline.scale[action_column] / state_baseline.scale[state_column]
            if 1 / MIN_UNIT_RATIO < scale_ratio < MIN_UNIT_RATIO:
                pairs.append((state_column, action_column))
            else:
                rescaled.append(f"{action_name} ({scale_ratio:.3g} times)")
    findings = []
    # A reordering always affects at least two columns.
    if len(swapped) > 1:
        message = f"The action's columns seem to be in another order: {format_list(swapped)}."
        findings.append(Finding("joint_order", "warning", message, ACTION))
    if rescaled:
        message = f"The action correlates with the state, but has another scale: {format_list(rescaled)}."
        findings.append(Finding("mixed_units", "warning", message, ACTION))
    return pairs, findings


def check_tracking(
    state: Floats, action: Floats, state_baseline: JointBaseline, tracking: TrackingBaseline, fps: float
) -> Iterator[Finding]:
    """Yield the longest interval in which `state` is far from `action`, or else a lag that differs from `tracking`."""
    scale = state_baseline.scale[tracking.state_columns]
    measured, commanded = state[:, tracking.state_columns] / scale, action[:, tracking.action_columns] / scale
    lag_rows = _estimate_lag_rows(measured, commanded, fps)
    errors = np.minimum(
        _compute_errors(measured, commanded, np.full(len(scale), lag_rows)),
        _compute_errors(measured, commanded, tracking.pair_lag_rows),
    )
    is_finger = np.array([not FINGER_WORDS.isdisjoint(split_words(name)) for name in state_baseline.names])
    is_large_error = (errors > MIN_ERROR_FRACTION + 2 * tracking.median_error) & ~is_finger[tracking.state_columns]
    intervals = [
        _ErrorInterval(last + 1 - first, first, pair_index)
        for pair_index in np.flatnonzero(is_large_error.any(axis=0)).tolist()
        for first, last in find_runs(is_large_error[:, pair_index]).tolist()
        if last + 1 - first >= MIN_ERROR_DURATION_S * fps
    ]
    if intervals:
        longest, pair_indices = max(intervals), sorted({interval.pair_index for interval in intervals})
        names = tuple(state_baseline.names[tracking.state_columns[index]] for index in pair_indices)
        max_error = (errors * scale)[:, pair_indices].max()
        message = f"The state differs from the action by up to {max_error:.3g}: {format_list(names)}."
        start_s, end_s = longest.first_row / fps, (longest.first_row + longest.row_count) / fps
        yield Finding("not_following", "warning", message, STATE, start_s, end_s, joints=names)
        return
    lag_s = lag_rows / fps
    is_lag_measurable = np.ptp(commanded, axis=0).max() > MIN_ERROR_FRACTION
    if is_lag_measurable and abs(lag_s - tracking.median_lag_s) > max(LAG_TOLERANCE_S, LAG_TOLERANCE_ROWS / fps):
        message = (
            f"The state lags the action by {1000 * lag_s:.0f} ms; the median is {1000 * tracking.median_lag_s:.0f}."
        )
        yield Finding("action_timing", "warning", message, ACTION)


def correlate_columns(first: Floats, second: Floats) -> Floats:
    """Return the correlation of each column of `first` with each column of `second`. A constant column gives 0."""
    return np.asarray(_standardize_columns(first).T @ _standardize_columns(second))


def _compute_errors(state: Floats, action: Floats, lag_rows: Ints) -> Floats:
    """Return the distance of each value of `state` from its action, which is `lag_rows` earlier in each column."""
    action_rows = np.clip(np.arange(len(state))[:, None] - lag_rows, 0, len(state) - 1)
    return np.asarray(np.abs(state - np.take_along_axis(action, action_rows, axis=0)))


def _standardize_columns(values: Floats) -> Floats:
    """Scale each column to zero mean and unit length, so that dot products of columns are correlations."""
    centered = values - values.mean(axis=0)
    return np.asarray(centered / (np.linalg.norm(centered, axis=0) + 1e-12))


def _remove_lag(state: Floats, action: Floats, lag_rows: int) -> tuple[Floats, Floats]:
    """Return the overlapping rows of `state` and `action`, pairing each action with the state `lag_rows` later."""
    if lag_rows >= 0:
        return state[lag_rows:], action[: len(action) - lag_rows]
    return state[:lag_rows], action[-lag_rows:]


def _estimate_lag_rows(state: Floats, action: Floats, fps: float) -> int:
    """Return the lag of `state` behind `action` that maximizes the cross-correlation of their differences."""
    candidates, correlation = _cross_correlate_steps(state, action, fps)
    return int(candidates[correlation.sum(axis=1).argmax()])


def _estimate_column_lags(state: Floats, action: Floats, fps: float) -> Ints:
    """Return the lag in rows of each column of `state` behind the same column of `action`."""
    candidates, correlation = _cross_correlate_steps(state, action, fps)
    return np.asarray(candidates[correlation.argmax(axis=0)])


def _cross_correlate_steps(state: Floats, action: Floats, fps: float) -> tuple[Ints, Floats]:
    """Return the candidate lags in rows, and the [lag, column] cross-correlation of the two arrays' differences."""
    max_lag_rows = min(round(MAX_LAG_S * fps), len(state) // 3)
    interval = max(min(round(DIFFERENCE_INTERVAL_S * fps), max_lag_rows), 1)
    state_steps, action_steps = state[interval:] - state[:-interval], action[interval:] - action[:-interval]
    # Sorted so that a tie goes to the smallest lag.
    candidates = sorted(range(-max_lag_rows, max_lag_rows + 1), key=abs)
    correlation = [np.einsum("ij,ij->j", *_remove_lag(state_steps, action_steps, lag_rows)) for lag_rows in candidates]
    return np.array(candidates), np.array(correlation)
