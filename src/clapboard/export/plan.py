"""The plan of an export: which takes become episodes, and which source frames their videos show.

A plan is immutable, and each planning step returns a new one. It holds no row values and no pixels.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash

from clapboard.common.arrays import NS_PER_MS, Floats
from clapboard.common.files.user_files import Document, validate_document
from clapboard.dataset.lerobot.text_columns import PERSISTENT_COLUMN
from clapboard.dataset.sidecar.model import EpisodeInfo, EpisodeSettings, ExclusionInfo, RecordingInfo, SplitSettings
from clapboard.episodes.evaluation import ExclusionCode, TakeSpan
from clapboard.episodes.take import Take
from clapboard.export.column_selection import ColumnSelection
from clapboard.images.clip import Clip
from clapboard.rig.calibration import Calibration, Latency
from clapboard.rig.loader import RigFile
from clapboard.rig.model import Rig
from clapboard.rig.timing import Timing
from clapboard.timeline.rows import Rows

if TYPE_CHECKING:
    from clapboard.export.sources import Alignment

# Boundaries that are this close are equal. They may have been stored in seconds, or mapped between clocks.
BOUNDARY_TOLERANCE_NS = NS_PER_MS
# These keys of a rig are not stored with an episode. They describe the station, or like `timing` the whole dataset.
STATION_RIG_KEYS = {"timing", "devices", "calibration", "record", "recorder", "console", "policy", "lerobot_python"}


class Aspect(str, Enum):
    """A respect in which two versions of a take differ."""

    TASK = "task"
    OUTCOME = "outcome"
    METADATA = "metadata"
    SUBTASKS = "subtasks"
    BOUNDARIES = "boundaries"
    # The same interval has other values or images, as with another rig or latency.
    ROWS = "rows"
    SPLIT = "split"
    # The video in the dataset was corrupt.
    VIDEO = "video"
    # One version is excluded, or is not a take at all.
    SELECTION = "selection"


class Span(NamedTuple):
    """The interval of a take on the recorder's clock, with both ends included. It identifies the take."""

    start_ns: int
    end_ns: int

    def overlaps(self, other: "Span") -> bool:
        """Return whether the two spans have any instant in common."""
        return self.start_ns <= other.end_ns and other.start_ns <= self.end_ns

    def is_same_take(self, other: "Span") -> bool:
        """Return whether the two spans have at least half of the shorter one in common."""
        overlap_ns = min(self.end_ns, other.end_ns) - max(self.start_ns, other.start_ns)
        return 2 * overlap_ns >= min(self.end_ns - self.start_ns, other.end_ns - other.start_ns)

    def subtract_spans(self, others: Iterable["Span"]) -> "Span | None":
        """Return the span shortened until it overlaps none of `others`, or None if one of those is the same take."""
        start_ns, end_ns = self
        for other in filter(self.overlaps, others):
            if self.is_same_take(other):
                return None
            if other.start_ns < self.start_ns:
                start_ns = max(start_ns, other.end_ns + 1)
            else:
                end_ns = min(end_ns, other.start_ns - 1)
        return Span(start_ns, end_ns)


@dataclass(frozen=True, eq=False)
class NewEpisode:
    """An episode to create from a recording. Its rows are resampled when it is written, to keep memory constant."""

    info: EpisodeInfo
    take: Take
    # The part of `take` that the episode covers.
    span: TakeSpan
    # By camera key.
    clips: dict[str, Clip]
    # The (capture_ns, reward) pairs inside `span`, or None if the take has no rewards at all.
    rewards: tuple[tuple[int, float], ...] | None
    alignment: "Alignment"
    selection: ColumnSelection
    # By feature, the largest absolute value of each exported column. It is empty without a reference dataset.
    magnitudes: dict[str, Floats]


@dataclass(frozen=True)
class ExistingEpisode:
    """An episode whose rows and video are copied from the existing dataset."""

    info: EpisodeInfo
    # Its index in the existing dataset.
    existing_index: int
    # Whether one of its video files there is missing, truncated or corrupt, so that it must not be copied.
    is_corrupt: bool = False


PlannedEpisode = NewEpisode | ExistingEpisode


@dataclass(frozen=True, eq=False)
class PlannedRecording:
    """A recording together with one set of settings. A recording has several if its takes were exported differently."""

    info: RecordingInfo
    # The rig's exported features, as the sidecar stores them.
    rig_json: dict[str, Any]
    # None if release 0.1.0 exported it.
    settings: EpisodeSettings | None
    # None if the existing dataset does not say where the recording was.
    path: Path | None

    def restore_rig(self) -> RigFile:
        """Return the stored rig and calibration. For release 0.1.0, the applied latencies are the calibration."""
        rig_json, latencies = (
            (self.settings.rig, self.settings.calibration) if self.settings else (self.rig_json, self.info.latency)
        )
        rig = validate_document(Rig, Document(rig_json, None), f"The stored rig of {self.info.name}")
        return RigFile(rig, "", None, Calibration(latency=latencies), None)

    def has_rig(self, rig_json: Mapping[str, Any]) -> bool:
        """Return whether `rig_json` is this entry's rig, apart from the sections that have no effect on an episode."""
        keys = (rig_json.keys() | self.rig_json.keys()) - STATION_RIG_KEYS
        return all(rig_json.get(key) == self.rig_json.get(key) for key in keys)

    def has_latencies(self, latencies: Mapping[str, Latency]) -> bool:
        """Return whether this entry applies the same milliseconds as `latencies` to each camera that both have."""
        stored = self.info.latency
        return all(
            (latencies[key].latency_ms, latencies[key].changes) == (stored[key].latency_ms, stored[key].changes)
            for key in stored.keys() & latencies.keys()
        )


@dataclass(frozen=True, eq=False)
class PlannedTake:
    """One take, with its episodes and its excluded spans. A take that gaps split can have several of each."""

    recording: PlannedRecording
    # None for a take of release 0.1.0 whose recording is not given.
    stored_span: Span | None
    episodes: tuple[PlannedEpisode, ...]
    exclusions: tuple[ExclusionInfo, ...]
    # The take of the existing dataset that this one continues.
    previous: "PlannedTake | None" = None
    # Its side of the split in the existing dataset, or None if that has none of its rows.
    inherited_held_out: bool | None = None
    # The index of the first episode of the existing dataset that it shares rows with.
    existing_index: int | None = None
    # What the current options would change in it. It is retained nevertheless.
    conflicts: tuple[Aspect, ...] = ()

    @property
    def span(self) -> Span:
        """The take's span, which every take of a given recording has."""
        assert self.stored_span is not None
        return self.stored_span

    @property
    def task(self) -> str | None:
        """The task of the take, whether it has episodes or is excluded."""
        return self.episodes[0].info.task if self.episodes else self.exclusions[0].task

    @property
    def pause_count(self) -> int:
        """The number of pauses that are cut out of the take."""
        return sum(exclusion.code == ExclusionCode.PAUSE for exclusion in self.exclusions)

    def has_exclusion(self, codes: Collection[ExclusionCode]) -> bool:
        """Return whether all or part of the take is excluded with one of `codes`."""
        return any(exclusion.code == code for exclusion in self.exclusions for code in codes)

    def inherit_position_and_split(
        self, originals: Sequence["PlannedTake"], previous: "PlannedTake | None"
    ) -> "PlannedTake":
        """Return the take with the position and the side of the split of the stored takes `originals`."""
        if not originals or not self.episodes:
            return self
        first_episodes = [original.episodes[0] for original in originals]
        return replace(
            self,
            previous=previous,
            # Rows that were trained on never become validation data.
            inherited_held_out=all(episode.info.held_out for episode in first_episodes),
            existing_index=min(
                episode.existing_index for episode in first_episodes if isinstance(episode, ExistingEpisode)
            ),
        )

    def relabel_episodes(self, task: str, meta: dict[str, str]) -> "PlannedTake":
        """Return the take with the same rows, and with `task` and `meta` on each episode."""
        labels = {"task": task, "meta": meta}
        episodes = (replace(episode, info=episode.info.model_copy(update=labels)) for episode in self.episodes)
        return replace(self, episodes=tuple(episodes))

    def has_same_boundaries(self, other: "PlannedTake") -> bool:
        """Return whether the two takes have the same span, and as many episodes and cut pauses."""
        if (len(self.episodes), self.pause_count) != (len(other.episodes), other.pause_count):
            return False
        if self.stored_span == other.stored_span:
            return True
        return all(abs(a - b) <= BOUNDARY_TOLERANCE_NS for a, b in zip(self.span, other.span, strict=True))


@dataclass(frozen=True)
class ExportPlan:
    """The contents of the dataset to write."""

    selection: ColumnSelection
    # In dataset order.
    takes: tuple[PlannedTake, ...]
    # The recordings that have no take at all.
    empty_recordings: tuple[PlannedRecording, ...]
    # The takes whose episodes the existing dataset has, and this one lacks.
    removed_takes: tuple[PlannedTake, ...]
    warnings: tuple[str, ...]
    timing: Timing
    split: SplitSettings | None = None

    @property
    def episodes(self) -> list[PlannedEpisode]:
        """All episodes, in dataset order."""
        return [episode for take in self.takes for episode in take.episodes]

    @property
    def has_subtasks(self) -> bool:
        """Whether the dataset gets subtasks: an episode has some, and so does the `--like` dataset if there is one."""
        entries = self.selection.spec.entries
        return (not entries or PERSISTENT_COLUMN in entries) and any(episode.info.subtasks for episode in self.episodes)

    def assign_split(self, held_out_flags: Iterable[bool]) -> "ExportPlan":
        """Return a copy of the plan in which each episode, in dataset order, has its flag from `held_out_flags`."""
        flags = iter(held_out_flags)

        def assign_flag(episode: PlannedEpisode) -> PlannedEpisode:
            return replace(episode, info=episode.info.model_copy(update={"held_out": next(flags)}))

        takes = (replace(take, episodes=tuple(map(assign_flag, take.episodes))) for take in self.takes)
        return replace(self, takes=tuple(takes))


def compute_episode_digest(rows: Rows, clips: Mapping[str, Clip]) -> str:
    """Return a digest of an episode's source frames and numeric values. The content version depends on it."""
    digest = xxhash.xxh3_64("".join(clip.compute_digest() for clip in clips.values()).encode())
    for values in rows.values.values():
        digest.update(np.ascontiguousarray(values).tobytes())
    return digest.hexdigest()
