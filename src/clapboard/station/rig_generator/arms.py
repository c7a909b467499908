"""Detects connected servo arms, and whether each is a leader or a follower. It never writes to a servo's registers."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from clapboard.devices.arms.calibration_file import (
    find_calibration_path,
    load_arm_calibration,
    require_matching_calibration,
)
from clapboard.devices.arms.driver import open_servo_bus
from clapboard.devices.discovery import DeviceInfo, find_servos
from clapboard.errors import ClapboardError
from clapboard.rig.devices import DEFAULT_ARM_JOINTS, ArmDevice

# The USB ids of CH343, CH340 and U2D2. No other port is probed, since a packet could affect an unknown machine.
SERVO_ADAPTER_IDS = ("1a86:55d3", "1a86:7523", "0403:6014")
GELLO_BAUD = 57_600
ArmRole = Literal["leader", "follower"]
ARM_ROLES: tuple[ArmRole, ...] = ("follower", "leader")


@dataclass(frozen=True)
class DetectedArm:
    """An arm whose servos respond on `port`."""

    port: Path
    model: Literal["so101", "koch", "gello"]
    joints: tuple[str, ...]
    role: ArmRole | None = None
    # The name of the calibration file that matches its servos. Without one, the role is a guess.
    calibration_id: str | None = None


def detect_arms(ports: list[DeviceInfo], warnings: list[str]) -> list[DetectedArm]:
    """Return the arms on `ports`, each with a role. For every port without one, the reason is added to `warnings`."""
    arms = []
    for port in ports:
        try:
            arms.append(_identify_by_calibration(_probe_port(port)))
        except (ClapboardError, OSError) as error:
            warnings.append(f"{port.path} ({port.name}) is not used. {error}")
    # Arms of unknown role become followers until half of their model's arms are, and then leaders.
    for index, arm in enumerate(arms):
        if arm.role is None:
            roles = [other.role for other in arms if other.model == arm.model]
            needs_follower = roles.count("follower") < len(roles) // 2
            arms[index] = replace(arm, role="follower" if needs_follower else "leader")
    return arms


def _probe_port(port: DeviceInfo) -> DetectedArm:
    """Return the arm on `port`, recognized by its servos' protocol, baud rate and ids. Raises if there is none."""
    if port.usb_id not in SERVO_ADAPTER_IDS:
        raise ClapboardError("It is not a known servo adapter, so it was not probed.")
    if (servos := find_servos(port.path)) is None:
        raise ClapboardError("No servo responds.", "Switch the arm's power on.")
    servo_count = len(servos.ids)
    if servos.baud == GELLO_BAUD and servos.ids == tuple(range(1, servo_count + 1)):
        joints = (*(f"joint_{servo_id}" for servo_id in range(1, servo_count)), "gripper")
        return DetectedArm(port.path, "gello", joints, "leader")
    if servos.ids != tuple(range(1, len(DEFAULT_ARM_JOINTS) + 1)):
        raise ClapboardError(
            f"Servos {', '.join(map(str, servos.ids))} respond, not 1 to {len(DEFAULT_ARM_JOINTS)}.",
            "Check the cables and the ids.",
        )
    return DetectedArm(port.path, "so101" if servos.protocol == "feetech" else "koch", DEFAULT_ARM_JOINTS)


def _identify_by_calibration(arm: DetectedArm) -> DetectedArm:
    """Return `arm` with the role and id of a calibration file that matches its servos, if all matches agree on it."""
    matches = []
    for role in (arm.role,) if arm.role else ARM_ROLES:
        # The topics are placeholders that validation requires. Nothing is published.
        device = ArmDevice(
            type="arm",
            model=arm.model,
            role=role,
            port=str(arm.port),
            topic="arm",
            commands="commands" if role == "follower" else None,
            joints=arm.joints,
        )
        calibration_directory = find_calibration_path("arm", device, Path()).parent
        for path in sorted(calibration_directory.glob("*.json")):
            with suppress(ClapboardError), open_servo_bus(device, Path()) as bus:
                require_matching_calibration(bus, load_arm_calibration(path, device), path)
                matches.append(replace(arm, role=role, calibration_id=path.stem))
    return matches[0] if len({match.role for match in matches}) == 1 else arm
