"""Converts the chunks of an MCAP file to index records, and recovers what it can from corrupt or truncated chunks.

Chunks are processed in batches, with one array operation for many. Each chunk passes through these steps:

1. Load. An uncompressed chunk of large messages stays on disk, and only a few bytes of each message are read, so its
   CRC is left to `BlockReader`. Any other chunk is read whole and checked against its CRC.
2. Locate. The message index records that follow the chunk give the offsets of its messages. If they are missing or
   the chunk is corrupt, the chunk is parsed record by record instead.
3. Verify. Offsets from message index records are compared with the message headers that they point to. A chunk that
   fails is loaded again and parsed.
4. Add the chunk's block and messages to the IndexBuilder.
"""

import os
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard
from isal.isal_zlib import crc32

from clapboard.common.arrays import Bools, Ints
from clapboard.common.files.identity import FileIdentity
from clapboard.common.files.ranges import read_range
from clapboard.common.limits import MAX_CHUNK_BYTES
from clapboard.messages.payload_batch import (
    PREFIX_BYTES,
    AnyPayloadBatch,
    ByteArray,
    FilePayloadBatch,
    PayloadBatch,
    gather_bytes,
    gather_file_bytes,
    prefetch_file_ranges,
    view_column,
)
from clapboard.recording.storage.blocks import BATCH_BYTES, READ_OVERHEAD_BYTES, Block, BlockEncoding, decompress_block
from clapboard.recording.storage.file_index import CorruptChunk, IndexBuilder
from clapboard.recording.storage.mcap import records as mcap

# The batch size for chunks that stay on disk. The prefixes of this many messages take about BATCH_BYTES.
_MAX_FILE_BATCH_MESSAGE_COUNT = 8192
_MESSAGE_HEADER_BYTES = mcap.MESSAGE_HEADER.size


class Chunk(NamedTuple):
    """The location and encoding of a chunk's data."""

    # The file offset of the stored data, after the chunk record's header.
    data_offset: int
    stored_bytes: int
    decompressed_bytes: int
    # 0 if the writer computed none.
    crc: int
    encoding: BlockEncoding
    # What is lost if the data is corrupt. None for a run of messages outside any chunk, which has no CRC.
    contents: CorruptChunk | None = None


class _LoadedChunk(NamedTuple):
    """A chunk that waits in a batch."""

    chunk: Chunk
    message_indexes: Sequence[mcap.MessageIndex]
    # The decompressed data, or None for a chunk that stays on disk.
    data: bytes | None
    # `message_indexes` come from parsing `data`, and need no verification.
    is_parsed: bool = False


class _MessageTable(NamedTuple):
    """The messages that the message indexes of a batch list, in file order. Each array has one row per message."""

    # The index in the batch of the message's chunk.
    chunk_indexes: Ints
    channel_ids: Ints
    receive_ns: Ints
    # The offset of the message's record in its decompressed chunk.
    record_offsets: Ints
    # The bytes at that offset, which should be the record's MESSAGE_HEADER.
    headers: ByteArray
    payloads: AnyPayloadBatch


class ChunkIndexer:
    """Adds the chunks of the open file `descriptor` to `builder`. Data from `zero_fill_offset` on is missing."""

    def __init__(self, builder: IndexBuilder, descriptor: int, zero_fill_offset: int) -> None:
        # An estimate of the bytes that were skipped because of corruption. A truncated end is not counted.
        self.corrupt_bytes = 0
        self._builder = builder
        self._descriptor = descriptor
        self._zero_fill_offset = zero_fill_offset
        self._zstd = zstandard.ZstdDecompressor()
        self._memory_batch: list[_LoadedChunk] = []
        self._memory_batch_bytes = 0
        self._file_batch: list[_LoadedChunk] = []
        self._file_batch_message_count = 0
        # The digest of a chunk that has no CRC and is not read. It omits ctime, so that a rename does not change it.
        identity = FileIdentity.from_stat(os.fstat(descriptor))
        self._file_digest = xxhash.xxh3_64_intdigest(
            f"{identity.inode} {identity.size_bytes} {identity.mtime_ns}".encode()
        )

    def add_declaration(self, declaration: mcap.Declaration) -> None:
        """Register a schema or channel record, unless its id is known. Raises MalformedRecordError."""
        fields, index = mcap.FieldReader(declaration.body), self._builder.index
        record_id = fields.read_uint16()
        if declaration.opcode == mcap.OP_SCHEMA:
            if str(record_id) not in index.schemas:
                index.schemas[str(record_id)] = fields.read_schema()
        elif record_id not in index.channels:
            schema_id, topic, encoding = fields.read_uint16(), fields.read_string(), fields.read_string()
            qos = fields.read_string_map().get("offered_qos_profiles", "")
            type_name, language, definition = index.schemas.get(str(schema_id), ("", "", ""))
            self._builder.add_channel(record_id, topic, type_name, encoding, definition, language.endswith("idl"), qos)

    def add_chunk(self, chunk: Chunk, message_indexes: Sequence[mcap.MessageIndex]) -> None:
        """Queue `chunk` for indexing. If `message_indexes` is empty, the chunk is parsed to find its messages."""
        known_channels, entry_bytes = self._builder.index.channels, 0
        for channel_id, entries in message_indexes:
            if channel_id not in known_channels:
                # The channel record is inside the chunk, where only parsing finds it.
                message_indexes, entry_bytes = (), 0
                break
            entry_bytes += len(entries)
        message_count = entry_bytes // mcap.MESSAGE_INDEX_ENTRY.size
        has_large_messages = 0 < message_count * READ_OVERHEAD_BYTES < chunk.decompressed_bytes
        if has_large_messages and chunk.encoding == BlockEncoding.UNCOMPRESSED:
            self._file_batch.append(_LoadedChunk(chunk, message_indexes, None))
            self._file_batch_message_count += message_count
            if self._file_batch_message_count >= _MAX_FILE_BATCH_MESSAGE_COUNT:
                self._flush_file_batch()
        else:
            loaded = self._load_chunk(chunk, message_indexes)
            self._memory_batch.append(loaded)
            self._memory_batch_bytes += loaded.chunk.decompressed_bytes
            if self._memory_batch_bytes >= BATCH_BYTES:
                self._flush_memory_batch()

    def flush(self) -> None:
        """Index all queued chunks."""
        self._flush_file_batch()
        self._flush_memory_batch()

    def _flush_file_batch(self) -> None:
        batch, self._file_batch, self._file_batch_message_count = self._file_batch, [], 0
        self._index_batch(batch)

    def _flush_memory_batch(self) -> None:
        batch, self._memory_batch, self._memory_batch_bytes = self._memory_batch, [], 0
        self._index_batch(batch)

    def _load_chunk(self, chunk: Chunk, message_indexes: Sequence[mcap.MessageIndex] = ()) -> _LoadedChunk:
        """Read `chunk` into memory. Parse it if it is corrupt or `message_indexes` is empty."""
        data = self._read_chunk_data(chunk)
        is_valid = len(data) == chunk.decompressed_bytes and (
            crc32(data) == chunk.crc if chunk.crc else not self._is_truncated(chunk)
        )
        if is_valid and message_indexes:
            return _LoadedChunk(chunk, message_indexes, data)
        contents = mcap.parse_chunk_records(data)
        if not is_valid or contents.end_offset < len(data):
            chunk, data = self._recover_valid_prefix(chunk, data, contents.end_offset)
            contents = mcap.parse_chunk_records(data)
        try:
            for declaration in contents.declarations:
                self.add_declaration(declaration)
        except mcap.MalformedRecordError:
            self.corrupt_bytes += 1
        return _LoadedChunk(chunk, contents.message_indexes, data, is_parsed=True)

    def _recover_valid_prefix(self, chunk: Chunk, data: bytes, parsed_bytes: int) -> tuple[Chunk, bytes]:
        """Return the part of an invalid `chunk` that certainly precedes the defect, and that part's data.

        `data` is the decompressed chunk, whose first `parsed_bytes` parse as records.
        """
        is_uncompressed = chunk.encoding == BlockEncoding.UNCOMPRESSED
        next_prefix = data[parsed_bytes : parsed_bytes + mcap.RECORD_PREFIX.size]
        if self._is_truncated(chunk):
            # Read again without the trailing zeros, which could pass for the end of a message.
            chunk = chunk._replace(stored_bytes=max(0, self._zero_fill_offset - chunk.data_offset))
            data = self._read_chunk_data(chunk)
        elif is_uncompressed and next_prefix and not any(next_prefix):
            # Parsing stopped in a zero-filled range, which may start inside the last parsed message.
            data = data[:parsed_bytes].rstrip(b"\0")
        else:
            # A CRC mismatch does not locate the corruption, so no message can be trusted.
            data = b""
        valid_bytes = mcap.parse_chunk_records(data).end_offset
        if chunk.data_offset + chunk.stored_bytes < self._zero_fill_offset:
            self.corrupt_bytes += chunk.stored_bytes - (valid_bytes if is_uncompressed else 0)
            if chunk.contents:
                self._builder.index.corrupt_chunks.append(chunk.contents)
        return chunk._replace(decompressed_bytes=valid_bytes, crc=0), data[:valid_bytes]

    def _is_truncated(self, chunk: Chunk) -> bool:
        return chunk.data_offset + chunk.stored_bytes > self._zero_fill_offset

    def _read_chunk_data(self, chunk: Chunk) -> bytes:
        stored_data = read_range(self._descriptor, min(chunk.stored_bytes, MAX_CHUNK_BYTES), chunk.data_offset)
        if chunk.encoding == BlockEncoding.UNCOMPRESSED:
            return stored_data
        return decompress_block(chunk.encoding, stored_data, chunk.decompressed_bytes, self._zstd)

    def _index_batch(self, batch: Sequence[_LoadedChunk]) -> None:
        """Verify the message indexes of `batch`, parse the chunks that fail, and add all chunks in order."""
        if (table := self._build_message_table(batch)) is None:
            return
        needs_parsing = _find_inconsistent_chunks(batch, table)
        if not needs_parsing.any():
            self._add_to_builder(batch, table)
            return
        for run_needs_parsing, pairs in groupby(zip(needs_parsing.tolist(), batch, strict=True), lambda pair: pair[0]):
            run = [loaded for _, loaded in pairs]
            # Chunks are reloaded one at a time, because those that stayed on disk may total gigabytes.
            for verified in ([self._load_chunk(loaded.chunk)] for loaded in run) if run_needs_parsing else [run]:
                if (table := self._build_message_table(verified)) is not None:
                    self._add_to_builder(verified, table)

    def _build_message_table(self, batch: Sequence[_LoadedChunk]) -> _MessageTable | None:
        """Read the header of each message that the indexes of `batch` list. Returns None if they list none."""
        owner_indexes = [index for index, loaded in enumerate(batch) for _ in loaded.message_indexes]
        message_indexes = [message_index for loaded in batch for message_index in loaded.message_indexes]
        entries = np.frombuffer(b"".join([index.entries for index in message_indexes]), "<i8").reshape(-1, 2)
        if not len(entries):
            return None
        entry_counts = [len(index.entries) // mcap.MESSAGE_INDEX_ENTRY.size for index in message_indexes]
        chunk_indexes = np.repeat(owner_indexes, entry_counts)
        record_offsets = entries[:, 1].clip(0, _get_chunk_sizes(batch)[chunk_indexes])
        # Entries are grouped by channel. Sorting by chunk and offset leaves `chunk_indexes` unchanged.
        file_order = np.argsort(chunk_indexes << 32 | record_offsets, kind="stable")
        channel_ids = np.repeat([index.channel_id for index in message_indexes], entry_counts)[file_order]
        receive_ns, record_offsets = entries[file_order, 0], record_offsets[file_order]

        payloads: AnyPayloadBatch
        if batch[0].data is None:
            offsets = np.array([loaded.chunk.data_offset for loaded in batch])[chunk_indexes] + record_offsets
            # Includes the end of the previous message, where its image's end marker is checked.
            prefetch_offsets = np.maximum(0, offsets - PREFIX_BYTES)
            prefetch_file_ranges(self._descriptor, prefetch_offsets, _MESSAGE_HEADER_BYTES + 2 * PREFIX_BYTES)
            headers = gather_file_bytes(self._descriptor, offsets, _MESSAGE_HEADER_BYTES + PREFIX_BYTES)
            payload_offsets, prefixes = offsets + _MESSAGE_HEADER_BYTES, headers[:, _MESSAGE_HEADER_BYTES:]
            payloads = FilePayloadBatch(self._descriptor, payload_offsets, _read_payload_sizes(headers), prefixes)
        else:
            chunk_data = PayloadBatch.from_messages([loaded.data or b"" for loaded in batch])
            offsets = chunk_data.offsets[chunk_indexes] + record_offsets
            headers = gather_bytes(chunk_data.buffer, offsets, _MESSAGE_HEADER_BYTES)
            payloads = PayloadBatch(chunk_data.buffer, offsets + _MESSAGE_HEADER_BYTES, _read_payload_sizes(headers))
        return _MessageTable(chunk_indexes, channel_ids, receive_ns, record_offsets, headers, payloads)

    def _add_to_builder(self, batch: Sequence[_LoadedChunk], table: _MessageTable) -> None:
        first_block_index = self._builder.add_blocks([self._build_block(loaded) for loaded in batch])
        block_indexes = first_block_index + table.chunk_indexes
        payload_offsets = table.record_offsets + _MESSAGE_HEADER_BYTES
        self._builder.add_messages(table.channel_ids, table.receive_ns, block_indexes, payload_offsets, table.payloads)

    def _build_block(self, loaded: _LoadedChunk) -> Block:
        data_offset, stored_bytes, decompressed_bytes, crc, encoding, _ = loaded.chunk
        digest = crc or (self._file_digest if loaded.data is None else xxhash.xxh3_64_intdigest(loaded.data))
        return Block(data_offset, stored_bytes, decompressed_bytes, crc, digest, encoding)


def _find_inconsistent_chunks(batch: Sequence[_LoadedChunk], table: _MessageTable) -> Bools:
    """Return, for each chunk of `batch`, whether its message indexes disagree with its data or omit a record."""
    chunk_sizes, headers, payload_sizes = _get_chunk_sizes(batch), table.headers, table.payloads.sizes
    is_match = headers[:, 0] == mcap.OP_MESSAGE
    is_match &= view_column(headers, mcap.MESSAGE_CHANNEL_OFFSET, "<u2") == table.channel_ids
    is_match &= view_column(headers, mcap.MESSAGE_LOG_TIME_OFFSET, "<i8") == table.receive_ns
    is_match &= payload_sizes >= 0
    is_match &= payload_sizes <= chunk_sizes[table.chunk_indexes] - table.record_offsets - _MESSAGE_HEADER_BYTES
    # Bytes that no listed message covers belong to a declaration, or to a message whose index entry is lost.
    covered_bytes = np.bincount(table.chunk_indexes, payload_sizes + _MESSAGE_HEADER_BYTES, len(batch))
    is_inconsistent: Bools = covered_bytes != chunk_sizes
    is_inconsistent[table.chunk_indexes[~is_match]] = True
    return is_inconsistent & ~np.array([loaded.is_parsed for loaded in batch])


def _get_chunk_sizes(batch: Sequence[_LoadedChunk]) -> Ints:
    return np.array([loaded.chunk.decompressed_bytes for loaded in batch])


def _read_payload_sizes(headers: ByteArray) -> Ints:
    """Return the payload size that each message header declares. It is negative for some corrupt headers."""
    body_bytes = view_column(headers, mcap.MESSAGE_LENGTH_OFFSET, "<i8").astype(np.int64)
    return body_bytes - (_MESSAGE_HEADER_BYTES - mcap.RECORD_PREFIX.size)
