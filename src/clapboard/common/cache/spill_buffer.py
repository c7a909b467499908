"""An append-only byte buffer that moves to a temporary file once it is large, so that memory use stays bounded."""

import mmap
import tempfile
from io import FileIO

from clapboard.common.cache.disk_cache import get_store_directory

MAX_MEMORY_BYTES = 128 << 20


class SpillBuffer:
    """Holds up to `MAX_MEMORY_BYTES` in memory, and larger content in an unnamed file in the cache directory.

    The file is deleted when its last view is released. If it cannot be written, all content stays in memory.
    """

    def __init__(self) -> None:
        self._memory = bytearray()
        self._file: FileIO | None = None
        self._file_bytes = 0
        self._can_spill = True
        self._view: bytearray | mmap.mmap | None = None

    def append(self, data: bytes) -> None:
        """Add `data` at the end. Must not be called after `get_view`."""
        self._memory += data
        if self._can_spill and (self._file or len(self._memory) > MAX_MEMORY_BYTES):
            try:
                self._spill_to_file()
            except OSError:
                self._restore_from_file()

    def get_view(self) -> bytearray | mmap.mmap:
        """Return the whole content as a writable buffer, without copying it."""
        if self._view is None:
            self._view = self._memory
            if self._file:
                with self._file:
                    self._view = mmap.mmap(self._file.fileno(), self._file_bytes)
        return self._view

    def _spill_to_file(self) -> None:
        """Append the bytes in memory to an anonymous temporary file, and clear them."""
        if self._file is None:
            # Not the system's temporary directory, which is often a file system in memory.
            directory = get_store_directory()
            directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=directory, prefix=".")  # noqa: SIM115
        if self._file.write(self._memory) != len(self._memory):
            raise OSError("the disk is full")
        self._file_bytes += len(self._memory)
        self._memory.clear()

    def _restore_from_file(self) -> None:
        """Move the spilled bytes back into memory after a failed write, and disable spilling."""
        self._can_spill = False
        if self._file:
            with self._file as file:
                file.seek(0)
                self._memory[:0] = memoryview(file.readall())[: self._file_bytes]
            self._file = None
