"""Polled subscriptions to a station's own topics, whose types and QoS are known in advance."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rclpy.node import Node
from rclpy.serialization import deserialize_message
from std_msgs.msg import String

from clapboard.devices.health import DeviceHealth, HealthLevel
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.recorder_status import RecorderStatus, parse_recorder_status
from clapboard.messages.protocol.topics import RECORDER_STATUS_TOPIC, get_diagnostic_name
from clapboard.nodes.support.subscriptions import RELIABLE_QOS, PolledSubscription


def subscribe_reliably(node: Node, topic: str, type_name: str, depth: int | None = None) -> PolledSubscription:
    """Return a reliable, non-latched subscription to `topic` that retains `depth` messages between polls."""
    subscription = PolledSubscription(node, topic, topic, type_name, depth)
    subscription.subscribe(RELIABLE_QOS)
    return subscription


class StringSubscription:
    """A reliable polled subscription to a std_msgs/String topic."""

    def __init__(self, node: Node, topic: str, depth: int | None = None) -> None:
        self._subscription = subscribe_reliably(node, topic, "std_msgs/msg/String", depth)

    def take_strings(self) -> list[tuple[int, str]]:
        """Return (receive_ns, text) for each message received since the last call."""
        messages = self._subscription.take_messages()
        return [(message.receive_ns, deserialize_message(message.payload, String).data) for message in messages]


class RecorderStatusSubscription:
    """A polled subscription to the status of the recorder in the node's namespace."""

    def __init__(self, node: Node, depth: int) -> None:
        self._subscription = StringSubscription(node, RECORDER_STATUS_TOPIC, depth)

    def take_statuses(self) -> list[tuple[int, RecorderStatus]]:
        """Return (receive_ns, status) for each new status. Messages that do not parse are skipped."""
        statuses = []
        for receive_ns, text in self._subscription.take_strings():
            with suppress(ClapboardError):
                statuses.append((receive_ns, parse_recorder_status(text)))
        return statuses


def iter_device_health(diagnostic_array: Any, namespace: str) -> Iterator[tuple[str, DeviceHealth]]:
    """Yield (device name, health) for each status in a DiagnosticArray that is from a device in `namespace`."""
    for status in diagnostic_array.status:
        if status.name == get_diagnostic_name(namespace, status.hardware_id):
            # ROS's level STALE, which follows ERROR, is treated as an error.
            level = HealthLevel(min(status.level[0], HealthLevel.ERROR))
            values = {pair.key: pair.value for pair in status.values}
            yield status.hardware_id, DeviceHealth(level, status.message, values)
