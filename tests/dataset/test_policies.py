"""Policy requirements and the printed training commands."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from clapboard import ClapboardError
from clapboard.dataset.model import CameraShape, Column
from clapboard.dataset.policies import (
    POLICIES,
    assign_camera_slots,
    format_training_command,
    list_policy_incompatibilities,
    validate_policy_compatibility,
)
from tests.support.datasets import (
    DEPTH_SPEC,
    HUMANOID_SPEC,
    JOINTS,
    NUMERIC_SPEC,
    SHAPE,
    SPEC,
    STATE,
    WORLD,
    WRIST,
)


def make_spec_with_cameras(*names):
    return replace(SPEC, cameras={f"observation.images.{name}": SHAPE for name in names})


@pytest.mark.parametrize(
    ("policy", "spec", "message"),
    [
        ("act", DEPTH_SPEC, "cannot read depth"),
        ("act", NUMERIC_SPEC, "needs a camera"),
        ("act", replace(SPEC, columns={STATE: Column(JOINTS)}), "needs the feature 'action'"),
        ("act", replace(SPEC, columns={"action": Column(JOINTS)}), "needs the feature 'observation.state'"),
        ("act", replace(SPEC, columns=SPEC.columns | {STATE: Column(("gripper",))}), "loads as a scalar"),
        ("groot", NUMERIC_SPEC, "needs a camera"),
        ("diffusion", replace(SPEC, cameras={WORLD: SHAPE, WRIST: CameraShape(32, 32)}), "wrist is 32x32"),
        ("pi05", HUMANOID_SPEC, "action has 40 values, and it takes 32. Choose some with --joints"),
        ("smolvla", make_spec_with_cameras(*"abcd"), "takes 3 cameras"),
        ("pi5", SPEC, "Did you mean 'pi05'"),
    ],
)
def test_incompatible_dataset_raises_with_reason(policy, spec, message):
    with pytest.raises(ClapboardError, match=message):
        validate_policy_compatibility(policy, spec)


@pytest.mark.parametrize("policy", sorted(POLICIES))
def test_two_camera_dataset_is_compatible_with_every_policy(policy):
    assert list_policy_incompatibilities(policy, SPEC, [100]) == []


@pytest.mark.parametrize("policy", sorted(POLICIES.keys() - {"openpi", "groot"}))
def test_training_command_quotes_path_and_disables_uploads(policy):
    directory = Path("/data/it's $(here); 机器")
    arguments = shlex.split(format_training_command(policy, directory, SPEC))
    assert {f"--dataset.root={directory}", "--policy.push_to_hub=false", "--trackio.enable=false"} <= set(arguments)


def test_training_command_excludes_episodes_if_eval_split_would_differ():
    held_out = [False, False, False, True, True]
    arguments = shlex.split(format_training_command("act", Path("data"), SPEC, ["a"] * 5, held_out, 0.2))
    assert "--dataset.exclude_episodes=[3,4]" in arguments
    assert not any("eval_split" in argument for argument in arguments)


def test_training_command_renames_cameras_for_pretrained_model():
    arguments = shlex.split(format_training_command("smolvla", Path("data"), SPEC))
    (rename_option,) = (argument for argument in arguments if argument.startswith("--rename_map="))
    assert json.loads(rename_option.partition("=")[2]) == {
        WORLD: "observation.images.camera1",
        WRIST: "observation.images.camera2",
    }


def test_camera_slots_follow_camera_roles():
    slots = assign_camera_slots("pi0", make_spec_with_cameras("right_wrist", "left_wrist", "top"))
    assert list(slots.values()) == ["right_wrist_0_rgb", "left_wrist_0_rgb", "base_0_rgb"]


def test_camera_named_like_slot_keeps_that_slot():
    slots = assign_camera_slots("smolvla", make_spec_with_cameras("side", "camera1"))
    assert list(slots.values()) == ["camera2", "camera1"]
