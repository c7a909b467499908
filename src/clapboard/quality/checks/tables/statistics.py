"""Compares the statistics that a dataset stores with those computed from its rows."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clapboard.common.limits import MAX_CHUNK_SIZE
from clapboard.common.names import ACTION, STATE
from clapboard.dataset.column_names import iter_pose_columns
from clapboard.dataset.constant_columns import Constancy, iter_constant_columns
from clapboard.dataset.errors import CorruptDatasetError
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.normalization import Statistics, is_feature_entry
from clapboard.dataset.statistics import QUANTILES, FeatureStats, merge_feature_stats
from clapboard.dataset.training.relative_actions import compute_relative_stats, count_chunk_rows
from clapboard.quality.checks.findings import Finding, format_list
from clapboard.quality.checks.tables.rows import get_column_names

BASIC_STAT_NAMES = ("mean", "std", "min", "max")
# Differences as fractions of a column's range.
WARNING_TOLERANCE = 0.005
ERROR_TOLERANCE = 0.05
# LeRobot's own writer only estimates quantiles.
QUANTILE_TOLERANCE = 0.15
# Held-out episodes have leaked if the stored statistics differ from the training rows by more than rounding, and are
# this many times closer to those of all rows.
ROUNDING_TOLERANCE = 1e-4
MIN_LEAK_RATIO = 4
# Float32 sums lose the deviation of a column whose std is below this fraction of its mean. The range of such a column
# is widened by a fraction of its mean.
NEAR_CONSTANT_STD_FRACTION = 0.01
NEAR_CONSTANT_RANGE_FRACTION = 0.5
MIN_RANGE = 1e-4
# Stored ranges that are wider than the rows' by more than this factor are in another unit, not from more episodes.
MAX_SUPERSET_RANGE_RATIO = 8
POSE_ADVICE = "Unless the task never moves along this axis, check the pose's frames and its publisher."
QUANTILE_ADVICE = "This matters only for a policy that normalizes by quantiles, such as pi05."

# By episode index, then by feature key.
EpisodeStats = Mapping[int, Mapping[str, FeatureStats]]


class _Difference(NamedTuple):
    """The largest difference between stored and computed statistics."""

    range_fraction: float = 0.0
    message: str = ""


def compute_basic_stats(values: NDArray[Any]) -> FeatureStats:
    """Return the mean, std, min, max and count of each column of `values`, which has shape [rows, columns]."""
    columns = np.ascontiguousarray(values.T, np.float64)
    return {**{name: getattr(columns, name)(axis=1) for name in BASIC_STAT_NAMES}, "count": np.array([len(values)])}


def check_statistics(
    dataset: Dataset, episode_stats: EpisodeStats, training_stats: Mapping[str, FeatureStats], held_out: frozenset[int]
) -> Iterator[Finding]:
    """Yield constant columns, and stored statistics that are missing, malformed or wrong.

    `episode_stats` has the `compute_basic_stats` of each valid episode. `training_stats` is computed from those that
    are not in `held_out`.
    """
    if training_stats:
        yield from _check_constant_columns(dataset, training_stats)
    try:
        yield from _check_episode_stats(dataset, episode_stats)
    except CorruptDatasetError as error:
        yield Finding("unreadable_metadata", "error", error.cause)
    if not (dataset.directory / layout.STATS_FILE).exists():
        # LeRobot aggregates the statistics of a v2.1 dataset from those of its episodes.
        if dataset.version != "v2.1":
            yield Finding("statistics", "error", f"{layout.STATS_FILE} is missing, so nothing would be normalized.")
        return
    try:
        stored = Statistics.load(dataset.directory / layout.STATS_FILE)
    except CorruptDatasetError as error:
        yield Finding("unreadable_metadata", "error", error.cause)
        return
    yield from _check_extra_entries(dataset)
    # LeRobot normalizes color images with ImageNet's statistics by default, and GR00T deletes those of cameras.
    cameras = [key for key, shape in dataset.spec.cameras.items() if key in stored or shape.depth]
    for key in (*dataset.spec.columns, *cameras):
        if finding := _find_malformed_stats(dataset, key, stored.get(key, {})):
            yield finding
        elif key in training_stats and len(episode_stats) == len(dataset):
            if key == ACTION and (finding := _identify_relative_stats(dataset, stored[key], held_out)):
                yield finding
                continue
            all_rows = merge_feature_stats([stats[key] for stats in episode_stats.values()]) if held_out else None
            yield from _check_feature_stats(dataset, key, stored[key], training_stats[key], all_rows)


def _check_constant_columns(dataset: Dataset, training_stats: Mapping[str, FeatureStats]) -> Iterator[Finding]:
    """Report columns that are constant according to `training_stats`, which normalization depends on."""
    for columns in iter_constant_columns(dataset.spec, training_stats):
        finding = Finding("dead_dimension", "warning", columns.format_message(), columns.feature, joints=columns.names)
        names = get_column_names(dataset, columns.feature)
        pose_names = {name for pose in iter_pose_columns(names) for name in names[pose.start : pose.stop]}
        if columns.constancy is Constancy.QUANTILES:
            yield replace(finding, severity="info", cause_advice=QUANTILE_ADVICE)
        else:
            yield replace(finding, cause_advice=POSE_ADVICE) if pose_names.issuperset(columns.names) else finding


def _check_extra_entries(dataset: Dataset) -> Iterator[Finding]:
    """Yield an error if stats.json has text that LeRobot would read. Its converter discards that of a v2.1 dataset."""
    entries = json.loads((dataset.directory / layout.STATS_FILE).read_bytes()) if dataset.version == "v3.0" else {}
    for key, entry in entries.items():
        values = entry.values() if isinstance(entry, dict) else [entry]
        if not is_feature_entry(entry) and any(isinstance(value, str) for value in values):
            message = f"{layout.STATS_FILE} has text under '{key}', which LeRobot fails to convert to a tensor."
            yield Finding("untrainable", "error", message, cause_advice=f"Delete that key from {layout.STATS_FILE}.")


def _identify_relative_stats(dataset: Dataset, stored: FeatureStats, held_out: frozenset[int]) -> Finding | None:
    """Return a finding if the `stored` statistics of the action are those of LeRobot's relative actions.

    LeRobot records neither the chunk size nor the relative columns. The stored count gives the candidates for the
    first, and each column may match in either form.
    """
    columns, count = dataset.spec.columns, stored.get("count", np.zeros(0))
    if count.size != 1 or STATE not in columns or columns[STATE].width < columns[ACTION].width:
        return None
    all_episodes = list(range(len(dataset)))
    for episodes in ([index for index in all_episodes if index not in held_out], all_episodes):
        lengths = [dataset.entries[index].length for index in episodes]
        if count.item() <= sum(lengths):
            continue
        for chunk_size in range(2, min(max(lengths), MAX_CHUNK_SIZE) + 1):
            if count_chunk_rows(lengths, chunk_size) != count.item():
                continue
            if not _match_relative_stats(dataset, stored, episodes, chunk_size):
                continue
            message = f"The statistics of {ACTION} describe relative actions in chunks of {chunk_size} rows"
            if held_out.isdisjoint(episodes):
                return Finding("relative_statistics", "info", f"{message}.", ACTION)
            advice = f"Export again with --relative-actions {chunk_size}, which uses the training episodes only."
            message += ", and include the held-out episodes."
            return Finding("statistics_leak", "warning", message, ACTION, cause_advice=advice)
    return None


def _match_relative_stats(dataset: Dataset, stored: FeatureStats, episodes: list[int], chunk_size: int) -> bool:
    """Return whether each column of `stored` describes the relative or the absolute action chunks of `episodes`."""
    is_match = np.zeros(dataset.spec.columns[ACTION].width, bool)
    for is_relative in (True, False):
        try:
            computed = compute_relative_stats(dataset, episodes, chunk_size, [is_relative] * len(is_match))
        except CorruptDatasetError:
            # The checks of the tables report it.
            return False
        is_match |= _compute_range_fractions(stored, computed, BASIC_STAT_NAMES).max(axis=0) <= WARNING_TOLERANCE
    return bool(is_match.all())


def _describes_superset(stored: FeatureStats, computed: FeatureStats) -> bool:
    """Return whether `stored` could describe the rows of `computed` and more, as after episodes were removed."""
    if "count" in stored and (stored["count"] <= computed["count"]).all():
        return False
    low, high = stored["min"].ravel(), stored["max"].ravel()
    computed_range = computed["max"] - computed["min"] + MIN_RANGE
    margins = np.array([computed["min"] - low, high - computed["max"]]) / computed_range
    is_wider = margins.min() > -WARNING_TOLERANCE and margins.max() > WARNING_TOLERANCE
    return bool(is_wider and np.median((high - low) / computed_range) < MAX_SUPERSET_RANGE_RATIO)


def _find_malformed_stats(dataset: Dataset, key: str, stored: FeatureStats) -> Finding | None:
    """Return a finding if the `stored` statistics of `key` are missing, not finite, misshapen or out of range."""
    column, camera = dataset.spec.columns.get(key), dataset.spec.cameras.get(key)
    if names := [name for name in BASIC_STAT_NAMES if name not in stored]:
        is_normalized = column is not None and key.startswith(("action", "observation"))
        message = f"{key} has no stored {format_list(names)}."
        return Finding("statistics", "error" if is_normalized else "warning", message, key)
    arrays = {name: array for name, array in stored.items() if name in BASIC_STAT_NAMES or name in QUANTILES}
    if names := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        return Finding("statistics", "error", f"The stored {format_list(names)} of {key} is NaN or infinite.", key)
    if column and (names := [name for name, array in arrays.items() if array.size != column.width]):
        message = f"The stored {format_list(names)} of {key} does not have {column.width} values."
        return Finding("statistics", "error", message, key)
    if camera and not camera.depth and ((stored["mean"] > 1).any() or (stored["std"] == 0).any()):
        return Finding("statistics", "warning", f"{key} has a stored mean above 1, or a std of 0.", key)
    return None


def _compute_range_fractions(stored: FeatureStats, computed: FeatureStats, names: tuple[str, ...]) -> NDArray[Any]:
    """Return the [statistic, column] differences of the statistics `names`, as fractions of each column's range."""
    magnitude = np.abs(computed["mean"])
    is_near_constant = computed["std"] < NEAR_CONSTANT_STD_FRACTION * magnitude
    margin = np.where(is_near_constant, NEAR_CONSTANT_RANGE_FRACTION * magnitude, 0)
    differences = np.abs([stored[name].ravel() - computed[name] for name in names])
    return np.asarray(differences / (computed["max"] - computed["min"] + margin + MIN_RANGE))


def _compute_largest_difference(
    dataset: Dataset, key: str, stored: FeatureStats, computed: FeatureStats, names: tuple[str, ...] = BASIC_STAT_NAMES
) -> _Difference:
    """Compare the statistics `names` of feature `key`, skipping those that `stored` lacks or has in another shape."""
    names = tuple(name for name in names if name in stored and stored[name].size == computed[name].size)
    if not names:
        return _Difference()
    fractions = _compute_range_fractions(stored, computed, names)
    stat, column = np.unravel_index(fractions.argmax(), fractions.shape)
    message = (
        f"{key}: the stored {names[stat]} of {get_column_names(dataset, key)[column]} is "
        f"{stored[names[stat]].flat[column]:.4g}, and the rows give {computed[names[stat]][column]:.4g}."
    )
    return _Difference(float(np.nan_to_num(fractions[stat, column], nan=np.inf)), message)


def _check_feature_stats(
    dataset: Dataset, key: str, stored: FeatureStats, training_rows: FeatureStats, all_rows: FeatureStats | None
) -> Iterator[Finding]:
    """Yield at most one finding for the dataset-wide statistics of `key`. `all_rows` is None if nothing is held out."""
    fraction, message = _compute_largest_difference(dataset, key, stored, training_rows)
    if all_rows and fraction > ROUNDING_TOLERANCE:
        all_rows_fraction = _compute_largest_difference(dataset, key, stored, all_rows).range_fraction
        if all_rows_fraction < min(WARNING_TOLERANCE, fraction / MIN_LEAK_RATIO):
            yield Finding("statistics_leak", "warning", f"The statistics of {key} include the held-out episodes.", key)
            return
    if fraction > WARNING_TOLERANCE and _describes_superset(stored, training_rows):
        message += " They seem to describe a larger dataset, from which episodes were removed."
        yield Finding("statistics", "warning", message, key)
        return
    if fraction > WARNING_TOLERANCE:
        yield Finding("statistics", "error" if fraction > ERROR_TOLERANCE else "warning", message, key)
        return
    fraction, message = _compute_largest_difference(dataset, key, stored, training_rows, ("q01", "q99"))
    if fraction > QUANTILE_TOLERANCE:
        yield Finding("statistics", "warning", message, key)


def _check_episode_stats(dataset: Dataset, episode_stats: EpisodeStats) -> Iterator[Finding]:
    """Report stored per-episode statistics that are absent or differ from the computed `episode_stats`."""
    stat_names = [f"{key}/{name}" for key in dataset.spec.columns for name in BASIC_STAT_NAMES]
    stored_by_episode = dataset.read_episode_stats(stat_names)
    # For earlier versions, the check of the version reports it.
    if not stored_by_episode and dataset.version == "v3.0" and dataset.spec.columns and len(dataset):
        yield Finding(
            "episode_statistics", "warning", "Episodes have no statistics, which LeRobot's editing tools need."
        )
    for index, computed in episode_stats.items():
        episode = dataset.entries[index].index
        stored = stored_by_episode.get(episode, Statistics({}))
        differences = (
            _compute_largest_difference(dataset, key, stored.get(key, {}), computed[key]) for key in computed
        )
        largest = max(differences, default=_Difference())
        if largest.range_fraction > WARNING_TOLERANCE:
            yield Finding("episode_statistics", "warning", largest.message, episode=episode)
