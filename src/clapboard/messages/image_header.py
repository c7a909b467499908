"""Image format signatures, the JPEG marker parser and the table of raw encodings. Nothing here decodes pixels."""

import re
import struct
from typing import NamedTuple

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The type and checksum of the IEND chunk, which are the last bytes of every PNG.
PNG_END = b"IEND\xaeB`\x82"
# From the start of a PNG: width, height, bit depth and color type.
PNG_HEADER = struct.Struct(">16xIIBB")
# The header that compressed_depth_image_transport puts before the image: a format code and two depth parameters.
DEPTH_HEADER = struct.Struct("<iff")

# Start-of-frame markers. The three excluded codes in that range mark other segments.
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN_MARKER = 0xDA
_JPEG_APPLICATION_MARKERS = range(0xE0, 0xF0)
# A start-of-frame segment up to the end of its size: marker, length, precision, height and width.
_JPEG_FRAME_HEADER = struct.Struct(">5xHH")
# Bounds the time spent on corrupt data. Each padding byte counts as one segment.
_MAX_JPEG_SEGMENT_COUNT = 1000


class JpegHeader(NamedTuple):
    """What the segments before a JPEG's compressed data say."""

    # Both 0 if no start-of-frame segment was found.
    width: int
    height: int
    # The offset of the compressed data. None if the header is truncated or corrupt.
    scan_offset: int | None
    # Bytes other than 0xFF padding were found between segments. Decoders skip them.
    has_stray_bytes: bool
    # Where the leading application segments end. An embedded thumbnail, with its own end marker, is before this.
    metadata_end_offset: int


class RawEncoding(NamedTuple):
    """The pixel format of an uncompressed image."""

    # The NumPy type of one channel, without a byte order.
    dtype: str
    channel_count: int

    @property
    def bytes_per_pixel(self) -> int:
        """The size of one pixel. For a semi-planar encoding, that of the luma plane only."""
        return int(self.dtype[1]) * self.channel_count


BAYER_PATTERNS = ("rggb", "bggr", "gbrg", "grbg")
# These have a luma plane followed by half as many rows of interleaved chroma.
SEMI_PLANAR_ENCODINGS = ("nv12", "nv21")
# The `sensor_msgs/Image` encodings that Clapboard decodes, in lower case.
RAW_ENCODINGS = {
    **dict.fromkeys(("mono8", "8uc1", *SEMI_PLANAR_ENCODINGS), RawEncoding("u1", 1)),
    **dict.fromkeys(("yuv422", "uyvy", "yuv422_yuy2", "yuyv", "yuy2"), RawEncoding("u1", 2)),
    **dict.fromkeys(("rgb8", "bgr8", "8uc3"), RawEncoding("u1", 3)),
    **dict.fromkeys(("rgba8", "bgra8", "8uc4"), RawEncoding("u1", 4)),
    **dict.fromkeys(("mono16", "16uc1"), RawEncoding("u2", 1)),
    **dict.fromkeys(("rgb16", "bgr16"), RawEncoding("u2", 3)),
    **dict.fromkeys(("rgba16", "bgra16"), RawEncoding("u2", 4)),
    **{f"bayer_{pattern}{8 * size}": RawEncoding(f"u{size}", 1) for pattern in BAYER_PATTERNS for size in (1, 2)},
    "32fc1": RawEncoding("f4", 1),
}
# OpenCV type names such as 64fc3. Groups: bits per channel, and the channel count.
_OPENCV_ENCODING_PATTERN = re.compile(r"(8|16|32|64)[usf]c(\d?)")


def parse_jpeg_header(data: bytes | memoryview) -> JpegHeader:
    """Parse the segments of `data`, which starts with JPEG_START, up to the first scan. Never raises."""
    width = height = 0
    has_frame_header = has_stray_bytes = False
    offset = metadata_end_offset = len(JPEG_START)
    last_offset = len(data) - _JPEG_FRAME_HEADER.size
    for _ in range(_MAX_JPEG_SEGMENT_COUNT):
        if offset > last_offset:
            break
        marker = data[offset + 1]
        if data[offset] != 0xFF or marker == 0x00:
            has_stray_bytes = True
            offset += 1
        elif marker == 0xFF:
            offset += 1
        else:
            if marker in _JPEG_FRAME_MARKERS and not has_frame_header:
                has_frame_header = True
                height, width = _JPEG_FRAME_HEADER.unpack_from(data, offset)
            segment_bytes = 2 + (data[offset + 2] << 8 | data[offset + 3])
            if offset == metadata_end_offset and marker in _JPEG_APPLICATION_MARKERS:
                metadata_end_offset += segment_bytes
            offset += segment_bytes
            if marker == _JPEG_SCAN_MARKER:
                return JpegHeader(width, height, offset, has_stray_bytes, metadata_end_offset)
    return JpegHeader(width, height, None, has_stray_bytes, metadata_end_offset)


def find_png_offset(data: bytes | memoryview) -> int | None:
    """Return the offset of the PNG in `data`: 0, or the size of DEPTH_HEADER. None if `data` holds no PNG."""
    for offset in (0, DEPTH_HEADER.size):
        if data[offset : offset + 4] == PNG_SIGNATURE[:4]:
            return offset
    return None


def get_bytes_per_pixel(encoding: str) -> int:
    """Return the pixel size of a lower-case raw `encoding`, or the lower bound of 1 if the encoding is unknown."""
    if raw_encoding := RAW_ENCODINGS.get(encoding):
        return raw_encoding.bytes_per_pixel
    if match := _OPENCV_ENCODING_PATTERN.fullmatch(encoding):
        return int(match[1]) // 8 * int(match[2] or 1)
    return 1
