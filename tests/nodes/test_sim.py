"""The simulator node over real DDS."""

import signal
import time

import numpy as np
import pytest

from clapboard.messages.protocol.marks import parse_mark
from clapboard.sim import topics
from clapboard.sim.arm import HOME_JOINTS, JOINTS
from clapboard.sim.render import SimCamera
from clapboard.sim.runner import plan_takes, run_scripted_takes
from clapboard.sim.world import TICK_NS
from tests.support.sim_frames import find_best_offset_ms

pytestmark = pytest.mark.ros

REST_S = 0.3
CAMERA_LATENCY_MS = 90


def get_stamp_ns(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def record_take_with_stall(ros):
    """Run one take, suspending the node for 0.5 s in the middle. Returns its states, wrist images and two marks."""
    from rclpy.node import Node
    from sensor_msgs.msg import CompressedImage, JointState
    from std_msgs.msg import String

    states = ros.collect_messages(JointState, topics.STATE)
    images = ros.collect_messages(CompressedImage, topics.CAMERAS["wrist"])
    node = ros.start_node(
        "sim", "/sim", rig="sim", device="sim", takes=1, rest_s=REST_S, camera_latency_ms=CAMERA_LATENCY_MS
    )
    ros.spin_until(lambda: states and images)
    # The take starts when a recorder appears, and any non-Clapboard subscriber to the marks counts as one.
    listener, marks = Node("listener", context=ros.node.context), []
    listener.create_subscription(String, topics.MARKS, lambda message: marks.append(parse_mark(message.data, 0)), 10)
    ros.node.executor.add_node(listener)
    ros.spin_until(lambda: marks and get_stamp_ns(states[-1]) > marks[0].stamp_ns + 10**9)
    node.send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    node.send_signal(signal.SIGCONT)
    ros.spin_until(lambda: len(marks) == 2 and min(map(get_stamp_ns, (states[-1], images[-1]))) > marks[1].stamp_ns)
    assert "1 of 1" in node.finish()
    listener.destroy_node()
    return states, images, marks


def test_sim_node_after_stall_keeps_correct_stamps(ros):
    states, images, (start_mark, stop_mark) = record_take_with_stall(ros)
    ticks = list(run_scripted_takes(plan_takes(1, 0), 0, REST_S))
    origin_ns = start_mark.stamp_ns - TICK_NS * next(index for index, tick in enumerate(ticks) if tick.mark)

    take_states = [state for state in states if start_mark.stamp_ns <= get_stamp_ns(state) <= stop_mark.stamp_ns]
    assert set(np.diff([get_stamp_ns(state) for state in take_states])) == {TICK_NS}
    for state in take_states:
        assert state.position == pytest.approx(ticks[(get_stamp_ns(state) - origin_ns) // TICK_NS].state.joints)

    camera = SimCamera("wrist", noise=0)
    stalled_images = [image for image in images if 1.0 < (get_stamp_ns(image) - start_mark.stamp_ns) / 1e9 < 1.7]
    assert len(stalled_images) >= 20
    for image in stalled_images[::3]:
        exposure_ns = get_stamp_ns(image) - origin_ns - CAMERA_LATENCY_MS * 10**6
        assert find_best_offset_ms(image.data, camera, ticks, exposure_ns, (-4, 0, 4)) == 0


def test_sim_node_without_operator_follows_only_valid_commands(ros):
    from sensor_msgs.msg import JointState
    from std_msgs.msg import Bool

    states, results = ros.collect_messages(JointState, topics.STATE), ros.collect_messages(Bool, topics.SUCCESS)
    node = ros.start_node("sim", "/sim", rig="sim", device="sim", operator=False, trial_s=0.8, rest_s=0.2)
    commands = ros.create_publisher(JointState, topics.COMMAND)
    commands.publish(JointState(name=["shoulder"], position=[float("nan")]))
    node.wait_for_output("Ignored a command")
    ros.spin_until(lambda: states)
    assert states[-1].position == pytest.approx(HOME_JOINTS)

    expected = [angle + 0.1 for angle in HOME_JOINTS]
    commands.publish(JointState(name=list(JOINTS)[::-1], position=expected[::-1]))
    ros.spin_until(lambda: results and any(state.position == pytest.approx(expected, abs=1e-4) for state in states))
    assert results[0].data is False
    node.stop()
