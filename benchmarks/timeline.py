"""Time alignment and `clapboard inspect` on a long recording: python -m benchmarks.timeline [--minutes 60]

The recording has three 30 Hz cameras with small images, and a state and a command of six joints at 100 Hz.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from benchmarks.harness import CLAPBOARD, measure_command, print_table
from benchmarks.reading import write_mcap
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import parse_rig
from clapboard.timeline.builder import build_timeline

RIG = "features:\n" + "".join(f"  observation.images.c{n}: {{topic: /camera_{n}/compressed}}\n" for n in range(3))
RIG += "  observation.state: {topic: /joint_states}\n  action: {topic: /joint_command}\n"
TAKE_DURATION_NS = 20 * 10**9


def measure_cpu_time(function):
    """Return the formatted CPU seconds of a second call to `function`, after the first has filled the caches."""
    function()
    start_s = time.process_time()
    function()
    return f"{time.process_time() - start_s:.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as directory:
        bag, rig_path, cache = (Path(directory, name) for name in ("bag", "rig.yaml", "cache"))
        write_mcap(bag, 60 * minutes, 100, 6, 3)
        rig_path.write_text(RIG)
        rows = []
        for cache_state in ("cold", "again"):
            result = measure_command(*CLAPBOARD, "inspect", bag, "--rig", rig_path, cache=cache)
            rows.append([f"`clapboard inspect`, {cache_state}", f"{result.seconds:.2f}", f"{result.cpu_seconds:.2f}"])
        os.environ["XDG_CACHE_HOME"] = str(cache)
        recording, rig = open_recording(bag), parse_rig(RIG, "rig")
        timeline = build_timeline(recording, rig)
        take_bounds_ns = timeline.end_ns - TAKE_DURATION_NS, timeline.end_ns
        rows.append(["Build the timeline", "", measure_cpu_time(lambda: build_timeline(recording, rig))])
        rows.append(
            [
                "Rows and gaps of 20 s",
                "",
                measure_cpu_time(
                    lambda: (timeline.build_rows(*take_bounds_ns, 30), timeline.find_gaps(*take_bounds_ns))
                ),
            ]
        )
    print_table([f"{minutes:g} minutes", "Seconds", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
