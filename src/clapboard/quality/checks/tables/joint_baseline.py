"""The typical range of each column of a feature, which lets the motion checks work in any unit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Bools, Floats, Ints
from clapboard.dataset.column_names import is_rate_name, iter_pose_columns
from clapboard.episodes.segmentation.motion import MAX_JOINT_ANGLE_RAD
from clapboard.quality.checks.findings import Finding, format_list
from clapboard.quality.checks.tables.angles import AngleWrap, estimate_angle_wrap
from clapboard.rig.naming import is_gripper_name

# Magnitudes that separate radians and meters from degrees and percent, and those from encoder counts.
UNIT_GROUP_EDGES = (MAX_JOINT_ANGLE_RAD, 400.0)
# One row in this many is ignored at each end of a column's range, so that spikes do not widen it.
RANGE_TRIM_DIVISOR = 50

# Lower bounds on the scale of a column that barely moves, so that its noise does not look like motion.
MIN_SCALE_TO_GROUP_RANGE_RATIO = 0.25
MIN_SCALE_TO_NOISE_RATIO = 20
MIN_SCALE_TO_MAGNITUDE_RATIO = 0.02
MIN_SCALE = 1e-6

# A binary column has few rows within this fraction of its range from the midpoint, and at least one large step.
BINARY_MIDDLE_HALF_WIDTH = 0.4
BINARY_MAX_MIDDLE_ROW_FRACTION = 0.08
BINARY_MIN_STEP_FRACTION = 0.3

# The arm counts as moving above this many joint ranges per second, measured over a centered window.
MIN_MOVING_SPEED = 0.15
SPEED_WINDOW_RADIUS_S = 0.1


@dataclass(frozen=True)
class JointBaseline:
    """Per-column properties of one feature in a typical episode."""

    names: tuple[str, ...]
    # The range that each column covers. Always positive.
    scale: Floats
    # The largest absolute value.
    magnitude: Floats
    # Grippers and other on/off columns, which normally jump, rest at their limits and are blocked by objects.
    is_binary: Bools
    # Velocities, deltas and forces, which normally jump, spike on contact and rest at their limits.
    is_rate: Bools
    # The components of a pose, and among them those of its rotation.
    is_pose: Bools
    is_rotation: Bools
    wrap: AngleWrap

    @property
    def is_continuous(self) -> Bools:
        """Whether each column is a position that moves smoothly, which the motion checks assume."""
        return ~(self.is_binary | self.is_rate)

    def select_names(self, mask: Bools) -> list[str]:
        """Return the names of the columns where `mask` is true."""
        return [name for name, is_selected in zip(self.names, mask, strict=True) if is_selected]


class _ColumnSummary(NamedTuple):
    """Per-column measurements of one episode."""

    value_range: Floats
    magnitude: Floats
    noise: Floats
    is_binary: Bools


def estimate_joint_baseline(names: Sequence[str], episodes: Sequence[Floats]) -> JointBaseline:
    """Estimate the baseline of the columns `names` from one or more `episodes` of finite values [rows, columns].

    Each property is the median over the episodes, so a few defective episodes do not affect it.
    """
    wrap = estimate_angle_wrap(episodes)
    summaries = [_summarize_columns(values, wrap) for values in episodes]
    value_range, magnitude, noise, is_binary = np.sort(summaries, axis=0)[len(summaries) // 2]
    unit_groups = _assign_unit_groups(magnitude)
    is_rate = np.array([is_rate_name(name) for name in names])
    max_range_by_group = np.array(
        [value_range[(unit_groups == group) & ~is_rate].max(initial=0) for group in range(len(UNIT_GROUP_EDGES) + 1)]
    )
    lower_bounds = [
        MIN_SCALE_TO_GROUP_RANGE_RATIO * max_range_by_group[unit_groups],
        MIN_SCALE_TO_NOISE_RATIO * noise,
        MIN_SCALE_TO_MAGNITUDE_RATIO * magnitude + MIN_SCALE,
    ]
    scale = np.max([value_range, *lower_bounds], axis=0)
    is_binary = (is_binary > 0) | _detect_two_level_columns(episodes) | [is_gripper_name(name) for name in names]
    is_pose, is_rotation = np.zeros((2, len(names)), bool)
    for pose in iter_pose_columns(names):
        is_pose[pose.start : pose.stop] = is_rotation[pose.rotation_columns] = True
    # A sign flip gives a rotation two levels, and is a defect.
    is_binary &= ~is_pose
    return JointBaseline(tuple(names), scale, magnitude, is_binary, is_rate, is_pose, is_rotation, wrap)


def _detect_two_level_columns(episodes: Sequence[Floats]) -> Bools:
    """Return whether each column has exactly two values, as a switch does even if few `episodes` use it."""
    rows = np.concatenate(episodes)
    low, high = rows.min(axis=0), rows.max(axis=0)
    return np.asarray(((rows == low) | (rows == high)).all(axis=0) & (low < high))


def _summarize_columns(stored_values: Floats, wrap: AngleWrap) -> _ColumnSummary:
    """Return each column's trimmed range and magnitude, its noise, and whether it only switches between two values."""
    values, trim_count = wrap.unwrap_angles(stored_values), len(stored_values) // RANGE_TRIM_DIVISOR
    low, high = np.sort(values, axis=0)[[trim_count, -1 - trim_count]]
    magnitude = np.sort(np.abs(stored_values), axis=0)[-1 - trim_count]
    value_range = high - low
    noise = np.abs(np.diff(values, 2, axis=0)).sum(axis=0) / len(values)
    middle_row_fraction = (np.abs(values - (low + high) / 2) < BINARY_MIDDLE_HALF_WIDTH * value_range).mean(axis=0)
    has_large_step = np.abs(np.diff(values, axis=0)).max(axis=0, initial=0) > BINARY_MIN_STEP_FRACTION * value_range
    is_binary = (middle_row_fraction < BINARY_MAX_MIDDLE_ROW_FRACTION) & has_large_step & (high > low)
    return _ColumnSummary(value_range, magnitude, noise, is_binary)


def _assign_unit_groups(magnitude: Floats) -> Ints:
    """Return 0 for each column that could be in radians or meters, 1 for degrees or percent, and 2 for counts."""
    return np.searchsorted(UNIT_GROUP_EDGES, magnitude)


def check_column_units(feature: str, baseline: JointBaseline) -> Iterator[Finding]:
    """Yield a finding if some columns of `feature` look like radians and others like degrees or encoder counts."""
    magnitude, unit_groups = baseline.magnitude, _assign_unit_groups(baseline.magnitude)
    # A pose has two units by definition.
    is_joint = baseline.is_continuous & ~baseline.is_pose
    is_large = is_joint & (unit_groups > 0)
    # A column that is small only because it barely moves says nothing about its unit.
    is_moving = baseline.scale > magnitude / 4
    is_small = is_joint & (unit_groups == 0) & (magnitude < np.pi) & is_moving
    if is_large.any() and is_small.any():
        message = (
            f"{feature} may mix units: {format_list(baseline.select_names(is_large))} reach "
            f"{magnitude[is_large].max():.3g}, and {format_list(baseline.select_names(is_small))} only "
            f"{magnitude[is_small].max():.3g}."
        )
        yield Finding("mixed_units", "warning" if is_small.sum() >= is_large.sum() else "info", message, feature)


def detect_arm_motion(values: Floats, baseline: JointBaseline, fps: float) -> Bools:
    """Return, for each row of `values`, whether a continuous joint moves fast enough to be visible to a camera."""
    values = baseline.wrap.unwrap_angles(values)
    radius, rows = max(round(SPEED_WINDOW_RADIUS_S * fps), 1), np.arange(len(values))
    displacement = values[np.minimum(rows + radius, len(values) - 1)] - values[np.maximum(rows - radius, 0)]
    speeds = np.abs(displacement / baseline.scale)[:, baseline.is_continuous] * fps / (2 * radius)
    return np.asarray(speeds.max(axis=1, initial=0) > MIN_MOVING_SPEED)
