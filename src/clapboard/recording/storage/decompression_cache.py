"""Provides a seekable copy of a bag file that cannot be read in place. The copy is cached for all processes.

That applies to a file compressed as a whole, and to an SQLite database that is unclosed or ends inside a page.
"""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import zstandard

from clapboard.common.cache.disk_cache import compute_digest, compute_sampled_digest
from clapboard.common.cache.lru_eviction import trim_cache_directory
from clapboard.common.files.identity import FileIdentity
from clapboard.common.files.operations import create_atomically, get_cache_directory
from clapboard.common.limits import BASE_EXPANSION_BYTES, MAX_EXPANSION, MIB, require_within_limit
from clapboard.errors import ClapboardError
from clapboard.recording.storage.zero_fill import find_zero_fill_offset

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
SQLITE_MAGIC = b"SQLite format 3\0"
MAX_CACHE_BYTES = 20_000 * MIB
# Left free when decompressing, because a recorder may be writing to the same disk.
DISK_RESERVE_BYTES = 500 * MIB

_READ_BYTES = 128 * 1024
_MAX_ZSTD_HEADER_BYTES = 18
# The page size follows the magic bytes as a big-endian uint16. The value 1 stands for this size.
_MAX_SQLITE_PAGE_BYTES = 65_536
# The modification time given to each complete copy. Any later write changes it, and the copy is then made again.
_UNMODIFIED_MTIME_NS = 10**18


def find_write_ahead_log(database_path: Path) -> Path | None:
    """Return the non-empty `-wal` file that holds the latest messages of an unclosed database, if there is one."""
    path = database_path.with_name(f"{database_path.name}-wal")
    return path if not path.is_symlink() and path.is_file() and path.stat().st_size else None


def resolve_readable_path(path: Path) -> Path:
    """Return `path` if the bag file can be read in place. Otherwise return a cached copy, creating it if needed."""
    with path.open("rb", buffering=0) as file:
        magic = file.read(len(SQLITE_MAGIC))
    is_compressed = magic.startswith(ZSTD_MAGIC)
    log_path = find_write_ahead_log(path) if magic == SQLITE_MAGIC else None
    if not log_path and not is_compressed and (magic != SQLITE_MAGIC or _find_truncation_offset(path) is None):
        return path
    directory = get_cache_directory("unpacked")
    copy_path = directory / (_compute_cache_key(path) + (_compute_cache_key(log_path) if log_path else ""))
    with suppress(FileNotFoundError):
        if copy_path.stat().st_mtime_ns == _UNMODIFIED_MTIME_NS:
            os.utime(copy_path, ns=(time.time_ns(), _UNMODIFIED_MTIME_NS))  # Marks the copy as recently used.
            return copy_path
    trim_cache_directory(directory, MAX_CACHE_BYTES)
    with create_atomically(copy_path) as temporary_path:
        if is_compressed:
            _decompress_file(path, temporary_path)
        else:
            shutil.copyfile(path, temporary_path)
        if log_path:
            _apply_write_ahead_log(log_path, temporary_path)
        if (truncation_offset := _find_truncation_offset(temporary_path)) is not None:
            os.truncate(temporary_path, truncation_offset)
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        os.utime(temporary_path, ns=(time.time_ns(), _UNMODIFIED_MTIME_NS))
    return copy_path


def open_database(path: Path) -> sqlite3.Connection:
    """Open an SQLite file read-only, without locks or journal files, so that the bag's directory is not modified."""
    database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True, check_same_thread=False)
    database.text_factory = lambda text: text.decode(errors="replace")
    # With this pragma, SQLite accepts a file that is shorter than its header declares.
    database.execute("PRAGMA writable_schema = ON")
    return database


def _compute_cache_key(path: Path) -> str:
    """Return a digest of the file's times and content. Device numbers are omitted: they can change at a reboot."""
    with path.open("rb", buffering=0) as file:
        identity = FileIdentity.from_stat(os.fstat(file.fileno()))
        content_digest = compute_sampled_digest(file.fileno(), identity.size_bytes)
    return compute_digest(identity.mtime_ns, identity.ctime_ns, content_digest)


def _decompress_file(source_path: Path, target_path: Path) -> None:
    """Decompress a zstd file. A truncated source gives the data before the truncation."""
    max_bytes = BASE_EXPANSION_BYTES + MAX_EXPANSION * source_path.stat().st_size
    available_bytes = shutil.disk_usage(target_path.parent).free - DISK_RESERVE_BYTES
    quantity = f"The decompressed size in bytes of {source_path}"
    with source_path.open("rb") as source, target_path.open("wb") as target, _stop_at_corruption(source_path):
        require_within_limit(zstandard.frame_content_size(source.read(_MAX_ZSTD_HEADER_BYTES)), max_bytes, quantity)
        source.seek(0)
        reader = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
        while data := reader.read(_READ_BYTES):
            require_within_limit(
                target.tell() + len(data), BASE_EXPANSION_BYTES + MAX_EXPANSION * source.tell(), quantity
            )
            if target.tell() > available_bytes:
                raise ClapboardError(
                    f"{source_path} is compressed as a whole, and {target_path.parent} has too little free space to "
                    "decompress it. Free some space, or set XDG_CACHE_HOME to a directory on a larger disk."
                )
            target.write(data)


@contextmanager
def _stop_at_corruption(path: Path) -> Iterator[None]:
    """End the block at a zstd error, unless it is a checksum mismatch, which any of the earlier output may cause."""
    try:
        yield
    except zstandard.ZstdError as error:
        # The library gives no error code.
        if "checksum" in str(error):
            raise ClapboardError(
                f"{path} fails its zstd checksum, which does not locate the error.",
                "Restore it from a copy. `zstd -d --no-check` extracts it, possibly with wrong values.",
            ) from None


def _find_truncation_offset(path: Path) -> int | None:
    """Return the end of the last complete page of a database that is truncated or zero-filled inside a page.

    SQLite would return the lost part of that page as zeros. Returns None for any other file.
    """
    with path.open("rb", buffering=0) as file:
        header, size_bytes = file.read(len(SQLITE_MAGIC) + 2), os.fstat(file.fileno()).st_size
        if not header.startswith(SQLITE_MAGIC):
            return None
        zero_fill_offset = find_zero_fill_offset(file.fileno(), size_bytes)
    page_bytes = int.from_bytes(header[-2:], "big")
    if page_bytes <= 1:
        page_bytes = _MAX_SQLITE_PAGE_BYTES
    if size_bytes % page_bytes == 0 and size_bytes - zero_fill_offset < page_bytes:
        return None
    return max(len(header), zero_fill_offset - zero_fill_offset % page_bytes)


def _apply_write_ahead_log(log_path: Path, database_path: Path) -> None:
    """Merge a copy of the log at `log_path` into the database at `database_path`."""
    log_copy_path = shutil.copyfile(log_path, database_path.with_name(f"{database_path.name}-wal"))
    try:
        with suppress(sqlite3.Error), closing(sqlite3.connect(database_path)) as database:
            database.execute("PRAGMA journal_mode = DELETE")
    finally:
        log_copy_path.unlink(missing_ok=True)
        database_path.with_name(f"{database_path.name}-shm").unlink(missing_ok=True)
