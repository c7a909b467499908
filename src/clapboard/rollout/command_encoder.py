"""Serializes action columns into command messages: the inverse of reading a rig's sources.

A template message is serialized once and then parsed with the code that reads recordings, which gives each column's
byte offset. A command is therefore written exactly where export will read it.
"""

import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.common.limits import MAX_COLUMNS, require_within_limit
from clapboard.errors import ClapboardError, format_choices
from clapboard.messages import column_selection
from clapboard.messages.deserializer import FieldOffset, FieldTree
from clapboard.messages.field_path import iter_numeric_fields
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.schema import SCALAR_LENGTH, SEQUENCE_LENGTH, Field, MessageType
from clapboard.messages.serializer import serialize_message
from clapboard.rig.features import Source

# The time_from_start of a JointTrajectory's only point: how long the controller may take to reach it.
TRAJECTORY_POINT_TIME_NS = 30_000_000
# Dotted field names, of which only the last may have an index or a slice.
_WRITABLE_PATH_PATTERN = re.compile(r"(?P<fields>[\w.]+?)(?:\[(?:(?P<index>\d{1,9})|\d*:(?P<stop>\d{1,9}))\])?")


class _ColumnField(NamedTuple):
    """Where a column is in the message, and its conversion: dataset value = factor * message value + offset."""

    field: FieldOffset
    factor: float
    offset: float


class CommandEncoder:
    """Encodes the messages of one topic. `sources` are the rig's command sources on that topic, in column order.

    Only `pose_source`, whose columns are limited as one pose, may have a quaternion.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        type_name: str,
        schema_text: str = "",
        frame_id: str = "",
        pose_source: Source | None = None,
    ) -> None:
        self._pose_source = pose_source
        self.topic = sources[0].topic
        self.type_name = type_name
        self.names_by_source: list[tuple[str, ...]] = []
        self._columns: list[_ColumnField] = []
        codec = LiveDecoder(type_name, schema_text).codec
        try:
            template_values = _build_template_values(codec.message_type, sources, frame_id)
            schemas = {codec.type_name: schema_text} if schema_text else None
            self._template = serialize_message(codec.type_name, template_values, schemas)
            tree = codec.read_layout(self._template).tree
            for source in sources:
                self._add_source(source, tree)
        except ClapboardError as error:
            raise ClapboardError(f"Commands cannot be written to {self.topic} as {type_name}: {error}") from None
        self.column_names = [name for names in self.names_by_source for name in names]
        used_fields = {column.field for column in self._columns}
        if len(used_fields) < len(self._columns):
            raise ClapboardError(f"Two columns of the action are the same field of {self.topic}.", "Remove one.")
        # The paths of the numeric fields that no column sets. They are sent as zero.
        self.unset_fields = [path for path, field in iter_numeric_fields(tree, "") if field not in used_fields]
        # A trajectory controller reads the timestamp as the start time, where zero means immediately.
        self._stamp_fields = None if "points" in tree else tree.get("header", {}).get("stamp")

    def encode_message(self, values: Sequence[float], stamp_ns: int) -> bytes:
        """Return the serialized message for `values`, which are in the dataset's units and in `column_names` order."""
        message = bytearray(self._template)
        for value, (field, factor, offset) in zip(values, self._columns, strict=True):
            _write_field(message, field, (value - offset) / factor)
        if self._stamp_fields:
            for field, value in zip(self._stamp_fields.values(), divmod(stamp_ns, NS_PER_S), strict=True):
                _write_field(message, field, value)
        return bytes(message)

    def _add_source(self, source: Source, tree: FieldTree) -> None:
        """Locate the columns of `source` in the template's field `tree`, and append them."""
        is_by_joint_name = column_selection.selects_by_joint_name(tree, source)
        if is_by_joint_name:
            samples = column_selection.select_joint_samples(tree, source)
        else:
            samples = column_selection.select_field_samples(tree, source)
        if not samples:
            raise ClapboardError("the rig does not list its values. Give 'joints', or 'fields' and 'names'.")
        fields = samples[0].fields
        paths = source.joints or tuple(fields)
        if source is not self._pose_source and column_selection.find_quaternion_columns(paths):
            raise ClapboardError("a quaternion cannot be limited and ramped per component. Give its source 'rotation'.")
        names = source.names or (paths if is_by_joint_name else column_selection.make_default_names(paths, source))
        if len(names) != len(paths):
            raise ClapboardError(f"it has {len(paths)} values, and the rig gives {len(names)} names.")
        for path, factor, offset in zip(paths, *source.get_conversion(len(paths)), strict=True):
            field = fields[path]
            assert isinstance(field, FieldOffset)
            if not factor:
                raise ClapboardError(f"the 'scale' of '{path}' is 0, which cannot be inverted.")
            self._columns.append(_ColumnField(field, factor, offset))
        self.names_by_source.append(names)


def _write_field(message: bytearray, field: FieldOffset, value: float) -> None:
    """Store `value` in `field`. A boolean is true from 0.5, and an integer is rounded and clipped to its range."""
    dtype = np.dtype(field.dtype)
    if dtype.kind == "b":
        value = value >= 0.5
    elif dtype.kind != "f":
        value = min(max(round(value), np.iinfo(dtype).min), np.iinfo(dtype).max)
    struct.pack_into(field.dtype, message, field.offset, value)


def _build_template_values(message_type: MessageType, sources: Sequence[Source], frame_id: str) -> FieldTree:
    """Return field values for `serialize_message`: joint names, and zeroed arrays with room for every column."""
    field_names = {field.name for field in message_type.fields}
    values: FieldTree = {"header": {"frame_id": frame_id}} if "header" in field_names else {}
    joint_names = list(dict.fromkeys(joint for source in sources for joint in source.joints or ()))
    if joint_names and (names_field := next((key for key in ("name", "joint_names") if key in field_names), None)):
        values[names_field] = joint_names
    for source in sources:
        if source.joints and not source.fields:
            _allocate_joint_array(values, message_type, source, len(joint_names))
            continue
        paths = source.fields or (["data"] if "data" in field_names else [])
        # Without joints, an array that is selected whole has the names that the other paths, one each, leave over.
        default_length = len(joint_names) if source.joints else len(source.names or ()) - (len(paths) - 1)
        for path in paths:
            _allocate_field_path(values, message_type, path, default_length)
    return values


def _allocate_joint_array(values: FieldTree, message_type: MessageType, source: Source, joint_count: int) -> None:
    """Add the array for `source.field` to `values`, or for a trajectory to its only point."""
    points_type = next((field.type for field in message_type.fields if field.name == "points"), None)
    if isinstance(points_type, MessageType):
        values = values.setdefault("points", [{"time_from_start": TRAJECTORY_POINT_TIME_NS}])[0]
        message_type = points_type
    field_names = {field.name for field in message_type.fields}
    array_names = column_selection.JOINT_ARRAY_NAMES[source.field]
    if array_name := next((name for name in array_names if name in field_names), None):
        values[array_name] = [0] * joint_count


def _allocate_field_path(values: FieldTree, message_type: MessageType, path: str, default_length: int) -> None:
    """Extend the array at `path` in `values` to cover the path's index or slice, or else to `default_length`."""
    if not (match := _WRITABLE_PATH_PATTERN.fullmatch(path)):
        raise ClapboardError(f"'{path}' selects from a list that only its publisher can fill. Write it like data[0:3].")
    *parent_names, leaf_name = match["fields"].split(".")
    for name in parent_names:
        field = _require_field(message_type, name)
        if field.length != SCALAR_LENGTH or not isinstance(field.type, MessageType):
            raise ClapboardError(f"'{name}' is not a single message, so '{path}' cannot be filled.")
        values, message_type = values.setdefault(name, {}), field.type
    field = _require_field(message_type, leaf_name)
    if field.length == SEQUENCE_LENGTH:
        if isinstance(field.type, MessageType):
            raise ClapboardError(f"'{path}' is a list of messages, which cannot be filled.")
        length = int(match["index"]) + 1 if match["index"] else int(match["stop"] or default_length)
        require_within_limit(length, MAX_COLUMNS, f"The number of values in '{path}'")
        array: list[Any] = values.setdefault(leaf_name, [])
        array += [0] * (length - len(array))


def _require_field(message_type: MessageType, name: str) -> Field:
    fields = {field.name: field for field in message_type.fields}
    if name not in fields:
        raise ClapboardError(f"there is no field '{name}'. {format_choices(name, fields, 'fields')}")
    return fields[name]
