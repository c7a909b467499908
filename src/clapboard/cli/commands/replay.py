"""clapboard replay"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from clapboard.errors import ClapboardError

if TYPE_CHECKING:
    from clapboard.rollout.replay.tracking import ReplayReport

MIN_SPEED, MAX_SPEED = 0.01, 4


def run_replay(
    source: Annotated[Path, typer.Argument(help="A recording with --take, or a LeRobot dataset with --episode.")],
    rig: Annotated[str, typer.Option(help="A rig file with a `policy` section, or the name of a shipped rig.")],
    take: Annotated[int | None, typer.Option(help="The number of the take, as `inspect` shows it.")] = None,
    episode: Annotated[int | None, typer.Option(help="The index of the episode, from 0.")] = None,
    speed: Annotated[
        float, typer.Option(help=f"A multiple of the recorded speed, from {MIN_SPEED} to {MAX_SPEED}.")
    ] = 1.0,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="Record the replay in this directory, as `record` does.")
    ] = None,
    namespace: Annotated[str, typer.Option(help="The station's ROS namespace. A simulated rig uses /sim.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Send a take's or an episode's actions to the robot. Nothing moves until `clapboard arm policy`."""
    if (take is None) == (episode is None):
        raise ClapboardError("It is unclear what to replay.", "Give either --take or --episode.")
    if not MIN_SPEED <= speed <= MAX_SPEED:
        raise ClapboardError(f"--speed is {speed:g}.", f"Give a value from {MIN_SPEED} to {MAX_SPEED}.")
    import tempfile
    from functools import partial

    from clapboard.cli.ros import require_ros
    from clapboard.common.terminal_output import print_json, print_message
    from clapboard.rig.loader import load_rig
    from clapboard.rollout.command_config import build_command_config
    from clapboard.rollout.replay.bringup import build_replay_nodes, iter_limit_warnings
    from clapboard.rollout.replay.loader import load_episode_motion, load_take_motion
    from clapboard.rollout.replay.motion import write_motion
    from clapboard.rollout.replay.player import ReplayPlayer
    from clapboard.rollout.replay.tracking import ReplayReport
    from clapboard.station.bringup import Station, plan_station, resolve_station_namespace
    from clapboard.station.supervisor import supervise_nodes

    rig_file, warn = load_rig(rig), partial(print_message, style="yellow")
    require_ros()
    from clapboard.nodes.support.message_types import build_schema_text

    config = build_command_config(rig_file.rig, build_schema_text)
    if take is not None:
        motion = load_take_motion(source, take, rig_file.rig, warn)
    else:
        motion = load_episode_motion(source, episode or 0, rig_file.rig)
    # Raises before any node starts, if the motion does not fit the rig.
    ReplayPlayer(motion, rig_file.rig, config, speed)
    for warning in iter_limit_warnings(motion, config, speed):
        warn(warning)
    with tempfile.TemporaryDirectory(prefix="clapboard-replay-") as directory:
        motion_path, report_path = Path(directory, "motion.npz"), Path(directory, "report.json")
        if output_directory:
            station = plan_station(rig, output_directory, namespace=namespace, note=f"Replay of {motion.description}")
        else:
            station = Station(rig_file, Path(directory), resolve_station_namespace(rig_file.rig, namespace))
        write_motion(motion, motion_path)
        nodes = build_replay_nodes(
            station, motion.fps, speed, motion_path, report_path, is_recorded=bool(output_directory)
        )
        supervise_nodes(nodes, print_message)
        if not report_path.exists():
            raise ClapboardError("The session was stopped before the replay had finished.")
        report = ReplayReport.model_validate_json(report_path.read_bytes())
    if report.failure:
        raise ClapboardError(f"The replay did not finish. {report.failure}")
    if as_json:
        print_json(report.model_dump())
    else:
        _print_report(report)


def _print_report(report: "ReplayReport") -> None:
    from clapboard.common.terminal_output import print_result, print_table

    print_result(f"Replayed {report.source} at {report.speed:g} times its speed.")
    if not report.errors:
        print_result("The rig's observation.state has none of the recorded columns, so nothing was compared.")
        return
    print_table(
        ("State", "RMS error", "Maximum error", "Final error", "Recorded range"),
        [
            (error.name, *(f"{value:.3g}" for value in (error.rms, error.max, error.final, error.recorded_range)))
            for error in report.errors
        ],
    )
