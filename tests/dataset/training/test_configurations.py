"""The configurations that an export prints for openpi and GR00T."""

import ast
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from clapboard import open_dataset
from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.modality import build_modality
from clapboard.dataset.model import Column
from clapboard.dataset.training.groot import format_groot_config
from clapboard.dataset.training.openpi import format_openpi_config
from clapboard.rig.poses import POSITION_NAMES, ROTATION_NAMES
from tests.support.bags import build_simple_bag
from tests.support.command import run_clapboard
from tests.support.datasets import JOINTS, SHAPE, SPEC, WORLD, WRIST


def build_spec(state_names, action_names=None):
    return replace(SPEC, columns={STATE: Column(state_names), ACTION: Column(action_names or state_names)})


def build_pose_names(prefix, rotation):
    return tuple(f"{prefix}.{name}" for name in POSITION_NAMES + ROTATION_NAMES[rotation])


def parse_argument(source, function_name):
    """Return the literal first argument of the one call to `function_name` in the Python `source`."""
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    (call,) = (call for call in calls if ast.unparse(call.func).endswith(function_name))
    return ast.literal_eval(call.args[0])


@pytest.mark.parametrize(
    ("cameras", "expected_images"),
    [([WORLD, WRIST], {"cam_high": WORLD, "cam_left_wrist": WRIST}), ([WRIST], {"cam_high": WRIST})],
)
def test_openpi_config_always_fills_the_required_camera(cameras, expected_images):
    source = format_openpi_config(Path("it's/train"), replace(SPEC, cameras=dict.fromkeys(cameras, SHAPE)))
    expected_mapping = {"images": expected_images, "state": STATE, "actions": ACTION, "prompt": "prompt"}
    assert parse_argument(source, "RepackTransform") == expected_mapping


@pytest.mark.parametrize(
    ("action_names", "expected_mask"),
    [(JOINTS, [True, True, False]), ((*JOINTS, "base.vel"), [True, True, False]), (("dx", "dy", "gripper"), None)],
)
def test_openpi_config_subtracts_only_matching_positions(action_names, expected_mask):
    source = format_openpi_config(Path("out/train"), build_spec(JOINTS, action_names))
    assert parse_argument(source, "DeltaActions") == parse_argument(source, "AbsoluteActions") == expected_mask
    assert f"[..., :{len(action_names)}]" in source


@pytest.mark.parametrize(
    ("names", "expected_configs"),
    [
        (("shoulder", "elbow"), [("RELATIVE", "NON_EEF", "DEFAULT")]),
        (build_pose_names("ee", "rot6d_rows"), [("RELATIVE", "EEF", "XYZ_ROT6D")]),
        (build_pose_names("ee", "rotation_vector"), [("RELATIVE", "EEF", "XYZ_ROTVEC")]),
        (build_pose_names("ee", "rot6d_columns"), [("ABSOLUTE", "NON_EEF", "DEFAULT")]),
    ],
)
def test_groot_config_describes_each_slice(names, expected_configs):
    source = format_groot_config(build_spec((*names, "gripper")))
    ast.parse(source)
    configs = re.findall(r"ActionRepresentation\.(\w+), ActionType\.(\w+), ActionFormat\.(\w+)", source)
    assert configs == [*expected_configs, ("ABSOLUTE", "NON_EEF", "DEFAULT")]


def test_modality_adjacent_poses_get_separate_slices():
    names = (*build_pose_names("a", "rotation_vector"), *build_pose_names("b", "rotation_vector"), "gripper")
    slices = build_modality(build_spec(names))["action"]
    assert {part: bounds["end"] for part, bounds in slices.items()} == {"eef": 6, "eef_6": 12, "gripper": 13}


@pytest.mark.slow
def test_export_for_groot_writes_two_datasets(tmp_path):
    bag = build_simple_bag(3)
    for take in range(3):
        bag.add_mark(take + 0.1, "start", task="wave").add_mark(take + 0.9, "stop")
    recording, directory = bag.write_recording(tmp_path / "recording"), tmp_path / "out"
    arguments = ["export", recording, "--out", directory, "--policy", "groot", "--val", 0.3, "--workers", 1]
    assert f"--dataset-path {directory / 'train'}" in run_clapboard(*arguments).stdout
    for split, episode_count in (("train", 2), ("val", 1)):
        assert len(open_dataset(directory / split)) == episode_count
        assert "single_arm" in json.loads((directory / split / layout.MODALITY_FILE).read_text())["action"]
