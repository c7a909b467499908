"""The index of one bag file, and the builder that the scanner of each container format fills."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Ints
from clapboard.common.limits import MAX_MESSAGE_BYTES, MAX_MESSAGES, MAX_TOPICS, require_within_limit
from clapboard.errors import ClapboardError
from clapboard.messages.codec import CDR, JSON, PROTOBUF, ROS1, SUPPORTED_ENCODINGS, Codec
from clapboard.messages.image_message import is_image_type, scan_images
from clapboard.messages.payload_batch import AnyPayloadBatch
from clapboard.messages.schema import normalize_type_name
from clapboard.messages.schema_resolver import SchemaResolver
from clapboard.recording.storage.blocks import (
    BLOCK_DTYPE,
    Block,
    Records,
    decompress_messages,
    has_compressed_messages,
)

# The index record of a message. `block` indexes `FileIndex.blocks`; `offset` and `size` locate the payload in it.
MESSAGE_DTYPE = np.dtype(
    [("receive_ns", "<i8"), ("stamp_ns", "<i8"), ("block", "<u4"), ("offset", "<u4"), ("size", "<u4")]
)
IMAGE_DTYPE = np.dtype([*MESSAGE_DTYPE.descr, ("fingerprint", "<u8"), ("is_corrupt", "?"), ("is_repeated", "?")])


class CommittedPrefix(NamedTuple):
    """The part of a growing file whose index will not change when more is appended."""

    # The file offset at which the next scan resumes.
    offset: int
    # The number of blocks before that offset.
    block_count: int


class CorruptChunk(NamedTuple):
    """Messages that the scan found to be corrupt or unreachable. Their receive times are within this closed range."""

    start_ns: int
    end_ns: int
    # The channels that had messages there. Empty if that is unknown.
    channel_ids: Sequence[int] = ()


@dataclass
class Channel:
    """One topic as one file declares it, with the index records of its messages."""

    topic: str
    type_name: str
    encoding: str
    # As in Codec. A .msg text includes every dependency unless `decode_error` is set.
    definition: str
    # rosbag2's `offered_qos_profiles`, as YAML.
    qos: str
    # Why the messages cannot be decoded, as a phrase; None if they can.
    decode_error: str | None
    is_image: bool
    # IMAGE_DTYPE records if `is_image`, otherwise MESSAGE_DTYPE records.
    messages: Records

    @property
    def codec(self) -> Codec:
        """The codec of the channel's messages."""
        return Codec(self.type_name, self.definition, self.encoding)


@dataclass
class FileIndex:
    """The channels, blocks and metadata of one bag file."""

    # By channel id.
    channels: dict[int, Channel] = field(default_factory=dict)
    # BLOCK_DTYPE records, not necessarily in file order.
    blocks: Records = field(default_factory=lambda: np.zeros(0, BLOCK_DTYPE))
    # Clapboard's MCAP metadata records, by name.
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)
    # MCAP schema id, as a JSON key -> (type name, language, text). Channels that are appended later refer to these.
    schemas: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    # Truncation or corruption found in the file. Each is a phrase that follows the file's name in a warning.
    defects: list[str] = field(default_factory=list)
    corrupt_chunks: list[CorruptChunk] = field(default_factory=list)
    # Set only for an unclosed, uncorrupted file, which may still grow.
    committed_prefix: CommittedPrefix | None = None
    # A digest of the content. It does not change when the file is copied.
    content_id: str = ""
    # A digest of the content, the file's times and the user's .msg files, for cache keys.
    signature: str = ""

    def count_messages(self) -> int:
        """Return the number of messages in all channels."""
        return sum(len(channel.messages) for channel in self.channels.values())

    def compute_time_range_ns(self) -> tuple[int, int] | None:
        """Return the earliest and latest receive time, or None if the file has no messages."""
        times_ns = [channel.messages["receive_ns"] for channel in self.channels.values() if len(channel.messages)]
        if not times_ns:
            return None
        return min(int(array.min()) for array in times_ns), max(int(array.max()) for array in times_ns)


class IndexBuilder:
    """Accumulates the FileIndex of the file at `path`.

    If `previous_index`, an index of the same file, is given, its committed prefix is reused and it is modified in
    place. The scanner must then start at `resume_offset`.
    """

    def __init__(self, path: Path, resolver: SchemaResolver, previous_index: FileIndex | None = None) -> None:
        self.path = path
        self.index = previous_index or FileIndex()
        self.resume_offset, self.block_count = self.index.committed_prefix or CommittedPrefix(0, 0)
        self.index.defects, self.index.corrupt_chunks, self.index.committed_prefix = [], [], None
        self._resolver = resolver
        self._block_arrays = [self.index.blocks[: self.block_count]]
        # A bytearray grows in place, whereas concatenating arrays at the end would need memory for two copies.
        self._record_buffers: dict[int, bytearray] = {}
        # By channel id, the number of records taken from `previous_index`.
        self.reused_message_counts: dict[int, int] = {}
        for channel_id, channel in self.index.channels.items():
            committed_records = channel.messages[channel.messages["block"] < self.block_count]
            self._record_buffers[channel_id] = bytearray(committed_records.tobytes())
            self.reused_message_counts[channel_id] = len(committed_records)
        self._message_count = sum(self.reused_message_counts.values())

    def add_channel(
        self,
        channel_id: int,
        topic: str,
        type_name: str,
        encoding: str,
        definition: str,
        is_idl: bool = False,
        qos: str = "",
    ) -> None:
        """Declare a channel, unless `channel_id` is known. An unusable `definition` or `encoding` is not an error.

        The reason is stored in `Channel.decode_error`, and is reported only if the topic is read.
        """
        if channel_id in self.index.channels:
            return
        require_within_limit(len(self.index.channels) + 1, MAX_TOPICS, f"The number of topics in {self.path}")
        type_name, decode_error, is_image = normalize_type_name(type_name), None, False
        try:
            if encoding not in SUPPORTED_ENCODINGS:
                raise ClapboardError(
                    f"its messages are encoded as '{encoding}', and Clapboard reads CDR, ROS 1, protobuf and JSON"
                )
            if encoding != JSON and not type_name:
                raise ClapboardError("the bag does not declare the type of its messages")
            if encoding == PROTOBUF:
                # The name of the ROS equivalent, for a type that has one.
                type_name = Codec(type_name, definition, encoding).message_type.name
            elif encoding != JSON:
                definition = self._resolver.resolve_definition(type_name, definition, is_idl, encoding == ROS1)
            is_image = is_image_type(Codec(type_name, definition, encoding))
        except ClapboardError as error:
            decode_error = _format_as_phrase(error)
        records = np.zeros(0, get_record_dtype(is_image))
        channel = Channel(topic, type_name, encoding, definition, qos, decode_error, is_image, records)
        self.index.channels[channel_id] = channel
        self._record_buffers[channel_id] = bytearray()

    def add_blocks(self, blocks: Sequence[Block]) -> int:
        """Append `blocks`, and return the index of the first."""
        self._block_arrays.append(np.array(blocks, BLOCK_DTYPE))
        self.block_count += len(blocks)
        return self.block_count - len(blocks)

    def add_messages(
        self, channel_ids: Ints, receive_ns: Ints, block_indexes: Ints | int, offsets: Ints, payloads: AnyPayloadBatch
    ) -> None:
        """Index a batch of messages in file order; each array has one element per message.

        `offsets` are those of the payloads in their blocks. Messages of undeclared channels are skipped.
        """
        if not len(channel_ids):
            return
        self._message_count += len(channel_ids)
        require_within_limit(self._message_count, MAX_MESSAGES, f"The number of messages in {self.path}")
        block_indexes = np.broadcast_to(block_indexes, len(channel_ids))
        by_channel = np.argsort(channel_ids, kind="stable")
        for indexes in np.split(by_channel, np.flatnonzero(np.diff(channel_ids[by_channel])) + 1):
            channel_id = int(channel_ids[indexes[0]])
            if (channel := self.index.channels.get(channel_id)) is None:
                continue
            records = np.zeros(len(indexes), get_record_dtype(channel.is_image))
            records["receive_ns"], records["block"] = receive_ns[indexes], block_indexes[indexes]
            records["offset"], records["size"] = offsets[indexes], payloads.sizes[indexes]
            if not channel.decode_error:
                try:
                    _require_message_size(int(payloads.sizes[indexes].max()))
                    _fill_content_fields(channel, payloads.select_messages(indexes), records)
                except ClapboardError as error:
                    channel.decode_error = _format_as_phrase(error)
            self._record_buffers[channel_id] += records.tobytes()

    def check_message_size(self, channel_id: int, size_bytes: int) -> None:
        """Set the channel's `decode_error` if a message of `size_bytes` is over the limit."""
        try:
            _require_message_size(size_bytes)
        except ClapboardError as error:
            if channel := self.index.channels.get(channel_id):
                channel.decode_error = _format_as_phrase(error)

    def build_index(self) -> FileIndex:
        """Return the finished index. The builder must not be used afterwards."""
        self.index.blocks = np.concatenate(self._block_arrays)
        for channel_id, channel in self.index.channels.items():
            channel.messages = np.frombuffer(self._record_buffers[channel_id], get_record_dtype(channel.is_image))
        return self.index


def get_record_dtype(is_image: bool) -> np.dtype[np.void]:
    """Return the dtype of a channel's index records."""
    return IMAGE_DTYPE if is_image else MESSAGE_DTYPE


def _require_message_size(size_bytes: int) -> None:
    require_within_limit(size_bytes, MAX_MESSAGE_BYTES, "The size in bytes of a message")


def _format_as_phrase(error: ClapboardError) -> str:
    return str(error).rstrip(".")


def _fill_content_fields(channel: Channel, stored_payloads: AnyPayloadBatch, records: Records) -> None:
    """Set the fields of `records` that come from the payloads: the stamp, and an image's fingerprint and validity."""
    codec, start = channel.codec, 0
    is_compressed = channel.encoding == CDR and has_compressed_messages(stored_payloads)
    for payloads in decompress_messages(stored_payloads) if is_compressed else [stored_payloads]:
        batch_records = records[start : start + len(payloads)]
        batch_records["stamp_ns"] = codec.read_stamps_ns(payloads)
        if channel.is_image:
            batch_records["is_corrupt"], batch_records["fingerprint"] = scan_images(codec, payloads)
        start += len(payloads)
