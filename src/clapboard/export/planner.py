"""Builds the `ExportPlan`, and raises every error that can be detected without decoding video."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from clapboard.common.progress import Progress
from clapboard.common.text import format_truncated_list
from clapboard.dataset.model import Codec, Column, DatasetSpec
from clapboard.dataset.policies import validate_policy_compatibility
from clapboard.dataset.spec_diff import list_spec_differences
from clapboard.dataset.training.relative_actions import validate_relative_actions
from clapboard.episodes.evaluation import ExclusionCode
from clapboard.errors import ClapboardError, NothingToExportError
from clapboard.export.column_selection import ColumnSelection, select_joints
from clapboard.export.curation.exclusions import FlaggedTakes, exclude_flagged_takes
from clapboard.export.existing import validation
from clapboard.export.existing.reconcile import ReconcileMode, reconcile_takes
from clapboard.export.existing.split import split_plan
from clapboard.export.intervention_column import INTERVENTION, INTERVENTION_COLUMN, needs_intervention_column
from clapboard.export.outcome_columns import OUTCOME_COLUMNS
from clapboard.export.plan import ExportPlan, PlannedRecording, PlannedTake
from clapboard.export.settings import ExportSettings
from clapboard.export.sources import Alignment, CorruptFrames, ExportSources
from clapboard.export.takes.derivation import Derivation
from clapboard.export.takes.inputs import TakeInputs, select_take_inputs
from clapboard.timeline.timeline import Timeline

DEFAULT_CODEC: Codec = "h264"
MAX_LISTED_TAKES = 20


def plan_export(
    sources: ExportSources,
    progress: Progress,
    *,
    corrupt_frames: Mapping[int, CorruptFrames] | None = None,
    flagged_takes: FlaggedTakes | None = None,
    require_tasks: bool = True,
) -> ExportPlan:
    """Plan the dataset that replaces the existing one of `sources`. The same arguments always give the same plan.

    The frames in `corrupt_frames`, which is keyed by index in `sources`, are treated as lost, and
    `flagged_takes` are excluded for their findings. Raises
    NothingToExportError if the plan has no episode, and ClapboardError if it would lose or mix data of the existing
    dataset, does not suit the policy in the settings, or with `require_tasks` has an episode without a task.
    """
    settings, stored = sources.settings, sources.stored
    plan = _Planner(sources, corrupt_frames or {}).plan_takes(flagged_takes or {}, progress)
    if stored:
        validation.require_effective_options(plan, sources, stored.existing)
    validation.require_one_convention(plan, sources)
    _require_episodes(plan)
    if require_tasks:
        _require_tasks(plan)
    plan = split_plan(plan, settings, stored.existing.sidecar if stored else None)
    if settings.target_policy:
        training_lengths = [episode.info.length for episode in plan.episodes if not episode.info.held_out]
        validate_policy_compatibility(settings.target_policy, plan.selection.spec, training_lengths)
        if settings.relative_chunk_size:
            validate_relative_actions(plan.selection.spec, settings.relative_chunk_size, training_lengths)
    return plan


class _Planner:
    """Plans the takes of every given recording, and merges them with the other takes of the existing dataset."""

    def __init__(self, sources: ExportSources, corrupt_frames: Mapping[int, CorruptFrames]) -> None:
        self._sources, self._settings, self._corrupt_frames = sources, sources.settings, corrupt_frames
        self._existing = sources.stored.existing if sources.stored else None
        alignment = sources.get_alignment(0)
        self._selection = self._select_columns(alignment, sources.load_timeline(alignment))

    def plan_takes(self, flagged_takes: FlaggedTakes, progress: Progress) -> ExportPlan:
        """Return the plan without its split."""
        sources, settings, existing = self._sources, self._settings, self._existing
        stored_takes, other_takes = self._group_stored_takes()
        can_copy = existing is not None and validation.require_replaceable_dataset(
            existing, self._selection.spec, other_takes, settings
        )
        if existing and existing.sidecar.timing != sources.timing:
            validation.require_changeable_timing(existing, sources, other_takes)
            can_copy = False
        mode = ReconcileMode(
            reapply=settings.reapply,
            remeasure_latency=settings.remeasure_latency and not (existing and existing.preserved_edits),
            can_copy=can_copy,
            has_outcome_columns=settings.include_outcomes,
            final_codes=_select_final_codes(settings),
        )
        takes, removed_takes, empty_recordings, warnings = [], [], [], self._list_source_warnings()
        for index, input_recording in enumerate(sources.input_recordings):
            progress("Segmenting and aligning", index, len(sources.input_recordings))
            current = self._build_derivation(
                sources.get_alignment(index), select_take_inputs(input_recording, settings)
            )
            result = reconcile_takes(stored_takes[index], current, self._build_stored_derivation, mode)
            curated_takes, flagged_removals = exclude_flagged_takes(result.takes, flagged_takes, reapply=mode.reapply)
            takes += curated_takes
            removed_takes += result.removed_takes + flagged_removals
            warnings += result.warnings
            if not result.takes:
                empty_recordings.append(current.recording)
        takes += [take.inherit_position_and_split([take], take) for take in other_takes]
        if settings.append or any(take.episodes for take in other_takes):
            takes.sort(key=_get_existing_index)
        if existing:
            warnings += existing.list_warnings()
        return ExportPlan(
            self._selection,
            tuple(takes),
            tuple(empty_recordings),
            tuple(removed_takes),
            tuple(warnings),
            sources.timing,
        )

    def _group_stored_takes(self) -> tuple[dict[int, list[PlannedTake]], list[PlannedTake]]:
        """Return the stored takes of each given recording by source index, and those of the other recordings."""
        indices: dict[PlannedRecording, int] = {}
        for index, input_recording in enumerate(self._sources.input_recordings):
            for entry in input_recording.stored_entries:
                if entry not in indices or entry.info.content_id == input_recording.content_id:
                    indices[entry] = index
        takes_by_index, other_takes, settings = defaultdict(list), [], self._settings
        for take in self._sources.stored.takes if self._sources.stored else ():
            if take.recording in indices:
                takes_by_index[indices[take.recording]].append(take)
            elif take.episodes or take.has_exclusion([ExclusionCode.DROPPED]) or settings.append or settings.reapply:
                other_takes.append(take)
        return takes_by_index, other_takes

    def _build_stored_derivation(self, current: Derivation, entry: PlannedRecording) -> Derivation:
        """Return `current` with the rig and the latencies of `entry`."""
        return self._build_derivation(
            self._sources.get_stored_alignment(current.alignment.index, entry), current.inputs
        )

    def _build_derivation(self, alignment: Alignment, inputs: TakeInputs) -> Derivation:
        """Return a derivation, or raise ClapboardError if its features differ from those of the first recording."""
        alignment = replace(alignment, corrupt_frames=self._corrupt_frames.get(alignment.index, {}))
        timeline = self._sources.load_timeline(alignment)
        selection = self._select_columns(alignment, timeline)
        if differences := list_spec_differences(selection.spec, self._selection.spec):
            first_path = self._sources.paths[0]
            heading = f"{alignment.source.path} (here) cannot be in one dataset with {first_path} (there):"
            raise ClapboardError(
                "\n  ".join([heading, *differences]) + "\n",
                "Export them separately, or give one --rig that suits both.",
            )
        input_recording, has_reference = (
            self._sources.input_recordings[alignment.index],
            self._sources.reference is not None,
        )
        return Derivation(input_recording, alignment, timeline, selection, inputs, has_reference)

    def _select_columns(self, alignment: Alignment, timeline: Timeline) -> ColumnSelection:
        """Return the columns of `timeline` to export: those of the `--like` dataset, or else those of `--joints`."""
        sources, source = self._sources, alignment.source
        rig = source.features.exported_rig
        columns = dict(OUTCOME_COLUMNS) if self._settings.include_outcomes else {}
        if needs_intervention_column(sources, rig):
            columns[INTERVENTION] = INTERVENTION_COLUMN
        for key in rig.features:
            if key in source.camera_shapes:
                continue
            names = timeline.get_column_names(key)
            if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
                raise ClapboardError(
                    f"{key} has two columns named '{repeated_names[0]}'.", "Give its sources `names` in the rig."
                )
            columns[key] = Column(names)
        spec = DatasetSpec(rig.fps, rig.robot_type, columns, source.camera_shapes, self._select_codec())
        if sources.reference is None:
            if self._existing and self._settings.append:
                # A dataset that was exported with `--like` must still merge with that one.
                spec = replace(spec, entries=self._existing.spec.entries)
            return select_joints(spec, self._settings.joints)
        return sources.reference.select_columns(spec, source.unused_features)

    def _select_codec(self) -> Codec:
        if self._settings.codec:
            return self._settings.codec
        if self._sources.reference:
            return self._sources.reference.spec.codec
        return self._existing.spec.codec if self._existing else DEFAULT_CODEC

    def _list_source_warnings(self) -> list[str]:
        """Return the warnings of the sources, and one about excluded depth cameras."""
        recordings, warnings = self._sources.recordings, []
        depth_cameras = dict.fromkeys(key for source in recordings for key in source.features.excluded_depth_cameras)
        if depth_cameras:
            warnings.append(
                f"Excluded depth ({', '.join(depth_cameras)}), because ACT cannot train on it. --depth includes it."
            )
        return [*warnings, *self._sources.warnings]


def _select_final_codes(settings: ExportSettings) -> frozenset[ExclusionCode]:
    """Return the stored exclusions that outlast an export with `settings`. A routine append restores no take."""
    is_final = {
        ExclusionCode.DROPPED: not settings.restore_dropped,
        ExclusionCode.FINDING: settings.append and not settings.reapply,
    }
    return frozenset(code for code in is_final if is_final[code])


def _get_existing_index(take: PlannedTake) -> float:
    """Return where the existing dataset has the rows of `take`. A new take follows all of those."""
    return math.inf if take.existing_index is None else take.existing_index


def _require_episodes(plan: ExportPlan) -> None:
    """Raise NothingToExportError, with the reason for each excluded take, if `plan` has no episode."""
    if plan.episodes:
        return
    exclusions = [(take.recording.info.name, entry) for take in plan.takes for entry in take.exclusions]
    lines = [
        f"{name}, take {entry.take_number} ({entry.duration_s:.1f} s): {entry.reason}" for name, entry in exclusions
    ]
    recordings = [*(take.recording for take in plan.takes), *plan.empty_recordings]
    lines += dict.fromkeys(f"{entry.info.name}: {text}" for entry in recordings for text in entry.info.warnings)
    if len(lines) > MAX_LISTED_TAKES:
        lines[MAX_LISTED_TAKES:] = [f"and {len(lines) - MAX_LISTED_TAKES} more"]
    cause = "\n  ".join(["Every take is excluded, so there is nothing to export.", *lines])
    if any(entry.code == ExclusionCode.GAP for _, entry in exclusions):
        raise NothingToExportError(
            f"{cause}\n",
            "--on-gap split exports the segments between gaps. "
            "A topic published only on change needs on_silence: hold.",
        )
    raise NothingToExportError(cause)


def _require_tasks(plan: ExportPlan) -> None:
    """Raise if an accepted take has no task, listing such takes of the first affected recording."""
    unlabeled_takes = [take for take in plan.takes if take.episodes and not take.episodes[0].info.task]
    if unlabeled_takes:
        recording = unlabeled_takes[0].recording
        take_numbers = [take.episodes[0].info.take_number for take in unlabeled_takes if take.recording is recording]
        raise ClapboardError(
            f"{recording.info.name} has no task for take {format_truncated_list(take_numbers, MAX_LISTED_TAKES)}.",
            'Describe what the robot does with --task "TEXT", or label the takes in `clapboard review`.',
        )
