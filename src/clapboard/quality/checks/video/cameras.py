"""Checks of the decoded video, which compare each camera in each episode with the same camera in the others."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Floats, Ints
from clapboard.common.names import ACTION, STATE
from clapboard.common.process_pool import map_jobs
from clapboard.common.progress import Progress
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.sidecar.timing import read_image_timing
from clapboard.errors import ClapboardError
from clapboard.quality.checks.episode import MotionBaseline
from clapboard.quality.checks.findings import Finding, assign_episode
from clapboard.quality.checks.sampling import sample_evenly
from clapboard.quality.checks.tables.joint_baseline import JointBaseline, detect_arm_motion
from clapboard.quality.checks.tables.rows import read_motion_values
from clapboard.quality.checks.video.analysis_job import VideoAnalysis, VideoAnalysisJob, analyze_video
from clapboard.quality.checks.video.files import VideoKey
from clapboard.quality.checks.video.image_quality import check_image_quality, estimate_camera_baseline
from clapboard.quality.checks.video.views import check_views
from clapboard.rig.timing import ImageTiming
from clapboard.timeline.latency.measure import DEFAULT_BUDGET_S
from clapboard.timeline.latency.motion_windows import NON_POSITION_PATTERN
from clapboard.timeline.latency.pooling import confirm_weak_lag, find_supported_lags_ms, pool_estimates
from clapboard.timeline.latency.result import LagEstimate

# A camera whose lag cannot be measured in any of this many episodes is not measured in the others.
LAG_TRIAL_EPISODE_COUNT = 8
# The thresholds apply to the absolute lag minus this many standard errors.
LAG_STANDARD_ERROR_COUNT = 3
LAG_WARNING_MS = 35
LAG_ERROR_MS = 200
# An episode with no measurable lag is suspicious if the lag was measured in this fraction of the attempts.
MIN_MEASURED_LAG_FRACTION = 0.7
# A weak lag that the other episodes do not confirm is a chance match.
UNRELATED_STATUSES = ("static_image", "unrelated", "weak")

# With fewer episodes there is no majority to compare with.
MIN_COMPARED_EPISODE_COUNT = 3

# For less video, starting worker processes costs more time than it saves.
MAX_SERIAL_PIXEL_COUNT = 2e8

# By camera key, then by index in `Dataset.entries`.
CameraAnalyses = dict[str, dict[int, VideoAnalysis]]


class CameraLags(NamedTuple):
    """How far one camera's frames are behind the joints. A lag is negative if they are ahead."""

    # By index in `Dataset.entries`, in order, for the episodes that give a lag.
    by_episode: dict[int, LagEstimate]
    # Of all episodes together. It has a lag unless `by_episode` is empty.
    pooled: LagEstimate


def analyze_cameras(
    dataset: Dataset,
    baseline: MotionBaseline,
    complete_episodes: Collection[int],
    keyframe_rows: Mapping[VideoKey, Ints],
    workers: int | None,
    progress: Progress,
    *,
    decode_all: bool,
) -> CameraAnalyses:
    """Decode and measure the color videos in `keyframe_rows`, and the images stored in the tables.

    The stored images are read only for `complete_episodes`, whose tables have all of their rows.
    """
    fps, shapes = dataset.spec.fps, dataset.spec.cameras
    analyses: CameraAnalyses = {camera: {} for camera, shape in shapes.items() if not shape.depth}
    row_count = sum(entry.length for entry in dataset.entries)
    pixel_count = row_count * sum(shape.width * shape.height for shape in shapes.values())
    worker_count = workers if pixel_count > MAX_SERIAL_PIXEL_COUNT else 1

    def list_decodable_cameras(index: int) -> list[str]:
        videos = dataset.entries[index].videos
        table_cameras = [camera for camera in analyses if camera not in videos and index in complete_episodes]
        return table_cameras + [camera for camera in analyses if VideoKey(index, camera) in keyframe_rows]

    def iter_jobs(indices: Sequence[int], lag_cameras: Collection[str]) -> Iterator[VideoAnalysisJob]:
        """Yield a job per decodable camera of the episodes `indices`. Only `lag_cameras` get joint positions."""
        for index in indices:
            positions, is_arm_moving = {}, np.zeros(0, bool)
            joint_values = read_motion_values(dataset, index, baseline.joints)
            if STATE in joint_values:
                positions = {key: _select_positions(rows, baseline.joints[key]) for key, rows in joint_values.items()}
                is_arm_moving = detect_arm_motion(joint_values[STATE], baseline.joints[STATE], fps)
            for camera in list_decodable_cameras(index):
                yield VideoAnalysisJob(
                    clip=dataset.get_clip(index, camera),
                    fps=fps,
                    keyframe_rows=keyframe_rows.get(VideoKey(index, camera), np.zeros(0, np.int64)),
                    decode_all=decode_all,
                    is_arm_moving=is_arm_moving,
                    joint_positions=positions.get(STATE) if camera in lag_cameras else None,
                    commanded_positions=positions.get(ACTION),
                    lag_budget_s=DEFAULT_BUDGET_S,
                )

    trial_indices = sample_evenly(range(len(dataset)), LAG_TRIAL_EPISODE_COUNT)
    other_indices = [index for index in range(len(dataset)) if index not in trial_indices]
    lag_cameras, completed_count = set(analyses), 0
    for indices in (trial_indices, other_indices):
        videos = [VideoKey(index, camera) for index in indices for camera in list_decodable_cameras(index)]
        results = map_jobs(analyze_video, iter_jobs(indices, lag_cameras), worker_count)
        for video, analysis in zip(videos, results, strict=True):
            if analysis.lag and indices is other_indices:
                # The report plots one of the trial episodes, and memory must not grow with the others.
                analysis = replace(analysis, lag=replace(analysis.lag, motion_trace=()))
            analyses[video.camera][video.episode_index] = analysis
            completed_count += 1
            progress("Analyzing frames", completed_count, len(dataset) * len(analyses))
        lag_cameras = {camera for camera, by_episode in analyses.items() if collect_lags(by_episode).by_episode}
    return analyses


def collect_lags(analyses: Mapping[int, VideoAnalysis]) -> CameraLags:
    """Return the lags in one camera's `analyses`. As in export, the episodes confirm each other's weak evidence."""
    estimates = {index: lag for index in sorted(analyses) if (lag := analyses[index].lag)}
    if not estimates:
        return CameraLags({}, LagEstimate("no_joint_motion"))
    supported_lags_ms = find_supported_lags_ms(list(estimates.values()))
    confirmed = {index: confirm_weak_lag(estimate, supported_lags_ms) for index, estimate in estimates.items()}
    by_episode = {index: estimate for index, estimate in confirmed.items() if estimate.is_poolable}
    return CameraLags(by_episode, pool_estimates(list(estimates.values())))


def check_cameras(dataset: Dataset, analyses: CameraAnalyses, lags: Mapping[str, CameraLags]) -> list[Finding]:
    """Return the image quality, decoding, lag and view findings from `analyses` and their `lags`."""
    image_timing = None
    # `check_provenance` reports a corrupt sidecar.
    with suppress(ClapboardError):
        image_timing = read_image_timing(dataset.directory)
    findings = [
        finding
        for camera in analyses
        for finding in _check_camera(dataset, camera, analyses[camera], lags[camera], image_timing)
    ]
    views_by_episode = {
        entry.index: {
            camera: view
            for camera, by_index in analyses.items()
            if index in by_index and (view := by_index[index].view)
        }
        for index, entry in enumerate(dataset.entries)
    }
    return [*findings, *check_views(views_by_episode)]


def _select_positions(values: Floats, joints: JointBaseline) -> Floats:
    """Return the columns of `values` that are positions, with angles unwrapped."""
    is_position = ~joints.is_rate & [not NON_POSITION_PATTERN.search(name) for name in joints.names]
    return joints.wrap.unwrap_angles(values)[:, is_position]


def _check_camera(
    dataset: Dataset,
    camera: str,
    analyses: Mapping[int, VideoAnalysis],
    camera_lags: CameraLags,
    image_timing: ImageTiming | None,
) -> Iterator[Finding]:
    """Report the image quality, decoding failures and lag of `camera`, from `analyses` by episode index."""
    baseline = estimate_camera_baseline([analysis.metrics for analysis in analyses.values()])
    lags, attempt_count = camera_lags.by_episode, sum(analysis.lag is not None for analysis in analyses.values())
    is_lag_expected = len(lags) >= max(MIN_MEASURED_LAG_FRACTION * attempt_count, MIN_COMPARED_EPISODE_COUNT)
    expected_lag_ms = 0.0
    if lags and image_timing and image_timing.timing == "arrival":
        # A latency that the export did not know adds to the stored age, and a live reader gets that too.
        expected_lag_ms = max(image_timing.image_ages_ms.get(camera, 0.0), camera_lags.pooled.lag_ms)
    lag_findings = {index: list(_check_lag(camera, lag, expected_lag_ms)) for index, lag in lags.items()}
    if lags and not any(lag_findings.values()):
        # A lag that is too small to report in any one episode can be significant in all of them together.
        yield from _check_lag(camera, camera_lags.pooled, expected_lag_ms)
    for index, analysis in analyses.items():
        entry = dataset.entries[index]
        findings = [
            _clamp_end_time(finding, entry.length / dataset.spec.fps)
            for finding in check_image_quality(camera, analysis.metrics, baseline)
        ]
        if failure := analysis.failure:
            findings.append(Finding("unreadable_video", "error", failure.message, camera, failure.time_s))
        if index in lags:
            findings += lag_findings[index]
        elif is_lag_expected and analysis.lag and analysis.lag.status in UNRELATED_STATUSES and not findings:
            # The other episodes cannot confirm a weak lag that differs from theirs, but it is the likely cause.
            if analysis.lag.status == "weak":
                findings += _check_lag(camera, analysis.lag, expected_lag_ms)
            if not findings:
                message = f"{camera} does not correlate with the joints, though it does in the other episodes."
                findings.append(Finding("unrelated_pictures", "warning", message, camera))
        yield from assign_episode(entry.index, findings)


def _clamp_end_time(finding: Finding, duration_s: float) -> Finding:
    """Limit `end_s` to the episode: a sampled frame covers the time until the next, which may be past the end."""
    return finding if finding.end_s is None else replace(finding, end_s=min(finding.end_s, duration_s))


def _check_lag(camera: str, lag: LagEstimate, expected_lag_ms: float) -> Iterator[Finding]:
    """Report `lag` if it is over LAG_WARNING_MS plus LAG_STANDARD_ERROR_COUNT errors from `expected_lag_ms`."""
    lower_bound_ms = abs(lag.lag_ms - expected_lag_ms) - LAG_STANDARD_ERROR_COUNT * lag.standard_error_ms
    if lower_bound_ms > LAG_WARNING_MS:
        direction = "behind" if lag.lag_ms > 0 else "ahead of"
        message = f"{camera} is {abs(lag.lag_ms):.0f} ± {lag.standard_error_ms:.0f} ms {direction} the joints."
        if expected_lag_ms:
            message += f" With this dataset's arrival timing, it should be {expected_lag_ms:.0f} ms behind."
        yield Finding("picture_lag", "error" if lower_bound_ms > LAG_ERROR_MS else "warning", message, camera)
