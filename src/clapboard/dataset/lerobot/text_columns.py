"""Reads and builds the columns of a LeRobot dataset that hold text: its language annotations and string features."""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from clapboard.dataset.arrow import build_scalar_array
from clapboard.dataset.errors import translate_read_errors
from clapboard.dataset.model import Episode

if TYPE_CHECKING:
    from clapboard.dataset.lerobot.reader import Dataset

LANGUAGE_DTYPE, STRING_DTYPE = "language", "string"
# The language column whose entries have a `timestamp`. Those of `language_events` belong to their row.
PERSISTENT_COLUMN = "language_persistent"
SUBTASK_STYLE = "subtask"


class TextSchema(NamedTuple):
    """The text features of a dataset and the tools that its annotations may call, as info.json has them."""

    features: dict[str, dict[str, Any]]
    tools: list[Any]

    @staticmethod
    def from_info(info: dict[str, Any]) -> "TextSchema":
        """Return the language features and the features with one string per row in `info`, the content of info.json."""
        features = {
            key: entry
            for key, entry in info["features"].items()
            if entry["dtype"] == LANGUAGE_DTYPE or (entry["dtype"] == STRING_DTYPE and entry.get("shape") == [1])
        }
        return TextSchema(features, tools if isinstance(tools := info.get("tools"), list) else [])

    def merge(self, other: "TextSchema") -> "TextSchema":
        """Return the union with `other`."""
        new_tools = [tool for tool in other.tools if tool not in self.tools]
        return TextSchema(other.features | self.features, self.tools + new_tools)

    def complete_columns(self, episode: Episode, fps: float) -> dict[str, pa.Array]:
        """Return the column of each feature for `episode`: its own, or else its subtasks, or else empty rows."""
        default_rows = {PERSISTENT_COLUMN: _build_subtask_annotations(episode, fps)}
        return {
            key: episode.text_columns.get(key)
            or repeat_first_row(_build_text_array(key, entry, [default_rows.get(key)]), episode.length)
            for key, entry in self.features.items()
        }


NO_TEXT = TextSchema({}, [])
SUBTASK_SCHEMA = TextSchema({PERSISTENT_COLUMN: {"dtype": LANGUAGE_DTYPE, "shape": [1], "names": None}}, [])


def repeat_first_row(column: pa.Array, row_count: int) -> pa.Array:
    """Return a column of `row_count` rows that all equal the first of `column`."""
    return column.take(build_scalar_array(np.zeros(row_count, np.int64)))


def _build_subtask_annotations(episode: Episode, fps: float) -> list[dict[str, Any]]:
    """Return the persistent annotations for the subtasks of `episode`, each with the `timestamp` of its first row.

    In LeRobot a subtask ends only when another starts, so unlabeled rows after a subtask get the task as theirs.
    """
    return [
        {"role": "assistant", "content": name or episode.task, "style": SUBTASK_STYLE, "timestamp": row / fps}
        for row, name in episode.subtasks
        if name or row
    ]


def read_text_columns(dataset: "Dataset", episode: int) -> dict[str, pa.Array]:
    """Return the episode's text columns with the types that LeRobot declares, whatever types its file has."""
    features = TextSchema.from_info(dataset.info).features
    if not features:
        return {}
    data_file = dataset.get_data_file(episode)
    keys = [key for key in features if key in data_file.schema.names]
    with translate_read_errors(data_file.path):
        table = data_file.read_episode_rows(dataset.entries[episode].index, keys)
        return {key: _build_text_array(key, features[key], table[key].to_pylist()) for key in keys}


def _build_text_array(key: str, entry: dict[str, Any], rows: list[Any]) -> pa.Array:
    """Return `rows` as strings or as lists of language annotations, according to the info.json `entry` of `key`."""
    if entry["dtype"] == STRING_DTYPE:
        return pa.array([(row[0] if isinstance(row, list) and row else row) or "" for row in rows], pa.string())
    fields = [
        ("role", pa.string()),
        ("content", pa.string()),
        ("style", pa.string()),
        *([("timestamp", pa.float32())] if key == PERSISTENT_COLUMN else []),
        ("camera", pa.string()),
        ("tool_calls", pa.list_(pa.string())),
    ]
    annotations = [[_serialize_tool_calls(annotation) for annotation in row or ()] for row in rows]
    return pa.array(annotations, pa.list_(pa.struct(fields)))


def _serialize_tool_calls(annotation: dict[str, Any]) -> dict[str, Any]:
    """Return `annotation` with each tool call as JSON text. `lerobot-annotate` stores them as structs."""
    if not (calls := annotation.get("tool_calls")):
        return annotation
    return annotation | {"tool_calls": [call if isinstance(call, str) else json.dumps(call) for call in calls]}
