"""The nodes of a protobuf type. Each describes one field of the decoded tree, and reads it from many messages at once.

Messages are read by column, with `map` over attribute getters, so that no Python code runs per message.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clapboard.common.limits import MAX_FIELDS
from clapboard.messages.deserializer import ArrayOffset, FieldOffset, FieldTree, MalformedMessageError
from clapboard.messages.payload_batch import ByteArray
from clapboard.messages.schema import SCALAR_LENGTH, SEQUENCE_LENGTH, STRING_TYPE, Field, MessageType

_WORD_BYTES = 8

# One field's value in each message of a batch. None if the messages do not set the field.
Column = Sequence[Any] | None


class MixedLayoutError(Exception):
    """The messages of a batch differ in a length, a string or a field's presence. `keys` has each message's value."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        super().__init__()
        self.keys = keys


class ValueSink:
    """Receives the numbers of one message, and returns them as the values of its tree."""

    def __init__(self) -> None:
        self.message_count = 1
        self._remaining_field_count = MAX_FIELDS
        # Each entry retains its parent column, so that the `id` in its key is not reused.
        self._columns: dict[tuple[int, str], tuple[Column, Column]] = {}
        self._elements: dict[int, tuple[Column, list[Column]]] = {}

    def add_number(self, column: Column, code: str) -> Any:
        """Store one number of the `struct` format `code` per message, and return its node in the tree.

        A `column` with one value applies to every message, and None is NaN.
        """
        return np.nan if column is None else column[0]

    def add_numbers(self, column: Column, code: str) -> Any:
        """Store one repeated number or `bytes` field per message, and return its node in the tree."""
        length = require_uniform(map(len, column)) if column else 0
        if not column or not length:
            values = np.zeros(0, "<" + code)
        elif isinstance(column[0], bytes):
            values = np.frombuffer(b"".join(column), np.uint8)
        else:
            values = np.fromiter(chain.from_iterable(map(_copy_to_list, column)), "<" + code, len(column) * length)
        return self.add_array(values.reshape(self.message_count, length))

    def add_array(self, values: NDArray[Any]) -> Any:
        """Store `values`, [message_count, length], and return their node in the tree."""
        return values[0]

    def read_attribute(self, messages: Column, attribute: str, has_presence: bool) -> Column:
        """Return the field `attribute` of `messages`. With `has_presence`, an unset field gives None."""
        if messages is None:
            return None
        if (key := (id(messages), attribute)) not in self._columns:
            is_set = not has_presence or require_uniform(map(methodcaller("HasField", attribute), messages))
            self._columns[key] = messages, list(map(attrgetter(attribute), messages)) if is_set else None
        return self._columns[key][1]

    def split_elements(self, containers: Column) -> list[Column]:
        """Return one column per index of the repeated field `containers`."""
        if containers is None:
            return []
        if id(containers) not in self._elements:
            self.count_fields(require_uniform(map(len, containers)))
            self._elements[id(containers)] = containers, list(zip(*map(_copy_to_list, containers), strict=True))
        return self._elements[id(containers)][1]

    def count_fields(self, field_count: int) -> None:
        """Raise MalformedMessageError once the tree has more than MAX_FIELDS fields and list items."""
        self._remaining_field_count -= field_count
        if self._remaining_field_count < 0:
            raise MalformedMessageError(f"it has more fields than the limit of {MAX_FIELDS:,}")


class RowSink(ValueSink):
    """Packs the numbers of `message_count` messages into rows of bytes, and returns their offsets for the tree."""

    def __init__(self, message_count: int) -> None:
        super().__init__()
        self.message_count = message_count
        self._blocks: list[tuple[int, NDArray[Any]]] = []
        self._row_bytes = 0

    def add_number(self, column: Column, code: str) -> FieldOffset:
        values = np.empty((self.message_count, 1), "<d" if column is None else "<" + code)
        values[:, 0] = np.nan if column is None else np.array(column, values.dtype)
        return self.add_array(values)[0]

    def add_numbers(self, column: Column, code: str) -> ArrayOffset:
        array: ArrayOffset = super().add_numbers(column, code)
        return array

    def add_array(self, values: NDArray[Any]) -> ArrayOffset:
        offset = self._row_bytes
        self._blocks.append((offset, values))
        self._row_bytes += -(-values[0].nbytes // _WORD_BYTES) * _WORD_BYTES
        return ArrayOffset("<" + _get_struct_code(values.dtype), offset, values.shape[1])

    def build_rows(self) -> ByteArray:
        """Return one row per message, which holds each number at the offset that was returned for it."""
        rows = np.zeros((self.message_count, self._row_bytes), np.uint8)
        for offset, values in self._blocks:
            rows[:, offset : offset + values[0].nbytes] = values.view(np.uint8)
        return rows


class Node(ABC):
    """One field of the decoded tree."""

    @abstractmethod
    def read(self, column: Column, sink: ValueSink) -> Any:
        """Return this field's part of the tree. Raises MixedLayoutError unless it is the same for all of `column`."""

    @abstractmethod
    def build_field(self, name: str) -> Field:
        """Return the declaration that a ROS message would have for this field, under `name`."""


@dataclass(frozen=True)
class Number(Node):
    """A number of the `struct` format `code`. An unset one is NaN, unless it has a `default`."""

    code: str
    default: float | None = None

    def read(self, column: Column, sink: ValueSink) -> Any:
        return sink.add_number([self.default] if column is None and self.default is not None else column, self.code)

    def build_field(self, name: str) -> Field:
        return Field(name, self.code, SCALAR_LENGTH)


@dataclass(frozen=True)
class NumberArray(Node):
    """A repeated number of the `struct` format `code`, or a `bytes` field."""

    code: str

    def read(self, column: Column, sink: ValueSink) -> Any:
        return sink.add_numbers(column, self.code)

    def build_field(self, name: str) -> Field:
        return Field(name, self.code, SEQUENCE_LENGTH)


class Text(Node):
    """A string. An unset one is empty."""

    def read(self, column: Column, sink: ValueSink) -> str:
        text = require_uniform(column) if column else ""
        # A WireMessage has bytes, and so does the library for a proto2 string that is not UTF-8.
        return text.decode(errors="replace") if isinstance(text, bytes) else text

    def build_field(self, name: str) -> Field:
        return Field(name, STRING_TYPE, SCALAR_LENGTH)


@dataclass(frozen=True)
class Attribute(Node):
    """The protobuf field `name` of a message, whose content is `node`."""

    name: str
    node: Node
    # The encoding distinguishes an unset field from a zero.
    has_presence: bool = False

    def read(self, column: Column, sink: ValueSink) -> Any:
        return self.node.read(sink.read_attribute(column, self.name, self.has_presence), sink)

    def build_field(self, name: str) -> Field:
        return self.node.build_field(name)


@dataclass(frozen=True)
class Struct(Node):
    """A message of the type `type_name`. Each of `fields` reads from the same protobuf message."""

    type_name: str
    fields: Mapping[str, Node]

    def read(self, column: Column, sink: ValueSink) -> FieldTree:
        sink.count_fields(len(self.fields))
        return {name: node.read(column, sink) for name, node in self.fields.items()}

    def build_field(self, name: str) -> Field:
        return Field(name, self.build_type(), SCALAR_LENGTH)

    def build_type(self) -> MessageType:
        """Return the type that a ROS message with these fields would have."""
        fields = tuple(node.build_field(name) for name, node in self.fields.items())
        depths = (field.type.depth for field in fields if isinstance(field.type, MessageType))
        return MessageType(self.type_name, fields, 1 + max(depths, default=0))


@dataclass(frozen=True)
class Repeated(Node):
    """A list with one `element` per item of a repeated field."""

    element: Node

    def read(self, column: Column, sink: ValueSink) -> Any:
        return [self.element.read(items, sink) for items in sink.split_elements(column)]

    def build_field(self, name: str) -> Field:
        return self.element.build_field(name)._replace(length=SEQUENCE_LENGTH)


class Map(Repeated):
    """A protobuf map, as a message with one field per key. The keys are sorted, because their order is undefined."""

    def read(self, column: Column, sink: ValueSink) -> FieldTree:
        if column is None:
            return {}
        keys = require_uniform(map(frozenset, column))
        sink.count_fields(len(keys))
        return {str(key): self.element.read(list(map(itemgetter(key), column)), sink) for key in sorted(keys)}


def require_uniform(values: Iterable[Any]) -> Any:
    """Return the value that all of `values` are equal to, or raise MixedLayoutError."""
    keys = list(values)
    if keys.count(keys[0]) < len(keys):
        raise MixedLayoutError(keys)
    return keys[0]


def _get_struct_code(dtype: np.dtype[Any]) -> str:
    """Return the `struct` format of `dtype`. NumPy calls a 64-bit integer `l`, which `struct` reads as 32 bits."""
    return {"l": "q", "L": "Q"}.get(dtype.char, dtype.char)


# Slicing a repeated field is several times faster than iterating over it.
_copy_to_list = itemgetter(slice(None))
