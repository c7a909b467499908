"""Assigns the episodes' videos to the video files of a dataset, and concatenates those that share a file."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from clapboard.dataset.lerobot.layout import BYTES_PER_MB, MAX_VIDEO_FILE_MB

# An export carries a video that has its own file over to the next dataset without copying it. Concatenation copies it,
# which is worthwhile only if the dataset would otherwise have very many small files.
MAX_UNPACKED_EPISODE_COUNT = 200
MAX_PACKABLE_BYTES_PER_EPISODE = 2 * BYTES_PER_MB
# LeRobot 0.4 looks up frames by float32 time, and misses some that are more than 1024 s into a file.
MAX_PACKED_DURATION_S = 1000


@dataclass(frozen=True)
class VideoFile:
    """One video file to create at `output_path`, from the encoded videos at `source_paths`."""

    source_paths: tuple[Path, ...]
    output_path: Path
    fps: float


def group_videos(
    sizes_bytes: Sequence[int],
    durations_s: Sequence[float],
    episode_counts: Sequence[int] | None = None,
    can_concatenate: Callable[[int, int], bool] | None = None,
) -> list[list[int]]:
    """Return, for each output file of one camera, the indices of the consecutive videos that it holds.

    The three sequences have one entry per video. `episode_counts` defaults to 1, and is higher for a video that was
    packed before. If `can_concatenate(previous_index, index)` is given, a false result starts a new file.
    """
    episode_counts = episode_counts or [1] * len(sizes_bytes)
    has_many_episodes = sum(episode_counts) > MAX_UNPACKED_EPISODE_COUNT
    groups: list[list[int]] = []
    remaining_bytes, remaining_s, is_group_open = 0, 0.0, False
    videos = zip(sizes_bytes, durations_s, episode_counts, strict=True)
    for index, (size_bytes, duration_s, episode_count) in enumerate(videos):
        is_packable = has_many_episodes and size_bytes < MAX_PACKABLE_BYTES_PER_EPISODE * episode_count
        fits_group = is_group_open and is_packable and size_bytes <= remaining_bytes and duration_s <= remaining_s
        if not fits_group or (can_concatenate and not can_concatenate(index - 1, index)):
            groups.append([])
            remaining_bytes, remaining_s = MAX_VIDEO_FILE_MB * BYTES_PER_MB, MAX_PACKED_DURATION_S
        groups[-1].append(index)
        remaining_bytes -= size_bytes
        remaining_s -= duration_s
        is_group_open = is_packable
    return groups


def write_video_files(files: Sequence[VideoFile], workers: int | None) -> None:
    """Create each file by moving its only source, or by concatenating its sources in one of `workers` processes.

    The sources no longer exist afterward.
    """
    for directory in {file.output_path.parent for file in files}:
        directory.mkdir(parents=True, exist_ok=True)
    for file in files:
        if len(file.source_paths) == 1:
            shutil.move(file.source_paths[0], file.output_path)
    if packed_files := [file for file in files if len(file.source_paths) > 1]:
        from clapboard.common.process_pool import map_jobs

        list(map_jobs(_concatenate_sources, packed_files, workers))


def _concatenate_sources(file: VideoFile) -> None:
    from clapboard.dataset.video.remux import concatenate_videos

    concatenate_videos(file.source_paths, file.output_path, file.fps)
    for path in file.source_paths:
        path.unlink()
