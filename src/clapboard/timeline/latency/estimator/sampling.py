"""Resample optical flow and joint motion with one low-pass filter, so that filtering adds no lag between them."""

from dataclasses import dataclass

import numpy as np

from clapboard.common.arrays import Floats, Floats32, Ints
from clapboard.timeline.latency.joint_trajectory import JointTrajectory

# The first tracks of a flow array are points that are fixed in the image, in a grid of this size.
GRID_COLUMN_COUNT, GRID_ROW_COUNT = 4, 3
GRID_POINT_COUNT = GRID_COLUMN_COUNT * GRID_ROW_COUNT
# A stride is rounded up from this fraction, so that a camera slightly below 30 Hz is treated like one at 30 Hz.
STRIDE_ROUNDING_FRACTION = 0.7


@dataclass(frozen=True)
class MotionSampler:
    """A triangular low-pass filter with decimation, from frame-to-frame steps to samples."""

    frame_times_s: Floats
    # [samples, taps]: the steps that each sample is a weighted sum of, and their weights.
    step_indexes: Ints
    weights: Floats

    @property
    def times_s(self) -> Floats:
        """The time at the center of each sample."""
        center_steps = self.step_indexes[:, self.step_indexes.shape[1] // 2]
        return np.asarray((self.frame_times_s[center_steps] + self.frame_times_s[center_steps + 1]) / 2)

    def sample_steps(self, steps: Floats | Floats32) -> Floats:
        """Filter `steps` of shape [..., frames - 1, columns] to [..., samples, columns], as motion per frame period."""
        return np.asarray((self.weights[:, None] @ steps[..., self.step_indexes, :])[..., 0, :])

    def sample_joint_velocities(self, trajectory: JointTrajectory, lags_s: Floats) -> Floats:
        """Return the joints' motion as [lags, samples, joints], read each of `lags_s` before the frames' timestamps."""
        positions = trajectory.interpolate_positions(self.frame_times_s - lags_s[:, None])
        return self.sample_steps(np.diff(positions, axis=1))


def build_sampler(frame_times_s: Floats, sample_period_s: float) -> MotionSampler:
    """Return a sampler that gives one sample about every `sample_period_s`, and at most one per frame."""
    intervals_s = np.diff(frame_times_s)
    frame_period_s = float(np.median(intervals_s))
    stride = max(int(sample_period_s / frame_period_s + 1 - STRIDE_ROUNDING_FRACTION), 1)
    taps = np.convolve(np.ones(stride), np.ones(stride)) / stride**2
    step_indexes = np.arange(0, len(frame_times_s) - len(taps), stride)[:, None] + np.arange(len(taps))
    # A lost frame doubles one step of both signals, which would look like a match at every lag.
    period_counts = np.maximum(np.round(intervals_s / frame_period_s), 1)
    return MotionSampler(frame_times_s, step_indexes, taps / period_counts[step_indexes])
