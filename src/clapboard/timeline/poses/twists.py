"""Integrate velocities to steps of a pose."""

import numpy as np
from scipy.spatial.transform import Rotation

from clapboard.common.arrays import Floats
from clapboard.rig.poses import DeltaFrame
from clapboard.timeline.poses.transforms import IDENTITY_POSE, Poses, apply_steps

# Below this angle, (angle - sin(angle)) / angle^3 is evaluated at this angle. It is 1/6 to within rounding there.
MIN_EXPANSION_ANGLE_RAD = 1e-3


def exponentiate_twists(twists: Floats, durations_s: Floats | float, frame: DeltaFrame) -> Poses:
    """Return the step that each of the [n, 6] linear and angular `twists` in `frame` makes in its duration."""
    displacements = twists * np.reshape(durations_s, (-1, 1))
    linear, angular = displacements[:, :3], displacements[:, 3:]
    if frame == "tool":
        # The tool's axes turn during the step, so it follows a helix.
        angles = np.linalg.norm(angular, axis=1, keepdims=True).clip(min=MIN_EXPANSION_ANGLE_RAD)
        first_order = np.cross(angular, linear)
        linear = linear + (1 - np.cos(angles)) / angles**2 * first_order
        linear += (angles - np.sin(angles)) / angles**3 * np.cross(angular, first_order)
    return Poses(linear, Rotation.from_rotvec(angular))


def compute_step_twists(steps: Poses, duration_s: float, frame: DeltaFrame) -> Floats:
    """Return the [n, 6] twists in `frame` that make `steps` in `duration_s`: the inverse of `exponentiate_twists`."""
    linear, angular = steps.positions, steps.rotations.as_rotvec()
    if frame == "tool":
        angles = np.linalg.norm(angular, axis=1, keepdims=True).clip(min=MIN_EXPANSION_ANGLE_RAD)
        first_order = np.cross(angular, linear)
        coefficients = (1 - angles / 2 / np.tan(angles / 2)) / angles**2
        linear = linear - first_order / 2 + coefficients * np.cross(angular, first_order)
    return np.hstack([linear, angular]) / duration_s


def accumulate_steps(steps: Poses, frame: DeltaFrame) -> Poses:
    """Return the `len(steps) + 1` poses that `steps` in `frame` lead through, starting at the identity."""
    values = np.vstack([IDENTITY_POSE, steps.to_array()])
    # A parallel prefix product takes log2(n) array operations, where a loop would take n.
    span = 1
    while span < len(values):
        values[span:] = apply_steps(Poses.from_array(values[:-span]), Poses.from_array(values[span:]), frame).to_array()
        span *= 2
    return Poses.from_array(values)
