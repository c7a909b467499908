import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard.messages.image_header import JPEG_START, get_bytes_per_pixel, parse_jpeg_header
from tests.support.bags import encode_jpeg, make_noise_image

JPEG = encode_jpeg(make_noise_image(0, width=80, height=60))
# The start-of-scan segment of a color JPEG has 14 bytes.
SCAN_OFFSET = JPEG.index(b"\xff\xda") + 14
METADATA_END_OFFSET = JPEG.index(b"\xff\xdb")


def test_parse_jpeg_header_returns_size_and_scan_offset():
    assert parse_jpeg_header(JPEG) == (80, 60, SCAN_OFFSET, False, METADATA_END_OFFSET)


def test_parse_jpeg_header_skips_embedded_thumbnail():
    thumbnail = encode_jpeg(make_noise_image(1, width=8, height=8))
    segment = b"\xff\xe1" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail
    header = parse_jpeg_header(JPEG_START + segment + JPEG[2:])
    assert header == (80, 60, SCAN_OFFSET + len(segment), False, METADATA_END_OFFSET + len(segment))


@pytest.mark.parametrize(("padding", "is_stray"), [(b"\xff\xff\xff", False), (b"\0\0\0", True)])
def test_parse_jpeg_header_skips_padding_between_segments(padding, is_stray):
    header = parse_jpeg_header(JPEG[:METADATA_END_OFFSET] + padding + JPEG[METADATA_END_OFFSET:])
    assert header == (80, 60, SCAN_OFFSET + 3, is_stray, METADATA_END_OFFSET)


def test_parse_truncated_jpeg_header_gives_no_scan_offset():
    assert {parse_jpeg_header(JPEG[:size]).scan_offset for size in range(JPEG.index(b"\xff\xda"))} == {None}


@given(st.binary(max_size=60))
def test_parse_arbitrary_jpeg_header_gives_size_in_range(data):
    header = parse_jpeg_header(JPEG_START + b"\xff\xc0" + data)
    assert 0 <= header.width < 2**16
    assert 0 <= header.height < 2**16


@pytest.mark.parametrize(
    ("encoding", "expected_bytes"),
    [("rgb8", 3), ("bgra16", 8), ("yuyv", 2), ("bayer_rggb16", 2), ("32fc1", 4), ("64fc3", 24), ("16sc", 2), ("x", 1)],
)
def test_get_bytes_per_pixel_knows_named_and_opencv_encodings(encoding, expected_bytes):
    assert get_bytes_per_pixel(encoding) == expected_bytes
