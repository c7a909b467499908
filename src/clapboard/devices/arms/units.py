"""Converts between encoder ticks and the joint positions in JointState messages."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from clapboard.devices.arms.calibration_file import ArmCalibration, ServoCalibration
from clapboard.devices.arms.models import ARM_MODELS
from clapboard.devices.servos.protocol import TICKS_PER_TURN
from clapboard.rig.devices import ArmDevice

# LeRobot maps a turn to 4095 ticks rather than 4096, and datasets have to agree with it.
TICKS_PER_DEGREE = (TICKS_PER_TURN - 1) / 360


class _JointScale(NamedTuple):
    """position = clamp((ticks - zero_ticks) * units_per_tick, minimum, maximum)"""

    zero_ticks: float
    units_per_tick: float
    minimum: float = -math.inf
    maximum: float = math.inf


class JointUnitConverter:
    """Converts the poses of one calibrated arm. Values are in the order of the arm's joints."""

    def __init__(self, arm: ArmDevice, calibration: ArmCalibration) -> None:
        self._scales = [_compute_joint_scale(arm, joint, servo) for joint, servo in calibration.items()]

    def convert_from_ticks(self, ticks: Sequence[int]) -> list[float]:
        """Return the pose in the model's joint units. Fractions are clamped to their range."""
        return [
            min(max((tick - zero_ticks) * units_per_tick, minimum), maximum)
            for tick, (zero_ticks, units_per_tick, minimum, maximum) in zip(ticks, self._scales, strict=True)
        ]

    def convert_to_ticks(self, pose: Sequence[float]) -> list[float]:
        """Return `pose` in ticks, neither rounded nor clamped, so that the motion guard gets the commanded values."""
        pairs = zip(pose, self._scales, strict=True)
        return [scale.zero_ticks + position / scale.units_per_tick for position, scale in pairs]


def _compute_joint_scale(arm: ArmDevice, joint: str, servo: ServoCalibration) -> _JointScale:
    """Return the linear map from the ticks of `servo` to the unit of `joint`: radians, or a fraction of its range."""
    model = ARM_MODELS[arm.model]
    sign = -1 if joint in arm.inverted else 1
    if model.get_unit(joint) == "angle":
        zero_ticks = servo.range_center - sign * arm.offsets_deg.get(joint, 0) * TICKS_PER_DEGREE
        return _JointScale(zero_ticks, sign * math.radians(1 / TICKS_PER_DEGREE))
    # A servo that has a drive_mode register has already applied it to the position that it reports.
    if servo.drive_mode and "drive_mode" not in model.protocol.registers:
        sign = -sign
    range_ticks = servo.range_max - servo.range_min
    if model.get_unit(joint) == "signed_fraction":
        return _JointScale(servo.range_center, sign * 2 / range_ticks, -1.0, 1.0)
    return _JointScale(servo.range_min if sign > 0 else servo.range_max, sign / range_ticks, 0.0, 1.0)
