"""Identify an image message's format and size from its label and first bytes, without decoding it."""

import re
import struct
from dataclasses import dataclass, replace
from typing import NamedTuple

from clapboard.common.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from clapboard.errors import ClapboardError, format_choices
from clapboard.messages.image_header import (
    DEPTH_HEADER,
    JPEG_START,
    PNG_HEADER,
    PNG_SIGNATURE,
    RAW_ENCODINGS,
    SEMI_PLANAR_ENCODINGS,
    parse_jpeg_header,
)
from clapboard.messages.streams import ImageMessage

# Codecs whose messages are video packets, which depend on earlier messages.
PACKET_CODECS = ("h264", "hevc")

_PNG_GRAYSCALE = 0
# ffmpeg_image_transport's label is "codec;pixel format;input encoding;original encoding". It stores a single-channel
# input as the luma of these pixel formats, and fills the chroma with zeros.
_LUMA_ONLY_LABEL_PATTERN = re.compile(r"[^;]*;\s*(?:yuvj?420p|nv12|nv21)\s*;\s*(mono8|8uc1|bayer_[rgb]{4}8)\s*(?:;|$)")
# compressed_image_transport's label is "original encoding; format compressed stored encoding". It passes the stored
# encoding to OpenCV, which assumes BGR. For TIFF it converts nothing, and names no stored encoding.
_SWAPPED_LABEL_PATTERN = re.compile(r"(?:rgb|bgr)[^;]*;.*compressed\s+rgb|rgb[^;]*;\s*tiff compressed\s*$")
# Width and height.
_RVL_HEADER = struct.Struct("<II")
_CODECS_BY_SIGNATURE = {b"II*\0": "tiff", b"MM\0*": "tiff", b"RIFF": "webp", b"BM": "bmp"}
# A driver may round its buffer up to a memory page. A larger surplus means that the encoding is mislabeled.
_MAX_PADDING_BYTES = 4096
_MAX_PADDING_DIVISOR = 8


class UnreadableImageError(ClapboardError):
    """One message cannot be decoded. In a stream that is otherwise readable, it counts as a lost frame."""


@dataclass(frozen=True)
class ImageHeader:
    """What is known about an image message before decoding it."""

    # "raw", "rvl", or the name of FFmpeg's decoder.
    codec: str
    # The publisher's label up to the first ";", in lower case: rgb8, 16uc1 and so on. For a video packet whose luma
    # holds a single-channel image, that image's encoding.
    encoding: str
    # Both are 0 for formats whose size is known only after decoding.
    width: int = 0
    height: int = 0
    # Whether the format alone implies depth. `is_depth_camera` also considers the topic's name.
    is_depth: bool = False
    # The byte offset of the image in the message's data.
    offset: int = 0
    # Whether the image file has red and blue exchanged.
    is_red_blue_swapped: bool = False


class RawRowLayout(NamedTuple):
    """The rows in the data of an uncompressed image, including any chroma rows."""

    row_count: int
    stride_bytes: int


def parse_image_header(message: ImageMessage) -> ImageHeader:
    """Return the header of `message`. Raise `UnreadableImageError` if its format or size is not supported."""
    if message.is_compressed and not message.encoding and not len(message.data):
        raise UnreadableImageError("The message is malformed or fails its checksum. Restore the recording from a copy.")
    label = message.encoding.lower()
    encoding = label.partition(";")[0].strip()
    if not message.is_compressed:
        return _parse_raw_header(message, encoding)
    header = _parse_compressed_header(message, label, encoding)
    return replace(header, is_red_blue_swapped=True) if _SWAPPED_LABEL_PATTERN.match(label.strip()) else header


def _parse_compressed_header(message: ImageMessage, label: str, encoding: str) -> ImageHeader:
    """Return the header of an image file or a video packet. `label` is in lower case, and starts with `encoding`."""
    data = message.data
    offset = DEPTH_HEADER.size if "compresseddepth" in label and data[:8] != PNG_SIGNATURE else 0
    prefix = bytes(data[offset : offset + PNG_HEADER.size])
    if prefix.startswith(JPEG_START):
        jpeg_header = parse_jpeg_header(data)
        if not jpeg_header.width and not jpeg_header.height:
            raise UnreadableImageError("A JPEG image is corrupt: its header gives no size.")
        return ImageHeader("mjpeg", encoding, *validate_image_size(jpeg_header.width, jpeg_header.height))
    if prefix.startswith(PNG_SIGNATURE) and len(prefix) == PNG_HEADER.size:
        width, height, bit_depth, color_type = PNG_HEADER.unpack(prefix)
        is_depth = bit_depth == 16 and color_type == _PNG_GRAYSCALE and is_depth_encoding(encoding)
        return ImageHeader("png", encoding, *validate_image_size(width, height), is_depth, offset)
    if offset and "rvl" in label and len(prefix) >= _RVL_HEADER.size:
        width, height = validate_image_size(*_RVL_HEADER.unpack_from(prefix))
        return ImageHeader("rvl", encoding, width, height, is_depth=True, offset=offset + _RVL_HEADER.size)
    if re.search(r"[hx]\.?26[45]|hevc|^avc", label):
        if luma_only := _LUMA_ONLY_LABEL_PATTERN.match(label):
            encoding = luma_only[1]
        return ImageHeader("hevc" if "265" in label or "hevc" in label else "h264", encoding)
    for signature, codec in _CODECS_BY_SIGNATURE.items():
        if prefix.startswith(signature):
            return ImageHeader(codec, encoding)
    raise UnreadableImageError(
        f"The {len(data)} bytes labeled {message.encoding!r} are not JPEG, PNG, TIFF, WebP, BMP, RVL, H.264 or H.265. "
        "Record the camera in one of those formats, or raw."
    )


def is_depth_camera(name: str, header: ImageHeader | None = None) -> bool:
    """Return whether a camera publishes depth, given its topic as `name` and the `header` of one of its images.

    Some drivers label millimeters as mono16, and then only the word "depth" in the name identifies them. Without a
    `header`, the name alone decides. For a recorded stream, use `read_stream_info(stream).is_depth`.
    """
    is_named_depth = "depth" in name.lower()
    if header is None:
        return is_named_depth
    return header.is_depth or (header.encoding == "mono16" and is_named_depth)


def is_depth_encoding(encoding: str) -> bool:
    """Return whether an image file with one 16-bit channel holds depth: true unless `encoding` is mono or Bayer."""
    return not encoding.startswith(("mono", "bayer"))


def validate_image_size(width: int, height: int) -> tuple[int, int]:
    """Return (width, height), or raise `UnreadableImageError` if that size is outside the supported range."""
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise UnreadableImageError(
            f"An image declares {width}x{height} pixels, over the limit of {MAX_IMAGE_PIXELS:,} in total "
            f"and {MAX_IMAGE_SIDE:,} per side. Record the camera at a smaller size."
        )
    if min(width, height) < 2:
        raise UnreadableImageError(f"An image declares {width}x{height} pixels. The minimum is 2x2.")
    return width, height


def compute_raw_row_layout(message: ImageMessage, encoding: str) -> RawRowLayout:
    """Return the rows of the uncompressed `message`. Raise `UnreadableImageError` if its data has another length."""
    row_bytes = message.width * RAW_ENCODINGS[encoding].bytes_per_pixel
    row_count, stride_bytes = message.height, message.step or row_bytes
    if encoding in SEMI_PLANAR_ENCODINGS:
        row_count += row_count // 2
        # Some drivers include the chroma in `step`, so that step * height is the total size.
        if 2 * stride_bytes == 3 * row_bytes and len(message.data) < row_count * stride_bytes:
            stride_bytes = row_bytes
    expected_bytes = row_count * max(stride_bytes, row_bytes)
    max_padding_bytes = min(_MAX_PADDING_BYTES, expected_bytes // _MAX_PADDING_DIVISOR)
    if stride_bytes < row_bytes or not 0 <= len(message.data) - expected_bytes <= max_padding_bytes:
        raise UnreadableImageError(
            f"A {message.width}x{message.height} {message.encoding} image needs {expected_bytes} bytes, at least "
            f"{row_bytes} per row, but has {len(message.data)}, {stride_bytes} per row. Check the camera driver's "
            "pixel format."
        )
    return RawRowLayout(row_count, stride_bytes)


def _parse_raw_header(message: ImageMessage, encoding: str) -> ImageHeader:
    """Return the header of an uncompressed image, after validating its encoding, size and data length."""
    if encoding not in RAW_ENCODINGS:
        choices = format_choices(encoding, RAW_ENCODINGS, "encodings")
        raise UnreadableImageError(f"Images encoded as {message.encoding!r} cannot be read. {choices}")
    width, height = validate_image_size(message.width, message.height)
    compute_raw_row_layout(message, encoding)
    # Chroma subsampling needs an even width for packed 4:2:2, and an even height too for semi-planar 4:2:0.
    is_semi_planar, is_packed_422 = encoding in SEMI_PLANAR_ENCODINGS, RAW_ENCODINGS[encoding].channel_count == 2
    if (width % 2 and (is_semi_planar or is_packed_422)) or (height % 2 and is_semi_planar):
        raise UnreadableImageError(f"A {message.encoding} image cannot have the odd size {width}x{height}.")
    return ImageHeader("raw", encoding, width, height, is_depth=encoding in ("16uc1", "32fc1"))
