"""The pedal node: publishes each gesture as a mark that carries the time of the press."""

import time

from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Joy
from std_msgs.msg import Empty, String

from clapboard.common.terminal_output import escape_control_characters
from clapboard.devices.pedals.driver import PedalDriver
from clapboard.devices.pedals.gestures import Gesture, build_mark
from clapboard.devices.pedals.sources import JoyState
from clapboard.episodes.segmentation.marks import TakeLog
from clapboard.messages.protocol.marks import encode_mark, parse_marks
from clapboard.messages.protocol.recorder_status import get_start_blocking_reason
from clapboard.messages.protocol.topics import HANDOVER_TOPIC, MARKS_TOPIC
from clapboard.nodes.support.device_runner import get_rig_directory, run_driver
from clapboard.nodes.support.protocol_subscriptions import RecorderStatusSubscription, StringSubscription
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.nodes.support.subscriptions import BEST_EFFORT_QOS, PolledSubscription
from clapboard.rig.devices import PedalDevice
from clapboard.station.console.state import CONSOLE_REQUEST_TOPIC, ConsoleRequest, encode_request

MARK_QUEUE_DEPTH = 100
REQUEST_QUEUE_DEPTH = 10
# An older status is from a recorder that has exited. It must not block a start, because another tool may be recording.
MAX_STATUS_AGE_NS = 5_000_000_000


class GesturePublisher:
    """Publishes the mark or the handover request for each gesture."""

    def __init__(self, runtime: NodeRuntime) -> None:
        node, self._log = runtime.node, runtime.log
        self._mark_publisher = node.create_publisher(String, MARKS_TOPIC, MARK_QUEUE_DEPTH)
        self._handover_publisher = node.create_publisher(Empty, HANDOVER_TOPIC, REQUEST_QUEUE_DEPTH)
        # This node's own marks are read back too, so that all sources of marks agree on whether a take is open.
        self._mark_subscription = StringSubscription(node, MARKS_TOPIC)
        self._take_log = TakeLog()
        self._status_subscription = RecorderStatusSubscription(node, depth=1)
        self._console_publisher = node.create_publisher(String, CONSOLE_REQUEST_TOPIC, REQUEST_QUEUE_DEPTH)
        self._status_receive_ns = 0
        self._start_blocking_reason: str | None = None

    def on_gesture(self, gesture: Gesture) -> None:
        """Publish what `gesture` means, given whether a take is open. A start is rejected while a stream is missing."""
        for received_mark in parse_marks(self._mark_subscription.take_strings()).marks:
            self._take_log.apply_mark(received_mark)
        is_take_open = self._take_log.open_take is not None
        if gesture.action == "handover":
            self._handover_publisher.publish(Empty())
        elif (mark := build_mark(gesture, is_take_open)) is None:
            self._log.info(f"Ignored '{gesture.action}': {'a' if is_take_open else 'no'} take is open.")
        elif mark.event == "start" and (reason := self._poll_start_blocking_reason()):
            self._report_rejected_start(reason)
        else:
            self._mark_publisher.publish(String(data=encode_mark(mark)))

    def _poll_start_blocking_reason(self) -> str | None:
        """Return why the recorder's latest status blocks a start, or None if it does not or is too old."""
        for receive_ns, status in self._status_subscription.take_statuses():
            self._status_receive_ns, self._start_blocking_reason = receive_ns, get_start_blocking_reason(status)
        return self._start_blocking_reason if time.time_ns() - self._status_receive_ns <= MAX_STATUS_AGE_NS else None

    def _report_rejected_start(self, reason: str) -> None:
        """Log `reason`, and request that the console show it and play its alert sound."""
        text = f"Not started. {reason}"
        self._log.warning(escape_control_characters(text))
        self._console_publisher.publish(String(data=encode_request(ConsoleRequest(action="refused", text=text))))


def run_pedal_node(runtime: NodeRuntime) -> None:
    """Read the pedal that the `device` parameter names until the node is stopped."""
    pedal = runtime.get_device(PedalDevice)
    driver = PedalDriver(pedal, get_rig_directory(runtime), GesturePublisher(runtime).on_gesture)
    if pedal.kind != "joy":
        run_driver(runtime, driver)
        return
    joy_subscription = PolledSubscription(runtime.node, pedal.topic, pedal.topic, "sensor_msgs/msg/Joy")
    joy_subscription.subscribe(BEST_EFFORT_QOS)

    def forward_joy_messages() -> None:
        # The receive time is used, because the joystick's computer may have another clock.
        for message in joy_subscription.take_messages():
            driver.joy_states.put(JoyState(message.receive_ns, deserialize_message(message.payload, Joy).buttons))

    run_driver(runtime, driver, on_poll=forward_joy_messages)


def main() -> None:
    """Run the node as a process."""
    run_node("pedal", run_pedal_node)


if __name__ == "__main__":
    main()
