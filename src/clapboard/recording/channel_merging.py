"""Merges the channels of a recording's files into topics."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clapboard.messages.protocol.recording_format import MIDDLEWARE_NAME
from clapboard.recording.storage.blocks import Block, BlockReader, Records
from clapboard.recording.storage.file_index import Channel, FileIndex
from clapboard.recording.topic import PUBLISH_TIME_BYTES, Topic, TopicPart

# The most latched messages that Clapboard's recorder repeats per topic at the start of a file.
_MAX_REPEATED_MESSAGE_COUNT = 1000


class MergedTopics(NamedTuple):
    """The topics of a recording. If several types were published under one name, the most frequent one is used."""

    by_name: dict[str, Topic]
    # The messages of the other types, as one Topic per name and type.
    mismatched_type_topics: list[Topic]


def merge_channels(
    indexes: Mapping[Path, FileIndex], loss_counts: Mapping[str, int], is_clapboard_recording: bool
) -> MergedTopics:
    """Build the topics of the files in `indexes`, which are in order. `loss_counts` is by topic name."""
    channel_groups: dict[tuple[object, ...], dict[Path, list[Channel]]] = defaultdict(lambda: defaultdict(list))
    for path, index in indexes.items():
        for channel in index.channels.values():
            channel_groups[channel.topic, channel.type_name, channel.encoding, channel.is_image][path].append(channel)
    has_measured_times = any(MIDDLEWARE_NAME in index.metadata for index in indexes.values())
    all_topics = []
    for channels_by_path in channel_groups.values():
        parts: list[TopicPart] = []
        for path, file_channels in channels_by_path.items():
            blocks = indexes[path].blocks
            part = TopicPart(
                path, blocks, _merge_in_file_order([channel.messages for channel in file_channels], blocks)
            )
            if is_clapboard_recording and parts and len(part.messages):
                part = _remove_latched_repeats(part, parts[-1])
            if len(part.messages):
                parts.append(part)
        channels = [channel for file_channels in channels_by_path.values() for channel in file_channels]
        decode_error = next((channel.decode_error for channel in channels if channel.decode_error), None)
        name = channels[0].topic
        all_topics.append(
            Topic(
                name,
                channels[0],
                parts,
                loss_counts.get(name, 0),
                decode_error,
                is_clapboard_recording,
                has_measured_times,
            )
        )
    by_name: dict[str, Topic] = {}
    for topic in sorted(all_topics, key=lambda topic: (topic.name, -len(topic))):
        by_name.setdefault(topic.name, topic)
    return MergedTopics(by_name, [topic for topic in all_topics if by_name[topic.name] is not topic and len(topic)])


def _merge_in_file_order(record_arrays: list[Records], blocks: Records) -> Records:
    """Concatenate `record_arrays`, whose records refer to `blocks`, and sort them by their position in the file."""
    records = record_arrays[0] if len(record_arrays) == 1 else np.concatenate(record_arrays)
    block_starts = blocks["start"][records["block"]]
    if len(record_arrays) == 1 and (block_starts[1:] >= block_starts[:-1]).all():
        return records
    return records[np.lexsort((records["offset"], block_starts))]


def _remove_latched_repeats(part: TopicPart, previous_part: TopicPart) -> TopicPart:
    """Return `part` without the latched messages of `previous_part` that the recorder repeated at its start.

    The repeats share one receive time, and keep the publish time and payload of the originals.
    """
    receive_ns = part.messages["receive_ns"][:_MAX_REPEATED_MESSAGE_COUNT]
    candidates = part.messages[: int(np.cumprod(receive_ns == receive_ns[0]).sum())]
    originals = previous_part.messages[-_MAX_REPEATED_MESSAGE_COUNT:]
    originals = originals[
        np.isin(originals["stamp_ns"], candidates["stamp_ns"]) & np.isin(originals["size"], candidates["size"])
    ]
    if not len(originals):
        return part
    original_keys = set(_read_publish_times_and_payloads(previous_part, originals))
    is_repeat = [key in original_keys for key in _read_publish_times_and_payloads(part, candidates)]
    return part._replace(messages=part.messages[np.cumprod(is_repeat).sum() :])


def _read_publish_times_and_payloads(part: TopicPart, records: Records) -> list[bytes]:
    """Return the publish time and payload of each of `records`, as one byte string per message."""
    keys = []
    with closing(BlockReader(part.path)) as reader:
        for block_index, offset, size_bytes in records[["block", "offset", "size"]].tolist():
            block = Block._make(part.blocks[block_index].item())
            keys.append(bytes(reader.read_bytes(block, offset - PUBLISH_TIME_BYTES, size_bytes + PUBLISH_TIME_BYTES)))
    return keys
