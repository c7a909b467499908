"""Writes the videos, tables and sidecar tables of an `ExportPlan` to a staging directory."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clapboard.common.files.operations import remove_path
from clapboard.common.progress import Progress
from clapboard.dataset.lerobot.layout import LeRobotVersion
from clapboard.dataset.lerobot.writer import write_lerobot, write_split_datasets
from clapboard.dataset.model import EncodedVideo, Episode
from clapboard.dataset.sidecar.model import HISTOGRAMS_FILE, ROWS_FILE, STREAMS_FILE, RecordingInfo
from clapboard.dataset.sidecar.timing import select_known_ages_ms
from clapboard.episodes.control_history import mask_row_ranges
from clapboard.errors import ClapboardError
from clapboard.export.encoding.jobs import VideoJob, encode_videos
from clapboard.export.existing.dataset import ExistingDataset
from clapboard.export.existing.episode_reader import ExistingEpisodeReader
from clapboard.export.intervention_column import INTERVENTION, has_intervention_column
from clapboard.export.outcome_columns import compute_outcome_values
from clapboard.export.plan import ExistingEpisode, ExportPlan, NewEpisode, compute_episode_digest
from clapboard.export.provenance.tables import TableWriter, build_rows_table, build_streams_table
from clapboard.export.settings import ExportSettings
from clapboard.export.sources import Alignment, ExportSources
from clapboard.export.subtask_labels import select_text_schema
from clapboard.rig.timing import ImageTiming
from clapboard.timeline.timeline import Timeline

VIDEO_SCRATCH_DIRECTORY = ".videos"

# (episode index in the plan, camera key)
VideoKey = tuple[int, str]


@dataclass(frozen=True)
class PlanWriteResult:
    """The result of `PlanWriter.write_dataset`. If it has corrupt frames, the output must be discarded."""

    warnings: list[str] = field(default_factory=list)
    # The source frames that could not be decoded, by index in `ExportSources` and then by camera topic.
    corrupt_frames: dict[int, dict[str, frozenset[int]]] = field(default_factory=dict)


class _EpisodeData(NamedTuple):
    """An episode with its values, and its entries in the two sidecar tables."""

    episode: Episode
    rows_table: pa.Table
    streams_table: pa.Table


def build_video_jobs(plan: ExportPlan) -> dict[VideoKey, VideoJob]:
    """Return the encoding job of each camera in each new episode of `plan`."""
    spec = plan.selection.spec
    return {
        (index, camera): VideoJob(episode.clips[camera], shape, spec.fps, spec.codec)
        for index, episode in enumerate(plan.episodes)
        if isinstance(episode, NewEpisode)
        for camera, shape in spec.cameras.items()
    }


class PlanWriter:
    """Writes `plan`, taking its episodes from `existing` and from the recordings of `sources`."""

    def __init__(
        self,
        plan: ExportPlan,
        settings: ExportSettings,
        existing: ExistingDataset | None,
        progress: Progress,
        sources: ExportSources | None = None,
    ) -> None:
        self._plan, self._existing, self._sources, self._progress = plan, existing, sources, progress
        self._settings, self._spec = settings, plan.selection.spec

    def write_dataset(self, directory: Path) -> PlanWriteResult:
        """Write every file to the empty `directory` except those of `write_sidecar` and the manifest."""
        return self._write_lerobot(directory) if self._settings.has_video else self._write_arrays(directory)

    def _write_arrays(self, directory: Path) -> PlanWriteResult:
        # Imported on demand, because h5py is slow to load.
        if self._settings.output_format == "hdf5":
            from clapboard.dataset.arrays.hdf5_writer import write_hdf5 as write_episodes
        else:
            from clapboard.dataset.arrays.npz_writer import write_npz as write_episodes
        episodes = _SizedEpisodes(self._iter_episodes(directory), len(self._plan.episodes))
        result = write_episodes(directory, self._spec, episodes, self._settings.worker_count, self._progress)
        return PlanWriteResult(list(result.warnings), self._group_by_source(result.corrupt_frames))

    def _write_lerobot(self, directory: Path) -> PlanWriteResult:
        """Write a LeRobot dataset with its videos. If frames are corrupt, return those and write no table."""
        settings, spec, episode_count = self._settings, self._spec, len(self._plan.episodes)
        scratch_directory = directory / VIDEO_SCRATCH_DIRECTORY
        videos = self._encode_new_videos(scratch_directory)
        if corrupt_frames := self._group_by_source({key: video.corrupt_frames for key, video in videos.items()}):
            return PlanWriteResult(corrupt_frames=corrupt_frames)
        videos |= self._extract_existing_videos(scratch_directory)

        def iter_episodes_with_videos() -> Iterator[tuple[Episode, dict[str, EncodedVideo]]]:
            for index, episode in enumerate(self._iter_episodes(directory)):
                self._progress("Writing tables", index, episode_count)
                yield episode, {camera: videos[index, camera] for camera in spec.cameras}

        if settings.output_format == "openpi":
            # openpi computes its statistics over a whole dataset, so each split must be a dataset of its own.
            result = write_split_datasets(directory, spec, iter_episodes_with_videos())
        else:
            version: LeRobotVersion = "v3.0" if settings.output_format == "lerobot" else "v2.1"
            result = write_lerobot(
                directory,
                spec,
                iter_episodes_with_videos(),
                version,
                workers=settings.worker_count,
                mixed_encoders=any(isinstance(episode, ExistingEpisode) for episode in self._plan.episodes),
                text_schema=select_text_schema(self._plan, settings.output_format),
            )
        histograms = {
            camera: np.stack([videos[index, camera].histogram for index in range(episode_count)])
            for camera in spec.cameras
        }
        np.savez_compressed(directory / HISTOGRAMS_FILE, allow_pickle=False, **histograms)
        remove_path(scratch_directory)
        return PlanWriteResult(list(result.warnings))

    def _encode_new_videos(self, scratch_directory: Path) -> dict[VideoKey, EncodedVideo]:
        """Return the videos of the new episodes, from the cache or else encoded into `scratch_directory`."""
        settings, jobs = self._settings, build_video_jobs(self._plan)
        videos = encode_videos(
            list(jobs.values()),
            scratch_directory,
            settings.worker_count,
            settings.ray_address,
            self._progress,
            settings.video_cache_directory,
        )
        return dict(zip(jobs, videos, strict=True))

    def _extract_existing_videos(self, scratch_directory: Path) -> dict[VideoKey, EncodedVideo]:
        """Copy the videos of the episodes that come from the existing dataset into `scratch_directory`."""
        existing_indices = {
            index: episode.existing_index
            for index, episode in enumerate(self._plan.episodes)
            if isinstance(episode, ExistingEpisode)
        }
        if not existing_indices:
            return {}
        return {
            (index, camera): video
            for camera in self._spec.cameras
            for index, video in self._existing_reader.extract_videos(existing_indices, camera, scratch_directory)
        }

    def _group_by_source(
        self, corrupt_frames: Mapping[VideoKey, frozenset[int]]
    ) -> dict[int, dict[str, frozenset[int]]]:
        """Merge the corrupt frames of each episode by source index and camera topic, omitting empty sets."""
        episodes = self._plan.episodes
        frames_by_source: dict[int, dict[str, frozenset[int]]] = {}
        for (episode_index, camera), frames in corrupt_frames.items():
            if frames and isinstance(episode := episodes[episode_index], NewEpisode):
                frames_by_topic = frames_by_source.setdefault(episode.alignment.index, {})
                topic = episode.alignment.source.rig.cameras[camera].topic
                frames_by_topic[topic] = frames_by_topic.get(topic, frozenset()) | frames
        return frames_by_source

    def _iter_episodes(self, directory: Path) -> Iterator[Episode]:
        """Yield each episode with its values, after adding it to the sidecar tables in `directory`."""
        with (
            closing(TableWriter(directory, ROWS_FILE)) as rows_writer,
            closing(TableWriter(directory, STREAMS_FILE)) as streams_writer,
        ):
            has_subtasks = self._plan.has_subtasks
            for planned, data in zip(self._plan.episodes, self._iter_episode_data(), strict=True):
                rows_writer.write_episode(data.rows_table)
                streams_writer.write_episode(data.streams_table)
                yield replace(data.episode, subtasks=tuple(planned.info.subtasks) if has_subtasks else ())

    def _iter_episode_data(self) -> Iterator[_EpisodeData]:
        """Yield the values and provenance tables of each planned episode, with one timeline loaded at a time."""
        alignment, timeline = None, None
        for take in self._plan.takes:
            for episode in take.episodes:
                if isinstance(episode, ExistingEpisode):
                    yield self._read_existing_episode(episode)
                    continue
                if timeline is None or episode.alignment is not alignment:
                    assert self._sources is not None
                    alignment, timeline = episode.alignment, load_exported_timeline(self._sources, episode.alignment)
                # A segment that ends at a pause has not reached the take's outcome.
                is_final = not take.pause_count or episode is take.episodes[-1]
                yield self._resample_new_episode(episode, take.recording.info, timeline, is_final)

    def _read_existing_episode(self, planned: ExistingEpisode) -> _EpisodeData:
        reader, index, info = self._existing_reader, planned.existing_index, planned.info
        episode = replace(reader.dataset.episode(index), success=info.success, held_out=info.held_out)
        if episode.task != info.task and info.task not in reader.dataset.entries[index].tasks:
            episode = replace(episode, task=info.task, row_tasks=None)
        if has_intervention_column(self._spec) and INTERVENTION not in episode.values:
            is_intervention = mask_row_ranges(info.interventions, episode.length)
            episode = replace(episode, values=episode.values | {INTERVENTION: is_intervention})
        return _EpisodeData(episode, reader.rows_table.read_episode(index), reader.streams_table.read_episode(index))

    def _resample_new_episode(
        self, planned: NewEpisode, recording: RecordingInfo, timeline: Timeline, is_final: bool
    ) -> _EpisodeData:
        """Build the rows of `planned` from `timeline`. Raise if their digest has changed since planning."""
        info, span = planned.info, planned.span
        rows = timeline.build_rows(span.start_ns, span.end_ns, timeline.rig.fps)
        if compute_episode_digest(rows, planned.clips) != info.digest:
            raise ClapboardError(f"{timeline.recording.path} changed during the export.", "Run the export again.")
        is_intervention = mask_row_ranges(info.interventions, len(rows))
        values = compute_outcome_values(rows.time_ns, info.success and is_final, planned.rewards)
        values[INTERVENTION] = is_intervention
        episode = Episode(
            task=info.task,
            length=len(rows),
            values=values | rows.values,
            clips=planned.clips,
            success=info.success,
            held_out=info.held_out,
            take_id=info.format_take_id(recording),
            image_timing=ImageTiming(self._plan.timing, select_known_ages_ms(recording)),
        )
        all_series = [series for feature_series in timeline.numeric.values() for series in feature_series]
        return _EpisodeData(
            planned.selection.select_episode(episode),
            build_rows_table(rows, is_intervention),
            build_streams_table(all_series, span.start_ns, span.end_ns),
        )

    @cached_property
    def _existing_reader(self) -> ExistingEpisodeReader:
        assert self._existing is not None
        return ExistingEpisodeReader(self._existing)


def load_exported_timeline(sources: ExportSources, alignment: Alignment) -> Timeline:
    """Return the timeline of `alignment`, with only the exported features."""
    return alignment.source.features.restrict_timeline(sources.load_timeline(alignment))


@dataclass(frozen=True)
class _SizedEpisodes:
    """An iterator of episodes with a known length, so that the progress bar has a total."""

    episodes: Iterator[Episode]
    episode_count: int

    def __iter__(self) -> Iterator[Episode]:
        return self.episodes

    def __len__(self) -> int:
        return self.episode_count
