"""The safety layer between commands and a robot: arming, ramping, limits, and holding the pose when commands fail.

It does not depend on ROS, on hardware or on a unit of position. It is not thread-safe.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from clapboard.errors import ClapboardError
from clapboard.messages.protocol.follower_status import FollowerMode

JointValues = tuple[float, ...]


@dataclass(frozen=True)
class MotionLimits:
    """The limits of a robot's joints. Positions are in the commands' unit, and speeds in that unit per second."""

    min_position: JointValues
    max_position: JointValues
    max_speed: JointValues
    # Applies from arming until the joint first reaches its commanded position.
    ramp_speed: JointValues
    # The robot holds its pose if no command arrives for this long.
    command_timeout_s: float = 0.25
    # A step is computed for at most this much elapsed time, so that a stalled control loop never causes a jump.
    max_step_s: float = 0.03
    # A larger change between consecutive commands is a fault, such as an angle that has wrapped around.
    max_command_jump: float = math.inf
    # These two appear only in messages. Without names, a joint is identified by its index.
    joint_names: tuple[str, ...] = ()
    unit_name: str = "units"


class MotionGuard:
    """Turns commands into goals that are safe to send to a robot.

    Pass every command to `submit_command`, and send the robot only what `compute_next_goal` returns. In the modes
    `disarmed` and `holding` there are no goals, and only `arm` resumes motion. `holding` is entered through a fault,
    which `hold_reason` describes.
    """

    def __init__(self, limits: MotionLimits, clock: Callable[[], float] = time.monotonic) -> None:
        self.limits = limits
        self.mode: FollowerMode = "disarmed"
        self.hold_reason = ""
        self._clock = clock
        self._target: JointValues | None = None
        self._missing_target_reason = "no command has arrived"
        self._last_command_s = self._last_step_s = -math.inf
        self._goal: list[float] = []
        self._has_reached_target: list[bool] = []

    @property
    def is_armed(self) -> bool:
        """Whether the guard produces goals."""
        return self.mode in ("ramping", "following")

    def submit_command(self, pose: Sequence[float]) -> None:
        """Make `pose`, clamped to the position limits, the target. An invalid or jumping `pose` causes a hold."""
        # Checked first, because a new command must not hide a timeout that preceded it.
        self._hold_if_timed_out()
        if error := self._find_pose_error(pose):
            self.reject_command(f"a command {error}")
            return
        bounds = zip(pose, self.limits.min_position, self.limits.max_position, strict=True)
        target = tuple(min(max(value, minimum), maximum) for value, minimum, maximum in bounds)
        self._hold_if_jump(target)
        self._target, self._last_command_s = target, self._clock()

    def reject_command(self, reason: str) -> None:
        """Record that a command could not be used. The guard holds, and cannot be armed until a valid one arrives."""
        self._target, self._missing_target_reason = None, reason
        self.hold(reason)

    def get_arming_blocking_reason(self) -> str | None:
        """Return why the guard cannot be armed now, or None if it can.

        Arming requires a recent command, so that the robot cannot start moving at some unexpected later time.
        """
        if self._target is None:
            return self._missing_target_reason
        age_s, timeout_s = self._clock() - self._last_command_s, self.limits.command_timeout_s
        if age_s > timeout_s:
            return f"the latest command is {age_s:.1f} s old, and the limit is {timeout_s:g} s"
        return None

    def arm(self, present_pose: Sequence[float]) -> None:
        """Start ramping from `present_pose` to the target. Raises ClapboardError if arming is blocked."""
        self._hold_if_timed_out()
        if self.is_armed:
            return
        if error := self._find_pose_error(present_pose):
            raise ClapboardError(f"the present pose {error}")
        if reason := self.get_arming_blocking_reason():
            raise ClapboardError(reason)
        self._goal, self._has_reached_target = list(present_pose), [False] * len(present_pose)
        self._last_step_s = self._clock()
        self.mode, self.hold_reason = "ramping", ""

    def disarm(self) -> None:
        """Stop producing goals, and clear any fault."""
        self.mode, self.hold_reason = "disarmed", ""

    def hold(self, reason: str) -> None:
        """Stop producing goals because of the fault `reason`. It has no effect unless the guard is armed."""
        if self.is_armed:
            self.mode, self.hold_reason = "holding", reason

    def compute_next_goal(self) -> JointValues | None:
        """Advance the goal toward the target within the speed limits. None means that the robot must not move."""
        self._hold_if_timed_out()
        if not self.is_armed or self._target is None:
            return None
        now_s = self._clock()
        elapsed_s = min(now_s - self._last_step_s, self.limits.max_step_s)
        self._last_step_s = now_s
        for joint_index, target in enumerate(self._target):
            speed = self.limits.max_speed[joint_index]
            if not self._has_reached_target[joint_index]:
                speed = min(speed, self.limits.ramp_speed[joint_index])
            distance = target - self._goal[joint_index]
            if abs(distance) <= speed * elapsed_s:
                self._goal[joint_index], self._has_reached_target[joint_index] = target, True
            else:
                self._goal[joint_index] += math.copysign(speed * elapsed_s, distance)
        if all(self._has_reached_target):
            self.mode = "following"
        return tuple(self._goal)

    def _hold_if_timed_out(self) -> None:
        if self.is_armed and self._clock() - self._last_command_s > self.limits.command_timeout_s:
            self.hold(f"commands stopped for more than {self.limits.command_timeout_s:g} s")

    def _hold_if_jump(self, target: JointValues) -> None:
        """Hold if any joint of `target` is further than `max_command_jump` from the previous target."""
        jumps = [abs(new - previous) for new, previous in zip(target, self._target or target, strict=True)]
        jump, limit, unit = max(jumps, default=0), self.limits.max_command_jump, self.limits.unit_name
        if jump > limit:
            self.hold(
                f"the command for joint {self._get_joint_name(jumps.index(jump))} jumped by {jump:g} {unit}, and the "
                f"limit is {limit:g} {unit}; check whether the leader's joint wrapped past its range"
            )

    def _find_pose_error(self, pose: Sequence[float]) -> str | None:
        """Return what is wrong with `pose`, as the predicate of a sentence, or None if it is valid."""
        joint_count = len(self.limits.min_position)
        if len(pose) != joint_count:
            return f"has {len(pose)} values for {joint_count} joints"
        for joint_index, value in enumerate(pose):
            if not math.isfinite(value):
                return f"is not finite (joint {self._get_joint_name(joint_index)} is {value})"
        return None

    def _get_joint_name(self, joint_index: int) -> str:
        return self.limits.joint_names[joint_index] if self.limits.joint_names else str(joint_index)
