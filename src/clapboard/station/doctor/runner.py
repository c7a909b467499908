"""Runs every check of a rig, in the order in which its faults are best fixed: devices, topics, then the disk."""

import errno
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from clapboard.common.rates import compute_rate_hz
from clapboard.devices.discovery import (
    DEFAULT_SYSTEM_PATHS,
    DeviceInfo,
    SystemPaths,
    find_cameras,
    find_pedals,
    find_serial_ports,
)
from clapboard.devices.driver import build_open_error, resolve_device_path
from clapboard.devices.health import ConnectionState, DeviceHealth, HealthLevel
from clapboard.devices.pedals.driver import PedalDriver
from clapboard.errors import ClapboardError
from clapboard.recording.async_writer import require_free_space
from clapboard.rig.devices import ArmDevice, CameraDevice, LeRobotDevice, PedalDevice
from clapboard.rig.loader import RigFile
from clapboard.rig.model import Rig
from clapboard.station.bringup import require_writable_directory
from clapboard.station.doctor.arms import check_arm, check_joint_names
from clapboard.station.doctor.cameras import capture_cameras, check_capture, check_usb_buses, convert_frame
from clapboard.station.doctor.findings import Finding, Severity
from clapboard.station.doctor.lerobot import check_lerobot_devices
from clapboard.station.doctor.topics import check_topics
from clapboard.station.doctor.views import check_views
from clapboard.station.graph_snapshot import GraphSnapshot

SEVERITY_BY_LEVEL: dict[HealthLevel, Severity] = {
    HealthLevel.OK: "ok",
    HealthLevel.WARN: "warning",
    HealthLevel.ERROR: "error",
}
# A disk that would be full sooner than this gets a warning.
MIN_RECORDING_TIME_S = 1800
PEDAL_CONNECT_TIMEOUT_S = 5.0
PEDAL_POLL_PERIOD_S = 0.02

HardwareDevice = CameraDevice | ArmDevice | PedalDevice


class _PathCheck(NamedTuple):
    # None if the path is not that of a known kind of device on this computer.
    device_info: DeviceInfo | None = None
    # None if there is nothing to report.
    finding: Finding | None = None


def check_rig(
    rig_file: RigFile,
    snapshot: GraphSnapshot,
    output_directory: Path,
    capture_duration_s: float,
    system_paths: SystemPaths = DEFAULT_SYSTEM_PATHS,
) -> list[Finding]:
    """Return the findings on the rig's devices, on its topics in `snapshot`, and on the disk of `output_directory`.

    A device with a running node is checked by its diagnostics. Any other is opened, a camera for `capture_duration_s`.
    """
    assert rig_file.path
    rig, rig_directory = rig_file.rig, rig_file.path.parent
    findings: list[Finding] = []
    device_infos: dict[str, DeviceInfo] = {}
    idle_cameras: dict[str, CameraDevice] = {}
    idle_lerobot_devices: dict[str, LeRobotDevice] = {}
    for name, device in rig.devices.items():
        if isinstance(device, LeRobotDevice):
            if name in snapshot.device_health:
                findings.append(_convert_health(name, snapshot.device_health[name]))
            else:
                idle_lerobot_devices[name] = device
            continue
        if not isinstance(device, HardwareDevice):
            findings.append(Finding("device", "ok", name, "It is simulated, and starts with `clapboard record`."))
            continue
        device_info, path_finding = _check_device_path(name, device, rig_directory, system_paths)
        if device_info:
            device_infos[name] = device_info
        if path_finding:
            findings.append(path_finding)
        if isinstance(device, ArmDevice):
            findings += check_joint_names(name, device.topic, device.joints, rig)
        if name in snapshot.device_health:
            findings.append(_convert_health(name, snapshot.device_health[name]))
        elif path_finding and path_finding.severity == "error":
            continue
        elif isinstance(device, CameraDevice):
            idle_cameras[name] = device
        elif isinstance(device, ArmDevice):
            findings += check_arm(name, device, rig_directory)
        elif device.kind != "joy":
            findings.append(_check_pedal(name, device, rig_directory))

    findings += check_lerobot_devices(idle_lerobot_devices, rig)
    captures = capture_cameras(idle_cameras, rig_directory, capture_duration_s)
    findings += [check_capture(name, idle_cameras[name], capture) for name, capture in captures.items()]
    cameras = {name: device for name, device in rig.devices.items() if isinstance(device, CameraDevice)}
    health_by_name = {name: capture.health for name, capture in captures.items()} | snapshot.device_health
    streaming_names = {name for name, health in health_by_name.items() if health.level != HealthLevel.ERROR}
    findings += check_usb_buses(cameras, device_infos, streaming_names, system_paths)
    findings += check_topics(rig, snapshot)
    captured_images = {
        cameras[name].topic: convert_frame(cameras[name], capture.last_frame)
        for name, capture in captures.items()
        if capture.last_frame
    }
    findings += check_views(rig_file, snapshot, captured_images)
    bytes_per_s = sum(capture.bytes_per_s for capture in captures.values()) + sum(_iter_topic_data_rates(snapshot))
    return [*findings, _check_disk(rig, output_directory, bytes_per_s)]


def _check_device_path(name: str, device: HardwareDevice, rig_directory: Path, system_paths: SystemPaths) -> _PathCheck:
    """Check that the device's path exists, can be opened by this user, and is stable across reboots."""
    # `group` is the Unix group that usually owns this kind of device.
    if isinstance(device, CameraDevice):
        configured_path, group, connected = device.path, "video", find_cameras(system_paths)
    elif isinstance(device, ArmDevice):
        configured_path, group, connected = device.port, "dialout", find_serial_ports(system_paths)
    elif device.kind == "joy" or not device.path:
        return _PathCheck()
    elif device.kind == "keyboard":
        configured_path, group, connected = device.path, "input", find_pedals(system_paths)
    else:
        configured_path, group, connected = device.path, "dialout", find_serial_ports(system_paths)
    path = resolve_device_path(configured_path, rig_directory)
    if not path.exists() and not (isinstance(device, PedalDevice) and device.optional):
        connected_list = ", ".join(f"{info.path} ({info.name})" for info in connected) or "none of this kind"
        message = f"{build_open_error(path, errno.ENOENT, group)} Connected: {connected_list}."
        return _PathCheck(None, Finding("port", "error", name, message))
    info = next((info for info in connected if info.kernel_path.resolve() == path.resolve()), None)
    if info and not info.is_accessible:
        return _PathCheck(info, Finding("permissions", "error", name, str(build_open_error(path, errno.EACCES, group))))
    if info and path == info.kernel_path and info.path != info.kernel_path:
        message = f"{path} may be another device after a restart. Write {info.path} instead."
        return _PathCheck(info, Finding("port", "warning", name, message))
    return _PathCheck(info)


def _convert_health(name: str, health: DeviceHealth) -> Finding:
    """Return a device's own report as a finding. A disarmed follower is normal before recording."""
    is_disarmed = health.level == HealthLevel.WARN and health.values.get("mode") == "disarmed"
    return Finding("device", "ok" if is_disarmed else SEVERITY_BY_LEVEL[health.level], name, health.message)


def _check_pedal(name: str, pedal: PedalDevice, rig_directory: Path) -> Finding:
    """Start the pedal's driver, and report its health once it has connected or failed."""
    driver = PedalDriver(pedal, rig_directory, lambda _: None)
    deadline_s = time.monotonic() + PEDAL_CONNECT_TIMEOUT_S
    with driver.run_in_background():
        while driver.connection_state is ConnectionState.CONNECTING and time.monotonic() < deadline_s:
            time.sleep(PEDAL_POLL_PERIOD_S)
        return _convert_health(name, driver.get_health())


def _iter_topic_data_rates(snapshot: GraphSnapshot) -> Iterator[float]:
    """Yield the bytes per second of each sampled topic."""
    for topic in snapshot.samples.values():
        if topic.payloads:
            yield sum(map(len, topic.payloads)) / len(topic.payloads) * compute_rate_hz(topic.receive_ns)


def _check_disk(rig: Rig, output_directory: Path, bytes_per_s: float) -> Finding:
    """Check that `output_directory` is writable, and how long it can be recorded to at `bytes_per_s`."""
    try:
        require_writable_directory(output_directory)
        available_bytes = require_free_space(output_directory, rig.recorder)
    except ClapboardError as error:
        return Finding("disk", "error", "disk", str(error))
    message = f"{output_directory.absolute()} has {available_bytes / 1e9:.1f} GB available"
    if not bytes_per_s:
        return Finding("disk", "ok", "disk", f"{message}.")
    remaining_s = available_bytes / bytes_per_s
    remaining_hours = remaining_s / 3600
    duration = f"{remaining_hours:.1f} hours" if remaining_hours > 2 else f"{remaining_s / 60:.0f} minutes"
    message += f": {duration} at {bytes_per_s / 1e6:.2f} MB/s."
    if remaining_s < MIN_RECORDING_TIME_S:
        return Finding("disk", "warning", "disk", f"{message} Free some space, record to another disk, or use JPEG.")
    return Finding("disk", "ok", "disk", message)
