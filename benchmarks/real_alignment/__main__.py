"""How often, and how consistently, camera latency is measured on real episodes.

python -m benchmarks.real_alignment [DATASET...] [--only PART...] [--verbose]

Each DATASET is a LeRobot dataset of one rig, with observation.state and action. The default is the samples, on which
the estimator was tuned. Each episode becomes one recording, which is cached, and is measured with default settings.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.alignment.cost import print_measurement_cost
from benchmarks.harness import SAMPLES, print_table, skip_benchmark
from benchmarks.real_alignment.recordings import INJECTED_SHIFT_MS, ensure_recordings
from benchmarks.real_alignment.trials import measure_mismatches, measure_pooled, measure_recording
from clapboard.dataset.lerobot.layout import get_camera_name

MAX_HALF_DIFFERENCE_MS = 10
# Two latencies agree within their uncertainty if they differ by at most this many combined standard errors.
AGREEMENT_SIGMAS = 2
# Each video is paired with the joints of at most this many following episodes.
MAX_MISMATCH_COUNT = 5


def is_measured(latency):
    """Return whether `latency` comes from a measurement."""
    return latency.source != "none"


def format_latency(latency):
    """Return `latency` with its standard error, in milliseconds."""
    return f"{latency.latency_ms:.1f} ± {latency.uncertainty_ms:.1f}" if is_measured(latency) else "none"


def format_fraction(flags):
    """Return the number and percentage of `flags` that are true."""
    return f"{sum(flags)} of {len(flags)} ({np.mean(flags):.1%})" if flags else "none"


def group_by_camera(dataset_name, results):
    """Return the latencies of `results`, which are dictionaries by feature, as lists by the camera's label."""
    features = results[0] if results else ()
    return {f"{dataset_name} {get_camera_name(key)}": [result[key] for result in results] for key in features}


def measure_each_episode(datasets, variant):
    """Return, by camera label, the latency from each recording of `variant`, a field of `EpisodeRecordings`."""
    cameras = {}
    for name, episodes in datasets.items():
        cameras |= group_by_camera(name, [measure_recording(getattr(episode, variant)) for episode in episodes])
    return cameras


def print_single_table(datasets, is_verbose):
    """Print how many single episodes give a latency, and whether their standard errors cover their scatter."""
    cameras, rows = measure_each_episode(datasets, "original"), []
    for label, latencies in cameras.items():
        measured = list(filter(is_measured, latencies))
        values_ms = [latency.latency_ms for latency in measured]
        errors_ms = [latency.uncertainty_ms for latency in measured]
        cells = ("", "", "")
        if len(measured) > 1:
            statistics_ms = (np.median(values_ms), np.std(values_ms, ddof=1), np.sqrt(np.mean(np.square(errors_ms))))
            cells = tuple(f"{value_ms:.1f}" for value_ms in statistics_ms)
        rows.append((label, f"{len(measured)} of {len(latencies)}", *cells))
        if is_verbose:
            print(*(f"{label} {index}: {latency.note}" for index, latency in enumerate(latencies)), sep="\n")
    print_table(("Camera", "With a latency", "Median, ms", "Standard deviation", "Stated error, RMS"), rows)
    all_latencies = [latency for latencies in cameras.values() for latency in latencies]
    print(f"Single episodes with a latency: {format_fraction(list(map(is_measured, all_latencies)))}.")
    for note, count in Counter(latency.note for latency in all_latencies if not is_measured(latency)).most_common():
        print(f"  {count}: {note}")
    print()


def print_pooled_table(datasets, is_verbose):
    """Print each camera's latency from all episodes, and from the first and the second half of them."""
    rows, are_measured, are_close, are_covered = [], [], [], []
    for name, episodes in datasets.items():
        paths = [episode.original for episode in episodes]
        combined, applied = measure_pooled(paths)
        middle = len(paths) // 2
        halves = [measure_pooled(half)[0] for half in (paths[:middle], paths[middle:])] if middle else []
        applied_by_camera = group_by_camera(name, applied)
        for label, (latency, *half_latencies) in group_by_camera(name, [combined, *halves]).items():
            are_measured.append(is_measured(latency))
            applied_ms = [entry.latency_ms for entry in applied_by_camera[label] if is_measured(entry)]
            applied_cell = f"{len(applied_ms)} of {len(paths)}"
            if applied_ms:
                applied_cell += f", {min(applied_ms):.0f} to {max(applied_ms):.0f}"
            difference_ms, error_ms = np.inf, 1
            if half_latencies and all(map(is_measured, half_latencies)):
                first, second = half_latencies
                difference_ms = abs(first.latency_ms - second.latency_ms)
                error_ms = np.hypot(first.uncertainty_ms, second.uncertainty_ms)
            if half_latencies:
                are_close.append(difference_ms <= MAX_HALF_DIFFERENCE_MS)
                are_covered.append(difference_ms <= AGREEMENT_SIGMAS * error_ms)
            half_cells = list(map(format_latency, half_latencies)) or ["", ""]
            difference_cell = f"{difference_ms:.1f} ({difference_ms / error_ms:.1f})" if difference_ms < np.inf else ""
            rows.append((label, format_latency(latency), applied_cell, *half_cells, difference_cell))
            if is_verbose:
                print(f"{label}: {latency.note}")
    headings = ("Camera", "Pooled, ms", "Applied by export", "First half", "Second half")
    print_table((*headings, "Difference (in standard errors)"), rows)
    print(f"Cameras with a pooled latency: {format_fraction(are_measured)}.")
    print(f"Halves within {MAX_HALF_DIFFERENCE_MS} ms: {format_fraction(are_close)}.")
    print(f"Halves within {AGREEMENT_SIGMAS} standard errors: {format_fraction(are_covered)}.\n")


def print_shift_recovery(datasets, is_verbose):
    """Print how far each single episode's latency is from rising by INJECTED_SHIFT_MS in its shifted recording."""
    originals, shifted = (measure_each_episode(datasets, variant) for variant in ("original", "shifted"))
    errors_ms, lost_count = [], 0
    for label, latencies in originals.items():
        for index, (before, after) in enumerate(zip(latencies, shifted[label], strict=True)):
            if is_measured(before) and is_measured(after):
                errors_ms.append(abs(after.latency_ms - before.latency_ms - INJECTED_SHIFT_MS))
            lost_count += is_measured(before) and not is_measured(after)
            if is_verbose:
                print(f"{label} {index}: {format_latency(before)} -> {format_latency(after)}")
    if errors_ms:
        median_ms, p95_ms, max_ms = np.percentile(errors_ms, [50, 95, 100])
        print(
            f"Error in recovering a shift of {INJECTED_SHIFT_MS} ms, over {len(errors_ms)} measurements: median "
            f"{median_ms:.1f} ms, 95th percentile {p95_ms:.1f} ms, maximum {max_ms:.1f} ms."
        )
    print(f"Measurements that give a latency only without the shift: {lost_count}.\n")


def print_mismatch_table(datasets, is_verbose):
    """Print how often video gives a latency with the joints of another episode of the same dataset."""
    rows, all_flags = [], []
    for name, episodes in datasets.items():
        paths, results = [episode.original for episode in episodes], []
        for index, path in enumerate(paths):
            results += measure_mismatches(path, (paths[index + 1 :] + paths[:index])[:MAX_MISMATCH_COUNT])
        for label, latencies in group_by_camera(name, results).items():
            flags = list(map(is_measured, latencies))
            all_flags += flags
            rows.append((label, format_fraction(flags)))
            if is_verbose:
                for latency in filter(is_measured, latencies):
                    print(f"{label}: {latency.note}")
    rows.append(("All", format_fraction(all_flags)))
    print_table(("Camera", "Latency from another episode's joints"), rows)


def print_costs(datasets, is_verbose):
    """Print what measuring adds to the export of each dataset."""
    for name, episodes in datasets.items():
        print(f"{name}:\n")
        print_measurement_cost(episodes[0].original.parent, repeat_count=1)


PARTS = {
    "single": print_single_table,
    "pooled": print_pooled_table,
    "shift": print_shift_recovery,
    "mismatch": print_mismatch_table,
    "cost": print_costs,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="*", type=Path, metavar="DATASET")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--verbose", action="store_true", help="also print every measurement")
    options = parser.parse_args()
    directories = options.datasets or sorted(SAMPLES.glob("real/*/"))
    if not directories:
        skip_benchmark("the samples are absent; name LeRobot datasets, or point CLAPBOARD_SAMPLES at the samples.")
    datasets = {directory.resolve().name: ensure_recordings(directory) for directory in directories}
    if len(datasets) < len(directories):
        parser.error("each DATASET needs a different directory name")
    with tempfile.TemporaryDirectory() as cache_directory, patch.dict(os.environ, XDG_CACHE_HOME=cache_directory):
        for part in options.only:
            PARTS[part](datasets, options.verbose)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
