"""The top-level model of a rig file, which recording, the synchronizer, export and rollout all read."""

import re
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveInt, TypeAdapter, field_validator

from clapboard.common.files.user_files import build_validation_error
from clapboard.common.names import ACTION, STATE
from clapboard.rig.base_model import ConfigSection, TopicName
from clapboard.rig.devices import Devices
from clapboard.rig.episodes import SegmentationConfig
from clapboard.rig.features import Camera, NextState, Source, is_camera_key
from clapboard.rig.policy import PolicySettings
from clapboard.rig.sections import ConsoleSettings, GapLimits, RecorderSettings
from clapboard.rig.timing import Timing

RIG_FORMAT_VERSION = 1
MAX_FPS = 1000

# Columns that LeRobot adds to every dataset.
RESERVED_FEATURE_NAMES = ("timestamp", "frame_index", "episode_index", "index", "task_index", "task")

# One part of a numeric feature.
FeaturePart = Source | NextState
Feature = Camera | tuple[FeaturePart, ...] | NextState


def _select_part_type(entry: Any) -> type[Source] | type[NextState]:
    is_next_state = isinstance(entry, NextState) or (isinstance(entry, dict) and {"from", "from_"} & entry.keys())
    return NextState if is_next_state else Source


def _parse_part(entry: Any) -> FeaturePart:
    """Validate `entry` as one type only, so that an error does not list the mismatches of both."""
    return _select_part_type(entry).model_validate(entry)


FeatureParts = Annotated[tuple[Annotated[Any, AfterValidator(_parse_part)], ...], Field(min_length=1)]


@cache
def _get_keyed_adapter(feature_type: Any) -> TypeAdapter[dict[str, Any]]:
    """Return an adapter for `{key: feature_type}`, whose errors include the key in their location."""
    return TypeAdapter(dict[str, feature_type])


def _validate_feature_key(key: str) -> None:
    """Reject a feature name that LeRobot or its policies would misinterpret."""
    if not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", key) or key in RESERVED_FEATURE_NAMES:
        reserved_names = ", ".join(RESERVED_FEATURE_NAMES)
        raise build_validation_error(
            f"this cannot name a feature. Use letters, digits, _ and dots, and none of {reserved_names}", key
        )
    if not is_camera_key(key) and "image" in key.lower():
        raise build_validation_error(
            "only a camera may have 'image' in its name. Name cameras observation.images.NAME", key
        )
    for standard_key in (STATE, ACTION):
        if key != standard_key and key.lower() in (standard_key, f"{standard_key}s"):
            raise build_validation_error(f"policies look for '{standard_key}'. Use exactly that name", key)


def _parse_feature(key: str, entry: Any) -> Feature:
    """Validate `entry` as the type of feature that `key` and its shape imply. A single source becomes a 1-tuple."""
    _validate_feature_key(key)
    feature_type: Any = _select_part_type(entry)
    if is_camera_key(key):
        feature_type = Camera
    elif isinstance(entry, list | tuple):
        feature_type = FeatureParts
    feature: Feature | Source = _get_keyed_adapter(feature_type).validate_python({key: entry})[key]
    return (feature,) if isinstance(feature, Source) else feature


def _list_parts(feature: Feature) -> tuple[FeaturePart, ...]:
    if isinstance(feature, Camera):
        return ()
    return feature if isinstance(feature, tuple) else (feature,)


def _uses_next_state(feature: Feature) -> bool:
    return any(isinstance(part, NextState) for part in _list_parts(feature))


class Rig(ConfigSection):
    """The contents of a rig file."""

    format_version: PositiveInt = Field(
        default=RIG_FORMAT_VERSION, description="The version of the file format. A newer version is rejected."
    )
    robot_type: str | None = Field(
        default=None,
        description="The robot type that is written to the dataset. LeRobot merges only datasets of the same type.",
    )
    fps: float = Field(default=30, gt=0, le=MAX_FPS, description="The dataset's rate, in rows per second.")
    timing: Timing | None = Field(
        default=None,
        description="How a new dataset times its images against the state and the action. With `exposure`, the "
        "default, each image has the state at its exposure. With `arrival`, each image is as old as a live reader "
        "gets it. A rollout uses this key only if its dataset does not record a timing, and then defaults to "
        "`arrival`.",
    )
    features: dict[str, Feature] = Field(
        description="The dataset's features, keyed by name. A key of the form `observation.images.NAME` is a camera, "
        "and the first camera is the lead camera. Any other key is a numeric source, `{from: next_state}`, or a "
        "list of those, whose columns are concatenated."
    )
    record: tuple[TopicName, ...] = Field(
        default=(), description="Topics to record in addition to those of the features. `*` is a wildcard."
    )
    devices: Devices = Field(
        default_factory=dict,
        description="The cameras, arms, pedals and simulator that Clapboard drives itself, keyed by a name that "
        "becomes part of their ROS names. `clapboard record` starts one node for each.",
    )
    calibration: str | None = Field(
        default=None,
        description="The path of the calibration file, relative to the rig file. If it is set, the file must exist. "
        "By default, `NAME.calibration.yaml` is read if it is beside the rig file `NAME.yaml`.",
    )
    gaps: GapLimits = Field(default_factory=GapLimits, description="The limits on dropouts and frame loss in a take.")
    episodes: SegmentationConfig = Field(
        default_factory=SegmentationConfig, description="How recordings are segmented into takes."
    )
    recorder: RecorderSettings = Field(
        default_factory=RecorderSettings, description="The file size, buffer size and free disk space of the recorder."
    )
    console: ConsoleSettings = Field(
        default_factory=ConsoleSettings, description="The task list and take counts that the console shows."
    )
    policy: PolicySettings | None = Field(
        default=None,
        description="The limits within which a policy can command the robot. `clapboard rollout` requires them.",
    )
    lerobot_python: str | None = Field(
        default=None,
        description="The path of the Python interpreter or virtual environment that has LeRobot, relative to the rig "
        "file. Policies and `lerobot` devices run in it. By default it is searched for.",
    )

    @field_validator("features", mode="before")
    @classmethod
    def _parse_features(cls, entries: Any) -> dict[str, Feature]:
        if not isinstance(entries, dict) or not entries:
            raise build_validation_error("list at least one feature, such as observation.state: {topic: /joint_states}")
        features = {str(key): _parse_feature(str(key), entry) for key, entry in entries.items()}
        for key, feature in features.items():
            if _uses_next_state(feature) and (STATE not in features or _uses_next_state(features[STATE])):
                raise build_validation_error(f"next_state needs an {STATE} that comes from a topic. Add one", key)
            if not key.startswith(ACTION) and any(part.delta for part in _list_parts(feature)):
                raise build_validation_error("'delta' applies only to an action. Remove it", key)
        return features

    @property
    def cameras(self) -> dict[str, Camera]:
        """The camera features, in file order. The first is the lead camera."""
        return {key: feature for key, feature in self.features.items() if isinstance(feature, Camera)}

    @property
    def sources(self) -> dict[str, tuple[Source, ...]]:
        """The sources of each numeric feature that has any. `next_state` parts are omitted; see `get_parts`."""
        return {
            key: sources
            for key, feature in self.features.items()
            if (sources := tuple(part for part in _list_parts(feature) if isinstance(part, Source)))
        }

    def get_parts(self, key: str) -> tuple[FeaturePart, ...]:
        """Return the sources and `next_state` entries of the feature `key`, in column order. A camera has none."""
        return _list_parts(self.features[key])

    def select_features(self, *keys: str) -> "Rig":
        """Return a copy with only those of the features `keys` that the rig has."""
        return self.model_copy(update={"features": {key: self.features[key] for key in keys if key in self.features}})

    def uses_next_state(self, key: str) -> bool:
        """Return whether the rig has the feature `key`, and any of its columns comes from the next row's state."""
        return key in self.features and _uses_next_state(self.features[key])

    @property
    def commands(self) -> tuple[Source, ...]:
        """The topics and fields that a policy's actions are published to. Empty if the rig has no `policy` section."""
        return (self.policy.commands or self.sources.get(ACTION, ())) if self.policy else ()

    @property
    def feature_topics(self) -> tuple[str, ...]:
        """The distinct topics of all features, cameras first."""
        topics = [camera.topic for camera in self.cameras.values()]
        topics += [source.topic for sources in self.sources.values() for source in sources]
        return tuple(dict.fromkeys(topics))

    @property
    def description_topics(self) -> tuple[str, ...]:
        """The distinct latched topics that pose sources need: static transforms and URDFs."""
        topics = (source.description_topic for sources in self.sources.values() for source in sources)
        return tuple(dict.fromkeys(filter(None, topics)))
