"""ArmDriver and Follower against emulated servos."""

import json
import math
import time
from contextlib import ExitStack

import pytest

from clapboard.devices.arms.driver import ArmDriver
from clapboard.devices.health import HealthLevel
from clapboard.devices.joint_commands import JointCommand
from clapboard.errors import ClapboardError
from clapboard.rig.devices import ArmDevice
from tests.support.emulators.drivers import wait_for_health
from tests.support.emulators.servos import JOINTS, OVERLOAD_ERROR, DynamixelArm, FeetechArm
from tests.support.ros import wait_until

BOTH_PROTOCOLS = pytest.mark.parametrize("model", ["so101", "koch"])
NEARBY_POSE = [0.1] * 5 + [0.6]
DISTANT_POSE = [-0.5] * 5 + [0.1]
ALL_ENABLED, ALL_DISABLED = [1] * 6, [0] * 6
# The distance covered in the longest step, of 30 ms, at 90 and at 360 degrees per second.
MAX_RAMP_STEP_TICKS, MAX_STEP_TICKS = 32, 124


class ArmFixture:
    """An emulated arm and its driver, which receives `command` in every cycle."""

    def __init__(self, directory, stack, model="so101", role="follower", link_faults=None, **settings):
        arm_class = FeetechArm if model == "so101" else DynamixelArm
        self.arm = stack.enter_context(arm_class(directory / "bus", **link_faults or {}))
        self.calibration = self.arm.calibrate(directory / "arm.json")
        # A long timeout, so that a busy test machine does not cause a fault.
        settings = {"stale_s": 10, "ramp_speed_deg_s": 90, **settings}
        commands = "leader" if role == "follower" else None
        device = ArmDevice(
            type="arm", model=model, role=role, port="bus", topic="state", commands=commands, calibration="arm.json"
        ).model_copy(update=settings)
        self.command, self.poses, self._stack = JointCommand(JOINTS, NEARBY_POSE), [], stack
        # Functions to call once in the driver's thread, between a read of the servos and the next goal.
        self.pre_step_hooks = []
        self.driver = ArmDriver("arm", device, directory, lambda _, pose: self.poses.append(pose), self._take_commands)

    def start(self):
        self._stack.enter_context(self.driver.run_in_background())
        return self

    def wait_for_cycles(self, cycle_count=5):
        pose_count = len(self.poses) + cycle_count
        wait_until(lambda: len(self.poses) >= pose_count, "poses")
        return self

    def wait_for_pose(self, pose):
        wait_until(lambda: self.poses[-1] == pytest.approx(pose, abs=0.002), "the pose")

    def wait_for_health(self, text):
        return wait_for_health(self.driver, text)

    def command_pose(self, pose):
        self.command = JointCommand(JOINTS, pose)

    def get_max_jump_ticks(self):
        return max(servo.max_jump_ticks for servo in self.arm.servos.values())

    def _take_commands(self):
        while self.pre_step_hooks:
            self.pre_step_hooks.pop()()
        return [self.command] if self.command else []


@pytest.fixture
def create_arm(tmp_path):
    with ExitStack() as stack:
        yield lambda *arguments, **settings: ArmFixture(tmp_path, stack, *arguments, **settings)


@pytest.fixture
def start_arm(create_arm):
    """Like `create_arm`, but the driver is running and has published its first poses."""
    return lambda *arguments, **settings: create_arm(*arguments, **settings).start().wait_for_cycles()


@pytest.fixture
def start_following(start_arm):
    """Like `start_arm`, but the follower is armed and has reached NEARBY_POSE."""

    def start_following(model="so101"):
        follower = start_arm(model, ramp_speed_deg_s=360)
        follower.driver.set_armed(True)
        follower.wait_for_pose(NEARBY_POSE)
        return follower

    return start_following


@BOTH_PROTOCOLS
def test_follower_before_arming_does_not_move(create_arm, model):
    follower = create_arm(model)
    initial_positions = follower.arm.positions
    follower.start().wait_for_cycles()
    assert follower.arm.torques == ALL_DISABLED
    assert follower.arm.positions == initial_positions
    assert follower.wait_for_health("Disarmed").level == HealthLevel.WARN


@BOTH_PROTOCOLS
def test_follower_once_armed_ramps_and_keeps_torque_on_exit(create_arm, model):
    follower = create_arm(model)
    with follower.driver.run_in_background():
        follower.wait_for_cycles().driver.set_armed(True)
        follower.wait_for_pose(NEARBY_POSE)
        assert follower.wait_for_health("Following").level == HealthLevel.OK
    assert follower.arm.torques == ALL_ENABLED
    assert follower.get_max_jump_ticks() <= MAX_RAMP_STEP_TICKS


@pytest.mark.slow
@BOTH_PROTOCOLS
def test_follower_on_faulty_link_stays_within_range_and_speed(start_arm, model):
    faults = {
        "loss_probability": 0.01,
        "bit_flip_probability": 0.01,
        "split_probability": 0.1,
        "noise_probability": 0.1,
    }
    follower = start_arm(model, link_faults=faults, ramp_speed_deg_s=360)
    follower.command = JointCommand(JOINTS[::-1], [-50.0, *[1e6] * 5])
    follower.driver.set_armed(True)
    range_limits = [3001, 3002, 3003, 3004, 3005, 1000]
    wait_until(lambda: follower.arm.positions == range_limits and follower.driver.missed_count)
    assert follower.wait_for_cycles().arm.positions == range_limits
    assert follower.get_max_jump_ticks() <= MAX_STEP_TICKS


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (JointCommand(JOINTS, [math.nan, *NEARBY_POSE[1:]]), "not finite (joint shoulder_pan is nan)"),
        (JointCommand(JOINTS[:5], NEARBY_POSE[:5]), "lacks gripper"),
        (JointCommand(JOINTS, []), "one position for each name (0 positions, 6 names"),
    ],
    ids=["nan", "missing_joint", "no_positions"],
)
def test_follower_after_invalid_command_holds_until_armed(start_arm, command, reason):
    follower = start_arm()
    follower.driver.set_armed(True)
    follower.command = command
    assert follower.wait_for_health(reason).level == HealthLevel.ERROR
    with pytest.raises(ClapboardError) as error:
        follower.driver.set_armed(True)
    assert reason in str(error.value)

    held_positions = follower.wait_for_cycles().arm.positions
    follower.command_pose([0.0] * 5 + [0.5])
    assert follower.wait_for_cycles().arm.positions == held_positions
    assert follower.arm.torques == ALL_ENABLED

    follower.driver.set_armed(True)
    follower.wait_for_pose(follower.command.positions)


def test_follower_without_commands_cannot_be_armed(create_arm):
    follower = create_arm()
    follower.command = None
    with pytest.raises(ClapboardError, match="no command has arrived"):
        follower.start().wait_for_cycles().driver.set_armed(True)
    assert follower.arm.torques == ALL_DISABLED


@pytest.mark.slow
def test_follower_when_commands_stop_holds(start_arm):
    follower = start_arm(stale_s=1.0)
    follower.driver.set_armed(True)
    follower.command = None
    assert follower.wait_for_health("Holding still").values["mode"] == "holding"


def test_follower_when_leader_wrist_wraps_holds_and_names_the_jump(create_arm, tmp_path):
    follower = create_arm(ramp_speed_deg_s=2000, max_speed_deg_s=2000)
    full_turn = {"range_min": 0, "range_max": 4095}
    follower.calibration["wrist_roll"] |= full_turn
    (tmp_path / "arm.json").write_text(json.dumps(follower.calibration))
    for register, value in full_turn.items():
        follower.arm.servos[5].set_register(register, value)
    follower.command_pose([*NEARBY_POSE[:4], 3.13, 0.6])
    follower.start().wait_for_cycles().driver.set_armed(True)
    follower.wait_for_pose(follower.command.positions)
    held_positions = follower.arm.positions

    follower.command_pose([*NEARBY_POSE[:4], -3.13, 0.6])
    assert follower.wait_for_cycles().arm.positions == held_positions
    health = follower.wait_for_health("Holding still")
    assert health.level == HealthLevel.ERROR
    assert "joint wrist_roll jumped by 4079.89 ticks, and the limit is 2048 ticks" in health.message

    follower.command_pose([*NEARBY_POSE[:4], 3.0, 0.6])
    follower.driver.set_armed(True)
    follower.wait_for_pose(follower.command.positions)


def test_follower_when_disarmed_holds_its_pose_under_torque(start_arm):
    follower = start_arm()
    follower.driver.set_armed(True)
    follower.driver.set_armed(False)
    held_positions = follower.wait_for_cycles().arm.positions
    follower.command_pose(DISTANT_POSE)
    assert follower.wait_for_cycles().arm.positions == held_positions
    assert follower.arm.torques == ALL_ENABLED


@pytest.mark.slow
def test_follower_after_unplug_reconnects_disarmed(start_arm):
    follower = start_arm()
    follower.driver.set_armed(True)
    follower.arm.unplug()
    assert follower.wait_for_health("Plug it in").level == HealthLevel.ERROR
    with pytest.raises(ClapboardError):
        follower.driver.set_armed(True)
    held_positions = follower.arm.positions
    follower.command_pose(DISTANT_POSE)
    follower.arm.plug()
    follower.wait_for_health("Disarmed")
    assert follower.wait_for_cycles().arm.positions == held_positions


@pytest.mark.slow
def test_leader_without_power_reports_error_until_it_returns(start_arm):
    leader = start_arm(role="leader", stale_s=0.25)
    leader.arm.is_powered = False
    assert leader.wait_for_health("power").level == HealthLevel.ERROR
    leader.arm.is_powered = True
    leader.wait_for_health("Leading")


@pytest.mark.parametrize(
    ("model", "interruption", "subject"),
    [
        ("so101", {"missed_read_count": 2}, "all servos"),
        ("so101", {"servo_ids": [2]}, "shoulder_lift"),
        ("so101", {"torque": 1}, "all servos"),
        ("koch", {"missed_read_count": 2}, "all servos"),
        ("koch", {"servo_ids": [3]}, "elbow_flex"),
    ],
)
def test_follower_after_power_loss_disarms_and_rearms_from_sagged_pose(start_following, model, interruption, subject):
    follower = start_following(model)
    servos, previous_positions = follower.arm.servos, follower.arm.positions
    follower.arm.interrupt_power(**interruption)
    health = follower.wait_for_health(f"Disarmed: {subject} lost power")
    assert health.level == HealthLevel.ERROR
    assert health.values["mode"] == "disarmed"
    restarted_ids = interruption.get("servo_ids", servos)
    sagged_positions = [
        ticks - 300 if servo_id in restarted_ids else ticks
        for servo_id, ticks in zip(servos, previous_positions, strict=True)
    ]
    assert follower.wait_for_cycles().arm.positions == sagged_positions
    assert "lost power" in follower.wait_for_health("clapboard arm").message

    follower.driver.set_armed(True)
    follower.wait_for_pose(NEARBY_POSE)
    assert follower.wait_for_health("Following").level == HealthLevel.OK
    assert follower.get_max_jump_ticks() <= MAX_STEP_TICKS
    assert servos[3].get_register("p_gain") == (1500 if model == "koch" else 16)

    follower.arm.interrupt_power(**interruption)
    follower.wait_for_health("lost power")


def test_follower_when_servo_disables_own_torque_names_the_alarm(start_following):
    follower = start_following()
    gripper = follower.arm.servos[6]
    gripper.error_byte = OVERLOAD_ERROR
    follower.wait_for_health("gripper: overloaded")

    def disable_torque_until_disarmed():
        # Each goal enables the torque again, possibly before the driver has read it.
        gripper.set_register("torque", 0)
        return follower.driver.mode == "disarmed"

    wait_until(disable_torque_until_disarmed, "the arm to disarm")
    assert follower.wait_for_health("Disarmed: gripper switched off (overloaded)").level == HealthLevel.ERROR


def test_follower_restarted_during_thread_stall_gets_no_goal(start_following):
    follower = start_following()
    sagged_positions = [ticks - 300 for ticks in follower.arm.positions]

    def restart_servos_and_stall():
        for servo in follower.arm.servos.values():
            servo.restart(sag_ticks=-300)
        time.sleep(0.05)

    follower.pre_step_hooks.append(restart_servos_and_stall)
    follower.wait_for_health("lost power")
    assert follower.wait_for_cycles().arm.positions == sagged_positions


@pytest.mark.parametrize("role", ["leader", "follower"])
def test_dynamixel_after_turn_count_reset_reports_same_pose(create_arm, role):
    fixture = create_arm("koch", role)
    fixture.arm.servos[2].angle -= 4096
    expected_pose = fixture.start().wait_for_cycles().poses[-1]
    fixture.arm.interrupt_power(sag_ticks=0)
    wait_until(lambda: fixture.arm.positions[1] > 0)
    assert all(pose == expected_pose for pose in fixture.wait_for_cycles().poses)


def test_dynamixel_started_one_turn_away_is_not_driven_a_full_turn(create_arm):
    follower = create_arm("koch")
    follower.arm.servos[2].angle -= 4096
    follower.start().wait_for_cycles().driver.set_armed(True)
    follower.wait_for_pose(NEARBY_POSE)
    assert follower.arm.positions[1] + 4096 == pytest.approx(follower.arm.positions[2], abs=2)


def test_health_with_servo_alarm_names_the_joint(start_arm):
    follower = start_arm()
    follower.arm.servos[6].error_byte = OVERLOAD_ERROR
    assert follower.wait_for_health("gripper: overloaded").level == HealthLevel.WARN


def test_driver_on_wrong_port_publishes_and_writes_nothing(create_arm, tmp_path):
    leader = create_arm(role="leader")
    leader.arm.calibrate(tmp_path / "follower.json", seed=5)
    leader.start().wait_for_health("swapped ports")
    assert not leader.poses
    assert not any(servo.writes for servo in leader.arm.servos.values())


def test_health_with_missing_servo_names_joint_and_id(create_arm):
    follower = create_arm()
    del follower.arm.servos[4]
    assert follower.start().wait_for_health("wrist_flex (id 4)").level == HealthLevel.ERROR


def test_gripper_before_arming_has_lerobot_torque_limit_and_gain(start_arm):
    gripper = start_arm().arm.servos[6]
    assert gripper.get_register("max_torque") == 500
    assert gripper.get_register("p_gain") == 16


def test_gello_pose_applies_inversion_and_offset(create_arm):
    leader = create_arm("gello", "leader", inverted=("shoulder_lift", "gripper"), offsets_deg={"shoulder_lift": 90})
    # 455 ticks are 40 degrees.
    leader.arm.move_to([2000, 2001 + 455, 2000, 2000, 2000, 3006])
    pose = leader.start().wait_for_cycles().poses[-1]
    assert math.degrees(pose[1]) == pytest.approx(90 - 40)
    assert pose[5] == pytest.approx(0)
