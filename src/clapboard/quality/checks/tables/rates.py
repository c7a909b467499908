"""Recognizes action columns that command velocities or per-row deltas, whatever they are named."""

from collections.abc import Sequence

import numpy as np

from clapboard.common.arrays import Bools, Floats
from clapboard.quality.checks.tables.joint_baseline import JointBaseline
from clapboard.quality.checks.tables.tracking import MIN_TRACKING_CORRELATION, correlate_columns, match_columns

# The state's velocity is its change over this many following rows, which allows for the controller's lag.
VELOCITY_INTERVAL_ROWS = 3
MIN_VELOCITY_CORRELATION = 0.6
# On a circle, the velocity along one axis correlates as well with the position along the other.
CORRELATION_MARGIN = 0.05
# A joystick or a twist command returns to exactly zero for at least this fraction of the rows.
MIN_ZERO_ROW_FRACTION = 0.1


def detect_rate_actions(
    state_baseline: JointBaseline, action_baseline: JointBaseline, episodes: Sequence[tuple[Floats, Floats]]
) -> Bools:
    """Return whether each action column is a rate, from the unwrapped (state, action) values of sample `episodes`.

    A column that its state column tracks is not. Another is if it correlates with a velocity of the state or rests at
    zero, or if half of the untracked columns do: an axis that the operator rarely uses gives no evidence.
    """
    position_correlation = np.median([correlate_columns(state, action) for state, action in episodes], axis=0)
    interval = VELOCITY_INTERVAL_ROWS
    velocity_correlation = np.median(
        [correlate_columns(state[interval:] - state[:-interval], action[:-interval]) for state, action in episodes],
        axis=0,
    )
    is_candidate = ~action_baseline.is_binary
    for state_column, action_column in match_columns(state_baseline.names, action_baseline.names):
        is_candidate[action_column] &= position_correlation[state_column, action_column] < MIN_TRACKING_CORRELATION
    min_correlation = np.maximum(MIN_VELOCITY_CORRELATION, position_correlation.max(axis=0) - CORRELATION_MARGIN)
    is_back_at_zero = [np.logical_or.accumulate(action != 0) & (action == 0) for _, action in episodes]
    rests_at_zero = np.concatenate(is_back_at_zero).mean(axis=0) > MIN_ZERO_ROW_FRACTION
    is_rate: Bools = is_candidate & ((np.abs(velocity_correlation).max(axis=0) > min_correlation) | rests_at_zero)
    return is_candidate if is_rate.any() and 2 * is_rate.sum() >= is_candidate.sum() else is_rate
