"""Replays a take or an episode in the place of a rollout's policy. The arbiter commands the robot."""

import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from clapboard.common.files.operations import write_atomically
from clapboard.common.names import STATE
from clapboard.common.terminal_output import escape_control_characters
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.control import parse_control_state
from clapboard.messages.protocol.topics import CONTROL_TOPIC
from clapboard.nodes.aligned import AlignedIntake
from clapboard.nodes.support.checkpoint_publisher import CheckpointPublisher
from clapboard.nodes.support.message_types import build_schema_text
from clapboard.nodes.support.plan_publisher import PlanPublisher
from clapboard.nodes.support.protocol_subscriptions import StringSubscription
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.rollout.bringup import format_arm_command
from clapboard.rollout.command_config import build_command_config
from clapboard.rollout.replay.motion import read_motion
from clapboard.rollout.replay.player import ReplayPlayer

POLL_PERIOD_S = 0.01
WARNING_PERIOD_S = 3.0


def run_replay(runtime: NodeRuntime) -> None:
    """Play the file in the parameter `motion` once the robot is armed, and write the file in `report`."""
    rig, motion = runtime.rig_file.rig, read_motion(Path(runtime.require_parameter("motion")))
    report_path, speed = Path(runtime.require_parameter("report")), runtime.get_parameter("speed", 1.0)
    config = build_command_config(rig, build_schema_text)
    player = ReplayPlayer(motion, rig, config, speed)
    intake = AlignedIntake(runtime.node, rig.select_features(STATE), fps=motion.fps)
    control_states = StringSubscription(runtime.node, CONTROL_TOPIC)
    publisher = PlanPublisher(runtime.node, player.names, config.settings.stale_s)
    checkpoint_publisher = CheckpointPublisher(runtime.node)
    messages_by_phase = {
        "waiting": f"Ready: {motion.description}, {motion.duration_s / speed:.1f} s. To let it move the robot, run: "
        + format_arm_command(runtime.node.get_namespace()),
        "approaching": "Moving to the start.",
        "playing": "Replaying.",
    }
    control_epoch, logged_phase, start_s = -1, "", time.monotonic()
    for _ in runtime.iter_ticks(POLL_PERIOD_S):
        checkpoint_publisher.announce_checkpoint(None)
        for _, text in control_states.take_strings():
            with suppress(ClapboardError):
                state = parse_control_state(text)
                control_epoch = state.control_epoch
                player.on_control_state(state, time.monotonic())
        for row in intake.poll():
            if not row.stale:
                names, values = intake.aligner.get_column_names(STATE), row.values[STATE].astype(np.float64)
                player.add_state(names, values, intake.compute_monotonic_time_s(row), time.monotonic())
        plan, hold_reason = player.update_plan(time.monotonic())
        publisher.names = player.names
        publisher.publish_plan(control_epoch, plan, hold_reason)
        if player.phase == "finished":
            write_atomically(report_path, player.report.model_dump_json())
            return
        if plan is None and time.monotonic() > start_s + WARNING_PERIOD_S:
            runtime.log.warning(f"The replay waits: {hold_reason}.", throttle_duration_sec=WARNING_PERIOD_S)
        elif plan and control_epoch >= 0 and player.phase != logged_phase:
            logged_phase = player.phase
            runtime.log.info(escape_control_characters(messages_by_phase[logged_phase]))


def main() -> None:
    """Run the replay node."""
    run_node("replay", run_replay)


if __name__ == "__main__":
    main()
