"""The frame index read from an MP4's sample table must equal the one built from its packets."""

from dataclasses import asdict

import av
import numpy as np
import pytest

from clapboard import open_dataset
from clapboard.dataset.errors import CorruptDatasetError
from clapboard.dataset.video import frame_index
from clapboard.dataset.video.frame_index import read_frame_index, scan_frame_index
from tests.support.datasets import WORLD, make_episodes, rewrite_video, write_dataset

FRAME_COUNT = 40
(EPISODE,) = make_episodes([FRAME_COUNT])


@pytest.fixture
def video_path(tmp_path):
    write_dataset(tmp_path / "dataset", [EPISODE])
    return open_dataset(tmp_path / "dataset").entries[0].videos[WORLD].path


def assert_index_equals_scan(path):
    np.testing.assert_equal(asdict(read_frame_index(path)), asdict(scan_frame_index(path)))


@pytest.mark.skipif(not hasattr(av.stream.Stream, "index_entries"), reason="this PyAV does not expose the sample table")
def test_read_frame_index_of_exported_video_reads_no_packets(video_path, monkeypatch):
    expected = scan_frame_index(video_path)
    monkeypatch.delattr(frame_index, "scan_frame_index")
    np.testing.assert_equal(asdict(read_frame_index(video_path)), asdict(expected))


def test_read_frame_index_lists_times_and_keyframes(video_path):
    index = read_frame_index(video_path)
    assert index.frame_size == (64, 48)
    assert index.codec == "h264"
    np.testing.assert_allclose(index.times_s, np.arange(FRAME_COUNT) / 30)
    assert index.is_keyframe.tolist() == [True, False] * (FRAME_COUNT // 2)


@pytest.mark.parametrize("options", [{"bf": "3"}, {"bf": "0", "g": "1"}, {"bf": "0", "g": "250"}], ids=str)
def test_read_frame_index_with_other_encoder_settings_equals_scan(options, video_path):
    rewrite_video(video_path, EPISODE.clips[WORLD], options)
    assert_index_equals_scan(video_path)


def test_read_frame_index_of_real_footage_equals_scan(samples):
    paths = list(samples.glob("footage/*.mp4"))
    assert paths
    for path in paths:
        assert_index_equals_scan(path)


@pytest.mark.parametrize("removed_bytes", [1, 1000])
def test_read_frame_index_of_truncated_file_omits_lost_frames(video_path, removed_bytes):
    video_path.write_bytes(video_path.read_bytes()[:-removed_bytes])
    assert np.count_nonzero(read_frame_index(video_path).packet_sizes) < FRAME_COUNT
    assert_index_equals_scan(video_path)


@pytest.mark.parametrize("read_index", [read_frame_index, scan_frame_index])
def test_frame_index_of_missing_file_names_it(read_index, tmp_path):
    with pytest.raises(CorruptDatasetError, match=r"absent\.mp4 is missing"):
        read_index(tmp_path / "absent.mp4")


@pytest.mark.parametrize("read_index", [read_frame_index, scan_frame_index])
def test_frame_index_of_text_file_names_it(read_index, tmp_path):
    (tmp_path / "text.mp4").write_text("not a video")
    with pytest.raises(CorruptDatasetError, match=r"text\.mp4 cannot be read: Invalid data"):
        read_index(tmp_path / "text.mp4")
