"""Parses a message definition: the text of a .msg file followed by those of its dependencies, as bags embed it."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from clapboard.common.limits import MAX_DEFINITION_BYTES, MAX_NESTING, require_within_limit
from clapboard.errors import ClapboardError

# The format character of each numeric ROS type. Both `struct` and NumPy accept these.
NUMERIC_TYPE_CODES = {
    "bool": "?", "byte": "B", "char": "B", "octet": "B", "int8": "b", "uint8": "B", "int16": "h", "uint16": "H",
    "int32": "i", "uint32": "I", "int64": "q", "uint64": "Q", "float32": "f", "float64": "d",
}  # fmt: skip
STRING_TYPE = "string"
WIDE_STRING_TYPE = "wstring"
HEADER_TYPE = "std_msgs/msg/Header"
TIME_TYPE = "builtin_interfaces/msg/Time"
DURATION_TYPE = "builtin_interfaces/msg/Duration"

# Values of `Field.length` for a field that is not an array, and for an array of variable length.
SCALAR_LENGTH = -1
SEQUENCE_LENGTH = -2

# The line that precedes each dependency in a definition.
SCHEMA_SEPARATOR = "=" * 80

_SECTION_HEADING_PATTERN = re.compile(r"^={3,}[ \t\r]*\nMSG:[ \t]*(\S+)[ \t\r]*$", re.MULTILINE)
# Groups: the type, "<=" for a bounded sequence, the array length, the name, and "=" for a constant.
_FIELD_PATTERN = re.compile(r"([\w/]+)(?:<=\d+)?\s*(?:\[(<=)?(\d{0,10})\]\s*|\s)(\w+)\s*(=)?")
_ROS1_TYPE_ALIASES = {"Header": HEADER_TYPE, "time": TIME_TYPE, "duration": DURATION_TYPE}
_BUILTIN_DEFINITIONS = {TIME_TYPE: "int32 sec\nuint32 nanosec", DURATION_TYPE: "int32 sec\nint32 nanosec"}


class Field(NamedTuple):
    """One field of a message type."""

    name: str
    # A value of NUMERIC_TYPE_CODES, STRING_TYPE, WIDE_STRING_TYPE, or a nested type.
    type: "str | MessageType"
    # SCALAR_LENGTH, SEQUENCE_LENGTH, or the length of a fixed array.
    length: int


@dataclass(frozen=True, eq=False)
class MessageType:
    """A parsed message type, with its nested types resolved."""

    name: str
    fields: tuple[Field, ...]
    # Levels of nesting; 1 for a type with only primitive fields.
    depth: int


class MissingDefinitionError(ClapboardError):
    """A definition uses `type_name`, and does not include its text."""

    def __init__(self, type_name: str) -> None:
        super().__init__(f"the definition of {type_name} is missing")
        self.type_name = type_name


class _FieldDeclaration(NamedTuple):
    type_name: str
    name: str
    length: int


def normalize_type_name(name: str, package: str = "") -> str:
    """Return `name` in the form `pkg/msg/Type`. A name without a package is taken to be in `package`, if given."""
    parts = _ROS1_TYPE_ALIASES.get(name, name).split("/")
    if len(parts) == 1:
        return f"{package}/msg/{name}" if package else name
    return f"{parts[0]}/msg/{parts[1]}" if len(parts) == 2 else "/".join(parts)


def format_dependency_section(type_name: str, text: str) -> str:
    """Return the section to append to a definition so that it includes `type_name`, whose .msg text is `text`."""
    return f"\n{SCHEMA_SEPARATOR}\nMSG: {type_name}\n{text}"


@lru_cache(maxsize=256)
def parse_definition(type_name: str, text: str, is_ros1: bool = False) -> MessageType:
    """Parse `text`, the definition of `type_name` with its dependencies.

    Raises MissingDefinitionError if a dependency is absent, and ClapboardError if `text` is invalid or over a limit.
    """
    require_within_limit(len(text), MAX_DEFINITION_BYTES, f"The length of the definition of {type_name}")
    root_text, *sections = _SECTION_HEADING_PATTERN.split(text)
    dependency_texts = dict(zip(map(normalize_type_name, sections[::2]), sections[1::2], strict=True))
    texts = {**_BUILTIN_DEFINITIONS, **dependency_texts, normalize_type_name(type_name): root_text}
    primitive_codes = NUMERIC_TYPE_CODES | {STRING_TYPE: STRING_TYPE, WIDE_STRING_TYPE: WIDE_STRING_TYPE}
    if is_ros1:
        primitive_codes["byte"] = "b"  # Signed in ROS 1, unsigned in ROS 2.
    resolved: dict[str, MessageType] = {}

    def resolve_type(name: str, level: int) -> MessageType:
        """Return the type `name` at nesting `level`, resolving and memoizing the types of its fields."""
        deepest_level = level + (resolved[name].depth - 1 if name in resolved else 0)
        require_within_limit(deepest_level, MAX_NESTING, f"The nesting of {type_name}")
        if name in resolved:
            return resolved[name]
        if name not in texts:
            raise MissingDefinitionError(name)
        package = name.split("/")[0]
        fields = []
        for declaration in _parse_field_declarations(name, texts[name]):
            code = primitive_codes.get(declaration.type_name)
            field_type = code or resolve_type(normalize_type_name(declaration.type_name, package), level + 1)
            fields.append(Field(declaration.name, field_type, declaration.length))
        depth = 1 + max((field.type.depth for field in fields if isinstance(field.type, MessageType)), default=0)
        resolved[name] = MessageType(name, tuple(fields), depth)
        return resolved[name]

    return resolve_type(normalize_type_name(type_name), 1)


def _parse_field_declarations(type_name: str, text: str) -> list[_FieldDeclaration]:
    """Return the fields of one .msg text. Constants and default values are not serialized, so they are skipped."""
    declarations = []
    for line in text.lstrip("\ufeff").split("\n"):
        if not (statement := " ".join(line.partition("#")[0].split())):
            continue
        if not (match := _FIELD_PATTERN.match(statement)):
            raise ClapboardError(f"the definition of {type_name} has a line that is not a field: '{statement[:80]}'")
        field_type, bound_operator, length_text, name, assignment = match.groups()
        if assignment:
            continue
        if length_text is None:
            length = SCALAR_LENGTH
        elif bound_operator or not length_text:
            length = SEQUENCE_LENGTH
        else:
            length = int(length_text)
        declarations.append(_FieldDeclaration(field_type, name, length))
    return declarations
