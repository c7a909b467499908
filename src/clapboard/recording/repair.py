"""Copies the recoverable messages of a recording into a closed rosbag2 directory."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zstandard

from clapboard.common.files.operations import create_atomically
from clapboard.common.files.output_guard import validate_output_directory
from clapboard.common.progress import Progress, ignore_progress
from clapboard.errors import ClapboardError
from clapboard.messages.codec import CDR
from clapboard.messages.streams import ReceivedMessage
from clapboard.recording.reader import Recording
from clapboard.recording.storage.blocks import Block, BlockEncoding, BlockReader, decompress_message
from clapboard.recording.topic import Topic
from clapboard.recording.writer import RecordingWriter

# The fields that directly precede the payload in an MCAP message record: sequence number, log time, publish time.
_MCAP_MESSAGE_FIELDS = struct.Struct("<IQQ")
# Index records are converted to Python objects in batches of this size, which bounds memory use.
_BATCH_MESSAGE_COUNT = 10_000
_PROGRESS_INTERVAL_MESSAGES = 1000
# The names of each QoS policy's values, in the order of their numbers.
_QOS_POLICY_NAMES = {
    "history": ("system_default", "keep_last", "keep_all", "unknown"),
    "reliability": ("system_default", "reliable", "best_effort", "unknown"),
    "durability": ("system_default", "transient_local", "volatile", "unknown"),
    "liveliness": ("system_default", "automatic", "manual_by_node", "manual_by_topic", "unknown"),
}


class RepairResult(NamedTuple):
    """The numbers of messages that were copied, and that were excluded because they fail their checksum."""

    copied_count: int
    corrupt_count: int


def repair_recording(
    recording: Recording,
    output_directory: Path,
    progress: Progress = ignore_progress,
    write_extra_files: Callable[[Path], None] | None = None,
) -> RepairResult:
    """Write the messages of `recording` as a valid MCAP bag in `output_directory`, which must be new or empty.

    `write_extra_files` is called with the finished copy's temporary directory.
    The directory appears only if the copy succeeds. Raises ClapboardError unless every topic is CDR-encoded.
    """
    topics = [*recording.topics.values(), *recording.mismatched_type_topics]
    _require_cdr_encoding(topics)
    validate_output_directory(output_directory, [recording.path], "recording")
    output_directory = output_directory.resolve()
    with create_atomically(output_directory) as temporary_directory:
        # The writer names its files after their directory, so it gets a subdirectory with the final name.
        bag_directory = temporary_directory / output_directory.name
        with RecordingWriter(
            bag_directory,
            recording.rig_text,
            recording.calibration_text,
            is_clapboard_recording=recording.is_clapboard_recording,
        ) as writer:
            result = _copy_messages(recording.files, topics, writer, progress)
            writer.write_loss_counts({topic.name: topic.lost_count for topic in recording.topics.values()})
            for name, record in recording.session_records.items():
                writer.write_metadata(name, record)
        for path in list(bag_directory.iterdir()):
            path.replace(temporary_directory / path.name)
        bag_directory.rmdir()
        if write_extra_files:
            write_extra_files(temporary_directory)
    return result


def _require_cdr_encoding(topics: Sequence[Topic]) -> None:
    for topic in topics:
        if topic.channel.encoding != CDR:
            raise ClapboardError(
                f"repair writes ROS 2 bags, and {topic.name} is encoded as '{topic.channel.encoding}'.",
                "Export reads the recording as it is; for other tools, use `rosbag reindex` (ROS 1) or `mcap recover`.",
            )


def _copy_messages(
    file_paths: Sequence[Path], topics: Sequence[Topic], writer: RecordingWriter, progress: Progress
) -> RepairResult:
    """Copy the messages of `topics` to `writer`, file by file. Corrupt messages are counted and skipped."""
    topic_ids = [
        writer.add_topic(topic.name, topic.type_name, topic.channel.definition, _convert_qos_names(topic.channel.qos))
        for topic in topics
    ]
    total_count, copied_count, corrupt_count = sum(map(len, topics)), 0, 0
    for path in file_paths:
        for topic_index, message in _iter_file_messages(path, topics):
            if message is None:
                corrupt_count += 1
                continue
            writer.write_messages(topic_ids[topic_index], (message,))
            copied_count += 1
            if copied_count % _PROGRESS_INTERVAL_MESSAGES == 0:
                progress("Copying", copied_count, total_count)
    return RepairResult(copied_count, corrupt_count)


def _convert_qos_names(qos: str) -> str:
    """Replace the policy names in the YAML text `qos` with numbers, as the copy's metadata version requires."""
    for policy, names in _QOS_POLICY_NAMES.items():
        for number, name in enumerate(names):
            qos = qos.replace(f"{policy}: {name}", f"{policy}: {number}")
    return qos


def _iter_file_messages(path: Path, topics: Sequence[Topic]) -> Iterator[tuple[int, ReceivedMessage | None]]:
    """Yield (index in `topics`, message) for each message in the file at `path`; the message is None if it is corrupt.

    Messages come in file order, so that each block is decompressed once.
    """
    parts = {index: part for index, topic in enumerate(topics) for part in topic.parts if part.path == path}
    if not parts:
        return
    blocks = next(iter(parts.values())).blocks
    topic_indexes = np.repeat(list(parts), [len(part.messages) for part in parts.values()])
    block_indexes, offsets, sizes, receive_times_ns = (
        np.concatenate([part.messages[name] for part in parts.values()])
        for name in ("block", "offset", "size", "receive_ns")
    )
    file_order = np.lexsort((offsets, blocks["start"][block_indexes]))
    zstd = zstandard.ZstdDecompressor()
    with closing(BlockReader(path)) as reader:
        for start in range(0, len(file_order), _BATCH_MESSAGE_COUNT):
            rows = file_order[start : start + _BATCH_MESSAGE_COUNT]
            batch_blocks = {index: Block._make(blocks[index].item()) for index in set(block_indexes[rows].tolist())}
            columns = (
                column[rows].tolist() for column in (topic_indexes, block_indexes, offsets, sizes, receive_times_ns)
            )
            for topic_index, block_index, offset, size_bytes, receive_ns in zip(*columns, strict=True):
                block = batch_blocks[block_index]
                if not reader.is_intact(block):
                    yield topic_index, None
                    continue
                if block.encoding == BlockEncoding.SQLITE_ROWS:
                    stored_payload, sequence, publish_ns = reader.read_bytes(block, offset, size_bytes), 0, receive_ns
                else:
                    field_bytes = _MCAP_MESSAGE_FIELDS.size
                    record = reader.read_bytes(block, offset - field_bytes, size_bytes + field_bytes)
                    sequence, _, publish_ns = _MCAP_MESSAGE_FIELDS.unpack_from(record)
                    stored_payload = record[field_bytes:]
                payload = bytes(decompress_message(stored_payload, zstd))
                # MCAP stores times as unsigned integers.
                yield topic_index, ReceivedMessage(payload, max(0, receive_ns), max(0, publish_ns), sequence)
