"""Loading a motion, and replaying it through an arbiter on a simulated clock."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clapboard.errors import ClapboardError
from clapboard.messages.protocol.control import ControlState
from clapboard.rig.loader import parse_rig
from clapboard.rollout.command_config import build_command_config
from clapboard.rollout.replay.bringup import iter_limit_warnings
from clapboard.rollout.replay.loader import load_episode_motion, load_take_motion
from clapboard.rollout.replay.motion import RecordedMotion
from clapboard.rollout.replay.player import ReplayPlayer
from clapboard.timeline.poses.transforms import Poses, compute_steps, encode_rotations
from tests.support.bags import RIG_TEXT
from tests.support.command import run_clapboard
from tests.support.poses import compute_downward_pose
from tests.support.station.cartesian_robot import CYCLE_S, POSE_POLICY, TWIST_POLICY, CartesianRobot, format_pose_rig

FPS = 30
TIMES_S = np.arange(FPS + 1) / FPS
MOBILE_ARM_RIG = """\
features:
  observation.state: {topic: /state, joints: [elbow, wheel]}
  action: [{topic: /arm, joints: [elbow]}, {topic: /base, joints: [wheel], field: velocity}]
policy:
  limits: {elbow: {min: -2, max: 2, max_speed: 5}, wheel: {min: -9, max: 9, max_acceleration: 100}}
"""
POSE_NAMES = ("x", "y", "z", "qx", "qy", "qz", "qw")


class MobileArm:
    """An elbow that reaches each command at once, and a wheel that integrates its velocity."""

    def __init__(self):
        self.rig = parse_rig(MOBILE_ARM_RIG, "rig.yaml")
        self.config = build_command_config(self.rig)
        self.arbiter, self.state, self.now_s = self.config.build_arbiter(), np.zeros(2), 0.0

    def run_cycle(self):
        self.now_s += CYCLE_S
        self.arbiter.on_state({"elbow": self.state[0]}, self.now_s)
        if command := self.arbiter.compute_command(self.now_s):
            self.state = np.array([command[0], self.state[1] + command[1] * CYCLE_S])


def build_mobile_motion():
    elbow, names = 1 + 0.5 * np.sin(3 * TIMES_S), ("elbow", "wheel")
    actions, states = np.column_stack([elbow, np.ones_like(elbow)]), np.column_stack([elbow, TIMES_S])
    return RecordedMotion("take 0", FPS, names, actions, names, states)


def simulate_replay(robot, player, read_state, duration_s):
    """Connect `player` to the arbiter of `robot` until `duration_s` has passed or the replay has finished."""
    arbiter, end_s = robot.arbiter, robot.now_s + duration_s
    while robot.now_s < end_s and player.phase != "finished":
        robot.run_cycle()
        now_s, epoch = robot.now_s, arbiter.control_epoch
        fields = {"control_source": arbiter.control_source, "mode": arbiter.mode, "reason": arbiter.hold_reason}
        player.on_control_state(ControlState(control_epoch=epoch, since_ns=0, **fields), now_s)
        player.add_state(*read_state(), now_s, now_s)
        if plan := player.update_plan(now_s)[0]:
            arbiter.on_policy_plan(epoch, player.names, plan, now_s)


def start_mobile_replay(speed):
    """Return the robot, its player and a function that simulates both, after arming."""
    robot = MobileArm()
    player = ReplayPlayer(build_mobile_motion(), robot.rig, robot.config, speed)

    def simulate(duration_s):
        simulate_replay(robot, player, lambda: (("elbow", "wheel"), robot.state), duration_s)

    simulate(1)
    assert (player.phase, *robot.state) == ("waiting", 0, 0)
    robot.arbiter.transfer_control("policy", robot.now_s)
    return robot, player, simulate


@pytest.mark.parametrize("speed", [0.5, 1, 2])
def test_replay_at_any_speed_ramps_to_the_start_and_reproduces_the_motion(speed):
    robot, player, simulate = start_mobile_replay(speed)
    simulate(0.5)
    assert (player.phase, *robot.state) == ("approaching", pytest.approx(0.5, abs=0.05), 0)
    simulate(10)
    elbow_error, wheel_error = player.report.errors
    assert robot.now_s == pytest.approx(3.15 + 1 / speed, abs=0.1)
    assert elbow_error.max < 0.02
    assert elbow_error.recorded_range == pytest.approx(0.5, abs=0.01)
    assert wheel_error.max < 0.1 * speed


def test_replay_paused_while_playing_ends_with_the_reason():
    robot, player, simulate = start_mobile_replay(1)
    simulate(2.6)
    robot.arbiter.pause("the operator stopped it", robot.now_s)
    simulate(1)
    assert player.report.failure == "It was interrupted after 0.5 s: the operator stopped it."


@pytest.mark.parametrize(
    ("delta", "policy"),
    [(None, POSE_POLICY), ("tool", POSE_POLICY), ("tool", TWIST_POLICY), ("base", TWIST_POLICY)],
    ids=["pose", "pose step", "tool twist", "base twist"],
)
def test_replay_of_pose_action_moves_to_the_start_and_follows_the_path(delta, policy):
    matrices = np.array([compute_downward_pose(time_s) for time_s in TIMES_S[:16]])
    poses = Poses(matrices[:, :3, 3], Rotation.from_matrix(matrices[:, :3, :3]))
    targets = compute_steps(poses[:-1], poses[1:], delta) if delta else poses[:-1]
    actions = np.hstack([targets.positions, encode_rotations(targets.rotations, "quaternion")])
    robot = CartesianRobot(
        format_pose_rig(f"{{topic: /target, rotation: quaternion, delta: {delta or 'null'}}}", policy),
        [0.43, 0.02, 0.3, 1, 0, 0, 0],
    )
    motion = RecordedMotion("take 0", FPS, robot.effector.action.names, actions, POSE_NAMES, poses[:-1].to_array())
    player = ReplayPlayer(motion, robot.rig, robot.config, 0.5)
    simulate_replay(robot, player, lambda: (POSE_NAMES, robot.pose.to_array()[0]), 0.1)
    robot.arbiter.transfer_control("policy", robot.now_s)
    simulate_replay(robot, player, lambda: (POSE_NAMES, robot.pose.to_array()[0]), 10)
    position_error, rotation_error = player.report.errors
    assert position_error.max < 0.006 < position_error.recorded_range
    assert rotation_error.max < 0.03 < rotation_error.recorded_range


def test_limit_warnings_name_clipped_and_slowed_columns():
    config = build_command_config(parse_rig(MOBILE_ARM_RIG.replace("max: 2", "max: 1.2"), "rig.yaml"))
    clipped, slowed = iter_limit_warnings(build_mobile_motion(), config, 4)
    assert "'elbow' ranges from 1 to 1.5" in clipped
    assert "limited to 5" in slowed


def test_take_and_its_episode_give_the_same_motion(dataset_directory):
    rig = parse_rig(RIG_TEXT, "rig.yaml")
    take = load_take_motion(dataset_directory.with_name("recording"), 0, rig, pytest.fail)
    episode = load_episode_motion(dataset_directory, 0, rig)
    assert (take.action_names, take.fps) == (episode.action_names, episode.fps)
    assert take.actions == pytest.approx(episode.actions)
    assert take.states == pytest.approx(episode.states)


def test_missing_take_or_episode_is_rejected(dataset_directory):
    rig = parse_rig(RIG_TEXT, "rig.yaml")
    with pytest.raises(ClapboardError, match=r"no take 3\. Its takes are: 0"):
        load_take_motion(dataset_directory.with_name("recording"), 3, rig, pytest.fail)
    with pytest.raises(ClapboardError, match="no episode -1"):
        load_episode_motion(dataset_directory, -1, rig)


def test_episode_in_other_units_than_the_rig_is_rejected(dataset_directory):
    with pytest.raises(ClapboardError, match="converts 'a'"):
        load_episode_motion(
            dataset_directory, 0, parse_rig(RIG_TEXT.replace("[a, b]}", "[a, b], scale: 2}"), "rig.yaml")
        )


@pytest.mark.parametrize(
    ("options", "expected_error"), [([], "either --take or --episode"), (["--take", 0, "--speed", "nan"], "--speed")]
)
def test_replay_command_with_invalid_options_is_rejected(tmp_path, options, expected_error):
    assert expected_error in run_clapboard("replay", tmp_path, "--rig", "sim", *options, status=2).stderr
