"""Reads, writes and verifies arm calibrations. The format and location are LeRobot's, so the tools share the files."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, RootModel, model_validator

from clapboard.common.files.operations import write_atomically
from clapboard.common.files.output_guard import FileKind
from clapboard.common.files.user_files import parse_yaml, read_text, validate_document
from clapboard.devices.arms.models import ARM_MODELS
from clapboard.devices.driver import resolve_device_path
from clapboard.devices.servos.bus import ServoBus
from clapboard.errors import ClapboardError
from clapboard.rig.base_model import ConfigSection
from clapboard.rig.devices import ArmDevice

Ticks = Annotated[int, Field(ge=-32_767, le=32_767)]
# Servos that did not respond at first get this many more attempts before they are reported as missing.
MISSING_SERVO_ATTEMPT_COUNT = 5
ARM_CALIBRATION_FILE = FileKind(rb'"homing_offset"', "an arm's calibration file")


class ServoCalibration(ConfigSection):
    """The calibration of one joint's servo."""

    id: Annotated[int, Field(ge=0, le=252, description="The servo's id on the bus.")]
    drive_mode: Annotated[Literal[0, 1], Field(description="1 if the joint's direction is reversed.")]
    homing_offset: Annotated[
        int, Field(ge=-1_044_479, le=1_044_479, description="The ticks that move the middle pose to half a turn.")
    ]
    range_min: Annotated[Ticks, Field(description="The lowest position, in ticks, with the homing offset applied.")]
    range_max: Annotated[Ticks, Field(description="The highest position, in ticks, with the homing offset applied.")]

    @model_validator(mode="after")
    def _validate_range(self) -> "ServoCalibration":
        if self.range_min >= self.range_max:
            raise ValueError(
                f"range_min is not below range_max ({self.range_min} and {self.range_max}). Calibrate the arm again"
            )
        return self

    @property
    def range_center(self) -> float:
        """The middle of the joint's range, in ticks."""
        return (self.range_min + self.range_max) / 2

    def get_register_values(self, bus: ServoBus) -> dict[str, int]:
        """Return the fields that a servo on `bus` stores in its own registers, by register name."""
        return {name: value for name, value in self.model_dump().items() if name in bus.protocol.registers}


# By joint name, in the order of the arm's joints.
ArmCalibration = dict[str, ServoCalibration]


def find_calibration_path(name: str, arm: ArmDevice, rig_directory: Path) -> Path:
    """Return the path of the calibration file of the device `name`. The file need not exist."""
    if arm.calibration:
        return resolve_device_path(arm.calibration, rig_directory)
    directory = _get_lerobot_calibration_directory() / ("robots" if arm.role == "follower" else "teleoperators")
    # Older LeRobot releases have separate directories for the SO-100 and the SO-101.
    model_names = (ARM_MODELS[arm.model].family, arm.model)
    paths = [directory / f"{model_name}_{arm.role}" / f"{arm.id or name}.json" for model_name in model_names]
    return next((path for path in paths if path.is_file()), paths[0])


def _get_lerobot_calibration_directory() -> Path:
    hub_home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    lerobot_home = os.environ.get("HF_LEROBOT_HOME") or f"{hub_home}/lerobot"
    return Path(os.environ.get("HF_LEROBOT_CALIBRATION") or f"{lerobot_home}/calibration").expanduser()


def load_arm_calibration(path: Path, arm: ArmDevice) -> ArmCalibration:
    """Read the calibration of `arm` from `path`. Raises ClapboardError if it is missing, invalid or another arm's."""
    if not path.exists():
        existing_ids = ", ".join(sorted(sibling.stem for sibling in path.parent.glob("*.json")))
        hint = f" To use an existing one, set the arm's 'id' to one of: {existing_ids}." if existing_ids else ""
        raise ClapboardError(f"Not calibrated: {path} does not exist. Run `clapboard calibrate arm`.{hint}")
    # The YAML parser gives errors their line numbers, but rejects the tab indentation that JSON allows.
    document = parse_yaml(read_text(path).expandtabs(2), str(path))
    if not isinstance(document.data, dict):
        raise ClapboardError(f"{path} is not an arm's calibration. Run `clapboard calibrate arm --replace`.")
    servos = validate_document(RootModel[ArmCalibration], document, str(path)).root
    if set(servos) != set(arm.joints):
        raise ClapboardError(
            f"{path} calibrates {', '.join(servos) or 'nothing'}, but the arm's joints are {', '.join(arm.joints)}. "
            "Correct 'joints' in the rig file, or run `clapboard calibrate arm --replace`."
        )
    if len({servo.id for servo in servos.values()}) < len(servos):
        raise ClapboardError(f"{path} gives two joints the same id. Run `clapboard calibrate arm --replace`.")
    return {joint: servos[joint] for joint in arm.joints}


def save_arm_calibration(path: Path, calibration: ArmCalibration) -> None:
    """Write `calibration` to `path` atomically, as LeRobot's JSON."""
    write_atomically(path, json.dumps({joint: servo.model_dump() for joint, servo in calibration.items()}, indent=4))


def require_servos(bus: ServoBus, ids_by_joint: dict[str, int]) -> None:
    """Raise ClapboardError unless the servo of every joint responds."""
    responding_ids = bus.find_responding_ids(ids_by_joint.values())
    if not responding_ids:
        raise ClapboardError(
            f"No servo responds on {bus.path}. Switch the arm's power on, and check its 'port', 'model' and 'baud'."
        )
    retry_ids = [servo_id for servo_id in ids_by_joint.values() if servo_id not in responding_ids]
    responding_ids += bus.find_responding_ids(retry_ids, MISSING_SERVO_ATTEMPT_COUNT)
    missing = [f"{joint} (id {servo_id})" for joint, servo_id in ids_by_joint.items() if servo_id not in responding_ids]
    if missing:
        raise ClapboardError(f"No reply on {bus.path} from {', '.join(missing)}. Check the cables and the servo ids.")


def require_matching_calibration(bus: ServoBus, calibration: ArmCalibration, path: Path) -> None:
    """Raise ClapboardError unless the servos on `bus` store `calibration`, which is from `path`. It only reads."""
    require_servos(bus, {joint: servo.id for joint, servo in calibration.items()})
    for joint, servo in calibration.items():
        for register, expected in servo.get_register_values(bus).items():
            if (actual := bus.read_register(servo.id, register)) != expected:
                raise ClapboardError(
                    f"The arm on {bus.path} is not the one in {path}: its {joint} has {register} {actual}, not "
                    f"{expected}. Most likely two arms have swapped ports: name them by /dev/serial/by-id in the rig "
                    "file. If it is the right arm, run `clapboard calibrate arm` with --restore or --replace."
                )
