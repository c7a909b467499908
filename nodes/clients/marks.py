"""Sends one mark for `clapboard mark`, and waits until it has been delivered."""

import os
import time
from typing import TYPE_CHECKING, Any

from rclpy.duration import Duration
from rclpy.node import Node
from std_msgs.msg import String

from clapboard.errors import ClapboardError
from clapboard.messages.protocol.marks import Mark, encode_mark_within_limit
from clapboard.messages.protocol.topics import MARKS_TOPIC, RECORDER_STATUS_TOPIC
from clapboard.nodes.support.runtime import RECORDER_NODE_NAME, NodeRuntime, open_node

if TYPE_CHECKING:
    from clapboard.messages.protocol.recorder_status import RecorderStatus

# The station must be ready for this long, so that its other subscribers are discovered before the mark is sent.
DISCOVERY_WINDOW_S = 0.1
SPIN_TIMEOUT_S = 0.01
MIN_ACKNOWLEDGMENT_TIMEOUT_S = 5


def send_mark(mark: Mark, namespace: str, timeout_s: float, force: bool = False) -> None:
    """Publish `mark` once a recorder in `namespace` subscribes, and wait until every subscriber acknowledges it.

    A start also waits until all of the rig's streams are sending, unless `force` is set, because export would exclude
    a take that lacks one. Raises ClapboardError if the station is not ready within `timeout_s`.
    """
    with open_node(f"clapboard_mark_{os.getpid()}", namespace) as node:
        runtime = NodeRuntime(node)
        publisher = node.create_publisher(String, MARKS_TOPIC, 1)
        status_texts: list[str] = []
        node.create_subscription(String, RECORDER_STATUS_TOPIC, lambda message: status_texts.append(message.data), 1)
        # Imported here, so that pydantic loads while DDS discovery runs in the background and does not delay the mark.
        from clapboard.messages.protocol.recorder_status import get_start_blocking_reason, parse_recorder_status

        def find_blocking_reason() -> str | None:
            """Return why `mark` cannot be sent yet, given the recorder's latest status, or None if it can."""
            status = parse_recorder_status(status_texts[-1]) if status_texts else None
            if not _is_recorder_connected(node, publisher, status):
                graph_topics = [topic for topic, _ in node.get_topic_names_and_types()]
                return format_no_recorder_error(publisher.topic_name, graph_topics)
            if status and not status.is_recording:
                return "The recorder has stopped. Start `clapboard record` again."
            if status and mark.event == "start" and not force and (reason := get_start_blocking_reason(status)):
                return f"{reason} Or add --force."
            return None

        deadline_s = time.monotonic() + timeout_s
        ready_since_s: float | None = None
        while ready_since_s is None or time.monotonic() - ready_since_s < DISCOVERY_WINDOW_S:
            runtime.executor.spin_once(timeout_sec=SPIN_TIMEOUT_S)
            reason = find_blocking_reason()
            ready_since_s = None if reason else ready_since_s or time.monotonic()
            if reason and time.monotonic() > deadline_s:
                raise ClapboardError(f"The mark was not sent. {reason}")
        publisher.publish(String(data=encode_mark_within_limit(mark)))
        if not publisher.wait_for_all_acked(Duration(seconds=max(timeout_s, MIN_ACKNOWLEDGMENT_TIMEOUT_S))):
            raise ClapboardError("The mark was sent, but not every subscriber acknowledged it. Check the console.")


def _is_recorder_connected(node: Node, publisher: Any, status: "RecorderStatus | None") -> bool:
    """Return whether a node that stores marks subscribes, and `publisher` is matched with all subscribers.

    Any node that is not Clapboard's counts as a recorder. Clapboard's own recorder must also have sent a `status`.
    """
    node_names = [endpoint.node_name for endpoint in node.get_subscriptions_info_by_topic(publisher.topic_name)]
    # The console and the pedal subscribe too, but store nothing. A name that starts with _ is not yet discovered.
    has_recorder = any(name == RECORDER_NODE_NAME or not name.startswith(("clapboard_", "_")) for name in node_names)
    is_status_pending = RECORDER_NODE_NAME in node_names and status is None
    return has_recorder and publisher.get_subscription_count() >= len(node_names) and not is_status_pending


def format_no_recorder_error(marks_topic: str, graph_topics: list[str]) -> str:
    """Return the error for an absolute `marks_topic` without a recorder. It names other stations in `graph_topics`."""
    status_topics = (topic for topic in graph_topics if topic.endswith(f"/{RECORDER_STATUS_TOPIC}"))
    namespaces = {topic.removesuffix(RECORDER_STATUS_TOPIC) for topic in status_topics}
    if other_namespaces := sorted(namespaces - {marks_topic.removesuffix(MARKS_TOPIC)}):
        options = (f"--namespace {namespace.rstrip('/') or '/'}" for namespace in other_namespaces)
        advice = f"Add {' or '.join(options)}."
    else:
        advice = "Start `clapboard record`, and give both the same ROS_DOMAIN_ID."
    return f"No recorder subscribes to {marks_topic} on ROS domain {os.environ.get('ROS_DOMAIN_ID') or 0}. {advice}"
