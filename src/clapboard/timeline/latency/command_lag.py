"""The delay from a command to the joint's motion. It is the robot's behavior, so it is reported and never corrected."""

from dataclasses import dataclass

import numpy as np

from clapboard.common.arrays import Bools, Floats, Ints
from clapboard.timeline.latency.joint_trajectory import JointTrajectory

CANDIDATE_LAGS_S = np.arange(-0.1, 0.61, 0.01)
VELOCITY_HALF_WINDOW_S = 0.04
# A joint tracks a command if their velocities correlate better than this.
MIN_CORRELATION = 0.8
# A lag is distinct if the correlation is lower by this much at every lag more than DISTINCT_LAG_DISTANCE_S away.
# Motion at a constant speed fits all lags, and periodic motion fits several.
MIN_CORRELATION_MARGIN = 0.003
DISTINCT_LAG_DISTANCE_S = 0.1


@dataclass(frozen=True)
class CommandTracking:
    """Pairs of a joint and the command that it tracks. The arrays have one entry per pair."""

    joint_indexes: Ints
    command_indexes: Ints
    lags_s: Floats
    # Whether no distant lag fits the pair about equally well.
    is_distinct: Bools

    @property
    def median_lag_s(self) -> float:
        """The median of `lags_s`."""
        return float(np.median(self.lags_s))


def estimate_command_tracking(
    measured: JointTrajectory, commanded: JointTrajectory, times_s: Floats
) -> CommandTracking | None:
    """Pair joints with commands by cross-correlating their velocities at `times_s`. Return None if no pair correlates.

    Names, order, units and signs do not matter.
    """
    if not measured.joint_count or not commanded.joint_count:
        return None
    joint_velocities = _compute_unit_velocities(measured, times_s)
    command_velocities = _compute_unit_velocities(commanded, times_s - CANDIDATE_LAGS_S[:, None])
    # [lags, joints, commands]
    correlations = np.abs(joint_velocities.T @ command_velocities)
    best_commands = correlations.max(axis=0).argmax(axis=1)
    curves = correlations[:, np.arange(measured.joint_count), best_commands]
    peak_indexes = curves.argmax(axis=0)
    is_interior_peak = (peak_indexes > 0) & (peak_indexes < len(CANDIDATE_LAGS_S) - 1)
    joint_indexes = np.flatnonzero((curves.max(axis=0) > MIN_CORRELATION) & is_interior_peak)
    if not len(joint_indexes):
        return None

    # Refine each lag with a parabola through the peak and its two neighbors.
    peak_indexes = peak_indexes[joint_indexes]
    before, peak, after = (curves[peak_indexes + offset, joint_indexes] for offset in (-1, 0, 1))
    vertex_offsets = (after - before) / (2 * (2 * peak - before - after) + 1e-12)
    lags_s = CANDIDATE_LAGS_S[peak_indexes] + vertex_offsets * (CANDIDATE_LAGS_S[1] - CANDIDATE_LAGS_S[0])
    is_distant = np.abs(CANDIDATE_LAGS_S[:, None] - lags_s) > DISTINCT_LAG_DISTANCE_S
    is_distinct = peak - (curves[:, joint_indexes] * is_distant).max(axis=0) > MIN_CORRELATION_MARGIN
    return CommandTracking(joint_indexes, best_commands[joint_indexes], lags_s, is_distinct)


def _compute_unit_velocities(trajectory: JointTrajectory, times_s: Floats) -> Floats:
    """Return the velocities as [*times_s.shape, joints], with each joint scaled to unit norm over time."""
    velocities = trajectory.compute_displacements(times_s, VELOCITY_HALF_WINDOW_S)
    return np.asarray(velocities / (np.linalg.norm(velocities, axis=-2, keepdims=True) + 1e-12))
