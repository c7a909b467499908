"""Refine a lag by Gaussian process regression of each track's flow on the joint velocities.

The model is flow = J(pose, time) @ velocities + noise, where the Jacobian J is unknown and smooth. The equations are in
docs/design/latency.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Floats, Ints
from clapboard.timeline.latency.estimator.sampling import MotionSampler
from clapboard.timeline.latency.joint_trajectory import JointTrajectory

SAMPLE_PERIOD_S = 0.1
# A track needs this many samples with at least this flow per frame. A longer track is split, as the cost is cubic.
MIN_MOVING_SAMPLE_COUNT = 15
MIN_FLOW_PX = 0.1
MAX_TRACK_SAMPLE_COUNT = 240
# This many tracks are fitted for each MAX_TRACK_SAMPLE_COUNT samples of video.
TRACK_COUNT = 10

# The Jacobian is the sum of a constant, two functions of the pose and one of time. These are their initial variances.
INITIAL_COMPONENT_VARIANCES = (1.0, 0.3, 0.03, 0.003)
# In units of the RMS distance from the mean pose.
POSE_LENGTH_SCALES = (2.0, 0.7)
JACOBIAN_TIME_CONSTANT_S = 1.0
# Noise is correlated over this time, and its variance is estimated over it.
NOISE_TIME_CONSTANT_S = 0.15
INITIAL_NOISE_VARIANCE = 0.02
INITIAL_CORRELATED_NOISE_RATIO = 0.5

MIN_ITERATION_COUNT, MAX_ITERATION_COUNT = 5, 9
CONVERGED_STEP_S = 0.0005
MAX_STEP_S = 0.04
DERIVATIVE_STEP_S = 0.015
# Two inputs are compared by their difference, after a Gaussian filter with this standard deviation.
DIFFERENCE_SMOOTHING_S = 0.08
# The standard error allows for errors that are correlated within blocks of this many samples.
BLOCK_SAMPLE_COUNT = 8
# No track counts as more precise than this, since tracks differ by rolling shutter and flexing.
MIN_TRACK_ERROR_S = 0.001


class JointInputs(NamedTuple):
    """The joints at one lag, each as [samples, joints]."""

    poses: Floats
    velocities: Floats
    # The derivative of `velocities` with respect to the lag.
    derivatives: Floats


@dataclass(frozen=True)
class TrackModel:
    """The flow of one point, and the hyperparameters of its Gaussian process."""

    rows: Ints
    # [rows, 2], scaled to unit RMS.
    flow: Floats
    joint_variances: Floats
    component_variances: Floats
    # One per row.
    noise_variances: Floats
    correlated_noise_ratio: float


class TrackSolution(NamedTuple):
    """What one track says about the lag at which it was evaluated."""

    # The Gauss-Newton step and its Fisher information.
    step_s: float
    information: float
    # Each row's leave-one-out contribution to the error of `step_s`.
    influences_s: Floats
    # The log marginal likelihood after the step, per row.
    log_likelihood: float
    # The model after one update of its hyperparameters.
    updated_model: TrackModel


@dataclass(frozen=True)
class LagFit:
    """A fitted lag, with the models of its tracks in descending order of weight."""

    lag_s: float
    standard_error_s: float
    models: list[TrackModel]
    weights: Floats


def compute_joint_inputs(sampler: MotionSampler, trajectory: JointTrajectory, lag_s: float) -> JointInputs:
    """Return the joints `lag_s` before each sample, with each joint's velocity scaled to unit RMS."""
    lags_s = lag_s + DERIVATIVE_STEP_S * np.array([-1, 0, 1])
    velocities = sampler.sample_joint_velocities(trajectory, lags_s)
    velocities /= np.sqrt(np.square(velocities).mean(axis=(0, 1))) + 1e-12
    derivatives = (velocities[2] - velocities[0]) / (2 * DERIVATIVE_STEP_S)
    return JointInputs(trajectory.interpolate_positions(sampler.times_s - lag_s), velocities[1], derivatives)


def build_track_models(sampled_flow: Floats) -> list[TrackModel]:
    """Return a model for each moving track of `sampled_flow`, [tracks, samples, 2], without joint variances."""
    models = []
    for flow in sampled_flow:
        squared_flow = np.square(flow).sum(axis=1)
        is_moving = squared_flow > MIN_FLOW_PX**2
        # A corner that slips onto the background stays there, so a track ends with its last motion.
        all_rows = np.flatnonzero(np.isfinite(squared_flow) & np.logical_or.accumulate(is_moving[::-1])[::-1])
        for rows in np.array_split(all_rows, len(all_rows) // MAX_TRACK_SAMPLE_COUNT + 1):
            if is_moving[rows].sum() >= MIN_MOVING_SAMPLE_COUNT:
                scaled = flow[rows] / np.sqrt(squared_flow[rows].mean() / 2)
                noise_variances = INITIAL_NOISE_VARIANCE * (1 + np.square(scaled).mean(axis=1))
                variances = np.array(INITIAL_COMPONENT_VARIANCES)
                models.append(
                    TrackModel(rows, scaled, np.zeros(0), variances, noise_variances, INITIAL_CORRELATED_NOISE_RATIO)
                )
    return models


def fit_linear_model(model: TrackModel, velocities: Floats) -> tuple[float, Floats]:
    """Return a score for how well a constant Jacobian explains the flow of `model`, and that Jacobian [joints, 2]."""
    weights = model.noise_variances[:, None] ** -0.5
    design, target = velocities[model.rows] * weights, model.flow * weights
    joint_count = design.shape[1]
    penalty = (0.01 * np.square(design).sum() / joint_count + 1e-9) * np.eye(joint_count)
    jacobian = np.linalg.solve(design.T @ design + penalty, design.T @ target)
    log_ratio = np.log(np.square(target).sum() / np.square(target - design @ jacobian).sum())
    return float((len(target) - 3 * min(joint_count, 8)) * log_ratio), jacobian


def fit_lag(models: Sequence[TrackModel], sampler: MotionSampler, trajectory: JointTrajectory, lag_s: float) -> LagFit:
    """Fit the lag, starting from `lag_s`, to those of the non-empty `models` that follow the joints best."""
    times_s = sampler.times_s
    velocities = compute_joint_inputs(sampler, trajectory, lag_s).velocities
    scores, jacobians = zip(*(fit_linear_model(model, velocities) for model in models), strict=True)
    track_count = max(TRACK_COUNT, TRACK_COUNT * len(times_s) // MAX_TRACK_SAMPLE_COUNT)
    selected = []
    for index in np.argsort(scores)[::-1][:track_count].tolist():
        variances = np.square(jacobians[index]).sum(axis=1)
        selected.append(replace(models[index], joint_variances=variances + 0.05 * variances.mean() + 1e-9))

    damping, step_s = 1.0, 0.0
    for iteration in range(1, MAX_ITERATION_COUNT + 1):
        inputs = compute_joint_inputs(sampler, trajectory, lag_s)
        solutions = [solve_track(model, inputs, times_s) for model in selected]
        full_step_s, error_s, weights = _combine_solutions(selected, solutions, len(times_s))
        selected = [solution.updated_model for solution in solutions]
        # Jitter in the joints adds curvature that the information omits, and then full steps oscillate.
        if full_step_s * step_s < 0 and abs(full_step_s) > error_s:
            damping /= 2
        step_s = damping * float(np.clip(full_step_s, -MAX_STEP_S, MAX_STEP_S))
        lag_s += step_s
        if iteration >= MIN_ITERATION_COUNT and abs(step_s) < max(CONVERGED_STEP_S, error_s / 4):
            break
    order = np.argsort(-weights)
    # The last step is part of the error, so that a fit that has not converged does not appear precise.
    return LagFit(lag_s, float(np.hypot(error_s, step_s)), [selected[index] for index in order], weights[order])


def compare_inputs(
    models: Sequence[TrackModel], first: JointInputs, second: JointInputs, times_s: Floats
) -> tuple[float, float]:
    """Return the mixture of two inputs that explains `models` best, and its standard error.

    The mixture is -1 for `first` and 1 for `second`. Each of them must be at the lag at which it fits best.
    """
    poses, velocities = (first.poses + second.poses) / 2, (first.velocities + second.velocities) / 2
    # Encoder noise would dominate the difference of two similar inputs, so that is smoothed.
    kernel = np.exp(-0.5 * np.square((times_s[:, None] - times_s) / DIFFERENCE_SMOOTHING_S))
    inputs = JointInputs(poses, velocities, kernel @ (second.velocities - velocities) / kernel.sum(axis=1)[:, None])
    # The hyperparameters were fitted to one input, and would favor it.
    models = [solve_track(model, inputs, times_s).updated_model for model in models]
    return _combine_solutions(models, [solve_track(model, inputs, times_s) for model in models], len(times_s))[:2]


def solve_track(model: TrackModel, inputs: JointInputs, times_s: Floats) -> TrackSolution:
    """Evaluate `model` at the lag of `inputs`. `times_s` has the time of every sample."""
    poses, velocities, derivatives = (values[model.rows] for values in inputs)
    joint_variances, noise_variances = model.joint_variances, model.noise_variances
    # A joint's distance counts by how far it moves the point in the image.
    poses = (poses - poses.mean(axis=0)) * np.sqrt(joint_variances + 0.1 * joint_variances.mean())
    products = poses @ poses.T / (np.square(poses).sum(axis=1).mean() + 1e-12)
    squared_distances = np.diag(products)[:, None] + np.diag(products) - 2 * products
    intervals_s = np.abs(times_s[model.rows, None] - times_s[model.rows])
    components = np.exp(
        [
            np.zeros_like(products),
            *(squared_distances * (-0.5 / scale**2) for scale in POSE_LENGTH_SCALES),
            intervals_s / -JACOBIAN_TIME_CONSTANT_S,
        ]
    )
    jacobian_kernel = np.tensordot(model.component_variances, components, 1)
    velocity_kernel = velocities * joint_variances @ velocities.T
    noise_correlations = np.exp(intervals_s / -NOISE_TIME_CONSTANT_S)
    noise_deviations = np.sqrt(model.correlated_noise_ratio * noise_variances)
    noise_kernel = noise_correlations * np.outer(noise_deviations, noise_deviations)
    covariance = velocity_kernel * jacobian_kernel + noise_kernel + np.diag(noise_variances)
    precision, log_determinant = _invert_covariance(covariance)
    dual_flow = precision @ model.flow

    derivative_kernel = derivatives * joint_variances @ velocities.T * jacobian_kernel
    gradient = derivative_kernel @ dual_flow
    dual_gradient = precision @ gradient
    information = float(np.vdot(gradient, dual_gradient)) + 1e-9
    step_s = float(np.vdot(gradient, dual_flow) - 2 * np.vdot(precision, derivative_kernel)) / information
    influences_s = (dual_gradient * (dual_flow - dual_gradient * step_s)).sum(axis=1) / np.diag(precision) / information
    log_likelihood = (information * step_s**2 - np.vdot(model.flow, dual_flow)) / 2 - log_determinant

    # MacKay's update multiplies each variance by the ratio of its term's observed energy to its expected energy.
    moments = np.array([dual_flow @ dual_flow.T / 2, precision])
    joint_energies = (moments * jacobian_kernel @ velocities * velocities).sum(axis=1) * joint_variances
    component_energies = np.tensordot(moments * velocity_kernel, components, ((1, 2), (1, 2)))
    correlated_energies = np.tensordot(moments, noise_kernel, 2)
    observed, expected = np.einsum("mii->mi", moments) * noise_variances
    # Noise is estimated locally, so a point that is occluded or blurred loses weight only for that time.
    prior_variance = np.exp(np.log(noise_variances).mean()) * observed.sum() / expected.sum()
    local_energies = noise_correlations @ (observed * noise_variances) + prior_variance
    updated_model = replace(
        model,
        joint_variances=joint_variances * _compute_update_factors(joint_energies),
        component_variances=model.component_variances
        * _compute_update_factors(component_energies * model.component_variances),
        noise_variances=local_energies / (noise_correlations @ expected + 1) + 1e-6,
        correlated_noise_ratio=model.correlated_noise_ratio * float(_compute_update_factors(correlated_energies)),
    )
    return TrackSolution(step_s, information, influences_s, float(log_likelihood) / len(poses), updated_model)


def _invert_covariance(covariance: Floats) -> tuple[Floats, float]:
    """Return the inverse and the log determinant of a positive definite matrix, from one Cholesky factorization."""
    # SciPy is slow to import, and video that is unrelated to the joints does not need it.
    from scipy.linalg.lapack import dpotrf, dpotri

    factor, _ = dpotrf(covariance, lower=True)
    inverse, _ = dpotri(factor, lower=True)
    return inverse + np.tril(inverse, -1).T, 2 * float(np.log(np.diag(factor)).sum())


def _compute_update_factors(energies: Floats) -> Floats:
    """Return the damped ratio of the observed `energies[0]` to the expected `energies[1]`."""
    return np.asarray(np.clip((energies[0] + 0.02) / (energies[1] + 0.02), 0.1, 10))


def _combine_solutions(
    models: Sequence[TrackModel], solutions: Sequence[TrackSolution], sample_count: int
) -> tuple[float, float, Floats]:
    """Return the robust mean of the tracks' steps and its standard error, in seconds, and each track's weight."""
    steps_s, informations = np.array([(solution.step_s, solution.information) for solution in solutions]).T
    influences_s = np.zeros((len(models), sample_count))
    for track_influences_s, model, solution in zip(influences_s, models, solutions, strict=True):
        track_influences_s[model.rows] = solution.influences_s
    block_influences_s = np.add.reduceat(influences_s, np.arange(0, sample_count, BLOCK_SAMPLE_COUNT), axis=1)
    variances = np.square(block_influences_s).sum(axis=1) + 0.5 / informations + MIN_TRACK_ERROR_S**2

    order = np.argsort(steps_s)
    step_s = steps_s[order[np.searchsorted(np.cumsum(informations[order]), informations.sum() / 2)]]
    for _ in range(4):
        weights = 1 / (1 / informations + MIN_TRACK_ERROR_S**2) / (1 + np.square(steps_s - step_s) / (4 * variances))
        weights /= weights.sum()
        step_s = weights @ steps_s
    # Tracks are summed before squaring, because an error in the joints affects all of them at once.
    shared_variance = np.square(weights @ block_influences_s).sum()
    scatter_variance = np.square(weights * (steps_s - step_s)).sum() / max(1 - weights @ weights, 0.1)
    return float(step_s), float(np.sqrt(shared_variance + scatter_variance + weights**2 @ (1 / informations))), weights
