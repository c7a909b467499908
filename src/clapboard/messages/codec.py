"""Decodes the messages of one topic, one at a time or in batches that share a layout."""

import base64
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import NS_PER_S, Ints
from clapboard.messages import deserializer
from clapboard.messages.deserializer import (
    CDR_HEADER_BYTES,
    Buffer,
    ByteSpan,
    FieldOffset,
    FieldTree,
    MalformedMessageError,
    MessageLayout,
)
from clapboard.messages.payload_batch import AnyPayloadBatch, ByteArray, PayloadBatch, gather_bytes, view_column
from clapboard.messages.schema import HEADER_TYPE, SCALAR_LENGTH, TIME_TYPE, MessageType, parse_definition

if TYPE_CHECKING:
    from clapboard.messages.protobuf.decoder import ProtobufDecoder

# Message encodings, spelled as in MCAP channel records.
CDR = "cdr"
ROS1 = "ros1"
JSON = "json"
PROTOBUF = "protobuf"
SUPPORTED_ENCODINGS = (CDR, ROS1, JSON, PROTOBUF)

_STAMP_BYTES = 8
_WORD_BYTES = 8
# A JSON message's tree holds values and not offsets, so its batch has one row without bytes.
_JSON_ROWS = np.zeros((1, 0), np.uint8)


@dataclass(frozen=True)
class SameLayoutBatch:
    """The messages of a PayloadBatch that share one layout."""

    # Their indexes in the PayloadBatch, ascending.
    indexes: Ints
    tree: FieldTree
    # [len(indexes), message size rounded up to 8 bytes]
    rows: ByteArray

    def read_field(self, field: FieldOffset) -> NDArray[np.generic]:
        """Return the value of `field` in each message."""
        return view_column(self.rows, field.offset, field.dtype)


@dataclass(frozen=True)
class Codec:
    """A message type with its encoding. It holds only strings, so it can be sent to worker processes."""

    type_name: str
    # The .msg text with every dependency, or the result of `format_protobuf_definition`. Unused for JSON.
    definition: str
    encoding: str = CDR

    @property
    def message_type(self) -> MessageType:
        """The parsed definition."""
        if self.encoding == PROTOBUF:
            return self._load_protobuf_decoder().message_type
        return parse_definition(self.type_name, self.definition, self.encoding == ROS1)

    def read_values(self, payload: Buffer) -> FieldTree:
        """Return the field values of `payload`, or raise MalformedMessageError."""
        if self.encoding == PROTOBUF:
            return self._load_protobuf_decoder().read_values(payload)
        if self.encoding != JSON:
            return deserializer.read_values(self.message_type, payload, self.encoding == ROS1)
        try:
            value = json.loads(bytes(payload))
        except (ValueError, RecursionError):
            raise MalformedMessageError("it is not JSON, or is nested too deeply") from None
        return value if isinstance(value, dict) else {"data": value}

    def decode_message(self, payload: Buffer) -> Any:
        """Return `payload` as an object with its fields as attributes, or raise MalformedMessageError."""
        try:
            return _convert_to_namespaces(self.read_values(payload))
        except RecursionError:
            raise MalformedMessageError("it is nested too deeply") from None

    def read_layout(self, payload: Buffer) -> MessageLayout:
        """Return the layout of a CDR or ROS 1 `payload`, or raise MalformedMessageError."""
        return deserializer.read_layout(self.message_type, payload, self.encoding == ROS1)

    def read_stamps_ns(self, payloads: AnyPayloadBatch) -> Ints:
        """Return each message's `header.stamp` or leading time field in nanoseconds; 0 where it has neither."""
        if self.encoding == PROTOBUF:
            return self._load_protobuf_decoder().read_stamps_ns(payloads)
        if self.encoding == JSON:
            return np.array([self._read_json_stamp_ns(payload) for payload in payloads], np.int64)
        offset = self._find_stamp_offset()
        if offset is None or not len(payloads):
            return np.zeros(len(payloads), np.int64)
        prefixes = payloads.read_prefixes(offset + _STAMP_BYTES)
        seconds_code = "I" if self.encoding == ROS1 else "i"

        def decode_stamps(byte_order: str) -> Ints:
            seconds = view_column(prefixes, offset, byte_order + seconds_code).astype(np.int64)
            return seconds * NS_PER_S + view_column(prefixes, offset + 4, byte_order + "I").astype(np.int64)

        stamps_ns = decode_stamps("<")
        if self.encoding != ROS1 and not (is_little_endian := prefixes[:, 1]).all():
            stamps_ns = np.where(is_little_endian, stamps_ns, decode_stamps(">"))
        return np.where(payloads.sizes >= offset + _STAMP_BYTES, stamps_ns, 0)

    def group_by_layout(self, payloads: PayloadBatch, errors: dict[int, str]) -> Iterator[SameLayoutBatch]:
        """Yield the messages of `payloads` in groups that share a layout, in no particular order.

        A malformed message is skipped, and `errors` receives its index and the reason.
        """
        if self.encoding == JSON:
            yield from self._iter_json_messages(payloads, errors)
            return
        if self.encoding == PROTOBUF:
            yield from starmap(SameLayoutBatch, self._load_protobuf_decoder().group_by_layout(payloads, errors))
            return
        # Only messages of equal size can share a layout.
        by_size = np.argsort(payloads.sizes, kind="stable")
        groups = np.split(by_size, np.flatnonzero(np.diff(payloads.sizes[by_size])) + 1) if len(by_size) else []
        while groups:
            indexes = groups.pop()
            try:
                layout = self.read_layout(payloads.get_payload(indexes[0]))
            except MalformedMessageError as error:
                errors[int(indexes[0])] = str(error)
                if len(indexes) > 1:
                    groups.append(indexes[1:])
                continue
            row_bytes = -(-int(payloads.sizes[indexes[0]]) // _WORD_BYTES) * _WORD_BYTES
            rows = gather_bytes(payloads.buffer, payloads.offsets[indexes], row_bytes)
            keys = _extract_structural_words(rows, layout.structural_spans)
            has_same_layout = (keys == keys[0]).all(axis=1)
            if has_same_layout.all():
                yield SameLayoutBatch(indexes, layout.tree, rows)
                continue
            yield SameLayoutBatch(indexes[has_same_layout], layout.tree, rows[has_same_layout])
            indexes_by_key = defaultdict(list)
            for row_index in np.flatnonzero(~has_same_layout):
                indexes_by_key[keys[row_index].tobytes()].append(indexes[row_index])
            groups += map(np.array, indexes_by_key.values())

    def _load_protobuf_decoder(self) -> "ProtobufDecoder":
        from clapboard.messages.protobuf.decoder import load_decoder  # Imports the protobuf library.

        return load_decoder(self.definition)

    def _iter_json_messages(self, payloads: PayloadBatch, errors: dict[int, str]) -> Iterator[SameLayoutBatch]:
        for index, payload in enumerate(payloads):
            try:
                yield SameLayoutBatch(np.array([index]), self.read_values(payload), _JSON_ROWS)
            except MalformedMessageError as error:
                errors[index] = str(error)

    def _find_stamp_offset(self) -> int | None:
        """Return the byte offset of the timestamp, if the type's first field is a header or a timestamp."""
        field = next(iter(self.message_type.fields), None)
        if field is None or field.length != SCALAR_LENGTH or not isinstance(field.type, MessageType):
            return None
        if field.type.name == HEADER_TYPE:
            return CDR_HEADER_BYTES  # ROS 1 has no CDR header, but its `seq` field is also four bytes.
        if field.type.name == TIME_TYPE and field.name in ("stamp", "timestamp"):
            return 0 if self.encoding == ROS1 else CDR_HEADER_BYTES
        return None

    def _read_json_stamp_ns(self, payload: Buffer) -> int:
        try:
            tree = self.read_values(payload)
            stamp = tree.get("timestamp") or tree["header"]["stamp"]
            stamp_ns = int(stamp["sec"]) * NS_PER_S + int(stamp.get("nsec", stamp.get("nanosec", 0)))
        except (MalformedMessageError, KeyError, TypeError, ValueError, OverflowError):
            return 0
        return stamp_ns if abs(stamp_ns) < 2**63 else 0


def format_protobuf_definition(type_name: str, descriptor_set: Buffer) -> str:
    """Return the `definition` of a Codec for the protobuf type `type_name` in a serialized FileDescriptorSet."""
    return f"{type_name}\n{base64.b64encode(descriptor_set).decode()}"


def build_word_mask(spans: list[ByteSpan], size_bytes: int) -> NDArray[np.uint64]:
    """Return a mask of `size_bytes`, a multiple of 8, as 64-bit words. Exactly the bytes in `spans` are set."""
    mask = np.zeros(size_bytes, np.uint8)
    for start, end in spans:
        mask[start:end] = 0xFF
    return mask.view(np.uint64)


def _extract_structural_words(rows: ByteArray, spans: list[ByteSpan]) -> NDArray[np.uint64]:
    """Return, for each row, the 64-bit words that overlap `spans`, with the bytes outside `spans` cleared."""
    mask = build_word_mask(spans, rows.shape[1])
    word_indexes = np.flatnonzero(mask)
    words = rows.view(np.uint64).take(word_indexes, axis=1)
    words &= mask[word_indexes]
    return words


def _convert_to_namespaces(value: Any) -> Any:
    if isinstance(value, dict):
        return SimpleNamespace(**{name: _convert_to_namespaces(child) for name, child in value.items()})
    return [_convert_to_namespaces(child) for child in value] if isinstance(value, list) else value
