"""The files and metadata that the LeRobot writer produces, and the episodes that it rejects."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from clapboard import ClapboardError, open_dataset
from clapboard.dataset.lerobot import layout, video_packing
from clapboard.dataset.lerobot.modality import build_modality
from clapboard.dataset.lerobot.writer import write_lerobot
from clapboard.dataset.model import Column, EncodedVideo
from tests.support.datasets import (
    ACTION,
    NUMERIC_SPEC,
    SPEC,
    WORLD,
    WRIST,
    assert_dataset,
    make_episodes,
    write_dataset,
)

WRITE_AND_READ_SCRIPT = """
import sys, pathlib, numpy, clapboard
from clapboard.dataset.lerobot.writer import write_lerobot
from clapboard.dataset.model import Column, DatasetSpec, Episode
spec = DatasetSpec(30, None, {"action": Column(("a", "b"))}, {})
write_lerobot(pathlib.Path(sys.argv[1]), spec, [(Episode("task", 4, {"action": numpy.eye(4, 2)}, {}), {})])
clapboard.open_dataset(sys.argv[1]).frame(0, 0)
print(*sorted({"pandas", "av", "cv2", "torch", "pydantic"} & sys.modules.keys()))
"""


@pytest.fixture
def episode():
    return make_episodes([5])[0]


@pytest.fixture
def four_frame_videos(tmp_path):
    return dict.fromkeys(SPEC.cameras, EncodedVideo(tmp_path, 4, np.ones((3, 256), int), frozenset(), {}))


@pytest.fixture
def small_file_limits(monkeypatch):
    """Two files per chunk, and two episodes of seven rows per data file and video file."""
    monkeypatch.setattr(layout, "FILES_PER_CHUNK", 2)
    monkeypatch.setattr(layout, "MAX_DATA_FILE_MB", 0.001)
    monkeypatch.setattr(video_packing, "MAX_UNPACKED_EPISODE_COUNT", 1)
    monkeypatch.setattr(video_packing, "MAX_PACKED_DURATION_S", 0.5)


def test_trailing_held_out_episodes_get_range_in_info_json(tmp_path):
    write_dataset(tmp_path / "dataset", make_episodes(spec=NUMERIC_SPEC, held_out=[3]), NUMERIC_SPEC)
    (tmp_path / "dataset" / layout.SPLITS_FILE).unlink()
    dataset = open_dataset(tmp_path / "dataset")
    assert dataset.info["splits"] == {"train": "0:3", "val": "3:4"}
    assert dataset.split("val") == [3]


def test_unpacked_videos_share_no_storage_with_cache(tmp_path):
    write_dataset(tmp_path / "dataset")
    assert [path.stat().st_nlink for path in (tmp_path / "dataset").rglob("*.mp4")] == [1] * 8


@pytest.mark.usefixtures("small_file_limits")
@pytest.mark.parametrize("version", ["v3.0", "v2.1"])
def test_dataset_with_several_chunks_reads_back(version, tmp_path):
    episodes = make_episodes([7] * 7)
    write_dataset(tmp_path / "dataset", episodes, version=version)
    assert_dataset(open_dataset(tmp_path / "dataset"), episodes)


@pytest.mark.usefixtures("small_file_limits")
def test_full_files_roll_over_to_next_chunk(tmp_path):
    directory = tmp_path / "dataset"
    write_dataset(directory, make_episodes([7] * 7))
    entry = open_dataset(directory).entries[5]
    assert entry.data_path == directory / "data/chunk-001/file-000.parquet"
    assert entry.videos[WRIST].path == directory / f"videos/{WRIST}/chunk-001/file-000.mp4"
    assert entry.videos[WRIST].from_s == 7 / 30
    assert pq.ParquetFile(entry.data_path).num_row_groups == 2


def test_numeric_write_and_read_import_no_heavy_library(tmp_path):
    assert subprocess.check_output([sys.executable, "-c", WRITE_AND_READ_SCRIPT, tmp_path], text=True).strip() == ""


def test_video_with_wrong_frame_count_is_rejected(episode, four_frame_videos, tmp_path):
    with pytest.raises(ClapboardError, match="4 frames for 5 rows"):
        write_lerobot(tmp_path, SPEC, [(episode, four_frame_videos)])


def test_episode_over_max_duration_is_rejected(episode, four_frame_videos, tmp_path):
    with pytest.raises(ClapboardError, match="past 2048 s"):
        write_lerobot(tmp_path, SPEC, [(replace(episode, length=30 * 2049), four_frame_videos)])


def test_dataset_without_training_episode_is_rejected(episode, tmp_path):
    with pytest.raises(ClapboardError, match="no episode to train on"):
        write_lerobot(tmp_path, NUMERIC_SPEC, [(replace(episode, held_out=True), {})])


def test_nan_value_is_rejected_with_its_location(episode, tmp_path):
    episode.values[ACTION][3, 1] = np.nan
    with pytest.raises(ClapboardError, match="action elbow is nan in row 3 of episode 0"):
        write_lerobot(tmp_path, NUMERIC_SPEC, [(episode, {})])


def test_v21_modality_names_arm_gripper_and_cameras(tmp_path):
    write_dataset(tmp_path / "dataset", version="v2.1")
    modality = json.loads((tmp_path / "dataset" / layout.MODALITY_FILE).read_text())
    expected_slices = {"single_arm": {"start": 0, "end": 2}, "gripper": {"start": 2, "end": 3}}
    assert modality["state"] == expected_slices
    assert modality["action"] == expected_slices
    assert modality["video"] == {"world": {"original_key": WORLD}, "wrist": {"original_key": WRIST}}


def test_modality_of_two_arms_names_each_side():
    column = Column(("left_a", "left_b", "left_gripper", "right_a", "right_gripper", "left_c"))
    slices = build_modality(replace(SPEC, columns={ACTION: column}))["action"]
    assert list(slices) == ["left_arm", "left_gripper", "right_arm", "right_gripper", "left_arm_5"]
