"""Selects the episodes that are held out of training."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Literal

from clapboard.common.text import format_truncated_list
from clapboard.errors import ClapboardError, format_choices

MAX_LISTED_TASKS = 10

# What a split never divides: the values of `--val-by`.
SplitUnit = Literal["take", "recording", "operator"]


def select_held_out_episodes(
    tasks: Sequence[str],
    take_ids: Sequence[Hashable] | None = None,
    fraction: float = 0,
    held_out_tasks: Collection[str] = (),
    fixed_flags: Sequence[bool | None] | None = None,
    unit: SplitUnit = "take",
) -> list[bool]:
    """Return whether each episode is held out: the last `fraction` of each task, and all of `held_out_tasks`.

    `tasks`, `take_ids` and `fixed_flags` have one entry per episode. Episodes with equal take IDs stay together.
    An episode whose fixed flag is not None keeps it, unless its task is in `held_out_tasks`, and counts toward the
    fraction. `fraction` never takes a task's last training take. Raises ClapboardError if every task is held out.

    With another `unit`, `take_ids` identify recordings or operators, whose sizes can differ greatly. One is skipped if
    it would miss the fraction by more than it is missed already. A task that then has none gets its smallest.
    """
    if not 0 <= fraction < 1:
        raise ClapboardError(f"--val is the fraction to hold out, from 0 to below 1, such as 0.2. It is {fraction:g}.")
    distinct_tasks = dict.fromkeys(tasks)
    for task in held_out_tasks:
        if task not in distinct_tasks:
            raise ClapboardError(
                f"No episode has the task '{task}' to hold out.", advice=format_choices(task, distinct_tasks, "tasks")
            )
    takes = range(len(tasks)) if take_ids is None else take_ids
    flags_by_take = {take: flag for take, flag in zip(takes, fixed_flags or (), strict=False) if flag is not None}
    flags_by_take |= {take: True for take, task in zip(takes, tasks, strict=True) if task in held_out_tasks}
    episode_counts = Counter(tasks)
    episode_counts_by_take: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for take, task in zip(takes, tasks, strict=True):
        episode_counts_by_take[take][task] += 1
    held_out_counts = Counter(task for take, task in zip(takes, tasks, strict=True) if flags_by_take.get(take))

    def try_hold_out(take: Hashable) -> None:
        take_counts = episode_counts_by_take[take]
        leaves_training = all(held_out_counts[task] + take_counts[task] < episode_counts[task] for task in take_counts)
        if take not in flags_by_take and leaves_training:
            flags_by_take[take] = True
            held_out_counts.update(take_counts)

    candidates = list(zip(reversed(takes), reversed(tasks), strict=True))
    for take, task in candidates:
        missing_count = math.ceil(episode_counts[task] * fraction) - held_out_counts[task]
        if missing_count > 0 and (unit == "take" or episode_counts_by_take[take][task] <= 2 * missing_count):
            try_hold_out(take)
    group_sizes = Counter(takes)
    for take, task in sorted(candidates, key=lambda candidate: group_sizes[candidate[0]]):
        if fraction and not held_out_counts[task]:
            try_hold_out(take)
    held_out_flags = [flags_by_take.get(take, False) for take in takes]
    if tasks and all(held_out_flags):
        raise ClapboardError(
            "Every task is held out, which leaves nothing to train on.", advice="Hold out fewer tasks."
        )
    return held_out_flags


def list_split_warnings(
    tasks: Sequence[str], held_out_flags: Sequence[bool], fraction: float, unit: SplitUnit = "take"
) -> list[str]:
    """Return a warning that lists the tasks of which `fraction` held out no episode, if there are any."""
    validated_tasks = {task for task, is_held_out in zip(tasks, held_out_flags, strict=True) if is_held_out}
    names = [f"'{task}'" for task in dict.fromkeys(tasks) if task not in validated_tasks]
    if not fraction or not names:
        return []
    return [
        f"These tasks have too few {unit}s for --val, so all of their episodes are for training: "
        f"{format_truncated_list(names, MAX_LISTED_TASKS)}."
    ]


def select_last_episodes_per_task(tasks: Sequence[str], fraction: float) -> set[int]:
    """Return the indices of the last ceil(`fraction` * n) of each task's n episodes, as LeRobot's `eval_split` does."""
    indices_by_task: dict[str, list[int]] = {}
    for index, task in enumerate(tasks):
        indices_by_task.setdefault(task, []).append(index)
    selected_indices: set[int] = set()
    for indices in indices_by_task.values():
        selected_indices.update(indices[len(indices) - math.ceil(len(indices) * fraction) :])
    return selected_indices
