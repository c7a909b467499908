"""Writes a recording: a rosbag2 directory of MCAP files, each of which embeds the rig and the calibration."""

import os
import secrets
import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from clapboard.common.files.operations import write_atomically
from clapboard.common.files.user_files import dump_yaml
from clapboard.errors import ClapboardError
from clapboard.messages.protocol import recording_format
from clapboard.messages.schema import format_dependency_section
from clapboard.messages.streams import ReceivedMessage
from clapboard.recording.storage.mcap.writer import McapWriter

DEFAULT_SPLIT_BYTES = 4 * 10**9
# The newest version of metadata.yaml that Humble reads. Later distributions read it too.
ROSBAG2_METADATA_VERSION = 5
# Every static transform broadcaster latches its own message, so /tf_static repeats this many in each split.
MAX_REPEATED_STATIC_TRANSFORMS = 1000
# When more than this is written between syncs, as with raw video, the synced pages are dropped from the page cache.
# They would otherwise evict everything else.
MAX_UNSYNCED_BYTES = 32 << 20

_CLOCK_PAIRS_SCHEMA = (
    "MultiArrayLayout layout\nint64[] data"
    + format_dependency_section("std_msgs/MultiArrayLayout", "MultiArrayDimension[] dim\nuint32 data_offset")
    + format_dependency_section("std_msgs/MultiArrayDimension", "string label\nuint32 size\nuint32 stride\n")
)
# A little-endian CDR Int64MultiArray up to its values: 0 dimensions, data offset 0, 2 values, and padding.
_CLOCK_PAIR_PREFIX = b"\0\1\0\0" + struct.pack("<IIII", 0, 0, 2, 0)


def generate_recording_path(parent_directory: Path) -> Path:
    """Return a path for a new recording, named by the local time and a random suffix. It is not created."""
    return parent_directory.expanduser().absolute() / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"


@dataclass
class _TopicState:
    name: str
    type_name: str
    schema_text: str
    qos: str
    # How many of the latest distinct messages are repeated at the start of each later file.
    max_latched_count: int
    # Those messages by payload, oldest first.
    latched_messages: dict[bytes, ReceivedMessage] = field(default_factory=dict)


class _ClosedFile(NamedTuple):
    name: str
    start_ns: int
    end_ns: int
    message_count: int


class RecordingWriter:
    """Writes a recording into `directory`, which must be new or empty, and starts a new file after `split_bytes`.

    Messages reach the kernel on `flush` and the disk on `sync`. `close` writes metadata.yaml; as a context manager,
    the writer also closes after an exception. Only `sync` may be called from another thread.

    With `is_clapboard_recording` false, Clapboard's metadata record is omitted, as for a copy of another tool's bag.
    """

    def __init__(
        self,
        directory: Path,
        rig_text: str | None = None,
        calibration_text: str | None = None,
        split_bytes: int = DEFAULT_SPLIT_BYTES,
        is_clapboard_recording: bool = True,
    ) -> None:
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        if any(self.directory.iterdir()):
            raise ClapboardError(
                f"{directory} is not empty, and a recording is never overwritten.", "Choose a new directory."
            )
        self._is_clapboard_recording = is_clapboard_recording
        self._clapboard_record = {
            recording_format.FORMAT_VERSION_KEY: str(recording_format.RECORDING_FORMAT_VERSION),
            recording_format.RECORDED_AS_KEY: os.fsencode(self.directory.name).decode(errors="replace"),
            recording_format.RIG_KEY: rig_text or "",
            recording_format.CALIBRATION_KEY: calibration_text or "",
        }
        self._split_bytes = split_bytes
        self._topics: dict[int, _TopicState] = {}
        self._clock_pairs_topic_id: int | None = None
        # The latest metadata record of each name, which each later file repeats.
        self._records: dict[str, Mapping[str, str]] = {}
        self._closed_files: list[_ClosedFile] = []
        self._closed_message_counts: Counter[int] = Counter()
        self._closed_bytes = self._synced_bytes = 0
        # Duplicated descriptors of closed files and of the directory. The next `sync` syncs and closes each.
        self._unsynced_descriptors: list[int] = []
        self._sync_lock = threading.Lock()
        self._file: McapWriter | None = None
        self._open_next_file()

    def __enter__(self) -> "RecordingWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def written_counts(self) -> dict[str, int]:
        """By topic name, the number of messages that have reached the kernel and so survive a crash of this process."""
        counts_by_id = self._closed_message_counts + (self._file.message_counts if self._file else Counter())
        counts_by_name: Counter[str] = Counter()
        for topic_id, topic in self._topics.items():
            counts_by_name[topic.name] += counts_by_id[topic_id]
        return dict(counts_by_name)

    @property
    def written_bytes(self) -> int:
        """The total size of all files."""
        file = self._file  # Read once, because `sync` calls this from another thread.
        return self._closed_bytes + (file.size_bytes if file else 0)

    @property
    def needs_sync(self) -> bool:
        """Whether more than MAX_UNSYNCED_BYTES have been written since the last `sync` started."""
        return self.written_bytes - self._synced_bytes > MAX_UNSYNCED_BYTES

    def add_topic(self, name: str, type_name: str, schema_text: str, qos: str = "", is_latched: bool = False) -> int:
        """Declare a topic and return its id. If `is_latched`, its latest message is repeated in each later file."""
        if not is_latched or recording_format.is_marks_topic(name):  # A repeated mark would count as a new event.
            max_latched_count = 0
        else:
            max_latched_count = MAX_REPEATED_STATIC_TRANSFORMS if name.endswith("tf_static") else 1
        topic_id, topic = len(self._topics) + 1, _TopicState(name, type_name, schema_text, qos, max_latched_count)
        self._declare_topic(topic_id, topic)
        self._topics[topic_id] = topic
        return topic_id

    def write_message(self, topic_id: int, payload: bytes, receive_ns: int, publish_ns: int, sequence: int = 0) -> None:
        """Append one serialized message to the topic `topic_id`."""
        self.write_messages(topic_id, (ReceivedMessage(payload, int(receive_ns), int(publish_ns), int(sequence)),))

    def write_messages(self, topic_id: int, messages: Sequence[ReceivedMessage]) -> None:
        """Append `messages` to the topic `topic_id`, first starting a new file if the current one is full."""
        file = self._require_open_file()
        if messages and file.size_bytes >= self._split_bytes and file.message_counts:
            file = self._split_file(messages[0].receive_ns)
        file.add_messages(topic_id, messages)
        topic = self._topics[topic_id]
        if topic.max_latched_count:
            for message in messages:
                topic.latched_messages.pop(message.payload, None)
                topic.latched_messages[message.payload] = message
                if len(topic.latched_messages) > topic.max_latched_count:
                    del topic.latched_messages[next(iter(topic.latched_messages))]

    def write_clock_pair(self, monotonic_ns: int, wall_ns: int) -> None:
        """Append one simultaneous reading of both clocks to the clock pairs topic."""
        if self._clock_pairs_topic_id is None:
            self._clock_pairs_topic_id = self.add_topic(
                recording_format.CLOCK_PAIRS_TOPIC, recording_format.CLOCK_PAIRS_TYPE, _CLOCK_PAIRS_SCHEMA
            )
        payload = _CLOCK_PAIR_PREFIX + struct.pack("<qq", monotonic_ns, wall_ns)
        self.write_message(self._clock_pairs_topic_id, payload, wall_ns, wall_ns)

    def write_loss_counts(self, loss_counts: Mapping[str, int]) -> None:
        """Store each topic's count of lost messages since the recording began, if any count has changed."""
        record = {topic: str(count) for topic, count in loss_counts.items() if count}
        self.write_metadata(recording_format.LOSSES_NAME, record)

    def write_metadata(self, name: str, record: Mapping[str, str]) -> None:
        """Store `record` as the metadata record `name` of this file and each later one, if it has changed."""
        if record != self._records.get(name, {}):
            self._require_open_file().add_metadata(name, record)
            self._records[name] = record

    def flush(self) -> None:
        """Pass all buffered messages to the kernel."""
        self._require_open_file().flush()

    def sync(self) -> None:
        """Block until everything that was flushed is on disk, and so survives a power failure."""
        with self._sync_lock:
            descriptors, self._unsynced_descriptors = self._unsynced_descriptors, []
            if self._file:
                descriptors.append(os.dup(self._file.descriptor))
            drops_page_cache = self.needs_sync and sys.platform == "linux"
            self._synced_bytes = self.written_bytes
        try:
            for descriptor in descriptors:
                os.fsync(descriptor)
                if drops_page_cache:
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def close(self) -> None:
        """Flush, close and sync the current file, and write metadata.yaml. Does nothing if already closed."""
        if self._file is None:
            return
        try:
            self.flush()
        finally:
            self._close_file()
            self.sync()
            write_atomically(self.directory / "metadata.yaml", dump_yaml(self._build_rosbag2_metadata()))

    def _require_open_file(self) -> McapWriter:
        if self._file is None:
            raise ValueError(f"The recording in {self.directory} is closed")
        return self._file

    def _declare_topic(self, topic_id: int, topic: _TopicState) -> None:
        is_image = topic.type_name in recording_format.IMAGE_TYPES
        self._require_open_file().add_channel(
            topic_id, topic.name, topic.type_name, topic.schema_text, topic.qos, is_image
        )

    def _open_next_file(self) -> McapWriter:
        file = McapWriter(self.directory / f"{self.directory.resolve().name}_{len(self._closed_files)}.mcap")
        with self._sync_lock:
            self._file = file
            # The new directory entry is durable only once the directory itself is synced.
            self._unsynced_descriptors.append(os.open(self.directory, os.O_RDONLY))
        if self._is_clapboard_recording:
            file.add_metadata(recording_format.METADATA_NAME, self._clapboard_record)
        return file

    def _close_file(self) -> None:
        file = self._require_open_file()
        with self._sync_lock:
            self._file = None
            self._unsynced_descriptors.append(os.dup(file.descriptor))
        file.close()
        self._closed_message_counts += file.message_counts
        self._closed_bytes += file.size_bytes
        self._closed_files.append(_ClosedFile(file.path.name, file.start_ns, file.end_ns, file.message_counts.total()))

    def _split_file(self, receive_ns: int) -> McapWriter:
        """Close the current file and return the next, which repeats the latched messages at time `receive_ns`."""
        self.flush()
        self._close_file()
        file = self._open_next_file()
        for topic_id, topic in self._topics.items():
            self._declare_topic(topic_id, topic)
            # The unchanged publish time and sequence number distinguish a repeat from a new message.
            repeats = [message._replace(receive_ns=receive_ns) for message in topic.latched_messages.values()]
            file.add_messages(topic_id, repeats)
        for name, record in self._records.items():
            file.add_metadata(name, record)
        return file

    def _build_rosbag2_metadata(self) -> dict[str, Any]:
        nonempty_files = [file for file in self._closed_files if file.message_count]
        start_ns = min((file.start_ns for file in nonempty_files), default=0)
        end_ns = max((file.end_ns for file in nonempty_files), default=0)
        topics = [
            {
                "topic_metadata": {
                    "name": topic.name,
                    "type": topic.type_name,
                    "serialization_format": "cdr",
                    "offered_qos_profiles": topic.qos,
                },
                "message_count": self._closed_message_counts[topic_id],
            }
            for topic_id, topic in self._topics.items()
        ]
        files = [
            {"path": file.name, **_build_extent_metadata(file.start_ns, file.end_ns, file.message_count)}
            for file in self._closed_files
        ]
        return {
            "rosbag2_bagfile_information": {
                "version": ROSBAG2_METADATA_VERSION,
                "storage_identifier": "mcap",
                **_build_extent_metadata(start_ns, end_ns, self._closed_message_counts.total()),
                "topics_with_message_count": topics,
                "compression_format": "",
                "compression_mode": "",
                "relative_file_paths": [file.name for file in self._closed_files],
                "files": files,
            }
        }


def _build_extent_metadata(start_ns: int, end_ns: int, message_count: int) -> dict[str, Any]:
    """Return the metadata.yaml keys that give the time range and message count of a bag or of one file."""
    return {
        "starting_time": {"nanoseconds_since_epoch": start_ns},
        "duration": {"nanoseconds": end_ns - start_ns},
        "message_count": message_count,
    }
