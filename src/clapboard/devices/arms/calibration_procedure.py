"""Calibrates an arm as LeRobot does: the middle pose becomes half a turn, and a manual sweep gives the joint ranges."""

from typing import NamedTuple

from clapboard.devices.arms.calibration_file import ArmCalibration, ServoCalibration, require_servos
from clapboard.devices.arms.models import ARM_MODELS
from clapboard.devices.servos.bus import ServoBus
from clapboard.devices.servos.protocol import TICKS_PER_TURN
from clapboard.errors import ClapboardError
from clapboard.rig.devices import ArmDevice

MAX_POSITION_TICKS = TICKS_PER_TURN - 1
HALF_TURN_TICKS = MAX_POSITION_TICKS // 2
# About nine degrees. A joint with a smaller range was touched by accident, and not swept.
MIN_RANGE_TICKS = 100
# The bit of a Feetech servo's `phase` register that makes it report positions beyond one turn.
FEETECH_MULTI_TURN_BIT = 0x10


class TickRange(NamedTuple):
    """The lowest and highest position of a joint, in ticks."""

    minimum: int
    maximum: int


def prepare_for_calibration(bus: ServoBus, arm: ArmDevice) -> None:
    """Disable the torque, and set the registers that affect reported positions. An unsupported arm will fall."""
    model, registers = ARM_MODELS[arm.model], bus.protocol.registers
    ids_by_joint = {joint: servo_id for servo_id, joint in enumerate(arm.joints, 1)}
    require_servos(bus, ids_by_joint)
    for joint, servo_id in ids_by_joint.items():
        bus.write_register(servo_id, "torque", 0)
        values = {"return_delay": 0, "mode": model.get_operating_mode(joint), "drive_mode": _get_drive_mode(arm, joint)}
        if "phase" in registers:
            values["phase"] = bus.read_register(servo_id, "phase") & ~FEETECH_MULTI_TURN_BIT
        with bus.unlock_eeprom(servo_id):
            bus.update_registers(servo_id, {name: value for name, value in values.items() if name in registers})


class RangeSweep:
    """Measures joint ranges while a person moves the arm. The pose at construction is taken as the middle pose.

    It only reads from the servos, so an aborted sweep leaves the previous calibration intact.
    """

    def __init__(self, bus: ServoBus, arm: ArmDevice) -> None:
        self._bus, self._arm = bus, arm
        self._servo_ids = list(range(1, len(arm.joints) + 1))
        self._previous_ticks = [bus.read_register(servo_id, "position") for servo_id in self._servo_ids]
        self._homing_offsets = [
            self._compute_homing_offset(servo_id, ticks)
            for servo_id, ticks in zip(self._servo_ids, self._previous_ticks, strict=True)
        ]
        # Unwrapped positions, as the servos will report them with the new homing offsets.
        self._positions = [HALF_TURN_TICKS] * len(self._servo_ids)
        self._ranges = [TickRange(HALF_TURN_TICKS, HALF_TURN_TICKS)] * len(self._servo_ids)

    def sample_positions(self) -> None:
        """Read the pose once, and extend the ranges to include it. A failed read is ignored."""
        if reading := self._bus.read_positions(self._servo_ids):
            for index, ticks in enumerate(reading.ticks):
                self._positions[index] += _wrap_to_half_turn(ticks - self._previous_ticks[index])
                position, (minimum, maximum) = self._positions[index], self._ranges[index]
                self._ranges[index] = TickRange(min(minimum, position), max(maximum, position))
            self._previous_ticks = reading.ticks

    def get_ranges(self) -> dict[str, TickRange]:
        """Return the range so far of each joint that has to be swept, which excludes the full-turn joints."""
        full_turn_joints = ARM_MODELS[self._arm.model].full_turn_joints
        ranges = zip(self._arm.joints, self._ranges, strict=True)
        return {joint: tick_range for joint, tick_range in ranges if joint not in full_turn_joints}

    def build_calibration(self) -> ArmCalibration:
        """Return the measured calibration. Raises ClapboardError if a joint moved too little or too far."""
        ranges = self.get_ranges()
        self._validate_ranges(ranges)
        calibration = {}
        for joint, servo_id, homing_offset in zip(self._arm.joints, self._servo_ids, self._homing_offsets, strict=True):
            tick_range = ranges.get(joint, TickRange(0, MAX_POSITION_TICKS))
            calibration[joint] = ServoCalibration.model_validate(
                {
                    "id": servo_id,
                    "drive_mode": _get_drive_mode(self._arm, joint),
                    "homing_offset": homing_offset,
                    "range_min": tick_range.minimum,
                    "range_max": tick_range.maximum,
                }
            )
        return calibration

    def _compute_homing_offset(self, servo_id: int, position: int) -> int:
        """Return the homing offset with which a servo that now reports `position` would report half a turn."""
        correction = self._bus.protocol.homing_sign * (HALF_TURN_TICKS - position)
        homing_offset = self._bus.read_register(servo_id, "homing_offset") + correction
        # -2048 does not fit Feetech's 11-bit magnitude.
        return max(_wrap_to_half_turn(homing_offset), -HALF_TURN_TICKS)

    def _validate_ranges(self, ranges: dict[str, TickRange]) -> None:
        """Raise if a joint moved less than MIN_RANGE_TICKS, or left the range from 0 to MAX_POSITION_TICKS."""
        widths = {joint: maximum - minimum for joint, (minimum, maximum) in ranges.items()}
        unmoved = [f"{joint} ({width} ticks)" for joint, width in widths.items() if width < MIN_RANGE_TICKS]
        if unmoved and len(unmoved) == len(ranges):
            raise ClapboardError(f"Nothing moved on {self._bus.path}. If you moved an arm, swap the arms' ports.")
        if unmoved:
            raise ClapboardError(
                f"{', '.join(unmoved)} moved less than the minimum of {MIN_RANGE_TICKS} ticks. "
                "Calibrate again, and move each joint from end to end."
            )
        out_of_range = [
            f"{joint} ({minimum} to {maximum} ticks)"
            for joint, (minimum, maximum) in ranges.items()
            if minimum < 0 or maximum > MAX_POSITION_TICKS
        ]
        if out_of_range:
            raise ClapboardError(
                f"{', '.join(out_of_range)} moved more than half a turn from the first pose, outside 0 to "
                f"{MAX_POSITION_TICKS} ticks. Calibrate again from the middle of each range."
            )


def write_calibration_to_servos(bus: ServoBus, calibration: ArmCalibration) -> None:
    """Store `calibration` in the servos' EEPROM.

    Call `prepare_for_calibration` first: a new homing offset makes a joint jump if its torque is enabled.
    """
    for joint, servo in calibration.items():
        _require_storable(bus, joint, servo)
        values = servo.get_register_values(bus)
        with bus.unlock_eeprom(servo.id):
            # In this order, range_min is never above range_max between two writes.
            bus.update_registers(servo.id, {"range_min": 0})
            bus.update_registers(servo.id, {"range_max": values.pop("range_max"), **values})


def _require_storable(bus: ServoBus, joint: str, servo: ServoCalibration) -> None:
    """Raise ClapboardError if a value of `servo` is outside the range of its register."""
    if not bus.protocol.is_multi_turn and abs(servo.homing_offset) > HALF_TURN_TICKS:
        cause = f"homing_offset {servo.homing_offset} is outside -{HALF_TURN_TICKS} to {HALF_TURN_TICKS}"
    elif servo.range_min < 0 or servo.range_max > MAX_POSITION_TICKS:
        cause = f"the range {servo.range_min} to {servo.range_max} is outside 0 to {MAX_POSITION_TICKS}"
    else:
        return
    raise ClapboardError(f"The calibration of {joint} does not fit its servo: {cause}. Calibrate with --replace.")


def _get_drive_mode(arm: ArmDevice, joint: str) -> int:
    return int(arm.role == "leader" and joint in ARM_MODELS[arm.model].leader_reversed_joints)


def _wrap_to_half_turn(ticks: int) -> int:
    """Return the equivalent of `ticks` in the range -2048 to 2047."""
    return (ticks + TICKS_PER_TURN // 2) % TICKS_PER_TURN - TICKS_PER_TURN // 2
