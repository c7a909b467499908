"""The calls of a LeRobot device that lives in a worker process."""

from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from clapboard.interpreter.worker_process import WorkerProcess
from clapboard.rig.devices import LeRobotDevice

# Covers importing LeRobot and its plug-ins from a slow disk, and a `connect` that homes the robot.
SETUP_TIMEOUT_S = 120.0
# A call of the control loop that takes longer counts as hung, and the worker is killed.
CALL_TIMEOUT_S = 2.0


class DeviceDescription(NamedTuple):
    """What a device declares before it is connected."""

    # The value that lerobot-record stores. None unless the device is a robot.
    robot_type: str | None
    # The numbers that it is read for: a robot's observation, or a teleoperator's action.
    state_names: list[str]
    action_names: list[str]
    # By the names of a robot's cameras. A camera device has "" for color, and "depth".
    is_depth_by_camera: dict[str, bool]
    # Whether positions are degrees, or from -100 to 100.
    has_degree_scale: bool
    supports_hold: bool


class Reading(NamedTuple):
    """The result of one call that read the device."""

    # The midpoint of the call, on the wall clock.
    stamp_ns: int
    duration_ns: int
    # In the order of `state_names`.
    values: list[float]
    # Those that differ from the previous reading's: RGB [height, width, 3], or depth [height, width, 1].
    images: dict[str, NDArray[Any]]


class DeviceProxy:
    """Starts a worker under `python`. Methods raise ClapboardError, or WorkerLostError if the worker died or hung."""

    def __init__(self, python: Path) -> None:
        self.worker = WorkerProcess(python, ".device", "Its LeRobot process")

    def create_device(self, device: LeRobotDevice) -> DeviceDescription:
        """Create `device` in the worker, in place of any previous one. It is not connected."""
        return DeviceDescription(
            **self.worker.call("create", SETUP_TIMEOUT_S, role=device.role, settings=device.config)
        )

    def connect(self) -> None:
        """Connect the device. A robot may enable its torque, or move."""
        self.worker.call("connect", SETUP_TIMEOUT_S)

    def read(self) -> Reading:
        """Read the device once."""
        return Reading(**self.worker.call("read", CALL_TIMEOUT_S))

    def send_action(self, action: dict[str, float]) -> None:
        """Command a robot, by the names of its action."""
        self.worker.call("send_action", CALL_TIMEOUT_S, action=action)

    def hold(self) -> None:
        """Stop a robot whose description has `supports_hold`."""
        self.worker.call("hold", CALL_TIMEOUT_S)

    def disconnect(self) -> None:
        """Release the device, whether or not it is connected."""
        self.worker.call("disconnect", SETUP_TIMEOUT_S)

    def close(self) -> None:
        """Kill the worker."""
        self.worker.close()
