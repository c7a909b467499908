"""Fill in the task and the metadata of takes from marks and from the task topic."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from clapboard.episodes.take import Take
from clapboard.messages.protocol.marks import Mark
from clapboard.timeline.timeline import Timeline


class TaskChange(NamedTuple):
    """A task, and the time from which it applies."""

    capture_ns: int
    task: str


def assign_tasks(takes: list[Take], changes: Sequence[TaskChange]) -> list[Take]:
    """Give each take without a task the one that applies at its midpoint, from the sorted `changes`.

    The midpoint tolerates a task that is published slightly early or late. Before the first change, that change
    applies to a take that has not ended by then.
    """
    times_ns = [change.capture_ns for change in changes]
    labeled_takes = []
    for take in takes:
        index = max(bisect_right(times_ns, (take.start_ns + take.end_ns) // 2) - 1, 0)
        should_assign = not take.task and bool(changes) and times_ns[index] <= take.end_ns
        labeled_takes.append(replace(take, task=changes[index].task) if should_assign else take)
    return labeled_takes


def assign_metadata(takes: list[Take], marks: Sequence[Mark]) -> list[Take]:
    """Give each take the operator, robot_id and note that the sorted `marks` set by its end, unless it has its own."""
    meta_marks = [mark for mark in marks if mark.event == "meta"]

    def collect_metadata(end_ns: int) -> dict[str, str]:
        return {key: text for mark in meta_marks if (mark.stamp_ns or 0) <= end_ns for key, text in mark.meta.items()}

    return [replace(take, meta=collect_metadata(take.end_ns) | take.meta) for take in takes]


def list_marked_tasks(marks: Sequence[Mark]) -> list[TaskChange]:
    """Return a change for each of `marks` that has a task."""
    return [TaskChange(mark.stamp_ns or 0, mark.task) for mark in marks if mark.task]


def read_published_tasks(timeline: Timeline, topic: str) -> list[TaskChange]:
    """Return a change for each nonblank message on the String topic `topic`."""
    return [
        TaskChange(timeline.map_receive_times(receive_ns), text.strip())
        for receive_ns, text in timeline.recording.read_texts(topic)
        if text.strip()
    ]
