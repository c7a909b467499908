"""The node of a LeRobot device: publishes its values as sensor_msgs/JointState and its images, and commands a robot."""

from array import array
from functools import cache, partial
from typing import Any

from sensor_msgs.msg import CompressedImage, Image

from clapboard.devices.lerobot.driver import LeRobotDriver
from clapboard.devices.lerobot.images import JPEG_ENCODING, encode_image
from clapboard.devices.lerobot.proxy import Reading
from clapboard.interpreter.discovery import find_lerobot_python
from clapboard.nodes.support.device_runner import set_stamp
from clapboard.nodes.support.joint_runner import create_pose_publisher, run_joint_driver
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.rig.devices import LeRobotDevice

IMAGE_QUEUE_DEPTH = 30


def run_lerobot_node(runtime: NodeRuntime) -> None:
    """Drive the device that the `device` parameter names until the node is stopped."""
    node, device, device_name = runtime.node, runtime.get_device(LeRobotDevice), runtime.require_parameter("device")
    python = find_lerobot_python(runtime.rig_file.rig.lerobot_python)
    publish_pose = None if device.role == "camera" else create_pose_publisher(node, device.topic)
    # A robot's cameras are known only once it has connected.
    get_image_publisher = cache(partial(node.create_publisher, qos_profile=IMAGE_QUEUE_DEPTH))

    def publish_reading(names: list[str], reading: Reading) -> None:
        if publish_pose and names:
            publish_pose(names, reading.stamp_ns, reading.values)
        for key, pixels in reading.images.items():
            image = encode_image(device_name, device, key, pixels)
            message: Any
            if image.encoding == JPEG_ENCODING:
                message = CompressedImage(format=image.encoding)
            else:
                message = Image(encoding=image.encoding, width=image.width, height=image.height)
                message.step = len(image.data) // image.height
            set_stamp(message.header, reading.stamp_ns)
            message.header.frame_id, message.data = key or device_name, array("B", image.data)
            get_image_publisher(message.__class__, image.topic).publish(message)

    run_joint_driver(runtime, device.commands, partial(LeRobotDriver, device, python, publish_reading))


def main() -> None:
    """Run the node as a process."""
    run_node("lerobot", run_lerobot_node)


if __name__ == "__main__":
    main()
