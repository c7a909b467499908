"""Places the subtasks of a take on the rows of its episodes, and decides how a dataset stores them."""

from collections.abc import Sequence

import numpy as np

from clapboard.common.arrays import Ints
from clapboard.dataset.lerobot.text_columns import NO_TEXT, SUBTASK_SCHEMA, TextSchema
from clapboard.episodes.subtasks.model import Subtask, clip_subtasks, merge_repeated_subtasks
from clapboard.export.plan import ExportPlan

# A subtask that was set at a row's time can be this much later after a conversion to seconds or to another clock.
ROW_TOLERANCE_NS = 1000


def compute_row_subtasks(subtasks: Sequence[Subtask], row_ns: Ints) -> list[tuple[int, str]]:
    """Return (first row, name) of the `subtasks` that apply to the row times `row_ns`, as in `Episode.subtasks`.

    A subtask starts at the first row whose time is not before its start.
    """
    first_rows = np.searchsorted(row_ns, [subtask.start_ns - ROW_TOLERANCE_NS for subtask in subtasks]).tolist()
    changes = [Subtask(row, subtask.name) for row, subtask in zip(first_rows, subtasks, strict=True)]
    return [(row, name) for row, name in merge_repeated_subtasks(clip_subtasks(changes, 0, len(row_ns)))]


def select_text_schema(plan: ExportPlan, output_format: str) -> TextSchema:
    """Return the language features to write: those of the `--like` dataset, or else one for subtasks if needed."""
    if output_format != "lerobot":
        return NO_TEXT
    if entries := plan.selection.spec.entries:
        return TextSchema.from_info({"features": entries})
    return SUBTASK_SCHEMA if plan.has_subtasks else NO_TEXT


def list_subtask_warnings(plan: ExportPlan, output_format: str) -> list[str]:
    """Return warnings about subtasks that the dataset omits, and about episodes that lack them."""
    episodes = plan.episodes
    unlabeled_count = sum(not episode.info.subtasks for episode in episodes)
    if unlabeled_count == len(episodes):
        return []
    if not plan.has_subtasks:
        return ["Subtasks are excluded, because the --like dataset has none."]
    warnings = []
    if unlabeled_count:
        warnings.append(
            f"{unlabeled_count} of {len(episodes)} episodes have no subtasks. Add them in `clapboard review`."
        )
    if output_format in ("lerobot-v2.1", "openpi"):
        warnings.append(
            "LeRobot v2.1 has no language column, so subtasks are stored in meta/episodes.jsonl, which trainers do "
            "not read. `clapboard import` converts the dataset to v3.0 with them."
        )
    return warnings
