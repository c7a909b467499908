"""Writes a dataset as one npz file per episode, with stats.json beside them. Images are streamed one at a time."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import length_hint
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from isal import isal_zlib
from numpy.lib import format as npy

from clapboard.common.arrays import Ints
from clapboard.common.process_pool import map_jobs
from clapboard.common.progress import Progress, ignore_progress
from clapboard.dataset.accumulator import EpisodeAccumulator, WriteResult
from clapboard.dataset.arrays.schema import (
    DEFLATE_LEVEL,
    ImageSampler,
    build_array_names,
    build_dataset_attributes,
    build_episode_attributes,
    compute_pixel_levels,
    get_image_layout,
)
from clapboard.dataset.model import DatasetSpec, Episode
from clapboard.dataset.statistics import convert_stats_to_json


class _EpisodeJob(NamedTuple):
    path: Path
    spec: DatasetSpec
    episode: Episode


class _CameraResult(NamedTuple):
    histogram: Ints
    corrupt_frames: frozenset[int]


def write_npz(
    output_directory: Path,
    spec: DatasetSpec,
    episodes: Iterable[Episode],
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> WriteResult:
    """Write `episodes` to episode_0000.npz and so on in `output_directory`, in `workers` processes, without pickles.

    `progress` gets the final total only if `episodes` has a length.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with EpisodeAccumulator(spec, output_directory) as accumulator:

        def iter_jobs() -> Iterator[_EpisodeJob]:
            for index, episode in enumerate(episodes):
                validated_episode = replace(episode, values=accumulator.add_episode(episode))
                yield _EpisodeJob(output_directory / f"episode_{index:04d}.npz", spec, validated_episode)

        for index, camera_results in enumerate(map_jobs(_write_episode, iter_jobs(), workers if spec.cameras else 1)):
            for camera, (histogram, corrupt_frames) in camera_results.items():
                accumulator.add_histogram(index, camera, histogram, compute_pixel_levels(spec.cameras[camera]))
                accumulator.add_corrupt_frames(index, camera, corrupt_frames)
            progress("Writing npz", index + 1, length_hint(episodes, accumulator.episode_count))
        result = accumulator.build_result()
    array_names = build_array_names(spec)
    stats = convert_stats_to_json({array_names[key]: feature_stats for key, feature_stats in result.stats.items()})
    (output_directory / "stats.json").write_text(json.dumps(stats, indent=4))
    return result


def _write_episode(job: _EpisodeJob) -> dict[str, _CameraResult]:
    """Write one npz file, and return the result of each camera by feature key."""
    path, spec, episode = job
    array_names, camera_results = build_array_names(spec), {}
    arrays = build_dataset_attributes(spec) | build_episode_attributes(episode)
    arrays |= {array_names[key]: values for key, values in episode.values.items()}
    with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=DEFLATE_LEVEL) as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(value), allow_pickle=False)
        for key, shape in spec.cameras.items():
            image_shape, dtype = get_image_layout(shape)
            sampler = ImageSampler(episode.clips[key], shape)
            with _open_isal_member(archive, f"{array_names[key]}.npy") as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": (episode.length, *image_shape)}
                npy.write_array_header_1_0(member, header)
                for image in sampler:
                    member.write(image.reshape(-1).view(np.uint8).data)
            camera_results[key] = _CameraResult(sampler.histogram, episode.clips[key].corrupt_frames)
    return camera_results


def _open_isal_member(archive: ZipFile, name: str) -> IO[bytes]:
    """Open the member `name` for writing, compressed by ISA-L instead of zlib."""
    member = archive.open(name, "w", force_zip64=True)
    # zipfile has no public way to choose the compressor. If it renames this attribute, the file is still valid but is
    # written more slowly, and a test fails.
    vars(member)["_compressor"] = isal_zlib.compressobj(DEFLATE_LEVEL, wbits=-isal_zlib.MAX_WBITS)
    return member
