"""Returns the index of one bag file: from the cache, by extending a cached index, or by scanning the whole file."""

import os
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from clapboard.common.cache import disk_cache
from clapboard.common.files.identity import FILE_TIME_RESOLUTION_NS, FileIdentity
from clapboard.common.limits import MIB
from clapboard.errors import ClapboardError
from clapboard.messages.codec import CDR
from clapboard.messages.image_message import extract_image
from clapboard.messages.payload_batch import ByteArray
from clapboard.messages.schema_resolver import SchemaResolver
from clapboard.recording.storage.blocks import BLOCK_DTYPE, Block, BlockReader, Records
from clapboard.recording.storage.decompression_cache import (
    SQLITE_MAGIC,
    ZSTD_MAGIC,
    find_write_ahead_log,
    resolve_readable_path,
)
from clapboard.recording.storage.file_index import (
    Channel,
    CommittedPrefix,
    CorruptChunk,
    FileIndex,
    IndexBuilder,
    get_record_dtype,
)
from clapboard.recording.storage.mcap.records import MCAP_MAGIC
from clapboard.recording.storage.mcap.scanner import scan_mcap
from clapboard.recording.storage.ros1 import ROS1_MAGIC, scan_ros1_bag
from clapboard.recording.storage.sqlite import scan_database

# A smaller MCAP file is scanned as fast as its cached index would be loaded.
MIN_CACHED_FILE_BYTES = MIB // 4

_BAG_MAGICS = (MCAP_MAGIC, SQLITE_MAGIC, ROS1_MAGIC)
_MAX_MAGIC_BYTES = max(map(len, _BAG_MAGICS))
# zip, gzip, and zstd inside zstd.
_ARCHIVE_MAGICS = (b"PK\x03\x04", b"\x1f\x8b", ZSTD_MAGIC)
# The fields of FileIndex and Channel that are cached as raw arrays, not as JSON.
_ARRAY_FIELD_NAMES = ("channels", "blocks", "messages")


def index_file(path: Path, resolver: SchemaResolver) -> FileIndex:
    """Return the index of the bag file at `path`, using and updating the cache. Raises ClapboardError for a non-bag."""
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        identity, magic = FileIdentity.from_stat(os.fstat(descriptor)), file.read(_MAX_MAGIC_BYTES)
        content_id = disk_cache.compute_sampled_digest(descriptor, identity.size_bytes)
        if magic == SQLITE_MAGIC and (log_path := find_write_ahead_log(path)):
            with log_path.open("rb") as log_file:
                log_digest = disk_cache.compute_sampled_digest(log_file.fileno(), log_path.stat().st_size)
            content_id = disk_cache.compute_digest(content_id, log_digest)
        signature = disk_cache.compute_digest(content_id, identity.mtime_ns, identity.ctime_ns, resolver.fingerprint)
        uses_cache = identity.size_bytes >= MIN_CACHED_FILE_BYTES or not magic.startswith(MCAP_MAGIC)
        # The key omits the size and times, so that the entry of a growing file is found and extended.
        cache_key = ("file", identity.device, identity.inode, resolver.fingerprint)

        previous_index = None
        if uses_cache and (entry := disk_cache.load_entry(*cache_key)):
            header, arrays = entry
            cached_index = _deserialize_index(header, arrays)
            is_unchanged = cached_index.signature == signature
            if is_unchanged and not header["was_just_modified"]:
                return cached_index
            may_be_extended = is_unchanged or header["size_bytes"] < identity.size_bytes
            prefix_digest = may_be_extended and _compute_prefix_digest(descriptor, cached_index)
            if prefix_digest and prefix_digest == header["prefix_digest"]:
                previous_index = cached_index
        # Another write within the same tick of the file clock would leave `signature` unchanged.
        was_just_modified = abs(time.time_ns() - identity.ctime_ns) < FILE_TIME_RESOLUTION_NS
        index = _scan_file(path, IndexBuilder(path, resolver, previous_index))
        index.content_id, index.signature = content_id, signature
        if uses_cache:
            header, index_arrays = _serialize_index(index)
            header["size_bytes"], header["was_just_modified"] = identity.size_bytes, was_just_modified
            header["prefix_digest"] = _compute_prefix_digest(descriptor, index)
            disk_cache.save_entry(cache_key, header, index_arrays)
        return index


def flag_repeated_images(path: Path, index: FileIndex, checked_counts: Mapping[int, int]) -> None:
    """Set `is_repeated` on each image of `index` whose data equals that of the previous image on its channel.

    Only images with equal fingerprints are read. The first `checked_counts[channel_id]` images are skipped.
    """
    for channel_id, channel in index.channels.items():
        if not channel.is_image or channel.decode_error:
            continue
        records = channel.messages
        is_candidate = (records["fingerprint"][1:] == records["fingerprint"][:-1]) & ~records["is_corrupt"][1:]
        frames = np.flatnonzero(is_candidate) + 1
        frames = frames[frames >= checked_counts.get(channel_id, 0)]
        if not len(frames):
            continue
        with closing(BlockReader(path)) as reader:
            loaded_frame, loaded_data = -1, b""
            for frame in frames.tolist():
                if loaded_frame != frame - 1:
                    loaded_data = _read_image_data(reader, index.blocks, channel, frame - 1)
                data = _read_image_data(reader, index.blocks, channel, frame)
                records["is_repeated"][frame] = data == loaded_data
                loaded_frame, loaded_data = frame, data


def _read_image_data(reader: BlockReader, blocks: Records, channel: Channel, frame: int) -> bytes:
    record = channel.messages[frame]
    block = Block._make(blocks[record["block"]].item())
    payload = reader.read_message(block, int(record["offset"]), int(record["size"]), channel.encoding == CDR)
    return bytes(extract_image(channel.codec, payload).data)


def _compute_prefix_digest(descriptor: int, index: FileIndex) -> str | None:
    """Return a digest of the bytes that the open file now has in the committed prefix of `index`, if it has one."""
    prefix = index.committed_prefix
    return disk_cache.compute_sampled_digest(descriptor, prefix.offset) if prefix else None


def _scan_file(path: Path, builder: IndexBuilder) -> FileIndex:
    """Detect the container format from the file's first bytes, and run its scanner."""
    readable_path = resolve_readable_path(path)
    with readable_path.open("rb", buffering=0) as file:
        magic = file.read(_MAX_MAGIC_BYTES)
        if magic.startswith(MCAP_MAGIC):
            scan_mcap(builder, file.fileno())
        elif magic == SQLITE_MAGIC:
            scan_database(builder, readable_path)
        elif magic.startswith(ROS1_MAGIC):
            scan_ros1_bag(builder, file.fileno())
        elif any(bag_magic.startswith(magic.rstrip(b"\0")) for bag_magic in _BAG_MAGICS):
            builder.index.defects.append("is empty, or its header is missing")
        else:
            raise ClapboardError(_format_unknown_format_error(path, magic))
    index = builder.build_index()
    if readable_path != path:
        index.committed_prefix = None  # Its offset would refer to the copy.
    flag_repeated_images(path, index, builder.reused_message_counts)
    return index


def _format_unknown_format_error(path: Path, magic: bytes) -> str:
    if magic.startswith(b"version https://"):
        return f"{path} is a Git LFS pointer, not the bag itself. Run `git lfs pull`."
    if magic.startswith(b"#ROS"):
        return f"{path} is a ROS 1 bag older than format 2.0. Convert it with `rosbag fix`."
    if magic.startswith(_ARCHIVE_MAGICS):
        return f"{path} is an archive. Extract it first."
    return f"{path} is not a bag: it does not start with the signature of an MCAP, SQLite or ROS 1 file."


def _serialize_index(index: FileIndex) -> tuple[dict[str, Any], list[Records]]:
    """Return the JSON header and the arrays of a cache entry for `index`."""

    def get_json_fields(instance: FileIndex | Channel) -> dict[str, Any]:
        names = (field.name for field in fields(instance) if field.name not in _ARRAY_FIELD_NAMES)
        return {name: getattr(instance, name) for name in names}

    channels = [[channel_id, get_json_fields(channel)] for channel_id, channel in index.channels.items()]
    arrays = [index.blocks, *(channel.messages for channel in index.channels.values())]
    return {"index": get_json_fields(index), "channels": channels}, arrays


def _deserialize_index(header: dict[str, Any], arrays: list[ByteArray]) -> FileIndex:
    channels = {
        channel_id: Channel(**json_fields, messages=array.view(get_record_dtype(json_fields["is_image"])))
        for (channel_id, json_fields), array in zip(header["channels"], arrays[1:], strict=True)
    }
    index = FileIndex(channels, arrays[0].view(BLOCK_DTYPE), **header["index"])
    index.corrupt_chunks = [CorruptChunk(*values) for values in index.corrupt_chunks]
    if index.committed_prefix:
        index.committed_prefix = CommittedPrefix(*index.committed_prefix)
    return index
