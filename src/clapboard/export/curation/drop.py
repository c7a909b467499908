"""Removes takes from an exported dataset. It reads no recording and encodes no video."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clapboard.common.progress import Progress, ignore_progress
from clapboard.dataset.atomic_directory import publish_atomically
from clapboard.dataset.sidecar.model import SIDECAR_FILE
from clapboard.dataset.training.instructions import format_instructions
from clapboard.episodes.evaluation import ExclusionCode
from clapboard.errors import ClapboardError
from clapboard.export.column_selection import ColumnSelection
from clapboard.export.curation.exclusions import exclude_take
from clapboard.export.existing.changes import list_changes
from clapboard.export.existing.dataset import APPENDABLE_VERSIONS, ExistingDataset, load_existing_dataset
from clapboard.export.existing.takes import StoredTakes
from clapboard.export.pipeline import ExportReport, complete_dataset
from clapboard.export.plan import ExistingEpisode, ExportPlan, PlannedTake
from clapboard.export.settings import ExportSettings
from clapboard.export.writer import PlanWriter

DROP_REASON = "dropped (--restore-dropped restores it)"


def drop_takes(
    dataset_directory: Path, selectors: Sequence[str], worker_count: int | None, progress: Progress = ignore_progress
) -> ExportReport:
    """Rewrite the dataset without the takes that `selectors` name, each by a take ID or by an episode index.

    The sidecar lists them as excluded, so a later export does not add them again. A take that is already excluded is
    ignored. If this raises ClapboardError, the dataset is unchanged.
    """
    if not (dataset_directory / SIDECAR_FILE).is_file():
        raise ClapboardError(
            f"{dataset_directory} is not a dataset that Clapboard exported.",
            "`clapboard import --exclude-finding ID` copies any LeRobot dataset without the episodes of a finding.",
        )
    with publish_atomically(dataset_directory) as staging_directory:
        existing = load_existing_dataset(dataset_directory, ())
        assert existing is not None
        if existing.sidecar.format not in APPENDABLE_VERSIONS:
            raise ClapboardError(
                f"{dataset_directory} is {existing.sidecar.format}, which can only be rebuilt from its recordings.",
                "Discard the takes in `clapboard review`, and export again.",
            )
        existing.open_for_append()
        plan = _plan_drop(existing, selectors)
        settings = ExportSettings(
            format=existing.get_format_option(),
            relative_chunk_size=existing.sidecar.relative_chunk_size,
            worker_count=worker_count,
        )
        result = PlanWriter(plan, settings, existing, progress).write_dataset(staging_directory)
        sidecar = complete_dataset(staging_directory, plan, settings, existing)
    changes = list_changes((), plan.removed_takes)
    # The command that selects the training episodes depends on their indices.
    instructions = format_instructions(dataset_directory, plan.selection.spec, sidecar, settings.target_policy, None)
    return ExportReport(dataset_directory, sidecar, [*plan.warnings, *result.warnings], *instructions, changes)


def _plan_drop(existing: ExistingDataset, selectors: Sequence[str]) -> ExportPlan:
    """Return the plan that copies every episode of `existing`, except those of the takes that `selectors` name."""
    stored, sidecar = StoredTakes(existing), existing.sidecar
    selected_takes = [_find_take(stored.takes, selector, existing.directory) for selector in selectors]
    replacements = {
        take: exclude_take(take, ExclusionCode.DROPPED, DROP_REASON) for take in selected_takes if take.episodes
    }
    used_entries = {take.recording for take in stored.takes}
    plan = ExportPlan(
        selection=ColumnSelection(existing.spec),
        takes=tuple(replacements.get(take, take) for take in stored.takes),
        empty_recordings=tuple(entry for entry in stored.recordings if entry not in used_entries),
        removed_takes=tuple(replace(take, exclusions=other.exclusions) for take, other in replacements.items()),
        warnings=tuple(existing.list_warnings()),
        timing=sidecar.timing,
        split=sidecar.split,
    )
    if all(episode.info.held_out for episode in plan.episodes):
        raise ClapboardError(f"{existing.directory} would have no training episode left.", "Drop fewer takes.")
    for episode in plan.episodes:
        if isinstance(episode, ExistingEpisode) and episode.is_corrupt:
            raise ClapboardError(
                f"{existing.corrupt_videos_by_episode[episode.existing_index]} is missing, truncated or corrupt.",
                f"Drop episode {episode.existing_index} too, or export its recording again with --append.",
            )
    return plan


def _find_take(takes: Sequence[PlannedTake], selector: str, dataset_directory: Path) -> PlannedTake:
    """Return the one of `takes` whose take ID is `selector`, or that has the episode with that index."""
    # Release 0.1.0 could export a take twice, and the later one is then the duplicate.
    for take in sorted(takes, key=lambda take: bool(take.episodes))[::-1]:
        info, recording = take.episodes[0].info if take.episodes else take.exclusions[0], take.recording.info
        indices = [str(episode.existing_index) for episode in take.episodes if isinstance(episode, ExistingEpisode)]
        # A take of that release is identified by its number, until it gets a span.
        if selector in (info.format_take_id(recording), f"{recording.content_id}/{info.take_number}", *indices):
            return take
    raise ClapboardError(
        f"{dataset_directory} has no take or episode '{selector}'.",
        "Give an episode index, or a take ID that `clapboard check` prints.",
    )
