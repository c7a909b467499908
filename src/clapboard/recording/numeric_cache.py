"""Caches the decoded values of long topics on disk, so that the next command does not decode them again."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from clapboard.common.cache import disk_cache
from clapboard.messages.numeric_reader import NumericSourceReader
from clapboard.messages.payload_batch import ByteArray
from clapboard.messages.streams import NumericData, NumericStream
from clapboard.recording.topic import Topic

if TYPE_CHECKING:
    from clapboard.rig.features import Source

# A shorter topic is decoded about as fast as its cache entry would be loaded.
MIN_CACHED_MESSAGE_COUNT = 20_000
# Writing more than this takes longer than decoding it again.
MAX_CACHED_BYTES = 128 << 20
# The attributes of a Source that affect the decoded values.
_DECODING_ATTRIBUTES = ("topic", "joints", "field", "fields", "names", "convert", "scale", "offset", "threshold")
# Each stream is stored as its message indexes, its values, its `time_from_start_ns`, its own timestamps and its
# `derivatives`.
_ARRAYS_PER_STREAM = 5
# Increment this when an entry's header or arrays change.
_ENTRY_VERSION = 5


def load_numeric_source(topic: Topic, source: "Source", recording_signature: str | None) -> NumericData:
    """Return all samples of `source` on `topic`, from the cache if possible.

    `recording_signature` identifies the version of the recording's files. None disables the cache.
    """
    key = (
        "numeric",
        _ENTRY_VERSION,
        recording_signature,
        *(getattr(source, name) for name in _DECODING_ATTRIBUTES),
    )
    uses_cache = recording_signature is not None and len(topic) >= MIN_CACHED_MESSAGE_COUNT
    if uses_cache and (entry := disk_cache.load_entry(*key)):
        return _deserialize_data(*entry, topic, source)
    data = NumericSourceReader(topic.codec, source).read_batches(topic.iter_batches(), topic.times, is_complete=True)
    # An entry would hide the corruption that reading revealed from the next command.
    uses_cache = uses_cache and not topic.corrupt_ranges_ns
    if uses_cache and sum(stream.values.nbytes for stream in data.streams) <= MAX_CACHED_BYTES:
        disk_cache.save_entry(key, *_serialize_data(data, topic))
    return data


def _serialize_data(data: NumericData, topic: Topic) -> tuple[dict[str, Any], list[NDArray[Any]]]:
    """Return the header and arrays of a cache entry. An empty array stands for all messages, or for None."""
    header = {
        "names": data.names,
        "quaternion_columns": data.quaternion_columns,
        "warnings": data.warnings,
        "frames": data.frames,
        "stream_columns": [stream.columns for stream in data.streams],
    }
    empty = np.zeros(0, np.int64)
    arrays: list[NDArray[Any]] = []
    for stream in data.streams:
        arrays.append(empty if stream.times is topic.times else stream.times.message_index)
        arrays.append(stream.values)
        arrays.append(empty if stream.time_from_start_ns is None else stream.time_from_start_ns)
        has_message_stamps = np.array_equal(stream.times.stamp_ns, topic.times.stamp_ns[stream.times.message_index])
        arrays.append(empty if has_message_stamps else stream.times.stamp_ns)
        arrays.append(empty if stream.derivatives is None else stream.derivatives)
    return header, arrays


def _deserialize_data(header: dict[str, Any], arrays: list[ByteArray], topic: Topic, source: "Source") -> NumericData:
    streams = []
    for start, columns in zip(range(0, len(arrays), _ARRAYS_PER_STREAM), header["stream_columns"], strict=True):
        message_indexes, values, time_from_start_ns, stamp_ns, derivatives = arrays[start : start + _ARRAYS_PER_STREAM]
        times = topic.times.select_samples(message_indexes.view(np.int64)) if len(message_indexes) else topic.times
        stream = NumericStream(
            replace(times, stamp_ns=stamp_ns.view(np.int64)) if len(stamp_ns) else times,
            tuple(columns),
            values.view(np.float64).reshape(-1, len(columns)),
            time_from_start_ns.view(np.int64) if len(time_from_start_ns) else None,
            derivatives.view(np.float64).reshape(-1, 2, len(columns)) if len(derivatives) else None,
        )
        streams.append(stream)
    quaternion_columns = tuple(tuple(columns) for columns in header["quaternion_columns"])
    names, warnings, frames = (tuple(header[key]) for key in ("names", "warnings", "frames"))
    return NumericData(source.topic, names, tuple(streams), quaternion_columns, warnings, frames)
