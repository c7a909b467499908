"""Sends commands to a follower's servos through a motion guard."""

from collections.abc import Sequence

from clapboard.devices.arms.calibration_file import ArmCalibration
from clapboard.devices.arms.power_monitor import PowerMonitor
from clapboard.devices.arms.units import TICKS_PER_DEGREE, JointUnitConverter
from clapboard.devices.joint_commands import CommandFeed, CommandReader
from clapboard.devices.motion_guard import MotionGuard, MotionLimits
from clapboard.devices.servos.bus import ServoBus
from clapboard.devices.servos.protocol import TICKS_PER_TURN
from clapboard.rig.devices import ArmDevice

# After a stall, one step covers at most this many control periods.
MAX_STEP_PERIOD_COUNT = 3


class Follower:
    """The only class that moves a servo. Its guard works in ticks, because a measured pose in ticks is never clamped.

    `turn_offsets` holds the ticks to add to each joint's goal, for multi-turn servos that started whole turns away
    from their calibrated range.
    """

    def __init__(
        self,
        arm: ArmDevice,
        bus: ServoBus,
        calibration: ArmCalibration,
        converter: JointUnitConverter,
        turn_offsets: list[int],
        take_commands: CommandReader,
    ) -> None:
        self._bus, self._turn_offsets = bus, turn_offsets
        servos = list(calibration.values())
        self._servo_ids = [servo.id for servo in servos]
        limits = MotionLimits(
            min_position=tuple(servo.range_min for servo in servos),
            max_position=tuple(servo.range_max for servo in servos),
            max_speed=(arm.max_speed_deg_s * TICKS_PER_DEGREE,) * len(servos),
            ramp_speed=(arm.ramp_speed_deg_s * TICKS_PER_DEGREE,) * len(servos),
            command_timeout_s=arm.stale_s,
            max_step_s=MAX_STEP_PERIOD_COUNT / arm.rate_hz,
            max_command_jump=TICKS_PER_TURN / 2,
            joint_names=arm.joints,
            unit_name="ticks",
        )
        self.guard = MotionGuard(limits)
        self._commands = CommandFeed(arm.commands, take_commands, self.guard, converter.convert_to_ticks)
        self.power_monitor = PowerMonitor(bus, self._servo_ids)

    def execute_commands(self) -> None:
        """Pass new commands to the guard, and send the servos its next goal, if it has one."""
        self._commands.submit_commands()
        # If this thread was descheduled, the servos may have restarted since they were last read.
        if self._bus.has_recent_reading and (goal := self.guard.compute_next_goal()):
            self._bus.send_goals(self._convert_to_servo_goals(goal))

    def set_armed(self, armed: bool, present_ticks: list[int]) -> None:
        """Disarm, or enable the torque at `present_ticks` and arm. Raises ClapboardError without a recent command."""
        if not armed:
            self.guard.disarm()
        elif not self.guard.is_armed:
            self._commands.require_recent_command()
            for servo_id, ticks in self._convert_to_servo_goals(present_ticks).items():
                # The goal is written and acknowledged first. The torque would otherwise drive the joint to an old goal.
                self._bus.write_register(servo_id, "goal", ticks)
                self._bus.write_register(servo_id, "torque", 1)
            self.power_monitor.record_torque_enabled()
            # The writes take time, in which the last command may have become too old.
            self._commands.require_recent_command()
            self.guard.arm(present_ticks)

    def _convert_to_servo_goals(self, pose_ticks: Sequence[float]) -> dict[int, int]:
        """Return the value of each servo's goal register for `pose_ticks`, by servo id."""
        joints = zip(self._servo_ids, pose_ticks, self._turn_offsets, strict=True)
        return {servo_id: round(ticks) + turn_offset for servo_id, ticks, turn_offset in joints}
