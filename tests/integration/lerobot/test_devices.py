"""`record` and `export` with stock LeRobot's SO-101 classes on the servo emulator, and with a plug-in."""

import json
import os
import signal

import numpy as np
import pytest

from clapboard import open_dataset
from clapboard.common.files.user_files import dump_yaml
from clapboard.recording.reader import open_recording
from tests.support.command import run_clapboard
from tests.support.emulators.servos import JOINTS, FeetechArm
from tests.support.interpreter.environments import create_lerobot_environment, install_plugin
from tests.support.station.devices import ERROR, OK, WARN, DiagnosticsMonitor, run_arm_command

pytestmark = [pytest.mark.ros, pytest.mark.timeout(600)]

# The gripper is in the middle of its range.
LEADER_TICKS = [2100, 1900, 2050, 2000, 1950, 2003]
COLOR_KEY, DEPTH_KEY = "observation.images.top", "observation.images.top_depth"


def write_rig(directory):
    def build_device(role, **config):
        # The long timeout keeps a busy test machine from causing a fault.
        config |= {"id": role, "calibration_dir": str(directory)}
        return {"type": "lerobot", "role": role, "config": config, "stale_s": 10, "rate_hz": 50}

    gantry = build_device("follower", type="gantry", pid_path=str(directory / "gantry.pid"), height_m=0.25)
    rig = {
        "robot_type": "so_follower",
        "lerobot_python": "environment",
        "features": {
            COLOR_KEY: {"topic": "gantry/top/image_raw/compressed"},
            DEPTH_KEY: {"topic": "gantry/top_depth/image_raw"},
            "observation.state": {"topic": "follower/joint_states"},
            "observation.gantry": {"topic": "gantry/joint_states"},
            "action": {"topic": "leader/joint_states"},
        },
        "devices": {
            "leader": build_device("leader", type="so101_leader", port=str(directory / "leader")),
            "follower": build_device("follower", type="so101_follower", port=str(directory / "follower"))
            | {"commands": "leader/joint_states"},
            "gantry": gantry
            | {"commands": "gantry/commands", "max_speed": 1, "connect_on_start": True, "stale_s": 0.5},
        },
        "gaps": {"camera_s": 10, "stream_s": 10, "lost_fraction": 1},
    }
    (directory / "rig.yaml").write_text(dump_yaml(rig))


def record_session(ros, directory, leader, follower):
    """Record one take, and then hang and kill the plug-in. Returns the time of the first state after that."""
    from sensor_msgs.msg import JointState
    from std_msgs.msg import String

    diagnostics, statuses = DiagnosticsMonitor(ros), ros.collect_messages(String, "clapboard/recorder")
    record = ros.start_clapboard("record", "--rig", "rig.yaml", "--out", "out", "--task", "wave", cwd=directory)
    diagnostics.wait_for_status("leader", OK)
    diagnostics.wait_for_status("follower", WARN, "Not connected")
    diagnostics.wait_for_status("gantry", WARN, "Disarmed")
    assert follower.request_count == 0
    leader.move_to(LEADER_TICKS)
    assert "follower: Armed." in run_arm_command(ros, "follower", "--timeout", 60)
    diagnostics.wait_for_status("follower", OK, "Following")
    ros.spin_until(lambda: statuses and not json.loads(statuses[-1].data)["silent"], "every stream")

    ros.start_clapboard("mark", "start", "--timeout", 60).finish()
    states = ros.collect_messages(JointState, "follower/joint_states")
    ros.spin_until(lambda: len(states) > 50, "one second of the take")
    ros.start_clapboard("mark", "stop", "--timeout", 60).finish()

    plugin_pid = int((directory / "gantry.pid").read_text())
    os.kill(plugin_pid, signal.SIGSTOP)
    diagnostics.wait_for_status("gantry", ERROR)
    os.kill(plugin_pid, signal.SIGKILL)
    diagnostics.wait_for_status("gantry", ERROR, "Its LeRobot process")
    states.clear()
    ros.spin_until(lambda: len(states) > 10, "further states")
    assert "gantry: Its LeRobot process" in record.stop()
    return states[0].header.stamp.sec * 10**9 + states[0].header.stamp.nanosec


def test_session_with_stock_so101_and_plugin_records_and_exports(ros, tmp_path):
    install_plugin(create_lerobot_environment(tmp_path / "environment"), tmp_path)
    write_rig(tmp_path)
    with FeetechArm(tmp_path / "leader") as leader, FeetechArm(tmp_path / "follower") as follower:
        leader.calibrate(tmp_path / "leader.json")
        follower.calibrate(tmp_path / "follower.json", seed=40)
        after_kill_ns = record_session(ros, tmp_path, leader, follower)
        assert follower.torques == [1] * 6
        # Stock LeRobot alone would drive each servo to its stale goal, 2,000 ticks away.
        assert max(servo.max_jump_ticks for servo in follower.servos.values()) < 30

    [recording_directory] = (tmp_path / "out").iterdir()
    *_, (last_state_ns, _) = open_recording(recording_directory).iter_messages("follower/joint_states")
    assert last_state_ns > after_kill_ns

    run_clapboard("export", recording_directory, "--out", tmp_path / "dataset", "--depth", "--workers", 1)
    dataset = open_dataset(tmp_path / "dataset")
    # The emulated leader's range is 1000 to 3000 + id.
    degrees = [(ticks - (4000 + servo_id) / 2) * 360 / 4095 for servo_id, ticks in enumerate(LEADER_TICKS[:5], 1)]
    for feature in ("action", "observation.state"):
        assert dataset.spec.columns[feature].names == tuple(f"{joint}.pos" for joint in JOINTS)
        assert dataset.values(0)[feature][-1].tolist() == pytest.approx([*degrees, 50], abs=0.1)
    assert dataset.spec.columns["observation.gantry"].names == ("z.pos", "x.pos")
    assert dataset.values(0)["observation.gantry"][0].tolist() == [0.25, 0]
    frame = dataset.frame(0, 5)
    assert np.median(frame[COLOR_KEY], axis=(0, 1)) == pytest.approx([200, 0, 0], abs=6)
    assert np.median(frame[DEPTH_KEY]) == pytest.approx(1.5, abs=0.01)
