"""Build takes from marks. The console, the pedal and export all apply marks through `TakeLog`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from clapboard.episodes.take import Take
from clapboard.messages.protocol.marks import Mark


class TakeLog:
    """The takes that the marks so far define. An open take is last in `takes`, as unfinished, until its stop mark."""

    def __init__(self, task: str | None = None, origin_ns: int | None = None) -> None:
        """`task` applies until a task mark replaces it. Warnings count seconds from `origin_ns`, or the first mark."""
        self.takes: list[Take] = []
        self.task = task
        self.meta: dict[str, str] = {}
        self.warnings: list[str] = []
        # The subtask marks since the previous take ended, which apply to the open take or the next.
        self.subtask_marks: list[Mark] = []
        self._origin_ns = origin_ns
        self._is_open = False

    @property
    def open_take(self) -> Take | None:
        """The take that has started and not ended, if any."""
        return self.takes[-1] if self._is_open else None

    def apply_mark(self, mark: Mark) -> None:
        """Update the takes with `mark`, which must have a `stamp_ns`, as every parsed mark does."""
        assert mark.stamp_ns is not None
        if self._origin_ns is None:
            self._origin_ns = mark.stamp_ns
        elapsed_s = (mark.stamp_ns - self._origin_ns) / 1e9
        if mark.event == "start":
            self.close_open_take(mark.stamp_ns)
            task, meta = mark.task or self.task, {**self.meta, **mark.meta}
            self.takes.append(Take(len(self.takes), mark.stamp_ns, mark.stamp_ns, task, "unfinished", meta))
            self._is_open = True
        elif mark.event == "stop" and self._is_open:
            self.close_open_take(mark.stamp_ns)
            self.takes[-1] = replace(self.takes[-1], outcome="success" if mark.success else "failed")
        elif mark.event == "stop":
            self.warnings.append(f"Ignored a stop at {elapsed_s:.1f} s: no take was open.")
        elif mark.event == "discard" and self.takes:
            self.close_open_take(mark.stamp_ns)
            self.takes[-1] = replace(self.takes[-1], outcome="discarded")
        elif mark.event == "discard":
            self.warnings.append(f"Ignored a discard at {elapsed_s:.1f} s: there was no take yet.")
        elif mark.event == "task":
            self.task = mark.task
        elif mark.event == "subtask":
            self.subtask_marks.append(mark)
        else:
            self.meta = {**self.meta, **mark.meta}
            if self._is_open:
                self.takes[-1] = replace(self.takes[-1], meta={**self.takes[-1].meta, **mark.meta})

    def close_open_take(self, end_ns: int) -> None:
        """End the open take, if any, at `end_ns`. Its outcome remains unfinished."""
        if self._is_open:
            self.takes[-1] = replace(self.takes[-1], end_ns=max(end_ns, self.takes[-1].start_ns))
            self._is_open, self.subtask_marks = False, []


def build_take_log(marks: Iterable[Mark], origin_ns: int | None = None) -> TakeLog:
    """Apply `marks` in the order of their timestamps. The last take may remain open."""
    log = TakeLog(origin_ns=origin_ns)
    for mark in sorted(marks, key=lambda mark: mark.stamp_ns or 0):
        log.apply_mark(mark)
    return log


def replay_marks(marks: Iterable[Mark], start_ns: int, end_ns: int) -> TakeLog:
    """Return the takes of a complete recording from `start_ns` to `end_ns`, where any open take ends."""
    log = build_take_log(marks, start_ns)
    log.close_open_take(end_ns)
    return log


def invalidate_outcomes(takes: Sequence[Take], lost_ranges_ns: Sequence[Sequence[int]]) -> list[Take]:
    """Return `takes`, which are in time order, with those that a mark in `lost_ranges_ns` could change as unfinished.

    A stop or a discard applies to the last take that has started, so a take can be changed until the next one starts.
    """
    result = list(takes)
    for index, take in enumerate(takes):
        next_start_ns = takes[index + 1].start_ns if index + 1 < len(takes) else math.inf
        is_affected = any(take.start_ns <= last_ns and first_ns < next_start_ns for first_ns, last_ns in lost_ranges_ns)
        if is_affected and take.outcome != "discarded":
            result[index] = replace(take, outcome="unfinished", unconfirmed_outcome=take.outcome)
    return result
