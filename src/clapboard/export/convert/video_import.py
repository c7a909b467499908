"""Produces the videos of imported episodes: copies those that LeRobot reads correctly, and encodes the others."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from clapboard.common.process_pool import map_jobs
from clapboard.common.progress import Progress
from clapboard.dataset.errors import translate_read_errors
from clapboard.dataset.lerobot.layout import ENCODER_KEYS
from clapboard.dataset.model import EncodedVideo
from clapboard.dataset.video.clips import VideoClip
from clapboard.dataset.video.encoder_settings import build_video_info, select_encoder
from clapboard.dataset.video.histogram import FRAME_STRIDE, PixelHistogram
from clapboard.dataset.video.packets import find_copyable_codec, iter_clip_packets
from clapboard.dataset.video.pixel_levels import DEFAULT_DEPTH_INFO
from clapboard.dataset.video.remux import remux_packets
from clapboard.export.encoding.jobs import VideoJob, encode_videos


class _CopyJob(NamedTuple):
    video_job: VideoJob
    output_path: Path


def import_videos(
    jobs: Sequence[VideoJob], output_directory: Path, worker_count: int | None, progress: Progress
) -> tuple[list[EncodedVideo], int]:
    """Return one video in `output_directory` per job, and the number that were copied instead of encoded."""
    candidate_indices = [index for index, job in enumerate(jobs) if isinstance(job.clip, VideoClip)]
    copy_jobs = (_CopyJob(jobs[index], output_directory / f"copy-{index}.mp4") for index in candidate_indices)
    videos = {}
    for result_index, video in enumerate(map_jobs(_try_copy_video, copy_jobs, worker_count)):
        progress("Copying video", result_index + 1, len(candidate_indices))
        if video:
            videos[candidate_indices[result_index]] = video
    copied_count = len(videos)
    remaining_jobs = {index: job for index, job in enumerate(jobs) if index not in videos}
    encoded_videos = encode_videos(list(remaining_jobs.values()), output_directory, worker_count, progress=progress)
    videos.update(zip(remaining_jobs, encoded_videos, strict=True))
    return [videos[index] for index in range(len(jobs))], copied_count


def _try_copy_video(copy_job: _CopyJob) -> EncodedVideo | None:
    """Copy the packets of the job's clip to its output path. Returns None if the clip must be re-encoded instead."""
    job, output_path = copy_job
    clip = job.clip
    assert isinstance(clip, VideoClip)
    has_custom_depth_scale = any(
        clip.info.get(name, default) != default
        for name, default in DEFAULT_DEPTH_INFO.items()
        if name.startswith("video.")
    )
    if has_custom_depth_scale or find_copyable_codec(clip) != select_encoder(job.shape, job.codec).codec:
        return None
    # Remuxing gives every file the same time base, without which LeRobot's merge loses frames.
    remux_packets(iter_clip_packets(clip), output_path, job.fps)
    histogram = PixelHistogram(len(clip), job.shape.depth)
    with translate_read_errors(clip.path):
        for row in range(0, len(clip), FRAME_STRIDE):
            row_clip = clip.slice_rows(row, row + 1)
            (pixels,) = row_clip.iter_depth_codes() if job.shape.depth else row_clip.yuv_frames()
            histogram.add_frame(row, pixels)
    # The source's encoder settings are unknown, so none are declared.
    info = build_video_info(job.shape, job.fps, job.codec)
    info = {name: value for name, value in info.items() if name not in ENCODER_KEYS}
    return EncodedVideo(output_path, len(clip), histogram.counts, frozenset(), info)
