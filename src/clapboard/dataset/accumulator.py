"""The part of writing a dataset that is the same in every format: validation, counts and training statistics."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from clapboard.common.arrays import Floats, Ints
from clapboard.dataset.constant_columns import iter_constant_columns
from clapboard.dataset.model import DatasetSpec, Episode
from clapboard.dataset.statistics import FeatureStats, StatisticsAccumulator
from clapboard.dataset.validation import validate_episode_values


@dataclass(frozen=True)
class WriteResult:
    """A summary of the dataset that a writer wrote."""

    episode_count: int
    row_count: int
    # By feature, over the training episodes.
    stats: dict[str, FeatureStats]
    warnings: list[str]
    # By (episode index, camera): the source frames that failed to decode. Only writers that decode clips fill it.
    corrupt_frames: dict[tuple[int, str], frozenset[int]] = field(default_factory=dict)


class EpisodeAccumulator(AbstractContextManager["EpisodeAccumulator"]):
    """Validates the episodes that a writer receives, and builds its `WriteResult`.

    Training rows that exceed the memory limit are spilled to a temporary file in `spill_directory`.
    """

    def __init__(self, spec: DatasetSpec, spill_directory: Path) -> None:
        self.row_count = 0
        self._spec = spec
        self._training_statistics = StatisticsAccumulator(spill_directory)
        self._is_held_out: list[bool] = []
        self._corrupt_frames: dict[tuple[int, str], frozenset[int]] = {}

    def __exit__(self, *exception_info: object) -> None:
        self._training_statistics.close()

    @property
    def episode_count(self) -> int:
        """The number of episodes added so far, which is also the index of the next one."""
        return len(self._is_held_out)

    def add_episode(
        self, episode: Episode, extra_columns: Mapping[str, NDArray[Any]] | None = None
    ) -> dict[str, NDArray[Any]]:
        """Validate and count `episode`. Returns its values in the spec's order and dtypes, then `extra_columns`."""
        values = validate_episode_values(self._spec, episode, f"episode {self.episode_count}")
        values.update(extra_columns or {})
        self._is_held_out.append(episode.held_out)
        self.row_count += episode.length
        if not episode.held_out:
            self._training_statistics.add_rows(values, episode.length)
        return values

    def add_histogram(self, episode_index: int, camera: str, histogram: Ints, levels: Floats) -> None:
        """Add pixel counts of `camera` to the statistics, unless the episode is held out. Bin i means `levels[i]`."""
        if not self._is_held_out[episode_index]:
            self._training_statistics.add_histogram(camera, histogram, levels)

    def add_corrupt_frames(self, episode_index: int, camera: str, frame_indices: frozenset[int]) -> None:
        """Record source frames of `camera` that failed to decode."""
        if frame_indices:
            key = (episode_index, camera)
            self._corrupt_frames[key] = self._corrupt_frames.get(key, frozenset()) | frame_indices

    def build_result(self) -> WriteResult:
        """Compute the training statistics and return the summary. Raises if no training episode was added."""
        stats = self._training_statistics.compute_stats()
        warnings = [columns.format_message() for columns in iter_constant_columns(self._spec, stats)]
        return WriteResult(self.episode_count, self.row_count, stats, warnings, self._corrupt_frames)
