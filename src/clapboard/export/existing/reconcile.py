"""Decides the takes of one given recording: those that the dataset has, their edits, and the new ones.

Takes are matched by the overlap of their spans, never by number, and no two takes of the result share a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from clapboard.episodes.corrections.file import Correction
from clapboard.episodes.evaluation import ExclusionCode
from clapboard.errors import ClapboardError
from clapboard.export.existing.changes import compare_takes
from clapboard.export.existing.edits import DeriveStored, apply_edits
from clapboard.export.plan import Aspect, ExistingEpisode, PlannedEpisode, PlannedTake, Span
from clapboard.export.takes.derivation import CandidateTake, Derivation, compute_capture_interval, compute_receive_span
from clapboard.export.takes.recordings import restore_corrections

# The fields of `EpisodeInfo` that an edit can change without changing the episode's rows.
LABEL_FIELDS = ("take_number", "take_span_ns", "segment_index", "task", "success", "meta")
# A take that is excluded for another reason may be accepted under other settings.
OCCUPYING_CODES = (ExclusionCode.DISCARDED, ExclusionCode.DROPPED, ExclusionCode.FINDING)


@dataclass(frozen=True)
class ReconcileMode:
    """How the takes that the dataset already has are treated."""

    # Derive them again under the current options.
    reapply: bool
    # Derive them again under their stored settings, with the latencies that are measured now.
    remeasure_latency: bool
    # Whether the existing dataset's format and encoding allow its episodes to be copied.
    can_copy: bool
    # Whether a change of outcome changes the rows.
    has_outcome_columns: bool
    # A take that is stored with one of these exclusions stays excluded, unless an edit changes it.
    final_codes: frozenset[ExclusionCode] = frozenset()

    def is_final(self, take: PlannedTake) -> bool:
        """Return whether `take` has an exclusion of one of `final_codes`."""
        return take.has_exclusion(self.final_codes)

    def is_copyable(self, episode: PlannedEpisode) -> bool:
        """Return whether `episode` is in the existing dataset, and can be copied from there."""
        return self.can_copy and isinstance(episode, ExistingEpisode) and not episode.is_corrupt


@dataclass(frozen=True)
class ReconciledTakes:
    """The result of `reconcile_takes`."""

    # In time order. Those without episodes are excluded.
    takes: list[PlannedTake]
    # The stored takes whose episodes are removed, each with the exclusions that now apply to it.
    removed_takes: list[PlannedTake]
    warnings: list[str]


def reconcile_takes(
    stored_takes: Sequence[PlannedTake], current: Derivation, derive_stored: DeriveStored, mode: ReconcileMode
) -> ReconciledTakes:
    """Combine `stored_takes`, which the dataset has of the recording of `current`, with the takes of `current`."""
    if not stored_takes:
        return ReconciledTakes([current.plan_take(candidate) for candidate in current.takes], [], [])
    stored_takes = [_fill_span(take, current) for take in stored_takes if take.episodes or take.stored_span]
    exported_takes = [take for take in stored_takes if take.episodes]
    warnings: list[str] = []
    discarded_takes = [take for take in stored_takes if not take.episodes and _is_still_discarded(take, current)]
    if mode.reapply:
        takes = [
            take for take in exported_takes if current.input_recording.is_shorter_than(take.recording.info, take.span)
        ]
        takes += discarded_takes + list(filter(mode.is_final, stored_takes))
        takes += _plan_unoccupied_takes(current, current.takes, takes, stored_takes)
    else:
        editable_takes = [take for take in stored_takes if take not in discarded_takes]
        takes, excluded_takes = _edit_takes(editable_takes, current, derive_stored, mode, warnings)
        if not current.inputs.has_annotation_file:
            # Other segmentation options know nothing of a row that discards a take.
            discarded_takes += [
                take for take in excluded_takes if _is_discarded(take) and take.recording.info.annotations
            ]
        takes += _drop_superseded_exclusions(discarded_takes + list(filter(mode.is_final, excluded_takes)), takes)
        if _can_segment(current, bool(exported_takes), warnings):
            takes = [_find_conflicts(take, current) for take in takes]
            added_takes = _plan_unoccupied_takes(current, current.takes, takes, exported_takes)
            # A take that stays excluded keeps its settings, for the edit that may restore it.
            known_takes = [take for take in takes + excluded_takes if not take.episodes]
            added_takes = [
                take for take in added_takes if not any(_has_same_exclusion(take, other) for other in known_takes)
            ]
            takes = added_takes + _drop_superseded_exclusions(takes, added_takes)
        takes += _drop_superseded_exclusions(excluded_takes, takes)
    takes.sort(key=lambda take: take.span)
    spans = [take.span for take in takes if take.episodes]
    if any(first.is_same_take(second) for first, second in pairwise(spans)):
        warnings.append(
            f"Clapboard 0.1.0 exported takes of {current.input_recording.name} twice. --reapply keeps one of each."
        )

    takes, removed_takes = _link_previous_takes(takes, exported_takes)
    takes = [_select_episode_sources(take, current, derive_stored, mode) for take in takes]
    return ReconciledTakes(takes, removed_takes, warnings)


def _fill_span(take: PlannedTake, current: Derivation) -> PlannedTake:
    """Give a take of release 0.1.0, which stored no spans, the span from its first episode to its last."""
    if take.stored_span:
        return take
    timeline, entry = current.timeline, take.recording
    intervals_ns = [compute_capture_interval(timeline, episode.info, entry.info) for episode in take.episodes]
    span = compute_receive_span(timeline, intervals_ns[0][0], intervals_ns[-1][1])
    update = {"take_span_ns": span}
    return replace(
        take,
        stored_span=span,
        episodes=tuple(replace(episode, info=episode.info.model_copy(update=update)) for episode in take.episodes),
        exclusions=tuple(exclusion.model_copy(update=update) for exclusion in take.exclusions),
    )


def _edit_takes(
    stored_takes: Sequence[PlannedTake],
    current: Derivation,
    derive_stored: DeriveStored,
    mode: ReconcileMode,
    warnings: list[str],
) -> tuple[list[PlannedTake], list[PlannedTake]]:
    """Apply the explicit edits to `stored_takes`, and append to `warnings`.

    Returns the takes that were exported or edited, and the other ones, which are excluded.
    """
    results = []
    for entry in dict.fromkeys(take.recording for take in stored_takes):
        entry_takes = [take for take in stored_takes if take.recording is entry]
        results += apply_edits(entry, entry_takes, current, derive_stored, remeasure_latency=mode.remeasure_latency)
    retained_takes = [take for result in results for take in result.retained]
    takes = [take for take in retained_takes if take.episodes]
    for result in results:
        warnings += result.warnings
        if result.derivation and result.entry:
            planned_takes = _plan_unoccupied_takes(result.derivation, result.replacements, takes)
            takes += [replace(take, recording=result.entry) for take in planned_takes]
    return takes, [take for take in retained_takes if not take.episodes]


def _can_segment(current: Derivation, has_episodes: bool, warnings: list[str]) -> bool:
    """Segment `current`. If that fails only for lack of options that its episodes were made with, warn instead."""
    try:
        return current.takes is not None
    except ClapboardError as error:
        segmentation = current.inputs.segmentation
        if not has_episodes or segmentation.segment or segmentation.annotations:
            raise
        warnings.append(f"No take was added from {current.input_recording.name}. {error}")
        return False


def _plan_unoccupied_takes(
    derivation: Derivation,
    candidates: Sequence[CandidateTake],
    takes: Sequence[PlannedTake],
    stored_takes: Sequence[PlannedTake] = (),
) -> list[PlannedTake]:
    """Plan each of `candidates` that is not among `takes`, shortened so that it shares no row with them.

    A candidate without a task gets that of the same take in `stored_takes`.
    """
    occupied_spans = [take.span for take in takes if take.episodes or take.has_exclusion(OCCUPYING_CODES)]
    planned_takes = []
    for candidate in candidates:
        if span := candidate.span.subtract_spans(occupied_spans):
            stored_tasks = (take.task for take in stored_takes if take.span.is_same_take(span))
            labeled_candidate = candidate.with_task(candidate.take.task or next(stored_tasks, None))
            planned_takes.append(derivation.plan_take(derivation.shorten_take(labeled_candidate, span)))
    return planned_takes


def _is_discarded(take: PlannedTake) -> bool:
    return take.has_exclusion([ExclusionCode.DISCARDED])


def _has_same_exclusion(take: PlannedTake, other: PlannedTake) -> bool:
    """Return whether `take` is the excluded take `other`, and is excluded for the same reasons, which are final."""
    if take.episodes or not take.span.is_same_take(other.span):
        return False
    reasons, other_reasons = ([exclusion.reason for exclusion in side.exclusions] for side in (take, other))
    return reasons == other_reasons and all(entry.code != ExclusionCode.UNFINISHED for entry in take.exclusions)


def _is_still_discarded(take: PlannedTake, current: Derivation) -> bool:
    """Return whether `take` is discarded, and only a copy that lacks the discard mark could accept it now."""
    entry, inputs = take.recording, current.inputs
    if not _is_discarded(take) or entry.settings is None or entry.info.content_id == current.input_recording.content_id:
        return False
    stored_outcomes, outcomes = (
        [change.outcome for change in side.takes if change.outcome and take.span.overlaps(_get_corrected_span(change))]
        for side in (restore_corrections(entry.info), inputs.corrections)
    )
    stored_inputs = (entry.settings.segmentation.get("segment"), entry.info.annotations, stored_outcomes)
    is_unedited = stored_inputs == (inputs.segmentation.segment, inputs.dump_annotations(), outcomes)
    return is_unedited and not current.input_recording.has_grown_since(entry.info)


def _get_corrected_span(correction: Correction) -> Span:
    """Return the span of the take after `correction`."""
    start_ns, end_ns = correction.was_ns or (0, 0)
    return Span(correction.start_ns or start_ns, correction.end_ns or end_ns)


def _drop_superseded_exclusions(takes: Sequence[PlannedTake], newer_takes: Sequence[PlannedTake]) -> list[PlannedTake]:
    """Return `takes` without the excluded ones that `newer_takes` evaluate again."""
    return [
        take for take in takes if take.episodes or not any(take.span.is_same_take(other.span) for other in newer_takes)
    ]


def _find_conflicts(take: PlannedTake, current: Derivation) -> PlannedTake:
    """Return `take` with the aspects in which the current options would change it."""
    entry, source = take.recording, current.alignment.source
    if (
        not take.episodes
        or current.has_settings(entry)
        or current.input_recording.is_shorter_than(entry.info, take.span)
    ):
        return take
    stored_policy_takes = entry.settings.acceptance.get("policy_takes") if entry.settings else "include"
    policy_takes = current.inputs.acceptance.policy_takes
    counterparts = [other for other in current.takes if other.span.is_same_take(take.span)]
    if policy_takes is None and any(other.is_excluded_for_policy for other in counterparts):
        return take
    candidate = next((other for other in counterparts if other.is_accepted), None)
    if candidate is None:
        return replace(take, conflicts=(Aspect.SELECTION,))
    ignored_aspects = {Aspect.SPLIT, Aspect.VIDEO}
    if not candidate.take.task:
        ignored_aspects.add(Aspect.TASK)
    # With the same rig, rows can differ only through a newer Clapboard or more data, which are not options. A single
    # correction has the span of its take, and differs from it only in its rows.
    if source.is_aligned_like(entry) and (policy_takes == "corrections") == (stored_policy_takes == "corrections"):
        ignored_aspects.add(Aspect.ROWS)
    aspects = compare_takes(current.plan_take(candidate), take)
    conflicts = tuple(aspect for aspect in aspects if aspect not in ignored_aspects)
    # Options that reproduce a take of release 0.1.0 are the best record of its settings.
    is_reproduced = not conflicts and source.is_aligned_like(entry) and entry.has_latencies(current.alignment.latencies)
    if entry.settings is None and is_reproduced and entry.info.start_ns == current.recording.info.start_ns:
        return replace(take, recording=current.recording)
    return replace(take, conflicts=conflicts)


def _link_previous_takes(
    takes: Sequence[PlannedTake], stored_takes: Sequence[PlannedTake]
) -> tuple[list[PlannedTake], list[PlannedTake]]:
    """Return `takes` with the stored take that each continues and its side of the split, and the other stored takes."""
    linked_takes, unlinked_takes = [], list(stored_takes)
    for take in takes:
        overlapping = [other for other in stored_takes if take.episodes and other.span.overlaps(take.span)]
        originals = [other for other in overlapping if other.span.is_same_take(take.span)] or overlapping
        # Release 0.1.0 could export a take twice, and each of the two then continues itself.
        identical = [other for other in originals if other.episodes == take.episodes]
        previous = next((other for other in identical or originals if other in unlinked_takes), None)
        if previous:
            unlinked_takes.remove(previous)
        linked_takes.append(take.inherit_position_and_split(identical or originals, previous))
    removed_takes = [
        replace(
            take,
            exclusions=next(
                (other.exclusions for other in takes if not other.episodes and other.span.is_same_take(take.span)), ()
            ),
        )
        for take in unlinked_takes
    ]
    return linked_takes, removed_takes


def _select_episode_sources(
    take: PlannedTake, current: Derivation, derive_stored: DeriveStored, mode: ReconcileMode
) -> PlannedTake:
    """Copy each episode of `take` from the dataset if it has the same rows there, and otherwise use the recording."""
    previous = take.previous
    if previous is None:
        return take
    if any(isinstance(episode, ExistingEpisode) for episode in take.episodes):
        if all(map(mode.is_copyable, take.episodes)):
            return take
        derivation = derive_stored(current, take.recording)
        rebuilt = tuple(derivation.rebuild_episode(episode.info, take.recording.info) for episode in take.episodes)
        return replace(take, episodes=rebuilt)

    entry, previous_entry = take.recording, previous.recording
    has_same_alignment = previous_entry.has_rig(entry.rig_json) and previous_entry.has_latencies(entry.info.latency)
    if not has_same_alignment or not take.has_same_boundaries(previous):
        return take

    def select_source(episode: PlannedEpisode, stored: PlannedEpisode) -> PlannedEpisode:
        assert isinstance(stored, ExistingEpisode)
        info, stored_info = episode.info, stored.info
        has_other_rows = info.digest != stored_info.digest and (mode.reapply or mode.remeasure_latency)
        has_other_outcome = (info.success, info.total_reward) != (stored_info.success, stored_info.total_reward)
        if has_other_rows or (has_other_outcome and mode.has_outcome_columns) or not mode.is_copyable(stored):
            return episode
        if info.digest != stored_info.digest:
            labels = {name: getattr(info, name) for name in LABEL_FIELDS}
            labels["subtasks"] = [(row, name) for row, name in info.subtasks if row < stored_info.length]
            info = stored_info.model_copy(update=labels)
        return replace(stored, info=info)

    return replace(take, episodes=tuple(map(select_source, take.episodes, previous.episodes)))
