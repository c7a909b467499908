"""Least-recently-used eviction for caches on disk."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# A temporary file that has not changed for this long belongs to a process that was killed.
ABANDONED_FILE_AGE_S = 3600


class CacheEntry(NamedTuple):
    """The files of one cache entry, which are evicted together."""

    # Seconds since the epoch.
    last_used_s: float
    # The disk space that evicting the entry frees.
    size_bytes: int
    # Deleted in this order.
    paths: tuple[Path, ...]


def evict_least_recently_used(entries: Iterable[CacheEntry], max_bytes: int) -> None:
    """Delete `entries`, least recently used first, until the rest total at most `max_bytes`.

    A file that cannot be deleted is skipped, because other processes evict from the same cache without a lock.
    """
    oldest_first = sorted(entries)
    total_bytes = sum(entry.size_bytes for entry in oldest_first)
    for entry in oldest_first:
        if total_bytes <= max_bytes:
            return
        for path in entry.paths:
            with suppress(OSError):
                path.unlink()
        total_bytes -= entry.size_bytes


def trim_cache_directory(directory: Path, max_bytes: int) -> None:
    """Evict from a cache that has one file per entry, until `directory` holds at most `max_bytes`.

    An entry's ctime is its time of last use, so a cache hit must call `os.utime` on the file. Hidden files are
    temporary files of other processes, and are ignored until they are older than `ABANDONED_FILE_AGE_S`.
    """
    entries = []
    with suppress(FileNotFoundError):
        for file in os.scandir(directory):
            with suppress(FileNotFoundError):
                status = file.stat()
                if not file.name.startswith(".") or time.time() - status.st_ctime > ABANDONED_FILE_AGE_S:
                    entries.append((status.st_ctime, status.st_size, file.path))
    # A cache holds thousands of files, and is usually under its limit: skip building their Path objects.
    if sum(size_bytes for _, size_bytes, _ in entries) > max_bytes:
        evict_least_recently_used(
            (CacheEntry(time_s, size, (Path(path),)) for time_s, size, path in entries), max_bytes
        )
