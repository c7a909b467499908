"""The driver's safety rules, with a real worker process that emulates a robot without LeRobot."""

import json
import os
import signal
from contextlib import contextmanager

import numpy as np
import pytest

from clapboard.devices.health import HealthLevel
from clapboard.devices.joint_commands import JointCommand
from clapboard.devices.lerobot import proxy
from clapboard.devices.lerobot.driver import LeRobotDriver
from clapboard.devices.lerobot.follower import build_axes
from clapboard.errors import ClapboardError
from clapboard.rig.devices import LeRobotDevice
from tests.support.emulators.drivers import wait_for_health
from tests.support.interpreter.services import write_echo_python
from tests.support.ros import wait_until

VELOCITY_LIMIT = {"x.vel": {"min": -1, "max": 1, "max_acceleration": 20}}
COMMAND = JointCommand(["x.vel", "lift.pos"], [5.0, 2.0])


def build_device(directory="", role="follower", **settings):
    return LeRobotDevice(type="lerobot", role=role, config={"type": "cart", "directory": str(directory)}, **settings)


@contextmanager
def run_driver(directory, commands=(), **settings):
    device = build_device(directory, **settings)
    driver = LeRobotDriver(device, write_echo_python(directory), lambda *_: None, lambda: list(commands))
    with driver.run_in_background():
        yield driver


def read_calls(directory):
    path = directory / "calls.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.slow
def test_follower_connects_when_armed_ramps_and_stops_when_commands_stop(tmp_path):
    commands = []
    with run_driver(tmp_path, commands, max_speed=120, limits=VELOCITY_LIMIT, stale_s=0.5) as driver:
        assert wait_for_health(driver, "Not connected").level == HealthLevel.WARN
        assert read_calls(tmp_path) == []
        with pytest.raises(ClapboardError, match="no command has arrived"):
            driver.set_armed(True)
        assert read_calls(tmp_path) == ["connect"]

        commands.append(COMMAND)
        driver.set_armed(True)
        wait_for_health(driver, "Following")
        commands.clear()
        wait_for_health(driver, "Holding still: commands stopped")
    actions = np.array([[action["lift.pos"], action["x.vel"]] for action in read_calls(tmp_path)[1:]])
    # The ramp speed is 10, and a step covers at most 0.05 s.
    assert np.diff(actions[:, 0], prepend=0).max() <= 0.5 + 1e-9
    assert actions[-2:].tolist() == [[2, 1], [2, 0]]


@pytest.mark.slow
def test_follower_whose_worker_is_killed_stays_disconnected_until_armed(tmp_path):
    with run_driver(tmp_path, [COMMAND], max_speed=120, limits=VELOCITY_LIMIT, connect_on_start=True) as driver:
        wait_for_health(driver, "Disarmed")
        os.kill(driver.proxy.worker.pid, signal.SIGKILL)
        wait_until(lambda: driver.is_waiting_to_connect)
        assert wait_for_health(driver, "ended by signal 9").level == HealthLevel.ERROR
        assert read_calls(tmp_path) == ["connect"]
        driver.set_armed(True)
        wait_until(lambda: len(read_calls(tmp_path)) > 3)
    assert read_calls(tmp_path)[-1]["x.vel"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "message"), [("hang", "did not answer 'read'"), ("fail", "no status packet")])
def test_leader_with_fault_reports_error_and_reconnects(tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(proxy, "CALL_TIMEOUT_S", 0.2)
    monkeypatch.setattr("clapboard.devices.driver.RECONNECT_PERIOD_S", 0.05)
    with run_driver(tmp_path, role="leader", stale_s=0.02) as driver:
        wait_for_health(driver, "Leading")
        (tmp_path / fault).touch()
        assert wait_for_health(driver, message).level == HealthLevel.ERROR
        (tmp_path / fault).unlink()
        wait_for_health(driver, "Leading")


def describe_robot(action_name, has_degree_scale=False):
    return proxy.DeviceDescription("robot", ["x.vel", "lift.pos"], [action_name], {}, has_degree_scale, False)


@pytest.mark.parametrize(
    ("action_name", "settings", "message"),
    [
        ("lift.pos", {}, "unit of 'lift.pos' is unknown"),
        ("x.vel", {"max_speed": 1}, "'x.vel' is not a position"),
        ("lift.goal", {"max_speed": 1}, "'lift.goal' is not a position"),
        ("lift.pos", {"limits": VELOCITY_LIMIT}, "'x.vel', which is not one of its actions"),
    ],
)
def test_build_axes_without_safe_limit_raises(action_name, settings, message):
    with pytest.raises(ClapboardError, match=message):
        build_axes(build_device(**settings), describe_robot(action_name))


def test_build_axes_uses_degree_defaults_and_named_state():
    [axis] = build_axes(build_device(), describe_robot("lift.pos", has_degree_scale=True))
    assert (axis.state_index, axis.max_rate, axis.ramp_rate) == (1, 360, 30)
    limits = {"lift.goal": {"min": 0, "max": 1, "max_speed": 5, "state": "lift.pos"}}
    assert build_axes(build_device(limits=limits), describe_robot("lift.goal")) == [("lift.goal", 1, 0, 1, 5, 1)]
