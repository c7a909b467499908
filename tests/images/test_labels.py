"""Labels whose later parts change the colors, and the color tags of exported video."""

from dataclasses import replace
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from clapboard.images.convert import convert_to_jpeg, decode_rgb
from clapboard.messages.streams import ImageMessage
from tests.support.bags import encode_jpeg
from tests.support.images import (
    QUADRANT_COLORS,
    encode_image_file,
    encode_stream,
    make_compressed_message,
    make_quadrant_image,
    read_video,
    record_stream,
    sample_quadrant_colors,
)

RGB = make_quadrant_image()
TOLERANCE = 8


def assert_quadrant_colors(image, expected=QUADRANT_COLORS):
    assert np.abs(sample_quadrant_colors(image) - expected).max() <= TOLERANCE


def export_first_frame(directory, messages):
    return read_video(encode_stream(directory, record_stream(directory / "bag", messages)).path)[0]


@pytest.mark.parametrize(
    ("label", "suffix", "is_swapped"),
    [
        ("rgb8; tiff compressed ", ".tiff", True),
        ("bgr8; tiff compressed ", ".tiff", False),
        ("rgb8; jpeg compressed rgb8", ".jpg", True),
        ("bgr8; png compressed rgb8", ".png", True),
        ("rgb8; jpeg compressed bgr8", ".jpg", False),
        ("rgb8; jpeg compressed", ".jpg", False),
    ],
)
def test_image_file_with_stored_encoding_decodes_to_true_colors(tmp_path, label, suffix, is_swapped):
    message = make_compressed_message(label, encode_image_file(suffix, RGB[..., ::-1] if is_swapped else RGB))
    assert_quadrant_colors(decode_rgb(message))
    assert_quadrant_colors(cv2.imdecode(np.frombuffer(convert_to_jpeg(message), np.uint8), cv2.IMREAD_COLOR)[..., ::-1])
    assert_quadrant_colors(export_first_frame(tmp_path, [message] * 2))


def encode_luma_only_packets(encoding, pixels):
    """Return H.264 packets with `pixels` as luma and zeros as chroma, as ffmpeg_image_transport makes them."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = pixels.shape
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 30)
    encoder.options = {"qp": "1", "tune": "zerolatency"}
    frame = av.VideoFrame.from_ndarray(np.vstack([pixels, 0 * pixels[::2]]), format="yuv420p")
    label = f"h264;yuv420p;{encoding};{encoding}"
    return [make_compressed_message(label, packet) for packet in encoder.encode(frame) + encoder.encode(None)]


@pytest.mark.parametrize("encoding", ["mono8", "bayer_rggb8"])
def test_video_packet_with_single_channel_label_ignores_chroma(tmp_path, encoding):
    channels = np.tile([[0, 1], [1, 2]] if encoding != "mono8" else np.zeros((2, 2), int), (24, 32))
    messages = encode_luma_only_packets(encoding, np.take_along_axis(RGB, channels[..., None], 2)[..., 0])
    expected = QUADRANT_COLORS[..., :1] if encoding == "mono8" else QUADRANT_COLORS
    assert_quadrant_colors(decode_rgb(messages[0]), expected)
    assert_quadrant_colors(export_first_frame(tmp_path, messages), expected)


@pytest.mark.parametrize("buffer_bytes", [0, 64 * 48 * 2])
def test_raw_image_that_holds_jpeg_decodes_as_jpeg(tmp_path, buffer_bytes):
    jpeg = encode_jpeg(RGB)
    message = ImageMessage("yuv422", jpeg.ljust(buffer_bytes, b"\x5a"), False, 64, 48, 128)
    truncated = replace(message, data=jpeg[:-40].ljust(buffer_bytes, b"\0"))
    stream = record_stream(tmp_path / "corrupt", [message, truncated, message])
    assert stream.is_corrupt.tolist() == [False, True, False]
    assert_quadrant_colors(export_first_frame(tmp_path, [message] * 2))


@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_exported_video_has_limited_range_bt601_tags(tmp_path, codec):
    image = make_quadrant_image(128, 96)
    stream = record_stream(tmp_path / "bag", [make_compressed_message("jpeg", encode_jpeg(image))] * 2)
    with av.open(str(encode_stream(tmp_path, stream, codec=codec).path)) as container:
        frame = next(container.decode(video=0))
    # AVCOL_SPC_SMPTE170M and AVCOL_RANGE_MPEG.
    assert (frame.colorspace, frame.color_range) == (6, 1)
    assert_quadrant_colors(frame.to_ndarray(format="rgb24"))
