"""Dataset statistics, compared with NumPy's."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from clapboard import open_dataset
from clapboard.dataset import statistics
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.writer import write_lerobot
from clapboard.dataset.model import Column, Episode
from clapboard.dataset.statistics import (
    QUANTILES,
    STATISTIC_NAMES,
    compute_histogram_statistics,
    compute_row_statistics,
)
from tests.support.datasets import (
    ACTION,
    NUMERIC_SPEC,
    STATE,
    WORLD,
    WRIST,
    assert_dataset,
    make_episodes,
    write_dataset,
)

SPLIT_EPISODES = make_episodes(held_out=[1, 3])
TRAINING_EPISODES = [episode for episode in SPLIT_EPISODES if not episode.held_out]


def compute_numpy_statistics(rows, method="linear"):
    rows = np.asarray(rows, np.float64)
    quantiles = np.quantile(rows, list(QUANTILES.values()), axis=0, method=method)
    return np.vstack([rows.min(0), rows.max(0), rows.mean(0), rows.std(0), quantiles])


def stack_statistics(feature_stats):
    return np.array([feature_stats[name] for name in STATISTIC_NAMES])


@pytest.fixture(scope="module", params=["v3.0", "v2.1"])
def split_dataset(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("split") / "dataset"
    write_dataset(directory, SPLIT_EPISODES, version=request.param)
    return open_dataset(directory)


@given(arrays(np.float32, st.tuples(st.integers(1, 60), st.integers(1, 4)), elements=st.floats(-1e6, 1e6, width=32)))
def test_row_statistics_equal_numpy_without_modifying_input(rows):
    original_rows = rows.copy()
    np.testing.assert_allclose(compute_row_statistics(rows), compute_numpy_statistics(rows), rtol=1e-9, atol=1e-6)
    np.testing.assert_array_equal(rows, original_rows)


@given(arrays(np.uint8, st.tuples(st.integers(1, 300), st.just(3))))
def test_histogram_statistics_equal_numpy_statistics_of_pixels(pixels):
    histogram = np.array([np.bincount(channel, minlength=256) for channel in pixels.T])
    actual = compute_histogram_statistics(histogram, np.arange(256) / 255)
    np.testing.assert_allclose(actual[..., 0, 0], compute_numpy_statistics(pixels / 255, "lower"), atol=1e-9)


def test_dataset_stats_do_not_depend_on_held_out_episodes(split_dataset, tmp_path):
    def alter_episode(episode):
        values = {key: array * 100 for key, array in episode.values.items()}
        return replace(episode, values=values, clips=dict.fromkeys(episode.clips, episode.clips[WORLD]))

    episodes = [alter_episode(episode) if episode.held_out else episode for episode in SPLIT_EPISODES]
    write_dataset(tmp_path / "altered", episodes, version=split_dataset.version)
    expected = (split_dataset.directory / layout.STATS_FILE).read_bytes()
    assert (tmp_path / "altered" / layout.STATS_FILE).read_bytes() == expected


def test_split_dataset_still_contains_held_out_episodes(split_dataset):
    assert_dataset(split_dataset, SPLIT_EPISODES)


def test_numeric_stats_equal_numpy_over_training_rows(split_dataset):
    rows = np.concatenate([episode.values[STATE] for episode in TRAINING_EPISODES])
    np.testing.assert_allclose(stack_statistics(split_dataset.stats[STATE]), compute_numpy_statistics(rows), atol=1e-12)
    assert split_dataset.stats[STATE]["count"] == len(rows)


def test_camera_stats_approximate_training_pixels(split_dataset):
    images = np.array([rgb for episode in TRAINING_EPISODES for rgb in episode.clips[WRIST].rgb_frames()]) / 255
    np.testing.assert_allclose(split_dataset.stats[WRIST]["mean"][:, 0, 0], images.mean(axis=(0, 1, 2)), atol=0.03)
    assert split_dataset.stats[WORLD]["count"] == len(images)


def test_episode_stats_of_held_out_episode_equal_numpy(split_dataset):
    actual = stack_statistics(split_dataset.read_episode_stats()[3][ACTION])
    np.testing.assert_allclose(actual, compute_numpy_statistics(SPLIT_EPISODES[3].values[ACTION]))


@pytest.mark.slow
def test_spilled_rows_give_exact_stats_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_MEMORY_BYTES", 1 << 20)
    spec = replace(NUMERIC_SPEC, columns={ACTION: Column(tuple(f"joint_{index}" for index in range(100)))})

    def generate_rows(seed):
        return np.random.default_rng(seed).random((1000, 100), np.float32)

    peak_bytes = {}
    for episode_count in (5, 50):
        tracemalloc.start()
        episodes = ((Episode("task", 1000, {ACTION: generate_rows(seed)}, {}), {}) for seed in range(episode_count))
        result = write_lerobot(tmp_path / str(episode_count), spec, episodes)
        peak_bytes[episode_count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes[50] < 1.5 * peak_bytes[5]
    expected = compute_numpy_statistics(np.vstack([generate_rows(seed) for seed in range(50)]))
    np.testing.assert_allclose(stack_statistics(result.stats[ACTION]), expected)


def test_constant_dimensions_get_warnings_and_unclamped_stats(tmp_path):
    (episode,) = make_episodes([200], NUMERIC_SPEC)
    episode.values[ACTION][:, 0] = 3
    episode.values[ACTION][:, 2] = np.arange(200) == 7
    episode.values[STATE][:, 1] = 1 + 1e-7 * (-1) ** np.arange(200)
    result = write_dataset(tmp_path / "dataset", [episode], NUMERIC_SPEC)
    assert [warning.partition(" training")[0] for warning in result.warnings] == [
        "observation.state: elbow is nearly constant in the",
        "action: shoulder is constant in the",
        "action: gripper is constant in 98% of the",
    ]
    assert result.stats[ACTION]["std"][0] == 0
    assert 0 < result.stats[STATE]["std"][1] < 2e-7


def test_constant_dimensions_of_real_dataset_get_warnings(samples, tmp_path):
    source = open_dataset(samples / "lerobot/reachy2_apple_no_video")
    result = write_dataset(tmp_path / "dataset", list(source), replace(source.spec, cameras={}))
    assert any(warning.startswith("action: action_7 is constant") for warning in result.warnings)
    assert any("state_7" in warning for warning in result.warnings if "nearly constant" in warning)
    assert all(np.isfinite(array).all() for feature in result.stats.values() for array in feature.values())
