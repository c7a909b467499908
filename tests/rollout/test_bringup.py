"""Validation of the rig, the checkpoint and the dataset before a rollout starts."""

import json
import shutil

import pytest

from clapboard.dataset.sidecar.model import SIDECAR_FILE
from clapboard.errors import ClapboardError
from clapboard.rollout.bringup import build_rollout_nodes
from clapboard.rollout.checkpoint_files import CONFIG_FILE, PROCESSOR_FILES, TRAINING_CONFIG_FILE, identify_checkpoint
from clapboard.station.bringup import plan_station
from tests.support.bags import RIG_TEXT
from tests.support.command import run_clapboard_process
from tests.support.datasets import edit_json

POLICY_LIMITS = "policy: {limits: {a: {min: -9, max: 9, max_speed: 1}, b: {min: -9, max: 9, max_speed: 1}}}\n"


@pytest.fixture
def checkpoint_directory(tmp_path):
    """The last checkpoint of the run in `tmp_path / "training"`. It has no weights, since planning reads none."""
    directory = tmp_path / "training/checkpoints/last/pretrained_model"
    directory.mkdir(parents=True)
    config = {
        "input_features": {"observation.images.world": {"shape": [3, 48, 64]}, "observation.state": {"shape": [2]}},
        "output_features": {"action": {"shape": [2]}},
    }
    for name in (CONFIG_FILE, *PROCESSOR_FILES):
        (directory / name).write_text(json.dumps(config))
    return directory


@pytest.fixture
def build_nodes(tmp_path, dataset_directory, checkpoint_directory):
    """A function that returns the rollout's nodes by name for a rig."""

    def build_nodes(rig_text=RIG_TEXT):
        (tmp_path / "rig.yaml").write_text(rig_text + POLICY_LIMITS)
        station = plan_station(str(tmp_path / "rig.yaml"), tmp_path / "out")
        return {node.name: node for node in build_rollout_nodes(station, [tmp_path / "training"], dataset_directory)}

    return build_nodes


def test_training_directory_resolves_to_last_checkpoint(build_nodes, checkpoint_directory):
    assert build_nodes()["policy"].parameters["checkpoint"] == str(checkpoint_directory)


@pytest.mark.parametrize(
    ("file_name", "edit", "expected_error"),
    [
        (SIDECAR_FILE, lambda sidecar: sidecar.update(timing="arrival"), "has arrival timing, and would run with expo"),
        ("meta/info.json", lambda info: info.update(fps=7), "has 7 fps"),
        ("meta/info.json", lambda info: info["features"]["action"]["names"].reverse(), r"has action \[b, a\]"),
    ],
)
def test_checkpoint_trained_on_contradicting_dataset_is_rejected(
    build_nodes, checkpoint_directory, dataset_directory, tmp_path, file_name, edit, expected_error
):
    (checkpoint_directory / TRAINING_CONFIG_FILE).write_text(json.dumps({"dataset": {"root": str(tmp_path / "other")}}))
    assert "policy" in build_nodes()
    shutil.copytree(dataset_directory, tmp_path / "other")
    assert "policy" in build_nodes()
    edit_json(tmp_path / "other" / file_name, edit)
    with pytest.raises(ClapboardError, match=expected_error):
        build_nodes()


def test_checkpoint_digest_depends_on_weights_and_not_on_path(checkpoint_directory, tmp_path):
    (checkpoint_directory / "model.safetensors").write_bytes(b"first")
    copy_directory = shutil.copytree(checkpoint_directory, tmp_path / "copy")
    assert identify_checkpoint(copy_directory).digest == identify_checkpoint(checkpoint_directory).digest
    (copy_directory / "model.safetensors").write_bytes(b"other")
    assert identify_checkpoint(copy_directory).digest != identify_checkpoint(checkpoint_directory).digest


def test_arbiter_is_essential_and_stops_first(build_nodes):
    nodes = build_nodes()
    arbiter = nodes.pop("arbiter")
    assert arbiter.is_essential
    assert arbiter.stop_order < min(node.stop_order for node in nodes.values())


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [
        ("images.world", "images.front"),
        ("/joint_states, joints: [a, b]}", "/joint_states, joints: [a, b]}\n  observation.extra: {topic: /x}"),
        ("joints: [a, b]}", "joints: [b, a]}"),
    ],
)
def test_rig_with_renamed_extra_or_reordered_feature_is_accepted(build_nodes, old_text, new_text):
    assert "policy" in build_nodes(RIG_TEXT.replace(old_text, new_text))


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_error"),
    [
        ("world: {topic: /cam", "front: {topic: /other", "has observation.images.world, which the rig lacks"),
        ("compressed}", "compressed, rotate: 180}", "crops or rotates"),
        ("joints: [a, b]}", "joints: [a, b], scale: 2}", "converts 'a' of observation.state differently"),
    ],
)
def test_rig_that_cannot_reproduce_dataset_is_rejected(build_nodes, old_text, new_text, expected_error):
    with pytest.raises(ClapboardError, match=expected_error):
        build_nodes(RIG_TEXT.replace(old_text, new_text))


@pytest.mark.parametrize(
    ("modify_config", "expected_error"),
    [
        (lambda path: path.write_text(path.read_text().replace("48", "96")), "the one that the policy was trained on"),
        (lambda path: path.write_text("[]"), "not the configuration"),
        (lambda path: path.unlink(), "Nothing is downloaded"),
        (lambda path: path.with_name(PROCESSOR_FILES[0]).unlink(), "normalization is unknown"),
    ],
)
def test_mismatched_or_incomplete_checkpoint_is_rejected(
    build_nodes, checkpoint_directory, modify_config, expected_error
):
    modify_config(checkpoint_directory / CONFIG_FILE)
    with pytest.raises(ClapboardError, match=expected_error):
        build_nodes()


@pytest.mark.ros
def test_rollout_command_starts_nothing_for_rig_without_limits(ros, tmp_path, dataset_directory, checkpoint_directory):
    options = ["--checkpoint", checkpoint_directory, "--dataset", dataset_directory, "--out", tmp_path / "out"]
    assert "has no limits" in run_clapboard_process("rollout", "--rig", "ros2_control", *options, status=2).stderr
    assert not (tmp_path / "out").exists()
