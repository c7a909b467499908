"""Loads the message type of an MCAP protobuf schema, which is a serialized FileDescriptorSet."""

from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from clapboard.common.limits import MAX_NESTING, require_within_limit
from clapboard.errors import ClapboardError
from clapboard.messages.protobuf.nodes import Attribute, Map, Node, Number, NumberArray, Repeated, Struct, Text
from clapboard.messages.schema import DURATION_TYPE, TIME_TYPE

# The fields of a type, with those of a nested type counted at each use.
MAX_EXPANDED_FIELD_COUNT = 50_000

_NUMBER_CODES = {
    FieldDescriptor.CPPTYPE_BOOL: "?",
    FieldDescriptor.CPPTYPE_ENUM: "i",
    FieldDescriptor.CPPTYPE_INT32: "i",
    FieldDescriptor.CPPTYPE_UINT32: "I",
    FieldDescriptor.CPPTYPE_INT64: "q",
    FieldDescriptor.CPPTYPE_UINT64: "Q",
    FieldDescriptor.CPPTYPE_FLOAT: "f",
    FieldDescriptor.CPPTYPE_DOUBLE: "d",
}
_TIME_TYPES = {
    "google.protobuf.Timestamp": TIME_TYPE,
    "google.protobuf.Duration": DURATION_TYPE,
}
# Some writers omit these files, which every protobuf library has.
_WELL_KNOWN_MODULES = {
    f"google/protobuf/{name}.proto": f"google.protobuf.{name}_pb2"
    for name in ("any", "descriptor", "duration", "empty", "field_mask", "struct", "timestamp", "wrappers")
}


def load_message_class(type_name: str, descriptor_set: bytes) -> Any:
    """Return the class of the protobuf type `type_name`, or raise ClapboardError with the reason as a phrase."""
    # Each schema has its own pool, because two recordings may hold different versions of one file.
    pool = descriptor_pool.DescriptorPool()
    try:
        files = {file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(descriptor_set).file}
        for name in TopologicalSorter({name: file.dependency for name, file in files.items()}).static_order():
            pool.AddSerializedFile(files[name].SerializeToString() if name in files else _load_well_known_file(name))
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(type_name))
    except KeyError:
        raise ClapboardError(f"the file's protobuf descriptors do not define '{type_name}'") from None
    except (DecodeError, CycleError, TypeError, ValueError) as error:
        raise ClapboardError(f"the file's protobuf descriptors of {type_name} are invalid: {error}") from None


def build_struct(descriptor: Descriptor) -> Struct:
    """Return the nodes of the message type `descriptor`. A field that would make the type recursive is omitted."""
    field_count = 0

    def build_message(message: Descriptor, ancestors: tuple[str, ...]) -> Struct:
        """Return the struct for `message`, which is nested in the types named in `ancestors`."""
        nonlocal field_count
        field_count += len(message.fields)
        require_within_limit(field_count, MAX_EXPANDED_FIELD_COUNT, f"The number of fields in {descriptor.full_name}")
        require_within_limit(len(ancestors) + 1, MAX_NESTING, f"The nesting of {descriptor.full_name}")
        if time_type := _TIME_TYPES.get(message.full_name):
            if not {"seconds", "nanos"} <= set(message.fields_by_name):
                raise ClapboardError(f"the file's {message.full_name} lacks 'seconds' or 'nanos'")
            seconds, nanoseconds = Attribute("seconds", Number("q", 0)), Attribute("nanos", Number("i", 0))
            return Struct(time_type, {"sec": seconds, "nanosec": nanoseconds})
        ancestors = (*ancestors, message.full_name)
        fields = {
            field.name: Attribute(field.name, node, field.has_presence and not field.has_default_value)
            for field in message.fields
            if (node := build_content(field, ancestors))
        }
        return Struct(message.full_name, fields)

    def build_content(field: FieldDescriptor, ancestors: tuple[str, ...]) -> Node | None:
        """Return the node for the value of `field`, or None if its type is one of `ancestors`."""
        element: Node | None
        if (message := field.message_type) is None:
            if code := _NUMBER_CODES.get(field.cpp_type):
                return NumberArray(code) if field.is_repeated else Number(code)
            element = NumberArray("B") if field.type == FieldDescriptor.TYPE_BYTES else Text()
        elif message.GetOptions().map_entry:
            element = build_content(message.fields_by_name["value"], ancestors)
            return element and Map(element)
        elif message.full_name in ancestors:
            return None
        else:
            element = build_message(message, ancestors)
        return Repeated(element) if field.is_repeated else element

    return build_message(descriptor, ())


def _load_well_known_file(file_name: str) -> bytes:
    if file_name not in _WELL_KNOWN_MODULES:
        raise ClapboardError(f"the file's protobuf descriptors lack the imported file {file_name}")
    serialized_file: bytes = import_module(_WELL_KNOWN_MODULES[file_name]).DESCRIPTOR.serialized_pb
    return serialized_file
