"""The edit requests that the page can send. Times are seconds from the recording's first message.

Each `apply_to` returns the edited `TakeEditor`. Its `to_capture_ns` converts those seconds to capture times.
"""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from clapboard.episodes.corrections.editor import TakeEditor
from clapboard.episodes.corrections.subtask_edits import (
    copy_subtasks,
    delete_subtask,
    move_subtask,
    rename_subtask,
    set_subtasks,
)
from clapboard.episodes.subtasks.model import Subtask
from clapboard.episodes.take import Outcome, Take
from clapboard.errors import ClapboardError

MAX_TASK_LENGTH = 2000
Seconds = Annotated[float, Field(ge=-1e9, le=1e9, allow_inf_nan=False)]
Task = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TASK_LENGTH)]
SubtaskName = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_TASK_LENGTH)]
TimeConverter = Callable[[float], int]


class RequestModel(BaseModel):
    """The base of request bodies, which are immutable and reject unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class MoveEdit(RequestModel):
    """Move one or both boundaries of a take."""

    kind: Literal["move"]
    take: int
    start_s: Seconds | None = None
    end_s: Seconds | None = None

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        start_ns = None if self.start_s is None else to_capture_ns(self.start_s)
        end_ns = None if self.end_s is None else to_capture_ns(self.end_s)
        return editor.edit_take(self.take, start_ns, end_ns)


class LabelEdit(RequestModel):
    """Set the task or the outcome of takes."""

    kind: Literal["label"]
    takes: list[int]
    task: Task | None = None
    outcome: Outcome | None = None

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        return editor.label_takes(self.takes, self.task, self.outcome)


class RestoreEdit(RequestModel):
    """Set discarded and unfinished takes to success, or to failed if that was their original outcome."""

    kind: Literal["restore"]
    takes: list[int]

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        originally_failed = {
            take.number for take in editor.original_takes if "failed" in (take.outcome, take.unconfirmed_outcome)
        }
        numbers = {take.number for take in editor.takes if take.outcome in ("discarded", "unfinished")} & {*self.takes}
        editor = editor.label_takes(numbers & originally_failed, outcome="failed")
        return editor.label_takes(numbers - originally_failed, outcome="success")


class SplitEdit(RequestModel):
    """Split a take at `time_s`."""

    kind: Literal["split"]
    take: int
    time_s: Seconds

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        return editor.split_take(self.take, to_capture_ns(self.time_s))


class AddEdit(RequestModel):
    """Add a take."""

    kind: Literal["add"]
    start_s: Seconds
    end_s: Seconds
    task: Task | None = None

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        return editor.add_take(to_capture_ns(self.start_s), to_capture_ns(self.end_s), self.task)


class AcceptEdit(RequestModel):
    """Add takes that idle segmentation proposed, each as (start_s, end_s)."""

    kind: Literal["accept"]
    intervals_s: list[tuple[Seconds, Seconds]]

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        intervals_ns = [(to_capture_ns(start_s), to_capture_ns(end_s)) for start_s, end_s in self.intervals_s]
        result = editor.accept_proposals(intervals_ns)
        if result.corrections == editor.corrections:
            raise ClapboardError("The proposal overlaps a take whose boundaries you set.", "Revert that take first.")
        return result


class RevertEdit(RequestModel):
    """Remove the corrections of takes."""

    kind: Literal["revert"]
    takes: list[int]

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        result = editor.revert_takes(*self.takes)
        if result.takes == editor.takes and any(map(result.is_corrected, self.takes)):
            raise ClapboardError(
                "This is part of a split take, and the adjacent part has a task or an outcome of its own.",
                "To merge them, select both and revert them together.",
            )
        return result


class SubtaskStart(RequestModel):
    """A subtask that lasts from `start_s` until the next one. An empty `name` leaves that interval unlabeled."""

    start_s: Seconds
    name: SubtaskName

    def to_subtask(self, to_capture_ns: TimeConverter) -> Subtask:
        return Subtask(to_capture_ns(self.start_s), self.name)


class AddSubtasksEdit(RequestModel):
    """Insert subtasks into takes, which are given by number."""

    kind: Literal["add_subtasks"]
    subtasks_by_take: dict[int, list[SubtaskStart]]

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        subtasks_by_number = {
            number: [start.to_subtask(to_capture_ns) for start in starts]
            for number, starts in self.subtasks_by_take.items()
        }
        return set_subtasks(editor, subtasks_by_number)


class MoveSubtaskEdit(RequestModel):
    """Move the start of the subtask at `index` of a take."""

    kind: Literal["move_subtask"]
    take: int
    index: int
    start_s: Seconds

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        return move_subtask(editor, self.take, self.index, to_capture_ns(self.start_s))


class RenameSubtaskEdit(RequestModel):
    """Rename the subtask at `index` of a take."""

    kind: Literal["rename_subtask"]
    take: int
    index: int
    name: SubtaskName

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        return rename_subtask(editor, self.take, self.index, self.name)


class DeleteSubtaskEdit(RequestModel):
    """Delete the subtask at `index` of a take."""

    kind: Literal["delete_subtask"]
    take: int
    index: int

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        return delete_subtask(editor, self.take, self.index)


class PasteSubtasksEdit(RequestModel):
    """Replace the subtasks of `takes`. The other fields describe the source take, which may be of any recording."""

    kind: Literal["paste_subtasks"]
    takes: list[int]
    start_s: Seconds
    end_s: Seconds
    subtasks: list[SubtaskStart]
    gripper_events_s: list[Seconds]

    def apply_to(self, editor: TakeEditor, to_capture_ns: TimeConverter) -> TakeEditor:
        # Only the differences between the source's times matter, so this recording's origin can stand for its own.
        changes = tuple(sorted(start.to_subtask(to_capture_ns) for start in self.subtasks))
        source = Take(-1, to_capture_ns(self.start_s), to_capture_ns(self.end_s), None, subtask_changes=changes)
        return copy_subtasks(editor, source, sorted(map(to_capture_ns, self.gripper_events_s)), self.takes)


class CheckoutEdit(RequestModel):
    """Replace all corrections with a `revision` from this server's history, for undo and redo."""

    kind: Literal["checkout"]
    revision: str


SubtaskEdit = AddSubtasksEdit | MoveSubtaskEdit | RenameSubtaskEdit | DeleteSubtaskEdit | PasteSubtasksEdit
Edit = Annotated[
    MoveEdit | LabelEdit | RestoreEdit | SplitEdit | AddEdit | AcceptEdit | RevertEdit | SubtaskEdit | CheckoutEdit,
    Field(discriminator="kind"),
]
