"""Tests for effects that resemble camera latency: periodic motion, backlash, and a leader arm in view."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Floats
from clapboard.timeline.latency.command_lag import CommandTracking
from clapboard.timeline.latency.estimator.regression import MAX_STEP_S, LagFit, compute_joint_inputs, solve_track
from clapboard.timeline.latency.estimator.sampling import MotionSampler
from clapboard.timeline.latency.joint_trajectory import JointTrajectory

# Periodic motion. A period longer than this puts no second solution within the searched lags.
MAX_PERIOD_S = 2.0
AUTOCORRELATION_STEP_S = 0.02
MAX_AUTOCORRELATION_DURATION_S = 20
VELOCITY_HALF_WINDOW_S = 0.04
# Motion is periodic if its autocorrelation falls below the first value and then returns above the second in magnitude.
DECORRELATED_AUTOCORRELATION = 0.5
PERIODIC_AUTOCORRELATION = 0.98

# Candidates for half the backlash, as the time that a joint takes to cross it at its RMS speed: 4 to 128 ms.
BACKLASH_CANDIDATES_S = 0.004 * 2.0 ** np.arange(6)
# Backlash is simulated in a Python loop, on every third sample of the trajectory to save time.
BACKLASH_SAMPLE_STRIDE = 3
# Alternative joint trajectories are compared on this many of the best tracks.
COMPARED_TRACK_COUNT = 4
# The gain in log likelihood per sample that an alternative needs.
MIN_BACKLASH_GAIN = 0.2


class Alternative(NamedTuple):
    """A joint trajectory, the lag at which it fits best, and its log likelihood per sample there."""

    trajectory: JointTrajectory
    lag_s: float
    log_likelihood: float


def is_motion_periodic(trajectory: JointTrajectory, frame_times_s: Floats) -> bool:
    """Return whether the joint velocities repeat, or repeat with the opposite sign, within MAX_PERIOD_S."""
    end_s = min(frame_times_s[-1], frame_times_s[0] + MAX_AUTOCORRELATION_DURATION_S)
    times_s = np.arange(frame_times_s[0], end_s, AUTOCORRELATION_STEP_S)
    velocities = trajectory.compute_displacements(times_s, VELOCITY_HALF_WINDOW_S)
    shifts = np.arange(1, min(round(MAX_PERIOD_S / AUTOCORRELATION_STEP_S), len(velocities) // 2))
    energies = np.cumsum(np.square(velocities).sum(axis=1))
    products = np.array([np.vdot(velocities[shift:], velocities[:-shift]) for shift in shifts])
    autocorrelation = products / (np.sqrt((energies[-1] - energies[shifts - 1]) * energies[-1 - shifts]) + 1e-12)
    has_decorrelated = np.logical_or.accumulate(autocorrelation < DECORRELATED_AUTOCORRELATION)
    return bool((np.abs(autocorrelation[has_decorrelated]) > PERIODIC_AUTOCORRELATION).any())


def evaluate_trajectory(fit: LagFit, sampler: MotionSampler, trajectory: JointTrajectory, lag_s: float) -> Alternative:
    """Return how well `trajectory` explains the best tracks of `fit`, after two Gauss-Newton steps from `lag_s`."""
    models, weights = fit.models[:COMPARED_TRACK_COUNT], fit.weights[:COMPARED_TRACK_COUNT]
    for _ in range(2):
        inputs = compute_joint_inputs(sampler, trajectory, lag_s)
        solutions = [solve_track(model, inputs, sampler.times_s) for model in models]
        models = [solution.updated_model for solution in solutions]
        step_s = np.average([solution.step_s for solution in solutions], weights=weights)
        lag_s += float(np.clip(step_s, -MAX_STEP_S, MAX_STEP_S))
    log_likelihood = np.average([solution.log_likelihood for solution in solutions], weights=weights)
    return Alternative(trajectory, lag_s, float(log_likelihood))


def find_backlash(fit: LagFit, sampler: MotionSampler, baseline: Alternative) -> Alternative | None:
    """Return the link positions that fit best over BACKLASH_CANDIDATES_S, or None unless they beat `baseline`."""
    best = baseline
    for link_trajectory in _simulate_backlash(baseline.trajectory):
        candidate = evaluate_trajectory(fit, sampler, link_trajectory, best.lag_s)
        if candidate.log_likelihood <= best.log_likelihood:
            break
        best = candidate
    return best if best.log_likelihood - baseline.log_likelihood > MIN_BACKLASH_GAIN else None


def build_leader_trajectory(
    trajectory: JointTrajectory, commands: JointTrajectory, tracking: CommandTracking
) -> JointTrajectory:
    """Return `trajectory` with each joint replaced by its command, or else advanced by the median command lag."""
    positions = trajectory.interpolate_positions(trajectory.times_s + tracking.median_lag_s)
    command_positions = commands.interpolate_positions(trajectory.times_s)[:, tracking.command_indexes]
    signs = np.sign((command_positions * positions[:, tracking.joint_indexes]).sum(axis=0))
    positions[:, tracking.joint_indexes] = command_positions * signs
    return replace(trajectory, positions=positions)


def _simulate_backlash(trajectory: JointTrajectory) -> list[JointTrajectory]:
    """Return the link positions for each of BACKLASH_CANDIDATES_S. A link stays still inside the dead band."""
    times_s = trajectory.times_s[::BACKLASH_SAMPLE_STRIDE]
    encoder_positions = trajectory.positions[::BACKLASH_SAMPLE_STRIDE]
    velocities = np.diff(encoder_positions, axis=0) / np.diff(times_s)[:, None]
    half_widths = BACKLASH_CANDIDATES_S[:, None] * velocities.std(axis=0)
    # [times, candidates, joints]. Each row starts as its lower bound, and becomes the previous row clamped in place.
    link_positions = encoder_positions[:, None] - half_widths
    upper_bounds = encoder_positions[:, None] + half_widths
    link_positions[0] = encoder_positions[0]
    for previous, current, upper_bound in zip(link_positions, link_positions[1:], upper_bounds[1:], strict=False):
        np.maximum(previous, current, out=current)
        np.minimum(current, upper_bound, out=current)
    return [JointTrajectory(times_s, link_positions[:, index]) for index in range(len(BACKLASH_CANDIDATES_S))]
