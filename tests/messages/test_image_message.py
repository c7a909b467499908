import cv2
import numpy as np
import pytest

from clapboard.errors import ClapboardError
from clapboard.recording.image_reader import read_images
from clapboard.recording.reader import open_recording
from tests.support.bag_formats import BAG_WRITERS
from tests.support.bags import BagBuilder, encode_jpeg, make_noise_image, to_timestamp_ns

IMAGE, COMPRESSED_IMAGE = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
RAW_FIELDS = {"height": 60, "width": 80, "encoding": "rgb8", "step": 240}


def encode_png(rgb):
    return cv2.imencode(".png", rgb)[1].tobytes()


def record_image_stream(tmp_path, type_name, messages, bag_format="clapboard", definitions=None):
    bag = BagBuilder(definitions)
    for time_s, message in enumerate(messages):
        bag.add_message("/cam", type_name, time_s, message)
    return open_recording(BAG_WRITERS[bag_format](bag, tmp_path / "bag")).get_image_stream("/cam")


@pytest.mark.parametrize("bag_format", ["clapboard", "db3"])
@pytest.mark.parametrize("encode", [encode_jpeg, encode_png], ids=["jpeg", "png"])
def test_scan_flags_truncated_and_repeated_images_but_not_padded(tmp_path, bag_format, encode):
    first, second = encode(make_noise_image(1)), encode(make_noise_image(2))
    frames = [first, first, second[:-40], second + bytes(900) + b"\xff\xda", b"", second, second]
    messages = [{"format": "x", "data": data} for data in frames]
    messages += [{"header": {"frame_id": "long" * 90}, "format": "x", "data": second}, b"\0\1\0\0broken"]
    stream = record_image_stream(tmp_path, COMPRESSED_IMAGE, messages, bag_format)
    assert np.flatnonzero(stream.is_corrupt).tolist() == [2, 4, 8]
    assert np.flatnonzero(stream.is_repeated).tolist() == [1, 6, 7]
    assert [bytes(image.data) for image in read_images(stream.refs)] == [*frames, second, b""]


def test_scan_flags_truncated_jpeg_with_complete_thumbnail(tmp_path):
    thumbnail = encode_jpeg(make_noise_image(0, width=8, height=8))
    segment = b"\xff\xe1" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail
    jpeg = b"\xff\xd8" + segment + encode_jpeg(make_noise_image(1))[2:]
    messages = [{"format": "jpeg", "data": data} for data in (jpeg, jpeg[:-9])]
    assert record_image_stream(tmp_path, COMPRESSED_IMAGE, messages).is_corrupt.tolist() == [False, True]


def test_scan_compares_every_byte_and_size_of_raw_images(tmp_path):
    original, modified = make_noise_image(1), make_noise_image(1)
    modified[0, 0, 0] ^= 1
    messages = [RAW_FIELDS | {"data": data} for data in (original, original, modified, make_noise_image(2)[:30])]
    stream = record_image_stream(tmp_path, IMAGE, [*messages, RAW_FIELDS | {"width": 160, "data": modified}])
    assert np.flatnonzero(stream.is_repeated).tolist() == [1]
    assert np.flatnonzero(stream.is_corrupt).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"width": 8, "height": 2, "step": 16, "data": bytes(32)}, "/cam.*rgb8 8x2 needs 48 bytes.*has 32"),
        ({"width": 100_000, "height": 100_000, "data": bytes(64)}, "over Clapboard's limit"),
    ],
)
def test_stream_without_valid_image_raises_with_sizes(tmp_path, fields, expected_error):
    with pytest.raises(ClapboardError, match=expected_error):
        record_image_stream(tmp_path, IMAGE, [RAW_FIELDS | fields] * 2)


@pytest.mark.parametrize(
    ("type_name", "definition", "fields"),
    [
        (
            "foxglove_msgs/msg/CompressedVideo",
            "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format",
            {"timestamp": to_timestamp_ns(7), "format": "h264"},
        ),
        (
            "ffmpeg_image_transport_msgs/msg/FFMPEGPacket",
            "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
            "bool is_bigendian\nuint8[] data",
            {"header": {"stamp": to_timestamp_ns(7)}, "encoding": "h264"},
        ),
    ],
    ids=["foxglove", "ffmpeg"],
)
def test_video_packets_are_read_with_format_and_stamp(tmp_path, type_name, definition, fields):
    packets = [b"\0\0\0\1" + bytes([65 + size]) * size for size in (1, 50, 99)]
    messages = [fields | {"data": data} for data in packets]
    stream = record_image_stream(tmp_path, type_name, messages, definitions={type_name: definition})
    images = [(image.encoding, image.is_compressed, bytes(image.data)) for image in read_images(stream.refs)]
    assert images == [("h264", True, data) for data in packets]
    assert stream.times.stamp_ns.tolist() == [to_timestamp_ns(7)] * 3
    assert not stream.is_corrupt.any()
