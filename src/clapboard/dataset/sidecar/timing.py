"""Reads the timing of a dataset. An export has it in its sidecar, and an import in TIMING_FILE."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import median

from pydantic import TypeAdapter

from clapboard.dataset.errors import translate_read_errors
from clapboard.dataset.sidecar.model import RecordingInfo, Sidecar, read_sidecar
from clapboard.rig.timing import ImageTiming

TIMING_FILE = "meta/clapboard/timing.json"
# The directories of an openpi export, whose sidecar is in their parent.
SPLIT_DIRECTORY_NAMES = ("train", "val")


def read_image_timing(dataset_directory: Path) -> ImageTiming | None:
    """Return the timing of the dataset in `dataset_directory`, or None if it does not record one."""
    path = dataset_directory / TIMING_FILE
    if path.is_file():
        with translate_read_errors(path):
            return TypeAdapter(ImageTiming).validate_json(path.read_bytes())
    sidecar, resolved_directory = read_sidecar(dataset_directory), dataset_directory.resolve()
    if sidecar is None and resolved_directory.name in SPLIT_DIRECTORY_NAMES:
        parent_sidecar = read_sidecar(resolved_directory.parent)
        sidecar = parent_sidecar if parent_sidecar and parent_sidecar.format == "openpi" else None
    return summarize_image_timing(sidecar) if sidecar else None


def write_image_timing(dataset_directory: Path, image_timing: ImageTiming) -> None:
    """Write TIMING_FILE, for a dataset that has no sidecar."""
    path = dataset_directory / TIMING_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image_timing(image_timing))


def encode_image_timing(image_timing: ImageTiming) -> bytes:
    """Return the content of TIMING_FILE."""
    return TypeAdapter(ImageTiming).dump_json(image_timing)


def summarize_image_timing(sidecar: Sidecar) -> ImageTiming:
    """Return the timing of `sidecar`, with each camera's median image age over the episodes."""
    recordings = (sidecar.recordings[episode.recording_index] for episode in sidecar.episodes)
    return ImageTiming(sidecar.timing, compute_median_ages_ms(map(select_known_ages_ms, recordings)))


def select_known_ages_ms(recording: RecordingInfo) -> dict[str, float]:
    """Return the image ages of the cameras of `recording` whose latency is known.

    Another camera's age counts from its timestamps, and would be wrong for a rollout that knows the latency.
    """
    return {
        camera: age_ms
        for camera, age_ms in recording.image_age_ms.items()
        if camera in recording.latency and recording.latency[camera].source != "none"
    }


def compute_median_ages_ms(all_ages_ms: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return each camera's median over those of `all_ages_ms` that have it, rounded to 0.1 ms."""
    ages_by_camera: dict[str, list[float]] = {}
    for ages_ms in all_ages_ms:
        for camera, age_ms in ages_ms.items():
            ages_by_camera.setdefault(camera, []).append(age_ms)
    return {camera: round(median(values), 1) for camera, values in ages_by_camera.items()}
