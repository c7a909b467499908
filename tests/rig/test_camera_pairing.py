"""Pairing the cameras of two datasets by the roles that their names imply."""

import pytest

from clapboard.rig.naming import infer_camera_role, pair_cameras


def infer_roles(names):
    return {name: infer_camera_role(name, "depth" in name) for name in names.split()}


@pytest.mark.parametrize(
    ("names", "reference_names", "expected_pairs"),
    [
        ("world wrist", "gripper top", {"world": "top", "wrist": "gripper"}),
        ("world side", "side front", {"world": "front"}),
        ("left_hand right_hand", "wrist_right wrist_left", {"left_hand": "wrist_left", "right_hand": "wrist_right"}),
        ("world world_depth hand", "top left_wrist", {"world": "top", "hand": "left_wrist"}),
        ("world wrist", "laptop phone", {}),
        ("world side", "top", {}),
        ("left_wrist", "right_wrist", {}),
        ("wrist", "left_wrist right_wrist", {}),
    ],
)
def test_pair_cameras_returns_only_unambiguous_pairs(names, reference_names, expected_pairs):
    assert pair_cameras(infer_roles(names), infer_roles(reference_names)) == expected_pairs
