"""Reads one episode's rows from a Parquet data file that may hold many episodes."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clapboard.common.arrays import Ints
from clapboard.dataset.arrow import convert_to_numpy


class DataFile:
    """An index of the episodes in one data file. It holds no file open, so threads and forked workers can share it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            parquet_file = pq.ParquetFile(file)
            self._metadata = parquet_file.metadata
            self.schema: pa.Schema = parquet_file.schema_arrow
            if "episode_index" not in self.schema.names:
                raise KeyError("episode_index")
            index_table = parquet_file.read(["episode_index"], use_threads=False)
        episode_indices = convert_to_numpy(index_table["episode_index"]).reshape(-1)
        group_sizes = [self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups)]
        self._group_first_rows: Ints = np.cumsum([0, *group_sizes])
        # By `episode_index`: the half-open ranges of its rows. A valid file has one range per episode.
        self.row_ranges: dict[int, list[tuple[int, int]]] = {}
        if len(episode_indices):
            boundaries = [0, *(np.flatnonzero(np.diff(episode_indices)) + 1).tolist(), len(episode_indices)]
            for start, stop in pairwise(boundaries):
                self.row_ranges.setdefault(int(episode_indices[start]), []).append((start, stop))
        # The latest request and its table, in one attribute so that threads replace both at once. Converted and merged
        # datasets put many episodes in one row group, which would otherwise be read once for each of them.
        self._cached_read: tuple[object, pa.Table] = (None, None)

    def read_episode_rows(self, episode_index: int, columns: Sequence[str]) -> pa.Table:
        """Return `columns` of the episode's rows, reading only its row groups. Raises ValueError if it has no rows."""
        row_ranges = self.row_ranges.get(episode_index)
        if not row_ranges:
            raise ValueError(f"it has no rows of episode {episode_index}")
        first_row, last_row = row_ranges[0][0], row_ranges[-1][1] - 1
        first_group, last_group = np.searchsorted(self._group_first_rows, [first_row, last_row], side="right") - 1
        request = (range(first_group, last_group + 1), list(columns))
        cached_request, table = self._cached_read
        if cached_request != request:
            with self.path.open("rb") as file:
                table = pq.ParquetFile(file, metadata=self._metadata).read_row_groups(*request, use_threads=False)
            self._cached_read = (request, table)
        row_offset = self._group_first_rows[first_group]
        return pa.concat_tables(table.slice(start - row_offset, stop - start) for start, stop in row_ranges)
