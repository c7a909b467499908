"""Writes one MCAP file so that every prefix of it can be read.

The `mcap` package's writer has one open chunk and one compression. This writer has several open chunks. Each
camera has an uncompressed one, so that only the kernel copies its images, and a reader verifies their CRC without
reading another camera's. All other messages go into a zstd one.
"""

import os
import struct
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import zstandard
from isal.isal_zlib import crc32
from mcap import records as library_records
from mcap.data_stream import RecordBuilder

from clapboard import __version__
from clapboard.messages.streams import ReceivedMessage
from clapboard.recording.storage.mcap import records as mcap

# An open chunk is written once its records total this size.
CHUNK_BYTES = 4 << 20
# IOV_MAX: the most buffers that one `writev` call accepts.
MAX_BUFFERS_PER_WRITE = 1024
_ZSTD_LEVEL = 1
# The record groups of the summary section, in the order written. Statistics follow them.
_SUMMARY_OPCODES = (mcap.OP_SCHEMA, mcap.OP_CHANNEL, mcap.OP_CHUNK_INDEX, mcap.OP_METADATA_INDEX)


def _encode_record(record: library_records.McapRecord) -> bytes:
    builder = RecordBuilder()
    record.write(builder)
    return bytes(builder.end())


class _OpenChunk:
    """The message records of a chunk that has not been written yet. Payloads are referenced, not copied."""

    def __init__(self, compression: str) -> None:
        self.compression = compression
        self.clear()

    def clear(self) -> None:
        """Discard all messages."""
        # The header and the payload of each message, alternating.
        self.buffers: list[bytes] = []
        self.size_bytes = 0
        # By channel id: the receive time and the offset of each message, alternating.
        self.index_entries: dict[int, array[int]] = {}

    def add_messages(self, channel_id: int, messages: Iterable[ReceivedMessage]) -> None:
        """Append one record per message. This loop runs for every recorded message, so it uses only local names."""
        pack_header, opcode, header_bytes = mcap.MESSAGE_HEADER.pack, mcap.OP_MESSAGE, mcap.MESSAGE_HEADER.size
        field_bytes = header_bytes - mcap.RECORD_PREFIX.size
        buffers, offset = self.buffers, self.size_bytes
        entries: list[int] = []
        for payload, receive_ns, publish_ns, sequence in messages:
            payload_bytes = len(payload)
            buffers.append(
                pack_header(
                    opcode, field_bytes + payload_bytes, channel_id, sequence & 0xFFFFFFFF, receive_ns, publish_ns
                )
            )
            buffers.append(payload)
            entries.append(receive_ns)
            entries.append(offset)
            offset += header_bytes + payload_bytes
        if entries:
            self.index_entries.setdefault(channel_id, array("Q")).extend(entries)
            self.size_bytes = offset


class McapWriter:
    """Creates the file at `path`. Only the open chunks are buffered. A failed write is truncated away."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        # These four describe what is in the file, without the open chunks. The counts are by channel id.
        self.size_bytes = 0
        self.message_counts: Counter[int] = Counter()
        self.start_ns = self.end_ns = 0
        self._compressed_chunk = _OpenChunk("zstd")
        self._chunks_by_channel: dict[int, _OpenChunk] = {}
        self._schema_ids: dict[tuple[str, str], int] = {}
        self._compressor = zstandard.ZstdCompressor(level=_ZSTD_LEVEL)
        self._summary_groups = {opcode: bytearray() for opcode in _SUMMARY_OPCODES}
        self._chunk_count = self._metadata_count = 0
        header = library_records.Header(profile="ros2", library=f"clapboard {__version__}")
        self._write_buffers([mcap.MCAP_MAGIC, _encode_record(header)])

    def add_channel(
        self, channel_id: int, topic: str, type_name: str, schema_text: str, qos: str, is_image: bool
    ) -> None:
        """Write a channel record, preceded by a schema record if the type is new to this file."""
        schema_id = self._schema_ids.get((type_name, schema_text))
        if schema_id is None:
            schema_id = len(self._schema_ids) + 1
            schema = library_records.Schema(id=schema_id, name=type_name, encoding="ros2msg", data=schema_text.encode())
            self._write_declaration(mcap.OP_SCHEMA, schema)
            self._schema_ids[type_name, schema_text] = schema_id
        metadata = {"offered_qos_profiles": qos}
        channel = library_records.Channel(
            id=channel_id, topic=topic, message_encoding="cdr", metadata=metadata, schema_id=schema_id
        )
        self._write_declaration(mcap.OP_CHANNEL, channel)
        self._chunks_by_channel[channel_id] = _OpenChunk("") if is_image else self._compressed_chunk

    def add_metadata(self, name: str, values: Mapping[str, str]) -> None:
        """Write a metadata record immediately, ahead of the open chunks."""
        offset = self.size_bytes
        self._write_buffers([_encode_record(library_records.Metadata(name=name, metadata=dict(values)))])
        metadata_index = library_records.MetadataIndex(offset=offset, length=self.size_bytes - offset, name=name)
        self._summary_groups[mcap.OP_METADATA_INDEX] += _encode_record(metadata_index)
        self._metadata_count += 1

    def add_messages(self, channel_id: int, messages: Iterable[ReceivedMessage]) -> None:
        """Append `messages` to their channel's open chunk, and write that chunk if it has reached CHUNK_BYTES."""
        chunk = self._chunks_by_channel[channel_id]
        chunk.add_messages(channel_id, messages)
        if self._compressed_chunk.size_bytes >= CHUNK_BYTES:
            self.flush()
        elif chunk.size_bytes >= CHUNK_BYTES:
            self._write_chunk(chunk)

    def flush(self) -> None:
        """Write all open chunks. Images go first, so that a stop mark on disk implies that its take's images are."""
        for chunk in self._chunks_by_channel.values():
            if chunk is not self._compressed_chunk:
                self._write_chunk(chunk)
        self._write_chunk(self._compressed_chunk)

    def close(self) -> None:
        """Write the summary and the footer, and close the file. Open chunks are discarded, so call `flush` first."""
        try:
            self._write_buffers([_encode_record(library_records.DataEnd(data_section_crc=0))])
            self._write_buffers([self._encode_summary_and_footer(), mcap.MCAP_MAGIC])
        finally:
            os.close(self.descriptor)

    def _write_declaration(self, opcode: int, record: library_records.McapRecord) -> None:
        encoded_record = _encode_record(record)
        self._write_buffers([encoded_record])
        self._summary_groups[opcode] += encoded_record

    def _write_chunk(self, chunk: _OpenChunk) -> None:
        """Write `chunk` as a chunk record followed by its message indexes, and clear it."""
        buffers, decompressed_bytes, index_entries = chunk.buffers, chunk.size_bytes, chunk.index_entries
        if not buffers:
            return
        chunk.clear()
        if chunk.compression:
            data = b"".join(buffers)
            crc, buffers = crc32(data), [self._compressor.compress(data)]
            stored_bytes = len(buffers[0])
        else:
            crc, stored_bytes = 0, decompressed_bytes
            for buffer in buffers:
                crc = crc32(buffer, crc)
        start_ns = min(min(entries[::2]) for entries in index_entries.values())
        end_ns = max(max(entries[::2]) for entries in index_entries.values())
        header = mcap.CHUNK_HEADER.pack(start_ns, end_ns, decompressed_bytes, crc, len(chunk.compression))
        header += chunk.compression.encode() + mcap.UINT64.pack(stored_bytes)
        header = mcap.RECORD_PREFIX.pack(mcap.OP_CHUNK, len(header) + stored_bytes) + header

        chunk_offset, chunk_bytes = self.size_bytes, len(header) + stored_bytes
        message_indexes, index_offsets = b"", {}
        for channel_id, entries in index_entries.items():
            index_offsets[channel_id] = chunk_offset + chunk_bytes + len(message_indexes)
            message_indexes += _encode_message_index(channel_id, entries)
        self._write_buffers([header, *buffers, message_indexes])

        chunk_index = library_records.ChunkIndex(
            message_start_time=start_ns,
            message_end_time=end_ns,
            chunk_start_offset=chunk_offset,
            chunk_length=chunk_bytes,
            message_index_offsets=index_offsets,
            message_index_length=len(message_indexes),
            compression=chunk.compression,
            compressed_size=stored_bytes,
            uncompressed_size=decompressed_bytes,
        )
        self._summary_groups[mcap.OP_CHUNK_INDEX] += _encode_record(chunk_index)
        self.start_ns = min(self.start_ns, start_ns) if self._chunk_count else start_ns
        self.end_ns = max(self.end_ns, end_ns)
        self._chunk_count += 1
        self.message_counts.update({channel_id: len(entries) // 2 for channel_id, entries in index_entries.items()})

    def _write_buffers(self, buffers: Sequence[bytes]) -> None:
        """Append all of `buffers` to the file, or none of them."""
        size_bytes = self.size_bytes
        try:
            for start in range(0, len(buffers), MAX_BUFFERS_PER_WRITE):
                batch = buffers[start : start + MAX_BUFFERS_PER_WRITE]
                batch_bytes = sum(map(len, batch))
                written_bytes = os.writev(self.descriptor, batch)
                while written_bytes < batch_bytes:
                    written_bytes += os.write(self.descriptor, b"".join(batch)[written_bytes:])
                size_bytes += batch_bytes
        except OSError:
            # Discard the open chunks too: a stop mark without its images would make an incomplete take look complete.
            for chunk in self._chunks_by_channel.values():
                chunk.clear()
            os.ftruncate(self.descriptor, self.size_bytes)
            raise
        self.size_bytes = size_bytes

    def _encode_summary_and_footer(self) -> bytes:
        statistics = library_records.Statistics(
            message_count=self.message_counts.total(),
            schema_count=len(self._schema_ids),
            channel_count=len(self._chunks_by_channel),
            attachment_count=0,
            metadata_count=self._metadata_count,
            chunk_count=self._chunk_count,
            message_start_time=self.start_ns,
            message_end_time=self.end_ns,
            channel_message_counts={
                channel_id: self.message_counts[channel_id] for channel_id in self._chunks_by_channel
            },
        )
        summary_offset, summary, offset_records = self.size_bytes, b"", b""
        for opcode, group in (*self._summary_groups.items(), (mcap.OP_STATISTICS, _encode_record(statistics))):
            if group:
                offset_records += _encode_record(
                    library_records.SummaryOffset(
                        group_opcode=opcode, group_start=summary_offset + len(summary), group_length=len(group)
                    )
                )
                summary += bytes(group)
        footer_body_bytes = mcap.FOOTER_BYTES - mcap.RECORD_PREFIX.size
        footer = mcap.FOOTER_HEADER.pack(
            mcap.OP_FOOTER, footer_body_bytes, summary_offset, summary_offset + len(summary)
        )
        data = summary + offset_records + footer
        return data + mcap.UINT32.pack(crc32(data))


def _encode_message_index(channel_id: int, entries: "array[int]") -> bytes:
    """Return a message index record. `entries` holds each message's receive time and offset, alternating."""
    encoded_entries = struct.pack(f"<{len(entries)}Q", *entries)
    body = mcap.MESSAGE_INDEX_HEADER.pack(channel_id, len(encoded_entries)) + encoded_entries
    return mcap.RECORD_PREFIX.pack(mcap.OP_MESSAGE_INDEX, len(body)) + body
