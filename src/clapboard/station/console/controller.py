"""The logic of the primary console: it turns requests into marks, and builds the state that all consoles display."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from clapboard.common.arrays import NS_PER_S
from clapboard.devices.pedals.gestures import Gesture, build_mark
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.marks import Mark, encode_mark_within_limit
from clapboard.rig.model import Rig
from clapboard.station.console.events import format_alert_event, format_take_event
from clapboard.station.console.health import Alert, StationHealth
from clapboard.station.console.recording_monitor import MarkKey, MonitorUpdate, get_mark_key
from clapboard.station.console.state import (
    ConsoleRequest,
    ConsoleState,
    Cue,
    NumberedCue,
    Phase,
    TakeStatus,
    TakeSummary,
)
from clapboard.station.console.take_counter import TakeCounter
from clapboard.station.console.take_validation import TakeValidation
from clapboard.station.console.transitions import (
    SessionConditions,
    compute_next_phase,
    format_phase_transition,
    select_take_cue,
)
from clapboard.station.views.monitor import ViewStatus

NOTICE_DURATION_S = 6.0
# While an alert lasts during a take, its cue repeats with this period.
ALERT_REPEAT_PERIOD_S = 5.0
# One unplugged device raises several alerts in quick succession, which should give one cue.
MIN_ALERT_CUE_INTERVAL_S = 1.0
# A mark is lost if it is not in the file once the recorder has flushed this far past the time it was received.
MARK_WRITE_TIMEOUT_NS = 5 * NS_PER_S
MAX_PUBLISHED_TAKES = 20
MAX_PUBLISHED_CUES = 4


class _PendingMark(NamedTuple):
    """A mark that has been published, but has not been read back from the recording yet."""

    mark: Mark
    receive_ns: int


class _TaskAdvance(NamedTuple):
    """An automatic change to `next_task`, made because the take `take_number` completed its task's quota."""

    take_number: int
    next_task: str | None


class ConsoleController:
    """Applies requests, marks and `RecordingMonitor` updates to the session's takes and task list.

    The takes are those of the marks in the recording, plus pending marks, so that a key press shows at once.
    `publish_mark` sends a mark to the recorder, and `clock` returns monotonic seconds. The caller feeds `health`,
    and empties `log_messages`. `views_path` is the station's views file, if it has one.
    """

    def __init__(
        self,
        rig: Rig,
        publish_mark: Callable[[Mark], None],
        clock: Callable[[], float] = time.monotonic,
        views_path: Path | None = None,
    ) -> None:
        self.health = StationHealth(rig, clock())
        self.log_messages: list[str] = []
        # The response to the last request.
        self.notice = ""
        self._counter = TakeCounter(rig.console)
        self._publish_mark = publish_mark
        self._clock = clock
        self._views_path = views_path
        self._are_sounds_enabled = rig.console.sounds
        self._start_ns = time.time_ns()
        self._phase: Phase = "waiting"
        self._has_read_recording = False
        self._written_marks: set[MarkKey] = set()
        self._pending_marks: dict[MarkKey, _PendingMark] = {}
        self._cues: deque[NumberedCue] = deque(maxlen=MAX_PUBLISHED_CUES)
        self._notice_time_s = 0.0
        self._alerts: list[Alert] = []
        self._last_alert_cue_s = 0.0
        self._last_task_advance: _TaskAdvance | None = None

    @property
    def takes(self) -> list[TakeSummary]:
        """All takes of the recording, oldest first."""
        return self._counter.takes

    @property
    def _is_take_open(self) -> bool:
        return self._counter.take_log.open_take is not None

    def apply_update(self, update: MonitorUpdate) -> None:
        """Apply what was read from the recording. The first update also selects the first task, if none is set."""
        if update.streams:
            self.health.stream_statuses = update.streams
        if update.view_status is not None:
            self.health.view_status = update.view_status
        lost_marks = self._resolve_pending_marks(update.new_marks)
        if update.new_marks or update.validations or lost_marks:
            self._update_takes(update.new_marks, update.validations, lost_marks)
        for mark in lost_marks:
            self.report_rejection(f"The {mark.event} mark did not reach the recording. Send it again.")
        if not self._has_read_recording:
            self._has_read_recording = True
            if not self._counter.take_log.task and (task := self._counter.find_next_incomplete_task()):
                self._send_mark(Mark("task", time.time_ns(), task))

    def on_mark(self, mark: Mark) -> None:
        """Apply a published `mark` before it is written. It must carry a timestamp, which identifies it in the file."""
        if mark not in self._counter:
            self._pending_marks[get_mark_key(mark)] = _PendingMark(mark, time.time_ns())
            self._update_takes([mark])

    def is_mark_stored(self, mark: Mark) -> bool:
        """Return whether `mark` has been read back from the recording."""
        return get_mark_key(mark) in self._written_marks

    def handle_request(self, request: ConsoleRequest, stamp_ns: int) -> Mark | None:
        """Send the mark that `request` asks for, with the wall-clock time `stamp_ns`, or set `notice` to why not.

        Returns the mark if it starts, ends or discards a take.
        """
        action, text, now_s = request.action, request.text.strip(), self._clock()
        blocking_reason = self.health.get_blocking_reason(now_s)
        if action == "refused":
            self.report_rejection(text)
        elif not self._has_read_recording or self.health.has_recorder_stopped(now_s):
            self.report_rejection(blocking_reason or "The recording is still being read. Try again.")
        elif action == "start" and blocking_reason and not self._is_take_open:
            self.report_rejection(f"Not started. {blocking_reason}")
        elif action in ("start", "force_start", "stop", "fail", "discard"):
            return self._send_take_mark("start" if action == "force_start" else action, stamp_ns)
        elif action == "reset_views":
            self._reset_views()
        elif action == "step":
            self._send_step_mark(stamp_ns)
        elif action in ("next", "previous"):
            self._set_task(self._counter.find_adjacent_task(1 if action == "next" else -1), stamp_ns)
        elif action == "task":
            self._set_task(text, stamp_ns)
        elif self._send_mark(Mark("meta", stamp_ns, meta={action: text})):
            self._show_notice(f"The {action.removesuffix('_id')} is now: {text or 'none'}")
        return None

    def report_rejection(self, reason: str) -> None:
        """Show `reason` as the notice, and play the alert cue."""
        self._show_notice(reason)
        self._queue_cue("trouble")

    def update_state(self) -> ConsoleState:
        """Refresh the alerts and the phase, and return the state. Timeouts are only detected here, so call it often."""
        now_s, now_ns = self._clock(), time.time_ns()
        self._update_alerts(now_s)
        self._update_phase(now_s)
        counter, recorder_status = self._counter, self.health.recorder_status
        open_take = counter.take_log.open_take
        task = (open_take.task if open_take else counter.take_log.task) or ""
        tracker = counter.build_subtask_tracker(now_ns)
        return ConsoleState(
            folder=recorder_status.directory if recorder_status else "",
            state=self._phase,
            task=task,
            task_kept=counter.accepted_counts[task],
            task_target=counter.get_quota(task) if task else None,
            subtask=tracker.name,
            step_number=None if tracker.step_index is None else tracker.step_index + 1,
            step_count=len(tracker.steps),
            elapsed_s=round(max(0, now_ns - open_take.start_ns) / NS_PER_S, 1) if open_take else 0.0,
            kept=counter.accepted_counts.total(),
            target=counter.target_count,
            meta=counter.take_log.meta,
            takes=counter.takes[-MAX_PUBLISHED_TAKES:],
            streams=self.health.summarize_streams(now_ns, now_s),
            disk_seconds_left=recorder_status.disk_seconds_left if recorder_status else None,
            alerts=[alert.message for alert in self._alerts],
            warnings=[*self.health.get_device_warnings(), *self.health.view_status.warnings],
            notice=self.notice if now_s - self._notice_time_s < NOTICE_DURATION_S else "",
            arms=self.health.get_follower_modes(),
            driver=self.health.control_source or "",
            cues=list(self._cues),
        )

    def _resolve_pending_marks(self, written_marks: Iterable[Mark]) -> list[Mark]:
        """Drop the pending marks that are now written or have timed out, and return those that timed out."""
        self._written_marks.update(map(get_mark_key, written_marks))
        flushed_ns = self.health.recorder_status.flushed_ns if self.health.recorder_status else 0
        lost_marks = []
        for key, (mark, receive_ns) in list(self._pending_marks.items()):
            if key in self._written_marks:
                del self._pending_marks[key]
            elif flushed_ns - receive_ns >= MARK_WRITE_TIMEOUT_NS:
                del self._pending_marks[key]
                lost_marks.append(mark)
        return lost_marks

    def _update_alerts(self, now_s: float) -> None:
        """Log new alerts and play their cue. While a take is open, repeat the cue for as long as an alert lasts."""
        alerts = self.health.find_alerts(now_s, self._is_take_open)
        new_alerts = [alert for alert in alerts if alert not in self._alerts]
        self.log_messages += [format_alert_event(alert.message) for alert in new_alerts]
        if self._alerts and not alerts:
            self.log_messages.append("All alerts have cleared.")
        self._alerts = alerts
        min_interval_s = MIN_ALERT_CUE_INTERVAL_S if new_alerts else ALERT_REPEAT_PERIOD_S
        if (new_alerts or (alerts and self._is_take_open)) and now_s - self._last_alert_cue_s > min_interval_s:
            self._last_alert_cue_s = now_s
            self._queue_cue("trouble")

    def _update_phase(self, now_s: float) -> None:
        """Advance the session's state machine from the conditions at `now_s`, and log the transition."""
        conditions = SessionConditions(
            has_recorder_stopped=self.health.has_recorder_stopped(now_s),
            is_take_open=self._is_take_open,
            has_read_recording=self._has_read_recording,
            blocking_reason=self.health.get_blocking_reason(now_s),
            has_alerts=bool(self._alerts),
        )
        previous_phase, self._phase = self._phase, compute_next_phase(self._phase, conditions)
        if message := format_phase_transition(previous_phase, self._phase, conditions.blocking_reason):
            self.log_messages.append(message)

    def _send_take_mark(self, action: Literal["start", "stop", "fail", "discard"], stamp_ns: int) -> Mark | None:
        """Send and return the mark for `action`, unless it would have no effect on any take."""
        mark = build_mark(Gesture(action, stamp_ns), self._is_take_open)
        if not mark or (action == "discard" and not self.takes):
            self._show_notice("A take is open already." if self._is_take_open else "No take is open.")
        elif action == "discard" and self.takes[-1].verdict == "discarded":
            self._show_notice("The last take is discarded already.")
        elif self._send_mark(mark):
            return mark
        return None

    def _send_step_mark(self, stamp_ns: int) -> None:
        """Send the mark that starts the next step of the open take, or set `notice` to why there is none."""
        tracker = self._counter.build_subtask_tracker(stamp_ns)
        if not self._is_take_open:
            self._show_notice("No take is open.")
        elif tracker.step_index is None:
            self._show_notice("The task has no steps. List them in the rig, under console: tasks: steps.")
        elif tracker.step_index + 1 == len(tracker.steps):
            self._show_notice("This is the last step.")
        else:
            self._send_mark(Mark("subtask", stamp_ns))

    def _reset_views(self) -> None:
        """Delete the views file, so that the next good take creates a new one."""
        if not self._views_path:
            self._show_notice("This station has no reference views.")
            return
        try:
            self._views_path.unlink(missing_ok=True)
        except OSError as error:
            self.report_rejection(f"{self._views_path} cannot be deleted: {error.strerror}.")
        else:
            self.health.view_status = ViewStatus()
            self._show_notice("The next good take will be the reference view of each camera.")

    def _set_task(self, task: str | None, stamp_ns: int) -> None:
        """Send a task mark. `task` is None if the rig has no task list, and empty if the operator typed nothing."""
        if task is None:
            self._show_notice("The rig lists no tasks. Type one with t, or list them under console: tasks.")
        elif task and self._send_mark(Mark("task", stamp_ns, task)) and self._is_take_open:
            self._show_notice(f"From the next take on, the task is: {task}")

    def _send_mark(self, mark: Mark) -> bool:
        """Publish and apply `mark`. Returns False, after reporting the rejection, if it exceeds the size limit."""
        try:
            encode_mark_within_limit(mark)
        except ClapboardError as error:
            self.report_rejection(str(error))
            return False
        self._publish_mark(mark)
        self.on_mark(mark)
        return True

    def _update_takes(
        self,
        new_marks: Iterable[Mark],
        validations: Mapping[int, TakeValidation] | None = None,
        lost_marks: Iterable[Mark] = (),
    ) -> None:
        """Pass the arguments to `TakeCounter.update_takes`, and handle each resulting change of a take's status."""
        counter, previous_task = self._counter, self._counter.take_log.task
        previous_statuses = {take.number: take.verdict for take in counter.takes}
        previous_marks = counter.take_log.subtask_marks
        counter.update_takes(new_marks, validations, lost_marks)
        is_subtask_marked = self._is_take_open and counter.take_log.subtask_marks != previous_marks
        if is_subtask_marked and (subtask := counter.build_subtask_tracker(time.time_ns()).name):
            self.log_messages.append(f"The subtask is now: {subtask}")
        if counter.take_log.task and counter.take_log.task != previous_task:
            self.log_messages.append(f"The task is now: {counter.take_log.task}")
        for take in [take for take in counter.takes if take.verdict != previous_statuses.get(take.number)]:
            self._on_take_transition(take, previous_statuses.get(take.number))

    def _on_take_transition(self, take: TakeSummary, previous_status: TakeStatus | None) -> None:
        """Log the new status of `take`, play its cue and update the current task."""
        if take.verdict != "checking":
            self.log_messages.append(format_take_event(take))
        # After a failover, earlier takes are read and evaluated again. The previous primary has already handled them.
        ended_before_startup = self._counter.take_log.takes[take.number].end_ns < self._start_ns
        if ended_before_startup and previous_status in (None, "checking"):
            return
        if cue := select_take_cue(previous_status, take.verdict):
            self._queue_cue(cue)
        self._update_current_task(take)

    def _update_current_task(self, take: TakeSummary) -> None:
        """Advance to the next task when `take` completes its quota. Revert if that take is later rejected."""
        counter, current_task = self._counter, self._counter.take_log.task
        is_accepted, is_quota_met = take.verdict == "good", counter.is_quota_met(take.task)
        if is_accepted and counter.accepted_counts.total() == counter.target_count:
            self._show_notice(f"Done: {counter.target_count} takes are kept.")
            self._queue_cue("done")
        elif is_accepted and take.task == current_task and take.task in counter.quotas:
            if is_quota_met and (next_task := counter.find_next_incomplete_task(take.task)):
                self._last_task_advance = _TaskAdvance(take.number, next_task)
                self._set_task(next_task, time.time_ns())
                self._queue_cue("done")
        elif self._last_task_advance == _TaskAdvance(take.number, current_task) and not is_quota_met:
            self._last_task_advance = None
            self._set_task(take.task, time.time_ns())

    def _show_notice(self, text: str) -> None:
        self.notice, self._notice_time_s = text, self._clock()
        self.log_messages.append(text)

    def _queue_cue(self, cue: Cue) -> None:
        if self._are_sounds_enabled:
            self._cues.append(NumberedCue(self._cues[-1].sequence_number + 1 if self._cues else 1, cue))
