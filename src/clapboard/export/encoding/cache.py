"""A cache of encoded videos, keyed by their inputs.

An entry is `<key>.mp4`, a copy of the dataset's file, and `<key>.json`, which holds the video's metadata and a checksum
of both. Every reuse verifies the checksum, so the cache needs no locks, and corrupting or deleting it only costs
encoding time.
"""

import json
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from clapboard.common.cache.lru_eviction import ABANDONED_FILE_AGE_S, CacheEntry, evict_least_recently_used
from clapboard.common.files.operations import carry_over_file, copy_file, create_atomically, get_cache_directory
from clapboard.common.process_pool import count_usable_cores
from clapboard.dataset.model import EncodedVideo
from clapboard.errors import ClapboardError

# The seed of every checksum, so an entry of another version fails verification and is encoded again.
FORMAT_VERSION = 2
LIMIT_VARIABLE = "CLAPBOARD_VIDEO_CACHE_GB"
DEFAULT_LIMIT_GB = 20.0
# During an export, eviction runs whenever this fraction of the limit, and at least this much, has been added.
_EVICTION_INTERVAL_FRACTION = 0.1
_MIN_EVICTION_INTERVAL_BYTES = 2**28
_READ_BLOCK_BYTES = 2**18
# Release 0.1.0 also wrote a .seal file per entry, which is evicted with it.
_ENTRY_FILE_PATTERN = re.compile(r"(?P<key>[0-9a-f]{32})\.(?:mp4|json|seal)")


class VideoCache:
    """The cache in one directory. Any number of processes may use it at once."""

    def __init__(self, directory: Path | None = None) -> None:
        """Use the user's cache, which has a size limit, or else the temporary `directory`, which has none.

        The caller must delete `directory` once it has published the videos, because they may be hard links into it.
        """
        self._transfer_file = carry_over_file if directory else copy_file
        self.directory = directory or get_cache_directory("video")
        self._limit_bytes = None if directory else _read_limit_bytes()
        self._bytes_since_eviction = 0

    def fetch_videos(self, output_paths: Mapping[str, Path]) -> dict[str, EncodedVideo]:
        """Copy each key's video to its entry in `output_paths`, and return those that were cached and valid."""
        with ThreadPoolExecutor(count_usable_cores()) as executor:
            videos = executor.map(self._fetch_video, output_paths, output_paths.values())
            return {key: video for key, video in zip(output_paths, videos, strict=True) if video}

    def add_video(self, key: str, video: EncodedVideo) -> None:
        """Store `video` under `key`. A write error is ignored for the user's cache, and raised for any other."""
        size_bytes = video.path.stat().st_size
        if self._limit_bytes is not None and size_bytes > self._limit_bytes:
            return
        fields = [video.frame_count, video.histogram.tolist(), sorted(video.corrupt_frames), video.info]
        metadata = json.dumps(fields).encode()
        record = _format_checksum_line(key, metadata, video.path) + b"\n" + metadata + b"]"
        try:
            with create_atomically(self.directory / f"{key}.mp4") as temporary_path:
                self._transfer_file(video.path, temporary_path)
            with create_atomically(self.directory / f"{key}.json") as temporary_path:
                temporary_path.write_bytes(record)
        except OSError:
            # A directory that the caller named is the output of a shard, not only an optimization.
            if self._limit_bytes is None:
                raise
        if self._limit_bytes is not None:
            self._bytes_since_eviction += size_bytes
            interval_bytes = max(_EVICTION_INTERVAL_FRACTION * self._limit_bytes, _MIN_EVICTION_INTERVAL_BYTES)
            if self._bytes_since_eviction > interval_bytes:
                self.evict_videos()

    def evict_videos(self) -> None:
        """Delete the least recently used entries above the limit."""
        self._bytes_since_eviction = 0
        if self._limit_bytes is not None:
            evict_least_recently_used(self._scan_entries(), self._limit_bytes)

    def _scan_entries(self) -> list[CacheEntry]:
        """Return all entries, and delete the temporary files that killed exports left."""
        statuses_by_key: dict[str, dict[Path, os.stat_result]] = {}
        with suppress(OSError):
            for path in list(self.directory.iterdir()):
                with suppress(OSError):
                    status = path.stat()
                    if match := _ENTRY_FILE_PATTERN.fullmatch(path.name):
                        statuses_by_key.setdefault(match["key"], {})[path] = status
                    elif ".partial" in path.name and status.st_mtime < time.time() - ABANDONED_FILE_AGE_S:
                        path.unlink()
        return [
            CacheEntry(
                last_used_s=max(status.st_mtime for status in statuses.values()),
                size_bytes=sum(status.st_size for status in statuses.values()),
                paths=tuple(sorted(statuses)),
            )
            for statuses in statuses_by_key.values()
        ]

    def _fetch_video(self, key: str, output_path: Path) -> EncodedVideo | None:
        """Copy the video cached under `key` to `output_path`. Return None if it is absent or fails its checksum."""
        record_path = self.directory / f"{key}.json"
        try:
            checksum_line, _, metadata = record_path.read_bytes().removesuffix(b"]").partition(b"\n")
            # Copy before verifying, so that the verified file is the one that the dataset gets.
            self._transfer_file(self.directory / f"{key}.mp4", output_path)
            if checksum_line != _format_checksum_line(key, metadata, output_path):
                output_path.unlink()
                return None
        except OSError:
            return None
        # Marks the entry as recently used.
        with suppress(OSError):
            os.utime(record_path)
        frame_count, histogram, corrupt_frames, info = json.loads(metadata)
        return EncodedVideo(output_path, frame_count, np.array(histogram, np.int64), frozenset(corrupt_frames), info)


def is_cache_file(path: Path) -> bool:
    """Return whether `path` has the name of a file of a cache entry, or of a temporary file."""
    return path.name.startswith(".") or _ENTRY_FILE_PATTERN.fullmatch(path.name) is not None


def _format_checksum_line(key: str, metadata: bytes, video_path: Path) -> bytes:
    """Return the first line of an entry's JSON file, `["<checksum>",`, which covers all three arguments."""
    digest = xxhash.xxh3_128(key.encode() + metadata, seed=FORMAT_VERSION)
    block = memoryview(bytearray(_READ_BLOCK_BYTES))
    with video_path.open("rb", buffering=0) as file:
        while byte_count := file.readinto(block):
            digest.update(block[:byte_count])
    return f'["{digest.hexdigest()}",'.encode()


def _read_limit_bytes() -> int:
    """Return the size limit of the user's cache, from LIMIT_VARIABLE or the default."""
    limit_gb = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError, OverflowError):
        if float(limit_gb) >= 0:
            return int(float(limit_gb) * 1e9)
    raise ClapboardError(f"{LIMIT_VARIABLE} is {limit_gb!r}. Set it to a number of gigabytes, such as 20.")
