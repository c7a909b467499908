"""Refuses an export that would lose data of the existing dataset, ignore an option, or give a column two meanings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from clapboard.common.text import format_truncated_list
from clapboard.dataset.model import DatasetSpec
from clapboard.dataset.sidecar.model import RESAMPLING_VERSION
from clapboard.dataset.spec_diff import list_spec_differences
from clapboard.errors import AppendRequiredError, ExistingDatasetError
from clapboard.export.conventions import (
    list_convention_differences,
    list_range_differences,
    require_equivalence,
    validate_feature_patterns,
)
from clapboard.export.existing.dataset import APPENDABLE_VERSIONS, MAX_LISTED_NAMES, ExistingDataset
from clapboard.export.existing.legacy_values import LegacyEpisodes
from clapboard.export.intervention_column import INTERVENTION, INTERVENTION_COLUMN, has_intervention_column
from clapboard.export.plan import ExistingEpisode, ExportPlan, NewEpisode, PlannedEpisode, PlannedRecording, PlannedTake
from clapboard.export.reference_dataset import ReferenceDataset
from clapboard.export.settings import ExportSettings
from clapboard.export.sources import ExportSources


def require_replaceable_dataset(
    existing: ExistingDataset, spec: DatasetSpec, other_takes: Sequence[PlannedTake], settings: ExportSettings
) -> bool:
    """Raise ClapboardError unless a dataset of `spec` can replace `existing`. Return whether episodes can be copied.

    `other_takes` are those of `existing` whose recordings are not given, and which therefore have to be copied.
    """
    directory, other_takes = existing.directory, [take for take in other_takes if take.episodes]
    other_names = _format_names(dict.fromkeys(take.recording.info.name for take in other_takes))
    # Another codec or robot type requires only that all episodes are written again.
    must_copy = bool(other_takes or existing.preserved_edits)
    existing_spec = existing.spec
    if has_intervention_column(spec):
        # The sidecar has the values of this column for the episodes that lack it.
        existing_spec = replace(existing_spec, columns={INTERVENTION: INTERVENTION_COLUMN} | existing_spec.columns)
    differences = list_spec_differences(spec, existing_spec, compare_encoding=must_copy)
    if existing.sidecar.format != settings.output_format:
        differences.append(f"format: {settings.output_format} here, {existing.sidecar.format} there")
    if differences:
        heading = f"This export (here) differs from the dataset in {directory} (there):"
        raise ExistingDatasetError(
            "\n  ".join([heading, *differences]) + "\n",
            "Use the options that it was exported with, give --out a new directory, or delete it with --replace.",
        )
    is_appendable = existing.sidecar.format in APPENDABLE_VERSIONS
    if other_takes and not is_appendable:
        raise ExistingDatasetError(
            f"{directory} is {existing.sidecar.format}, which is rebuilt from its recordings, and this export lacks "
            f"some ({other_names}).",
            "Give all the recordings, old and new, or delete the dataset with --replace.",
        )
    if other_takes and not (settings.append or settings.reapply):
        raise AppendRequiredError(
            f"{directory} has episodes of recordings that this export lacks ({other_names}).",
            "Keep them with --append, delete them with --replace, or give --out a new directory.",
        )
    for take in other_takes:
        for episode in take.episodes:
            if isinstance(episode, ExistingEpisode) and episode.is_corrupt:
                raise ExistingDatasetError(
                    f"{existing.corrupt_videos_by_episode[episode.existing_index]} is missing, truncated or corrupt. "
                    f"It holds episode {episode.existing_index}, which is take {episode.info.take_number} of "
                    f"{take.recording.path or take.recording.info.name}.",
                    "Give that recording too, so that the video is encoded again, or restore the file.",
                )
    return is_appendable and not list_spec_differences(spec, existing_spec)


def require_changeable_timing(
    existing: ExistingDataset, sources: ExportSources, other_takes: Sequence[PlannedTake]
) -> None:
    """Raise ClapboardError unless every episode of `existing` is derived again, with the timing of `sources`.

    `other_takes` are those of `existing` whose recordings are not given.
    """
    missing_names = [take.recording.info.name for take in other_takes if take.episodes]
    missing_names += [
        entry.info.name
        for recording in sources.input_recordings
        for entry in recording.stored_entries
        if recording.is_shorter_than(entry.info)
    ]
    if missing_names or not sources.settings.reapply:
        missing = f" This export lacks all or part of {_format_names(dict.fromkeys(missing_names))}."
        raise ExistingDatasetError(
            f"{existing.directory} has {existing.sidecar.timing} timing, and one dataset cannot mix it with "
            f"{sources.timing} timing.",
            f"Keep its timing with --timing {existing.sidecar.timing}, give --out a new directory, or convert it by "
            f"giving all of its recordings with --reapply.{missing if missing_names else ''}",
        )


def require_effective_options(plan: ExportPlan, sources: ExportSources, existing: ExistingDataset) -> None:
    """Raise ClapboardError if `plan` retains takes that the current options would change, without `--append`."""
    settings = sources.settings
    retained_takes = [take for take in plan.takes if take.conflicts]
    if not retained_takes:
        return
    names = _format_names(
        f"{take.recording.info.name} take {take.episodes[0].info.take_number} "
        f"({', '.join(aspect.value for aspect in take.conflicts)})"
        for take in retained_takes
    )
    if not settings.append:
        raise AppendRequiredError(
            f"These options would change or remove episodes that {existing.directory} has: {names}.",
            "Keep those episodes as they are with --append, or derive them again under these options with --reapply.",
        )
    if settings.rig:
        entries = dict.fromkeys(take.recording for take in plan.takes if take.episodes)
        if not any(source.is_aligned_like(entry) for source in sources.recordings for entry in entries):
            raise ExistingDatasetError(
                f"No episode would use --rig {settings.rig}, because {existing.directory} already has these takes with "
                f"another rig: {names}.",
                "Derive them again with --reapply, or omit --rig.",
            )


def require_one_convention(plan: ExportPlan, sources: ExportSources) -> None:
    """Raise ClapboardError if the rigs of `plan` convert a feature unlike each other, or unlike the reference dataset.

    Rigs that the existing dataset already combines are not compared again.
    """
    spec, patterns = plan.selection.spec, sources.settings.equivalent_features
    validate_feature_patterns(patterns, spec)
    stored_takes = sources.stored.takes if sources.stored else []
    stored_entries = _list_distinct_rigs(stored_takes)
    entries = _list_distinct_rigs(plan.takes)
    new_entries = [
        entry
        for entry in entries
        if all(list_convention_differences(entry.rig_json, stored.rig_json, spec) for stored in stored_entries)
    ]
    first = next((entry for entry in entries if entry not in new_entries), None) or next(iter(entries), None)
    for entry in new_entries:
        assert first is not None
        require_equivalence(
            list_convention_differences(entry.rig_json, first.rig_json, spec),
            patterns,
            f"The rigs of {entry.info.name} (here) and {first.info.name} (there) give a column different meanings:",
            "Export them separately, or give one --rig that suits both.",
        )
    if sources.reference:
        _require_reference_units(plan, new_entries, sources.reference, patterns)
    _require_legacy_resampling(plan, sources)


def _require_legacy_resampling(plan: ExportPlan, sources: ExportSources) -> None:
    """Raise ClapboardError if new episodes of `plan` are resampled unlike those that it retains from release 0.1.0."""
    legacy_takes = [take for take in plan.takes if any(map(_is_legacy_episode, take.episodes))]
    if not legacy_takes or not sources.stored:
        return
    existing = sources.stored.existing
    legacy_episodes = LegacyEpisodes(
        existing,
        [
            episode.existing_index
            for episode in plan.episodes
            if isinstance(episode, ExistingEpisode) and _is_legacy_episode(episode)
        ],
    )
    # A rig that the dataset already combines with those episodes is not compared again.
    combined_takes = [take for take in sources.stored.takes if not any(map(_is_legacy_episode, take.episodes))]
    combined_features = [entry.rig_json["features"] for entry in _list_distinct_rigs(combined_takes)]
    for alignment in dict.fromkeys(episode.alignment for episode in plan.episodes if isinstance(episode, NewEpisode)):
        if alignment.source.rig_json["features"] not in combined_features:
            numeric = sources.load_timeline(alignment).numeric
            require_equivalence(
                legacy_episodes.list_differences(numeric, legacy_takes[0].recording.rig_json),
                sources.settings.equivalent_features,
                f"{alignment.source.path} (here) and the episodes that Clapboard 0.1.0 wrote to {existing.directory} "
                "(there) give a column different meanings:",
                "Give all recordings with --reapply to compute those episodes again, or give a matching --rig.",
            )


def _is_legacy_episode(episode: PlannedEpisode) -> bool:
    return episode.info.resampling_version < RESAMPLING_VERSION


def _require_reference_units(
    plan: ExportPlan, entries: Sequence[PlannedRecording], reference: ReferenceDataset, patterns: Sequence[str]
) -> None:
    """Compare the rigs `entries` with those of `reference` if it has a sidecar, and the new values with its ranges."""
    spec = plan.selection.spec
    heading = f"This export (here) is not in the units of {reference.directory} (there):"
    advice = "Set `convert`, `scale` or `offset` in the rig."
    for entry in entries if reference.rigs else ():
        differences = [list_convention_differences(entry.rig_json, rig, spec) for rig in reference.rigs]
        require_equivalence(min(differences, key=len), patterns, heading, advice)
    if episodes := [episode for episode in plan.episodes if isinstance(episode, NewEpisode)]:
        magnitudes = {
            key: np.max([episode.magnitudes[key] for episode in episodes], axis=0) for key in episodes[0].magnitudes
        }
        require_equivalence(list_range_differences(magnitudes, reference.magnitudes, spec), patterns, heading, advice)


def _list_distinct_rigs(takes: Iterable[PlannedTake]) -> list[PlannedRecording]:
    """Return the first entry of each distinct set of features among the `takes` that have episodes."""
    entries: list[PlannedRecording] = []
    for entry in dict.fromkeys(take.recording for take in takes if take.episodes):
        if all(entry.rig_json["features"] != other.rig_json["features"] for other in entries):
            entries.append(entry)
    return entries


def _format_names(names: Iterable[str]) -> str:
    return format_truncated_list(names, MAX_LISTED_NAMES)
