"""Sends commands to a LeRobot robot through a motion guard."""

import math
from typing import NamedTuple

from clapboard.devices.joint_commands import CommandFeed, CommandReader
from clapboard.devices.lerobot.proxy import DeviceDescription, DeviceProxy
from clapboard.devices.motion_guard import JointValues, MotionGuard, MotionLimits
from clapboard.errors import ClapboardError, format_choices
from clapboard.rig.devices import LeRobotDevice
from clapboard.rig.naming import split_words
from clapboard.rig.policy import DEFAULT_RAMP_FRACTION

# For a robot in degrees. They are the defaults of an `arm` device.
DEFAULT_MAX_SPEED_DEG_S = 360.0
DEVICE_RAMP_FRACTION = 1 / 12
MAX_COMMAND_JUMP_DEG = 180.0
# After a stall, one step covers at most this time. It exceeds a call that waits for a camera at 30 fps.
MAX_STEP_S = 0.05
# An action with one of these words in its name is not a position, even if the robot measures it.
NON_POSITION_WORDS = frozenset({"vel", "velocity", "speed", "torque", "effort", "current", "force", "delta"})


class Axis(NamedTuple):
    """One value of a robot's action. Rates are its largest change per second."""

    name: str
    # The index of the state value that measures this position. None for a velocity.
    state_index: int | None
    minimum: float
    maximum: float
    max_rate: float
    ramp_rate: float


def build_axes(device: LeRobotDevice, description: DeviceDescription) -> list[Axis]:
    """Return the robot's axes. Raises ClapboardError if the rig lacks a limit that cannot be inferred."""
    for name in device.limits:
        if name not in description.action_names:
            advice = format_choices(name, description.action_names, "actions")
            raise ClapboardError(f"'limits' names '{name}', which is not one of its actions.", advice)
    return [_build_axis(name, device, description) for name in description.action_names]


def _build_axis(name: str, device: LeRobotDevice, description: DeviceDescription) -> Axis:
    limit = device.limits.get(name)
    if limit and limit.max_acceleration:
        return Axis(name, None, limit.min, limit.max, limit.max_acceleration, limit.max_acceleration)
    state_name = (limit and limit.state) or name
    if state_name not in description.state_names or (not limit and NON_POSITION_WORDS.intersection(split_words(name))):
        raise ClapboardError(
            f"Its action '{name}' is not a position that it measures, so no ramp can start from it.",
            "List it in the device's 'limits', with 'state' for a position or 'max_acceleration' for a velocity.",
        )
    state_index = description.state_names.index(state_name)
    if limit and limit.max_speed:
        return Axis(
            name,
            state_index,
            limit.min,
            limit.max,
            limit.max_speed,
            limit.ramp_speed or DEFAULT_RAMP_FRACTION * limit.max_speed,
        )
    if not (max_speed := device.max_speed or description.has_degree_scale * DEFAULT_MAX_SPEED_DEG_S):
        raise ClapboardError(
            f"The unit of '{name}' is unknown, so no speed is known to be safe.",
            "Set the device's 'max_speed' in the robot's units per second, such as 180 for degrees or 3 for radians.",
        )
    return Axis(
        name, state_index, -math.inf, math.inf, max_speed, device.ramp_speed or DEVICE_RAMP_FRACTION * max_speed
    )


class LeRobotFollower:
    """The only class that commands a LeRobot robot. It sends nothing until it is armed."""

    def __init__(
        self, device: LeRobotDevice, description: DeviceDescription, proxy: DeviceProxy, take_commands: CommandReader
    ) -> None:
        self._proxy, self._supports_hold = proxy, description.supports_hold
        axes = self._axes = build_axes(device, description)
        limits = MotionLimits(
            min_position=tuple(axis.minimum for axis in axes),
            max_position=tuple(axis.maximum for axis in axes),
            max_speed=tuple(axis.max_rate for axis in axes),
            ramp_speed=tuple(axis.ramp_rate for axis in axes),
            command_timeout_s=device.stale_s,
            max_step_s=max(MAX_STEP_S, 1.5 / device.rate_hz),
            max_command_jump=MAX_COMMAND_JUMP_DEG if description.has_degree_scale else math.inf,
            joint_names=tuple(description.action_names),
        )
        self.guard = MotionGuard(limits)
        self._commands = CommandFeed(device.commands, take_commands, self.guard)
        # None once the robot has been stopped.
        self._last_goal: JointValues | None = None

    def execute_commands(self) -> None:
        """Pass new commands to the guard, and send the robot its next goal. Without one, stop the robot."""
        self._commands.submit_commands()
        if goal := self.guard.compute_next_goal():
            self._last_goal = goal
            self._send_goal(goal)
        else:
            self.stop_motion()

    def set_armed(self, armed: bool, state: list[float]) -> None:
        """Disarm, or start a ramp from the reading `state`. Raises ClapboardError without a recent command."""
        if not armed:
            self.guard.disarm()
            self.stop_motion()
        elif not self.guard.is_armed:
            self._commands.require_recent_command()
            self.guard.arm([0.0 if axis.state_index is None else state[axis.state_index] for axis in self._axes])

    def stop_motion(self) -> None:
        """If the robot was moving, keep its last positions and set its velocities to zero."""
        if self._last_goal is None:
            return
        if self._supports_hold:
            self._proxy.hold()
        else:
            goals = zip(self._axes, self._last_goal, strict=True)
            self._send_goal(tuple(0.0 if axis.state_index is None else value for axis, value in goals))
        self._last_goal = None

    def _send_goal(self, goal: JointValues) -> None:
        self._proxy.send_action(dict(zip(self.guard.limits.joint_names, goal, strict=True)))
