"""Batches of rigid transforms, and the conversion of their rotations to each rotation form."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from clapboard.common.arrays import Floats, Ints
from clapboard.errors import ClapboardError
from clapboard.rig.poses import DeltaFrame, RotationForm

# x, y and z, then the quaternion's x, y, z and w.
POSE_WIDTH = 7
IDENTITY_POSE = np.array([0.0, 0, 0, 0, 0, 0, 1])
# SciPy's name for rotations about the fixed axes x, y and z, which is what ROS means by roll, pitch and yaw.
RPY_AXES = "xyz"
# Below this length, the direction of a predicted unit vector is mostly noise.
MIN_VECTOR_NORM = 0.1


@dataclass(frozen=True)
class Poses:
    """A sequence of poses. One of length 1 broadcasts against a longer one."""

    # [len(self), 3]
    positions: Floats
    rotations: Rotation

    @staticmethod
    def from_array(values: Floats) -> "Poses":
        """Build poses from [n, POSE_WIDTH] or [POSE_WIDTH] `values`. The quaternions are normalized."""
        values = np.atleast_2d(values)
        return Poses(values[:, :3].copy(), Rotation.from_quat(values[:, 3:].copy()))

    def to_array(self) -> Floats:
        """Return the [len(self), POSE_WIDTH] values."""
        return np.hstack([self.positions, self.rotations.as_quat()])

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, indexes: Ints | slice) -> "Poses":
        return Poses(self.positions[indexes], self.rotations[indexes])

    def __matmul__(self, other: "Poses") -> "Poses":
        """Compose as homogeneous matrices do: `other` is expressed in the frame whose pose is `self`."""
        return Poses(self.positions + self.rotations.apply(other.positions), self.rotations * other.rotations)

    def invert(self) -> "Poses":
        """Return the inverse of each pose."""
        rotations = self.rotations.inv()
        return Poses(-rotations.apply(self.positions), rotations)


def compute_steps(start: Poses, end: Poses, frame: DeltaFrame) -> Poses:
    """Return the steps from `start` to `end`: (p' - p, R' R^-1) in the `base` frame, or T^-1 T' in the `tool` frame."""
    if frame == "tool":
        return start.invert() @ end
    return Poses(end.positions - start.positions, end.rotations * start.rotations.inv())


def apply_steps(start: Poses, steps: Poses, frame: DeltaFrame) -> Poses:
    """Return the poses that `steps` lead to from `start`. This is the inverse of `compute_steps`."""
    if frame == "tool":
        return start @ steps
    return Poses(start.positions + steps.positions, steps.rotations * start.rotations)


def encode_rotations(rotations: Rotation, form: RotationForm) -> Floats:
    """Return the [n, column] principal values of `rotations` in `form`: w >= 0, and angles within half a turn."""
    if form == "quaternion":
        return np.asarray(rotations.as_quat(canonical=True))
    if form == "rotation_vector":
        return np.asarray(rotations.as_rotvec())
    if form == "rpy":
        with warnings.catch_warnings():
            # At a pitch of 90 degrees the angles are not unique, but the ones returned are correct.
            warnings.filterwarnings("ignore", "Gimbal lock")
            return np.asarray(rotations.as_euler(RPY_AXES))
    matrices = (rotations if form == "rot6d_rows" else rotations.inv()).as_matrix()
    return np.asarray(matrices[:, :2].reshape(-1, 6))


def decode_rotations(values: Floats, form: RotationForm) -> Rotation:
    """Return the rotations of the [n, column] `values` in `form`. This is the inverse of `encode_rotations`.

    Quaternions are normalized, and the two vectors of a 6D form are orthonormalized in order. Raises ClapboardError if
    that leaves a vector too short to have a direction.
    """
    if form == "rotation_vector":
        return Rotation.from_rotvec(values)
    if form == "rpy":
        return Rotation.from_euler(RPY_AXES, values)
    if form == "quaternion":
        return Rotation.from_quat(_normalize_vectors(values, form))
    first = _normalize_vectors(values[:, :3], form)
    third = _normalize_vectors(np.cross(first, values[:, 3:]), form)
    rotations = Rotation.from_matrix(np.stack([first, np.cross(third, first), third], axis=1))
    return rotations if form == "rot6d_rows" else rotations.inv()


def _normalize_vectors(vectors: Floats, form: RotationForm) -> Floats:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    if not ((norms >= MIN_VECTOR_NORM) & np.isfinite(norms)).all():
        raise ClapboardError(f"a rotation is not a valid {form}: a vector that should have length 1 is degenerate")
    return np.asarray(vectors / norms)
