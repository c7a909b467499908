"""The sidecar's Parquet tables: the source messages of each row, and the numeric streams at their full rate.

Both are in long format with one row group per episode, so that an episode can be read or copied on its own.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clapboard.common.arrays import Bools, Ints
from clapboard.dataset.arrow import build_list_array, build_scalar_array, build_string_array
from clapboard.dataset.sidecar.model import ROWS_FILE, STREAMS_FILE
from clapboard.timeline.rows import Rows
from clapboard.timeline.tracks import Series

LABEL_TYPE = pa.dictionary(pa.int32(), pa.string())
ROWS_SCHEMA = pa.schema(
    {
        "feature": LABEL_TYPE,
        "topic": LABEL_TYPE,
        "frame_index": pa.int64(),
        "row_ns": pa.int64(),
        "adjusted": pa.bool_(),
        "capture_ns": pa.int64(),
        "age_ns": pa.int64(),
        "before_index": pa.int64(),
        "after_index": pa.int64(),
        "intervention": pa.bool_(),
    }
)
STREAMS_SCHEMA = pa.schema(
    {
        "feature": LABEL_TYPE,
        "topic": LABEL_TYPE,
        "names": LABEL_TYPE,
        "capture_ns": pa.int64(),
        "message_index": pa.int64(),
        "values": pa.list_(pa.float64()),
    }
)
# PyArrow's default limit would split a long episode into two row groups.
MAX_ROW_GROUP_SIZE = 1 << 26


def build_rows_table(rows: Rows, is_intervention: Bools) -> pa.Table:
    """Return one entry per stream and row, grouped by stream. `is_intervention` has one entry per row."""
    streams = rows.provenance
    entry_counts = [len(rows)] * len(streams)
    row_ns = np.tile(rows.time_ns, len(streams))
    capture_ns = _concatenate_ints([stream.capture_ns for stream in streams])
    columns = [
        _build_label_array([stream.feature for stream in streams], entry_counts),
        _build_label_array([stream.topic for stream in streams], entry_counts),
        build_scalar_array(np.tile(np.arange(len(rows)), len(streams)), "int64"),
        build_scalar_array(row_ns),
        build_scalar_array(np.tile(rows.is_adjusted, len(streams))),
        build_scalar_array(capture_ns),
        build_scalar_array(row_ns - capture_ns),
        build_scalar_array(_concatenate_ints([stream.before_index for stream in streams])),
        build_scalar_array(_concatenate_ints([stream.after_index for stream in streams])),
        build_scalar_array(np.tile(is_intervention, len(streams))),
    ]
    return pa.Table.from_arrays(columns, schema=ROWS_SCHEMA)


def build_streams_table(all_series: Sequence[Series], start_ns: int, end_ns: int) -> pa.Table:
    """Return the samples from `start_ns` to `end_ns`, and one more on each side to interpolate the ends."""
    selections = []
    for series in all_series:
        start, stop = np.searchsorted(series.capture_ns, [start_ns, end_ns + 1])
        selections.append((series, slice(max(start - 1, 0), stop + 1)))
    sample_counts = [len(series.capture_ns[samples]) for series, samples in selections]
    values = np.concatenate([np.empty(0), *(series.values[samples].ravel() for series, samples in selections)])
    widths = np.repeat(np.array([len(series.names) for series in all_series], np.int64), sample_counts)
    columns = [
        _build_label_array([series.feature for series in all_series], sample_counts),
        _build_label_array([series.topic for series in all_series], sample_counts),
        _build_label_array([json.dumps(series.names, ensure_ascii=False) for series in all_series], sample_counts),
        build_scalar_array(_concatenate_ints([series.capture_ns[samples] for series, samples in selections])),
        build_scalar_array(_concatenate_ints([series.message_index[samples] for series, samples in selections])),
        build_list_array(build_scalar_array(values), widths),
    ]
    return pa.Table.from_arrays(columns, schema=STREAMS_SCHEMA)


def _concatenate_ints(arrays: list[Ints]) -> Ints:
    """Concatenate `arrays` as int64. Unlike `np.concatenate`, this accepts an empty list."""
    return np.concatenate([np.empty(0, np.int64), *arrays])


def _build_label_array(labels: list[str], repeat_counts: list[int]) -> pa.Array:
    """Return a dictionary-encoded array that repeats each of `labels` by its entry in `repeat_counts`."""
    distinct_labels = list(dict.fromkeys(labels))
    codes = np.repeat(np.array([distinct_labels.index(label) for label in labels], np.int32), repeat_counts)
    return pa.DictionaryArray.from_arrays(build_scalar_array(codes), build_string_array(distinct_labels))


class TableWriter:
    """Writes ROWS_FILE or STREAMS_FILE of a dataset, one episode at a time."""

    def __init__(self, dataset_directory: Path, file_name: str) -> None:
        schema, path = {ROWS_FILE: ROWS_SCHEMA, STREAMS_FILE: STREAMS_SCHEMA}[file_name], dataset_directory / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        self._episode_count = 0
        self._writer = pq.ParquetWriter(
            path,
            schema.insert(0, pa.field("episode_index", pa.int64())),
            use_dictionary=["episode_index", "feature", "topic", "names"],
            write_statistics=["episode_index"],
            column_encoding={field.name: "DELTA_BINARY_PACKED" for field in schema if field.type == pa.int64()},
        )

    def write_episode(self, table: pa.Table) -> None:
        """Write `table` as the row group of the next episode, adding the `episode_index` column."""
        episode_indices = build_scalar_array(np.full(len(table), self._episode_count, np.int64))
        self._writer.write_table(table.add_column(0, "episode_index", episode_indices), MAX_ROW_GROUP_SIZE)
        self._episode_count += 1

    def close(self) -> None:
        """Write the file's footer and close it."""
        self._writer.close()
