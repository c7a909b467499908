"""How many injected faults `clapboard check` detects and how fast it is, compared with lerobot-doctor and robovet.

python -m benchmarks.checks [--seeds N ...] [--simulated] [--episodes N] [--only faults|time]

The other tools run offline, from PATH or from the directory in CLAPBOARD_PEERS. Install them with
`pip install lerobot-doctor 'robovet[video]'`.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import CLAPBOARD, measure_command, prepare_workload, print_table, require_samples
from clapboard.common.process_pool import map_jobs
from clapboard.quality.checks.runner import check_dataset
from tests.support.quality.demonstrations import (
    build_sample_demonstrations,
    simulate_demonstrations,
    write_demonstrations,
)
from tests.support.quality.faults import FAULTS, is_fault_detected, write_faulty_dataset

PEER_NAMES = ("lerobot-doctor", "robovet")
OFFLINE_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# A command prefix that accepts exit status 1, which every tool returns when it finds an error.
ALLOW_STATUS_1 = ("sh", "-c", '"$@"; [ $? -le 1 ]', "sh")
# Any number in a message except an episode index.
MEASUREMENT_PATTERN = r"(?<!pisode )(?<![\d\[])-?\d[\d.]*"
VERSIONS = ("v3.0", "v2.1")
REPEAT_COUNT = 3


class Peer(NamedTuple):
    """Another dataset checker that is installed."""

    name: str
    executable: str

    def build_command(self, dataset_directory, output_path):
        """Return the command that checks a dataset. robovet writes JSON to `output_path`, and the other prints it."""
        if self.name == "lerobot-doctor":
            return [self.executable, "check", dataset_directory, "--json"]
        return [self.executable, "doctor", dataset_directory, "--json", output_path]


def find_peers():
    peers = []
    for name in PEER_NAMES:
        if executable := shutil.which(name, path=os.environ.get("CLAPBOARD_PEERS")):
            peers.append(Peer(name, executable))
        else:
            print(f"Skipped {name}: it is not installed.\n")
    return peers


def collect_peer_messages(job):
    """Return the warnings and failures of a (peer, dataset directory) job, which are none if the peer crashes.

    Numbers are masked, because any change of the data would alter them.
    """
    peer, directory = job
    output_path = directory.with_name(f"{directory.name}.json")
    command = peer.build_command(directory, output_path)
    process = subprocess.run(command, capture_output=True, env=os.environ | OFFLINE_ENVIRONMENT)
    try:
        if peer.name == "robovet":
            results = json.loads(output_path.read_bytes())["results"]
            messages = [(result["severity"], f"{result['check_id']} {result['episodes']}") for result in results]
        else:
            checks = json.loads(process.stdout)["checks"]
            messages = [(entry["severity"], entry["message"]) for check in checks for entry in check["messages"]]
    except (OSError, ValueError):
        return set()
    return {
        re.sub(MEASUREMENT_PATTERN, "#", text) for severity, text in messages if severity.upper() in ("WARN", "FAIL")
    }


def collect_findings(directory):
    return check_dataset(directory, workers=1).findings


def compare_detection(seeds, use_simulation, peers):
    """Print how often each tool detects each fault.

    A peer detects a fault if it has any message that it did not have for the clean dataset, whatever that says.
    """
    # By (fault name, tool name).
    detection_counts = Counter()
    false_error_count = false_warning_count = 0
    for seed in seeds:
        clean = (
            simulate_demonstrations(seed) if use_simulation else build_sample_demonstrations(require_samples(), seed)
        )
        with tempfile.TemporaryDirectory() as scratch_directory:
            # The clean datasets are keyed by version, and the others by fault name.
            directories = {name: Path(scratch_directory) / name for name in (*VERSIONS, *FAULTS)}
            for version in VERSIONS:
                write_demonstrations(directories[version], clean, version)
            faulty_episodes = {name: write_faulty_dataset(name, directories[name], clean, seed) for name in FAULTS}

            findings = dict(zip(directories, map_jobs(collect_findings, directories.values()), strict=True))
            false_error_count += sum(finding.severity == "error" for finding in findings["v3.0"] + findings["v2.1"])
            false_warning_count += sum(finding.severity == "warning" for finding in findings["v3.0"])
            for name in FAULTS:
                detection_counts[name, "clapboard"] += is_fault_detected(name, faulty_episodes[name], findings[name])
            for peer in peers:
                jobs = [(peer, directory) for directory in directories.values()]
                messages = dict(zip(directories, map_jobs(collect_peer_messages, jobs), strict=True))
                for name, fault in FAULTS.items():
                    detection_counts[name, peer.name] += bool(messages[name] - messages[fault.version])

    tools = ["clapboard", *(peer.name for peer in peers)]
    rows = [[name.replace("_", " "), *(detection_counts[name, tool] for tool in tools)] for name in FAULTS]
    totals = [sum(detection_counts[name, tool] for name in FAULTS) for tool in tools]
    print_table([f"Fault, of {len(seeds)}", *tools], [*rows, [f"All {len(FAULTS) * len(seeds)}", *totals]])
    print(f"On the clean datasets, clapboard had {false_error_count} errors and {false_warning_count} warnings.\n")


def write_large_dataset(directory, episode_count):
    """Write ten-second episodes of the sample video, each with differently scaled motion, to `directory`/dataset."""
    demonstrations = [
        clean.select_rows(np.r_[: len(clean), len(clean) - 1 : -1 : -1])
        for clean in build_sample_demonstrations(require_samples(), 0)
    ]
    gains = np.random.default_rng(0).uniform(0.8, 1.2, (episode_count, len(demonstrations[0].joint_names)))
    episodes = []
    for index, gain in enumerate(gains):
        source = demonstrations[index % len(demonstrations)]
        episodes.append(replace(source, state=source.state * gain, action=source.action * gain))
    write_demonstrations(directory / "dataset", episodes)


def compare_speed(episode_count, peers):
    """Print the time and memory of each tool on a dataset of `episode_count` episodes."""
    workload = prepare_workload(f"checks-{episode_count}", lambda path: write_large_dataset(path, episode_count))
    directory = workload / "dataset"
    clapboard_command = [*CLAPBOARD, "check", directory, "--json"]
    with tempfile.TemporaryDirectory() as scratch_directory:
        commands = {peer.name: peer.build_command(directory, Path(scratch_directory) / "output.json") for peer in peers}
        commands["clapboard --pictures none (comparable to the others)"] = [*clapboard_command, "--pictures", "none"]
        results = {}
        for name, command in commands.items():
            runs = [measure_command(*ALLOW_STATUS_1, *command, **OFFLINE_ENVIRONMENT) for _ in range(REPEAT_COUNT)]
            results[name] = min(runs, key=lambda run: run.seconds)
        results["clapboard (also decodes frames)"] = measure_command(*ALLOW_STATUS_1, *clapboard_command)
    print_table(
        [f"{episode_count} episodes of 10 s, three 320x240 cameras", "Seconds", "CPU seconds", "Peak MB"],
        [[name, f"{run.seconds:.2f}", f"{run.cpu_seconds:.2f}", f"{run.peak_mb:.0f}"] for name, run in results.items()],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="Each gives other data and fault magnitudes.")
    parser.add_argument("--simulated", action="store_true", help="Inject the faults into simulated episodes.")
    parser.add_argument("--episodes", type=int, default=50, help="The size of the dataset that is timed.")
    parser.add_argument("--only", choices=["faults", "time"])
    options, peers = parser.parse_args(), find_peers()
    if options.only != "time":
        compare_detection(options.seeds, options.simulated, peers)
    if options.only != "faults":
        compare_speed(options.episodes, peers)


if __name__ == "__main__":
    # Worker processes import the job functions by module name, which must not be __main__.
    from benchmarks import checks

    sys.exit(checks.main())
