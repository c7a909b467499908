"""Runs an export from recordings to a published dataset: read, plan, write, describe and publish."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from clapboard.common.files.output_guard import require_deletable, validate_output_file
from clapboard.common.progress import Progress, ignore_progress
from clapboard.dataset import policies
from clapboard.dataset.atomic_directory import clear_directory, publish_atomically
from clapboard.dataset.sidecar.manifest import write_manifest
from clapboard.dataset.sidecar.model import Sidecar
from clapboard.dataset.training.instructions import format_instructions
from clapboard.dataset.training.relative_actions import write_relative_stats
from clapboard.episodes.annotations.conversion import build_annotation_rows, save_annotations
from clapboard.episodes.corrections.store import check_corrections_files
from clapboard.errors import ClapboardError
from clapboard.export.curation.exclusions import FlaggedTakes, map_reasons_to_takes
from clapboard.export.existing.changes import TakeChange, list_changes
from clapboard.export.existing.dataset import ExistingDataset, load_existing_dataset, validate_export_directory
from clapboard.export.existing.takes import StoredTakes
from clapboard.export.plan import ExportPlan, NewEpisode
from clapboard.export.planner import plan_export
from clapboard.export.provenance.sidecar_builder import build_sidecar, write_sidecar
from clapboard.export.settings import ExportSettings
from clapboard.export.sources import ExportSources, load_distinct_sources
from clapboard.export.subtask_labels import list_subtask_warnings
from clapboard.export.writer import PlanWriter, load_exported_timeline
from clapboard.recording.discovery import find_recordings


@dataclass(frozen=True)
class ExportReport:
    """The result of an export or a dry run."""

    # None for a dry run.
    output_directory: Path | None
    # The episodes, the excluded takes, and each recording's latencies and warnings.
    sidecar: Sidecar
    # Those that concern the export as a whole.
    warnings: list[str] = field(default_factory=list)
    # A shell command that trains on the dataset, after the configuration that openpi or GR00T needs.
    training_instructions: str | None = None
    # A shell command that runs the trained policy, after a comment about the dataset's timing.
    running_instructions: str | None = None
    # What it does to the dataset that was in the output directory, or None if there was none.
    changes: tuple[TakeChange, ...] | None = None


def export_dataset(
    recordings: Sequence[Path], settings: ExportSettings, progress: Progress = ignore_progress
) -> ExportReport:
    """Export `recordings`, which may include directories of recordings, to `settings.output_directory`.

    If this raises, that directory is unchanged. Raises NothingToExportError if every take is excluded.
    """
    output_directory = settings.output_directory
    if output_directory is None:
        raise ClapboardError("--out is missing.", "Give the dataset's directory, or list the episodes with --dry-run.")
    paths = find_export_recordings(recordings, settings)
    with publish_atomically(output_directory) as staging_directory:
        # Under the lock, so that concurrent appends each see the result of the previous one.
        sources = prepare_export(recordings, paths, settings, progress)
        settings, existing = sources.settings, sources.stored.existing if sources.stored else None
        flagged_takes = _find_flagged_takes(sources, staging_directory, progress)
        plan, writer_warnings = _plan_and_write(sources, settings, staging_directory, progress, flagged_takes)
        sidecar = complete_dataset(staging_directory, plan, settings, existing)
    warnings = [*_list_plan_warnings(plan, settings), *writer_warnings]
    instructions = format_instructions(
        output_directory, plan.selection.spec, sidecar, settings.target_policy, settings.rig
    )
    return ExportReport(output_directory, sidecar, warnings, *instructions, _list_plan_changes(plan, sources))


def complete_dataset(
    staging_directory: Path, plan: ExportPlan, settings: ExportSettings, existing: ExistingDataset | None
) -> Sidecar:
    """Add the sidecar, the manifest and the user's files of `existing` to the written `plan`. Return the sidecar."""
    sidecar = build_sidecar(plan, settings.output_format, existing)
    if settings.relative_chunk_size:
        write_relative_stats(staging_directory, settings.relative_chunk_size)
        sidecar.relative_chunk_size = settings.relative_chunk_size
    write_sidecar(staging_directory, sidecar, plan)
    write_manifest(staging_directory, existing.directory if existing else None)
    if existing:
        existing.copy_user_files(staging_directory)
    return sidecar


def preview_export(
    recordings: Sequence[Path],
    settings: ExportSettings,
    annotations_path: Path | None,
    progress: Progress = ignore_progress,
) -> ExportReport:
    """Report what `export_dataset` would write and change, without decoding the recordings or requiring tasks.

    A `finding_filter` in `settings` does require both, because the checks read a temporary dataset.
    If `annotations_path` is given, the output directory is ignored, and the episodes' time ranges and tasks are saved
    there as an annotation file.
    """
    if annotations_path:
        # Not even an annotation file is replaced, because saving one is the first step of editing it by hand.
        validate_output_file(annotations_path)
        settings = replace(settings, output_directory=None)
    sources = prepare_export(recordings, find_export_recordings(recordings, settings), settings, progress)
    flagged_takes = _find_flagged_takes(sources, None, progress)
    plan = plan_export(sources, progress, flagged_takes=flagged_takes, require_tasks=False)
    if annotations_path:
        save_annotations(annotations_path, list(_iter_annotation_rows(plan, sources)))
    sidecar = build_sidecar(plan, sources.settings.output_format, sources.stored.existing if sources.stored else None)
    warnings = _list_plan_warnings(plan, sources.settings)
    return ExportReport(None, sidecar, warnings, changes=_list_plan_changes(plan, sources))


def find_export_recordings(recordings: Sequence[Path], settings: ExportSettings) -> list[Path]:
    """Return the path of each recording in `recordings`, after the checks of `settings` that read none of them."""
    if settings.policy:
        policies.get_policy_requirements(settings.policy)
    paths = find_recordings(recordings)
    if settings.output_directory:
        validate_export_directory(settings.output_directory, paths)
        if settings.replace:
            require_deletable(settings.output_directory, _list_input_paths(settings))
    return paths


def _list_input_paths(settings: ExportSettings) -> list[Path]:
    """Return the files and directories that an export with `settings` reads, besides its recordings."""
    rig_path = Path(settings.rig) if settings.rig and Path(settings.rig).is_file() else None
    optional_paths = (rig_path, settings.segmentation.annotations, settings.reference_directory)
    return [*filter(None, optional_paths), *settings.message_directories]


def prepare_export(
    recordings: Sequence[Path], paths: Sequence[Path], settings: ExportSettings, progress: Progress
) -> ExportSources:
    """Load the dataset in the output directory, and read the recordings at `paths`, which were found in `recordings`.

    The `settings` of the result also have the options that `--append` and `--reapply` inherit from that dataset.
    """
    existing = None
    if settings.output_directory:
        existing = load_existing_dataset(settings.output_directory, paths, replace=settings.replace)
    if existing and not settings.append:
        existing.require_unedited()
    if existing and (settings.append or settings.reapply):
        if settings.format is None and not settings.has_split_datasets:
            settings = replace(settings, format=existing.get_format_option())
        if settings.relative_chunk_size is None:
            settings = replace(settings, relative_chunk_size=existing.sidecar.relative_chunk_size)
    warnings = check_corrections_files(recordings, paths)
    sources = load_distinct_sources(paths, settings, StoredTakes(existing) if existing else None, progress)
    if sources.timing_conflict:
        raise sources.timing_conflict
    sources.warnings += warnings
    return sources


def _list_plan_warnings(plan: ExportPlan, settings: ExportSettings) -> list[str]:
    return [*plan.warnings, *plan.selection.warnings, *list_subtask_warnings(plan, settings.output_format)]


def _list_plan_changes(plan: ExportPlan, sources: ExportSources) -> tuple[TakeChange, ...] | None:
    return list_changes(plan.takes, plan.removed_takes) if sources.stored else None


def _find_flagged_takes(sources: ExportSources, parent_directory: Path | None, progress: Progress) -> FlaggedTakes:
    """Return the takes that the `finding_filter` of the settings matches, and append to the warnings of `sources`.

    Many checks compare an episode with all others, so they run on a temporary LeRobot dataset of every take. It is
    written in `parent_directory`, or in the system's temporary directory.
    """
    settings = sources.settings
    if not settings.finding_filter:
        return {}
    trial_settings = replace(settings, format="lerobot", policy=None, relative_chunk_size=None)
    with TemporaryDirectory(dir=parent_directory) as directory_name:
        directory = Path(directory_name)
        plan, _ = _plan_and_write(sources, trial_settings, directory, progress, {})
        complete_dataset(directory, plan, trial_settings, None)
        flagged_episodes = settings.finding_filter.find_episodes(directory, settings.worker_count, progress)
    sources.warnings += flagged_episodes.warnings
    return map_reasons_to_takes(plan, flagged_episodes.reasons)


def _plan_and_write(
    sources: ExportSources,
    settings: ExportSettings,
    staging_directory: Path,
    progress: Progress,
    flagged_takes: FlaggedTakes,
) -> tuple[ExportPlan, list[str]]:
    """Write a plan that uses no corrupt frame to `staging_directory`. Return it, and the writer's warnings.

    Only decoding reveals corrupt frames, and losing a frame can move rows or exclude a take. So each attempt that finds
    some is discarded, and the next is planned without them.
    """
    corrupt_frames: dict[int, dict[str, frozenset[int]]] = {}
    existing = sources.stored.existing if sources.stored else None
    while True:
        plan = plan_export(sources, progress, corrupt_frames=corrupt_frames, flagged_takes=flagged_takes)
        result = PlanWriter(plan, settings, existing, progress, sources).write_dataset(staging_directory)
        if not result.corrupt_frames:
            return plan, result.warnings
        clear_directory(staging_directory)
        for source_index, new_frames in result.corrupt_frames.items():
            known_frames = corrupt_frames.get(source_index, {})
            corrupt_frames[source_index] = known_frames | {
                topic: known_frames.get(topic, frozenset()) | frames for topic, frames in new_frames.items()
            }


def _iter_annotation_rows(plan: ExportPlan, sources: ExportSources) -> Iterator[Any]:
    """Yield one row of an annotation file for each new episode of `plan`."""
    new_episodes = (episode for episode in plan.episodes if isinstance(episode, NewEpisode))
    for alignment, episodes in groupby(new_episodes, key=lambda episode: episode.alignment):
        takes = [
            replace(episode.take, start_ns=episode.span.start_ns, end_ns=episode.span.end_ns, meta={})
            for episode in episodes
        ]
        yield from build_annotation_rows(load_exported_timeline(sources, alignment), takes)
