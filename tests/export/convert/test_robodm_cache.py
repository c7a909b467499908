"""The Robo-DM cache, read back with stock Robo-DM."""

import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from clapboard import open_dataset
from clapboard.dataset.lerobot import video_packing
from clapboard.errors import ClapboardError, NothingToExportError
from clapboard.export.convert.robodm_cache import CacheSettings, build_cache
from tests.support.command import run_clapboard
from tests.support.datasets import (
    ACTION,
    DEPTH_SPEC,
    STATE,
    WORLD,
    WRIST,
    assert_image,
    edit_json,
    make_episodes,
    run_with_peer_packages,
    write_dataset,
)

EPISODES = make_episodes([12, 9, 30], held_out=[2])
ROBODM_TO_NPZ_SCRIPT = """
import sys, numpy, robodm
for path in sys.argv[2:]:
    loaded = robodm.Trajectory(path, mode="r").load(desired_frequency=float(sys.argv[1]) or None)
    loaded["language_instruction"] = loaded["language_instruction"].astype(str)
    numpy.savez(path + ".npz", **loaded)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A dataset whose episodes share one video file per camera."""
    directory = tmp_path_factory.mktemp("source") / "cubes"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(video_packing, "MAX_UNPACKED_EPISODE_COUNT", 1)
        write_dataset(directory, EPISODES)
    return directory


def cache_dataset(source, parent_directory, qa_statuses=None, **settings):
    return build_cache(open_dataset(source), CacheSettings(parent_directory, worker_count=1, **settings), qa_statuses)


def read_manifest(directory):
    return pq.read_table(directory / "manifest.parquet").to_pydict()


def read_file_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def load_with_robodm(paths, frequency_hz=0):
    """Return the arrays that Robo-DM loads from each of `paths`, resampled to `frequency_hz` unless that is 0."""
    run_with_peer_packages("robodm", ROBODM_TO_NPZ_SCRIPT, frequency_hz, *paths)
    return [np.load(f"{path}.npz") for path in paths]


@pytest.mark.slow
def test_robodm_reads_every_row_of_copied_and_encoded_video(source, tmp_path):
    directories = [cache_dataset(source, tmp_path, codec=codec).directory for codec in (None, "av1")]
    paths = [directory / name for directory in directories for name in read_manifest(directory)["vla_path"]]
    for arrays, episode in zip(load_with_robodm(paths), EPISODES * 2, strict=True):
        np.testing.assert_array_equal(arrays["action"], episode.values[ACTION], strict=True)
        np.testing.assert_array_equal(arrays["observation/state"], episode.values[STATE], strict=True)
        assert arrays["language_instruction"].tolist() == [episode.task] * episode.length
        for rgb, number in zip(arrays["observation/images/wrist"], episode.clips[WRIST].numbers, strict=True):
            assert_image(rgb, WRIST, number)


@pytest.mark.slow
def test_robodm_resamples_by_stored_timestamps(source, tmp_path):
    (arrays,) = load_with_robodm([cache_dataset(source, tmp_path).directory / "episode_000002.vla"], frequency_hz=5)
    np.testing.assert_allclose(arrays["timestamp"], [0, 0.2, 0.4, 0.6, 0.8])
    assert_image(arrays["observation/images/world"][1], WORLD, EPISODES[2].clips[WORLD].numbers[6])


def test_vla_file_stores_compressed_video_in_milliseconds(source, tmp_path):
    with av.open(str(cache_dataset(source, tmp_path).directory / "episode_000002.vla")) as container:
        stream = container.streams[0]
        assert stream.codec_context.name == "h264"
        assert [packet.pts for packet in container.demux(stream)][:4] == [0, 33, 67, 100]


def test_cache_command_prints_directory_with_source_manifest(source, tmp_path):
    result = run_clapboard("cache", source, "--out", tmp_path, "--repo-id", "lab/cubes", "--workers", 1)
    manifest = read_manifest(Path(result.stdout.strip()))
    assert manifest["source_episode_index"] == [0, 1, 2]
    assert manifest["source_episode_length"] == [episode.length for episode in EPISODES]
    assert manifest["task"] == [episode.task for episode in EPISODES]
    assert manifest["split"] == ["train", "train", "val"]
    assert manifest["source_repo_id"][0] == "lab/cubes"
    assert manifest["robot_id"][0] == "test_arm"
    assert manifest["converter_version"][0].startswith("clapboard-")
    assert manifest["source_dataset_version"][0]
    assert manifest["qa_status"][0]
    assert datetime.fromisoformat(manifest["created_at"][0]).tzinfo


@pytest.mark.slow
def test_cache_with_two_workers_lists_episodes_in_order(source, tmp_path):
    cache = build_cache(open_dataset(source), CacheSettings(tmp_path, worker_count=2))
    assert read_manifest(cache.directory)["task"] == [episode.task for episode in EPISODES]


def test_cache_excludes_episodes_with_errors(source, tmp_path):
    cache = cache_dataset(source, tmp_path, {0: "warning", 1: "error"})
    manifest = read_manifest(cache.directory)
    assert manifest["source_episode_index"] == [0, 2]
    assert manifest["qa_status"] == ["warning", "unchecked"]
    assert "episodes 1" in cache.warnings[0]


def test_cache_with_errors_in_every_episode_raises(source, tmp_path):
    with pytest.raises(NothingToExportError):
        cache_dataset(source, tmp_path, dict.fromkeys(range(3), "error"))


def test_cache_inside_dataset_raises(source):
    with pytest.raises(ClapboardError, match="is inside the dataset"):
        cache_dataset(source, source / "caches")


def test_cache_excludes_depth_with_warning(tmp_path):
    write_dataset(tmp_path / "depth", make_episodes([4], DEPTH_SPEC), DEPTH_SPEC, "v2.1")
    assert "world_depth is excluded" in cache_dataset(tmp_path / "depth", tmp_path / "caches").warnings[0]


def test_cache_with_same_input_is_reused(source, tmp_path):
    first_cache = cache_dataset(source, tmp_path)
    assert cache_dataset(source, tmp_path) == replace(first_cache, is_reused=True)


def test_cache_leaves_no_lock_file(source, tmp_path):
    cache = cache_dataset(source, tmp_path)
    assert list(tmp_path.iterdir()) == [cache.directory]


def test_cache_with_other_setting_gets_new_directory(source, tmp_path):
    first_directory = cache_dataset(source, tmp_path).directory
    original_files = read_file_contents(first_directory)
    assert cache_dataset(source, tmp_path, robot_id="arm_2").directory != first_directory
    assert read_file_contents(first_directory) == original_files


def test_cache_of_edited_dataset_gets_new_directory(source, tmp_path):
    copy, parent_directory = shutil.copytree(source, tmp_path / "cubes"), tmp_path / "caches"
    first_directory = cache_dataset(copy, parent_directory).directory
    original_files = read_file_contents(first_directory)
    edit_json(copy / "meta/info.json", lambda info: info.update(comment="edited"))
    assert cache_dataset(copy, parent_directory).directory != first_directory
    assert read_file_contents(first_directory) == original_files


def test_cache_with_missing_file_is_rebuilt_in_new_directory(source, tmp_path):
    first_directory = cache_dataset(source, tmp_path).directory
    (first_directory / "episode_000001.vla").unlink()
    remaining_files = read_file_contents(first_directory)
    assert cache_dataset(source, tmp_path).directory != first_directory
    assert read_file_contents(first_directory) == remaining_files
