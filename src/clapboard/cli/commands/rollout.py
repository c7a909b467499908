"""clapboard rollout"""

from pathlib import Path
from typing import Annotated

import typer


def run_rollout(
    rig: Annotated[str, typer.Option(help="A rig file with a `policy` section, or the name of a shipped rig.")],
    checkpoints: Annotated[
        list[Path],
        typer.Option(
            "--checkpoint",
            help="The output directory of lerobot-train, or one checkpoint in it. Repeat it to compare several blind.",
        ),
    ],
    dataset: Annotated[Path, typer.Option(help="The dataset that the policy was trained on. Only meta/ is read.")],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory in which the new recording is created.")
    ],
    task: Annotated[str, typer.Option(help="The policy's instruction, until a mark changes it.")] = "",
    operator: Annotated[str, typer.Option(help="The name of the operator who supervises the rollout.")] = "",
    robot_id: Annotated[str, typer.Option(help="An identifier of this robot.")] = "",
    note: Annotated[str, typer.Option(help="A free-text note on these takes.")] = "",
    namespace: Annotated[str, typer.Option(help="The station's ROS namespace. A simulated rig uses /sim.")] = "",
    saved_inputs_directory: Annotated[
        Path | None,
        typer.Option("--save-inputs", help="A directory in which to save each observation and its action, as npz."),
    ] = None,
    lerobot_python: Annotated[
        str,
        typer.Option(help="The Python interpreter or environment that has LeRobot. It is searched for by default."),
    ] = "",
) -> None:
    """Run a trained policy on the robot, and record it. Nothing moves until `clapboard arm policy`."""
    from clapboard.cli.ros import require_ros
    from clapboard.common.terminal_output import print_message, print_result
    from clapboard.rollout.bringup import build_rollout_nodes
    from clapboard.station.bringup import plan_station
    from clapboard.station.supervisor import supervise_nodes

    station = plan_station(rig, output_directory, task, namespace, operator=operator, robot_id=robot_id, note=note)
    require_ros()
    from clapboard.nodes.support.message_types import build_schema_text

    nodes = build_rollout_nodes(
        station, checkpoints, dataset, build_schema_text, saved_inputs_directory or "", lerobot_python
    )
    supervise_nodes(nodes, print_message)
    if station.recording_directory.exists():
        print_result(str(station.recording_directory))
