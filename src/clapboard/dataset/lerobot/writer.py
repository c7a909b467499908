"""Writes a LeRobot v3.0 or v2.1 dataset from episodes whose videos are already encoded."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clapboard.dataset.accumulator import EpisodeAccumulator, WriteResult
from clapboard.dataset.arrow import build_vector_array
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.file_writers import EpisodeSummary, V3FileWriter, V21FileWriter, write_json
from clapboard.dataset.lerobot.sarm import PROPORTIONS_FILES, compute_proportions, convert_to_stages
from clapboard.dataset.lerobot.text_columns import NO_TEXT, TextSchema
from clapboard.dataset.model import DatasetSpec, EncodedVideo, Episode
from clapboard.dataset.statistics import compute_histogram_statistics, compute_row_statistics, convert_stats_to_json
from clapboard.dataset.validation import validate_episode_duration
from clapboard.dataset.video.pixel_levels import compute_histogram_levels
from clapboard.errors import ClapboardError

# An episode, and its video for each camera.
EncodedEpisode = tuple[Episode, Mapping[str, EncodedVideo]]


def write_lerobot(
    output_directory: Path,
    spec: DatasetSpec,
    episodes: Iterable[EncodedEpisode],
    version: layout.LeRobotVersion = "v3.0",
    *,
    workers: int | None = None,
    mixed_encoders: bool = False,
    text_schema: TextSchema = NO_TEXT,
    stage_orders: Mapping[str, Sequence[str]] | None = None,
) -> WriteResult:
    """Write `episodes` as a dataset in the empty `output_directory`. See `LeRobotWriter` for the options."""
    writer = LeRobotWriter(
        output_directory, spec, version, workers=workers, mixed_encoders=mixed_encoders, text_schema=text_schema
    )
    with closing(writer):
        for episode, videos in episodes:
            writer.add_episode(episode, videos)
        return writer.finalize(stage_orders)


def write_split_datasets(output_directory: Path, spec: DatasetSpec, episodes: Iterable[EncodedEpisode]) -> WriteResult:
    """Write the training episodes as a v2.1 dataset in train/, and any held-out ones as another in val/.

    Each dataset has statistics of its own episodes. Returns the result of train/.
    """
    with ExitStack() as exit_stack:
        writers: dict[str, LeRobotWriter] = {}
        for episode, videos in episodes:
            split = "val" if episode.held_out else "train"
            if split not in writers:
                writers[split] = exit_stack.enter_context(
                    closing(LeRobotWriter(output_directory / split, spec, "v2.1"))
                )
            writers[split].add_episode(replace(episode, held_out=False), videos)
        results = {split: writer.finalize() for split, writer in writers.items()}
    return results["train"]


class LeRobotWriter:
    """Writes a dataset into the empty `output_directory`, one episode at a time. Clips are never decoded.

    Video files are moved into the dataset, or concatenated in `workers` processes. Set `mixed_encoders` if their
    encoder settings may differ: adjacent videos are then opened and compared before concatenation, which is slower.
    `text_schema` declares the features in `Episode.text_columns`. An episode that lacks one gets empty rows.
    """

    def __init__(
        self,
        output_directory: Path,
        spec: DatasetSpec,
        version: layout.LeRobotVersion,
        *,
        workers: int | None = None,
        mixed_encoders: bool = False,
        text_schema: TextSchema = NO_TEXT,
    ) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self._directory = output_directory
        self._spec = spec
        self._version = version
        self._text_schema = text_schema
        self._file_writer = (
            V3FileWriter(output_directory, spec, workers, mixed_encoders)
            if version == "v3.0"
            else V21FileWriter(output_directory, spec)
        )
        self._exit_stack = ExitStack()
        self._exit_stack.callback(self._file_writer.close)
        self._accumulator = self._exit_stack.enter_context(EpisodeAccumulator(spec, output_directory))
        self._summaries: list[EpisodeSummary] = []
        self._task_indices: dict[str, int] = {}
        # By camera: the `info` block of its first video.
        self._video_infos: dict[str, dict[str, Any]] = {}

    def add_episode(self, episode: Episode, videos: Mapping[str, EncodedVideo]) -> None:
        """Validate `episode` and write its rows. `videos` has its video for each camera, with one frame per row."""
        episode_index = self._accumulator.episode_count
        self._validate_videos(episode, videos, f"episode {episode_index}")
        rows = self._accumulator.add_episode(episode, self._build_index_columns(episode))
        columns = {key: build_vector_array(values) for key, values in rows.items()}
        self._file_writer.write_rows(
            episode_index, columns | self._text_schema.complete_columns(episode, self._spec.fps)
        )
        statistics = {key: compute_row_statistics(values) for key, values in rows.items()}
        for camera in self._spec.cameras:
            video = videos[camera]
            levels = compute_histogram_levels(self._video_infos.setdefault(camera, video.info))
            statistics[camera] = compute_histogram_statistics(video.histogram, levels)
            self._accumulator.add_histogram(episode_index, camera, video.histogram, levels)
        tasks = list(dict.fromkeys(episode.row_tasks or [episode.task]))
        video_paths = {camera: videos[camera].path for camera in self._spec.cameras}
        stages = episode.stages or convert_to_stages(episode.subtasks, episode.length)
        self._summaries.append(
            EpisodeSummary(tasks, episode.length, episode.held_out, statistics, video_paths, stages, episode.take_id)
        )

    def finalize(self, stage_orders: Mapping[str, Sequence[str]] | None = None) -> WriteResult:
        """Write the video files and all metadata, and close the writer.

        `stage_orders` has the order of SARM's stages by level. By default it is inferred from the episodes.
        """
        result = self._accumulator.build_result()
        self.close()
        held_out_indices = [index for index, summary in enumerate(self._summaries) if summary.held_out]
        version_info = self._file_writer.finalize(self._summaries, list(self._task_indices))
        info = {
            "codebase_version": self._version,
            "robot_type": self._spec.robot_type,
            "fps": layout.normalize_fps(self._spec.fps),
            "total_episodes": result.episode_count,
            "total_frames": result.row_count,
            "total_tasks": len(self._task_indices),
            "chunks_size": layout.FILES_PER_CHUNK,
            "splits": _format_split_ranges(held_out_indices, result.episode_count),
            **version_info,
            "features": layout.build_feature_entries(self._spec, self._video_infos) | self._text_schema.features,
            **({"tools": self._text_schema.tools} if self._text_schema.tools else {}),
        }
        if held_out_indices:
            splits = {"format_version": layout.SPLITS_FORMAT_VERSION, "val": held_out_indices}
            (self._directory / layout.SPLITS_FILE).write_text(json.dumps(splits))
        self._write_proportions(stage_orders or {})
        write_json(self._directory / layout.STATS_FILE, convert_stats_to_json(result.stats))
        write_json(self._directory / layout.INFO_FILE, info)
        return result

    def close(self) -> None:
        """Close all open files. The dataset is incomplete unless `finalize` was called."""
        self._exit_stack.close()

    def _write_proportions(self, stage_orders: Mapping[str, Sequence[str]]) -> None:
        for level, name in PROPORTIONS_FILES.items():
            episodes = (
                (summary.take_id or index, summary.stages.get(level, ()))
                for index, summary in enumerate(self._summaries)
            )
            if proportions := compute_proportions(episodes, stage_orders.get(level, ())):
                write_json(self._directory / name, proportions)

    def _validate_videos(self, episode: Episode, videos: Mapping[str, EncodedVideo], label: str) -> None:
        """Raise ClapboardError unless LeRobot can load a frame of every camera for each row of `episode`."""
        validate_episode_duration(self._spec, episode, label)
        for camera in self._spec.cameras:
            frame_count = videos[camera].frame_count
            if frame_count != episode.length:
                raise ClapboardError(f"{camera} of {label} has {frame_count} frames for {episode.length} rows.")

    def _build_index_columns(self, episode: Episode) -> dict[str, NDArray[Any]]:
        """Return the `layout.INDEX_COLUMNS` of the next episode, and assign an index to each new task."""
        frame_indices = np.arange(episode.length, dtype=np.int64)
        task_indices = [
            self._task_indices.setdefault(task, len(self._task_indices)) for task in episode.row_tasks or [episode.task]
        ]
        return {
            "timestamp": (frame_indices / self._spec.fps).astype(np.float32),
            "frame_index": frame_indices,
            "episode_index": np.full(episode.length, self._accumulator.episode_count, np.int64),
            "index": frame_indices + self._accumulator.row_count,
            "task_index": np.full(episode.length, task_indices, np.int64),
        }


def _format_split_ranges(held_out_indices: list[int], episode_count: int) -> dict[str, str]:
    """Return the `splits` of info.json. It has one range per split, so "val" is listed only if it comes last."""
    train_count = episode_count - len(held_out_indices)
    if held_out_indices and held_out_indices[0] == train_count:
        return {"train": f"0:{train_count}", "val": f"{train_count}:{episode_count}"}
    return {"train": f"0:{episode_count}"}
