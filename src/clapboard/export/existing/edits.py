"""Applies explicit edits to the takes of the existing dataset, under the settings that those takes were made with.

An explicit edit is a change to the corrections, a changed row of the same annotation file, or a mark or other data that
the recording has gained. The recording is evaluated with the stored and with the current edits, and only the takes that
differ between the two are replaced. A newer Clapboard or a better clock fit therefore changes no episode.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.episodes.annotations.file_reader import RowLocation
from clapboard.episodes.annotations.model import Annotation, Boundary
from clapboard.episodes.settings import AcceptanceRules, SegmentationSettings
from clapboard.episodes.subtasks.model import Subtasks
from clapboard.episodes.take import Outcome
from clapboard.export.plan import PlannedRecording, PlannedTake, Span
from clapboard.export.takes.derivation import CandidateTake, Derivation
from clapboard.export.takes.inputs import TakeInputs, restore_take_inputs
from clapboard.export.takes.recordings import has_same_corrected_rig, restore_corrections

# A take has grown if it ends this much later. Less is the effect of fitting the clocks to more data.
MIN_GROWTH_NS = 20 * NS_PER_MS

# Returns the current derivation with the rig and the latencies of a stored entry.
DeriveStored = Callable[[Derivation, PlannedRecording], Derivation]


@dataclass
class EditResult:
    """The takes of one stored entry after its edits."""

    # The unedited takes, whether they have episodes or are excluded.
    retained: list[PlannedTake] = field(default_factory=list)
    # The takes that replace the edited ones, which may now be excluded, and the derivation that they belong to.
    replacements: list[CandidateTake] = field(default_factory=list)
    derivation: Derivation | None = None
    # The entry to store them under.
    entry: PlannedRecording | None = None
    warnings: list[str] = field(default_factory=list)


def apply_edits(
    entry: PlannedRecording,
    takes: Sequence[PlannedTake],
    current: Derivation,
    derive_stored: DeriveStored,
    *,
    remeasure_latency: bool = False,
    use_annotation_file: bool = True,
) -> list[EditResult]:
    """Apply the edits since the last export to `takes`, which are stored takes of `entry` that have a span.

    An excluded take that an edit restores also gets the settings of `entry`.

    `current` has the latest corrections and annotations. With `remeasure_latency`, every take is replaced, using the
    latencies of `current` if it has the same rig. Without `use_annotation_file`, the stored rows apply.
    """
    input_recording, info = current.input_recording, entry.info
    exported_takes = [take for take in takes if take.episodes]
    has_grown = input_recording.has_grown_since(info)
    stored_inputs = _restore_or_infer_inputs(entry, exported_takes, current, has_grown)
    inputs = replace(stored_inputs, corrections=current.inputs.corrections)
    is_annotation_file_edited = use_annotation_file and _is_annotation_file_edited(entry, current)
    if is_annotation_file_edited:
        inputs = replace(inputs, annotations=current.inputs.annotations)
    update = input_recording.dump_identity() | {"corrections": inputs.dump_corrections()}
    updated_entry = replace(entry, info=info.model_copy(update=update), path=input_recording.path)
    if inputs == stored_inputs and not has_grown and not remeasure_latency:
        is_shorter = input_recording.is_shorter_than(info)
        return [EditResult([take if is_shorter else replace(take, recording=updated_entry) for take in takes])]

    before = replace(derive_stored(current, entry), inputs=stored_inputs)
    is_realigned = not has_same_corrected_rig(inputs.corrections, stored_inputs.corrections) or (
        remeasure_latency and entry.has_rig(current.alignment.source.rig_json)
    )
    edited = replace(before, inputs=inputs)
    after = replace(current, inputs=inputs) if is_realigned else edited
    # Inferred inputs must not be stored as if the episodes had been made with them.
    if entry.settings or is_realigned:
        updated_entry = after.recording
    result, edited_takes, unlisted_takes = EditResult(derivation=after, entry=updated_entry), [], []
    last_start_ns = max(take.span.start_ns for take in takes)
    for take in takes:
        counterparts = [candidate for candidate in after.takes if candidate.span.is_same_take(take.span)]
        if is_annotation_file_edited and not counterparts:
            unlisted_takes.append(take)
        elif input_recording.is_shorter_than(info, take.span):
            result.retained.append(take)
        elif not take.episodes:
            # Only a new boundary or outcome restores a take. Subtasks and latencies change for many takes at once.
            if entry.settings and _list_outcomes(before, take) != _list_outcomes(edited, take):
                edited_takes.append(take)
            else:
                result.retained.append(replace(take, recording=updated_entry))
        elif (
            is_realigned
            or _list_outcomes(before, take) != _list_outcomes(after, take)
            or _list_subtasks(before, take) != _list_subtasks(after, take)
            or (has_grown and _is_changed_by_growth(take, counterparts, last_start_ns, result.warnings))
        ):
            edited_takes.append(take)
        else:
            result.retained.append(_apply_labels(replace(take, recording=updated_entry), before, after))
    # A correction can move a take off its span. It then keeps its number, unless the annotation rows have changed too.
    spans_by_number = {} if is_annotation_file_edited else {other.take.number: other.span for other in before.takes}
    for candidate in after.takes:
        originals = [take for take in edited_takes if candidate.span.overlaps(take.span)]
        if not originals and (previous_span := spans_by_number.get(candidate.take.number)):
            originals = [take for take in edited_takes if previous_span.is_same_take(take.span)]
        if originals:
            original = next((take for take in originals if candidate.span.is_same_take(take.span)), originals[0])
            labeled = _keep_stored_task(candidate, original, before)
            result.replacements.append(labeled.with_task(labeled.take.task or current.inputs.segmentation.task))
    if not unlisted_takes:
        return [result]
    # A deleted row removes nothing. Its take keeps the stored row, to which corrections still apply.
    return [result, *apply_edits(entry, unlisted_takes, current, derive_stored, use_annotation_file=False)]


def _is_annotation_file_edited(entry: PlannedRecording, current: Derivation) -> bool:
    path = current.inputs.segmentation.annotations if current.inputs.has_annotation_file else None
    if entry.settings is None or path is None or entry.settings.segmentation.get("annotations") != path.name:
        return False
    return current.inputs.dump_annotations() != entry.info.annotations


def _restore_or_infer_inputs(
    entry: PlannedRecording, takes: Sequence[PlannedTake], current: Derivation, has_grown: bool
) -> TakeInputs:
    """Return the stored inputs of `entry`. For release 0.1.0, which stored none, return some that give `takes`."""
    if entry.settings:
        return restore_take_inputs(entry.settings, entry.info)
    corrections = restore_corrections(entry.info)
    acceptance = AcceptanceRules(
        on_gap="split" if any(take.exclusions for take in takes) else "skip",
        keep_failed=not all(take.episodes[0].info.success for take in takes),
        # That release exported the takes of a rollout like any other.
        policy_takes="include",
    )
    if has_grown:
        return TakeInputs(current.inputs.segmentation, acceptance, corrections, current.inputs.annotations)
    path, origin_ns = Path(entry.info.name), current.timeline.recording.start_ns
    annotations = {
        take.span: Annotation(
            location=RowLocation(path, number),
            recording=None,
            start=Boundary((take.span.start_ns - origin_ns) / NS_PER_S, in_frames=False),
            end=Boundary((take.span.end_ns - origin_ns) / NS_PER_S, in_frames=False),
            task=take.episodes[0].info.task,
            outcome="success" if take.episodes[0].info.success else "failed",
            is_exact=True,
            meta=take.episodes[0].info.meta,
        )
        for number, take in enumerate(takes, 1)
    }
    return TakeInputs(SegmentationSettings(annotations=path), acceptance, corrections, tuple(annotations.values()))


def _list_outcomes(derivation: Derivation, take: PlannedTake) -> list[tuple[Span, Outcome]]:
    """Return the span and the outcome of each take of `derivation` that overlaps `take`."""
    return [(other.span, other.take.outcome) for other in derivation.takes if other.span.overlaps(take.span)]


def _list_subtasks(derivation: Derivation, take: PlannedTake) -> list[Subtasks]:
    """Return the subtasks of each take of `derivation` that overlaps `take`."""
    return [other.take.subtasks for other in derivation.takes if other.span.overlaps(take.span)]


def _apply_labels(take: PlannedTake, before: Derivation, after: Derivation) -> PlannedTake:
    """Return `take` with the task and the metadata of `after`, where they differ from `before`. Its rows stay."""
    old, new = (
        next((other.take for other in derivation.takes if other.span.is_same_take(take.span)), None)
        for derivation in (before, after)
    )
    if old is None or new is None or (old.task, old.meta) == (new.task, new.meta):
        return take
    info = take.episodes[0].info
    return take.relabel_episodes(new.task if new.task and new.task != old.task else info.task, new.meta)


def _is_changed_by_growth(
    take: PlannedTake, counterparts: Sequence[CandidateTake], last_start_ns: int, warnings: list[str]
) -> bool:
    """Return whether the new data changes the outcome of `take`, or extends it. Only the last take can be extended."""
    info = take.episodes[0].info
    # Several takes replace one if the first marks arrived after the bag had been exported whole.
    if len(counterparts) != 1:
        return bool(counterparts) and take.span.start_ns == last_start_ns
    (candidate,) = counterparts
    if candidate.take.outcome != ("success" if info.success else "failed"):
        return candidate.take.outcome != "unfinished"
    if take.span.start_ns < last_start_ns or candidate.span.end_ns < take.span.end_ns + MIN_GROWTH_NS:
        return False
    if exclusion := candidate.evaluation.exclusion:
        warnings.append(
            f"Take {info.take_number} of {take.recording.info.name} has grown, and keeps its previous end, because "
            f"all of it would be excluded ({exclusion.message})."
        )
    return exclusion is None


def _keep_stored_task(candidate: CandidateTake, original: PlannedTake, before: Derivation) -> CandidateTake:
    """Give `candidate` the task of `original` unless the edit set another. It may have been changed in the dataset."""
    previous_tasks = [other.take.task for other in before.takes if other.span.is_same_take(original.span)]
    if candidate.take.task and [candidate.take.task] != previous_tasks:
        return candidate
    return candidate.with_task(original.task or candidate.take.task)
