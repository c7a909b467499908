"""Checks of video files that use only their packet sizes and timestamps, and decode no frame."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Floats, Ints
from clapboard.common.process_pool import map_jobs
from clapboard.common.progress import Progress
from clapboard.dataset.errors import CorruptDatasetError, translate_read_errors
from clapboard.dataset.lerobot.layout import TIMESTAMP_TOLERANCE_S
from clapboard.dataset.lerobot.metadata import get_video_info
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.video.frame_index import FrameIndex, read_frame_index, scan_frame_index
from clapboard.quality.checks.findings import Finding, assign_episode, format_count

# For less video, starting worker processes costs more time than it saves.
MAX_SERIAL_FRAME_COUNT = 40_000
# With more files than this, each job reads several, to reduce the overhead per job.
MAX_UNBATCHED_FILE_COUNT = 64
FILES_PER_JOB = 8
# Absorbs rounding in the stored start and end times of an episode.
BOUNDARY_MARGIN_FRAMES = 0.25
# Packet sizes identify a video only if they vary this much. Blank videos have equal sizes without being copies.
MIN_DISTINCT_SIZE_FRACTION = 1 / 3
MIN_DISTINCT_SIZE_COUNT = 15


class VideoKey(NamedTuple):
    """Identifies the video of one camera in one episode."""

    # Index in `Dataset.entries`.
    episode_index: int
    camera: str


class FrameIndexJob(NamedTuple):
    """Video files for one worker process, and the function that reads the frame index of each."""

    read_index: Callable[[Path], FrameIndex]
    paths: list[Path]


def read_frame_indexes(job: FrameIndexJob) -> list[FrameIndex | str]:
    """Return, for each file of `job`, its frame index or the reason why it cannot be read."""
    results: list[FrameIndex | str] = []
    for path in job.paths:
        try:
            with translate_read_errors(path):
                results.append(job.read_index(path))
        except CorruptDatasetError as error:
            results.append(error.cause)
    return results


def check_video_files(
    dataset: Dataset, row_counts: Mapping[int, int], workers: int | None, progress: Progress, *, index_only: bool
) -> tuple[list[Finding], dict[VideoKey, Ints]]:
    """Return the findings of all video files, and the keyframe rows of each video that has no error.

    `row_counts` has the number of rows in each episode's table. With `index_only`, only the MP4 index is read, which
    is faster but cannot detect corrupt packets, and no keyframe rows are returned.
    """
    videos_by_path: dict[Path, list[VideoKey]] = defaultdict(list)
    for index, entry in enumerate(dataset.entries):
        for camera, span in entry.videos.items():
            videos_by_path[span.path].append(VideoKey(index, camera))
    paths, fps = list(videos_by_path), dataset.spec.fps
    is_large = not index_only and sum(row_counts.values()) * len(dataset.spec.cameras) > MAX_SERIAL_FRAME_COUNT
    frame_indexes = _iter_frame_indexes(paths, workers if is_large else 1, index_only=index_only)

    findings: list[Finding] = []
    keyframe_rows: dict[VideoKey, Ints] = {}
    video_by_fingerprint: dict[int, VideoKey] = {}
    for completed_count, (path, frame_index) in enumerate(zip(paths, frame_indexes, strict=True), 1):
        progress("Reading videos", completed_count, len(paths))
        for video in videos_by_path[path]:
            entry, camera = dataset.entries[video.episode_index], video.camera
            if isinstance(frame_index, str):
                findings.append(Finding("unreadable_video", "error", frame_index, camera, episode=entry.index))
                continue
            span = entry.videos[camera]
            is_whole_file = len(videos_by_path[path]) == 1 and span.from_s == 0
            frames = slice(None) if is_whole_file else _find_frame_range(frame_index, span.from_s, span.to_s, fps)
            times_s, packet_sizes = frame_index.times_s[frames] - span.from_s, frame_index.packet_sizes[frames]
            video_findings = [
                *_check_format(dataset, camera, frame_index),
                *_check_frames(camera, times_s, packet_sizes, row_counts.get(video.episode_index, entry.length), fps),
            ]
            if not index_only and all(finding.severity != "error" for finding in video_findings):
                keyframe_times_s = times_s[frame_index.is_keyframe[frames]]
                keyframe_rows[video] = np.unique(np.round(keyframe_times_s * fps).astype(np.int64))
            fingerprint = _compute_fingerprint(packet_sizes)
            if fingerprint is not None and (original := video_by_fingerprint.setdefault(fingerprint, video)) != video:
                original_episode = dataset.entries[original.episode_index].index
                message = f"{camera} is the same video as {original.camera} of episode {original_episode}."
                video_findings.append(Finding("same_video", "warning", message, camera))
            findings += assign_episode(entry.index, video_findings)
    return findings, keyframe_rows


def _iter_frame_indexes(paths: list[Path], workers: int | None, *, index_only: bool) -> Iterator[FrameIndex | str]:
    """Yield the result of `read_frame_indexes` for each of `paths`, in order."""
    read_index = read_frame_index if index_only else scan_frame_index
    batch_size = FILES_PER_JOB if len(paths) > MAX_UNBATCHED_FILE_COUNT else 1
    jobs = [FrameIndexJob(read_index, paths[start : start + batch_size]) for start in range(0, len(paths), batch_size)]
    for batch in map_jobs(read_frame_indexes, jobs, workers):
        yield from batch


def _find_frame_range(frame_index: FrameIndex, start_s: float, end_s: float, fps: float) -> slice:
    margin_s = BOUNDARY_MARGIN_FRAMES / fps
    return slice(*np.searchsorted(frame_index.times_s, [start_s - margin_s, end_s - margin_s]))


def _compute_fingerprint(packet_sizes: Ints) -> int | None:
    """Return a hash of `packet_sizes`, or None if they vary too little to identify the video."""
    # The first packet may also hold the encoder's settings.
    sizes = packet_sizes[1:]
    is_distinctive = len(set(sizes.tolist())) > max(MIN_DISTINCT_SIZE_FRACTION * len(sizes), MIN_DISTINCT_SIZE_COUNT)
    return hash(sizes.tobytes()) if is_distinctive else None


def _check_format(dataset: Dataset, camera: str, frame_index: FrameIndex) -> Iterator[Finding]:
    """Compare the frame size and the codec of a video file with the metadata of `camera`."""
    shape, declared_codec = dataset.spec.cameras[camera], get_video_info(dataset.features[camera]).get("video.codec")
    width, height = frame_index.frame_size
    if (width, height) != (shape.width, shape.height):
        message = f"{camera} is {width}x{height}, and the metadata says {shape.width}x{shape.height}."
        yield Finding("video_format", "error", message, camera)
    if declared_codec not in (None, frame_index.codec):
        message = f"{camera} is {frame_index.codec}, and the metadata says {declared_codec}."
        yield Finding("video_format", "warning", message, camera)


def _check_frames(camera: str, times_s: Floats, packet_sizes: Ints, row_count: int, fps: float) -> Iterator[Finding]:
    """Check that no packet is corrupt, and that each row has a frame. `times_s` counts from the episode's start."""
    corrupt_frames = np.flatnonzero(packet_sizes == 0)
    if corrupt_frames.size:
        message = f"{camera} has {format_count(len(corrupt_frames), 'corrupt frame')}."
        yield Finding("unreadable_video", "error", message, camera, times_s[corrupt_frames[0]])
    count_message = f"{camera} has {format_count(len(times_s), 'frame')} for {format_count(row_count, 'row')}."
    if len(times_s) < row_count:
        yield Finding("video_length", "error", count_message, camera, len(times_s) / fps)
        return
    row_times_s = np.arange(row_count) / fps
    nearest_frames = np.minimum(np.searchsorted(times_s, row_times_s - TIMESTAMP_TOLERANCE_S), len(times_s) - 1)
    unmatched_rows = np.flatnonzero(np.abs(times_s[nearest_frames] - row_times_s) > TIMESTAMP_TOLERANCE_S)
    if unmatched_rows.size:
        rows_text = format_count(len(unmatched_rows), "row")
        message = f"{camera} has no frame at the timestamp of {rows_text}, so LeRobot cannot load them."
        yield Finding("video_length", "error", message, camera, row_times_s[unmatched_rows[0]])
    elif len(times_s) > row_count:
        yield Finding("video_length", "warning", count_message, camera, row_count / fps)
