"""Writes a dataset as one HDF5 file. Workers compress the images, and the main process writes the finished chunks."""

import io
from collections.abc import Iterable, Iterator
from math import prod
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from isal import isal_zlib

from clapboard.common.arrays import Ints
from clapboard.common.process_pool import map_jobs
from clapboard.common.progress import Progress, ignore_progress
from clapboard.dataset.accumulator import EpisodeAccumulator, WriteResult
from clapboard.dataset.arrays.schema import (
    DEFLATE_LEVEL,
    SAMPLE_STRIDE,
    ImageSampler,
    build_array_names,
    build_dataset_attributes,
    build_episode_attributes,
    compute_pixel_levels,
    get_image_layout,
)
from clapboard.dataset.model import CameraShape, DatasetSpec, Episode
from clapboard.images.clip import Clip

if TYPE_CHECKING:
    import h5py

HDF5_FILE = "dataset.hdf5"
# The uncompressed size of one job's images. The results of a few jobs are in memory at once.
TARGET_JOB_BYTES = 16 << 20


class _ChunkLocation(NamedTuple):
    """Where the images of one job belong in the file."""

    episode_index: int
    camera: str
    array_path: str
    first_row: int


class _CompressionJob(NamedTuple):
    location: _ChunkLocation
    clip: Clip
    shape: CameraShape


class _CompressedImages(NamedTuple):
    location: _ChunkLocation
    # One zlib stream per image.
    chunks: list[bytes]
    histogram: Ints
    corrupt_frames: frozenset[int]


class _DeferredErrorFile(io.FileIO):
    """A file that reports every write as successful, and raises the first real error from `raise_deferred_error`.

    The HDF5 library crashes after a failed write, such as one to a full disk.
    """

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        """Write all of `data`, or nothing more after an error, and return its size in bytes."""
        remaining = memoryview(data).cast("B")
        size = len(remaining)
        try:
            while remaining and not self._error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self._error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        """Resize the file to `size` bytes, and defer any error."""
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return size or 0

    def raise_deferred_error(self) -> None:
        """Raise the first error of any earlier write."""
        if self._error:
            raise self._error


def write_hdf5(
    output_directory: Path,
    spec: DatasetSpec,
    episodes: Iterable[Episode],
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> WriteResult:
    """Write `episodes` to dataset.hdf5 in `output_directory`, compressing images in `workers` processes.

    `progress` gets the final total only if `episodes` has a length.
    """
    import h5py

    output_directory.mkdir(parents=True, exist_ok=True)
    with (
        _DeferredErrorFile(output_directory / HDF5_FILE, "w+") as raw_file,
        h5py.File(raw_file, "w") as file,
        EpisodeAccumulator(spec, output_directory) as accumulator,
    ):
        file.attrs.update(build_dataset_attributes(spec))

        def iter_jobs() -> Iterator[_CompressionJob]:
            for episode_index, episode in enumerate(episodes):
                raw_file.raise_deferred_error()
                yield from _create_episode_group(file, spec, episode_index, episode, accumulator.add_episode(episode))

        for location, chunks, histogram, corrupt_frames in map_jobs(_compress_images, iter_jobs(), workers):
            raw_file.raise_deferred_error()
            array = file[location.array_path]
            for row, chunk in enumerate(chunks, location.first_row):
                array.id.write_direct_chunk((row, *[0] * (array.ndim - 1)), chunk)
            levels = compute_pixel_levels(spec.cameras[location.camera])
            accumulator.add_histogram(location.episode_index, location.camera, histogram, levels)
            accumulator.add_corrupt_frames(location.episode_index, location.camera, corrupt_frames)
            progress("Writing HDF5", location.episode_index, length_hint(episodes, accumulator.episode_count))
        result = accumulator.build_result()
        array_names = build_array_names(spec)
        for key, feature_stats in result.stats.items():
            file.create_group(f"stats/{array_names[key]}").update(feature_stats)
    raw_file.raise_deferred_error()
    return result


def _create_episode_group(
    file: "h5py.File", spec: DatasetSpec, episode_index: int, episode: Episode, values: dict[str, Any]
) -> Iterator[_CompressionJob]:
    """Write the episode's attributes and numeric `values`, create its image arrays, and yield the jobs to fill them."""
    array_names = build_array_names(spec)
    group = file.create_group(f"episodes/episode_{episode_index:04d}")
    group.attrs.update(build_episode_attributes(episode))
    group.create_group("images")
    for key, array in values.items():
        group.create_dataset(array_names[key], data=array).attrs["names"] = spec.columns[key].names or ()
    for key, shape in spec.cameras.items():
        image_shape, dtype = get_image_layout(shape)
        array_path = group.create_dataset(
            array_names[key], (episode.length, *image_shape), dtype, chunks=(1, *image_shape), compression=DEFLATE_LEVEL
        ).name
        # A multiple of the stride, so that the sampled rows do not depend on the division into jobs.
        rows_per_job = max(1, TARGET_JOB_BYTES // (prod(image_shape) * dtype.itemsize * SAMPLE_STRIDE)) * SAMPLE_STRIDE
        for first_row in range(0, episode.length, rows_per_job):
            clip = episode.clips[key].slice_rows(first_row, min(first_row + rows_per_job, episode.length))
            yield _CompressionJob(_ChunkLocation(episode_index, key, array_path, first_row), clip, shape)


def _compress_images(job: _CompressionJob) -> _CompressedImages:
    sampler = ImageSampler(job.clip, job.shape)
    chunks = [isal_zlib.compress(image.data, DEFLATE_LEVEL) for image in sampler]
    return _CompressedImages(job.location, chunks, sampler.histogram, job.clip.corrupt_frames)
