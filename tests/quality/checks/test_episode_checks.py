"""The motion checks, on synthetic trajectories."""

from dataclasses import replace

import numpy as np
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.quality.checks.episode import check_episode, estimate_motion_baseline
from clapboard.quality.checks.runner import check_dataset
from clapboard.quality.checks.tables.joint_baseline import estimate_joint_baseline
from clapboard.quality.checks.tables.motion import check_motion
from clapboard.quality.checks.tables.tracking import estimate_tracking_baseline
from tests.support.quality.demonstrations import FPS, Demonstration, simulate_demonstrations, write_demonstrations

JOINT_NAMES = ("shoulder", "elbow", "gripper")
TIMES_S = np.arange(4 * FPS) / FPS


def build_reach(task, direction, rng):
    """Return a demonstration in degrees whose state lags by two rows, and whose gripper closes on an object."""
    arm = 40 * np.sin(TIMES_S[:, None] * [direction, 2] * rng.uniform(0.9, 1.1, 2))
    is_closed = rng.uniform(1.8, 2.2) < TIMES_S
    action = np.c_[arm, np.where(is_closed, 0, 100)]
    state = np.c_[arm, np.where(is_closed, 40, 100)][np.r_[0, 0, : len(arm) - 2]]
    return Demonstration(task, JOINT_NAMES, state, action)


def list_findings(directory, demonstrations):
    """Write and check a dataset, and return (episode, check) for each finding in its tables."""
    findings = check_dataset(write_demonstrations(directory / "dataset", demonstrations)).findings
    return [(finding.episode, finding.check) for finding in findings if finding.evidence == "tables"]


def test_check_episode_with_motion_of_another_task_is_reported(tmp_path):
    rng = np.random.default_rng(0)
    reaches = [build_reach(task, direction, rng) for task, direction in [("reach left", 1), ("reach right", -1)] * 6]
    reaches[4] = replace(reaches[4], task="reach right")
    assert list_findings(tmp_path, reaches) == [(4, "unlike_its_task")]


@pytest.mark.parametrize(
    ("common_task", "rare_task"),
    [("pick cube 1", "pick cube 2"), ("pick the red cube", "pick the blue cube"), ("拿起", "放下")],
)
def test_check_intentionally_different_tasks_have_no_findings(common_task, rare_task, tmp_path):
    rng = np.random.default_rng(0)
    assert list_findings(tmp_path, [build_reach(task, 1, rng) for task in [common_task] * 3 + [rare_task]]) == []


@pytest.mark.parametrize("amplitude", [0.001, 1, 57.3, 4096])
def test_check_motion_spike_in_any_unit_is_located(amplitude):
    values = amplitude * np.sin(TIMES_S[:, None] * [1, 2])
    baseline = estimate_joint_baseline(JOINT_NAMES[:2], [values])
    assert check_motion(ACTION, values, baseline, FPS) == []
    values[45, 1] += amplitude
    (finding,) = check_motion(ACTION, values, baseline, FPS)
    assert finding.check == "spike"
    assert finding.joints == ("elbow",)
    assert finding.time_s == pytest.approx(1.5, abs=1.1 / FPS)


def test_tracking_baseline_with_row_jitter_finds_the_lag():
    # The simulated rows are 30 or 40 ms apart, and the joints lag their commands by 40 ms.
    (demonstration,) = simulate_demonstrations(0, (16, 16), count=1)
    joints = estimate_joint_baseline(demonstration.joint_names, [demonstration.state])
    tracking, _ = estimate_tracking_baseline(joints, joints, [(demonstration.state, demonstration.action)], FPS)
    assert tracking.median_lag_s == pytest.approx(1 / FPS)


@pytest.mark.parametrize(
    ("keys", "idle_key", "expected_features"),
    [
        ((STATE, ACTION), STATE, [STATE]),
        ((ACTION, STATE), STATE, [STATE]),
        ((ACTION, STATE), ACTION, []),
        ((ACTION,), ACTION, [ACTION]),
    ],
)
def test_check_episode_idle_reads_state_before_action(keys, idle_key, expected_features):
    moving = dict.fromkeys(keys, np.sin(TIMES_S[:, None] * [1, 2]))
    baseline = estimate_motion_baseline([moving], dict.fromkeys(keys, JOINT_NAMES[:2]), FPS)
    findings = check_episode(moving | {idle_key: np.full((len(TIMES_S), 2), 0.5)}, baseline, FPS)
    assert [finding.feature for finding in findings if finding.check == "idle"] == expected_features
