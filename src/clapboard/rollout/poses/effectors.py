"""The command of one end effector, as a pose or a twist, within its workspace and speed limits.

Poses are x, y, z, qx, qy, qz, qw in the frame of the state's pose. All values are in meters, radians and seconds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from clapboard.common.arrays import Floats
from clapboard.errors import ClapboardError
from clapboard.rig.naming import POSITION_NAMES, ROTATION_NAMES, strip_position_suffix
from clapboard.rig.policy import DEFAULT_RAMP_FRACTION, PoseLimit
from clapboard.rig.poses import DeltaFrame
from clapboard.rollout.axis import Axis
from clapboard.rollout.poses.columns import PoseColumns
from clapboard.timeline.poses.transforms import Poses, apply_steps, compute_steps, decode_rotations
from clapboard.timeline.poses.twists import compute_step_twists

POSE_COMPONENTS = (*POSITION_NAMES, *ROTATION_NAMES["quaternion"])
TWIST_COMPONENTS = tuple(f"{part}.{axis}" for part in ("linear", "angular") for axis in POSITION_NAMES)


class EndEffector(ABC):
    """Converts the `action` columns to the command on `topic`, and limits every command.

    The arbiter passes values by key. `pose_keys` name an absolute pose, both as it is measured and as a plan's target.
    """

    # The components of the command, in the order of its message.
    axes: tuple[Axis, ...]

    def __init__(self, topic: str, action: PoseColumns, limit: PoseLimit) -> None:
        self.topic, self.action = topic, action
        self.action_keys = tuple(map(strip_position_suffix, action.names))
        self.pose_keys = tuple(f"{topic}:{component}" for component in POSE_COMPONENTS)
        self.is_ramping = False
        self._limit = limit
        self._min_position = np.array(limit.min or [-math.inf] * 3)
        self._max_position = np.array(limit.max or [math.inf] * 3)

    @property
    def is_twist(self) -> bool:
        """Whether the command is a velocity."""
        return self.axes[0].rest_value is not None

    def restart_ramp(self) -> None:
        """Make the next motion start slowly, if the command is a position."""
        self.is_ramping = not self.is_twist

    @abstractmethod
    def compute_command(
        self, requested: Mapping[str, float], state: Mapping[str, float], previous: Sequence[float], elapsed_s: float
    ) -> Floats | None:
        """Return the values of `axes` that follow `previous` after `elapsed_s`, or None if nothing is `requested`.

        `requested` has the action's columns, a target pose or the command itself. `state` has the fresh measurements.
        Raises ClapboardError if the robot must hold.
        """

    def _require_measured_pose(self, state: Mapping[str, float]) -> Poses:
        if (values := _select_values(state, self.pose_keys)) is None:
            raise ClapboardError(f"observation.state has no recent pose for {self.topic}")
        return Poses.from_array(values)

    def _find_target_pose(self, requested: Mapping[str, float], state: Mapping[str, float]) -> Poses | None:
        """Return the absolute pose that `requested` asks for, clipped to the workspace."""
        if (values := _select_values(requested, self.pose_keys)) is not None:
            target = Poses(values[None, :3], decode_rotations(values[None, 3:], "quaternion"))
        elif (values := _select_values(requested, self.action_keys)) is None:
            return None
        elif self.action.delta_frame:
            target = self.action.apply_steps(self._require_measured_pose(state), values)
        else:
            target = self.action.decode_poses(values)
        return Poses(target.positions.clip(self._min_position, self._max_position), target.rotations)


class PoseEffector(EndEffector):
    """An end effector that is commanded with target poses. It moves on a straight line and the shortest arc."""

    def __init__(self, topic: str, action: PoseColumns, limit: PoseLimit, is_streamed: bool) -> None:
        super().__init__(topic, action, limit)
        rates = [limit.max_speed] * 3 + [limit.max_angular_speed] * 4
        self.axes = tuple(
            Axis(key, -math.inf, math.inf, rate, rate, is_streamed=is_streamed)
            for key, rate in zip(self.pose_keys, rates, strict=True)
        )

    def compute_command(
        self, requested: Mapping[str, float], state: Mapping[str, float], previous: Sequence[float], elapsed_s: float
    ) -> Floats | None:
        if (target := self._find_target_pose(requested, state)) is None:
            return None
        start = Poses.from_array(np.array(previous))
        step = compute_steps(start, target, "base")
        duration_s = elapsed_s * (DEFAULT_RAMP_FRACTION if self.is_ramping else 1)
        full_step = np.append(step.positions, step.rotations.as_rotvec())
        limited_step = _limit_norms(full_step, self._limit.max_speed, self._limit.max_angular_speed, duration_s)
        self.is_ramping &= not np.array_equal(limited_step, full_step)
        step = Poses(limited_step[None, :3], Rotation.from_rotvec([limited_step[3:]]))
        # The product keeps the sign of the previous quaternion, so each component is continuous.
        return np.asarray(apply_steps(start, step, "base").to_array()[0])


class TwistEffector(EndEffector):
    """An end effector that is commanded with velocities. A delta action is the step of one row `period_s`."""

    def __init__(self, topic: str, action: PoseColumns, limit: PoseLimit, is_streamed: bool, period_s: float) -> None:
        super().__init__(topic, action, limit)
        assert limit.max_acceleration and limit.max_angular_acceleration
        self._accelerations = (limit.max_acceleration, limit.max_angular_acceleration)
        self._frame: DeltaFrame = action.delta_frame or "base"
        self._period_s = period_s
        rates = np.repeat(self._accelerations, 3).tolist()
        self.axes = tuple(
            Axis(f"{topic}:{component}", -math.inf, math.inf, rate, rate, rest_value=0, is_streamed=is_streamed)
            for component, rate in zip(TWIST_COMPONENTS, rates, strict=True)
        )

    def compute_command(
        self, requested: Mapping[str, float], state: Mapping[str, float], previous: Sequence[float], elapsed_s: float
    ) -> Floats | None:
        if (twist := self._find_requested_twist(requested, state)) is None:
            return None
        # A target pose is not part of the recorded motion, and can be far away.
        speed_fraction = DEFAULT_RAMP_FRACTION if self.pose_keys[0] in requested else 1
        twist = _limit_norms(twist, self._limit.max_speed, self._limit.max_angular_speed, speed_fraction)
        if self._limit.min:
            twist[:3] = self._limit_to_workspace(twist[:3], self._require_measured_pose(state))
        return np.asarray(previous + _limit_norms(twist - previous, *self._accelerations, elapsed_s))

    def _find_requested_twist(self, requested: Mapping[str, float], state: Mapping[str, float]) -> Floats | None:
        if (twist := _select_values(requested, [axis.key for axis in self.axes])) is not None:
            return twist
        if self.action.delta_frame and (values := _select_values(requested, self.action_keys)) is not None:
            return np.asarray(compute_step_twists(self.action.decode_poses(values), self._period_s, self._frame)[0])
        if (target := self._find_target_pose(requested, state)) is None:
            return None
        error = compute_steps(self._require_measured_pose(state), target, self._frame)
        return np.asarray(compute_step_twists(error, self._limit.response_s, self._frame)[0])

    def _limit_to_workspace(self, velocity: Floats, pose: Poses) -> Floats:
        """Return the linear `velocity`, slowed so that it stops at each boundary. Outside, it can only lead back."""
        rotation = pose.rotations[0] if self._frame == "tool" else Rotation.identity()
        distances = np.array([pose.positions[0] - self._min_position, self._max_position - pose.positions[0]]).clip(0)
        # Half of the acceleration is reserved for the other axes, and for the robot's delay.
        speeds = np.minimum(distances / self._limit.response_s, np.sqrt(self._accelerations[0] * distances))
        return np.asarray(rotation.inv().apply(rotation.apply(velocity).clip(-speeds[0], speeds[1])))


def _select_values(values: Mapping[str, float], keys: Sequence[str]) -> Floats | None:
    """Return the `values` of `keys`, or None unless it has all of them."""
    return np.array([values[key] for key in keys]) if all(key in values for key in keys) else None


def _limit_norms(vector: Floats, max_linear: float, max_angular: float, factor: float = 1) -> Floats:
    """Return the six-vector with its linear and its angular half each shortened to `factor` times their maximum."""
    halves = []
    for half, max_norm in ((vector[:3], factor * max_linear), (vector[3:], factor * max_angular)):
        norm = math.hypot(*half)
        halves.append(half if norm <= max_norm else half * (max_norm / norm))
    return np.concatenate(halves)
