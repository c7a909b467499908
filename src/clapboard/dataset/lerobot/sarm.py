"""Reads and writes the subtask labels of LeRobot's SARM reward model, which does not use the language columns.

Each episode lists its stages in the episode metadata, at two levels. A file per level has the stages' order and their
mean proportion of an episode.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from clapboard.dataset import arrow
from clapboard.dataset.errors import translate_read_errors
from clapboard.dataset.lerobot import layout, metadata
from clapboard.dataset.model import RowSubtasks, Stage, StagesByLevel

if TYPE_CHECKING:
    from clapboard.dataset.lerobot.reader import Dataset

LEVELS = ("sparse", "dense")
PROPORTIONS_FILES = {level: f"meta/temporal_proportions_{level}.json" for level in LEVELS}
# In the order of the fields of `Stage`.
STAGE_COLUMNS = ("subtask_names", "subtask_start_frames", "subtask_end_frames")


def convert_to_stages(subtasks: RowSubtasks, row_count: int) -> StagesByLevel:
    """Return the named `subtasks` of an episode of `row_count` rows at both levels, or {} if there are none."""
    stop_rows = [*(row for row, _ in subtasks[1:]), row_count]
    stages = tuple(Stage(name, row, stop - 1) for (row, name), stop in zip(subtasks, stop_rows, strict=False) if name)
    return dict.fromkeys(LEVELS, stages) if stages else {}


def convert_to_subtasks(stages_by_level: StagesByLevel, row_count: int) -> RowSubtasks:
    """Invert `convert_to_stages`, using the finest level that the episode has."""
    stages = stages_by_level.get("dense") or stages_by_level.get("sparse") or ()
    names_by_row = {0: ""} | {stage.last_row + 1: "" for stage in stages}
    names_by_row |= {stage.first_row: stage.name for stage in stages}
    return tuple(sorted(item for item in names_by_row.items() if 0 <= item[0] < row_count)) if stages else ()


def build_stage_fields(episodes: Sequence[StagesByLevel], fps: float) -> dict[str, list[list[Any]]]:
    """Return SARM's fields of the episode metadata, each with one list per episode. Unused levels are omitted."""
    fields: dict[str, list[list[Any]]] = {}
    for level in LEVELS:
        if any(all_stages := [episode.get(level, ()) for episode in episodes]):
            for index, column in enumerate(STAGE_COLUMNS):
                fields[f"{level}_{column}"] = [[stage[index] for stage in stages] for stages in all_stages]
            # SARM trains on the frames, and LeRobot's annotation viewer reads the times.
            for edge, offset in (("start", 0), ("end", 1)):
                frames = fields[f"{level}_subtask_{edge}_frames"]
                fields[f"{level}_subtask_{edge}_times"] = [[(row + offset) / fps for row in rows] for rows in frames]
    return fields


def build_stage_column(lists: Sequence[Sequence[Any]]) -> pa.Array:
    """Return one field of `build_stage_fields` as an Arrow column."""
    items = [item for values in lists for item in values]
    array = arrow.build_string_array(items) if isinstance(items[0], str) else arrow.build_scalar_array(items)
    return arrow.build_list_array(array, [len(values) for values in lists])


def compute_proportions(
    episodes: Iterable[tuple[object, Sequence[Stage]]], known_order: Sequence[str]
) -> dict[str, float]:
    """Return each stage's mean fraction of the takes that have it, in stage order and scaled to a sum of 1.

    `episodes` are (take, stages). The episodes of one take count together, since each may have only some of its stages.
    """
    row_counts_by_take: dict[object, Counter[str]] = defaultdict(Counter)
    for take, stages in episodes:
        for stage in stages:
            row_counts_by_take[take][stage.name] += max(stage.last_row - stage.first_row + 1, 1)
    fractions_by_name: dict[str, list[float]] = defaultdict(list)
    for row_counts in row_counts_by_take.values():
        for name, row_count in row_counts.items():
            fractions_by_name[name].append(row_count / row_counts.total())
    means = {name: sum(fractions) / len(fractions) for name, fractions in fractions_by_name.items()}
    sequence_counts = Counter(tuple(row_counts) for row_counts in row_counts_by_take.values())
    order = _merge_sequences([known_order, *(sequence for sequence, _ in sequence_counts.most_common())])
    total = sum(means.values())
    return {name: means[name] / total for name in order if name in means}


def _merge_sequences(sequences: Iterable[Sequence[str]]) -> list[str]:
    """Return the distinct names. One that earlier sequences lack goes before the next known name of its sequence."""
    order: list[str] = []
    known_names: set[str] = set()
    for sequence in sequences:
        new_names: list[str] = []
        for name in dict.fromkeys(sequence):
            if name not in known_names:
                new_names.append(name)
            elif new_names:
                index = order.index(name)
                order[index:index], new_names = new_names, []
        order += new_names
        known_names.update(sequence)
    return order


def read_proportions(dataset_directory: Path) -> dict[str, dict[str, float]]:
    """Return the proportions of each level that has a file. Raises CorruptDatasetError if one is invalid."""
    proportions = {}
    for level, name in PROPORTIONS_FILES.items():
        if (path := dataset_directory / name).exists():
            with translate_read_errors(path):
                proportions[level] = {name: float(value) for name, value in dict(json.loads(path.read_bytes())).items()}
    return proportions


def read_stages(dataset: "Dataset") -> dict[int, StagesByLevel]:
    """Return the stages by `episode_index`, omitting episodes without any. Raises CorruptDatasetError if invalid."""
    is_v3, directory = dataset.version == "v3.0", dataset.directory
    stages_by_episode: dict[int, StagesByLevel] = {}
    for path in metadata.find_episode_files(directory) if is_v3 else [directory / layout.V21_EPISODES_FILE]:
        with translate_read_errors(path):
            if is_v3:
                table = metadata.read_parquet(path, include_stats=False)
                columns = [name for name in table.column_names if name.endswith(STAGE_COLUMNS)]
                rows = table.select(["episode_index", *columns]).to_pylist() if columns else []
            else:
                rows = list(metadata.iter_json_lines(path))
            stages_by_episode |= {int(row["episode_index"]): stages for row in rows if (stages := _parse_stages(row))}
    return stages_by_episode


def _parse_stages(row: Mapping[str, Any]) -> StagesByLevel:
    """Return the stages in one `row` of the episode metadata. Older datasets have the sparse ones without a prefix."""
    stages_by_level = {}
    for level in LEVELS:
        prefix = "" if level == "sparse" and f"sparse_{STAGE_COLUMNS[0]}" not in row else f"{level}_"
        names, first_rows, last_rows = (row.get(prefix + column) or () for column in STAGE_COLUMNS)
        if not len(names) == len(first_rows) == len(last_rows):
            raise ValueError(f"the {level} subtask lists of episode {row['episode_index']} have unequal lengths")
        if names:
            stages_by_level[level] = tuple(map(Stage, map(str, names), map(int, first_rows), map(int, last_rows)))
    return stages_by_level
