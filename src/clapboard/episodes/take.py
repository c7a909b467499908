"""A take: one labeled attempt within a recording."""

from dataclasses import dataclass, field
from typing import Literal

from clapboard.episodes.subtasks.model import Subtasks, clip_subtasks

Outcome = Literal["success", "failed", "discarded", "unfinished"]
# (start_ns, end_ns) pairs in time order.
Intervals = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Take:
    """An interval of a recording's timeline, with its labels."""

    # Identifies the take within its recording. Segmentation numbers from 0; takes added in review follow.
    number: int
    # Capture times; both ends are included.
    start_ns: int
    end_ns: int
    task: str | None
    outcome: Outcome = "success"
    # Those of `operator`, `robot_id` and `note` that were set.
    meta: dict[str, str] = field(default_factory=dict)
    # (capture_ns, reward) of each reward published during the take.
    rewards: tuple[tuple[int, float], ...] = ()
    # In time order. The first also applies before its start, and some may lie outside the take, so that they remain
    # valid when a boundary moves. Read `subtasks` instead.
    subtask_changes: Subtasks = ()
    # Why the marks may not have given all of its subtasks. Empty once those are corrected.
    subtask_warning: str = field(default="", compare=False)
    # The boundaries before pre-roll and post-roll, which evaluation may go back to. None if that end has no roll.
    core_start_ns: int | None = field(default=None, compare=False)
    core_end_ns: int | None = field(default=None, compare=False)
    # The recording's intervals without motion that exceed `max_pause_s`, including those outside the take.
    rests_ns: Intervals = field(default=(), compare=False, repr=False)
    # Set if corrupt data may hide a later mark of this take, which is then unfinished: the outcome by its intact marks.
    unconfirmed_outcome: Outcome | None = field(default=None, compare=False)

    @property
    def duration_s(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9

    @property
    def subtasks(self) -> Subtasks:
        """The subtasks within the take, of which the first starts at `start_ns`. Empty if the take has none."""
        return clip_subtasks(self.subtask_changes, self.start_ns, self.end_ns)
