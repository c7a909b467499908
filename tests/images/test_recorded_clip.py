"""Clips of recorded still images: row order, corrupt frames, size changes and the digest."""

import pickle

import numpy as np
import pytest

from clapboard.errors import ClapboardError
from clapboard.images.recorded_clip import build_recorded_clip, read_rgb_frame
from clapboard.images.thumbnails import iter_gray_thumbnails
from tests.support.bags import encode_jpeg, make_numbered_image, read_image_number
from tests.support.images import (
    encode_image_file,
    encode_stream,
    make_camera,
    make_compressed_message,
    make_numbered_jpegs,
    make_raw_message,
    read_frame_numbers,
    record_stream,
)

NOISE = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
JPEG, PNG = encode_jpeg(NOISE), encode_image_file(".png", NOISE)
CORRUPT_DATA = {
    "truncated": JPEG[:2000],
    "truncated with an end marker": JPEG[:2000] + b"\xff\xd9",
    "truncated and padded": JPEG[:2000] + bytes(9000),
    "middle removed": JPEG[:1500] + JPEG[3000:],
    "header only": JPEG[:300],
    "empty": b"",
    "not an image": b"garbage" * 99,
    "wrong size": encode_jpeg(NOISE[:32]),
    "truncated PNG": PNG[:2000],
    "PNG with a flipped bit": PNG[:2000] + bytes([PNG[2000] ^ 1]) + PNG[2001:],
}


def record_size_change(directory, **later_size):
    """Return a stream of eight numbered frames: four at 64x48, then four at `later_size`."""
    return record_stream(directory, make_numbered_jpegs(4) + make_numbered_jpegs(8, **later_size)[4:])


@pytest.mark.parametrize("name", CORRUPT_DATA)
def test_corrupt_frame_is_reported_and_replaced_by_a_neighbor(name, tmp_path, capfd):
    messages = make_numbered_jpegs(6)
    messages[0] = messages[3] = make_compressed_message("jpeg", CORRUPT_DATA[name])
    stream = record_stream(tmp_path / "bag", messages)
    video = encode_stream(tmp_path, stream)
    assert video.corrupt_frames == {0, 3}
    assert read_frame_numbers(video.path) == [1, 1, 2, 2, 4, 5]
    assert capfd.readouterr().err == ""

    with pytest.raises(ClapboardError, match="Frame 3 of /cam is corrupt"):
        read_rgb_frame(stream, None, 3)
    valid_thumbnail, corrupt_thumbnail = iter_gray_thumbnails(stream, np.array([2, 3]), 16)
    assert valid_thumbnail is not None
    assert (corrupt_thumbnail is None) == (name != "wrong size")


def test_entirely_corrupt_clip_keeps_its_length_and_reports_every_frame(tmp_path):
    (valid,) = make_numbered_jpegs(1)
    corrupt = make_compressed_message("jpeg", CORRUPT_DATA["truncated with an end marker"])
    stream = record_stream(tmp_path / "bag", [valid, corrupt, corrupt, valid])
    video = encode_stream(tmp_path, stream, frame_indexes=[1, 1, 2])
    assert video.frame_count == 3
    assert len(read_frame_numbers(video.path)) == 3
    assert video.corrupt_frames == {1, 2}


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff", ".webp", ".bmp"])
def test_image_file_is_independent_of_the_previous_one(suffix, tmp_path):
    files = [encode_image_file(suffix, make_numbered_image(index, 64, 64)) for index in range(8)]
    stream = record_stream(tmp_path / "bag", [make_compressed_message(suffix[1:], data) for data in files])
    assert read_frame_numbers(encode_stream(tmp_path, stream).path) == list(range(8))


def test_pickled_clip_supports_repeated_skipped_and_reversed_frames(tmp_path):
    frame_indexes = [2, 2, 2, 5, 4, 9, 9]
    stream = record_stream(tmp_path, make_numbered_jpegs(10))
    clip = pickle.loads(pickle.dumps(build_recorded_clip(stream, None, np.array(frame_indexes))))
    assert list(map(read_image_number, clip.rgb_frames())) == frame_indexes
    assert list(map(read_image_number, clip.slice_rows(2, 5).rgb_frames())) == frame_indexes[2:5]
    assert len(clip.reader.refs) == 4


@pytest.mark.parametrize(
    ("later_size", "settings", "advice"),
    [
        ({"width": 128, "height": 96}, {}, "give the camera a 'resize'"),
        ({"width": 128, "height": 96}, {"crop": {"width": 32, "height": 32}}, "no 'crop'"),
        ({"width": 128, "height": 48}, {"resize": {"width": 32, "height": 24}}, r"Exclude the takes.*annotations\.$"),
    ],
)
def test_size_change_is_rejected_even_in_a_later_take(later_size, settings, advice, tmp_path):
    stream = record_size_change(tmp_path / "bag", **later_size)
    with pytest.raises(ClapboardError, match=rf"/cam.*64x48.*128x\d+ at frame 4.*{advice}"):
        encode_stream(tmp_path, stream, make_camera(**settings), frame_indexes=range(4, 8))


def test_size_change_with_the_same_aspect_ratio_is_resized(tmp_path):
    stream = record_size_change(tmp_path / "bag", width=128, height=96)
    video = encode_stream(tmp_path, stream, make_camera(resize={"width": 32, "height": 24}))
    assert read_frame_numbers(video.path) == list(range(8))
    assert not video.corrupt_frames


@pytest.mark.parametrize(
    ("settings", "expected_digest"),
    [
        ({}, "d670951772ec45a805603f71374552cc"),
        ({"crop": {"x": 2, "y": 4, "width": 33, "height": 20}, "rotate": 90}, "ccc5738a84e2963825a943f33a1891c4"),
        ({"resize": {"width": 32, "height": 24}}, "2220aef6fbacfa58d16022cd5b64a927"),
    ],
)
def test_digest_equals_that_of_release_0_1_0(settings, expected_digest, tmp_path):
    """The digest is part of every dataset's content version."""
    stream = record_stream(tmp_path, [make_raw_message("rgb8", make_numbered_image(index)) for index in range(3)])
    clip = build_recorded_clip(stream, make_camera(**settings), np.array([0, 2, 2]))
    assert clip.compute_digest() == expected_digest
