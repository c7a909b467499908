"""A fast path for protobuf messages that have their numbers at the same offsets, as most of a topic's messages do.

The library takes a Python call per value. Here one message is scanned for its offsets, and each number is then read
from all matching messages with one array operation. Whatever this module does not handle is left to the library.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from numpy.typing import NDArray

from clapboard.messages.deserializer import ArrayOffset, FieldOffset
from clapboard.messages.payload_batch import ByteArray
from clapboard.messages.protobuf.nodes import Column, RowSink

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_FIXED_BYTES = {_FIXED64: 8, _FIXED32: 4}
# Other numeric types are varints.
_WIRE_TYPES = {
    **dict.fromkeys(
        (FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FIXED64, FieldDescriptor.TYPE_SFIXED64), _FIXED64
    ),
    **dict.fromkeys(
        (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_FIXED32, FieldDescriptor.TYPE_SFIXED32), _FIXED32
    ),
    **dict.fromkeys(
        (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_MESSAGE), _LENGTH_DELIMITED
    ),
}
_ZIGZAG_TYPES = (FieldDescriptor.TYPE_SINT32, FieldDescriptor.TYPE_SINT64)
_CONTINUATION_BIT, _VARINT_BITS = 0x80, 7


class UnsupportedEncodingError(Exception):
    """The message uses a part of the encoding that only the library reads, such as a map or an unpacked array."""


@dataclass(frozen=True)
class _Numbers:
    """`count` consecutive numbers at bytes `start` to `end` of a message. A varint is always a single number."""

    start: int
    end: int
    count: int = 1
    is_varint: bool = False
    is_zigzag: bool = False

    def __len__(self) -> int:
        return self.count


class WireMessage:
    """Has the attributes of a parsed message, with the location of each number in place of its value."""

    def __init__(self, descriptor: Descriptor, values: dict[str, Any]) -> None:
        self.__dict__.update(values)
        self.__descriptor = descriptor

    def __getattr__(self, name: str) -> Any:
        field = self.__descriptor.fields_by_name[name]
        if field.message_type is None:
            return field.default_value
        if field.message_type.GetOptions().map_entry:
            return {}
        return [] if field.is_repeated else WireMessage(field.message_type, {})

    def HasField(self, name: str) -> bool:
        """Return whether the message sets the field `name`."""
        return name in self.__dict__


class WireSink(RowSink):
    """Reads the numbers that a WireMessage locates from `wire_rows`, the serialized messages that share its layout."""

    def __init__(self, wire_rows: ByteArray) -> None:
        super().__init__(len(wire_rows))
        self._wire_rows = wire_rows

    def add_number(self, column: Column, code: str) -> FieldOffset:
        if column and isinstance(column[0], _Numbers):
            return self.add_array(self._read_numbers(column[0], code))[0]
        return super().add_number(column, code)

    def add_numbers(self, column: Column, code: str) -> ArrayOffset:
        if column and isinstance(column[0], _Numbers):
            return self.add_array(self._read_numbers(column[0], code))
        return super().add_numbers(column and [column[0]] * self.message_count, code)

    def _read_numbers(self, numbers: _Numbers, code: str) -> NDArray[Any]:
        """Return [message_count, len(numbers)] values of the `struct` format `code`."""
        data, dtype = np.ascontiguousarray(self._wire_rows[:, numbers.start : numbers.end]), np.dtype("<" + code)
        if not numbers.is_varint:
            return data.view(dtype)
        values = np.zeros((len(data), 1), np.uint64)
        for index in range(data.shape[1]):
            values[:, 0] |= (data[:, index] % _CONTINUATION_BIT).astype(np.uint64) << np.uint64(_VARINT_BITS * index)
        if numbers.is_zigzag:
            unsigned = values.astype(f"u{dtype.itemsize}")
            return np.asarray((unsigned >> 1).astype(dtype) ^ -(unsigned & 1).astype(dtype))
        return values.astype(dtype)


def scan_message(descriptor: Descriptor, data: bytes) -> tuple[WireMessage, ByteArray]:
    """Return the layout of `data`, which the library has accepted, and a mask of the bits that determine that layout.

    Raises UnsupportedEncodingError if `data` must be read by the library.
    """
    mask = np.full(len(data), 0xFF, np.uint8)
    return _scan_fields(descriptor, data, 0, len(data), mask), mask


def _scan_fields(descriptor: Descriptor, data: bytes, offset: int, end: int, mask: ByteArray) -> WireMessage:
    """Return the message at `data[offset:end]`, and clear the bits of its numbers in `mask`."""
    values: dict[str, Any] = {}
    while offset < end:
        tag, start = _read_varint(data, offset)
        field, wire_type = descriptor.fields_by_number.get(tag >> 3), tag & 7
        if wire_type == _VARINT:
            _, offset = _read_varint(data, start)
        elif wire_type == _LENGTH_DELIMITED:
            size_bytes, start = _read_varint(data, start)
            offset = start + size_bytes
        elif wire_type in _FIXED_BYTES:
            offset = start + _FIXED_BYTES[wire_type]
        else:
            raise UnsupportedEncodingError
        if field is None:
            continue
        value = _scan_value(field, wire_type, data, start, offset, mask)
        alternatives = field.containing_oneof.fields if field.containing_oneof else (field,)
        if field.is_repeated and _WIRE_TYPES.get(field.type) == _LENGTH_DELIMITED:
            values.setdefault(field.name, []).append(value)
        elif any(alternative.name in values for alternative in alternatives):
            raise UnsupportedEncodingError  # The library merges or replaces the earlier value.
        else:
            values[field.name] = value
    return WireMessage(descriptor, values)


def _scan_value(field: FieldDescriptor, wire_type: int, data: bytes, start: int, end: int, mask: ByteArray) -> Any:
    """Return the string, message or numbers of `field` at `data[start:end]`."""
    element_wire_type = _WIRE_TYPES.get(field.type, _VARINT)
    is_packed = field.is_repeated and element_wire_type in _FIXED_BYTES
    if (
        wire_type != (_LENGTH_DELIMITED if is_packed else element_wire_type)
        or (field.is_repeated and element_wire_type == _VARINT)
        or (field.message_type and field.message_type.GetOptions().map_entry)
        # Whether a closed enum is set depends on its value.
        or (field.enum_type and field.enum_type.is_closed)
    ):
        raise UnsupportedEncodingError
    if field.type == FieldDescriptor.TYPE_STRING:
        return data[start:end]
    if field.message_type:
        return _scan_fields(field.message_type, data, start, end, mask)
    if wire_type == _VARINT:
        mask[start:end] = _CONTINUATION_BIT
        return _Numbers(start, end, is_varint=True, is_zigzag=field.type in _ZIGZAG_TYPES)
    mask[start:end] = 0
    return _Numbers(start, end, (end - start) // _FIXED_BYTES.get(element_wire_type, 1))


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` of `data`, and the offset after it."""
    value = shift = 0
    while data[offset] & _CONTINUATION_BIT:
        value |= (data[offset] ^ _CONTINUATION_BIT) << shift
        offset, shift = offset + 1, shift + _VARINT_BITS
    return value | data[offset] << shift, offset + 1
