"""Selection and ordering of the columns that an export writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from numpy.typing import NDArray

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.model import Column, DatasetSpec, Episode
from clapboard.errors import ClapboardError, format_choices
from clapboard.rig.naming import strip_position_suffix


@dataclass(frozen=True)
class ColumnSelection:
    """The spec of the dataset to write, and how to get its columns from those of the recordings."""

    spec: DatasetSpec
    # By feature key, the source index of each output column. A feature that is not listed keeps all of its columns.
    column_indices: dict[str, list[int]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def select_values(self, values: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Return the selected features and columns of `values`, whose last axis is the columns."""
        return {
            key: values[key][..., self.column_indices[key]] if key in self.column_indices else values[key]
            for key in self.spec.columns
        }

    def select_episode(self, episode: Episode) -> Episode:
        """Return `episode` with only the selected features, columns and cameras."""
        clips = {key: clip for key, clip in episode.clips.items() if key in self.spec.cameras}
        return replace(episode, values=self.select_values(episode.values), clips=clips)


def select_joints(spec: DatasetSpec, patterns: Sequence[str]) -> ColumnSelection:
    """Select the state and action columns that match `patterns`, in that order, or all if there are no patterns.

    A pattern may contain wildcards, as in `left_*`, and may omit a `.pos` suffix.
    """
    if not patterns:
        return ColumnSelection(spec)
    names_by_key = {key: spec.columns[key].names or () for key in (STATE, ACTION) if key in spec.columns}
    all_names = dict.fromkeys(name for names in names_by_key.values() for name in names)
    for pattern in patterns:
        if not any(_matches_pattern(name, pattern) for name in all_names):
            raise ClapboardError(
                f"--joints: no joint is named '{pattern}'.", format_choices(pattern, all_names, "joints")
            )
    columns, column_indices = dict(spec.columns), {}
    for key, names in names_by_key.items():
        matches = (index for pattern in patterns for index, name in enumerate(names) if _matches_pattern(name, pattern))
        indices = list(dict.fromkeys(matches))
        if not indices:
            raise ClapboardError(f"--joints selects no column of {key}.", f"Add some of: {', '.join(names)}.")
        column_indices[key] = indices
        columns[key] = replace(columns[key], names=tuple(names[index] for index in indices))
    return ColumnSelection(replace(spec, columns=columns), column_indices)


def find_column_indices(source: Column, reference: Column) -> list[int] | None:
    """Return the index in `source` of each name in `reference`, or None if one is missing.

    An exact match takes precedence over one that ignores a `.pos` suffix.
    """
    names = source.names or ()
    index_by_name = {strip_position_suffix(name): index for index, name in enumerate(names)}
    index_by_name |= {name: index for index, name in enumerate(names)}
    indices = []
    for name in reference.names or ():
        index = index_by_name.get(name, index_by_name.get(strip_position_suffix(name)))
        if index is None:
            return None
        indices.append(index)
    return indices


def _matches_pattern(name: str, pattern: str) -> bool:
    # The equality test matches names that contain wildcard characters, such as `position[0]`.
    return any(form == pattern or fnmatchcase(form, pattern) for form in (name, strip_position_suffix(name)))
