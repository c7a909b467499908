"""The constants and record parsers of the MCAP format (https://mcap.dev/spec). No length in a file is trusted."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from clapboard.common.files.ranges import read_range
from clapboard.common.limits import MAX_CHUNK_BYTES
from clapboard.messages.codec import PROTOBUF, format_protobuf_definition
from clapboard.messages.deserializer import Buffer
from clapboard.recording.storage.blocks import compute_file_crc

MCAP_MAGIC = b"\x89MCAP0\r\n"

# Plain integers, because they are compared once per message. Opcode 0 is invalid, so zero-filled data ends a scan.
OP_FOOTER = 0x02
OP_SCHEMA = 0x03
OP_CHANNEL = 0x04
OP_MESSAGE = 0x05
OP_CHUNK = 0x06
OP_MESSAGE_INDEX = 0x07
OP_CHUNK_INDEX = 0x08
OP_STATISTICS = 0x0B
OP_METADATA = 0x0C
OP_METADATA_INDEX = 0x0D
OP_DATA_END = 0x0F
# The opcodes between these two are reserved.
MAX_STANDARD_OPCODE, MIN_PRIVATE_OPCODE = 0x0F, 0x80

UINT16, UINT32, UINT64 = struct.Struct("<H"), struct.Struct("<I"), struct.Struct("<Q")
# The start of every record: its opcode, and the length of its body.
RECORD_PREFIX = struct.Struct("<BQ")
# A message record up to its payload: RECORD_PREFIX, channel id, sequence number, log time and publish time.
MESSAGE_HEADER = struct.Struct("<BQHIQQ")
MESSAGE_LENGTH_OFFSET, MESSAGE_CHANNEL_OFFSET, MESSAGE_LOG_TIME_OFFSET = 1, 9, 15
# The start of a chunk's body: start time, end time, decompressed size, CRC, and the length of the compression's name.
# That name and the stored size follow.
CHUNK_HEADER = struct.Struct("<QQQII")
# The start of a message index's body: channel id, and the size in bytes of its entries.
MESSAGE_INDEX_HEADER = struct.Struct("<HI")
# A message's log time, and the offset of its record in the decompressed chunk.
MESSAGE_INDEX_ENTRY = struct.Struct("<QQ")
# A footer record up to its CRC: RECORD_PREFIX, the summary's offset, and the summary offset section's offset.
FOOTER_HEADER = struct.Struct("<BQQQ")
FOOTER_BYTES = FOOTER_HEADER.size + UINT32.size
# The start of a chunk index's body: start time, end time, and the chunk's file offset.
_CHUNK_INDEX_HEADER = struct.Struct("<QQQ")


class MalformedRecordError(Exception):
    """A record is truncated, or its fields contradict each other."""


class Declaration(NamedTuple):
    """A schema or channel record."""

    opcode: int
    body: Buffer


class MessageIndex(NamedTuple):
    """The locations of one channel's messages in one chunk."""

    channel_id: int
    # Consecutive MESSAGE_INDEX_ENTRY structures.
    entries: bytes


class ChunkHeader(NamedTuple):
    """The fields of a chunk record that precede its data."""

    # The size of these fields, without RECORD_PREFIX.
    header_bytes: int
    stored_bytes: int
    decompressed_bytes: int
    # 0 if the writer computed none.
    crc: int
    # Empty for an uncompressed chunk.
    compression: bytes
    # The earliest and the latest log time of its messages.
    start_ns: int
    end_ns: int


class ChunkContents(NamedTuple):
    """The complete records at the start of a decompressed chunk."""

    message_indexes: list[MessageIndex]
    declarations: list[Declaration]
    # Where the last complete record ends.
    end_offset: int


class FileRecord(NamedTuple):
    """The location of one record in a file."""

    opcode: int
    body_offset: int
    body_bytes: int

    def read_body(self, descriptor: int) -> bytes:
        """Read the record's body from the open file."""
        return read_range(descriptor, self.body_bytes, self.body_offset)


class ChunkIndex(NamedTuple):
    """The summary's entry for one chunk."""

    start_ns: int
    end_ns: int
    # The file offset of the chunk record.
    offset: int


class Summary(NamedTuple):
    """What the summary section of a closed file lists."""

    declarations: list[Declaration]
    # In file order.
    chunks: list[ChunkIndex]


class FieldReader:
    """Reads the fields of a record's `body` in order. Reading past its end raises MalformedRecordError."""

    def __init__(self, body: Buffer) -> None:
        self._body, self._offset = body, 0

    def read_uint16(self) -> int:
        """Read a 16-bit unsigned integer."""
        return int.from_bytes(self._read_bytes(UINT16.size), "little")

    def read_string(self) -> str:
        """Read a length-prefixed string, replacing invalid UTF-8."""
        return str(self._read_prefixed_bytes(), "utf-8", "replace")

    def read_schema(self) -> tuple[str, str, str]:
        """Read the type name, the language and the definition of a schema record."""
        type_name, language = self.read_string(), self.read_string()
        if language == PROTOBUF:
            return type_name, language, format_protobuf_definition(type_name, self._read_prefixed_bytes())
        return type_name, language, self.read_string()

    def read_string_map(self) -> dict[str, str]:
        """Read a length-prefixed map from strings to strings."""
        reader, values = FieldReader(self._read_prefixed_bytes()), {}
        while reader._offset < len(reader._body):
            key = reader.read_string()
            values[key] = reader.read_string()
        return values

    def _read_prefixed_bytes(self) -> Buffer:
        return self._read_bytes(int.from_bytes(self._read_bytes(UINT32.size), "little"))

    def _read_bytes(self, size_bytes: int) -> Buffer:
        self._offset += size_bytes
        if self._offset > len(self._body):
            raise MalformedRecordError("a field extends past the end of its record")
        return self._body[self._offset - size_bytes : self._offset]


def parse_chunk_header(data: bytes, offset: int, body_bytes: int) -> ChunkHeader | None:
    """Parse the chunk record whose body of `body_bytes` starts at `offset` in `data`.

    Returns None if `data` ends inside the header, or if its sizes or its compression name are invalid.
    """
    name_offset = offset + CHUNK_HEADER.size
    if name_offset > len(data):
        return None
    start_ns, end_ns, decompressed_bytes, crc, name_bytes = CHUNK_HEADER.unpack_from(data, offset)
    header_bytes = CHUNK_HEADER.size + name_bytes + UINT64.size
    if offset + header_bytes > len(data):
        return None
    compression = data[name_offset : name_offset + name_bytes]
    (stored_bytes,) = UINT64.unpack_from(data, name_offset + name_bytes)
    is_compression_valid = compression.isalnum() if compression else stored_bytes == decompressed_bytes
    if header_bytes + stored_bytes != body_bytes or not is_compression_valid:
        return None
    return ChunkHeader(header_bytes, stored_bytes, decompressed_bytes, crc, compression, start_ns, end_ns)


def parse_chunk_records(data: Buffer, messages_only: bool = False) -> ChunkContents:
    """Parse the records in `data`, a decompressed chunk, up to the first that is invalid or incomplete.

    With `messages_only`, parsing also stops at the first record that is not a message.
    """
    entries_by_channel: dict[int, bytearray] = {}
    declarations = []
    offset, size_bytes = 0, len(data)
    while offset + RECORD_PREFIX.size <= size_bytes:
        opcode, body_bytes = RECORD_PREFIX.unpack_from(data, offset)
        end_offset = offset + RECORD_PREFIX.size + body_bytes
        if not opcode or end_offset > size_bytes or (messages_only and opcode != OP_MESSAGE):
            break
        if opcode == OP_MESSAGE:
            if end_offset - offset < MESSAGE_HEADER.size:
                break
            _, _, channel_id, _, log_time_ns, _ = MESSAGE_HEADER.unpack_from(data, offset)
            entries_by_channel.setdefault(channel_id, bytearray()).extend(MESSAGE_INDEX_ENTRY.pack(log_time_ns, offset))
        elif opcode in (OP_SCHEMA, OP_CHANNEL):
            declarations.append(Declaration(opcode, data[offset + RECORD_PREFIX.size : end_offset]))
        offset = end_offset
    message_indexes = [MessageIndex(channel_id, bytes(entries)) for channel_id, entries in entries_by_channel.items()]
    return ChunkContents(message_indexes, declarations, offset)


def iter_file_records(descriptor: int, start_offset: int, end_offset: int) -> Iterator[FileRecord]:
    """Yield the records of an open file between two offsets, up to the first that is invalid or incomplete.

    This takes one read per record, so it suits the few records at the start and end of a file.
    """
    offset = start_offset
    while len(prefix := read_range(descriptor, RECORD_PREFIX.size, offset)) == RECORD_PREFIX.size:
        opcode, body_bytes = RECORD_PREFIX.unpack(prefix)
        offset += RECORD_PREFIX.size + body_bytes
        if not opcode or offset > end_offset:
            return
        yield FileRecord(opcode, offset - body_bytes, body_bytes)


def read_summary(descriptor: int, size_bytes: int, is_complete: bool = True) -> Summary:
    """Read the summary section of an open file of `size_bytes`. It is empty if the file has no valid footer.

    With `is_complete`, it is also empty if it fails its CRC. Otherwise reading stops where the chunk indexes follow
    the channels.
    """
    declarations: list[Declaration] = []
    chunks = []
    footer_offset = size_bytes - FOOTER_BYTES - len(MCAP_MAGIC)
    footer = read_range(descriptor, FOOTER_BYTES + len(MCAP_MAGIC), max(0, footer_offset))
    if footer_offset < 0 or not footer.endswith(MCAP_MAGIC) or footer[0] != OP_FOOTER:
        return Summary([], [])
    _, _, summary_offset, _ = FOOTER_HEADER.unpack_from(footer)
    if not 0 < summary_offset <= footer_offset or footer_offset - summary_offset > MAX_CHUNK_BYTES:
        return Summary([], [])
    (crc,) = UINT32.unpack_from(footer, FOOTER_HEADER.size)
    covered_bytes = footer_offset + FOOTER_HEADER.size - summary_offset
    if is_complete and crc and compute_file_crc(descriptor, summary_offset, covered_bytes) != crc:
        return Summary([], [])
    for record in iter_file_records(descriptor, summary_offset, footer_offset):
        if record.opcode in (OP_SCHEMA, OP_CHANNEL):
            declarations.append(Declaration(record.opcode, record.read_body(descriptor)))
        elif record.opcode != OP_CHUNK_INDEX:
            continue
        elif is_complete and record.body_bytes >= _CHUNK_INDEX_HEADER.size:
            chunks.append(ChunkIndex(*_CHUNK_INDEX_HEADER.unpack_from(record.read_body(descriptor))))
        elif not is_complete and declarations and declarations[-1].opcode == OP_CHANNEL:
            break
    return Summary(declarations, sorted(chunks, key=lambda chunk: chunk.offset))
