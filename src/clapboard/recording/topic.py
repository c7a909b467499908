"""One topic of a recording, across all of its files."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, Ints
from clapboard.errors import ClapboardError
from clapboard.messages.codec import CDR, JSON, ROS1, Codec
from clapboard.messages.deserializer import Buffer
from clapboard.messages.field_path import METADATA_FIELD_PATTERN
from clapboard.messages.payload_batch import PayloadBatch, view_column
from clapboard.messages.schema import STRING_TYPE, WIDE_STRING_TYPE, MessageType
from clapboard.messages.streams import ImageRefs, ImageStream, MessageTimes
from clapboard.recording.image_reader import LOCATION_DTYPE
from clapboard.recording.publish_times import MIN_MESSAGE_COUNT, correct_log_times
from clapboard.recording.storage.blocks import BlockEncoding, BlockReader, Records
from clapboard.recording.storage.file_index import Channel

# In an MCAP message record, the publish time directly precedes the payload.
PUBLISH_TIME_BYTES = 8
# All publish times are read only if they improve on the log times of this many messages in the middle of the topic.
_PUBLISH_TIME_SAMPLE_COUNT = 2000
# A smaller decrease between consecutive receive times is reordering, unless this fraction of it persists over this many
# intervals on each side.
_MIN_PERSISTENT_FRACTION, _STEP_WINDOW_RADIUS = 0.75, 5
MIN_BACKWARD_STEP_NS = 50 * NS_PER_MS
# Larger decreases that are more frequent than either of these limits are reordering too.
_MAX_BACKWARD_STEP_COUNT = 10
_MIN_MESSAGES_PER_BACKWARD_STEP = 50
# After a clock step, the two passes over the repeated time range hold similar numbers of messages.
_MIN_REPEATED_RANGE_COUNT_RATIO = 0.5

# Types that hold numbers, but none that a policy would use.
_INFRASTRUCTURE_PACKAGES = (
    "rcl_interfaces",
    "rosgraph_msgs",
    "diagnostic_msgs",
    "rosbag2_interfaces",
    "lifecycle_msgs",
)
_NON_SIGNAL_TYPE_NAMES = (
    "CameraInfo", "PointCloud", "PointCloud2", "OccupancyGrid", "Marker", "MarkerArray",
    "CameraCalibration", "Grid", "ImageAnnotations", "Log", "RawAudio", "SceneUpdate", "VoxelGrid",
)  # fmt: skip

# The xorshift-multiply hash of image digests. Digests are part of stored content versions.
_DIGEST_SHIFT_BITS, _DIGEST_MULTIPLIER = np.uint64(29), np.uint64(0x9E3779B97F4A7C15)


class TopicKind(Enum):
    """What a topic's messages can be used for."""

    IMAGE = auto()
    NUMERIC = auto()
    OTHER = auto()


class TopicPart(NamedTuple):
    """A topic's messages in one file."""

    path: Path
    # The file's blocks, and the topic's index records in file order.
    blocks: Records
    messages: Records


@dataclass(frozen=True, eq=False)
class Topic:
    """The messages of one topic and type. A message index counts from 0 in arrival order, across all files."""

    name: str
    # The first declaration of the topic, for its type and encoding.
    channel: Channel
    parts: Sequence[TopicPart]
    # Messages that were published but did not reach Clapboard's recorder.
    lost_count: int
    # Why the messages cannot be decoded, as a phrase. It is raised only when they are requested.
    decode_error: str | None
    # Clapboard's recorder writes in arrival order even when the clock steps back. Other tools may reorder.
    is_stored_in_arrival_order: bool
    # Whether the recorder stated how it measured receive times. Other log times may be those of a later poll.
    has_measured_receive_times: bool = False
    # The closed ranges of receive times in which messages are lost to corruption. Reading the topic can add more.
    corrupt_ranges_ns: set[tuple[int, int]] = dataclass_field(default_factory=set)

    def __len__(self) -> int:
        return sum(len(part.messages) for part in self.parts)

    @property
    def type_name(self) -> str:
        """The message type, such as `sensor_msgs/msg/JointState`."""
        return self.channel.type_name

    @property
    def kind(self) -> TopicKind:
        """Whether the topic holds images, numeric signals, or neither."""
        if self.decode_error:
            return TopicKind.OTHER
        if self.channel.is_image:
            return TopicKind.IMAGE
        package, _, short_name = self.type_name.rpartition("/")
        short_name = short_name.rpartition(".")[2]
        if package.removesuffix("/msg") in _INFRASTRUCTURE_PACKAGES or short_name in _NON_SIGNAL_TYPE_NAMES:
            return TopicKind.OTHER
        if self.channel.encoding == JSON:
            return TopicKind.NUMERIC
        return TopicKind.NUMERIC if _has_numeric_signal(self.codec.message_type, {}) else TopicKind.OTHER

    @property
    def codec(self) -> Codec:
        """The codec of the messages. Raises ClapboardError if they cannot be decoded."""
        self.require_decodable()
        return self.channel.codec

    @cached_property
    def times(self) -> MessageTimes:
        """The times of all messages, in arrival order. Signals without timestamps may be timed by publish time."""
        stamp_ns, receive_ns = self._get_column("stamp_ns"), self._get_column("receive_ns")
        if not self.has_measured_receive_times and len(self) >= MIN_MESSAGE_COUNT and not stamp_ns.any():
            receive_ns = self._correct_log_times(receive_ns)
        return MessageTimes(stamp_ns, receive_ns, np.arange(len(self)))

    @cached_property
    def image_stream(self) -> ImageStream:
        """The location and status of each image, for a topic whose `kind` is IMAGE. No file is read."""
        locations, start = np.zeros(len(self), LOCATION_DTYPE), 0
        for file_index, part in enumerate(self.parts):
            part_locations = locations[start : start + len(part.messages)]
            part_locations["file"], part_locations["block"] = file_index, part.blocks[part.messages["block"]]
            part_locations["offset"], part_locations["size"] = part.messages["offset"], part.messages["size"]
            start += len(part.messages)
        if self._arrival_order is not None:
            locations = locations[self._arrival_order]
        # A fingerprint covers only a sample of the image, whereas its block's digest covers every byte.
        digests = self._get_column("fingerprint").astype(np.uint64)
        for values in (locations["block"]["digest"], locations["offset"], self.times.receive_ns):
            digests = (digests ^ digests >> _DIGEST_SHIFT_BITS) * _DIGEST_MULTIPLIER + values.astype(np.uint64)
        refs = ImageRefs(tuple(str(part.path) for part in self.parts), locations, self.codec)
        is_corrupt, is_repeated = (self._get_column(name).astype(bool) for name in ("is_corrupt", "is_repeated"))
        return ImageStream(self.name, self.times, refs, is_corrupt, is_repeated, digests)

    def require_decodable(self) -> None:
        """Raise ClapboardError, with the reason, if the messages cannot be decoded."""
        if self.decode_error:
            raise ClapboardError(f"{self.name} ({self.type_name or 'no type'}) cannot be read: {self.decode_error}.")

    def iter_batches(self, message_indexes: Ints | None = None) -> Iterator[tuple[Ints, PayloadBatch]]:
        """Yield (indexes, serialized messages) in batches, for `message_indexes` in that order, or for all messages.

        The messages of a block that fails its CRC are omitted, and are added to `corrupt_ranges_ns`.
        """
        if message_indexes is None:
            message_indexes = np.arange(len(self))
        if not len(message_indexes):
            return
        stored_indexes = message_indexes if self._arrival_order is None else self._arrival_order[message_indexes]
        part_starts = np.cumsum([0, *(len(part.messages) for part in self.parts)])
        part_indexes = np.searchsorted(part_starts, stored_indexes, side="right") - 1
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(part_indexes)) + 1).tolist(), len(stored_indexes)]):
            part = self.parts[part_indexes[start]]
            row_indexes = stored_indexes[start:stop] - part_starts[part_indexes[start]]
            # Avoids copying the records of a whole file.
            is_whole_part = len(row_indexes) == len(part.messages) and (np.diff(row_indexes) == 1).all()
            records = part.messages if is_whole_part else part.messages[row_indexes]
            with closing(BlockReader(part.path)) as reader:
                for payloads in reader.iter_batches(part.blocks, records, self.channel.encoding == CDR):
                    indexes = message_indexes[start : start + len(payloads)]
                    batch_records, records = records[: len(payloads)], records[len(payloads) :]
                    start += len(payloads)
                    if not reader.corrupt_starts:
                        yield indexes, payloads
                        continue
                    is_corrupt = np.isin(part.blocks["start"][batch_records["block"]], list(reader.corrupt_starts))
                    for block_index in np.unique(batch_records["block"][is_corrupt]):
                        lost_ns = part.messages["receive_ns"][part.messages["block"] == block_index]
                        self.corrupt_ranges_ns.add((int(lost_ns.min()), int(lost_ns.max())))
                    if len(intact_indexes := np.flatnonzero(~is_corrupt)):
                        yield indexes[intact_indexes], payloads.select_messages(intact_indexes)

    def verify_messages(self, message_indexes: Ints) -> None:
        """Read `message_indexes`, so that `corrupt_ranges_ns` covers those whose block fails its CRC."""
        for _ in self.iter_batches(message_indexes):
            pass

    def is_entirely_corrupt(self) -> bool:
        """Return whether the topic has lost messages to corruption, and has no intact one. This may read all of it."""
        if len(self) and self.channel.is_image and not self.decode_error and self.image_stream.is_corrupt.all():
            return True
        return next(iter(self.iter_batches()), None) is None and bool(self.corrupt_ranges_ns)

    def iter_payloads(self, message_indexes: Ints | None = None) -> Iterator[tuple[int, Buffer]]:
        """Yield (receive_ns, serialized message) for each of `message_indexes`, or for all messages."""
        for indexes, payloads in self.iter_batches(message_indexes):
            yield from zip(self.times.receive_ns[indexes].tolist(), payloads, strict=True)

    def _correct_log_times(self, log_ns: Ints) -> Ints:
        """Return `log_ns`, corrected by the publish times if this is a signal in MCAP files and those are better."""
        is_database = any(part.blocks["encoding"][0] == BlockEncoding.SQLITE_ROWS for part in self.parts)
        if is_database or self.channel.encoding == ROS1 or self.kind is not TopicKind.NUMERIC:
            return log_ns
        stored_indexes = np.arange(len(self)) if self._arrival_order is None else self._arrival_order
        sample_start = max(0, len(self) - _PUBLISH_TIME_SAMPLE_COUNT) // 2
        sample = slice(sample_start, sample_start + _PUBLISH_TIME_SAMPLE_COUNT)
        if correct_log_times(log_ns[sample], self._read_publish_times(stored_indexes[sample])) is None:
            return log_ns
        corrected_ns = correct_log_times(log_ns, self._read_publish_times(stored_indexes))
        return log_ns if corrected_ns is None else corrected_ns

    def _read_publish_times(self, stored_indexes: Ints) -> Ints:
        """Return the publish time of each MCAP message at `stored_indexes`. It is 0 in a corrupt block."""
        start, stop = int(stored_indexes.min()), int(stored_indexes.max()) + 1
        batches, part_start = [], 0
        for part in self.parts:
            records = part.messages[max(0, start - part_start) : max(0, stop - part_start)].copy()
            records["offset"] -= PUBLISH_TIME_BYTES
            records["size"] = PUBLISH_TIME_BYTES
            with closing(BlockReader(part.path)) as reader:
                for fields in reader.iter_batches(part.blocks, records, is_cdr=False):
                    batches.append(view_column(fields.read_prefixes(PUBLISH_TIME_BYTES), 0, "<i8"))
            part_start += len(part.messages)
        return np.concatenate(batches, dtype=np.int64)[stored_indexes - start]

    @cached_property
    def _arrival_order(self) -> Ints | None:
        """The permutation that sorts stored messages into arrival order; None if they are already in that order."""
        if self.is_stored_in_arrival_order:
            return None
        receive_ns = self._get_stored_column("receive_ns")
        if (receive_ns[1:] >= receive_ns[:-1]).all() or _has_backward_clock_step(receive_ns):
            return None
        return np.argsort(receive_ns, kind="stable")

    def _get_column(self, name: str) -> Records:
        """Return one field of the index records, in arrival order."""
        values = self._get_stored_column(name)
        return values if self._arrival_order is None else values[self._arrival_order]

    def _get_stored_column(self, name: str) -> Records:
        return np.concatenate([part.messages[name] for part in self.parts] or [np.zeros(0, np.int64)])


def _has_backward_clock_step(receive_ns: Ints) -> bool:
    """Return whether the decreases in `receive_ns` are steps of the recorder's clock, and not reordered messages.

    After a step, one range of times occurs twice at a similar message rate. Sorting would interleave the two passes.
    """
    step_indexes = np.flatnonzero(np.diff(receive_ns) < -MIN_BACKWARD_STEP_NS) + 1
    if not len(step_indexes):
        return _has_only_small_steps(receive_ns)
    if not 0 < len(step_indexes) <= min(_MAX_BACKWARD_STEP_COUNT, len(receive_ns) / _MIN_MESSAGES_PER_BACKWARD_STEP):
        return False
    for before_ns, after_ns in pairwise(np.split(receive_ns, step_indexes)):
        start_ns, end_ns = max(before_ns[0], after_ns[0]), min(before_ns[-1], after_ns[-1])
        counts = [np.count_nonzero((times_ns >= start_ns) & (times_ns <= end_ns)) for times_ns in (before_ns, after_ns)]
        if min(counts) < max(_MIN_REPEATED_RANGE_COUNT_RATIO * max(counts), 2):
            return False
    return True


def _has_only_small_steps(receive_ns: Ints) -> bool:
    """Return whether every decrease in `receive_ns` persists. Around reordered messages, the intervals add up again."""
    intervals_ns = np.diff(receive_ns)
    indexes = np.flatnonzero(intervals_ns < 0)
    if len(indexes) > _MAX_BACKWARD_STEP_COUNT:
        return False
    excess_ns = intervals_ns - np.median(intervals_ns)
    return all(
        excess_ns[max(index - _STEP_WINDOW_RADIUS, 0) : index + _STEP_WINDOW_RADIUS + 1].sum()
        < _MIN_PERSISTENT_FRACTION * excess_ns[index]
        for index in indexes.tolist()
    )


def _has_numeric_signal(message_type: MessageType, results: dict[str, bool]) -> bool:
    """Return whether `message_type` has a numeric field that is not metadata. `results` memoizes by type name."""
    if message_type.name not in results:
        results[message_type.name] = any(
            _has_numeric_signal(field.type, results)
            if isinstance(field.type, MessageType)
            else field.type not in (STRING_TYPE, WIDE_STRING_TYPE)
            for field in message_type.fields
            if not METADATA_FIELD_PATTERN.fullmatch(field.name)
        )
    return results[message_type.name]
