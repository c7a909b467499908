"""Selects the numeric fields of a message that a source of the rig refers to, by joint name or by field path."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from clapboard.common.limits import MAX_COLUMNS, require_within_limit
from clapboard.errors import ClapboardError
from clapboard.messages.deserializer import FieldTree
from clapboard.messages.field_path import NumericField, StructSlice, is_array, iter_numeric_fields, resolve_field_path

if TYPE_CHECKING:
    from clapboard.rig.features import Source

# The arrays that can hold each `field` of a source. JointTrajectoryPoint and JointJog use the plural names.
JOINT_ARRAY_NAMES = {
    "position": ("position", "positions", "displacements"),
    "velocity": ("velocity", "velocities"),
    "effort": ("effort",),
}
# Leading path components that only wrap their content, and are omitted from default column names.
_WRAPPER_PREFIX_PATTERN = re.compile(r"^(?:(?:pose|twist|wrench|transform|accel|point|vector|quaternion)\.)+")

# A path up to its first subscript, if a field follows that.
_FIRST_ELEMENT_PATTERN = re.compile(r"[^\[]+\[[^\]]+\](?=\.)")


class SampleLayout(NamedTuple):
    """The fields that make up one sample. A trajectory has one sample per point, and other messages have one."""

    # By joint name or field path.
    fields: dict[str, NumericField]
    # The seconds and nanoseconds of a trajectory point's `time_from_start`.
    time_from_start: tuple[NumericField, NumericField] | None = None
    # Those of the sample's own timestamp, in a message that has none, such as a list of transforms.
    stamp: tuple[NumericField, NumericField] | None = None
    # The velocities and the accelerations of a trajectory point's positions, by joint name. Either may be empty.
    derivatives: tuple[dict[str, NumericField], ...] = ()


def find_joint_names(tree: FieldTree) -> list[str] | None:
    """Return the message's joint names, or None if its type has no such field."""
    for key in ("name", "joint_names"):
        if isinstance(names := tree.get(key), list) and all(isinstance(name, str) for name in names):
            return names
    return None


def selects_by_joint_name(tree: FieldTree, source: "Source") -> bool:
    """Return whether `source` matches columns by joint name, so that a message may hold any subset in any order."""
    if source.joints:
        return True
    joint_names = find_joint_names(tree)
    if joint_names is None:
        return False
    if not source.fields:
        return _is_trajectory(tree) or "interface_values" in tree or _find_joint_array(tree, source.field) is not None
    if source.names and not joint_names:
        return False
    path = source.fields[0]
    return len(source.fields) == 1 and is_array(resolve_field_path(tree, path)) and ":" not in path


def select_joint_samples(tree: FieldTree, source: "Source") -> list[SampleLayout]:
    """Return the samples of `source` in the message, by joint name. Empty if it has no value for those joints."""
    if (joint_names := find_joint_names(tree)) is None:
        raise ClapboardError(
            "its messages do not name their joints, so 'joints' cannot select from them. "
            "Write 'names' instead, in the order of the values."
        )
    require_within_limit(len(joint_names), MAX_COLUMNS, "The number of joints")
    if source.joints and set(source.joints).isdisjoint(joint_names):
        return []
    if source.fields:
        if len(source.fields) != 1 or not is_array(array := resolve_field_path(tree, source.fields[0])):
            raise ClapboardError("with 'joints', 'fields' must be one array that has a value per joint.")
        return _match_joints(joint_names, array, source.fields[0], source)
    if _is_trajectory(tree):
        return [
            sample._replace(
                time_from_start=_get_time_from_start(point), derivatives=_find_derivatives(point, joint_names, source)
            )
            for point in tree["points"]
            for sample in _match_joints(joint_names, _require_joint_array(point, source.field), source.field, source)
        ]
    if "interface_values" in tree:  # control_msgs/DynamicJointState
        fields_by_joint = {
            name: interfaces["values"][interfaces["interface_names"].index(source.field)]
            for name, interfaces in zip(joint_names, tree["interface_values"], strict=False)
            if source.field in interfaces["interface_names"][: len(interfaces["values"])]
        }
        return _match_joints(list(fields_by_joint), list(fields_by_joint.values()), source.field, source)
    return _match_joints(joint_names, _require_joint_array(tree, source.field), source.field, source)


def select_field_samples(tree: FieldTree, source: "Source") -> list[SampleLayout]:
    """Return one sample of the numbers at `source.fields`, or of every signal in the message if that is not set.

    The list is empty if this message lacks a selected element, or a selected array is empty.
    """
    selected: dict[str, NumericField] = {}
    for path in source.fields or [""]:
        node = resolve_field_path(tree, path)
        if node is None or (is_array(node) and not len(node)):
            return []
        if isinstance(node, str):
            raise ClapboardError(f"'{path}' is text, not a number.")
        fields = dict(islice(iter_numeric_fields(node, path), MAX_COLUMNS + 1))
        if duplicate := next((name for name in fields if name in selected), None):
            raise ClapboardError(f"'fields' selects '{duplicate}' twice. Remove one.")
        selected |= fields
        require_within_limit(len(selected), MAX_COLUMNS, "The number of values")
        # A bare array does not identify its joints, and a wrong guess would pair each action with the wrong state.
        is_bare_array = is_array(node if path else tree.get("data")) and not isinstance(node, StructSlice)
        if is_bare_array and fields and not source.names:
            raise ClapboardError(
                f"its {len(fields)} values have no names. List them in order under 'names' in the rig."
            )
    return [SampleLayout(selected, stamp=_find_element_stamp(tree, next(iter(selected))))] if selected else []


def find_child_frames(tree: FieldTree) -> list[str]:
    """Return the `child_frame_id` of each transform, if the message is a list of transforms."""
    transforms = tree.get("transforms")
    elements = transforms if isinstance(transforms, list) else ()
    return [
        element["child_frame_id"] for element in elements if isinstance(element, dict) and "child_frame_id" in element
    ]


def find_header_frame(tree: FieldTree) -> str:
    """Return the message's `header.frame_id` without a leading slash, or "" if it has none or is a counter."""
    header = tree.get("header")
    frame = header.get("frame_id") if isinstance(header, dict) else None
    return frame.lstrip("/") if isinstance(frame, str) and not frame.isdecimal() else ""


def make_default_names(paths: Sequence[str], source: "Source") -> tuple[str, ...]:
    """Return column names for the fields at `paths`, for a `source` that has no `names`."""
    if list(paths) == ["data"]:
        return (source.topic.strip("/").replace("/", "_"),)
    short_names = tuple(_WRAPPER_PREFIX_PATTERN.sub("", path) for path in paths)
    return short_names if not source.fields and len(set(short_names)) == len(short_names) else tuple(paths)


def find_quaternion_columns(paths: Sequence[str]) -> tuple[tuple[int, int, int, int], ...]:
    """Return the indexes in `paths` of the x, y, z and w fields of each complete quaternion."""
    index_by_path = {path: index for index, path in enumerate(paths)}
    quaternions = []
    for path in paths:
        if path == "w" or path.endswith(".w"):
            x, y, z = (index_by_path.get(path[:-1] + axis) for axis in "xyz")
            if x is not None and y is not None and z is not None:
                quaternions.append((x, y, z, index_by_path[path]))
    return tuple(quaternions)


def _find_element_stamp(tree: FieldTree, path: str) -> tuple[NumericField, NumericField] | None:
    """Return the `header.stamp` of the list element that contains `path`, unless the message has its own header."""
    if "header" in tree or not (match := _FIRST_ELEMENT_PATTERN.match(path)):
        return None
    element = resolve_field_path(tree, match[0])
    header = element.get("header") if isinstance(element, dict) else None
    fields = [field for _, field in iter_numeric_fields(header.get("stamp"), "")] if isinstance(header, dict) else []
    return (fields[0], fields[1]) if len(fields) == 2 else None


def _is_trajectory(tree: FieldTree) -> bool:
    points = tree.get("points")
    return isinstance(points, list) and all(isinstance(point, dict) and "positions" in point for point in points)


def _find_derivatives(
    point: FieldTree, joint_names: list[str], source: "Source"
) -> tuple[dict[str, NumericField], ...]:
    """Return `SampleLayout.derivatives` of the trajectory's `point`, which is () unless `source` reads positions."""
    if source.field != "position":
        return ()
    arrays: list[Any] = [point.get("velocities"), point.get("accelerations")]
    return tuple(
        dict(zip(joint_names, array, strict=True)) if is_array(array) and len(array) == len(joint_names) else {}
        for array in arrays
    )


def _get_time_from_start(point: FieldTree) -> tuple[NumericField, NumericField]:
    fields = [field for _, field in iter_numeric_fields(point.get("time_from_start", {}), "")]
    return (fields[0], fields[1]) if len(fields) == 2 else (0, 0)


def _find_joint_array(tree: FieldTree, field: str) -> Any:
    return next((tree[key] for key in JOINT_ARRAY_NAMES[field] if is_array(tree.get(key))), None)


def _require_joint_array(tree: FieldTree, field: str) -> Any:
    if (array := _find_joint_array(tree, field)) is None:
        raise ClapboardError(
            f"its messages have no array '{field}'. Specify the array that holds the joint values, as in "
            f"'fields: [reference.positions]'. The fields are: {', '.join(tree)}."
        )
    return array


def _match_joints(joint_names: list[str], array: Any, array_path: str, source: "Source") -> list[SampleLayout]:
    """Pair `joint_names` with the elements of `array`, and return one sample of the joints that `source` selects."""
    if not len(array):
        return []
    if not joint_names:
        raise ClapboardError(
            f"it has 0 joint names but {len(array)} values. Write 'fields: [{array_path}]' and list them under 'names'."
        )
    if len(array) != len(joint_names):
        raise ClapboardError(
            f"it has {len(joint_names)} joint names but {len(array)} values of {array_path}. "
            "Fix the node that publishes it."
        )
    requested_names = set(source.joints or joint_names)
    selected: dict[str, NumericField] = {}
    for index, name in enumerate(joint_names):
        if name in selected:
            raise ClapboardError(f"it lists the joint '{name}' twice. Fix the node that publishes it.")
        if name in requested_names:
            fields = [field for _, field in iter_numeric_fields(array[index], array_path)]
            if len(fields) != 1:
                raise ClapboardError(f"'{array_path}' does not hold one number per joint.")
            selected[name] = fields[0]
    return [SampleLayout(selected)] if selected else []
