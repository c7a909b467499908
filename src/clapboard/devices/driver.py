"""The base class of device drivers: a background thread, reconnection and health reporting."""

import errno
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clapboard.devices.health import ConnectionState, DeviceHealth, HealthLevel
from clapboard.errors import ClapboardError

RECONNECT_PERIOD_S = 0.5
# A connected device that sends nothing for this long is reported as an error.
DEFAULT_DATA_TIMEOUT_S = 0.5
THREAD_JOIN_TIMEOUT_S = 3.0


class DeviceDriver(ABC):
    """Runs one device in a background thread, and reconnects whenever the connection fails.

    `get_health` is computed in the caller's thread, so it also works while the driver's thread is blocked in a read.
    """

    connecting_message = "Connecting."
    # A device that is still connecting this long after the driver was created is an error, and no longer a warning.
    connect_timeout_s = 10.0

    def __init__(self, data_timeout_s: float = DEFAULT_DATA_TIMEOUT_S) -> None:
        self.data_timeout_s = data_timeout_s
        self.connection_count = 0
        self.stop_event = threading.Event()
        self._connection_error: str | None = None
        self._last_activity_s: float | None = None
        self._created_s = time.monotonic()

    @abstractmethod
    def run_connection(self) -> None:
        """Open the device, read from it until `stop_event` is set, and close it.

        Call `record_activity` whenever the device responds. Raise ClapboardError or OSError if the device is lost;
        this method is then called again after RECONNECT_PERIOD_S.
        """

    @abstractmethod
    def get_connected_status(self) -> tuple[HealthLevel, str]:
        """Return the level and message of a device that is connected and responding. Called from another thread."""

    def get_diagnostic_values(self) -> dict[str, object]:
        """Return the counters and settings that are published with the device's health."""
        return {}

    def record_activity(self) -> None:
        """Record that the device has just responded, which clears any connection error."""
        if self._last_activity_s is None:
            self.connection_count += 1
        self._last_activity_s, self._connection_error = time.monotonic(), None

    def record_failure(self, error: ClapboardError) -> None:
        """Report `error` as the device's health until it responds again."""
        self._connection_error = str(error)

    @property
    def connection_state(self) -> ConnectionState:
        """Whether the device is connecting, is connected, or failed in the last attempt."""
        if self._connection_error:
            return ConnectionState.FAILED
        return ConnectionState.CONNECTING if self._last_activity_s is None else ConnectionState.CONNECTED

    def get_health(self) -> DeviceHealth:
        """Return the device's current health. It can be called from any thread."""
        # Each attribute is read once, because the driver's thread may change it.
        last_activity_s, connection_error, now_s = self._last_activity_s, self._connection_error, time.monotonic()
        if connection_error:
            level, message = HealthLevel.ERROR, connection_error
        elif last_activity_s is None:
            level = HealthLevel.WARN if now_s - self._created_s < self.connect_timeout_s else HealthLevel.ERROR
            message = self.connecting_message
        elif now_s - last_activity_s > self.data_timeout_s:
            level = HealthLevel.ERROR
            message = f"No data for more than {self.data_timeout_s:g} s. Check the device's cable and power."
        else:
            level, message = self.get_connected_status()
        values = {"connections": self.connection_count, **self.get_diagnostic_values()}
        return DeviceHealth(level, message, {key: str(value) for key, value in values.items()})

    @contextmanager
    def run_in_background(self) -> Iterator[threading.Thread]:
        """Run the driver for the duration of the `with` block, and yield its thread."""
        # A daemon thread, because a read that is blocked in the kernel must not keep the process alive.
        thread = threading.Thread(target=self._run_with_reconnection, name=type(self).__name__, daemon=True)
        thread.start()
        try:
            yield thread
        finally:
            self.stop_event.set()
            thread.join(timeout=THREAD_JOIN_TIMEOUT_S)

    def iter_ticks(self, period_s: float) -> Iterator[None]:
        """Yield once every `period_s` until `stop_event` is set. Missed ticks are skipped."""
        next_tick_s = time.monotonic()
        while not self.stop_event.is_set():
            yield
            now_s = time.monotonic()
            next_tick_s = max(next_tick_s + period_s, now_s)
            time.sleep(next_tick_s - now_s)

    def _run_with_reconnection(self) -> None:
        """Call `run_connection` until stopped. After it returns or fails, wait RECONNECT_PERIOD_S."""
        while not self.stop_event.is_set():
            try:
                self.run_connection()
            except ClapboardError as error:
                self.record_failure(error)
            except OSError as error:
                self._connection_error = f"The device was disconnected ({error.strerror or error}). Plug it in again."
            self._last_activity_s = None
            self.stop_event.wait(RECONNECT_PERIOD_S)


def resolve_device_path(path: str, rig_directory: Path) -> Path:
    """Expand `~` in a path from the rig file, and resolve it against `rig_directory` if it is relative."""
    return rig_directory / Path(path).expanduser()


def build_open_error(path: Path, error_number: int | None, group: str) -> ClapboardError:
    """Return the error for a device file that failed to open with the errno `error_number`.

    `group` is the Unix group that normally owns this kind of device, such as `video` or `dialout`.
    """
    if error_number in (errno.EACCES, errno.EPERM):
        return ClapboardError(
            f"No permission to open {path}. Run `sudo usermod -aG {group} $USER` and log in again, "
            "or install Clapboard's udev rule (see docs/guide/devices.md)."
        )
    if error_number in (errno.EBUSY, errno.EAGAIN):
        return ClapboardError(f"{path} is in use. Stop the other program that has it open.")
    if error_number in (errno.ENOENT, errno.ENODEV, errno.ENXIO):
        return ClapboardError(f"{path} does not exist. Plug it in, or correct its path in the rig file.")
    return ClapboardError(f"{path} is not this kind of device. Correct its path in the rig file.")
