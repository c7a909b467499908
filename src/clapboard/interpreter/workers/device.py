"""Drives one of LeRobot's robots, teleoperators or cameras, including those of third-party plug-ins."""

import dataclasses
import gc
import pkgutil
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import draccus
import numpy as np
from lerobot import cameras, robots, teleoperators
from lerobot.motors.motors_bus import SerialMotorsBus
from lerobot.utils.feature_utils import hw_to_dataset_features
from lerobot.utils.import_utils import register_third_party_plugins

from .server import WorkerError, format_exception

# By role: the package of LeRobot's own devices, their base configuration, and a device's factory.
DEVICE_KINDS: dict[str, tuple[Any, Any, Any]] = {
    "follower": (robots, robots.RobotConfig, robots.make_robot_from_config),
    "leader": (teleoperators, teleoperators.TeleoperatorConfig, teleoperators.make_teleoperator_from_config),
    "camera": (cameras, cameras.CameraConfig, lambda config: cameras.make_cameras_from_configs({"": config})[""]),
}
# A camera is polled with short calls, so that the midpoint of a call is close to the arrival of its frame.
CAMERA_POLL_TIMEOUT_MS = 10
RELEASE_TORQUE_SETTING = "disable_torque_on_disconnect"


class DeviceService:
    """One device at a time. Call `create`, then `connect`, and finally `disconnect`."""

    def __init__(self) -> None:
        self._device: Any = None
        self._role = ""
        self._state_names: list[str] = []
        self._is_depth_by_camera: dict[str, bool] = {}
        self._previous_images: dict[str, Any] = {}

    def create(self, role: str, settings: dict[str, Any]) -> dict[str, Any]:
        """Create the device that `settings` configures, without connecting to it, and return its description."""
        config = self._config = _parse_config(role, settings)
        sections = list(_iter_config_sections(config, settings))
        for section, section_settings in sections:
            if hasattr(section, RELEASE_TORQUE_SETTING) and RELEASE_TORQUE_SETTING not in section_settings:
                # LeRobot's default drops the arm at the end of a session.
                setattr(section, RELEASE_TORQUE_SETTING, False)
        device = self._device = DEVICE_KINDS[role][2](config)
        self._role, self._previous_images = role, {}
        if role == "camera":
            self._state_names = []
            streams = {"": getattr(device, "use_rgb", True), "depth": getattr(device, "use_depth", False)}
            self._is_depth_by_camera = {name: name == "depth" for name, is_used in streams.items() if is_used}
        else:
            features = device.observation_features if role == "follower" else device.action_features
            self._state_names = _list_value_names(features)
            shapes = {key: shape for key, shape in features.items() if isinstance(shape, tuple) and len(shape) == 3}
            self._is_depth_by_camera = {key: shape[2] == 1 for key, shape in shapes.items()}
        is_robot = role == "follower"
        return {
            "robot_type": device.robot_type if is_robot else None,
            "state_names": self._state_names,
            "action_names": _list_value_names(device.action_features) if is_robot else [],
            "is_depth_by_camera": self._is_depth_by_camera,
            "has_degree_scale": _has_degree_scale(device, [section for section, _ in sections]),
            "supports_hold": bool(getattr(device, "supports_command_hold", False)),
        }

    def connect(self) -> None:
        """Connect to the device. It must be calibrated already, since calibration prompts the user."""
        try:
            if self._role == "camera":
                self._device.connect()
                return
            self._device.connect(calibrate=False)
            is_calibrated = self._device.is_calibrated
        except EOFError:
            raise WorkerError(
                "It asks for input when it connects.", "Run it once with LeRobot's own commands, and answer there."
            ) from None
        if not is_calibrated:
            raise WorkerError(
                f"It has no calibration with the id {self._config.id}, or its motors have another one.",
                "Set 'id' in its 'config' to that of its calibration, or run lerobot-calibrate with the same settings.",
            )

    def read(self) -> dict[str, Any]:
        """Return the state's values, the images that have changed, and the wall-clock midpoint of the call."""
        start_ns = time.time_ns()
        if self._role == "camera":
            reading = self._read_camera()
        else:
            reading = self._device.get_observation() if self._role == "follower" else self._device.get_action()
        end_ns = time.time_ns()
        if missing_names := [name for name in self._state_names if reading.get(name) is None]:
            raise WorkerError(f"It declares {', '.join(missing_names)}, but returned no value for that.")
        # A robot returns its cameras' latest frames, however often it is read.
        images = {
            key: np.array(reading[key])
            for key in self._is_depth_by_camera
            if reading.get(key) is not None and not np.array_equal(reading[key], self._previous_images.get(key, ()))
        }
        self._previous_images |= images
        values = [float(reading[name]) for name in self._state_names]
        return {
            "stamp_ns": (start_ns + end_ns) // 2,
            "duration_ns": end_ns - start_ns,
            "values": values,
            "images": images,
        }

    def send_action(self, action: dict[str, float]) -> None:
        """Command the robot."""
        self._device.send_action(action)

    def hold(self) -> None:
        """Stop a robot whose description has `supports_hold`."""
        self._device.hold()

    def disconnect(self) -> None:
        """Release the device, even if it failed while connecting, so that it can be opened again."""
        for part in (self._device, *getattr(self._device, "cameras", {}).values()):
            # `disconnect` raises unless every part of the device is connected.
            with suppress(Exception):
                part.disconnect()
        self._device = part = None
        gc.collect()

    def _read_camera(self) -> dict[str, Any]:
        reading = {}
        with suppress(TimeoutError):
            if "" in self._is_depth_by_camera:
                reading[""] = self._device.async_read(timeout_ms=CAMERA_POLL_TIMEOUT_MS)
            if "depth" in self._is_depth_by_camera:
                reading["depth"] = self._device.read_latest_depth()
        return reading


def _parse_config(role: str, settings: dict[str, Any]) -> Any:
    """Return `settings` as LeRobot's configuration object, parsed as its command line options are."""
    package, config_class, _ = DEVICE_KINDS[role]
    # A device's type is registered when its package is imported. Any robot can have cameras.
    for parent in {package, cameras}:
        for module in pkgutil.iter_modules(parent.__path__, f"{parent.__name__}."):
            with suppress(ImportError):
                import_module(module.name)
    if settings["type"] not in (known_types := config_class.get_known_choices()):
        raise WorkerError(
            f"LeRobot has no {role} of type '{settings['type']}'.",
            f"Install its plug-in beside LeRobot, or use one of: {', '.join(sorted(known_types))}.",
        )
    try:
        return draccus.decode(config_class, dict(settings))
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise WorkerError(f"LeRobot rejects its 'config': {format_exception(cause)}", "Correct the rig.") from None


def _iter_config_sections(config: Any, settings: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield `config` and those nested in it, such as each arm's, with the `settings` that they were parsed from."""
    yield config, settings
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(section := getattr(config, field.name, None)):
            yield from _iter_config_sections(section, settings.get(field.name) or {})


def _has_degree_scale(device: Any, sections: list[Any]) -> bool:
    """Return whether `device`, with the configuration `sections`, has positions in degrees or of about that size."""
    settings = [section.use_degrees for section in sections if hasattr(section, "use_degrees")]
    # Without degrees, a servo bus uses -100 to 100, and other robots use radians.
    return bool(settings) and (all(settings) or isinstance(getattr(device, "bus", None), SerialMotorsBus))


def _list_value_names(features: dict[str, Any]) -> list[str]:
    """Return the names of the numbers in `features`, in the order of lerobot-record's columns."""
    # Gamepads and keyboards describe their action as one array.
    if {"dtype", "shape"} <= features.keys():
        names = features.get("names") or ()
        return list(names.get("motors", names) if isinstance(names, dict) else names)
    numbers = {key: kind for key, kind in features.items() if not isinstance(kind, tuple)}
    return list(hw_to_dataset_features(numbers, "action").get("action", {}).get("names", ()))


def _reset_goals_before_torque() -> None:
    """Make LeRobot's servo bus set each goal to the present position before it enables the torque.

    A robot's `connect` would otherwise drive its joints, at full speed, to the goals of a previous session.
    """
    enable_torque = SerialMotorsBus.enable_torque

    def enable_torque_at_present_position(bus: Any, motors: Any = None, num_retry: int = 0) -> None:
        for motor in bus._get_motors_list(motors):
            position = bus.read("Present_Position", motor, normalize=False, num_retry=num_retry)
            bus.write("Goal_Position", motor, position, normalize=False, num_retry=num_retry)
        enable_torque(bus, motors, num_retry)

    SerialMotorsBus.enable_torque = enable_torque_at_present_position


def create_service() -> DeviceService:
    """Return the object whose methods the parent calls."""
    register_third_party_plugins()
    _reset_goals_before_torque()
    return DeviceService()
