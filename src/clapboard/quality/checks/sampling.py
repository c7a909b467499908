"""Sampling of episodes, for checks and plots whose cost must not grow with the dataset."""

from collections.abc import Sequence


def sample_evenly(indices: Sequence[int], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced elements of `indices`, in order."""
    if len(indices) <= max_count:
        return list(indices)
    return [indices[step * len(indices) // max_count] for step in range(max_count)]
