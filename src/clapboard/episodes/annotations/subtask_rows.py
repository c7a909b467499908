"""Attach each row of an annotation file that names a subtask to the take that contains it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from clapboard.episodes.annotations.file_reader import RowLocation
from clapboard.episodes.annotations.model import AnnotatedSubtask, Annotation
from clapboard.errors import ClapboardError


class SubtaskRow(NamedTuple):
    """A row with a `subtask`."""

    location: RowLocation
    recording: str | None
    subtask: AnnotatedSubtask
    # The row read as a take, if it has an end and a task.
    take: Annotation | None


def attach_subtask_rows(rows: Sequence[Annotation | SubtaskRow]) -> tuple[list[Annotation], list[str]]:
    """Return the takes of `rows` in file order, each with the subtask rows that start within it, and warnings.

    A subtask row that no take contains is a take of one subtask if it has an end and a task, and otherwise an error.
    """
    takes: dict[int, Annotation] = {}
    subtasks: dict[int, list[AnnotatedSubtask]] = {}
    warnings, take_index = [], -1
    for index, row in sorted(enumerate(rows), key=lambda item: _get_sort_key(item[1])):
        previous = takes.get(take_index)
        if isinstance(row, Annotation):
            take_index, takes[index], subtasks[index] = index, row, list(row.subtasks)
        elif previous and _contains_start(previous, row):
            _require_same_labels(previous, row)
            subtasks[take_index].append(row.subtask)
        elif row.take:
            if previous and previous.task == row.take.task and isinstance(rows[take_index], SubtaskRow):
                warnings = [
                    f"{row.location.path}: each row with a task and a subtask is a take of its own. To make such rows "
                    "the steps of one take, add a row for the whole take, without a subtask."
                ]
            # The row's end is the take's, since further subtasks may follow within it.
            take_index, takes[index], subtasks[index] = index, row.take, [replace(row.subtask, end=None)]
        else:
            raise ClapboardError(
                f"{row.location}: the subtask starts at {row.subtask.start}, which is not within a take.",
                "Add a row for its take, without a subtask and with the same recording and unit, or correct the start.",
            )
    return [replace(takes[index], subtasks=tuple(subtasks[index])) for index in sorted(takes)], warnings


def _get_sort_key(row: Annotation | SubtaskRow) -> tuple[str, bool, float, bool]:
    """Sort by recording, unit and start, with a take before a subtask that starts with it."""
    start = row.subtask.start if isinstance(row, SubtaskRow) else row.start
    return row.recording or "", start.in_frames, start.value, isinstance(row, SubtaskRow)


def _contains_start(take: Annotation, row: SubtaskRow) -> bool:
    """Return whether `row`, which sorts after `take`, starts before that take ends."""
    start = row.subtask.start
    if (take.recording, take.start.in_frames) != (row.recording, start.in_frames):
        return False
    if take.end.in_frames != start.in_frames:
        return row.take is None
    return start.value <= take.end.value if start.in_frames else start.value < take.end.value


def _require_same_labels(take: Annotation, row: SubtaskRow) -> None:
    if row.take and (row.take.task != take.task or row.take.outcome not in ("success", take.outcome)):
        raise ClapboardError(
            f"{row.location}: it is a subtask of {take.location.format_row()}, and has another task or outcome.",
            "Give those only in the take's row, or move one of the boundaries.",
        )
