"""Publishes one take of the export workload in real time to `clapboard record --export`."""

import os
import time
from importlib.util import find_spec

from benchmarks import footage
from benchmarks.harness import skip_benchmark
from benchmarks.scale.result import ResultRow
from clapboard import open_dataset
from clapboard.common.arrays import NS_PER_S
from clapboard.messages.serializer import serialize_message

TAKE_DURATION_S = 20
# The devices publish before the take, and after it until the dataset appears, as they do at a station.
LEAD_IN_S = 3
TIMEOUT_S = 60


def measure_incremental_export(work_directory):
    label = f"Last pedal press to a loadable dataset, {TAKE_DURATION_S} s take, three cameras"
    yield ResultRow(label, f"{_measure_stop_to_dataset_s(work_directory):.1f} s", "≤ 5 s")


def _measure_stop_to_dataset_s(work_directory):
    """Return the seconds from the stop mark until a frame at the end of the dataset has been read."""
    if not find_spec("rclpy"):
        skip_benchmark("rclpy is not installed.")
    from sensor_msgs.msg import CompressedImage, JointState
    from std_msgs.msg import String

    from tests.support.ros import open_private_ros

    rig_path, dataset_directory = work_directory / "rig.yaml", work_directory / "dataset"
    rig_path.write_text(footage.RIG)
    camera_jpegs = footage.load_camera_jpegs()
    message_classes = dict.fromkeys(footage.CAMERA_TOPICS.values(), CompressedImage)
    message_classes |= dict.fromkeys(footage.JOINT_TOPICS.values(), JointState) | {f"/{footage.MARKS_TOPIC}": String}
    with open_private_ros(work_directory) as ros:
        os.environ["XDG_CACHE_HOME"] = str(work_directory / "cache")
        options = ("--rig", rig_path, "--out", work_directory / "takes", "--export", dataset_directory)
        record = ros.start_clapboard("record", *options)
        publishers = {
            topic: ros.create_publisher(message_class, topic) for topic, message_class in message_classes.items()
        }
        stop_mark_s = None
        for publish_ns, topic, type_name, fields in _schedule_messages(camera_jpegs):
            time.sleep(max(publish_ns - time.time_ns(), 0) / NS_PER_S)
            publishers[topic].publish(serialize_message(type_name, fields))
            if topic.endswith(footage.MARKS_TOPIC) and '"stop"' in fields["data"]:
                stop_mark_s = time.perf_counter()
            if stop_mark_s and dataset_directory.exists():
                open_dataset(dataset_directory).frame(0, TAKE_DURATION_S * footage.FPS - 2)
                elapsed_s = time.perf_counter() - stop_mark_s
                record.stop()
                return elapsed_s
        raise SystemExit(f"No dataset appeared within {TIMEOUT_S} s:\n{record.output}")


def _schedule_messages(camera_jpegs):
    """Return (publish_ns, topic, type name, fields) in time order, starting one second from now."""
    start_ns = time.time_ns() + NS_PER_S
    device_messages = footage.build_messages(0, LEAD_IN_S + TAKE_DURATION_S + TIMEOUT_S, camera_jpegs, start_ns)
    take_messages = footage.build_messages(0, TAKE_DURATION_S, camera_jpegs, start_ns + LEAD_IN_S * NS_PER_S)

    def is_mark(message):
        _, topic, _, _ = message
        return topic.endswith(footage.MARKS_TOPIC)

    messages = [message for message in device_messages if not is_mark(message)]
    messages += [message for message in take_messages if is_mark(message)]
    return sorted(messages, key=lambda message: message[0])
