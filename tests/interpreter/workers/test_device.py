"""The device service, in this process, with stock LeRobot's classes."""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

from clapboard.interpreter.workers.server import WorkerError
from tests.support.emulators.servos import JOINTS, FeetechArm

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]


@pytest.fixture
def service():
    pytest.importorskip("lerobot")
    service = import_module("clapboard.interpreter.workers.device").DeviceService()
    yield service
    service.disconnect()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "so101_leader"}, "no follower of type 'so101_leader'"),
        ({"type": "so101_follower"}, "rejects its 'config'.*port"),
        ({"type": "so101_follower", "port": "bus", "prot": 1}, "rejects its 'config'.*prot"),
    ],
)
def test_create_with_invalid_settings_names_them(service, settings, message):
    with pytest.raises(WorkerError, match=message):
        service.create("follower", settings)


def test_create_bimanual_robot_describes_it_and_keeps_torque_by_default(service, tmp_path):
    camera = {"type": "opencv", "index_or_path": "none", "width": 64, "height": 48, "fps": 30}
    arms = {
        "left_arm_config": {"port": "left", "cameras": {"wrist": camera}},
        "right_arm_config": {"port": "right", "disable_torque_on_disconnect": True},
    }
    description = service.create("follower", {"type": "bi_so_follower", "calibration_dir": str(tmp_path), **arms})
    assert description["action_names"] == [f"{side}_{joint}.pos" for side in ("left", "right") for joint in JOINTS]
    assert description["is_depth_by_camera"] == {"left_wrist": False}
    assert description["has_degree_scale"]
    assert not service._device.left_arm.config.disable_torque_on_disconnect
    assert service._device.right_arm.config.disable_torque_on_disconnect


@pytest.mark.parametrize(("use_degrees", "has_servo_bus"), [(True, False), (False, True), (False, False)])
def test_has_degree_scale_is_false_only_where_positions_may_be_radians(service, use_degrees, has_servo_bus):
    module = import_module(type(service).__module__)
    device = SimpleNamespace(bus=module.SerialMotorsBus("none", {}) if has_servo_bus else None)
    sections = [SimpleNamespace(), SimpleNamespace(use_degrees=use_degrees)]
    assert module._has_degree_scale(device, sections) == (use_degrees or has_servo_bus)
    assert not module._has_degree_scale(device, sections[:1])


def test_connect_without_calibration_fails_and_releases_port(service, tmp_path, monkeypatch):
    # The emulator is a thread of this process, which one garbage collection can stall for LeRobot's 50 ms.
    monkeypatch.setattr("lerobot.motors.motors_bus.SerialMotorsBus.default_timeout", 5000)
    settings = {"type": "so101_leader", "port": str(tmp_path / "bus"), "id": "arm", "calibration_dir": str(tmp_path)}
    with FeetechArm(tmp_path / "bus") as arm:
        service.create("leader", settings)
        with pytest.raises(WorkerError, match="no calibration with the id arm"):
            service.connect()
        service.disconnect()
        arm.calibrate(tmp_path / "arm.json")
        service.create("leader", settings)
        service.connect()
        assert len(service.read()["values"]) == len(JOINTS)
        service.disconnect()


def test_read_camera_returns_each_frame_once(service):
    service.create("camera", {"type": "opencv", "index_or_path": "none"})
    camera, frames = service._device, iter([np.zeros((48, 64, 3), np.uint8)] * 2 + [np.ones((48, 64, 3), np.uint8)])
    camera.async_read = lambda timeout_ms: next(frames)
    assert [list(service.read()["images"]) for _ in range(3)] == [[""], [], [""]]
