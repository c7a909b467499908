"""Keeps new episodes consistent with retained episodes of release 0.1.0, which computed some values differently.

Quaternions continue with the signs in the dataset's rows. Every other difference is listed, so that it is refused.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from clapboard.common.arrays import NS_PER_S, Floats
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.export.existing.dataset import APPENDABLE_VERSIONS, ExistingDataset
from clapboard.timeline.poses.rows import (
    MIN_SHARED_BRANCH_COSINE,
    REFERENCE_DECIMALS,
    SeriesByFeature,
    list_quaternion_names,
)
from clapboard.timeline.tracks import STEPWISE_METHODS, Series, is_action_key
from clapboard.timeline.values.resample import select_window_columns


class LegacyEpisodes:
    """The episodes at `episode_indices` of `existing`, whose rows release 0.1.0 computed."""

    def __init__(self, existing: ExistingDataset, episode_indices: Sequence[int]) -> None:
        self._existing = existing
        # The episodes of the other formats are always computed again.
        self._indices = episode_indices if existing.sidecar.format in APPENDABLE_VERSIONS else ()
        self._quaternions: dict[str, list[Floats]] = {}

    def read_rotation_references(self, numeric: SeriesByFeature) -> dict[str, list[float]]:
        """Return the first stored value of each quaternion of `numeric`, keyed as `RotationReferences` is."""
        return {
            key: episodes[0][0].round(REFERENCE_DECIMALS).tolist()
            for key, _, episodes in self._iter_quaternions(numeric)
        }

    def list_differences(self, numeric: SeriesByFeature, rig_json: Mapping[str, Any]) -> dict[str, str]:
        """Return, by feature, how rows from `numeric` (here) would differ from these episodes of `rig_json` (there)."""
        differences, observed = {}, list[Floats]()
        quaternions = sorted(self._iter_quaternions(numeric), key=lambda item: is_action_key(item[1]))
        for _, feature, episodes in quaternions:
            first_rows = np.array([rows[0] for rows in episodes])
            has_flips = any(((rows[1:] * rows[:-1]).sum(axis=1) < 0).any() for rows in episodes)
            if has_flips or (first_rows @ first_rows[0] < 0).any():
                differences[feature] = f"{feature}: quaternions keep one sign here, and change sign there"
            elif not is_action_key(feature):
                observed.append(first_rows[0])
            elif observed:
                cosines = np.array(observed) @ first_rows[0]
                if cosines.min() <= -MIN_SHARED_BRANCH_COSINE and cosines.max() < MIN_SHARED_BRANCH_COSINE:
                    differences[feature] = f"{feature}: quaternions have the state's sign here, the opposite there"
        spec = self._existing.spec
        for feature in spec.columns.keys() & numeric.keys():
            entry = rig_json["features"].get(feature, [])
            stored_methods = {part.get("method") for part in (entry if isinstance(entry, list) else [entry])}
            for series in numeric[feature]:
                exported_names = spec.columns[feature].names or ()
                if description := _describe_resampling_difference(series, exported_names, spec.fps, stored_methods):
                    differences[feature] = f"{feature}: {description}"
        return dict(sorted(differences.items()))

    def _iter_quaternions(self, numeric: SeriesByFeature) -> Iterator[tuple[str, str, list[Floats]]]:
        """Yield the key, the feature and each episode's nonzero [row, xyzw] values of each quaternion of `numeric`."""
        columns = self._existing.spec.columns
        for key, (feature, names) in list_quaternion_names(numeric).items() if self._indices else ():
            stored_names = (columns[feature].names or ()) if feature in columns else ()
            if key not in self._quaternions and {*names} <= {*stored_names}:
                dataset, indices = open_dataset(self._existing.directory), list(map(stored_names.index, names))
                episodes = (dataset.values(index)[feature][:, indices].astype(np.float64) for index in self._indices)
                self._quaternions[key] = [rows[rows.any(axis=1)] for rows in episodes if rows.any()]
            if self._quaternions.get(key):
                yield key, feature, self._quaternions[key]


def _describe_resampling_difference(
    series: Series, exported_names: Sequence[str], fps: float, stored_methods: set[str | None]
) -> str | None:
    """Return how `series` is resampled unlike in release 0.1.0 with `stored_methods`, or None if it is not."""
    method = series.source.method
    if any(series.names[column] in exported_names for column in select_window_columns(series, NS_PER_S / fps)):
        return f"{series.topic} is averaged over each row here, interpolated there (`method: linear` matches that)"
    if series.is_ramp is None or {*series.names}.isdisjoint(exported_names):
        return None
    if method not in STEPWISE_METHODS:
        return (
            f"{series.topic} gives the controller's setpoint here, the published points there "
            "(`method: previous` matches that if each trajectory has one point)"
        )
    if series.is_ramp.any() and method not in stored_methods:
        return f"{series.topic} steps between the points of a trajectory here, and is interpolated there"
    return None
