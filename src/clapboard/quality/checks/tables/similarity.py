"""Checks that compare episodes with each other: duration outliers, duplicates and trajectory outliers.

Episodes are identified by their index in `Dataset.entries`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Floats, Floats32, Ints
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.quality.checks.findings import Finding
from clapboard.quality.checks.tables.joint_baseline import JointBaseline

WAYPOINT_COUNT = 16
# 2^64 divided by the golden ratio, the constant of Fibonacci hashing.
HASH_MULTIPLIER = 0x9E3779B97F4A7C15
# Only row hashes divisible by this are stored. Selecting by content keeps the same rows in a trimmed copy.
HASH_SAMPLING_MODULUS = 8
MIN_SHARED_HASH_COUNT = 4

# RMS distances between waypoints, as fractions of the joints' ranges.
MAX_DUPLICATE_DISTANCE = 0.004
MIN_SIGNIFICANT_DISTANCE = 0.1
# Ratios of an episode's distance from its own task, to that task's median and to its distance from other tasks.
MIN_CANDIDATE_RATIO = 2
MIN_OUTLIER_RATIO = 3.5
MIN_OTHER_TASK_RATIO = 2.5

MIN_DURATION_S = 1.0
# A duration is an outlier if it differs from the median by both this factor and this many median absolute deviations.
MIN_DURATION_RATIO = 2.2
MIN_DURATION_DEVIATION_COUNT = 5

# A task with fewer episodes has no reliable median.
MIN_GROUP_SIZE = 4
# These bound the time and the memory of the pairwise distances.
MAX_REFERENCE_COUNT = 1000
MAX_DISTANCES_PER_BLOCK = 1_000_000


@dataclass(frozen=True)
class TrajectorySignature:
    """A compact summary of one episode's motion."""

    row_count: int
    # The normalized joints at WAYPOINT_COUNT evenly spaced rows, flattened and scaled so that distances are RMS.
    waypoints: Floats32
    # A sample of the hashes of consecutive row pairs.
    row_hashes: frozenset[int]
    has_motion: bool


class _Duplicate(NamedTuple):
    original_index: int
    # False if only part of the trajectory is shared.
    is_complete: bool


class _NeighborDistances(NamedTuple):
    """For each episode, the distance to its second-nearest neighbor, or infinity where there are too few."""

    same_task: Floats
    other_task: Floats
    # The nearest episode of another task.
    other_task_index: Ints


def compute_signature(values: Floats, baseline: JointBaseline) -> TrajectorySignature:
    """Summarize the trajectory `values`, which has shape [rows, columns]."""
    waypoints = values[np.linspace(0, len(values) - 1, WAYPOINT_COUNT).round().astype(int)] / baseline.scale
    multipliers = np.arange(1, 2 * values.shape[1], 2, dtype=np.uint64) * np.uint64(HASH_MULTIPLIER)
    row_hashes = (values.astype(np.float32).view(np.uint32) * multipliers).sum(axis=1, dtype=np.uint64)
    # Pairs of equal rows are skipped, because unrelated episodes rest in the same pose. The low bits are poorly mixed.
    pair_hashes = (row_hashes[1:] * multipliers[0] + row_hashes[:-1])[row_hashes[1:] != row_hashes[:-1]] >> np.uint64(
        16
    )
    return TrajectorySignature(
        row_count=len(values),
        waypoints=(waypoints.ravel() / np.sqrt(waypoints.size)).astype(np.float32),
        row_hashes=frozenset(pair_hashes[pair_hashes % np.uint64(HASH_SAMPLING_MODULUS) == 0].tolist()),
        has_motion=bool(np.ptp(waypoints, axis=0).max() > MIN_SIGNIFICANT_DISTANCE),
    )


def check_similarity(
    dataset: Dataset,
    row_counts: Mapping[int, int],
    signatures: Mapping[int, TrajectorySignature],
    held_out: frozenset[int],
) -> Iterator[Finding]:
    """Yield the duration, duplicate, split-leak and outlier findings. The arguments are keyed by episode index."""
    entries = dataset.entries
    yield from _check_durations(dataset, row_counts)
    moving_signatures = {index: signature for index, signature in signatures.items() if signature.has_motion}
    for index, duplicate in _find_duplicates(moving_signatures).items():
        relation = "is the same as that of" if duplicate.is_complete else "repeats much of"
        message, episode = (
            f"Its motion {relation} episode {entries[duplicate.original_index].index}",
            entries[index].index,
        )
        if (index in held_out) != (duplicate.original_index in held_out):
            yield Finding("split_leak", "error", f"{message}, which is in the other split.", episode=episode)
        else:
            yield Finding("duplicate", "warning", f"{message}.", episode=episode)
    yield from _check_task_outliers(dataset, moving_signatures)


def _check_durations(dataset: Dataset, row_counts: Mapping[int, int]) -> Iterator[Finding]:
    """Compare each episode's duration with those of its task, or with all episodes if its task has too few."""
    indices_by_task: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index in row_counts:
        indices_by_task[dataset.entries[index].tasks].append(index)
    comparisons = [(group, group) for group in indices_by_task.values() if len(group) >= MIN_GROUP_SIZE]
    if rare := [index for group in indices_by_task.values() if len(group) < MIN_GROUP_SIZE for index in group]:
        comparisons.append((rare, list(row_counts)))
    for indices, reference_indices in comparisons:
        log_counts = np.log([row_counts[index] for index in reference_indices])
        log_median = np.median(log_counts)
        median_s = np.exp(log_median) / dataset.spec.fps
        log_deviation = np.median(np.abs(log_counts - log_median))
        max_log_ratio = max(np.log(MIN_DURATION_RATIO), MIN_DURATION_DEVIATION_COUNT * log_deviation)
        for index in indices:
            duration_s = row_counts[index] / dataset.spec.fps
            is_outlier = len(reference_indices) >= MIN_GROUP_SIZE and abs(np.log(duration_s / median_s)) > max_log_ratio
            if duration_s < MIN_DURATION_S or is_outlier:
                comparison = f", and the median is {median_s:.1f} s" if median_s >= MIN_DURATION_S else ""
                message = f"It lasts {duration_s:.1f} s{comparison}."
                yield Finding("duration", "warning", message, episode=dataset.entries[index].index)


def _find_duplicates(signatures: Mapping[int, TrajectorySignature]) -> dict[int, _Duplicate]:
    """Return, by episode index, the episodes that repeat all or much of an earlier episode."""
    duplicates: dict[int, _Duplicate] = {}
    first_index_by_hash: dict[int, int] = {}
    indices_by_row_count: dict[int, list[int]] = defaultdict(list)
    for index, signature in signatures.items():
        indices_by_row_count[signature.row_count].append(index)
        first_indices = (first_index_by_hash.setdefault(row_hash, index) for row_hash in signature.row_hashes)
        shared_counts = Counter(first_index for first_index in first_indices if first_index != index)
        for original_index, shared_count in shared_counts.most_common(1):
            min_hash_count = min(len(signature.row_hashes), len(signatures[original_index].row_hashes))
            if shared_count >= max(MIN_SHARED_HASH_COUNT, min_hash_count / 2):
                duplicates[index] = _Duplicate(original_index, is_complete=False)
    for indices in indices_by_row_count.values():
        waypoints = np.array([signatures[index].waypoints for index in indices], np.float64)
        for member, distances in enumerate(_iter_distances(waypoints, waypoints)):
            first_match = int(np.argmax(distances < MAX_DUPLICATE_DISTANCE))
            if first_match < member:
                duplicates[indices[member]] = _Duplicate(indices[first_match], is_complete=True)
    return duplicates


def _iter_distances(points: Floats, references: Floats) -> Iterator[Floats]:
    """Yield, for each row of `points`, its Euclidean distance to every row of `references`."""
    reference_squares = np.square(references).sum(axis=1)
    for block in np.array_split(points, 1 + len(points) * len(references) // MAX_DISTANCES_PER_BLOCK):
        squared_distances = np.square(block).sum(axis=1)[:, None] + reference_squares - 2 * block @ references.T
        yield from np.sqrt(np.maximum(squared_distances, 0))


def _check_task_outliers(dataset: Dataset, signatures: Mapping[int, TrajectorySignature]) -> Iterator[Finding]:
    """Yield the episodes whose trajectory is far from the others of their task, or closer to another task."""
    entries = [dataset.entries[index] for index in signatures]
    if len(entries) < MIN_GROUP_SIZE:
        return
    task_ids: dict[tuple[str, ...], int] = {}
    labels = np.array([task_ids.setdefault(entry.tasks, len(task_ids)) for entry in entries])
    waypoints = np.array([signature.waypoints for signature in signatures.values()], np.float64)
    neighbors = _compute_neighbor_distances(waypoints, labels)
    distances, has_neighbors = neighbors.same_task, np.isfinite(neighbors.same_task)
    for label in np.unique(labels[has_neighbors]):
        group = np.flatnonzero((labels == label) & has_neighbors)
        median_distance = np.median(distances[group])
        for index in group[distances[group] > max(MIN_SIGNIFICANT_DISTANCE, MIN_CANDIDATE_RATIO * median_distance)]:
            if distances[index] > MIN_OTHER_TASK_RATIO * neighbors.other_task[index]:
                other_task = ", ".join(entries[neighbors.other_task_index[index]].tasks)
                message = f"Its motion resembles the episodes of '{other_task}', not those of its own task."
            elif distances[index] > MIN_OUTLIER_RATIO * median_distance:
                message = "Its motion differs from the other episodes of its task."
            else:
                continue
            yield Finding("unlike_its_task", "warning", message, episode=entries[index].index)


def _compute_neighbor_distances(waypoints: Floats, labels: Ints) -> _NeighborDistances:
    """Use the second-nearest neighbor, so that two episodes with the same defect do not hide each other."""
    count = len(waypoints)
    references = np.random.default_rng(0).permutation(count)[:MAX_REFERENCE_COUNT]
    result = _NeighborDistances(np.full(count, np.inf), np.full(count, np.inf), np.zeros(count, np.int64))
    for index, distances in enumerate(_iter_distances(waypoints, waypoints[references])):
        is_same_task = labels[references] == labels[index]
        same_task_distances = distances[is_same_task & (references != index)]
        if len(same_task_distances) < MIN_GROUP_SIZE - 1:
            continue
        result.same_task[index] = np.partition(same_task_distances, 1)[1]
        other_task_distances = distances[~is_same_task]
        if len(other_task_distances) > 1:
            result.other_task[index] = np.partition(other_task_distances, 1)[1]
            result.other_task_index[index] = references[~is_same_task][other_task_distances.argmin()]
    return result
