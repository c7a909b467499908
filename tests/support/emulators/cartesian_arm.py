"""A SCARA arm under Cartesian teleoperation, with the topics of a ros2_control setup.

python -m tests.support.emulators.cartesian_arm [--commanded]

With --commanded there is no operator, and the arm follows /target_pose and /gripper_command.
"""

import sys
import time
from collections import deque
from contextlib import suppress
from itertools import count

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from clapboard.messages.serializer import serialize_message
from tests.support.bags import encode_jpeg
from tests.support.poses import POSE_STAMPED, SCARA_JOINTS, SCARA_URDF, build_matrix, build_pose_fields

TICK_RATE_HZ = 60
# The arm reaches each target this much later.
TRACKING_DELAY_S = 0.1
LINK_LENGTH_M = 0.3
# The tool's height with the lift at 0.
MAX_HEIGHT_M = 0.3
COMMAND_TOPICS = ("/target_pose", "/gripper_command")
TYPES_BY_TOPIC = {
    "/target_pose": POSE_STAMPED,
    "/gripper_command": "sensor_msgs/msg/JointState",
    "/current_pose": POSE_STAMPED,
    "/joint_states": "sensor_msgs/msg/JointState",
    "/front/image_raw/compressed": "sensor_msgs/msg/CompressedImage",
}


def compute_target(time_s):
    """Return the operator's x, y, z, yaw and gripper opening at `time_s`."""
    waves = np.sin(np.array([1.3, 1.7, 2.1, 1.1, 3.0]) * time_s)
    return [0.35, 0, 0.2, 0, 0.02] + waves * [0.1, 0.15, 0.05, 0.6, 0.02]


def compute_joint_positions(x, y, z, yaw, opening):
    """Return SCARA_JOINTS and the finger, by inverse kinematics."""
    elbow = 2 * np.arccos(np.hypot(x, y) / (2 * LINK_LENGTH_M))
    shoulder = np.arctan2(y, x) - elbow / 2
    return [shoulder, elbow, MAX_HEIGHT_M - z, yaw - shoulder - elbow, opening]


def render_image(state):
    """Return the view from above of the tool in `state`."""
    rgb = np.full((96, 128, 3), 90, np.uint8)
    return cv2.circle(rgb, (round(64 + 300 * state[1]), round(48 + 300 * (state[0] - 0.35))), 9, (230, 60, 40), -1)


def subscribe_to_commands(node):
    """Return an array like that of `compute_target`, which `node` updates with each command that it receives."""
    from geometry_msgs.msg import PoseStamped
    from sensor_msgs.msg import JointState

    target = compute_target(0)

    def on_pose(message):
        position, quaternion = message.pose.position, message.pose.orientation
        rotation = Rotation.from_quat([quaternion.x, quaternion.y, quaternion.z, quaternion.w])
        target[:4] = position.x, position.y, position.z, rotation.as_euler("xyz")[2]

    node.create_subscription(PoseStamped, "/target_pose", on_pose, 1)
    node.create_subscription(JointState, "/gripper_command", lambda message: target.put(4, message.position[0]), 1)
    return target


def build_messages(tick, stamp_ns, state=None):
    """Return the fields of each topic's message at `tick`. The camera publishes at every second one.

    `state` defaults to the operator's delayed target.
    """
    header = {"stamp": stamp_ns, "frame_id": "base_link"}
    target = compute_target(tick / TICK_RATE_HZ)
    state = compute_target(tick / TICK_RATE_HZ - TRACKING_DELAY_S) if state is None else state
    messages = {"/gripper_command": {"header": header, "name": ["finger_joint"], "position": target[4:]}}
    for topic, values in (("/target_pose", target), ("/current_pose", state)):
        # The small tilt makes w change sign, as on a real arm whose tool points down.
        rotation = Rotation.from_euler("xyz", [np.pi + 1e-4 * np.sin(tick / 7), 0, values[3]])
        messages[topic] = {"header": header, "pose": build_pose_fields(build_matrix(values[:3], rotation))}
    names = [*SCARA_JOINTS, "finger_joint"]
    messages["/joint_states"] = {"header": header, "name": names, "position": compute_joint_positions(*state)}
    if tick % 2 == 0:
        image = encode_jpeg(render_image(state))
        messages["/front/image_raw/compressed"] = {"header": header, "format": "jpeg", "data": image}
    return messages


def main():
    import rclpy
    from rclpy.qos import DurabilityPolicy, QoSProfile
    from rclpy.signals import SignalHandlerOptions
    from std_msgs.msg import String

    from clapboard.nodes.support.message_types import load_message_class

    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node = rclpy.create_node("cartesian_arm")
    latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    node.create_publisher(String, "/robot_description", latched_qos).publish(String(data=SCARA_URDF))
    target = subscribe_to_commands(node) if "--commanded" in sys.argv else None
    recent_targets = deque(maxlen=round(TRACKING_DELAY_S * TICK_RATE_HZ))
    publishers = {
        topic: node.create_publisher(load_message_class(type_name), topic, 1000)
        for topic, type_name in TYPES_BY_TOPIC.items()
        if target is None or topic not in COMMAND_TOPICS
    }
    print("Publishing.", flush=True)
    start_ns = time.time_ns()
    with suppress(KeyboardInterrupt):
        for tick in count():
            # A late tick keeps its stamp, so that a busy computer causes no gap.
            stamp_ns = start_ns + tick * 10**9 // TICK_RATE_HZ
            if target is not None:
                for _ in COMMAND_TOPICS:
                    rclpy.spin_once(node, timeout_sec=0)
                recent_targets.append(target.copy())
            messages = build_messages(tick, stamp_ns, recent_targets[0] if recent_targets else None)
            time.sleep(max(stamp_ns - time.time_ns(), 0) / 1e9)
            for topic in messages.keys() & publishers.keys():
                publishers[topic].publish(serialize_message(TYPES_BY_TOPIC[topic], messages[topic]))
    node.destroy_node()
    rclpy.shutdown()


if __name__ == "__main__":
    main()
