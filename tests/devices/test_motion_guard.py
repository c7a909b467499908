"""The safety rules of MotionGuard, on a simulated clock."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clapboard.devices.motion_guard import MotionGuard, MotionLimits
from clapboard.errors import ClapboardError

LIMITS = MotionLimits(
    min_position=(-1, 0),
    max_position=(1, 2),
    max_speed=(4, 8),
    ramp_speed=(0.5, 1),
    command_timeout_s=0.25,
    max_step_s=0.03,
)
PERIOD_S = 0.01
VALID_POSES = st.tuples(st.floats(-3, 3), st.floats(-3, 3))
# Of any length from 1 to 3, and possibly not finite.
ARBITRARY_POSES = st.lists(st.floats(), min_size=1, max_size=3)
# Each is (elapsed_s, event, valid pose, arbitrary pose).
EVENT_SEQUENCES = st.lists(
    st.tuples(
        st.sampled_from([0, 0.01, 0.01, 0.01, 0.02, 0.2, 5]),
        st.sampled_from([*["valid_command"] * 6, "arbitrary_command", "idle", "arm", "arm", "disarm"]),
        VALID_POSES,
        ARBITRARY_POSES,
    ),
    min_size=20,
    max_size=80,
)


class FakeClock:
    now_s = 100.0

    def __call__(self):
        return self.now_s


def create_armed_guard(present_pose=(0, 1), command=(0, 1), limits=LIMITS):
    clock = FakeClock()
    guard = MotionGuard(limits, clock)
    guard.submit_command(command)
    guard.arm(present_pose)
    return guard, clock


def run_cycle(guard, clock, command):
    """Advance the clock by PERIOD_S, submit `command`, and return the next goal."""
    clock.now_s += PERIOD_S
    guard.submit_command(command)
    return guard.compute_next_goal()


def assert_step_within_limits(previous_goal, goal, elapsed_s):
    for joint_index, (previous, position) in enumerate(zip(previous_goal, goal, strict=True)):
        assert abs(position - previous) <= LIMITS.max_speed[joint_index] * min(elapsed_s, LIMITS.max_step_s) + 1e-9
        # A joint that starts outside its range may only move toward it.
        assert position >= min(LIMITS.min_position[joint_index], previous)
        assert position <= max(LIMITS.max_position[joint_index], previous)


@pytest.mark.slow
@settings(max_examples=60)
@given(EVENT_SEQUENCES)
def test_guard_after_any_events_gives_limited_goals_only_while_armed(events):
    clock = FakeClock()
    guard = MotionGuard(LIMITS, clock)
    is_motion_expected, last_command_s, previous_goal = False, -math.inf, None
    for elapsed_s, event, valid_pose, arbitrary_pose in events:
        clock.now_s += elapsed_s
        has_timed_out = clock.now_s - last_command_s > LIMITS.command_timeout_s
        is_motion_expected &= not has_timed_out
        if event in ("valid_command", "arbitrary_command"):
            command = valid_pose if event == "valid_command" else arbitrary_pose
            guard.submit_command(command)
            is_valid = len(command) == 2 and all(map(math.isfinite, command))
            is_motion_expected &= is_valid
            last_command_s = clock.now_s if is_valid else -math.inf
        elif event == "disarm":
            guard.disarm()
            is_motion_expected = False
        elif event == "arm" and has_timed_out:
            with pytest.raises(ClapboardError):
                guard.arm(valid_pose)
        elif event == "arm":
            guard.arm(valid_pose)
            previous_goal = previous_goal if is_motion_expected else valid_pose
            is_motion_expected = True
        goal = guard.compute_next_goal()
        assert (goal is not None) == is_motion_expected
        if goal:
            assert_step_within_limits(previous_goal, goal, elapsed_s)
            previous_goal = goal


@given(VALID_POSES, VALID_POSES)
def test_guard_after_arming_ramps_to_clamped_command(present_pose, command):
    guard, clock = create_armed_guard(present_pose, command)
    previous_goal = guard.compute_next_goal()
    assert previous_goal == present_pose
    while guard.mode == "ramping":
        goal = run_cycle(guard, clock, command)
        for position, previous, ramp_speed in zip(goal, previous_goal, LIMITS.ramp_speed, strict=True):
            assert abs(position - previous) <= ramp_speed * PERIOD_S + 1e-9
        previous_goal = goal
    assert guard.mode == "following"
    assert previous_goal == (min(max(command[0], -1), 1), min(max(command[1], 0), 2))


def test_guard_while_following_passes_slow_motion_unchanged():
    guard, clock = create_armed_guard()
    for step_index in range(200):
        command = (0.5 * math.sin(step_index / 20), 1)
        assert run_cycle(guard, clock, command) == command


@pytest.mark.parametrize(
    ("invalid_command", "reason"),
    [
        ((math.nan, 1), "a command is not finite (joint 0 is nan)"),
        ((0, math.inf), "a command is not finite (joint 1 is inf)"),
        ((0,), "a command has 1 values for 2 joints"),
    ],
)
def test_guard_after_invalid_command_holds_until_armed(invalid_command, reason):
    guard, clock = create_armed_guard()
    assert run_cycle(guard, clock, invalid_command) is None
    assert run_cycle(guard, clock, (0.5, 1)) is None
    assert guard.mode == "holding"
    assert guard.hold_reason == reason
    guard.arm((0, 1))
    assert run_cycle(guard, clock, (0.5, 1)) == pytest.approx((0.005, 1))


def test_guard_after_command_jump_names_joint_value_and_limit():
    limits = replace(LIMITS, max_command_jump=0.5, joint_names=("pan", "lift"), unit_name="rad")
    guard, clock = create_armed_guard(limits=limits)
    assert run_cycle(guard, clock, (0.5, 1)) is not None
    assert run_cycle(guard, clock, (0.5, 1.75)) is None
    assert "joint lift jumped by 0.75 rad, and the limit is 0.5 rad" in guard.hold_reason


def test_guard_with_new_command_after_timeout_still_holds():
    guard, clock = create_armed_guard()
    clock.now_s += 1
    assert run_cycle(guard, clock, (0, 1)) is None
    assert guard.hold_reason == "commands stopped for more than 0.25 s"


def test_arm_with_old_command_names_age_and_limit():
    guard, clock = create_armed_guard()
    clock.now_s += 2
    with pytest.raises(ClapboardError, match=r"2\.0 s old, and the limit is 0\.25 s"):
        guard.arm((0, 1))


def test_arm_with_non_finite_present_pose_raises():
    with pytest.raises(ClapboardError, match="present pose is not finite"):
        create_armed_guard(present_pose=(math.nan, 0))
