"""The nodes of a replay: the rig's devices, the arbiter, and the player in the policy's place."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from clapboard.rollout.bringup import build_arbiter_node, route_through_arbiter
from clapboard.rollout.command_config import CommandConfig
from clapboard.rollout.replay.motion import RecordedMotion
from clapboard.rollout.replay.tracking import match_columns
from clapboard.station.bringup import Station, build_device_nodes, build_station_nodes
from clapboard.station.node_process import NodeProcess


def build_replay_nodes(
    station: Station, fps: float, speed: float, motion_path: Path, report_path: Path, *, is_recorded: bool
) -> list[NodeProcess]:
    """Return the nodes that replay the motion of `fps` rows per second in `motion_path`, and write `report_path`."""
    station_nodes = build_station_nodes(station) if is_recorded else build_device_nodes(station)
    replay_node = station.build_node("replay", None, motion=str(motion_path), report=str(report_path), speed=speed)
    return [
        *(route_through_arbiter(node, station.rig_file.rig) for node in station_nodes),
        build_arbiter_node(station, fps),
        replay_node.with_changes(is_essential=True, ends_session=True),
    ]


def iter_limit_warnings(motion: RecordedMotion, config: CommandConfig, speed: float) -> Iterator[str]:
    """Yield a sentence for each position column of `motion` that the arbiter will clip or slow down at `speed`."""
    for index, axis_index in match_columns(motion.action_names, [axis.name for axis in config.axes]).items():
        axis, values = config.axes[axis_index], motion.actions[:, index]
        if axis.rest_value is not None:
            continue
        if values.min() < axis.min_value or values.max() > axis.max_value:
            yield (
                f"'{axis.name}' ranges from {values.min():.4g} to {values.max():.4g}, and will be clipped to its "
                f"limits of {axis.min_value:g} and {axis.max_value:g}."
            )
        if (peak_speed := np.abs(np.diff(values)).max() * motion.fps * speed) > axis.max_rate:
            yield f"'{axis.name}' reaches a speed of {peak_speed:.4g}, and will be limited to {axis.max_rate:g}."
