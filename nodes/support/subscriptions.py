"""Polled subscriptions to topics of any type, which match their publishers' QoS and return messages in batches.

An executor wakes up once per message, which at 1 kHz costs ten times as much CPU as taking the messages does.
"""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, ReliabilityPolicy

from clapboard.common.names import normalize_topic
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.recording_format import IMAGE_TYPES
from clapboard.messages.streams import ReceivedMessage
from clapboard.nodes.support.message_types import MessageType, MessageTypeResolver, load_installed_type
from clapboard.nodes.support.middleware import capabilities
from clapboard.nodes.support.middleware.raw_subscription import (
    MessageKey,
    OfferedQos,
    RawBatch,
    RawSubscription,
    open_raw_subscription,
)
from clapboard.nodes.support.runtime import RECORDER_NODE_NAME
from clapboard.recording.loss_counter import LossCounter

RELIABLE_QOS = OfferedQos(is_reliable=True, is_latched=False)
# Compatible with every publisher, and never receives a message that was published before it subscribed.
BEST_EFFORT_QOS = OfferedQos(is_reliable=False, is_latched=False)

# Counting publishers is cheap, and is done often. Reading their QoS is expensive. It is done when their count changes,
# and periodically in case one publisher has replaced another.
DISCOVERY_PERIOD_S = 0.095
QOS_REFRESH_PERIOD_S = 1.0
# The default length of the middleware's queue: four seconds of a 30 Hz camera, or of a 1 kHz stream.
IMAGE_QUEUE_DEPTH = 120
DEFAULT_QUEUE_DEPTH = 4000
INFINITE_DURATION_YAML = "{sec: 9223372036, nsec: 854775807}"


class PolledSubscription:
    """The messages of one topic. Nothing is received until `subscribe` is called.

    `graph_topic` is the topic's name in the ROS graph, and `name` is its name in the rig and in a recording. `depth`
    is how many messages the middleware retains between two calls of `take_messages`. `message_type` is needed only
    if `type_name` is not installed.
    """

    def __init__(
        self,
        node: Node,
        graph_topic: str,
        name: str,
        type_name: str,
        depth: int | None = None,
        message_type: MessageType | None = None,
    ) -> None:
        self.graph_topic, self.name, self.type_name = graph_topic, name, type_name
        self._message_class, self.schema_text = message_type or load_installed_type(type_name)
        self.received_count = 0
        # Whether the last `take_messages` stopped at its size limit, so that more messages may be queued.
        self.has_backlog = False
        self._node = node
        self._depth = depth or (IMAGE_QUEUE_DEPTH if type_name in IMAGE_TYPES else DEFAULT_QUEUE_DEPTH)
        self._raw_subscriptions: dict[OfferedQos, RawSubscription] = {}
        # For each raw subscription, how many messages the others have delivered and it has not.
        self._missed_counts: dict[OfferedQos, int] = {}
        has_two_counters = capabilities.detect_middleware().has_two_sequence_counters
        self._loss_counter = LossCounter(lambda: node.count_publishers(graph_topic), has_two_counters)
        self._has_sequence_numbers = False
        # The keys of the last messages, in two columns. A subscription that is added later may receive them again.
        self._recent_publish_ns: deque[int] = deque(maxlen=self._depth)
        self._recent_sequences: deque[int] = deque(maxlen=self._depth)
        # An insertion-ordered set, used only while there are several raw subscriptions.
        self._delivered_keys: dict[MessageKey, None] = {}

    @property
    def lost_count(self) -> int:
        """The number of lost messages, by the middleware's `loss_method`."""
        if self._has_sequence_numbers:
            return self._loss_counter.lost_count
        # Subscriptions that match the same publisher count the same losses, and one may deliver what another lost.
        lost_counts = (
            raw.count_lost_messages() - max(0, self._missed_counts[qos]) for qos, raw in self._raw_subscriptions.items()
        )
        return max([0, *lost_counts])

    @property
    def is_latched(self) -> bool:
        """Whether any publisher's durability is transient-local."""
        return any(qos.is_latched for qos in self._raw_subscriptions)

    @property
    def qos_text(self) -> str:
        """The publishers' QoS, in the numeric YAML form that rosbag2 reads on every distribution."""
        return "".join(
            "- history: 1\n  depth: 10\n"
            f"  reliability: {1 if qos.is_reliable else 2}\n  durability: {1 if qos.is_latched else 2}\n"
            f"  deadline: {INFINITE_DURATION_YAML}\n  lifespan: {INFINITE_DURATION_YAML}\n"
            f"  liveliness: 1\n  liveliness_lease_duration: {INFINITE_DURATION_YAML}\n"
            "  avoid_ros_namespace_conventions: false\n"
            for qos in self._raw_subscriptions
        )

    def subscribe(self, qos: OfferedQos) -> None:
        """Add a subscription with `qos`, unless there is one.

        No single QoS receives everything from publishers that differ, so each offered QoS needs its own subscription.
        """
        if qos in self._raw_subscriptions:
            return
        self._delivered_keys.update(dict.fromkeys(zip(self._recent_publish_ns, self._recent_sequences, strict=True)))
        self._missed_counts[qos] = 0
        self._raw_subscriptions[qos] = open_raw_subscription(
            self._node, self._message_class, self.graph_topic, qos, self._depth
        )

    def take_messages(self) -> list[ReceivedMessage]:
        """Return the messages received since the last call, oldest first, each once. It does not block."""
        batches = [raw.take_batch() for raw in self._raw_subscriptions.values()]
        batch = batches[0] if len(batches) == 1 else self._merge_batches(batches)
        self.has_backlog = batch.has_backlog
        messages = batch.build_messages()
        if not messages:
            return messages
        self.received_count += len(messages)
        _, _, publish_times_ns, sequences = zip(*messages, strict=True)
        self._recent_sequences.extend(sequences)
        self._recent_publish_ns.extend(publish_times_ns)
        if sequences[0]:
            self._has_sequence_numbers = True
            for publisher_id, publisher_messages in batch.group_by_publisher(messages):
                self._loss_counter.add_messages(publisher_id, publisher_messages)
        return messages

    def _merge_batches(self, batches: list[RawBatch]) -> RawBatch:
        """Return the new messages in `batches`, which has one batch per raw subscription."""
        merged = RawBatch.merge_batches(batches, self._register_key)
        for qos, batch in zip(self._raw_subscriptions, batches, strict=True):
            self._missed_counts[qos] += len(merged) - len(batch)
        return merged

    def _register_key(self, key: MessageKey) -> bool:
        """Record `key` as delivered, and return whether it is new. Several subscriptions can get the same message."""
        if key in self._delivered_keys:
            return False
        self._delivered_keys[key] = None
        # A duplicate is at most one queue behind, so the older half of four queues can be evicted.
        if len(self._delivered_keys) > 4 * self._depth:
            self._delivered_keys = dict.fromkeys(list(self._delivered_keys)[2 * self._depth :])
        return True


class _QosCheck(NamedTuple):
    """When the QoS of a topic's publishers is next read, unless their count changes before then."""

    publisher_count: int = 0
    due_s: float = 0.0


class SubscriptionManager:
    """Subscribes to the topics that match `patterns` as their publishers appear.

    Patterns are names or globs, and relative ones are in the node's namespace. `depth` is as in PolledSubscription;
    1 suits a reader that needs only the latest message.

    `known_types` maps further topics to their types. These are subscribed immediately and reliably, so that even the
    first message is received. Their latched messages are not requested, because an old mark would act as a new one.
    """

    def __init__(
        self,
        node: Node,
        patterns: Iterable[str],
        known_types: Mapping[str, str] | None = None,
        depth: int | None = None,
    ) -> None:
        known_types = known_types or {}
        self._node, self._depth = node, depth
        self._namespace_prefix = node.get_namespace().rstrip("/")
        self._patterns = [*known_types, *patterns]
        self._known_topics = {self.resolve_topic(topic) for topic in known_types}
        # By `PolledSubscription.name`.
        self.subscriptions: dict[str, PolledSubscription] = {}
        # Why a matching topic that has a publisher cannot be read, by the same name.
        self.errors: dict[str, str] = {}
        # If set, a topic is subscribed only after the recorder has subscribed to it. Nodes discover a publisher up to
        # 3 s apart, and one that waits for its first subscriber would otherwise start before it is recorded.
        self.waits_for_recorder = False
        # The topics that wait for the recorder, or for a publisher's node to describe their type.
        self.pending_topics: set[str] = set()
        self._type_resolver = MessageTypeResolver(node)
        # The name of each topic in the graph, or None if no pattern matches it.
        self._names_by_graph_topic: dict[str, str | None] = {}
        self._next_discovery_s = 0.0
        self._qos_checks: dict[str, _QosCheck] = {}
        for topic, type_name in known_types.items():
            subscription = PolledSubscription(node, self.resolve_topic(topic), normalize_topic(topic), type_name, depth)
            subscription.subscribe(RELIABLE_QOS)
            self.subscriptions[subscription.name] = subscription

    def resolve_topic(self, topic: str) -> str:
        """Return the absolute form of the name or glob `topic`."""
        return topic if topic.startswith("/") else f"{self._namespace_prefix}/{topic}"

    def take_messages(self) -> list[tuple[PolledSubscription, list[ReceivedMessage]]]:
        """Return each subscription that has new messages, with those messages. Call it about every 20 to 50 ms.

        Subscriptions are polled in the order in which they were created, so those of `known_types` come first.
        """
        if (now_s := time.monotonic()) >= self._next_discovery_s:
            self._next_discovery_s = now_s + DISCOVERY_PERIOD_S
            self.discover_publishers()
        return [
            (subscription, messages)
            for subscription in self.subscriptions.values()
            if (messages := subscription.take_messages())
        ]

    def discover_publishers(self) -> None:
        """Query the ROS graph, and subscribe to new publishers of matching topics. `take_messages` calls this."""
        now_s = time.monotonic()
        graph_topics = [graph_topic for graph_topic, _ in self._node.get_topic_names_and_types()]
        # A topic without a subscription leaves the graph with its last publisher. Its state must be cleared too.
        for graph_topic in dict.fromkeys([*graph_topics, *self._qos_checks]):
            if graph_topic not in self._names_by_graph_topic:
                self._names_by_graph_topic[graph_topic] = self._match_topic(graph_topic)
            if name := self._names_by_graph_topic[graph_topic]:
                publisher_count = self._node.count_publishers(graph_topic)
                check = self._qos_checks.get(graph_topic) or _QosCheck()
                if publisher_count != check.publisher_count or now_s >= check.due_s or name in self.pending_topics:
                    self._qos_checks[graph_topic] = _QosCheck(publisher_count, now_s + QOS_REFRESH_PERIOD_S)
                    self._subscribe_to_publishers(graph_topic, name)

    def _match_topic(self, graph_topic: str) -> str | None:
        """Return the name of `graph_topic` in a recording, or None if no pattern matches it.

        The name excludes the namespace if the matching pattern is relative.
        """
        # Exact names take precedence over globs. Only a glob with a hidden part matches hidden topics.
        for pattern in sorted(self._patterns, key=lambda pattern: self.resolve_topic(pattern) != graph_topic):
            resolved = self.resolve_topic(pattern)
            if ("/_" not in graph_topic or "/_" in resolved) and fnmatchcase(graph_topic, resolved):
                return graph_topic if pattern.startswith("/") else graph_topic.removeprefix(self._namespace_prefix)
        return None

    def _subscribe_to_publishers(self, graph_topic: str, name: str) -> None:
        """Subscribe with the QoS of each publisher of `graph_topic`, and update `errors[name]`."""
        self.errors.pop(name, None)
        self.pending_topics.discard(name)
        for publisher in self._node.get_publishers_info_by_topic(graph_topic):
            if name not in self.subscriptions and not self._create_subscription(graph_topic, name, publisher):
                continue
            subscription, profile = self.subscriptions[name], publisher.qos_profile
            if subscription.graph_topic != graph_topic:
                self.errors[name] = (
                    f"Both {subscription.graph_topic} and {graph_topic} map to this name. Use absolute topic names."
                )
            elif subscription.type_name != publisher.topic_type:
                self.errors[name] = (
                    f"It is read as {subscription.type_name}, and {publisher.node_name} publishes "
                    f"{publisher.topic_type} on it. Give that publisher another topic."
                )
            else:
                is_reliable = profile.reliability == ReliabilityPolicy.RELIABLE
                is_latched = profile.durability == DurabilityPolicy.TRANSIENT_LOCAL
                subscription.subscribe(OfferedQos(is_reliable, is_latched and graph_topic not in self._known_topics))

    def _create_subscription(self, graph_topic: str, name: str, publisher: Any) -> bool:
        """Add `subscriptions[name]` with the type of `publisher`. Returns False if that is pending or unavailable."""
        if self.waits_for_recorder and not any(
            subscriber.node_name == RECORDER_NODE_NAME
            for subscriber in self._node.get_subscriptions_info_by_topic(graph_topic)
        ):
            self.pending_topics.add(name)
            return False
        try:
            message_type = self._type_resolver.resolve_type(publisher)
        except ClapboardError as error:
            self.errors[name] = str(error)
            return False
        if message_type is None:
            self.pending_topics.add(name)
            return False
        self.errors.pop(name, None)
        self.pending_topics.discard(name)
        self.subscriptions[name] = PolledSubscription(
            self._node, graph_topic, name, publisher.topic_type, self._depth, message_type
        )
        return True
