"""Every supported color format, through the live conversions and through the video encoder."""

import struct
import zlib
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard.errors import ClapboardError
from clapboard.images.convert import convert_to_jpeg, decode_rgb, read_output_shape
from clapboard.images.headers import UnreadableImageError
from clapboard.images.recorded_clip import read_rgb_frame
from clapboard.images.thumbnails import iter_gray_thumbnails
from clapboard.recording.reader import open_recording
from tests.support.bags import encode_jpeg
from tests.support.images import (
    QUADRANT_COLORS,
    decode_yuv,
    encode_image_file,
    encode_rvl,
    encode_stream,
    encode_video_packets,
    make_camera,
    make_compressed_message,
    make_quadrant_image,
    make_raw_message,
    read_video,
    record_stream,
    sample_quadrant_colors,
)

RGB = make_quadrant_image()
NOISE = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
HUFFMAN_TABLE_MARKER = b"\xff\xc4"
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def compute_yuv_planes():
    """Return the limited-range Y, Cb and Cr planes of RGB, by the matrix in BT.601."""
    matrix = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]])
    return np.moveaxis(np.rint(RGB / 255 @ matrix.T + (16, 128, 128)).astype(np.uint8), 2, 0)


def make_packed_422_message(encoding, is_luma_first):
    luma, cb, cr = compute_yuv_planes()
    chroma = np.dstack([cb[:, ::2], cr[:, ::2]]).reshape(luma.shape)
    return make_raw_message(encoding, np.dstack([luma, chroma] if is_luma_first else [chroma, luma]), padding_bytes=4)


def make_semi_planar_message(encoding):
    luma, *chroma = compute_yuv_planes()
    interleaved = np.dstack(chroma if encoding == "nv12" else chroma[::-1])[::2, ::2].reshape(24, 64)
    return make_raw_message(encoding, np.vstack([luma, interleaved]), height=48)


def make_subsampled_jpeg_message(subsampling):
    factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{subsampling}")
    return make_compressed_message("jpeg", encode_image_file(".jpg", RGB, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor))


def make_bayer_mosaic(pattern):
    channels = np.tile(np.reshape(["rgb".index(letter) for letter in pattern], (2, 2)), (24, 32))
    return np.take_along_axis(RGB, channels[..., None], 2)[..., 0]


def remove_huffman_tables(jpeg):
    while (offset := jpeg.find(HUFFMAN_TABLE_MARKER)) >= 0:
        jpeg = jpeg[:offset] + jpeg[offset + 2 + int.from_bytes(jpeg[offset + 2 : offset + 4], "big") :]
    return jpeg


def make_oversized_message(image_format):
    """Return a small message whose header declares 60,000 by 60,000 pixels."""
    if image_format == "jpeg":
        jpeg = encode_jpeg(RGB)
        offset = jpeg.index(b"\xff\xc0") + 5
        return make_compressed_message("jpeg", jpeg[:offset] + struct.pack(">HH", 60_000, 60_000) + jpeg[offset + 4 :])
    if image_format == "png":
        png = encode_image_file(".png", RGB)
        chunk = png[12:16] + struct.pack(">II", 60_000, 60_000) + png[24:29]
        return make_compressed_message("png", png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:])
    return make_compressed_message("16UC1; compressedDepth rvl", bytes(12) + struct.pack("<III", 60_000, 60_000, 0))


COLOR_MESSAGES = {
    "rgb8": make_raw_message("rgb8", RGB),
    "rgb8 with padded rows": make_raw_message("rgb8", RGB, padding_bytes=5),
    "bgr8": make_raw_message("bgr8", RGB[..., ::-1]),
    "8UC3": make_raw_message("8UC3", RGB[..., ::-1]),
    "rgba8": make_raw_message("rgba8", cv2.cvtColor(RGB, cv2.COLOR_RGB2RGBA)),
    "bgra8": make_raw_message("bgra8", cv2.cvtColor(RGB, cv2.COLOR_RGB2BGRA)),
    "rgb16, big-endian": make_raw_message("rgb16", RGB.astype(np.uint16) << 8, is_big_endian=True),
    **{name: make_packed_422_message(name, is_luma_first=True) for name in ("yuv422_yuy2", "yuyv")},
    **{name: make_packed_422_message(name, is_luma_first=False) for name in ("yuv422", "uyvy")},
    **{name: make_semi_planar_message(name) for name in ("nv12", "nv21")},
    "nv12 with chroma counted in its step": replace(make_semi_planar_message("nv12"), step=96),
    **{name: make_raw_message(f"bayer_{name}8", make_bayer_mosaic(name)) for name in ("rggb", "bggr", "gbrg", "grbg")},
    "bayer16": make_raw_message("bayer_grbg16", make_bayer_mosaic("grbg").astype(np.uint16) * 257, padding_bytes=1),
    "bayer in a PNG": make_compressed_message(
        "bayer_rggb8; png compressed ", encode_image_file(".png", make_bayer_mosaic("rggb"))
    ),
    "image_transport's JPEG": make_compressed_message("rgb8; jpeg compressed bgr8", encode_jpeg(RGB)),
    "unlabeled JPEG": make_compressed_message("", encode_jpeg(RGB)),
    **{f"JPEG {name}": make_subsampled_jpeg_message(name) for name in ("411", "422", "440", "444")},
    "progressive JPEG": make_compressed_message(
        "jpeg", encode_image_file(".jpg", RGB, cv2.IMWRITE_JPEG_PROGRESSIVE, 1)
    ),
    "JPEG without Huffman tables": make_compressed_message("mjpeg", remove_huffman_tables(encode_jpeg(RGB))),
    "JPEG padded with zeros": make_compressed_message("jpeg", encode_jpeg(RGB) + bytes(300)),
    "JPEG followed by stale data": make_compressed_message("jpeg", encode_jpeg(RGB) + encode_jpeg(NOISE)[-900:]),
    "PNG": make_compressed_message("bgr8; png compressed bgr8", encode_image_file(".png", RGB)),
    "PNG labeled JPEG": make_compressed_message("jpeg", encode_image_file(".png", RGB)),
    **{name: make_compressed_message(name, encode_image_file(f".{name}", RGB)) for name in ("tiff", "bmp", "webp")},
    "H.264": encode_video_packets("h264", [RGB])[0][0],
    "H.264 in BT.709": encode_video_packets("h264", [RGB], colorspace="ITU709")[0][0],
    "H.265": replace(encode_video_packets("h265", [RGB])[0][0], encoding="hevc_nvenc"),
}
FUZZED_MESSAGES = [
    *(COLOR_MESSAGES[name] for name in ("unlabeled JPEG", "PNG", "tiff", "H.264", "H.265")),
    make_compressed_message("32FC1; compressedDepth rvl", struct.pack("<iff", 0, 9, 1) + encode_rvl(NOISE[:6, :6, 0])),
    make_compressed_message(
        "32FC1; compressedDepth png", bytes(12) + encode_image_file(".png", NOISE[:6, :6, 0].astype(np.uint16))
    ),
]


def assert_quadrant_image(rgb):
    assert rgb.shape == RGB.shape
    assert np.abs(sample_quadrant_colors(rgb) - QUADRANT_COLORS).max() <= 6


@pytest.mark.parametrize("name", COLOR_MESSAGES)
def test_live_conversions_preserve_colors(name):
    message = COLOR_MESSAGES[name]
    assert_quadrant_image(decode_rgb(message))
    assert_quadrant_image(cv2.imdecode(np.frombuffer(convert_to_jpeg(message), np.uint8), cv2.IMREAD_COLOR)[..., ::-1])


@pytest.mark.parametrize("name", COLOR_MESSAGES)
def test_video_and_thumbnail_preserve_colors(name, tmp_path):
    stream = record_stream(tmp_path / "bag", [COLOR_MESSAGES[name]])
    video = encode_stream(tmp_path, stream)
    assert not video.corrupt_frames
    assert_quadrant_image(*read_video(video.path))
    (thumbnail,) = iter_gray_thumbnails(stream, np.array([0]), 16)
    assert thumbnail.shape == (12, 16)
    assert np.abs(sample_quadrant_colors(thumbnail) - QUADRANT_COLORS @ LUMA_WEIGHTS).max() <= 6


@pytest.mark.parametrize(
    "make_message",
    [
        lambda gray: make_raw_message("mono8", gray),
        lambda gray: make_raw_message("mono16", gray.astype(np.uint16) * 257),
        lambda gray: make_compressed_message("mono8; jpeg compressed ", encode_image_file(".jpg", gray)),
        lambda gray: make_compressed_message(
            "mono16; png compressed ", encode_image_file(".png", gray.astype(np.uint16) * 257)
        ),
    ],
    ids=["mono8", "mono16", "JPEG", "16-bit PNG"],
)
def test_grayscale_maps_to_limited_range_with_neutral_chroma(make_message):
    black_and_white = np.repeat(np.array([[0, 255]], np.uint8), 16, axis=1).repeat(16, axis=0)
    yuv = decode_yuv(make_message(black_and_white))
    assert yuv[0, [0, -1]].tolist() == [16, 235]
    assert (yuv[16:] == 128).all()


@pytest.mark.parametrize("name", ["bgr8", "yuyv", "nv12", "unlabeled JPEG", "JPEG 422"])
@pytest.mark.parametrize("rotation_deg", [0, 90, 180, 270])
@pytest.mark.parametrize(("x", "y"), [(8, 4), (9, 5)])
def test_image_is_cropped_then_rotated_then_resized(name, rotation_deg, x, y):
    camera = make_camera(
        crop={"x": x, "y": y, "width": 64 - 2 * x, "height": 48 - 2 * y},
        rotate=rotation_deg,
        resize={"width": 32, "height": 56},
    )
    message = COLOR_MESSAGES[name]
    for rgb in (decode_rgb(message, camera), cv2.cvtColor(decode_yuv(message, camera), cv2.COLOR_YUV2RGB_I420)):
        assert rgb.shape == (56, 32, 3)
        assert np.abs(sample_quadrant_colors(rgb) - np.rot90(QUADRANT_COLORS, -rotation_deg // 90)).max() <= 4


@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_odd_sized_video_is_trimmed_to_its_declared_shape(codec, tmp_path):
    message = make_compressed_message("jpeg", encode_jpeg(make_quadrant_image(225, 171)))
    video = encode_stream(tmp_path, record_stream(tmp_path / "bag", [message]), codec=codec)
    (rgb,) = read_video(video.path)
    assert rgb.shape[:2] == (170, 224)
    assert (video.info["video.height"], video.info["video.width"]) == (170, 224)
    assert np.abs(sample_quadrant_colors(rgb) - QUADRANT_COLORS).max() <= 6


@pytest.mark.parametrize(
    ("message", "error_pattern"),
    [
        (make_raw_message("rgb8", RGB[:4, :8, :2]), r"/cam.*8x4.*needs 96 bytes.*has 64"),
        (replace(make_raw_message("rgb8", np.zeros((4, 8, 4), np.uint8)), step=24), r"needs 96 bytes.*has 128"),
        (make_raw_message("rbg8", RGB), r"/cam.*'rbg8'.*The encodings are"),
        (make_compressed_message("theora", b"\x80theora" * 9), r"/cam.*'theora'.*not JPEG"),
    ],
    ids=["too few bytes", "too many bytes", "unknown encoding", "unknown format"],
)
def test_topic_without_readable_image_is_rejected_with_the_cause(message, error_pattern, tmp_path):
    with pytest.raises(ClapboardError, match=error_pattern):
        read_output_shape(record_stream(tmp_path, [message] * 2))


@pytest.mark.parametrize("image_format", ["jpeg", "png", "rvl"])
def test_oversized_image_is_rejected_from_its_header(image_format):
    with pytest.raises(UnreadableImageError, match=r"60000x60000.*limit"):
        decode_rgb(make_oversized_message(image_format))


def test_convert_to_jpeg_reencodes_only_when_necessary():
    message = COLOR_MESSAGES["unlabeled JPEG"]
    assert convert_to_jpeg(message, make_camera()) == message.data
    assert convert_to_jpeg(message, make_camera(rotate=180)) != message.data
    assert HUFFMAN_TABLE_MARKER in convert_to_jpeg(COLOR_MESSAGES["JPEG without Huffman tables"])


@pytest.mark.parametrize("message", FUZZED_MESSAGES, ids=lambda message: message.encoding)
@given(edits=st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), max_size=4), length_ratio=st.floats(0, 3))
def test_corrupt_bytes_give_an_image_or_unreadable_image_error(message, edits, length_ratio):
    data = bytearray(message.data)
    for fraction, value in edits:
        # Cubing concentrates the edits in the header.
        data[int(fraction**3 * len(data))] = value
    data = bytes(data[: int(length_ratio * len(data))])
    # An unchanged message must decode, so that rejecting everything does not pass.
    with suppress(() if data == message.data else UnreadableImageError):
        assert decode_rgb(replace(message, data=data)).shape[2] == 3


@pytest.mark.parametrize(
    ("camera_name", "shape"), [("hand_color", (480, 640)), ("frontleft", (480, 640)), ("hand_mono", (170, 224))]
)
def test_real_robot_videos_match_its_raw_images(camera_name, shape, samples, tmp_path):
    directory, topic = samples / "bags" / "ros1_image_codecs", f"/spot/camera/{camera_name}/image"
    raw_recording = open_recording(directory / "raw.bag")
    ((_, message),) = raw_recording.iter_messages(topic)
    fields = message if isinstance(message, dict) else vars(message)
    pixels = np.frombuffer(fields["data"], np.uint8).reshape(fields["height"], fields["width"], -1)[: shape[0]]
    expected = np.ascontiguousarray(np.broadcast_to(pixels, (*shape, 3)))
    raw_stream = raw_recording.get_image_stream(topic)
    assert np.array_equal(read_rgb_frame(raw_stream, None, 0), expected)

    compressed_stream = open_recording(directory / "compressed.bag").get_image_stream(f"{topic}/compressed")
    for stream in (raw_stream, compressed_stream):
        (rgb,) = read_video(encode_stream(tmp_path, stream).path)
        assert cv2.PSNR(rgb, expected) > 28
        assert np.abs((rgb - expected.astype(float)).mean(axis=(0, 1))).max() < 2


def test_sample_bag_with_too_few_image_bytes_is_rejected(samples):
    recording = open_recording(samples / "bags" / "all_types_mcap")
    topic = next(name for name, topic in recording.topics.items() if topic.type_name == "sensor_msgs/msg/Image")
    with pytest.raises(ClapboardError, match=rf"{topic}.*921600.* 30\b"):
        read_output_shape(recording.get_image_stream(topic))
