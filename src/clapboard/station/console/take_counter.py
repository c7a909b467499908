"""The takes of a recording with their statuses, and progress through the rig's task list."""

from collections import Counter
from collections.abc import Iterable, Mapping

from clapboard.episodes.segmentation.marks import TakeLog, build_take_log
from clapboard.episodes.subtasks.sources import SubtaskTracker
from clapboard.episodes.take import Take
from clapboard.messages.protocol.marks import Mark
from clapboard.rig.sections import ConsoleSettings
from clapboard.station.console.recording_monitor import MarkKey, get_mark_key
from clapboard.station.console.state import TakeStatus, TakeSummary
from clapboard.station.console.take_validation import TakeValidation

MISSING_TASK_WARNING = "it has no task: export will need --task"


class TakeCounter:
    """Derives takes from marks and validations. Only takes with the status `good` count toward quotas."""

    def __init__(self, settings: ConsoleSettings) -> None:
        # The number of takes that each listed task requires, in list order. None if it has no quota.
        self.quotas = settings.quotas
        self.target_count = settings.target or _sum_quotas(self.quotas)
        self.take_log = TakeLog()
        self.takes: list[TakeSummary] = []
        # By task.
        self.accepted_counts: Counter[str] = Counter()
        self._default_quota = settings.takes_per_task
        self._steps_by_task = settings.steps_by_task
        self._marks: dict[MarkKey, Mark] = {}
        self._validations: dict[int, TakeValidation] = {}

    def __contains__(self, mark: Mark) -> bool:
        return get_mark_key(mark) in self._marks

    def update_takes(
        self,
        new_marks: Iterable[Mark] = (),
        validations: Mapping[int, TakeValidation] | None = None,
        lost_marks: Iterable[Mark] = (),
    ) -> None:
        """Add `new_marks`, ignoring duplicates, and remove `lost_marks`. `validations` are by take start time."""
        self._marks |= {get_mark_key(mark): mark for mark in new_marks}
        self._validations |= validations or {}
        for mark in lost_marks:
            del self._marks[get_mark_key(mark)]
        self.take_log = build_take_log(self._marks.values())
        self.takes = [self._summarize_take(number, take) for number, take in enumerate(self.take_log.takes)]
        self.accepted_counts = Counter(take.task for take in self.takes if take.verdict == "good")

    def build_subtask_tracker(self, now_ns: int) -> SubtaskTracker:
        """Return the subtasks of the open take, or else of a take that would start at `now_ns`."""
        log = self.take_log
        start_ns, task = (log.open_take.start_ns, log.open_take.task) if log.open_take else (now_ns, log.task)
        return SubtaskTracker(start_ns, self._steps_by_task.get(task or "", ()), log.subtask_marks)

    def get_quota(self, task: str) -> int | None:
        """Return the number of good takes that `task` requires, or None if there is no such limit."""
        return self.quotas.get(task, self._default_quota)

    def is_quota_met(self, task: str) -> bool:
        """Return whether `task` has a quota and at least that many good takes."""
        quota = self.get_quota(task)
        return quota is not None and self.accepted_counts[task] >= quota

    def find_adjacent_task(self, direction: int) -> str | None:
        """Return the listed task after (`direction` 1) or before (-1) the current one, or None if none is listed.

        The list wraps around. From an unlisted task, 1 gives the first task and -1 the last.
        """
        tasks, current_task = list(self.quotas), self.take_log.task
        if not tasks:
            return None
        if current_task not in tasks:
            return tasks[0] if direction > 0 else tasks[-1]
        return tasks[(tasks.index(current_task) + direction) % len(tasks)]

    def find_next_incomplete_task(self, after_task: str | None = None) -> str | None:
        """Return the first listed task whose quota is not met, searching after `after_task` and wrapping around."""
        tasks = list(self.quotas)
        start_index = tasks.index(after_task) + 1 if after_task in tasks else 0
        return next((task for task in tasks[start_index:] + tasks[:start_index] if not self.is_quota_met(task)), None)

    def _summarize_take(self, number: int, take: Take) -> TakeSummary:
        """Return the console's entry for `take`. Its status is its outcome or, for a success, its validation result."""
        validation = self._validations.get(take.start_ns)
        task = take.task or (validation.task if validation else None) or ""
        status: TakeStatus
        reason = ""
        if take is self.take_log.open_take:
            status = "open"
        elif take.outcome != "success":
            status = take.outcome
        elif validation is None:
            status = "checking"
        elif validation.exclusion_reason:
            status, reason = "redo", validation.exclusion_reason
        else:
            status, reason = "good", validation.warning if task else MISSING_TASK_WARNING
        duration_s = round(take.duration_s, 1)
        return TakeSummary(number=number, task=task, duration_s=duration_s, verdict=status, reason=reason)


def _sum_quotas(quotas: Mapping[str, int | None]) -> int | None:
    """Return the total of `quotas`, or None if there are no tasks or one of them has no quota."""
    counts = [count for count in quotas.values() if count]
    return sum(counts) if counts and len(counts) == len(quotas) else None
