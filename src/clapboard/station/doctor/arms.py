"""Checks of the rig's arm devices. They only read from the servos."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from clapboard.common.arrays import NS_PER_MS
from clapboard.devices.arms.calibration_file import (
    find_calibration_path,
    load_arm_calibration,
    require_matching_calibration,
    require_servos,
)
from clapboard.devices.arms.driver import MAX_MISSED_READ_FRACTION, open_servo_bus
from clapboard.devices.discovery import find_servos
from clapboard.devices.driver import resolve_device_path
from clapboard.devices.servos.bus import ServoBus
from clapboard.errors import ClapboardError, format_choices
from clapboard.rig.devices import ArmDevice
from clapboard.rig.model import Rig
from clapboard.station.doctor.findings import Finding

TEST_READ_COUNT = 40
# When a servo is missing, this many ids past the arm's highest are also scanned, to find one with a wrong id.
EXTRA_SCAN_ID_COUNT = 3


def check_joint_names(device_name: str, topic: str, joints: Sequence[str], rig: Rig) -> Iterator[Finding]:
    """Yield an error for each joint that a feature reads from a device's `topic`, but that is not in `joints`."""
    sources = [source for sources in rig.sources.values() for source in sources if source.topic == topic]
    for joint in dict.fromkeys(joint for source in sources for joint in source.joints or ()):
        if joint not in joints:
            message = f"A feature reads '{joint}', which it lacks. {format_choices(joint, joints, 'joints')}"
            yield Finding("content", "error", device_name, message)


def check_arm(device_name: str, arm: ArmDevice, rig_directory: Path) -> Iterator[Finding]:
    """Check the arm's calibration file, its port, its servos, and that the servos match the calibration."""
    calibration_path, calibration = find_calibration_path(device_name, arm, rig_directory), {}
    try:
        calibration = load_arm_calibration(calibration_path, arm)
    except ClapboardError as error:
        yield Finding("calibration", "error", device_name, str(error))
    servo_ids = {joint: calibration[joint].id if calibration else index + 1 for index, joint in enumerate(arm.joints)}
    # An error is reported under the id of the check that was running.
    running_check = "port"
    try:
        with open_servo_bus(arm, rig_directory) as bus:
            running_check = "servos"
            require_servos(bus, servo_ids)
            running_check = "calibration"
            if calibration:
                require_matching_calibration(bus, calibration, calibration_path)
            yield _check_reads(device_name, arm, bus, list(servo_ids.values()))
    except (ClapboardError, OSError) as error:
        message = str(error)
        if running_check == "servos":
            message += _describe_responding_servos(
                resolve_device_path(arm.port, rig_directory), max(servo_ids.values())
            )
        yield Finding(running_check, "error", device_name, message)


def _check_reads(device_name: str, arm: ArmDevice, bus: ServoBus, servo_ids: list[int]) -> Finding:
    """Read the positions repeatedly, and report missed replies, servo alarms, or reads too slow for `arm.rate_hz`."""
    readings = [reading for _ in range(TEST_READ_COUNT) if (reading := bus.read_positions(servo_ids))]
    missed_count = TEST_READ_COUNT - len(readings)
    if missed_count > MAX_MISSED_READ_FRACTION * TEST_READ_COUNT:
        message = f"{missed_count} of {TEST_READ_COUNT} reads got no reply. Check its cables and its power supply."
        return Finding("servos", "warning", device_name, message)
    if alarms := readings[-1].alarms:
        alarm_list = ", ".join(f"servo {servo_id}: {alarm}" for servo_id, alarm in alarms.items())
        message = f"It reports {alarm_list}. Let it cool down, and check its power supply."
        return Finding("servos", "warning", device_name, message)
    read_ms = statistics.median(reading.round_trip_ns for reading in readings) / NS_PER_MS
    if read_ms > 1000 / arm.rate_hz:
        message = f"A read takes {read_ms:.1f} ms, too long for {arm.rate_hz:g} Hz. Raise 'baud', or lower 'rate_hz'."
        return Finding("rate", "warning", device_name, message)
    return Finding("servos", "ok", device_name, f"All {len(servo_ids)} servos respond, in {read_ms:.1f} ms.")


def _describe_responding_servos(port: Path, max_expected_id: int) -> str:
    """Scan `port`, and return sentences to append to an error that list the ids found. Empty if there are none."""
    with suppress(ClapboardError, OSError):
        if servos := find_servos(port, range(1, max_expected_id + EXTRA_SCAN_ID_COUNT + 1)):
            ids = ", ".join(map(str, servos.ids))
            return (
                f" These {servos.protocol} ids respond at {servos.baud} baud: {ids}. `lerobot-setup-motors` sets ids."
            )
    return ""
