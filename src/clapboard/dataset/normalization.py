"""Normalizes features as LeRobot does, with statistics that can be saved beside a checkpoint."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from clapboard.common.arrays import Floats32, Pixels
from clapboard.common.files.operations import write_atomically
from clapboard.dataset.errors import translate_read_errors
from clapboard.dataset.statistics import STATISTIC_NAMES, FeatureStats, convert_stats_to_json
from clapboard.errors import ClapboardError, format_choices

NormalizationMode = Literal["mean_std", "min_max", "quantile", "quantile10", "imagenet"]

# The two statistics that each mode uses: a mean and a standard deviation, or the bounds that map to -1 and 1.
STATISTIC_NAMES_BY_MODE = {
    "mean_std": ("mean", "std"),
    "min_max": ("min", "max"),
    "quantile": ("q01", "q99"),
    "quantile10": ("q10", "q90"),
    "imagenet": ("mean", "std"),
}
STANDARDIZING_MODES = ("mean_std", "imagenet")
IMAGENET_STATS = {
    "mean": np.reshape([0.485, 0.456, 0.406], (3, 1, 1)),
    "std": np.reshape([0.229, 0.224, 0.225], (3, 1, 1)),
}
# LeRobot's guard against division by zero.
EPSILON = np.float32(1e-8)


def to_channels_first(images: Pixels) -> Floats32:
    """Convert uint8 images [..., height, width, 3] to what policies take: float32 [..., 3, height, width] in [0, 1]."""
    return np.ascontiguousarray(np.moveaxis(images, -1, -3), np.float32) / np.float32(255)


class Statistics(Mapping[str, FeatureStats]):
    """The content of meta/stats.json as arrays, indexed by feature and statistic: `stats["action"]["mean"]`."""

    def __init__(self, features: Mapping[str, Mapping[str, Any]]) -> None:
        self._features = {
            key: {name: np.asarray(value, np.int64 if name == "count" else np.float64) for name, value in stats.items()}
            for key, stats in features.items()
        }

    def __getitem__(self, key: str) -> FeatureStats:
        return self._features[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statistics) and convert_stats_to_json(self) == convert_stats_to_json(other)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics as JSON to `path`, or to stats.json in `path` if that is a directory."""
        write_atomically(_resolve_stats_path(path), json.dumps(convert_stats_to_json(self), indent=4) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Statistics":
        """Read the JSON file at `path`, or stats.json in `path` if that is a directory.

        Entries that describe no feature, such as GR00T's `__fingerprints__`, are ignored.
        """
        stats_path = _resolve_stats_path(path)
        with translate_read_errors(stats_path):
            entries = json.loads(stats_path.read_bytes())
            return cls({key: entry for key, entry in entries.items() if is_feature_entry(entry)})

    def normalize(self, key: str, values: ArrayLike, mode: NormalizationMode = "mean_std") -> Floats32:
        """Return `values` of the feature `key` normalized by `mode`, without clipping.

        uint8 images are converted with `to_channels_first`. Images of any other dtype must have that form already.
        """
        offset, scale = self._get_offset_and_scale(key, mode)
        array = np.asarray(values)
        is_uint8_image = array.dtype == np.uint8 and offset.ndim == 3
        array = to_channels_first(array) if is_uint8_image else array.astype(np.float32)
        _validate_shape(key, array, offset)
        if mode in STANDARDIZING_MODES:
            return (array - offset) / (scale + EPSILON)
        return np.asarray(2 * (array - offset) / scale - 1, np.float32)

    def denormalize(self, key: str, values: ArrayLike, mode: NormalizationMode = "mean_std") -> Floats32:
        """Return normalized `values` of the feature `key` in their original units. This inverts `normalize`."""
        offset, scale = self._get_offset_and_scale(key, mode)
        array = np.asarray(values, np.float32)
        _validate_shape(key, array, offset)
        if mode in STANDARDIZING_MODES:
            return array * scale + offset
        return np.asarray((array + 1) * scale / 2 + offset, np.float32)

    def _get_offset_and_scale(self, key: str, mode: str) -> tuple[Floats32, Floats32]:
        """Return the mean and the standard deviation for a standardizing `mode`, else the lower bound and the range."""
        if mode not in STATISTIC_NAMES_BY_MODE:
            raise ClapboardError(
                f"There is no mode '{mode}'.", advice=format_choices(mode, STATISTIC_NAMES_BY_MODE, "modes")
            )
        if mode != "imagenet" and key not in self:
            raise ClapboardError(f"There are no statistics of '{key}'.", advice=format_choices(key, self, "features"))
        stats = IMAGENET_STATS if mode == "imagenet" else self[key]
        names = STATISTIC_NAMES_BY_MODE[mode]
        if any(name not in stats for name in names):
            raise ClapboardError(
                f"The statistics of '{key}' lack {' and '.join(names)}.", advice="Compute them with `Dataset.measure`."
            )
        if mode in STANDARDIZING_MODES:
            return stats["mean"].astype(np.float32), stats["std"].astype(np.float32)
        lower, upper = (stats[name].astype(np.float32) for name in names)
        return lower, np.where(upper == lower, EPSILON, upper - lower)


def is_feature_entry(entry: object) -> bool:
    """Return whether `entry`, a top-level value of stats.json, holds statistics and not another tool's metadata."""
    return isinstance(entry, dict) and not entry.keys().isdisjoint(STATISTIC_NAMES)


def _validate_shape(key: str, array: Floats32, statistic: Floats32) -> None:
    """Raise ClapboardError unless `array` matches `statistic`. Broadcasting would accept some wrong shapes."""
    if statistic.size > 1 and (array.ndim < statistic.ndim or array.shape[-statistic.ndim] != len(statistic)):
        expected_shape = "3, height, width" if statistic.ndim == 3 else len(statistic)
        raise ClapboardError(f"'{key}' takes the shape [..., {expected_shape}], not {list(array.shape)}.")


def _resolve_stats_path(path: str | os.PathLike[str]) -> Path:
    return Path(path) / "stats.json" if Path(path).is_dir() else Path(path)
