"""Batches of serialized messages, from which one array operation reads the same few bytes of each."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Ints
from clapboard.common.files.ranges import read_range
from clapboard.messages.deserializer import Buffer

ByteArray = NDArray[np.uint8]

# How much of each message a FilePayloadBatch holds in memory: an image's header fields and the start of its data.
PREFIX_BYTES = 192


def gather_bytes(buffer: ByteArray, offsets: Ints, width_bytes: int) -> ByteArray:
    """Return a [len(offsets), width_bytes] copy of `buffer` at each of `offsets`, zero-padded past its end."""
    if not len(offsets) or not width_bytes:
        return np.zeros((len(offsets), width_bytes), np.uint8)
    window_count = len(buffer) - width_bytes + 1
    if offsets.max() < window_count:
        return np.ndarray((window_count, width_bytes), np.uint8, buffer, strides=(1, 1))[offsets]
    rows = np.zeros((len(offsets), width_bytes), np.uint8)
    is_in_bounds = offsets < window_count
    rows[is_in_bounds] = gather_bytes(buffer, offsets[is_in_bounds], width_bytes)
    for row_index in np.flatnonzero(~is_in_bounds):
        remainder = buffer[offsets[row_index] :]
        rows[row_index, : len(remainder)] = remainder
    return rows


def gather_file_bytes(descriptor: int, offsets: Ints, width_bytes: int) -> ByteArray:
    """Like `gather_bytes`, for an open file. Unlike a memory map, reading keeps adjacent pages out of the process."""
    rows = list(map(read_range, repeat(descriptor), repeat(width_bytes), offsets.tolist()))
    if len(data := b"".join(rows)) < len(rows) * width_bytes:
        data = b"".join(row.ljust(width_bytes, b"\0") for row in rows)
    return np.frombuffer(data, np.uint8).reshape(len(offsets), width_bytes)


def prefetch_file_ranges(descriptor: int, offsets: Ints, width_bytes: int) -> None:
    """Ask the kernel to read `width_bytes` at each of `offsets`. A disk serves queued reads much faster than serial."""
    if sys.platform == "linux":
        for offset in offsets.tolist():
            os.posix_fadvise(descriptor, offset, width_bytes, os.POSIX_FADV_WILLNEED)


def view_column(rows: ByteArray, offset: int, dtype: str) -> NDArray[np.generic]:
    """Return a view of the `dtype` number at byte `offset` of every row. `rows` is C-contiguous and not empty."""
    return np.ndarray(len(rows), dtype, rows, offset, (rows.shape[1],))


@dataclass(frozen=True)
class PayloadBatch:
    """Serialized messages in one buffer in memory."""

    buffer: ByteArray
    # The offset in `buffer` and the size in bytes of each message.
    offsets: Ints
    sizes: Ints

    @staticmethod
    def from_messages(messages: Sequence[Buffer]) -> "PayloadBatch":
        """Copy `messages` into one buffer."""
        sizes = np.fromiter(map(len, messages), np.int64, len(messages))
        return PayloadBatch(np.frombuffer(b"".join(messages), np.uint8), np.cumsum(sizes) - sizes, sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Buffer]:
        return map(self.get_payload, range(len(self)))

    def select_messages(self, indexes: Ints) -> "PayloadBatch":
        """Return the messages at `indexes`, sharing this batch's buffer."""
        return PayloadBatch(self.buffer, self.offsets[indexes], self.sizes[indexes])

    def get_payload(self, index: int) -> Buffer:
        """Return a view of the message at `index`."""
        offset = int(self.offsets[index])
        return self.buffer.data[offset : offset + int(self.sizes[index])]

    def read_prefixes(self, width_bytes: int) -> ByteArray:
        """Return the first `width_bytes` of each message. Bytes past the end of a message are unspecified."""
        return gather_bytes(self.buffer, self.offsets, width_bytes)

    def read_windows(self, message_offsets: Ints, width_bytes: int) -> ByteArray:
        """Return `width_bytes` of each message, starting `message_offsets[i]` bytes into message `i`."""
        return gather_bytes(self.buffer, self.offsets + message_offsets, width_bytes)


@dataclass(frozen=True)
class FilePayloadBatch:
    """Large serialized messages in an open file, with the methods of PayloadBatch. Only their prefixes are loaded."""

    descriptor: int
    # The file offset and the size in bytes of each message.
    offsets: Ints
    sizes: Ints
    # [len(sizes), PREFIX_BYTES]
    prefixes: ByteArray

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Buffer]:
        return map(self.get_payload, range(len(self)))

    def select_messages(self, indexes: Ints) -> "FilePayloadBatch":
        """Return the messages at `indexes`."""
        return FilePayloadBatch(self.descriptor, self.offsets[indexes], self.sizes[indexes], self.prefixes[indexes])

    def get_payload(self, index: int) -> Buffer:
        """Read the message at `index` from the file."""
        return read_range(self.descriptor, int(self.sizes[index]), int(self.offsets[index]))

    def read_prefixes(self, width_bytes: int) -> ByteArray:
        """Return the first `width_bytes`, at most PREFIX_BYTES, of each message."""
        return np.ascontiguousarray(self.prefixes[:, :width_bytes])

    def read_windows(self, message_offsets: Ints, width_bytes: int) -> ByteArray:
        """Read `width_bytes` of each message, starting `message_offsets[i]` bytes into message `i`."""
        return gather_file_bytes(self.descriptor, self.offsets + message_offsets, width_bytes)


AnyPayloadBatch = PayloadBatch | FilePayloadBatch
