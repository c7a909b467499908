"""The list of what an export adds to a dataset, changes in it, removes from it and retains despite its options."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from clapboard.export.plan import Aspect, ExistingEpisode, PlannedTake


class ChangeKind(str, Enum):
    """What an export does to the episodes of a take."""

    ADDED = "added"
    CHANGED = "changed"
    REMOVED = "removed"
    # Unchanged, although the current options would give another result.
    RETAINED = "retained"


@dataclass(frozen=True)
class TakeChange:
    """One take whose episodes an export adds, changes, removes or retains. Programs branch on `kind` and `aspects`."""

    kind: ChangeKind
    recording_name: str
    take_number: int
    # Seconds from the recording's first message.
    start_s: float
    task: str
    # What changed, or for RETAINED what the current options would change.
    aspects: tuple[Aspect, ...] = ()
    # Set if `aspects` of a CHANGED take has Aspect.TASK.
    previous_task: str | None = None
    # Why a REMOVED take is now excluded, as text for the user. None if it is no longer a take.
    reason: str | None = None


def list_changes(takes: Sequence[PlannedTake], removed_takes: Iterable[PlannedTake]) -> tuple[TakeChange, ...]:
    """Return the changes that turn the existing dataset into one of `takes`, in dataset order, with removals last.

    Each of `removed_takes` is a take of the existing dataset, with the exclusions that now apply to it.
    """
    changes = []
    for take in takes:
        if not take.episodes:
            continue
        if take.previous is None:
            changes.append(_build_change(ChangeKind.ADDED, take))
        elif aspects := compare_takes(take, take.previous):
            previous_task = take.previous.episodes[0].info.task if Aspect.TASK in aspects else None
            changes.append(_build_change(ChangeKind.CHANGED, take, aspects, previous_task=previous_task))
        elif take.conflicts:
            changes.append(_build_change(ChangeKind.RETAINED, take, take.conflicts))
    for take in removed_takes:
        reason = take.exclusions[0].reason if take.exclusions else None
        changes.append(_build_change(ChangeKind.REMOVED, take, reason=reason))
    return tuple(changes)


def compare_takes(take: PlannedTake, previous: PlannedTake) -> tuple[Aspect, ...]:
    """Return how the episodes of `take` differ from those of `previous`. Both must have some."""
    info, previous_info = take.episodes[0].info, previous.episodes[0].info
    has_same_boundaries = take.has_same_boundaries(previous)
    digests, previous_digests = ([episode.info.digest for episode in side.episodes] for side in (take, previous))
    subtasks, previous_subtasks = ([episode.info.subtasks for episode in side.episodes] for side in (take, previous))
    is_video_corrupt = any(isinstance(episode, ExistingEpisode) and episode.is_corrupt for episode in previous.episodes)
    differences = {
        Aspect.TASK: info.task != previous_info.task,
        Aspect.OUTCOME: info.success != previous_info.success,
        Aspect.METADATA: info.meta != previous_info.meta,
        Aspect.SUBTASKS: has_same_boundaries and subtasks != previous_subtasks,
        Aspect.BOUNDARIES: not has_same_boundaries,
        Aspect.ROWS: has_same_boundaries and digests != previous_digests,
        Aspect.SPLIT: info.held_out != previous_info.held_out,
        Aspect.VIDEO: is_video_corrupt,
    }
    return tuple(aspect for aspect, differs in differences.items() if differs)


def format_change_counts(changes: Sequence[TakeChange]) -> str:
    """Return sentences with the number of `changes` of each kind."""
    counts = Counter(change.kind for change in changes)
    kinds = (ChangeKind.ADDED, ChangeKind.CHANGED, ChangeKind.REMOVED)
    summary = f"Takes: {', '.join(f'{counts[kind]} {kind.value}' for kind in kinds)}."
    if retained_count := counts[ChangeKind.RETAINED]:
        summary += f" {retained_count} retained with their own settings; --reapply applies these options to them."
    return summary


def format_change(change: TakeChange) -> str:
    """Return what changed in a take, or why it was removed. Empty for an added take."""
    if change.kind is ChangeKind.REMOVED:
        return change.reason or "no longer a take"
    aspects = ", ".join(
        f"task (was {change.previous_task})" if aspect is Aspect.TASK and change.previous_task else aspect.value
        for aspect in change.aspects
    )
    return f"the options would change: {aspects}" if change.kind is ChangeKind.RETAINED else aspects


def _build_change(
    kind: ChangeKind,
    take: PlannedTake,
    aspects: tuple[Aspect, ...] = (),
    *,
    previous_task: str | None = None,
    reason: str | None = None,
) -> TakeChange:
    info = take.episodes[0].info
    name = take.recording.info.name
    return TakeChange(kind, name, info.take_number, max(info.start_s, 0), info.task, aspects, previous_task, reason)
