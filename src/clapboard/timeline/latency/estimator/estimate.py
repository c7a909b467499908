"""Estimate a camera's lag from optical flow and joint positions, or report why it cannot be estimated."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clapboard.common.arrays import Floats, Floats32
from clapboard.timeline.latency.command_lag import CommandTracking, estimate_command_tracking
from clapboard.timeline.latency.estimator import confounders, regression
from clapboard.timeline.latency.estimator.lag_search import (
    LAG_STEP_S,
    MAX_LAG_S,
    LagSearch,
    score_close_fits,
    search_lags,
)
from clapboard.timeline.latency.estimator.regression import LagFit, TrackModel, compute_joint_inputs, fit_lag
from clapboard.timeline.latency.estimator.sampling import GRID_POINT_COUNT, MotionSampler, build_sampler
from clapboard.timeline.latency.joint_trajectory import (
    JointSamples,
    JointTrajectory,
    build_joint_trajectory,
    estimate_period_s,
)
from clapboard.timeline.latency.result import MIN_FOUND_SCORE, MIN_WEAK_SCORE, LagEstimate, MotionSample, SearchScore

# The trajectory extends this far beyond the searched lags, for Gauss-Newton steps and the command lag.
TRAJECTORY_MARGIN_S = 0.2
# The result is ambiguous if a local maximum at least this far from the best lag reaches this fraction of its score.
SECOND_PEAK_DISTANCE_S = 0.2
SECOND_PEAK_SCORE_FRACTION = 0.9
# A close fit with at most this standard error needs no high search score.
MAX_CONCLUSIVE_ERROR_S = 0.0025
# The camera counts as moving if most grid points move in more than this fraction of the samples.
MIN_CAMERA_MOTION_FRACTION = 0.2
# The backlash model gives all joints the same dead band, so the correction over this divisor counts as error.
BACKLASH_ERROR_DIVISOR = 3
# The phase between a camera and a slow joint loop differs between episodes, which one episode cannot reveal. This
# fraction of the joints' period is added to the standard error.
PHASE_ERROR_FRACTION = 0.08

# Confusing the two arms is harmless if the leader is ahead by less than this.
MIN_LEADER_OFFSET_S = 0.005
# An action that leads the state by one sample, within this tolerance, is the next state and not a leader arm.
NEXT_STATE_TOLERANCE_S = 0.001
# The follower is identified if the leader is this many standard errors away, or the second where an error would be
# worse than the timestamps.
FOLLOWER_SIGMAS, STRICT_FOLLOWER_SIGMAS = 2.0, 5.0
# The leader is probable, or identified, if the mixture is this many standard errors on its side.
PROBABLE_LEADER_SIGMAS, LEADER_SIGMAS = 2.0, 4.0
# A second arm needs this many tracks, each with this fraction of the best score on the first arm.
MIN_SECOND_ARM_TRACK_COUNT = 2
MIN_SECOND_ARM_SCORE_FRACTION = 0.2
# Its standard error, and its deviation from the expected lag, must be below the command lag over these divisors.
SECOND_ARM_ERROR_DIVISOR = 12
SECOND_ARM_DEVIATION_DIVISOR = 4


def search_joint_lags(
    flow: Floats32, frame_times_s: Floats, measured: Sequence[JointSamples], min_lag_s: float
) -> tuple[LagSearch, JointTrajectory]:
    """Run the first step of `estimate_lag`, and return its result with the trajectory of the `measured` joints."""
    trajectory = build_joint_trajectory(measured, frame_times_s, _compute_margin_s(min_lag_s))
    return search_lags(flow, frame_times_s, trajectory, min_lag_s), trajectory


def summarize_search(search: LagSearch, frame_count: int) -> LagEstimate:
    """Return an estimate without a lag that holds the evidence of `search`: "static_image" if it has no window."""
    if not len(search.times_s):
        return LagEstimate("static_image", frame_count=frame_count)
    points = np.column_stack([1000 * search.lags_s, search.compute_total_scores()]).round(2).tolist()
    curve = tuple(map(SearchScore._make, points))
    return LagEstimate("unrelated", frame_count=frame_count, search_curve=curve, window_count=len(search.times_s))


def estimate_lag(
    flow: Floats32,
    frame_times_s: Floats,
    measured: Sequence[JointSamples],
    commanded: Sequence[JointSamples],
    min_lag_s: float,
) -> LagEstimate:
    """Return the lag of the images behind the `measured` joints, searched from `min_lag_s` to MAX_LAG_S.

    `flow` comes from `FlowExtractor.get_flow`, for frames stamped `frame_times_s`. `commanded` may be empty; it serves
    only to distinguish a leader arm from its follower.
    """
    search, trajectory = search_joint_lags(flow, frame_times_s, measured, min_lag_s)
    result = summarize_search(search, len(frame_times_s))
    if not trajectory.joint_count:
        return replace(result, status="no_joint_motion")
    if result.status == "static_image":
        return result
    if confounders.is_motion_periodic(trajectory, frame_times_s):
        return replace(result, status="periodic")
    is_significant = result.score >= MIN_FOUND_SCORE
    close_scores = None if is_significant else score_close_fits(flow, frame_times_s, trajectory, search.lags_s)
    if close_scores is None and result.score < MIN_WEAK_SCORE:
        return result
    scores = search.compute_total_scores() if close_scores is None else close_scores
    lag_s = float(search.lags_s[scores.argmax()])
    sampler = build_sampler(frame_times_s, regression.SAMPLE_PERIOD_S)
    sampled_flow = sampler.sample_steps(flow)
    # Outside the recorded joints, the trajectory is constant and the images are not.
    start_s, end_s = min(times_s[0] for times_s, _ in measured), max(times_s[-1] for times_s, _ in measured)
    joint_times_s = sampler.times_s - lag_s
    sampled_flow[:, (joint_times_s < start_s + TRAJECTORY_MARGIN_S) | (joint_times_s > end_s - LAG_STEP_S)] = np.nan
    if not (models := regression.build_track_models(sampled_flow)):
        return result
    is_grid_moving = np.square(sampled_flow[:GRID_POINT_COUNT]).sum(axis=2) > regression.MIN_FLOW_PX**2
    is_camera_moving = bool((is_grid_moving.mean(axis=0) > 0.5).mean() > MIN_CAMERA_MOTION_FRACTION)
    result = replace(result, is_camera_moving=is_camera_moving)
    fit = fit_lag(models, sampler, trajectory, lag_s)
    if _has_second_peak(search.lags_s, scores) or not min_lag_s < fit.lag_s < MAX_LAG_S:
        return replace(result, status="ambiguous") if is_significant else result

    is_conclusive = close_scores is not None and fit.standard_error_s <= MAX_CONCLUSIVE_ERROR_S
    result = replace(result, status="found" if is_significant or is_conclusive else "weak")
    # A moving camera is mounted on the follower. A fixed one may see either arm, or both.
    commanded = [] if result.is_camera_moving else commanded
    commands = build_joint_trajectory(commanded, frame_times_s, _compute_margin_s(min_lag_s))
    tracking = estimate_command_tracking(trajectory, commands, sampler.times_s)
    joint_period_s = min(estimate_period_s(times_s) for times_s, _ in measured)
    offset_s = tracking.median_lag_s if tracking else 0.0
    if offset_s < MIN_LEADER_OFFSET_S or abs(offset_s - joint_period_s) < NEXT_STATE_TOLERANCE_S:
        tracking = None
    result = _resolve_confounders(result, fit, models, sampler, trajectory, commands, tracking)
    phase_error_ms = 1000 * PHASE_ERROR_FRACTION * joint_period_s
    error_ms = np.linalg.norm([result.standard_error_ms, result.backlash_ms / BACKLASH_ERROR_DIVISOR, phase_error_ms])
    return replace(result, standard_error_ms=round(float(error_ms), 2))


def _compute_margin_s(min_lag_s: float) -> float:
    return max(MAX_LAG_S, -min_lag_s) + TRAJECTORY_MARGIN_S


def _has_second_peak(lags_s: Floats, scores: Floats) -> bool:
    """Return whether a local maximum of `scores` far from the highest one is almost as high."""
    is_peak = (scores[1:-1] >= scores[:-2]) & (scores[1:-1] >= scores[2:])
    is_distant = np.abs(lags_s[1:-1] - lags_s[scores.argmax()]) >= SECOND_PEAK_DISTANCE_S
    return bool((scores[1:-1][is_peak & is_distant] > SECOND_PEAK_SCORE_FRACTION * scores.max()).any())


def _resolve_confounders(
    result: LagEstimate,
    fit: LagFit,
    models: Sequence[TrackModel],
    sampler: MotionSampler,
    trajectory: JointTrajectory,
    commands: JointTrajectory,
    tracking: CommandTracking | None,
) -> LagEstimate:
    """Return `result` with the lag of `fit`, or of a better explanation: a second arm, backlash, or the leader arm."""
    if tracking and (follower_fit := _find_follower_arm(fit, models, sampler, trajectory, tracking.median_lag_s)):
        fit, tracking = follower_fit, None
    baseline = confounders.evaluate_trajectory(fit, sampler, trajectory, fit.lag_s)
    if backlash := confounders.find_backlash(fit, sampler, baseline):
        link_fit = fit_lag(fit.models, sampler, backlash.trajectory, backlash.lag_s)
        fit, result = link_fit, replace(result, backlash_ms=_round_to_ms(abs(fit.lag_s - link_fit.lag_s)))
    elif tracking:
        offset_s = tracking.median_lag_s
        leader_trajectory = confounders.build_leader_trajectory(trajectory, commands, tracking)
        leader = confounders.evaluate_trajectory(fit, sampler, leader_trajectory, fit.lag_s + offset_s)
        inputs = (compute_joint_inputs(sampler, arm.trajectory, arm.lag_s) for arm in (baseline, leader))
        # The mixture is -1 for the follower and 1 for the leader.
        mixture, error = regression.compare_inputs(fit.models, next(inputs), next(inputs), sampler.times_s)
        # If this is the leader, applying the lag leaves an error of `offset_s`. In this range the stamps have less.
        may_be_harmful = -2 * offset_s < fit.lag_s < -max(MIN_LEADER_OFFSET_S, 2 * fit.standard_error_s)
        if mixture > LEADER_SIGMAS * error:
            fit, trajectory = fit_lag(fit.models, sampler, leader_trajectory, leader.lag_s), leader_trajectory
            result = replace(result, reference="commands")
        elif mixture > min(1 - error * (STRICT_FOLLOWER_SIGMAS if may_be_harmful else FOLLOWER_SIGMAS), 0):
            result = replace(result, leader_offset_ms=_round_to_ms(offset_s))
            if may_be_harmful or mixture > PROBABLE_LEADER_SIGMAS * error:
                result = replace(result, status="leader" if result.status == "found" else "unrelated")
    return replace(
        result,
        lag_ms=_round_to_ms(fit.lag_s),
        standard_error_ms=_round_to_ms(fit.standard_error_s),
        motion_trace=_build_motion_trace(fit, sampler, trajectory),
    )


def _find_follower_arm(
    first_fit: LagFit, models: Sequence[TrackModel], sampler: MotionSampler, joints: JointTrajectory, offset_s: float
) -> LagFit | None:
    """Return the fit of the later of two arms that move `offset_s` apart, if both are in view."""
    lags_s = first_fit.lag_s + offset_s * np.array([-1, 0, 1])
    scores = np.array(
        [
            [regression.fit_linear_model(model, velocities)[0] for model in models]
            for velocities in sampler.sample_joint_velocities(joints, lags_s)
        ]
    )
    for lag_index in (2, 0):
        is_on_arm = scores[lag_index] > np.maximum(scores[1], MIN_SECOND_ARM_SCORE_FRACTION * scores[1].max())
        if is_on_arm.sum() >= MIN_SECOND_ARM_TRACK_COUNT and offset_s >= LAG_STEP_S:
            # A fit to noisy tracks stays near its start, so this one has to reach the other arm's lag by itself.
            fit = fit_lag(
                [models[index] for index in np.flatnonzero(is_on_arm).tolist()], sampler, joints, first_fit.lag_s
            )
            is_consistent = abs(fit.lag_s - lags_s[lag_index]) < offset_s / SECOND_ARM_DEVIATION_DIVISOR
            if is_consistent and fit.standard_error_s < offset_s / SECOND_ARM_ERROR_DIVISOR:
                return fit if fit.lag_s > first_fit.lag_s else first_fit
    return None


def _build_motion_trace(fit: LagFit, sampler: MotionSampler, trajectory: JointTrajectory) -> tuple[MotionSample, ...]:
    """Return the motion of the best track of `fit`, with its prediction at the fitted lag."""
    model = fit.models[0]
    velocities = compute_joint_inputs(sampler, trajectory, fit.lag_s).velocities
    prediction = velocities[model.rows] @ regression.fit_linear_model(model, velocities)[1]
    axis = np.linalg.svd(model.flow, full_matrices=False)[2][0]
    motions = np.column_stack([model.flow @ axis, prediction @ axis])
    motions /= np.sqrt(np.square(motions).mean(axis=0)) + 1e-12
    return tuple(map(MotionSample._make, np.column_stack([sampler.times_s[model.rows], motions]).round(3).tolist()))


def _round_to_ms(duration_s: float) -> float:
    """Convert seconds to milliseconds with two decimals."""
    return round(1000 * float(duration_s), 2)
