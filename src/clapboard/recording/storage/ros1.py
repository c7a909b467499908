"""Indexes a ROS 1 bag (http://wiki.ros.org/Bags/Format/2.0) from its chunks, so the bag's own index is not needed.

A record is a length-prefixed header of `name=value` fields followed by length-prefixed data. A truncated or corrupt
record raises `struct.error`, or `KeyError` if a required field is missing.
"""

import os
import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

from clapboard.common.arrays import NS_PER_S
from clapboard.common.files.ranges import read_range
from clapboard.common.limits import MAX_CHUNK_BYTES, MAX_DEFINITION_BYTES, require_within_limit
from clapboard.errors import ClapboardError
from clapboard.messages.codec import ROS1
from clapboard.messages.payload_batch import PayloadBatch
from clapboard.recording.storage.blocks import Block, BlockEncoding, decompress_block
from clapboard.recording.storage.file_index import IndexBuilder
from clapboard.recording.storage.zero_fill import find_zero_fill_offset

ROS1_MAGIC = b"#ROSBAG V2.0\n"

_OP_MESSAGE, _OP_BAG_HEADER, _OP_CHUNK, _OP_CONNECTION = b"\x02", b"\x03", b"\x05", b"\x07"
_BLOCK_ENCODINGS = {b"none": BlockEncoding.UNCOMPRESSED, b"bz2": BlockEncoding.BZ2, b"lz4": BlockEncoding.LZ4}
_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")
_TIME = struct.Struct("<II")
_LENGTH_BYTES = _UINT32.size
# An unclosed chunk does not declare its decompressed size. rosbag closes a chunk at 768 KiB by default.
_MAX_UNCLOSED_CHUNK_BYTES = MAX_CHUNK_BYTES // 8
# A connection record holds a definition and a few short fields.
_MAX_CONNECTION_BYTES = 2 * MAX_DEFINITION_BYTES

_Fields = dict[bytes, bytes]


class _ChunkMessages(NamedTuple):
    # (connection id, receive_ns, payload offset, payload size) of each message.
    rows: list[tuple[int, int, int, int]]
    # The offset in the chunk at which parsing stopped.
    end_offset: int


def scan_ros1_bag(builder: IndexBuilder, descriptor: int) -> None:
    """Add the connections and messages of an open bag to `builder`, up to any truncation or corruption."""
    size_bytes = os.fstat(descriptor).st_size
    zero_fill_offset = find_zero_fill_offset(descriptor, size_bytes)
    # The writer fills in `index_offset` and `expected_chunk_count` when it closes the bag.
    offset, index_offset, expected_chunk_count, complete_chunk_count = len(ROS1_MAGIC), 0, 0, 0
    with suppress(struct.error, KeyError):
        while offset < size_bytes:
            (header_bytes,) = _UINT32.unpack(read_range(descriptor, _LENGTH_BYTES, offset))
            if not header_bytes and offset < index_offset and complete_chunk_count == expected_chunk_count:
                offset = index_offset  # Some writers leave the blank header of one more chunk.
                continue
            offset += _LENGTH_BYTES
            header_and_length = read_range(descriptor, min(header_bytes, MAX_DEFINITION_BYTES) + _LENGTH_BYTES, offset)
            header = _parse_fields(header_and_length[:-_LENGTH_BYTES])
            (data_bytes,) = _UINT32.unpack_from(header_and_length, header_bytes)
            offset += header_bytes + _LENGTH_BYTES
            available_bytes = max(0, zero_fill_offset - offset)
            if header[b"op"] == _OP_BAG_HEADER:
                (index_offset,) = _UINT64.unpack(header[b"index_pos"])
                (expected_chunk_count,) = _UINT32.unpack(header[b"chunk_count"])
                if header.get(b"encryptor"):
                    raise ClapboardError(f"{builder.path} is encrypted. Decrypt it with `rosbag decrypt`.")
            elif header[b"op"] == _OP_CHUNK:
                # The writer fills in a chunk's sizes only when it closes the chunk.
                if is_unclosed := not data_bytes and not index_offset:
                    data_bytes = available_bytes
                stored_bytes = min(data_bytes, available_bytes)
                complete_chunk_count += _add_chunk(builder, descriptor, header, offset, stored_bytes, is_unclosed)
            elif header[b"op"] == _OP_CONNECTION and offset + data_bytes <= zero_fill_offset:
                _declare_channel(
                    builder, header, read_range(descriptor, min(data_bytes, _MAX_CONNECTION_BYTES), offset)
                )
            offset += data_bytes
    if not index_offset or complete_chunk_count < expected_chunk_count:
        builder.index.defects.append("was not closed, or is corrupt")


def _parse_fields(data: bytes) -> _Fields:
    """Parse the length-prefixed `name=value` fields of a ROS 1 record header."""
    fields, offset = {}, 0
    while offset < len(data):
        (field_bytes,) = _UINT32.unpack_from(data, offset)
        if not field_bytes:
            raise struct.error("a header field is empty")
        offset += _LENGTH_BYTES + field_bytes
        name, _, value = data[offset - field_bytes : offset].partition(b"=")
        fields[name] = value
    return fields


def _declare_channel(builder: IndexBuilder, header: _Fields, data: bytes) -> None:
    """Declare the channel of a connection record."""
    connection = _parse_fields(data)
    topic, type_name, definition = (
        text.decode(errors="replace")
        for text in (header[b"topic"], connection[b"type"], connection.get(b"message_definition", b""))
    )
    builder.add_channel(_UINT32.unpack(header[b"conn"])[0], topic, type_name, ROS1, definition)


def _add_chunk(
    builder: IndexBuilder, descriptor: int, header: _Fields, offset: int, stored_bytes: int, is_unclosed: bool
) -> bool:
    """Index the chunk whose data is the `stored_bytes` at `offset`, and return whether it was complete."""
    encoding = _BLOCK_ENCODINGS[header[b"compression"]]
    (declared_bytes,) = _UINT32.unpack(header[b"size"])
    quantity = f"The size in bytes of a chunk of {builder.path}"
    require_within_limit(max(declared_bytes, stored_bytes), MAX_CHUNK_BYTES, quantity)
    data = read_range(descriptor, stored_bytes, offset)
    if encoding != BlockEncoding.UNCOMPRESSED:
        max_bytes = _MAX_UNCLOSED_CHUNK_BYTES if is_unclosed else declared_bytes
        data = decompress_block(encoding, data, max_bytes, zstandard.ZstdDecompressor())
    messages = _parse_chunk(builder, data)
    if messages.rows:
        channel_ids, receive_ns, offsets, sizes = np.array(messages.rows, np.int64).T
        block = Block(offset, stored_bytes, len(data), crc=0, digest=xxhash.xxh3_64_intdigest(data), encoding=encoding)
        payloads = PayloadBatch(np.frombuffer(data, np.uint8), offsets, sizes)
        builder.add_messages(channel_ids, receive_ns, builder.add_blocks([block]), offsets, payloads)
    return bool(messages.end_offset == declared_bytes)


def _parse_chunk(builder: IndexBuilder, data: bytes) -> _ChunkMessages:
    """Locate the messages in a decompressed chunk, and declare its connections to `builder`."""
    rows, offset = [], 0
    try:
        while offset < len(data):
            header_end = offset + _LENGTH_BYTES + _UINT32.unpack_from(data, offset)[0]
            (payload_bytes,) = _UINT32.unpack_from(data, header_end)
            header = _parse_fields(data[offset + _LENGTH_BYTES : header_end])
            payload_offset = header_end + _LENGTH_BYTES
            if payload_offset + payload_bytes > len(data):
                break
            if header[b"op"] == _OP_MESSAGE:
                seconds, nanoseconds = _TIME.unpack(header[b"time"])
                (connection_id,) = _UINT32.unpack(header[b"conn"])
                rows.append((connection_id, seconds * NS_PER_S + nanoseconds, payload_offset, payload_bytes))
            elif header[b"op"] == _OP_CONNECTION:
                _declare_channel(builder, header, data[payload_offset : payload_offset + payload_bytes])
            offset = payload_offset + payload_bytes
    except (struct.error, KeyError):
        del rows[-1:]  # The corruption may start inside the previous message.
    return _ChunkMessages(rows, offset)
