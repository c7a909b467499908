"""Derives the command of a pose source from a rig, and rejects one that cannot be controlled safely."""

import re
from typing import NamedTuple

from clapboard.common.names import STATE
from clapboard.errors import ClapboardError, format_choices
from clapboard.messages.field_path import iter_numeric_fields
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.serializer import serialize_message
from clapboard.rig.features import UNIT_CONVERSION_FACTORS, Source
from clapboard.rig.model import Rig
from clapboard.rig.policy import CommandMessage, PoseLimit
from clapboard.rig.poses import normalize_frame
from clapboard.rollout.poses.columns import PoseColumns
from clapboard.rollout.poses.effectors import (
    POSE_COMPONENTS,
    TWIST_COMPONENTS,
    EndEffector,
    PoseEffector,
    TwistEffector,
)

DEFAULT_POSE_TYPE = "geometry_msgs/msg/PoseStamped"
# The paths of the components below a Pose, a Transform and a Twist, in order of precedence.
_LAYOUTS = (
    *(
        (*(f"{position}.{axis}" for axis in "xyz"), *(f"{rotation}.{axis}" for axis in "xyzw"))
        for position, rotation in (("position", "orientation"), ("translation", "rotation"))
    ),
    TWIST_COMPONENTS,
)


class PoseCommand(NamedTuple):
    """How the pose columns of the action reach the robot."""

    effector: EndEffector
    type_name: str
    frame_id: str
    # The fields of the message, with the effector's axes as column names.
    message_source: Source
    # The source of observation.state that measures the pose. Only a twist without a workspace can do without one.
    state_source: Source | None
    # The frame that the measured pose must be in, or "" if that does not matter or is unknown.
    state_frame: str


def build_pose_command(rig: Rig, source: Source, message: CommandMessage, schema_text: str) -> PoseCommand:
    """Return the command for the pose `source` of `rig.commands`. `schema_text` defines the type of `message`."""
    topic = source.topic
    if source.tf:
        raise ClapboardError(
            f"The action's pose is read from {topic} with 'tf', so its command topic is unknown.",
            "Describe it, as in:\n"
            f"  policy:\n    commands: [{{topic: /target_pose, rotation: {source.rotation or 'quaternion'}}}]",
        )
    if source.delta and not message.type:
        raise ClapboardError(
            f"The command on {topic} can be a pose or a twist.",
            f"Give its type, as in:\n  policy:\n    messages:\n      {topic}: {{type: geometry_msgs/TwistStamped}}",
        )
    type_name = message.type or DEFAULT_POSE_TYPE
    paths, has_header = _find_message_paths(source, type_name, schema_text)
    is_twist = len(paths) == len(TWIST_COMPONENTS)
    limit = _require_limit(rig, topic, is_twist)
    state_source = _find_state_source(rig, source, limit)
    if state_source is None and (limit.min or not (is_twist and source.delta)):
        raise ClapboardError(
            f"The command on {topic} needs the measured pose, and {STATE} has none.",
            f"Add a source with 'tf' or 'rotation' to {STATE}.",
        )
    if state_source and not limit.min:
        raise ClapboardError(f"policy.poses: {topic} has no workspace.", "Give 'min' and 'max', each as [x, y, z].")

    action, is_streamed = PoseColumns(source, rig.commands), source.on_silence == "gap"
    effector: EndEffector = (
        TwistEffector(topic, action, limit, is_streamed, 1 / rig.fps)
        if is_twist
        else PoseEffector(topic, action, limit, is_streamed)
    )
    meters_per_unit = UNIT_CONVERSION_FACTORS["mm_to_m"] if source.convert == "mm_to_m" else 1.0
    message_source = Source(
        topic=topic,
        fields=paths,
        names=tuple(axis.name for axis in effector.axes),
        scale=(meters_per_unit,) * 3 + (1.0,) * (len(paths) - 3),
    )
    is_in_tool_frame = is_twist and source.delta == "tool"
    frame_id = _resolve_frame_id(topic, message, state_source, is_in_tool_frame) if has_header else ""
    state_frame = "" if is_in_tool_frame else normalize_frame(frame_id)
    return PoseCommand(effector, type_name, frame_id, message_source, state_source, state_frame)


def build_measurement_source(state_source: Source) -> Source:
    """Return the source of the same pose as `state_source`, in meters and with a quaternion."""
    # These two describe the message's unit, and the others the dataset's.
    convert = state_source.convert if state_source.convert in ("mm_to_m", "deg_to_rad") else None
    update = {"rotation": "quaternion", "convert": convert, "scale": 1.0, "offset": 0.0, "names": None}
    return state_source.model_copy(update=update)


def _find_message_paths(source: Source, type_name: str, schema_text: str) -> tuple[tuple[str, ...], bool]:
    """Return the paths of the one pose or twist that `source` selects in `type_name`, and whether it has a header."""
    codec = LiveDecoder(type_name, schema_text).codec
    tree = codec.read_layout(serialize_message(type_name, {}, {type_name: schema_text} if schema_text else None)).tree
    if source.fields and len(source.fields) == len(POSE_COMPONENTS):
        return source.fields, "header" in tree
    pattern = "|".join(rf"{re.escape(field)}(\..*)?" for field in source.fields or ()) or ".*"
    paths = [path for path, _ in iter_numeric_fields(tree, "") if re.fullmatch(pattern, path)]
    for layout in _LAYOUTS:
        prefixes = [path.removesuffix(layout[0]) for path in paths if path.endswith(layout[0])]
        candidates = [tuple(prefix + component for component in layout) for prefix in prefixes]
        if len(candidates := [candidate for candidate in candidates if set(candidate) <= set(paths)]) == 1:
            return candidates[0], "header" in tree
    raise ClapboardError(
        f"{type_name} on {source.topic} does not have exactly one pose or twist.",
        "Correct the type in policy.messages, or select the pose with 'fields'.",
    )


def _require_limit(rig: Rig, topic: str, is_twist: bool) -> PoseLimit:
    assert rig.policy
    limit = rig.policy.poses.get(topic)
    if limit is None or is_twist != bool(limit.max_acceleration):
        accelerations = ", max_acceleration: 1, max_angular_acceleration: 4" if is_twist else ""
        raise ClapboardError(
            f"policy.poses lacks the limits of a {'twist' if is_twist else 'pose'} for {topic}.",
            f"Give them in meters, radians and seconds, as in:\n  policy:\n    poses:\n      {topic}: "
            f"{{min: [0.2, -0.3, 0.05], max: [0.6, 0.3, 0.5], max_speed: 0.25, max_angular_speed: 1{accelerations}}}",
        )
    return limit


def _find_state_source(rig: Rig, source: Source, limit: PoseLimit) -> Source | None:
    """Return the state's pose that `limit` names, or else the one at the index of `source` among the commands."""
    state_poses = [state_source for state_source in rig.sources.get(STATE, ()) if state_source.is_pose]
    commands = [command for command in rig.commands if command.is_pose]
    poses_by_name = {pose.tf.child if pose.tf else pose.topic: pose for pose in state_poses}
    if limit.state in poses_by_name:
        return poses_by_name[limit.state]
    if limit.state or len(state_poses) not in (0, len(commands)):
        raise ClapboardError(
            f"It is unclear which pose of {STATE} measures {source.topic}.",
            "Give its child frame or topic as 'state' in policy.poses. "
            + format_choices(limit.state or source.topic, poses_by_name, "poses"),
        )
    return state_poses[commands.index(source)] if state_poses else None


def _resolve_frame_id(topic: str, message: CommandMessage, state_source: Source | None, is_in_tool_frame: bool) -> str:
    """Return the frame_id of the commands, which must be that of the measured pose if the rig names one."""
    frames = state_source.tf if state_source else None
    expected_frame = (frames.child if is_in_tool_frame else frames.parent) if frames else ""
    if not (frame_id := message.frame_id or expected_frame):
        raise ClapboardError(
            f"The frame of the commands on {topic} is unknown.",
            "Give the one that the robot expects, as in:\n"
            f"  policy:\n    messages:\n      {topic}: {{frame_id: base_link}}",
        )
    if expected_frame and normalize_frame(frame_id) != expected_frame:
        raise ClapboardError(
            f"The commands on {topic} are in '{frame_id}', but {STATE} measures that pose with '{expected_frame}'.",
            "Use one frame for both, since limits and ramps start from the measured pose.",
        )
    return frame_id
