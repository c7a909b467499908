"""The ROS interface of a leader or follower: its pose, and a follower's commands, arming service and status."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rclpy.node import Node
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import JointState
from std_msgs.msg import String
from std_srvs.srv import SetBool

from clapboard.devices.joint_commands import CommandReader, JointCommand
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.follower_status import FollowerStatus, encode_follower_status
from clapboard.messages.protocol.topics import ARM_SERVICE_PREFIX, FOLLOWER_STATUS_TOPIC
from clapboard.nodes.support.device_runner import run_driver, set_stamp
from clapboard.nodes.support.runtime import NodeRuntime
from clapboard.nodes.support.subscriptions import BEST_EFFORT_QOS, PolledSubscription

if TYPE_CHECKING:
    from clapboard.devices.arms.driver import ArmDriver
    from clapboard.devices.lerobot.driver import LeRobotDriver

STATE_QUEUE_DEPTH = 200
COMMAND_QUEUE_DEPTH = 100
STATUS_QUEUE_DEPTH = 20


def create_pose_publisher(node: Node, topic: str) -> Callable[[Sequence[str], int, list[float]], None]:
    """Return a function that publishes (joint names, stamp_ns, positions) on `topic`, as JointState."""
    state, publisher = JointState(), node.create_publisher(JointState, topic, STATE_QUEUE_DEPTH)

    def publish_pose(names: Sequence[str], stamp_ns: int, pose: list[float]) -> None:
        set_stamp(state.header, stamp_ns)
        state.name, state.position = list(names), array("d", pose)
        publisher.publish(state)

    return publish_pose


def run_joint_driver(
    runtime: NodeRuntime,
    command_topic: str | None,
    create_driver: "Callable[[CommandReader], ArmDriver | LeRobotDriver]",
) -> None:
    """Run a driver until the node is stopped. With a `command_topic` it is a follower, which can be armed."""
    if not command_topic:
        run_driver(runtime, create_driver(tuple))
        return
    node, arm_name = runtime.node, runtime.require_parameter("device")
    driver = create_driver(_subscribe_to_commands(node, command_topic))
    node.create_service(SetBool, ARM_SERVICE_PREFIX + arm_name, partial(_handle_arming_request, driver))
    status_publisher = node.create_publisher(String, FOLLOWER_STATUS_TOPIC, STATUS_QUEUE_DEPTH)

    def publish_status() -> None:
        status = FollowerStatus(arm_name=arm_name, command_topic=command_topic, mode=driver.mode)
        status_publisher.publish(String(data=encode_follower_status(status)))

    run_driver(runtime, driver, on_poll=publish_status)


def _subscribe_to_commands(node: Node, command_topic: str) -> CommandReader:
    """Return a function that polls `command_topic`, and raises ClapboardError while it has several publishers.

    The driver's thread calls it just before each step, which has less latency and costs less CPU than a callback.
    """
    subscription = PolledSubscription(
        node, command_topic, command_topic, "sensor_msgs/msg/JointState", COMMAND_QUEUE_DEPTH
    )
    subscription.subscribe(BEST_EFFORT_QOS)
    graph_topic = node.resolve_topic_name(command_topic)

    def take_commands() -> list[JointCommand]:
        states = [deserialize_message(message.payload, JointState) for message in subscription.take_messages()]
        if (publisher_count := node.count_publishers(graph_topic)) > 1:
            raise ClapboardError(
                f"{publisher_count} nodes publish commands on {graph_topic}, and the limit is 1 "
                "(does another station need a namespace?)"
            )
        return [JointCommand(state.name, state.position) for state in states]

    return take_commands


def _handle_arming_request(driver: "ArmDriver | LeRobotDriver", request: Any, response: Any) -> Any:
    """Serve one std_srvs/SetBool call. The response's message gives the reason for a failure."""
    try:
        driver.set_armed(request.data)
    except ClapboardError as error:
        response.success, response.message = False, str(error)
    else:
        response.success, response.message = True, "Armed." if request.data else "Disarmed, and holding its pose."
    return response
