"""H.264 and H.265 topics: keyframes, reordering and packet loss."""

import numpy as np
import pytest

from clapboard.errors import ClapboardError
from clapboard.images import frame_reader
from clapboard.images.convert import decode_rgb, read_output_shape
from clapboard.images.decoding.decoder import ImageDecoder
from clapboard.images.decoding.h26x import extract_parameter_sets
from clapboard.images.recorded_clip import build_recorded_clip, read_rgb_frame
from tests.support.bags import make_numbered_image, read_image_number
from tests.support.images import (
    encode_stream,
    encode_video_packets,
    make_compressed_message,
    read_frame_numbers,
    record_stream,
)

IMAGES = [make_numbered_image(index, 64, 64) for index in range(40)]
START_CODE = b"\0\0\1"


@pytest.fixture(params=["h264", "h265"])
def codec(request):
    return request.param


def read_clip_numbers(clip):
    return [read_image_number(rgb) for rgb in clip.rgb_frames()]


def test_decoding_starts_at_the_preceding_keyframe(codec, tmp_path):
    messages, _ = encode_video_packets(codec, IMAGES)
    stream = record_stream(tmp_path / "bag", messages)
    frame_indexes = [14, 15, 15, 17, 25, 39]
    video = encode_stream(tmp_path, stream, frame_indexes=frame_indexes)
    assert read_frame_numbers(video.path) == frame_indexes
    assert not video.corrupt_frames
    assert read_image_number(read_rgb_frame(stream, None, 27)) == 27


@pytest.mark.parametrize("open_gop", [0, 1])
def test_b_frames_are_matched_to_their_own_messages(codec, open_gop, tmp_path):
    parameters = f"keyint=12:bframes=2:b-adapt=0:open-gop={open_gop}"
    messages, display_indexes = encode_video_packets(codec, IMAGES, parameters)
    assert display_indexes != sorted(display_indexes)
    stream = record_stream(tmp_path, messages, display_indexes=display_indexes)
    clip = build_recorded_clip(stream, None, np.argsort(display_indexes))
    for start in range(0, 40, 5):
        assert read_clip_numbers(clip.slice_rows(start, start + 5)) == list(range(start, start + 5))


def test_b_frames_stamped_in_transmission_order_are_rejected(codec, tmp_path):
    messages, _ = encode_video_packets(codec, IMAGES, "keyint=12:bframes=2:b-adapt=0")
    with pytest.raises(ClapboardError, match="B-frames"):
        read_clip_numbers(build_recorded_clip(record_stream(tmp_path, messages), None, np.arange(40)))


@pytest.mark.parametrize("lost_index", [13, 10])
def test_lost_packet_corrupts_frames_until_the_next_keyframe(codec, lost_index, tmp_path):
    messages, _ = encode_video_packets(codec, IMAGES, "keyint=10:bframes=0:open-gop=0")
    del messages[lost_index]
    clip = build_recorded_clip(record_stream(tmp_path, messages), None, np.arange(39))
    assert read_clip_numbers(clip) == [*range(lost_index), *[lost_index - 1] * (19 - lost_index), *range(20, 40)]
    assert clip.corrupt_frames == set(range(lost_index, 19))


def test_truncated_h264_packet_corrupts_frames_until_the_next_keyframe(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    messages, _ = encode_video_packets("h264", [np.roll(noise, 5 * index, 0) ^ index for index in range(14)])
    messages[7] = make_compressed_message("h264", messages[7].data[: len(messages[7].data) // 2])
    assert encode_stream(tmp_path, record_stream(tmp_path / "bag", messages)).corrupt_frames == {7, 8, 9}


def test_frames_before_the_first_keyframe_are_corrupt(codec, tmp_path):
    messages, _ = encode_video_packets(codec, IMAGES)
    clip = build_recorded_clip(record_stream(tmp_path, messages[6:]), None, np.arange(6))
    assert read_clip_numbers(clip) == [10] * 5 + [11]
    assert clip.corrupt_frames == {0, 1, 2, 3}


def test_parameter_sets_sent_once_serve_later_keyframes(codec, tmp_path):
    ffmpeg_codec = "hevc" if codec == "h265" else codec
    (first, *later), _ = encode_video_packets(codec, IMAGES)
    for unit in extract_parameter_sets(first.data, ffmpeg_codec).split(START_CODE)[1:]:
        unit_bytes = START_CODE + unit.rstrip(b"\0")
        later = [make_compressed_message(codec, message.data.replace(unit_bytes, b"")) for message in later]
    assert not extract_parameter_sets(later[29].data, ffmpeg_codec)
    assert read_image_number(read_rgb_frame(record_stream(tmp_path, [first, *later]), None, 33)) == 33


def test_live_decoder_returns_each_packets_frame(codec):
    decoder = ImageDecoder()
    messages, _ = encode_video_packets(codec, IMAGES[:12])
    assert [read_image_number(decode_rgb(message, None, decoder)) for message in messages] == list(range(12))


def test_stream_without_a_keyframe_is_rejected(codec, tmp_path):
    messages, _ = encode_video_packets(codec, IMAGES, "keyint=100:bframes=0")
    with pytest.raises(ClapboardError, match=r"/cam.*no keyframe"):
        read_output_shape(record_stream(tmp_path, messages[1:]))


def test_keyframe_interval_above_the_limit_is_rejected(codec, tmp_path, monkeypatch):
    messages, _ = encode_video_packets(codec, IMAGES, "keyint=100:bframes=0")
    monkeypatch.setattr(frame_reader, "MAX_KEYFRAME_INTERVAL", 20)
    with pytest.raises(ClapboardError, match="no keyframe in the 20 frames before frame 30"):
        read_rgb_frame(record_stream(tmp_path, messages), None, 30)
