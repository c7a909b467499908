"""Estimates a sensor's resolution and update interval, which make smooth motion look like steps."""

import numpy as np

from clapboard.common.arrays import Floats

# A change of one encoder count takes one row, or two if the rows were interpolated.
MAX_COUNT_TRANSITION_ROWS = 2
# A larger change than this fraction of the feature's magnitude is not one encoder count.
MAX_RESOLUTION_FRACTION = 0.01
# A column has an update interval only if it changes this many times, and at least every so many rows.
MIN_UPDATE_COUNT = 6
MAX_UPDATE_INTERVAL_ROWS = 15


def estimate_resolution(values: Floats) -> Floats:
    """Return the size of one encoder count in each column of `values` [rows, columns], or 0 if none is visible.

    It is the smallest immediate change from one value at which the column rests to another.
    """
    resolution, is_repeated = np.zeros(values.shape[1]), values[1:] == values[:-1]
    max_resolution = MAX_RESOLUTION_FRACTION * np.median(np.abs(values), axis=0).max()
    for column in np.flatnonzero(is_repeated.any(axis=0)):
        rest_rows = np.flatnonzero(is_repeated[:, column])
        changes = np.abs(np.diff(values[rest_rows, column]))[np.diff(rest_rows) <= MAX_COUNT_TRANSITION_ROWS + 1]
        if len(counts := changes[(changes > 0) & (changes <= max_resolution)]):
            resolution[column] = counts.min()
    return resolution


def estimate_update_interval(values: Floats) -> int:
    """Return the number of rows for which one column's `values` repeat each reading: 1 unless its sensor is slower."""
    intervals = np.diff(np.flatnonzero(np.diff(values)))
    intervals = intervals[intervals <= MAX_UPDATE_INTERVAL_ROWS]
    return int(np.ceil(np.median(intervals))) if len(intervals) >= MIN_UPDATE_COUNT else 1
