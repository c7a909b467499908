"""The template rigs for each trainer's end-effector convention export that convention's values."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clapboard import open_dataset
from clapboard.common.names import ACTION, STATE
from clapboard.rig.loader import load_rig
from tests.support.bags import BagBuilder, make_sample_times
from tests.support.command import run_clapboard
from tests.support.poses import add_poses, add_transforms, build_matrix

pytestmark = pytest.mark.slow

POSITION = [0.4, -0.1, 0.3]
RPY = [0.1, 0.2, 0.3]
# The other forms of the fixed-axis angles RPY.
ROTATION_VECTOR = [0.06892, 0.21323, 0.28875]
ROT6D_ROWS = [0.93629, -0.27510, 0.21835, 0.28963, 0.95643, -0.03696]
POSE = build_matrix(POSITION, Rotation.from_euler("xyz", RPY))


def export_constant_pose(rig_name, directory, pose, target, fingers, gripper_command):
    """Export a second at `pose` with the command `target`. The gripper gets its one command halfway through."""
    rig, bag, times_s = load_rig(rig_name).rig, BagBuilder(), make_sample_times(1.2, 30)
    frames = rig.sources[STATE][0].tf
    for camera in rig.cameras.values():
        bag.add_images(camera.topic, times_s)
    for time_s in times_s:
        add_transforms(bag, time_s, {(frames.parent, frames.child): pose})
    add_poses(bag, "/target_pose", times_s, lambda _: target, frames.parent)
    bag.add_joint_states("/joint_states", times_s, fingers, lambda _: list(fingers.values()))
    bag.add_message("/gripper_controller/commands", "std_msgs/msg/Float64MultiArray", 0.6, {"data": [gripper_command]})
    bag.add_mark(0.1, "start", task="grasp").add_mark(1.1, "stop")
    recording = bag.write_external_mcap(directory / "robot.mcap")
    run_clapboard("export", recording, "--rig", rig_name, "--out", directory / "dataset", "--workers", 1)
    return open_dataset(directory / "dataset")


@pytest.mark.parametrize(
    ("rig_name", "rotation", "closed_value"),
    [("lerobot_ee", ROTATION_VECTOR, 0.8), ("groot", ROT6D_ROWS, 0.8), ("droid", RPY, 1)],
)
def test_absolute_convention_rig_exports_its_rotation_and_gripper(rig_name, rotation, closed_value, tmp_path):
    dataset = export_constant_pose(rig_name, tmp_path, POSE, POSE, {"finger_joint": 0.8}, 0.8)
    values, pose = dataset.values(0), [*POSITION, *rotation]
    np.testing.assert_allclose(values[STATE][0], [*pose, closed_value], atol=1e-5)
    np.testing.assert_allclose(values[ACTION][[0, -1]], [[*pose, 0], [*pose, closed_value]], atol=1e-5)
    assert dataset.spec.columns[ACTION] == dataset.spec.columns[STATE]
    if rig_name == "lerobot_ee":
        expected_names = tuple(f"ee.{name}" for name in ("x", "y", "z", "wx", "wy", "wz", "gripper_pos"))
        assert dataset.spec.columns[ACTION].names == expected_names


def test_libero_rig_exports_scaled_base_deltas_and_signed_gripper(tmp_path):
    # Slightly past straight down, where the shortest rotation vector is near (-π, 0, 0).
    orientation = Rotation.from_rotvec([np.pi + 0.05, 0, 0])
    target = build_matrix(np.add(POSITION, [0.05, 0, -0.025]), Rotation.from_rotvec([0, 0, 0.25]) * orientation)
    fingers = {"panda_finger_joint1": 0.04, "panda_finger_joint2": 0.04}
    values = export_constant_pose("libero", tmp_path, build_matrix(POSITION, orientation), target, fingers, 0).values(0)
    np.testing.assert_allclose(values[STATE][0], [*POSITION, np.pi + 0.05, 0, 0, 0.04, -0.04], atol=1e-5)
    step = [1, 0, -0.5, 0, 0, 0.5]
    np.testing.assert_allclose(values[ACTION][[0, -1]], [[*step, -1], [*step, 1]], atol=1e-5)
