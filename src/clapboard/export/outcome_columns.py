"""The optional columns that describe how an episode ended (`--outcomes`)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Ints
from clapboard.dataset.model import Column

OUTCOME_COLUMNS = {"next.done": Column(None, "bool"), "next.success": Column(None, "bool"), "next.reward": Column(None)}


def compute_outcome_values(
    row_times_ns: Ints, success: bool, rewards: Sequence[tuple[int, float]] | None
) -> dict[str, NDArray[Any]]:
    """Return the OUTCOME_COLUMNS of one episode.

    `rewards` are (capture_ns, reward) pairs. Each is added to the last row before it, or to the first row if there is
    none. If `rewards` is None, the last row of a successful episode has a reward of 1.
    """
    row_count = len(row_times_ns)
    is_last_row = np.arange(row_count) == row_count - 1
    if rewards is None:
        reward = (is_last_row & success).astype(np.float32)
    else:
        rows = np.searchsorted(row_times_ns, np.array([capture_ns for capture_ns, _ in rewards], np.int64)) - 1
        reward = np.bincount(rows.clip(0), [value for _, value in rewards], row_count).astype(np.float32)
    return {"next.done": is_last_row, "next.success": is_last_row & success, "next.reward": reward}
