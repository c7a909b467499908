"""Runs a LeRobot policy on live rows. It only proposes actions: the arbiter, a separate process, commands the robot."""

import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np

from clapboard.common.files.operations import create_atomically
from clapboard.common.terminal_output import escape_control_characters
from clapboard.episodes.segmentation.marks import TakeLog
from clapboard.errors import ClapboardError
from clapboard.interpreter.discovery import find_lerobot_python
from clapboard.messages.protocol.control import parse_control_state
from clapboard.messages.protocol.marks import parse_marks
from clapboard.messages.protocol.topics import CONTROL_TOPIC, MARKS_TOPIC
from clapboard.nodes.aligned import AlignedIntake
from clapboard.nodes.support.checkpoint_publisher import CheckpointPublisher
from clapboard.nodes.support.message_types import build_schema_text
from clapboard.nodes.support.plan_publisher import PlanPublisher
from clapboard.nodes.support.protocol_subscriptions import StringSubscription
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.rollout.alternation import CheckpointAlternation
from clapboard.rollout.bringup import format_arm_command, resolve_checkpoints
from clapboard.rollout.checkpoint_files import identify_checkpoint
from clapboard.rollout.command_config import build_command_config
from clapboard.rollout.observations import ObservationBuilder
from clapboard.rollout.policy_client import PolicyClient, PolicyInfo
from clapboard.rollout.runner import InferenceResult, PolicyRunner

POLL_PERIOD_S = 0.004
LOADING_POLL_PERIOD_S = 0.1
WARNING_PERIOD_S = 3.0
# Replaces the scheduler's reason in a blind comparison, because its durations would identify the checkpoint.
BLIND_UNDERRUN_REASON = "its inference is too slow"


class PolicyContext:
    """Tracks the control epoch, the take and the task. A change of any of them resets the policy."""

    def __init__(self, runtime: NodeRuntime, default_task: str) -> None:
        # -1 until the first control state arrives.
        self.control_epoch = -1
        self.has_control = False
        self._control_states = StringSubscription(runtime.node, CONTROL_TOPIC)
        self._marks = StringSubscription(runtime.node, MARKS_TOPIC)
        self.take_log = TakeLog(default_task)

    @property
    def task(self) -> str:
        """The task of the open take, or else of the next one."""
        return (self.take_log.open_take or self.take_log).task or ""

    def poll_changes(self) -> bool:
        """Process new control states and marks, and return whether the epoch, the take or the task has changed."""
        previous_context = self.control_epoch, len(self.take_log.takes), self.task
        for _, text in self._control_states.take_strings():
            with suppress(ClapboardError):
                state = parse_control_state(text)
                self.control_epoch, self.has_control = state.control_epoch, state.control_source == "policy"
        marks, _ = parse_marks(self._marks.take_strings())
        for mark in marks:
            self.take_log.apply_mark(mark)
        return previous_context != (self.control_epoch, len(self.take_log.takes), self.task)


class PolicyNode:
    """Connects the `PolicyRunner` of each checkpoint to ROS: its rows, its context, and the topic of its plans."""

    def __init__(self, runtime: NodeRuntime) -> None:
        self._runtime = runtime
        self._command_config = build_command_config(runtime.rig_file.rig, build_schema_text)
        self._settings = self._command_config.settings
        builder = self._builder = ObservationBuilder(runtime.rig_file, Path(runtime.require_parameter("dataset")))
        self._directories = resolve_checkpoints(runtime.require_parameter("checkpoint").splitlines(), builder)
        self._saved_inputs_directory = runtime.get_parameter("save_inputs", "")
        for warning in builder.warnings:
            runtime.log.warning(escape_control_characters(warning))
        # Subscribes before the checkpoint is loaded, which is slow, so that no mark is missed.
        dataset_task = builder.tasks[0] if len(builder.tasks) == 1 else ""
        self._context = PolicyContext(runtime, runtime.get_parameter("task", "") or dataset_task)
        if not self._context.task:
            runtime.log.warning("The policy has no instruction until a mark gives a task. If it needs one, add --task.")
        self._publisher = PlanPublisher(runtime.node, builder.action_names, self._settings.stale_s)
        self._checkpoint_publisher = CheckpointPublisher(runtime.node)
        self._checkpoints = [identify_checkpoint(directory) for directory in self._directories]
        self._alternation = CheckpointAlternation(len(self._checkpoints))
        self._next_warning_s = 0.0

    def run(self) -> None:
        """Load the checkpoints, and run them until the node is stopped. Raises ClapboardError if a process fails."""
        runtime = self._runtime
        python = find_lerobot_python(runtime.get_parameter("lerobot_python", "") or runtime.rig_file.rig.lerobot_python)
        runtime.log.info(escape_control_characters(f"Loading {', '.join(map(str, self._directories))}."))
        # All stay loaded, so that a switch takes no time and reveals nothing.
        with ExitStack() as stack:
            spec = self._builder.spec
            policies = [stack.enter_context(PolicyClient(path, spec, python)) for path in self._directories]
            for _ in runtime.iter_ticks(LOADING_POLL_PERIOD_S):
                self._checkpoint_publisher.announce_checkpoint(self._checkpoints[self._alternation.index])
                infos = [info for policy in policies if (info := policy.poll_info())]
                if len(infos) == len(policies):
                    try:
                        self._run_policies(policies, infos)
                    finally:
                        self._publisher.publish_plan(self._context.control_epoch, None, "its process has ended")

    def _run_policies(self, policies: list[PolicyClient], infos: list[PolicyInfo]) -> None:
        builder, context, is_blind = self._builder, self._context, len(policies) > 1
        description = f"{len(policies)} checkpoints, in blind order" if is_blind else infos[0].description
        intake = AlignedIntake(
            self._runtime.node,
            builder.rig,
            builder.latencies,
            true_stamps=builder.shared_clock_topics,
            rotation_references=builder.rotation_references,
            image_timing=builder.image_timing,
        )
        runners = [
            PolicyRunner(
                policy,
                info,
                self._settings,
                intake.aligner.fps,
                lambda row: builder.build_observation(row, intake.aligner.get_column_names),
                partial(self._command_config.remove_rotation_jumps, builder.action_names),
            )
            for policy, info in zip(policies, infos, strict=True)
        ]
        is_ready, self._next_warning_s = False, time.monotonic() + WARNING_PERIOD_S
        for _ in self._runtime.iter_ticks(POLL_PERIOD_S):
            previous_epoch = context.control_epoch
            has_changed = context.poll_changes()
            is_switched = self._alternation.update_selection(context.take_log, has_control=context.has_control)
            self._checkpoint_publisher.announce_checkpoint(self._checkpoints[self._alternation.index])
            if has_changed or is_switched:
                clear_plan = is_switched or context.control_epoch != previous_epoch
                for runner in runners:
                    runner.reset_policy(time.monotonic(), clear_plan=clear_plan)
            for row in intake.poll():
                row_s = intake.compute_monotonic_time_s(row)
                for runner in runners:
                    runner.add_row(row, row_s, time.monotonic())
            runner = runners[self._alternation.index]
            result = runner.poll_inference(context.task, time.monotonic())
            plan, hold_reason = runner.get_plan(time.monotonic())
            underrun_reason = runner.scheduler.underrun_reason
            if is_blind and underrun_reason:
                hold_reason = BLIND_UNDERRUN_REASON if hold_reason == underrun_reason else hold_reason
                underrun_reason = BLIND_UNDERRUN_REASON
            self._publisher.publish_plan(context.control_epoch, plan, hold_reason)
            if result and self._saved_inputs_directory:
                self._save_inputs(result)
            if plan and not is_ready:
                is_ready, command = True, format_arm_command(self._runtime.node.get_namespace())
                streams = intake.aligner.compute_stream_health(time.time_ns())
                for warning in dict.fromkeys(stream.clock_warning for stream in streams if stream.clock_warning):
                    self._log_warning(warning)
                self._runtime.log.info(f"Ready: {description}. To let it move the robot, run: {command}")
            if time.monotonic() < self._next_warning_s:
                continue
            if not runner.has_input(time.monotonic()):
                self._warn_about_missing_input(intake, runner.input_error)
            elif result and underrun_reason:
                self._log_warning(f"The policy ran out of actions, because {underrun_reason}.")

    def _save_inputs(self, result: InferenceResult) -> None:
        request, chunk = result
        path = Path(self._saved_inputs_directory, f"{request.row_ns}.npz")
        with create_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, allow_pickle=False, action=chunk[0], chunk=chunk, task=request.task, **request.observation)

    def _warn_about_missing_input(self, intake: AlignedIntake, input_error: str) -> None:
        streams = intake.aligner.compute_stream_health(time.time_ns())
        timed_out_topics = dict.fromkeys(stream.topic for stream in streams if stream.is_timed_out)
        cause = f"no message arrives on {', '.join(timed_out_topics)}" if timed_out_topics else input_error
        self._log_warning(f"The policy has no input: {cause or 'no row arrives'}.")

    def _log_warning(self, text: str) -> None:
        self._next_warning_s = time.monotonic() + WARNING_PERIOD_S
        self._runtime.log.warning(escape_control_characters(text))


def main() -> None:
    """Run the policy node."""
    run_node("policy", lambda runtime: PolicyNode(runtime).run())


if __name__ == "__main__":
    main()
