"""Decodes protobuf messages to the same trees, layouts and timestamps as CDR messages."""

import base64
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from clapboard.common.arrays import NS_PER_S, Ints
from clapboard.common.limits import MAX_DEFINITION_BYTES, MIB, require_within_limit
from clapboard.errors import ClapboardError
from clapboard.messages.deserializer import Buffer, FieldTree, MalformedMessageError
from clapboard.messages.payload_batch import AnyPayloadBatch, ByteArray, PayloadBatch, gather_bytes, view_column
from clapboard.messages.protobuf.descriptors import build_struct, load_message_class
from clapboard.messages.protobuf.nodes import MixedLayoutError, Node, RowSink, ValueSink
from clapboard.messages.protobuf.ros_equivalents import convert_to_ros, find_stamp
from clapboard.messages.protobuf.wire_layout import UnsupportedEncodingError, WireSink, scan_message

# Scanning a layout takes about as long as reading this many messages with the library.
MIN_WIRE_GROUP_SIZE = 16
_MAX_SCANS_PER_SIZE = 16
_MAX_WIRE_MESSAGE_BYTES = 1 << 16
# The memory of the parsed messages that exist at once, and an estimate of what even a small one takes.
_MAX_PARSED_BYTES, _MIN_PARSED_MESSAGE_BYTES = 8 * MIB, 4096
# Each split of a batch repeats the work on it. After this many, its messages are read one by one.
_MAX_SPLIT_DEPTH = 32
_MAX_STAMP_S = 2**63 // NS_PER_S - 3


class _Group(NamedTuple):
    """The fields of `codec.SameLayoutBatch`."""

    indexes: Ints
    tree: FieldTree
    rows: ByteArray


class ProtobufDecoder:
    """Decodes messages of the protobuf type `type_name`. `message_type` describes the trees that it returns."""

    def __init__(self, type_name: str, descriptor_set: bytes) -> None:
        require_within_limit(len(descriptor_set), MAX_DEFINITION_BYTES, f"The size of the descriptors of {type_name}")
        self._message_class = load_message_class(type_name, descriptor_set)
        struct = build_struct(self._message_class.DESCRIPTOR)
        self._root = convert_to_ros(struct)
        self.message_type = self._root.build_type()
        self._stamp = find_stamp(struct)

    def read_values(self, payload: Buffer) -> FieldTree:
        """Return the field values of `payload`, or raise MalformedMessageError."""
        return self._root.read([self._parse(payload)], ValueSink())

    def read_stamps_ns(self, payloads: AnyPayloadBatch) -> Ints:
        """Return each message's timestamp in nanoseconds; 0 where it has none or is malformed."""
        stamps_ns = np.zeros(len(payloads), np.int64)
        for indexes, tree, rows in self._iter_groups(self._stamp, payloads, {}) if self._stamp else ():
            seconds, nanoseconds = (
                view_column(rows, offset, dtype).astype(np.int64) for dtype, offset in tree.values()
            )
            is_valid = (seconds > -_MAX_STAMP_S) & (seconds < _MAX_STAMP_S)
            stamps_ns[indexes] = np.where(is_valid, seconds * NS_PER_S + nanoseconds, 0)
        return stamps_ns

    def group_by_layout(self, payloads: PayloadBatch, errors: dict[int, str]) -> Iterator[_Group]:
        """Yield groups of `payloads` with equal lengths and strings.

        A malformed message is skipped, and `errors` receives its index and the reason.
        """
        return self._iter_groups(self._root, payloads, errors)

    def _iter_groups(self, node: Node, payloads: AnyPayloadBatch, errors: dict[int, str]) -> Iterator[_Group]:
        """Read `node` from every message: by offset where many share a layout, and otherwise with the library."""
        is_remaining = np.ones(len(payloads), bool)
        if isinstance(payloads, PayloadBatch):
            for group in self._iter_wire_groups(node, payloads):
                is_remaining[group.indexes] = False
                yield group
        indexes = np.flatnonzero(is_remaining)
        batch_numbers = np.cumsum(np.maximum(payloads.sizes[indexes], _MIN_PARSED_MESSAGE_BYTES)) // _MAX_PARSED_BYTES
        for batch_indexes in np.split(indexes, np.flatnonzero(np.diff(batch_numbers)) + 1):
            messages = {}
            for index in batch_indexes.tolist():
                try:
                    messages[index] = self._parse(payloads.get_payload(index))
                except MalformedMessageError as error:
                    errors[index] = str(error)
            if messages:
                yield from _iter_parsed_groups(node, list(messages), list(messages.values()), errors, 0)

    def _iter_wire_groups(self, node: Node, payloads: PayloadBatch) -> Iterator[_Group]:
        """Yield the groups of small messages that have their numbers at the same offsets."""
        sizes, counts = np.unique(payloads.sizes, return_counts=True)
        for size_bytes in sizes[(counts >= MIN_WIRE_GROUP_SIZE) & (sizes <= _MAX_WIRE_MESSAGE_BYTES)].tolist():
            indexes = np.flatnonzero(payloads.sizes == size_bytes)
            rows = gather_bytes(payloads.buffer, payloads.offsets[indexes], size_bytes)
            # The number of scans is limited, in case few messages of this size share a layout.
            for _ in range(min(len(indexes) // MIN_WIRE_GROUP_SIZE, _MAX_SCANS_PER_SIZE)):
                if not len(indexes):
                    break
                try:
                    self._parse(data := rows[0].tobytes())
                    message, mask = scan_message(self._message_class.DESCRIPTOR, data)
                    is_match = ~((rows ^ rows[0]) & mask).any(axis=1)
                    sink = WireSink(rows[is_match])
                    tree = node.read([message], sink)
                except (MalformedMessageError, UnsupportedEncodingError):
                    indexes, rows = indexes[1:], rows[1:]
                    continue
                yield _Group(indexes[is_match], tree, sink.build_rows())
                indexes, rows = indexes[~is_match], rows[~is_match]

    def _parse(self, payload: Buffer) -> Any:
        try:
            return self._message_class.FromString(payload)
        except DecodeError:
            raise MalformedMessageError("it is not a protobuf message of that type") from None


def _iter_parsed_groups(
    node: Node, indexes: Sequence[int], messages: Sequence[Any], errors: dict[int, str], depth: int
) -> Iterator[_Group]:
    """Read `messages` as one group, or else split them by the first property in which their layouts differ."""
    sink = RowSink(len(messages))
    try:
        tree = node.read(messages, sink)
    except MalformedMessageError as error:
        errors.update(dict.fromkeys(indexes, str(error)))
        return
    except MixedLayoutError as mismatch:
        keys = mismatch.keys if depth < _MAX_SPLIT_DEPTH else indexes
    else:
        yield _Group(np.array(indexes), tree, sink.build_rows())
        return
    groups = defaultdict(list)
    for key, index, message in zip(keys, indexes, messages, strict=True):
        groups[key].append((index, message))
    for group in groups.values():
        group_indexes, group_messages = zip(*group, strict=True)
        yield from _iter_parsed_groups(node, group_indexes, group_messages, errors, depth + 1)


@lru_cache(maxsize=256)
def load_decoder(definition: str) -> ProtobufDecoder:
    """Return the decoder for a result of `format_protobuf_definition`. Raises ClapboardError if it is invalid."""
    type_name, _, encoded_descriptors = definition.rpartition("\n")
    try:
        descriptor_set = base64.b64decode(encoded_descriptors, validate=True)
    except ValueError:
        descriptor_set = b""
    if not type_name or not descriptor_set:
        raise ClapboardError("the file has no protobuf descriptors for its messages")
    return ProtobufDecoder(type_name, descriptor_set)
