"""The take and the outcome of each episode, for which LeRobot's format has no field.

An export stores them in its sidecar. An import has no recordings to describe, and writes only TAKE_LABELS_FILE.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from clapboard.dataset.errors import translate_read_errors
from clapboard.dataset.model import Episode
from clapboard.errors import require_known_version

TAKE_LABELS_FILE = "meta/clapboard/takes.json"
TAKE_LABELS_FORMAT_VERSION = 1


class TakeLabels(NamedTuple):
    """The labels of one episode. `length` is its row count, which shows whether another tool has changed it."""

    length: int
    success: bool = True
    take_id: str | None = None


def write_take_labels(dataset_directory: Path, episodes: Iterable[Episode]) -> None:
    """Write TAKE_LABELS_FILE for `episodes`, which are all the episodes of the dataset, in order."""
    entries = [TakeLabels(episode.length, bool(episode.success), episode.take_id)._asdict() for episode in episodes]
    path = dataset_directory / TAKE_LABELS_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format_version": TAKE_LABELS_FORMAT_VERSION, "episodes": entries}), encoding="utf-8")


def read_take_labels(dataset_directory: Path) -> list[TakeLabels]:
    """Return the labels of each episode that Clapboard wrote to `dataset_directory`, or [] if another tool wrote it."""
    path = dataset_directory / TAKE_LABELS_FILE
    if path.exists():
        with translate_read_errors(path):
            content = json.loads(path.read_bytes())
            require_known_version(content["format_version"], TAKE_LABELS_FORMAT_VERSION, str(path))
            return [TakeLabels(entry["length"], entry["success"], entry["take_id"]) for entry in content["episodes"]]
    # Imported on demand, because pydantic is slow to load.
    from clapboard.dataset.sidecar.model import read_episode_sources

    return [
        TakeLabels(record.length, record.success, record.format_take_id(source))
        for source, record in read_episode_sources(dataset_directory)
    ]
