"""What a pose source reads: the input columns, and where a pose or a twist is among a message's columns."""

import re
from collections.abc import Sequence
from dataclasses import replace

from clapboard.common.text import format_truncated_list
from clapboard.errors import MAX_LISTED_CHOICES, ClapboardError
from clapboard.messages.streams import NumericData
from clapboard.rig.features import Source, TopicTimingConfig
from clapboard.rig.poses import normalize_frame
from clapboard.timeline.poses.models import ChainLink, ColumnFactor, PoseModel, TwistModel
from clapboard.timeline.poses.tf_reader import mask_valid_poses
from clapboard.timeline.poses.transforms import POSE_WIDTH

_INPUT_KEYS = {*TopicTimingConfig.model_fields, "fields", "method", "on_silence"}
_QUATERNION_FIELD_PATTERN = re.compile(r"(?:orientation|rotation)\.w$")
_TWIST_FIELD_PATTERN = re.compile(r"linear\.x$")
_TWIST_PATHS = tuple(f"{part}.{axis}" for part in ("linear", "angular") for axis in "xyz")


def build_input_source(source: Source, joints: Sequence[str] = ()) -> Source:
    """Return the source of the unconverted input columns of the pose `source`. `joints` are those of its URDF."""
    settings = source.model_dump(include=_INPUT_KEYS)
    if joints:
        return Source(
            **settings, joints=tuple(joints), convert="deg_to_rad" if source.convert == "deg_to_rad" else None
        )
    return Source(**settings)


def build_constant_source(source: Source) -> Source:
    """Return an input source that needs no message, for a `source` whose chain has no moving part."""
    return Source(topic=source.topic, names=("constant",), on_silence="hold", initial=0)


def build_empty_twist_source(source: Source) -> Source:
    """Return the input source of a twist `source` that has no message to name its columns."""
    return build_input_source(source).model_copy(update={"names": _TWIST_PATHS})


def get_frame(message: object) -> str:
    """Return the `header.frame_id` of the decoded `message`, or "" if it has none."""
    return normalize_frame(str(getattr(getattr(message, "header", None), "frame_id", "")))


def select_message_model(source: Source, data: NumericData, frame: str = "") -> PoseModel | TwistModel:
    """Return the model of the one pose, orientation or twist among the columns of `data`. A pose takes precedence.

    `frame` is the messages' `frame_id`. Raises ClapboardError if there is none, or more than one.
    """
    column_by_name = {name: column for column, name in enumerate(data.names)}

    def find_columns(pattern: re.Pattern[str], name: str, paths: Sequence[str]) -> tuple[int, ...]:
        """Return the columns of `paths`, relative to the message that contains `name`. Empty unless it has all."""
        names = [pattern.sub("", name) + path for path in paths]
        is_complete = pattern.search(name) and column_by_name.keys() >= set(names)
        return tuple(column_by_name[name] for name in names) if is_complete else ()

    poses, orientations = [], []
    for quaternion in data.quaternion_columns:
        for part in ("position", "translation"):
            paths = [f"{part}.{axis}" for axis in "xyz"]
            if position := find_columns(_QUATERNION_FIELD_PATTERN, data.names[quaternion[-1]], paths):
                poses.append(position + quaternion)
        orientations.append(quaternion)
    twists = [columns for name in data.names if (columns := find_columns(_TWIST_FIELD_PATTERN, name, _TWIST_PATHS))]
    if not orientations and len(source.fields or ()) == len(data.names) == POSE_WIDTH:
        poses.append(tuple(range(POSE_WIDTH)))
    candidates = poses or orientations or (twists if source.delta else [])
    if len(candidates) != 1:
        subject = "pose or twist" if source.delta else "pose"
        raise ClapboardError(
            f"{source.topic} has {'more than one' if candidates else 'no'} {subject}.",
            "Select one with 'fields', as a path to a pose or as the seven paths of x, y, z, qx, qy, qz and qw. "
            f"The values are: {format_truncated_list(data.names, MAX_LISTED_CHOICES)}.",
        )
    if not (poses or orientations):
        return TwistModel(candidates[0])
    return PoseModel((ChainLink(ColumnFactor(candidates[0])),), frame, has_position=bool(poses))


def prepare_pose_columns(data: NumericData, model: PoseModel | TwistModel) -> NumericData:
    """Return `data` with the quaternion of a message's `model` marked, and without the samples where it is invalid."""
    if isinstance(model, TwistModel) or not isinstance(factor := model.links[0].factor, ColumnFactor):
        return data
    x, y, z, w = factor.columns[-4:]
    streams, warnings = [], list(data.warnings)
    for stream in data.streams:
        is_valid = mask_valid_poses(stream.values[:, [x, y, z, w]])
        if not is_valid.all():
            warnings.append(
                f"{data.topic}: excluded {(~is_valid).sum()} samples whose quaternion is not of unit length."
            )
            stream = replace(stream, times=stream.times.select_samples(is_valid), values=stream.values[is_valid])
        if len(stream.times):
            streams.append(stream)
    return replace(data, streams=tuple(streams), quaternion_columns=((x, y, z, w),), warnings=tuple(warnings))
