"""Opens a recording of any supported format, and gives access to its topics.

Opening builds an index of every message's times and location on disk. Payloads are read only on request.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from clapboard.common.arrays import NS_PER_S, Ints
from clapboard.common.cache.disk_cache import compute_digest
from clapboard.common.limits import MAX_MESSAGES, require_within_limit
from clapboard.common.text import format_truncated_list
from clapboard.errors import ClapboardError, format_choices, require_known_version
from clapboard.messages.deserializer import ArrayOffset, Buffer, FieldOffset, FieldTree, MalformedMessageError
from clapboard.messages.field_path import resolve_field_path
from clapboard.messages.image_message import find_corruption
from clapboard.messages.protocol import recording_format
from clapboard.messages.schema_resolver import SchemaResolver
from clapboard.messages.streams import ImageStream, NumericData
from clapboard.recording.channel_merging import merge_channels
from clapboard.recording.discovery import find_bag_files, require_bag_path
from clapboard.recording.image_reader import read_images
from clapboard.recording.numeric_cache import load_numeric_source
from clapboard.recording.storage.file_index import FileIndex
from clapboard.recording.storage.indexer import index_file
from clapboard.recording.topic import Topic, TopicKind

if TYPE_CHECKING:
    from clapboard.rig.features import Source

# An unclosed file that has not been modified for this long is no longer being recorded.
GROWING_FILE_TIMEOUT_S = 10
_CONTENT_ID_LENGTH = 16
_MAX_LISTED_ITEMS = 8
_MAX_CHUNK_DURATION_NS = 24 * 3600 * NS_PER_S
_MAX_TIME_NS = 2**62
# Every decimal number of up to this many digits fits an int64.
_MAX_INTEGER_DIGITS = 18

_Decoded = TypeVar("_Decoded")


def open_recording(path: Path | str, msg_directories: Sequence[Path | str] = ()) -> "Recording":
    """Index the bag directory or file at `path`. Raises ClapboardError if it holds no readable message.

    A truncated or corrupt bag gives the messages that can be recovered, with an entry in `Recording.warnings`.
    `msg_directories` contain .msg files for the types that the bag does not define.
    """
    path = require_bag_path(Path(path))
    file_paths, warnings = find_bag_files(path)
    resolver, indexes, message_count = SchemaResolver(msg_directories), {}, 0
    for file_path in file_paths:
        index = indexes[file_path.resolve()] = index_file(file_path, resolver)
        message_count += index.count_messages()
        require_within_limit(message_count, MAX_MESSAGES, f"The number of messages in {path}")
        warnings += [f"{file_path.name} {defect}. {_format_recovered_messages(index)}" for defect in index.defects]
    if not message_count:
        raise ClapboardError(" ".join([f"{path} holds no messages.", *warnings]))
    return Recording(path, indexes, warnings)


class Recording:
    """An indexed recording. Use `open_recording` to create one.

    A topic name matches with or without its leading slash. A relative name also matches in a namespace, if it does so
    in only one.

    Attributes:
        files: The real path of each bag file, in order.
        name: The name of the directory, or of the file without its extension.
        content_id: A digest of the content, which does not change when the recording is moved or copied.
        signature: A key for cached results, which changes with the files. None while the recording grows.
        rig_text, calibration_text: The embedded YAML files, or None.
        task: The task that another recorder stored in the file's metadata, or None.
        session_records: By name, the metadata records on the middleware and on topics that were not recorded.
        topics: By name, including topics without messages.
        mismatched_type_topics: Messages whose type differs from the most frequent type on their topic.
        start_ns, end_ns: The earliest and latest receive time.
    """

    def __init__(self, path: Path, indexes: Mapping[Path, FileIndex], warnings: Sequence[str]) -> None:
        self.path = path
        self.files = tuple(indexes)
        self.name = path.resolve().name if path.is_dir() else path.name.removesuffix(".zstd").rsplit(".", 1)[0]
        self.content_id = compute_digest(*(index.content_id for index in indexes.values()))[:_CONTENT_ID_LENGTH]
        is_growing = any(
            index.committed_prefix and time.time() - file_path.stat().st_mtime < GROWING_FILE_TIMEOUT_S
            for file_path, index in indexes.items()
        )
        # Values decoded from a growing recording are not cached, because the entry would be stale at once.
        self.signature = None if is_growing else compute_digest(*(index.signature for index in indexes.values()))

        metadata = {name: record for index in indexes.values() for name, record in index.metadata.items()}
        self.is_clapboard_recording = recording_format.METADATA_NAME in metadata
        clapboard_record = metadata.get(recording_format.METADATA_NAME, {})
        version = _parse_integer_or_zero(clapboard_record.get(recording_format.FORMAT_VERSION_KEY, ""))
        require_known_version(version, recording_format.RECORDING_FORMAT_VERSION, str(path))
        self.rig_text = clapboard_record.get(recording_format.RIG_KEY) or None
        self.calibration_text = clapboard_record.get(recording_format.CALIBRATION_KEY) or None
        tasks = (metadata.get(name, {}).get(key, "") for name, key in recording_format.EXTERNAL_TASK_KEYS.items())
        self.task = next(filter(None, map(str.strip, tasks)), None)

        self.session_records = {name: metadata.get(name, {}) for name in recording_format.SESSION_RECORD_NAMES}
        losses_record = metadata.get(recording_format.LOSSES_NAME, {})
        loss_counts = {name: _parse_integer_or_zero(text) for name, text in losses_record.items()}
        merged = merge_channels(indexes, loss_counts, self.is_clapboard_recording)
        self.topics: Mapping[str, Topic] = merged.by_name
        self.mismatched_type_topics = tuple(merged.mismatched_type_topics)
        self._opening_warnings = tuple(warnings) + tuple(
            f"{topic.name} also has {len(topic)} messages of {topic.type_name}, which are not used."
            for topic in self.mismatched_type_topics
        )
        self._opening_warnings += tuple(
            f"The recorder could not record all of {name}. {reason}"
            for name, reason in self.session_records[recording_format.UNRECORDED_NAME].items()
        )
        receive_times_ns = [part.messages["receive_ns"] for topic in self.topics.values() for part in topic.parts]
        self.start_ns = min((int(times_ns.min()) for times_ns in receive_times_ns), default=0)
        self.end_ns = max((int(times_ns.max()) for times_ns in receive_times_ns), default=0)
        for index in indexes.values():
            self._add_corrupt_ranges(index)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Sentences for the user about missing, corrupt or unused data. Reading a topic can reveal more corruption."""
        return (*self._opening_warnings, *filter(None, [self._format_corruption_warning()]))

    @cached_property
    def clock_pairs(self) -> Ints:
        """[n, 2]: monotonic_ns and wall_ns, read at one instant on the recorder's computer."""
        return self._read_integer_pairs(recording_format.CLOCK_PAIRS_TOPIC, "data")[:, 1:]

    @cached_property
    def sim_clock(self) -> Ints:
        """[n, 2]: the receive time of each /clock message, and the simulated time that it holds, in nanoseconds."""
        receive_ns, seconds, nanoseconds = self._read_integer_pairs(recording_format.SIM_CLOCK_TOPIC, "clock").T
        return np.stack([receive_ns, seconds * NS_PER_S + nanoseconds], axis=1)

    def find_topic(self, name: str) -> Topic | None:
        """Return the topic called `name`, or None if there is none or a relative `name` matches several."""
        matches = self._find_matching_topics(name)
        return matches[0] if len(matches) == 1 else None

    def get_topic(self, name: str) -> Topic:
        """Return the topic called `name`. Raises ClapboardError, listing the choices, unless exactly one matches."""
        matches = self._find_matching_topics(name)
        if len(matches) > 1:
            raise ClapboardError(
                f"'{name}' matches several topics of {self.path}: {', '.join(topic.name for topic in matches)}.",
                "Write the full topic name.",
            )
        if not matches:
            choices = format_choices(name, self._list_nonempty_topic_names(), "topics")
            raise ClapboardError(f"{self.path} has no topic '{name}'.", choices)
        return matches[0]

    def read_numeric_source(self, source: "Source") -> NumericData:
        """Return all samples of `source`. Raises ClapboardError if its topic or one of its columns has none."""
        topic = self._require_nonempty_topic(source.topic)
        if topic.kind is TopicKind.IMAGE and not source.fields:
            raise ClapboardError(
                f"{topic.name} holds images.", "Name its feature observation.images.<camera> in the rig."
            )
        return load_numeric_source(topic, source, self.signature)

    def get_image_stream(self, name: str) -> ImageStream:
        """Return the frames of the camera topic `name`. Raises ClapboardError if it has no valid image."""
        topic = self._require_nonempty_topic(name)
        topic.require_decodable()
        if not topic.channel.is_image:
            camera_names = [
                other.name for other in self.topics.values() if other.kind is TopicKind.IMAGE and len(other)
            ]
            raise ClapboardError(
                f"{topic.name} holds {topic.type_name}, not images.", format_choices(name, camera_names, "cameras")
            )
        stream = topic.image_stream
        if stream.is_corrupt.all():
            reason = find_corruption(next(read_images(stream.refs.select_frames(slice(1)))))
            raise ClapboardError(f"Every image of {topic.name} is corrupt: {reason}.")
        return stream

    def iter_messages(self, name: str) -> Iterator[tuple[int, Any]]:
        """Yield (receive_ns, message) for topic `name`, with fields as attributes. Malformed messages are skipped."""
        topic = self.get_topic(name)
        yield from _iter_decoded_messages(topic, topic.codec.decode_message)

    def read_texts(self, name: str, field: str | None = None) -> list[tuple[int, str]]:
        """Return (receive_ns, text) per message of topic `name`, from the path `field` or its first string field."""
        topic = self.get_topic(name)
        trees = _iter_decoded_messages(topic, topic.codec.read_values)
        return [(receive_ns, _require_text(topic, tree, field)) for receive_ns, tree in trees]

    def read_marks(self) -> list[tuple[int, str]]:
        """Return (receive_ns, JSON text) for each mark in any namespace, in arrival order."""
        names = [name for name in self._list_nonempty_topic_names() if recording_format.is_marks_topic(name)]
        marks = [mark for name in names for mark in self.read_texts(name)]
        # One topic is already in arrival order, which sorting would break after a backward clock step.
        return sorted(marks, key=lambda mark: mark[0]) if len(names) > 1 else marks

    def _add_corrupt_ranges(self, index: FileIndex) -> None:
        """Add the corruption that the scan of one file found to the topics that it affects."""
        file_start_ns, file_end_ns = index.compute_time_range_ns() or (self.start_ns, self.end_ns)
        for chunk in index.corrupt_chunks:
            start_ns, end_ns = chunk.start_ns, chunk.end_ns
            # A corrupt header can hold any times.
            if not 0 <= end_ns - start_ns <= _MAX_CHUNK_DURATION_NS or end_ns > _MAX_TIME_NS:
                start_ns, end_ns = file_start_ns, file_end_ns
            for channel_id in index.channels.keys() & (chunk.channel_ids or index.channels):
                self.topics[index.channels[channel_id].topic].corrupt_ranges_ns.add((start_ns, end_ns))

    def _format_corruption_warning(self) -> str:
        """Return the times and the topics of the corruption that is known so far, or "" if there is none."""
        topics = [topic for topic in self.topics.values() if topic.corrupt_ranges_ns]
        if not topics:
            return ""
        ranges = dict.fromkeys(
            " to ".join(f"{(time_ns - self.start_ns) / NS_PER_S:.2f}" for time_ns in range_ns) + " s"
            for range_ns in sorted(range_ns for topic in topics for range_ns in topic.corrupt_ranges_ns)
        )
        names = format_truncated_list((topic.name for topic in topics), _MAX_LISTED_ITEMS)
        warning = f"Messages of {names} are corrupt at {format_truncated_list(ranges, _MAX_LISTED_ITEMS)}."
        if any(recording_format.is_marks_topic(topic.name) for topic in topics):
            warning += " Marks may be lost there, and takes with them."
        return warning

    def _read_integer_pairs(self, name: str, field: str) -> Ints:
        """Return [n, 3]: receive_ns and the two integers in `field`, per message. A float64 would round them."""
        topic = self.find_topic(name)
        if topic is None or topic.decode_error:
            return np.zeros((0, 3), np.int64)
        table, is_valid = np.zeros((len(topic), 3), np.int64), np.zeros(len(topic), bool)
        table[:, 0] = topic.times.receive_ns
        for message_indexes, payloads in topic.iter_batches():
            for group in topic.codec.group_by_layout(payloads, errors={}):
                node = group.tree.get(field)
                pair = list(node.values()) if isinstance(node, dict) else node
                if not isinstance(pair, list | ArrayOffset) or len(pair) != 2:
                    continue
                if isinstance(pair[0], FieldOffset) and isinstance(pair[1], FieldOffset):
                    rows = message_indexes[group.indexes]
                    table[rows, 1], table[rows, 2] = group.read_field(pair[0]), group.read_field(pair[1])
                    is_valid[rows] = True
        return table[is_valid]

    def _find_matching_topics(self, name: str) -> list[Topic]:
        for spelling in (name, name[1:] if name.startswith("/") else f"/{name}"):
            if spelling in self.topics:
                return [self.topics[spelling]]
        matches = [topic for topic in self.topics.values() if topic.name.endswith(f"/{name}")]
        return [topic for topic in matches if len(topic)] or matches

    def _list_nonempty_topic_names(self) -> list[str]:
        return [name for name, topic in self.topics.items() if len(topic)]

    def _require_nonempty_topic(self, name: str) -> Topic:
        if not len(topic := self.get_topic(name)):
            choices = format_choices("", self._list_nonempty_topic_names(), "topics with messages")
            advice = self._format_corruption_warning() if topic.corrupt_ranges_ns else choices
            raise ClapboardError(f"{topic.name} has no messages in {self.path}.", advice)
        return topic


def _iter_decoded_messages(topic: Topic, decode: Callable[[Buffer], _Decoded]) -> Iterator[tuple[int, _Decoded]]:
    """Yield (receive_ns, decode(payload)) for each message of `topic` that is not malformed."""
    for receive_ns, payload in topic.iter_payloads():
        try:
            message = decode(payload)
        except MalformedMessageError:
            continue
        yield receive_ns, message


def _require_text(topic: Topic, tree: FieldTree, field: str | None) -> str:
    """Return the string at the path `field` of a message of `topic`, or its first string field if `field` is None."""
    if field:
        try:
            text = resolve_field_path(tree, field)
        except ClapboardError as error:
            raise ClapboardError(f"{topic.name} ({topic.type_name}): {error}") from None
    else:
        text = next((value for value in tree.values() if isinstance(value, str)), None)
    if not isinstance(text, str):
        raise ClapboardError(f"{topic.name} ({topic.type_name}) holds no text.", f"Its fields are: {', '.join(tree)}.")
    return text


def _format_recovered_messages(index: FileIndex) -> str:
    if (time_range_ns := index.compute_time_range_ns()) is None:
        return "No message was recovered from it."
    duration_s = (time_range_ns[1] - time_range_ns[0]) / NS_PER_S
    return f"{index.count_messages():,} messages over {duration_s:.1f} s were recovered from it."


def _parse_integer_or_zero(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) <= _MAX_INTEGER_DIGITS else 0
