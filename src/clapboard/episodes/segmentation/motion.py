"""Detect when a numeric feature moves, given samples on a uniform grid of GRID_HZ.

An operator starts and stops too slowly for one joint to show it between two samples. The detector therefore pools
evidence over time and over columns to find motion, then fits a ramp to each end to locate it. The equations are in
docs/design/idle-detection.md.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Bools, Floats, Ints

GRID_HZ = 100
# In rad/s for positions. A velocity feature is compared with it directly.
DEFAULT_THRESHOLD = 0.01

# Speed is the difference between the means of two adjacent windows. The long window detects slow motion, and the short
# one resolves fast motion.
LONG_WINDOW_SAMPLES = 40
SHORT_WINDOW_SAMPLES = 10
MIN_WINDOW_SAMPLES = 2
# The long window shrinks to fit this many times into `rest_s`, so that smoothing does not hide a rest.
MIN_WINDOWS_PER_REST = 5
# Runs of a velocity feature are merged across pauses of up to `rest_s` divided by this.
VELOCITY_PAUSES_PER_REST = 3

# A change is significant at this many standard deviations, which normal noise exceeds once in 26 million samples.
SIGNIFICANCE_SIGMAS = 5.5
# The standard deviation of a normal distribution divided by its median absolute deviation.
MAD_TO_SIGMA = 1.4826
# Lower bounds of a column's noise estimate. An encoder that is constant for minutes still flips by a count
# occasionally, and a synthetic signal has no noise at all.
MAX_SIGMAS_PER_ENCODER_STEP = 4
MAX_SIGMAS_PER_THRESHOLD = 200

# Both the largest standard deviation of a resting joint over one second, and the coarsest encoder step.
MAX_REST_DEVIATION_RAD = 0.005
# A noisy column rests if its standard deviation is at most this multiple of its high-frequency noise.
MAX_REST_TO_NOISE_RATIO = 1.5
# Resting seconds with more than (BASE + SPREAD / sqrt(column count)) times this quantile of power contain slow motion.
REST_POWER_QUANTILE = 0.3
REST_POWER_BASE_RATIO = 1.5
REST_POWER_SPREAD_RATIO = 4

# No joint with a limited range reaches this angle, so a column that does is in degrees or percent.
MAX_JOINT_ANGLE_RAD = 7.0
# A column's magnitude is this quantile of its absolute values. The maximum could be an outlier.
MAGNITUDE_QUANTILE = 0.999
# Beside joints in degrees, a column that exceeds this is in degrees too, and not a gripper in meters or from 0 to 1.
MAX_GRIPPER_VALUE = 1.5
ENCODER_STEP_RELATIVE_TOLERANCE = 0.05
# A step within 1/200 of a full turn is an angle that wrapped.
FULL_TURNS = (2 * np.pi, 360.0)
WRAP_TOLERANCES_PER_TURN = 200

# The onset fit needs a resting pose, and uses at most two seconds of the motion after it.
MIN_ONSET_REST_SAMPLES = 2
MAX_ONSET_SEARCH_SAMPLES = 2 * GRID_HZ


@dataclass(frozen=True)
class Motion:
    """The result of motion detection, with one array element per sample."""

    # The norm over the columns; zero where noise explains it.
    speed: Floats
    threshold: float
    is_moving: Bools


class _SpeedEstimate(NamedTuple):
    # [samples], in units per second; zero where the change is not significant.
    speed: Floats
    # [columns]: the standard deviation of the windowed difference at rest.
    noise_sigmas: Floats


def find_runs(mask: Bools, max_step: int = 0) -> Ints:
    """Return [runs, 2]: the first and the last index of each run of True in `mask`.

    True elements whose indexes differ by at most `max_step` belong to one run, even with False between them.
    """
    indexes = np.flatnonzero(mask)
    if not indexes.size:
        return np.empty((0, 2), np.int64)
    breaks = np.flatnonzero(np.diff(indexes) > max(max_step, 1))
    return np.stack([indexes[np.r_[0, breaks + 1]], indexes[np.r_[breaks, -1]]], axis=1)


def detect_position_motion(
    values: Floats, threshold: float | None = None, rest_s: float = 2.0, is_jump: Bools | None = None
) -> Motion:
    """Detect motion from the rate of change of the positions `values` [samples, columns].

    `threshold` is in the columns' own units per second. If it is None, DEFAULT_THRESHOLD applies, and columns in
    degrees are converted to radians. Pauses much shorter than `rest_s` may count as motion. A step onto a sample where
    `is_jump` is True is not motion, nor is an angle that wraps.
    """
    columns = _copy_columns(values)
    units_per_radian = _infer_units_per_radian(columns)
    for column in columns:
        _remove_discontinuities(column, is_jump)
    signal = _NormalizedSignal(columns, units_per_radian, threshold)
    long_window = int(np.clip(rest_s * GRID_HZ / MIN_WINDOWS_PER_REST, MIN_WINDOW_SAMPLES, LONG_WINDOW_SAMPLES))
    short_window = min(SHORT_WINDOW_SAMPLES, long_window)
    slow_speed = signal.estimate_speed(long_window).speed
    fast_speed, noise_sigmas = signal.estimate_speed(short_window)
    speed = np.where(fast_speed > signal.threshold, fast_speed, slow_speed)
    # Noise can reach SIGNIFICANCE_SIGMAS in both directions.
    min_displacements = np.maximum(signal.threshold, 2 * SIGNIFICANCE_SIGMAS * noise_sigmas)

    is_moving = np.zeros(len(values), bool)
    candidates = find_runs(speed > signal.threshold, long_window // 2).tolist()
    for index, (first, last) in enumerate(candidates):
        # Include the rest on both sides, up to the adjacent candidates.
        previous_last = candidates[index - 1][1] if index else 0
        next_first = candidates[index + 1][0] if index + 1 < len(candidates) else len(values)
        start, stop = max(previous_last, first - 2 * long_window), min(next_first, last + 1 + 2 * long_window)
        segment = signal.columns[:, start:stop]
        if _has_displacement(segment, short_window, min_displacements):
            leading_rest = _find_onset(segment, first - start, noise_sigmas, signal.threshold)
            trailing_rest = _find_onset(segment[:, ::-1], stop - 1 - last, noise_sigmas, signal.threshold)
            is_moving[start + leading_rest : stop - trailing_rest] = True
    return Motion(speed, signal.threshold, is_moving)


def detect_velocity_motion(values: Floats, threshold: float | None = None, rest_s: float = 2.0) -> Motion:
    """Detect motion from the magnitude of the velocities or deltas `values` [samples, columns].

    `threshold` and `rest_s` are as in `detect_position_motion`, but `threshold` is not per second.
    """
    columns = _copy_columns(values)
    signal = _NormalizedSignal(columns, _infer_units_per_radian(columns), threshold)
    squared_speed = np.zeros(len(values))
    for column in signal.columns:
        smoothed = _compute_centered_mean(column, SHORT_WINDOW_SAMPLES)
        # A constant command varies as little as a rest, so noise is measured about each second's own mean.
        resting_seconds = _split_into_seconds(smoothed)[signal.is_resting_second]
        noise_sigma = _estimate_sigma(resting_seconds - resting_seconds.mean(axis=1, keepdims=True))
        squared_speed += np.where(np.abs(smoothed) > SIGNIFICANCE_SIGMAS * noise_sigma, smoothed, 0) ** 2
    speed = np.sqrt(squared_speed)
    is_moving = np.zeros(len(values), bool)
    max_pause_samples = round(rest_s * GRID_HZ / VELOCITY_PAUSES_PER_REST)
    for first, last in find_runs(speed > signal.threshold, max_pause_samples).tolist():
        # The run must travel further than the threshold speed does in one long window.
        is_moving[first : last + 1] = speed[first : last + 1].sum() > LONG_WINDOW_SAMPLES * signal.threshold
    return Motion(speed, signal.threshold, is_moving)


class _NormalizedSignal:
    """Columns without outliers and in the threshold's units, with the seconds in which they contain only noise."""

    def __init__(self, columns: Floats, units_per_radian: Floats, threshold: float | None) -> None:
        """Take ownership of `columns` [columns, samples], which is modified in place."""
        self.threshold = threshold or DEFAULT_THRESHOLD
        self.columns = columns
        for column in self.columns:
            _apply_median_filter(column)
        if threshold is None:
            self.columns /= units_per_radian[:, None]
        unit_scales = units_per_radian if threshold else np.ones_like(units_per_radian)
        self._max_rest_deviations = MAX_REST_DEVIATION_RAD * unit_scales
        self.is_resting_second = self._find_resting_seconds()

    def estimate_speed(self, window: int) -> _SpeedEstimate:
        """Estimate speed from the means of `window` samples before and after each sample."""
        column_count, sample_count = self.columns.shape
        squared_distance, chi_square = np.zeros(sample_count), np.zeros(sample_count)
        noise_sigmas = np.zeros(column_count)
        for index, column in enumerate(self.columns):
            difference = _compute_window_difference(column, window)
            noise_sigmas[index] = sigma = max(
                _estimate_sigma(_split_into_seconds(difference)[self.is_resting_second]),
                _find_encoder_step(column, self._max_rest_deviations[index]) / MAX_SIGMAS_PER_ENCODER_STEP,
                self.threshold / MAX_SIGMAS_PER_THRESHOLD,
            )
            squared_difference = np.square(difference, out=difference)
            squared_distance += np.maximum(squared_difference - sigma**2, 0)
            chi_square += squared_difference / sigma**2
        is_significant = chi_square > _compute_chi_square_limit(column_count)
        return _SpeedEstimate(np.where(is_significant, np.sqrt(squared_distance) * (GRID_HZ / window), 0), noise_sigmas)

    def _find_resting_seconds(self) -> Bools:
        """Return, for each complete second, whether every column contains only noise."""
        window = 2 * SHORT_WINDOW_SAMPLES
        is_resting = np.ones(self.columns.shape[1] // GRID_HZ, bool)
        column_powers = []
        for column, max_deviation in zip(self.columns, self._max_rest_deviations, strict=True):
            high_frequency_sigma = _split_into_seconds(column - _compute_centered_mean(column, window)).std(axis=1)
            max_sigma = np.maximum(max_deviation, MAX_REST_TO_NOISE_RATIO * high_frequency_sigma)
            is_resting &= _split_into_seconds(column).std(axis=1) <= max_sigma
            relative_difference = _compute_window_difference(column, window) / max_deviation
            column_powers.append(np.mean(_split_into_seconds(relative_difference) ** 2, axis=1))
        if is_resting.any():
            power = np.sum(column_powers, axis=0)
            max_ratio = REST_POWER_BASE_RATIO + REST_POWER_SPREAD_RATIO / np.sqrt(len(column_powers))
            is_resting &= power <= max_ratio * np.quantile(power[is_resting], REST_POWER_QUANTILE)
        return is_resting


def _has_displacement(segment: Floats, window: int, min_displacements: Floats) -> bool:
    """Return whether any smoothed column of `segment` spans more than its minimum. Noise and vibration do not."""
    return any(
        np.ptp(_compute_trailing_mean(column, window)) > min_displacement
        for column, min_displacement in zip(segment, min_displacements, strict=True)
    )


def _find_onset(segment: Floats, rest_count: int, noise_sigmas: Floats, threshold: float) -> int:
    """Return the index at which `segment` [columns, samples] leaves the pose of its first `rest_count` samples.

    The segment is cut just after it has clearly left that pose. The result is the breakpoint of the best
    least-squares fit of a constant followed by a linear ramp.
    """
    if rest_count < MIN_ONSET_REST_SAMPLES:
        return 0
    segment = segment[:, : rest_count + MAX_ONSET_SEARCH_SAMPLES]
    indexes = np.arange(segment.shape[1])
    rest_pose = segment[:, :rest_count].mean(axis=1, keepdims=True)
    displacement = _compute_trailing_mean(segment, SHORT_WINDOW_SAMPLES)[:, 1 : len(indexes) + 1] - rest_pose
    chi_square = np.sum((displacement / noise_sigmas[:, None]) ** 2, axis=0)
    is_significant = chi_square > 2 * _compute_chi_square_limit(len(segment))
    # Drift that is slower than the threshold, such as an arm that sags, does not leave the pose.
    exceeds_drift = np.linalg.norm(displacement, axis=0) > threshold * (indexes - rest_count / 2) / GRID_HZ
    has_left_pose = is_significant & exceeds_drift & (indexes >= rest_count)
    if has_left_pose.any():
        indexes = indexes[: int(has_left_pose.argmax()) + SHORT_WINDOW_SAMPLES // 2]
    # Row k is the zero-mean ramp with its breakpoint at index k.
    ramps = (indexes - indexes[:-1, None]).clip(min=0).astype(np.float64)
    ramps -= ramps.mean(axis=1, keepdims=True)
    projections = ramps @ ((segment[:, : len(indexes)] - segment[:, :1]) / noise_sigmas[:, None]).T
    explained_variance = np.sum(projections**2, axis=1) / np.sum(ramps**2, axis=1)
    return int(np.argmax(explained_variance))


def _compute_chi_square_limit(degrees_of_freedom: int) -> float:
    """Return the value that a chi-square variable exceeds about as rarely as a normal one does SIGNIFICANCE_SIGMAS.

    The coefficients fit the exact quantile, which would need SciPy.
    """
    return float((np.sqrt(degrees_of_freedom - 0.9) + SIGNIFICANCE_SIGMAS * 0.8) ** 2 + SIGNIFICANCE_SIGMAS * 1.5)


def _infer_units_per_radian(columns: Floats) -> Floats:
    """Return 180/pi for each column that is in degrees or percent, and 1 for each other column."""
    magnitudes = np.array([np.quantile(np.abs(column), MAGNITUDE_QUANTILE) for column in columns])
    is_degrees = magnitudes > MAX_JOINT_ANGLE_RAD
    if is_degrees.any():
        # A joint that stays near zero degrees is recognized by its encoder step, or by noise too large for radians.
        steps = np.array([_find_encoder_step(column, np.degrees(MAX_REST_DEVIATION_RAD)) for column in columns])
        has_same_step = np.isclose(steps[:, None], steps[is_degrees], rtol=ENCODER_STEP_RELATIVE_TOLERANCE).any(axis=1)
        has_degree_encoder = has_same_step & (steps > MAX_REST_DEVIATION_RAD)
        never_rests = np.array(
            [np.all(_split_into_seconds(column).std(axis=1) > MAX_REST_DEVIATION_RAD) for column in columns]
        )
        is_majority_degrees = is_degrees.mean() > 0.5
        is_degrees |= has_degree_encoder | (((magnitudes > MAX_GRIPPER_VALUE) | never_rests) & is_majority_degrees)
    return np.asarray(np.where(is_degrees, np.degrees(1), 1.0), np.float64)


def _copy_columns(values: Floats) -> Floats:
    """Return a transposed copy to modify in place. An hour of a humanoid's joints is too large to copy repeatedly."""
    return np.array(values.T, np.float64, order="C")


def _remove_discontinuities(column: Floats, is_jump: Bools | None) -> None:
    """Subtract, in place, each step of a full turn and each step onto a sample where `is_jump` is True."""
    steps = np.diff(column, prepend=column[0])
    is_discontinuity = np.zeros(len(steps), bool) if is_jump is None else is_jump.copy()
    for turn in FULL_TURNS:
        is_discontinuity |= np.abs(np.abs(steps) - turn) < turn / WRAP_TOLERANCES_PER_TURN
    column -= np.cumsum(steps * is_discontinuity)


def _apply_median_filter(column: Floats) -> None:
    """Replace each inner sample, in place, with the median of itself and its two neighbors."""
    previous, current, following = column[:-2], column[1:-1], column[2:]
    column[1:-1] = np.clip(current, np.minimum(previous, following), np.maximum(previous, following))


def _compute_trailing_mean(values: Floats, window: int) -> Floats:
    """Return means along the last axis, where element i averages the `window` samples before index i.

    `values` is mirrored at both ends, and the result is longer than it by `window` + 1.
    """
    padded = np.pad(values - values[..., :1], [(0, 0)] * (values.ndim - 1) + [(window + 1, window)], "symmetric")
    sums = np.cumsum(padded, axis=-1)
    means: Floats = (sums[..., window:] - sums[..., :-window]) / window + values[..., :1]
    return means


def _compute_centered_mean(column: Floats, window: int) -> Floats:
    """Return the mean of the `window` samples around each sample."""
    return _compute_trailing_mean(column, window)[window // 2 :][: len(column)]


def _compute_window_difference(column: Floats, window: int) -> Floats:
    """Return, for each index, the mean of the `window` samples from it minus the mean of those before it."""
    means = _compute_trailing_mean(column, window)
    return (means[window:] - means[:-window])[: len(column)]


def _split_into_seconds(column: Floats) -> Floats:
    """Return a view [seconds, GRID_HZ] of `column`, without its incomplete last second."""
    return column[: len(column) // GRID_HZ * GRID_HZ].reshape(-1, GRID_HZ)


def _find_encoder_step(column: Floats, max_step: float) -> float:
    """Return the smallest nonzero change between consecutive samples, or 0 if it exceeds `max_step`."""
    changes = np.abs(np.diff(column))
    min_change = float(changes.min(where=changes > 0, initial=np.inf))
    return min_change if min_change <= max_step else 0.0


def _estimate_sigma(values: Floats) -> float:
    """Return a robust standard deviation of the zero-mean `values`, or 0 if there are none."""
    return MAD_TO_SIGMA * float(np.median(np.abs(values))) if values.size else 0.0
