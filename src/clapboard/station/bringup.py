"""The nodes of a recording station. `clapboard record` and the launch file start the same ones."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from clapboard.errors import ClapboardError
from clapboard.interpreter.discovery import find_lerobot_python
from clapboard.messages.protocol.marks import Mark, encode_mark_within_limit
from clapboard.recording.async_writer import require_free_space
from clapboard.recording.writer import generate_recording_path
from clapboard.rig.loader import RigFile, load_rig
from clapboard.rig.model import Rig
from clapboard.sim.topics import NAMESPACE as SIM_NAMESPACE
from clapboard.station.node_process import NodeProcess, ParameterValue, StopOrder, normalize_namespace

# Long enough to write a full buffer to a slow disk.
RECORDER_STOP_TIMEOUT_S = 120.0
# The last export may have many takes to encode. A second Ctrl-C ends the wait.
EXPORT_STOP_TIMEOUT_S = 3600.0


@dataclass(frozen=True)
class Station:
    """The validated options of one recording session."""

    rig_file: RigFile
    # Does not exist yet: the recorder creates it.
    recording_directory: Path
    namespace: str = "/"
    task: str = ""
    # Any of operator, robot_id and note.
    meta: Mapping[str, str] = field(default_factory=dict)
    # The dataset to update between takes.
    export_directory: Path | None = None

    def build_node(self, module: str, name: str | None = None, **parameters: ParameterValue) -> NodeProcess:
        """Return the node `clapboard.nodes.<module>` in this namespace, with `parameters` and the rig's path."""
        return NodeProcess(module, name or module, {"rig": str(self.rig_file.path), **parameters}, self.namespace)


def resolve_station_namespace(rig: Rig, namespace: str) -> str:
    """Return `namespace` normalized. If it is empty, a simulated rig gets /sim, apart from any real station's marks."""
    is_simulated = any(device.type == "sim" for device in rig.devices.values())
    return normalize_namespace(namespace or (SIM_NAMESPACE if is_simulated else ""))


def require_writable_directory(directory: Path) -> None:
    """Raise unless `directory`, or its nearest existing ancestor, is a directory that this user can write to."""
    existing_path = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    if not existing_path.is_dir() or not os.access(existing_path, os.W_OK | os.X_OK):
        raise ClapboardError(
            f"Cannot record into {directory}: {existing_path} is not a writable directory.", "Choose another --out."
        )


def plan_station(
    rig: str, output_directory: str | Path, task: str = "", namespace: str = "", export: str | Path = "", **meta: str
) -> Station:
    """Validate a session's options before any device is opened. Creates nothing. An empty string means not set.

    `rig` is a path or a shipped rig's name, `export` a dataset to update between takes, and `meta` the operator,
    robot_id and note.
    """
    rig_file = load_rig(rig)
    recording_directory = generate_recording_path(Path(output_directory))
    require_writable_directory(recording_directory.parent)
    require_free_space(recording_directory, rig_file.rig.recorder)
    meta = {key: value for key, value in meta.items() if value}
    # Raises if the task and the metadata would not fit into a mark.
    encode_mark_within_limit(Mark("start", None, task, meta=meta))
    export_directory = Path(export).expanduser().absolute() if export else None
    if export_directory:
        from clapboard.export.incremental import require_appendable_dataset

        require_appendable_dataset(export_directory, recording_directory, rig_file.rig)
    namespace = resolve_station_namespace(rig_file.rig, namespace)
    return Station(rig_file, recording_directory, namespace, task, meta, export_directory)


def build_recorder_node(station: Station) -> NodeProcess:
    """Return the recorder, without which the session fails."""
    parameters = {"folder": str(station.recording_directory), "task": station.task, **station.meta}
    return station.build_node("recorder", None, **parameters).with_changes(
        is_essential=True, stop_order=StopOrder.RECORDER, stop_timeout_s=RECORDER_STOP_TIMEOUT_S
    )


def build_device_nodes(station: Station) -> list[NodeProcess]:
    """Return one node per device of the rig. A simulator ends the session when it has performed its takes."""
    nodes = []
    for device_name, device in station.rig_file.rig.devices.items():
        if device.type == "lerobot":
            # Raises before any node starts, if there is no interpreter for it.
            find_lerobot_python(station.rig_file.rig.lerobot_python)
        node_name = device_name if device_name == device.type else f"{device.type}_{device_name}"
        node = station.build_node(device.type, node_name, device=device_name)
        nodes.append(node.with_changes(ends_session=device.type == "sim"))
    return nodes


def build_export_nodes(station: Station) -> list[NodeProcess]:
    """Return the node that exports between takes, or no node if the station has no `export_directory`."""
    if station.export_directory is None:
        return []
    node = station.build_node("follow", folder=str(station.recording_directory), out=str(station.export_directory))
    deliverable = f"the dataset {station.export_directory}"
    return [
        node.with_changes(deliverable=deliverable, stop_order=StopOrder.EXPORT, stop_timeout_s=EXPORT_STOP_TIMEOUT_S)
    ]


def build_station_nodes(station: Station) -> list[NodeProcess]:
    """Return every node of a recording session, in the order in which to start them."""
    console_node = station.build_node("console", folder=str(station.recording_directory))
    return [
        build_recorder_node(station),
        station.build_node("synchronizer", wait_for_recorder=True),
        console_node.with_changes(uses_terminal=True, ends_session=True),
        *build_device_nodes(station),
        *build_export_nodes(station),
    ]
