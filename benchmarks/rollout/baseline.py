"""A node with the runtimes that Clapboard is compared with. Both block during inference, and play each chunk from its
first action, one action per row. They command the robot directly, so no ramp or speed limit delays them.

`stock` is the loop of lerobot-rollout at its defaults: it runs on a timer, and pairs the latest message of each topic.
`blocking` is Clapboard 0.1.0: it runs on aligned rows, and skips those that arrive during inference.
"""

import math
import time
from collections import deque
from pathlib import Path

import cv2
import numpy as np
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage, JointState
from std_srvs.srv import SetBool

from clapboard.common.names import STATE
from clapboard.messages.protocol.topics import ARBITER_NAME, ARM_SERVICE_PREFIX
from clapboard.nodes.aligned import AlignedIntake
from clapboard.nodes.support.device_runner import set_stamp
from clapboard.nodes.support.runtime import run_node
from clapboard.nodes.support.subscriptions import SubscriptionManager
from clapboard.rollout.observations import ObservationBuilder
from clapboard.rollout.policy_client import PolicyClient
from clapboard.sim import topics
from clapboard.sim.arm import HOME_JOINTS, JOINTS

ROW_POLL_PERIOD_S = 0.004


def iter_latest_observations(runtime, builder):
    """Yield, at the dataset's rate, a function that returns an observation of each topic's latest message."""
    camera_topics = {key: camera.topic for key, camera in builder.rig.cameras.items()}
    subscriptions = SubscriptionManager(runtime.node, [topics.STATE, *camera_topics.values()])
    payloads = {}

    def build_observation():
        observation = {STATE: np.array(deserialize_message(payloads[topics.STATE], JointState).position, np.float32)}
        for key, topic in camera_topics.items():
            jpeg = np.frombuffer(deserialize_message(payloads[topic], CompressedImage).data, np.uint8)
            observation[key] = cv2.cvtColor(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
        return observation

    for _ in runtime.iter_ticks(1 / builder.spec.fps, math.inf):
        for subscription, messages in subscriptions.take_messages():
            payloads[subscription.graph_topic] = messages[-1].payload
        if len(payloads) > len(camera_topics):
            yield build_observation


def iter_aligned_observations(runtime, builder):
    """Yield, for the newest of each group of aligned rows, a function that returns its observation."""
    intake = AlignedIntake(runtime.node, builder.rig, builder.latencies, true_stamps=builder.shared_clock_topics)
    for _ in runtime.iter_ticks(ROW_POLL_PERIOD_S, math.inf):
        if (rows := intake.poll()) and not rows[-1].stale:
            yield lambda: builder.build_observation(rows[-1], intake.aligner.get_column_names)


def run_baseline(runtime):
    """Run the loop that the parameter `loop` names. It is armed through the same service as Clapboard's arbiter."""
    builder = ObservationBuilder(runtime.rig_file, Path(runtime.require_parameter("dataset")))
    loops = {"stock": iter_latest_observations, "blocking": iter_aligned_observations}
    iter_observations = loops[runtime.require_parameter("loop")]
    publisher = runtime.node.create_publisher(JointState, topics.COMMAND, 10)
    actions, is_armed = deque(), False

    def publish_command(positions):
        message = JointState(name=list(JOINTS), position=list(positions))
        set_stamp(message.header, time.time_ns())
        publisher.publish(message)

    def handle_arming_request(request, response):
        nonlocal is_armed
        is_armed = request.data
        actions.clear()
        if is_armed:
            # The arbiter also holds the position once it is armed. This starts the trial before the first inference.
            publish_command(HOME_JOINTS)
        response.success = True
        return response

    checkpoint_directory = Path(runtime.require_parameter("checkpoint"))
    with PolicyClient(checkpoint_directory, builder.spec, Path(runtime.rig_file.rig.lerobot_python)) as policy:
        execution_length = policy.poll_info(None).execution_length
        runtime.node.create_service(SetBool, ARM_SERVICE_PREFIX + ARBITER_NAME, handle_arming_request)
        for build_observation in iter_observations(runtime, builder):
            # Requests are served only here, which lets the first inference start in the same cycle.
            runtime.executor.spin_once(timeout_sec=0)
            if is_armed:
                if not actions:
                    policy.request_chunk([build_observation()], "")
                    actions.extend(policy.poll_chunk(None)[:execution_length].tolist())
                publish_command(actions.popleft())


if __name__ == "__main__":
    run_node("baseline", run_baseline)
