"""Gives the features of other tools, such as openpi's `state` and `actions`, the keys that LeRobot's policies read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot.metadata import generate_value_names
from clapboard.dataset.model import Column, DatasetSpec, Episode
from clapboard.errors import ClapboardError, format_choices

# By feature: the sets of keys that can provide it, in order of preference. The last is that of openpi's DROID layout.
_SOURCE_KEY_SETS = {STATE: (("state",), ("states",), ("joint_position", "gripper_position")), ACTION: (("actions",),)}


def find_source_keys(feature: str, keys: Collection[str]) -> tuple[str, ...]:
    """Return those of `keys` that together are `feature`, STATE or ACTION, in another tool's layout.

    Without a known set, they are its parts, such as `action.left` and `action.right`. The result may be empty.
    """
    parts = tuple(key for key in keys if key.startswith(f"{feature}."))
    return next((key_set for key_set in _SOURCE_KEY_SETS[feature] if set(key_set) <= set(keys)), parts)


def require_state_sources(state_keys: Sequence[str], available_keys: Collection[str], label: str) -> None:
    """Raise ClapboardError unless each of `state_keys` is one of `available_keys`, those of the source `label`."""
    for key in state_keys:
        if key not in available_keys:
            raise ClapboardError(f"{label} has no '{key}' for --state.", format_choices(key, available_keys, "arrays"))


def format_key_mapping(key: str, source_keys: Sequence[str]) -> str:
    """Return the sentence that tells the user which of a source's keys became the feature `key`."""
    return f"{key} is made from {', '.join(repr(source_key) for source_key in source_keys)}."


def map_dataset_keys(spec: DatasetSpec, state_keys: Sequence[str] = ()) -> dict[str, tuple[str, ...]]:
    """Return, for each standard key that `spec` lacks, the keys that provide it. `state_keys` overrides the state's."""
    mapping = {key: find_source_keys(key, spec.columns) for key in _SOURCE_KEY_SETS if key not in spec.columns}
    if state_keys:
        mapping[STATE] = tuple(state_keys)
    for key in spec.cameras:
        if not key.startswith("observation.") and (new_key := f"observation.images.{key}") not in spec.cameras:
            mapping[new_key] = (key,)
    return {key: source_keys for key, source_keys in mapping.items() if source_keys}


def apply_key_mapping(
    spec: DatasetSpec, episode: Episode, mapping: Mapping[str, tuple[str, ...]]
) -> tuple[DatasetSpec, Episode]:
    """Return `spec` and `episode` with each camera of `mapping` renamed, and its numeric features concatenated."""
    columns, values, cameras, clips = dict(spec.columns), dict(episode.values), dict(spec.cameras), dict(episode.clips)
    for key, source_keys in mapping.items():
        if source_keys[0] in spec.cameras:
            cameras[key], clips[key] = cameras.pop(source_keys[0]), clips.pop(source_keys[0])
            continue
        names = _concatenate_names(key, {source_key: spec.columns[source_key] for source_key in source_keys})
        parts = [episode.values[source_key].reshape(episode.length, -1) for source_key in source_keys]
        for source_key in source_keys:
            columns.pop(source_key, None)
            values.pop(source_key, None)
        columns[key], values[key] = Column(names), np.concatenate(parts, axis=1)
    return replace(spec, columns=columns, cameras=cameras), replace(episode, values=values, clips=clips)


def _concatenate_names(key: str, parts: Mapping[str, Column]) -> tuple[str, ...]:
    """Return unique value names for the feature `key`, which concatenates `parts`."""
    names = tuple(name for part_key, part in parts.items() for name in part.names or (part_key.rpartition(".")[2],))
    is_numbered = len(parts) == 1 and names == generate_value_names(next(iter(parts)), len(names))
    return generate_value_names(key, len(names)) if is_numbered or len(set(names)) < len(names) else names
