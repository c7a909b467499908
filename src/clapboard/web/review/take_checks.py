"""Run the motion and image checks of `clapboard check` on a take before it is exported."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.common.limits import MAX_EPISODE_DURATION_S
from clapboard.common.names import STATE
from clapboard.images.stream_info import read_stream_info
from clapboard.images.thumbnails import iter_gray_thumbnails
from clapboard.quality.checks.episode import check_episode, estimate_motion_baseline
from clapboard.quality.checks.findings import Finding
from clapboard.quality.checks.tables.joint_baseline import detect_arm_motion
from clapboard.quality.checks.tables.motion import compute_jerk
from clapboard.quality.checks.video.image_quality import (
    ANALYSIS_WIDTH_PX,
    SAMPLE_RATE_HZ,
    FrameAnalyzer,
    FrameMetrics,
    check_image_quality,
    estimate_camera_baseline,
)
from clapboard.timeline.rows import Rows
from clapboard.timeline.timeline import Timeline

# The baselines are estimated from a sample of takes. Images must be decoded, so they use fewer and shorter ones.
MAX_MOTION_BASELINE_TAKES = 15
MAX_CAMERA_BASELINE_TAKES = 5
CAMERA_BASELINE_DURATION_S = 10
# A take that would have more sampled frames is sampled at a lower rate.
MAX_SAMPLED_FRAME_COUNT = 1500


class Interval(NamedTuple):
    """Capture times, both included."""

    start_ns: int
    end_ns: int


class TimedFinding(NamedTuple):
    """A finding, and the part of the recording that it refers to."""

    finding: Finding
    interval: Interval


class TakeCheck(NamedTuple):
    """The warnings and errors of a take by start time, and the result of `compute_jerk` for its motion."""

    findings: list[TimedFinding]
    jerk: float | None


class TakeChecker:
    """Checks takes of one recording against baselines from its other takes, and caches the results."""

    def __init__(self, timeline: Timeline, baseline_intervals: Sequence[Interval]) -> None:
        self._timeline, self._fps = timeline, timeline.rig.fps
        self._check_cache: dict[Interval, TakeCheck] = {}
        intervals = _subsample_evenly(baseline_intervals, MAX_MOTION_BASELINE_TAKES)
        numeric_keys = [key for key in timeline.rig.features if key not in timeline.cameras]
        self._motion_baseline = estimate_motion_baseline(
            [self._build_rows(interval).values for interval in intervals],
            {key: timeline.get_column_names(key) for key in numeric_keys},
            self._fps,
        )
        camera_rows = [
            self._build_rows(interval, CAMERA_BASELINE_DURATION_S)
            for interval in _subsample_evenly(intervals, MAX_CAMERA_BASELINE_TAKES)
        ]
        self._camera_baselines = {
            key: estimate_camera_baseline([self._measure_frames(key, rows) for rows in camera_rows])
            for key, track in timeline.cameras.items()
            if not read_stream_info(track.stream).is_depth
        }

    def check_interval(self, interval: Interval) -> TakeCheck:
        """Check the take that covers `interval`."""
        if interval not in self._check_cache:
            rows = self._build_rows(interval)
            findings = check_episode(rows.values, self._motion_baseline, self._fps)
            for key, baseline in self._camera_baselines.items():
                findings += check_image_quality(key, self._measure_frames(key, rows), baseline)
            results = [_locate_finding(finding, interval) for finding in findings if finding.severity != "info"]
            results.sort(key=lambda result: result.interval.start_ns)
            self._check_cache[interval] = TakeCheck(results, self._compute_jerk(rows))
        return self._check_cache[interval]

    def _compute_jerk(self, rows: Rows) -> float | None:
        feature = self._motion_baseline.primary_feature
        if feature is None:
            return None
        return compute_jerk(rows.values[feature].astype(np.float64), self._motion_baseline.joints[feature], self._fps)

    def _build_rows(self, interval: Interval, max_duration_s: float = MAX_EPISODE_DURATION_S) -> Rows:
        end_ns = min(interval.end_ns, interval.start_ns + round(max_duration_s * NS_PER_S))
        return self._timeline.build_rows(interval.start_ns, end_ns, self._fps)

    def _measure_frames(self, camera_key: str, rows: Rows) -> FrameMetrics:
        """Decode a sample of the frames that `rows` show, and return their metrics."""
        stride = max(round(self._fps / SAMPLE_RATE_HZ), len(rows) // MAX_SAMPLED_FRAME_COUNT, 1)
        stream, frame_indexes = self._timeline.cameras[camera_key].stream, rows.frames[camera_key][::stride]
        analyzer = FrameAnalyzer()
        for index, gray in enumerate(iter_gray_thumbnails(stream, frame_indexes, ANALYSIS_WIDTH_PX)):
            if gray is not None:
                analyzer.add_frame(index * stride / self._fps, gray)
        is_arm_moving = np.zeros(0, bool)
        if state_baseline := self._motion_baseline.joints.get(STATE):
            is_arm_moving = detect_arm_motion(rows.values[STATE].astype(np.float64), state_baseline, self._fps)
        return analyzer.compute_metrics(is_arm_moving, self._fps)


def _subsample_evenly(intervals: Sequence[Interval], max_count: int) -> Sequence[Interval]:
    return intervals[:: max(ceil(len(intervals) / max_count), 1)]


def _locate_finding(finding: Finding, take_interval: Interval) -> TimedFinding:
    """Convert the finding's times, which count from the take's start. One without a time covers the entire take."""
    if finding.time_s is None:
        return TimedFinding(finding, take_interval)
    times_s = finding.time_s, finding.time_s if finding.end_s is None else finding.end_s
    times_ns = [min(take_interval.start_ns + round(time_s * NS_PER_S), take_interval.end_ns) for time_s in times_s]
    return TimedFinding(finding, Interval(*times_ns))
