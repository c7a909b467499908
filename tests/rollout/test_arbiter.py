"""The arbiter's safety rules, on a simulated clock. Commands are (elbow, gripper, wheel)."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clapboard.errors import ClapboardError
from clapboard.rollout.arbiter import STOP_REPEAT_DURATION_S, Arbiter
from clapboard.rollout.axis import Axis
from clapboard.rollout.plan import ActionPlan

COMMAND_TIMEOUT_S, DISARM_TIMEOUT_S, MAX_STEP_S, PERIOD_S = 0.25, 2.0, 0.03, 0.01
AXES = (
    Axis("elbow.pos", -1, 1, max_rate=5, ramp_rate=1),
    Axis("gripper", 0, 1, max_rate=5, ramp_rate=1, initial_value=0, is_streamed=False),
    Axis("wheel", -2, 2, max_rate=4, ramp_rate=4, rest_value=0, is_streamed=False),
)
ACTION = {"elbow": 0.9, "gripper": 0.5, "wheel": 1.0}
# ACTION once it has been reached, and the same with the wheel stopped.
MOVING_COMMAND, STOP_COMMAND = (0.9, 0.5, 1.0), (0.9, 0.5, 0)


def build_arbiter():
    return Arbiter(AXES, COMMAND_TIMEOUT_S, DISARM_TIMEOUT_S, MAX_STEP_S)


class SimulatedRobot:
    """An arbiter, and a robot whose elbow reaches each command immediately."""

    def __init__(self):
        self.arbiter = build_arbiter()
        self.now_s, self.elbow_position = 100.0, 0.2

    def simulate(self, duration_s, policy=None, operator=None, control_epoch=None):
        """Send the values `policy` and `operator` in every period, and return the arbiter's commands."""
        arbiter, commands = self.arbiter, []
        for _ in range(round(duration_s / PERIOD_S)):
            self.now_s += PERIOD_S
            arbiter.on_state({"elbow": self.elbow_position}, self.now_s)
            if policy:
                epoch = arbiter.control_epoch if control_epoch is None else control_epoch
                arbiter.on_policy_action(epoch, policy, self.now_s)
            if operator:
                arbiter.on_operator_command(operator, self.now_s)
            if (command := arbiter.compute_command(self.now_s)) is not None:
                commands.append(command)
                self.elbow_position = command[0]
        return commands

    def request_handover(self):
        """Return the new control source."""
        self.arbiter.transfer_control(self.arbiter.select_handover_target(self.now_s), self.now_s)
        return self.arbiter.control_source


@pytest.fixture
def robot():
    """A robot that the policy controls, and that has reached ACTION."""
    robot = SimulatedRobot()
    robot.simulate(0.1, ACTION)
    robot.arbiter.transfer_control("policy", robot.now_s)
    assert robot.simulate(1, ACTION)[-1] == MOVING_COMMAND
    return robot


def test_arbiter_sends_nothing_until_armed():
    assert SimulatedRobot().simulate(5, policy=ACTION, operator=ACTION) == []


def test_arming_requires_a_running_policy():
    robot = SimulatedRobot()
    robot.simulate(0.1)
    with pytest.raises(ClapboardError, match="no action yet"):
        robot.arbiter.transfer_control("policy", robot.now_s)


def test_arming_requires_a_fresh_measured_position():
    robot = SimulatedRobot()
    robot.simulate(0.1)
    later_s = robot.now_s + 1
    robot.arbiter.on_policy_action(0, ACTION, later_s)
    with pytest.raises(ClapboardError, match=r"no value for 'elbow\.pos'"):
        robot.arbiter.transfer_control("policy", later_s)
    assert robot.arbiter.compute_command(later_s) is None


def test_arming_ramps_from_measured_position():
    robot = SimulatedRobot()
    robot.simulate(0.1, ACTION)
    robot.arbiter.transfer_control("policy", robot.now_s)
    commands = robot.simulate(0.5, ACTION)
    assert commands[0] == (0.2, 0, 0)
    assert robot.arbiter.mode == "ramping"
    assert commands[-1][0] == pytest.approx(0.2 + 0.49)


def test_command_after_ramp_is_limited_by_max_speed_and_range(robot):
    assert robot.simulate(0.1, ACTION | {"elbow": -9})[-1][0] == pytest.approx(0.9 - 0.5)
    assert robot.simulate(1, ACTION | {"elbow": -9})[-1][0] == -1


def test_command_timeout_stops_robot_and_resumes_with_ramp(robot):
    assert robot.simulate(COMMAND_TIMEOUT_S + 0.02)[-1] == STOP_COMMAND
    assert robot.arbiter.mode == "holding"
    assert robot.simulate(0.11, ACTION | {"elbow": 0})[-1][0] == pytest.approx(0.8)


def test_disarm_timeout_stops_output_until_armed_again(robot):
    assert robot.simulate(DISARM_TIMEOUT_S + STOP_REPEAT_DURATION_S + 0.1)[-1] == STOP_COMMAND
    assert "no command came from the policy" in robot.arbiter.hold_reason
    assert robot.simulate(1, ACTION) == []
    robot.elbow_position = -0.5
    robot.simulate(0.1, ACTION)
    assert robot.request_handover() == "policy"
    assert robot.simulate(PERIOD_S, ACTION) == [(-0.5, 0.5, 0)]


def test_stop_is_sent_even_after_arbiter_stalls(robot):
    robot.arbiter.pause("requested", robot.now_s)
    assert robot.arbiter.compute_command(robot.now_s + 60) == STOP_COMMAND


@pytest.mark.parametrize("action", [ACTION | {"elbow": math.nan}, ACTION | {"knee": 0}])
def test_invalid_action_pauses_and_blocks_arming(robot, action):
    assert set(robot.simulate(1, action)) == {STOP_COMMAND}
    with pytest.raises(ClapboardError, match="its action"):
        robot.request_handover()


def test_handover_ramps_in_both_directions(robot):
    operator_command = {"elbow": -0.5}
    assert set(robot.simulate(0.1, ACTION, operator_command)) == {MOVING_COMMAND}
    assert robot.request_handover() == "operator"
    commands = robot.simulate(2, ACTION, operator_command)
    assert commands[0] == STOP_COMMAND
    assert commands[100][0] == pytest.approx(-0.1)
    assert commands[-1] == (-0.5, 0.5, 0)
    assert robot.request_handover() == "policy"
    assert robot.simulate(1.01, ACTION, operator_command)[-1][0] == pytest.approx(0.5)


def test_action_of_earlier_epoch_is_not_executed(robot):
    robot.simulate(0.1, ACTION, {"elbow": 0.9})
    earlier_epoch = robot.arbiter.control_epoch
    assert robot.request_handover() == "operator"
    assert robot.request_handover() == "policy"
    assert set(robot.simulate(1, ACTION | {"elbow": 0}, control_epoch=earlier_epoch)) == {STOP_COMMAND}


def test_handover_without_operator_pauses(robot):
    assert robot.request_handover() == "nobody"
    assert set(robot.simulate(1, ACTION | {"elbow": 0})) == {STOP_COMMAND}


def test_handover_after_fault_prefers_operator(robot):
    robot.simulate(DISARM_TIMEOUT_S + 0.1, operator=ACTION)
    robot.simulate(0.1, ACTION, ACTION)
    assert robot.arbiter.control_source == "nobody"
    assert robot.request_handover() == "operator"


def test_operator_velocity_expires_but_position_persists(robot):
    robot.simulate(0.1, ACTION, ACTION)
    robot.request_handover()
    assert robot.simulate(1, operator=ACTION | {"gripper": 1})[-1] == (0.9, 1, 1)
    assert robot.simulate(COMMAND_TIMEOUT_S + 0.02, operator={"elbow": 0.9})[-1] == (0.9, 1, 0)


def test_axes_omitted_by_policy_do_not_move(robot):
    assert robot.simulate(1, {"elbow": 0.1})[-1] == (0.1, 0.5, 0)


def send_long_plan(robot):
    """Send a plan in which the elbow moves at -0.1 per second for ten seconds, and the wheel turns."""
    plan = ActionPlan.from_rows([[0.9, 1], [-0.1, 1]], robot.now_s, 10)
    robot.arbiter.on_policy_plan(robot.arbiter.control_epoch, ["elbow", "wheel"], plan, robot.now_s)


def test_plan_is_interpolated_at_each_command(robot):
    send_long_plan(robot)
    assert [command[0] for command in robot.simulate(0.03)] == pytest.approx([0.899, 0.898, 0.897])


def test_plan_of_killed_policy_is_abandoned_after_command_timeout(robot):
    send_long_plan(robot)
    assert robot.simulate(1)[-1] == pytest.approx((0.9 - 0.1 * COMMAND_TIMEOUT_S, 0.5, 0), abs=0.002)
    assert robot.arbiter.hold_reason == "waiting for the policy: it has stopped sending actions"


def test_policy_fault_holds_at_once_and_is_reported(robot):
    robot.arbiter.on_policy_fault("its inference has stalled")
    assert set(robot.simulate(DISARM_TIMEOUT_S + 0.1)) == {STOP_COMMAND}
    assert robot.arbiter.hold_reason == "no command came from the policy for 2 s: its inference has stalled"


VALID_VALUES = st.fixed_dictionaries(dict.fromkeys(ACTION, st.floats(-5, 5)))
ARBITRARY_VALUES = st.dictionaries(st.sampled_from(list(ACTION)), st.floats(-5, 5) | st.floats(), min_size=1)
# Each event is (kind, values, period in seconds, period count).
EVENT_LISTS = st.lists(
    st.tuples(
        st.sampled_from(["policy", "policy", "operator", "both", "both", "no input", "handover", "arm", "pause"]),
        VALID_VALUES | ARBITRARY_VALUES,
        st.sampled_from([0.001, 0.01, 0.01, 0.1, 0.3, 3.0]),
        st.integers(1, 20),
    ),
    min_size=10,
    max_size=40,
)


def assert_within_limits(previous_command, command, period_s):
    for axis, previous_value, value in zip(AXES, previous_command, command, strict=True):
        assert axis.min_value <= value <= axis.max_value
        # A velocity may also restart from rest.
        start_values = [previous_value] if axis.rest_value is None else [previous_value, axis.rest_value]
        assert min(abs(value - start) for start in start_values) <= axis.max_rate * min(period_s, MAX_STEP_S) + 1e-9


@pytest.mark.slow
@settings(max_examples=100)
@given(EVENT_LISTS)
def test_any_event_sequence_respects_limits(events):
    arbiter, now_s, previous_command = build_arbiter(), 0.0, (0.2, 0.0, 0.0)
    was_armed, last_action_s = False, -math.inf
    for kind, values, period_s, period_count in events:
        arbiter.on_state({"elbow": previous_command[0]}, now_s)
        source = {"handover": arbiter.select_handover_target(now_s), "arm": "policy", "pause": "nobody"}.get(kind)
        if source and not arbiter.get_blocking_reason(source, now_s):
            arbiter.transfer_control(source, now_s)
            was_armed |= source != "nobody"
        for _ in range(period_count):
            now_s += period_s
            if kind in ("policy", "both"):
                last_action_s = now_s
                arbiter.on_policy_action(arbiter.control_epoch, values, now_s)
            if kind in ("operator", "both"):
                arbiter.on_operator_command(values, now_s)
            if (command := arbiter.compute_command(now_s)) is None:
                assert previous_command[2] == 0
                continue
            assert was_armed
            has_policy_timed_out = arbiter.control_source == "policy" and now_s - last_action_s > COMMAND_TIMEOUT_S
            if arbiter.control_source == "nobody" or has_policy_timed_out:
                assert command == (*previous_command[:2], 0)
            assert_within_limits(previous_command, command, period_s)
            previous_command = command
