"""Converts a station's nodes into actions for `ros2 launch`. Both launch files use it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, ExecuteProcess, LogInfo, OpaqueFunction, Shutdown
from launch.substitutions import LaunchConfiguration

from clapboard.station.node_process import NodeProcess, get_child_variables


class LaunchArgument(NamedTuple):
    """One argument of a launch file. `default` is None if it is required."""

    default: str | None
    description: str


def build_launch_description(
    arguments: Mapping[str, LaunchArgument], build_nodes: Callable[..., list[NodeProcess]]
) -> Any:
    """Return a LaunchDescription that declares `arguments`, and starts the nodes of `build_nodes(**values)`."""

    def build_actions(context: Any) -> list[Any]:
        values = {name: LaunchConfiguration(name).perform(context) for name in arguments}
        return [_build_process_action(node) for node in build_nodes(**values)]

    declarations = [
        DeclareLaunchArgument(name, default_value=argument.default, description=argument.description)
        for name, argument in arguments.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=build_actions)])


def _build_process_action(node: NodeProcess) -> Any:
    """Return the `ExecuteProcess` action that runs `node` and applies its exit policy."""

    def on_exit(event: Any, context: Any) -> Any:
        # Unlike the Shutdown action, an exception also makes `ros2 launch` exit with an error status.
        if context.is_shutdown:
            if error := node.get_shutdown_error(event.returncode):
                raise error
            return None
        decision = node.handle_exit(event.returncode)
        return Shutdown(reason=decision.message) if decision.ends_session else LogInfo(msg=decision.message)

    return ExecuteProcess(
        cmd=node.command,
        name=node.name,
        output="screen",
        additional_env=get_child_variables(),
        sigterm_timeout=str(node.stop_timeout_s),
        on_exit=on_exit,
    )
