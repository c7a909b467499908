"""The synchronizer node: publishes live the rows that export would produce. A row's messages share one stamp."""

import re
import struct
import time
from array import array
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from builtin_interfaces.msg import Time
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node
from sensor_msgs.msg import Image, JointState

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.common.files.user_files import read_text
from clapboard.common.names import normalize_topic
from clapboard.errors import ClapboardError, format_choices
from clapboard.nodes.aligned import AlignedIntake
from clapboard.nodes.support.message_types import load_message_class
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.rig.calibration import Latency
from clapboard.rig.features import Camera
from clapboard.rig.loader import parse_calibration
from clapboard.rig.model import MAX_FPS
from clapboard.timeline.live.camera_buffer import LiveFrame
from clapboard.timeline.live.health import StreamHealth
from clapboard.timeline.live.rows import LiveRow, format_timeout

POLICIES = ("aligned", "approximate")
# The polling period while an output has a subscriber, and while only diagnostics are published.
ACTIVE_POLL_PERIOD_S = 0.003
IDLE_POLL_PERIOD_S = 0.25
DIAGNOSTICS_PERIOD_S = 1.0
OUTPUT_QUEUE_DEPTH = 30
DIAGNOSTICS_QUEUE_DEPTH = 10
# These types start with a header, so they can be republished without deserializing them.
PASSTHROUGH_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
# In a CDR message that starts with a header, the stamp follows the 4-byte encapsulation header.
STAMP_START_OFFSET, STAMP_END_OFFSET = 4, 12


@cache
def get_aligned_topic(feature: str) -> str:
    """Return the relative output topic of `feature`, such as clapboard/aligned/observation/state.

    Characters that ROS does not allow become `_`, and a token that does not start with a letter gets the prefix `x`.
    """
    tokens = (re.sub(r"_+", "_", re.sub(r"\W", "_", token, flags=re.ASCII)) for token in feature.split("."))
    return "/".join(["clapboard/aligned", *(token if token[:1].isalpha() else f"x{token}" for token in tokens)])


def replace_stamp(payload: bytes | memoryview, stamp_ns: int) -> bytes:
    """Return a copy of the CDR message `payload`, which must start with a header, with its stamp set to `stamp_ns`."""
    is_little_endian = payload[1] & 1
    stamp = struct.pack("<iI" if is_little_endian else ">iI", *divmod(stamp_ns, NS_PER_S))
    return b"".join([payload[:STAMP_START_OFFSET], stamp, memoryview(payload)[STAMP_END_OFFSET:]])


class RowPublishers:
    """One publisher per feature. No message is built for a feature without a subscriber."""

    def __init__(self, node: Node, intake: AlignedIntake) -> None:
        self._node, self._intake, self._rig = node, intake, intake.aligner.rig
        self._publishers = {
            feature: node.create_publisher(JointState, get_aligned_topic(feature), OUTPUT_QUEUE_DEPTH)
            for feature in self._rig.sources
        }
        # The cameras whose messages are republished with only the stamp changed.
        self._passthrough_features: set[str] = set()
        self.subscribed_features: set[str] = set()

    def update_subscribers(self) -> None:
        """Create the publisher of each camera whose input type is now known, and refresh `subscribed_features`."""
        for feature, camera in self._rig.cameras.items():
            subscription = self._intake.subscriptions.subscriptions.get(normalize_topic(camera.topic))
            if subscription and feature not in self._publishers:
                self._create_camera_publisher(feature, camera, subscription.type_name)
        self.subscribed_features = {
            feature for feature, publisher in self._publishers.items() if publisher.get_subscription_count()
        }

    def publish_row(self, row: LiveRow) -> None:
        """Publish the subscribed features of `row`, or nothing if one of its images cannot be decoded."""
        stamp = Time(sec=row.time_ns // NS_PER_S, nanosec=row.time_ns % NS_PER_S)
        messages: dict[str, Any] = {}
        for feature in self.subscribed_features:
            if feature in self._passthrough_features:
                messages[feature] = replace_stamp(row.frames[feature].payload, row.time_ns)
            elif feature in row.frames:
                if (image := _build_image_message(row.frames[feature], self._rig.cameras[feature])) is None:
                    return
                image.header.stamp, messages[feature] = stamp, image
            elif feature in row.values:
                state = messages[feature] = JointState(name=self._intake.aligner.get_column_names(feature))
                state.header.stamp, state.position = stamp, array("d", row.values[feature].tolist())
        for feature, message in messages.items():
            self._publishers[feature].publish(message)

    def _create_camera_publisher(self, feature: str, camera: Camera, input_type_name: str) -> None:
        message_class = Image
        if input_type_name in PASSTHROUGH_IMAGE_TYPES and not (camera.crop or camera.rotate or camera.resize):
            self._passthrough_features.add(feature)
            message_class = load_message_class(input_type_name)
        topic = get_aligned_topic(feature) + ("" if message_class is Image else "/compressed")
        self._publishers[feature] = self._node.create_publisher(message_class, topic, OUTPUT_QUEUE_DEPTH)


def _build_image_message(frame: LiveFrame, camera: Camera) -> Image | None:
    """Return `frame` as rgb8 with the crop, rotation and size of `camera`, or None if it cannot be decoded."""
    # Imported here because the image libraries are slow to load, and passthrough cameras do not need them.
    from clapboard.images.convert import decode_rgb
    from clapboard.images.headers import UnreadableImageError

    try:
        rgb = decode_rgb(frame.image, camera)
    except UnreadableImageError:
        return None
    height, width = rgb.shape[:2]
    return Image(height=height, width=width, encoding="rgb8", step=3 * width, data=array("B", rgb.tobytes()))


class DiagnosticsPublisher:
    """Publishes the row rate, and each stream's rate, age, skew and clock, on /diagnostics."""

    def __init__(self, node: Node, intake: AlignedIntake) -> None:
        self._node, self._intake = node, intake
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", DIAGNOSTICS_QUEUE_DEPTH)
        self._start_period()

    def count_row(self, row: LiveRow) -> None:
        """Add `row` to the statistics of the current period."""
        if not row.stale:
            self._valid_row_count += 1
        self._stale_reasons.update(dict.fromkeys(row.stale))
        for feature, age_ns in row.ages_ns.items():
            self._max_skews_ns[feature] = max(self._max_skews_ns.get(feature, 0), abs(age_ns))

    def publish_if_due(self) -> None:
        """Publish and reset the statistics if DIAGNOSTICS_PERIOD_S has elapsed."""
        if (elapsed_s := time.monotonic() - self._period_start_s) < DIAGNOSTICS_PERIOD_S:
            return
        stream_statuses = map(self._build_stream_status, self._intake.aligner.compute_stream_health(time.time_ns()))
        message = DiagnosticArray(status=[self._build_rows_status(elapsed_s), *stream_statuses])
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)
        self._start_period()

    def _start_period(self) -> None:
        self._period_start_s = time.monotonic()
        self._valid_row_count = 0
        # A dictionary is used as an ordered set.
        self._stale_reasons: dict[str, None] = {}
        self._max_skews_ns: dict[str, int] = {}

    def _build_rows_status(self, elapsed_s: float) -> DiagnosticStatus:
        warnings = list(self._stale_reasons)
        warnings += [f"{topic}: {error}" for topic, error in self._intake.subscriptions.errors.items()]
        if not warnings and not self._valid_row_count:
            warnings.append("no rows")
        values = {"rate_hz": f"{self._valid_row_count / elapsed_s:.1f}"}
        return self._build_status("rows", values, warning="; ".join(warnings))

    def _build_stream_status(self, health: StreamHealth) -> DiagnosticStatus:
        clock = health.clock
        durations_ns = {
            "age_ms": health.age_ns,
            "skew_ms": self._max_skews_ns.get(health.feature),
            "latency_ms": health.latency_ns,
            "delay_ms": clock.delay_ns if clock else None,
            "clock_offset_ms": clock.offset_ns if clock else None,
        }
        values = {"topic": health.topic, "rate_hz": f"{health.rate_hz:.1f}", "clock": clock.kind if clock else ""}
        values |= {key: f"{value / NS_PER_MS:.1f}" for key, value in durations_ns.items() if value is not None}
        return self._build_status(
            f"{health.feature} ({health.topic})",
            values,
            warning=format_timeout(health.topic) if health.is_timed_out else health.clock_warning,
            info=clock.describe_correction() if clock else "",
        )

    def _build_status(self, name: str, values: Mapping[str, str], warning: str, info: str = "") -> DiagnosticStatus:
        """Return a WARN status with the message `warning`, or if that is empty, an OK status with `info`."""
        return DiagnosticStatus(
            level=DiagnosticStatus.WARN if warning else DiagnosticStatus.OK,
            name=f"{self._node.get_fully_qualified_name()}: {name}",
            message=warning or info or "ok",
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )


def _load_latencies(runtime: NodeRuntime) -> dict[str, Latency]:
    """Return the latencies from the file in the parameter `calibration`, or else from the rig's calibration."""
    if not (path := runtime.get_parameter("calibration", "")):
        return runtime.rig_file.calibration.latency
    return parse_calibration(read_text(Path(path).expanduser()), path).latency


def _create_intake(runtime: NodeRuntime) -> AlignedIntake:
    """Return the source of rows that the parameter `policy` selects."""
    rig, policy = runtime.rig_file.rig, runtime.get_parameter("policy", POLICIES[0])
    if policy not in POLICIES:
        raise ClapboardError(f"There is no policy '{policy}'.", advice=format_choices(policy, POLICIES, "policies"))
    if policy == "approximate":
        from clapboard.nodes.support.approximate_sync import ApproximateTimeIntake

        queue_size, slop_s = runtime.get_parameter("queue_size", 30), runtime.get_parameter("slop", 0.02)
        return ApproximateTimeIntake(runtime.node, rig, queue_size, slop_s)
    if not 0 < (fps := runtime.get_parameter("fps", float(rig.fps))) <= MAX_FPS:
        raise ClapboardError(f"The parameter 'fps' is {fps:g}.", advice=f"Give a rate above 0 and up to {MAX_FPS}.")
    return AlignedIntake(runtime.node, rig, _load_latencies(runtime), fps)


def run_synchronizer(runtime: NodeRuntime) -> None:
    """Publish aligned rows and diagnostics until the node is stopped."""
    intake = _create_intake(runtime)
    intake.subscriptions.waits_for_recorder = runtime.get_parameter("wait_for_recorder", False)
    publishers, diagnostics = RowPublishers(runtime.node, intake), DiagnosticsPublisher(runtime.node, intake)
    for _ in runtime.iter_ticks(IDLE_POLL_PERIOD_S):
        publishers.update_subscribers()
        tick_end_s = time.monotonic() + IDLE_POLL_PERIOD_S
        while True:
            poll_start_s = time.monotonic()
            for row in intake.poll():
                diagnostics.count_row(row)
                if publishers.subscribed_features and not row.stale:
                    publishers.publish_row(row)
            if not publishers.subscribed_features or poll_start_s >= tick_end_s:
                break
            time.sleep(max(0.0, poll_start_s + ACTIVE_POLL_PERIOD_S - time.monotonic()))
        diagnostics.publish_if_due()


def main() -> None:
    run_node("synchronizer", run_synchronizer)


if __name__ == "__main__":
    main()
