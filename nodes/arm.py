"""The arm node: publishes the pose of a leader or a follower as sensor_msgs/JointState, and commands a follower."""

from functools import partial

from clapboard.devices.arms.driver import ArmDriver
from clapboard.nodes.support.device_runner import get_rig_directory
from clapboard.nodes.support.joint_runner import create_pose_publisher, run_joint_driver
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.rig.devices import ArmDevice


def run_arm_node(runtime: NodeRuntime) -> None:
    """Drive the arm that the `device` parameter names until the node is stopped."""
    arm, arm_name = runtime.get_device(ArmDevice), runtime.require_parameter("device")
    publish_pose = partial(create_pose_publisher(runtime.node, arm.topic), arm.joints)
    run_joint_driver(runtime, arm.commands, partial(ArmDriver, arm_name, arm, get_rig_directory(runtime), publish_pose))


def main() -> None:
    """Run the node as a process."""
    run_node("arm", run_arm_node)


if __name__ == "__main__":
    main()
