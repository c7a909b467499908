"""Encoding videos in chunks, and joining and splitting the results."""

import json
import os
import subprocess
import sys

import av
import cv2
import numpy as np
import pytest

from clapboard.dataset.video.histogram import compute_video_histogram
from clapboard.dataset.video.remux import concatenate_videos, extract_frames
from clapboard.errors import ClapboardError
from clapboard.export.encoding.jobs import encode_videos
from tests.support.bags import encode_jpeg, make_numbered_image
from tests.support.images import (
    encode_stream,
    make_camera,
    make_compressed_message,
    make_numbered_jpegs,
    make_raw_message,
    make_video_job,
    read_frame_numbers,
    read_video,
    record_stream,
)

PRINT_LEROBOT_OPTIONS_SCRIPT = """
import json, sys
from lerobot.configs.video import encoder_config_from_video_info
print(json.dumps([encoder_config_from_video_info(info).get_codec_options() for info in json.load(sys.stdin)]))
"""


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    return record_stream(tmp_path_factory.mktemp("bag"), make_numbered_jpegs(60, height=64))


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr("clapboard.export.encoding.jobs.MAX_FRAMES_PER_CHUNK", 16)


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize(
    ("codec", "fps", "timescale"), [("h264", 30, 15360), ("av1", 25, 12800), ("h264", 12.5, 12800)]
)
def test_chunked_video_has_the_layout_that_lerobot_expects(codec, fps, timescale, stream, tmp_path, capfd):
    video = encode_stream(tmp_path, stream, frame_indexes=range(37), codec=codec, fps=fps)
    assert read_frame_numbers(video.path) == list(range(37))
    with av.open(str(video.path)) as container:
        track = container.streams.video[0]
        packets = [packet for packet in container.demux(track) if packet.size]
        assert track.codec_context.codec.canonical_name == video.info["video.codec"]
        assert track.codec_context.pix_fmt == video.info["video.pix_fmt"]
        assert not track.codec_context.has_b_frames
        assert 1 / track.time_base == timescale
        assert track.average_rate == fps
    assert [packet.pts for packet in packets] == [index * timescale / fps for index in range(37)]
    assert [packet.is_keyframe for packet in packets] == [index % 2 == 0 for index in range(37)]
    assert capfd.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_video_bytes_are_independent_of_worker_count(codec, stream, tmp_path):
    jobs = [make_video_job(stream, frame_indexes=indexes, codec=codec) for indexes in (range(40), range(40, 43))]
    progress_reports = []
    serial_videos = encode_videos(jobs, tmp_path / "serial", 1, cache_directory=tmp_path / "serial_cache")
    parallel_videos = encode_videos(
        jobs,
        tmp_path / "parallel",
        worker_count=2,
        progress=lambda stage, count, total: progress_reports.append((count, total)),
        cache_directory=tmp_path / "parallel_cache",
    )
    for serial, parallel in zip(serial_videos, parallel_videos, strict=True):
        assert serial.path.read_bytes() == parallel.path.read_bytes()
        assert np.array_equal(serial.histogram, parallel.histogram)
    assert progress_reports == [(count, 43) for count in (0, 16, 32, 40, 43)]


@pytest.mark.usefixtures("short_chunks")
def test_chunks_with_different_quantizers_join_into_a_valid_video(tmp_path):
    noise = cv2.GaussianBlur(np.random.default_rng(0).integers(256, size=(48, 64, 1), dtype=np.uint8), (3, 3), 0)
    images = [np.full((48, 64), 90, np.uint8)] * 16 + [noise] * 16
    stream = record_stream(tmp_path / "bag", [make_raw_message("mono8", image) for image in images])
    video = encode_stream(tmp_path, stream)
    assert b"qp=24" in video.path.read_bytes()
    assert b"qp=28" in video.path.read_bytes()
    for rgb, image in zip(read_video(video.path), images, strict=True):
        assert cv2.PSNR(rgb[..., 1].copy(), image) > 34


def test_histogram_mean_matches_the_source_images(tmp_path):
    colors = [(200, 100, 20)] * 16 + [(0, 50, 250)] * 4
    jpegs = [encode_jpeg(np.full((48, 64, 3), color, np.uint8)) for color in colors]
    stream = record_stream(tmp_path / "bag", [make_compressed_message("jpeg", jpeg) for jpeg in jpegs])
    video = encode_stream(tmp_path, stream)
    for histogram in (video.histogram, compute_video_histogram(video.path, video.frame_count, False)):
        assert histogram @ np.arange(256) / histogram.sum(axis=1) == pytest.approx(np.mean(colors, axis=0), abs=2)


@pytest.mark.parametrize("codec", ["h264", "av1"])
def test_encoded_videos_concatenate_and_split_without_reencoding(codec, stream, tmp_path):
    frame_ranges = [range(7), range(20, 25), range(40, 41)]
    jobs = [make_video_job(stream, frame_indexes=indexes, codec=codec) for indexes in frame_ranges]
    paths = [video.path for video in encode_videos(jobs, tmp_path, 1)]
    packed_path = tmp_path / "packed.mp4"
    concatenate_videos(paths, packed_path, 30)
    assert read_frame_numbers(packed_path) == [index for indexes in frame_ranges for index in indexes]

    extract_frames(packed_path, 7 / 30, 5, tmp_path / "second.mp4", 30)
    assert np.array_equal(read_video(tmp_path / "second.mp4"), read_video(paths[1]))
    extract_frames(paths[0], 0, 7, tmp_path / "entire.mp4", 30)
    assert (tmp_path / "entire.mp4").samefile(paths[0])
    for start_s, frame_count in ((1 / 30, 2), (7 / 30, 50)):
        with pytest.raises(ClapboardError, match="keyframe"):
            extract_frames(packed_path, start_s, frame_count, tmp_path / "invalid.mp4", 30)


def test_videos_of_different_sizes_are_not_concatenated(stream, tmp_path):
    cameras = [make_camera(resize={"width": side, "height": side}) for side in (32, 48)]
    paths = [encode_stream(tmp_path, stream, camera, frame_indexes=[0]).path for camera in cameras]
    with pytest.raises(ClapboardError, match="differ in size"):
        concatenate_videos(paths, tmp_path / "packed.mp4", 30)


def test_truncated_video_is_not_concatenated(stream, tmp_path):
    video = encode_stream(tmp_path, stream, frame_indexes=[0])
    (tmp_path / "truncated.mp4").write_bytes(video.path.read_bytes()[:100])
    with pytest.raises(ClapboardError, match=r"truncated\.mp4"):
        concatenate_videos([tmp_path / "truncated.mp4"], tmp_path / "packed.mp4", 30)


def test_image_too_small_for_the_encoder_is_rejected(tmp_path):
    stream = record_stream(tmp_path / "bag", [make_raw_message("16UC1", np.ones((2, 4), np.uint16))])
    with pytest.raises(ClapboardError, match=r"cannot encode 4x2.*resize"):
        encode_stream(tmp_path, stream)


@pytest.mark.lerobot
def test_lerobot_rebuilds_each_encoder_from_the_video_info(stream, tmp_path):
    pytest.importorskip("lerobot")
    depth_message = make_raw_message("16UC1", make_numbered_image(1)[..., 0].astype(np.uint16))
    infos = [encode_stream(tmp_path, stream, frame_indexes=[0], codec=codec).info for codec in ("h264", "av1")]
    infos.append(encode_stream(tmp_path, record_stream(tmp_path / "bag", [depth_message])).info)
    command = [sys.executable, "-c", PRINT_LEROBOT_OPTIONS_SCRIPT]
    result = subprocess.run(command, input=json.dumps(infos), text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    h264_options, av1_options, hevc_options = json.loads(result.stdout)
    assert "bframes=0" in h264_options["x264-params"]
    assert {key: av1_options[key] for key in ("g", "crf", "preset")} == {"g": 2, "crf": 30, "preset": 12}
    assert "lossless=1" in hevc_options["x265-params"]


@pytest.mark.skipif(os.geteuid() != 0, reason="SVT-AV1 changes the scheduling policy only for root")
def test_av1_encoding_as_root_keeps_scheduling_policy(stream, tmp_path):
    encode_stream(tmp_path, stream, frame_indexes=[0], codec="av1")
    assert os.sched_getscheduler(0) != os.SCHED_FIFO
