"""Encode videos in parallel, on local cores or on a Ray cluster, reusing cached ones."""

import io
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from clapboard.common.arrays import Ints
from clapboard.common.files.operations import copy_file
from clapboard.common.process_pool import map_jobs
from clapboard.common.progress import Progress, ignore_progress
from clapboard.dataset.model import CameraShape, Codec, EncodedVideo
from clapboard.dataset.video.encoder_settings import QUANTIZERS_BY_DETAIL, build_video_info, select_encoder
from clapboard.dataset.video.remux import concatenate_videos
from clapboard.export.encoding.cache import VideoCache
from clapboard.images.clip import Clip
from clapboard.images.recorded_clip import RecordedClip

ENCODING_STAGE = "Encoding video"
# Videos are encoded in chunks, so that one long episode uses every core and memory stays constant. Chunk boundaries
# depend only on the video, never on the number of workers, so its bytes are the same wherever it is encoded.
PIXELS_PER_CHUNK = 200 * 640 * 480
MAX_FRAMES_PER_CHUNK = 2000
# Chunk lengths are a multiple of this, so that keyframes and the frames sampled for statistics stay evenly spaced.
_CHUNK_FRAME_MULTIPLE = 8


@dataclass(frozen=True)
class VideoJob:
    """The video to encode for one camera of one episode."""

    clip: Clip
    shape: CameraShape
    fps: float
    codec: Codec

    def compute_cache_key(self) -> str:
        """Return a digest that is equal only for jobs that produce the same file."""
        encoder = select_encoder(self.shape, self.codec)
        values = {
            "clip": self.clip.compute_digest(),
            "width": int(self.shape.width),
            "height": int(self.shape.height),
            "is_depth": bool(self.shape.depth),
            "fps": float(self.fps),
            "library": encoder.library,
            "options": encoder.options,
            "quantizers": QUANTIZERS_BY_DETAIL,
            "frames_per_chunk": self._compute_frames_per_chunk(),
            "pyav_version": _read_pyav_version(),
        }
        return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())

    def compute_chunk_starts(self) -> range:
        """Return the first row of each chunk."""
        return range(0, len(self.clip), self._compute_frames_per_chunk())

    def iter_chunk_jobs(self) -> Iterator["VideoJob"]:
        """Yield one job per chunk, in order."""
        starts = self.compute_chunk_starts()
        for start in starts:
            yield replace(self, clip=self.clip.slice_rows(start, min(start + starts.step, starts.stop)))

    def _compute_frames_per_chunk(self) -> int:
        frame_count = min(PIXELS_PER_CHUNK // int(self.shape.width * self.shape.height), MAX_FRAMES_PER_CHUNK)
        return max(1, frame_count // _CHUNK_FRAME_MULTIPLE) * _CHUNK_FRAME_MULTIPLE


@dataclass(frozen=True)
class VideoChunk:
    """One encoded chunk, as a worker returns it."""

    mp4_bytes: bytes
    frame_count: int
    histogram: Ints
    corrupt_frames: frozenset[int]


def encode_chunk(job: VideoJob) -> VideoChunk:
    """Encode all of `job.clip` in this process, into an MP4 file in memory."""
    from clapboard.dataset.video.encoder import encode_clip

    mp4_bytes, histogram = encode_clip(job.clip, job.shape, job.fps, job.codec)
    return VideoChunk(mp4_bytes, len(job.clip), histogram, job.clip.corrupt_frames)


def encode_videos(
    jobs: Sequence[VideoJob],
    output_directory: Path,
    worker_count: int | None = None,
    ray_address: str | None = None,
    progress: Progress = ignore_progress,
    cache_directory: Path | None = None,
) -> list[EncodedVideo]:
    """Return one video per job, each with its own path in `output_directory`.

    Each video is cached as soon as it is complete, so an interrupted export resumes. `cache_directory` replaces the
    user's cache with a temporary one, as `VideoCache` describes. `progress` counts only the frames that have to be
    encoded.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    video_cache = VideoCache(cache_directory)
    keys = [job.compute_cache_key() for job in jobs]
    paths = [output_directory / f"{index}-{key}.mp4" for index, key in enumerate(keys)]
    # Identical jobs are encoded once, to the path of the first.
    jobs_by_key = dict(zip(keys, jobs, strict=True))
    first_paths = dict(zip(reversed(keys), reversed(paths), strict=True))

    cached_videos = video_cache.fetch_videos(first_paths)
    videos = {key: video for key, video in cached_videos.items() if not _has_restored_frames(jobs_by_key[key], video)}
    missing_jobs = {key: job for key, job in jobs_by_key.items() if key not in videos}
    if missing_jobs:
        with closing(_encode_chunks(list(missing_jobs.values()), worker_count, ray_address, progress)) as chunks:
            for key, job in missing_jobs.items():
                videos[key] = _concatenate_chunks(
                    job, islice(chunks, len(job.compute_chunk_starts())), first_paths[key]
                )
                video_cache.add_video(key, videos[key])
        video_cache.evict_videos()

    for key, path in zip(keys, paths, strict=True):
        if path != first_paths[key]:
            copy_file(first_paths[key], path)
    return [replace(videos[key], path=path) for key, path in zip(keys, paths, strict=True)]


@cache
def _read_pyav_version() -> str:
    """Return PyAV's version without the cost of importing it.

    Each PyAV wheel bundles its own encoders, and videos from different versions may not concatenate.
    """
    from importlib import metadata

    try:
        return metadata.version("av")
    except metadata.PackageNotFoundError:
        return ""


def _has_restored_frames(job: VideoJob, cached_video: EncodedVideo) -> bool:
    """Return whether a frame that was corrupt when `cached_video` was encoded decodes now.

    A corrupt copy of a recording has the stored checksums of the intact one, and therefore the same cache key.
    """
    if not cached_video.corrupt_frames or not isinstance(job.clip, RecordedClip):
        return False
    images = job.clip.reader.iter_images(np.array(sorted(cached_video.corrupt_frames)))
    return any(image is not None for image in images)


def _encode_chunks(
    jobs: Sequence[VideoJob], worker_count: int | None, ray_address: str | None, progress: Progress
) -> Generator[VideoChunk, None, None]:
    """Yield the chunks of all `jobs` in order, encoded on the Ray cluster if `ray_address` is set."""
    chunk_jobs = (chunk_job for job in jobs for chunk_job in job.iter_chunk_jobs())
    if ray_address:
        from clapboard.export.encoding.ray_backend import map_on_ray

        chunks = map_on_ray(encode_chunk, chunk_jobs, ray_address)
    else:
        chunks = map_jobs(encode_chunk, chunk_jobs, worker_count)
    encoded_count, total_count = 0, sum(len(job.clip) for job in jobs)
    progress(ENCODING_STAGE, encoded_count, total_count)
    with closing(chunks):
        for chunk in chunks:
            encoded_count += chunk.frame_count
            progress(ENCODING_STAGE, encoded_count, total_count)
            yield chunk


def _concatenate_chunks(job: VideoJob, chunks: Iterable[VideoChunk], output_path: Path) -> EncodedVideo:
    """Write the `chunks` of `job` to `output_path` without re-encoding, consuming them one at a time."""
    histograms: list[Ints] = []
    corrupt_frames: set[int] = set()

    def iter_chunk_files() -> Iterator[io.BytesIO]:
        for chunk in chunks:
            histograms.append(chunk.histogram)
            corrupt_frames.update(chunk.corrupt_frames)
            yield io.BytesIO(chunk.mp4_bytes)

    concatenate_videos(iter_chunk_files(), output_path, job.fps)
    info = build_video_info(job.shape, job.fps, job.codec)
    return EncodedVideo(output_path, len(job.clip), np.sum(histograms, axis=0), frozenset(corrupt_frames), info)
