"""Checks that an episode must pass before it is written. `label` names the episode in error messages."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from clapboard.common.limits import MAX_EPISODE_DURATION_S
from clapboard.dataset.model import DatasetSpec, Episode
from clapboard.errors import ClapboardError


def validate_episode_values(spec: DatasetSpec, episode: Episode, label: str) -> dict[str, NDArray[Any]]:
    """Return the episode's values in the order, dtypes and shapes of `spec.columns`.

    Raises ClapboardError if the episode is empty, or if a feature has the wrong shape or a non-finite value.
    """
    if episode.length < 1:
        raise ClapboardError(f"There are no rows in {label}.")
    values = {}
    for key, column in spec.columns.items():
        # A value that overflows the dtype becomes infinite, and is reported below.
        with np.errstate(over="ignore"):
            array = np.asarray(episode.values[key], column.dtype)
        if len(array) != episode.length or array.size != episode.length * column.width:
            raise ClapboardError(
                f"{key} of {label} has the shape {list(array.shape)}, not {episode.length} rows of {column.width}."
            )
        array = array.reshape(episode.length, column.width)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            row, value_index = np.argwhere(~np.isfinite(array))[0]
            value_name = f"{key} {column.names[value_index]}" if column.names else key
            raise ClapboardError(
                f"{value_name} is {array[row, value_index]} in row {row} of {label}, which would corrupt the "
                "statistics and training.",
                advice="Fix the value at its source.",
            )
        values[key] = array if column.names else array[:, 0]
    return values


def validate_episode_duration(spec: DatasetSpec, episode: Episode, label: str) -> None:
    """Raise ClapboardError if the episode has cameras and a timestamp above `MAX_EPISODE_DURATION_S`."""
    if spec.cameras and (episode.length - 1) / spec.fps > MAX_EPISODE_DURATION_S:
        raise ClapboardError(
            f"LeRobot cannot load images past {MAX_EPISODE_DURATION_S:g} s, and {label} lasts "
            f"{episode.length / spec.fps:.0f} s.",
            advice="Split it into shorter episodes.",
        )
