"""Saving, loading and applying statistics. The formulas are compared with LeRobot's in the integration tests."""

import numpy as np
import pytest

from clapboard import ClapboardError, Statistics
from tests.support.datasets import ACTION, WORLD, make_episodes, write_dataset

EPISODES = make_episodes(held_out=[1])


@pytest.fixture(scope="module")
def stats(tmp_path_factory):
    directory = tmp_path_factory.mktemp("normalization") / "dataset"
    write_dataset(directory, EPISODES)
    return Statistics.load(directory / "meta/stats.json")


def test_statistics_saved_to_directory_load_equal(stats, tmp_path):
    stats.save(tmp_path)
    assert Statistics.load(tmp_path) == stats


@pytest.mark.parametrize("mode", ["mean_std", "min_max", "quantile", "quantile10"])
def test_denormalize_with_saved_statistics_inverts_normalize(stats, mode, tmp_path):
    stats.save(tmp_path)
    actions = EPISODES[1].values[ACTION]
    normalized = stats.normalize(ACTION, actions, mode)
    np.testing.assert_allclose(Statistics.load(tmp_path).denormalize(ACTION, normalized, mode), actions, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("actions", [0, 0, 0]), "Did you mean 'action'"),
        ((ACTION, [0, 0, 0], "minmax"), "Did you mean 'min_max'"),
        ((ACTION, np.zeros((3, 1))), r"takes the shape \[\.\.\., 3\]"),
        ((WORLD, np.zeros((48, 64, 3))), "3, height, width"),
    ],
)
def test_normalize_with_invalid_argument_names_valid_one(stats, arguments, message):
    with pytest.raises(ClapboardError, match=message):
        stats.normalize(*arguments)
