"""The structural validation of a camera's JPEG buffers."""

from clapboard.devices.cameras.jpeg import JpegImage, extract_complete_jpeg
from tests.support.emulators.cameras import build_test_jpeg

JPEG = build_test_jpeg(1)


def test_extract_jpeg_removes_trailing_padding():
    assert extract_complete_jpeg(JPEG + bytes(100) + build_test_jpeg(2)[-50:]) == JpegImage(JPEG, 64, 48)


def test_extract_jpeg_ignores_markers_of_thumbnail():
    with_thumbnail = JPEG[:2] + b"\xff\xe1\x00\x06\xff\xd8\xff\xd9" + JPEG[2:]
    assert extract_complete_jpeg(with_thumbnail) == JpegImage(with_thumbnail, 64, 48)


def test_extract_jpeg_rejects_every_truncation():
    for length in range(len(JPEG)):
        assert extract_complete_jpeg(JPEG[:length]) is None
        assert extract_complete_jpeg(JPEG[:length] + bytes(20)) is None


def test_extract_jpeg_rejects_frame_that_runs_into_the_next():
    assert extract_complete_jpeg(JPEG[:-20] + build_test_jpeg(2)) is None


def test_extract_jpeg_rejects_stray_bytes_between_segments():
    assert extract_complete_jpeg(JPEG[:2] + b"\x01\x02" + JPEG[2:]) is None
