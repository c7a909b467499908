"""The simulator's kinematics, physics, scripted operator and cameras."""

import math
from itertools import islice

import cv2
import numpy as np
import pytest

from clapboard.sim.arm import HOME_JOINTS, LIMITS_RAD, compute_link_poses, solve_inverse_kinematics
from clapboard.sim.render import VIEWS, SimCamera
from clapboard.sim.runner import PlannedTake, plan_takes, run_commanded_trials, run_scripted_takes
from clapboard.sim.world import CONTROL_HZ, SERVO_LAG_S, State, sample_scene, step_world

HOME_STATE = State(HOME_JOINTS, sample_scene(np.random.default_rng(0)))


def test_inverse_kinematics_inverts_forward_kinematics():
    assert compute_link_poses(tuple(solve_inverse_kinematics(np.array([0.1, 0.3, -0.4]))))[-1] == pytest.approx(
        (0.1, 0.3, -0.4)
    )


def test_joint_lags_ramp_command_by_servo_lag():
    state, speed_rad_s = HOME_STATE, 0.2
    for tick in range(CONTROL_HZ):
        state = step_world(state, (*HOME_JOINTS[:2], HOME_JOINTS[2] + speed_rad_s * tick / CONTROL_HZ))
    assert state.joints[2] - HOME_JOINTS[2] == pytest.approx(speed_rad_s * (1 - SERVO_LAG_S))
    assert state.scene == HOME_STATE.scene


def test_out_of_range_command_stops_at_joint_limits():
    state = HOME_STATE
    for _ in range(3 * CONTROL_HZ):
        state = step_world(state, (1e9, -1e9, 1e9))
    assert state.joints == pytest.approx([LIMITS_RAD[0][1], LIMITS_RAD[1][0], LIMITS_RAD[2][1]])


@pytest.mark.parametrize("outcome", ["success", "failed"])
def test_scripted_take_achieves_planned_outcome(outcome):
    ticks = run_scripted_takes([PlannedTake(outcome)] * 40, seed=5, rest_s=0.1)
    assert [tick.is_solved for tick in ticks if tick.is_solved is not None] == [outcome == "success"] * 40


def test_five_planned_takes_have_three_successes_in_about_25_s():
    ticks = list(run_scripted_takes(plan_takes(5, 0), 0, 1.0))
    marks = [tick.mark for tick in ticks if tick.mark]
    assert [mark.success for mark in marks if mark.event == "stop"] == [True, False, True, False, True]
    assert sum(mark.event == "discard" for mark in marks) == 1
    assert 22 < len(ticks) / CONTROL_HZ < 28


def test_unlimited_plan_includes_every_outcome():
    assert {take.outcome for take in islice(plan_takes(None, 0), 100)} == {"success", "failed", "discarded"}


def test_replayed_demonstration_solves_only_its_own_scene():
    commands = iter([tick.command for tick in run_scripted_takes([PlannedTake()], 3, 0.1)])
    ticks = list(
        run_commanded_trials(lambda: next(commands, HOME_JOINTS), trial_count=2, seed=3, trial_s=5, rest_s=0.5)
    )
    assert [tick.is_solved for tick in ticks if tick.is_solved is not None] == [True, False]
    assert len({tick.state.scene.target for tick in ticks}) == 2


def test_commanded_trial_without_new_command_waits_with_next_scene():
    commands = iter([HOME_JOINTS])
    trials = run_commanded_trials(lambda: next(commands, None), trial_count=2, seed=3, trial_s=0.1, rest_s=0.1)
    ticks = list(islice(trials, 100))
    assert [tick.mark.event for tick in ticks if tick.mark] == ["start", "stop"]
    assert ticks[-1].state.scene.target != ticks[0].state.scene.target


def test_wrist_camera_resolves_subpixel_motion():
    camera, paddle = SimCamera("wrist", noise=0), np.array(compute_link_poses(HOME_JOINTS)[-1])
    pixel_m = 0.30 / 320
    original, shifted = (
        cv2.cvtColor(
            camera.render_bgr(HOME_STATE._replace(joints=tuple(solve_inverse_kinematics(paddle + offset)))),
            cv2.COLOR_BGR2GRAY,
        )
        for offset in ([0, 0, 0], [0, pixel_m / 5, 0])
    )
    table_rows = np.s_[:170]
    gradient = np.gradient((original[table_rows] / 2 + shifted[table_rows] / 2), axis=1)
    shift_px = -np.sum(gradient * (shifted[table_rows].astype(float) - original[table_rows])) / np.sum(gradient**2)
    assert shift_px == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("view", VIEWS)
def test_camera_noise_is_independent_between_frames(view):
    camera = SimCamera(view, (161, 97), noise=3)
    first, second = camera.render_bgr(HOME_STATE), camera.render_bgr(HOME_STATE)
    assert first.shape == (97, 161, 3)
    assert np.std(first.astype(float) - second) == pytest.approx(3 * math.sqrt(2), rel=0.1)
