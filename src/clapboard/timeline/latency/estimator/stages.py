"""Decide which frames of a camera to decode: a screening, the measurement, and a scan for changes of lag."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from clapboard.common.arrays import Floats, Floats32
from clapboard.common.cache import disk_cache
from clapboard.images.thumbnails import iter_gray_thumbnails
from clapboard.timeline.latency.estimator.change_points import find_change_times, find_lag_path
from clapboard.timeline.latency.estimator.estimate import estimate_lag, search_joint_lags, summarize_search
from clapboard.timeline.latency.estimator.lag_search import LagSearch, score_close_fits
from clapboard.timeline.latency.estimator.optical_flow import FlowExtractor
from clapboard.timeline.latency.estimator.sampling import GRID_POINT_COUNT
from clapboard.timeline.latency.joint_trajectory import JointSamples, estimate_period_s
from clapboard.timeline.latency.measurement_job import MeasurementJob
from clapboard.timeline.latency.result import MIN_WEAK_SCORE, LagChange, LagEstimate

THUMBNAIL_WIDTH_PX = 160
FLOW_CACHE_NAMESPACE = "flow"
# Points are not tracked across a longer interval between frames.
MAX_FRAME_INTERVAL_S = 0.5
# The search needs no higher frame rate than this. Only the regression uses every frame.
SEARCH_RATE_HZ = 15.0

# A camera is screened on its whole budget. If previous recordings showed no joint motion, these apply instead.
REPEATED_SCREENING_S, REPEATED_SCREENING_RATE_HZ, MIN_REPEATED_SCREENING_SCORE = 5.0, 10.0, 2.0
# If previous recordings give the lag with at most the first standard error, this much motion suffices to confirm it.
CONFIRMATION_S = 10.0
MAX_EXPECTED_ERROR_MS = 3.0
MAX_CONFIRMING_ERROR_MS = 8.0
CONFIRMATION_SIGMAS = 2

# The scan for changes decodes PROBE_S out of every PROBE_INTERVAL_S of motion, and searches CHUNK_S of them at a time.
PROBE_S, PROBE_INTERVAL_S = 4.0, 8.0
CHUNK_S = 40.0
# Two segments have different lags if those differ by this many combined standard errors, plus the margin.
CHANGE_SIGMAS = 3
CHANGE_MARGIN_MS = 10
MIN_SEGMENT_FRAME_COUNT = 30
MIN_SEGMENT_SCORE = 3.0


def measure_camera(job: MeasurementJob) -> LagEstimate:
    """Return the lag of the camera of `job`, with its changes. Raise ClapboardError if no image can be decoded."""
    if job.reference:
        job = replace(job, measured=[_compute_reference_motion(job.reference)], commanded=[])
        job = job.select_frames(slice(_count_frames(job, job.budget_s)))
        return replace(_estimate_lag(job, _load_flow(job)), reference="camera")
    if rejection := _screen_camera(job):
        return rejection
    estimate, flow = _run_stages(job)
    if estimate.status not in ("found", "weak", "ambiguous"):
        return estimate
    # The frames of the stages have been tracked already, and the others are sampled.
    staged_search = _search_lags(job.select_frames(slice(estimate.frame_count)), flow)
    remainder = _subsample_frames(job.select_frames(slice(estimate.frame_count, None)), job)
    remaining_s = np.arange(len(remainder.frame_indexes))[::-1] * estimate_period_s(remainder.frame_times_s)
    probes = remainder.select_frames(np.flatnonzero(remaining_s % PROBE_INTERVAL_S < PROBE_S))
    if len(np.unique(find_lag_path(_join_searches([staged_search, *_iter_searches(probes)]).window_scores))) <= 1:
        return estimate
    search = _join_searches([staged_search, *_iter_searches(remainder)])
    return _measure_segments(job, find_change_times(search, job.all_frame_times_s, job.frame_times_s)) or estimate


def _screen_camera(job: MeasurementJob) -> LagEstimate | None:
    """Return the estimate from a few frames if they show that more are not worth decoding, and otherwise None."""
    expected = job.expected
    if job.is_exhaustive or (expected and not expected.is_joint_motion_absent):
        return None
    frame_count = budget_count = _count_frames(job, job.budget_s)
    rate_hz, min_score = SEARCH_RATE_HZ, MIN_WEAK_SCORE
    if expected:
        frame_count = min(_count_frames(job, REPEATED_SCREENING_S), budget_count)
        rate_hz, min_score = REPEATED_SCREENING_RATE_HZ, MIN_REPEATED_SCREENING_SCORE
    # An arm is most likely to be in view in the middle of a task.
    start = (budget_count - frame_count) // 2
    screened = _subsample_frames(job.select_frames(slice(start, start + frame_count)), job, rate_hz)
    flow = _load_flow(screened)
    search, trajectory = search_joint_lags(flow, screened.frame_times_s, job.measured, job.min_lag_s)
    estimate = summarize_search(search, len(screened.frame_indexes))
    if estimate.score >= min_score:
        return None
    return estimate if score_close_fits(flow, screened.frame_times_s, trajectory, search.lags_s) is None else None


def _run_stages(job: MeasurementJob) -> tuple[LagEstimate, Floats32]:
    """Estimate one lag from the first frames of `job`, and return it with the flow of those frames."""
    expected, frame_counts = job.expected, [_count_frames(job, job.budget_s)]
    if expected and expected.is_poolable and expected.standard_error_ms <= MAX_EXPECTED_ERROR_MS:
        frame_counts = sorted({min(_count_frames(job, CONFIRMATION_S), frame_counts[0]), *frame_counts})
    for stage, flow in _iter_flows(job, frame_counts):
        estimate = _estimate_lag(stage, flow)
        is_usable = estimate.status == "found" and estimate.standard_error_ms <= MAX_CONFIRMING_ERROR_MS
        tolerance_ms = CONFIRMATION_SIGMAS * estimate.standard_error_ms
        if expected and is_usable and abs(estimate.lag_ms - expected.lag_ms) < tolerance_ms:
            break
    return estimate, flow


def _measure_segments(job: MeasurementJob, change_times_s: Sequence[float]) -> LagEstimate | None:
    """Fit each segment of `job` between the sorted `change_times_s`. Return None unless the lag does change."""
    segments: list[tuple[float, LagEstimate]] = []
    for start_s, end_s in pairwise([-np.inf, *change_times_s, np.inf] if change_times_s else []):
        indexes = np.flatnonzero((job.frame_times_s >= start_s) & (job.frame_times_s < end_s))
        if len(indexes) >= MIN_SEGMENT_FRAME_COUNT:
            estimate, _ = _run_stages(replace(job.select_frames(indexes), expected=None))
            segments.append((start_s, estimate))
    # A short segment of a camera that is known to follow the joints needs less evidence of its own.
    if not any(estimate.is_poolable for _, estimate in segments):
        return None
    distinct: list[tuple[float, LagEstimate]] = []
    for start_s, estimate in segments:
        if estimate.status == "weak" and estimate.score >= MIN_SEGMENT_SCORE:
            estimate = replace(estimate, status="found")
        if estimate.is_poolable and (not distinct or _has_lag_changed(distinct[-1][1], estimate)):
            distinct.append((start_s, estimate))
    changes = tuple(LagChange(start_s, lag.lag_ms, lag.standard_error_ms) for start_s, lag in distinct[1:])
    return replace(distinct[0][1], changes=changes) if changes else None


def _has_lag_changed(previous: LagEstimate, current: LagEstimate) -> bool:
    error_ms = np.hypot(previous.standard_error_ms, current.standard_error_ms)
    return bool(abs(current.lag_ms - previous.lag_ms) > CHANGE_SIGMAS * error_ms + CHANGE_MARGIN_MS)


def _compute_reference_motion(job: MeasurementJob) -> JointSamples:
    """Return the cumulative flow at each grid point of the camera of `job`, as joints."""
    job = job.select_frames(slice(_count_frames(job, job.budget_s)))
    flow = np.nan_to_num(_load_flow(job))
    # The corners come and go, so their sum stands for them.
    tracks = np.concatenate([flow[:GRID_POINT_COUNT], flow[2 * GRID_POINT_COUNT :].sum(axis=0, keepdims=True)])
    steps = tracks.transpose(1, 0, 2).reshape(flow.shape[1], -1).astype(float)
    return job.frame_times_s, np.cumsum(np.pad(steps, ((1, 0), (0, 0))), axis=0)


def _count_frames(job: MeasurementJob, duration_s: float) -> int:
    """Return the number of frames of `job` that cover `duration_s`, or all of them if there are fewer."""
    return min(max(round(duration_s / estimate_period_s(job.frame_times_s)), 2), len(job.frame_indexes))


def _subsample_frames(part: MeasurementJob, job: MeasurementJob, rate_hz: float = SEARCH_RATE_HZ) -> MeasurementJob:
    """Return `part` of `job` at about `rate_hz`."""
    stride = max(round(1 / (rate_hz * estimate_period_s(job.frame_times_s))), 1)
    return part.select_frames(slice(None, None, stride))


def _estimate_lag(job: MeasurementJob, flow: Floats32) -> LagEstimate:
    return estimate_lag(flow, job.frame_times_s, job.measured, job.commanded, job.min_lag_s)


def _search_lags(job: MeasurementJob, flow: Floats32) -> LagSearch:
    return search_joint_lags(flow, job.frame_times_s, job.measured, job.min_lag_s)[0]


def _iter_searches(job: MeasurementJob) -> Iterator[LagSearch]:
    """Yield the search of each chunk of the frames of `job`, so that memory does not grow with the recording."""
    frame_count = len(job.frame_indexes)
    if frame_count >= MIN_SEGMENT_FRAME_COUNT:
        for indexes in np.array_split(np.arange(frame_count), frame_count // _count_frames(job, CHUNK_S)):
            chunk = job.select_frames(indexes)
            yield _search_lags(chunk, _load_flow(chunk))


def _join_searches(searches: Sequence[LagSearch]) -> LagSearch:
    times_s: Floats = np.concatenate([search.times_s for search in searches])
    return LagSearch(searches[0].lags_s, times_s, np.concatenate([search.window_scores for search in searches]))


def _load_flow(job: MeasurementJob) -> Floats32:
    """Return the optical flow of all frames of `job`."""
    return next(_iter_flows(job, [len(job.frame_indexes)]))[1]


def _iter_flows(job: MeasurementJob, frame_counts: Sequence[int]) -> Iterator[tuple[MeasurementJob, Floats32]]:
    """Yield the first frames of `job` and their flow, for each of the increasing `frame_counts`.

    Flow is cached by the images alone, so it is reused when a recording grows or its clocks are corrected.
    """
    extractor, tracked_count = FlowExtractor(), 0
    is_contiguous = np.diff(job.frame_times_s, prepend=-np.inf) <= MAX_FRAME_INTERVAL_S
    for frame_count in frame_counts:
        stage = job.select_frames(slice(frame_count))
        key = (
            FLOW_CACHE_NAMESPACE,
            stage.compute_frame_digest(),
            np.flatnonzero(~is_contiguous[:frame_count]).tolist(),
        )
        if entry := disk_cache.load_entry(*key):
            yield stage, entry[1][0].view(np.float32).reshape(entry[0])
            continue
        thumbnails = iter_gray_thumbnails(job.stream, stage.frame_indexes[tracked_count:], THUMBNAIL_WIDTH_PX)
        for index, thumbnail in enumerate(thumbnails, tracked_count):
            extractor.add_frame(thumbnail, is_contiguous=bool(is_contiguous[index]))
        flow, tracked_count = extractor.get_flow(), frame_count
        disk_cache.save_entry(key, flow.shape, [flow])
        yield stage, flow
