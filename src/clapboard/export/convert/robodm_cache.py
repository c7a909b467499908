"""Builds a Robo-DM training cache of a LeRobot dataset: one .vla file per episode, and a manifest of their sources."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash

from clapboard import __version__
from clapboard.common.files.lock import lock_path
from clapboard.common.files.operations import get_cache_directory
from clapboard.common.files.output_guard import require_outside
from clapboard.common.process_pool import map_jobs
from clapboard.common.progress import Progress, ignore_progress
from clapboard.dataset import arrow
from clapboard.dataset.atomic_directory import publish_atomically
from clapboard.dataset.errors import CorruptDatasetError, translate_read_errors
from clapboard.dataset.lerobot.contents import compute_content_digest
from clapboard.dataset.lerobot.metadata import read_parquet
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.model import CameraShape, Codec, Episode
from clapboard.dataset.policies import build_local_repo_id
from clapboard.dataset.sidecar.manifest import read_sidecar_if_unedited
from clapboard.dataset.video.clips import VideoClip
from clapboard.dataset.video.packets import find_copyable_codec
from clapboard.errors import NothingToExportError
from clapboard.export.convert.vla_writer import write_vla
from clapboard.export.encoding.jobs import VideoJob, encode_videos

MANIFEST_FILE = "manifest.parquet"
# Increment the last number whenever the same input would produce different files.
CONVERTER_VERSION = f"clapboard-{__version__}/vla-1"
UNCHECKED_STATUS = "unchecked"
ERROR_STATUS = "error"


@dataclass(frozen=True)
class CacheSettings:
    """The options of `clapboard cache`."""

    # Each cache is a subdirectory of this one. None means the user's cache directory.
    parent_directory: Path | None = None
    # None copies the dataset's packets where possible, and otherwise encodes H.264.
    codec: Codec | None = None
    # These two override the manifest's `source_repo_id` and `robot_id`.
    repo_id: str | None = None
    robot_id: str | None = None
    # None means one per core.
    worker_count: int | None = None


@dataclass(frozen=True)
class CacheResult:
    """The cache in `directory`, which holds the dataset's episodes with `episode_indices`."""

    directory: Path
    episode_indices: list[int]
    # True if an identical cache existed, so that nothing was written.
    is_reused: bool
    warnings: list[str]


def build_cache(
    dataset: Dataset,
    settings: CacheSettings,
    qa_statuses: Mapping[int, str] | None = None,
    progress: Progress = ignore_progress,
) -> CacheResult:
    """Write a cache of `dataset`, or reuse an intact one with the same content and settings. None is overwritten.

    `qa_statuses` has the check status by episode index. An episode with "error" is excluded, and one without an entry
    is recorded as "unchecked".
    """
    statuses = [(qa_statuses or {}).get(index, UNCHECKED_STATUS) for index in range(len(dataset))]
    episode_indices = [index for index, status in enumerate(statuses) if status != ERROR_STATUS]
    if not episode_indices:
        raise NothingToExportError(
            f"{dataset.directory} has no episode free of errors.", advice="Run `clapboard check` to list them."
        )
    warnings = [
        f"{camera} is excluded, because Robo-DM cannot compress depth."
        for camera, shape in dataset.spec.cameras.items()
        if shape.depth
    ]
    if failed_indices := [str(index) for index, status in enumerate(statuses) if status == ERROR_STATUS]:
        warnings.append(f"Excluded for errors that `clapboard check` lists: episodes {', '.join(failed_indices)}.")

    parent_directory = settings.parent_directory or get_cache_directory("robodm")
    require_outside(parent_directory, [dataset.directory], "dataset")
    provenance = _build_provenance_columns(dataset, settings, episode_indices)
    provenance["qa_status"] = [statuses[index] for index in episode_indices]
    # These are only built-in lists, dicts, strings and ints, so their repr is stable.
    digest = xxhash.xxh3_64_hexdigest(repr((episode_indices, provenance, settings.codec)).encode())
    name = f"{build_local_repo_id(dataset.directory).partition('/')[2]}-{digest}"
    parent_directory.mkdir(parents=True, exist_ok=True)
    # The suffix keeps this lock distinct from the one that `publish_atomically` takes on the selected directory.
    with lock_path(parent_directory / f"{name}.selection"):
        directory = _select_cache_directory(parent_directory, name)
        is_reused = directory.exists()
        if not is_reused:
            _write_cache(directory, dataset, episode_indices, provenance, settings, progress)
    return CacheResult(directory, episode_indices, is_reused, warnings)


def _build_provenance_columns(
    dataset: Dataset, settings: CacheSettings, episode_indices: list[int]
) -> dict[str, list[str]]:
    """Return the manifest columns that identify the source of each episode in `episode_indices`."""
    digest, sidecar = compute_content_digest(dataset), read_sidecar_if_unedited(dataset)
    robot_ids = [sidecar.episodes[index].meta.get("robot_id") if sidecar else None for index in episode_indices]
    episode_count = len(episode_indices)
    return {
        "source_repo_id": [settings.repo_id or build_local_repo_id(dataset.directory)] * episode_count,
        "source_dataset_version": [sidecar.content_version if sidecar else digest] * episode_count,
        "source_digest": [digest] * episode_count,
        "robot_id": [settings.robot_id or robot_id or dataset.spec.robot_type or "" for robot_id in robot_ids],
        "split": ["val" if index in dataset.held_out else "train" for index in episode_indices],
        "converter_version": [CONVERTER_VERSION] * episode_count,
    }


def _select_cache_directory(parent_directory: Path, name: str) -> Path:
    """Return the first of `name`, `name`-2 and so on in `parent_directory` that is absent or is an intact cache."""
    candidates = (parent_directory / (f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(directory for directory in candidates if not directory.exists() or _is_cache_intact(directory))


def _is_cache_intact(directory: Path) -> bool:
    """Return whether the manifest in `directory` is readable, and each file that it lists has the recorded size."""
    try:
        with translate_read_errors(directory):
            rows = read_parquet(directory / MANIFEST_FILE).to_pylist()
            return all((directory / row["vla_path"]).stat().st_size == row["vla_bytes"] for row in rows)
    except CorruptDatasetError:
        return False


def _write_cache(
    directory: Path,
    dataset: Dataset,
    episode_indices: list[int],
    provenance: dict[str, list[str]],
    settings: CacheSettings,
    progress: Progress,
) -> None:
    """Write the .vla files and the manifest, and publish them at `directory` in one step."""
    file_names = [f"episode_{index:06d}.vla" for index in episode_indices]
    color_cameras = {camera: shape for camera, shape in dataset.spec.cameras.items() if not shape.depth}
    with publish_atomically(directory) as staging_directory:
        paths = [staging_directory / name for name in file_names]
        jobs = (
            _EpisodeJob(path, dataset.episode(index), color_cameras, dataset.spec.fps, settings.codec)
            for path, index in zip(paths, episode_indices, strict=True)
        )
        tasks = []
        for task in map_jobs(_write_episode, jobs, settings.worker_count):
            tasks.append(task)
            progress("Writing trajectories", len(tasks), len(paths))
        created_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
        text_columns = {"vla_path": file_names, **provenance, "task": tasks, "created_at": [created_at] * len(paths)}
        integer_columns = {
            "source_episode_index": [dataset.entries[index].index for index in episode_indices],
            "source_episode_length": [dataset.entries[index].length for index in episode_indices],
            "vla_bytes": [path.stat().st_size for path in paths],
        }
        columns = {name: arrow.build_string_array(values) for name, values in text_columns.items()}
        columns |= {name: arrow.build_scalar_array(values, "int64") for name, values in integer_columns.items()}
        arrow.write_table(staging_directory / MANIFEST_FILE, columns)


@dataclass(frozen=True)
class _EpisodeJob:
    path: Path
    episode: Episode
    cameras: dict[str, CameraShape]
    fps: float
    codec: Codec | None


def _write_episode(job: _EpisodeJob) -> str:
    """Write the job's .vla file, and return the episode's task for the manifest."""
    with TemporaryDirectory(dir=job.path.parent) as temporary_directory:
        videos = {camera: _ensure_copyable_clip(job, camera, Path(temporary_directory)) for camera in job.cameras}
        write_vla(job.path, job.episode, videos, job.fps)
    return job.episode.task


def _ensure_copyable_clip(job: _EpisodeJob, camera: str, temporary_directory: Path) -> VideoClip:
    """Return the clip of `camera` if its packets can be copied in the job's codec, or else a re-encoded copy of it."""
    clip = job.episode.clips[camera]
    if isinstance(clip, VideoClip) and (codec := find_copyable_codec(clip)) and job.codec in (None, codec):
        return clip
    shape = job.cameras[camera].trim_to_even()
    video_job = VideoJob(clip, shape, job.fps, job.codec or "h264")
    (video,) = encode_videos([video_job], temporary_directory, 1, cache_directory=temporary_directory / "cache")
    return VideoClip(video.path, shape, 0, len(clip), 0, job.fps)
