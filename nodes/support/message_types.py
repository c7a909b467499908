"""Looks up a ROS message type: a class to subscribe with, and its definition in the form that MCAP stores."""

import os
import re
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from rclpy.node import Node

from clapboard.errors import ClapboardError
from clapboard.messages.schema import SCHEMA_SEPARATOR
from clapboard.nodes.support.middleware.type_description import TypeDescriptionRequest, get_type_hash
from clapboard.nodes.support.middleware.type_support import build_opaque_message_class, read_type_hash

MSG_TYPES_BY_IDL_TYPE = {"float": "float32", "double": "float64", "boolean": "bool", "octet": "byte"}
IDL_SEQUENCE_PATTERN = re.compile(r"sequence<(?P<element>.+?)(?:, (?P<bound>\d+))?>")
# By the `type_id` of a type_description_interfaces/FieldType, modulo FIELD_TYPE_ID_STRIDE. 1 is a nested type.
MSG_TYPES_BY_FIELD_TYPE_ID = {
    2: "int8", 3: "uint8", 4: "int16", 5: "uint16", 6: "int32", 7: "uint32", 8: "int64", 9: "uint64", 10: "float32",
    11: "float64", 13: "char", 15: "bool", 16: "byte", 17: "string", 18: "wstring", 21: "string", 22: "wstring",
}  # fmt: skip
# The quotient selects among a single value, an array, a bounded sequence and an unbounded one.
FIELD_TYPE_ID_STRIDE = 48
ARRAY_SUFFIXES = ("", "[{}]", "[<={}]", "[]")
# Fast DDS can need 3 s to discover a service.
DESCRIPTION_TIMEOUT_S = 4.0
UNKNOWN_NODE_NAME = "_NODE_NAME_UNKNOWN_"


class MessageType(NamedTuple):
    """What a raw subscription and a recording need of a type."""

    message_class: Any
    schema_text: str


class MessageTypeResolver:
    """Finds the type of a publisher: among the installed packages, then ROS's standard types, then at its node."""

    def __init__(self, node: Node) -> None:
        self._node = node
        # The keys start with the type's name and hash. That of a request continues with its node.
        self._types: dict[tuple[str, bytes], MessageType | None] = {}
        self._requests: dict[tuple[str, bytes, str, str], TypeDescriptionRequest] = {}
        self._deadlines_s: dict[tuple[str, bytes], float] = {}

    def resolve_type(self, publisher: Any) -> MessageType | None:
        """Return the type of the TopicEndpointInfo `publisher`, or None while its node's reply is pending.

        Raises ClapboardError if the type cannot be had. A later call still succeeds if a late reply has arrived.
        """
        key = type_name, type_hash = publisher.topic_type, get_type_hash(publisher)
        if key not in self._types:
            self._types[key] = _find_local_type(type_name, type_hash)
            self._deadlines_s[key] = time.monotonic() + DESCRIPTION_TIMEOUT_S
        if self._types[key] is None and type_hash and publisher.node_name != UNKNOWN_NODE_NAME:
            request_key = (*key, publisher.node_namespace, publisher.node_name)
            if request_key not in self._requests:
                self._requests[request_key] = TypeDescriptionRequest(self._node, publisher)
            if description := self._requests[request_key].poll_description():
                self._types[key] = _build_opaque_type(type_name, type_hash, _convert_description(description))
        if self._types[key] is None and (not type_hash or time.monotonic() > self._deadlines_s[key]):
            # This raises unless another version is installed.
            load_message_class(type_name)
            raise ClapboardError(
                f"The message type {type_name} of {publisher.node_name} differs from the installed one.",
                "Source the workspace that the publisher uses.",
            )
        return self._types[key]


def load_installed_type(type_name: str) -> MessageType:
    """Return the type `type_name`, or raise ClapboardError if it is not installed."""
    return MessageType(load_message_class(type_name), build_schema_text(type_name))


def load_message_class(type_name: str) -> Any:
    """Import the class of `type_name`, such as `std_msgs/msg/String`. Raises ClapboardError if it is not installed."""
    module_path, _, class_name = type_name.rpartition("/")
    try:
        module = import_module(module_path.replace("/", "."))
        if (
            module_path.endswith("/action")
            and (action_name := class_name.removesuffix("_FeedbackMessage")) != class_name
        ):
            return getattr(module, action_name).Impl.FeedbackMessage
        return getattr(module, class_name)
    except (ImportError, AttributeError, ValueError):
        raise _build_missing_type_error(type_name) from None


def build_schema_text(type_name: str) -> str:
    """Return the `ros2msg` schema of `type_name`: its .msg text, followed by that of each type that it depends on."""
    definitions: dict[str, str] = {}
    _collect_definitions(type_name, load_message_class(type_name), definitions)
    return _join_definitions(definitions)


def _build_missing_type_error(type_name: str) -> ClapboardError:
    package = type_name.partition("/")[0]
    return ClapboardError(
        f"The message type {type_name} is not installed.", f"Source the workspace that has {package}."
    )


def _shorten_type_name(type_name: str) -> str:
    """Return `type_name` as a .msg file refers to it: `package/Name`."""
    return f"{type_name.partition('/')[0]}/{type_name.rpartition('/')[2]}"


def _join_definitions(definitions: dict[str, str]) -> str:
    """Return the schema of the first type in `definitions`, which maps it and its dependencies to their .msg text."""
    (_, root_text), *dependencies = definitions.items()
    sections = (f"{SCHEMA_SEPARATOR}\nMSG: {_shorten_type_name(name)}\n{text}" for name, text in dependencies)
    return root_text + "".join(sections)


def _find_local_type(type_name: str, type_hash: bytes) -> MessageType | None:
    """Return `type_name` if an installed or standard type of that name has `type_hash`, which may be empty."""
    with suppress(ClapboardError):
        installed_type = load_installed_type(type_name)
        # Another version of the type would not match the publisher, or would be stored with the wrong definition.
        if not type_hash or type_hash == read_type_hash(installed_type.message_class):
            return installed_type
    from rosbags.typesys import Stores, get_typestore

    # Only Humble's publishers have no hash.
    for distribution in (Stores.LATEST, Stores.ROS2_JAZZY) if type_hash else (Stores.ROS2_HUMBLE,):
        typestore = get_typestore(distribution)
        if type_name in typestore.fielddefs:
            standard_hash = bytes.fromhex(typestore.hash_rihs01(type_name).removeprefix("RIHS01_"))
            if type_hash in (b"", standard_hash):
                schema_text = typestore.generate_msgdef(type_name, ros_version=2)[0]
                return _build_opaque_type(type_name, standard_hash, schema_text)
    return None


def _build_opaque_type(type_name: str, type_hash: bytes, schema_text: str) -> MessageType:
    return MessageType(build_opaque_message_class(type_name, type_hash), schema_text)


def _convert_description(description: Any) -> str:
    """Return the schema of a TypeDescription. Raises ClapboardError if a field has a type that .msg files lack."""
    definitions = {}
    for individual in (description.type_description, *description.referenced_type_descriptions):
        lines = []
        for field in individual.fields:
            array_kind, element_id = divmod(field.type.type_id, FIELD_TYPE_ID_STRIDE)
            nested_name = field.type.nested_type_name
            element_type = (
                _shorten_type_name(nested_name) if nested_name else MSG_TYPES_BY_FIELD_TYPE_ID.get(element_id)
            )
            if element_type is None or array_kind >= len(ARRAY_SUFFIXES):
                raise _build_missing_type_error(description.type_description.type_name)
            bound = f"<={field.type.string_capacity}" if field.type.string_capacity else ""
            lines.append(
                f"{element_type}{bound}{ARRAY_SUFFIXES[array_kind].format(field.type.capacity)} {field.name}\n"
            )
        definitions[individual.type_name] = "".join(lines)
    return _join_definitions(definitions)


def _collect_definitions(type_name: str, message_class: Any, definitions: dict[str, str]) -> None:
    """Add the .msg text of `type_name` and, recursively, of its fields' types to `definitions`."""
    text = _read_msg_file(type_name) or _generate_msg_text(message_class)
    # A reader takes a blank definition for a missing one.
    definitions[type_name] = (text.rstrip() or "# No fields.") + "\n"
    for slot_type in message_class.SLOT_TYPES:
        element_type = getattr(slot_type, "value_type", slot_type)
        if not hasattr(element_type, "namespaces"):
            continue
        dependency = "/".join([*element_type.namespaces, element_type.name])
        if dependency in definitions:
            continue
        dependency_class = None
        if element_type.namespaces[-1] != "msg":
            # A package does not export the parts of an action. They are in the module that defines the action.
            dependency_class = getattr(sys.modules[message_class.__module__], element_type.name, None)
        _collect_definitions(dependency, dependency_class or load_message_class(dependency), definitions)


def _read_msg_file(type_name: str) -> str | None:
    """Return the installed .msg file of `type_name`, or None if no ament prefix has one."""
    prefixes = [*filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)), sys.prefix]
    paths = (Path(prefix, "share", f"{type_name}.msg") for prefix in prefixes)
    return next((path.read_text(encoding="utf-8", errors="replace") for path in paths if path.is_file()), None)


def _generate_msg_text(message_class: Any) -> str:
    """Derive .msg text from the fields of a type that has no such file: one written in IDL, or part of an action."""
    lines = []
    for field_name, idl_type in message_class.get_fields_and_field_types().items():
        if sequence := IDL_SEQUENCE_PATTERN.fullmatch(idl_type):
            element_type = sequence["element"]
            array_suffix = f"[<={sequence['bound']}]" if sequence["bound"] else "[]"
        else:
            element_type, bracket, length = idl_type.partition("[")
            array_suffix = bracket + length
        # A bounded string is string<8> in IDL and string<=8 in a .msg file.
        msg_type = re.sub(r"<(\d+)>", r"<=\1", MSG_TYPES_BY_IDL_TYPE.get(element_type, element_type))
        lines.append(f"{msg_type}{array_suffix} {field_name}")
    return "\n".join(lines)
