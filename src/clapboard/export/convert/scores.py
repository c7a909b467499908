"""Carries LeRobot's per-frame scores, the files in `scores/`, from the sources of an import to its output."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clapboard.dataset.arrow import build_scalar_array, convert_to_numpy
from clapboard.dataset.errors import translate_read_errors
from clapboard.errors import ClapboardError

SCORES_DIRECTORY = "scores"
# The keys of the schema's metadata that identify the scored dataset, and describe the signals.
_DATASET_KEY, _INFO_KEY = b"lerobot.scores.dataset", b"lerobot.scores.info"


class EpisodeOrigin(NamedTuple):
    """Where an imported episode of `length` rows came from. `directory` is None unless that is a LeRobot dataset."""

    length: int
    directory: Path | None = None
    episode_index: int = 0


def import_scores(origins: Sequence[EpisodeOrigin], output_directory: Path, repo_id: str) -> list[str]:
    """Write the scores of the episodes in `origins`, renumbered in that order, and return warnings.

    LeRobot loads a score only for the dataset called `repo_id`. A score that cannot be carried over is excluded.
    """
    paths_by_name: dict[str, dict[Path, Path]] = defaultdict(dict)
    for directory in dict.fromkeys(origin.directory for origin in origins):
        for path in sorted((directory / SCORES_DIRECTORY).glob("*.parquet")) if directory else ():
            paths_by_name[path.name][path.parents[1]] = path
    warnings = []
    for name, paths in paths_by_name.items():
        output_path = output_directory / SCORES_DIRECTORY / name
        try:
            _write_score(paths, origins, output_path, repo_id)
        except ClapboardError as error:
            output_path.unlink(missing_ok=True)
            warnings.append(f"Excluded: {SCORES_DIRECTORY}/{name}. {error.cause} Score the new dataset again.")
    return warnings


def _write_score(paths: dict[Path, Path], origins: Sequence[EpisodeOrigin], output_path: Path, repo_id: str) -> None:
    """Merge one score, whose file in each source directory is in `paths`, with one row group per episode."""
    tables = {directory: _ScoreTable(path) for directory, path in paths.items()}
    first = next(iter(tables.values()))
    for table in tables.values():
        if not table.schema.equals(first.schema) or table.signals != first.signals:
            raise ClapboardError(f"{table.path} has other signals than {first.path}.")
    first_rows = np.cumsum([0, *(origin.length for origin in origins)]).tolist()
    identity = {"repo_id": repo_id, "total_episodes": len(origins), "total_frames": first_rows[-1]}
    schema = first.schema.with_metadata(first.schema.metadata | {_DATASET_KEY: json.dumps(first.identity | identity)})
    output_path.parent.mkdir(exist_ok=True)
    with output_path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for episode_index, origin in enumerate(origins):
            if origin.directory in tables:
                rows = tables[origin.directory].renumber_episode(origin, episode_index, first_rows[episode_index])
                if len(rows):
                    writer.write_table(rows)


class _ScoreTable:
    """The score file at `path`, indexed by episode."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_read_errors(path), path.open("rb") as file:
            self._table = pq.ParquetFile(file).read()
            self.schema: pa.Schema = self._table.schema
            self.identity = dict(json.loads((self.schema.metadata or {})[_DATASET_KEY]))
            self.signals = json.loads(self.schema.metadata[_INFO_KEY])["signals"]
            episode_indices = convert_to_numpy(self._table["episode_index"])
            self._frame_indices = convert_to_numpy(self._table["frame_index"])
        self._order = np.argsort(episode_indices, kind="stable")
        self._sorted_episode_indices = episode_indices[self._order]

    def renumber_episode(self, origin: EpisodeOrigin, episode_index: int, first_row: int) -> pa.Table:
        """Return the rows of `origin` as those of the episode `episode_index`, which starts at the row `first_row`."""
        start, stop = np.searchsorted(self._sorted_episode_indices, [origin.episode_index, origin.episode_index + 1])
        row_indices = self._order[start:stop]
        frame_indices = self._frame_indices[row_indices]
        if ((frame_indices < 0) | (frame_indices >= origin.length)).any():
            raise ClapboardError(f"{self.path} scores frames that episode {origin.episode_index} does not have.")
        with translate_read_errors(self.path):
            rows = self._table.take(build_scalar_array(row_indices))
            new_columns = {"episode_index": np.full(len(rows), episode_index), "index": first_row + frame_indices}
            for name, values in new_columns.items():
                field = self.schema.field(name)
                array = build_scalar_array(values).cast(field.type)
                rows = rows.set_column(self.schema.get_field_index(name), field, array)
        return rows
