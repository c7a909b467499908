"""Current faults of a station, from the recorder's status, device diagnostics and the recorded streams."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from clapboard.common.arrays import NS_PER_S
from clapboard.common.names import normalize_topic
from clapboard.devices.health import DeviceHealth, HealthLevel
from clapboard.messages.protocol.control import ControlSource
from clapboard.messages.protocol.recorder_status import RecorderStatus, get_start_blocking_reason
from clapboard.rig.model import Rig
from clapboard.station.console.state import StreamSummary
from clapboard.station.console.stream_monitor import StreamStatus
from clapboard.station.views.monitor import ViewStatus
from clapboard.timeline.values.publishers import CONFLICT_SUMMARY

# The recorder flushes and reports five times per second, so this is four missed reports.
RECORDER_ALERT_TIMEOUT_S = 0.8
RECORDER_STOPPED_TIMEOUT_S = 5.0
# Devices report twice per second.
DEVICE_ALERT_TIMEOUT_S = 1.5
# Time for the nodes to start and discover each other, before a missing first report is an alert.
STARTUP_TIMEOUT_S = 15.0


class AlertCode(Enum):
    """The kind of fault that an alert reports."""

    RECORDER_MISSING = auto()
    RECORDER_UNRESPONSIVE = auto()
    # Reported by the recorder itself.
    RECORDER_FAULT = auto()
    RECORDING_CLOSED = auto()
    RECORDING_UNREADABLE = auto()
    WRITES_STALLED = auto()
    STREAM_FROZEN = auto()
    PUBLISHER_CONFLICT = auto()
    VIEW_CHANGED = auto()
    DEVICE_UNRESPONSIVE = auto()
    DEVICE_ERROR = auto()
    FOLLOWER_DISARMED = auto()


@dataclass(frozen=True)
class Alert:
    """A fault that the operator must act on. It stays equal while its cause lasts, so `message` has no live values."""

    code: AlertCode
    # The affected topic's name in the recording, or None if the fault concerns no single topic.
    topic: str | None
    message: str


class _DeviceReport(NamedTuple):
    health: DeviceHealth
    receive_s: float


class StationHealth:
    """Collects status reports and derives alerts from them. Times in seconds are on the monotonic clock."""

    def __init__(self, rig: Rig, now_s: float) -> None:
        self.recorder_status: RecorderStatus | None = None
        self.stream_statuses: Mapping[str, StreamStatus] = {
            normalize_topic(topic): StreamStatus() for topic in rig.feature_topics
        }
        # The error of the last attempt to read the recording, if that failed.
        self.read_error: str | None = None
        self.view_status = ViewStatus()
        # None unless a rollout is running.
        self.control_source: ControlSource | None = None
        self._command_topics = {normalize_topic(source.topic) for source in rig.commands}
        self._camera_topics = {normalize_topic(camera.topic) for camera in rig.cameras.values()}
        self._device_names = [name for name, device in rig.devices.items() if device.type != "sim"]
        self._device_reports: dict[str, _DeviceReport] = {}
        self._start_s = self._last_status_s = self._last_flush_s = now_s

    def on_recorder_status(self, status: RecorderStatus, now_s: float) -> None:
        """Store a `status` that was received at `now_s`."""
        if self.recorder_status is None or status.flushed_ns != self.recorder_status.flushed_ns:
            self._last_flush_s = now_s
        self.recorder_status, self._last_status_s = status, now_s

    def on_device_health(self, device_name: str, health: DeviceHealth, now_s: float) -> None:
        """Store a diagnostic report that was received at `now_s`. Devices that the rig does not list are ignored."""
        if device_name in self._device_names:
            self._device_reports[device_name] = _DeviceReport(health, now_s)

    def has_recorder_stopped(self, now_s: float) -> bool:
        """Return whether the recorder has closed the recording, or has not reported for RECORDER_STOPPED_TIMEOUT_S."""
        status = self.recorder_status
        if status is None:
            return False
        return not status.is_recording or now_s - self._last_status_s > RECORDER_STOPPED_TIMEOUT_S

    def get_blocking_reason(self, now_s: float) -> str | None:
        """Return why no take may start now, or None if one may."""
        status = self.recorder_status
        if status is None:
            return "The recorder has not started yet."
        if self.has_recorder_stopped(now_s):
            return "The recorder has stopped."
        if self.control_source == "nobody" and not self._command_topics.isdisjoint(status.timed_out_topics):
            return "The rollout is paused. Press A to give the policy control."
        return get_start_blocking_reason(status)

    def find_alerts(self, now_s: float, is_take_open: bool) -> list[Alert]:
        """Return the current alerts. If the recorder is not running, that is the only one."""
        status = self.recorder_status
        if status is None:
            alert = Alert(AlertCode.RECORDER_MISSING, None, "No recorder is running. Nothing is being recorded.")
            return [alert] if self._has_startup_timed_out(now_s) else []
        alerts = [Alert(AlertCode.RECORDER_FAULT, fault.topic, fault.message) for fault in status.faults]
        if not status.is_recording:
            return alerts or [Alert(AlertCode.RECORDING_CLOSED, None, "The recording is closed.")]
        if now_s - self._last_status_s > RECORDER_ALERT_TIMEOUT_S:
            message = "The recorder does not respond. It may not be recording."
            return [Alert(AlertCode.RECORDER_UNRESPONSIVE, None, message)]
        if self.control_source == "nobody" and not is_take_open:
            # A paused arbiter sends no commands, so a timeout on a command topic is expected.
            alerts = [alert for alert in alerts if alert.topic not in self._command_topics]
        if now_s - self._last_flush_s > RECORDER_ALERT_TIMEOUT_S:
            message = "The recorder has stopped writing: no data reaches the disk."
            alerts.append(Alert(AlertCode.WRITES_STALLED, None, message))
        alerts += self._iter_stream_alerts(status)
        alerts += self._iter_device_alerts(now_s, is_take_open)
        alerts += [Alert(AlertCode.VIEW_CHANGED, None, message) for message in self.view_status.alerts]
        if self.read_error:
            message = f"The recording cannot be read, so takes are not checked: {self.read_error}"
            alerts.append(Alert(AlertCode.RECORDING_UNREADABLE, None, message))
        return alerts

    def get_device_warnings(self) -> list[str]:
        """Return "device: message" for each device whose last report was a warning."""
        return [
            f"{name}: {report.health.message}"
            for name, report in self._device_reports.items()
            if report.health.level == HealthLevel.WARN
        ]

    def get_follower_modes(self) -> dict[str, str]:
        """Return the last reported mode of each follower arm, by device name."""
        reports = self._device_reports.items()
        return {name: mode for name, report in reports if (mode := report.health.values.get("mode"))}

    def summarize_streams(self, now_ns: int, now_s: float) -> list[StreamSummary]:
        """Return one summary per feature topic. Ages are relative to `now_ns`, on the wall clock."""
        status, summaries = self.recorder_status, []
        # Streams are measured from the recording, so nothing is known of them without a running recorder.
        is_measured = bool(status and status.is_recording) and now_s - self._last_status_s <= RECORDER_ALERT_TIMEOUT_S
        for topic, stream in self.stream_statuses.items():
            last_ns = stream.last_receive_ns
            has_fault = bool(stream.frozen_since_ns) or stream.has_publisher_conflict
            summary = StreamSummary(
                topic=topic,
                rate_hz=round(stream.rate_hz, 1),
                age_s=None if last_ns is None else round(max(0, now_ns - last_ns) / NS_PER_S, 1),
                lost=status.lost_counts.get(topic, 0) if status else 0,
                ok=is_measured and status is not None and topic not in status.timed_out_topics and not has_fault,
            )
            summaries.append(summary)
        return summaries

    def _has_startup_timed_out(self, now_s: float) -> bool:
        return now_s - self._start_s > STARTUP_TIMEOUT_S

    def _iter_stream_alerts(self, status: RecorderStatus) -> Iterator[Alert]:
        for topic, stream in self.stream_statuses.items():
            if stream.frozen_since_ns and topic not in status.timed_out_topics:
                repeated_value = "image" if topic in self._camera_topics else "timestamp"
                yield Alert(AlertCode.STREAM_FROZEN, topic, f"{topic} is frozen: it repeats one {repeated_value}.")
            if stream.has_publisher_conflict:
                yield Alert(AlertCode.PUBLISHER_CONFLICT, topic, f"{topic} {CONFLICT_SUMMARY}. Stop one of them.")

    def _iter_device_alerts(self, now_s: float, is_take_open: bool) -> Iterator[Alert]:
        """Yield an alert for each device that does not report, reports an error, or is disarmed during a take."""
        for name in self._device_names:
            report = self._device_reports.get(name)
            has_timed_out = (
                now_s - report.receive_s > DEVICE_ALERT_TIMEOUT_S if report else self._has_startup_timed_out(now_s)
            )
            if has_timed_out:
                message = f"{name}: its node does not report. Restart the recording."
                yield Alert(AlertCode.DEVICE_UNRESPONSIVE, None, message)
            elif report and report.health.level >= HealthLevel.ERROR:
                yield Alert(AlertCode.DEVICE_ERROR, None, f"{name}: {report.health.message}")
            elif report and is_take_open and report.health.values.get("mode") == "disarmed":
                # Between takes, a disarmed follower is only a warning.
                message = f"{name} is disarmed, so it does not move in this take. Discard the take, and arm it."
                yield Alert(AlertCode.FOLLOWER_DISARMED, None, message)
