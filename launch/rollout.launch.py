"""ros2 launch clapboard rollout.launch.py rig:=RIG checkpoint:=DIR dataset:=DIR: the nodes of `clapboard rollout`."""

from clapboard.nodes.support.launch_actions import LaunchArgument, build_launch_description
from clapboard.nodes.support.message_types import build_schema_text
from clapboard.rollout.bringup import build_rollout_nodes
from clapboard.station.bringup import plan_station

ARGUMENTS = {
    "rig": LaunchArgument(None, "A rig file with a policy section, or the name of a shipped rig."),
    "checkpoint": LaunchArgument(None, "The output directory of lerobot-train, or a checkpoint. One per line."),
    "dataset": LaunchArgument(None, "The dataset that the policy was trained on."),
    "lerobot_python": LaunchArgument("", "The Python interpreter or environment that has LeRobot."),
    "out": LaunchArgument("rollouts", "The directory in which the new recording is created."),
    "task": LaunchArgument("", "The policy's instruction, until a mark changes it."),
    "operator": LaunchArgument("", "The name of the operator who supervises the rollout."),
    "robot_id": LaunchArgument("", "An identifier of this robot."),
    "note": LaunchArgument("", "A free-text note on these takes."),
    "namespace": LaunchArgument("", "The station's ROS namespace. A simulated rig uses /sim."),
}


def build_nodes(rig, checkpoint, dataset, lerobot_python, out, **station_options):
    """Return the nodes for the values of the launch arguments."""
    station = plan_station(rig, out, **station_options)
    return build_rollout_nodes(
        station, checkpoint.splitlines(), dataset, build_schema_text, lerobot_python=lerobot_python
    )


def generate_launch_description():
    """The entry point that `ros2 launch` calls."""
    return build_launch_description(ARGUMENTS, build_nodes)
