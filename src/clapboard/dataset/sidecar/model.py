"""The sidecar, which stores everything about an export that LeRobot's own files have no field for.

meta/clapboard.json                 the `Sidecar` model of this module
meta/clapboard/calibration.yaml     the latencies that were applied, as a calibration file
meta/clapboard/rows.parquet         each row's capture times and ages
meta/clapboard/streams.parquet      the numeric streams at their full rate
meta/clapboard/histograms.npz       each episode's pixel histograms
meta/clapboard/manifest.json        a digest of each file, to detect edits
meta/clapboard/local.json           paths on this machine, which are never uploaded
"""

import json
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from clapboard.dataset.splits import SplitUnit
from clapboard.errors import ClapboardError, require_known_version
from clapboard.rig.calibration import Latency
from clapboard.rig.timing import Timing

# Version 2 added fingerprints, take spans and settings. They are null in what was exported as version 1.
SIDECAR_FORMAT_VERSION = 2
# Version 2 averages fast forces, follows the trajectory controller, and keeps the signs of quaternions.
RESAMPLING_VERSION = 2
SIDECAR_FILE = "meta/clapboard.json"
CALIBRATION_FILE = "meta/clapboard/calibration.yaml"
ROWS_FILE = "meta/clapboard/rows.parquet"
STREAMS_FILE = "meta/clapboard/streams.parquet"
HISTOGRAMS_FILE = "meta/clapboard/histograms.npz"
LOCAL_FILE = "meta/clapboard/local.json"

# Fields whose key in the file differs from their Python name.
_JSON_KEYS = {
    "is_clapboard_recording": "is_ours",
    "rig_index": "rig",
    "settings_index": "settings",
    "shared_clock_topics": "true_stamps",
    "warnings": "notes",
    "recording_index": "recording",
    "take_number": "take",
    "segment_index": "piece",
    "adjusted_row_count": "adjusted_rows",
    "excluded_takes": "left_out",
}


def _get_json_key(field_name: str) -> str:
    return _JSON_KEYS.get(field_name, field_name)


class SidecarModel(BaseModel):
    """Base of the sidecar's models. They accept Python names or JSON keys, and always dump JSON keys."""

    model_config = ConfigDict(
        defer_build=True, alias_generator=_get_json_key, validate_by_name=True, serialize_by_alias=True
    )


class EpisodeSettings(SidecarModel):
    """The rig and the options that episodes were made with. An explicit edit is applied under these."""

    rig: dict[str, Any] = Field(description="The rig with all of its features, without the sections for the station.")
    calibration: dict[str, Latency] = Field(description="The latencies in the rig's calibration file, by camera.")
    segmentation: dict[str, Any] = Field(
        description="The segmentation options that were given. `annotations` is the name of the annotation file."
    )
    acceptance: dict[str, Any] = Field(description="`on_gap`, `keep_failed`, `metadata_filters` and `policy_takes`.")


class SplitSettings(SidecarModel):
    """The options that the validation split was made with."""

    fraction: float = Field(description="The value of `--val`.")
    tasks: list[str] = Field(description="The tasks that are held out entirely.")
    unit: SplitUnit = Field(default="take", description="The value of `--val-by`.")


class RecordingInfo(SidecarModel):
    """The fields of a `SourceRecording` that do not depend on the rest of the sidecar."""

    name: str = Field(description="The name of the recording's directory or file.")
    content_id: str = Field(description="A digest of the recording's content. Copies of a recording share it.")
    start_ns: int = Field(description="The receive time of the first message, in nanoseconds.")
    end_ns: int | None = Field(default=None, description="The receive time of the last message, in nanoseconds.")
    fingerprint: dict[str, Any] | None = Field(
        default=None, description="Identifies the recording after a rename, a copy, a repair or growth."
    )
    is_clapboard_recording: bool = Field(default=True, description="Whether Clapboard's recorder wrote it.")
    latency: dict[str, Latency] = Field(
        default_factory=dict, description="The latency that was applied, by camera feature."
    )
    image_age_ms: dict[str, float] = Field(
        default_factory=dict,
        description="With `arrival` timing, the milliseconds from an exposure to the row that shows it, by camera.",
    )
    shared_clock_topics: list[str] = Field(
        default_factory=list,
        description="The topics whose timestamps come from the recorder's clock, as the rig spells them.",
    )
    rotation_references: dict[str, list[float]] = Field(
        default_factory=dict,
        description="The xyzw quaternion whose branch each rotation starts on, by feature and last column name.",
    )
    warnings: list[str] = Field(default_factory=list, description="The warnings that exporting it produced.")
    corrections: dict[str, Any] | None = Field(
        default=None, description="The corrections that were applied, or null if there was no corrections file."
    )
    annotations: list[dict[str, Any]] | None = Field(
        default=None, description="The rows of the annotation file that applied, or null if there was no such file."
    )


class SourceRecording(RecordingInfo):
    """A recording with one set of settings. A recording whose takes were exported differently has several entries."""

    rig_index: int = Field(description="The index of its rig in `rigs`.")
    settings_index: int | None = Field(
        default=None, description="The index of its settings in `settings`. It is null if Clapboard 0.1.0 exported it."
    )


class TakeInfo(SidecarModel):
    """Identifies a take within its recording."""

    take_number: int = Field(description="The number of the take within its recording, for display.")
    take_span_ns: tuple[int, int] | None = Field(
        default=None,
        description="The start and end of the take on the recorder's clock, which identify it. It is null if "
        "Clapboard 0.1.0 exported the take.",
    )

    def format_take_id(self, recording: RecordingInfo) -> str:
        """Return the `Episode.take_id` of this take of `recording`."""
        return f"{recording.content_id}/{self.take_span_ns[0] if self.take_span_ns else self.take_number}"


class EpisodeInfo(TakeInfo):
    """The fields of an `EpisodeRecord` that do not depend on the rest of the sidecar."""

    segment_index: int = Field(
        default=0,
        description="Its index, from 0, among the episodes of a take split at gaps or pauses, or into corrections.",
    )
    task: str = Field(description="The task text.")
    length: int = Field(description="The number of rows.")
    start_ns: int = Field(description="The capture time of the first row, in nanoseconds.")
    end_ns: int = Field(description="The capture time of the last row, in nanoseconds.")
    start_s: float = Field(default=0, description="Seconds from the recording's first message to the episode's start.")
    duration_s: float = Field(description="The duration in seconds.")
    success: bool = Field(default=True, description="Whether the take succeeded.")
    total_reward: float | None = Field(default=None, description="The sum of the rewards, or null if there are none.")
    held_out: bool = Field(default=False, description="Whether the episode is held out of training.")
    digest: str = Field(default="", description="A digest of its rows and source images.")
    resampling_version: int = Field(
        default=1, description="The version of the rules that computed its rows. Those of Clapboard 0.1.0 are 1."
    )
    meta: dict[str, str] = Field(default_factory=dict, description="The take's `operator`, `robot_id` and `note`.")
    adjusted_row_count: int = Field(
        default=0,
        description="The number of rows that replace a lost image of the first camera, or preserve real duration.",
    )
    interventions: list[tuple[int, int]] = Field(
        default_factory=list, description="Half-open row ranges in which the operator had taken control from a policy."
    )
    subtasks: list[tuple[int, str]] = Field(
        default_factory=list,
        exclude_if=lambda subtasks: not subtasks,
        description="The first row and the name of each subtask. Rows without one have an empty name. The key is "
        "omitted if the episode has no subtasks.",
    )


class EpisodeRecord(EpisodeInfo):
    """The source, times and labels of one exported episode."""

    recording_index: int = Field(description="The index of its recording in `recordings`.")


class ExclusionInfo(TakeInfo):
    """The fields of an `ExcludedTake` that do not depend on the rest of the sidecar."""

    task: str | None = Field(description="The task text, or null if the take has none.")
    duration_s: float = Field(description="The duration in seconds.")
    reason: str = Field(description="Why it was excluded, as text for the user.")
    code: str | None = Field(
        default=None,
        description="`discarded`, `unfinished`, `failed`, `filtered`, `policy`, `gap`, `too_long`, `too_short`, "
        "`pause`, `finding` or `dropped`. It is null if Clapboard 0.1.0 excluded the take.",
    )


class ExcludedTake(ExclusionInfo):
    """A take, or a segment of one, that was not exported."""

    recording_index: int = Field(description="The index of its recording in `recordings`.")


class Sidecar(SidecarModel):
    """The content of meta/clapboard.json."""

    format_version: int = Field(default=SIDECAR_FORMAT_VERSION, description="The version of the sidecar format.")
    clapboard_version: str = Field(description="The version of Clapboard that wrote the dataset.")
    content_version: str = Field(
        description="A digest of the rows, source images, tasks and split. Equal datasets have equal versions."
    )
    format: str = Field(
        description="`lerobot`, `lerobot-v2.1`, `hdf5`, `npz`, or `openpi` for the v2.1 datasets in `train/` and "
        "`val/` that openpi and GR00T take."
    )
    spec: dict[str, Any] = Field(description="The dataset's frame rate, robot type, columns, cameras and codec.")
    timing: Timing = Field(
        default="exposure", description="How the images of every episode are timed against its state and action."
    )
    rigs: list[dict[str, Any]] = Field(description="The exported features and the settings of each distinct rig.")
    settings: list[EpisodeSettings] = Field(default_factory=list, description="Each distinct set of settings.")
    split: SplitSettings | None = Field(
        default=None, description="The options of the split. It is null if Clapboard 0.1.0 wrote the dataset."
    )
    relative_chunk_size: int | None = Field(
        default=None,
        description="The chunk size in rows, if the statistics of `action` describe relative actions. Otherwise null.",
    )
    recordings: list[SourceRecording] = Field(description="The source recordings.")
    episodes: list[EpisodeRecord] = Field(description="One record per episode, in dataset order.")
    excluded_takes: list[ExcludedTake] = Field(default_factory=list, description="The takes that were not exported.")
    carried_edits: list[str] = Field(
        default_factory=list, description="Files that had been edited when `--append` retained their episodes."
    )

    def compute_median_latencies(self) -> dict[str, Latency]:
        """Return, by camera, the applied latency that is closest to the median over the recordings with episodes.

        Latencies whose source is "none" count only if the camera has no others.
        """
        latencies_by_camera: dict[str, list[Latency]] = {}
        for recording_index in dict.fromkeys(episode.recording_index for episode in self.episodes):
            for camera, latency in self.recordings[recording_index].latency.items():
                latencies_by_camera.setdefault(camera, []).append(latency)
        return {camera: _select_median_latency(latencies) for camera, latencies in latencies_by_camera.items()}


def _select_median_latency(latencies: list[Latency]) -> Latency:
    candidates = [latency for latency in latencies if latency.source != "none"] or latencies
    median_ms = median(latency.latency_ms for latency in candidates)
    return min(candidates, key=lambda latency: abs(latency.latency_ms - median_ms))


def read_sidecar(dataset_directory: Path) -> Sidecar | None:
    """Return the sidecar of the dataset in `dataset_directory`, or None if Clapboard did not export it."""
    path = dataset_directory / SIDECAR_FILE
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        require_known_version(content["format_version"], SIDECAR_FORMAT_VERSION, str(path))
        return Sidecar.model_validate(content)
    except (ValueError, KeyError, TypeError):
        raise ClapboardError(f"{path} is corrupt.", advice="Export the dataset again with --replace.") from None


def read_episode_sources(dataset_directory: Path) -> list[tuple[SourceRecording, EpisodeRecord]]:
    """Return the recording and the record of each episode in `dataset_directory`, or [] if there is no sidecar.

    The `train` and `val` datasets of an openpi export share the sidecar in their parent directory.
    """
    directory = dataset_directory.resolve()
    is_split_directory = directory.name in ("train", "val") and not (directory / SIDECAR_FILE).is_file()
    sidecar = read_sidecar(directory.parent if is_split_directory else dataset_directory)
    if sidecar is None or is_split_directory != (sidecar.format == "openpi"):
        return []
    episodes = sidecar.episodes
    if is_split_directory:
        episodes = [episode for episode in episodes if episode.held_out == (directory.name == "val")]
    return [(sidecar.recordings[episode.recording_index], episode) for episode in episodes]


def read_recording_paths(dataset_directory: Path) -> dict[str, Path]:
    """Return each source recording's path at export time, by content ID. It is empty for a downloaded dataset."""
    try:
        paths = json.loads((dataset_directory / LOCAL_FILE).read_bytes())["recordings"]
        return {content_id: Path(path) for content_id, path in paths.items()}
    except (OSError, ValueError, KeyError):
        return {}
