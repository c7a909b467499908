"""Annotations: takes and their subtasks, in lead camera frames or in seconds."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from clapboard.episodes.annotations.file_reader import RowLocation
from clapboard.episodes.take import Outcome

BAG_SUFFIXES = (".mcap", ".bag", ".db3")


@dataclass(frozen=True)
class Boundary:
    """The start or end of an annotation: a frame index of the lead camera, or seconds from the first message."""

    value: float
    in_frames: bool

    def __str__(self) -> str:
        return f"frame {self.value:.0f}" if self.in_frames else f"{self.value:g} s"


@dataclass(frozen=True)
class AnnotatedSubtask:
    """One subtask of an annotation."""

    name: str
    start: Boundary
    # None if it lasts until the next subtask, or the take's end.
    end: Boundary | None


@dataclass(frozen=True)
class Annotation:
    """One validated take of an annotation file."""

    location: RowLocation
    # None applies to any recording.
    recording: str | None
    start: Boundary
    end: Boundary
    task: str | None
    outcome: Outcome
    # Whether the boundaries are exempt from trimming, pre-roll and post-roll.
    is_exact: bool
    meta: dict[str, str]
    subtasks: tuple[AnnotatedSubtask, ...] = ()

    def applies_to(self, recording_path: Path) -> bool:
        """Return whether `recording` is None, or equals the last components of the path, with or without its suffix."""
        if self.recording is None:
            return True
        name_parts = [part for part in PurePosixPath(self.recording.replace("\\", "/")).parts if part != ".."]
        path = recording_path.absolute()
        candidates = [path, path.with_suffix("")] if path.suffix in BAG_SUFFIXES else [path]
        return any(list(candidate.parts[-len(name_parts) :]) == name_parts for candidate in candidates)
