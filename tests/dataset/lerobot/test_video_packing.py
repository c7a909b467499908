"""Which videos share a file, whether they are newly encoded, retained by --append, or copied by import."""

import pytest

from clapboard import open_dataset
from clapboard.dataset.lerobot import video_packing
from clapboard.dataset.lerobot.layout import BYTES_PER_MB
from clapboard.dataset.lerobot.video_packing import group_videos
from clapboard.export.convert.importer import ImportSettings, import_dataset
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from tests.support.bags import build_simple_bag, read_image_number
from tests.support.datasets import (
    SHAPE,
    WORLD,
    SyntheticClip,
    assert_dataset,
    make_episodes,
    rewrite_video,
    write_dataset,
)

TAKE_FIRST_FRAMES = [3, 21, 39]
TAKE_FRAME_COUNT = 15


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Three recordings of three takes. The takes of recording n start n frames after TAKE_FIRST_FRAMES."""
    directory = tmp_path_factory.mktemp("recordings")
    for index in range(3):
        bag = build_simple_bag(2, lambda time_s, index=index: [time_s, index])
        for first_frame in TAKE_FIRST_FRAMES:
            bag.add_mark((first_frame + index - 0.3) / 30, "start", task="wave")
            bag.add_mark((first_frame + index + TAKE_FRAME_COUNT - 0.7) / 30, "stop")
        bag.write_recording(directory / f"recording{index}")
    return sorted(directory.iterdir())


@pytest.fixture
def packed_directory(recordings, tmp_path, monkeypatch):
    """An export of the first two recordings, with a limit of four episodes per video file."""
    monkeypatch.setattr(video_packing, "MAX_UNPACKED_EPISODE_COUNT", 2)
    monkeypatch.setattr(video_packing, "MAX_PACKED_DURATION_S", 2)
    append_recordings(recordings[:2], tmp_path / "out")
    return tmp_path / "out"


def append_recordings(recordings, directory):
    export_dataset(recordings, ExportSettings(directory, append=True, worker_count=1))


def read_file_indices(directory):
    return [int(entry.videos[WORLD].path.stem[-3:]) for entry in open_dataset(directory).entries]


def assert_episode_frames(directory):
    dataset = open_dataset(directory)
    for index in range(len(dataset)):
        recording_index, take_index = divmod(index, len(TAKE_FIRST_FRAMES))
        first_frame = TAKE_FIRST_FRAMES[take_index] + recording_index
        numbers = [read_image_number(rgb[:16]) for rgb in dataset.get_clip(index, WORLD).rgb_frames()]
        assert numbers == list(range(first_frame, first_frame + TAKE_FRAME_COUNT))


@pytest.mark.parametrize(
    ("sizes_bytes", "durations_s", "expected_group_sizes"),
    [
        pytest.param([1000] * 200, [1] * 200, [1] * 200, id="few_episodes"),
        pytest.param([3 * BYTES_PER_MB] * 201, [10] * 201, [1] * 201, id="large_videos"),
        pytest.param([BYTES_PER_MB] * 500, [1] * 500, [200, 200, 100], id="size_limit"),
        pytest.param([1000] * 250, [9] * 250, [111, 111, 28], id="duration_limit"),
        pytest.param([1000] * 100 + [50 * BYTES_PER_MB] + [1000] * 101, [1] * 201 + [1500], [100, 1, 100, 1], id="mix"),
    ],
)
def test_group_videos_packs_many_small_videos_within_limits(sizes_bytes, durations_s, expected_group_sizes):
    groups = group_videos(sizes_bytes, durations_s)
    assert [len(group) for group in groups] == expected_group_sizes
    assert [index for group in groups for index in group] == list(range(len(sizes_bytes)))


@pytest.mark.slow
def test_append_fills_last_file_without_rewriting_full_ones(recordings, packed_directory):
    assert read_file_indices(packed_directory) == [0, 0, 0, 0, 1, 1]
    full_file_inode = open_dataset(packed_directory).entries[0].videos[WORLD].path.stat().st_ino
    append_recordings(recordings[2:], packed_directory)
    assert read_file_indices(packed_directory) == [0, 0, 0, 0, 1, 1, 1, 1, 2]
    assert open_dataset(packed_directory).entries[0].videos[WORLD].path.stat().st_ino == full_file_inode
    assert_episode_frames(packed_directory)


@pytest.mark.slow
def test_append_of_exported_recording_repacks_both_of_its_files(recordings, packed_directory):
    append_recordings(recordings[2:], packed_directory)
    append_recordings(recordings[1:2], packed_directory)
    assert read_file_indices(packed_directory) == [0, 0, 0, 0, 1, 1, 1, 1, 2]
    assert_episode_frames(packed_directory)


@pytest.mark.parametrize(("b_frame_count", "expected_files"), [(0, [0, 0, 0, 1, 1, 1]), (2, [0, 1, 2, 3, 3, 3])])
def test_append_packs_reencoded_videos_only_if_compatible(
    recordings, tmp_path, monkeypatch, b_frame_count, expected_files
):
    monkeypatch.setattr(video_packing, "MAX_UNPACKED_EPISODE_COUNT", 3)
    directory = tmp_path / "out"
    append_recordings(recordings[:1], directory)
    for entry, first_frame in zip(open_dataset(directory).entries, TAKE_FIRST_FRAMES, strict=True):
        clip = SyntheticClip(WORLD, SHAPE, range(first_frame, first_frame + TAKE_FRAME_COUNT))
        rewrite_video(entry.videos[WORLD].path, clip, {"x264-params": f"bframes={b_frame_count}:b-adapt=0"})
    append_recordings(recordings[1:2], directory)
    assert read_file_indices(directory) == expected_files
    assert_episode_frames(directory)


def test_import_packs_copied_videos_with_equal_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(video_packing, "MAX_UNPACKED_EPISODE_COUNT", 2)
    episodes = make_episodes()
    write_dataset(tmp_path / "v21", episodes, version="v2.1")
    rewrite_video(open_dataset(tmp_path / "v21").entries[3].videos[WORLD].path, episodes[3].clips[WORLD], {"bf": "0"})
    report = import_dataset([tmp_path / "v21"], ImportSettings(tmp_path / "v3", worker_count=1))
    assert report.encoded_video_count == 0
    assert read_file_indices(tmp_path / "v3") == [0, 0, 0, 1]
    assert_dataset(open_dataset(tmp_path / "v3"), episodes)
