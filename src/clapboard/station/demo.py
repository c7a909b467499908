"""Makes the recording of `clapboard demo`: the simulated rig over real DDS, on a private loopback domain."""

import os
from collections.abc import Callable
from pathlib import Path

from clapboard.dataset.sidecar.manifest import find_edits
from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.errors import ClapboardError
from clapboard.station.bringup import build_recorder_node, plan_station
from clapboard.station.dds import build_loopback_environment, reserve_private_domain
from clapboard.station.supervisor import supervise_nodes

# The scripted operator completes three of these takes, discards one and fails one.
TAKE_COUNT = 5
RECORDING_TIMEOUT_S = 300
# The note of every take, which identifies a dataset that the demo may replace.
DEMO_NOTE = "clapboard demo"
# Identifies a directory that the demo created.
MARKER_FILE = ".clapboard-demo"


def prepare_demo_directory(output_directory: Path) -> Path:
    """Create `output_directory` and return its dataset's path. Raises if the demo would overwrite other data."""
    dataset_directory = output_directory / "dataset"
    is_unmarked = output_directory.exists() and not (output_directory / MARKER_FILE).exists()
    if is_unmarked and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise ClapboardError(
            f"{output_directory} contains something other than a previous demo.", "Choose another --out."
        )
    if dataset_directory.exists() and not _is_unmodified_demo_dataset(dataset_directory):
        raise ClapboardError(
            f"{dataset_directory} has changed since the demo wrote it.", "Move it, or choose another --out."
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / MARKER_FILE).touch()
    return dataset_directory


def record_demo(output_directory: Path, notify: Callable[[str], None]) -> Path:
    """Record the simulated takes and return the recording's path. Ctrl-C closes it and raises KeyboardInterrupt."""
    station = plan_station("sim", output_directory / "recordings", note=DEMO_NOTE)
    sim_node = station.build_node("sim", device="sim", takes=TAKE_COUNT)
    nodes = [build_recorder_node(station), sim_node.with_changes(is_essential=True, ends_session=True)]
    with reserve_private_domain() as domain:
        notify(
            f"Recording {TAKE_COUNT} takes of a simulated arm on ROS domain {domain}, on this computer only "
            "(about 25 s)."
        )
        environment = build_loopback_environment(os.environ, domain)
        if not supervise_nodes(nodes, notify, environment, RECORDING_TIMEOUT_S, quiet=True):
            raise KeyboardInterrupt
    return station.recording_directory


def _is_unmodified_demo_dataset(dataset_directory: Path) -> bool:
    sidecar = read_sidecar(dataset_directory)
    if not sidecar or any(episode.meta.get("note") != DEMO_NOTE for episode in sidecar.episodes):
        return False
    return not find_edits(dataset_directory)
