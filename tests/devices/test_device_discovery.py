"""Device discovery on an emulated sysfs and emulated servo buses."""

import pytest

from clapboard.devices.discovery import (
    PEDAL_USB_IDS,
    ServoBusInfo,
    find_cameras,
    find_pedals,
    find_serial_ports,
    find_servos,
)
from clapboard.rig.loader import get_shipped_directory
from tests.support.emulators.servos import DynamixelArm, FeetechArm
from tests.support.emulators.sysfs import MOUSE_KEY_BITMAP, EmulatedSysfs


@pytest.fixture
def sysfs(tmp_path):
    return EmulatedSysfs(tmp_path)


def test_find_cameras_uses_by_path_for_duplicate_ids(sysfs, tmp_path):
    sysfs.add_device("video4linux", "video0", "1-1", "046d:085c", "C922", serial="A1")
    sysfs.add_device("video4linux", "video1", "1-1", "046d:085c", "C922", serial="A1", index=1)
    sysfs.add_device("video4linux", "video2", "1-2", "0c45:6366", "Cam")
    sysfs.add_device("video4linux", "video10", "3-1", "0c45:6366", "Cam")
    paths = [str(camera.path.relative_to(tmp_path / "dev/v4l")) for camera in find_cameras(sysfs.system_paths)]
    assert paths == ["by-id/usb-C922A1-0", "by-path/usb-1-2-0", "by-path/usb-3-1-0"]


def test_find_cameras_reads_usb_attributes(sysfs):
    sysfs.add_device("video4linux", "video10", "3-1", "0c45:6366", "Cam")
    [camera] = find_cameras(sysfs.system_paths)
    assert camera.name == "Cam"
    assert camera.usb_bus == 3
    assert camera.usb_mbit_s == 480
    assert camera.is_accessible


def test_find_pedals_excludes_keyboards_and_mouse_interfaces(sysfs):
    assert find_pedals(sysfs.system_paths) == []
    sysfs.add_device("input", "event1", "1-1", "046d:c31c", "Keyboard")
    pedal_path = sysfs.add_device("input", "event2", "1-2", "3553:b001", "FootSwitch")
    sysfs.add_device("input", "event3", "1-2", "3553:b001", "FootSwitch", index=1, key_bitmap=MOUSE_KEY_BITMAP)
    assert [pedal.kernel_path for pedal in find_pedals(sysfs.system_paths)] == [pedal_path]


def test_find_serial_ports_returns_path_and_usb_id(sysfs):
    sysfs.add_device("input", "event1", "1-1", "046d:c31c", "Keyboard")
    port_path = sysfs.add_device("tty", "ttyACM0", "1-3", "1a86:55d3", "Serial", serial="58")
    [port] = find_serial_ports(sysfs.system_paths)
    assert port.kernel_path == port_path
    assert port.usb_id == "1a86:55d3"


@pytest.mark.parametrize(
    ("arm_class", "protocol"),
    [(FeetechArm, "feetech"), pytest.param(DynamixelArm, "dynamixel", marks=pytest.mark.slow)],
)
def test_find_servos_detects_protocol_without_writing(tmp_path, arm_class, protocol):
    with arm_class(tmp_path / "bus", count=3) as arm:
        assert find_servos(arm.path, ids=range(1, 5)) == ServoBusInfo(protocol, 1_000_000, (1, 2, 3))
    assert not any(servo.writes for servo in arm.servos.values())


def test_udev_rules_cover_every_known_pedal():
    rules = (get_shipped_directory("config") / "70-clapboard.rules").read_text()
    for vendor, product in (usb_id.split(":") for usb_id in PEDAL_USB_IDS):
        assert f'ATTRS{{idVendor}}=="{vendor}", ATTRS{{idProduct}}=="{product}"' in rules
