"""The runner of benchmarks that export the same data from several kinds of recording, and compare the times."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import CLAPBOARD, measure_command, prepare_workload, print_table
from clapboard import open_dataset


def parse_arguments(description):
    """Return the command line's `seconds`, `cameras` and `runs`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--cameras", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3)
    return parser.parse_args()


def prepare_recordings(name, arguments, write_recordings):
    """Return the cached directory that `write_recordings(directory, duration_s, camera_count)` creates."""
    return prepare_workload(
        f"{name}-{arguments.seconds}s-{arguments.cameras}",
        lambda directory: write_recordings(directory, arguments.seconds, arguments.cameras),
    )


def measure_export(export_arguments):
    """Run `clapboard export` with empty caches. Return its (wall time, CPU time) in seconds, and its states."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory) / "dataset"
        result = measure_command(
            *CLAPBOARD, "export", *export_arguments, "--task", "benchmark", "--out", output_directory
        )
        return (result.seconds, result.cpu_seconds), open_dataset(output_directory).values(0)["observation.state"]


def compare_exports(variants, arguments, *, signals, label_heading, baseline_name, state_tolerance=0.0):
    """Print the best times of `variants`, which maps a label to export arguments, and their ratios to the first.

    Raises AssertionError if a variant's states differ from the first's by more than `state_tolerance`. `signals`
    describes the numeric topics in the table's caption.
    """
    runs = [[measure_export(variant) for variant in variants.values()] for _ in range(arguments.runs)]
    baseline_states, *other_states = (states for _, states in runs[0])
    for states in other_states:
        np.testing.assert_allclose(states, baseline_states, rtol=0, atol=state_tolerance)
    best_times_s = np.min([[times_s for times_s, _ in run] for run in runs], axis=0)
    print(f"{arguments.seconds} s of {arguments.cameras} 640x480 camera(s) and {signals}, best of {arguments.runs}:\n")
    rows = [
        (label, *(f"{value:.2f} s" for value in times_s), *(f"{ratio:.2f}" for ratio in times_s / best_times_s[0]))
        for label, times_s in zip(variants, best_times_s, strict=True)
    ]
    ratio_headings = (f"Time over {baseline_name}", f"CPU time over {baseline_name}")
    print_table((label_heading, "Time", "CPU time", *ratio_headings), rows)
