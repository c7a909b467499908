"""Rigs generated from emulated USB devices."""

import pytest

from clapboard.devices.arms.calibration_file import find_calibration_path
from clapboard.errors import ClapboardError
from clapboard.rig.loader import get_shipped_directory, load_rig, parse_rig
from clapboard.station.graph_snapshot import GraphSnapshot
from clapboard.station.rig_generator.arms import SERVO_ADAPTER_IDS
from clapboard.station.rig_generator.devices import generate_live_rig
from clapboard.station.rig_generator.yaml_writer import format_rig_yaml
from tests.support.bags import build_simple_bag
from tests.support.emulators.servos import FeetechArm
from tests.support.emulators.sysfs import EmulatedSysfs
from tests.support.station.graph import build_snapshot


@pytest.fixture
def sysfs(tmp_path):
    """A computer with one camera and one pedal."""
    sysfs = EmulatedSysfs(tmp_path)
    sysfs.add_device("video4linux", "video0", "1-1", "046d:0825", "Cam")
    sysfs.add_device("input", "event2", "1-2", "3553:b001", "FootSwitch")
    return sysfs


def add_servo_adapter(sysfs, index):
    """Add a serial adapter, and return its path, which is free for an emulated arm."""
    path = sysfs.add_device("tty", f"ttyACM{index}", f"1-{3 + index}", "1a86:55d3", "Serial", serial=str(index))
    path.unlink()
    return path


def test_no_topics_and_no_devices_is_an_error(tmp_path):
    with pytest.raises(ClapboardError, match="No camera or servo arm"):
        generate_live_rig(GraphSnapshot(), EmulatedSysfs(tmp_path).system_paths)


@pytest.mark.slow
def test_connected_so101_gives_the_shipped_rigs_sources(sysfs, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_CALIBRATION", str(tmp_path / "calibration"))
    shipped_rig = load_rig("so101").rig
    with FeetechArm(add_servo_adapter(sysfs, 0)) as leader, FeetechArm(add_servo_adapter(sysfs, 1)) as follower:
        calibration_path = find_calibration_path("mine", shipped_rig.devices["leader"], tmp_path)
        calibration_path.parent.mkdir(parents=True)
        leader.calibrate(calibration_path)
        text = format_rig_yaml(generate_live_rig(GraphSnapshot(), sysfs.system_paths))
        assert not any(servo.writes for servo in follower.servos.values())
    rig = parse_rig(text, "generated")
    assert rig.robot_type == shipped_rig.robot_type
    assert rig.sources == shipped_rig.sources
    assert list(rig.devices) == ["camera_1", "leader", "follower", "pedal"]
    assert rig.devices["leader"].id == "mine"
    assert rig.devices["leader"].port.endswith("id/usb-Serial0-0")
    assert "IS A GUESS" in text


def test_unknown_serial_device_is_not_probed(sysfs):
    printer_path = sysfs.add_device("tty", "ttyACM2", "1-5", "2c99:0002", "Printer")
    rig = generate_live_rig(GraphSnapshot(), sysfs.system_paths)
    assert "(Printer) is not used" in rig.header_comments[-1]
    assert printer_path.read_bytes() == b""


def test_live_topics_take_precedence_over_cameras_and_arms(sysfs):
    add_servo_adapter(sysfs, 0).touch()
    text = format_rig_yaml(generate_live_rig(build_snapshot(build_simple_bag()), sysfs.system_paths))
    assert list(parse_rig(text, "generated").devices) == ["pedal"]


@pytest.mark.parametrize("usb_id", SERVO_ADAPTER_IDS)
def test_udev_rules_cover_servo_adapter(usb_id):
    vendor, product = usb_id.split(":")
    rules = (get_shipped_directory("config") / "70-clapboard.rules").read_text()
    assert f'ATTRS{{idVendor}}=="{vendor}", ATTRS{{idProduct}}=="{product}"' in rules
