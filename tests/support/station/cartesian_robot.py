"""An arbiter with one end effector, on a simulated clock."""

import numpy as np

from clapboard.rig.loader import parse_rig
from clapboard.rollout.command_config import build_command_config
from clapboard.timeline.poses.transforms import Poses, apply_steps
from clapboard.timeline.poses.twists import exponentiate_twists
from tests.support.poses import format_rig

CYCLE_S = 0.02
POSE_STATE = "{topic: /current, rotation: quaternion}"
_LIMITS = "min: [0.2, -0.3, 0.1], max: [0.6, 0.3, 0.5], max_speed: 1, max_angular_speed: 4"
_MESSAGE = "type: geometry_msgs/PoseStamped, frame_id: base_link"
POSE_POLICY = f"poses: {{/target: {{{_LIMITS}}}}}, messages: {{/target: {{{_MESSAGE}}}}}"
TWIST_POLICY = POSE_POLICY.replace("PoseStamped", "Twist").replace(
    _LIMITS, f"{_LIMITS}, max_acceleration: 5, max_angular_acceleration: 20"
)


def format_pose_rig(action, policy=POSE_POLICY, state=POSE_STATE):
    return format_rig(state, action) + f"policy: {{{policy}}}\n"


class CartesianRobot:
    """Executes each pose or twist command at once, unless `is_blocked` is set. `pose` is x, y, z and a quaternion."""

    def __init__(self, rig_text, pose):
        self.rig = parse_rig(rig_text, "rig.yaml")
        self.config = build_command_config(self.rig)
        self.arbiter, self.effector = self.config.build_arbiter(), self.config.poses[0].effector
        self.pose, self.now_s = Poses.from_array(np.array(pose, float)), 0.0
        self.is_blocked, self.is_state_published = False, True

    def publish_state(self):
        if self.is_state_published:
            self.arbiter.on_state(dict(zip(self.effector.pose_keys, self.pose.to_array()[0], strict=True)), self.now_s)

    def run_cycle(self):
        """Advance the clock, and return the arbiter's command after executing it."""
        self.now_s += CYCLE_S
        self.publish_state()
        command = self.arbiter.compute_command(self.now_s)
        if command is None or self.is_blocked:
            return command
        if len(command) == 6:
            frame = self.effector.action.delta_frame or "base"
            self.pose = apply_steps(self.pose, exponentiate_twists(np.array([command]), CYCLE_S, frame), frame)
        else:
            self.pose = Poses.from_array(np.array(command))
        return command

    def execute_action(self, values, duration_s):
        """Arm the robot if it is paused, send the action `values` for `duration_s`, and return the commands."""
        action, commands = dict(zip(self.effector.action.names, map(float, values), strict=True)), []
        if self.arbiter.control_source == "nobody":
            self.publish_state()
            self.arbiter.on_policy_action(None, action, self.now_s)
            self.arbiter.transfer_control("policy", self.now_s)
        for _ in range(int(np.ceil(duration_s / CYCLE_S - 1e-9))):
            self.arbiter.on_policy_action(self.arbiter.control_epoch, action, self.now_s)
            commands.append(self.run_cycle())
        return np.array(commands)
