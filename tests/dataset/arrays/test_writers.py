"""The HDF5 and npz writers, read back with h5py and NumPy."""

import json
import zipfile
from dataclasses import replace

import h5py
import numpy as np
import pytest
from isal import isal_zlib

from clapboard.dataset.arrays import hdf5_writer
from clapboard.dataset.arrays.hdf5_writer import write_hdf5
from clapboard.dataset.arrays.npz_writer import write_npz
from clapboard.dataset.arrays.schema import DEFLATE_LEVEL
from tests.support.datasets import ACTION, DEPTH, JOINTS, MIXED_SPEC, STATE, WORLD, make_episodes

FIRST_EPISODE, *OTHER_EPISODES = make_episodes(spec=MIXED_SPEC, held_out=[2])
EPISODES = [replace(FIRST_EPISODE, success=False), *OTHER_EPISODES]
TRAINING_ACTIONS = np.vstack([episode.values[ACTION] for episode in EPISODES if not episode.held_out])
TRAINING_ACTION_Q99 = np.quantile(TRAINING_ACTIONS.astype(float), 0.99, axis=0)
WORKER_COUNTS = [1, pytest.param(2, marks=pytest.mark.slow)]


def assert_stored_episode(arrays, attributes, episode):
    assert attributes["language_instruction"] == episode.task
    assert attributes["n_steps"] == episode.length
    assert attributes["success"] == episode.success
    assert attributes["split"] == ("val" if episode.held_out else "train")
    for name, key in (("states", STATE), ("actions", ACTION), ("next.done", "next.done")):
        np.testing.assert_array_equal(arrays[name][()], episode.values[key], strict=True)
    np.testing.assert_array_equal(arrays["images/world"][()], list(episode.clips[WORLD].rgb_frames()))
    np.testing.assert_array_equal(arrays["images/world_depth"][()], list(episode.clips[DEPTH].depth_frames()))


@pytest.mark.parametrize("worker_count", WORKER_COUNTS)
def test_hdf5_written_in_small_jobs_reads_back_exactly(worker_count, tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_writer, "TARGET_JOB_BYTES", 1)
    write_hdf5(tmp_path, MIXED_SPEC, iter(EPISODES), worker_count)
    with h5py.File(tmp_path / "dataset.hdf5") as file:
        assert list(file["episodes"]) == [f"episode_000{index}" for index in range(4)]
        for group, episode in zip(file["episodes"].values(), EPISODES, strict=True):
            assert_stored_episode(group, group.attrs, episode)
        assert tuple(file["episodes/episode_0000/states"].attrs["names"]) == JOINTS
        np.testing.assert_allclose(file["stats/actions/q99"], TRAINING_ACTION_Q99)
        assert file["stats/images/world/mean"].shape == (3, 1, 1)


@pytest.mark.parametrize("worker_count", WORKER_COUNTS)
def test_npz_reads_back_exactly_without_pickle(worker_count, tmp_path):
    write_npz(tmp_path, MIXED_SPEC, iter(EPISODES), worker_count)
    for index, episode in enumerate(EPISODES):
        arrays = dict(np.load(tmp_path / f"episode_{index:04d}.npz", allow_pickle=False))
        assert_stored_episode(arrays, arrays, episode)
    stats = json.loads((tmp_path / "stats.json").read_text())
    np.testing.assert_allclose(stats["actions"]["q99"], TRAINING_ACTION_Q99)


def test_npz_images_are_compressed_by_isal(tmp_path, monkeypatch):
    """The writer replaces a private attribute of zipfile. If Python stops using it, writing silently becomes slower."""
    create_compressor, input_sizes = isal_zlib.compressobj, []

    class CountingCompressor:
        def __init__(self, level, wbits):
            assert level == DEFLATE_LEVEL
            self._compressor = create_compressor(level, wbits=wbits)
            self.flush = self._compressor.flush

        def compress(self, data):
            input_sizes.append(len(data))
            return self._compressor.compress(data)

    monkeypatch.setattr(isal_zlib, "compressobj", CountingCompressor)
    write_npz(tmp_path, MIXED_SPEC, EPISODES[:1], workers=1)
    with zipfile.ZipFile(tmp_path / "episode_0000.npz") as archive:
        assert archive.testzip() is None
        image_sizes = [member.file_size for member in archive.infolist() if member.filename.startswith("images/")]
    assert len(image_sizes) == len(MIXED_SPEC.cameras)
    assert sum(input_sizes) == sum(image_sizes)
