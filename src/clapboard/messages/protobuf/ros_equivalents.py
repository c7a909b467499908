"""Presents well-known protobuf types as their ROS equivalents, so that no other module has to know them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from clapboard.messages.column_selection import JOINT_ARRAY_NAMES
from clapboard.messages.protobuf.nodes import (
    Attribute,
    Column,
    Node,
    Number,
    NumberArray,
    Repeated,
    Struct,
    Text,
    ValueSink,
    require_uniform,
)
from clapboard.messages.schema import HEADER_TYPE, SEQUENCE_LENGTH, STRING_TYPE, TIME_TYPE, Field

# Where a message's capture time can be, in order of preference. Trossen's SDK has `ts.realtime`.
_STAMP_PATHS = (("timestamp",), ("stamp",), ("header", "stamp"), ("header", "timestamp"), ("ts", "realtime"))
# Types, without their package, whose arrays hold joints although they name none: ABC's two and Trossen's.
_NAMELESS_JOINT_TYPES = ("RobotState", "GripperState", "JointState")
_JOINT_ARRAY_NAMES = JOINT_ARRAY_NAMES | {"effort": ("effort", "efforts", "torque")}
_ZERO_TIME = Struct(TIME_TYPE, {"sec": Number("q", 0), "nanosec": Number("i", 0)})


@dataclass(frozen=True)
class _Unset(Node):
    """A field that the ROS type has and the protobuf type lacks."""

    node: Node

    def read(self, column: Column, sink: ValueSink) -> Any:
        return self.node.read(None, sink)

    def build_field(self, name: str) -> Field:
        return self.node.build_field(name)


@dataclass(frozen=True)
class _SingleElementList(Repeated):
    """A list that holds the message itself."""

    def read(self, column: Column, sink: ValueSink) -> list[Any]:
        return [self.element.read(column, sink)]


@dataclass(frozen=True)
class _JointValues(Node):
    """The optional number `value` of each joint in a list. It is empty if no joint has it, as in ROS."""

    value: Attribute

    def read(self, column: Column, sink: ValueSink) -> list[Any]:
        name, has_presence = self.value.name, self.value.has_presence
        columns = [sink.read_attribute(joint, name, has_presence) for joint in sink.split_elements(column)]
        return [self.value.node.read(values, sink) for values in columns] if any(columns) else []

    def build_field(self, name: str) -> Field:
        return self.value.build_field(name)._replace(length=SEQUENCE_LENGTH)


@dataclass(frozen=True)
class _GeneratedJointNames(Node):
    """`joint_0`, `joint_1` and so on for the values of `arrays`, as Trossen's SDK names them."""

    arrays: tuple[Attribute, ...]
    is_gripper: bool

    def read(self, column: Column, sink: ValueSink) -> list[str]:
        columns = filter(None, (sink.read_attribute(column, array.name, False) for array in self.arrays))
        count = next(filter(None, (require_uniform(map(len, values)) for values in columns)), 0)
        sink.count_fields(count)
        if self.is_gripper and count == 1:
            return ["gripper"]
        return [f"{'gripper' if self.is_gripper else 'joint'}_{index}" for index in range(count)]

    def build_field(self, name: str) -> Field:
        return Field(name, STRING_TYPE, SEQUENCE_LENGTH)


def find_stamp(message: Struct) -> Node | None:
    """Return the node of the capture time of `message`, or None if it has none."""
    return next(filter(None, (_find_time(message, path) for path in _STAMP_PATHS)), None)


def convert_to_ros(message: Struct) -> Struct:
    """Return the ROS equivalent of `message`, or `message` itself if it has none."""
    if convert := _FOXGLOVE_CONVERTERS.get(message.type_name):
        try:
            return convert(message)
        except KeyError:
            return message  # A type of that name with other fields is read like any custom type.
    if isinstance(_get_content(message.fields.get("data")), Text) and set(message.fields) <= {"data", "timestamp"}:
        return replace(message, type_name="std_msgs/msg/String")
    return _convert_joint_arrays(message) or message


def _get_content(node: Node | None) -> Node | None:
    return node.node if isinstance(node, Attribute) else None


def _find_time(node: Node | None, path: tuple[str, ...]) -> Node | None:
    """Return a node that reads the time at the field names `path` below `node`, or None if there is no such time."""
    if not isinstance(node, Struct):
        return None
    if not path:
        return node if node.type_name == TIME_TYPE else None
    if not isinstance(field := node.fields.get(path[0]), Attribute) or not (time := _find_time(field.node, path[1:])):
        return None
    # An unset time reads as zero, so its presence need not be tested.
    return Attribute(field.name, time)


def _build_header(message: Struct, frame_field: str = "frame_id") -> Struct:
    stamp, frame_id = find_stamp(message) or _Unset(_ZERO_TIME), message.fields.get(frame_field, _Unset(Text()))
    return Struct(HEADER_TYPE, {"stamp": stamp, "frame_id": frame_id})


def _get_list(message: Struct, name: str) -> Struct:
    """Return the element type of the repeated message field `name`, or raise KeyError."""
    content = _get_content(message.fields[name])
    if not isinstance(content, Repeated) or not isinstance(content.element, Struct):
        raise KeyError(name)
    return content.element


def _convert_joint_arrays(message: Struct) -> Struct | None:
    """Return a JointState for a type with an array of joint positions, or None. It retains the type's own fields."""
    fields, short_name = message.fields, message.type_name.rpartition(".")[2]
    arrays = {
        quantity: field
        for quantity, names in _JOINT_ARRAY_NAMES.items()
        for name in reversed(names)
        if isinstance(field := fields.get(name), Attribute) and isinstance(field.node, NumberArray)
    }
    name_lists = (fields.get(name) for name in ("name", "names", "joint_names"))
    names = next((field for field in name_lists if _is_text_list(_get_content(field))), None)
    if "position" not in arrays or not (names or short_name in _NAMELESS_JOINT_TYPES):
        return None
    names = names or _GeneratedJointNames(tuple(arrays.values()), short_name == "GripperState")
    empty_arrays = dict.fromkeys(_JOINT_ARRAY_NAMES, _Unset(NumberArray("d")))
    ros_fields = {"header": _build_header(message), "name": names, **empty_arrays, **arrays}
    other_fields = {name: node for name, node in fields.items() if name not in {*ros_fields, "timestamp", "ts"}}
    return Struct("sensor_msgs/msg/JointState", ros_fields | other_fields)


def _is_text_list(node: Node | None) -> bool:
    return isinstance(node, Repeated) and isinstance(node.element, Text)


def _convert_joint_states(message: Struct) -> Struct:
    """Return a JointState view of `message`, with one array for each numeric field of its list `joints`."""
    joint = _get_list(message, "joints")
    arrays = {
        name: Attribute("joints", _JointValues(field))
        for name, field in joint.fields.items()
        if isinstance(field, Attribute) and isinstance(field.node, Number)
    }
    names = Attribute("joints", Repeated(joint.fields["name"]))
    return Struct("sensor_msgs/msg/JointState", {"header": _build_header(message), "name": names, **arrays})


def _convert_transform(message: Struct) -> Struct:
    """Return a TransformStamped. A transform that sets no translation is a pure rotation."""
    translation = message.fields["translation"]
    if isinstance(translation, Attribute):
        translation = replace(translation, has_presence=False)
    transform = {"translation": translation, "rotation": message.fields["rotation"]}
    fields = {
        "header": _build_header(message, "parent_frame_id"),
        "child_frame_id": message.fields["child_frame_id"],
        "transform": Struct("geometry_msgs/msg/Transform", transform),
    }
    return Struct("geometry_msgs/msg/TransformStamped", fields)


def _convert_transform_list(message: Struct) -> Struct:
    transforms = Attribute("transforms", Repeated(_convert_transform(_get_list(message, "transforms"))))
    return Struct("tf2_msgs/msg/TFMessage", {"transforms": transforms})


def _convert_single_transform(message: Struct) -> Struct:
    """Return a TFMessage and not a TransformStamped, because one topic usually carries many frames."""
    return Struct("tf2_msgs/msg/TFMessage", {"transforms": _SingleElementList(_convert_transform(message))})


def _convert_odometry(message: Struct) -> Struct:
    twist = {"linear": message.fields["linear_velocity"], "angular": message.fields["angular_velocity"]}
    fields = {
        "header": _build_header(message),
        "child_frame_id": message.fields["body_frame_id"],
        "pose": Struct("geometry_msgs/msg/PoseWithCovariance", {"pose": message.fields["pose"]}),
        "twist": Struct("geometry_msgs/msg/TwistWithCovariance", {"twist": Struct("geometry_msgs/msg/Twist", twist)}),
    }
    return Struct("nav_msgs/msg/Odometry", fields)


def _add_header(type_name: str, field_name: str) -> Callable[[Struct], Struct]:
    """Return a converter to the ROS type `type_name`, which has a header and the message's field `field_name`."""
    return lambda message: Struct(type_name, {"header": _build_header(message), field_name: message.fields[field_name]})


_FOXGLOVE_CONVERTERS: Mapping[str, Callable[[Struct], Struct]] = {
    "foxglove.JointStates": _convert_joint_states,
    "foxglove.Pose": lambda message: replace(message, type_name="geometry_msgs/msg/Pose"),
    "foxglove.PoseInFrame": _add_header("geometry_msgs/msg/PoseStamped", "pose"),
    "foxglove.PosesInFrame": _add_header("geometry_msgs/msg/PoseArray", "poses"),
    "foxglove.FrameTransform": _convert_single_transform,
    "foxglove.FrameTransforms": _convert_transform_list,
    "foxglove.Odometry": _convert_odometry,
}
