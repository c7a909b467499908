"""The nodes of a rollout: those of a recording station, plus the policy and the arbiter."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from clapboard.errors import ClapboardError
from clapboard.interpreter.discovery import find_lerobot_python
from clapboard.messages.protocol.topics import ARBITER_NAME, get_operator_topic
from clapboard.rig.devices import JointDevice
from clapboard.rig.model import Rig
from clapboard.rollout.checkpoint_files import (
    require_matching_features,
    require_matching_training_dataset,
    resolve_checkpoint_directory,
)
from clapboard.rollout.command_config import SchemaLookup, build_command_config
from clapboard.rollout.observations import ObservationBuilder
from clapboard.station.bringup import Station, build_station_nodes
from clapboard.station.node_process import NodeProcess, StopOrder


def build_rollout_nodes(
    station: Station,
    checkpoint_paths: Sequence[str | Path],
    dataset_path: str | Path,
    get_schema_text: SchemaLookup = lambda _: "",
    saved_inputs_path: str | Path = "",
    lerobot_python: str | Path = "",
) -> list[NodeProcess]:
    """Return the nodes to start, after validating the rig, the checkpoints and the dataset against each other.

    If `saved_inputs_path` is not empty, the policy node saves every observation in that directory. `lerobot_python`
    overrides the rig's key of that name.
    """
    rig = station.rig_file.rig
    command_config = build_command_config(rig, get_schema_text)
    dataset_directory = Path(dataset_path).expanduser().absolute()
    observations = ObservationBuilder(station.rig_file, dataset_directory)
    checkpoint_lines = "\n".join(map(str, resolve_checkpoints(checkpoint_paths, observations)))
    command_config.require_action_columns(observations.action_names, "The policy")
    parameters = {"checkpoint": checkpoint_lines, "dataset": str(dataset_directory), "task": station.task}
    parameters["lerobot_python"] = str(find_lerobot_python(lerobot_python or rig.lerobot_python))
    if saved_inputs_path:
        parameters["save_inputs"] = str(Path(saved_inputs_path).expanduser().absolute())
    policy_node = station.build_node("policy", None, **parameters)
    return [
        *(route_through_arbiter(node, rig) for node in build_station_nodes(station)),
        build_arbiter_node(station, observations.spec.fps),
        policy_node.with_changes(is_essential=True),
    ]


def build_arbiter_node(station: Station, fps: float) -> NodeProcess:
    """Return the arbiter, for actions of a dataset with `fps` rows per second."""
    node = station.build_node("policy_arbiter", "arbiter", fps=fps)
    return node.with_changes(is_essential=True, stop_order=StopOrder.ARBITER)


def resolve_checkpoints(paths: Sequence[str | Path], observations: ObservationBuilder) -> list[Path]:
    """Return the distinct checkpoint directories of `paths`. Raises if one does not fit `observations`."""
    directories = list(dict.fromkeys(resolve_checkpoint_directory(Path(path)) for path in paths))
    if not directories:
        raise ClapboardError("No checkpoint is given.", "Give the --output_dir of lerobot-train.")
    for directory in directories:
        require_matching_features(directory, observations.spec)
        require_matching_training_dataset(directory, observations.spec, observations.image_timing.timing)
    return directories


def route_through_arbiter(node: NodeProcess, rig: Rig) -> NodeProcess:
    """Return `node`, changed so that it does not publish on a command topic.

    A leader arm is remapped to the operator topic, and the simulator's scripted operator is disabled.
    """
    if node.module == "sim":
        return node.with_changes(parameters={**node.parameters, "operator": False})
    device = rig.devices.get(str(node.parameters.get("device")))
    if isinstance(device, JointDevice) and any(source.topic == device.topic for source in rig.commands):
        return node.with_changes(remappings={device.topic: get_operator_topic(device.topic)})
    return node


def list_commanded_followers(rig: Rig) -> list[str]:
    """Return the device names of the rig's follower arms that subscribe to one of the arbiter's command topics."""
    command_topics = {source.topic for source in rig.commands}
    return [
        name
        for name, device in rig.devices.items()
        if isinstance(device, JointDevice) and device.commands in command_topics
    ]


def format_arm_command(namespace: str) -> str:
    """Return the shell command that gives the policy in `namespace` control."""
    options = ["--namespace", namespace] if namespace != "/" else []
    return shlex.join(["clapboard", "arm", ARBITER_NAME, *options])
