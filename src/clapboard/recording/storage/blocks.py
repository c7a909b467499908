"""Reads messages from a bag file by their location, the same way for every container format.

A block is a chunk of an MCAP or ROS 1 file, or a run of rows of an SQLite database. A message's location is its block
and its offset in the decompressed block. In a database, that offset is its row id minus the block's first.
"""

import bz2
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import lz4.frame
import numpy as np
import zstandard
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from clapboard.common.arrays import Ints
from clapboard.common.files.identity import FILE_TIME_RESOLUTION_NS, FileIdentity
from clapboard.common.files.ranges import read_range
from clapboard.common.limits import MAX_MESSAGE_BYTES, MIB, require_within_limit
from clapboard.errors import ClapboardError
from clapboard.messages.deserializer import Buffer
from clapboard.messages.payload_batch import AnyPayloadBatch, PayloadBatch
from clapboard.recording.storage.decompression_cache import ZSTD_MAGIC, open_database, resolve_readable_path

# A NumPy structured array.
Records = NDArray[Any]


class BlockEncoding(IntEnum):
    """How a block is stored."""

    UNCOMPRESSED = 0
    ZSTD = 1
    LZ4 = 2
    BZ2 = 3
    SQLITE_ROWS = 4


class Block(NamedTuple):
    """One element of a BLOCK_DTYPE array."""

    # The file offset of the stored data, or the first row id.
    start: int
    stored_bytes: int
    decompressed_bytes: int
    # The CRC-32 of the decompressed data; 0 if the file has none.
    crc: int
    # A hash that changes with the content.
    digest: int
    # A BlockEncoding.
    encoding: int


BLOCK_DTYPE = np.dtype(list(zip(Block._fields, ("<i8", "<u4", "<u4", "<u4", "<u8", "u1"), strict=True)))

# The target size of a batch of messages, small enough to stay in the CPU cache.
BATCH_BYTES = 2 * MIB
# Reading this many unneeded bytes costs about as much as one more system call.
READ_OVERHEAD_BYTES = 4096
# Counted per message towards BATCH_BYTES, which bounds the length of a batch of tiny messages.
_MESSAGE_OVERHEAD_BYTES = 64
# Small enough that the data is still in the CPU cache when its CRC is computed.
_CRC_READ_BYTES = 120 * 1024
_MAX_MEMOIZED_FILES = 256
_MAX_BUFFERED_BLOCK_BYTES = 32 * MIB
_ZSTD_READ_BYTES = 64 * 1024


def decompress_block(encoding: int, data: Buffer, max_bytes: int, zstd: zstandard.ZstdDecompressor) -> bytes:
    """Return at most `max_bytes` of the decompressed `data`.

    Truncated data gives a shorter result. Data that is corrupt, or fails the codec's own checksum, gives none.
    """
    # A decompressor reaches the checksum at the end of its frame only if it is asked for more than the frame holds.
    requested_bytes = max_bytes + 1
    try:
        if encoding == BlockEncoding.LZ4:
            return bytes(lz4.frame.LZ4FrameDecompressor().decompress(data, max_length=requested_bytes))[:max_bytes]
        if encoding == BlockEncoding.BZ2:
            return bz2.BZ2Decompressor().decompress(data, requested_bytes)[:max_bytes]
        # One call is fastest, but allocates whatever size the frame declares and rejects a truncated frame.
        with suppress(zstandard.ZstdError):
            if zstandard.frame_content_size(data) == max_bytes:
                return zstd.decompress(data)
        reader, parts = zstd.stream_reader(data, read_across_frames=True), []
        while requested_bytes and (part := reader.read(min(requested_bytes, _ZSTD_READ_BYTES))):
            parts.append(part)
            requested_bytes -= len(part)
        return b"".join(parts)[:max_bytes]
    except (zstandard.ZstdError, RuntimeError, OSError, EOFError):
        return b""


def compute_file_crc(descriptor: int, offset: int, size_bytes: int, crc: int = 0) -> int:
    """Return `crc` continued over the `size_bytes` at `offset` in an open file, or over as many as it has."""
    end_offset = offset + size_bytes
    for start in range(offset, end_offset, _CRC_READ_BYTES):
        crc = crc32(read_range(descriptor, min(_CRC_READ_BYTES, end_offset - start), start), crc)
    return crc


@lru_cache(maxsize=_MAX_MEMOIZED_FILES)
def _get_crc_results(identity: FileIdentity) -> dict[int, bool]:
    """Return this process's memo for one version of a file: whether each block, by its `start`, matched its CRC."""
    return {}


def decompress_message(payload: Buffer, zstd: zstandard.ZstdDecompressor) -> Buffer:
    """Undo rosbag2's per-message compression of a CDR `payload`. An uncompressed one is returned unchanged."""
    if payload[: len(ZSTD_MAGIC)] != ZSTD_MAGIC:  # No CDR header matches the zstd magic bytes.
        return payload
    try:
        declared_bytes = zstandard.frame_content_size(payload)  # -1 if the frame does not declare it.
    except zstandard.ZstdError:
        return b""
    quantity = "The decompressed size in bytes of a message"
    require_within_limit(declared_bytes, MAX_MESSAGE_BYTES, quantity)
    max_bytes = declared_bytes if declared_bytes >= 0 else MAX_MESSAGE_BYTES + 1
    decompressed = decompress_block(BlockEncoding.ZSTD, payload, max_bytes, zstd)
    require_within_limit(len(decompressed), MAX_MESSAGE_BYTES, quantity)
    return decompressed


def has_compressed_messages(payloads: AnyPayloadBatch) -> bool:
    """Return whether any of the CDR messages in `payloads` has rosbag2's per-message compression."""
    is_magic_byte = payloads.read_prefixes(len(ZSTD_MAGIC)) == np.frombuffer(ZSTD_MAGIC, np.uint8)
    return bool(is_magic_byte.all(axis=1).any())


def decompress_messages(payloads: Iterable[Buffer]) -> Iterator[PayloadBatch]:
    """Yield `payloads` decompressed, in batches of about BATCH_BYTES, because each may expand greatly."""
    zstd, batch, batch_bytes = zstandard.ZstdDecompressor(), [], 0
    for payload in payloads:
        batch.append(decompress_message(payload, zstd))
        batch_bytes += len(batch[-1])
        if batch_bytes >= BATCH_BYTES:
            yield PayloadBatch.from_messages(batch)
            batch, batch_bytes = [], 0
    if batch:
        yield PayloadBatch.from_messages(batch)


class BlockReader:
    """Reads messages from the bag file at `path`, caching the last decompressed block. The caller must close it."""

    def __init__(self, path: Path | str) -> None:
        self._path = resolve_readable_path(Path(path))
        self._file = self._path.open("rb", buffering=0)
        self._descriptor = self._file.fileno()
        self._zstd = zstandard.ZstdDecompressor()
        self._database: sqlite3.Connection | None = None
        # The most recent compressed block, which is identified by its `start`.
        self._decompressed_start, self._decompressed_data = -1, b""
        # The topics of a file share its blocks, so their readers share the results, unless the file could change
        # without changing its identity.
        identity = FileIdentity.from_stat(os.fstat(self._descriptor))
        was_just_modified = abs(time.time_ns() - identity.ctime_ns) < FILE_TIME_RESOLUTION_NS
        self._crc_results = {} if was_just_modified else _get_crc_results(identity)
        # The `start` of each block that `is_intact` has rejected.
        self.corrupt_starts: set[int] = set()

    def close(self) -> None:
        """Close the file."""
        self._file.close()
        if self._database:
            self._database.close()

    def read_bytes(self, block: Block, offset: int, size_bytes: int) -> Buffer:
        """Return `size_bytes` at `offset` in the decompressed `block`, or fewer if the file has been truncated.

        The bytes are not verified. Call `is_intact` first.
        """
        if block.encoding == BlockEncoding.UNCOMPRESSED:
            return read_range(self._descriptor, size_bytes, block.start + offset)
        if block.encoding == BlockEncoding.SQLITE_ROWS:
            return self._read_rows([block.start + offset])[0]
        return self._load_block(block)[offset : offset + size_bytes]

    def read_message(self, block: Block, offset: int, size_bytes: int, is_cdr: bool) -> Buffer:
        """Like `read_bytes`, and also undo per-message compression, which exists only if `is_cdr`."""
        payload = self.read_bytes(block, offset, size_bytes)
        return decompress_message(payload, self._zstd) if is_cdr else payload

    def is_intact(self, block: Block) -> bool:
        """Return whether `block` now matches every checksum that it has. This reads the whole block.

        The index cannot answer this: it reads only a few bytes of each large message, and it may be an old one.
        """
        if block.encoding == BlockEncoding.UNCOMPRESSED:
            if block.crc and block.start not in self._crc_results:
                crc = compute_file_crc(self._descriptor, block.start, block.stored_bytes)
                self._crc_results[block.start] = crc == block.crc
            is_intact = self._crc_results.get(block.start, True)
        else:
            is_intact = block.encoding == BlockEncoding.SQLITE_ROWS or bool(self._load_block(block))
        if not is_intact:
            self.corrupt_starts.add(block.start)
        return is_intact

    def read_verified_messages(
        self, block: Block, ranges: Sequence[tuple[int, int]], is_cdr: bool
    ) -> Iterator[Buffer] | None:
        """Return the message at each (offset, size in bytes) of `ranges` in `block`, or None if the block is corrupt.

        Where possible the messages are read in the pass that computes the CRC, because a second copy of a raw image
        costs more than its CRC.
        """
        needs_crc = block.encoding == BlockEncoding.UNCOMPRESSED and block.crc and block.start not in self._crc_results
        is_ascending = all(offset + size <= next_offset for (offset, size), (next_offset, _) in pairwise(ranges))
        payloads: Iterable[Buffer] = (self.read_bytes(block, *byte_range) for byte_range in ranges)
        if needs_crc and is_ascending and block.stored_bytes <= _MAX_BUFFERED_BLOCK_BYTES:
            payloads, crc, end_offset = [], 0, 0
            for offset, size_bytes in (*ranges, (block.stored_bytes, 0)):
                crc = compute_file_crc(self._descriptor, block.start + end_offset, offset - end_offset, crc)
                payloads.append(self.read_bytes(block, offset, size_bytes))
                crc, end_offset = crc32(payloads[-1], crc), offset + size_bytes
            payloads.pop()
            self._crc_results[block.start] = crc == block.crc
        if not self.is_intact(block):
            return None
        return (decompress_message(payload, self._zstd) if is_cdr else payload for payload in payloads)

    def iter_batches(self, blocks: Records, messages: Records, is_cdr: bool) -> Iterator[PayloadBatch]:
        """Yield the payloads of `messages`, index records that refer to `blocks`, in that order and in batches.

        The payloads of a corrupt block are zeros, and the block is in `corrupt_starts` before they are yielded.
        """
        for payloads in self._iter_stored_batches(blocks, messages):
            if is_cdr and has_compressed_messages(payloads):
                yield from decompress_messages(payloads)
            else:
                yield payloads

    def _iter_stored_batches(self, blocks: Records, messages: Records) -> Iterator[PayloadBatch]:
        """Read the payloads of `messages` from their chunks or SQLite rows, in batches of about BATCH_BYTES."""
        if not len(messages):
            return
        batch_indexes = np.cumsum(messages["size"] + np.int64(_MESSAGE_OVERHEAD_BYTES)) // BATCH_BYTES
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(batch_indexes)) + 1).tolist(), len(messages)]):
            batch = messages[start:stop]
            if blocks["encoding"][0] == BlockEncoding.SQLITE_ROWS:
                row_ids = blocks["start"][batch["block"]] + batch["offset"]
                yield PayloadBatch.from_messages(self._read_rows(row_ids.tolist()))
            else:
                yield self._read_chunk_messages(blocks, batch)

    def _read_chunk_messages(self, blocks: Records, messages: Records) -> PayloadBatch:
        """Read `messages` with one read per run of messages that are close together in one block."""
        offsets, sizes = messages["offset"].astype(np.int64), messages["size"].astype(np.int64)
        block_indexes = messages["block"]
        gap_bytes = offsets[1:] - offsets[:-1] - sizes[:-1]
        starts_run = (block_indexes[1:] != block_indexes[:-1]) | (gap_bytes < 0) | (gap_bytes > READ_OVERHEAD_BYTES)
        first_indexes = np.concatenate([[0], np.flatnonzero(starts_run) + 1])
        last_indexes = np.concatenate([first_indexes[1:], [len(messages)]]) - 1
        run_offsets = offsets[first_indexes]
        run_sizes = offsets[last_indexes] + sizes[last_indexes] - run_offsets
        run_blocks = map(Block._make, blocks[block_indexes[first_indexes]].tolist())
        runs = (
            self.read_bytes(block, offset, size_bytes) if self.is_intact(block) else bytes(size_bytes)
            for block, offset, size_bytes in zip(run_blocks, run_offsets.tolist(), run_sizes.tolist(), strict=True)
        )
        buffer = np.frombuffer(b"".join(runs), np.uint8)
        if len(buffer) != run_sizes.sum():
            raise ClapboardError(f"{self._path} changed while it was being read. Run the command again.")
        # Converts each offset in a block to an offset in `buffer`.
        shifts: Ints = np.repeat(np.cumsum(run_sizes) - run_sizes - run_offsets, last_indexes - first_indexes + 1)
        return PayloadBatch(buffer, offsets + shifts, sizes)

    def _load_block(self, block: Block) -> bytes:
        """Return the decompressed data of `block`, which is empty if the block is corrupt."""
        if self._decompressed_start != block.start:
            self._decompressed_start, self._decompressed_data = -1, b""  # Avoids holding two blocks at once.
            stored_data = read_range(self._descriptor, block.stored_bytes, block.start)
            data = decompress_block(block.encoding, stored_data, block.decompressed_bytes, self._zstd)
            if len(data) == block.decompressed_bytes and (not block.crc or crc32(data) == block.crc):
                self._decompressed_data = data
            self._decompressed_start = block.start
        return self._decompressed_data

    def _read_rows(self, row_ids: list[int]) -> list[bytes]:
        """Return the payload in each of `row_ids`; empty for a row that does not exist."""
        self._database = self._database or open_database(self._path)
        query = f"SELECT rowid, CAST(data AS BLOB) FROM messages WHERE rowid IN ({','.join(map(str, row_ids))})"
        try:
            with closing(self._database.execute(query)) as cursor:
                payloads_by_row_id = dict(cursor)
        except sqlite3.Error as error:
            raise ClapboardError(f"{self._path} cannot be read: {error}.") from None
        return [payloads_by_row_id.get(row_id) or b"" for row_id in row_ids]
