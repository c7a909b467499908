"""The source recordings of an export, as timelines with camera latencies applied. Review uses the same timelines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from clapboard.common.progress import Progress
from clapboard.dataset.model import CameraShape
from clapboard.dataset.sidecar.model import RESAMPLING_VERSION
from clapboard.episodes.annotations.parser import load_annotations, validate_recording_names
from clapboard.episodes.corrections.rig import resolve_corrected_rig
from clapboard.episodes.feature_selection import FeatureSelection, select_exported_features
from clapboard.errors import ClapboardError
from clapboard.export.existing.latencies import select_appended_latencies
from clapboard.export.existing.legacy_values import LegacyEpisodes
from clapboard.export.existing.takes import StoredTakes
from clapboard.export.plan import STATION_RIG_KEYS, PlannedRecording
from clapboard.export.reference_dataset import ReferenceDataset, read_reference_dataset
from clapboard.export.rig_adaptation import adapt_rig, match_camera_keys, rename_cameras
from clapboard.export.settings import ExportSettings
from clapboard.export.takes.recordings import (
    InputRecording,
    has_same_corrected_rig,
    identify_recordings,
    restore_corrections,
)
from clapboard.export.timing import select_timing
from clapboard.images.convert import read_output_shape
from clapboard.recording.reader import Recording, open_recording
from clapboard.rig.calibration import Calibration, Latency
from clapboard.rig.loader import RigFile, load_rig
from clapboard.rig.model import Rig
from clapboard.rig.timing import ImageTiming
from clapboard.timeline.builder import build_timeline
from clapboard.timeline.latency.measure import measure_recordings
from clapboard.timeline.poses.rows import find_initial_references
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.values.unsent import list_message_column_names, name_unsent_sources

# Timelines stay in memory up to about this total. The others are rebuilt from the index cache on each use.
MAX_CACHED_TIMELINE_BYTES = 32 << 20
ESTIMATED_BYTES_PER_MESSAGE = 200
ESTIMATED_BYTES_PER_TIMELINE = 100_000

# The indices of the source frames that cannot be decoded, by camera topic.
CorruptFrames = Mapping[str, frozenset[int]]


@dataclass(frozen=True)
class ExportSource:
    """One recording, and how the export's settings apply to its rig."""

    path: Path
    # With all features, whether they are exported or not.
    rig: Rig
    features: FeatureSelection
    calibration: Calibration
    # The output size of each exported camera.
    camera_shapes: dict[str, CameraShape]
    # The features that the reference dataset does not need.
    unused_features: tuple[str, ...]
    # From a camera's key in the recording's rig to its key in the reference dataset, where they differ.
    renamed_cameras: dict[str, str]

    @cached_property
    def rig_json(self) -> dict[str, Any]:
        """The exported features and the settings of the rig, without default values."""
        rig = self.features.exported_rig
        return rig.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude=STATION_RIG_KEYS)

    @cached_property
    def full_rig_json(self) -> dict[str, Any]:
        """JSON that validates to `rig`, with the same keys set. Of the station's sections, it has only the steps."""
        rig_json = self.rig.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=STATION_RIG_KEYS)
        tasks = [{"task": task, "steps": list(steps)} for task, steps in self.rig.console.steps_by_task.items()]
        return rig_json | {"console": {"tasks": tasks}} if tasks else rig_json

    def is_aligned_like(self, entry: PlannedRecording) -> bool:
        """Return whether the stored `entry` has this rig and, as far as that is known, this calibration."""
        has_calibration = entry.settings is None or entry.settings.calibration == self.calibration.latency
        return has_calibration and entry.has_rig(self.rig_json)


@dataclass(frozen=True, eq=False)
class Alignment:
    """Determines a timeline of one recording: a rig, the camera latencies, and the frames that count as lost."""

    # The recording's index in `ExportSources`.
    index: int
    source: ExportSource
    # By camera key.
    latencies: dict[str, Latency]
    # The stored image ages of `arrival` timing, by camera key. The others are measured.
    image_ages_ms: dict[str, float] = field(default_factory=dict)
    corrupt_frames: CorruptFrames = field(default_factory=dict)
    # The stored decision about clocks that `latencies` are relative to. None if the evidence decides.
    shared_clock_topics: Sequence[str] | None = None

    def get_corrupt_frames_by_camera(self) -> dict[str, frozenset[int]]:
        """Return `corrupt_frames` by camera key."""
        cameras = self.source.features.timeline_rig.cameras
        return {key: frames for key, camera in cameras.items() if (frames := self.corrupt_frames.get(camera.topic))}


class ExportSources:
    """The recordings of one export, by index in `paths`. Create it with `load_distinct_sources`.

    The constructor reads all of them, because a camera's latency may be pooled over the recordings. It omits
    one in which a feature's topic is entirely corrupt, unless no other remains.

    Attributes:
        input_recordings: The identity of each recording.
        stored: The takes of the dataset that the export updates, or None.
        timing: The timing of every timeline.
    """

    def __init__(
        self,
        input_recordings: Sequence[InputRecording],
        settings: ExportSettings,
        reference: ReferenceDataset | None,
        stored: StoredTakes | None,
        progress: Progress,
    ) -> None:
        self.input_recordings, self.settings, self.reference, self.stored = (
            input_recordings,
            settings,
            reference,
            stored,
        )
        self.paths = [recording.path for recording in input_recordings]
        self.warnings: list[str] = []
        self.recordings: list[ExportSource] = []
        self._rig_override = load_rig(settings.rig) if settings.rig else None
        # The topics for which measured lags replaced the default clock model in any recording.
        self._overruled_topics: set[str] = set()
        self._cached_timelines: dict[int, Timeline] = {}
        # By feature, for a recording in which a command was never sent. Names from messages replace stored ones.
        dataset = stored.existing if stored else reference
        stored_columns = dataset.spec.columns if dataset else {}
        self._column_names = {key: column.names or () for key, column in stored_columns.items()}
        # All recordings share these, so that one orientation has one value throughout the dataset.
        self._rotation_references: dict[str, list[float]] = {}
        replaced_entries = {
            entry for recording in input_recordings for entry in recording.stored_entries if settings.reapply
        }
        for entry in reversed(stored.recordings) if stored else ():
            if entry not in replaced_entries:
                self._rotation_references |= entry.info.rotation_references
        self._legacy_episodes: LegacyEpisodes | None = None
        if stored:
            legacy_indices = [
                index
                for index, record in enumerate(stored.existing.sidecar.episodes)
                if record.resampling_version < RESAMPLING_VERSION
                and stored.recordings[record.recording_index] not in replaced_entries
            ]
            self._legacy_episodes = LegacyEpisodes(stored.existing, legacy_indices) if legacy_indices else None

        measurements = measure_recordings(self._read_timelines(progress), worker_count=settings.worker_count)
        rigs = [source.features.timeline_rig for source in self.recordings]
        calibrations = [source.calibration for source in self.recordings]
        # A recording that is given again is measured again.
        given_entries = {entry for recording in input_recordings for entry in recording.stored_entries}
        other_entries = [
            entry
            for entry in (stored.recordings if stored else ())
            # Release 0.1.0 included the offset of a clock that is slightly behind in the camera's latency.
            if entry not in given_entries
            and (entry.settings or self._overruled_topics.isdisjoint(entry.info.shared_clock_topics))
        ]
        # For each recording, by camera key.
        self.latencies = select_appended_latencies(other_entries, measurements, rigs, calibrations)
        rig_timings = {source.path: source.rig.timing for source in self.recordings}
        self.timing, timing_warnings, self.timing_conflict = select_timing(
            settings, stored.existing if stored else None, reference, rig_timings
        )
        self.warnings += timing_warnings
        renames = dict.fromkeys(pair for source in self.recordings for pair in source.renamed_cameras.items())
        self.warnings += [
            f"{old_key} becomes {new_key}, based on their names. Check that the two show the same view."
            for old_key, new_key in renames
        ]

    def get_features(self, index: int) -> FeatureSelection:
        """Return the features that are exported from recording `index`."""
        return self.recordings[index].features

    def get_timeline(self, index: int) -> Timeline:
        """Return the timeline of the `timeline_rig` of recording `index`, rebuilding it if it is not in memory."""
        return self.load_timeline(Alignment(index, self.recordings[index], self.latencies[index]))

    def get_alignment(self, index: int) -> Alignment:
        """Return the current alignment of recording `index`. It keeps its stored latencies if nothing has changed."""
        source, input_recording, latencies = self.recordings[index], self.input_recordings[index], self.latencies[index]
        entry = None if self.settings.reapply else input_recording.latest_entry
        if entry and source.is_aligned_like(entry) and not input_recording.has_grown_since(entry.info):
            latencies = latencies | entry.info.latency
            return Alignment(index, source, latencies, shared_clock_topics=entry.info.shared_clock_topics)
        return Alignment(index, source, latencies)

    def get_stored_alignment(self, index: int, entry: PlannedRecording) -> Alignment:
        """Return the alignment of recording `index` with the rig and the latencies of its stored `entry`."""
        source = self.recordings[index]
        if not source.is_aligned_like(entry):
            rig_file = entry.restore_rig()
            # The robot type labels the dataset as a whole.
            rig = rig_file.rig.model_copy(update={"robot_type": source.rig.robot_type})
            source = self._build_source(self._open_recording(index), replace(rig_file, rig=rig))
        info = entry.info
        return Alignment(index, source, info.latency, info.image_age_ms, shared_clock_topics=info.shared_clock_topics)

    def load_timeline(self, alignment: Alignment) -> Timeline:
        """Return the timeline of the `timeline_rig` of `alignment`, building it if it is not in memory."""
        index, source = alignment.index, alignment.source
        timeline = self._cached_timelines.get(index) if source is self.recordings[index] else None
        build = partial(build_timeline, shared_clock_topics=alignment.shared_clock_topics)
        if timeline is None or (timeline.timebase.ambiguities and alignment.shared_clock_topics is not None):
            timeline = build(self._open_recording(index), source.features.timeline_rig)
        if named_rig := name_unsent_sources(timeline, self._column_names):
            timeline = build(timeline.recording, named_rig)
        timeline = replace(timeline, rotation_references=self._rotation_references)
        image_timing = ImageTiming(self.timing, alignment.image_ages_ms)
        timeline = timeline.with_latencies(alignment.latencies).with_timing(image_timing)
        return timeline.exclude_frames(alignment.get_corrupt_frames_by_camera())

    def _open_recording(self, index: int) -> Recording:
        return self.input_recordings[index].opened or open_recording(
            self.paths[index], self.settings.message_directories
        )

    def _select_rig(self, index: int, recording: Recording) -> RigFile:
        """Return the corrected rig, else `--rig`, else the rig that the dataset last used, else the embedded one."""
        input_recording = self.input_recordings[index]
        entry = None if self.settings.reapply or self._rig_override else input_recording.latest_entry
        if entry is None:
            return resolve_corrected_rig(recording, self._rig_override, input_recording.corrections)
        if has_same_corrected_rig(input_recording.corrections, restore_corrections(entry.info)):
            return entry.restore_rig()
        # Another tool's bag has no rig of its own to return to.
        return resolve_corrected_rig(
            recording, None if recording.rig_text else entry.restore_rig(), input_recording.corrections
        )

    def _read_timelines(self, progress: Progress) -> Iterator[Timeline]:
        """Yield each recording's timeline without latencies, and fill `recordings` and the timeline cache."""
        total_bytes = 0
        while (index := len(self.recordings)) < len(self.paths):
            progress("Reading recordings", index, len(self.paths))
            recording = self._open_recording(index)
            rig_file = self._select_rig(index, recording)
            try:
                source = self._build_source(recording, rig_file)
                timeline = build_timeline(recording, source.features.timeline_rig)
            except ClapboardError:
                topics = (recording.find_topic(name) for name in rig_file.rig.feature_topics)
                names = [topic.name for topic in topics if topic is not None and topic.is_entirely_corrupt()]
                if not names or len(self.paths) == 1:
                    raise
                self.warnings.append(
                    f"Excluded every take of {recording.path}, because all messages of {', '.join(names)} are corrupt."
                )
                self.input_recordings = [*self.input_recordings[:index], *self.input_recordings[index + 1 :]]
                del self.paths[index]
                continue
            self.recordings.append(source)
            self._overruled_topics.update(clock.topic for clock in timeline.clock_decision.clocks.values())
            self._rotation_references = find_initial_references(timeline.numeric) | self._rotation_references
            if self._legacy_episodes:
                self._rotation_references |= self._legacy_episodes.read_rotation_references(timeline.numeric)
            self._column_names |= list_message_column_names(timeline)
            total_bytes += _estimate_size_bytes(timeline)
            if index == 0 or total_bytes <= MAX_CACHED_TIMELINE_BYTES:
                self._cached_timelines[index] = timeline
            yield timeline

    def _build_source(self, recording: Recording, rig_file: RigFile) -> ExportSource:
        """Apply the reference dataset and the settings to `rig_file`, and read the image sizes of `recording`."""
        settings, reference = self.settings, self.reference
        rig, renamed_cameras, unused_features = rig_file.rig, {}, []
        if reference:
            renamed_cameras = match_camera_keys(rig, reference.spec)
            rig_file = rename_cameras(rig_file, renamed_cameras)
            rig = adapt_rig(rig_file.rig, reference.spec)
            unused_features = reference.find_unused_features(rig)
        rig = rig.model_copy(update={"fps": settings.fps or rig.fps})
        features = select_exported_features(
            recording,
            rig,
            include_depth=settings.include_depth,
            required=reference.spec.cameras if reference else (),
            excluded=unused_features,
            needs_lead_camera=bool(unused_features) and self._has_frame_annotations,
        )
        if features.is_depth_only:
            depth_cameras = ", ".join(features.exported_rig.cameras)
            raise ClapboardError(f"The rig has only depth cameras ({depth_cameras}).", "Export them with --depth.")
        camera_shapes = {}
        for key, camera in features.timeline_rig.cameras.items():
            # This also raises for a camera that only the annotations need, if it has no readable image.
            shape = read_output_shape(recording.get_image_stream(camera.topic), camera)
            if key in features.exported_rig.features:
                camera_shapes[key] = CameraShape(shape.width, shape.height, shape.is_depth)
        return ExportSource(
            recording.path, rig, features, rig_file.calibration, camera_shapes, tuple(unused_features), renamed_cameras
        )

    @cached_property
    def _has_frame_annotations(self) -> bool:
        """Whether any annotation gives a boundary as a frame number of the rig's first camera."""
        path = self.settings.segmentation.annotations
        return path is not None and any(
            entry.start.in_frames or entry.end.in_frames for entry in load_annotations(path).entries
        )


def load_distinct_sources(
    paths: Sequence[Path], settings: ExportSettings, stored: StoredTakes | None, progress: Progress
) -> ExportSources:
    """Read one copy of each recording at `paths`, which come from `find_recordings`, for an export with `settings`.

    `stored` has the takes of the dataset that the export updates. This reads the reference dataset if there is one, and
    measures the camera latencies. It writes only caches.
    """
    annotations_path = settings.segmentation.annotations
    warnings = list(validate_recording_names(annotations_path, paths)) if annotations_path else []
    reference = _read_reference(settings)
    input_recordings, identity_warnings = identify_recordings(paths, settings, stored, progress)
    sources = ExportSources(input_recordings, settings, reference, stored, progress)
    sources.warnings[:0] = [*identity_warnings, *warnings]
    return sources


def _read_reference(settings: ExportSettings) -> ReferenceDataset | None:
    """Return the `--like` dataset, or None without one. Raise if `--codec` or `--joints` conflicts with it."""
    reference = read_reference_dataset(settings.reference_directory) if settings.reference_directory else None
    if reference and settings.codec not in (None, reference.spec.codec):
        raise ClapboardError(
            f"{reference.directory} is {reference.spec.codec}, and would not merge with {settings.codec}.",
            "Omit --codec.",
        )
    if reference and settings.joints:
        raise ClapboardError(f"--like selects the joints that {reference.directory} has.", "Omit --joints.")
    return reference


def _estimate_size_bytes(timeline: Timeline) -> int:
    message_count = sum(len(topic) for topic in timeline.recording.topics.values())
    value_bytes = sum(series.values.nbytes for all_series in timeline.numeric.values() for series in all_series)
    return ESTIMATED_BYTES_PER_TIMELINE + message_count * ESTIMATED_BYTES_PER_MESSAGE + value_bytes
