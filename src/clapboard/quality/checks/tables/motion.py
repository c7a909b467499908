"""Checks of one feature in one episode. `values` has shape [rows, columns], with rows evenly spaced at `fps`."""

from collections.abc import Iterator, Sequence

import numpy as np

from clapboard.common.arrays import Bools, Floats, Ints
from clapboard.episodes.segmentation.motion import find_runs
from clapboard.quality.checks.findings import Finding, format_count, format_list
from clapboard.quality.checks.tables.joint_baseline import JointBaseline
from clapboard.quality.checks.tables.sensor_limits import estimate_update_interval

# Shorter episodes have too few steps for the checks below.
MIN_ROW_COUNT = 8

# Step sizes, as fractions of the joint's range.
MIN_SPIKE_FRACTION = 0.15
MIN_JUMP_FRACTION = 0.2
# A step is abrupt if it is this many times the median step around it.
MIN_ABRUPT_STEP_RATIO = 5
# A step is a spike if, within this many rows, an opposite step cancels all but this fraction of it.
MAX_SPIKE_ROW_COUNT = 3
MAX_SPIKE_RESIDUAL_FRACTION = 0.6
# A slow sensor that misses a reading doubles a step. Its step is motion if an adjacent one is this fraction of it.
MIN_CONTINUING_STEP_FRACTION = 0.3
ROTATION_FLIP_ADVICE = (
    "If the rotation changed sign and not orientation, give its source a `rotation` in the rig, which keeps it "
    "continuous. Otherwise look for lost rows or a reset."
)

MIN_SATURATION_S = 0.4
MIN_SATURATION_ROW_COUNT = 4
# In joint ranges per second. A joint that an operator brings to rest arrives more slowly than one that hits a limit.
MIN_SATURATION_SPEED = 0.25
SATURATION_SPEED_ROW_COUNT = 2

# A joint is at rest while it stays within this fraction of its range from its first or last value.
REST_TOLERANCE_FRACTION = 0.04
MAX_IDLE_S = 3.0

# Jerk is differenced over this interval. Between adjacent rows, encoder counts would dominate it.
JERK_STEP_S = 0.1

# An episode whose magnitudes differ from the baseline by this factor is in another unit. Degrees per radian is 57.
MIN_UNIT_RATIO = 15
# Columns that stay near zero reveal nothing about the unit.
MIN_MAGNITUDE_TO_SCALE_RATIO = 0.2


def check_finite(feature: str, values: Floats, names: Sequence[str], fps: float) -> list[Finding]:
    """Return one finding if `values`, whose columns are `names`, contains NaN or infinity, and otherwise none."""
    is_invalid = ~np.isfinite(values)
    if not is_invalid.any():
        return []
    rows, columns = np.flatnonzero(is_invalid.any(axis=1)), np.flatnonzero(is_invalid.any(axis=0))
    joints = tuple(names[column] for column in columns.tolist())
    message = f"{feature} is NaN or infinite in {format_count(len(rows), 'row')}: {format_list(joints)}."
    return [Finding("not_finite", "error", message, feature, rows[0] / fps, joints=joints)]


def check_motion(feature: str, values: Floats, baseline: JointBaseline, fps: float) -> list[Finding]:
    """Return the unit mismatch of finite `values` if there is one, and otherwise their spikes, jumps and saturation."""
    if len(values) < MIN_ROW_COUNT:
        return []
    if unit_finding := _find_unit_mismatch(feature, values, baseline):
        return [unit_finding]
    normalized = baseline.wrap.unwrap_angles(values) / baseline.scale
    return [*_check_steps(feature, normalized, baseline, fps), *_check_saturation(feature, normalized, baseline, fps)]


def check_idle(feature: str, values: Floats, baseline: JointBaseline, fps: float) -> Iterator[Finding]:
    """Yield a finding for each end of the episode at which no joint moves for more than MAX_IDLE_S."""
    tolerance = REST_TOLERANCE_FRACTION * baseline.scale
    if not baseline.is_rate.all():
        # A force sensor's noise would hide every rest.
        tolerance = np.where(baseline.is_rate, np.inf, tolerance)
    differs_from_first = (np.abs(values - values[0]) > tolerance).any(axis=1)
    differs_from_last = (np.abs(values - values[-1]) > tolerance).any(axis=1)
    if not differs_from_first.any():
        yield Finding("idle", "warning", "Nothing moves in the whole episode.", feature)
        return
    leading_s, trailing_s = differs_from_first.argmax() / fps, differs_from_last[::-1].argmax() / fps
    duration_s = len(values) / fps
    if leading_s > MAX_IDLE_S:
        yield Finding("idle", "warning", f"Nothing moves for the first {leading_s:.1f} s.", feature, 0, leading_s)
    if trailing_s > MAX_IDLE_S:
        message = f"Nothing moves for the last {trailing_s:.1f} s."
        yield Finding("idle", "warning", message, feature, duration_s - trailing_s, duration_s)


def compute_jerk(values: Floats, baseline: JointBaseline, fps: float) -> float | None:
    """Return the root mean square jerk of the position columns of `values`, in joint ranges per cubic second.

    Returns None if there is no such column, a value is not finite, or there are too few rows.
    """
    stride = max(round(JERK_STEP_S * fps), 1)
    differences = (baseline.wrap.unwrap_angles(values) / baseline.scale)[:, baseline.is_continuous]
    for _ in range(3):
        differences = differences[stride:] - differences[:-stride]
    if not differences.size or not np.isfinite(differences).all():
        return None
    return float(np.sqrt(np.mean(differences**2)) * (fps / stride) ** 3)


def _find_unit_mismatch(feature: str, values: Floats, baseline: JointBaseline) -> Finding | None:
    """Compare the 90th percentile of each column's absolute values with the baseline's magnitude."""
    is_informative = baseline.is_continuous & (baseline.magnitude > MIN_MAGNITUDE_TO_SCALE_RATIO * baseline.scale)
    if not is_informative.any():
        return None
    magnitude = np.sort(np.abs(values[:, is_informative]), axis=0)[-1 - len(values) // 10]
    ratios = np.sort(magnitude / baseline.magnitude[is_informative])
    median_ratio, max_ratio = ratios[len(ratios) // 2], ratios[-1]
    is_larger = median_ratio > MIN_UNIT_RATIO
    if not is_larger and not 0 < max_ratio < 1 / MIN_UNIT_RATIO:
        return None
    comparison = f"{median_ratio:.0f} times larger" if is_larger else f"{1 / max_ratio:.0f} times smaller"
    message = f"{feature} is about {comparison} than in the other episodes, which suggests another unit."
    return Finding("mixed_units", "error" if is_larger else "warning", message, feature)


def _check_steps(feature: str, normalized: Floats, baseline: JointBaseline, fps: float) -> Iterator[Finding]:
    """Yield the largest spike and the largest jump of `normalized`, which is in units of each joint's range."""
    rows, columns = np.nonzero((np.abs(np.diff(normalized, axis=0)) > MIN_SPIKE_FRACTION) & baseline.is_continuous)
    if not len(rows):
        return
    radius = MAX_SPIKE_ROW_COUNT + 1
    interval_by_column = {column: estimate_update_interval(normalized[:, column]) for column in set(columns.tolist())}
    intervals = np.array([interval_by_column[column] for column in columns.tolist()])
    windows = _gather_step_windows(normalized, rows, columns, intervals, radius)
    sizes = np.abs(windows[:, radius])
    is_abrupt = sizes > MIN_ABRUPT_STEP_RATIO * np.median(np.abs(windows), axis=1)
    adjacent_fractions = windows[:, [radius - 1, radius + 1]] / windows[:, [radius]]
    is_abrupt &= (intervals == 1) | (adjacent_fractions.max(axis=1) < MIN_CONTINUING_STEP_FRACTION)
    is_reversed = (np.abs(windows[:, 1:-1] / windows[:, [radius]] + 1) < MAX_SPIKE_RESIDUAL_FRACTION).any(axis=1)
    masks = {"spike": is_abrupt & is_reversed, "jump": is_abrupt & ~is_reversed & (sizes > MIN_JUMP_FRACTION)}
    for check, mask in masks.items():
        if not mask.any():
            continue
        largest = int(np.argmax(sizes * mask))
        size, name = sizes[largest] * baseline.scale[columns[largest]], baseline.names[columns[largest]]
        description = f"spikes by {size:.3g}" if check == "spike" else f"jumps by {size:.3g} in one row"
        event_count = len(find_runs(np.bincount(rows[mask]) > 0, radius))
        if event_count > 1:
            description += f", the largest of {event_count}"
        time_s = (rows[largest] + 1) / fps
        message = f"{feature}: {name} {description}."
        advice = ROTATION_FLIP_ADVICE if baseline.is_rotation[columns[largest]] else None
        yield Finding(check, "warning", message, feature, time_s, joints=(name,), cause_advice=advice)


def _gather_step_windows(values: Floats, rows: Ints, columns: Ints, intervals: Ints, radius: int) -> Floats:
    """Return [candidates, 2 * `radius` + 1] steps, centered on the step that follows each of `rows` in its column.

    The other steps span `intervals` rows, so that each holds one reading of a sensor that is slower than the rows.
    Beyond either end of the episode, the steps are mirrored.
    """
    counts = np.arange(radius + 1)
    offsets = np.hstack([-counts[::-1] * intervals[:, None], 1 + counts * intervals[:, None]])
    window_rows = rows[:, None] + offsets
    steps = np.diff(values[np.clip(window_rows, 0, len(values) - 1), columns[:, None]], axis=1)
    is_outside = (window_rows[:, 1:] <= 0) | (window_rows[:, :-1] >= len(values) - 1)
    return np.asarray(np.where(is_outside, steps[:, ::-1], steps))


def _check_saturation(feature: str, normalized: Floats, baseline: JointBaseline, fps: float) -> Iterator[Finding]:
    """Yield the first interval in which a joint reaches its extreme value at speed, stays, and leaves at speed."""
    min_row_count = max(round(MIN_SATURATION_S * fps), MIN_SATURATION_ROW_COUNT)
    margin = SATURATION_SPEED_ROW_COUNT
    # The components of a rotation have limits of their own, such as 1 for a cosine.
    can_saturate = baseline.is_continuous & ~baseline.is_rotation
    for limits in (normalized.min(axis=0), normalized.max(axis=0)):
        is_at_limit: Bools = normalized == limits
        for column in np.flatnonzero((is_at_limit.sum(axis=0) >= min_row_count) & can_saturate):
            for first, last in find_runs(is_at_limit[:, column]).tolist():
                if last - first + 1 < min_row_count or first < margin or last + margin >= len(normalized):
                    continue
                speeds = np.abs(normalized[[first - margin, last + margin], column] - limits[column]) * fps / margin
                if speeds.min() > MIN_SATURATION_SPEED:
                    name, value = baseline.names[column], limits[column] * baseline.scale[column]
                    message = f"{feature}: {name} saturates at {value:.4g}."
                    start_s, end_s = first / fps, (last + 1) / fps
                    yield Finding("saturation", "warning", message, feature, start_s, end_s, joints=(name,))
                    return
