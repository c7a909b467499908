"""Kinematics of the planar three-joint arm, whose base is at the origin. Units are meters and radians."""

import math
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Floats

JOINTS = ("shoulder", "elbow", "wrist")
LINK_LENGTHS_M = (0.20, 0.18, 0.06)
# The (min, max) angle of each joint.
LIMITS_RAD = ((0.3, 3.3), (-2.6, -0.1), (-2.8, 1.2))

# One angle for each of JOINTS.
Joints = tuple[float, ...]


class Pose(NamedTuple):
    """A position and direction on the table. `heading` is counterclockwise from the x axis."""

    x: float
    y: float
    heading: float


# The pose of the center of the paddle's face between takes.
HOME_POSE = Pose(-0.16, 0.24, 0.0)


def compute_link_poses(joints: Joints) -> list[Pose]:
    """Return the pose of each link's joint, followed by the pose of the center of the paddle's face."""
    x = y = heading = 0.0
    poses = []
    for angle, length_m in zip(joints, LINK_LENGTHS_M, strict=True):
        heading += angle
        poses.append(Pose(x, y, heading))
        x, y = x + length_m * math.cos(heading), y + length_m * math.sin(heading)
    return [*poses, Pose(x, y, heading)]


def solve_inverse_kinematics(paddle: Floats) -> Floats:
    """Return the joint angles [..., 3] for the `paddle` poses [..., (x, y, heading)], with a negative elbow angle."""
    upper_arm_m, forearm_m, hand_m = LINK_LENGTHS_M
    heading = paddle[..., 2]
    wrist_x, wrist_y = paddle[..., 0] - hand_m * np.cos(heading), paddle[..., 1] - hand_m * np.sin(heading)
    elbow_cosine = (wrist_x**2 + wrist_y**2 - upper_arm_m**2 - forearm_m**2) / (2 * upper_arm_m * forearm_m)
    elbow = -np.arccos(np.clip(elbow_cosine, -1, 1))
    elbow_offset = np.arctan2(forearm_m * np.sin(elbow), upper_arm_m + forearm_m * np.cos(elbow))
    shoulder = np.arctan2(wrist_y, wrist_x) - elbow_offset
    return np.stack([shoulder, elbow, heading - shoulder - elbow], axis=-1)


HOME_JOINTS: Joints = tuple(solve_inverse_kinematics(np.array(HOME_POSE)).tolist())
