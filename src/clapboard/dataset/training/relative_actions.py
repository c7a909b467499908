"""LeRobot's relative actions: each action of a chunk minus the state at the chunk's first row, column by column.

The dataset stores absolute actions and LeRobot subtracts while it trains, but it normalizes the result with the
dataset's statistics of `action`. Those must therefore describe the differences.
"""

import json
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.column_names import is_rate_name
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.file_writers import write_json
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.model import DatasetSpec
from clapboard.dataset.statistics import (
    FeatureStats,
    build_feature_stats,
    compute_statistics_in_place,
    convert_stats_to_json,
)
from clapboard.errors import ClapboardError
from clapboard.rig.naming import is_gripper_name, strip_position_suffix
from clapboard.timeline.values.angles import detect_row_wrap_periods


def find_wrapping_columns(dataset: Dataset) -> set[str]:
    """Return the action columns that, in some episode, cross the seam of an angle or are across it from their state."""
    names = dataset.spec.columns[ACTION].names or (ACTION,)
    wrapping_names: set[str] = set()
    columns = np.flatnonzero(compute_relative_mask(dataset.spec))
    for index, entry in enumerate(dataset.entries):
        values = dataset.values(index)
        state, action = (values[key].reshape(entry.length, -1)[:, columns] for key in (STATE, ACTION))
        # Reversed, the state ends at its first row, from which the action continues.
        periods = detect_row_wrap_periods(np.vstack([state[::-1], action]).astype(np.float64))
        wrapping_names.update(names[column] for column in columns[periods > 0].tolist())
    return wrapping_names


def compute_relative_mask(spec: DatasetSpec, wrapping_names: Collection[str] = ()) -> list[bool]:
    """Return whether each action column is a position whose state column has the same index and name.

    Subtracting the state is meaningful only for those. Grippers stay absolute, as in LeRobot and openpi, and so do
    the columns in `wrapping_names`, whose difference across the seam would be a whole turn.
    """
    state_names = [strip_position_suffix(name) for name in spec.columns[STATE].names or ()]
    return [
        state_names[index : index + 1] == [strip_position_suffix(name)]
        and not (is_gripper_name(name) or is_rate_name(name) or name in wrapping_names)
        for index, name in enumerate(spec.columns[ACTION].names or (ACTION,))
    ]


def _list_absolute_columns(spec: DatasetSpec, wrapping_names: Collection[str] = ()) -> list[str]:
    names, mask = spec.columns[ACTION].names or (ACTION,), compute_relative_mask(spec, wrapping_names)
    return [name for name, is_relative in zip(names, mask, strict=True) if not is_relative]


def _select_lerobot_mask(dataset: Dataset) -> tuple[list[str], list[bool]]:
    """Return the value of `relative_exclude_joints` for `dataset`, and the relative mask that LeRobot derives from it.

    LeRobot matches substrings and ignores case, so excluding `joint_1` also keeps `joint_10` absolute.
    """
    excluded_names = _list_absolute_columns(dataset.spec, find_wrapping_columns(dataset))
    names = dataset.spec.columns[ACTION].names or (ACTION,)
    return excluded_names, [not any(other.lower() in name.lower() for other in excluded_names) for name in names]


def build_relative_options(dataset: Dataset, chunk_size: int) -> list[str]:
    """Return the `lerobot-train` options that compute the relative actions that `write_relative_stats` describes."""
    excluded_names, _ = _select_lerobot_mask(dataset)
    return [
        "--policy.use_relative_actions=true",
        f"--policy.relative_exclude_joints={json.dumps(excluded_names)}",
        f"--policy.chunk_size={chunk_size}",
        f"--policy.n_action_steps={chunk_size}",
    ]


def validate_relative_actions(spec: DatasetSpec, chunk_size: int, training_lengths: Sequence[int]) -> None:
    """Raise ClapboardError unless LeRobot's subtraction gives meaningful relative actions.

    `spec` must have a state and an action. `training_lengths` has the row count of each training episode.
    """
    state, action, absolute_names = spec.columns[STATE], spec.columns[ACTION], _list_absolute_columns(spec)
    messages = []
    if state.width < action.width:
        messages.append(
            f"Relative actions need a state column for each of the {action.width} action columns, and {STATE} has "
            f"{state.width}. Add the missing ones to the rig."
        )
    unmatched_names = [name for name in absolute_names if not (is_gripper_name(name) or is_rate_name(name))]
    if unmatched_names or len(absolute_names) == action.width:
        messages.append(
            f"LeRobot subtracts the state by column index, and {', '.join(unmatched_names or absolute_names)} of "
            f"{ACTION} are not absolute positions with the same index and name in {STATE} "
            f"({', '.join(state.names or ())}). List both in the same order and with the same `names` in the rig."
        )
    if training_lengths and max(training_lengths) < chunk_size:
        messages.append(
            f"No training episode holds a chunk of {chunk_size} rows; the longest has {max(training_lengths)}. "
            "Lower --relative-actions."
        )
    if messages:
        raise ClapboardError("\n  ".join(["This dataset cannot have relative actions:", *messages]))


def count_chunk_rows(lengths: Sequence[int], chunk_size: int) -> int:
    """Return the total number of rows in all complete chunks of episodes with `lengths` rows."""
    return chunk_size * int(np.maximum(np.asarray(lengths) - chunk_size + 1, 0).sum())


def compute_relative_stats(
    dataset: Dataset, episodes: Sequence[int], chunk_size: int, relative_mask: Sequence[bool]
) -> FeatureStats:
    """Return exact statistics of the actions in every complete chunk of `episodes`, of which there must be one.

    The state is subtracted from the columns in `relative_mask`. Only one column's chunks are in memory at a time.
    """
    lengths = {index: dataset.entries[index].length for index in episodes}
    pairs = [
        (values[STATE].reshape(length, -1), values[ACTION].reshape(length, -1))
        for index, length in lengths.items()
        if length >= chunk_size and (values := dataset.values(index))
    ]
    row_count = count_chunk_rows(list(lengths.values()), chunk_size)
    chunks, statistics = np.empty((row_count // chunk_size, chunk_size), np.float32), []
    for column, is_relative in enumerate(relative_mask):
        start = 0
        for state, action in pairs:
            windows = sliding_window_view(action[:, column], chunk_size)
            chunks[start : start + len(windows)] = windows - (state[: len(windows), [column]] if is_relative else 0)
            start += len(windows)
        statistics.append(compute_statistics_in_place(chunks.reshape(1, -1)))
    return build_feature_stats(np.hstack(statistics), row_count)


def write_relative_stats(dataset_directory: Path, chunk_size: int) -> None:
    """Replace the statistics of `action` in meta/stats.json by those of the training episodes' relative actions."""
    dataset, path = Dataset(dataset_directory), dataset_directory / layout.STATS_FILE
    _, relative_mask = _select_lerobot_mask(dataset)
    stats = compute_relative_stats(dataset, dataset.split("train"), chunk_size, relative_mask)
    write_json(path, json.loads(path.read_bytes()) | convert_stats_to_json({ACTION: stats}))
