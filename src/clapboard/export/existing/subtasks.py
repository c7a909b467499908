"""Detects subtask labels that another tool has written to an exported dataset, which `--append` would overwrite."""

from collections.abc import Sequence

from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.lerobot.sarm import convert_to_stages, read_stages
from clapboard.dataset.lerobot.text_columns import TextSchema, read_text_columns
from clapboard.dataset.model import Episode
from clapboard.dataset.sidecar.model import EpisodeRecord


def has_foreign_labels(dataset: Dataset, records: Sequence[EpisodeRecord]) -> bool:
    """Return whether `dataset` has language annotations or SARM stages other than the subtasks in `records`."""
    schema, stages_by_episode = TextSchema.from_info(dataset.info), read_stages(dataset)
    for index, record in enumerate(records):
        episode = Episode(record.task, record.length, {}, {}, subtasks=tuple(record.subtasks))
        expected_stages = convert_to_stages(episode.subtasks, record.length)
        if stages_by_episode and stages_by_episode.get(index, {}) != expected_stages:
            return True
        if read_text_columns(dataset, index) != schema.complete_columns(episode, dataset.spec.fps):
            return True
    return False
