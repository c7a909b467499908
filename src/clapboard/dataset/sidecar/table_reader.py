"""Reads the sidecar's Parquet tables, which have one row group per episode."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clapboard.errors import ClapboardError


class TableReader:
    """Reads ROWS_FILE or STREAMS_FILE of a dataset, one episode at a time."""

    def __init__(self, dataset_directory: Path, file_name: str) -> None:
        path = dataset_directory / file_name
        try:
            self._file = pq.ParquetFile(path)
        except (OSError, pa.ArrowException):
            raise ClapboardError(f"{path} is missing or corrupt.", "Export the dataset again with --replace.") from None

    def read_episode(self, episode_index: int) -> pa.Table:
        """Return the entries of one episode, without the `episode_index` column."""
        return self._file.read_row_group(episode_index, use_threads=False).remove_column(0)
