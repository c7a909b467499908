"""Edit the subtasks of takes. Each function returns a new editor, and raises ClapboardError for an invalid edit.

Times are capture times. An `index` refers to `Take.subtasks`.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from clapboard.common.arrays import NS_PER_MS
from clapboard.episodes.corrections.editor import TakeEditor
from clapboard.episodes.subtasks.model import UNLABELED, Subtask
from clapboard.episodes.subtasks.proposals import find_gripper_events
from clapboard.episodes.take import Take
from clapboard.errors import ClapboardError

MIN_SUBTASK_DURATION_NS = NS_PER_MS


def set_subtasks(editor: TakeEditor, subtasks_by_number: Mapping[int, Iterable[Subtask]]) -> TakeEditor:
    """Insert the subtasks of each take number. One that starts where the take already has a subtask renames that."""
    changes_by_number = {}
    for number, new_subtasks in subtasks_by_number.items():
        take = editor.get_take(number)
        names_by_start_ns = dict(take.subtasks or [Subtask(take.start_ns, UNLABELED)])
        for start_ns, name in new_subtasks:
            if not take.start_ns - MIN_SUBTASK_DURATION_NS < start_ns < take.end_ns:
                raise ClapboardError(f"A subtask of take {number} must start within that take.")
            matches_ns = (time_ns for time_ns in names_by_start_ns if abs(time_ns - start_ns) < MIN_SUBTASK_DURATION_NS)
            names_by_start_ns[next(matches_ns, start_ns)] = name
        subtasks = [Subtask(*item) for item in sorted(names_by_start_ns.items())]
        changes_by_number[number] = _include_hidden_subtasks(take, subtasks)
    return editor.replace_subtasks(changes_by_number)


def move_subtask(editor: TakeEditor, number: int, index: int, start_ns: int) -> TakeEditor:
    """Move the start of a subtask between its neighbors. Moving the first one leaves the time before it unlabeled."""
    take = _require_subtask(editor, number, index)
    subtasks = list(take.subtasks)
    starts_ns = [take.start_ns - MIN_SUBTASK_DURATION_NS, *(subtask.start_ns for subtask in subtasks), take.end_ns]
    if not starts_ns[index] < start_ns < starts_ns[index + 2]:
        raise ClapboardError("A subtask must start within its take, after the previous subtask and before the next.")
    subtasks[index] = subtasks[index]._replace(start_ns=start_ns)
    if subtasks[0].start_ns >= take.start_ns + MIN_SUBTASK_DURATION_NS:
        subtasks.insert(0, Subtask(take.start_ns, UNLABELED))
    return editor.replace_subtasks({number: _include_hidden_subtasks(take, subtasks)})


def rename_subtask(editor: TakeEditor, number: int, index: int, name: str) -> TakeEditor:
    """Rename a subtask. An empty `name` leaves its interval unlabeled."""
    subtask = _require_subtask(editor, number, index).subtasks[index]
    return set_subtasks(editor, {number: [subtask._replace(name=name)]})


def delete_subtask(editor: TakeEditor, number: int, index: int) -> TakeEditor:
    """Delete a subtask. The previous one takes its time, or the next one if it is the first."""
    take = _require_subtask(editor, number, index)
    subtasks = [*take.subtasks[:index], *take.subtasks[index + 1 :]]
    return editor.replace_subtasks({number: _include_hidden_subtasks(take, subtasks)})


def copy_subtasks(
    editor: TakeEditor, source: Take, source_events_ns: Sequence[int], target_numbers: Iterable[int]
) -> TakeEditor:
    """Replace the subtasks of each target take with those of `source`, scaled to the target's duration.

    `source` may belong to another recording, and `source_events_ns` are its `find_gripper_events`. If a target has
    equally many, the scaling also maps each event to its counterpart.
    """
    if not source.subtasks:
        raise ClapboardError("The source take has no subtasks to copy.")
    subtasks_by_number = {}
    for target in map(editor.get_take, sorted(set(target_numbers))):
        event_pairs_ns = source_events_ns, find_gripper_events(editor.timeline, target)
        if len(event_pairs_ns[0]) != len(event_pairs_ns[1]):
            event_pairs_ns = [], []
        # Offsets from the take's start, because a float64 cannot hold a timestamp in nanoseconds.
        source_knots_ns, target_knots_ns = (
            [time_ns - take.start_ns for time_ns in (take.start_ns, *events_ns, take.end_ns)]
            for take, events_ns in zip((source, target), event_pairs_ns, strict=True)
        )
        offsets_ns = np.interp(
            [subtask.start_ns - source.start_ns for subtask in source.subtasks], source_knots_ns, target_knots_ns
        )
        subtasks = tuple(
            Subtask(target.start_ns + round(offset_ns), subtask.name)
            for offset_ns, subtask in zip(offsets_ns.tolist(), source.subtasks, strict=True)
        )
        if subtasks != target.subtasks:
            subtasks_by_number[target.number] = subtasks
    return editor.replace_subtasks(subtasks_by_number)


def _require_subtask(editor: TakeEditor, number: int, index: int) -> Take:
    """Return take `number`. Raises ClapboardError if it has no subtask at `index`."""
    take = editor.get_take(number)
    if not 0 <= index < len(take.subtasks):
        raise ClapboardError(f"Take {number} has no subtask {index}.", "Reload the page.")
    return take


def _include_hidden_subtasks(take: Take, subtasks: Sequence[Subtask]) -> list[Subtask]:
    """Return `subtasks` with those of `take` that trimming has hidden, so that extending the take restores them."""
    if not any(subtask.name for subtask in subtasks):
        return []
    before = [change for change in take.subtask_changes if change.start_ns <= take.start_ns]
    after = [change for change in take.subtask_changes if change.start_ns >= take.end_ns]
    first = subtasks[0]._replace(start_ns=before[-1].start_ns if before else take.start_ns)
    return [*before[:-1], first, *subtasks[1:], *after]
