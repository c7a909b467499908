"""Checks of the rig's camera devices. They run simultaneously, since only that reveals a lack of USB bandwidth."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.devices.cameras.capture import CameraFrame
from clapboard.devices.cameras.driver import CameraDriver
from clapboard.devices.cameras.v4l2.source import HARDWARE_STAMPS_PARAMETER, are_hardware_stamps_enabled
from clapboard.devices.discovery import DeviceInfo, SystemPaths
from clapboard.devices.driver import DeviceDriver
from clapboard.devices.health import DeviceHealth, HealthLevel
from clapboard.messages.streams import ImageMessage
from clapboard.rig.devices import CameraDevice
from clapboard.station.doctor.findings import Finding, check_camera_rate
from clapboard.station.topic_sample import MIN_STREAM_MESSAGE_COUNT

# An MJPEG camera reserves the bandwidth that it requests, not what it uses. This is a typical request.
MJPEG_RESERVED_MBIT_S = 197
YUYV_BITS_PER_PIXEL = 16
# The fraction of a USB 2 bus that isochronous streams may reserve.
MAX_RESERVED_BUS_FRACTION = 0.8
# One second longer than the driver's own timeout, so that the driver has reported its error.
FIRST_FRAME_TIMEOUT_S = DeviceDriver.connect_timeout_s + 1
POLL_PERIOD_S = 0.05


@dataclass
class CaptureResult:
    """The frames that one camera delivered in a test capture, and its health at the end."""

    health: DeviceHealth = field(default_factory=lambda: DeviceHealth(HealthLevel.WARN, ""))
    stamps_ns: list[int] = field(default_factory=list)
    received_bytes: int = 0
    last_frame: CameraFrame | None = None

    def add_frame(self, frame: CameraFrame) -> None:
        """Count `frame`, and retain it until the next."""
        self.last_frame = frame
        self.stamps_ns.append(frame.stamp_ns)
        self.received_bytes += len(frame.data)

    @property
    def median_rate_hz(self) -> float:
        """The rate from the median interval, or 0. A mean would be biased, since the first frames arrive unevenly."""
        if len(self.stamps_ns) < MIN_STREAM_MESSAGE_COUNT:
            return 0.0
        period_ns = np.median(np.diff(self.stamps_ns))
        return float(NS_PER_S / period_ns) if period_ns > 0 else 0.0

    @property
    def bytes_per_s(self) -> float:
        """The camera's data rate."""
        return self.median_rate_hz * self.received_bytes / max(len(self.stamps_ns), 1)


def capture_cameras(
    cameras: Mapping[str, CameraDevice], rig_directory: Path, duration_s: float
) -> dict[str, CaptureResult]:
    """Run all `cameras` together for `duration_s`, counted from when each has delivered a frame or has failed."""
    results = {name: CaptureResult() for name in cameras}
    drivers = {name: CameraDriver(camera, rig_directory, results[name].add_frame) for name, camera in cameras.items()}
    with ExitStack() as stack:
        for driver in drivers.values():
            stack.enter_context(driver.run_in_background())
        deadline_s = time.monotonic() + FIRST_FRAME_TIMEOUT_S
        while time.monotonic() < deadline_s and not all(
            driver.frame_count or driver.get_health().level == HealthLevel.ERROR for driver in drivers.values()
        ):
            time.sleep(POLL_PERIOD_S)
        if any(driver.frame_count for driver in drivers.values()):
            time.sleep(duration_s)
        for name, driver in drivers.items():
            results[name].health = driver.get_health()
            driver.stop_event.set()
    return results


def convert_frame(camera: CameraDevice, frame: CameraFrame) -> ImageMessage:
    """Return `frame` as the node of `camera` would publish it."""
    if camera.format == "mjpeg":
        return ImageMessage("jpeg", frame.data, is_compressed=True)
    return ImageMessage("bgr8", frame.data, False, frame.width, frame.height, step=len(frame.data) // frame.height)


def check_capture(device_name: str, camera: CameraDevice, result: CaptureResult) -> Finding:
    """Return the most important finding on a camera's test capture: a failure, a low rate, or corrupt frames."""
    health = result.health
    if health.level == HealthLevel.ERROR:
        return Finding("camera", "error", device_name, health.message)
    half_period_ms = 500 / camera.fps
    exposure_advice = f"set 'exposure_ms: {half_period_ms:.3g}'"
    if rate_warning := check_camera_rate(device_name, result.median_rate_hz, camera.fps, exposure_advice):
        return rate_warning
    if corrupt_count := int(health.values.get("damaged", 0)):
        message = f"{corrupt_count} of its frames were corrupt. Try another cable or port."
        return Finding("camera", "warning", device_name, message)
    if health.level == HealthLevel.WARN:
        return Finding("camera", "warning", device_name, health.message)
    return Finding("camera", "ok", device_name, f"{result.median_rate_hz:.1f} Hz. {health.message}")


def check_usb_buses(
    cameras: Mapping[str, CameraDevice],
    device_infos: Mapping[str, DeviceInfo],
    streaming_names: set[str],
    system_paths: SystemPaths,
) -> Iterator[Finding]:
    """Check the bandwidth of each USB bus that has `cameras`, and the uvcvideo timestamp setting.

    `device_infos` has the devices that were found on this computer. A bus whose cameras are all in `streaming_names`
    evidently has enough bandwidth.
    """
    names_by_bus = defaultdict(list)
    for name in cameras:
        if name in device_infos and device_infos[name].usb_bus is not None:
            names_by_bus[device_infos[name].usb_bus].append(name)
    for bus, names in names_by_bus.items():
        available_mbit_s = MAX_RESERVED_BUS_FRACTION * max(device_infos[name].usb_mbit_s or 0 for name in names)
        required_mbit_s = sum(_estimate_reserved_mbit_s(cameras[name]) for name in names)
        if streaming_names.issuperset(names):
            yield Finding("bandwidth", "ok", f"USB bus {bus}", f"It carries {', '.join(names)}.")
        elif available_mbit_s and required_mbit_s > available_mbit_s:
            yield Finding(
                "bandwidth",
                "warning",
                f"USB bus {bus}",
                f"{', '.join(names)} may reserve {required_mbit_s:.0f} Mbit/s, and it has {available_mbit_s:.0f}. "
                "Use MJPEG, a smaller size, or a port on another USB controller. A hub adds no bandwidth.",
            )
    if names_by_bus and not are_hardware_stamps_enabled(system_paths.sys):
        yield Finding(
            "timestamps",
            "warning",
            "uvcvideo",
            "Hardware timestamps are off, so images are timestamped when they reach the kernel, after their exposure. "
            f"Run `echo 1 | sudo tee /sys/{HARDWARE_STAMPS_PARAMETER}`, and measure any stored latency again.",
        )


def _estimate_reserved_mbit_s(camera: CameraDevice) -> float:
    """Return the USB bandwidth that `camera` reserves while it streams, in Mbit/s."""
    if camera.format == "mjpeg":
        return MJPEG_RESERVED_MBIT_S
    return camera.width * camera.height * YUYV_BITS_PER_PIXEL * camera.fps / 1e6
