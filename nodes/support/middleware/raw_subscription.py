"""Takes serialized messages from the middleware without the executor, with the same metadata on each middleware.

It depends on these parts of rclpy, which are not public API:

- `Subscription.handle.take_message(message_class, raw)` returns `(payload, info)`, or None if the queue is empty.
- `info` is a dict with `received_timestamp` and `source_timestamp`. After Humble it also has
  `publication_sequence_number`, and from Kilted `publisher_gid`.
- An event handler's `take_data` reads the middleware's counters if `_ready_to_take_data` is set.
- `WaitSet` waits without the global interpreter lock.
"""

import atexit
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import rclpy.subscription
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.exceptions import InvalidHandle
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

from clapboard.messages.streams import ReceivedMessage
from clapboard.nodes.support.middleware import capabilities
from clapboard.nodes.support.middleware.receive_times import ReceiveTimeEstimator
from clapboard.recording.loss_counter import PeriodicLossEstimator

# One take is limited, so that a burst on one topic does not starve the others, and so that a backlog of raw images is
# not copied all at once. Each message counts as its payload plus the overhead, which also limits small messages.
MAX_BYTES_PER_TAKE = 16 << 20
MESSAGE_OVERHEAD_BYTES = 2000
# The period at which a thread empties the middleware's queue, while it need not do so on each arrival.
DRAIN_PERIOD_S = 0.05
# The length of a queue that a thread empties. It must never overflow, because the middleware would not report that.
DRAINED_QUEUE_DEPTH = 4000
# A waiting thread notices within this time that its subscription was destroyed.
WAIT_TIMEOUT_NS = 500_000_000
# How long another thread's Python code may delay the measurement of an arrival. Python's default is 5 ms.
THREAD_SWITCH_INTERVAL_S = 0.0005

# Identifies a message across subscriptions: its publish time in nanoseconds and its sequence number.
MessageKey = tuple[int, int]
# What `take_message` returns.
_PayloadAndInfo = tuple[bytes, dict[str, Any]]


class OfferedQos(NamedTuple):
    """The two QoS policies of a publisher that decide which subscriptions receive all of its messages."""

    is_reliable: bool
    # Transient-local durability: a new subscription is sent the last messages.
    is_latched: bool


class RawBatch:
    """Messages as rclpy returned them, oldest first. `has_backlog` is True if the take stopped at its size limit."""

    __slots__ = ("_entries", "has_backlog")

    def __init__(self, entries: list[_PayloadAndInfo], has_backlog: bool) -> None:
        self._entries, self.has_backlog = entries, has_backlog

    def __len__(self) -> int:
        return len(self._entries)

    @classmethod
    def merge_batches(cls, batches: Sequence["RawBatch"], is_new: Callable[[MessageKey], bool]) -> "RawBatch":
        """Combine `batches` in order of receive time, retaining the messages whose key `is_new` accepts."""
        entries = [
            (payload, info)
            for batch in batches
            for payload, info in batch._entries
            if is_new((info["source_timestamp"] or hash(payload), info.get("publication_sequence_number") or 0))
        ]
        entries.sort(key=lambda entry: entry[1]["received_timestamp"])
        return cls(entries, any(batch.has_backlog for batch in batches))

    def build_messages(self) -> list[ReceivedMessage]:
        """Return the messages. A time that the middleware does not provide is the current time, and a sequence is 0."""
        if not self._entries:
            return []
        # tuple.__new__ avoids the Python-level constructor of a NamedTuple, which would run for every message.
        now_ns, new_tuple = time.time_ns(), tuple.__new__
        return [
            new_tuple(
                ReceivedMessage,
                (
                    payload,
                    info["received_timestamp"] or now_ns,
                    info["source_timestamp"] or now_ns,
                    info.get("publication_sequence_number") or 0,
                ),
            )
            for payload, info in self._entries
        ]

    def group_by_publisher(
        self, messages: Sequence[ReceivedMessage]
    ) -> Iterator[tuple[bytes | None, Sequence[ReceivedMessage]]]:
        """Split `messages`, the result of `build_messages`, into runs that each come from one publisher.

        Yields each run with its publisher's id, which is None before Kilted.
        """
        gids = [info.get("publisher_gid") for _, info in self._entries]
        if gids.count(gids[0]) == len(gids):
            yield _get_publisher_id(gids[0]), messages
        else:
            for gid, message in zip(gids, messages, strict=True):
                yield _get_publisher_id(gid), [message]


class RawSubscription:
    """One rclpy subscription to `topic` that the executor never dispatches. Its queue holds `depth` messages.

    This class suffices where the middleware reports receive times and sequence numbers. See `open_raw_subscription`.
    """

    def __init__(
        self, node: Node, message_class: Any, topic: str, qos: OfferedQos, depth: int, has_lost_event: bool = False
    ) -> None:
        self._message_class = message_class
        profile = QoSProfile(
            depth=depth,
            reliability=ReliabilityPolicy.RELIABLE if qos.is_reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if qos.is_latched else DurabilityPolicy.VOLATILE,
        )
        event_callbacks = rclpy.subscription.SubscriptionEventCallbacks(
            message_lost=(lambda _: None) if has_lost_event else None, use_default_callbacks=False
        )
        self._subscription = node.create_subscription(
            message_class,
            topic,
            lambda _: None,
            profile,
            callback_group=NonDispatchingGroup(),
            event_callbacks=event_callbacks,
            raw=True,
        )

    def count_lost_messages(self) -> int:
        """Return the number of lost messages that no sequence number reveals."""
        return 0

    def take_batch(self) -> RawBatch:
        """Remove up to about MAX_BYTES_PER_TAKE of messages from the queue, without blocking."""
        handle = self._subscription.handle
        with handle:
            return self._collect_batch(handle.take_message)

    def _collect_batch(self, take_message: Callable[[Any, bool], _PayloadAndInfo | None]) -> RawBatch:
        entries, message_class, remaining_bytes = [], self._message_class, MAX_BYTES_PER_TAKE
        while remaining_bytes >= 0 and (entry := take_message(message_class, True)) is not None:
            entries.append(entry)
            remaining_bytes -= len(entry[0]) + MESSAGE_OVERHEAD_BYTES
        return RawBatch(entries, has_backlog=remaining_bytes < 0)


class _DrainedSubscription(RawSubscription):
    """A subscription whose thread moves messages to a second queue, to time their arrival and to count overflows."""

    def __init__(self, node: Node, message_class: Any, topic: str, qos: OfferedQos, depth: int) -> None:
        middleware = capabilities.detect_middleware()
        self._has_lost_event = middleware.loss_method == "lost_event"
        super().__init__(node, message_class, topic, qos, max(depth, DRAINED_QUEUE_DEPTH), self._has_lost_event)
        self._node, self._graph_topic, self._is_reliable = node, self._subscription.topic_name, qos.is_reliable
        self._measures_arrival = middleware.receive_time_method == "arrival"
        self._time_estimator, self._loss_estimator = ReceiveTimeEstimator(), PeriodicLossEstimator()
        self._queue: deque[_PayloadAndInfo] = deque(maxlen=depth)
        self._overflow_count = 0
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._wait_set = rclpy_implementation.WaitSet(1, 1, 0, 0, 0, 0, node.context.handle)
        self._stop_guard = rclpy_implementation.GuardCondition(node.context.handle)
        if self._measures_arrival:
            sys.setswitchinterval(min(sys.getswitchinterval(), THREAD_SWITCH_INTERVAL_S))
        # A thread that is still inside the middleware when the interpreter ends would crash.
        self._thread = threading.Thread(target=self._run_drain_loop, daemon=True)
        atexit.register(self._stop_thread)
        self._thread.start()

    def count_lost_messages(self) -> int:
        with self._lock:
            if not self._has_lost_event:
                return self._overflow_count + self._loss_estimator.count_lost_messages()
            [handler] = self._subscription.event_handlers
            handler._ready_to_take_data = True
            return self._overflow_count + int(handler.take_data().total_count)

    def take_batch(self) -> RawBatch:
        queue = self._queue
        with self._lock:
            self._drain_middleware()
            return self._collect_batch(lambda *_: queue.popleft() if queue else None)

    def _drain_middleware(self) -> None:
        """Move all messages from the middleware's queue to `_queue`. The caller holds `_lock`."""
        handle, entries, start_ns = self._subscription.handle, [], time.time_ns()
        with handle:
            while (entry := handle.take_message(self._message_class, True)) is not None:
                entry[1]["received_timestamp"] = entry[1]["received_timestamp"] or time.time_ns()
                entries.append(entry)
        if entries and self._measures_arrival:
            self._complete_metadata([info for _, info in entries])
        self._time_estimator.on_queue_empty(start_ns)
        queue_length = len(self._queue) + len(entries)
        self._queue.extend(entries)
        self._overflow_count += queue_length - len(self._queue)

    def _complete_metadata(self, infos: list[dict[str, Any]]) -> None:
        """Replace the take time in each of `infos` by a receive time, and pass the publish times to the loss count."""
        is_only_publisher = self._node.count_publishers(self._graph_topic) <= 1
        estimate_receive_ns = self._time_estimator.estimate_receive_ns
        # Reliable delivery over a local link loses nothing, so a gap there is a message that was never published.
        is_lossless = self._is_reliable and self._time_estimator.is_local(infos[0]["received_timestamp"])
        for info in infos:
            publish_ns = info["source_timestamp"]
            info["received_timestamp"] = estimate_receive_ns(publish_ns, info["received_timestamp"], is_only_publisher)
            if not is_lossless:
                self._loss_estimator.add_publish_time(_get_publisher_id(info.get("publisher_gid")), publish_ns)
        if is_lossless:
            self._loss_estimator.end_streams()

    def _run_drain_loop(self) -> None:
        # These mean that the subscription, its node or its context has ended. `take_batch` would raise them too.
        with suppress(InvalidHandle, rclpy_implementation.RCLError):
            while not self._stopping.is_set():
                if self._measures_arrival and not self._time_estimator.can_defer_take(time.time_ns()):
                    self._wait_for_message()
                else:
                    self._stopping.wait(DRAIN_PERIOD_S)
                with self._lock:
                    self._drain_middleware()
        atexit.unregister(self._stop_thread)

    def _wait_for_message(self) -> None:
        handle, wait_set = self._subscription.handle, self._wait_set
        with handle:
            wait_set.clear_entities()
            wait_set.add_subscription(handle)
            wait_set.add_guard_condition(self._stop_guard)
            wait_set.wait(WAIT_TIMEOUT_NS)

    def _stop_thread(self) -> None:
        self._stopping.set()
        self._stop_guard.trigger_guard_condition()
        self._thread.join()


class NonDispatchingGroup(ReentrantCallbackGroup):
    """Keeps polled entities out of the executor's wait set, so that the node can spin for everything else."""

    def can_execute(self, entity: Any) -> bool:
        return False


def open_raw_subscription(node: Node, message_class: Any, topic: str, qos: OfferedQos, depth: int) -> RawSubscription:
    """Subscribe to `topic` in the way that gives receive times and loss counts on this process's middleware."""
    has_full_metadata = capabilities.detect_middleware().loss_method == "sequence_numbers"
    return (RawSubscription if has_full_metadata else _DrainedSubscription)(node, message_class, topic, qos, depth)


def _get_publisher_id(gid: dict[str, Any] | None) -> bytes | None:
    return bytes(gid["data"]) if gid else None
