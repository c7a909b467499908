"""Finds the candidates in a numeric topic, from the structure of its messages and not only from their type's name."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np

from clapboard.errors import ClapboardError
from clapboard.messages.column_selection import JOINT_ARRAY_NAMES, find_joint_names
from clapboard.messages.streams import NumericData
from clapboard.rig.poses import normalize_frame
from clapboard.station.rig_generator.names import (
    Role,
    find_arm_side,
    has_any_word,
    infer_role,
    is_end_effector_name,
    is_scene_name,
)
from clapboard.station.rig_generator.numeric.candidates import Candidate, Column, Kind
from clapboard.station.topic_sample import TopicSample
from clapboard.timeline.poses.branches import select_reference
from clapboard.timeline.poses.tf_reader import mask_valid_poses

# A longer array is a sensor's raw data and not joints.
MAX_ARRAY_JOINT_COUNT = 128
MAX_GRIPPER_JOINT_COUNT = 2
# The field paths of the position and the orientation in each type of pose.
_POSE_PATHS = {
    "Pose": ("position", "orientation"),
    "PoseStamped": ("pose.position", "pose.orientation"),
    "PoseWithCovarianceStamped": ("pose.pose.position", "pose.pose.orientation"),
    "Odometry": ("pose.pose.position", "pose.pose.orientation"),
    "Transform": ("translation", "rotation"),
    "TransformStamped": ("transform.translation", "transform.rotation"),
}
# The types whose default columns are used unchanged.
_KINDS_BY_TYPE = {
    "Twist": Kind.TWIST,
    "TwistStamped": Kind.TWIST,
    "Wrench": Kind.WRENCH,
    "WrenchStamped": Kind.WRENCH,
    "Imu": Kind.SENSOR,
    "Pose2D": Kind.SENSOR,
}
# The arrays of a controller's state, under their current and their deprecated names.
_CONTROLLER_FIELDS = {Role.COMMAND: ("reference", "desired"), Role.STATE: ("feedback", "actual")}
# The fields that hold joint positions without names, or one joint's position in an array of motors.
_POSITION_FIELD_PATTERN = re.compile(r"(joint_?)?(q|qpos|pos|positions?|angles?)|joints?|cmd")
# A `data` array is used as the state only if its topic has one of these words, and none of _OTHER_QUANTITY_WORDS.
_STATE_ARRAY_WORDS = {"state", "states", "joint", "joints", "qpos", "position", "positions"}
_VELOCITY_WORDS = {"vel", "velocity", "velocities", "speed", "effort", "efforts", "torque", "torques"}
_OTHER_QUANTITY_WORDS = _VELOCITY_WORDS | {"force", "temperature", "voltage", "error", "enable", "enabled", "battery"}
# Where a gripper's opening is, best first: in goals of control_msgs and Franka, in Robotiq's registers, or bare.
_GRIPPER_PATHS = (
    "goal.command.position", "command.position", "goal.width", "position", "width", "rPR", "gPO", "cmd", "data",
)  # fmt: skip
# The field of a gripper command, by type, for a live topic that has a publisher and has not sent a message.
_SILENT_GRIPPER_PATHS = {
    "Float32": "data",
    "Float64": "data",
    "Float64MultiArray": "data[0]",
    "GripperCommand": "position",
}


def iter_candidates(topic: TopicSample) -> Iterator[Candidate]:
    """Yield each way to use `topic` in a feature. Raises ClapboardError if it has joints or a pose but no values."""
    role, type_name = infer_role(topic.name, topic.short_type_name), topic.short_type_name
    if not topic.messages:
        return
    message = topic.messages[-1]
    if type_name in _POSE_PATHS:
        yield _build_pose(topic, role)
    elif kind := _KINDS_BY_TYPE.get(type_name):
        yield Candidate(topic, role, kind, _read_columns(topic), is_velocity=kind != Kind.SENSOR)
    elif any(find_joint_names(message) for message in topic.messages):
        yield from _iter_controller_candidates(topic) if _is_controller_state(message) else _iter_joints(topic, role)
    elif candidate := _find_gripper(topic, role) or _find_array(topic, role) or _find_motor_array(topic, role):
        yield candidate


def find_silent_gripper_command(topic: TopicSample) -> Candidate | None:
    """Return a candidate without samples, if the name and type of `topic` are those of a gripper's command."""
    path = _SILENT_GRIPPER_PATHS.get(topic.short_type_name)
    if not path or not _is_gripper_topic(topic) or infer_role(topic.name, topic.short_type_name) != Role.COMMAND:
        return None
    return Candidate(
        topic, Role.COMMAND, Kind.GRIPPER, [Column(_build_gripper_name(topic), path, topic, is_gripper=True)]
    )


def _build_pose(topic: TopicSample, role: Role) -> Candidate:
    """Return the pose in `topic`. Raises ClapboardError if it is not the robot's, or has no valid sample."""
    if is_scene_name(topic.name) and (role == Role.STATE or has_any_word(topic.name, {"object", "objects"})):
        raise ClapboardError("its name suggests the pose of an object or of the operator, not of the robot")
    position_path, orientation_path = _POSE_PATHS[topic.short_type_name]
    paths = [f"{position_path}.{axis}" for axis in "xyz"] + [f"{orientation_path}.{axis}" for axis in "xyzw"]
    if not (columns := _read_columns(topic, fields=paths)):
        raise ClapboardError("its messages contain no finite pose")
    values = np.stack([column.values for column in columns], axis=1)
    quaternions = values[mask_valid_poses(values), 3:]
    frame = normalize_frame(_find_value(topic.messages[-1], "header.frame_id") or "")
    if not len(quaternions):
        comments = ["Only its position is used, since its quaternions are not of unit length."]
        return Candidate(topic, role, Kind.POSE, columns[:3], {"fields": paths[:3]}, comments, frame=frame)
    return Candidate(topic, role, Kind.POSE, columns[:3], frame=frame, orientation=select_reference(quaternions))


def _is_controller_state(message: dict[str, Any]) -> bool:
    return any(_find_value(message, f"{name}.positions") is not None for name in _CONTROLLER_FIELDS[Role.COMMAND])


def _iter_controller_candidates(topic: TopicSample) -> Iterator[Candidate]:
    """Yield a trajectory controller's reference as a command, and its feedback as a state."""
    for role, field_names in _CONTROLLER_FIELDS.items():
        kind = Kind.CONTROLLER_REFERENCE if role == Role.COMMAND else Kind.OTHER_JOINTS
        for name in field_names:
            settings = {"fields": [f"{name}.positions"]}
            if name in topic.messages[-1] and (candidate := _find_named_joints(topic, role, kind, settings)):
                yield candidate
                break


def _iter_joints(topic: TopicSample, role: Role) -> Iterator[Candidate]:
    """Yield the first of the topic's positions, velocities and efforts that has values."""
    message, is_jog = topic.messages[-1], topic.short_type_name == "JointJog"
    is_nested = "points" in message or "interface_values" in message
    quantities = [name for name, keys in JOINT_ARRAY_NAMES.items() if is_nested or not message.keys().isdisjoint(keys)]
    kind = Kind.JOINT_STATE if "name" in message else Kind.OTHER_JOINTS
    candidates = []
    for quantity in quantities:
        if candidate := _find_named_joints(topic, role, kind, {} if quantity == "position" else {"field": quantity}):
            candidate.is_velocity = quantity != "position" or is_jog
            candidates.append(candidate)
            # A command can fill the arrays that it does not use with zeros.
            if role != Role.COMMAND or not candidate.is_constant:
                yield candidate
                return
    if quantities and not candidates:
        raise ClapboardError("its messages contain no joint values")
    yield from candidates[:1]


def _find_named_joints(topic: TopicSample, role: Role, kind: Kind, settings: dict[str, Any]) -> Candidate | None:
    """Return the joints that have finite values when read with `settings`, or None if no joint has."""
    data = topic.read_numeric_data(**settings)
    columns = _build_columns(topic, data)
    if len(columns) < len(data.names):
        # A sample with any non-finite joint is dropped whole, so each joint is tested alone.
        names = [name for name in data.names if topic.read_numeric_data(joints=(name,), **settings).streams]
        columns = _read_columns(topic, joints=names, **settings) if names else []
    if not columns:
        return None
    omitted_names = [name for name in data.names if all(column.name != name for column in columns)]
    comments = [f"Omitted, since they are never finite: {', '.join(omitted_names)}."] if omitted_names else []
    return Candidate(topic, role, kind, columns, settings, comments)


def _find_gripper(topic: TopicSample, role: Role) -> Candidate | None:
    """Return the one number that a gripper's topic holds, or that a message holds for the joint in its `name`."""
    joint_names = {message["name"] for message in topic.messages if isinstance(message.get("name"), str)}
    if len(joint_names) > 1:
        return None
    is_named_gripper = any(map(is_end_effector_name, joint_names))
    if not is_named_gripper and not _is_gripper_topic(topic):
        return None
    for path in _GRIPPER_PATHS:
        value = _find_value(topic.messages[-1], path)
        if _is_number_array(value) and len(value) == 1:
            path, value = f"{path}[0]", value[0]
        if isinstance(value, int | float | np.number):
            name = joint_names.pop() if is_named_gripper else _build_gripper_name(topic)
            columns = _read_columns(topic, [path], fields=[path], names=[name])
            return Candidate(topic, role, Kind.GRIPPER, columns) if columns else None
    return None


def _is_gripper_topic(topic: TopicSample) -> bool:
    is_gripper = is_end_effector_name(topic.name) or is_end_effector_name(topic.short_type_name)
    return is_gripper and not has_any_word(topic.name, _OTHER_QUANTITY_WORDS)


def _build_gripper_name(topic: TopicSample) -> str:
    return f"{side}_gripper" if (side := find_arm_side(topic.name)) else "gripper"


def _find_array(topic: TopicSample, role: Role) -> Candidate | None:
    """Return the joints of a message that has an array of positions and no names."""
    is_velocity = has_any_word(topic.name, _VELOCITY_WORDS)
    paths = [key for key in topic.messages[-1] if _POSITION_FIELD_PATTERN.fullmatch(key)]
    is_state_array = has_any_word(topic.name, _STATE_ARRAY_WORDS) and not has_any_word(
        topic.name, _OTHER_QUANTITY_WORDS
    )
    if re.fullmatch(r"Float\d+MultiArray", topic.short_type_name) and (role != Role.STATE or is_state_array):
        paths.append("data")
    if topic.short_type_name == "JointState" and role == Role.COMMAND:
        paths += ["velocity", "effort"]
    for path in paths:
        length = max(
            (len(array) for message in topic.messages if _is_number_array(array := message.get(path))), default=0
        )
        if 0 < length <= MAX_ARRAY_JOINT_COUNT:
            names = [f"{'state' if role == Role.STATE else 'command'}_{index}" for index in range(length)]
            # Raises if the arrays differ in length.
            columns = _read_columns(topic, [f"{path}[{index}]" for index in range(length)], fields=[path], names=names)
            is_velocity |= path in _VELOCITY_WORDS
            return (
                Candidate(topic, role, Kind.ARRAY, columns, is_velocity=is_velocity, array_path=path)
                if columns
                else None
            )
    return None


def _find_motor_array(topic: TopicSample, role: Role) -> Candidate | None:
    """Return the joints of a message that has one nested message per motor, as Unitree's LowState and LowCmd have."""
    for array_name, motors in topic.messages[-1].items():
        if (
            not isinstance(motors, list)
            or not 0 < len(motors) <= MAX_ARRAY_JOINT_COUNT
            or not isinstance(motors[0], dict)
        ):
            continue
        for key, value in motors[0].items():
            if isinstance(value, float) and _POSITION_FIELD_PATTERN.fullmatch(key):
                paths = [f"{array_name}[{index}].{key}" for index in range(len(motors))]
                names = [f"motor_{index}" for index in range(len(motors))]
                columns = _read_columns(topic, paths, fields=paths, names=names)
                return Candidate(topic, role, Kind.ARRAY, columns) if columns else None
    return None


def _read_columns(topic: TopicSample, selectors: list[str] | None = None, **source_keys: Any) -> list[Column]:
    """Return the columns that a rig source with `source_keys` reads. `selectors` defaults to their names."""
    return _build_columns(topic, topic.read_numeric_data(**source_keys), selectors)


def _build_columns(topic: TopicSample, data: NumericData, selectors: list[str] | None = None) -> list[Column]:
    """Return the columns of `data` that have samples, in order. A trajectory's points are at their execution times."""
    # An arm's topic can be named after its gripper too, so the topic's name counts only for a few values.
    is_gripper_topic = len(data.names) <= MAX_GRIPPER_JOINT_COUNT and is_end_effector_name(topic.name)
    columns = {}
    for stream in data.streams:
        times_ns = stream.times.receive_ns + (0 if stream.time_from_start_ns is None else stream.time_from_start_ns)
        order = np.argsort(times_ns, kind="stable")
        for index, values in zip(stream.columns, stream.values[order].T, strict=True):
            name, selector = data.names[index], (selectors or data.names)[index]
            is_gripper = is_gripper_topic or is_end_effector_name(name)
            columns[index] = Column(name, selector, topic, is_gripper, times_ns[order], values)
    return [columns[index] for index in sorted(columns)]


def _find_value(message: Any, path: str) -> Any:
    """Return the value at the dotted `path` of the decoded `message`, or None if it has no such field."""
    for key in path.split("."):
        message = message.get(key) if isinstance(message, dict) else None
    return message


def _is_number_array(value: Any) -> TypeGuard[Sequence[float]]:
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "f")
    return isinstance(value, list) and all(isinstance(element, int | float) for element in value)
