"""Reads any LeRobot v3.0 or v2.1 dataset as NumPy arrays, without LeRobot or torch."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from clapboard.dataset.arrow import convert_to_numpy
from clapboard.dataset.errors import CorruptDatasetError, translate_read_errors
from clapboard.dataset.lerobot import layout, metadata
from clapboard.dataset.lerobot.data_file import DataFile
from clapboard.dataset.lerobot.metadata import EpisodeEntry
from clapboard.dataset.model import Episode
from clapboard.dataset.normalization import Statistics
from clapboard.dataset.sidecar.take_labels import TakeLabels, read_take_labels
from clapboard.dataset.statistics import StatisticsAccumulator, merge_feature_stats
from clapboard.errors import ClapboardError, format_choices

if TYPE_CHECKING:
    from clapboard.dataset.video.clips import FileClip

Split = Literal["train", "val", "all"]
MAX_CACHED_EPISODES = 512
MAX_CACHED_DATA_FILES = 4
# Decoding through a gap of up to one keyframe interval is no slower than seeking over it.
MAX_SEQUENTIAL_GAP_ROWS = 2
CHECK_ADVICE = "Run `clapboard check` for details."


def open_dataset(path: str | os.PathLike[str]) -> "Dataset":
    """Open the LeRobot dataset in the directory `path`. Nothing is downloaded, and each file is read on first use."""
    return Dataset(Path(path).expanduser())


class Dataset:
    """A LeRobot dataset in `directory`. It can be shared between threads, and pickled for other processes.

    An `episode` parameter is an index into `entries`, and may be negative. A missing or unreadable file raises
    `CorruptDatasetError` when it is first needed.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.info = metadata.read_info(directory)
        self.spec = metadata.parse_spec(directory, self.info)
        self.version: str = self.info["codebase_version"]
        self.features: dict[str, dict[str, Any]] = self.info["features"]
        self._open_data_file = lru_cache(MAX_CACHED_DATA_FILES)(DataFile)
        self._get_cached_rows = lru_cache(MAX_CACHED_EPISODES)(self._read_validated_rows)

    def __reduce__(self) -> tuple[type["Dataset"], tuple[Path]]:
        return Dataset, (self.directory,)

    def __len__(self) -> int:
        """Return the number of episodes."""
        return len(self.entries)

    def __iter__(self) -> Iterator[Episode]:
        return map(self.episode, range(len(self)))

    @cached_property
    def entries(self) -> list[EpisodeEntry]:
        """The length, tasks and files of each episode, as the metadata states them."""
        return metadata.read_episode_entries(self.directory, self.info)

    @cached_property
    def tasks(self) -> dict[int, str]:
        """The text of each task by its `task_index`."""
        return metadata.read_tasks(self.directory, self.info)

    @cached_property
    def held_out(self) -> frozenset[int]:
        """The indices of the episodes that are held out of training."""
        return metadata.read_held_out_indices(self.directory, self.info, len(self))

    def split(self, name: Split) -> list[int]:
        """Return the episode indices of the split `name`: "train", "val" or "all"."""
        if name not in get_args(Split):
            raise ClapboardError(f"There is no split '{name}'.", advice=format_choices(name, get_args(Split), "splits"))
        return [index for index in range(len(self)) if name == "all" or (index in self.held_out) == (name == "val")]

    @cached_property
    def stats(self) -> Statistics:
        """The statistics in meta/stats.json.

        Most v2.1 datasets lack that file. Numeric statistics are then computed from the training episodes' rows, and
        camera statistics are merged from those episodes' stored statistics.
        """
        path = self.directory / layout.STATS_FILE
        if path.exists():
            return Statistics.load(path)
        training_indices, stats_by_episode = self.split("train"), self.read_episode_stats()
        training_stats = [stats_by_episode.get(self.entries[index].index, Statistics({})) for index in training_indices]
        with translate_read_errors(self.directory / layout.V21_EPISODE_STATS_FILE):
            camera_stats = {
                camera: merge_feature_stats([stats[camera] for stats in training_stats])
                for camera in self.spec.cameras
                if training_stats and all(camera in stats for stats in training_stats)
            }
        return Statistics({**self.measure(training_indices), **camera_stats})

    def measure(self, episodes: Iterable[int]) -> Statistics:
        """Compute exact statistics of the numeric features over the episodes with the indices `episodes`."""
        with StatisticsAccumulator() as accumulator:
            for index in episodes:
                accumulator.add_rows(self.values(index), self.entries[index].length)
            return Statistics(accumulator.compute_stats())

    def read_episode_stats(self, stat_names: Sequence[str] | None = None) -> dict[int, Statistics]:
        """Return the stored statistics by `episode_index`, omitting the episodes that have none.

        If `stat_names` is given, such as ["action/mean"], other statistics may be skipped, which is faster.
        """
        if self.version != "v3.0":
            path = self.directory / layout.V21_EPISODE_STATS_FILE
            with translate_read_errors(path):
                lines = metadata.iter_json_lines(path) if path.exists() else ()
                return {line["episode_index"]: Statistics(line["stats"]) for line in lines}
        stats_by_episode = {}
        for path in metadata.find_episode_files(self.directory):
            with translate_read_errors(path):
                table = metadata.read_parquet(path)
                if stat_names is not None:
                    requested_columns = {"episode_index", *(f"stats/{name}" for name in stat_names)}
                    table = table.select([name for name in table.column_names if name in requested_columns])
                for row in table.to_pylist():
                    if stats := _parse_episode_stats(row):
                        stats_by_episode[row["episode_index"]] = stats
        return stats_by_episode

    def get_data_file(self, episode: int) -> DataFile:
        """Return the data file that the metadata names for the episode's rows."""
        path = self._get_entry(episode).data_path
        with translate_read_errors(path):
            return self._open_data_file(path)

    def read_stored_rows(self, episode: int) -> dict[str, NDArray[Any]]:
        """Return the episode's numeric and index columns as its data file stores them, without validating shapes.

        A column that the metadata declares and the file lacks is omitted.
        """
        data_file = self.get_data_file(episode)
        keys = [key for key in (*self.spec.columns, *layout.INDEX_COLUMNS) if key in data_file.schema.names]
        with translate_read_errors(data_file.path):
            table = data_file.read_episode_rows(self._get_entry(episode).index, keys)
            rows = {}
            for key in keys:
                try:
                    rows[key] = convert_to_numpy(table[key])
                except ValueError as error:
                    raise ValueError(f"in {key} of episode {episode}, {error}") from None
        return rows

    def values(self, episode: int) -> dict[str, NDArray[Any]]:
        """Return a new array for each numeric feature of the episode: [rows, width], or [rows] for a scalar."""
        rows = self._read_validated_rows(episode)
        return {key: rows[key] for key in self.spec.columns}

    def get_clip(self, episode: int, camera: str) -> "FileClip":
        """Return the episode's images of the feature `camera`, as a clip that decodes when it is iterated."""
        from clapboard.dataset.video.clips import ParquetClip, VideoClip

        if camera not in self.spec.cameras:
            raise ClapboardError(
                f"There is no camera '{camera}'.", advice=format_choices(camera, self.spec.cameras, "cameras")
            )
        entry, shape = self._get_entry(episode), self.spec.cameras[camera]
        if camera not in entry.videos:
            return ParquetClip(entry.data_path, shape, 0, entry.length, camera, entry.index)
        span, info = entry.videos[camera], metadata.get_video_info(self.features[camera])
        return VideoClip(span.path, shape, 0, entry.length, span.from_s, self.spec.fps, info)

    def episode(self, episode: int) -> Episode:
        """Return the episode's labels and numeric values, with a clip per camera that decodes when it is iterated."""
        entry, rows = self._get_entry(episode), self._read_validated_rows(episode)
        row_tasks = self._get_row_tasks(episode, rows, slice(None))
        labels = self._take_labels[episode]
        return Episode(
            task=row_tasks[0],
            length=entry.length,
            values={key: rows[key] for key in self.spec.columns},
            clips={camera: self.get_clip(episode, camera) for camera in self.spec.cameras},
            success=labels.success,
            held_out=episode % len(self) in self.held_out,
            row_tasks=tuple(row_tasks) if len(set(row_tasks)) > 1 else None,
            take_id=labels.take_id,
        )

    def frame(self, episode: int, row: int, offsets: Mapping[str, Sequence[int]] | None = None) -> dict[str, Any]:
        """Return every feature of one `row`, and its `task`. Images are uint8 [height, width, 3], or float32 meters.

        A feature in `offsets` is stacked over the rows at those offsets from `row`. As in LeRobot, an offset beyond
        either end of the episode repeats the first or last row, and `<feature>_is_pad` is true for it.
        """
        length, rows, offsets = self._get_entry(episode).length, self._get_cached_rows(episode), offsets or {}
        if not 0 <= row < length:
            raise IndexError(f"Episode {episode} has rows 0 to {length - 1}, not {row}.")
        keys = [*rows, *self.spec.cameras]
        for key in offsets.keys() - keys:
            raise ClapboardError(f"There is no feature '{key}'.", advice=format_choices(key, keys, "features"))
        frame: dict[str, Any] = {"task": self._get_row_tasks(episode, rows, slice(row, row + 1))[0]}
        for key in keys:
            requested_rows = row + np.asarray(offsets.get(key, [0]), np.int64)
            clamped_rows = np.clip(requested_rows, 0, length - 1)
            window = rows[key][clamped_rows] if key in rows else self._read_images(episode, key, clamped_rows.tolist())
            if key in offsets:
                frame[key], frame[f"{key}_is_pad"] = window, requested_rows != clamped_rows
            else:
                frame[key] = window[0]
        return frame

    def samples(self, split: Split = "train", *, history: int | None = None, chunk: int | None = None) -> "Samples":
        """Return every row of `split` as a sequence of frames.

        Observation features are stacked over the last `history` rows, and action features over the next `chunk` rows.
        Both counts include the current row.
        """
        if any(count is not None and count < 1 for count in (history, chunk)):
            raise ClapboardError("`history` and `chunk` count rows, the current one included, so they start at 1.")
        offsets = {}
        for key in (*self.spec.columns, *self.spec.cameras):
            if history and key.startswith("observation"):
                offsets[key] = range(1 - history, 1)
            elif chunk and key.startswith("action"):
                offsets[key] = range(chunk)
        return Samples(self, self.split(split), offsets)

    def _get_entry(self, episode: int) -> EpisodeEntry:
        if not -len(self) <= episode < len(self):
            raise IndexError(f"{self.directory} has episodes 0 to {len(self) - 1}, not {episode}.")
        return self.entries[episode]

    def _read_validated_rows(self, episode: int) -> dict[str, NDArray[Any]]:
        """Return the episode's numeric and index columns. Raises if a shape differs from what the metadata states."""
        entry, stored_rows = self._get_entry(episode), self.read_stored_rows(episode)
        rows = {}
        for key, column in (self.spec.columns | layout.INDEX_COLUMNS).items():
            if key not in stored_rows and key in layout.INDEX_COLUMNS:
                continue
            array = stored_rows.get(key, np.empty(0))
            if len(array) != entry.length or array.size != entry.length * column.width:
                raise CorruptDatasetError(
                    f"In {entry.data_path}, {key} of episode {episode} has the shape {list(array.shape)}, but the "
                    f"metadata says {entry.length} rows of {column.width}.",
                    CHECK_ADVICE,
                    path=entry.data_path,
                )
            # A view would keep its whole row group in memory while the episode is cached.
            rows[key] = array.reshape((entry.length, column.width) if column.names else entry.length).copy()
        return rows

    def _get_row_tasks(self, episode: int, rows: Mapping[str, NDArray[Any]], row_slice: slice) -> list[str]:
        """Return the task text of each of the episode's `rows` in `row_slice`."""
        try:
            return [self.tasks[task_index] for task_index in rows["task_index"][row_slice].tolist()]
        except KeyError as error:
            raise CorruptDatasetError(
                f"Episode {episode} of {self.directory} names a task that the dataset lacks ({error}).", CHECK_ADVICE
            ) from None

    def _read_images(self, episode: int, camera: str, rows: list[int]) -> NDArray[Any]:
        """Return the stacked images of `rows`, which may repeat, with one seek for each run of nearby rows."""
        clip, distinct_rows = self.get_clip(episode, camera), np.unique(rows)
        images: dict[int, NDArray[Any]] = {}
        for run in np.split(distinct_rows, np.flatnonzero(np.diff(distinct_rows) > MAX_SEQUENTIAL_GAP_ROWS) + 1):
            run_clip = clip.slice_rows(int(run[0]), int(run[-1]) + 1)
            images.update(
                enumerate(run_clip.depth_frames() if clip.shape.depth else run_clip.rgb_frames(), int(run[0]))
            )
        return np.stack([images[row] for row in rows])

    @cached_property
    def _take_labels(self) -> list[TakeLabels]:
        """One entry per episode. They are the defaults unless Clapboard wrote exactly these episodes."""
        labels, lengths = read_take_labels(self.directory), [entry.length for entry in self.entries]
        return labels if [label.length for label in labels] == lengths else [TakeLabels(length) for length in lengths]


def _parse_episode_stats(row: dict[str, Any]) -> Statistics:
    """Return the "stats/<feature>/<statistic>" values in one `row` of the v3.0 episode table."""
    features: dict[str, dict[str, Any]] = {}
    for column_name, value in row.items():
        if column_name.startswith("stats/") and value is not None:
            key, _, statistic_name = column_name.removeprefix("stats/").rpartition("/")
            features.setdefault(key, {})[statistic_name] = value
    return Statistics(features)


class Samples:
    """The rows of several episodes as one sequence of `Dataset.frame` results, which a PyTorch DataLoader accepts."""

    def __init__(self, dataset: Dataset, episodes: Sequence[int], offsets: Mapping[str, Sequence[int]]) -> None:
        self._dataset = dataset
        self._episodes = episodes
        self._offsets = offsets
        # The index of each episode's first sample, followed by the total.
        self._first_samples = np.cumsum([0, *(dataset.entries[index].length for index in episodes)])

    def __len__(self) -> int:
        return int(self._first_samples[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        # Indexing a range resolves a negative index, and raises IndexError if it is out of bounds.
        index = range(len(self))[index]
        list_index = int(np.searchsorted(self._first_samples, index, side="right")) - 1
        row = index - int(self._first_samples[list_index])
        return self._dataset.frame(self._episodes[list_index], row, self._offsets)
