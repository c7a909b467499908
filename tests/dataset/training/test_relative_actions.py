"""Statistics of LeRobot's relative actions: their values, the printed options, and how `check` reads them."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

from clapboard import ClapboardError, open_dataset
from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import layout
from clapboard.dataset.model import Column
from clapboard.dataset.statistics import QUANTILES, convert_stats_to_json
from clapboard.dataset.training.relative_actions import (
    build_relative_options,
    compute_relative_stats,
    validate_relative_actions,
    write_relative_stats,
)
from clapboard.export.settings import ExportSettings
from clapboard.quality.checks.runner import check_dataset
from tests.support.bags import build_simple_bag
from tests.support.command import run_clapboard
from tests.support.datasets import NUMERIC_SPEC, edit_json, make_episodes, write_dataset

CHUNK_SIZE = 10
# The second episode is shorter than a chunk, and the last is held out.
EPISODES = [
    replace(episode, values={key: values / 10 for key, values in episode.values.items()})
    for episode in make_episodes((30, 6, 10, 25), NUMERIC_SPEC, held_out=[3])
]


@pytest.fixture
def dataset_directory(tmp_path):
    write_dataset(tmp_path / "dataset", EPISODES, NUMERIC_SPEC)
    write_relative_stats(tmp_path / "dataset", CHUNK_SIZE)
    return tmp_path / "dataset"


def list_statistics_findings(directory):
    findings = check_dataset(directory, workers=1).findings
    return [(finding.check, finding.severity) for finding in findings if "statistics" in finding.check]


def test_relative_stats_equal_numpy_over_training_chunks(dataset_directory):
    chunks = np.vstack(
        [
            episode.values[ACTION][row : row + CHUNK_SIZE] - episode.values[STATE][row] * [1, 1, 0]
            for episode in EPISODES[:3]
            for row in range(episode.length - CHUNK_SIZE + 1)
        ]
    )
    expected = {name: getattr(chunks, name)(axis=0) for name in ("min", "max", "mean", "std")}
    expected |= {name: np.quantile(chunks, fraction, axis=0) for name, fraction in QUANTILES.items()}
    stats = open_dataset(dataset_directory).stats[ACTION]
    assert stats["count"] == len(chunks)
    for name, values in expected.items():
        np.testing.assert_allclose(stats[name], values, atol=1e-5)


@pytest.mark.lerobot
def test_relative_stats_equal_those_of_lerobot_on_training_episodes(dataset_directory):
    pytest.importorskip("lerobot")
    from lerobot.datasets.compute_stats import compute_relative_action_stats
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/relative", dataset_directory, episodes=[0, 1, 2])
    expected = compute_relative_action_stats(dataset.hf_dataset, dataset.features, CHUNK_SIZE, ["gripper"])
    for name in ("min", "max", "mean", "std", "count"):
        np.testing.assert_allclose(dataset.meta.stats[ACTION][name], expected[name], atol=1e-4)
    # LeRobot estimates quantiles from a histogram.
    np.testing.assert_allclose(dataset.meta.stats[ACTION]["q50"], expected["q50"], atol=0.01)


@pytest.mark.parametrize(("state_angle", "amplitude"), [(180, 20), (179, 0)])
def test_relative_stats_keep_wrapping_joint_absolute(state_angle, amplitude, tmp_path):
    names = ("joint_1", "joint_2", "joint_10")
    spec = replace(NUMERIC_SPEC, columns=dict.fromkeys((STATE, ACTION), Column(names)))
    state = [state_angle, 50, 70] + amplitude * np.sin(np.arange(60) / 9)[:, None]
    values = {STATE: (state + 180) % 360 - 180, ACTION: (state + 182) % 360 - 180}
    write_dataset(tmp_path / "dataset", [replace(EPISODES[0], length=60, values=values)], spec)
    write_relative_stats(tmp_path / "dataset", CHUNK_SIZE)
    dataset = open_dataset(tmp_path / "dataset")
    assert '--policy.relative_exclude_joints=["joint_1"]' in build_relative_options(dataset, CHUNK_SIZE)
    # LeRobot matches substrings, so joint_10 stays absolute too.
    assert (np.abs(dataset.stats[ACTION]["mean"][1:]) > 40).tolist() == [False, True]


def test_check_relative_stats_are_recognized_unless_wrong(dataset_directory):
    assert list_statistics_findings(dataset_directory) == [("relative_statistics", "info")]
    edit_json(dataset_directory / layout.STATS_FILE, lambda stats: stats[ACTION].update(mean=[5, 5, 5]))
    assert [check for check, _ in list_statistics_findings(dataset_directory)] == ["statistics"]


def test_check_relative_stats_of_all_episodes_is_a_leak(dataset_directory):
    leaked = compute_relative_stats(open_dataset(dataset_directory), range(4), CHUNK_SIZE, [True, False, True])
    edit_json(dataset_directory / layout.STATS_FILE, lambda old: old.update(convert_stats_to_json({ACTION: leaked})))
    assert list_statistics_findings(dataset_directory) == [("statistics_leak", "warning")]


@pytest.mark.parametrize(
    ("state_names", "action_names", "message"),
    [
        ("a b", "b a", "subtracts the state by column index"),
        ("x y", "dx dy", "not absolute positions"),
        ("a b", "a b gripper", "a state column for each of the 3"),
        ("a b", "a b", "the longest has 9"),
    ],
)
def test_validate_relative_actions_unsuitable_dataset_raises(state_names, action_names, message):
    columns = {STATE: Column(tuple(state_names.split())), ACTION: Column(tuple(action_names.split()))}
    with pytest.raises(ClapboardError, match=message):
        validate_relative_actions(replace(NUMERIC_SPEC, columns=columns), CHUNK_SIZE, [9])


@pytest.mark.parametrize("options", [{"policy": "act"}, {"policy": "openpi"}, {"format": "hdf5"}], ids=str)
def test_settings_relative_actions_for_other_trainer_raises(options):
    with pytest.raises(ClapboardError, match="pi0 or pi05"):
        ExportSettings(relative_chunk_size=50, **options)


@pytest.mark.slow
def test_export_append_keeps_relative_actions_until_turned_off(tmp_path):
    def export_take(name, duration_s, *options):
        bag = build_simple_bag(duration_s).add_mark(0.1, "start", task="wave").add_mark(duration_s - 0.1, "stop")
        recording = bag.write_recording(tmp_path / name)
        stdout = run_clapboard("export", recording, "--out", tmp_path / "dataset", "--workers", 1, *options).stdout
        return next(line for line in stdout.splitlines() if line.startswith("lerobot-train"))

    export_take("first", 1, "--relative-actions", CHUNK_SIZE)
    arguments = shlex.split(export_take("second", 1.2, "--append"))
    assert {"--policy.use_relative_actions=true", f"--policy.chunk_size={CHUNK_SIZE}"} <= set(arguments)
    stats = json.loads((tmp_path / "dataset" / layout.STATS_FILE).read_text())
    # The first joint moves at 1 per second.
    assert stats[ACTION]["max"][0] == pytest.approx((CHUNK_SIZE - 1) / 30, abs=0.011)
    assert "relative" not in export_take("third", 1.4, "--append", "--relative-actions", 0).replace(str(tmp_path), "")
    assert open_dataset(tmp_path / "dataset").stats[ACTION]["max"][0] > 1
