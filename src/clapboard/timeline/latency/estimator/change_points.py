"""Find where a camera's lag changes during a recording, from the scores of its windows."""

from itertools import pairwise

import numpy as np

from clapboard.common.arrays import Floats, Ints
from clapboard.timeline.latency.estimator.lag_search import WINDOW_S, LagSearch
from clapboard.timeline.latency.joint_trajectory import estimate_period_s

# A window costs its score's shortfall from its best lag, up to this limit, and each change of lag costs the penalty.
MAX_WINDOW_COST = 3.0
CHANGE_PENALTY = 2.5
# A frame interval marks a change if it deviates from the period by that change, within this fraction of it.
MAX_INTERVAL_MISMATCH_FRACTION = 0.6
MIN_PAUSE_S = 0.3
# Joints that report later than others, such as fingers, imitate a change while only they move. A change therefore needs
# displaced timestamps, a pause as between takes, or this much motion on both sides.
MIN_TAKE_PAUSE_S = 1.0
MIN_SEGMENT_S = 10.0


def find_lag_path(window_scores: Floats) -> Ints:
    """Return the piecewise constant lag index of least cost for each row of `window_scores`, by Viterbi decoding."""
    if not len(window_scores):
        return np.zeros(0, np.int64)
    totals = np.minimum(window_scores.max(axis=1, keepdims=True) - window_scores, MAX_WINDOW_COST)
    for previous, current in pairwise(totals):
        current += np.minimum(previous, previous.min() + CHANGE_PENALTY)
    path = totals.argmin(axis=1)
    for index in reversed(range(len(path) - 1)):
        if totals[index, path[index + 1]] <= totals[index].min() + CHANGE_PENALTY:
            path[index] = path[index + 1]
    return np.asarray(path)


def find_change_times(search: LagSearch, frame_times_s: Floats, moving_times_s: Floats) -> list[float]:
    """Return the sorted times at which the lag of `search` may change.

    `moving_times_s` are those of `frame_times_s` at which the joints move.
    """
    changes_s = np.diff(search.lags_s[find_lag_path(search.window_scores)]).tolist()
    is_supported = dict(
        _locate_change(frame_times_s, moving_times_s, search.times_s[index : index + 2], change_s)
        for index, change_s in enumerate(changes_s)
        if change_s
    )
    min_frame_count = MIN_SEGMENT_S / estimate_period_s(moving_times_s)
    times_s: list[float] = []
    for time_s, end_s in pairwise([*sorted(is_supported), np.inf]):
        bounds = np.searchsorted(moving_times_s, [times_s[-1] if times_s else -np.inf, time_s, end_s])
        if is_supported[time_s] or np.diff(bounds).min() >= min_frame_count:
            times_s.append(time_s)
    return times_s


def _locate_change(
    frame_times_s: Floats, moving_times_s: Floats, window_times_s: Floats, change_s: float
) -> tuple[float, bool]:
    """Return the time from which a lag that has changed by `change_s` applies, and whether the timestamps support it.

    `window_times_s` has the centers of the windows before and after the change. The change displaces the timestamps,
    so it is at the frame whose interval shows that. Otherwise it is in the longest pause, or between the windows.
    """
    start_s, end_s = window_times_s[0] - WINDOW_S, window_times_s[1] + WINDOW_S
    times_s = frame_times_s[(frame_times_s > start_s) & (frame_times_s < end_s)]
    period_s = np.median(np.diff(times_s))
    # After a decrease by more than the period, two runs of frames interleave, and the first short interval counts.
    mismatches_s = np.abs(np.diff(times_s) - max(period_s + change_s, 0))
    if mismatches_s.min() < MAX_INTERVAL_MISMATCH_FRACTION * min(abs(change_s), period_s if change_s < 0 else np.inf):
        return float(times_s[mismatches_s.round(3).argmin() + 1]), True
    times_s = moving_times_s[(moving_times_s > start_s) & (moving_times_s < end_s)]
    index = int(np.diff(times_s).argmax())
    pause_s = float(times_s[index + 1] - times_s[index])
    bounds_s = times_s[index : index + 2] if pause_s > MIN_PAUSE_S else window_times_s
    return float(bounds_s.mean()), pause_s > MIN_TAKE_PAUSE_S
