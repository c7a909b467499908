"""clapboard console"""

from typing import Annotated

import typer


def run_console(
    namespace: Annotated[str, typer.Option(help="The station's ROS namespace. A simulated rig uses /sim.")] = "",
    timeout_s: Annotated[float, typer.Option("--timeout", min=0, help="Seconds to wait for a running station.")] = 10.0,
) -> None:
    """Attach an operator's console to a station that is recording."""
    from clapboard.cli.ros import require_ros

    require_ros()
    from clapboard.nodes.console.node import attach_console

    attach_console(namespace, timeout_s)
