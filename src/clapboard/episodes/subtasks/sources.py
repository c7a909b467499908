"""Derive the subtasks of takes from `subtask` marks and from the subtask topic."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from clapboard.common.arrays import NS_PER_MS
from clapboard.common.text import format_truncated_list
from clapboard.episodes.subtasks.model import UNLABELED, Subtask, Subtasks
from clapboard.episodes.take import Take
from clapboard.messages.protocol.marks import Mark
from clapboard.timeline.timeline import Timeline

# A program sends a take's start and its first subtask one after the other. Within this time, they are simultaneous.
START_TOLERANCE_NS = 100 * NS_PER_MS
MAX_LISTED_TAKES = 20


class SubtaskTracker:
    """The current subtask of one take, for the console and for export alike."""

    def __init__(self, start_ns: int, steps: Sequence[str], marks: Iterable[Mark]) -> None:
        """Apply the sorted subtask `marks` to a take that starts at `start_ns` with the first of its task's `steps`."""
        self.steps = steps
        # The index of the last step that was reached, or None if there are no steps.
        self.step_index = 0 if steps else None
        self.changes = [Subtask(start_ns, steps[0] if steps else UNLABELED)]
        # Whether any mark applied. Without one, nothing shows that the operator marked the steps at all.
        self.is_marked = False
        self._has_ignored_step = False
        for mark in marks:
            self._apply_mark(mark.stamp_ns or 0, mark.subtask)

    @property
    def name(self) -> str:
        """The name of the current subtask, or UNLABELED."""
        return self.changes[-1].name

    @property
    def subtasks(self) -> Subtasks:
        """The take's subtasks. There are none without a mark, unless the task has a single step."""
        has_name = any(change.name for change in self.changes)
        return tuple(self.changes) if has_name and (self.is_marked or len(self.steps) == 1) else ()

    @property
    def warning(self) -> str:
        """The `Take.subtask_warning` if the take ends now."""
        if self.step_index is None:
            text = "step marks were ignored, because the rig's console.tasks has no steps for the task."
            return text if self._has_ignored_step else ""
        if self.step_index + 1 == len(self.steps):
            return ""
        if not self.is_marked:
            return "no step was marked, so there are no subtasks. Add them in `clapboard review`."
        return f"marked only up to step {self.step_index + 1} of {len(self.steps)}. Add the rest in `clapboard review`."

    def _apply_mark(self, stamp_ns: int, name: str | None) -> None:
        """Start the subtask `name`, or the next step if it is None."""
        start_ns, index = self.changes[0].start_ns, self.step_index
        if name is None:
            self._has_ignored_step |= index is None and stamp_ns > start_ns
            if index is None or index + 1 == len(self.steps) or stamp_ns <= start_ns:
                return
            self.step_index = index + 1
            self.changes.append(Subtask(stamp_ns, self.steps[index + 1]))
        elif name != self.name:
            # A name may occur several times among the steps, so the search starts at the current one.
            indexes = [other for other, step in enumerate(self.steps) if step == name]
            self.step_index = min(indexes, key=lambda other: (other < (index or 0), other), default=index)
            if stamp_ns <= start_ns + START_TOLERANCE_NS and len(self.changes) == 1:
                self.changes = [Subtask(start_ns, name)]
            else:
                self.changes.append(Subtask(stamp_ns, name))
        self.is_marked = True


def assign_subtasks(
    takes: Sequence[Take], marks: Sequence[Mark], steps_by_task: Mapping[str, Sequence[str]]
) -> list[Take]:
    """Give each of the sorted `takes` that has no subtasks those of the sorted subtask `marks`.

    A mark with a name also applies if it precedes the take, but follows the previous take's end.
    """
    stamps_ns = [mark.stamp_ns or 0 for mark in marks]
    labeled_takes, first_index = [], 0
    for take in takes:
        stop_index = bisect_left(stamps_ns, take.end_ns)
        take_marks, first_index = marks[first_index:stop_index], stop_index
        tracker = SubtaskTracker(take.start_ns, steps_by_task.get(take.task or "", ()), take_marks)
        marked_take = replace(take, subtask_changes=tracker.subtasks, subtask_warning=tracker.warning)
        labeled_takes.append(take if take.subtask_changes else marked_take)
    return labeled_takes


def format_subtask_warnings(takes: Iterable[Take]) -> list[str]:
    """Return each distinct `subtask_warning` of the successful `takes`, after the numbers of those that have it."""
    numbers_by_warning: dict[str, list[int]] = {}
    for take in takes:
        if take.subtask_warning and take.outcome == "success":
            numbers_by_warning.setdefault(take.subtask_warning, []).append(take.number)
    return [
        f"{'Takes' if len(numbers) > 1 else 'Take'} {format_truncated_list(numbers, MAX_LISTED_TAKES)}: {warning}"
        for warning, numbers in numbers_by_warning.items()
    ]


def read_published_subtasks(timeline: Timeline, topic: str) -> list[Mark]:
    """Return a subtask mark for each message on the text topic `topic`. A blank message ends the current subtask."""
    return [
        Mark("subtask", timeline.map_receive_times(receive_ns), subtask=text.strip())
        for receive_ns, text in timeline.recording.read_texts(topic)
    ]
