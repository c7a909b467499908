"""The callback through which a long operation reports its progress."""

from collections.abc import Callable

# Called with the stage's name, the number of completed units, and the total number of units.
Progress = Callable[[str, int, int], None]


def ignore_progress(stage: str, completed_count: int, total_count: int) -> None:
    """The default `Progress` callback, which does nothing."""
