"""Converts HDF5 files, npz files and LeRobot datasets to one LeRobot v3.0 dataset. Sources are never modified."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from clapboard.common.files.operations import remove_path
from clapboard.common.files.output_guard import ReplaceableContent, require_deletable, validate_output_directory
from clapboard.common.progress import Progress, ignore_progress
from clapboard.common.text import format_truncated_list
from clapboard.dataset.accumulator import WriteResult
from clapboard.dataset.arrays.reader import HDF5_SUFFIXES, NPZ_SUFFIX, read_stored_episodes
from clapboard.dataset.atomic_directory import publish_atomically
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.lerobot.sarm import convert_to_subtasks, read_proportions, read_stages
from clapboard.dataset.lerobot.text_columns import NO_TEXT, SUBTASK_SCHEMA, TextSchema, read_text_columns
from clapboard.dataset.lerobot.writer import write_lerobot
from clapboard.dataset.model import Codec, DatasetSpec, Episode
from clapboard.dataset.policies import build_local_repo_id
from clapboard.dataset.sidecar.manifest import IGNORED_FILES
from clapboard.dataset.sidecar.model import SIDECAR_FILE, read_sidecar
from clapboard.dataset.sidecar.take_labels import write_take_labels
from clapboard.dataset.sidecar.timing import read_image_timing, write_image_timing
from clapboard.dataset.spec_diff import list_spec_differences
from clapboard.dataset.splits import list_split_warnings, select_held_out_episodes
from clapboard.dataset.validation import validate_episode_duration, validate_episode_values
from clapboard.errors import ClapboardError, NothingToExportError
from clapboard.export.conventions import list_convention_differences, require_equivalence, validate_feature_patterns
from clapboard.export.convert.array_mapping import ArrayOverrides, convert_stored_episode
from clapboard.export.convert.feature_keys import (
    apply_key_mapping,
    format_key_mapping,
    map_dataset_keys,
    require_state_sources,
)
from clapboard.export.convert.scores import SCORES_DIRECTORY, EpisodeOrigin, import_scores
from clapboard.export.convert.timing import combine_timings
from clapboard.export.convert.video_import import import_videos
from clapboard.export.encoding.jobs import VideoJob
from clapboard.quality.checks.finding_filter import FindingFilter
from clapboard.recording.discovery import make_natural_sort_key
from clapboard.rig.timing import Timing

MAX_LISTED_WARNINGS = 20
# What `--replace` may delete at the top level of a LeRobot dataset.
DATASET_ENTRY_NAMES = ("data", "meta", "videos", "images", SCORES_DIRECTORY, "README.md")
# Holds the videos inside the staging directory until the writer moves them.
TEMPORARY_VIDEO_DIRECTORY = ".videos"


@dataclass(frozen=True)
class ImportSettings:
    """The options of `clapboard import`. Where a field is None, the sources' own value is used."""

    output_directory: Path
    fps: float | None = None
    task: str | None = None
    robot_type: str | None = None
    # HDF5 and npz sources have no codec, and default to H.264.
    codec: Codec | None = None
    # The timing of the sources that do not record one.
    timing: Timing | None = None
    validation_fraction: float | None = None
    keep_failed: bool = False
    # Exclude the episodes that have a matching finding. Every source must then be a LeRobot dataset.
    finding_filter: FindingFilter = field(default_factory=FindingFilter)
    # Encoded images in HDF5 need a choice, because their file does not record the order of the channels.
    swap_red_blue: bool | None = None
    # The arrays or features to concatenate as the state.
    state_keys: tuple[str, ...] = ()
    # Names or wildcard patterns of the features that mean the same in all sources, however their rigs convert them.
    equivalent_features: tuple[str, ...] = ()
    replace: bool = False
    # None means one per core.
    worker_count: int | None = None


@dataclass(frozen=True)
class ImportReport:
    """The outcome of an import. `tasks` and `held_out` have one entry per episode."""

    spec: DatasetSpec
    write_result: WriteResult
    tasks: list[str]
    held_out: list[bool]
    copied_video_count: int
    encoded_video_count: int
    warnings: list[str]


class _SourceEpisode(NamedTuple):
    # Names the episode in messages.
    label: str
    spec: DatasetSpec
    episode: Episode
    origin: EpisodeOrigin


class _SourceReader:
    """Iterates over the importable episodes in `paths`, and collects distinct warnings about what it excludes.

    An import iterates twice, to plan and to write, so that only one episode's values are in memory at a time.
    """

    def __init__(self, paths: Sequence[Path], settings: ImportSettings) -> None:
        self.paths = paths
        self._settings = settings
        # The union over the datasets that have been read.
        self.text_schema = NO_TEXT
        # The order of SARM's stages in those datasets, by level.
        self.stage_orders: dict[str, list[str]] = {}
        # An ordered set.
        self._warnings: dict[str, None] = {}
        # The (dataset directory, episode index) pairs that `finding_filter` excludes.
        self._flagged_episodes: set[tuple[Path, int]] = set()

    @property
    def warnings(self) -> list[str]:
        """The distinct warnings so far, in order."""
        return list(self._warnings)

    def add_warning(self, warning: str) -> None:
        """Add `warning`, unless it is already present."""
        self._warnings[warning] = None

    def exclude_flagged_episodes(self, progress: Progress) -> None:
        """Check each source, and omit the episodes that match the settings' `finding_filter` from all iterations."""
        if array_path := next((path for path in self.paths if not path.is_dir()), None):
            raise ClapboardError(
                f"Findings exist only for LeRobot datasets, and {array_path} is not one.",
                "Import it first, and then import the result with --exclude-finding or --exclude-severity.",
            )
        for path in self.paths:
            flagged = self._settings.finding_filter.find_episodes(path, self._settings.worker_count, progress)
            self._flagged_episodes.update((path, index) for index in flagged.reasons)
            exclusions = (f"Excluded: {path}:{index} has {reason}" for index, reason in flagged.reasons.items())
            for warning in (*exclusions, *flagged.warnings):
                self.add_warning(warning)

    def __iter__(self) -> Iterator[_SourceEpisode]:
        for path in self.paths:
            for source in self._iter_dataset_episodes(path) if path.is_dir() else self._iter_array_episodes(path):
                if reason := self._find_exclusion_reason(source):
                    self.add_warning(f"Excluded: {reason}")
                    continue
                if source.episode.subtasks:
                    self.text_schema = self.text_schema.merge(SUBTASK_SCHEMA)
                yield source

    def _find_exclusion_reason(self, source: _SourceEpisode) -> str | None:
        """Return why `source` is not imported (it failed, or has invalid values or duration), or None."""
        if not source.episode.success and not self._settings.keep_failed:
            return f"{source.label} is marked as failed. --keep-failed keeps it."
        try:
            validate_episode_values(source.spec, source.episode, source.label)
            validate_episode_duration(source.spec, source.episode, source.label)
        except ClapboardError as error:
            return str(error)
        return None

    def _iter_array_episodes(self, path: Path) -> Iterator[_SourceEpisode]:
        """Yield the episodes of an HDF5 or npz file in natural order."""
        settings = self._settings
        overrides = ArrayOverrides(settings.fps, settings.task, settings.swap_red_blue, settings.state_keys)
        for stored in sorted(read_stored_episodes(path), key=lambda stored: make_natural_sort_key(stored.label)):
            spec, episode, warnings = convert_stored_episode(stored, overrides)
            for warning in warnings:
                self.add_warning(warning)
            yield _SourceEpisode(stored.label, spec, episode, EpisodeOrigin(episode.length))

    def _iter_dataset_episodes(self, directory: Path) -> Iterator[_SourceEpisode]:
        """Yield the episodes of a LeRobot dataset."""
        dataset, settings = open_dataset(directory), self._settings
        spec = dataset.spec
        if settings.fps not in (None, spec.fps):
            raise ClapboardError(f"{directory} runs at {spec.fps:g} fps, and import never resamples.", "Omit --fps.")
        if settings.swap_red_blue:
            raise ClapboardError(
                f"--swap-red-blue is for HDF5 and npz, and {directory} is a LeRobot dataset.", "Omit the option."
            )
        require_state_sources(settings.state_keys, spec.columns, str(directory))
        key_mapping = map_dataset_keys(spec, settings.state_keys)
        for key, source_keys in key_mapping.items():
            self.add_warning(format_key_mapping(key, source_keys))
        text_schema = TextSchema.from_info(dataset.info)
        self.text_schema = self.text_schema.merge(text_schema)
        stages_by_episode = read_stages(dataset)
        for level, proportions in read_proportions(directory).items():
            self.stage_orders.setdefault(level, list(proportions))
        for key, entry in dataset.features.items():
            if key not in spec.columns | spec.cameras | layout.INDEX_COLUMNS | text_schema.features:
                self.add_warning(f"Excluded: {key} holds {entry['dtype']}, not numbers, text or images.")
            elif key in spec.columns and len(entry["shape"]) > 1:
                self.add_warning(f"{key} is flattened from the shape {entry['shape']}.")
        # An openpi export stores its held-out episodes as a separate dataset.
        is_validation_split = directory.name == "val" and directory.with_name("train") in self.paths
        image_timing = read_image_timing(directory)
        for index in range(len(dataset)):
            if (directory, index) in self._flagged_episodes:
                continue
            episode = dataset.episode(index)
            stages = stages_by_episode.get(dataset.entries[index].index, {})
            labeled_episode = replace(
                episode,
                task=settings.task or episode.task,
                row_tasks=None if settings.task else episode.row_tasks,
                held_out=episode.held_out or is_validation_split,
                text_columns=read_text_columns(dataset, index),
                image_timing=image_timing,
                stages=stages,
                # Before v3.0 there is no language column, and an export stores its subtasks only as stages.
                subtasks=() if dataset.version == "v3.0" else convert_to_subtasks(stages, episode.length),
            )
            origin = EpisodeOrigin(episode.length, directory, dataset.entries[index].index)
            yield _SourceEpisode(f"{directory}:{index}", *apply_key_mapping(spec, labeled_episode, key_mapping), origin)


def import_dataset(
    paths: Sequence[Path], settings: ImportSettings, progress: Progress = ignore_progress
) -> ImportReport:
    """Write the episodes under `paths` as a LeRobot v3.0 dataset, and publish it at `settings.output_directory`."""
    reader = _SourceReader(find_sources(paths), settings)
    _validate_output_directory(settings, reader.paths)
    if settings.finding_filter:
        reader.exclude_flagged_episodes(progress)
    spec, planned_sources = _plan_import(reader, settings)
    _require_one_convention(reader.paths, spec, settings.equivalent_features)
    timings = {source.label: source.episode.image_timing for source in planned_sources}
    image_timing = combine_timings(timings, settings.timing) if spec.cameras else None
    planned_episodes = [source.episode for source in planned_sources]
    held_out = _select_held_out(planned_episodes, settings.validation_fraction)
    tasks = [episode.task for episode in planned_episodes]
    for warning in list_split_warnings(tasks, held_out, settings.validation_fraction or 0):
        reader.add_warning(warning)
    if all(held_out):
        reader.add_warning("Every episode was held out in its source, so all are imported as training episodes.")
        held_out = [False] * len(held_out)
    jobs = [
        VideoJob(episode.clips[camera], shape, spec.fps, spec.codec)
        for episode in planned_episodes
        for camera, shape in spec.cameras.items()
    ]
    with publish_atomically(settings.output_directory) as staging_directory:
        # Another process may have written the output while this one waited for the lock.
        _validate_output_directory(settings, reader.paths)
        video_directory = staging_directory / TEMPORARY_VIDEO_DIRECTORY
        videos, copied_count = import_videos(jobs, video_directory, settings.worker_count, progress)
        remaining_videos = iter(videos)
        episodes = (
            (replace(source.episode, held_out=is_held_out), {camera: next(remaining_videos) for camera in spec.cameras})
            for source, is_held_out in zip(reader, held_out, strict=True)
        )
        write_result = write_lerobot(
            staging_directory,
            spec,
            episodes,
            workers=settings.worker_count,
            mixed_encoders=copied_count > 0,
            text_schema=reader.text_schema,
            stage_orders=reader.stage_orders,
        )
        write_take_labels(staging_directory, planned_episodes)
        if image_timing:
            write_image_timing(staging_directory, image_timing)
        origins = [source.origin for source in planned_sources]
        for warning in import_scores(origins, staging_directory, build_local_repo_id(settings.output_directory)):
            reader.add_warning(warning)
        remove_path(video_directory)
    return ImportReport(spec, write_result, tasks, held_out, copied_count, len(jobs) - copied_count, reader.warnings)


def find_sources(paths: Sequence[Path]) -> list[Path]:
    """Return the distinct LeRobot datasets and array files in `paths`. Other directories are searched recursively."""
    sources_by_resolved_path: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise ClapboardError(f"{path} does not exist.")
        sources = _search_sources(path)
        if not sources:
            raise ClapboardError(
                f"{path} holds nothing to import.",
                advice="Give .hdf5, .h5 or .npz files, a LeRobot dataset, or a directory of them. For a recording, "
                "use `clapboard export`.",
            )
        for source in sources:
            sources_by_resolved_path.setdefault(source.resolve(), source)
    return list(sources_by_resolved_path.values())


def _search_sources(path: Path) -> list[Path]:
    """Return the sources at or under `path` in natural order, skipping hidden entries and links to directories."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in (*HDF5_SUFFIXES, NPZ_SUFFIX) else []
    if (path / layout.INFO_FILE).exists():
        return [path]
    sources = []
    for child in sorted(path.iterdir(), key=lambda child: make_natural_sort_key(child.name)):
        # The meta directory of an export has the sidecar's npz file, which is not an episode.
        if not (child.name.startswith(".") or child.name == "meta" or (child.is_symlink() and child.is_dir())):
            sources += _search_sources(child)
    return sources


def _validate_output_directory(settings: ImportSettings, sources: Sequence[Path]) -> None:
    """Raise ClapboardError unless the output is new or empty, or is a dataset and `settings.replace` is set."""
    directory = settings.output_directory
    replaceable = ReplaceableContent(layout.INFO_FILE, "a LeRobot dataset", DATASET_ENTRY_NAMES)
    validate_output_directory(directory, sources, "source", replaceable=replaceable, ignored_names=IGNORED_FILES)
    if (directory / layout.INFO_FILE).exists() and not settings.replace:
        raise ClapboardError(f"{directory} holds a dataset.", advice="Give --out a new directory, or add --replace.")
    require_deletable(directory)


def _plan_import(reader: _SourceReader, settings: ImportSettings) -> tuple[DatasetSpec, list[_SourceEpisode]]:
    """Validate every episode before any is encoded. Returns the spec to write, and the episodes without values."""
    sources: list[_SourceEpisode] = []
    for source in reader:
        sources.append(source._replace(episode=replace(source.episode, values={}, row_tasks=None, text_columns={})))
        if differences := list_spec_differences(source.spec, sources[0].spec, compare_encoding=False):
            heading = f"{source.label} differs from {sources[0].label}, so import them separately:"
            raise ClapboardError("\n  ".join([heading, *differences]))
    if not sources:
        reasons = format_truncated_list(reader.warnings, MAX_LISTED_WARNINGS, "\n  ")
        raise NothingToExportError(f"There is no episode to import.\n  {reasons}".rstrip())
    spec = sources[0].spec
    cameras = {camera: shape.trim_to_even() for camera, shape in spec.cameras.items()}
    for camera, shape in cameras.items():
        if shape != spec.cameras[camera]:
            reader.add_warning(f"{camera} loses its odd last row or column, because video needs an even size.")
    robot_type = settings.robot_type or spec.robot_type
    return replace(spec, cameras=cameras, codec=settings.codec or spec.codec, robot_type=robot_type), sources


def _require_one_convention(paths: Sequence[Path], spec: DatasetSpec, patterns: Sequence[str]) -> None:
    """Raise ClapboardError if two of `paths` were exported with rigs that convert a feature of `spec` differently."""
    validate_feature_patterns(patterns, spec)
    # The sidecar of an array file, or of a train/ or val/ dataset, is in its parent directory.
    candidates = dict.fromkeys(
        path.parent
        if path.is_file() or (path.name in ("train", "val") and not (path / SIDECAR_FILE).exists())
        else path
        for path in paths
    )
    rigs_by_directory = {
        directory: [
            sidecar.rigs[index]
            for index in {sidecar.recordings[episode.recording_index].rig_index for episode in sidecar.episodes}
        ]
        for directory in candidates
        if len(candidates) > 1 and (sidecar := read_sidecar(directory))
    }
    directories = list(rigs_by_directory)
    for directory in directories[1:]:
        pairs = product(rigs_by_directory[directory], rigs_by_directory[directories[0]])
        require_equivalence(
            min((list_convention_differences(rig, other, spec) for rig, other in pairs), key=len),
            patterns,
            f"The rigs of {directory} (here) and {directories[0]} (there) give a column different meanings:",
            "Import them separately.",
        )


def _select_held_out(episodes: Sequence[Episode], validation_fraction: float | None) -> list[bool]:
    """Return whether each episode is held out: by `validation_fraction`, or as in its source if that is None."""
    if validation_fraction is None:
        return [episode.held_out for episode in episodes]
    take_ids = [episode.take_id or index for index, episode in enumerate(episodes)]
    return select_held_out_episodes([episode.task for episode in episodes], take_ids, validation_fraction)
