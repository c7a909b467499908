"""Chooses the checkpoint of each take, when a rollout compares several blind."""

import random
from collections import Counter

from clapboard.episodes.segmentation.marks import TakeLog


class CheckpointAlternation:
    """Selects one of `checkpoint_count` checkpoints whenever a take ends: a random one of those with the fewest trials.

    A trial is a take in which the policy had control, and which ended as a success or a failure. A discarded take is
    therefore made up for.

    Attributes:
        index: The index of the selected checkpoint.
    """

    def __init__(self, checkpoint_count: int, generator: random.Random | None = None) -> None:
        self._checkpoint_count = checkpoint_count
        self._generator = generator or random.Random()
        self._index_by_take_number: dict[int, int] = {}
        self._open_take_number: int | None = None
        self.index = self._generator.randrange(checkpoint_count)

    def update_selection(self, take_log: TakeLog, *, has_control: bool) -> bool:
        """Follow `take_log`, and return whether a selection was made. `has_control` is whether the policy has it now.

        Treat a selection of the same checkpoint like any other, or the operator could tell that it has not changed.
        """
        take_number = take_log.open_take.number if take_log.open_take else None
        is_selecting = self._checkpoint_count > 1 and self._open_take_number not in (None, take_number)
        if is_selecting:
            self.index = self._select_index(take_log)
        self._open_take_number = take_number
        if has_control and take_number is not None:
            self._index_by_take_number[take_number] = self.index
        return is_selecting

    def _select_index(self, take_log: TakeLog) -> int:
        trial_counts = Counter(
            index
            for take_number, index in self._index_by_take_number.items()
            if take_log.takes[take_number].outcome in ("success", "failed")
        )
        indices = range(self._checkpoint_count)
        min_count = min(trial_counts[index] for index in indices)
        return self._generator.choice([index for index in indices if trial_counts[index] == min_count])
