"""Measure the lag of every camera in one recording, or in many."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints
from clapboard.common.process_pool import count_idle_workers, count_usable_cores, map_jobs
from clapboard.timeline.clocks.model import ClockModel
from clapboard.timeline.latency.command_lag import estimate_command_tracking
from clapboard.timeline.latency.joint_trajectory import JointSamples, build_joint_trajectory
from clapboard.timeline.latency.measurement_job import MeasurementJob, load_cached_estimate, run_measurement_job
from clapboard.timeline.latency.motion_windows import (
    extract_joint_samples,
    find_commanded_series,
    find_measured_series,
    find_motion_windows,
    find_newly_exposed_frames,
)
from clapboard.timeline.latency.pooling import confirm_weak_lag
from clapboard.timeline.latency.result import CameraMeasurement, LagEstimate, LagStatus
from clapboard.timeline.latency.selection import pool_measurements, transfer_lag_ms
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.tracks import CameraTrack, Series, is_exposure_after_arrival

# The longest total duration of the frames that one lag is fitted to.
DEFAULT_BUDGET_S = 30.0
# Changes of latency are found in up to this much motion per recording.
SCAN_LIMIT_S = 4 * 3600.0
MIN_FRAME_COUNT = 45
# Joints are read this far beyond each motion window, which covers every searched lag.
JOINT_MARGIN_NS = 2 * NS_PER_S
COMMAND_LAG_MARGIN_S = 1.0
# A timestamp can be early by at most its delivery delay. This delay is assumed where arrival times are not valid.
DEFAULT_DELAY_NS = NS_PER_S
# The delay is rounded up to a step, so that the search and its cache key stay the same while a recording grows.
DELAY_STEP_S = 0.25
MAX_SEARCHED_DELAY_S = 1.5
SEARCH_MARGIN_S = 0.1
# Each batch of recordings expects the pooled result of the previous ones. The last batch has all that remain.
RECORDING_BATCH_SIZES = (1, 7, None)
# Up to this many jobs run on threads. More of them justify the cost of starting processes.
MAX_THREADED_JOB_COUNT = 12
# Jobs are run once their joint samples reach this size.
MAX_PENDING_JOINT_BYTES = 32 << 20


class _PendingJob(NamedTuple):
    """A job, and the entry of its recording's measurements that receives its estimate."""

    cameras: dict[str, CameraMeasurement]
    feature: str
    job: MeasurementJob

    @property
    def measurement(self) -> CameraMeasurement:
        return self.cameras[self.feature]

    def store_estimate(self, estimate: LagEstimate) -> None:
        """Store `estimate`, rejecting a lag that puts exposures after their arrival."""
        max_lag_ms = estimate.lag_ms + 2 * estimate.standard_error_ms
        if is_exposure_after_arrival(max_lag_ms * NS_PER_MS, self.measurement.clock):
            statuses: dict[LagStatus, LagStatus] = {"found": "after_arrival", "weak": "unrelated"}
            estimate = replace(estimate, status=statuses.get(estimate.status, estimate.status))
        self.cameras[self.feature] = replace(self.measurement, estimate=estimate)


def measure_latencies(
    timeline: Timeline, budget_s: float = DEFAULT_BUDGET_S, *, is_exhaustive: bool = False
) -> dict[str, CameraMeasurement]:
    """Measure each camera on at most `budget_s` of its frames, ignoring any latency that `timeline` has applied.

    `is_exhaustive` uses the entire budget, and also measures cameras whose `latency_ms` is set in the rig.
    """
    return _measure_timelines([timeline], budget_s, is_exhaustive=is_exhaustive)[0]


def measure_recordings(
    timelines: Iterable[Timeline], budget_s: float = DEFAULT_BUDGET_S, worker_count: int | None = None
) -> list[dict[str, CameraMeasurement]]:
    """Like `measure_latencies` for each timeline, but stop early on a camera that confirms the first ones' result."""
    remaining = iter(timelines)
    results: list[dict[str, CameraMeasurement]] = []
    for batch_size in RECORDING_BATCH_SIZES:
        previous = {
            feature: pool_measurements([cameras[feature] for cameras in results if feature in cameras])
            for feature in (results[0] if results else ())
        }
        results += _measure_timelines(islice(remaining, batch_size), budget_s, previous, worker_count=worker_count)
    return results


def measure_command_lag_ms(timeline: Timeline, budget_s: float = DEFAULT_BUDGET_S) -> float | None:
    """Return the delay from a command to the joint's motion, or None if no joint tracks a command."""
    measured = find_measured_series(timeline)
    if not measured:
        return None
    capture_ns = measured[0].capture_ns
    windows_ns = [capture_ns[window] for window in find_motion_windows(measured, capture_ns, budget_s)]
    if not windows_ns:
        return None
    times_s = (np.concatenate(windows_ns) - int(windows_ns[0][0])) / NS_PER_S
    joints, commands = (
        build_joint_trajectory(_extract_window_samples(all_series, windows_ns), times_s, COMMAND_LAG_MARGIN_S)
        for all_series in (measured, find_commanded_series(timeline))
    )
    tracking = estimate_command_tracking(joints, commands, times_s)
    return None if tracking is None else 1000 * tracking.median_lag_s


def _measure_timelines(
    timelines: Iterable[Timeline],
    budget_s: float,
    previous: Mapping[str, CameraMeasurement] | None = None,
    *,
    is_exhaustive: bool = False,
    worker_count: int | None = None,
) -> list[dict[str, CameraMeasurement]]:
    """Measure every camera of `timelines`, from the cache where possible. `previous` holds the expected results."""
    results: list[dict[str, CameraMeasurement]] = []
    # The timelines themselves are not retained, so that thousands of recordings fit in memory.
    pending: list[_PendingJob] = []
    pending_bytes = 0
    for timeline in timelines:
        results.append({})
        for feature, track in timeline.cameras.items():
            job, origin_ns = _plan_job(timeline, track, budget_s, (previous or {}).get(feature), is_exhaustive)
            # Selection does not need the clock's segments, which can be large.
            clock = replace(track.clock, segments=ClockModel.segments)
            estimate = job if isinstance(job, LagEstimate) else LagEstimate("unreadable")
            results[-1][feature] = CameraMeasurement(estimate, clock, origin_ns)
            if isinstance(job, MeasurementJob):
                pending.append(_PendingJob(results[-1], feature, job))
                pending_bytes += sum(positions.nbytes for _, positions in job.measured + job.commanded)
        if pending_bytes > MAX_PENDING_JOINT_BYTES:
            _measure_batch(pending, worker_count)
            pending, pending_bytes = [], 0
    _measure_batch(pending, worker_count)
    return results


def _measure_batch(pending: Sequence[_PendingJob], worker_count: int | None) -> None:
    """Store the estimate of each of `pending`. One that the joints do not give is tried against another camera."""
    for item, estimate in zip(pending, _load_estimates([item.job for item in pending], worker_count), strict=True):
        item.store_estimate(estimate)
    retries = []
    for _, group in groupby(pending, key=lambda item: id(item.cameras)):
        items = list(group)
        best = max(items, key=lambda item: (item.measurement.estimate.is_poolable, item.measurement.estimate.score))
        reference = best.measurement
        for item in items if reference.estimate.is_poolable and not reference.estimate.changes else ():
            estimate = item.measurement.estimate
            if confirm_weak_lag(estimate, [reference.estimate.lag_ms]).status in ("weak", "unrelated"):
                shift_s = (
                    reference.origin_ns - item.measurement.origin_ns
                ) / NS_PER_S - reference.estimate.lag_ms / 1000
                reference_job = replace(best.job, frame_times_s=best.job.frame_times_s + shift_s)
                retries.append((item._replace(job=replace(item.job, reference=reference_job)), reference.estimate))
    estimates = _load_estimates([item.job for item, _ in retries], worker_count)
    for (item, reference_estimate), estimate in zip(retries, estimates, strict=True):
        if estimate.is_poolable:
            error_ms = round(math.hypot(estimate.standard_error_ms, reference_estimate.standard_error_ms), 2)
            offset_ms = reference_estimate.leader_offset_ms
            item.store_estimate(replace(estimate, standard_error_ms=error_ms, leader_offset_ms=offset_ms))


def _load_estimates(jobs: Sequence[MeasurementJob], worker_count: int | None) -> list[LagEstimate]:
    """Return the estimate of each of `jobs`, from the cache where possible."""
    cached = list(map(load_cached_estimate, jobs))
    missing = [job for job, estimate in zip(jobs, cached, strict=True) if estimate is None]
    computed = iter(_run_jobs(missing, worker_count) if missing else ())
    return [estimate or next(computed) for estimate in cached]


def _run_jobs(jobs: Sequence[MeasurementJob], worker_count: int | None) -> list[LagEstimate]:
    """Run `jobs` in worker processes if there are many jobs or idle workers, and otherwise on threads."""
    if len(jobs) > MAX_THREADED_JOB_COUNT:
        return list(map_jobs(run_measurement_job, jobs, worker_count))
    if idle_worker_count := count_idle_workers():
        return list(map_jobs(run_measurement_job, jobs, idle_worker_count))
    with ThreadPoolExecutor(worker_count or count_usable_cores()) as executor:
        return list(executor.map(run_measurement_job, jobs))


def _plan_job(
    timeline: Timeline, track: CameraTrack, budget_s: float, previous: CameraMeasurement | None, is_exhaustive: bool
) -> tuple[MeasurementJob | LagEstimate, int]:
    """Return the job that measures `track`, or an estimate whose status says why there is nothing to measure.

    The second value is the fitted time that the job's times count from.
    """
    if track.camera.latency_ms is not None and not is_exhaustive:
        return LagEstimate("configured"), 0
    measured = find_measured_series(timeline)
    if not measured:
        return LagEstimate("no_joints"), 0
    exposed = find_newly_exposed_frames(track.stream.is_repeated[track.frame_indexes])
    session_shifts_ns = track.clock.compute_session_shifts_ns(track.fitted_ns)
    fitted_ns = track.fitted_ns + session_shifts_ns
    # Prefer the longest driver session alone: its lag decides whether the other sessions' shifts are real.
    for candidates in (exposed[session_shifts_ns[exposed] == 0], exposed):
        windows = [candidates[window] for window in find_motion_windows(measured, fitted_ns[candidates], SCAN_LIMIT_S)]
        if sum(map(len, windows)) >= MIN_FRAME_COUNT:
            break
    else:
        return LagEstimate("no_joint_motion"), 0

    windows_ns = [fitted_ns[window] for window in windows]
    job = MeasurementJob(
        stream=track.stream,
        frame_indexes=track.frame_indexes[np.concatenate(windows)],
        frame_times_s=(np.concatenate(windows_ns) - int(windows_ns[0][0])) / NS_PER_S,
        all_frame_times_s=(fitted_ns[exposed] - int(windows_ns[0][0])) / NS_PER_S,
        measured=_extract_window_samples(measured, windows_ns),
        commanded=_extract_window_samples(find_commanded_series(timeline), windows_ns),
        min_lag_s=_compute_min_lag_s(track.clock),
        budget_s=budget_s,
        expected=replace(previous.estimate, lag_ms=transfer_lag_ms(previous, track.clock)) if previous else None,
        is_exhaustive=is_exhaustive,
    )
    return job, int(windows_ns[0][0])


def _extract_window_samples(all_series: Sequence[Series], windows_ns: Sequence[Ints]) -> list[JointSamples]:
    """Return each series' positions around the times `windows_ns`, timed in seconds from the first of those."""
    spans_ns = [(int(window[0]) - JOINT_MARGIN_NS, int(window[-1]) + JOINT_MARGIN_NS) for window in windows_ns]
    return [extract_joint_samples(series, spans_ns, origin_ns=int(windows_ns[0][0])) for series in all_series]


def _compute_min_lag_s(clock: ClockModel) -> float:
    """Return the most negative lag to search: the one that puts each exposure slightly after its arrival."""
    delay_ns = clock.delay_ns if clock.has_valid_arrivals else DEFAULT_DELAY_NS
    delay_s = math.ceil(max(delay_ns, 1) / NS_PER_S / DELAY_STEP_S) * DELAY_STEP_S
    return -min(delay_s, MAX_SEARCHED_DELAY_S) - SEARCH_MARGIN_S
