"""The nodes of a recorder load test: the publisher, a baseline recorder, and recorders with emulated conditions.

python -m tests.support.recorder_load.programs PROGRAM --ros-args -p NAME:=VALUE
"""

import json
import os
import struct
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from clapboard.messages.serializer import serialize_message

CAMERA_TOPICS = ("/cam/a", "/cam/b", "/cam/c")
JOINT_TOPICS = ("/joint_states", "/joint_command")
MARKS_TOPIC = "/clapboard/marks"
JOINTS = [f"joint_{index}" for index in range(7)]
FPS = 30
DEFAULT_JOINT_HZ = 1000
TAKE_DURATION_S, PAUSE_DURATION_S = 0.4, 0.1
RIG_TEXT = f"""fps: {FPS}
features:
  observation.images.a: {{topic: /cam/a}}
  observation.images.b: {{topic: /cam/b}}
  observation.images.c: {{topic: /cam/c}}
  observation.state: {{topic: /joint_states, joints: {JOINTS}}}
  action: {{topic: /joint_command, joints: {JOINTS}}}
"""
# The publisher prints this line when it starts to publish.
READY_LINE = "subscribed"
CDR_HEADER = b"\0\1\0\0"
STAMP = struct.Struct("<iI")


class _Stream(NamedTuple):
    publisher: Any
    # An endless cycle of serialized messages, each without CDR_HEADER and its stamp.
    bodies: Iterator[bytes]
    rate_hz: int


def iter_textured_images(width, height, count=4):
    """Yield images that compress about as well as camera footage: to 70 kB at 640x480."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        coarse = generator.integers(0, 256, (height // 10, width // 10, 3), np.uint8)
        yield cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def encode_jpeg(image):
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()


def spin_until_stopped(runtime):
    """Run the node's callbacks until it gets a stop signal."""
    while not runtime.stopping.is_set():
        runtime.executor.spin_once(timeout_sec=0.1)


def _build_image_fields(is_raw):
    """Return the fields of a few 720p Image messages if `is_raw`, and otherwise of 640x480 CompressedImage messages."""
    if is_raw:
        shape = {"width": 1280, "height": 720, "step": 3840, "encoding": "rgb8"}
        return [{"data": image.tobytes(), **shape} for image in iter_textured_images(1280, 720)]
    return [{"format": "jpeg", "data": encode_jpeg(image)} for image in iter_textured_images(640, 480)]


def _create_streams(runtime):
    """Return a stream for each topic, as the parameters `reliable`, `raw`, `cameras` and `joint_hz` specify."""
    from rclpy.qos import QoSProfile, qos_profile_sensor_data
    from sensor_msgs.msg import CompressedImage, Image, JointState

    qos = QoSProfile(depth=4000) if runtime.get_parameter("reliable", False) else qos_profile_sensor_data
    generator = np.random.default_rng(0)
    poses = [{"name": JOINTS, "position": generator.normal(size=len(JOINTS))} for _ in range(997)]
    is_raw = runtime.get_parameter("raw", False)
    camera_topics = CAMERA_TOPICS if runtime.get_parameter("cameras", True) else ()
    groups = [
        (camera_topics, Image if is_raw else CompressedImage, _build_image_fields(is_raw), FPS),
        (JOINT_TOPICS, JointState, poses, runtime.get_parameter("joint_hz", DEFAULT_JOINT_HZ)),
    ]
    streams = {}
    for topics, message_class, messages, rate_hz in groups:
        # Serialized in advance, so that the publisher leaves the CPU to the recorders.
        type_name = f"sensor_msgs/msg/{message_class.__name__}"
        bodies = [serialize_message(type_name, fields)[len(CDR_HEADER) + STAMP.size :] for fields in messages]
        for topic in topics:
            streams[topic] = _Stream(runtime.node.create_publisher(message_class, topic, qos), cycle(bodies), rate_hz)
    return streams


def publish_load(runtime):
    """Publish three cameras and two joint topics, and with the parameter `marks` also short takes, until stopped.

    It starts when each topic has `subscribers` subscribers. At the end it prints JSON with the number of messages
    that it sent per topic, and the time of each stop mark.
    """
    from std_msgs.msg import String

    streams = _create_streams(runtime)
    publishers = [stream.publisher for stream in streams.values()]
    mark_publisher = None
    if runtime.get_parameter("marks", False):
        mark_publisher = runtime.node.create_publisher(String, MARKS_TOPIC, 100)
        publishers.append(mark_publisher)
    subscriber_count = runtime.get_parameter("subscribers", 1)
    for _ in runtime.iter_ticks(0.02):
        if all(publisher.get_subscription_count() >= subscriber_count for publisher in publishers):
            break
    # A best-effort reader may discover the match later than its writer does.
    time.sleep(0.3)
    print(READY_LINE, flush=True)

    sent_counts, stop_times_ns, is_take_open = dict.fromkeys(streams, 0), [], False
    # In this order, so that a delay between the two reads cannot give a message a timestamp in the future.
    start_ns, start_s = time.time_ns(), time.monotonic()
    for _ in runtime.iter_ticks(0.001):
        elapsed_s = time.monotonic() - start_s
        for topic, (publisher, bodies, rate_hz) in streams.items():
            while sent_counts[topic] <= elapsed_s * rate_hz:
                stamp = divmod(start_ns + sent_counts[topic] * 10**9 // rate_hz, 10**9)
                publisher.publish(CDR_HEADER + STAMP.pack(*stamp) + next(bodies))
                sent_counts[topic] += 1
        if mark_publisher and is_take_open != (elapsed_s % (TAKE_DURATION_S + PAUSE_DURATION_S) > PAUSE_DURATION_S):
            is_take_open = not is_take_open
            mark = {"event": "start" if is_take_open else "stop", "task": "wave"}
            mark_publisher.publish(String(data=json.dumps(mark)))
            if not is_take_open:
                stop_times_ns.append(time.time_ns())
    # Messages that are still in transit are lost when their publisher is destroyed.
    time.sleep(0.5)
    print(json.dumps({"sent_counts": sent_counts, "stop_times_ns": stop_times_ns}), flush=True)


def record_baseline(runtime):
    """Record to the parameter `out` in the conventional way: deserialize in callbacks, write with mcap-ros2-support."""
    from mcap_ros2.writer import Writer
    from rclpy.qos import qos_profile_sensor_data
    from sensor_msgs.msg import CompressedImage, JointState

    from clapboard.nodes.support.message_types import build_schema_text

    with Writer(runtime.require_parameter("out")) as writer:
        for topics, message_class in ((CAMERA_TOPICS, CompressedImage), (JOINT_TOPICS, JointState)):
            type_name = f"sensor_msgs/msg/{message_class.__name__}"
            schema = writer.register_msgdef(type_name, build_schema_text(type_name))
            for topic in topics:
                callback = _build_write_callback(writer, topic, schema)
                runtime.node.create_subscription(message_class, topic, callback, qos_profile_sensor_data)
        spin_until_stopped(runtime)


def _build_write_callback(writer, topic, schema):
    def write_message(message):
        if hasattr(message, "data"):
            message = {"header": message.header, "format": message.format, "data": message.data.tobytes()}
        writer.write_message(topic, schema, message)

    return write_message


def record_with_disk_stalls(runtime):
    """Run Clapboard's recorder. Its writes and syncs block while the file in the parameter `stall_file` exists."""
    from clapboard.nodes.recorder import Recorder

    stall_file = Path(runtime.require_parameter("stall_file"))

    def call_after_stall(function, *arguments):
        while stall_file.exists():
            time.sleep(0.01)
        return function(*arguments)

    os.writev, os.fsync = partial(call_after_stall, os.writev), partial(call_after_stall, os.fsync)
    Recorder(runtime).run()


def record_with_emulation(runtime):
    """Run Clapboard's recorder with the message metadata that the parameter `middleware` names."""
    from clapboard.nodes.recorder import Recorder
    from tests.support.emulators.middleware import emulate_middleware

    emulate_middleware(runtime.require_parameter("middleware"))
    Recorder(runtime).run()


PROGRAMS = {
    program.__name__: program
    for program in (publish_load, record_baseline, record_with_disk_stalls, record_with_emulation)
}

if __name__ == "__main__":
    from clapboard.nodes.support.runtime import run_node

    run_node(sys.argv[1], PROGRAMS[sys.argv[1]])
