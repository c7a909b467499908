"""Rotation forms, their branches, and steps between poses."""

from typing import get_args

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clapboard.rig.poses import RotationForm
from clapboard.timeline.poses.branches import make_continuous, select_canonical_sign
from clapboard.timeline.poses.transforms import Poses, apply_steps, compute_steps, encode_rotations
from clapboard.timeline.poses.twists import accumulate_steps

FORMS = get_args(RotationForm)


def decode_rotations(values, form):
    if form == "quaternion":
        return Rotation.from_quat(values)
    if form == "rotation_vector":
        return Rotation.from_rotvec(values)
    if form == "rpy":
        return Rotation.from_euler("xyz", values)
    first, second = values[:, :3], values[:, 3:]
    axis = 1 if form == "rot6d_rows" else 2
    return Rotation.from_matrix(np.stack([first, second, np.cross(first, second)], axis=axis))


def make_random_walk(seed, count=300):
    rng = np.random.default_rng(seed)
    steps = Poses(rng.normal(0, 0.01, (count, 3)), Rotation.from_rotvec(rng.normal(0.01, 0.03, (count, 3))))
    start = Poses.from_array(rng.normal(size=7))
    return start @ accumulate_steps(steps, "tool")


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("rpy", [0.1, 0.2, 0.3]),
        ("rotation_vector", [0.06892, 0.21323, 0.28875]),
        ("quaternion", [0.03427, 0.10602, 0.14357, 0.98335]),
        ("rot6d_rows", [0.93629, -0.27510, 0.21835, 0.28963, 0.95643, -0.03696]),
        ("rot6d_columns", [0.93629, 0.28963, -0.19867, -0.27510, 0.95643, 0.09784]),
    ],
)
def test_encode_rotations_of_fixed_axis_angles_gives_trainers_values(form, expected):
    rotation = Rotation.from_rotvec([[0, 0, 0.3]]) * Rotation.from_rotvec([[0, 0.2, 0]])
    assert encode_rotations(rotation * Rotation.from_rotvec([[0.1, 0, 0]]), form)[0] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("form", FORMS)
def test_make_continuous_of_random_walks_round_trips(form):
    for seed in range(20):
        rotations = make_random_walk(seed).rotations
        principal = encode_rotations(rotations, form)
        values = make_continuous(principal, form, principal[0])
        assert (decode_rotations(values, form) * rotations.inv()).magnitude().max() < 1e-9


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("axis", np.eye(3))
def test_make_continuous_over_two_turns_has_no_jump(form, axis):
    rotations = Rotation.from_rotvec(np.outer(np.linspace(0.01, 4 * np.pi, 400), axis))
    principal = encode_rotations(rotations, form)
    assert abs(np.diff(make_continuous(principal, form, principal[0]), axis=0)).max() < 0.04


@pytest.mark.parametrize("yaw_deg", range(0, 360, 45))
def test_select_canonical_sign_near_downward_tool_is_stable(yaw_deg):
    angles = np.radians([180, 0, yaw_deg]) + np.random.default_rng(yaw_deg).uniform(-0.2, 0.2, (50, 3))
    quaternions = np.array([select_canonical_sign(q) for q in Rotation.from_euler("xyz", angles).as_quat(True)])
    assert (quaternions @ quaternions[0] > 0.9).all()


@pytest.mark.parametrize("frame", ["base", "tool"])
def test_compute_steps_of_random_walks_integrates_back(frame):
    for seed in range(20):
        poses = make_random_walk(seed)
        restored = apply_steps(poses[:1], accumulate_steps(compute_steps(poses[:-1], poses[1:], frame), frame), frame)
        assert abs(restored.positions - poses.positions).max() < 1e-9
        assert (restored.rotations * poses.rotations.inv()).magnitude().max() < 1e-9
