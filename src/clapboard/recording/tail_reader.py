"""Follows a Clapboard recording while it is written. Each poll reads only new data, and old records can be evicted."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from clapboard.messages.schema_resolver import SchemaResolver
from clapboard.recording.reader import Recording
from clapboard.recording.storage.blocks import BLOCK_DTYPE, Records
from clapboard.recording.storage.file_index import MESSAGE_DTYPE, CommittedPrefix, FileIndex, IndexBuilder
from clapboard.recording.storage.indexer import flag_repeated_images
from clapboard.recording.storage.mcap.scanner import scan_mcap

# How many old messages eviction retains of a topic that is published only on change. Covers several publishers.
HELD_MESSAGE_COUNT = 64


class _GrowingFile:
    """The index of one MCAP file, as a committed part that only grows and a pending part that each poll replaces."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._committed_offset = 0
        # Serialized records. A bytearray grows at its end and shrinks at its start without being copied.
        self._committed_blocks = bytearray()
        self._committed_records: dict[int, bytearray] = {}
        # All declarations, with the blocks and records that the last poll found after `_committed_offset`.
        self._pending = FileIndex()

    def poll_file(self, resolver: SchemaResolver) -> None:
        """Scan the file from the committed offset to its current end."""
        empty_channels = {
            channel_id: replace(channel, messages=channel.messages[:0])
            for channel_id, channel in self._pending.channels.items()
        }
        previous_prefix = CommittedPrefix(self._committed_offset, block_count=0)
        declarations = FileIndex(
            empty_channels,
            metadata=self._pending.metadata,
            schemas=self._pending.schemas,
            committed_prefix=previous_prefix,
        )
        builder = IndexBuilder(self.path, resolver, declarations)
        with self.path.open("rb", buffering=0) as file:
            scan_mcap(builder, file.fileno())
        index = self._pending = builder.build_index()

        # The scan numbered its blocks from 0. Renumber them to follow the blocks committed earlier.
        first_block_index = len(self._committed_blocks) // BLOCK_DTYPE.itemsize
        self._committed_offset, block_count = index.committed_prefix or previous_prefix
        self._committed_blocks += index.blocks[:block_count].tobytes()
        index.blocks = index.blocks[block_count:]
        for channel_id, channel in index.channels.items():
            committed_records = self._committed_records.setdefault(channel_id, bytearray())
            if len(records := channel.messages):
                is_committed = records["block"] < block_count
                records["block"] += first_block_index
                committed_records += records[is_committed].tobytes()
                channel.messages = records[~is_committed]

    def commit_pending_records(self) -> None:
        """Treat everything found so far as committed. Call this once the file is closed."""
        self._committed_blocks += self._pending.blocks.tobytes()
        self._pending.blocks = self._pending.blocks[:0]
        for channel_id, channel in self._pending.channels.items():
            self._committed_records[channel_id] += channel.messages.tobytes()
            channel.messages = channel.messages[:0]

    def find_channel_ids(self, topic: str) -> list[int]:
        """Return the ids of the channels of `topic`."""
        return [channel_id for channel_id, channel in self._pending.channels.items() if channel.topic == topic]

    def get_records(self, channel_id: int, max_committed_count: int | None = None) -> Records:
        """Return a copy of a channel's last `max_committed_count` committed records, or all, and its pending ones."""
        pending, committed = self._pending.channels[channel_id].messages, self._committed_records[channel_id]
        start = 0 if max_committed_count is None else max(0, len(committed) - max_committed_count * pending.itemsize)
        return np.frombuffer(committed[start:] + pending.tobytes(), pending.dtype)

    def evict_messages(self, before_ns: int, held_topics: Collection[str], satisfied_topics: set[str]) -> bool:
        """Drop index records received before `before_ns`, and return whether any record remains.

        Retains the last record of each topic, or the last HELD_MESSAGE_COUNT for `held_topics`. Topics in
        `satisfied_topics` retain none, because a newer file has theirs. That set is updated in place.
        """
        for channel_id, records in self._committed_records.items():
            channel = self._pending.channels[channel_id]
            dtype = channel.messages.dtype
            old_count = int(np.searchsorted(np.frombuffer(records, dtype)["receive_ns"], before_ns))
            if channel.topic in satisfied_topics:
                retained_count = 0
            else:
                retained_count = HELD_MESSAGE_COUNT if channel.topic in held_topics else 1
            del records[: max(0, old_count - retained_count) * dtype.itemsize]
            if old_count >= retained_count:
                satisfied_topics.add(channel.topic)
        return any(self._committed_records.values()) or bool(len(self._pending.blocks))

    def build_index(self) -> FileIndex:
        """Return a snapshot of the committed and pending records."""
        pending = self._pending
        channels = {
            channel_id: replace(channel, messages=self.get_records(channel_id))
            for channel_id, channel in pending.channels.items()
        }
        blocks = np.frombuffer(self._committed_blocks + pending.blocks.tobytes(), BLOCK_DTYPE)
        prefix = CommittedPrefix(self._committed_offset, len(blocks))
        return replace(pending, channels=channels, blocks=blocks, defects=[], committed_prefix=prefix)


class TailReader:
    """Follows the recording in `directory` across its splits. Topic names must be spelled as in the recording."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._resolver = SchemaResolver()
        self._split_index = 0
        self._files = [_GrowingFile(self._get_split_path(0))]

    def poll_files(self) -> None:
        """Index what has been written since the previous call. Raises OSError if the first file does not exist."""
        while True:
            # Checked before the scan: the writer closes a file before it creates the next, so no data is missed.
            is_closed = self._get_split_path(self._split_index + 1).exists()
            self._files[-1].poll_file(self._resolver)
            if not is_closed:
                return
            self._files[-1].commit_pending_records()
            self._split_index += 1
            self._files.append(_GrowingFile(self._get_split_path(self._split_index)))

    def get_latest_records(self, topic: str, count: int) -> Records:
        """Return the index records of the last `count` messages of `topic`, oldest first."""
        records: Records = np.zeros(0, MESSAGE_DTYPE)
        for file in reversed(self._files):
            for channel_id in file.find_channel_ids(topic):
                older_records = file.get_records(channel_id, count)
                if not len(records):
                    records = older_records
                elif older_records.dtype == records.dtype:
                    records = np.concatenate([older_records, records])
            if len(records) >= count:
                break
        return records[-count:]

    def evict_messages(self, before_ns: int, held_topics: Collection[str]) -> None:
        """Drop the index records received before `before_ns`, so that memory use stays bounded.

        Each topic retains its last such record, and each of `held_topics` its last HELD_MESSAGE_COUNT.
        """
        satisfied_topics: set[str] = set()
        retained_files = [
            file
            for file in reversed(self._files)
            if file.evict_messages(before_ns, held_topics, satisfied_topics) or file is self._files[-1]
        ]
        self._files = retained_files[::-1]

    def build_recording(self, detect_repeats: bool = True) -> Recording:
        """Return a snapshot of the messages that have not been evicted.

        `detect_repeats` fills in `ImageStream.is_repeated`, at the cost of reading images with equal fingerprints.
        """
        indexes = {file.path: file.build_index() for file in self._files}
        if detect_repeats:
            for path, index in indexes.items():
                flag_repeated_images(path, index, checked_counts={})
        return Recording(self.directory, indexes, warnings=())

    def _get_split_path(self, split_index: int) -> Path:
        directory = self.directory.resolve()
        return directory / f"{directory.name}_{split_index}.mcap"
