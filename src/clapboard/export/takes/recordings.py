"""Identifies the recordings that an export is given: which are copies of each other, and which the dataset has."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clapboard.common.progress import Progress
from clapboard.common.text import format_truncated_list
from clapboard.dataset.sidecar.model import RecordingInfo
from clapboard.episodes.corrections.file import Corrections
from clapboard.episodes.corrections.store import find_corrections_path, load_corrections, select_corrections
from clapboard.errors import ClapboardError
from clapboard.export.existing.takes import StoredTakes
from clapboard.export.plan import PlannedRecording, Span
from clapboard.export.settings import ExportSettings
from clapboard.recording.identity import Fingerprint, FingerprintIndex, compute_fingerprint
from clapboard.recording.reader import Recording, open_recording

# Recordings stay open up to this many messages in total. The others are opened again from the index cache.
MAX_OPEN_MESSAGE_COUNT = 150_000
MAX_LISTED_COPIES = 10


@dataclass(frozen=True)
class InputRecording:
    """One distinct recording of an export, represented by the most complete of its copies."""

    path: Path
    name: str
    content_id: str
    fingerprint: Fingerprint
    message_count: int
    # Of all copies, including `path`.
    copy_paths: tuple[Path, ...]
    corrections: Corrections
    # Its entries in the existing dataset, with the most recent one last.
    stored_entries: tuple[PlannedRecording, ...]
    # None if it was closed to save memory.
    opened: Recording | None

    @property
    def end_ns(self) -> int:
        """The receive time of the last message."""
        return self.fingerprint.end_ns

    @property
    def latest_entry(self) -> PlannedRecording | None:
        """The entry whose options a take gets by default, or None if the dataset lacks the recording."""
        return self.stored_entries[-1] if self.stored_entries else None

    def dump_identity(self) -> dict[str, Any]:
        """Return the fields of `RecordingInfo` that a rename, a repair or growth changes."""
        fingerprint = self.fingerprint.model_dump(mode="json")
        return {"name": self.name, "content_id": self.content_id, "end_ns": self.end_ns, "fingerprint": fingerprint}

    def is_shorter_than(self, info: RecordingInfo, span: Span | None = None) -> bool:
        """Return whether this copy lacks the start or the end of what `info` was exported from, or of `span` in it."""
        start_ns, end_ns = info.start_ns, self.end_ns if info.end_ns is None else info.end_ns
        if span:
            start_ns, end_ns = max(start_ns, span.start_ns), min(end_ns, span.end_ns)
        return self.fingerprint.start_ns > start_ns or self.end_ns < end_ns

    def has_grown_since(self, info: RecordingInfo) -> bool:
        """Return whether the recording has messages after those that `info` was exported from."""
        return self.content_id != info.content_id if info.end_ns is None else self.end_ns > info.end_ns


def identify_recordings(
    paths: Sequence[Path], settings: ExportSettings, stored: StoredTakes | None, progress: Progress
) -> tuple[list[InputRecording], list[str]]:
    """Return the distinct recordings at `paths`, in the order of their first copies, and warnings."""
    input_recordings = []
    total_message_count = 0
    for index, path in enumerate(paths):
        progress("Identifying recordings", index, len(paths))
        recording = open_recording(path, settings.message_directories)
        fingerprint, message_count = compute_fingerprint(recording), sum(map(len, recording.topics.values()))
        total_message_count += message_count
        copy = InputRecording(
            path=recording.path,
            name=recording.name,
            content_id=recording.content_id,
            fingerprint=fingerprint,
            message_count=message_count,
            copy_paths=(recording.path,),
            corrections=load_corrections(recording),
            stored_entries=stored.find_entries(recording, fingerprint) if stored else (),
            opened=recording if index == 0 or total_message_count <= MAX_OPEN_MESSAGE_COUNT else None,
        )
        input_recordings.append(copy)

    warnings: list[str] = []
    groups = _group_copies(input_recordings)
    recordings = [_restore_lost_corrections(_merge_copies(group, settings), settings, warnings) for group in groups]
    for input_recording in recordings:
        _require_current_corrections(input_recording, settings)
    copies = [
        f"{path} (of {input_recording.path})"
        for input_recording in recordings
        for path in input_recording.copy_paths
        if path != input_recording.path
    ]
    if copies:
        names = format_truncated_list(copies, MAX_LISTED_COPIES)
        warnings.append(f"Each take is exported once, so these copies add nothing: {names}.")
    return recordings, warnings


def restore_corrections(info: RecordingInfo) -> Corrections:
    """Return the corrections that had been applied to the takes of `info` when it was stored."""
    return Corrections.model_validate(info.corrections or {})


def has_same_corrected_rig(first: Corrections, second: Corrections) -> bool:
    """Return whether two corrections have the same rig and calibration, which both may lack."""
    return (first.rig, first.calibration) == (second.rig, second.calibration)


def _group_copies(recordings: Sequence[InputRecording]) -> list[list[InputRecording]]:
    """Return `recordings` in groups of copies. Both the groups and their members keep the given order."""
    groups: list[list[int]] = []
    groups_by_fingerprint: FingerprintIndex[list[int]] = FingerprintIndex()
    # Two parts of a recording match the whole but not each other, so the whole must come first.
    for index, recording in sorted(enumerate(recordings), key=lambda item: -item[1].message_count):
        if matches := groups_by_fingerprint.find_matches(recording.fingerprint):
            matches[0].append(index)
        else:
            groups.append([index])
            groups_by_fingerprint.add_fingerprint(recording.fingerprint, groups[-1])
    return [[recordings[index] for index in group] for group in sorted(map(sorted, groups))]


def _merge_copies(copies: Sequence[InputRecording], settings: ExportSettings) -> InputRecording:
    """Return the most complete of the `copies` of one recording, with their paths, corrections and stored entries."""
    if len(copies) == 1:
        return copies[0]
    opened = [copy.opened or open_recording(copy.path, settings.message_directories) for copy in copies]
    return replace(
        max(copies, key=lambda copy: (copy.end_ns, copy.message_count)),
        copy_paths=tuple(copy.path for copy in copies),
        corrections=select_corrections(opened),
        stored_entries=tuple(dict.fromkeys(entry for copy in copies for entry in copy.stored_entries)),
    )


def _load_original_corrections(entry: PlannedRecording, settings: ExportSettings) -> tuple[Corrections, Path | None]:
    """Return the corrections of the copy that `entry` was exported from and their file, if that copy is still there."""
    with suppress(ClapboardError, OSError):
        original = open_recording(entry.path, settings.message_directories) if entry.path else None
        if original and original.start_ns == entry.info.start_ns:
            return load_corrections(original), find_corrections_path(original)
    return Corrections(), None


def _require_current_corrections(recording: InputRecording, settings: ExportSettings) -> None:
    """Raise ClapboardError if `recording` is a copy whose corrections predate those that the dataset has applied."""
    entry = recording.latest_entry
    if settings.reapply or not entry or not entry.info.corrections:
        return
    stored_corrections = restore_corrections(entry.info)
    if recording.corrections == stored_corrections:
        return
    original_corrections, newer_path = _load_original_corrections(entry, settings)
    if original_corrections != stored_corrections:
        return
    path = find_corrections_path(recording.opened or open_recording(recording.path, settings.message_directories))
    if path and newer_path and path.stat().st_mtime_ns < newer_path.stat().st_mtime_ns:
        raise ClapboardError(
            f"{path} is older than {newer_path}, which the dataset has applied, and would undo its corrections.",
            "Replace it with the newer file, or apply it anyway with --reapply.",
        )


def _restore_lost_corrections(
    recording: InputRecording, settings: ExportSettings, warnings: list[str]
) -> InputRecording:
    """Give `recording` the corrections that the dataset stores if it has no file, since a lost file is not an edit."""
    if not settings.segmentation.corrections:
        return replace(recording, corrections=Corrections())
    entry = recording.latest_entry
    if settings.reapply or not entry or recording.corrections != Corrections():
        return recording
    # Release 0.1.0 stored none, and its file is not copied along with a bag directory.
    corrections = (
        restore_corrections(entry.info)
        if entry.settings or entry.info.corrections
        else _load_original_corrections(entry, settings)[0]
    )
    if corrections == Corrections():
        return recording
    if find_corrections_path(recording.opened or open_recording(recording.path, settings.message_directories)):
        return recording
    warnings.append(
        f"{recording.path} no longer has a corrections file, so those that it was exported with apply. "
        "--reapply drops them."
    )
    return replace(recording, corrections=corrections)
