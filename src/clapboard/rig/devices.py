"""The `devices` section of a rig file: the hardware that Clapboard drives itself. `type` selects a device's node."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PositiveFloat,
    StringConstraints,
    model_validator,
)

from clapboard.common.files.user_files import build_validation_error
from clapboard.common.names import normalize_topic
from clapboard.errors import format_choices
from clapboard.rig.base_model import ConfigSection, TopicName
from clapboard.rig.features import ImageSide
from clapboard.rig.key_codes import parse_key_code
from clapboard.rig.policy import ActionLimit
from clapboard.rig.sim import SimDevice

ROS_NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_]*"
DEVICE_TYPES = ("camera", "arm", "pedal", "lerobot", "sim")
DEFAULT_ARM_JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
MODEM_LINES = ("cts", "dsr", "cd", "ri")


def _validate_device_path(path: str) -> str:
    if path.strip().isdigit():
        raise ValueError(f"give a path such as /dev/video{path.strip()}, not a number")
    if not path.strip() or "\0" in path:
        raise ValueError(f"{path!r} is not a path. Give one such as /dev/ttyACM0")
    return path.strip()


def _validate_ros_topic(name: str) -> str:
    if not re.fullmatch(f"/?{ROS_NAME_PATTERN}(/{ROS_NAME_PATTERN})*", name):
        raise ValueError(f"ROS does not allow the topic '{name}'. Use letters, digits and _, with / between the words")
    return name


# A path can start with ~. A relative path is relative to the rig file.
DevicePath = Annotated[str, AfterValidator(_validate_device_path)]
DeviceTopic = Annotated[TopicName, AfterValidator(_validate_ros_topic)]
Baud = Annotated[int, Field(ge=300, le=12_000_000)]
PedalAction = Literal["start_stop", "start", "stop", "fail", "discard", "step", "handover"]


class CameraDevice(ConfigSection):
    """A V4L2 camera, or a video file. A camera control that is omitted keeps its current setting."""

    type: Literal["camera"] = Field(description="Selects the camera node.")
    path: DevicePath = Field(
        description="A V4L2 device, or a video file that plays in a loop at `fps` and at its own size. A relative "
        "path is relative to the rig file. Paths in `/dev/v4l/by-id` and `/dev/v4l/by-path` are stable across boots."
    )
    topic: DeviceTopic = Field(description="The topic that images are published on.")
    format: Literal["mjpeg", "uncompressed"] = Field(
        default="mjpeg",
        description="`mjpeg` publishes the camera's JPEG bytes as `CompressedImage`. `uncompressed` publishes a "
        "`bgr8` `Image`.",
    )
    width: ImageSide = Field(default=640, description="The image width, in pixels. An unsupported size is an error.")
    height: ImageSide = Field(default=480, description="The image height, in pixels. An unsupported size is an error.")
    fps: int = Field(default=30, ge=1, le=1000, description="The frame rate, in frames per second.")
    exposure_ms: Annotated[float, Field(ge=0.1, le=1000)] | None = Field(
        default=None,
        description="A fixed exposure time, in milliseconds. Set it below the frame period, since automatic exposure "
        "halves the frame rate of many cameras in dim light.",
    )
    white_balance_k: Annotated[int, Field(ge=1000, le=20_000)] | None = Field(
        default=None, description="A fixed white balance, in kelvins. It turns automatic white balance off."
    )
    gain: Annotated[int, Field(ge=0, le=65_535)] | None = Field(
        default=None, description="A fixed sensor gain, in the camera's own units."
    )
    focus: Annotated[int, Field(ge=0, le=65_535)] | None = Field(
        default=None, description="A fixed focus position, in the camera's own units. It turns autofocus off."
    )


class ArmDevice(ConfigSection):
    """A leader or follower arm on one servo bus."""

    type: Literal["arm"] = Field(description="Selects the arm node.")
    model: Literal["so101", "so100", "koch", "gello"] = Field(
        description="The arm's model. `so101` and `so100` use Feetech STS servos. `koch` and `gello` use Dynamixel "
        "protocol 2.0. A `gello` can only be a leader."
    )
    role: Literal["leader", "follower"] = Field(
        description="A `leader` is moved by hand. A `follower` executes `commands` while it is armed."
    )
    port: DevicePath = Field(description="The serial port. Paths in `/dev/serial/by-id` are stable across boots.")
    topic: DeviceTopic = Field(description="The topic that the joint positions are published on, as `JointState`.")
    commands: DeviceTopic | None = Field(
        default=None,
        description="The `JointState` topic that a follower executes, which is usually its leader's `topic`. Joints "
        "are matched by name. It is required for a follower, and not allowed for a leader.",
    )
    id: Annotated[str, StringConstraints(pattern=r"^[^/\x00]+$")] | None = Field(
        default=None,
        description="The name of the arm's LeRobot calibration file, as in `--robot.id`. It defaults to the device's "
        "key.",
    )
    calibration: DevicePath | None = Field(
        default=None, description="The path of the arm's calibration file, if it is not in LeRobot's directory."
    )
    baud: Baud | None = Field(
        default=None,
        description="The speed of the bus, in baud. It defaults to 1,000,000, or to 57,600 for a `gello`.",
    )
    rate_hz: float = Field(
        default=100,
        ge=10,
        le=500,
        description="The rate at which the joints are read, in Hz. A slower bus is read as fast as it allows.",
    )
    joints: tuple[str, ...] = Field(
        default=DEFAULT_ARM_JOINTS,
        min_length=1,
        max_length=32,
        description="The joint names, in the order of the servo ids, which start at 1.",
    )
    inverted: tuple[str, ...] = Field(default=(), description="The joints whose direction is reversed.")
    offsets_deg: dict[str, float] = Field(
        default_factory=dict,
        description="The angle to add to each named joint, in degrees, to match another robot's zero position. It is "
        "not allowed for the gripper or a `koch`, whose joints are not measured as angles.",
    )
    max_speed_deg_s: float = Field(
        default=360, gt=0, le=2000, description="A follower's largest joint speed, in degrees per second."
    )
    ramp_speed_deg_s: float = Field(
        default=30,
        gt=0,
        le=2000,
        description="A follower's joint speed from arming until the joint reaches its command, in degrees per second.",
    )
    stale_s: float = Field(
        default=0.25,
        ge=0.02,
        le=10,
        description="The time without a command after which a follower holds still until it is armed again, in "
        "seconds. An arm whose servos do not reply for this long is reported as an error.",
    )

    @model_validator(mode="after")
    def _validate_role(self) -> "ArmDevice":
        """Require `commands` for a follower only, on another topic than its own, and reject a GELLO follower."""
        if self.role == "follower" and self.model == "gello":
            raise ValueError("a GELLO can only lead. Write 'role: leader'")
        if self.role == "follower" and not self.commands:
            raise ValueError("a follower needs 'commands', the topic that it follows. Give its leader's topic")
        if self.role == "leader" and self.commands:
            raise ValueError("a leader takes no commands. Remove 'commands', or write 'role: follower'")
        if self.commands and normalize_topic(self.commands) == normalize_topic(self.topic):
            raise ValueError("'commands' is the arm's own 'topic'. Give its leader's topic")
        return self

    @model_validator(mode="after")
    def _validate_joints(self) -> "ArmDevice":
        """Require distinct `joints`, known names in `inverted` and `offsets_deg`, and offsets only for angles."""
        if len(set(self.joints)) < len(self.joints):
            raise ValueError("'joints' lists a name twice. Give each servo a different name")
        for name in (*self.inverted, *self.offsets_deg):
            if name not in self.joints:
                raise ValueError(f"'{name}' is not a joint of this arm. {format_choices(name, self.joints, 'joints')}")
        for name in self.offsets_deg:
            if name == "gripper" or self.model == "koch":
                raise ValueError(f"'{name}' is not measured as an angle. Remove it from 'offsets_deg'")
        return self


class LeRobotDevice(ConfigSection):
    """A robot, teleoperator or camera of LeRobot or of one of its plug-ins. Values keep LeRobot's names and units."""

    type: Literal["lerobot"] = Field(description="Selects the node that runs a device in LeRobot's interpreter.")
    role: Literal["follower", "leader", "camera"] = Field(
        description="A `follower` is one of LeRobot's robots, and a `leader` one of its teleoperators."
    )
    config: dict[str, JsonValue] = Field(
        description="The device's settings in LeRobot, which are its `--robot.*` or `--teleop.*` options, or one "
        "entry of `--robot.cameras`. `type` is required."
    )
    topic: DeviceTopic = Field(
        default="",
        description="The topic that values are published on, as `JointState`, or a camera's images. It defaults to "
        "`NAME/joint_states`, or for a camera to `NAME/image_raw/compressed`, where NAME is the device's key.",
    )
    commands: DeviceTopic | None = Field(
        default=None,
        description="The `JointState` topic that a follower executes, with the names of its action. It defaults to "
        "the topic of the rig's only `lerobot` leader, or without one to `NAME/commands`.",
    )
    format: Literal["mjpeg", "uncompressed"] = Field(
        default="mjpeg",
        description="`mjpeg` publishes color images as JPEG. `uncompressed` publishes an `rgb8` `Image`, on a topic "
        "without `/compressed`. Depth is never compressed.",
    )
    rate_hz: float = Field(
        default=100,
        ge=1,
        le=500,
        description="The rate at which the device is read and commanded, in Hz. A slower device is read as fast as "
        "it allows.",
    )
    max_speed: PositiveFloat | None = Field(
        default=None,
        description="A follower's largest speed, in its own units per second. It defaults to 360 for a robot whose "
        "`use_degrees` setting gives degrees or the range -100 to 100, and is required for any other.",
    )
    ramp_speed: PositiveFloat | None = Field(
        default=None,
        description="A follower's speed from arming until a joint reaches its command, in its own units per second. "
        "It defaults to one twelfth of `max_speed`.",
    )
    limits: dict[str, ActionLimit] = Field(
        default_factory=dict,
        description="The limits of single actions of a follower, keyed by name, in place of `max_speed` and "
        "`ramp_speed`. An entry is required for a velocity, and for a position that is measured under another name.",
    )
    stale_s: float = Field(
        default=0.25,
        ge=0.02,
        le=10,
        description="The time without a command after which a follower holds still until it is armed again, in "
        "seconds. A device whose calls fail for this long is disconnected.",
    )
    connect_on_start: bool = Field(
        default=False,
        description="If true, a follower is connected when its node starts, and not only when it is first armed. Set "
        "it only if connecting does not move the robot.",
    )

    @model_validator(mode="after")
    def _validate_settings(self) -> "LeRobotDevice":
        """Require a `type` in `config`, and reject a follower's settings for another role."""
        if not isinstance(self.config.get("type"), str):
            raise ValueError("'config' needs 'type', LeRobot's name for the device, such as so101_follower")
        for key in ("commands", "max_speed", "ramp_speed", "limits", "connect_on_start"):
            if self.role != "follower" and getattr(self, key):
                raise ValueError(f"'{key}' is for a follower. Remove it, or write 'role: follower'")
        return self

    def get_image_topic(self, device_name: str, camera_name: str = "", is_depth: bool = False) -> str:
        """Return the topic of a robot's camera `camera_name`, or with an empty name that of a camera device."""
        if self.topic and not camera_name:
            return self.topic
        # ROS allows fewer characters in a name than LeRobot does.
        prefix = f"{device_name}/{re.sub('[^A-Za-z0-9_]|^(?=[0-9])', '_', camera_name)}".rstrip("/")
        return f"{prefix}/image_raw" if is_depth or self.format == "uncompressed" else f"{prefix}/image_raw/compressed"


class PedalDevice(ConfigSection):
    """Foot pedals or other buttons that publish marks."""

    type: Literal["pedal"] = Field(description="Selects the pedal node.")
    kind: Literal["keyboard", "modem_line", "bytes", "joy"] = Field(
        default="keyboard",
        description="`keyboard` is a USB pedal that sends key presses. `modem_line` is a switch between two lines of "
        "a serial port. `bytes` is a microcontroller that sends characters over a serial port. `joy` is a "
        "`sensor_msgs/Joy` topic.",
    )
    path: DevicePath | None = Field(
        default=None,
        description="The input device or serial port. It is required for `modem_line` and `bytes`. PCsensor and VEC "
        "pedals are found by USB id without it. Never give your real keyboard: the device is grabbed exclusively, "
        "which also blocks Ctrl-C.",
    )
    topic: DeviceTopic = Field(default="joy", description="The topic that a `joy` pedal subscribes to.")
    baud: Baud = Field(default=9600, description="The speed of a `bytes` pedal's serial port, in baud.")
    buttons: dict[str, PedalAction] = Field(
        default_factory=dict,
        description="The action of each button. A button is a key name or code for `keyboard` (such as `a`, `f13` or "
        "`btn_0`), one of `cts`, `dsr`, `cd` and `ri` for `modem_line`, one character for `bytes`, or an index into "
        "`Joy.buttons` for `joy`. Only `keyboard` can omit it, and then every key is `start_stop`.",
    )
    releases: dict[str, str] = Field(
        default_factory=dict,
        description="The character that each button of a `bytes` pedal sends when it is released. A long press cannot "
        "be detected without it.",
    )
    hold_s: float = Field(
        default=1.0,
        ge=0.2,
        le=60,
        description="The duration of a long press, in seconds. A long press of `start_stop` discards the latest take, "
        "unless another button has the action `discard`.",
    )
    debounce_ms: float = Field(
        default=30, ge=0, le=500, description="The debounce time of serial contacts, in milliseconds."
    )
    optional: bool = Field(
        default=False, description="If true, the pedal's absence is not an error until it has been plugged in once."
    )

    @model_validator(mode="after")
    def _validate_buttons(self) -> "PedalDevice":
        """Require the `path` and `buttons` that the pedal's kind needs, with valid and distinct button names."""
        if self.kind in ("modem_line", "bytes") and not self.path:
            raise ValueError(f"a {self.kind} pedal needs 'path', its serial port")
        if self.kind != "keyboard" and not self.buttons:
            example = {"modem_line": "cts", "bytes": "a", "joy": "0"}[self.kind]
            raise ValueError(f"a {self.kind} pedal needs 'buttons', such as {{{example}: start_stop}}")
        if self.releases and (self.kind != "bytes" or not set(self.releases) <= set(self.buttons)):
            raise ValueError("'releases' is for the 'buttons' of a bytes pedal. Remove the other entries")
        if len({*self.buttons, *self.releases.values()}) < len(self.buttons) + len(self.releases):
            raise ValueError("'buttons' and 'releases' use one character twice. Give each a different character")
        for button in (*self.buttons, *self.releases.values()):
            self._validate_button_name(button)
        if self.kind == "keyboard" and len(set(map(parse_key_code, self.buttons))) < len(self.buttons):
            raise ValueError("two of 'buttons' are the same key. Remove one")
        return self

    def _validate_button_name(self, button: str) -> None:
        if self.kind == "modem_line" and button not in MODEM_LINES:
            raise ValueError(f"'{button}' is not a modem line. {format_choices(button, MODEM_LINES, 'lines')}")
        if self.kind == "bytes" and (len(button) != 1 or ord(button) > 0xFF):
            raise ValueError(f"'{button}' is not one byte. Give one character, such as a or \"\\x01\"")
        if self.kind == "joy" and not (button.isascii() and button.isdigit()):
            raise ValueError(f"'{button}' is not an index into Joy.buttons. Give a number from 0")


def _validate_device_type(entry: Any) -> Any:
    """Report a missing or unknown `type` with the valid choices, before pydantic's discriminator does."""
    if isinstance(entry, dict) and entry.get("type") not in DEVICE_TYPES:
        cause = f"there is no type '{entry['type']}'" if entry.get("type") else "'type' is missing"
        choices = format_choices(str(entry.get("type", "")), DEVICE_TYPES, "types")
        raise build_validation_error(f"{cause}. {choices}", "type")
    return entry


Device = Annotated[
    SimDevice | CameraDevice | ArmDevice | PedalDevice | LeRobotDevice,
    Field(discriminator="type"),
    BeforeValidator(_validate_device_type),
]


# A device that can be a leader or a follower. It has `role`, `topic` and `commands`.
JointDevice = ArmDevice | LeRobotDevice


def _add_default_topics(devices: dict[str, Device]) -> dict[str, Device]:
    """Return `devices` with the `topic` of each LeRobot device set, and the `commands` of each such follower."""
    lerobot_devices = {name: device for name, device in devices.items() if isinstance(device, LeRobotDevice)}
    topics = {
        name: device.get_image_topic(name) if device.role == "camera" else device.topic or f"{name}/joint_states"
        for name, device in lerobot_devices.items()
    }
    leader_topics = [topics[name] for name, device in lerobot_devices.items() if device.role == "leader"]
    follower_count = sum(device.role == "follower" for device in lerobot_devices.values())
    completed = dict(devices)
    for name, device in lerobot_devices.items():
        commands = device.commands
        if device.role == "follower" and not commands:
            if len(leader_topics) * follower_count > 1:
                raise build_validation_error(
                    f"it is unclear which leader this follows. Set 'commands' to one of {', '.join(leader_topics)}",
                    name,
                )
            commands = leader_topics[0] if leader_topics else f"{name}/commands"
        if commands and normalize_topic(commands) == normalize_topic(topics[name]):
            raise build_validation_error("'commands' is the device's own 'topic'. Give its leader's topic", name)
        completed[name] = device.model_copy(update={"topic": topics[name], "commands": commands})
    return completed


def _validate_devices(devices: dict[str, Device]) -> dict[str, Device]:
    """Require device names that are valid in ROS, and that no two devices share a /dev path or an output topic."""
    owners: dict[str, str] = {}
    for name, device in devices.items():
        if not re.fullmatch(ROS_NAME_PATTERN, name):
            raise build_validation_error(
                "this becomes part of ROS names. Use letters, digits and _, and start with a letter", name
            )
        path = getattr(device, "port", None) or getattr(device, "path", None) or ""
        if isinstance(device, LeRobotDevice):
            path = str(device.config.get("port") or device.config.get("index_or_path"))
        # Only device nodes are exclusive: several cameras can play one video file.
        resources = [path] if path.startswith("/dev/") else []
        if isinstance(device, CameraDevice | JointDevice):
            resources.append(normalize_topic(device.topic))
        for resource in resources:
            if owners.setdefault(resource, name) != name:
                raise build_validation_error(
                    f"'{owners[resource]}' already uses {resource}. Give each device its own", name
                )
    return devices


Devices = Annotated[dict[str, Device], AfterValidator(_add_default_topics), AfterValidator(_validate_devices)]
