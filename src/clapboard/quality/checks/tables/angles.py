"""Recognizes angles that wrap, and makes them continuous, so that crossing the seam does not look like a defect."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Floats
from clapboard.timeline.values.angles import detect_row_wrap_periods, unwrap_columns

# An angle that wraps covers at most two turns, which C's fmod gives.
MAX_RANGE_TURNS = 2.1


class AngleWrap(NamedTuple):
    """Per column: the period with which it wraps or 0, and its circular mean over a set of episodes."""

    period: Floats
    center: Floats

    def unwrap_angles(self, values: Floats) -> Floats:
        """Return `values` [rows, columns] with each wrapping column continuous, and on the turn nearest `center`.

        That includes columns which cross their seam in `values` only.
        """
        periods = np.maximum(self.period, detect_row_wrap_periods(values))
        if not periods.any():
            return values
        unwrapped = unwrap_columns(values, periods)
        turn_counts = np.round((unwrapped.mean(axis=0) - self.center) / np.where(periods > 0, periods, np.inf))
        return np.asarray(unwrapped - turn_counts * periods)


def estimate_angle_wrap(episodes: Sequence[Floats]) -> AngleWrap:
    """Estimate how the columns wrap from one or more `episodes` of finite values [rows, columns]."""
    periods = np.max([detect_row_wrap_periods(values) for values in episodes], axis=0)
    rows = np.concatenate(episodes)
    # One episode's step of 2π degrees is not a seam if the column goes on for many such turns.
    periods[np.ptp(rows, axis=0) > MAX_RANGE_TURNS * periods] = 0
    centers = np.median(rows, axis=0)
    for column in np.flatnonzero(periods):
        turns = np.angle(np.exp(2j * np.pi * rows[:, column] / periods[column]).mean()) / (2 * np.pi)
        # Both usual seams, 0 and half a turn, are inside this interval, so a state and its action get the same turn.
        centers[column] = ((turns + 0.25) % 1 - 0.25) * periods[column]
    return AngleWrap(periods, centers)
