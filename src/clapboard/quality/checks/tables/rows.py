"""Reads each episode's rows, checks them against the metadata, and runs the motion checks on them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Floats
from clapboard.common.names import ACTION, STATE
from clapboard.dataset.errors import CorruptDatasetError
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.metadata import EpisodeEntry
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.quality.checks.episode import MotionBaseline, check_episode, estimate_motion_baseline, has_mixed_units
from clapboard.quality.checks.findings import Finding, assign_episode, format_count, format_list
from clapboard.quality.checks.sampling import sample_evenly
from clapboard.quality.checks.subtasks import check_subtask_column
from clapboard.quality.checks.tables.motion import MIN_ROW_COUNT, check_finite
from clapboard.quality.checks.tables.similarity import TrajectorySignature, compute_signature

BASELINE_EPISODE_COUNT = 24
# Up to this fraction of a column's values may be NaN or infinite, and is interpolated for the other checks.
MAX_INTERPOLATED_FRACTION = 0.1

ColumnArrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class TableCheckJob:
    """A batch of episodes for one worker process."""

    dataset: Dataset
    # Indices into `dataset.entries`.
    episode_indices: range
    baseline: MotionBaseline
    # By task index. None if the task list cannot be read.
    tasks: Mapping[int, str] | None


@dataclass(frozen=True)
class EpisodeTableResult:
    """The findings of one episode's table, and the data that the dataset-wide checks need."""

    findings: list[Finding] = field(default_factory=list)
    # None if the table cannot be read.
    row_count: int | None = None
    # Arrays of shape [rows, columns] by feature key. None unless every feature has its declared width and is finite.
    values: ColumnArrays | None = None
    signature: TrajectorySignature | None = None
    # Whether the motion checks ran on all of the state and the action that the dataset declares.
    is_motion_checked: bool = False


def get_column_names(dataset: Dataset, key: str) -> tuple[str, ...]:
    """Return the column names of the numeric feature `key`. A scalar feature is named by its key."""
    return dataset.spec.columns[key].names or (key,)


def list_motion_features(dataset: Dataset) -> list[str]:
    """Return the keys of the state and the action, as far as `dataset` has them."""
    return [key for key in (STATE, ACTION) if key in dataset.spec.columns]


def read_motion_values(dataset: Dataset, index: int, keys: Iterable[str]) -> dict[str, Floats]:
    """Return those of the features `keys` of episode `index` that are usable, each of shape [rows, columns].

    A defect in another column does not matter, and a few non-finite values are interpolated, so that one defect
    does not hide others from the checks that need the motion.
    """
    try:
        stored = dataset.read_stored_rows(index)
    except CorruptDatasetError:
        return {}
    return _select_usable_values(dataset, stored, keys, dataset.entries[index].length)


def _select_usable_values(
    dataset: Dataset, stored: ColumnArrays, keys: Iterable[str], row_count: int
) -> dict[str, Floats]:
    """Return the features `keys` that have `row_count` rows in `stored`, with non-finite values interpolated."""
    usable_values, rows = {}, np.arange(row_count)
    for key in keys:
        if not row_count or key not in stored or stored[key].size != row_count * dataset.spec.columns[key].width:
            continue
        values = stored[key].reshape(row_count, -1).astype(np.float64)
        is_finite = np.isfinite(values)
        if (~is_finite).sum(axis=0).max(initial=0) > MAX_INTERPOLATED_FRACTION * row_count:
            continue
        for column in np.flatnonzero(~is_finite.all(axis=0)):
            finite_rows = rows[is_finite[:, column]]
            values[:, column] = np.interp(rows, finite_rows, values[finite_rows, column])
        usable_values[key] = values
    return usable_values


def estimate_dataset_baseline(dataset: Dataset) -> MotionBaseline:
    """Estimate the baseline of the state and the action from a sample of the readable episodes."""
    keys, indices = list_motion_features(dataset), sample_evenly(range(len(dataset)), BASELINE_EPISODE_COUNT)
    episodes = [read_motion_values(dataset, index, keys) for index in indices]
    # A feature that is unusable in every episode must not disable the checks of the other.
    column_names = {key: get_column_names(dataset, key) for key in keys if any(key in values for values in episodes)}
    complete_episodes = [values for values in episodes if values.keys() == column_names.keys()]
    return estimate_motion_baseline(complete_episodes, column_names, dataset.spec.fps)


def check_episode_tables(job: TableCheckJob) -> list[EpisodeTableResult]:
    """Return the result of each episode in `job`. The findings about a data file go with its first episode."""
    entries, results = job.dataset.entries, []
    for index in job.episode_indices:
        result = _check_episode_table(job.dataset, index, job.baseline, job.tasks)
        is_first_in_file = index == 0 or entries[index - 1].data_path != entries[index].data_path
        if result.row_count and is_first_in_file:
            result.findings.extend(_check_episode_order(job.dataset, index))
        results.append(result)
    return results


def _check_episode_order(dataset: Dataset, first_index: int) -> Iterator[Finding]:
    """Check that the data file that starts with episode `first_index` holds only its episodes, in order.

    LeRobot locates rows by offset, so any other layout makes it load the wrong rows.
    """
    data_file = dataset.get_data_file(first_index)
    entries = takewhile(lambda entry: entry.data_path == data_file.path, dataset.entries[first_index:])
    row_ranges = data_file.row_ranges
    if unexpected := sorted(row_ranges.keys() - {entry.index for entry in entries}):
        message = f"{data_file.path} has rows of episode {format_list(unexpected)}, which do not belong there."
        yield Finding("indices", "error", message)
    elif list(row_ranges) != sorted(row_ranges) or any(len(ranges) > 1 for ranges in row_ranges.values()):
        yield Finding("indices", "error", f"{data_file.path} does not store its episodes consecutively.")


def _check_episode_table(
    dataset: Dataset, index: int, baseline: MotionBaseline, tasks: Mapping[int, str] | None
) -> EpisodeTableResult:
    """Check the structure and motion of episode `index`. Return the findings, its valid values and its signature."""
    entry, fps = dataset.entries[index], dataset.spec.fps
    try:
        data_file, stored = dataset.get_data_file(index), dataset.read_stored_rows(index)
    except CorruptDatasetError as error:
        return EpisodeTableResult([Finding("unreadable_table", "error", error.cause, episode=entry.index)])
    row_count = sum(stop - start for start, stop in data_file.row_ranges[entry.index])
    findings = list(_check_columns(dataset, data_file.schema.names, stored, row_count))
    if row_count != entry.length:
        message = f"The table has {format_count(row_count, 'row')}, and the metadata says {entry.length}."
        findings.append(Finding("row_count", "error", message))
    index_columns = {
        key: stored[key].ravel() for key in layout.INDEX_COLUMNS if key in stored and stored[key].size == row_count
    }
    findings += _check_row_indices(dataset, entry, index_columns)
    if tasks is not None and "task_index" in index_columns:
        findings += _check_task_indices(entry, index_columns["task_index"], tasks)
    if "timestamp" in index_columns:
        findings += _check_timestamps(index_columns["timestamp"], fps)
    findings += check_subtask_column(dataset, index)

    valid_values = {}
    for key, column in dataset.spec.columns.items():
        if key in stored and stored[key].size == row_count * column.width:
            values = stored[key].reshape(row_count, -1)
            if non_finite_findings := check_finite(key, values, get_column_names(dataset, key), fps):
                findings += non_finite_findings
            else:
                valid_values[key] = values
    motion_values = _select_usable_values(dataset, stored, baseline.joints, row_count)
    findings += check_episode(motion_values, baseline, fps)

    signature, primary_feature = None, baseline.primary_feature
    is_comparable = motion_values.keys() >= baseline.joints.keys() and not has_mixed_units(findings)
    if primary_feature and is_comparable and row_count >= MIN_ROW_COUNT:
        joints = baseline.joints[primary_feature]
        signature = compute_signature(joints.wrap.unwrap_angles(motion_values[primary_feature]), joints)
    is_motion_checked = list(motion_values) == list_motion_features(dataset) and row_count >= MIN_ROW_COUNT
    is_complete = len(valid_values) == len(dataset.spec.columns)
    return EpisodeTableResult(
        assign_episode(entry.index, findings),
        row_count,
        valid_values if is_complete else None,
        signature,
        is_motion_checked,
    )


def _check_columns(
    dataset: Dataset, table_columns: Sequence[str], stored: ColumnArrays, row_count: int
) -> Iterator[Finding]:
    """Compare the names, widths and types of a table's columns with the dataset's features."""
    declared_keys = [key for key, feature in dataset.features.items() if feature["dtype"] != "video"]
    if missing_keys := [key for key in declared_keys if key not in table_columns]:
        yield Finding("columns", "error", f"The table lacks {format_list(missing_keys)}.")
    if extra_keys := [key for key in table_columns if key not in dataset.features]:
        yield Finding("columns", "error", f"The table has {format_list(extra_keys)}, which the features lack.")
    for key, column in (dataset.spec.columns | layout.INDEX_COLUMNS).items():
        if key not in stored or key not in dataset.features:
            continue
        values, declared_dtype = stored[key], dataset.features[key]["dtype"]
        if values.size != row_count * column.width:
            message = f"{key} has {values.size // row_count} values per row, and the metadata says {column.width}."
            yield Finding("columns", "error", message, key)
        elif values.dtype.name != declared_dtype:
            message = f"{key} is {values.dtype.name}, and the metadata says {declared_dtype}."
            yield Finding("columns", "warning", message, key)


def _check_row_indices(dataset: Dataset, entry: EpisodeEntry, index_columns: ColumnArrays) -> Iterator[Finding]:
    """Check that `frame_index` counts up from 0, and `index` from the episode's first row in the dataset."""
    for key, first_value in (("frame_index", 0), ("index", entry.from_index)):
        if key not in index_columns:
            continue
        values = index_columns[key]
        wrong_rows = np.flatnonzero(values - np.arange(len(values)) != first_value)
        if wrong_rows.size:
            row = int(wrong_rows[0])
            # v2.1 locates rows by file, so a constant offset in `index` is harmless there.
            is_harmless = key == "index" and dataset.version != "v3.0" and (np.diff(values) == 1).all()
            message = f"{key} is {values[row]} where {first_value + row} should be."
            yield Finding("indices", "warning" if is_harmless else "error", message, key, row / dataset.spec.fps)


def _check_task_indices(entry: EpisodeEntry, task_indices: NDArray[Any], tasks: Mapping[int, str]) -> Iterator[Finding]:
    """Report task indices that are not in `tasks`, or else tasks that the episode's `entry` does not list."""
    used_indices = sorted(set(task_indices.tolist()))
    if unknown_indices := [index for index in used_indices if index not in tasks]:
        message = f"task_index {format_list(unknown_indices)} is not in the list of tasks."
        yield Finding("indices", "error", message, "task_index")
    elif undeclared_tasks := [f"'{tasks[index]}'" for index in used_indices if tasks[index] not in entry.tasks]:
        message = f"Its rows have the task {format_list(undeclared_tasks)}, which its metadata lacks."
        yield Finding("indices", "warning", message, "task_index")


def _check_timestamps(timestamps_s: NDArray[Any], fps: float) -> Iterator[Finding]:
    """Report timestamps that differ from the row index divided by `fps` by more than TIMESTAMP_TOLERANCE_S."""
    errors_s = np.abs(timestamps_s.astype(np.float64) - np.arange(len(timestamps_s)) / fps)
    # Negated so that NaN is reported too.
    wrong_rows = np.flatnonzero(~(errors_s <= layout.TIMESTAMP_TOLERANCE_S))
    if wrong_rows.size:
        row = int(wrong_rows[0])
        message = (
            f"{format_count(len(wrong_rows), 'timestamp')} of {len(timestamps_s):,} differ from frame_index / {fps:g}; "
            f"the first is {timestamps_s[row]:.4f} s instead of {row / fps:.4f} s."
        )
        yield Finding("timestamps", "error", message, "timestamp", row / fps)
