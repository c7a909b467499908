"""Read and decode selected frames of a recorded camera."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Bools, Ints
from clapboard.errors import ClapboardError
from clapboard.images.headers import PACKET_CODECS, UnreadableImageError
from clapboard.images.stream_info import MAX_KEYFRAME_INTERVAL, ImageStreamInfo, read_stream_info
from clapboard.messages.streams import ImageMessage, ImageRefs, ImageStream
from clapboard.recording.image_reader import read_images

if TYPE_CHECKING:
    from clapboard.images.image import Image

# A video decoder outputs a frame at most this many packets after its own.
_MAX_REORDER_PACKET_COUNT = 32
_READ_BATCH_SIZE = 16


@dataclass(frozen=True)
class FrameReader:
    """A picklable reference to the messages that are needed to decode some frames of a stream.

    A frame index counts the messages of the entire stream. A message index counts those that this reader holds.
    """

    topic: str
    stream_info: ImageStreamInfo
    # In ascending order. This and the next three fields have one entry per message index.
    frame_indexes: Ints
    refs: ImageRefs
    digests: NDArray[np.uint64]
    is_corrupt: Bools
    # Whether the timestamps are in display order, which for video with B-frames is not the order of the packets.
    has_reordered_stamps: bool = False

    @classmethod
    def from_stream(cls, stream: ImageStream, frame_indexes: Ints) -> "FrameReader":
        """Return a reader that can decode `frame_indexes` of `stream`."""
        stream_info = read_stream_info(stream)
        required = _list_required_frames(stream_info, frame_indexes)
        return cls(
            topic=stream.topic,
            stream_info=stream_info,
            frame_indexes=required,
            refs=stream.refs.select_frames(required),
            digests=stream.digests[required],
            is_corrupt=stream.is_corrupt[required],
            has_reordered_stamps=stream_info.codec in PACKET_CODECS
            and bool((np.diff(stream.times.stamp_ns) < 0).any()),
        )

    def select_frames(self, frame_indexes: Ints) -> "FrameReader":
        """Return a smaller reader that can decode `frame_indexes`, a subset of this reader's."""
        message_indexes = self._find_message_indexes(_list_required_frames(self.stream_info, frame_indexes))
        return replace(
            self,
            frame_indexes=self.frame_indexes[message_indexes],
            refs=self.refs.select_frames(message_indexes),
            digests=self.digests[message_indexes],
            is_corrupt=self.is_corrupt[message_indexes],
        )

    def iter_images(self, frame_indexes: Ints, jpeg_downscale_log2: int = 0) -> "Iterator[Image | None]":
        """Yield the image of each of `frame_indexes`, or None if it is corrupt. `ImageDecoder` does the downscale."""
        if not len(frame_indexes):
            return iter(())
        message_indexes = self._find_message_indexes(frame_indexes)
        if self.stream_info.codec in PACKET_CODECS:
            return self._iter_video_images(message_indexes)
        return self._iter_still_images(message_indexes, jpeg_downscale_log2)

    def _find_message_indexes(self, frame_indexes: Ints) -> Ints:
        return np.searchsorted(self.frame_indexes, frame_indexes)

    def _iter_still_images(self, message_indexes: Ints, jpeg_downscale_log2: int) -> "Iterator[Image | None]":
        """Decode independently coded images. A repeat of the previous message yields the same object again."""
        from clapboard.images.decoding.decoder import ImageDecoder

        decoder = ImageDecoder(self.stream_info.is_depth, jpeg_downscale_log2)
        corrupt_mask = self.is_corrupt[message_indexes]
        messages = read_images(self.refs.select_frames(message_indexes[~corrupt_mask]))
        if self.stream_info.codec == "mjpeg":
            messages = _prefetch_messages(messages)
        previous_message = image = None
        for is_corrupt in corrupt_mask:
            message = None if is_corrupt else next(messages)
            # A driver that publishes faster than its sensor sends the same bytes again.
            if not (message and previous_message and _is_same_compressed_image(message, previous_message)):
                image = None
                with suppress(UnreadableImageError):
                    image = decoder.decode_message(message) if message else None
            previous_message = message
            yield image

    def _iter_video_images(self, message_indexes: Ints) -> "Iterator[Image | None]":
        """Decode H.264 or H.265 from the preceding keyframe, retaining only the frames that are still to be yielded."""
        import av

        from clapboard.images.decoding.ffmpeg import convert_packet_frame
        from clapboard.images.decoding.h26x import PacketDecoder

        decoder = PacketDecoder(self.stream_info.codec, self.stream_info.parameter_sets)
        next_packet_index = self._find_preceding_keyframe(int(message_indexes.min()))
        messages = read_images(self.refs.select_frames(slice(next_packet_index, None)))
        last_rows = {message_index: row for row, message_index in enumerate(message_indexes.tolist())}
        # Keyed by message index, which the decoder returns as `pts`.
        decoded_frames: dict[int, av.VideoFrame] = {}
        last_output_index = 0
        for row, message_index in enumerate(message_indexes.tolist()):
            max_packet_index = min(message_index + _MAX_REORDER_PACKET_COUNT, len(self.frame_indexes))
            while message_index not in decoded_frames and next_packet_index <= max_packet_index:
                message = next(messages, None)
                frames = decoder.decode_packet(bytes(message.data), next_packet_index) if message else decoder.flush()
                for output_frame in frames:
                    output_index = output_frame.pts or 0
                    if output_index < last_output_index and not self.has_reordered_stamps:
                        raise ClapboardError(
                            f"{self.topic} has B-frames, but its packets are stamped in transmission order, so the "
                            "exposure time of each frame is unknown. Record it without B-frames (bf=0), or remove it "
                            "from the rig."
                        )
                    last_output_index = output_index
                    if output_frame.pts is not None and last_rows.get(output_index, -1) >= row:
                        decoded_frames[output_index] = output_frame
                next_packet_index += 1
            frame = decoded_frames.get(message_index)
            if last_rows[message_index] == row:
                decoded_frames.pop(message_index, None)
            yield None if frame is None else convert_packet_frame(frame, self.stream_info.encoding)

    def _find_preceding_keyframe(self, message_index: int) -> int:
        """Return the message index at which decoding must start to reach `message_index`.

        Frames just after an open-GOP keyframe can refer to earlier ones, so the keyframe before that one is preferred.
        """
        from clapboard.images.decoding.h26x import classify_keyframe

        open_keyframe_index = None
        messages_backward = read_images(self.refs.select_frames(slice(message_index, None, -1)))
        for distance, message in enumerate(messages_backward):
            keyframe_type = classify_keyframe(bytes(message.data), self.stream_info.codec)
            if keyframe_type == "closed" or (keyframe_type and open_keyframe_index is not None):
                return message_index - distance
            if keyframe_type:
                open_keyframe_index = message_index - distance
        if open_keyframe_index is None and self.frame_indexes[0] > 0:
            raise ClapboardError(
                f"{self.topic} has no keyframe in the {MAX_KEYFRAME_INTERVAL} frames before frame "
                f"{self.frame_indexes[message_index]}. Make its encoder send keyframes more often."
            )
        return open_keyframe_index or 0


def _prefetch_messages(messages: Iterator[ImageMessage]) -> Iterator[ImageMessage]:
    """Read `messages` in batches, which is faster because decoding a frame evicts the reader from the CPU cache."""
    while batch := list(islice(messages, _READ_BATCH_SIZE)):
        yield from batch


def _is_same_compressed_image(message: ImageMessage, other: ImageMessage) -> bool:
    return (
        message.is_compressed
        and message.encoding == other.encoding
        and len(message.data) == len(other.data)
        and bytes(message.data) == bytes(other.data)
    )


def _list_required_frames(stream_info: ImageStreamInfo, frame_indexes: Ints) -> Ints:
    """Return the sorted indexes of the frames to read. For video, they start at the earliest possible keyframe."""
    if stream_info.codec in PACKET_CODECS and len(frame_indexes):
        return np.arange(max(0, int(frame_indexes.min()) - MAX_KEYFRAME_INTERVAL), int(frame_indexes.max()) + 1)
    return np.unique(frame_indexes)
