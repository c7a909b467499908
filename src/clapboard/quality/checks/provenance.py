"""Checks of what the sidecar of a Clapboard export says about its recordings."""

from collections.abc import Iterator

from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.sidecar.manifest import find_edits
from clapboard.dataset.sidecar.model import Sidecar, read_sidecar
from clapboard.errors import ClapboardError
from clapboard.quality.checks.findings import Finding, format_count, format_list

MAX_ADJUSTED_ROW_FRACTION = 0.02


def check_provenance(dataset: Dataset) -> tuple[list[Finding], Sidecar | None]:
    """Return the findings from the sidecar of `dataset`, and the sidecar if it still describes the episodes."""
    try:
        sidecar = read_sidecar(dataset.directory)
    except ClapboardError as error:
        return [Finding("edited", "warning", str(error))], None
    if sidecar is None:
        return [], None
    if [record.length for record in sidecar.episodes] != [entry.length for entry in dataset.entries]:
        return [Finding("edited", "warning", "The episodes are no longer those that were exported.")], None
    return list(_check_sidecar(dataset, sidecar)), sidecar


def _check_sidecar(dataset: Dataset, sidecar: Sidecar) -> Iterator[Finding]:
    """Report edits since the export, unknown latencies, episodes with many adjusted rows, and failed takes."""
    # A dataset downloaded from the Hub lacks this directory, which holds the manifest.
    has_manifest_directory = (dataset.directory / "meta/clapboard").is_dir()
    if has_manifest_directory and (changed_files := find_edits(dataset.directory).changed_files):
        yield Finding("edited", "info", f"Changed since the export: {format_list(changed_files)}.")
    for camera in dataset.spec.cameras:
        latencies = [recording.latency[camera] for recording in sidecar.recordings if camera in recording.latency]
        if unknown_count := sum(latency.source == "none" for latency in latencies):
            message = f"The latency of {camera} was assumed to be zero in {format_count(unknown_count, 'recording')}."
            yield Finding("latency_unknown", "info", message, camera)
    for entry, record in zip(dataset.entries, sidecar.episodes, strict=True):
        if record.adjusted_row_count > max(MAX_ADJUSTED_ROW_FRACTION * record.length, 1):
            message = f"{record.adjusted_row_count} of its {record.length} rows replace a lost or late frame."
            yield Finding("stand_in_pictures", "warning", message, episode=entry.index)
        if not record.success:
            yield Finding("failed_take", "info", "The operator marked it as failed.", episode=entry.index)
