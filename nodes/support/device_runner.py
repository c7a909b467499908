"""The main loop of the arm, camera and pedal nodes: it runs a driver and publishes the driver's health."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue

from clapboard.common.terminal_output import escape_control_characters
from clapboard.devices.driver import DeviceDriver
from clapboard.devices.health import DeviceHealth, HealthLevel
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.topics import DIAGNOSTICS_TOPIC, get_diagnostic_name
from clapboard.nodes.support.runtime import NodeRuntime

POLL_PERIOD_S = 0.1
DIAGNOSTICS_PERIOD_S = 0.5
DIAGNOSTICS_QUEUE_DEPTH = 10


def get_rig_directory(runtime: NodeRuntime) -> Path:
    """Return the directory of the node's rig file, against which relative device paths are resolved."""
    assert runtime.rig_file.path
    return runtime.rig_file.path.parent


def set_stamp(header: Any, stamp_ns: int) -> None:
    """Set the stamp of a std_msgs/Header to `stamp_ns`, in place."""
    header.stamp.sec, header.stamp.nanosec = divmod(stamp_ns, 1_000_000_000)


def run_driver(runtime: NodeRuntime, driver: DeviceDriver, on_poll: Callable[[], None] = lambda: None) -> None:
    """Run `driver` until the node is stopped, calling `on_poll` in this thread about every POLL_PERIOD_S.

    The driver's health is published every DIAGNOSTICS_PERIOD_S. A change is published and logged immediately.
    """
    device_name = runtime.require_parameter("device")
    diagnostic_name = get_diagnostic_name(runtime.node.get_namespace(), device_name)
    publisher = runtime.node.create_publisher(DiagnosticArray, DIAGNOSTICS_TOPIC, DIAGNOSTICS_QUEUE_DEPTH)
    published_status, next_publish_s = None, 0.0
    with driver.run_in_background() as thread:
        while not runtime.stopping.is_set():
            runtime.executor.spin_once(timeout_sec=POLL_PERIOD_S)
            if not thread.is_alive():
                raise ClapboardError(f"The driver of {device_name} failed, as shown above. Start the recording again.")
            on_poll()
            health = driver.get_health()
            has_changed = (health.level, health.message) != published_status
            if has_changed or time.monotonic() >= next_publish_s:
                publisher.publish(_build_diagnostic_array(diagnostic_name, device_name, health))
                published_status = (health.level, health.message)
                next_publish_s = time.monotonic() + DIAGNOSTICS_PERIOD_S
            if has_changed:
                _log_health(runtime, device_name, health)


def _build_diagnostic_array(diagnostic_name: str, device_name: str, health: DeviceHealth) -> Any:
    status = DiagnosticStatus(
        level=bytes([health.level]),
        name=diagnostic_name,
        message=health.message,
        hardware_id=device_name,
        values=[KeyValue(key=key, value=value) for key, value in health.values.items()],
    )
    message = DiagnosticArray(status=[status])
    set_stamp(message.header, time.time_ns())
    return message


def _log_health(runtime: NodeRuntime, device_name: str, health: DeviceHealth) -> None:
    text = escape_control_characters(f"{device_name}: {health.message}")
    # rclpy allows only one severity per call site, so each severity needs its own line.
    if health.level == HealthLevel.ERROR:
        runtime.log.error(text)
    elif health.level == HealthLevel.WARN:
        runtime.log.warning(text)
    else:
        runtime.log.info(text)
