"""Builds a policy's observations from live rows, in the same way as the rows of its training dataset."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from clapboard.common.files.user_files import Document, read_text, validate_document
from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import metadata
from clapboard.dataset.model import Column
from clapboard.dataset.sidecar.model import CALIBRATION_FILE, Sidecar, read_sidecar
from clapboard.dataset.sidecar.timing import read_image_timing
from clapboard.errors import ClapboardError, format_choices
from clapboard.export.column_selection import find_column_indices
from clapboard.export.rig_adaptation import adapt_rig, match_camera_keys, rename_cameras
from clapboard.images.convert import decode_depth, decode_rgb
from clapboard.images.headers import PACKET_CODECS, parse_image_header
from clapboard.rig.calibration import Latency
from clapboard.rig.features import Source
from clapboard.rig.loader import RigFile, parse_calibration
from clapboard.rig.model import Rig
from clapboard.rig.timing import ImageTiming
from clapboard.rollout.command_config import get_unit_conversions
from clapboard.timeline.live.rows import LiveRow
from clapboard.timeline.tracks import is_action_key
from clapboard.timeline.values.features import expand_sample_names

# Arrays by feature key.
Observation = dict[str, NDArray[Any]]


class ObservationBuilder:
    """Matches a rig to a training dataset. Raises ClapboardError if the rig cannot reproduce the dataset's features.

    Only the dataset's meta/ directory is read, so its rows and videos need not be on the robot. Give `rig`,
    `latencies`, `shared_clock_topics`, `rotation_references` and `image_timing` to the live aligner whose rows are
    passed to `build_observation`.
    """

    def __init__(self, rig_file: RigFile, dataset_directory: Path) -> None:
        self._dataset_directory = dataset_directory
        info = metadata.read_info(dataset_directory)
        self.spec = metadata.parse_spec(dataset_directory, info)
        self.tasks = list(metadata.read_tasks(dataset_directory, info).values())
        self.warnings: list[str] = []
        if ACTION not in self.spec.columns or not metadata.parse_value_names(info["features"][ACTION]):
            raise ClapboardError(
                f"{dataset_directory} does not name the values of its action.", "List them in meta/info.json."
            )
        self.action_names = self.spec.columns[ACTION].names or ()
        self._columns = {key: column for key, column in self.spec.columns.items() if key.startswith("observation.")}

        sidecar = read_sidecar(dataset_directory)
        export_rigs = parse_export_rigs(sidecar, dataset_directory)
        if export_rigs:
            camera_keys = self._match_cameras_by_topic(export_rigs, rig_file.rig)
        else:
            # A dataset that LeRobot has merged has no record of its topics.
            camera_keys = match_camera_keys(rig_file.rig, self.spec)
        self.warnings += [f"The policy receives {key} as {new_key}." for key, new_key in camera_keys.items()]
        rig_file = rename_cameras(rig_file, camera_keys)
        self._require_dataset_features(rig_file.rig)
        require_same_preprocessing(export_rigs, rig_file.rig, dataset_directory)

        self.shared_clock_topics = _find_shared_clock_topics(sidecar)
        self.rotation_references: dict[str, list[float]] = {}
        for recording in reversed(sidecar.recordings) if sidecar else ():
            self.rotation_references |= recording.rotation_references
        self.latencies = dict(self._load_latencies(sidecar, rig_file))
        for key, latency in _find_recalibrated_latencies(sidecar, rig_file).items():
            self.latencies[key] = latency
            self.warnings.append(
                f"{key} was calibrated after the dataset was recorded, so its latency is {latency.latency_ms:g} ms."
            )
        self.image_timing = self._load_image_timing(rig_file.rig)
        adapted_rig = adapt_rig(rig_file.rig, self.spec)
        # In the rig's order, so that the lead camera is the same as at export.
        features = {
            key: feature
            for key, feature in adapted_rig.features.items()
            if key in self._columns or key in self.spec.cameras
        }
        self.rig = adapted_rig.model_copy(update={"features": features})

    def build_observation(self, row: LiveRow, get_column_names: Callable[[str], tuple[str, ...]]) -> Observation:
        """Return the observation for `row`, which must not be stale. `get_column_names` names a feature's values in it.

        Color images are uint8 [height, width, 3], and depth images float32 meters [height, width, 1].
        """
        observation: Observation = {
            key: row.values[key][self._require_column_indices(key, get_column_names(key))] for key in self._columns
        }
        for key, camera in self.rig.cameras.items():
            image = row.get_image(key)
            if parse_image_header(image).codec in PACKET_CODECS:
                raise ClapboardError(
                    f"{camera.topic} is a video stream, which cannot be decoded when the policy skips frames.",
                    "Publish JPEG or raw images.",
                )
            is_depth = self.spec.cameras[key].depth
            observation[key] = decode_depth(image, camera)[..., None] if is_depth else decode_rgb(image, camera)
        return observation

    def _match_cameras_by_topic(self, export_rigs: Sequence[Rig], rig: Rig) -> dict[str, str]:
        """Return the dataset's key by the rig's key, for the cameras that `export --like` renamed."""
        missing_keys = self.spec.cameras.keys() - rig.cameras.keys()
        unmatched_cameras = {key: camera for key, camera in rig.cameras.items() if key not in self.spec.cameras}
        camera_keys: dict[str, str] = {}
        for export_rig in export_rigs:
            for dataset_key, exported in export_rig.cameras.items():
                # Two features may be different crops of one topic.
                candidate_keys = [
                    key
                    for key, camera in unmatched_cameras.items()
                    if (camera.topic, camera.crop) == (exported.topic, exported.crop)
                ]
                if dataset_key in missing_keys and dataset_key not in camera_keys.values() and len(candidate_keys) == 1:
                    camera_keys.setdefault(candidate_keys[0], dataset_key)
        return camera_keys

    def _require_dataset_features(self, rig: Rig) -> None:
        """Raise if `rig` lacks an observation feature of the dataset, or lists columns that do not cover it."""
        for required_keys, rig_keys in ((self.spec.cameras, rig.cameras), (self._columns, rig.sources)):
            if key := next((key for key in required_keys if key not in rig_keys), None):
                raise ClapboardError(
                    f"{self._dataset_directory} has {key}, which the rig lacks.",
                    format_choices(key, rig_keys, "features"),
                )
        for key in self._columns:
            names_by_source = [
                expand_sample_names(source.names or source.joints or (), source.samples_per_row)
                for source in rig.sources[key]
            ]
            # Otherwise the names are known only once messages arrive.
            if all(names_by_source):
                self._require_column_indices(key, tuple(name for names in names_by_source for name in names))

    def _require_column_indices(self, key: str, live_names: tuple[str, ...]) -> list[int]:
        """Return the index in `live_names` of each column of the dataset's feature `key`."""
        column = self._columns[key]
        if not (indices := find_column_indices(Column(live_names), column)):
            raise ClapboardError(
                f"{key} is {', '.join(column.names or ['unnamed'])} in {self._dataset_directory}, and "
                f"{', '.join(live_names)} in the rig.",
                "Give the rig's columns the dataset's names.",
            )
        return indices

    def _load_image_timing(self, rig: Rig) -> ImageTiming:
        """Return the dataset's timing, or else that of `rig`, or else `arrival`, which LeRobot's recorder gives."""
        if image_timing := read_image_timing(self._dataset_directory):
            return image_timing
        if self.spec.cameras and rig.timing is None:
            self.warnings.append(
                f"{self._dataset_directory} does not record its timing, so it is run with arrival timing, as LeRobot "
                "records it. If it was merged from exports with exposure timing, add 'timing: exposure' to the rig."
            )
        return ImageTiming(rig.timing or "arrival")

    def _load_latencies(self, sidecar: Sidecar | None, rig_file: RigFile) -> dict[str, Latency]:
        """Return the camera latencies that the dataset was exported with, or else those of the rig's calibration."""
        calibration_path = self._dataset_directory / CALIBRATION_FILE
        if calibration_path.is_file():
            return parse_calibration(read_text(calibration_path), str(calibration_path)).latency
        if sidecar:
            # `clapboard push` does not upload the calibration file.
            return sidecar.compute_median_latencies()
        if self.spec.cameras:
            self.warnings.append(f"{self._dataset_directory} has no saved latencies, so the rig's calibration is used.")
        return rig_file.calibration.latency


def require_same_preprocessing(export_rigs: Sequence[Rig], rig: Rig, dataset_directory: Path) -> None:
    """Raise if `rig` differs from every one of `export_rigs` in how it crops, rotates or converts a topic."""
    differences = [_find_preprocessing_difference(export_rig, rig) for export_rig in export_rigs]
    if differences and all(differences):
        raise ClapboardError(
            f"{differences[0]} than for {dataset_directory}.", "Use the rig that it was exported with."
        )


def parse_export_rigs(sidecar: Sidecar | None, dataset_directory: Path) -> list[Rig]:
    """Return the rigs that the dataset was exported with, reduced to their features."""
    return [
        validate_document(Rig, Document({"features": rig_data.get("features")}, None), str(dataset_directory))
        for rig_data in (sidecar.rigs if sidecar else [])
    ]


def _find_recalibrated_latencies(sidecar: Sidecar | None, rig_file: RigFile) -> dict[str, Latency]:
    """Return the entries of the rig's calibration that no recording of the dataset was exported with.

    They describe the camera as it is now. A sidecar of release 0.1.0 does not store the calibration, and gives none.
    """
    calibrations = [settings.calibration for settings in sidecar.settings] if sidecar else []
    exported_ms = {(key, latency.latency_ms) for calibration in calibrations for key, latency in calibration.items()}
    return {
        key: latency
        for key, latency in rig_file.calibration.latency.items()
        if calibrations and latency.source != "none" and (key, latency.latency_ms) not in exported_ms
    }


def _find_shared_clock_topics(sidecar: Sidecar | None) -> set[str]:
    """Return the topics whose timestamps were on the recorder's clock in every recording of the dataset."""
    if not sidecar or not sidecar.recordings:
        return set()
    return set.intersection(*(set(recording.shared_clock_topics) for recording in sidecar.recordings))


def _get_reduction(source: Source) -> tuple[object, ...]:
    """Return the settings of `source` that change what a value means, beyond its unit."""
    levels = () if source.threshold is None else (source.threshold, source.scale, source.offset)
    return source.method == "peak", *levels


def _get_pose_settings(source: Source) -> tuple[object, ...]:
    """Return the settings that determine the columns of a pose `source`. They are empty for another source."""
    if not source.is_pose:
        return ()
    return source.tf, source.rotation or "quaternion", source.convert, source.scale, source.offset


def _get_action_pose_settings(source: Source) -> tuple[object, ...]:
    """Return the settings that determine what the columns of the pose `source` mean, on whichever topic it is."""
    convert = source.convert if source.convert in ("m_to_mm", "rad_to_deg") else None
    return source.delta, source.rotation or "quaternion", convert, source.scale, source.offset


def _list_action_pose_settings(rig: Rig) -> list[tuple[object, ...]]:
    """Return `_get_action_pose_settings` for each pose of the action. `next_state` has no scale and offset there."""
    settings: list[tuple[object, ...]] = []
    for part in rig.get_parts(ACTION) if ACTION in rig.features else ():
        if isinstance(part, Source):
            settings += [_get_action_pose_settings(part)] if part.is_pose else []
        elif part.delta or not part.joints:
            poses = [source for source in rig.sources[STATE] if source.is_pose]
            settings += [(part.delta, *_get_action_pose_settings(pose)[1:3]) for pose in poses]
    return settings


def _find_preprocessing_difference(export_rig: Rig, rig: Rig) -> str | None:
    """Describe the first topic that `rig` processes differently from `export_rig`, or return None.

    A feature on another topic is not compared, since another device may need other settings.
    """
    for key, camera in rig.cameras.items():
        exported = export_rig.cameras.get(key)
        if not exported or exported.topic != camera.topic:
            continue
        if (exported.crop, exported.rotate) != (camera.crop, camera.rotate):
            return f"The rig crops or rotates {key} differently"
    for key, sources in rig.sources.items():
        for source, exported_source in zip(sources, export_rig.sources.get(key, ()), strict=False):
            is_same_observation = not is_action_key(key) and source.topic == exported_source.topic
            if is_same_observation and _get_pose_settings(source) != _get_pose_settings(exported_source):
                return f"The rig gives the pose in {key} other frames, units or 'rotation'"
            if is_same_observation and _get_reduction(source) != _get_reduction(exported_source):
                return f"The rig gives {source.topic} in {key} another 'method' or 'threshold'"
    commands = [source for source in rig.commands if source.is_pose]
    for command, exported_settings in zip(commands, _list_action_pose_settings(export_rig), strict=False):
        if _get_action_pose_settings(command)[: len(exported_settings)] != exported_settings:
            return f"The rig gives the pose on {command.topic} another 'rotation', 'delta' or unit"
    for key, sources in (rig.sources | {ACTION: rig.commands}).items():
        exported_conversions = {
            (source.topic, name): conversion
            for source in export_rig.sources.get(key, ())
            # policy.commands maps the 0 and 1 of a thresholded action to positions, by a conversion of its own.
            if source.threshold is None
            for name, conversion in get_unit_conversions(source).items()
        }
        for source in sources:
            for name, conversion in get_unit_conversions(source).items():
                if exported_conversions.get((source.topic, name), conversion) != conversion:
                    return f"The rig converts '{name}' of {key} differently"
    return None
