"""Indexes an MCAP file from start to end, so that closed, truncated and growing files are all read the same way.

The scan reads records until the end of the data section or the first record that it cannot use. Then:

- At the end of the data section, the file is closed and the index is complete.
- Otherwise, if the file has a summary, it is closed but corrupt. The scan resumes at the next chunk that is listed.
- Otherwise the file is unclosed. Unless it is corrupt, the index notes where a later scan can resume.
"""

import os
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from clapboard.common.files.ranges import read_range
from clapboard.common.limits import MAX_CHUNK_BYTES, MAX_MESSAGE_BYTES, require_within_limit
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.recording_format import EXTERNAL_TASK_KEYS, METADATA_NAME
from clapboard.recording.storage.blocks import BATCH_BYTES, BlockEncoding, compute_file_crc
from clapboard.recording.storage.file_index import CommittedPrefix, CorruptChunk, IndexBuilder
from clapboard.recording.storage.mcap import records as mcap
from clapboard.recording.storage.mcap.chunk_indexer import Chunk, ChunkIndexer
from clapboard.recording.storage.zero_fill import find_zero_fill_offset

_BLOCK_ENCODINGS = {
    b"": BlockEncoding.UNCOMPRESSED,
    b"zstd": BlockEncoding.ZSTD,
    b"lz4": BlockEncoding.LZ4,
    b"bz2": BlockEncoding.BZ2,
}
# One read of this size usually covers the message indexes of a chunk and the header of the next chunk.
_READ_AHEAD_BYTES = 2048
# An upper bound on the header of a chunk record, and on a whole data end or footer record.
_MAX_HEADER_BYTES = 96
# A complete record can end in a zero uint64 or an empty map. More trailing zeros are taken to be missing data.
_MAX_VALID_TRAILING_ZEROS = 8
_PARSED_OPCODES = frozenset({mcap.OP_MESSAGE_INDEX, mcap.OP_SCHEMA, mcap.OP_CHANNEL, mcap.OP_METADATA})
_PREFIX_BYTES = mcap.RECORD_PREFIX.size
_MAX_TIME_NS = 2**63 - 1


def scan_mcap(builder: IndexBuilder, descriptor: int) -> None:
    """Add the records of the open MCAP file `descriptor` to `builder`, starting at `builder.resume_offset`."""
    _McapScanner(builder, descriptor).scan_file()


class _ScanEnd(NamedTuple):
    # The offset of the record at which the scan stopped.
    offset: int
    # That is the end of the data section, so the file is closed.
    is_data_end: bool


@dataclass
class _PendingChunk:
    """The most recent chunk, whose message index records may still follow."""

    record_offset: int
    chunk: Chunk
    message_indexes: list[mcap.MessageIndex] = field(default_factory=list)
    has_malformed_index: bool = False


class _McapScanner:
    def __init__(self, builder: IndexBuilder, descriptor: int) -> None:
        self._builder = builder
        self._descriptor = descriptor
        self._size_bytes = os.fstat(descriptor).st_size
        self._zero_fill_offset = find_zero_fill_offset(descriptor, self._size_bytes)
        self._is_zero_filled = self._size_bytes - self._zero_fill_offset > _MAX_VALID_TRAILING_ZEROS
        # A record that ends after this offset is incomplete.
        self._valid_bytes = self._zero_fill_offset if self._is_zero_filled else self._size_bytes
        self._indexer = ChunkIndexer(builder, descriptor, self._zero_fill_offset)
        self._pending: _PendingChunk | None = None
        self._summary: mcap.Summary | None = None
        self._has_data_without_crc = False

    def scan_file(self) -> None:
        """Index the file, and record its defects and its committed prefix in the builder's index."""
        end = self._scan_records(self._builder.resume_offset or len(mcap.MCAP_MAGIC))
        if not end.is_data_end:
            end = self._resume_after_corruption(end)
        if end.is_data_end:
            self._finish_closed_file(end.offset)
        else:
            self._finish_unclosed_file(end.offset)

    def _resume_after_corruption(self, end: _ScanEnd) -> _ScanEnd:
        """Continue a scan that stopped at `end` from each next chunk in the summary. No-op without a summary."""
        chunks = self._load_recovery_summary().chunks
        offsets = [chunk.offset for chunk in chunks]
        while chunks and not end.is_data_end:
            self._submit_pending_chunk(may_lack_indexes=True)
            next_index = bisect_left(offsets, end.offset)
            if next_index < len(chunks) and offsets[next_index] == end.offset:
                self._builder.index.corrupt_chunks.append(CorruptChunk(*chunks[next_index][:2]))
                next_index += 1
            if next_index == len(chunks):
                self._indexer.corrupt_bytes += 1  # The extent of corruption after the last chunk is unknown.
                return _ScanEnd(end.offset, is_data_end=True)
            self._indexer.corrupt_bytes += offsets[next_index] - end.offset
            end = self._scan_records(offsets[next_index])
        return end

    def _load_recovery_summary(self) -> mcap.Summary:
        """Read the summary once, and add its declarations, because corruption may have destroyed the originals."""
        if self._summary is None:
            self._summary = mcap.read_summary(self._descriptor, self._size_bytes)
            self._add_summary_declarations(self._summary)
        return self._summary

    def _finish_closed_file(self, data_end_offset: int) -> None:
        self._submit_pending_chunk()
        self._indexer.flush()
        # A channel without messages may be declared only in the summary.
        self._add_summary_declarations(mcap.read_summary(self._descriptor, self._size_bytes, is_complete=False))
        self._report_corrupt_bytes()
        if self._has_data_without_crc:
            self._verify_data_section(data_end_offset)

    def _verify_data_section(self, data_end_offset: int) -> None:
        """Check the CRC of the whole data section, if it has one. A mismatch makes every message suspect."""
        record = read_range(self._descriptor, _PREFIX_BYTES + mcap.UINT32.size, data_end_offset)
        crc = int.from_bytes(record[_PREFIX_BYTES:], "little") if record[0] == mcap.OP_DATA_END else 0
        if crc and compute_file_crc(self._descriptor, 0, data_end_offset) != crc:
            self._builder.index.defects.append("fails the CRC of its data section, which does not locate the error")
            self._builder.index.corrupt_chunks.append(CorruptChunk(0, _MAX_TIME_NS))

    def _finish_unclosed_file(self, end_offset: int) -> None:
        """Complete the index of a file whose records stop at `end_offset`, and record it as unclosed or corrupt."""
        index = self._builder.index
        # The pending chunk stays outside the committed prefix, because more of it or of its indexes may be appended.
        self._indexer.flush()
        if not self._indexer.corrupt_bytes and not self._is_zero_filled:
            resume_offset = self._pending.record_offset if self._pending else end_offset
            index.committed_prefix = CommittedPrefix(resume_offset, self._builder.block_count)
        self._submit_pending_chunk(may_lack_indexes=True)
        self._indexer.flush()

        self._report_corrupt_bytes()
        if self._zero_fill_offset - end_offset > _MAX_HEADER_BYTES and not self._is_truncated_record(end_offset):
            unread_bytes = self._size_bytes - end_offset
            index.defects.append(f"is corrupt: the {unread_bytes:,} bytes from offset {end_offset:,} cannot be read")
            index.committed_prefix = None
        else:
            zero_bytes = self._size_bytes - self._zero_fill_offset
            suffix = f", and ends in {zero_bytes:,} zero bytes" if zero_bytes > _MAX_HEADER_BYTES else ""
            index.defects.append(f"was not closed (it is truncated, or still being recorded){suffix}")

    def _report_corrupt_bytes(self) -> None:
        if corrupt_bytes := self._indexer.corrupt_bytes:
            self._builder.index.defects.append(f"has corrupt data: about {corrupt_bytes:,} bytes were skipped")

    def _is_truncated_record(self, offset: int) -> bool:
        """Return whether the record at `offset` has a standard opcode and extends past the file's data."""
        opcode, body_bytes = mcap.RECORD_PREFIX.unpack(read_range(self._descriptor, _PREFIX_BYTES, offset))
        end_offset = offset + _PREFIX_BYTES + body_bytes
        return bool(0 < opcode <= mcap.MAX_STANDARD_OPCODE and end_offset > self._zero_fill_offset)

    def _add_summary_declarations(self, summary: mcap.Summary) -> None:
        # Schemas first, because channels refer to them.
        for declaration in sorted(summary.declarations, key=lambda declaration: declaration.opcode):
            with suppress(mcap.MalformedRecordError):
                self._indexer.add_declaration(declaration)

    def _scan_records(self, offset: int) -> _ScanEnd:
        """Process records from `offset` until the data section ends or a record is invalid or incomplete."""
        buffer, buffer_offset = b"", 0
        while offset < self._zero_fill_offset:
            start = offset - buffer_offset
            if start + _MAX_HEADER_BYTES > len(buffer):
                buffer, buffer_offset, start = read_range(self._descriptor, _READ_AHEAD_BYTES, offset), offset, 0
                if len(buffer) < _PREFIX_BYTES:
                    break
            opcode, body_bytes = mcap.RECORD_PREFIX.unpack_from(buffer, start)
            body_start, end_offset = start + _PREFIX_BYTES, offset + _PREFIX_BYTES + body_bytes

            if opcode == mcap.OP_CHUNK:
                # A truncated chunk is accepted, for the messages at its start, but it ends the scan.
                header = mcap.parse_chunk_header(buffer, body_start, body_bytes)
                is_usable = header and self._begin_chunk(offset, header) and end_offset <= self._zero_fill_offset
            elif opcode in _PARSED_OPCODES:
                is_usable = end_offset <= self._valid_bytes and body_bytes <= MAX_CHUNK_BYTES
                if is_usable:
                    body = buffer[body_start : body_start + body_bytes]
                    if len(body) < body_bytes:
                        body = read_range(self._descriptor, body_bytes, offset + _PREFIX_BYTES)
                    is_usable = self._process_record(opcode, body)
            elif opcode in (mcap.OP_DATA_END, mcap.OP_FOOTER) and body_bytes <= _MAX_HEADER_BYTES:
                return _ScanEnd(offset, is_data_end=True)
            elif opcode == mcap.OP_MESSAGE and end_offset <= self._size_bytes:
                end_offset = self._begin_unchunked_messages(offset, body_bytes)
                is_usable = end_offset > offset
            else:
                is_valid_opcode = 0 < opcode <= mcap.MAX_STANDARD_OPCODE or opcode >= mcap.MIN_PRIVATE_OPCODE
                is_usable = is_valid_opcode and end_offset <= self._size_bytes
            if not is_usable:
                break
            offset = end_offset
        return _ScanEnd(offset, is_data_end=False)

    def _process_record(self, opcode: int, body: bytes) -> bool:
        """Process a message index, metadata, schema or channel record. Returns False if it is malformed."""
        if opcode == mcap.OP_MESSAGE_INDEX:
            return self._add_message_index(body)
        try:
            if opcode == mcap.OP_METADATA:
                fields = mcap.FieldReader(body)
                if (name := fields.read_string()).startswith(METADATA_NAME) or name in EXTERNAL_TASK_KEYS:
                    self._builder.index.metadata[name] = fields.read_string_map()
            else:
                self._indexer.add_declaration(mcap.Declaration(opcode, body))
        except mcap.MalformedRecordError:
            return False
        return True

    def _add_message_index(self, body: bytes) -> bool:
        """Attach a message index record to the pending chunk. Returns False if `body` is shorter than its header."""
        header_bytes = mcap.MESSAGE_INDEX_HEADER.size
        if len(body) < header_bytes:
            return False
        channel_id, entry_bytes = mcap.MESSAGE_INDEX_HEADER.unpack_from(body)
        if self._pending and entry_bytes:
            entries = body[header_bytes : header_bytes + entry_bytes]
            if entry_bytes % mcap.MESSAGE_INDEX_ENTRY.size or len(entries) < entry_bytes:
                self._pending.has_malformed_index = True
            else:
                self._pending.message_indexes.append(mcap.MessageIndex(channel_id, entries))
        return True

    def _begin_chunk(self, record_offset: int, header: mcap.ChunkHeader) -> bool:
        """Make the chunk at `record_offset` the pending chunk. Returns False if `header` is corrupt.

        An unknown compression or an excessive size raises ClapboardError, unless Clapboard wrote the file. It writes
        neither, so there they can only be corruption.
        """
        encoding = _BLOCK_ENCODINGS.get(header.compression)
        size_bytes = max(header.decompressed_bytes, header.stored_bytes)
        if encoding is None or size_bytes > MAX_CHUNK_BYTES:
            path = self._builder.path
            if METADATA_NAME in self._builder.index.metadata:
                return False
            if encoding is None:
                raise ClapboardError(
                    f"{path} is compressed with '{header.compression.decode()}', and Clapboard reads zstd and lz4. "
                    "Rewrite it with `mcap compress`."
                )
            require_within_limit(size_bytes, MAX_CHUNK_BYTES, f"The size in bytes of a chunk of {path}")
        self._submit_pending_chunk()
        data_offset = record_offset + _PREFIX_BYTES + header.header_bytes
        contents = CorruptChunk(header.start_ns, header.end_ns)
        chunk = Chunk(data_offset, header.stored_bytes, header.decompressed_bytes, header.crc, encoding, contents)
        self._pending = _PendingChunk(record_offset, chunk)
        return True

    def _begin_unchunked_messages(self, offset: int, first_body_bytes: int) -> int:
        """Make the run of message records at `offset`, outside any chunk, the pending chunk.

        Returns the offset at which the run ends, which is `offset` if its first message is incomplete.
        """
        require_within_limit(
            first_body_bytes, MAX_MESSAGE_BYTES, f"The size in bytes of a message of {self._builder.path}"
        )
        read_bytes = min(max(BATCH_BYTES, _PREFIX_BYTES + first_body_bytes), self._zero_fill_offset - offset)
        data = read_range(self._descriptor, read_bytes, offset)
        if run_bytes := mcap.parse_chunk_records(data, messages_only=True).end_offset:
            self._submit_pending_chunk()
            self._pending = _PendingChunk(offset, Chunk(offset, run_bytes, run_bytes, 0, BlockEncoding.UNCOMPRESSED))
        return offset + run_bytes

    def _submit_pending_chunk(self, may_lack_indexes: bool = False) -> None:
        """Pass the pending chunk, if any, to the indexer. With `may_lack_indexes`, its message indexes are ignored."""
        if pending := self._pending:
            self._pending = None
            ignores_indexes = may_lack_indexes or pending.has_malformed_index
            chunk, message_indexes = pending.chunk, () if ignores_indexes else pending.message_indexes
            if chunk.contents:
                channel_ids = [message_index.channel_id for message_index in message_indexes]
                chunk = chunk._replace(contents=chunk.contents._replace(channel_ids=channel_ids))
            self._has_data_without_crc |= not chunk.crc
            self._indexer.add_chunk(chunk, message_indexes)
            if self._indexer.corrupt_bytes:
                self._load_recovery_summary()
