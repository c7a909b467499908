"""An export in parts, for job arrays: each shard encodes some of the video, and a merge writes the dataset.

Every shard computes the same plan, so the result equals that of a single export.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import TypeAdapter

from clapboard.common.files.operations import remove_path, write_atomically
from clapboard.common.progress import Progress, ignore_progress
from clapboard.errors import ClapboardError, require_known_version
from clapboard.export.encoding.cache import is_cache_file
from clapboard.export.encoding.jobs import encode_videos
from clapboard.export.pipeline import ExportReport, export_dataset, find_export_recordings, prepare_export
from clapboard.export.planner import plan_export
from clapboard.export.settings import ExportSettings
from clapboard.export.writer import build_video_jobs

# Manifests store `ExportSettings` by field name, so renaming a field requires a new version.
SHARD_FORMAT_VERSION = 2
VIDEO_CACHE_NAME = "video"
# What the merge may delete. Hidden files are temporary: from a shard, a network file system or a file browser.
SHARD_FILE_PATTERN = re.compile(rf"{VIDEO_CACHE_NAME}|shard-\d+\.json|\..*")


@dataclass(frozen=True)
class ShardManifest:
    """The arguments of the export that a shard belongs to. The shard writes this when it has finished."""

    recordings: tuple[Path, ...]
    settings: ExportSettings
    shard_count: int
    format_version: int = SHARD_FORMAT_VERSION


def get_shard_directory(output_directory: Path) -> Path:
    """Return the sibling of `output_directory` that holds the shards' manifests and videos."""
    resolved_directory = output_directory.resolve()
    return resolved_directory.with_name(f"{resolved_directory.name}.shards")


def export_shard(
    recordings: Sequence[Path], settings: ExportSettings, shard: str, progress: Progress = ignore_progress
) -> int:
    """Encode the videos of `shard`, which is "I/N" with I counted from 0, and return how many there are."""
    shard_index, shard_count = _parse_shard(shard)
    if settings.output_directory is None or not settings.has_video:
        raise ClapboardError("--shard divides the video of a LeRobot dataset.", "Give --out, and a LeRobot --format.")
    shard_directory = get_shard_directory(settings.output_directory)
    _validate_shard_directory(shard_directory)
    sources = prepare_export(recordings, find_export_recordings(recordings, settings), settings, progress)
    all_jobs = build_video_jobs(plan_export(sources, progress))
    # Divided by episode, so that a shard reads only its own part of each recording.
    jobs = [job for (episode_index, _), job in all_jobs.items() if episode_index % shard_count == shard_index]
    shard_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".shard-", dir=shard_directory) as scratch_directory:
        cache_directory = shard_directory / VIDEO_CACHE_NAME
        encode_videos(
            jobs, Path(scratch_directory), settings.worker_count, settings.ray_address, progress, cache_directory
        )
    manifest = ShardManifest(tuple(path.resolve() for path in recordings), _make_portable(settings), shard_count)
    manifest_json = TypeAdapter(ShardManifest).dump_json(manifest, indent=1)
    write_atomically(shard_directory / f"shard-{shard_index}.json", manifest_json)
    return len(jobs)


def merge_shards(
    output_directory: Path, worker_count: int | None = None, progress: Progress = ignore_progress
) -> ExportReport:
    """Write the dataset to `output_directory` from the videos of its shards, and then delete the shard directory."""
    shard_directory = get_shard_directory(output_directory)
    paths = {path.stem.removeprefix("shard-"): path for path in shard_directory.glob("shard-*.json")}
    if not paths:
        raise ClapboardError(
            f"No shard has finished in {shard_directory}.", "Run `clapboard export --shard I/N` for each I first."
        )
    # A previous run with more shards leaves manifests that the current run does not overwrite, so the newest decides.
    latest = _read_manifest(max(paths.values(), key=lambda path: path.stat().st_mtime_ns))
    indices = [str(index) for index in range(latest.shard_count)]
    if missing := [index for index in indices if index not in paths]:
        raise ClapboardError(
            f"Shard {', '.join(missing)} of {latest.shard_count} has not finished.", "Run it, then merge."
        )
    if mismatched := [index for index in indices if _read_manifest(paths[index]) != latest]:
        raise ClapboardError(
            f"Shard {', '.join(mismatched)} ran with other arguments than the latest.", "Run it again."
        )
    settings = replace(
        latest.settings,
        output_directory=output_directory,
        worker_count=worker_count,
        video_cache_directory=shard_directory / VIDEO_CACHE_NAME,
    )
    _validate_shard_directory(shard_directory)
    report = export_dataset(latest.recordings, settings, progress)
    remove_path(shard_directory)
    return report


def _validate_shard_directory(shard_directory: Path) -> None:
    """Raise ClapboardError if `shard_directory`, which the merge deletes, holds anything that shards did not write."""
    paths = [path for path in shard_directory.glob("*") if not SHARD_FILE_PATTERN.fullmatch(path.name)]
    paths += [path for path in shard_directory.glob(f"{VIDEO_CACHE_NAME}/*") if not is_cache_file(path)]
    if paths:
        raise ClapboardError(
            f"Shards write to {shard_directory}, and the merge would delete {paths[0].relative_to(shard_directory)} "
            "with it.",
            "Move it elsewhere.",
        )


def _parse_shard(text: str) -> tuple[int, int]:
    """Parse "I/N" as (shard index, shard count)."""
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise ClapboardError(f"--shard is '{text}', and must be I/N with I from 0 to N-1, such as 0/8.")
    return int(match[1]), int(match[2])


def _read_manifest(path: Path) -> ShardManifest:
    content = path.read_bytes()
    try:
        version = json.loads(content)["format_version"]
        require_known_version(version, SHARD_FORMAT_VERSION, str(path))
        # Parsing an older version would silently give the renamed settings their defaults.
        if version < SHARD_FORMAT_VERSION:
            raise ClapboardError(f"{path} was written by an older Clapboard.", "Run that shard again.")
        return TypeAdapter(ShardManifest).validate_json(content)
    except (ValueError, KeyError, TypeError):
        raise ClapboardError(f"{path} is corrupt.", "Run that shard again.") from None


def _make_portable(settings: ExportSettings) -> ExportSettings:
    """Return `settings` with absolute paths, and without the options that apply to only one machine."""

    def resolve_path(path: Path | None) -> Path | None:
        return path and path.resolve()

    return replace(
        settings,
        output_directory=resolve_path(settings.output_directory),
        reference_directory=resolve_path(settings.reference_directory),
        rig=str(Path(settings.rig).resolve()) if settings.rig and Path(settings.rig).is_file() else settings.rig,
        message_directories=tuple(directory.resolve() for directory in settings.message_directories),
        segmentation=replace(settings.segmentation, annotations=resolve_path(settings.segmentation.annotations)),
        worker_count=None,
        ray_address=None,
    )
