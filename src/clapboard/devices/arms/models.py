"""The supported arm models. Units, modes and gains are LeRobot's, so that an arm behaves the same under both tools."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from clapboard.devices.servos.dynamixel import DYNAMIXEL
from clapboard.devices.servos.feetech import FEETECH
from clapboard.devices.servos.protocol import ServoProtocol

GRIPPER_JOINT = "gripper"
# angle: radians from the middle of the calibrated range. signed_fraction: -1 to 1 across the range. fraction: 0 to 1.
JointUnit = Literal["angle", "signed_fraction", "fraction"]

# Values of the servos' `mode` register.
FEETECH_POSITION_MODE = 0
DYNAMIXEL_EXTENDED_POSITION_MODE = 4
DYNAMIXEL_CURRENT_LIMITED_POSITION_MODE = 5


@dataclass(frozen=True)
class ArmModel:
    """The bus settings, units and register values of one kind of arm."""

    # LeRobot's name for the model, without the suffix _leader or _follower.
    family: str
    protocol: ServoProtocol
    baud: int
    joint_unit: JointUnit
    joint_mode: int
    gripper_mode: int
    # Joints without end stops. Calibration gives them a full turn as their range.
    full_turn_joints: tuple[str, ...] = ()
    leader_reversed_joints: tuple[str, ...] = ()
    # A follower's register values: for every joint, and overrides by joint name.
    follower_settings: Mapping[str, int] = field(default_factory=dict)
    follower_overrides: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    def get_unit(self, joint: str) -> JointUnit:
        """Return the unit of `joint` in JointState messages."""
        return "fraction" if joint == GRIPPER_JOINT else self.joint_unit

    def get_operating_mode(self, joint: str) -> int:
        """Return the value for the `mode` register of the servo of `joint`."""
        return self.gripper_mode if joint == GRIPPER_JOINT else self.joint_mode

    def get_follower_settings(self, joint: str) -> dict[str, int]:
        """Return the gains and torque limits of a follower's `joint`, by register name."""
        return {**self.follower_settings, **self.follower_overrides.get(joint, {})}


SO_ARM = ArmModel(
    family="so",
    protocol=FEETECH,
    baud=1_000_000,
    joint_unit="angle",
    joint_mode=FEETECH_POSITION_MODE,
    gripper_mode=FEETECH_POSITION_MODE,
    full_turn_joints=("wrist_roll",),
    follower_settings={"p_gain": 16, "i_gain": 0, "d_gain": 32, "max_acceleration": 254, "acceleration": 254},
    # A gripper stalls on the object that it holds, and would burn out at full torque. The servo copies max_torque to
    # torque_limit only at power-on, so both are set.
    follower_overrides={
        GRIPPER_JOINT: {"max_torque": 500, "torque_limit": 500, "protection_current": 250, "overload_torque": 25}
    },
)
KOCH_ARM = ArmModel(
    family="koch",
    protocol=DYNAMIXEL,
    baud=1_000_000,
    joint_unit="signed_fraction",
    joint_mode=DYNAMIXEL_EXTENDED_POSITION_MODE,
    gripper_mode=DYNAMIXEL_CURRENT_LIMITED_POSITION_MODE,
    full_turn_joints=("shoulder_pan", "wrist_roll"),
    leader_reversed_joints=("elbow_flex",),
    follower_overrides={"elbow_flex": {"p_gain": 1500, "i_gain": 0, "d_gain": 600}},
)
GELLO_ARM = ArmModel(
    family="gello",
    protocol=DYNAMIXEL,
    baud=57_600,
    joint_unit="angle",
    joint_mode=DYNAMIXEL_EXTENDED_POSITION_MODE,
    gripper_mode=DYNAMIXEL_EXTENDED_POSITION_MODE,
)
# By the value of `model` in the rig file.
ARM_MODELS = {"so100": SO_ARM, "so101": SO_ARM, "koch": KOCH_ARM, "gello": GELLO_ARM}
