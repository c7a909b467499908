"""Exact statistics in LeRobot's array shapes, computed over any number of rows in bounded memory."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Floats, Ints
from clapboard.errors import NothingToExportError

QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}
# The order of the first axis in every array of statistics that this module returns.
STATISTIC_NAMES = ("min", "max", "mean", "std", *QUANTILES)
_QUANTILE_FRACTIONS = np.array(list(QUANTILES.values()))
# The limit on both the rows that are buffered before they spill to disk, and the columns that are sorted at once.
MAX_MEMORY_BYTES = 16 << 20

# One feature's entry in stats.json: an array for each of STATISTIC_NAMES and for "count".
FeatureStats = dict[str, NDArray[Any]]


def compute_row_statistics(values: NDArray[Any]) -> Floats:
    """Return the [statistic, column] array of `values`, which is [rows, columns] or [rows].

    Quantiles are interpolated linearly, as NumPy does by default.
    """
    return compute_statistics_in_place(np.array(values.reshape(len(values), -1).T, order="C"))


def compute_statistics_in_place(columns: NDArray[Any]) -> Floats:
    """Return the [statistic, column] array of `columns`, which is [columns, rows] and is sorted in place."""
    # One sort serves every quantile, and is faster than a partition for each.
    columns.sort(axis=1)
    ranks = _QUANTILE_FRACTIONS * (columns.shape[1] - 1)
    lower_ranks, upper_ranks = np.floor(ranks).astype(int), np.ceil(ranks).astype(int)
    lower, upper = columns[:, lower_ranks].astype(np.float64), columns[:, upper_ranks].astype(np.float64)
    statistics = np.empty((len(STATISTIC_NAMES), len(columns)))
    statistics[0], statistics[1] = columns[:, 0], columns[:, -1]
    statistics[2] = means = columns.mean(axis=1, dtype=np.float64)
    deviations = columns - means[:, None]
    statistics[3] = np.sqrt(np.einsum("ij,ij->i", deviations, deviations) / columns.shape[1])
    statistics[4:] = (lower + (upper - lower) * (ranks - lower_ranks)).T
    return statistics


def compute_histogram_statistics(histogram: Ints, levels: Floats) -> Floats:
    """Return the [statistic, channel, 1, 1] array of the pixels in `histogram`, which is [channels, bins].

    Bin i counts the pixels whose value is `levels[i]`.
    """
    cumulative_counts = np.cumsum(histogram, axis=1)
    totals = cumulative_counts[:, -1:]
    # The minimum and the maximum are the quantiles 0 and 1.
    ranks = np.concatenate([[0, 1], _QUANTILE_FRACTIONS]) * (totals - 1)
    bins = [np.searchsorted(*channel, side="right") for channel in zip(cumulative_counts, ranks, strict=True)]
    quantiles = levels[bins].T
    mean = histogram @ levels / totals[:, 0]
    std = np.sqrt((histogram * (levels - mean[:, None]) ** 2).sum(axis=1) / totals[:, 0])
    return np.vstack([quantiles[:2], mean, std, quantiles[2:]])[:, :, None, None]


def build_feature_stats(statistics: Floats, row_count: int) -> FeatureStats:
    """Key the first axis of `statistics` by `STATISTIC_NAMES`, and add `row_count` as "count"."""
    return {**dict(zip(STATISTIC_NAMES, statistics, strict=True)), "count": np.array([row_count])}


def merge_feature_stats(parts: Sequence[FeatureStats]) -> FeatureStats:
    """Return the min, max, mean, std and count over the union of `parts`. Quantiles cannot be merged."""
    minima, maxima, means, stds = (np.array([part[name] for part in parts]) for name in ("min", "max", "mean", "std"))
    counts = np.concatenate([part["count"] for part in parts])
    mean = np.average(means, axis=0, weights=counts)
    std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, axis=0, weights=counts))
    return {"min": minima.min(0), "max": maxima.max(0), "mean": mean, "std": std, "count": counts.sum(keepdims=True)}


def convert_stats_to_json(stats: Mapping[str, FeatureStats]) -> dict[str, dict[str, Any]]:
    """Return `stats` with nested lists in place of its arrays."""
    return {key: {name: array.tolist() for name, array in feature.items()} for key, feature in stats.items()}


class _SpilledBlock(NamedTuple):
    """The location of one episode's values of one feature in the spill file. They are stored column by column."""

    offset: int
    row_count: int


@dataclass
class _SpilledFeature:
    dtype: np.dtype[Any]
    width: int
    blocks: list[_SpilledBlock] = field(default_factory=list)


class StatisticsAccumulator(AbstractContextManager["StatisticsAccumulator"]):
    """Collects the rows and pixel histograms of many episodes, and computes exact statistics over all of them.

    Rows beyond `MAX_MEMORY_BYTES` are spilled to an unnamed temporary file in `spill_directory`.
    """

    def __init__(self, spill_directory: Path | None = None) -> None:
        self.row_count = 0
        directory = str(spill_directory) if spill_directory else None
        self._spill_file = SpooledTemporaryFile(MAX_MEMORY_BYTES, dir=directory)  # noqa: SIM115
        self._features: dict[str, _SpilledFeature] = {}
        self._histograms: dict[str, Ints] = {}
        self._levels: dict[str, Floats] = {}

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Delete the spill file."""
        self._spill_file.close()

    def add_rows(self, values: Mapping[str, NDArray[Any]], row_count: int) -> None:
        """Add one episode. Each array in `values` is [`row_count`, width] or [`row_count`]."""
        self.row_count += row_count
        for key, array in values.items():
            columns = array.reshape(row_count, -1).T
            if key not in self._features:
                self._features[key] = _SpilledFeature(array.dtype, len(columns))
            feature = self._features[key]
            feature.blocks.append(_SpilledBlock(self._spill_file.seek(0, os.SEEK_END), row_count))
            self._spill_file.write(columns.astype(feature.dtype, copy=False).tobytes())

    def add_histogram(self, camera: str, histogram: Ints, levels: Floats) -> None:
        """Add [channels, bins] pixel counts to those of `camera`. Bin i means the value `levels[i]`."""
        self._histograms[camera] = self._histograms.get(camera, np.int64(0)) + histogram
        self._levels[camera] = levels

    def compute_stats(self) -> dict[str, FeatureStats]:
        """Return the statistics of every feature and camera. Raises NothingToExportError if there are no rows."""
        if not self.row_count:
            raise NothingToExportError("There is no episode to train on.")
        statistics = {key: self._compute_spilled_statistics(feature) for key, feature in self._features.items()}
        for camera, histogram in self._histograms.items():
            statistics[camera] = compute_histogram_statistics(histogram, self._levels[camera])
        return {key: build_feature_stats(array, self.row_count) for key, array in statistics.items()}

    def _compute_spilled_statistics(self, feature: _SpilledFeature) -> Floats:
        """Return the [statistic, column] array of `feature`, loading as many whole columns at once as fit in memory."""
        batch_width = max(1, MAX_MEMORY_BYTES // (self.row_count * np.dtype(np.float64).itemsize))
        batches = []
        for first_column in range(0, feature.width, batch_width):
            columns = np.empty((min(batch_width, feature.width - first_column), self.row_count), feature.dtype)
            first_row = 0
            for offset, row_count in feature.blocks:
                column_bytes = row_count * feature.dtype.itemsize
                self._spill_file.seek(offset + first_column * column_bytes)
                block = np.frombuffer(self._spill_file.read(len(columns) * column_bytes), feature.dtype)
                columns[:, first_row : first_row + row_count] = block.reshape(-1, row_count)
                first_row += row_count
            batches.append(compute_statistics_in_place(columns))
        return np.hstack(batches)
