"""The ROS side of the primary console: it feeds a `ConsoleController`, and publishes its marks and its state."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import get_args

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from rclpy.serialization import deserialize_message
from std_msgs.msg import String

from clapboard.errors import ClapboardError
from clapboard.messages.protocol.control import parse_control_state
from clapboard.messages.protocol.marks import Mark, encode_mark, parse_marks
from clapboard.messages.protocol.recorder_status import RecorderStatus
from clapboard.messages.protocol.topics import CONTROL_TOPIC, DIAGNOSTICS_TOPIC, MARKS_TOPIC
from clapboard.nodes.support.middleware.polled_service import PolledTriggerService
from clapboard.nodes.support.protocol_subscriptions import StringSubscription, iter_device_health, subscribe_reliably
from clapboard.nodes.support.runtime import RECORDER_NODE_NAME
from clapboard.rig.model import Rig
from clapboard.station.console.controller import ConsoleController
from clapboard.station.console.election import ConsoleId
from clapboard.station.console.recording_monitor import MonitorUpdate, RecordingMonitor
from clapboard.station.console.services import TAKE_SERVICE_PREFIX, TakeAction, TakeServices, build_status_response
from clapboard.station.console.state import (
    CONSOLE_REQUEST_TOPIC,
    CONSOLE_STATE_TOPIC,
    ConsoleState,
    encode_state,
    parse_request,
)

STATE_PUBLISH_PERIOD_S = 0.25
# The recorder's flush period.
RECORDING_POLL_PERIOD_S = 0.19
# For this long after a mark, or while a validation is pending, the recording is polled at every update.
FAST_POLL_DURATION_S = 0.5


class PrimaryConsole:
    """Monitors the recording in `recording_directory`, and handles the requests of all consoles of the station."""

    def __init__(
        self, node: Node, console_id: ConsoleId, rig: Rig, recording_directory: Path, views_path: Path | None = None
    ) -> None:
        self.recording_directory = recording_directory
        self.state = ConsoleState(keeper=str(console_id))
        self.controller = ConsoleController(rig, self._publish_mark, views_path=views_path)
        self._console_id = str(console_id)
        self._node = node
        self._mark_publisher = node.create_publisher(String, MARKS_TOPIC, 100)
        self._state_publisher = node.create_publisher(String, CONSOLE_STATE_TOPIC, 10)
        self._mark_subscription = StringSubscription(node, MARKS_TOPIC)
        self._request_subscription = StringSubscription(node, CONSOLE_REQUEST_TOPIC)
        self._control_subscription = StringSubscription(node, CONTROL_TOPIC, depth=1) if rig.policy else None
        self._diagnostics_subscription = subscribe_reliably(
            node, DIAGNOSTICS_TOPIC, "diagnostic_msgs/msg/DiagnosticArray", depth=200
        )
        self._take_services = TakeServices(self.controller)
        self._services: dict[TakeAction, PolledTriggerService] = {
            action: PolledTriggerService(node, TAKE_SERVICE_PREFIX + action) for action in get_args(TakeAction)
        }
        self._status_service = PolledTriggerService(node, f"{TAKE_SERVICE_PREFIX}status")
        self._monitor = RecordingMonitor(recording_directory, rig, views_path)
        # The monitor runs in a thread, so that neither a slow disk nor a long take delays a key press or an alert.
        self._monitor_thread = ThreadPoolExecutor(1)
        self._running_poll: Future[MonitorUpdate] | None = None
        self._last_poll_s = self._fast_poll_end_s = self._last_publish_s = 0.0
        self._has_matched_recorder = False

    def close(self) -> None:
        """Withdraw the services, and stop polling the recording without waiting for a running poll."""
        self._take_services.send_responses(is_closing=True)
        for service in (*self._services.values(), self._status_service):
            service.close()
        self._monitor_thread.shutdown(wait=False, cancel_futures=True)

    def update_state(self, recorder_statuses: list[RecorderStatus]) -> bool:
        """Process `recorder_statuses` and all other new input. Returns whether `state` was replaced and published."""
        now_s = time.monotonic()
        for status in recorder_statuses:
            if Path(status.directory) == self.recording_directory:
                self.controller.health.on_recorder_status(status, now_s)
        self._receive_marks(now_s)
        self._receive_requests()
        self._receive_service_requests()
        self._receive_health_reports(now_s)
        self._apply_finished_poll(now_s)
        self._start_poll_if_due(now_s)
        state = self.controller.update_state().model_copy(update={"keeper": self._console_id})
        self._take_services.send_responses()
        for request in self._status_service.take_requests():
            request.send_response(*build_status_response(state))
        has_new_events = bool(self.controller.log_messages) or state.cues != self.state.cues
        if not has_new_events and now_s - self._last_publish_s < STATE_PUBLISH_PERIOD_S:
            return False
        self.state, self._last_publish_s = state, now_s
        if self._state_publisher.get_subscription_count():
            self._state_publisher.publish(String(data=encode_state(self.state)))
        return True

    def take_log_messages(self) -> list[str]:
        """Remove and return the controller's log messages."""
        messages, self.controller.log_messages = self.controller.log_messages, []
        return messages

    def _publish_mark(self, mark: Mark) -> None:
        self._mark_publisher.publish(String(data=encode_mark(mark)))

    def _receive_marks(self, now_s: float) -> None:
        """Apply the timestamped marks that have arrived, and poll the recording faster after any mark."""
        for receive_ns, text in self._mark_subscription.take_strings():
            self._fast_poll_end_s = now_s + FAST_POLL_DURATION_S
            marks, warnings = parse_marks([(receive_ns, text)])
            if not marks:
                self.controller.report_rejection(" ".join(warnings))
            # A mark without a timestamp gets the recorder's receive time, so it is applied only from the file.
            elif marks[0].stamp_ns != receive_ns:
                self.controller.on_mark(marks[0])

    def _receive_requests(self) -> None:
        """Pass the controller each request that is addressed to this console or to none."""
        for receive_ns, text in self._request_subscription.take_strings():
            try:
                request = parse_request(text)
                if request.recipient in ("", self._console_id):
                    # The mark gets the receive time, because the sender's computer may have a different clock.
                    self.controller.handle_request(request, receive_ns)
            except ClapboardError as error:
                self.controller.log_messages.append(str(error))

    def _receive_service_requests(self) -> None:
        """Submit the waiting requests in the order in which they were sent, such as a stop before the next start."""
        requests = [
            (action, request) for action, service in self._services.items() for request in service.take_requests()
        ]
        for action, request in sorted(requests, key=lambda entry: entry[1].send_ns):
            self._take_services.submit_request(action, request.send_response)

    def _receive_health_reports(self, now_s: float) -> None:
        """Update the station's health from device diagnostics and, in a rollout, the arbiter's control state."""
        health = self.controller.health
        for payload, *_ in self._diagnostics_subscription.take_messages():
            diagnostics = deserialize_message(payload, DiagnosticArray)
            for device_name, device_health in iter_device_health(diagnostics, self._node.get_namespace()):
                health.on_device_health(device_name, device_health, now_s)
        if self._control_subscription:
            for _, text in self._control_subscription.take_strings():
                with suppress(ClapboardError):
                    health.control_source = parse_control_state(text).control_source

    def _apply_finished_poll(self, now_s: float) -> None:
        """Pass the controller the result of the background poll of the recording, if that has finished."""
        if not self._running_poll or not self._running_poll.done():
            return
        try:
            update = self._running_poll.result()
            self.controller.health.read_error = None
        except (ClapboardError, OSError) as error:
            update = MonitorUpdate()
            self.controller.health.read_error = str(error)
        self._running_poll = None
        self.controller.apply_update(update)
        if update.is_validation_pending:
            self._fast_poll_end_s = now_s + FAST_POLL_DURATION_S

    def _start_poll_if_due(self, now_s: float) -> None:
        status = self.controller.health.recorder_status
        is_due = now_s < self._fast_poll_end_s or now_s - self._last_poll_s >= RECORDING_POLL_PERIOD_S
        # The controller sends no mark before its first update, so delaying the poll also prevents lost marks.
        if is_due and not self._running_poll and status and status.flushed_ns and self._is_recorder_matched():
            self._running_poll = self._monitor_thread.submit(self._monitor.poll_recording, status.flushed_ns)
            self._last_poll_s = now_s

    def _is_recorder_matched(self) -> bool:
        """Return whether DDS has matched the mark publisher with every Clapboard subscriber, the recorder included."""
        if not self._has_matched_recorder:
            subscribers = self._node.get_subscriptions_info_by_topic(self._mark_publisher.topic_name)
            node_names = [info.node_name for info in subscribers if info.node_name.startswith("clapboard_")]
            matched_count = self._mark_publisher.get_subscription_count()
            self._has_matched_recorder = RECORDER_NODE_NAME in node_names and matched_count >= len(node_names)
        return self._has_matched_recorder
