"""Deserializes one CDR or ROS 1 message to a tree of dicts and lists.

The tree holds either the numeric values or their byte offsets. The second kind is the message's layout. All messages
with the same array lengths and strings have the same layout, so one array operation can read thousands of them.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clapboard.common.limits import MAX_FIELDS, MAX_NESTING
from clapboard.messages.schema import (
    NUMERIC_TYPE_CODES,
    SCALAR_LENGTH,
    SEQUENCE_LENGTH,
    STRING_TYPE,
    WIDE_STRING_TYPE,
    Field,
    MessageType,
)

Buffer = bytes | memoryview
# Field name -> a number or FieldOffset, a string, an array or ArrayOffset, a nested FieldTree, or a list of those.
FieldTree = dict[str, Any]
# (start, end) offsets in a serialized message.
ByteSpan = tuple[int, int]

# The encapsulation header: a zero byte, 1 for little-endian or 0 for big-endian, and two option bytes.
CDR_HEADER_BYTES = 4
# A writer may pad a message to a multiple of 8 bytes. More trailing data means that the definition does not match.
MAX_PADDING_BYTES = 7
_MAX_ALIGNMENT_BYTES = 8
# The types whose `frame_id` says which frame the numbers are in. ROS 1's `tf` package has the last.
FRAMED_TYPE_SUFFIXES = ("/PoseStamped", "/TwistStamped", "/TFMessage", "/TransformStamped", "/tfMessage")
_STRUCTS_BY_BYTE_ORDER = {
    byte_order: {code: struct.Struct(byte_order + code) for code in NUMERIC_TYPE_CODES.values()} for byte_order in "<>"
}


class MalformedMessageError(Exception):
    """The bytes are not a serialized message of the expected type."""


class FieldOffset(NamedTuple):
    """The type and byte offset of one number in a serialized message."""

    dtype: str
    offset: int


@dataclass(frozen=True)
class ArrayOffset:
    """The type, byte offset and length of a numeric array in a serialized message. Indexing gives a FieldOffset."""

    dtype: str
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> FieldOffset:
        return FieldOffset(self.dtype, self.offset + range(self.length)[index] * struct.calcsize(self.dtype))


class MessageLayout(NamedTuple):
    """Where each number of a message is stored."""

    tree: FieldTree
    # The bytes of every length and string. Messages that are equal in these spans have the same `tree`.
    structural_spans: list[ByteSpan]


def read_values(message_type: MessageType, data: Buffer, is_ros1: bool) -> FieldTree:
    """Return the field values of the serialized message `data`. Numeric arrays are views of `data`."""
    return _Deserializer(data, is_ros1, reads_offsets=False).read_root(message_type)


def read_layout(message_type: MessageType, data: Buffer, is_ros1: bool) -> MessageLayout:
    """Return the layout of the serialized message `data`: its strings, and the offsets of its numbers."""
    deserializer = _Deserializer(data, is_ros1, reads_offsets=True)
    return MessageLayout(deserializer.read_root(message_type), deserializer.structural_spans)


class _Deserializer:
    """Reads one message from start to end. With `reads_offsets`, it returns offsets in place of numbers."""

    def __init__(self, data: Buffer, is_ros1: bool, reads_offsets: bool) -> None:
        if not is_ros1 and (len(data) < CDR_HEADER_BYTES or data[0] or data[1] > 1):
            raise MalformedMessageError("it does not start with a plain CDR header")
        self._data = data
        self._is_cdr = not is_ros1
        self._reads_offsets = reads_offsets
        self._is_framed_type = False
        self._byte_order = "<" if is_ros1 or data[1] else ">"
        self._structs = _STRUCTS_BY_BYTE_ORDER[self._byte_order]
        self._offset = 0 if is_ros1 else CDR_HEADER_BYTES
        self._max_padding_bytes = MAX_PADDING_BYTES
        self.structural_spans: list[ByteSpan] = [] if is_ros1 else [(0, 2)]
        # Fields of empty types take no bytes. This budget keeps the work proportional to the message's size.
        self._max_field_count = self._remaining_field_count = min(MAX_FIELDS, MAX_NESTING * (len(data) + 8))

    def read_root(self, message_type: MessageType) -> FieldTree:
        """Read the whole message, and verify that only padding follows it."""
        self._is_framed_type = message_type.name.endswith(FRAMED_TYPE_SUFFIXES)
        tree = self._read_message(message_type)
        trailing_bytes = len(self._data) - self._offset
        if trailing_bytes > self._max_padding_bytes and any(self._data[self._offset :]):
            raise MalformedMessageError(f"it has {trailing_bytes} bytes more than its definition")
        return tree

    def _read_message(self, message_type: MessageType) -> FieldTree:
        self._count_fields(len(message_type.fields))
        if not message_type.fields and self._is_cdr:
            # ROS 2 serializes an empty type as one byte.
            self._consume_items(1, min(1, len(self._data) - self._offset))
        return {field.name: self._read_field(field) for field in message_type.fields}

    def _read_field(self, field: Field) -> Any:
        """Consume one field and return its value. A numeric array is a view of the payload, or its `ArrayOffset`."""
        if field.length == SCALAR_LENGTH:
            return self._read_element(field)
        length = self._read_length() if field.length == SEQUENCE_LENGTH else field.length
        if not length:
            # Fast DDS reserves alignment for an empty array without applying it, and leaves those bytes uninitialized.
            self._max_padding_bytes += _MAX_ALIGNMENT_BYTES
        code = field.type
        if isinstance(code, str) and code in self._structs:
            start = self._consume_items(self._structs[code].size, length)
            if self._reads_offsets:
                return ArrayOffset(self._byte_order + code, start, length)
            return np.frombuffer(self._data, self._byte_order + code, length, start)
        self._count_fields(length)
        return [self._read_element(field) for _ in range(length)]

    def _read_element(self, field: Field) -> Any:
        """Read one value of `field.type`."""
        field_type = field.type
        if isinstance(field_type, MessageType):
            return self._read_message(field_type)
        if field_type == STRING_TYPE:
            start = self._consume_items(1, self._read_length())
            # Some drivers put a frame counter in frame_id, which would give every message a layout of its own.
            if field.name != "frame_id" or self._is_framed_type:
                self.structural_spans.append((start, self._offset))
            return str(self._data[start : self._offset], "utf-8", "replace").removesuffix("\0")
        if field_type == WIDE_STRING_TYPE:
            start = self._consume_items(4, self._read_length())
            encoding = "utf-32-le" if self._byte_order == "<" else "utf-32-be"
            return str(self._data[start : self._offset], encoding, "replace")
        number_struct = self._structs[field_type]
        start = self._consume_items(number_struct.size, 1)
        if self._reads_offsets:
            return FieldOffset(self._byte_order + field_type, start)
        return number_struct.unpack_from(self._data, start)[0]

    def _read_length(self) -> int:
        start = self._consume_items(4, 1)
        self.structural_spans.append((start, self._offset))
        length: int = self._structs["I"].unpack_from(self._data, start)[0]
        return length

    def _consume_items(self, item_bytes: int, item_count: int) -> int:
        """Advance past alignment padding and `item_count` items, and return the offset of the first item."""
        start = self._offset
        if item_count and self._is_cdr:
            start += (CDR_HEADER_BYTES - start) % item_bytes
        self._offset = start + item_bytes * item_count
        if self._offset > len(self._data):
            raise MalformedMessageError(f"it has {len(self._data)} bytes, fewer than its definition requires")
        return start

    def _count_fields(self, field_count: int) -> None:
        """Subtract `field_count` from the field budget, and raise if the budget is exceeded."""
        self._remaining_field_count -= field_count
        if self._remaining_field_count < 0:
            raise MalformedMessageError(f"it has more fields than the limit of {self._max_field_count:,} for its size")
