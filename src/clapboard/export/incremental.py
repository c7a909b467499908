"""Incremental export (`record --export`): keeps a dataset up to date with a recording that is still being written."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from clapboard.common.arrays import NS_PER_S
from clapboard.common.files.lock import lock_path
from clapboard.common.files.operations import remove_path
from clapboard.dataset.sidecar.model import ExcludedTake
from clapboard.episodes.evaluation import ExclusionCode, ExclusionReason
from clapboard.errors import ClapboardError, NothingToExportError
from clapboard.export.conventions import list_convention_differences
from clapboard.export.existing.dataset import load_existing_dataset
from clapboard.export.intervention_column import INTERVENTION, has_intervention_column
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from clapboard.recording.embedded_rig import resolve_rig
from clapboard.recording.reader import open_recording
from clapboard.rig.model import Rig

# The last images of a take are received up to this long after its stop mark.
MAX_IMAGE_DELAY_S = 0.3
LOWEST_PRIORITY_NICENESS = 19


def require_appendable_dataset(dataset_directory: Path, recording_directory: Path, rig: Rig) -> None:
    """Raise ClapboardError if takes recorded with `rig` could not be appended to `dataset_directory`.

    Call this before recording starts, when `recording_directory` does not exist yet.
    """
    if recording_directory.resolve().is_relative_to(dataset_directory.resolve()):
        raise ClapboardError(
            f"The recording would be inside the dataset {dataset_directory}.", "Give --export a separate directory."
        )
    existing = load_existing_dataset(dataset_directory, [recording_directory])
    if existing is None:
        return
    spec = existing.open_for_append().spec
    feature_keys = spec.columns.keys() - ({INTERVENTION} if has_intervention_column(spec) else set())
    mismatched_columns = (rig.features.keys() - rig.cameras.keys()) ^ feature_keys
    # An extra camera in the rig is allowed: it may be a depth camera, which only its images would reveal.
    missing_cameras = spec.cameras.keys() - rig.cameras.keys()
    differences = sorted(mismatched_columns | missing_cameras)
    differences += [name for name in ("fps", "robot_type") if getattr(rig, name) != getattr(spec, name)]
    if differences:
        raise ClapboardError(
            f"The rig and {dataset_directory} differ in {', '.join(differences)}.", "Give --export a new directory."
        )
    rig_json = rig.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    all_differences = [list_convention_differences(rig_json, stored, spec) for stored in existing.sidecar.rigs]
    if all(all_differences) and all_differences:
        raise ClapboardError(
            f"The rig (here) and {dataset_directory} (there) give a column different meanings: "
            f"{'; '.join(all_differences[0].values())}.",
            "Give --export a new directory.",
        )


def set_idle_priority() -> None:
    """Give the calling thread, and the threads and processes that it starts, the lowest CPU and disk priority."""
    os.nice(LOWEST_PRIORITY_NICENESS)
    if sys.platform == "linux":
        with suppress(OSError, psutil.Error):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)


def is_take_on_disk(recording_directory: Path, mark_receive_ns: int) -> bool:
    """Return whether the recording has every message of a take whose last mark was received at `mark_receive_ns`."""
    try:
        recording = open_recording(recording_directory)
    except ClapboardError:
        return False
    post_roll_s = resolve_rig(recording).rig.episodes.post_roll_s
    return recording.end_ns >= mark_receive_ns + (post_roll_s + MAX_IMAGE_DELAY_S) * NS_PER_S


def update_dataset(recording_directory: Path, dataset_directory: Path) -> str:
    """Append the recording's accepted takes to the dataset, and remove its discarded ones. Return a log message.

    Raises NothingToExportError if no episode is left, after deleting a dataset that held only this recording's.
    """
    # The latency of a first take rests on little motion, so the session's episodes follow the growing measurement.
    settings = ExportSettings(dataset_directory, append=True, remeasure_latency=True)
    try:
        sidecar = export_dataset([recording_directory], settings).sidecar
    except NothingToExportError as error:
        if _remove_obsolete_dataset(recording_directory, dataset_directory):
            raise
        raise NothingToExportError(
            f"{error}\n{dataset_directory} also has edits or other recordings, so it keeps its episodes."
        ) from None
    message = f"{dataset_directory} is ready, with {len(sidecar.episodes)} episode(s)."
    unexpected_exclusions = [
        entry
        for entry in sidecar.excluded_takes
        if sidecar.recordings[entry.recording_index].name == recording_directory.name and _is_unexpected(entry)
    ]
    if unexpected_exclusions:
        latest = unexpected_exclusions[-1]
        message += f" {len(unexpected_exclusions)} excluded, most recently take {latest.take_number}: {latest.reason}."
    return message


def _is_unexpected(entry: ExcludedTake) -> bool:
    """Return whether the operator cannot know of this exclusion, as with a gap but not with a discard."""
    return entry.code is not None and not ExclusionReason(ExclusionCode(entry.code), entry.reason).is_outcome


def _remove_obsolete_dataset(recording_directory: Path, dataset_directory: Path) -> bool:
    """Delete the dataset if it is unedited and has only this recording's episodes. Return whether none remains."""
    if not dataset_directory.exists():
        return True
    # Another station may be appending to it.
    with lock_path(dataset_directory):
        existing = load_existing_dataset(dataset_directory, [recording_directory])
        if existing is None:
            return True
        sidecar, start_ns = existing.sidecar, open_recording(recording_directory).start_ns
        source_start_times_ns = {sidecar.recordings[episode.recording_index].start_ns for episode in sidecar.episodes}
        if existing.edits or source_start_times_ns - {start_ns}:
            return False
        remove_path(dataset_directory.resolve())
    return True
