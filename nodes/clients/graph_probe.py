"""Observes the live ROS graph for a few seconds, for `init` and `doctor`. It publishes nothing."""

import os
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, ReliabilityPolicy
from rclpy.serialization import deserialize_message

from clapboard.devices.health import DeviceHealth
from clapboard.errors import ClapboardError
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.protocol.recording_format import IMAGE_TYPES, SIM_CLOCK_TOPIC
from clapboard.messages.protocol.topics import DIAGNOSTICS_TOPIC
from clapboard.messages.streams import ReceivedMessage
from clapboard.nodes.support.message_types import DESCRIPTION_TIMEOUT_S
from clapboard.nodes.support.middleware import capabilities
from clapboard.nodes.support.protocol_subscriptions import iter_device_health, subscribe_reliably
from clapboard.nodes.support.runtime import open_node
from clapboard.nodes.support.subscriptions import PolledSubscription, SubscriptionManager
from clapboard.rig.model import Rig
from clapboard.station.doctor.topics import get_device_topics, get_urdf_topics
from clapboard.station.graph_snapshot import Endpoint, GraphSnapshot, TrialRecording, TrialTopic, is_internal_topic
from clapboard.station.recorded_topics import list_recorded_topics
from clapboard.station.topic_sample import (
    INITIAL_PAYLOAD_COUNT,
    MAX_PAYLOAD_BYTES_PER_TOPIC,
    TopicSample,
)

# Two seconds at 1 kHz, which is long enough to find a second, slow publisher among a fast one's messages.
MAX_NUMERIC_PAYLOAD_COUNT = 2000
# The trial recording ends early at this size, which is about a second of three uncompressed 720p cameras.
MAX_TRIAL_BYTES = 256 << 20
MESSAGE_POLL_PERIOD_S = 0.02
GRAPH_POLL_PERIOD_S = 0.1
# Discovery is complete when the list of topics has not changed for this long.
STABLE_GRAPH_DURATION_S = 1.0
# The same, while an expected topic is missing. Fast DDS announces each node again every 3 s.
INCOMPLETE_GRAPH_DURATION_S = 4.0
DISCOVERY_TIMEOUT_S = 10.0
# The time to wait for the first message of every published topic, before the timed observation starts.
FIRST_MESSAGE_TIMEOUT_S = 3.0
# These are large and never a feature. Subscribing to some would also make their driver start costly work.
EXCLUDED_TYPE_PARTS = (
    "/PointCloud2", "/MarkerArray", "/OccupancyGrid", "/Log", "/ParameterEvent", "theora_image_transport",
)  # fmt: skip


class _SampleCollector:
    """Accumulates the times of all messages of one subscription, and the payloads of the first ones."""

    def __init__(self, subscription: PolledSubscription) -> None:
        self._subscription = subscription
        self._receive_ns: list[int] = []
        self._stamps_ns: list[int] = []
        self._payloads: list[bytes] = []
        is_image = subscription.type_name in IMAGE_TYPES
        self._max_payload_count = INITIAL_PAYLOAD_COUNT if is_image else MAX_NUMERIC_PAYLOAD_COUNT
        self._remaining_bytes = MAX_PAYLOAD_BYTES_PER_TOPIC
        self._decoder: LiveDecoder | None = None
        self._decode_error: str | None = None
        try:
            self._decoder = LiveDecoder(subscription.type_name, subscription.schema_text)
        except ClapboardError as error:
            self._decode_error = str(error)

    def add_messages(self, messages: list[ReceivedMessage]) -> None:
        """Append the times of `messages`, and as many of their payloads as the limits allow."""
        payloads = [message.payload for message in messages]
        self._receive_ns += [message.receive_ns for message in messages]
        self._stamps_ns += self._decoder.read_stamps_ns(payloads).tolist() if self._decoder else [0] * len(messages)
        for payload in payloads[: self._max_payload_count - len(self._payloads)]:
            if self._remaining_bytes > 0:
                self._payloads.append(payload)
                self._remaining_bytes -= len(payload)

    def build_sample(self) -> TopicSample:
        """Return what has been collected."""
        return TopicSample(
            self._subscription.graph_topic,
            self._subscription.type_name,
            np.array(self._receive_ns, np.int64),
            self._payloads,
            self._decoder,
            self._decode_error,
            np.array(self._stamps_ns, np.int64),
        )


class _TrialCollector:
    """Accumulates every message of `topics` in `recording`, until MAX_TRIAL_BYTES have been added since `start`."""

    def __init__(self, topics: Collection[str]) -> None:
        self.recording = TrialRecording()
        self._topics, self._remaining_bytes = topics, MAX_TRIAL_BYTES

    def start(self) -> None:
        """Set the start of the interval in which the recording is complete."""
        self.recording.start_ns = self.recording.end_ns = time.time_ns()

    def add_batches(self, batches: list[tuple[PolledSubscription, list[ReceivedMessage]]], poll_ns: int) -> None:
        """Add the result of the poll that started at `poll_ns`."""
        if self._remaining_bytes < 0:
            return
        self.recording.end_ns = poll_ns
        for subscription, messages in batches:
            if subscription.graph_topic in self._topics:
                empty_topic = TrialTopic(subscription.type_name, subscription.schema_text)
                topic = self.recording.topics.setdefault(subscription.graph_topic, empty_topic)
                topic.messages.extend(messages)
                if self.recording.start_ns:
                    self._remaining_bytes -= sum(len(message.payload) for message in messages)
                elif subscription.type_name in IMAGE_TYPES:
                    # Waiting for another topic must not fill the memory.
                    del topic.messages[:-INITIAL_PAYLOAD_COUNT]


def probe_rig_topics(rig: Rig, namespace: str, duration_s: float) -> GraphSnapshot:
    """Sample the topics that the recorder would subscribe to for `rig` in `namespace` for `duration_s`."""
    expected_topics = set(rig.feature_topics) - get_device_topics(rig)
    expected_topics |= get_urdf_topics(rig)

    def select_topics(node: Node) -> list[str]:
        return list_recorded_topics(rig, node.get_namespace())

    trial_topics = (*rig.feature_topics, *rig.description_topics, SIM_CLOCK_TOPIC)
    return _probe_graph(namespace, duration_s, select_topics, expected_topics, trial_topics)


def probe_all_topics(namespace: str, duration_s: float) -> GraphSnapshot:
    """Sample every topic in `namespace` that could be a feature for `duration_s`."""
    return _probe_graph(namespace, duration_s, _list_candidate_topics, None)


def _list_candidate_topics(node: Node) -> list[str]:
    return [
        topic
        for topic, type_names in node.get_topic_names_and_types()
        if topic.startswith(node.get_namespace().rstrip("/") + "/")
        and not is_internal_topic(topic)
        and not any(part in type_name for part in EXCLUDED_TYPE_PARTS for type_name in type_names)
    ]


def _probe_graph(
    namespace: str,
    duration_s: float,
    select_topics: Callable[[Node], Iterable[str]],
    expected_topics: Collection[str] | None,
    trial_topics: Collection[str] = (),
) -> GraphSnapshot:
    """Wait for discovery, then sample the result of `select_topics` for `duration_s`.

    `expected_topics` should have a publisher, and prolong discovery while they have none. None if they are unknown.
    All messages of `trial_topics` are retained as a trial recording.
    """
    with open_node(f"clapboard_survey_{os.getpid()}", namespace) as node:
        diagnostics = subscribe_reliably(node, DIAGNOSTICS_TOPIC, "diagnostic_msgs/msg/DiagnosticArray", depth=200)
        resolve_topic = GraphSnapshot(node.get_namespace()).resolve_topic
        expected_names = None if expected_topics is None else list(map(resolve_topic, expected_topics))
        _wait_for_discovery(node, expected_names)
        selected_names = [resolve_topic(topic) for topic in select_topics(node)]
        manager = SubscriptionManager(node, selected_names)
        awaited_names = selected_names if expected_names is None else expected_names
        published_names = {name for name in awaited_names if node.count_publishers(name)}
        trial = _TrialCollector(set(map(resolve_topic, trial_topics)))
        samples = _collect_samples(manager, published_names, duration_s, trial)
        end_ns = time.time_ns()

        graph_topics = [topic for topic, _ in node.get_topic_names_and_types()]
        publishers = {
            topic: endpoints
            for topic in graph_topics
            if (endpoints := _convert_endpoints(node.get_publishers_info_by_topic(topic)))
        }
        subscribers = {
            topic: _convert_endpoints(node.get_subscriptions_info_by_topic(topic))
            for topic in selected_names
            if topic in graph_topics
        }
        for topic, error in manager.errors.items():
            type_name = publishers[topic][0].type_name if topic in publishers else ""
            samples[topic] = TopicSample(topic, type_name, np.zeros(0, np.int64), decode_error=error)
        return GraphSnapshot(
            namespace=node.get_namespace(),
            end_ns=end_ns,
            publishers=publishers,
            subscribers=subscribers,
            samples=samples,
            lost_counts={topic: subscription.lost_count for topic, subscription in manager.subscriptions.items()},
            device_health=_read_device_health(diagnostics, node.get_namespace()),
            subscription_errors=dict(manager.errors),
            middleware=capabilities.detect_middleware().build_record(),
            trial_recording=trial.recording,
        )


def _wait_for_discovery(node: Node, expected_topics: Collection[str] | None) -> None:
    """Wait until the graph is stable, and longer while it lacks any of `expected_topics` (if None, any other node)."""
    start_s = last_change_s = time.monotonic()
    previous_topics = None
    while (now_s := time.monotonic()) < start_s + DISCOVERY_TIMEOUT_S:
        if (topics := node.get_topic_names_and_types()) != previous_topics:
            previous_topics, last_change_s = topics, now_s
        if expected_topics is None:
            is_complete = len(node.get_node_names()) > 1
        else:
            is_complete = all(node.count_publishers(topic) for topic in expected_topics)
        if now_s - last_change_s > (STABLE_GRAPH_DURATION_S if is_complete else INCOMPLETE_GRAPH_DURATION_S):
            return
        time.sleep(GRAPH_POLL_PERIOD_S)


def _collect_samples(
    manager: SubscriptionManager, published_topics: set[str], duration_s: float, trial: _TrialCollector
) -> dict[str, TopicSample]:
    """Wait for a first message on each of `published_topics`, then collect messages for `duration_s` more."""
    collectors: dict[str, _SampleCollector] = {}

    def collect_until(is_done: Callable[[], bool], timeout_s: float) -> None:
        """Pass messages to their topics' collectors until `is_done()` or for `timeout_s`, polling at least once."""
        deadline_s = time.monotonic() + timeout_s
        while True:
            poll_ns, batches = time.time_ns(), manager.take_messages()
            trial.add_batches(batches, poll_ns)
            for subscription, messages in batches:
                if subscription.graph_topic not in collectors:
                    collectors[subscription.graph_topic] = _SampleCollector(subscription)
                collectors[subscription.graph_topic].add_messages(messages)
            if is_done() or time.monotonic() > deadline_s:
                return
            time.sleep(MESSAGE_POLL_PERIOD_S)

    collect_until(lambda: not manager.pending_topics, 2 * DESCRIPTION_TIMEOUT_S)
    collect_until(lambda: collectors.keys() >= published_topics, FIRST_MESSAGE_TIMEOUT_S)
    trial.start()
    collect_until(lambda: not manager.subscriptions, duration_s)
    return {
        topic: (collectors.get(topic) or _SampleCollector(subscription)).build_sample()
        for topic, subscription in manager.subscriptions.items()
    }


def _read_device_health(diagnostics: PolledSubscription, namespace: str) -> dict[str, DeviceHealth]:
    """Return the latest queued report of each device in `namespace`, by device name."""
    reports = (deserialize_message(message.payload, DiagnosticArray) for message in diagnostics.take_messages())
    return {name: health for report in reports for name, health in iter_device_health(report, namespace)}


def _convert_endpoints(endpoint_infos: Iterable[Any]) -> list[Endpoint]:
    """Convert rclpy's TopicEndpointInfo objects."""
    return [
        Endpoint(
            info.node_name,
            info.topic_type,
            is_reliable=info.qos_profile.reliability == ReliabilityPolicy.RELIABLE,
            is_transient_local=info.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL,
        )
        for info in endpoint_infos
    ]
