"""Validates the structure of a camera's JPEG without decoding it."""

from typing import NamedTuple

from clapboard.messages.image_header import JPEG_END, JPEG_START, parse_jpeg_header


class JpegImage(NamedTuple):
    """The bytes of one JPEG, from its start marker to its end marker, and its size in pixels."""

    data: bytes
    width: int
    height: int


def extract_complete_jpeg(buffer: bytes) -> JpegImage | None:
    """Return the JPEG at the start of `buffer` without any trailing padding, or None if it is truncated or corrupt."""
    if not buffer.startswith(JPEG_START):
        return None
    header = parse_jpeg_header(buffer)
    if header.scan_offset is None or header.has_stray_bytes or not (header.width and header.height):
        return None
    end_offset = buffer.find(JPEG_END, header.scan_offset)
    # Neither marker can occur in scan data, so a second start marker means that the next frame ran into this one.
    if end_offset <= header.scan_offset or buffer.find(JPEG_START, header.scan_offset, end_offset) >= 0:
        return None
    return JpegImage(buffer[: end_offset + len(JPEG_END)], header.width, header.height)
