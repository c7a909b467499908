"""The arbiter as a process, over real DDS. The tests publish the policy's actions."""

import time

import numpy as np
import pytest

from clapboard import open_dataset
from clapboard.common.files.user_files import dump_yaml, parse_yaml
from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.episodes.settings import AcceptanceRules
from clapboard.errors import ClapboardError
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from clapboard.messages.protocol.marks import Mark, encode_mark
from clapboard.messages.protocol.recorder_status import parse_recorder_status
from clapboard.rollout.bringup import route_through_arbiter
from clapboard.station.bringup import build_device_nodes, build_recorder_node, plan_station
from tests.support.emulators.pedals import KEY_C
from tests.support.emulators.servos import JOINTS
from tests.support.emulators.so101 import EmulatedSo101
from tests.support.station.rollout import LENIENT_GAPS, LENIENT_POLICY, ArbiterClient

pytestmark = pytest.mark.ros

MOBILE_BASE_RIG = """\
features:
  observation.state: {topic: /odometry, joints: [wheel]}
  action: {topic: /cmd_vel, fields: [linear.x], names: [forward]}
policy:
  limits: {forward: {min: -0.5, max: 0.5, max_acceleration: 20}}
  messages: {/cmd_vel: {type: geometry_msgs/Twist}}
  stale_s: 1
  give_up_s: 600
"""
LEADER_TOPIC, FOLLOWER_TOPIC = "leader/joint_states/operator", "follower/joint_states"
POLICY_ANGLE_DEG = 10.0


def start_fake_policy(ros, arbiter_client, action):
    """Publish `action` for the current epoch while `ros` spins. Returns the timer, which can be canceled."""
    from sensor_msgs.msg import JointState

    publisher = ros.create_publisher(JointState, "clapboard/policy/action")
    message = JointState(name=list(action), position=list(action.values()))

    def publish_action():
        message.header.frame_id = str(arbiter_client.control_state.control_epoch)
        publisher.publish(message)

    return ros.node.create_timer(0.03, publish_action)


def test_base_stops_on_policy_timeout_competing_publisher_and_exit(ros, tmp_path):
    from geometry_msgs.msg import Twist

    (tmp_path / "rig.yaml").write_text(MOBILE_BASE_RIG)
    commands, client = ros.collect_messages(Twist, "/cmd_vel"), ArbiterClient(ros)
    arbiter_process = ros.start_node("policy_arbiter", rig=tmp_path / "rig.yaml")

    def wait_for_speed(speed):
        ros.spin_until(lambda: commands and commands[-1].linear.x == speed, f"a speed of {speed}")

    client.wait_for_control("nobody")
    client.request_arming("no action yet")
    policy_timer = start_fake_policy(ros, client, {"forward": 3.0})
    assert not commands
    client.request_arming()
    wait_for_speed(0.5)

    policy_timer.cancel()
    wait_for_speed(0)
    policy_timer.reset()
    wait_for_speed(0.5)

    competing_publisher = ros.node.create_publisher(Twist, "/cmd_vel", 1)
    assert "remap it to /cmd_vel/operator" in client.wait_for_control("nobody").reason
    wait_for_speed(0)
    client.request_arming("another node publishes")
    ros.node.destroy_publisher(competing_publisher)
    client.request_arming()
    wait_for_speed(0.5)

    arbiter_process.stop()
    wait_for_speed(0)


def test_arbiter_refuses_to_start_with_competing_publisher(ros, tmp_path, monkeypatch):
    from geometry_msgs.msg import Twist

    from clapboard.nodes import policy_arbiter
    from clapboard.nodes.support.runtime import NodeRuntime, open_node

    (tmp_path / "rig.yaml").write_text(MOBILE_BASE_RIG)
    monkeypatch.setattr(policy_arbiter, "DISCOVERY_WAIT_S", 0)
    ros.node.create_publisher(Twist, "/cmd_vel", 1)
    with open_node("arbiter", arguments=["--ros-args", "-p", f"rig:={tmp_path / 'rig.yaml'}"]) as node:
        ros.spin_until(lambda: node.count_publishers("/cmd_vel"), "discovery")
        runtime = NodeRuntime(node)
        with pytest.raises(ClapboardError, match="only publisher of commands"):
            policy_arbiter.run_arbiter(runtime)
        runtime.executor.shutdown(timeout_sec=1)


class So101Rollout:
    """Runs the arbiter, the recorder, and the arms and pedal of the emulated `so101`, without its cameras."""

    def __init__(self, ros, so101, output_directory):
        from sensor_msgs.msg import JointState
        from std_msgs.msg import String

        rig = parse_yaml(so101.rig_path.read_text(), "so101").data
        for camera in ("front", "wrist"):
            del rig["features"][f"observation.images.{camera}"], rig["devices"][camera]
        so101.rig_path.write_text(dump_yaml(rig | {"gaps": LENIENT_GAPS, "policy": rig["policy"] | LENIENT_POLICY}))
        station = plan_station(str(so101.rig_path), output_directory, "wave")
        nodes = [station.build_node("policy_arbiter"), *build_device_nodes(station), build_recorder_node(station)]
        self.recording_directory = station.recording_directory
        self.client = ArbiterClient(ros)
        self._ros = ros
        self._processes = [ros.start(*route_through_arbiter(node, station.rig_file.rig).command) for node in nodes]
        self._mark_publisher = ros.create_publisher(String, "clapboard/marks", subscriber_count=2)
        self._statuses = ros.collect_messages(String, "clapboard/recorder", 1)
        self._leader_states = ros.collect_messages(JointState, LEADER_TOPIC, 1)
        self._follower_states = ros.collect_messages(JointState, FOLLOWER_TOPIC, 1)

    @property
    def leader_pan_deg(self):
        return np.degrees(self._leader_states[-1].position[0])

    def wait_for_arms(self):
        """Wait until the leader reports its displaced position, and the arbiter and recorder subscribe to both arms."""
        self._ros.spin_until(lambda: self._follower_states and self._leader_states, "both arms")
        self._ros.spin_until(lambda: self.leader_pan_deg < -6, "the leader's position")
        for topic in (LEADER_TOPIC, FOLLOWER_TOPIC):
            self._ros.spin_until(lambda topic=topic: self._ros.node.count_subscribers(topic) >= 3, topic)

    def wait_for_recorder_and_pedal(self):
        statuses = self._statuses
        self._ros.spin_until(
            lambda: statuses and not parse_recorder_status(statuses[-1].data).timed_out_topics, "the recorder"
        )
        self._ros.spin_until(lambda: self._ros.node.count_publishers("clapboard/handover"), "the pedal")

    def wait_for_pan(self, source, pan_deg):
        """Wait until `source` has moved the follower to `pan_deg`, and then for several more rows."""
        self.client.wait_for_control(source, "following")
        states = self._follower_states
        self._ros.spin_until(lambda: abs(np.degrees(states[-1].position[0]) - pan_deg) < 0.2, "the follower")
        end_s = time.monotonic() + 0.2
        self._ros.spin_until(lambda: time.monotonic() > end_s)

    def publish_mark(self, event):
        """Publish a mark while the policy holds its position, with some rows before and after it."""
        from std_msgs.msg import String

        self.wait_for_pan("policy", POLICY_ANGLE_DEG)
        self._mark_publisher.publish(String(data=encode_mark(Mark(event, time.time_ns()))))
        assert self._mark_publisher.wait_for_all_acked()
        self.wait_for_pan("policy", POLICY_ANGLE_DEG)

    def stop_nodes(self):
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.finish()


def verify_arming_enables_follower_torque(ros, rollout, so101):
    rollout.client.wait_for_control("nobody")
    start_fake_policy(ros, rollout.client, {f"{joint}.pos": POLICY_ANGLE_DEG for joint in JOINTS[:5]})
    rollout.wait_for_arms()
    assert so101.follower.torques == [0] * 6
    rollout.client.request_arming()
    rollout.wait_for_pan("policy", POLICY_ANGLE_DEG)
    assert so101.follower.torques == [1] * 6


def verify_dataset_has_one_ramped_intervention(dataset_directory, leader_pan_deg):
    ((start_row, end_row),) = read_sidecar(dataset_directory).episodes[0].interventions
    pan_deg = open_dataset(dataset_directory).values(0)["action"][:, 0]
    assert 0 < start_row < end_row < len(pan_deg)
    assert pan_deg[:start_row] == pytest.approx(POLICY_ANGLE_DEG)
    assert (np.diff(pan_deg[start_row - 1 : end_row]) <= 1e-4).all()
    assert pan_deg[end_row - 1] == pytest.approx(leader_pan_deg)
    assert (np.diff(pan_deg[end_row - 1 :]) >= -1e-4).all()
    assert pan_deg[-1] == pytest.approx(POLICY_ANGLE_DEG)


def test_pedal_handover_on_so101_is_exported_as_intervention(ros, tmp_path):
    arm_settings = {"stale_s": 10, "rate_hz": 30}
    pedal_settings = {"buttons": {"c": "handover"}}
    with EmulatedSo101(tmp_path, follower=arm_settings, leader=arm_settings, pedal=pedal_settings) as so101:
        rollout = So101Rollout(ros, so101, tmp_path / "out")
        so101.leader.move_to([1900, 2000, 2000, 2000, 2000, 2000])
        verify_arming_enables_follower_torque(ros, rollout, so101)
        rollout.wait_for_recorder_and_pedal()
        rollout.publish_mark("start")
        for source, pan_deg in (("operator", rollout.leader_pan_deg), ("policy", POLICY_ANGLE_DEG)):
            so101.pedal.press(KEY_C)
            rollout.wait_for_pan(source, pan_deg)
        rollout.publish_mark("stop")
        rollout.stop_nodes()

    settings = ExportSettings(tmp_path / "dataset", acceptance=AcceptanceRules(policy_takes="include"), worker_count=1)
    export_dataset([rollout.recording_directory], settings)
    verify_dataset_has_one_ramped_intervention(tmp_path / "dataset", rollout.leader_pan_deg)
