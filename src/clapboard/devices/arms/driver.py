"""The driver of one arm: it publishes the pose at a fixed rate, and a follower also executes commands."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from clapboard.devices.arming import ARMING_TIMEOUT_S, ArmingQueue, get_guard_status
from clapboard.devices.arms.calibration_file import (
    ArmCalibration,
    ServoCalibration,
    find_calibration_path,
    load_arm_calibration,
    require_matching_calibration,
)
from clapboard.devices.arms.follower import Follower
from clapboard.devices.arms.models import ARM_MODELS
from clapboard.devices.arms.units import JointUnitConverter
from clapboard.devices.driver import DEFAULT_DATA_TIMEOUT_S, DeviceDriver, resolve_device_path
from clapboard.devices.health import HealthLevel
from clapboard.devices.joint_commands import CommandReader
from clapboard.devices.servos.bus import ServoBus
from clapboard.devices.servos.protocol import TICKS_PER_TURN
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.follower_status import FollowerMode
from clapboard.rig.devices import ArmDevice

CONNECTION_LOST_MESSAGE = "The connection was lost. Check the cables and the power, and try again."
# The connection counts as lost after this many consecutive failed reads, once `stale_s` has also passed.
MIN_MISSES_FOR_RECONNECT = 4
# A warning is shown while the exponential moving average of failed reads is above this fraction.
MAX_MISSED_READ_FRACTION = 0.1
MISSED_READ_AVERAGE_WEIGHT = 0.01


def open_servo_bus(arm: ArmDevice, rig_directory: Path) -> "closing[ServoBus]":
    """Open the serial port of `arm` with its model's protocol. Use the result as a context manager."""
    model = ARM_MODELS[arm.model]
    return closing(ServoBus(resolve_device_path(arm.port, rig_directory), model.protocol, arm.baud or model.baud))


class ArmDriver(DeviceDriver):
    """Drives a leader or a follower. It never disables a follower's torque, so the arm does not drop.

    `publish` receives each pose with its wall-clock timestamp in nanoseconds. Both it and `take_commands` are called
    in the driver's thread.
    """

    def __init__(
        self,
        name: str,
        arm: ArmDevice,
        rig_directory: Path,
        publish: Callable[[int, list[float]], None],
        take_commands: CommandReader = tuple,
    ) -> None:
        super().__init__(max(DEFAULT_DATA_TIMEOUT_S, arm.stale_s))
        self.name, self.arm, self._rig_directory = name, arm, rig_directory
        self._publish, self._take_commands = publish, take_commands
        self.sample_count = self.missed_count = 0
        self._missed_fraction = self._round_trip_ms = 0.0
        self._alarms: list[str] = []
        # None for a leader, and while a follower is not connected.
        self._follower: Follower | None = None
        # Why a servo lost its torque, if one did since the operator last armed or disarmed the arm.
        self._torque_loss_reason = ""
        self._arming_queue = ArmingQueue()

    @property
    def mode(self) -> FollowerMode:
        """The follower's mode. It is `disarmed` while the arm is not connected."""
        return follower.guard.mode if (follower := self._follower) else "disarmed"

    def set_armed(self, armed: bool) -> None:
        """Arm or disarm the follower from any thread, and wait for the result. Raises ClapboardError on failure."""
        if self._follower is None:
            if armed:
                raise ClapboardError(self.get_health().message)
            return
        message = f"The servos did not respond within {ARMING_TIMEOUT_S:g} s. Check the cables and the power."
        self._arming_queue.submit_request(armed, message)

    def run_connection(self) -> None:
        """Open the servo bus, then verify, configure and control the servos, repeating if the control loop returns."""
        path = find_calibration_path(self.name, self.arm, self._rig_directory)
        calibration = load_arm_calibration(path, self.arm)
        with open_servo_bus(self.arm, self._rig_directory) as bus:
            while not self.stop_event.is_set():
                require_matching_calibration(bus, calibration, path)
                self._configure_servos(bus, calibration)
                try:
                    self._run_control_loop(bus, calibration)
                finally:
                    self._follower = None
                    self._arming_queue.reject_requests(CONNECTION_LOST_MESSAGE)

    def get_connected_status(self) -> tuple[HealthLevel, str]:
        """Return the level and message of the arm's most severe condition, or else its mode."""
        guard = follower.guard if (follower := self._follower) else None
        if reason := self._torque_loss_reason:
            return HealthLevel.ERROR, f"Disarmed: {reason}, so the arm may sag. Run `clapboard arm` to resume."
        if guard and guard.mode == "holding":
            return get_guard_status(guard)
        if alarms := "; ".join(self._alarms):
            return HealthLevel.WARN, f"A servo reports an alarm ({alarms}). Reduce its load, or check its power."
        if self._missed_fraction > MAX_MISSED_READ_FRACTION:
            message = f"More than {MAX_MISSED_READ_FRACTION:.0%} of reads fail. Check the cables and the power."
            return HealthLevel.WARN, message
        return get_guard_status(guard)

    def get_diagnostic_values(self) -> dict[str, object]:
        values: dict[str, object] = {
            "samples": self.sample_count,
            "missed": self.missed_count,
            "round_trip_ms": f"{self._round_trip_ms:.1f}",
        }
        if self.arm.role == "follower":
            values["mode"] = self.mode
        return values

    def _configure_servos(self, bus: ServoBus, calibration: ArmCalibration) -> None:
        """Set operating modes and gains, and disable a leader's torque. No setting makes a servo move."""
        model = ARM_MODELS[self.arm.model]
        for joint, servo in calibration.items():
            mode, settings = model.get_operating_mode(joint), model.get_follower_settings(joint)
            if self.arm.role == "leader":
                bus.update_registers(servo.id, {"torque": 0, "mode": mode})
            elif not bus.read_register(servo.id, "torque"):
                with bus.unlock_eeprom(servo.id):
                    bus.update_registers(servo.id, {"mode": mode, **settings})
            elif (actual_mode := bus.read_register(servo.id, "mode")) != mode:
                raise ClapboardError(
                    f"Joint {joint} has its torque enabled in operating mode {actual_mode}, and needs mode {mode}. "
                    "Support the arm, and switch it off and on."
                )
            else:
                # The EEPROM cannot be written under torque. Only the RAM values that reveal a restart are set.
                indicators = bus.protocol.restart_indicator_registers
                bus.update_registers(servo.id, {name: settings[name] for name in indicators if name in settings})

    def _run_control_loop(self, bus: ServoBus, calibration: ArmCalibration) -> None:
        """Read, command and publish at `rate_hz`. Returns when stopped, or when a restarted servo needs configuring."""
        servo_ids = [servo.id for servo in calibration.values()]
        joints_by_id = dict(zip(servo_ids, self.arm.joints, strict=True))
        converter = JointUnitConverter(self.arm, calibration)
        turn_offsets = [_read_turn_offset(bus, servo) for servo in calibration.values()]
        # Commands and arming requests from before this connection must not apply to it.
        with suppress(ClapboardError):
            self._take_commands()
        self._arming_queue.reject_requests(CONNECTION_LOST_MESSAGE)
        follower = Follower(self.arm, bus, calibration, converter, turn_offsets, self._take_commands)
        self._follower = follower if self.arm.role == "follower" else None
        extra_registers = follower.power_monitor.per_cycle_registers if self._follower else ()
        last_reading_s, consecutive_miss_count = time.monotonic(), 0
        previous_ticks: list[int] = []
        for _ in self.iter_ticks(1 / self.arm.rate_hz):
            reading = bus.read_positions(servo_ids, extra_registers)
            self._missed_fraction += MISSED_READ_AVERAGE_WEIGHT * ((reading is None) - self._missed_fraction)
            has_timed_out = time.monotonic() - last_reading_s > self.arm.stale_s
            if has_timed_out:
                follower.guard.hold(f"the servos were not read for more than {self.arm.stale_s:g} s")
            if reading is None:
                self.missed_count += 1
                consecutive_miss_count += 1
                # Reconnect, because servos that were without power have lost their settings and their turn counts.
                if has_timed_out and consecutive_miss_count >= MIN_MISSES_FOR_RECONNECT:
                    raise ClapboardError("The servos stopped responding. Check the cables and the power.")
                continue
            last_reading_s, consecutive_miss_count = time.monotonic(), 0
            present_ticks = [ticks - offset for ticks, offset in zip(reading.ticks, turn_offsets, strict=True)]

            restarted_ids = _detect_turn_count_resets(bus, servo_ids, previous_ticks or present_ticks, present_ticks)
            if self._follower:
                restarted_ids = follower.power_monitor.detect_restarted_servos(reading) or restarted_ids
                if restarted_ids:
                    self._follower = None
                    self._torque_loss_reason = _describe_torque_loss(joints_by_id, restarted_ids, reading.alarms)
            if restarted_ids:
                return
            previous_ticks = present_ticks

            if self._follower:
                follower.execute_commands()
            self._publish(reading.stamp_ns, converter.convert_from_ticks(present_ticks))
            self.sample_count += 1
            self._round_trip_ms = reading.round_trip_ns / 1e6
            self._alarms = [f"{joints_by_id[servo_id]}: {alarm}" for servo_id, alarm in reading.alarms.items()]
            self.record_activity()
            self._arming_queue.handle_requests(partial(self._set_follower_armed, follower, present_ticks))

    def _set_follower_armed(self, follower: Follower, present_ticks: list[int], armed: bool) -> None:
        follower.set_armed(armed, present_ticks)
        self._torque_loss_reason = ""


def _describe_torque_loss(joints_by_id: Mapping[int, str], restarted_ids: list[int], alarms: Mapping[int, str]) -> str:
    """Name the joints of `restarted_ids` and the cause: their `alarms` if they have any, or else a power loss."""
    if len(restarted_ids) == len(joints_by_id):
        subject = "all servos"
    else:
        subject = ", ".join(joints_by_id[servo_id] for servo_id in restarted_ids)
    if distinct_alarms := dict.fromkeys(alarms[servo_id] for servo_id in restarted_ids if servo_id in alarms):
        return f"{subject} switched off ({'; '.join(distinct_alarms)})"
    return f"{subject} lost power"


def _read_turn_offset(bus: ServoBus, servo: ServoCalibration) -> int:
    """Return the whole turns, in ticks, between a servo's position and the center of its calibrated range.

    A multi-turn servo loses its turn count when it is switched off, so it can start a turn away from that range.
    """
    if not bus.protocol.is_multi_turn:
        return 0
    return round((bus.read_register(servo.id, "position") - servo.range_center) / TICKS_PER_TURN) * TICKS_PER_TURN


def _detect_turn_count_resets(
    bus: ServoBus, servo_ids: list[int], previous_ticks: list[int], present_ticks: list[int]
) -> list[int]:
    """Return the ids of multi-turn servos that moved over half a turn between two readings, as only a restart can."""
    if not bus.protocol.is_multi_turn:
        return []
    readings = zip(servo_ids, previous_ticks, present_ticks, strict=True)
    return [servo_id for servo_id, previous, present in readings if abs(present - previous) > TICKS_PER_TURN / 2]
