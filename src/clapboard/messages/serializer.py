"""Serializes ROS 2 messages to CDR and generates their schemas, without ROS."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from clapboard.common.arrays import NS_PER_S
from clapboard.errors import ClapboardError, format_choices
from clapboard.messages.schema import DURATION_TYPE, STRING_TYPE, TIME_TYPE

# The ROS primitive types whose NumPy dtype has another name.
_NUMPY_DTYPE_NAMES = {"byte": "uint8", "char": "uint8", "octet": "uint8"}


def serialize_message(type_name: str, fields: Mapping[str, Any], definitions: Mapping[str, str] | None = None) -> bytes:
    """Return the CDR bytes of a message of `type_name`, such as `sensor_msgs/msg/JointState`.

    `fields` is a nested mapping; omitted fields are zero or empty. A Time or Duration may be an integer of
    nanoseconds, and a uint8 array may be bytes. `definitions` maps the names of custom types to their .msg text.
    """
    typestore = _require_typestore(type_name, definitions)
    return bytes(typestore.serialize_cdr(_build_message(typestore, type_name, fields), type_name))


def generate_schema_text(type_name: str, definitions: Mapping[str, str] | None = None) -> str:
    """Return the definition of `type_name` with its dependencies, in the format of an MCAP `ros2msg` schema."""
    return _require_typestore(type_name, definitions).generate_msgdef(type_name, ros_version=2)[0]


def _require_typestore(type_name: str, definitions: Mapping[str, str] | None) -> Typestore:
    """Return a typestore of the standard types and `definitions`, or raise if it does not contain `type_name`."""
    typestore = _build_typestore(tuple((definitions or {}).items()))
    if type_name not in typestore.fielddefs:
        raise ClapboardError(
            f"Unknown message type '{type_name}'. {format_choices(type_name, typestore.fielddefs, 'types')}"
        )
    return typestore


@cache
def _build_typestore(definitions: tuple[tuple[str, str], ...]) -> Typestore:
    typestore = get_typestore(Stores.ROS2_JAZZY)
    for type_name, text in definitions:
        typestore.register(get_types_from_msg(text, type_name))
    return typestore


def _build_message(typestore: Typestore, type_name: str, values: Any) -> object:
    """Return a rosbags message from `values`: a mapping of fields, or nanoseconds for a time or a duration."""
    if type_name in (TIME_TYPE, DURATION_TYPE) and isinstance(values, int | np.integer):
        values = dict(zip(("sec", "nanosec"), divmod(int(values), NS_PER_S), strict=True))
    values = values or {}
    field_types = dict(typestore.fielddefs[type_name][1])
    for name in values:
        if name not in field_types:
            raise ClapboardError(f"{type_name} has no field '{name}'. {format_choices(name, field_types, 'fields')}")
    return typestore.types[type_name](
        **{name: _build_field(typestore, field_type, values.get(name)) for name, field_type in field_types.items()}
    )


def _build_field(typestore: Typestore, field_type: Any, value: Any) -> Any:
    """Convert `value` to what rosbags expects for `field_type`, a (Nodetype, details) pair. None gives the default."""
    node_type, details = field_type
    if node_type == Nodetype.NAME:
        return _build_message(typestore, details, value)
    if node_type == Nodetype.BASE:
        if value is not None:
            return value
        return "" if details[0] == STRING_TYPE else 0
    element_type, length = details
    is_nested = element_type[0] == Nodetype.NAME
    if value is None:
        default_length = length if node_type == Nodetype.ARRAY else 0
        value = [{} if is_nested else _build_field(typestore, element_type, None)] * default_length
    if is_nested or (primitive_name := element_type[1][0]) == STRING_TYPE:
        return [_build_field(typestore, element_type, element) for element in value]
    if isinstance(value, bytes | memoryview):
        return np.frombuffer(value, np.uint8)
    return np.ascontiguousarray(value, _NUMPY_DTYPE_NAMES.get(primitive_name, primitive_name)).reshape(-1)
