"""Every supported depth format, and the rule that identifies a depth camera."""

import struct

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from clapboard.dataset.video.pixel_levels import compute_depth_levels_m
from clapboard.images.convert import decode_depth, decode_rgb, read_output_shape
from clapboard.images.decoding.decoder import ImageDecoder
from clapboard.images.headers import UnreadableImageError, is_depth_camera, parse_image_header
from clapboard.images.recorded_clip import build_recorded_clip
from clapboard.recording.reader import open_recording
from tests.support.images import (
    decode_yuv,
    encode_image_file,
    encode_rvl,
    encode_stream,
    make_camera,
    make_compressed_message,
    make_raw_message,
    record_stream,
)

DEPTH_MM = np.tile(np.array([0, 1000, 2500, 4321], np.uint16).repeat(16), (48, 1))
DEPTH_M = np.where(DEPTH_MM, DEPTH_MM / 1000, np.nan).astype(np.float32)
# image_transport's quantization of inverse depth, at its default settings.
GAIN = 100 * 101
OFFSET = 1 - GAIN / 10
INVERSE_DEPTH = np.nan_to_num(np.rint(GAIN / DEPTH_M + OFFSET)).astype(np.uint16)
HEADER = struct.pack("<iff", 0, GAIN, OFFSET)
PNG = encode_image_file(".png", DEPTH_MM)
RVL_LABEL = "16UC1; compressedDepth rvl"

DEPTH_MESSAGES = {
    "16UC1": make_raw_message("16UC1", DEPTH_MM),
    "16UC1, big-endian and padded": make_raw_message("16UC1", DEPTH_MM, padding_bytes=3, is_big_endian=True),
    "mono16": make_raw_message("mono16", DEPTH_MM),
    "32FC1": make_raw_message("32FC1", DEPTH_M),
    "32FC1 with infinities": make_raw_message("32FC1", np.nan_to_num(DEPTH_M, nan=np.inf)),
    "PNG": make_compressed_message("16UC1; png compressed ", PNG),
    "PNG without an encoding": make_compressed_message("png", PNG),
    "TIFF": make_compressed_message("16UC1; tiff compressed ", encode_image_file(".tiff", DEPTH_MM)),
    "compressedDepth": make_compressed_message("16UC1; compressedDepth", HEADER + PNG),
    "inverse PNG": make_compressed_message(
        "32FC1; compressedDepth png", HEADER + encode_image_file(".png", INVERSE_DEPTH)
    ),
    "RVL": make_compressed_message(RVL_LABEL, HEADER + encode_rvl(DEPTH_MM)),
    "inverse RVL": make_compressed_message("32FC1; compressedDepth rvl", HEADER + encode_rvl(INVERSE_DEPTH)),
}


def read_video_depth_m(video):
    """Return the depth in the only frame of `video`."""
    with av.open(str(video.path)) as container:
        (frame,) = container.decode(video=0)
    assert frame.format.name == "gray12le"
    codes = np.frombuffer(frame.planes[0], "<u2").reshape(frame.height, -1)[:, : frame.width]
    return compute_depth_levels_m(video.info)[codes]


@pytest.mark.parametrize("name", DEPTH_MESSAGES)
def test_decode_depth_is_accurate_to_one_millimeter(name):
    assert np.abs(decode_depth(DEPTH_MESSAGES[name]) - DEPTH_MM / 1000).max() < 0.001


@pytest.mark.parametrize("name", DEPTH_MESSAGES)
def test_depth_video_is_accurate_to_two_millimeters(name, tmp_path):
    video = encode_stream(tmp_path, record_stream(tmp_path / "bag", [DEPTH_MESSAGES[name]], "/depth/image"))
    assert video.info["is_depth_map"]
    assert np.abs(read_video_depth_m(video) - np.maximum(DEPTH_MM, 10) / 1000).max() < 0.002
    assert video.histogram.shape == (1, 4096)
    assert np.count_nonzero(video.histogram) == 4


@pytest.mark.parametrize("name", DEPTH_MESSAGES)
def test_decoded_depth_is_independent_of_the_previous_message(name):
    decoder = ImageDecoder(is_depth=True)
    first, second = (decoder.decode_message(DEPTH_MESSAGES[name]).pixels.copy() for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("topic", "message", "expected"),
    [
        ("/range", DEPTH_MESSAGES["16UC1"], True),
        ("/camera/Depth/image", DEPTH_MESSAGES["mono16"], True),
        ("/infrared", DEPTH_MESSAGES["mono16"], False),
        ("/depth_camera/color", make_raw_message("rgb8", np.zeros((4, 4, 3), np.uint8)), False),
    ],
    ids=["16UC1", "mono16 named depth", "other mono16", "color named depth"],
)
def test_is_depth_camera_agrees_with_the_exported_shape(topic, message, expected, tmp_path):
    assert is_depth_camera(topic, parse_image_header(message)) == expected
    assert read_output_shape(record_stream(tmp_path, [message], topic)).is_depth == expected


def test_is_depth_camera_without_header_uses_the_name():
    assert is_depth_camera("/camera/aligned_depth")
    assert not is_depth_camera("/camera/color")


def test_depth_is_rejected_by_the_color_encoder():
    with pytest.raises(UnreadableImageError, match="depth"):
        decode_yuv(DEPTH_MESSAGES["16UC1"])


def test_decode_rgb_gives_each_depth_its_own_color():
    assert len(np.unique(decode_rgb(DEPTH_MESSAGES["16UC1"])[0], axis=0)) == 4


def test_resizing_depth_adds_no_new_values():
    message = DEPTH_MESSAGES["16UC1"]
    resized = decode_depth(message, make_camera(rotate=90, resize={"width": 22, "height": 26}))
    assert np.array_equal(np.unique(resized), np.unique(decode_depth(message)))


@given(arrays(np.uint16, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.just(0) | st.integers(0, 65535)))
def test_rvl_round_trip_is_lossless(depth_mm):
    depth_m = decode_depth(make_compressed_message(RVL_LABEL, HEADER + encode_rvl(depth_mm)))
    assert np.array_equal(np.rint(depth_m * 1000), depth_mm[: depth_m.shape[0], : depth_m.shape[1]])


def test_truncated_rvl_is_reported_as_corrupt():
    with pytest.raises(UnreadableImageError, match="corrupt"):
        decode_depth(make_compressed_message(RVL_LABEL, HEADER + encode_rvl(DEPTH_MM)[:-8]))


def test_real_robot_compressed_depth_matches_its_raw_depth(samples, tmp_path):
    directory, topic = samples / "bags" / "ros1_image_codecs", "/spot/depth/frontleft/image"
    streams = [
        open_recording(directory / f"{name}.bag").get_image_stream(topic if name == "raw" else f"{topic}/{name}")
        for name in ("raw", "compressed", "compressedDepth")
    ]
    expected_m, *others_m = (
        next(build_recorded_clip(stream, None, np.array([0])).depth_frames()) for stream in streams
    )
    assert expected_m.shape == (240, 424)
    assert 0.5 < np.median(expected_m[expected_m > 0]) < 5
    for depth_m in others_m:
        assert np.array_equal(depth_m, expected_m)
    assert np.abs(read_video_depth_m(encode_stream(tmp_path, streams[2])) - expected_m.clip(0.01, 10)).max() < 0.002
