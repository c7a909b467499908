"""Decides who controls the robot (nobody, the policy or the operator), and limits their commands.

Values are in the dataset's units. Times are seconds on one monotonic clock, which the caller passes in. Send the robot
only what `Arbiter.compute_command` returns.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clapboard.devices.motion_guard import JointValues, MotionGuard, MotionLimits
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.control import ControlSource
from clapboard.rig.naming import strip_position_suffix
from clapboard.rollout.axis import Axis
from clapboard.rollout.plan import ActionPlan

if TYPE_CHECKING:
    from clapboard.rollout.poses.effectors import EndEffector

# The stop command is repeated for this long, in case a message is lost. After that a paused arbiter sends nothing, so
# that a robot that is moved by hand or restarted does not receive an outdated command.
STOP_REPEAT_DURATION_S = 0.2
STOPPED_POLICY_FAULT = "it has stopped sending actions"
OPERATOR_PAUSE_REASON = "the operator stopped it"


class _Sample(NamedTuple):
    receive_s: float
    value: float


class _PolicyPlan(NamedTuple):
    receive_s: float
    # The axis key of each column of `plan`.
    keys: list[str]
    plan: ActionPlan


_NO_SAMPLE = _Sample(-math.inf, 0.0)


class Arbiter:
    """Selects the command source, and clips and rate-limits its commands. It starts paused.

    If the source sends nothing for `command_timeout_s`, positions are held and velocities zeroed until it resumes.
    After `disarm_timeout_s` the arbiter pauses, and control must be transferred again. One command never moves an axis
    further than `max_step_s` at its maximum rate would.

    `axes` include those of `effectors`, which convert pose actions to them and limit them as vectors.
    """

    def __init__(
        self,
        axes: Sequence[Axis],
        command_timeout_s: float,
        disarm_timeout_s: float,
        max_step_s: float = 0.03,
        effectors: Sequence["EndEffector"] = (),
    ) -> None:
        self.axes = tuple(axes)
        self.control_source: ControlSource = "nobody"
        # Increases at each change of control. A policy action is executed only in the epoch that it was planned for.
        self.control_epoch = 0
        # Why the robot is paused or holding. Empty while it follows commands.
        self.hold_reason = "it has not been armed"
        self._command_timeout_s = command_timeout_s
        self._disarm_timeout_s = disarm_timeout_s
        self._effectors, self._is_effector_ramping = effectors, False
        # The groups of columns that a plan can have. A pose is valid only as a whole.
        self._column_groups = [{*keys} for effector in effectors for keys in (effector.action_keys, effector.pose_keys)]
        effector_axes = {axis for effector in effectors for axis in effector.axes}
        self._column_groups += [{axis.key} for axis in axes if axis not in effector_axes]
        self._position_keys = {axis.key for axis in axes if axis.rest_value is None}
        self._now_s = 0.0
        limits = MotionLimits(
            min_position=tuple(axis.min_value for axis in axes),
            max_position=tuple(axis.max_value for axis in axes),
            max_speed=tuple(axis.max_rate for axis in axes),
            ramp_speed=tuple(axis.ramp_rate for axis in axes),
            command_timeout_s=command_timeout_s,
            max_step_s=max_step_s,
        )
        self._guard = MotionGuard(limits, lambda: self._now_s)
        # The current command, one value per axis.
        self._goal: JointValues = ()
        # While paused, `_goal` is sent until this time. Infinity means: for STOP_REPEAT_DURATION_S from the next call.
        self._paused_output_end_s = -math.inf
        self._last_executed_s = -math.inf
        self._last_valid_action_s = -math.inf
        # What to report if the policy's last valid action is too old.
        self._policy_fault = "it has sent no action yet"
        self._state_samples: dict[str, _Sample] = {}
        self._operator_samples: dict[str, _Sample] = {}
        # The latest plan of the current epoch.
        self._policy_plan: _PolicyPlan | None = None

    @property
    def mode(self) -> str:
        """`paused`, `holding`, `ramping` or `following`."""
        if self.control_source == "nobody":
            return "paused"
        if not self._guard.is_armed:
            return "holding"
        return "ramping" if self._is_effector_ramping else self._guard.mode

    def on_state(self, values: Mapping[str, float], receive_s: float) -> None:
        """Store measured `values` of observation.state, by column name. Non-finite values are ignored."""
        self._state_samples.update(_build_samples(values, receive_s))

    def on_operator_command(self, values: Mapping[str, float], receive_s: float) -> None:
        """Store `values` from the operator's device, by column name. Non-finite values are ignored."""
        self._operator_samples.update(_build_samples(values, receive_s))

    def on_policy_action(self, control_epoch: int | None, values: Mapping[str, float], receive_s: float) -> None:
        """Store a plan that consists of one action, `values` by column name, which is due at once."""
        plan = ActionPlan.from_rows([list(values.values())], receive_s, 0)
        self.on_policy_plan(control_epoch, list(values), plan, receive_s)

    def on_policy_plan(
        self, control_epoch: int | None, names: Sequence[str], plan: ActionPlan, receive_s: float
    ) -> None:
        """Store a `plan` for the columns `names`, made in `control_epoch`. An invalid one pauses a policy in control.

        It is followed for at most `command_timeout_s`, so the policy must send it repeatedly. A valid plan of another
        epoch shows that the policy is running, but is not executed.
        """
        keys = list(map(strip_position_suffix, names))
        key_set = set(keys)
        if not keys or key_set != {key for group in self._column_groups if group <= key_set for key in group}:
            self._reject_policy_action("its action does not have the rig's columns", receive_s)
        elif not np.isfinite(plan.values).all():
            self._reject_policy_action("its action is not finite", receive_s)
        else:
            self._last_valid_action_s, self._policy_fault = receive_s, STOPPED_POLICY_FAULT
            if control_epoch == self.control_epoch:
                self._policy_plan = _PolicyPlan(receive_s, keys, plan)

    def on_policy_fault(self, fault: str) -> None:
        """Discard the policy's plan, so that the robot holds until the next one. `fault` is reported as the reason."""
        self._policy_plan, self._policy_fault = None, fault

    def get_blocking_reason(self, source: ControlSource, now_s: float) -> str | None:
        """Return why `source` cannot take control now, or None if it can."""
        if source == "policy" and now_s - self._last_valid_action_s > self._disarm_timeout_s:
            return f"the policy is not running: {self._policy_fault}"
        if source == "operator" and not self._is_operator_active(now_s):
            return "no command arrives from the operator"
        return None

    def select_handover_target(self, now_s: float) -> ControlSource:
        """Return who gets control at a handover request. The policy always loses it, and the operator is preferred."""
        if self.control_source != "operator" and self._is_operator_active(now_s):
            return "operator"
        return "nobody" if self.control_source == "policy" else "policy"

    def transfer_control(self, source: ControlSource, now_s: float) -> None:
        """Give `source` control, or raise ClapboardError with the reason why not.

        After a pause, the commands start from the robot's measured position.
        """
        if source == "nobody":
            self.pause(OPERATOR_PAUSE_REASON, now_s)
            return
        if blocking_reason := self.get_blocking_reason(source, now_s):
            raise ClapboardError(blocking_reason)
        if self.control_source == "nobody":
            self._goal = self._require_current_pose(now_s)
        self._start_epoch(source, "")
        self._last_executed_s = now_s

    def hold_for_arming(self, now_s: float, duration_s: float) -> None:
        """Pause, but command the measured pose for `duration_s`: a follower cannot be armed without commands."""
        self._goal = self._require_current_pose(now_s)
        self._start_epoch("nobody", "its arms are being armed")
        self._paused_output_end_s = now_s + duration_s

    def pause(self, reason: str, now_s: float) -> None:
        """Take control from any source and stop the robot. Does nothing if it is paused and sends no commands."""
        if self.control_source != "nobody" or now_s < self._paused_output_end_s:
            self._start_epoch("nobody", reason)
            # The period starts at the next command, so that the stop is sent even if this process stalls first.
            self._paused_output_end_s = math.inf

    def compute_command(self, now_s: float) -> JointValues | None:
        """Return the command to send now, one value per axis, or None to send nothing."""
        elapsed_s, self._now_s = min(now_s - self._now_s, self._guard.limits.max_step_s), now_s
        if self.control_source != "nobody" and now_s - self._last_executed_s > self._disarm_timeout_s:
            timeout = f"no command came from the {self.control_source} for {self._disarm_timeout_s:g} s"
            self.pause(timeout + self._format_policy_fault(now_s), now_s)
        if self.control_source == "nobody":
            if self._paused_output_end_s == math.inf:
                self._paused_output_end_s = now_s + STOP_REPEAT_DURATION_S
            return self._goal if now_s < self._paused_output_end_s else None
        if (requested := self._accept_requested_values(now_s)) is None:
            self._stop_motion()
            self.hold_reason = f"waiting for the {self.control_source}{self._format_policy_fault(now_s)}"
            return self._goal
        try:
            requested = self._apply_effectors(requested, elapsed_s)
        except ClapboardError as error:
            self._stop_motion()
            self.hold_reason = str(error)
            return self._goal
        # An axis that the source omits must not move, and an omitted velocity is zeroed without a ramp.
        stationary_pose = self._get_stationary_pose()
        target = [requested.get(axis.key, value) for axis, value in zip(self.axes, stationary_pose, strict=True)]
        if any(
            axis.rest_value not in (None, goal) and axis.key not in requested
            for axis, goal in zip(self.axes, self._goal, strict=True)
        ):
            self._stop_motion()
        self._guard.submit_command(target)
        self._guard.arm(self._goal)
        self._goal, self.hold_reason = self._guard.compute_next_goal() or self._goal, ""
        return self._goal

    def _apply_effectors(self, requested: dict[str, float], elapsed_s: float) -> dict[str, float]:
        """Return `requested` with the limited command of each end effector. Raises if the robot must hold."""
        if not self._effectors:
            return requested
        state = {
            key: sample.value
            for key, sample in self._state_samples.items()
            if self._now_s - sample.receive_s <= self._command_timeout_s
        }
        goals = {axis.key: goal for axis, goal in zip(self.axes, self._goal, strict=True)}
        result, self._is_effector_ramping = dict(requested), False
        for effector in self._effectors:
            keys = [axis.key for axis in effector.axes]
            previous = [goals[key] for key in keys]
            # The guard makes no step in the cycle that arms it.
            command = effector.compute_command(requested, state, previous, elapsed_s if self._guard.is_armed else 0)
            result = {key: value for key, value in result.items() if key not in keys}
            if command is not None:
                result.update(zip(keys, command.tolist(), strict=True))
                self._is_effector_ramping |= effector.is_ramping
        return result

    def _format_policy_fault(self, now_s: float) -> str:
        """Return the suffix of a hold reason that says why a policy in control has no valid plan."""
        is_epoch_starting = self._policy_fault == STOPPED_POLICY_FAULT and (
            now_s - self._last_valid_action_s <= self._command_timeout_s
        )
        return f": {self._policy_fault}" if self.control_source == "policy" and not is_epoch_starting else ""

    def _reject_policy_action(self, fault: str, receive_s: float) -> None:
        self._last_valid_action_s, self._policy_fault = -math.inf, fault
        if self.control_source == "policy":
            self.pause(f"the policy failed: {fault}", receive_s)

    def _accept_requested_values(self, now_s: float) -> dict[str, float] | None:
        """Return the control source's values by axis key and restart the disarm timeout, or None if they are stale."""
        if self.control_source == "policy":
            if self._policy_plan is None:
                return None
            receive_s, keys, plan = self._policy_plan
            if now_s - min(receive_s, plan.end_s) > self._command_timeout_s:
                return None
            self._last_executed_s = max(self._last_executed_s, receive_s)
            return dict(zip(keys, plan.interpolate_values(now_s).tolist(), strict=True))
        if not self._is_operator_active(now_s):
            return None
        self._last_executed_s = now_s
        # A position stays valid until it is replaced, whereas a velocity expires.
        return {
            key: sample.value
            for key, sample in self._operator_samples.items()
            if key in self._position_keys or now_s - sample.receive_s <= self._command_timeout_s
        }

    def _is_operator_active(self, now_s: float) -> bool:
        """Return whether the operator has sent a command, and every streamed axis has a fresh one."""
        samples = self._operator_samples
        receive_times_s = (samples.get(axis.key, _NO_SAMPLE).receive_s for axis in self.axes if axis.is_streamed)
        return bool(samples) and now_s - min(receive_times_s, default=now_s) <= self._command_timeout_s

    def _require_current_pose(self, now_s: float) -> JointValues:
        """Return measured positions and zero velocities. Raises if a position has no fresh or assumed value."""
        pose = []
        for index, axis in enumerate(self.axes):
            state_column = axis.state_column or axis.name
            sample = self._state_samples.get(strip_position_suffix(state_column), _NO_SAMPLE)
            if axis.rest_value is not None:
                pose.append(axis.rest_value)
            elif now_s - sample.receive_s <= self._command_timeout_s:
                pose.append(sample.value)
            elif axis.initial_value is not None and sample.receive_s == -math.inf:
                pose.append(self._goal[index] if self._goal else axis.initial_value)
            else:
                raise ClapboardError(
                    f"observation.state has no value for '{state_column}' from the last {self._command_timeout_s:g} s"
                )
        return tuple(pose)

    def _start_epoch(self, source: ControlSource, hold_reason: str) -> None:
        self.control_source, self.hold_reason, self._policy_plan = source, hold_reason, None
        self.control_epoch += 1
        self._stop_motion()

    def _get_stationary_pose(self) -> JointValues:
        """Return the current command with every velocity at rest."""
        pairs = zip(self.axes, self._goal, strict=True)
        return tuple(goal if axis.rest_value is None else axis.rest_value for axis, goal in pairs)

    def _stop_motion(self) -> None:
        """Hold positions and zero velocities. The next motion starts with a ramp."""
        self._goal = self._get_stationary_pose()
        self._guard.disarm()
        for effector in self._effectors:
            effector.restart_ramp()


def _build_samples(values: Mapping[str, float], receive_s: float) -> dict[str, _Sample]:
    """Return the finite `values` by axis key."""
    return {
        strip_position_suffix(name): _Sample(receive_s, value) for name, value in values.items() if math.isfinite(value)
    }
