"""Writes the data files, video files and episode metadata, which differ between LeRobot v3.0 and v2.1."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clapboard.common.arrays import Floats
from clapboard.dataset import arrow
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.modality import build_modality
from clapboard.dataset.lerobot.sarm import build_stage_column, build_stage_fields
from clapboard.dataset.lerobot.video_packing import VideoFile, group_videos, write_video_files
from clapboard.dataset.model import DatasetSpec, StagesByLevel
from clapboard.dataset.statistics import STATISTIC_NAMES, build_feature_stats, convert_stats_to_json
from clapboard.dataset.video.remux import can_concatenate

# LeRobot reads each task's text from the pandas index. Without this, every task silently becomes its row number.
TASKS_PANDAS_METADATA = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
        for name, pandas_type, numpy_type in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


@dataclass(frozen=True)
class EpisodeSummary:
    """What stays in memory of an episode after its rows are written."""

    tasks: list[str]
    length: int
    held_out: bool
    # Both are keyed by feature. The first axis of a statistics array is STATISTIC_NAMES.
    statistics: dict[str, Floats]
    video_paths: dict[str, Path]
    stages: StagesByLevel
    take_id: str | None


def write_json(path: Path, content: object) -> None:
    """Write `content` as indented JSON, creating the parent directories. NaN raises ValueError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=4, allow_nan=False) + "\n")


class V3FileWriter:
    """Writes the v3.0 layout: episodes share data files with one row group each, and small videos may share a file."""

    def __init__(self, directory: Path, spec: DatasetSpec, workers: int | None, mixed_encoders: bool) -> None:
        self._directory = directory
        self._spec = spec
        self._workers = workers
        self._mixed_encoders = mixed_encoders
        self._exit_stack = ExitStack()
        self._parquet_writer: pq.ParquetWriter = None
        self._remaining_bytes = 0
        # A file number counts across chunks. There is one entry per episode.
        self._data_file_numbers: list[int] = []

    def write_rows(self, episode_index: int, columns: Mapping[str, pa.Array]) -> None:
        """Append the next episode's `columns` to the current data file, or to a new one if they exceed its limit."""
        table = arrow.build_table(columns)
        size_bytes = table.nbytes
        file_number = self._data_file_numbers[-1] if self._data_file_numbers else -1
        if size_bytes > self._remaining_bytes:
            file_number += 1
            self._start_data_file(file_number, table.schema)
        self._parquet_writer.write_table(table, row_group_size=len(table))
        self._remaining_bytes -= size_bytes
        self._data_file_numbers.append(file_number)

    def _start_data_file(self, file_number: int, schema: pa.Schema) -> None:
        self.close()
        path = self._directory / layout.DATA_PATH_TEMPLATE.format(**_split_file_number(file_number))
        path.parent.mkdir(parents=True, exist_ok=True)
        file = self._exit_stack.enter_context(path.open("wb"))
        self._parquet_writer = self._exit_stack.enter_context(pq.ParquetWriter(file, schema, use_dictionary=False))
        self._remaining_bytes = layout.MAX_DATA_FILE_MB * layout.BYTES_PER_MB

    def close(self) -> None:
        """Close the current data file."""
        self._exit_stack.close()

    def finalize(self, summaries: Sequence[EpisodeSummary], tasks: Sequence[str]) -> dict[str, Any]:
        """Write the video files and the episode and task tables. Returns this version's keys of info.json."""
        lengths = np.array([summary.length for summary in summaries], np.int64)
        columns = {
            "episode_index": arrow.build_scalar_array(range(len(summaries)), "int64"),
            "tasks": arrow.build_list_array(
                arrow.build_string_array([task for summary in summaries for task in summary.tasks]),
                [len(summary.tasks) for summary in summaries],
            ),
            "length": arrow.build_scalar_array(lengths),
            **_build_file_columns("data", self._data_file_numbers),
            "dataset_from_index": arrow.build_scalar_array(np.cumsum(lengths) - lengths),
            "dataset_to_index": arrow.build_scalar_array(np.cumsum(lengths)),
        }
        video_files: list[VideoFile] = []
        for camera in self._spec.cameras:
            camera_files, camera_columns = self._plan_video_files(camera, summaries)
            video_files += camera_files
            columns |= camera_columns
        write_video_files(video_files, self._workers)
        for key in summaries[0].statistics:
            statistics = np.stack([summary.statistics[key] for summary in summaries], axis=1)
            for name, values in zip(STATISTIC_NAMES, statistics, strict=True):
                columns[f"stats/{key}/{name}"] = arrow.build_nested_array(values)
            columns[f"stats/{key}/count"] = arrow.build_nested_array(lengths[:, None])
        columns |= _build_file_columns("meta/episodes", [0] * len(summaries))
        stage_fields = build_stage_fields([summary.stages for summary in summaries], self._spec.fps)
        columns |= {key: build_stage_column(lists) for key, lists in stage_fields.items()}
        arrow.write_table(self._directory / layout.EPISODES_FILE, columns)
        task_columns = {
            "task_index": arrow.build_scalar_array(range(len(tasks)), "int64"),
            "task": arrow.build_string_array(tasks),
        }
        arrow.write_table(self._directory / layout.TASKS_FILE, task_columns, {"pandas": TASKS_PANDAS_METADATA})
        return {
            "data_files_size_in_mb": layout.MAX_DATA_FILE_MB,
            "video_files_size_in_mb": layout.MAX_VIDEO_FILE_MB,
            "data_path": layout.DATA_PATH_TEMPLATE,
            "video_path": layout.VIDEO_PATH_TEMPLATE if self._spec.cameras else None,
        }

    def _plan_video_files(
        self, camera: str, summaries: Sequence[EpisodeSummary]
    ) -> tuple[list[VideoFile], dict[str, pa.Array]]:
        """Return the video files of `camera`, and the metadata columns that locate each episode in them."""
        fps = self._spec.fps
        episode_counts_by_path = Counter(summary.video_paths[camera] for summary in summaries)
        paths, episode_counts = list(episode_counts_by_path), list(episode_counts_by_path.values())
        lengths = np.array([summary.length for summary in summaries])
        lengths_by_video = np.split(lengths, np.cumsum(episode_counts)[:-1])
        groups = group_videos(
            [path.stat().st_size for path in paths],
            [int(video_lengths.sum()) / fps for video_lengths in lengths_by_video],
            episode_counts,
            (lambda first, second: can_concatenate(paths[first], paths[second])) if self._mixed_encoders else None,
        )
        files, file_numbers, end_frames_by_file = [], [], []
        for file_number, video_indices in enumerate(groups):
            name = layout.VIDEO_PATH_TEMPLATE.format(video_key=camera, **_split_file_number(file_number))
            files.append(VideoFile(tuple(paths[index] for index in video_indices), self._directory / name, fps))
            file_lengths = np.concatenate([lengths_by_video[index] for index in video_indices])
            file_numbers += [file_number] * len(file_lengths)
            end_frames_by_file.append(np.cumsum(file_lengths))
        end_frames = np.concatenate(end_frames_by_file)
        return files, {
            **_build_file_columns(f"videos/{camera}", file_numbers),
            f"videos/{camera}/from_timestamp": arrow.build_scalar_array((end_frames - lengths) / fps),
            f"videos/{camera}/to_timestamp": arrow.build_scalar_array(end_frames / fps),
        }


def _split_file_number(file_number: Any) -> dict[str, Any]:
    """Return the `chunk_index` and `file_index` of `file_number`, which is an int or an array of them."""
    chunk_index, file_index = divmod(file_number, layout.FILES_PER_CHUNK)
    return {"chunk_index": chunk_index, "file_index": file_index}


def _build_file_columns(prefix: str, file_numbers: Sequence[int]) -> dict[str, pa.Array]:
    """Return the columns `prefix`/chunk_index and `prefix`/file_index, with one row per entry of `file_numbers`."""
    indices = _split_file_number(np.array(file_numbers, np.int64))
    return {f"{prefix}/{name}": arrow.build_scalar_array(values) for name, values in indices.items()}


class V21FileWriter:
    """Writes the v2.1 layout: a data file and a video per episode, JSON Lines metadata, and GR00T's modality.json."""

    def __init__(self, directory: Path, spec: DatasetSpec) -> None:
        self._directory = directory
        self._spec = spec

    def write_rows(self, episode_index: int, columns: Mapping[str, pa.Array]) -> None:
        """Write the episode's `columns` to its own data file."""
        arrow.write_table(self._format_path(layout.V21_DATA_PATH_TEMPLATE, episode_index), columns)

    def close(self) -> None:
        """Do nothing, because no file stays open between episodes."""

    def finalize(self, summaries: Sequence[EpisodeSummary], tasks: Sequence[str]) -> dict[str, Any]:
        """Move the videos into the dataset and write the metadata. Returns this version's keys of info.json."""
        video_files = [
            VideoFile((path,), self._format_path(layout.V21_VIDEO_PATH_TEMPLATE, index, camera), self._spec.fps)
            for index, summary in enumerate(summaries)
            for camera, path in summary.video_paths.items()
        ]
        write_video_files(video_files, workers=1)
        write_json(self._directory / layout.MODALITY_FILE, build_modality(self._spec))
        self._write_json_lines(layout.V21_TASKS_FILE, "task_index", ({"task": task} for task in tasks))
        stage_fields = build_stage_fields([summary.stages for summary in summaries], self._spec.fps)
        episode_lines = (
            {
                "tasks": summary.tasks,
                "length": summary.length,
                **{key: lists[index] for key, lists in stage_fields.items()},
            }
            for index, summary in enumerate(summaries)
        )
        self._write_json_lines(layout.V21_EPISODES_FILE, "episode_index", episode_lines)
        self._write_json_lines(layout.V21_EPISODE_STATS_FILE, "episode_index", map(_build_stats_line, summaries))
        return {
            "total_videos": len(video_files),
            "total_chunks": (len(summaries) - 1) // layout.FILES_PER_CHUNK + 1,
            "data_path": layout.V21_DATA_PATH_TEMPLATE,
            "video_path": layout.V21_VIDEO_PATH_TEMPLATE if self._spec.cameras else None,
        }

    def _format_path(self, template: str, episode_index: int, video_key: str = "") -> Path:
        return self._directory / template.format(
            episode_chunk=episode_index // layout.FILES_PER_CHUNK, episode_index=episode_index, video_key=video_key
        )

    def _write_json_lines(self, name: str, index_key: str, lines: Iterable[dict[str, Any]]) -> None:
        """Write `lines` to the file `name`, adding each line's index under `index_key`."""
        with (self._directory / name).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps({index_key: index, **line}) + "\n" for index, line in enumerate(lines))


def _build_stats_line(summary: EpisodeSummary) -> dict[str, Any]:
    stats = {key: build_feature_stats(statistics, summary.length) for key, statistics in summary.statistics.items()}
    return {"stats": convert_stats_to_json(stats)}
