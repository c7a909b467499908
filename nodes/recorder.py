"""The recorder node: writes every message of the rig's topics, as received, to one new recording."""

import signal
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rclpy.serialization import serialize_message
from std_msgs.msg import String

from clapboard.common.names import normalize_topic
from clapboard.common.runtime_tuning import reuse_freed_memory
from clapboard.common.terminal_output import escape_control_characters
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.marks import META_KEYS, Mark, encode_mark
from clapboard.messages.protocol.recorder_status import FaultCode, RecorderFault, RecorderStatus, encode_recorder_status
from clapboard.messages.protocol.recording_format import MIDDLEWARE_NAME, UNRECORDED_NAME
from clapboard.messages.protocol.topics import MARKS_TOPIC, RECORDER_STATUS_TOPIC
from clapboard.messages.streams import ReceivedMessage
from clapboard.nodes.support.middleware import capabilities
from clapboard.nodes.support.protocol_subscriptions import subscribe_reliably
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.nodes.support.subscriptions import PolledSubscription, SubscriptionManager
from clapboard.recording.async_writer import AsyncRecordingWriter, require_free_space
from clapboard.recording.clock_sampler import ClockSampler
from clapboard.recording.writer import RecordingWriter, generate_recording_path
from clapboard.sim.topics import FINISHED
from clapboard.station.node_process import SHUTDOWN_NOTICE_SIGNAL
from clapboard.station.recorded_topics import DropoutDetector, LossDetector, list_recorded_topics

# Receive times do not depend on polling, so a long poll period costs no precision.
POLL_PERIOD_S = 0.05
# Just under four poll periods, so that a status is published on every fourth poll.
STATUS_PERIOD_S = 0.19
# A message that a subscriber has not taken when its publisher exits can be lost, and a stop would look like a crash.
FINAL_STATUS_LINGER_S = 0.3
# The executor only serves `ros2 param`.
SPIN_PERIOD_S = 0.5
# Drivers and discovery get this long before a topic that has sent nothing is a fault. Until then, a topic whose
# type is unavailable stops the recorder.
STARTUP_TIMEOUT_S = 5.0
LOW_DISK_WARNING_S = 120
# Bounds the polls that empty the middleware's queues at shutdown, since a publisher may never stop.
MAX_SHUTDOWN_POLL_COUNT = 100
EXITED_PUBLISHER_REASON = "Its publisher exited before it described its type. Source the workspace that has the type."


class Recorder:
    """Moves messages from the middleware to the writer's queue and publishes the status, independent of the disk."""

    def __init__(self, runtime: NodeRuntime) -> None:
        self._runtime = runtime
        # While the station shuts down, its streams are expected to stop.
        self._is_shutting_down = False
        signal.signal(SHUTDOWN_NOTICE_SIGNAL, self._on_shutdown_notice)
        rig_file, node = runtime.rig_file, runtime.node
        rig = rig_file.rig
        self._directory = _resolve_recording_directory(runtime)
        self._initial_marks = _build_initial_marks(runtime)
        require_free_space(self._directory, rig.recorder)

        self._status_publisher = node.create_publisher(String, RECORDER_STATUS_TOPIC, 1)
        patterns = list_recorded_topics(rig, node.get_namespace())
        self._manager = SubscriptionManager(node, patterns, known_types={MARKS_TOPIC: "std_msgs/msg/String"})
        self._mark_subscription = self._manager.subscriptions[normalize_topic(MARKS_TOPIC)]
        # The streams of a simulator that has played its takes stop before the supervisor announces the shutdown.
        is_simulated = any(device.type == "sim" for device in rig.devices.values())
        self._sim_finished_subscription = (
            subscribe_reliably(node, FINISHED, "std_msgs/msg/Bool") if is_simulated else None
        )

        self._rig_topics_by_name = {normalize_topic(topic): topic for topic in rig.feature_topics}
        self._dropout_detector = DropoutDetector(rig)
        self._started_s = time.monotonic()
        self._lost_counts: dict[str, int] = {}
        is_loss_inferred = capabilities.detect_middleware().loss_method == "publish_times"
        self._loss_detector = LossDetector(rig, is_loss_inferred)
        self._active_warnings: set[str] = set()
        # Every error of a subscription so far, by topic. It stays in the recording after its publisher has gone.
        self._unrecorded_reasons: dict[str, str] = {}
        # The topics that have waited for their type, and have had neither a subscription nor an error since.
        self._unresolved_topics: set[str] = set()
        self._is_starting, self._has_been_ready = True, False

        self._clock_sampler = ClockSampler()
        split_bytes = int(rig.recorder.split_gb * 1e9)
        writer = RecordingWriter(self._directory, rig_file.text, rig_file.calibration_text, split_bytes)
        self._writer = AsyncRecordingWriter(writer, rig.recorder)

    def run(self) -> None:
        """Record until the node is stopped, and close the recording.

        Raises ClapboardError if a write has failed, or if a topic cannot be subscribed to at the start.
        """
        try:
            self._record_until_stopped()
        finally:
            try:
                self._writer.close()
            except ClapboardError as error:
                text = f"RECORDING HAS STOPPED. {error} Earlier messages are readable; an open take is unfinished."
                self._publish_status(is_recording=False, faults=[RecorderFault(code="write_failed", message=text)])
                raise ClapboardError(text) from None
        self._publish_status(is_recording=False)
        progress = self._writer.progress
        message_count = sum(progress.written_counts.values())
        self._log_info(f"Saved {self._directory}: {message_count} messages, {progress.written_bytes / 1e6:.1f} MB.")
        for topic, lost_count in self._lost_counts.items():
            self._log_warning(f"{topic} lost {lost_count} messages.")

    def _on_shutdown_notice(self, *_: object) -> None:
        self._is_shutting_down = True

    def _record_until_stopped(self) -> None:
        """Record and report status until shutdown, then drain the subscriptions. A write failure ends it at once."""
        self._writer.enqueue_metadata(MIDDLEWARE_NAME, capabilities.detect_middleware().build_record())
        self._enqueue_initial_marks()
        self._log_info(f"Recording to {self._directory}")
        next_status_s = 0.0
        for _ in self._runtime.iter_ticks(POLL_PERIOD_S, SPIN_PERIOD_S):
            if self._writer.failure:
                return
            now_s = self._poll_messages()
            if now_s >= next_status_s:
                next_status_s = now_s + STATUS_PERIOD_S
                self._report_status(now_s)
        self._poll_messages()
        for _ in range(MAX_SHUTDOWN_POLL_COUNT):
            if any(subscription.has_backlog for subscription in self._manager.subscriptions.values()):
                self._poll_messages()
        self._update_loss_counts(time.monotonic())
        self._enqueue_clock_pairs(is_final=True)

    def _enqueue_initial_marks(self) -> None:
        now_ns = time.time_ns()
        payloads = [serialize_message(String(data=encode_mark(mark))) for mark in self._initial_marks]
        self._add_topic(self._mark_subscription)
        self._writer.enqueue_messages(
            self._mark_subscription.name, [ReceivedMessage(payload, now_ns, now_ns, 0) for payload in payloads]
        )

    def _poll_messages(self) -> float:
        """Queue all new messages for writing, and return the monotonic time of the poll in seconds."""
        self._enqueue_clock_pairs()
        # Marks are taken first and queued last, so that a mark in the file implies that all earlier messages are too.
        batches = sorted(self._manager.take_messages(), key=lambda batch: batch[0] is self._mark_subscription)
        now_s = time.monotonic()
        self._store_subscription_errors()
        for subscription, messages in batches:
            if subscription.name not in self._writer:
                self._add_topic(subscription)
            self._writer.enqueue_messages(subscription.name, messages)
            self._dropout_detector.on_message(subscription.name, now_s)
            if subscription is self._mark_subscription:
                self._writer.request_flush()
        return now_s

    def _add_topic(self, subscription: PolledSubscription) -> None:
        self._writer.add_topic(
            subscription.name,
            subscription.type_name,
            subscription.schema_text,
            subscription.qos_text,
            subscription.is_latched,
        )

    def _enqueue_clock_pairs(self, is_final: bool = False) -> None:
        for clock_pair in self._clock_sampler.sample_clocks(is_final):
            self._writer.enqueue_clock_pair(*clock_pair)

    def _update_loss_counts(self, now_s: float) -> None:
        """Total the messages lost in transport and dropped by the writer, and store the totals in the recording."""
        subscriptions = self._manager.subscriptions
        transport_counts = Counter({name: subscription.lost_count for name, subscription in subscriptions.items()})
        lost_counts = self._writer.dropped_counts + transport_counts
        for topic, subscription in subscriptions.items():
            self._loss_detector.update_counts(topic, subscription.received_count, lost_counts[topic], now_s)
        self._lost_counts = dict(lost_counts)
        self._writer.set_loss_counts(lost_counts)

    def _report_status(self, now_s: float) -> None:
        """Publish the status, and log each warning that was not active at the last report."""
        self._update_loss_counts(now_s)
        if self._sim_finished_subscription and self._sim_finished_subscription.take_messages():
            self._is_shutting_down = True
        if self._is_starting:
            self._validate_startup(now_s)
        timed_out_topics = self._dropout_detector.find_timed_out_topics(now_s)
        faults = [
            *(
                RecorderFault(code="not_recordable", topic=topic, message=f"{topic} is not recorded. {error}")
                for topic, error in self._manager.errors.items()
            ),
            *filter(None, (self._diagnose_timeout(topic, now_s) for topic in timed_out_topics)),
            *self._list_loss_faults(now_s),
            *self._list_disk_faults(),
        ]
        # No take may start while a topic that has a publisher still waits for its type.
        timed_out_topics += sorted(self._manager.pending_topics.difference(timed_out_topics))
        self._publish_status(is_recording=True, timed_out_topics=timed_out_topics, faults=faults)
        if not timed_out_topics and not self._has_been_ready:
            self._has_been_ready = True
            self._log_info("Ready: every stream of the rig is being recorded.")
        warnings = {fault.message for fault in faults}
        for warning in sorted(warnings - self._active_warnings):
            self._log_warning(warning)
        self._active_warnings = warnings

    def _store_subscription_errors(self) -> None:
        """Store why each topic is not recorded, including one whose publisher left while its type was pending."""
        manager = self._manager
        self._unresolved_topics |= manager.pending_topics
        self._unresolved_topics.difference_update(manager.subscriptions, manager.errors)
        reasons = dict.fromkeys(self._unresolved_topics - manager.pending_topics, EXITED_PUBLISHER_REASON)
        reasons |= manager.errors
        if not reasons.items() <= self._unrecorded_reasons.items():
            self._unrecorded_reasons |= reasons
            self._writer.enqueue_metadata(UNRECORDED_NAME, self._unrecorded_reasons)

    def _validate_startup(self, now_s: float) -> None:
        """Raise ClapboardError if a requested topic cannot be subscribed to, unless a take may have started."""
        manager = self._manager
        if self._mark_subscription.received_count:
            self._is_starting = False
        elif errors := [
            f"{topic}: {error}" for topic, error in manager.errors.items() if topic not in manager.subscriptions
        ]:
            raise ClapboardError(f"The recorder cannot start. {' '.join(errors)}", "Or remove the topic from the rig.")
        else:
            self._is_starting = bool(manager.pending_topics) or now_s - self._started_s < STARTUP_TIMEOUT_S

    def _diagnose_timeout(self, topic: str, now_s: float) -> RecorderFault | None:
        """Return the fault that explains why `topic` has timed out, or None if that is expected or already reported."""
        if self._is_shutting_down or topic in self._manager.errors:
            return None
        subscription = self._manager.subscriptions.get(topic)
        code: FaultCode
        if subscription and subscription.received_count:
            code, message = "timed_out", f"{topic} has stopped sending."
        elif now_s - self._started_s < STARTUP_TIMEOUT_S:
            return None
        elif subscription:
            advice = "Check its device, its QoS and any firewall."
            code, message = "no_messages", f"{subscription.graph_topic} has a publisher, but nothing arrives. {advice}"
        else:
            graph_topic = self._manager.resolve_topic(self._rig_topics_by_name[topic])
            code, message = "no_publisher", f"Nothing publishes {graph_topic}. Start its driver, or correct the rig."
        return RecorderFault(code=code, topic=topic, message=message)

    def _list_loss_faults(self, now_s: float) -> list[RecorderFault]:
        return [
            RecorderFault(code="losing_messages", topic=topic, message=f"{topic} is losing messages.")
            for topic in self._loss_detector.find_lossy_topics(now_s)
        ]

    def _list_disk_faults(self) -> list[RecorderFault]:
        """Return the faults that apply: a stalled disk, and one that will be full within LOW_DISK_WARNING_S."""
        faults = []
        if self._writer.is_stalled:
            message = "The disk has stalled. Messages are buffered in memory, up to the rig's 'buffer_mb'."
            faults.append(RecorderFault(code="disk_stalled", message=message))
        remaining_s = self._writer.progress.disk_remaining_s
        if remaining_s is not None and remaining_s < LOW_DISK_WARNING_S:
            message = f"The disk will be full within {LOW_DISK_WARNING_S} s. Finish this take."
            faults.append(RecorderFault(code="disk_low", message=message))
        return faults

    def _publish_status(
        self, is_recording: bool, timed_out_topics: Sequence[str] = (), faults: Sequence[RecorderFault] = ()
    ) -> None:
        progress = self._writer.progress
        status = RecorderStatus(
            directory=str(self._directory),
            is_recording=is_recording,
            written_counts=progress.written_counts,
            lost_counts=self._lost_counts,
            written_bytes=progress.written_bytes,
            disk_seconds_left=progress.disk_remaining_s,
            timed_out_topics=list(timed_out_topics),
            flushed_ns=progress.flushed_ns,
            faults=list(faults),
        )
        self._status_publisher.publish(String(data=encode_recorder_status(status)))
        if not is_recording and self._status_publisher.get_subscription_count():
            time.sleep(FINAL_STATUS_LINGER_S)

    def _log_info(self, text: str) -> None:
        self._runtime.log.info(escape_control_characters(text))

    def _log_warning(self, text: str) -> None:
        self._runtime.log.warning(escape_control_characters(text))


def _resolve_recording_directory(runtime: NodeRuntime) -> Path:
    """Return the `folder` parameter if it is set, and otherwise a new path under the `out` parameter."""
    if directory := runtime.get_parameter("folder", ""):
        return Path(directory).absolute()
    return generate_recording_path(Path(runtime.require_parameter("out")))


def _build_initial_marks(runtime: NodeRuntime) -> list[Mark]:
    """Return the `task` and `meta` marks that the node's parameters specify."""
    now_ns, marks = time.time_ns(), []
    if task := runtime.get_parameter("task", "").strip():
        marks.append(Mark("task", now_ns, task))
    if meta := {key: value for key in META_KEYS if (value := runtime.get_parameter(key, ""))}:
        marks.append(Mark("meta", now_ns, meta=meta))
    return marks


def main() -> None:
    """Run the node as a process."""
    reuse_freed_memory()
    run_node("recorder", lambda runtime: Recorder(runtime).run())


if __name__ == "__main__":
    main()
