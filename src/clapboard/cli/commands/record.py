"""clapboard record"""

from pathlib import Path
from typing import Annotated

import typer


def run_record(
    rig: Annotated[str, typer.Option(help="A rig file, or the name of a shipped rig such as sim or so101.")],
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory in which the new recording is created.")
    ],
    task: Annotated[str, typer.Option(help="The task of every take, until a mark changes it.")] = "",
    operator: Annotated[str, typer.Option(help="The name of the operator.")] = "",
    robot_id: Annotated[str, typer.Option(help="An identifier of this robot.")] = "",
    note: Annotated[str, typer.Option(help="A free-text note on these takes.")] = "",
    namespace: Annotated[str, typer.Option(help="The station's ROS namespace. A simulated rig uses /sim.")] = "",
    export_directory: Annotated[
        Path | None, typer.Option("--export", help="A dataset directory to update between takes.")
    ] = None,
    show_view: Annotated[bool, typer.Option("--view", help="Also show the live cameras in a browser.")] = False,
) -> None:
    """Record a rig until Ctrl-C, with its devices and the operator's console."""
    from clapboard.cli.ros import require_ros
    from clapboard.common.terminal_output import print_message, print_result
    from clapboard.station.bringup import build_station_nodes, plan_station
    from clapboard.station.node_process import StopOrder
    from clapboard.station.supervisor import supervise_nodes

    meta = {"operator": operator, "robot_id": robot_id, "note": note}
    station = plan_station(rig, output_directory, task, namespace, export_directory or "", **meta)
    require_ros()
    nodes = build_station_nodes(station)
    if show_view:
        nodes.append(station.build_node("live_view").with_changes(stop_order=StopOrder.LIVE_VIEW))
    supervise_nodes(nodes, print_message)
    if station.recording_directory.exists():
        print_result(str(station.recording_directory))
