"""Runs the trials of one condition on a ROS domain of their own."""

import os
import shlex
import shutil
import sys
from functools import partial

from benchmarks.harness import REPOSITORY
from benchmarks.rollout.metrics import measure_trials
from benchmarks.rollout.preparation import CALIBRATION_FILE, IMAGE_SIZE
from clapboard.common.files.user_files import dump_yaml, parse_yaml
from clapboard.rig.loader import load_rig
from clapboard.rollout.bringup import build_rollout_nodes
from clapboard.station.bringup import plan_station
from clapboard.station.dds import build_loopback_environment, reserve_private_domain
from clapboard.station.node_process import NodeProcess
from clapboard.station.supervisor import supervise_nodes

TRIAL_S = 6.0
# The arm returns home in this time.
REST_S = 0.4
# After the rest, the next scene is visible for this long before the policy is armed. It exceeds every camera latency.
SCENE_PREVIEW_S = 0.35
# The first trial may overlap the start of other nodes, so it is not measured.
WARMUP_TRIAL_COUNT = 1
STARTUP_TIMEOUT_S = 180
TRIAL_TIMEOUT_S = 10
INFERENCE_LOG_FILE = "inference_ms.txt"


class BenchmarkNode(NodeProcess):
    """A node whose `module` is in this package."""

    @property
    def command(self):
        python, module_flag, _, *arguments = super().command
        return [python, module_flag, f"{__package__}.{self.module}", *arguments]


def write_padded_python(directory, inference_ms):
    """Write an executable that runs this Python with inference padded to `inference_ms`, and return its path."""
    path = directory / "python"
    python = ["env", f"PYTHONPATH={REPOSITORY}", sys.executable, "-m", f"{__package__}.padded_inference"]
    command = shlex.join(map(str, [*python, inference_ms, directory / INFERENCE_LOG_FILE]))
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)
    return path


def write_rig(condition, workload_directory, directory, take_count, seed):
    """Write the shipped rig `sim` with the camera and the interpreter of `condition`, and return its path."""
    rig = parse_yaml(load_rig("sim").text, "sim").data
    width, height = IMAGE_SIZE
    rig["devices"]["sim"] |= {"takes": take_count, "seed": seed, "trial_s": TRIAL_S, "rest_s": REST_S}
    rig["devices"]["sim"] |= {"width": width, "height": height, "camera_latency_ms": condition.latency_ms}
    rig["lerobot_python"] = str(write_padded_python(directory, condition.inference_ms))
    if condition.runtime == "recalibrated":
        rig["calibration"] = str(workload_directory / CALIBRATION_FILE)
    path = directory / "rig.yaml"
    path.write_text(dump_yaml(rig))
    return path


def build_trial_nodes(condition, policy_directory, station):
    """Return the evaluator and the nodes of `clapboard rollout`, of which a baseline replaces policy and arbiter.

    The console and its synchronizer only monitor the station, and are omitted to leave CPU for parallel conditions.
    """
    paths = {name: str(policy_directory / name) for name in ("checkpoint", "dataset")}
    create_node = partial(BenchmarkNode, namespace=station.namespace, is_essential=True)
    nodes = [create_node("evaluator", "evaluator", {"pause_s": REST_S + SCENE_PREVIEW_S})]
    excluded_modules = {"console", "synchronizer"}
    if condition.runtime in ("stock", "blocking"):
        excluded_modules |= {"policy", "policy_arbiter"}
        parameters = {"rig": str(station.rig_file.path), "loop": condition.runtime, **paths}
        nodes.append(create_node("baseline", "baseline", parameters))
    rollout_nodes = build_rollout_nodes(station, [paths["checkpoint"]], paths["dataset"])
    return nodes + [node for node in rollout_nodes if node.module not in excluded_modules]


def run_condition(condition, workload_directory, directory, trial_count, seed):
    """Run `trial_count` trials, replacing `directory` with their files. Returns their measurements as JSON values."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    take_count = WARMUP_TRIAL_COUNT + trial_count
    station = plan_station(str(write_rig(condition, workload_directory, directory, take_count, seed)), directory)
    nodes = build_trial_nodes(condition, workload_directory / condition.timing, station)
    with reserve_private_domain() as domain:
        environment = build_loopback_environment(os.environ, domain)
        environment |= {"ROS_LOG_DIR": str(directory / "logs"), "OMP_NUM_THREADS": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
        timeout_s = STARTUP_TIMEOUT_S + TRIAL_TIMEOUT_S * take_count
        if not supervise_nodes(nodes, partial(print, file=sys.stderr), environment, timeout_s, quiet=True):
            raise KeyboardInterrupt
    trials = measure_trials(station.recording_directory)
    if len(trials) != take_count:
        raise RuntimeError(f"{condition.name} recorded {len(trials)} trials instead of {take_count}.")
    return {
        "trials": [trial._asdict() for trial in trials[WARMUP_TRIAL_COUNT:]],
        "inference_ms": list(map(float, (directory / INFERENCE_LOG_FILE).read_text().split())),
    }
