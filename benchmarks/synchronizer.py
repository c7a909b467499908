"""Measure the synchronizer's added delay and CPU use over real DDS: python -m benchmarks.synchronizer [--seconds N]

The load is three 30 Hz JPEG cameras, with a state and a command at 100 Hz. The added delay runs from the publication
of the last message that a row needs to the arrival of the row's state, so it includes two trips through DDS.
"""

import argparse
import gc
import struct
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.harness import print_table, skip_benchmark
from clapboard.messages.serializer import serialize_message
from clapboard.timeline.live.buffers import NEAREST_PERIOD_FRACTION
from tests.support.bags import encode_jpeg
from tests.support.ros import open_private_ros

CAMERAS = ("world", "left", "right")
JOINT_NAMES = [f"joint_{index}" for index in range(6)]
FRAME_PERIOD_NS = 33_333_333
CONTROL_PERIOD_NS = 10_000_000
CAMERA_DELAY_NS = 20_000_000
# The cameras are not synchronized: each is exposed this long after the previous one.
CAMERA_PHASE_NS = 7_000_000
WARM_UP_NS = 2 * 10**9
RIG_TEXT = "features:\n" + "".join(f"  observation.images.{name}: {{topic: /{name}}}\n" for name in CAMERAS)
RIG_TEXT += "  observation.state: {topic: /state}\n  action: {topic: /command}\n"


class Publication(NamedTuple):
    """One input message."""

    publish_ns: int
    stamp_ns: int
    topic: str


def build_schedule(duration_s):
    """Return the publications of the warm-up and the following `duration_s`, in order, with times from 0."""
    end_ns = int(duration_s * 1e9) + WARM_UP_NS
    schedule = [
        Publication(ns, ns, topic) for ns in range(0, end_ns, CONTROL_PERIOD_NS) for topic in ("state", "command")
    ]
    for index, camera in enumerate(CAMERAS):
        exposures_ns = range(index * CAMERA_PHASE_NS + 1, end_ns, FRAME_PERIOD_NS)
        schedule += [Publication(ns + CAMERA_DELAY_NS, ns, camera) for ns in exposures_ns]
    return sorted(schedule)


def build_payloads():
    """Return a serialized message for each input topic."""
    jpeg = encode_jpeg(np.random.default_rng(0).integers(0, 255, (200, 280, 3), np.uint8))
    image = serialize_message("sensor_msgs/msg/CompressedImage", {"format": "jpeg", "data": jpeg})
    joints = serialize_message(
        "sensor_msgs/msg/JointState", {"name": JOINT_NAMES, "position": [0.0] * len(JOINT_NAMES)}
    )
    return dict.fromkeys(CAMERAS, image) | {"state": joints, "command": joints}


def find_ready_time_ns(publications, row_ns):
    """Return when the last message needed by the row at `row_ns` was published. `publications` is keyed by topic."""
    min_frame_ns = row_ns - int(NEAREST_PERIOD_FRACTION * FRAME_PERIOD_NS)
    min_stamps_ns = {"state": row_ns} | dict.fromkeys(CAMERAS, min_frame_ns)
    return max(
        next(message.publish_ns for message in publications[topic] if message.stamp_ns >= min_stamp_ns)
        for topic, min_stamp_ns in min_stamps_ns.items()
    )


def compute_delays_ms(states, publications, min_row_ns):
    """Return the added delay of each of the received `states` whose row is later than `min_row_ns`."""
    delays_ms = []
    for state in states:
        seconds, nanoseconds = struct.unpack_from("<iI", state.payload, 4)
        if (row_ns := seconds * 10**9 + nanoseconds) > min_row_ns:
            delays_ms.append((state.receive_ns - find_ready_time_ns(publications, row_ns)) / 1e6)
    return delays_ms


def read_cpu_time_s(pid):
    """Return the user and system CPU time that the process `pid` has used."""
    return sum(psutil.Process(pid).cpu_times()[:2])


def measure_synchronizer(directory, fps, has_subscribers, duration_s):
    """Run the node with `directory`/rig.yaml for `duration_s` after its warm-up, and return one row of the table."""
    from sensor_msgs.msg import CompressedImage, JointState

    from clapboard.nodes.support.subscriptions import SubscriptionManager
    from clapboard.nodes.synchronizer import replace_stamp

    payloads = build_payloads()
    publications, states, start_cpu_s = {topic: [] for topic in payloads}, [], None
    with open_private_ros(directory) as ros:
        node = ros.start_node("synchronizer", rig=directory / "rig.yaml", fps=fps)
        publishers = {
            topic: ros.create_publisher(CompressedImage if topic in CAMERAS else JointState, f"/{topic}")
            for topic in payloads
        }
        outputs = SubscriptionManager(ros.node, ["/clapboard/aligned/*"] if has_subscribers else [])
        gc.freeze()  # A garbage collection in this process would be measured as the node's delay.
        start_ns = time.time_ns()
        for due_ns, stamp_ns, topic in build_schedule(duration_s):
            time.sleep(max(0, start_ns + due_ns - time.time_ns()) / 1e9)
            publications[topic].append(Publication(time.time_ns(), start_ns + stamp_ns, topic))
            publishers[topic].publish(replace_stamp(payloads[topic], start_ns + stamp_ns))
            if start_cpu_s is None and due_ns >= WARM_UP_NS:
                start_cpu_s = read_cpu_time_s(node.pid)
            if topic == "command":
                for subscription, messages in outputs.take_messages():
                    if subscription.name.endswith("/state"):
                        states += messages
        cpu_fraction = (read_cpu_time_s(node.pid) - start_cpu_s) / duration_s
        node.stop()
    delays_ms = compute_delays_ms(states, publications, start_ns + WARM_UP_NS)
    percentiles = [f"{ms:.1f}" for ms in np.percentile(delays_ms, [50, 99, 100])] if delays_ms else ["-"] * 3
    subscribers = "every output" if has_subscribers else "none"
    return [fps, subscribers, len(delays_ms) or "-", *percentiles, f"{cpu_fraction:.1%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8)
    duration_s = parser.parse_args().seconds
    if find_spec("rclpy") is None:
        skip_benchmark("rclpy is not installed.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "rig.yaml").write_text(RIG_TEXT)
        rows = [
            measure_synchronizer(directory, fps, has_subscribers, duration_s)
            for fps, has_subscribers in ((30, True), (100, True), (30, False))
        ]
    print_table(["Rows per second", "Subscribers", "Rows", "Added delay, ms", "p99", "Worst", "Of one core"], rows)


if __name__ == "__main__":
    main()
