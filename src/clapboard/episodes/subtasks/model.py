"""A take's subtasks, as a step function of time."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

# The name of an interval that has no subtask.
UNLABELED = ""


class Subtask(NamedTuple):
    """A subtask that lasts from the capture time `start_ns` until the next one starts, or its take ends."""

    start_ns: int
    name: str


Subtasks = tuple[Subtask, ...]


def clip_subtasks(changes: Sequence[Subtask], start_ns: int, end_ns: int) -> Subtasks:
    """Return the subtasks of [start_ns, end_ns], the first starting at `start_ns`. Empty if none there has a name.

    `changes` are in time order, and the first also applies before its start. Of several with one time, the last counts.
    """
    names_by_start_ns = {start_ns: changes[0].name if changes else UNLABELED}
    names_by_start_ns |= {max(time_ns, start_ns): name for time_ns, name in changes[1:] if time_ns < end_ns}
    subtasks = tuple(Subtask(*item) for item in names_by_start_ns.items())
    return subtasks if any(subtask.name for subtask in subtasks) else ()


def merge_repeated_subtasks(changes: Iterable[Subtask]) -> Subtasks:
    """Return `changes` without each one that has the name of the one before it."""
    return tuple(next(group) for _, group in groupby(changes, key=lambda change: change.name))


def concatenate_subtasks(parts: Iterable[tuple[int, Subtasks]]) -> Subtasks:
    """Join the clipped subtasks of consecutive intervals, each given with its `start_ns`.

    An interval without subtasks stays unlabeled. A subtask that continues into the next interval becomes one.
    """
    result: list[Subtask] = []
    for start_ns, subtasks in parts:
        first, *others = subtasks or (Subtask(start_ns, UNLABELED),)
        result += others if result and result[-1].name == first.name else [first, *others]
    return tuple(result) if any(subtask.name for subtask in result) else ()
