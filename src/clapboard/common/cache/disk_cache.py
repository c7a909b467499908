"""A size-limited cache on disk, shared by all processes. Each entry is a JSON header plus raw arrays.

An entry's file holds a 64-bit checksum of the rest, the length of the JSON text, that text, and the arrays, each
aligned to 16 bytes. A missing or corrupt entry, or one of another version, is a cache miss. A cache that cannot be
written is not an error.
"""

import json
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from clapboard import __version__
from clapboard.common.cache.lru_eviction import trim_cache_directory
from clapboard.common.files.operations import create_atomically, get_cache_directory
from clapboard.common.files.ranges import read_range
from clapboard.common.limits import MIB

# Increment whenever scanning or decoding would give another result, or a cached field is renamed.
STORE_VERSION = 5
MAX_CACHE_BYTES = 2000 * MIB
# How much of each end of a file `compute_sampled_digest` reads.
DIGEST_SAMPLE_BYTES = 64 * 1024
# Trimming lists the whole directory, so a process trims on its first write and then once per this many bytes.
TRIM_INTERVAL_BYTES = 100 * MIB

_UINT64 = struct.Struct("<Q")
# The checksum, and the length of the JSON text.
_ENTRY_PREFIX = struct.Struct("<QQ")
_ARRAY_ALIGNMENT_BYTES = 16
_bytes_since_trim = TRIM_INTERVAL_BYTES


def compute_digest(*parts: object) -> str:
    """Return a 128-bit hex digest of `parts`.

    Pass only numbers, strings, None and plain tuples or lists of them. Their `repr` is hashed, so an instance of a
    class would make the digest depend on class and field names.
    """
    return xxhash.xxh3_128_hexdigest(repr(parts).encode(errors="replace"))


def compute_sampled_digest(descriptor: int, size_bytes: int) -> str:
    """Return a hex digest of the first `size_bytes` of an open file, from that size and both ends of that range."""
    sample_bytes = min(size_bytes, DIGEST_SAMPLE_BYTES)
    hasher = xxhash.xxh3_128(read_range(descriptor, sample_bytes, 0), seed=size_bytes)
    if size_bytes > sample_bytes:
        hasher.update(read_range(descriptor, sample_bytes, size_bytes - sample_bytes))
    return hasher.hexdigest()


def get_store_directory() -> Path:
    """Return the directory that holds the entries. It may not exist yet."""
    return get_cache_directory("index")


def load_entry(*key: object) -> tuple[Any, list[NDArray[np.uint8]]] | None:
    """Return the header and the bytes of each array that were saved under `key`, or None on a cache miss."""
    path = _get_entry_path(key)
    try:
        content = np.fromfile(path, np.uint8)
        checksum, text_bytes = _ENTRY_PREFIX.unpack_from(content.data)
    except (OSError, struct.error):
        return None
    if xxhash.xxh3_64_intdigest(content[_UINT64.size :].data) != checksum:
        return None
    with suppress(OSError):
        os.utime(path)  # Marks the entry as recently used.
    offset = _ENTRY_PREFIX.size + text_bytes
    header, array_sizes = json.loads(content[_ENTRY_PREFIX.size : offset].tobytes())
    arrays = []
    for size_bytes in array_sizes:
        offset += -offset % _ARRAY_ALIGNMENT_BYTES
        arrays.append(content[offset : offset + size_bytes])
        offset += size_bytes
    return header, arrays


def save_entry(key: Sequence[object], header: Any, arrays: Sequence[NDArray[Any]]) -> None:
    """Store a JSON-serializable `header` and `arrays` under `key`, evicting old entries if needed.

    Does nothing if the arrays exceed a quarter of `MAX_CACHE_BYTES`, or if the cache cannot be written.
    """
    global _bytes_since_trim
    size_bytes = sum(array.nbytes for array in arrays)
    if size_bytes > MAX_CACHE_BYTES // 4:
        return
    path = _get_entry_path(key)
    with suppress(OSError):
        _bytes_since_trim += size_bytes
        if _bytes_since_trim >= TRIM_INTERVAL_BYTES:
            trim_cache_directory(path.parent, MAX_CACHE_BYTES - size_bytes)
            _bytes_since_trim = 0
        with create_atomically(path) as temporary_path:
            _write_entry(temporary_path, header, arrays)


def _write_entry(path: Path, header: Any, arrays: Sequence[NDArray[Any]]) -> None:
    """Write a checksum of the rest of the file, the length and text of a JSON header, and the aligned `arrays`."""
    text = json.dumps([header, [array.nbytes for array in arrays]]).encode()
    hasher = xxhash.xxh3_64()
    with path.open("wb") as file:

        def write_hashed(data: bytes | memoryview) -> None:
            hasher.update(data)
            file.write(data)

        file.seek(_UINT64.size)
        write_hashed(_UINT64.pack(len(text)) + text)
        for array in arrays:
            write_hashed(bytes(-file.tell() % _ARRAY_ALIGNMENT_BYTES))
            write_hashed(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.seek(0)
        file.write(_UINT64.pack(hasher.intdigest()))


def _get_entry_path(key: Sequence[object]) -> Path:
    return get_store_directory() / compute_digest(STORE_VERSION, __version__, *key)
