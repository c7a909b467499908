"""Roles inferred from the words of camera and joint names."""

import pytest

from clapboard.rig.naming import CameraRole, find_side, infer_camera_role, is_gripper_name, split_words


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("observation.images.left_wrist", ["observation", "images", "left", "wrist"]),
        ("/leftWrist2/HandCam", ["left", "wrist", "hand", "cam"]),
        ("panda_leftfinger", ["panda", "left", "finger"]),
        ("grippers", ["gripper"]),
        ("handheld", ["handheld"]),
    ],
)
def test_split_words_splits_separators_camel_case_and_compounds(name, expected):
    assert split_words(name) == expected


@pytest.mark.parametrize(
    ("name", "is_on_wrist", "side"),
    [
        ("left_upright", False, "left"),
        ("bright", False, None),
        ("handheld", False, None),
        ("stool", False, None),
        ("tool0", True, None),
        ("wristcam", True, None),
        ("hand_right", True, "right"),
    ],
)
def test_infer_camera_role_matches_whole_words(name, is_on_wrist, side):
    assert infer_camera_role(f"observation.images.{name}") == CameraRole(False, is_on_wrist, side)


@pytest.mark.parametrize("name", ["gripper.pos", "panda_finger_joint1", "Jaw", "thumb_ip", "fingertip", "suction"])
def test_is_gripper_name_accepts_gripper_joints(name):
    assert is_gripper_name(name)


@pytest.mark.parametrize("name", ["wrist_roll", "thumbstick_x", "elbow"])
def test_is_gripper_name_rejects_other_columns(name):
    assert not is_gripper_name(name)


def test_find_side_with_both_sides_returns_first():
    assert find_side("/left_arm/right_finger") == "left"
