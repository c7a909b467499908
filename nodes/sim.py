"""The simulator node: publishes the PushCube rig on ROS topics in real time.

Each message is stamped with its scheduled simulation time. On a loaded computer, messages are delivered late, as a
real robot's are, but their stamps stay correct.
"""

import math
import time
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import cv2
from rclpy.duration import Duration
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage, JointState
from std_msgs.msg import Bool, String

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.common.clock_pair import read_clock_pair
from clapboard.common.files.user_files import Document, validate_document
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.marks import encode_mark
from clapboard.messages.protocol.recorder_status import parse_recorder_status
from clapboard.messages.protocol.topics import MARKS_TOPIC, RECORDER_STATUS_TOPIC
from clapboard.messages.streams import ReceivedMessage
from clapboard.nodes.support.device_runner import set_stamp
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.nodes.support.subscriptions import SubscriptionManager
from clapboard.rig.sim import SimDevice
from clapboard.sim import topics
from clapboard.sim.arm import JOINTS, Joints
from clapboard.sim.render import VIEWS, SimCamera
from clapboard.sim.runner import Tick, plan_takes, run_commanded_trials, run_scripted_takes
from clapboard.sim.world import CAMERA_HZ, CONTROL_HZ, TICK_NS, State, interpolate_state

# A run with no take limit starts without a recorder after this long.
RECORDER_TIMEOUT_S = 3.0
# Publisher queues hold this much, for the burst that follows a stall.
QUEUE_DURATION_S = 10
# After the last take, publishing continues for this many ticks while the last marks are acknowledged.
MIN_SHUTDOWN_TICK_COUNT = 20
MAX_SHUTDOWN_TICK_COUNT = 500
# A larger change between the wall and the monotonic clock is a step, and not noise in reading them.
MIN_WALL_STEP_NS = NS_PER_MS
# Exposures are offset by one part in this many of a frame period, so they fall between ticks as a real camera's do.
EXPOSURE_PHASE_DIVISOR = 10
WARNING_THROTTLE_S = 5


class SimClock:
    """Paces simulation time with the monotonic clock, and converts it to wall-clock stamps."""

    def __init__(self) -> None:
        self._monotonic_start_ns, self._wall_start_ns = read_clock_pair()
        self.elapsed_ns = 0

    def advance_to(self, elapsed_ns: int) -> None:
        """Set the simulation time to `elapsed_ns`, and sleep until it is due. Returns at once if it is overdue."""
        self.elapsed_ns = elapsed_ns
        monotonic_ns, wall_ns = read_clock_pair()
        wall_start_ns = wall_ns - (monotonic_ns - self._monotonic_start_ns)
        if abs(wall_start_ns - self._wall_start_ns) > MIN_WALL_STEP_NS:
            self._wall_start_ns = wall_start_ns
        time.sleep(max(self._monotonic_start_ns + elapsed_ns - monotonic_ns, 0) / NS_PER_S)

    def get_stamp_ns(self, elapsed_ns: int | None = None) -> int:
        """Return the wall-clock time of the simulation time `elapsed_ns`, which defaults to the current one."""
        return self._wall_start_ns + (self.elapsed_ns if elapsed_ns is None else elapsed_ns)


class SimPublishers:
    """The publishers of all simulator topics."""

    def __init__(self, runtime: NodeRuntime, device: SimDevice) -> None:
        create_publisher, depth = runtime.node.create_publisher, QUEUE_DURATION_S * CONTROL_HZ
        self._cameras = [
            (
                SimCamera(view, (device.width, device.height), seed=device.seed),
                create_publisher(CompressedImage, topics.CAMERAS[view], QUEUE_DURATION_S * CAMERA_HZ),
            )
            for view in VIEWS
        ]
        self._state = create_publisher(JointState, topics.STATE, depth)
        self._environment = create_publisher(JointState, topics.ENVIRONMENT, depth)
        self._command = create_publisher(JointState, topics.COMMAND, depth) if device.operator else None
        self._success = create_publisher(Bool, topics.SUCCESS, depth)
        latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._finished = create_publisher(Bool, topics.FINISHED, latched_qos)
        self.marks = create_publisher(String, MARKS_TOPIC, depth)

    def publish_tick(self, tick: Tick, stamp_ns: int) -> None:
        """Publish the state of `tick`, and its command, mark and result if it has them."""
        self._state.publish(_build_joint_state(JOINTS, tick.state.joints, stamp_ns))
        positions = topics.get_environment_values(tick.state.scene)
        self._environment.publish(_build_joint_state(topics.ENVIRONMENT_NAMES, positions, stamp_ns))
        if self._command and tick.command:
            self._command.publish(_build_joint_state(JOINTS, tick.command, stamp_ns))
        if tick.mark:
            self.marks.publish(String(data=encode_mark(replace(tick.mark, stamp_ns=stamp_ns))))
        if tick.is_solved is not None:
            self._success.publish(Bool(data=tick.is_solved))

    def publish_images(self, state: State, stamp_ns: int) -> None:
        """Render and publish `state` for each camera that has a subscriber. Rendering is the node's main cost."""
        for camera, publisher in self._cameras:
            if publisher.get_subscription_count():
                jpeg = array("B", camera.render_jpeg(state))
                message = CompressedImage(format="bgr8; jpeg compressed bgr8", data=jpeg)
                set_stamp(message.header, stamp_ns)
                publisher.publish(message)

    def publish_finished(self) -> None:
        """Announce that the last take has ended."""
        self._finished.publish(Bool(data=True))


class RecorderReadiness:
    """Detects when a take would be recorded, so that a recorder that starts slowly does not miss the first one."""

    def __init__(self, runtime: NodeRuntime, marks_publisher: Any, timeout_s: float) -> None:
        self._node, self._marks_publisher = runtime.node, marks_publisher
        self._statuses = SubscriptionManager(runtime.node, [], {RECORDER_STATUS_TOPIC: "std_msgs/msg/String"}, depth=1)
        self._deadline_s = time.monotonic() + timeout_s
        # None until Clapboard's recorder publishes a status.
        self._receives_all_topics: bool | None = None

    def is_ready(self) -> bool:
        """Return whether a recorder is receiving the simulator's topics, or `timeout_s` has elapsed."""
        for _, messages in self._statuses.take_messages():
            status = parse_recorder_status(deserialize_message(messages[-1].payload, String).data)
            self._receives_all_topics = not status.timed_out_topics
        subscribers = self._node.get_subscriptions_info_by_topic(self._marks_publisher.topic_name)
        is_recording = self._receives_all_topics
        if is_recording is None:
            # Any other tool's subscriber counts as a recorder. A node name that starts with _ is not discovered yet.
            is_recording = any(not info.node_name.startswith(("clapboard_", "_")) for info in subscribers)
        is_connected = 0 < len(subscribers) <= self._marks_publisher.get_subscription_count()
        return (is_recording and is_connected) or time.monotonic() > self._deadline_s


class CommandQueue:
    """Holds received joint commands until the simulation time reaches their receive time."""

    def __init__(self, runtime: NodeRuntime, clock: SimClock) -> None:
        self._log, self._clock = runtime.log, clock
        self._subscriptions = SubscriptionManager(runtime.node, [topics.COMMAND])
        self._pending: deque[ReceivedMessage] = deque()

    def poll_command(self) -> Joints | None:
        """Return the last valid command that has become due since the previous call, or None if there is none."""
        command = None
        for subscription, messages in self._subscriptions.take_messages():
            if subscription.type_name != "sensor_msgs/msg/JointState":
                raise ClapboardError(
                    f"{subscription.graph_topic} carries {subscription.type_name}.",
                    advice="Send sensor_msgs/msg/JointState.",
                )
            self._pending.extend(messages)
        while self._pending and self._pending[0].receive_ns <= self._clock.get_stamp_ns():
            message = deserialize_message(self._pending.popleft().payload, JointState)
            positions = dict(zip(message.name, message.position, strict=False))
            if all(math.isfinite(positions.get(joint, math.nan)) for joint in JOINTS):
                command = tuple(positions[joint] for joint in JOINTS)
            else:
                warning = f"Ignored a command: give a finite position for each of {', '.join(JOINTS)}."
                self._log.warning(warning, throttle_duration_sec=WARNING_THROTTLE_S)
        return command


def run_simulator(runtime: NodeRuntime) -> None:
    """Publish the simulation until its takes are finished or the node is stopped."""
    # Images this small are rendered faster than OpenCV's worker threads can wake up.
    cv2.setNumThreads(1)
    device = _load_device_config(runtime)
    publishers = SimPublishers(runtime, device)
    clock = SimClock()
    if device.operator:
        readiness = RecorderReadiness(runtime, publishers.marks, math.inf if device.takes else RECORDER_TIMEOUT_S)
        ticks = run_scripted_takes(
            plan_takes(device.takes, device.seed), device.seed, device.rest_s, readiness.is_ready
        )
    else:
        commands = CommandQueue(runtime, clock)
        ticks = run_commanded_trials(commands.poll_command, device.takes, device.seed, device.trial_s, device.rest_s)

    frame_index, latency_ns = 0, round(device.camera_latency_ms * NS_PER_MS)
    # The frames that are exposed and not yet published, as (simulation time of the stamp, state at the exposure).
    pending_frames: deque[tuple[int, State]] = deque()
    for tick_index, (previous, tick) in enumerate(pairwise(_append_shutdown_ticks(ticks, runtime, publishers)), 1):
        while pending_frames and pending_frames[0][0] < tick_index * TICK_NS:
            frame_ns, state = pending_frames.popleft()
            clock.advance_to(max(frame_ns, clock.elapsed_ns))
            publishers.publish_images(state, clock.get_stamp_ns(frame_ns))
        clock.advance_to(tick_index * TICK_NS)
        if runtime.stopping.is_set():
            return
        publishers.publish_tick(tick, clock.get_stamp_ns())
        exposure_ns = (EXPOSURE_PHASE_DIVISOR * frame_index + 1) * NS_PER_S // (EXPOSURE_PHASE_DIVISOR * CAMERA_HZ)
        if exposure_ns < clock.elapsed_ns:
            state = interpolate_state(previous.state, tick.state, exposure_ns / TICK_NS - (tick_index - 1))
            pending_frames.append((exposure_ns + latency_ns, state))
            frame_index += 1
            runtime.executor.spin_once(timeout_sec=0)


def _append_shutdown_ticks(ticks: Iterator[Tick], runtime: NodeRuntime, publishers: SimPublishers) -> Iterator[Tick]:
    """Yield `ticks`, report the results, and then repeat the last state until the marks are acknowledged.

    The streams continue during shutdown because the recorder would report their absence as a dropout.
    """
    results = []
    for tick in ticks:
        if tick.is_solved is not None:
            results.append(tick.is_solved)
        yield tick
    runtime.log.info(f"Finished: the cube reached the target in {sum(results)} of {len(results)} attempts.")
    publishers.publish_finished()
    ack_timeout = Duration(nanoseconds=NS_PER_MS)
    for tick_count in range(MAX_SHUTDOWN_TICK_COUNT):
        if tick_count >= MIN_SHUTDOWN_TICK_COUNT and publishers.marks.wait_for_all_acked(ack_timeout):
            return
        yield Tick(tick.state, tick.command)


def _load_device_config(runtime: NodeRuntime) -> SimDevice:
    """Return the rig's sim device with the node's ROS parameters applied. `takes:=0` means no limit."""
    device = runtime.get_device(SimDevice)
    keys = ("seed", "operator", "trial_s", "rest_s", "camera_latency_ms")
    overrides = {key: runtime.get_parameter(key, getattr(device, key)) for key in keys}
    overrides["takes"] = runtime.get_parameter("takes", device.takes or 0) or None
    return validate_document(SimDevice, Document(dict(device) | overrides, None), "The sim node's parameters")


def _build_joint_state(names: Sequence[str], positions: Sequence[float], stamp_ns: int) -> Any:
    message = JointState(name=list(names), position=array("d", positions))
    set_stamp(message.header, stamp_ns)
    return message


def main() -> None:
    run_node("sim", run_simulator)


if __name__ == "__main__":
    main()
