"""ros2 launch clapboard record.launch.py rig:=RIG out:=DIR task:=TEXT: the nodes of `clapboard record`."""

from clapboard.nodes.support.launch_actions import LaunchArgument, build_launch_description
from clapboard.station.bringup import build_station_nodes, plan_station

ARGUMENTS = {
    "rig": LaunchArgument("sim", "A rig file, or the name of a shipped rig such as so101."),
    "out": LaunchArgument("recordings", "The directory in which the new recording is created."),
    "task": LaunchArgument("", "The task of every take, until a mark changes it."),
    "operator": LaunchArgument("", "The name of the operator."),
    "robot_id": LaunchArgument("", "An identifier of this robot."),
    "note": LaunchArgument("", "A free-text note on these takes."),
    "namespace": LaunchArgument("", "The station's ROS namespace. A simulated rig uses /sim."),
    "export": LaunchArgument("", "A dataset directory to update between takes."),
}


def build_nodes(rig, out, **station_options):
    """Return the nodes for the values of the launch arguments."""
    return build_station_nodes(plan_station(rig, out, **station_options))


def generate_launch_description():
    """The entry point that `ros2 launch` calls."""
    return build_launch_description(ARGUMENTS, build_nodes)
