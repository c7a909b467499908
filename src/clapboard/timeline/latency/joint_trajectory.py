"""Joint positions as a smooth, unitless trajectory that can be interpolated at any time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from clapboard.common.arrays import Floats, Ints

SAMPLE_PERIOD_S = 0.004
# A Gaussian filter that removes encoder quantization and interpolation kinks, but not the bandwidth of a human hand.
SMOOTHING_SIGMA_S = 0.010
# For a slow source it is this fraction of the period. Otherwise lags that are multiples of the period would be favored.
SMOOTHING_PERIOD_FRACTION = 0.3
MAX_SMOOTHING_SIGMA_S = 0.05
# A joint is moving if its steps over this interval have a positive autocorrelation. Noise has a negative one.
MOTION_STEP_S = 0.05
MIN_STEP_AUTOCORRELATION = 0.1

# The times in seconds and the positions [times, joints] of one source.
JointSamples = tuple[Floats, Floats]


@dataclass(frozen=True)
class JointTrajectory:
    """Joint positions, standardized to mean 0 and standard deviation 1."""

    # Evenly spaced within each interval that frames were taken from.
    times_s: Floats
    # [times, joints]
    positions: Floats

    @property
    def joint_count(self) -> int:
        """The number of joints."""
        return int(self.positions.shape[1])

    def interpolate_positions(self, times_s: Floats) -> Floats:
        """Return the linearly interpolated positions at `times_s`, as [*times_s.shape, joints]."""
        fractional_indexes = np.interp(times_s, self.times_s, np.arange(len(self.times_s)))
        indexes = np.minimum(fractional_indexes.astype(np.int64), len(self.times_s) - 2)
        fractions = (fractional_indexes - indexes)[..., None]
        return np.asarray(self.positions[indexes] * (1 - fractions) + self.positions[indexes + 1] * fractions)

    def compute_displacements(self, times_s: Floats, half_window_s: float) -> Floats:
        """Return the change of position from `half_window_s` before each of `times_s` to `half_window_s` after it."""
        return self.interpolate_positions(times_s + half_window_s) - self.interpolate_positions(times_s - half_window_s)

    def select_joints(self, joint_indexes: Ints) -> "JointTrajectory":
        """Return the trajectory of `joint_indexes`, in that order."""
        return replace(self, positions=self.positions[:, joint_indexes])


def build_joint_trajectory(sources: Sequence[JointSamples], frame_times_s: Floats, margin_s: float) -> JointTrajectory:
    """Resample and smooth `sources` within `margin_s` of the sorted `frame_times_s`. Static joints are omitted."""
    interval_starts = np.flatnonzero(np.diff(frame_times_s) > 2 * margin_s + SAMPLE_PERIOD_S) + 1
    intervals_s = np.split(frame_times_s, interval_starts)
    times_s = np.concatenate([np.arange(run[0] - margin_s, run[-1] + margin_s, SAMPLE_PERIOD_S) for run in intervals_s])
    columns = []
    for source_times_s, positions in sources:
        first_row, last_row = np.searchsorted(source_times_s, times_s[[0, -1]]).tolist()
        rows = slice(max(first_row - 1, 0), last_row + 1)
        sigma_s = SMOOTHING_PERIOD_FRACTION * estimate_period_s(source_times_s[rows])
        sigma_samples = min(max(sigma_s, SMOOTHING_SIGMA_S), MAX_SMOOTHING_SIGMA_S) / SAMPLE_PERIOD_S
        radius = round(3 * sigma_samples)
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma_samples) ** 2)
        for column in positions[rows].T:
            resampled = np.interp(times_s, source_times_s[rows], column - column[0])
            smoothed = np.convolve(np.pad(resampled, radius, mode="edge"), taps, mode="valid")
            if _is_joint_moving(smoothed):
                columns.append((smoothed - smoothed.mean()) / smoothed.std())
    return JointTrajectory(times_s, np.column_stack(columns) if columns else np.zeros((len(times_s), 0)))


def estimate_period_s(times_s: Floats) -> float:
    """Return the median interval of `times_s`, or 0 if there is none."""
    return float(np.median(np.diff(times_s))) if len(times_s) > 1 else 0.0


def _is_joint_moving(positions: Floats) -> bool:
    steps = np.diff(positions[:: round(MOTION_STEP_S / SAMPLE_PERIOD_S)])
    return bool(steps[1:] @ steps[:-1] > MIN_STEP_AUTOCORRELATION * (steps @ steps))
