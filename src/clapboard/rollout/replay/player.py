"""Plays a recorded motion as the arbiter's policy: it waits for control, moves to the start, and plays once.

Times are seconds on one monotonic clock, which the caller passes in.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from clapboard.common.arrays import Floats
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.control import ControlState
from clapboard.rig.model import Rig
from clapboard.rig.naming import strip_position_suffix
from clapboard.rollout.command_config import CommandConfig
from clapboard.rollout.plan import ActionPlan
from clapboard.rollout.replay.motion import RecordedMotion
from clapboard.rollout.replay.tracking import (
    ReplayReport,
    compute_tracking_errors,
    decode_state_poses,
    match_columns,
)
from clapboard.timeline.poses.branches import make_continuous

if TYPE_CHECKING:
    from clapboard.rollout.poses.config import PoseCommand
    from clapboard.timeline.poses.transforms import Poses

# The time for which the robot rests at the start, so that it has caught up with its command.
SETTLING_DURATION_S = 1.0
# The first action is due this much later, so that the arbiter receives the plan before it starts.
START_DELAY_S = 0.05
# An end effector that is driven by twists has reached the start within these tolerances, and must do so in this time.
START_TOLERANCE_M, START_TOLERANCE_RAD, START_TIMEOUT_S = 0.005, 0.03, 60.0

ReplayPhase = Literal["waiting", "approaching", "playing", "finished"]


class ReplayPlayer:
    """Replays `motion` at `speed` times its recorded speed, on the robot that `rig` and `config` describe.

    Pass it every control state and every valid row of the state, and send the result of `update_plan` to the arbiter.
    """

    def __init__(self, motion: RecordedMotion, rig: Rig, config: CommandConfig, speed: float) -> None:
        config.require_action_columns(motion.action_names, f"The action of {motion.description}")
        self.phase: ReplayPhase = "waiting"
        self.report = ReplayReport(source=motion.description, speed=speed)
        self._rig, self._config = rig, config
        motion = self._motion = _resolve_pose_steps(motion, rig, config)
        self._period_s = 1 / (motion.fps * speed)
        # The added row stops every velocity.
        rows = np.vstack([self._scale_actions(motion.actions, speed), self._scale_actions(motion.actions[-1:], 0)])
        self._actions = config.remove_rotation_jumps(motion.action_names, rows, rows[0])
        self._plan: ActionPlan | None = None
        self._twist_starts = [
            (pose, _require_recorded_poses(motion, rig, pose)[:1])
            for pose, _ in config.iter_action_poses(motion.action_names)
            if pose.effector.is_twist and pose.state_source
        ]
        self._start_values = self._compute_start_values()
        self._control_state: ControlState | None = None
        self._armed_s = self._arrival_s = self._start_s = math.inf
        self._state_names: Sequence[str] = ()
        self._last_state_s = -math.inf
        # While playing these have every row, and before that only the last.
        self._state_times_s: list[float] = []
        self._states: list[Floats] = []

    @property
    def names(self) -> Sequence[str]:
        """The columns of the current plan."""
        return self._motion.action_names if self.phase == "playing" else list(self._start_values)

    def on_control_state(self, state: ControlState, now_s: float) -> None:
        """Start when the policy gets control. A replay that is interrupted while it plays is never resumed."""
        is_new_epoch = self._control_state is None or state.control_epoch != self._control_state.control_epoch
        self._control_state = state
        if self.phase == "playing" and (is_new_epoch or state.mode == "holding"):
            reason = state.reason or f"the {state.control_source} took control"
            self._finish(f"It was interrupted after {max(now_s - self._start_s, 0):.1f} s: {reason}.")
        elif self.phase != "finished" and is_new_epoch:
            self.phase = "approaching" if state.control_source == "policy" else "waiting"
            self._armed_s, self._arrival_s = now_s, math.inf

    def add_state(self, names: Sequence[str], values: Floats, row_s: float, now_s: float) -> None:
        """Store the measured state at `row_s`."""
        if self.phase != "playing":
            self._state_times_s, self._states = [], []
        self._state_names, self._last_state_s = names, now_s
        self._state_times_s.append(row_s)
        self._states.append(values)

    def update_plan(self, now_s: float) -> tuple[ActionPlan | None, str]:
        """Advance the phase. Returns the plan for `names`, or None with the reason why the robot must hold."""
        if now_s - self._last_state_s > self._config.settings.stale_s:
            return None, "observation.state does not arrive"
        if self.phase == "approaching":
            self._update_approach(now_s)
        if self.phase == "playing":
            if self._plan and self._state_times_s[-1] < self._plan.end_s:
                return self._plan, ""
            self._finish()
        if self.phase == "finished":
            return None, "the replay has finished"
        return ActionPlan.from_rows([list(self._start_values.values())], now_s, 0), ""

    def _update_approach(self, now_s: float) -> None:
        assert self._control_state
        if self._control_state.mode != "following":
            self._armed_s, self._arrival_s = now_s, math.inf
        elif self._arrival_s == math.inf and self._have_twists_arrived():
            self._arrival_s = now_s
        if now_s >= self._arrival_s + SETTLING_DURATION_S:
            self.phase, self._start_s = "playing", now_s + START_DELAY_S
            self._plan = ActionPlan.from_rows(self._actions, self._start_s, self._period_s)
        elif now_s > self._armed_s + START_TIMEOUT_S:
            self._finish(
                f"The end effector did not reach the recorded start in {START_TIMEOUT_S:g} s. "
                "Check that it is inside the workspace."
            )

    def _have_twists_arrived(self) -> bool:
        """Return whether each end effector that is driven by twists is at its start. The arbiter knows the others'."""
        for pose, start in self._twist_starts:
            assert pose.state_source
            if measured := decode_state_poses(self._rig, pose.state_source, self._state_names, self._states[-1][None]):
                error = start.invert() @ measured[1]
                distance_m, angle_rad = np.linalg.norm(error.positions), error.rotations.magnitude()[0]
                if distance_m > START_TOLERANCE_M or angle_rad > START_TOLERANCE_RAD:
                    return False
        return True

    def _scale_actions(self, actions: Floats, speed: float) -> Floats:
        """Return `actions` with each velocity and each step of a pose multiplied by `speed`."""
        names, scaled = self._motion.action_names, np.array(actions)
        axes = self._config.axes
        for index, axis_index in match_columns(names, [axis.name for axis in axes]).items():
            if (rest_value := axes[axis_index].rest_value) is not None:
                scaled[:, index] = rest_value + speed * (actions[:, index] - rest_value)
        for pose, indices in self._config.iter_action_poses(names):
            if pose.effector.action.delta_frame:
                scaled[:, indices] = pose.effector.action.scale_steps(actions[:, indices], speed)
        return scaled

    def _compute_start_values(self) -> dict[str, float]:
        """Return the command by key that leads to the start: the first action, with velocities at rest.

        An end effector that is driven by twists moves to the first recorded state instead.
        """
        motion = self._motion
        values = dict(zip(motion.action_names, self._scale_actions(motion.actions[:1], 0)[0].tolist(), strict=True))
        for pose, start in self._twist_starts:
            effector = pose.effector
            values = {
                name: value for name, value in values.items() if strip_position_suffix(name) not in effector.action_keys
            }
            values |= zip(effector.pose_keys, start.to_array()[0].tolist(), strict=True)
        return values

    def _finish(self, failure: str = "") -> None:
        self.phase, self.report.failure = "finished", failure
        if failure:
            return
        motion = self._motion
        columns = match_columns(self._state_names, motion.state_names)
        # Each recorded row is compared with the measured state at the time that it was played.
        recorded = ActionPlan.from_rows(motion.states, self._start_s, self._period_s)
        measured = ActionPlan(np.array(self._state_times_s), np.array(self._states, np.float64))
        names = [self._state_names[index] for index in columns]
        self.report.errors = compute_tracking_errors(
            self._rig,
            names,
            recorded.values[:, list(columns.values())],
            measured.interpolate_values(recorded.times_s)[:, list(columns)],
        )


def _require_recorded_poses(motion: RecordedMotion, rig: Rig, pose: "PoseCommand") -> "Poses":
    """Return the measured pose of the end effector `pose` in each row of `motion`."""
    assert pose.state_source
    if not (decoded := decode_state_poses(rig, pose.state_source, motion.state_names, motion.states)):
        raise ClapboardError(
            f"The state of {motion.description} lacks the pose that {pose.effector.topic} commands.",
            "Give the rig's state the dataset's 'rotation' and 'names'.",
        )
    return decoded[1]


def _resolve_pose_steps(motion: RecordedMotion, rig: Rig, config: CommandConfig) -> RecordedMotion:
    """Return `motion` with each delta action for a pose topic replaced by the target that it had when it was recorded.

    Steps from the live state would accumulate every difference in the robot's delay, since no policy corrects them.
    """
    columns = dict(zip(motion.action_names, motion.actions.T, strict=True))
    for pose, indices in config.iter_action_poses(motion.action_names):
        effector = pose.effector
        if effector.action.delta_frame and not effector.is_twist:
            states = _require_recorded_poses(motion, rig, pose)
            targets = effector.action.apply_steps(states, motion.actions[:, indices]).to_array()
            targets[:, 3:] = make_continuous(targets[:, 3:], "quaternion", targets[0, 3:])
            for index in indices:
                del columns[motion.action_names[index]]
            columns |= zip(effector.pose_keys, targets.T, strict=True)
    return replace(motion, action_names=tuple(columns), actions=np.column_stack(list(columns.values())))
