"""The driver of one LeRobot device: it publishes readings at a fixed rate, and a robot also executes commands."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from clapboard.common.arrays import NS_PER_MS
from clapboard.devices.arming import ArmingQueue, get_guard_status
from clapboard.devices.driver import DEFAULT_DATA_TIMEOUT_S, DeviceDriver
from clapboard.devices.health import HealthLevel
from clapboard.devices.joint_commands import CommandReader
from clapboard.devices.lerobot.follower import LeRobotFollower
from clapboard.devices.lerobot.proxy import SETUP_TIMEOUT_S, DeviceDescription, DeviceProxy, Reading
from clapboard.errors import ClapboardError
from clapboard.interpreter.worker_process import WorkerLostError
from clapboard.messages.protocol.follower_status import FollowerMode
from clapboard.rig.devices import LeRobotDevice

WAIT_PERIOD_S = 0.05
# The request that connected a robot is answered after this time, in which its leader sends a command.
FIRST_COMMAND_WAIT_S = 0.15
WAITING_MESSAGE = "Not connected, because connecting may move it. Run `clapboard arm` to connect it."


class LeRobotDriver(DeviceDriver):
    """Drives `device` in a worker under `python`, which is restarted if it dies or hangs.

    A leader or camera is reconnected automatically. A robot's `connect` may release its torque or move it, so it is
    connected only by a request to arm it, or once at the start with `connect_on_start`. `publish` receives the state's
    names and each reading. Both it and `take_commands` are called in the driver's thread.
    """

    connecting_message = "Starting LeRobot."
    connect_timeout_s = SETUP_TIMEOUT_S

    def __init__(
        self,
        device: LeRobotDevice,
        python: Path,
        publish: Callable[[list[str], Reading], None],
        take_commands: CommandReader = tuple,
    ) -> None:
        super().__init__(max(DEFAULT_DATA_TIMEOUT_S, device.stale_s))
        self.device, self._python, self._publish, self._take_commands = device, python, publish, take_commands
        self.sample_count = self.missed_count = 0
        self._round_trip_ms = 0.0
        # None after the worker was lost, until the next one starts.
        self.proxy: DeviceProxy | None = None
        # None unless a robot is connected.
        self._follower: LeRobotFollower | None = None
        self._arming_queue = ArmingQueue()
        self.is_waiting_to_connect = False
        self._is_connection_requested = device.connect_on_start

    @property
    def mode(self) -> FollowerMode:
        """The robot's mode. It is `disarmed` while the robot is not connected."""
        return follower.guard.mode if (follower := self._follower) else "disarmed"

    def set_armed(self, armed: bool) -> None:
        """Arm or disarm the robot from any thread, connecting it if necessary. Raises ClapboardError on failure."""
        if self._follower:
            self._arming_queue.submit_request(armed, "It does not respond.")
        elif armed and self.is_waiting_to_connect:
            self._is_connection_requested = True
            self._arming_queue.submit_request(armed, "It is still connecting. Arm it again when it has connected.")
        elif armed:
            raise ClapboardError("It is not ready to be armed yet.", self.get_health().message)

    @contextmanager
    def run_in_background(self) -> Iterator[threading.Thread]:
        """Run the driver for the duration of the `with` block, and then kill its worker."""
        try:
            with super().run_in_background() as thread:
                yield thread
        finally:
            if proxy := self.proxy:
                proxy.close()

    def run_connection(self) -> None:
        """Create the device in the worker, connect it when that is allowed, and run the control loop."""
        proxy = self.proxy = self.proxy or DeviceProxy(self._python)
        follower = None
        try:
            description = proxy.create_device(self.device)
            if self.device.role == "follower":
                follower = LeRobotFollower(self.device, description, proxy, self._take_commands)
                if not self._wait_for_connection_request(proxy):
                    return
            proxy.connect()
            self._run_control_loop(proxy, description, follower)
        except ClapboardError as error:
            self._follower = None
            if isinstance(error, WorkerLostError):
                proxy.close()
                self.proxy = None
            advice = "Run `clapboard arm` to connect it again." if follower else ""
            # Reported before the cleanup, which can be slow on a device that has failed.
            self.record_failure(ClapboardError(str(error), advice))
        finally:
            self._follower = None
            self._arming_queue.reject_requests(self.get_health().message)
            if self.proxy:
                with suppress(ClapboardError):
                    if follower:
                        follower.stop_motion()
                with suppress(ClapboardError):
                    proxy.disconnect()

    def get_connected_status(self) -> tuple[HealthLevel, str]:
        if self.device.role == "camera":
            return HealthLevel.OK, "Streaming."
        if self.device.role == "leader":
            return get_guard_status(None)
        return (
            get_guard_status(follower.guard) if (follower := self._follower) else (HealthLevel.WARN, "Disconnecting.")
        )

    def get_diagnostic_values(self) -> dict[str, object]:
        values: dict[str, object] = {"samples": self.sample_count, "missed": self.missed_count}
        values["round_trip_ms"] = f"{self._round_trip_ms:.1f}"
        return values | {"mode": self.mode} if self.device.role == "follower" else values

    def _wait_for_connection_request(self, proxy: DeviceProxy) -> bool:
        """Block until the robot may be connected. Returns False if the driver is stopped first."""
        self.connecting_message, self.connect_timeout_s = WAITING_MESSAGE, math.inf
        self.is_waiting_to_connect = True
        try:
            while not self._is_connection_requested:
                proxy.worker.require_running()
                if self.stop_event.wait(WAIT_PERIOD_S):
                    return False
        finally:
            self.is_waiting_to_connect = self._is_connection_requested = False
        self.connecting_message = "Connecting."
        return True

    def _run_control_loop(
        self, proxy: DeviceProxy, description: DeviceDescription, follower: LeRobotFollower | None
    ) -> None:
        """Read, command and publish at `rate_hz` until stopped. Raises once calls have failed for `stale_s`."""
        # Commands from before this connection must not apply to it.
        with suppress(ClapboardError):
            self._take_commands()
        connected_s = last_success_s = time.monotonic()
        for _ in self.iter_ticks(1 / self.device.rate_hz):
            try:
                reading = proxy.read()
                if follower:
                    follower.execute_commands()
            except ClapboardError as error:
                self.missed_count += 1
                if isinstance(error, WorkerLostError) or time.monotonic() - last_success_s > self.device.stale_s:
                    raise
                continue
            last_success_s = time.monotonic()
            self._publish(description.state_names, reading)
            if reading.values or reading.images:
                self.sample_count += 1
                self._round_trip_ms = reading.duration_ns / NS_PER_MS
                self._follower = follower
                self.record_activity()
            if follower and last_success_s - connected_s > FIRST_COMMAND_WAIT_S:
                self._arming_queue.handle_requests(partial(follower.set_armed, state=reading.values))
