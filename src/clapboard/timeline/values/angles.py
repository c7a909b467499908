"""Detect angles that wrap, and interpolate angles and quaternions along the shorter arc."""

import math
import re
from collections.abc import Sequence

import numpy as np

from clapboard.common.arrays import NS_PER_MS, Floats, Ints

# In the message's units: one turn in radians, the two turns of a joint that is reported within ±2π, one turn in
# degrees, and one turn of a 12-bit encoder.
WRAP_PERIODS = (math.tau, 2 * math.tau, 360.0, 4096.0)
# The next two are fractions of the period. The tolerance allows for noise and for a rounded π.
SEAM_TOLERANCE = 0.02
MAX_STEP_ACROSS_SEAM = 0.25
# An angle crosses its seam no faster than this multiple of its speed in the adjacent intervals.
MAX_STEP_RATIO = 3
# Of the steps over half a period, at least this fraction must cross the seam. Resets and dropouts cause the others.
MIN_CROSSING_FRACTION = 0.25
# Between waypoints that are further apart in time, a joint can really travel most of a turn.
MAX_SEAM_WAYPOINT_INTERVAL_NS = 500 * NS_PER_MS
# Four plain numbers are a quaternion only if their norm is always this close to 1.
MAX_QUATERNION_NORM_ERROR = 0.01
# Smaller angles between quaternions are raised to this value, which avoids a division by zero in slerp.
MIN_SLERP_ANGLE_RAD = 1e-6

_W_COMPONENT_PATTERN = re.compile(r"w(?=$|\.\w+$)")


def detect_wrap_periods(values: Floats, value_ranges: Floats, unit_factors: Floats) -> Floats | None:
    """Return the period of each column of the [sample, column] `values`, with 0 for one that never crosses a seam.

    Returns None if none does. `value_ranges` has each column's maximum minus its minimum, or infinity to skip the
    column. `unit_factors` has the size of the message's unit in each column.
    """
    periods = np.zeros(len(value_ranges))
    candidates, ranges = np.outer(unit_factors, WRAP_PERIODS), value_ranges[:, None]
    can_cross = (ranges > (1 - MAX_STEP_ACROSS_SEAM) * candidates) & (ranges <= (2 + SEAM_TOLERANCE) * candidates)
    for column, index in np.argwhere(can_cross):
        # Whole numbers, such as those of a counter or a mode, are not radians.
        if WRAP_PERIODS[index] % 1 and not (values[:, column] / unit_factors[column] % 1).any():
            continue
        if not periods[column] and _has_seam_crossings(values[:, column] / candidates[column, index]):
            periods[column] = candidates[column, index]
    return periods if periods.any() else None


def detect_row_wrap_periods(rows: Floats) -> Floats:
    """Return the period of each column of a dataset's [row, column] `rows`, or 0. Their units are unknown."""
    periods = detect_wrap_periods(rows, np.ptp(rows, axis=0), np.ones(rows.shape[1]))
    return np.zeros(rows.shape[1]) if periods is None else periods


def exclude_traveled_turns(periods: Floats | None, times_ns: Ints, waypoints: Floats) -> Floats | None:
    """Return `periods` with 0 for each column of `waypoints` whose steps of over half a period are mostly slow.

    A controller travels the whole distance between two waypoints, as from 170 to -170 degrees through zero.
    """
    if periods is None:
        return None
    is_jump = np.abs(np.diff(waypoints, axis=0)) > periods / 2
    is_slow = np.diff(times_ns) > MAX_SEAM_WAYPOINT_INTERVAL_NS
    periods = np.where(is_jump[is_slow].sum(axis=0) >= is_jump[~is_slow].sum(axis=0), 0.0, periods)
    return periods if periods.any() else None


def detect_named_quaternions(names: Sequence[str], values: Floats) -> tuple[tuple[int, ...], ...]:
    """Return the x, y, z and w columns of each unit quaternion in `values` that has `names` such as `qx` to `qw`."""
    quaternions = []
    for name in filter(_W_COMPONENT_PATTERN.search, names):
        component_names = [_W_COMPONENT_PATTERN.sub(axis, name, count=1) for axis in "xyzw"]
        if len(values) and set(component_names).issubset(names):
            columns = tuple(map(names.index, component_names))
            if (np.abs(np.linalg.norm(values[:, columns], axis=1) - 1) <= MAX_QUATERNION_NORM_ERROR).all():
                quaternions.append(columns)
    return tuple(quaternions)


def _has_seam_crossings(turns: Floats) -> bool:
    """Return whether `turns` has jumps of 1 whose removal leaves a motion as smooth as it is around them."""
    steps = np.diff(turns)
    jumps = np.flatnonzero(np.abs(steps) > 0.5)
    if not len(jumps):
        return False
    arcs = np.abs(np.r_[0, steps - np.rint(steps), 0])
    max_arcs = SEAM_TOLERANCE + MAX_STEP_RATIO * np.maximum(arcs[jumps], arcs[jumps + 2])
    is_crossing = arcs[jumps + 1] <= np.minimum(max_arcs, MAX_STEP_ACROSS_SEAM)
    if np.ptp(turns) > 1 + SEAM_TOLERANCE:
        # Only C's fmod gives a range of two periods. Its result keeps its sign, and jumps between ±1 and 0.
        is_crossing &= np.abs(np.abs(turns[jumps] + turns[jumps + 1]) - 1) <= arcs[jumps + 1]
    return bool(is_crossing.mean() >= MIN_CROSSING_FRACTION)


def unwrap_columns(values: Floats, periods: Floats | None) -> Floats:
    """Return the [sample, column] `values` without the jumps of each column whose entry in `periods` is not 0."""
    if periods is None:
        return values
    values = values.copy()
    for column in np.flatnonzero(periods):
        values[:, column] = np.unwrap(values[:, column], period=abs(periods[column]))
    return values


def interpolate_angles(start: Floats, end: Floats, weight: Floats, period: float) -> Floats:
    """Interpolate from `start` (weight 0) to `end` (weight 1) along the shorter arc, staying in the samples' range."""
    wrap_counts = np.rint((end - start) / period)
    angles = start + (end - start - wrap_counts * period) * weight
    # The range is normally centered on 0 or starts at 0. For any other, the seam is assumed to be halfway.
    range_start = np.rint((start + end) / period) * period / 2 - period / 2
    is_in_range = (np.minimum(start, end) >= range_start) & (np.maximum(start, end) <= range_start + period)
    wrapped_angles = np.where(
        is_in_range, (angles - range_start) % period + range_start, angles + (weight > 0.5) * wrap_counts * period
    )
    return np.where((wrap_counts != 0) & (weight > 0), wrapped_angles, angles)


def interpolate_quaternions(start: Floats, end: Floats, weight: Floats) -> Floats:
    """Apply spherical linear interpolation along the shorter arc, since q and -q are the same orientation."""
    norm_product = np.linalg.norm(start, axis=1, keepdims=True) * np.linalg.norm(end, axis=1, keepdims=True)
    cosine = (start * end).sum(axis=1, keepdims=True) / np.where(norm_product > 0, norm_product, 1)
    angle: Floats = np.arccos(abs(cosine).clip(max=1)).clip(min=MIN_SLERP_ANGLE_RAD)
    aligned_end = np.where(cosine < 0, -end, end)
    values = (np.sin((1 - weight) * angle) * start + np.sin(weight * angle) * aligned_end) / np.sin(angle)
    # A driver without an orientation sends all zeros, which cannot be interpolated. Use the nearest sample then.
    return np.where((norm_product > 0) & (weight > 0), values, np.where(weight > 0.5, end, start))
