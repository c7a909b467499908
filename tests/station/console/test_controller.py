"""The primary console's logic, on a simulated clock."""

import time

import pytest

from clapboard.devices.health import DeviceHealth, HealthLevel
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.marks import Mark
from clapboard.messages.protocol.recorder_status import RecorderFault, RecorderStatus
from clapboard.rig.loader import parse_rig
from clapboard.station.console.controller import ConsoleController
from clapboard.station.console.recording_monitor import MonitorUpdate
from clapboard.station.console.services import RESPONSE_TIMEOUT_S, TakeServices
from clapboard.station.console.state import ConsoleRequest, encode_state, parse_state
from clapboard.station.console.stream_monitor import StreamStatus
from clapboard.station.console.take_validation import TakeValidation
from clapboard.station.console.ui.screen import render_screen
from tests.support.bags import RIG_TEXT

TASK_LIST = "console: {tasks: [{task: pick, takes: 2}, place], takes_per_task: 1}"
POLICY_LIMITS = "policy: {limits: {a: {min: 0, max: 1, max_speed: 1}, b: {min: 0, max: 1, max_speed: 1}}}"


class ControllerHarness:
    """A controller whose recorder is running and whose recording contains `recorded_marks`."""

    def __init__(self, rig_sections="", recorded_marks=()):
        self.now_s, self.sent_marks = 100.0, []
        rig = parse_rig(RIG_TEXT + rig_sections, "rig")
        self.controller = ConsoleController(rig, self.sent_marks.append, lambda: self.now_s)
        self.send_recorder_status()
        self.apply_update(new_marks=list(recorded_marks))

    def apply_update(self, **fields):
        self.controller.apply_update(MonitorUpdate(**fields))
        return self.controller.update_state()

    def send_recorder_status(self, delay_s=0.2, flushed_ns=None, **fields):
        self.now_s += delay_s
        status = RecorderStatus(directory="recording", flushed_ns=flushed_ns or time.time_ns(), **fields)
        self.controller.health.on_recorder_status(status, self.now_s)
        return self.controller.update_state()

    def send_timeouts(self, *topics):
        faults = [RecorderFault(code="timed_out", topic=topic, message=f"{topic} timed out.") for topic in topics]
        return self.send_recorder_status(timed_out_topics=list(topics), faults=faults)

    def send_device_health(self, name, level, message, **values):
        self.controller.health.on_device_health(name, DeviceHealth(level, message, values), self.now_s)

    def send_request(self, action, text=""):
        self.controller.handle_request(ConsoleRequest(action=action, text=text), time.time_ns())
        return self.controller.update_state()

    def record_take(self, exclusion_reason=None):
        self.send_request("start")
        start_ns = self.sent_marks[-1].stamp_ns
        assert self.send_request("stop").takes[-1].verdict == "checking"
        validations = {start_ns: TakeValidation(exclusion_reason)}
        return self.apply_update(new_marks=list(self.sent_marks), validations=validations)


class ServiceHarness(ControllerHarness):
    """The controller behind the take services, with the responses that they have sent."""

    def __init__(self):
        super().__init__()
        self.responses, self.services = [], TakeServices(self.controller, lambda: self.now_s)

    def call_service(self, action):
        self.services.submit_request(action, lambda *response: self.responses.append(response))

    def take_responses(self):
        self.services.send_responses()
        responses, self.responses = self.responses, []
        return responses


def get_cues(state):
    return [cue for _, cue in state.cues]


def test_excluded_take_is_redo_with_alert_cue():
    state = ControllerHarness().record_take("gap: /cam silent")
    assert state.takes[-1].verdict == "redo"
    assert get_cues(state) == ["start", "stop", "trouble"]


def test_take_services_respond_once_mark_is_stored_and_take_is_evaluated():
    harness = ServiceHarness()
    harness.call_service("start")
    assert not harness.take_responses()
    harness.apply_update(new_marks=list(harness.sent_marks))
    assert harness.take_responses() == [(True, "Take 0 started.")]
    harness.call_service("stop")
    harness.apply_update(new_marks=list(harness.sent_marks))
    assert not harness.take_responses()
    harness.apply_update(validations={harness.sent_marks[0].stamp_ns: TakeValidation("gap")})
    assert harness.take_responses() == [(True, "Take 0, 0.0 s: REDO (gap).")]


def test_take_services_with_request_without_effect_respond_with_reason():
    harness = ServiceHarness()
    harness.call_service("stop")
    harness.record_take()
    harness.send_request("discard")
    harness.call_service("discard")
    harness.send_timeouts("/cam")
    harness.call_service("start")
    successes, messages = zip(*harness.take_responses(), strict=True)
    assert successes == (False, False, False)
    assert messages[:2] == ("No take is open.", "The last take is discarded already.")
    assert "/cam" in messages[2]


def test_take_services_with_mark_that_is_never_stored_respond_with_failure():
    harness = ServiceHarness()
    harness.call_service("start")
    harness.now_s += RESPONSE_TIMEOUT_S + 1
    assert harness.take_responses() == [(False, "The start mark was not found in the recording. Check the recorder.")]


def test_only_accepted_takes_count_toward_target():
    harness = ControllerHarness("console: {target: 1}")
    harness.record_take("gap: /cam silent")
    for action in ("start", "fail", "start", "discard"):
        state = harness.send_request(action)
    assert state.kept == 0
    assert get_cues(state)[-1] == "discard"
    state = harness.record_take()
    assert [take.verdict for take in state.takes] == ["redo", "failed", "discarded", "good"]
    assert state.kept == state.target == 1
    assert get_cues(state)[-1] == "done"
    assert parse_state(encode_state(state)) == state


def test_accepted_take_without_task_has_warning():
    assert "no task" in ControllerHarness().record_take().takes[-1].reason


def test_task_advances_at_quota_and_reverts_on_discard():
    harness = ControllerHarness(TASK_LIST)
    assert [harness.record_take(reason).task for reason in (None, "gap", None)] == ["pick", "pick", "place"]
    assert harness.send_request("discard").task == "pick"
    harness.record_take()
    state = harness.record_take()
    assert state.kept == state.target == 3
    assert state.task_kept == state.task_target == 1
    assert [mark.task for mark in harness.sent_marks if mark.event == "task"] == ["pick", "place", "pick", "place"]


def test_task_navigation_wraps_around():
    harness = ControllerHarness(TASK_LIST, [Mark("task", 1, "place")])
    assert [harness.send_request(action).task for action in ("next", "next", "previous")] == ["pick", "place", "pick"]


def test_takes_before_failover_count_without_cues_or_marks():
    harness = ControllerHarness(TASK_LIST, [Mark("task", 1, "place"), Mark("start", 2), Mark("stop", 3)])
    state = harness.apply_update(validations={2: TakeValidation(None)})
    assert state.kept == 1
    assert state.cues == []
    assert harness.sent_marks == []


def test_timed_out_topic_blocks_start_unless_forced():
    harness = ControllerHarness(recorded_marks=[Mark("task", 1, "wave")])
    assert harness.send_recorder_status().state == "ready"
    assert harness.send_recorder_status(timed_out_topics=["/command"]).state == "blocked"
    state = harness.send_request("start")
    assert "/command" in state.notice
    assert "QoS" in state.notice
    assert harness.sent_marks == []
    assert get_cues(state) == ["trouble"]
    assert harness.send_request("force_start").state == "recording"
    assert harness.send_request("stop").state == "blocked"


def test_repeated_request_sends_one_mark():
    harness = ControllerHarness()
    for action in ("discard", "stop", "start", "start", "stop", "stop"):
        harness.send_request(action)
    for mark in harness.sent_marks:
        harness.controller.on_mark(mark)
    assert [mark.event for mark in harness.sent_marks] == ["start", "stop"]
    assert len(harness.controller.update_state().takes) == 1


def test_operator_robot_and_note_become_meta_marks():
    harness = ControllerHarness()
    meta = {"operator": "Zoë", "robot_id": "7", "note": "new pads"}
    for key, text in meta.items():
        state = harness.send_request(key, text)
    assert state.meta == meta
    assert {mark.event for mark in harness.sent_marks} == {"meta"}


def test_oversized_note_is_rejected():
    harness = ControllerHarness()
    assert "too long" in harness.send_request("note", "x" * 70_000).notice
    assert harness.sent_marks == []


def test_stalled_writes_raise_alert_that_repeats_during_take():
    harness = ControllerHarness()
    harness.send_request("start")
    states = [harness.send_recorder_status(flushed_ns=5) for _ in range(36)]
    assert not states[3].alerts
    assert "stopped writing" in states[5].alerts[0]
    assert get_cues(states[-1]) == ["start", "trouble", "trouble"]
    assert not harness.send_recorder_status().alerts


def test_unresponsive_recorder_raises_alert_within_one_second():
    harness = ControllerHarness()
    harness.now_s += 0.9
    state = harness.controller.update_state()
    assert "does not respond" in state.alerts[0]
    assert {stream.ok for stream in state.streams} == {False}


def test_unwritten_mark_is_withdrawn():
    harness = ControllerHarness()
    harness.send_request("start")
    harness.send_recorder_status(flushed_ns=time.time_ns() + 10**10)
    state = harness.apply_update()
    assert state.state == "ready"
    assert state.takes == []
    assert "did not reach" in state.notice


def test_device_error_frozen_camera_and_dead_node_raise_alerts():
    harness = ControllerHarness("devices: {foot: {type: pedal}}\nconsole: {sounds: false}")
    harness.send_device_health("foot", HealthLevel.ERROR, "It was unplugged.")
    state = harness.apply_update(streams={"/cam/compressed": StreamStatus(30, 9, frozen_since_ns=1)})
    assert state.alerts == ["/cam/compressed is frozen: it repeats one image.", "foot: It was unplugged."]
    assert not state.streams[0].ok
    assert state.cues == []
    assert "does not report" in harness.send_recorder_status(delay_s=2).alerts[1]


def test_disarmed_follower_raises_alert_only_during_take():
    harness = ControllerHarness(
        "devices: {arm: {type: arm, model: so101, role: follower, port: p, topic: t, commands: c}}"
    )
    harness.send_device_health("arm", HealthLevel.WARN, "Disarmed.", mode="disarmed")
    assert not harness.send_recorder_status().alerts
    state = harness.send_request("start")
    assert "arm is disarmed" in state.alerts[0]
    assert get_cues(state) == ["start", "trouble"]
    harness.send_device_health("arm", HealthLevel.OK, "Following.", mode="following")
    assert not harness.send_recorder_status().alerts


def test_paused_rollout_blocks_start_without_alert():
    harness = ControllerHarness(POLICY_LIMITS)
    harness.controller.health.control_source = "nobody"
    assert not harness.send_timeouts("/command").alerts
    assert "rollout is paused" in harness.send_request("start").notice


def test_paused_rollout_keeps_alert_of_topic_below_command_topic():
    harness = ControllerHarness(POLICY_LIMITS)
    harness.controller.health.control_source = "nobody"
    assert harness.send_timeouts("/command", "/command/wrist/image").alerts == ["/command/wrist/image timed out."]


@pytest.mark.parametrize(
    ("section", "expected_error"),
    [
        ("{tasks: [a, a]}", "listed twice"),
        ("{tasks: ['']}", "tasks"),
        ("{target: 0}", "target"),
        ("{task: a}", "'tasks'"),
    ],
)
def test_invalid_console_section_is_rejected(section, expected_error):
    with pytest.raises(ClapboardError, match=expected_error):
        parse_rig(f"{RIG_TEXT}console: {section}", "rig")


def test_step_request_advances_through_steps_of_open_take():
    harness = ControllerHarness("console: {tasks: [{task: stack, steps: [reach, grasp]}]}")

    def send_request(action):
        harness.controller.handle_request(ConsoleRequest(action=action), time.time_ns())
        state = parse_state(encode_state(harness.controller.update_state()))
        return state.step_number, state.subtask, state.notice

    assert send_request("step") == (1, "reach", "No take is open.")
    assert send_request("start")[:2] == (1, "reach")
    assert send_request("step")[:2] == (2, "grasp")
    assert "Step 2 of 2: grasp" in [
        line.text.strip() for line in render_screen(harness.controller.update_state(), 80, 24)
    ]
    assert send_request("step") == (2, "grasp", "This is the last step.")
    assert send_request("stop")[:2] == (1, "reach")
    assert [mark.event for mark in harness.sent_marks] == ["task", "start", "subtask", "stop"]
