"""Checks a dataset's subtask labels: SARM's stages in the metadata, and the language column in the tables."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from clapboard.dataset.errors import CorruptDatasetError, translate_read_errors
from clapboard.dataset.lerobot.metadata import EpisodeEntry
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.lerobot.sarm import LEVELS, PROPORTIONS_FILES, read_proportions, read_stages
from clapboard.dataset.lerobot.text_columns import PERSISTENT_COLUMN, SUBTASK_STYLE, repeat_first_row
from clapboard.dataset.model import Stage
from clapboard.quality.checks.findings import Finding, assign_episode, format_list

# LeRobot's annotator gives times in integer seconds, so its last stage may end this long after the episode.
END_TOLERANCE_S = 1.0


def check_stages(dataset: Dataset) -> list[Finding]:
    """Return the findings about SARM's stages and their proportions."""
    try:
        stages_by_episode, proportions_by_level = read_stages(dataset), read_proportions(dataset.directory)
    except CorruptDatasetError as error:
        return [Finding("subtask_stages", "error", error.cause)]
    findings = []
    for level in LEVELS:
        proportions, path = proportions_by_level.get(level), PROPORTIONS_FILES[level]
        has_stages = any(level in stages for stages in stages_by_episode.values())
        if proportions is None and has_stages:
            findings.append(
                Finding("subtask_stages", "warning", f"Episodes have {level} stages, and {path} is missing.")
            )
        elif len(proportions or ()) > 1 and not has_stages:
            findings.append(Finding("subtask_stages", "warning", f"No episode has the stages that {path} lists."))
        if proportions and not all(0 <= value < math.inf for value in proportions.values()):
            findings.append(Finding("subtask_stages", "error", f"{path} has a negative or non-finite proportion."))
    for entry in dataset.entries if stages_by_episode else ():
        stages_by_level = stages_by_episode.get(entry.index, {})
        # An export has the same stages at both levels, which would give each finding twice.
        episode_findings = dict.fromkeys(
            finding
            for level, stages in stages_by_level.items()
            for finding in _check_episode_stages(entry, stages, proportions_by_level.get(level), dataset.spec.fps)
        )
        if not stages_by_level:
            episode_findings[Finding("missing_subtasks", "warning", "It has no subtasks, and other episodes do.")] = (
                None
            )
        findings += assign_episode(entry.index, episode_findings)
    return findings


def _check_episode_stages(
    entry: EpisodeEntry, stages: Sequence[Stage], proportions: Mapping[str, float] | None, fps: float
) -> Iterator[Finding]:
    """Check that the `stages` of one level lie in the episode, in order, and have `proportions`."""
    for stage in stages:
        if not 0 <= stage.first_row <= stage.last_row < entry.length + END_TOLERANCE_S * fps:
            message = f"'{stage.name}' has the rows {stage.first_row} to {stage.last_row}, of {entry.length}."
            yield Finding("subtask_stages", "error", message)
    for previous, stage in pairwise(stages):
        if stage.first_row < previous.last_row:
            message = f"'{stage.name}' starts before '{previous.name}' ends."
            yield Finding("subtask_stages", "error", message, time_s=stage.first_row / fps)
    if proportions and (
        unknown_names := dict.fromkeys(stage.name for stage in stages if stage.name not in proportions)
    ):
        message = f"The proportions lack {format_list(unknown_names)}, which SARM then reads as the first stage."
        yield Finding("subtask_stages", "error", message)


def check_subtask_column(dataset: Dataset, index: int) -> Iterator[Finding]:
    """Check the subtasks in the persistent language column of episode `index`, if its table has that column."""
    entry, data_file = dataset.entries[index], dataset.get_data_file(index)
    if PERSISTENT_COLUMN not in data_file.schema.names:
        return
    try:
        with translate_read_errors(data_file.path):
            column = data_file.read_episode_rows(entry.index, [PERSISTENT_COLUMN])[0].combine_chunks()
            is_constant = column.equals(repeat_first_row(column, len(column)))
            annotations = [item for item in column[0].as_py() or () if item["style"] == SUBTASK_STYLE]
            subtasks = [(float(item["timestamp"]), str(item["content"] or "").strip()) for item in annotations]
    except CorruptDatasetError as error:
        yield Finding("subtask_column", "error", error.cause, PERSISTENT_COLUMN)
        return
    if not is_constant:
        yield Finding("subtask_column", "error", f"{PERSISTENT_COLUMN} is not equal in all rows.", PERSISTENT_COLUMN)
    for time_s, count in Counter(time_s for time_s, _ in subtasks).items():
        if count > 1:
            message = f"{count} subtasks start at one time, so LeRobot cannot select one."
            yield Finding("subtask_column", "error", message, PERSISTENT_COLUMN, time_s)
    for time_s, name in subtasks:
        if not 0 <= time_s < len(column) / dataset.spec.fps:
            message = f"The subtask '{name}' starts at {time_s:g} s, outside the episode."
            yield Finding("subtask_column", "warning", message, PERSISTENT_COLUMN)
        elif not name:
            yield Finding("subtask_column", "warning", "A subtask has no text.", PERSISTENT_COLUMN, time_s)
