"""The format and size of a recorded camera's images, determined from its first readable frames."""

import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from clapboard.errors import ClapboardError
from clapboard.images.headers import (
    PACKET_CODECS,
    ImageHeader,
    UnreadableImageError,
    is_depth_camera,
    parse_image_header,
    validate_image_size,
)
from clapboard.messages.streams import ImageMessage, ImageStream
from clapboard.recording.image_reader import read_images

if TYPE_CHECKING:
    from clapboard.images.decoding.h26x import PacketDecoder

# In frames. Each chunk of an export is decoded from the preceding keyframe, and looks back only this far.
MAX_KEYFRAME_INTERVAL = 1800
# One header may be corrupt, so the most common format among this many frames is used.
_SAMPLED_HEADER_COUNT = 3


@dataclass(frozen=True)
class ImageStreamInfo:
    """The format of a stream. `codec` and `encoding` are those of `ImageHeader`."""

    codec: str
    encoding: str
    width: int
    height: int
    is_depth: bool
    # The parameter-set NAL units of an H.264 or H.265 stream.
    parameter_sets: bytes = b""


# Keyed by id(stream) for the stream's lifetime, because an export asks once per episode.
_cached_infos: dict[int, ImageStreamInfo] = {}


def read_stream_info(stream: ImageStream) -> ImageStreamInfo:
    """Return the format of `stream`, or raise `ClapboardError` if none of its first frames is readable."""
    if id(stream) not in _cached_infos:
        _cached_infos[id(stream)] = _detect_stream_info(stream)
        weakref.finalize(stream, _cached_infos.pop, id(stream), None)
    return _cached_infos[id(stream)]


def _detect_stream_info(stream: ImageStream) -> ImageStreamInfo:
    """Return the most common format and size among sampled headers of `stream`. Raise if none is readable."""
    if not len(stream.refs):
        raise ClapboardError(f"{stream.topic} has no images. Check that the camera was publishing.")
    errors: list[UnreadableImageError] = []
    counts = Counter(islice(_iter_frame_infos(stream, errors), _SAMPLED_HEADER_COUNT))
    if not counts:
        raise ClapboardError(f"No image of {stream.topic} can be read. {errors[0]}")
    info = counts.most_common(1)[0][0]
    header = ImageHeader(info.codec, info.encoding, is_depth=info.is_depth)
    return replace(info, is_depth=is_depth_camera(stream.topic, header))


def _iter_frame_infos(stream: ImageStream, errors: list[UnreadableImageError]) -> Iterator[ImageStreamInfo]:
    """Yield the format of each readable frame at the start of `stream`; for a video stream, only of the first.

    `errors` is updated in place to hold the error to report: the first one, or for a video stream the latest.
    """
    valid_indexes = np.flatnonzero(~stream.is_corrupt)[:MAX_KEYFRAME_INTERVAL]
    # If all frames are corrupt, the first is read to produce a specific error.
    messages = read_images(stream.refs.select_frames(valid_indexes if len(valid_indexes) else slice(1)))
    packet_decoder = None
    for index, message in enumerate(messages):
        try:
            header = parse_image_header(message)
            if header.width:
                yield ImageStreamInfo(header.codec, header.encoding, header.width, header.height, header.is_depth)
            elif header.codec in PACKET_CODECS:
                from clapboard.images.decoding.h26x import PacketDecoder

                packet_decoder = packet_decoder or PacketDecoder(header.codec)
                yield _decode_packet_info(packet_decoder, message, header, index)
                return
            else:
                yield _decode_still_info(message, header)
        except UnreadableImageError as error:
            if packet_decoder or not errors:
                errors[:] = [error]


def _decode_packet_info(
    decoder: "PacketDecoder", message: ImageMessage, header: ImageHeader, packet_index: int
) -> ImageStreamInfo:
    """Return the format of an H.264 or H.265 stream, if decoding can start at `message`."""
    frames = decoder.decode_packet(bytes(message.data), packet_index) + decoder.flush()
    if not frames:
        raise UnreadableImageError(
            f"Its first {packet_index + 1} video packets hold no keyframe with the stream's parameter sets. "
            "Make the encoder repeat both, or start recording before the encoder."
        )
    width, height = validate_image_size(frames[0].width, frames[0].height)
    return ImageStreamInfo(header.codec, header.encoding, width, height, False, decoder.parameter_sets)


def _decode_still_info(message: ImageMessage, header: ImageHeader) -> ImageStreamInfo:
    """Return the format of an image whose `header` gives no size, by decoding it."""
    from clapboard.images.decoding.decoder import ImageDecoder
    from clapboard.images.image import DepthImage

    image = ImageDecoder().decode_message(message, header)
    width, height = validate_image_size(*image.size)
    return ImageStreamInfo(header.codec, header.encoding, width, height, isinstance(image, DepthImage))
