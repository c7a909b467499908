"""The camera node: publishes a camera's own JPEG bytes or raw images, with the driver's timestamps."""

import os
from array import array
from typing import TYPE_CHECKING, Any

from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from clapboard.devices.cameras.camera_info import find_camera_info_fields
from clapboard.messages.protocol.topics import get_camera_info_topic
from clapboard.nodes.support.device_runner import get_rig_directory, run_driver, set_stamp
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.rig.devices import CameraDevice

if TYPE_CHECKING:
    from clapboard.devices.cameras.capture import CameraFrame

IMAGE_QUEUE_DEPTH = 30
CAMERA_INFO_PERIOD_NS = 1_000_000_000
# Defaults for variables that the user has not set.
OPENCV_ENVIRONMENT = {
    # The driver reports each error once. OpenCV would log it at every attempt to reconnect.
    "OPENCV_LOG_LEVEL": "SILENT",
    "OPENCV_FFMPEG_LOGLEVEL": "-8",
    "OPENCV_FOR_THREADS_NUM": "1",
}


class CameraInfoPublisher:
    """Publishes a latched CameraInfo with the given `fields` beside `image_topic`."""

    def __init__(self, runtime: NodeRuntime, camera_name: str, image_topic: str, fields: dict[str, Any]) -> None:
        self._log, self._camera_name = runtime.log, camera_name
        latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._publisher = runtime.node.create_publisher(CameraInfo, get_camera_info_topic(image_topic), latched_qos)
        self._calibrated_size = (fields["width"], fields["height"])
        self._message = CameraInfo(**{key: value for key, value in fields.items() if key not in ("width", "height")})
        self._message.header.frame_id = camera_name
        self._last_stamp_ns = 0

    def publish_if_due(self, frame: "CameraFrame") -> None:
        """Publish with the timestamp of `frame`, once per CAMERA_INFO_PERIOD_NS and only at the calibrated size."""
        if abs(frame.stamp_ns - self._last_stamp_ns) < CAMERA_INFO_PERIOD_NS:
            return
        self._last_stamp_ns = frame.stamp_ns
        if (frame.width, frame.height) != self._calibrated_size:
            sizes = "calibrated at {}x{} and runs at {}x{}".format(*self._calibrated_size, frame.width, frame.height)
            self._log.warning(f"No camera_info: {self._camera_name} was {sizes}. Calibrate it again.", once=True)
            return
        self._message.width, self._message.height = frame.width, frame.height
        set_stamp(self._message.header, frame.stamp_ns)
        self._publisher.publish(self._message)


def run_camera_node(runtime: NodeRuntime) -> None:
    """Publish the camera that the `device` parameter names until the node is stopped."""
    camera, camera_name = runtime.get_device(CameraDevice), runtime.require_parameter("device")
    os.environ.update({**OPENCV_ENVIRONMENT, **os.environ})
    # OpenCV reads some of those variables when it is imported.
    from clapboard.devices.cameras.driver import CameraDriver

    is_compressed = camera.format == "mjpeg"
    message = CompressedImage(format="jpeg") if is_compressed else Image(encoding="bgr8")
    message.header.frame_id = camera_name
    publisher = runtime.node.create_publisher(type(message), camera.topic, IMAGE_QUEUE_DEPTH)
    info_fields = find_camera_info_fields(camera, runtime.rig_file)
    info_publisher = CameraInfoPublisher(runtime, camera_name, camera.topic, info_fields) if info_fields else None

    def publish_frame(frame: "CameraFrame") -> None:
        set_stamp(message.header, frame.stamp_ns)
        # rclpy validates any other sequence type byte by byte.
        message.data = array("B", frame.data)
        if not is_compressed:
            message.width, message.height, message.step = frame.width, frame.height, 3 * frame.width
        publisher.publish(message)
        if info_publisher:
            info_publisher.publish_if_due(frame)

    run_driver(runtime, CameraDriver(camera, get_rig_directory(runtime), publish_frame))


def main() -> None:
    """Run the node as a process."""
    run_node("camera", run_camera_node)


if __name__ == "__main__":
    main()
