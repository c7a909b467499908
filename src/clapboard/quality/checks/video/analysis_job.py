"""The worker job that decodes one camera of one episode, and measures its frames and its lag behind the joints."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange

from clapboard.common.arrays import Bools, Floats, Ints, Pixels
from clapboard.dataset.errors import CorruptDatasetError
from clapboard.dataset.video.clips import FileClip, VideoClip
from clapboard.images.views.view import VIEW_FRAME_COUNT, View, build_view
from clapboard.quality.checks.sampling import sample_evenly
from clapboard.quality.checks.video.image_quality import ANALYSIS_WIDTH_PX, SAMPLE_RATE_HZ, FrameAnalyzer, FrameMetrics
from clapboard.timeline.latency.estimator.estimate import estimate_lag
from clapboard.timeline.latency.estimator.lag_search import MAX_LAG_S
from clapboard.timeline.latency.estimator.optical_flow import FlowExtractor
from clapboard.timeline.latency.result import LagEstimate

# The lag is measured on frames at about this rate, which in LeRobot's videos are the keyframes.
LAG_SAMPLE_RATE_HZ = 15
MIN_LAG_MOTION_S = 2.5
MIN_TRACKED_SIZE_PX = 32
# Expands limited-range luma (16 to 235) to 0 to 255.
FULL_RANGE_LOOKUP = np.clip((np.arange(256) - 16) * 255 / 219, 0, 255).round().astype(np.uint8)


@dataclass(frozen=True)
class VideoAnalysisJob:
    """The input of `analyze_video`."""

    clip: FileClip
    fps: float
    keyframe_rows: Ints
    # Decode every frame, to find corruption between the sampled ones.
    decode_all: bool
    # Per row, from `detect_arm_motion`. Empty if the joints are unknown.
    is_arm_moving: Bools
    # Shape [rows, joints]. None skips the lag measurement.
    joint_positions: Floats | None
    # The same for the action, which distinguishes a leader arm from its follower.
    commanded_positions: Floats | None
    # The lag is measured in the window of this duration that has the most motion.
    lag_budget_s: float


class DecodeFailure(NamedTuple):
    """Why decoding stopped before the end of a clip, and the time of the last frame that was analyzed."""

    message: str
    time_s: float


@dataclass(frozen=True)
class VideoAnalysis:
    """The output of `analyze_video`."""

    metrics: FrameMetrics
    # None if no measurement was attempted.
    lag: LagEstimate | None
    failure: DecodeFailure | None
    # None if no frame could be decoded.
    view: View | None = None
    # Whether the frames were compared with the arm's motion.
    has_joints: bool = False


def analyze_video(job: VideoAnalysisJob) -> VideoAnalysis:
    """Decode the frames of `job.clip` that the image checks and the lag measurement need, and measure them."""
    keyframe_rows = job.keyframe_rows[job.keyframe_rows < len(job.clip)]
    sampled_rows = set(_sample_rows(job, keyframe_rows, SAMPLE_RATE_HZ).tolist())
    view_rows = set(sample_evenly(sorted(sampled_rows), VIEW_FRAME_COUNT))
    tracked_rows = _select_lag_window(job, _sample_rows(job, keyframe_rows, LAG_SAMPLE_RATE_HZ))
    required_rows = sampled_rows | tracked_rows
    seek = not job.decode_all and required_rows <= set(keyframe_rows.tolist())

    analyzer, tracker, row, failure = FrameAnalyzer(), FlowExtractor(), 0, None
    view_frames = []
    try:
        for row, gray in _iter_gray_frames(job.clip, required_rows, seek=seek):
            if row in sampled_rows:
                analyzer.add_frame(row / job.fps, gray)
            if row in view_rows:
                view_frames.append(gray)
            if row in tracked_rows:
                tracker.add_frame(gray)
    except CorruptDatasetError as error:
        failure = DecodeFailure(error.cause, row / job.fps)
    lag = None
    if tracked_rows and not failure and job.joint_positions is not None:
        row_times_s = np.arange(len(job.joint_positions)) / job.fps
        measured = [(row_times_s, job.joint_positions)]
        commanded = [] if job.commanded_positions is None else [(row_times_s, job.commanded_positions)]
        frame_times_s = np.array(sorted(tracked_rows)) / job.fps
        lag = estimate_lag(tracker.get_flow(), frame_times_s, measured, commanded, -MAX_LAG_S)
    view = build_view(view_frames) if view_frames else None
    metrics = analyzer.compute_metrics(job.is_arm_moving, job.fps)
    return VideoAnalysis(metrics, lag, failure, view, has_joints=len(job.is_arm_moving) > 0)


def _sample_rows(job: VideoAnalysisJob, keyframe_rows: Ints, rate_hz: float) -> Ints:
    """Return rows at about `rate_hz`. They are keyframes if those are dense enough, so that no other is decoded."""
    stride = max(round(job.fps / rate_hz), 1)
    max_keyframe_interval = int(np.diff(keyframe_rows, prepend=0, append=len(job.clip)).max())
    candidates = keyframe_rows if max_keyframe_interval <= stride else np.arange(len(job.clip))
    return candidates[np.unique(candidates // stride, return_index=True)[1]]


def _select_lag_window(job: VideoAnalysisJob, rows: Ints) -> set[int]:
    """Return the `rows` inside the window with the most arm motion, or none if the lag cannot be measured."""
    shape, is_moving = job.clip.shape, job.is_arm_moving
    if job.joint_positions is None or job.fps < LAG_SAMPLE_RATE_HZ / 2 or is_moving.sum() < MIN_LAG_MOTION_S * job.fps:
        return set()
    if min(shape.width, shape.height, shape.height * ANALYSIS_WIDTH_PX / shape.width) < MIN_TRACKED_SIZE_PX:
        return set()
    window_length = min(round(job.lag_budget_s * job.fps), len(is_moving))
    cumulative_motion = np.r_[0, np.cumsum(is_moving)]
    start = int(np.argmax(cumulative_motion[window_length:] - cumulative_motion[:-window_length]))
    return set(rows[(rows >= start) & (rows < start + window_length)].tolist())


def _iter_gray_frames(clip: FileClip, rows: set[int], *, seek: bool) -> Iterator[tuple[int, Pixels]]:
    """Yield (row, downscaled grayscale frame) for `rows`, in order. Without `seek`, the whole video is decoded."""
    if not isinstance(clip, VideoClip):
        for row in sorted(rows):
            (rgb,) = clip.slice_rows(row, row + 1).rgb_frames()
            yield row, _downscale_image(np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8))
    elif seek:
        for row in sorted(rows):
            for frame in clip.slice_rows(row, row + 1).iter_video_frames():
                yield row, _convert_to_small_gray(frame)
    else:
        for row, frame in enumerate(clip.iter_video_frames()):
            if row in rows:
                yield row, _convert_to_small_gray(frame)


def _convert_to_small_gray(frame: av.VideoFrame) -> Pixels:
    """Return `frame` as a downscaled full-range grayscale image, using the luma plane directly where possible."""
    if frame.format.name != "yuv420p":
        return _downscale_image(np.asarray(frame.to_ndarray(format="gray"), np.uint8))
    luma = _downscale_image(np.frombuffer(frame.planes[0], np.uint8).reshape(frame.height, -1)[:, : frame.width])
    return luma if frame.color_range == ColorRange.JPEG else np.asarray(cv2.LUT(luma, FULL_RANGE_LOOKUP), np.uint8)


def _downscale_image(gray: Pixels) -> Pixels:
    height, width = gray.shape
    size = (min(width, ANALYSIS_WIDTH_PX), max(min(height, height * ANALYSIS_WIDTH_PX // width), 1))
    return np.asarray(cv2.resize(gray, size, interpolation=cv2.INTER_AREA), np.uint8)
