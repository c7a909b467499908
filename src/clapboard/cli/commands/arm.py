"""The `clapboard arm` command."""

from typing import Annotated

import typer

from clapboard.errors import ClapboardError


def run_arm(
    arm_names: Annotated[
        list[str] | None,
        typer.Argument(metavar="ARM", help="Keys under 'devices' in the rig file. The default is every follower."),
    ] = None,
    disarm: Annotated[bool, typer.Option("--off", help="Disarm: stop following, and hold the pose.")] = False,
    namespace: Annotated[str, typer.Option(help="The station's ROS namespace.")] = "",
    timeout_s: Annotated[float, typer.Option("--timeout", min=0, help="Seconds to wait for the arms.")] = 10.0,
) -> None:
    """Arm the follower arms. Each ramps slowly to its leader's pose, and then follows it."""
    from clapboard.cli.ros import require_ros
    from clapboard.common.terminal_output import print_result

    require_ros()
    from clapboard.nodes.clients.arming import set_arms_armed

    errors = []
    for result in set_arms_armed(not disarm, arm_names or [], namespace, timeout_s):
        if result.success:
            print_result(f"{result.arm_name}: {result.message}")
        else:
            errors.append(f"Could not {'disarm' if disarm else 'arm'} {result.arm_name}. {result.message}")
    if errors:
        raise ClapboardError("\n".join(errors))
