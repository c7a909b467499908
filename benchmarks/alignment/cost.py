"""The time that measuring latency adds to an export."""

import tempfile
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from benchmarks.harness import CLAPBOARD, measure_command, print_table
from clapboard.recording.reader import open_recording


def print_measurement_cost(recordings_directory, repeat_count=3):
    """Print the best times of exporting `recordings_directory` with latencies set in the rig, and measured."""
    rig = YAML().load(open_recording(min(recordings_directory.iterdir())).rig_text)
    for feature, source in rig["features"].items():
        if feature.startswith("observation.images."):
            source["latency_ms"] = 0
    with tempfile.TemporaryDirectory(dir=recordings_directory.parent) as directory:
        rig_path = Path(directory) / "rig.yaml"
        YAML().dump(rig, rig_path)
        options_by_label = {"Latency set in the rig": ("--rig", rig_path), "Latency measured": ()}
        times_by_label = {label: [] for label in options_by_label}
        for index, label in enumerate(list(options_by_label) * repeat_count):
            output_directory = Path(directory) / str(index)
            result = measure_command(
                *CLAPBOARD, "export", recordings_directory, "--out", output_directory, *options_by_label[label]
            )
            times_by_label[label].append((result.seconds, result.cpu_seconds))
    baseline_s = np.min(times_by_label["Latency set in the rig"], axis=0)
    rows = []
    for label, times_s in times_by_label.items():
        best_s = np.min(times_s, axis=0)
        changes = best_s / baseline_s - 1
        rows.append(
            (label, *(f"{time_s:.1f} s ({change:+.0%})" for time_s, change in zip(best_s, changes, strict=True)))
        )
    print_table(("Export", "Time", "CPU time"), rows)
