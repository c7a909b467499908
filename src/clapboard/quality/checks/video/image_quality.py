"""Detects black, overexposed, frozen and blurred video from small grayscale frames sampled at SAMPLE_RATE_HZ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from clapboard.common.arrays import Bools, Floats, Floats32, Pixels
from clapboard.episodes.segmentation.motion import find_runs
from clapboard.quality.checks.findings import Finding, Severity
from clapboard.quality.checks.video.sharpness import SCALE_COUNT, detect_blur, measure_sharpness

ANALYSIS_WIDTH_PX = 160
SAMPLE_RATE_HZ = 5
# (width, height)
MEAN_IMAGE_SIZE = (16, 12)

# Gray levels from 0 to 255, and the fraction of pixels beyond them that makes a frame black or white.
BLACK_LEVEL, MIN_BLACK_FRACTION = 20, 0.98
WHITE_LEVEL, MIN_WHITE_FRACTION = 245, 0.6
# A white table can fill most of a good frame, so white is an error only if the whole mean image exceeds this level.
MIN_OVEREXPOSED_LEVEL = 200
# Changes between frames, in gray levels. A live camera that sees a static scene still has more noise than a repeat.
MAX_STATIC_CHANGE = 2
MAX_REPEATED_FRAME_CHANGE = 1

MIN_FROZEN_S = 0.55
MIN_BLURRED_S = 1.5
# A black, white or frozen interval is an error if it lasts this long, or for the whole episode.
MIN_ERROR_DURATION_S = 1.0
# The arm moved between two frames if it moved in this fraction of the rows between them.
MIN_MOVING_ROW_FRACTION = 0.6
# The arm is visible to a camera whose image changes in this fraction of the frames in which the arm moved.
MIN_ARM_VISIBILITY_FRACTION = 0.85


@dataclass(frozen=True)
class FrameMetrics:
    """Measurements of one camera in one episode. All arrays but `mean_image` have one entry per sampled frame."""

    times_s: Floats
    is_black: Bools
    is_white: Bools
    # Shape [frames, SCALE_COUNT].
    sharpness: Floats
    # The largest change of any 3x3 patch since the previous frame, in gray levels.
    max_change: Floats
    # Whether the arm moved since the previous frame.
    arm_moved: Bools
    # The mean of all frames at MEAN_IMAGE_SIZE, flattened.
    mean_image: Floats32

    @property
    def is_well_exposed(self) -> Bools:
        """Whether each frame is neither black nor white."""
        return ~self.is_black & ~self.is_white

    @property
    def duration_s(self) -> float:
        """The time from the first frame to the last."""
        return float(self.times_s[-1] - self.times_s[0])

    @property
    def frame_interval_s(self) -> float:
        """The mean time between sampled frames."""
        return self.duration_s / max(len(self.times_s) - 1, 1)


@dataclass(frozen=True)
class CameraBaseline:
    """The properties of one camera in a typical episode."""

    median_sharpness: Floats
    is_arm_visible: bool


class _Interval(NamedTuple):
    start_s: float
    end_s: float

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


class FrameAnalyzer:
    """Accumulates the `FrameMetrics` of a video without retaining its frames."""

    def __init__(self) -> None:
        self._times_s: list[float] = []
        self._is_black: list[bool] = []
        self._is_white: list[bool] = []
        self._max_changes: list[float] = []
        self._sharpness: list[tuple[float, float]] = []
        self._previous_smoothed: Pixels | None = None
        self._image_sum = np.zeros(MEAN_IMAGE_SIZE[::-1], np.float32)

    def add_frame(self, time_s: float, gray: Pixels) -> None:
        """Measure the next frame. `gray` is a full-range grayscale image about ANALYSIS_WIDTH_PX wide."""
        smoothed, previous = np.asarray(cv2.blur(gray, (3, 3)), np.uint8), self._previous_smoothed
        self._times_s.append(time_s)
        self._is_black.append(bool(np.count_nonzero(gray < BLACK_LEVEL) / gray.size > MIN_BLACK_FRACTION))
        self._is_white.append(bool(np.count_nonzero(gray > WHITE_LEVEL) / gray.size > MIN_WHITE_FRACTION))
        self._max_changes.append(np.inf if previous is None else cv2.norm(smoothed, previous, cv2.NORM_INF))
        self._sharpness.append(measure_sharpness(gray))
        self._previous_smoothed = smoothed
        self._image_sum += cv2.resize(gray, MEAN_IMAGE_SIZE, interpolation=cv2.INTER_AREA)

    def compute_metrics(self, is_arm_moving: Bools, fps: float) -> FrameMetrics:
        """Return the metrics of the frames added so far.

        `is_arm_moving` is the result of `detect_arm_motion` for rows at `fps`, or empty if the joints are unknown.
        """
        times_s = np.array(self._times_s, np.float64)
        rows = np.clip(np.round(times_s * fps).astype(int), 0, len(is_arm_moving))
        moving_row_counts = np.diff(np.r_[0, np.cumsum(is_arm_moving)][rows], prepend=0)
        return FrameMetrics(
            times_s=times_s,
            is_black=np.array(self._is_black, bool),
            is_white=np.array(self._is_white, bool),
            sharpness=np.array(self._sharpness, np.float64).reshape(-1, SCALE_COUNT),
            max_change=np.array(self._max_changes, np.float64),
            arm_moved=moving_row_counts > MIN_MOVING_ROW_FRACTION * np.diff(rows, prepend=0),
            mean_image=np.asarray(self._image_sum.ravel() / max(len(times_s), 1), np.float32),
        )


def estimate_camera_baseline(episodes: Sequence[FrameMetrics]) -> CameraBaseline:
    """Estimate one camera's baseline from the well-exposed frames of `episodes`, which may be a single episode."""
    sharpness_medians, visibility_fractions = [], []
    for metrics in episodes:
        is_well_exposed = metrics.is_well_exposed
        if is_well_exposed.any():
            sharpness_medians.append(np.median(metrics.sharpness[is_well_exposed], axis=0))
        changes = metrics.max_change[is_well_exposed & metrics.arm_moved]
        if len(changes):
            visibility_fractions.append(float(np.mean(changes > MAX_STATIC_CHANGE)))
    return CameraBaseline(
        median_sharpness=np.median(sharpness_medians or [np.zeros(SCALE_COUNT)], axis=0),
        is_arm_visible=bool(np.median(visibility_fractions or [0]) > MIN_ARM_VISIBILITY_FRACTION),
    )


def check_image_quality(camera: str, metrics: FrameMetrics, baseline: CameraBaseline) -> Iterator[Finding]:
    """Yield the longest black, overexposed, frozen and blurred interval of `camera` in one episode."""
    if not len(metrics.times_s):
        return
    if black := _find_longest_interval(metrics, find_runs(metrics.is_black).tolist()):
        yield Finding("black", _get_severity(metrics, black), f"{camera} is black.", camera, *black)
    if white := _find_longest_interval(metrics, find_runs(metrics.is_white).tolist()):
        severity = _get_severity(metrics, white) if metrics.mean_image.min() > MIN_OVEREXPOSED_LEVEL else "warning"
        yield Finding("blown_out", severity, f"{camera} is mostly pure white.", camera, *white)
    yield from _check_frozen(camera, metrics, baseline)
    is_blurred = detect_blur(metrics.sharpness, baseline.median_sharpness) & metrics.is_well_exposed
    blurred = _find_longest_interval(metrics, find_runs(is_blurred).tolist())
    if blurred and blurred.duration_s >= MIN_BLURRED_S:
        yield Finding("blurred", "warning", f"{camera} is blurred.", camera, *blurred)


def _check_frozen(camera: str, metrics: FrameMetrics, baseline: CameraBaseline) -> Iterator[Finding]:
    """Report the longest static interval while the arm moves or, if the arm is not visible, a wholly static clip."""
    times_s, interval_s = metrics.times_s, metrics.frame_interval_s
    static_runs = find_runs((metrics.max_change <= MAX_STATIC_CHANGE) & metrics.is_well_exposed).tolist()
    if not baseline.is_arm_visible:
        # The first frame has no predecessor, so it is never static.
        if len(times_s) > SAMPLE_RATE_HZ and static_runs == [[1, len(times_s) - 1]]:
            yield Finding("frozen", "warning", f"{camera} shows the same image throughout.", camera)
        return
    frozen_runs = [
        (first, last)
        for first, last in static_runs
        if metrics.arm_moved[first : last + 1].sum() * interval_s >= MIN_FROZEN_S
    ]
    if frozen := _find_longest_interval(metrics, frozen_runs):
        # Unless the frames are repeats, the arm may only have left the field of view.
        changes = metrics.max_change[(times_s >= frozen.start_s) & (times_s < frozen.end_s)]
        severity = _get_severity(metrics, frozen) if np.median(changes) <= MAX_REPEATED_FRAME_CHANGE else "warning"
        message = f"{camera} is frozen while the arm moves."
        yield Finding("frozen", severity, message, camera, frozen.start_s - interval_s, frozen.end_s)


def _find_longest_interval(metrics: FrameMetrics, runs: Sequence[Sequence[int]]) -> _Interval | None:
    """Return the time range of the longest of `runs`, which are inclusive (first, last) frame indices."""
    times_s, interval_s = metrics.times_s, metrics.frame_interval_s
    intervals = (_Interval(float(times_s[first]), float(times_s[last]) + interval_s) for first, last in runs)
    return max(intervals, key=lambda interval: interval.duration_s, default=None)


def _get_severity(metrics: FrameMetrics, interval: _Interval) -> Severity:
    return "error" if interval.duration_s >= min(MIN_ERROR_DURATION_S, metrics.duration_s) else "warning"
