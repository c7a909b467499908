"""How the run time of whole commands grows with their input.

python -m benchmarks.scale [PART...]

The default parts are relabel, pedal, inspect, latency and help. The large inputs run only if named, or with `large`.
Cold means with an empty cache. Workloads are built once and stored in the user's cache directory: about 4 GB for the
default parts, and 5 GB for the large ones.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import footage
from benchmarks.harness import CLAPBOARD, measure_command, print_table
from benchmarks.scale.incremental_export import measure_incremental_export
from benchmarks.scale.large_inputs import LARGE_PARTS, build_small_camera_rig, prepare_one_hour_recording
from benchmarks.scale.result import ResultRow
from clapboard.common.files.operations import get_cache_directory, remove_path
from clapboard.dataset.sidecar.model import SIDECAR_FILE
from clapboard.episodes.corrections.file import Correction, Corrections
from clapboard.episodes.corrections.store import save_corrections
from clapboard.recording.reader import open_recording

EPISODE_COUNT = 50
EPISODE_DURATION_S = 10
NEW_TASK = "move the queen"


def measure_export(recordings, work_directory, *options):
    """Measure an export whose dataset and cache are in `work_directory`."""
    arguments = ("export", *recordings, "--out", work_directory / "dataset", *options)
    return measure_command(*CLAPBOARD, *arguments, cache=work_directory / "cache")


def measure_cold_export(recordings, work_directory, *options):
    for name in ("dataset", "cache"):
        remove_path(work_directory / name)
    return measure_export(recordings, work_directory, *options)


def link_recording(source, directory):
    """Hard-link the recording `source` into `directory`, so that a correction does not modify the cached workload."""
    destination = directory / source.name
    destination.mkdir()
    for path in source.iterdir():
        (destination / path.name).hardlink_to(path)
    return destination


def measure_relabeling(work_directory):
    """Compare cold exports of two sizes, and an export after one task has been changed."""
    workload = footage.ensure_recordings(EPISODE_COUNT, EPISODE_DURATION_S)
    recordings = [link_recording(source, work_directory) for source in sorted(workload.iterdir())]
    small = measure_cold_export(recordings[: EPISODE_COUNT // 10], work_directory)
    cold = measure_cold_export(recordings, work_directory)

    relabeled_recording = open_recording(recordings[EPISODE_COUNT // 2])
    (start_ns, _), (stop_ns, _) = relabeled_recording.read_marks()
    save_corrections(relabeled_recording, Corrections(takes=(Correction(was_ns=(start_ns, stop_ns), task=NEW_TASK),)))
    warm = measure_export(recordings, work_directory)
    assert NEW_TASK in (work_directory / "dataset" / SIDECAR_FILE).read_text()
    yield ResultRow(
        f"Export after relabeling one of {EPISODE_COUNT} episodes of {EPISODE_DURATION_S} s",
        f"{cold.seconds / warm.seconds:.0f}× faster: {warm.seconds:.2f} s against {cold.seconds:.1f} s",
        "≥ 30×",
    )
    yield ResultRow(
        "Ten times the episodes: time",
        f"{cold.seconds / small.seconds:.1f}×: {cold.seconds:.1f} s against {small.seconds:.1f} s",
        "≤ 11×",
    )
    yield ResultRow(
        "Ten times the episodes: memory",
        f"{cold.peak_mb / small.peak_mb:.2f}×: {cold.peak_mb:.0f} MB against {small.peak_mb:.0f} MB",
        "≤ 1.5×",
    )


def measure_inspect(work_directory):
    recording, rig_path = prepare_one_hour_recording(), work_directory / "rig.yaml"
    rig_path.write_text(build_small_camera_rig(3))
    for cache_state, target in (("cold", "≤ 10 s"), ("cached", "≤ 1 s")):
        run = measure_command(*CLAPBOARD, "inspect", recording, "--rig", rig_path, cache=work_directory / "cache")
        yield ResultRow(f"`inspect` of one hour of small images, {cache_state}", f"{run.seconds:.2f} s", target)


def measure_latency_overhead(work_directory):
    """Compare an export that measures camera latency with one whose rig sets it."""
    recordings, rig_path = [footage.ensure_recordings(4, 20)], work_directory / "rig.yaml"
    rig_path.write_text(footage.RIG.replace("/compressed}", "/compressed, latency_ms: 0}"))
    measuring_times_s, configured_times_s = [], []
    for _ in range(2):
        measuring_times_s.append(measure_cold_export(recordings, work_directory).seconds)
        configured_times_s.append(measure_cold_export(recordings, work_directory, "--rig", rig_path).seconds)
    measuring_s, configured_s = min(measuring_times_s), min(configured_times_s)
    yield ResultRow(
        "Measuring latency in the export benchmark, best of two",
        f"{measuring_s / configured_s - 1:+.0%}: {measuring_s:.1f} s against {configured_s:.1f} s",
        "≤ +10%",
    )


def measure_help(work_directory):
    seconds = min(measure_command(*CLAPBOARD, "--help").seconds for _ in range(5))
    yield ResultRow("`clapboard --help`, best of five", f"{seconds:.2f} s", "≤ 0.3 s")


# Each function takes an empty working directory and yields ResultRows.
DEFAULT_PARTS = {
    "relabel": measure_relabeling,
    "pedal": measure_incremental_export,
    "inspect": measure_inspect,
    "latency": measure_latency_overhead,
    "help": measure_help,
}


def main():
    parts = DEFAULT_PARTS | LARGE_PARTS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}, large")
    arguments = parser.parse_args().parts or DEFAULT_PARTS
    names = [name for argument in arguments for name in (LARGE_PARTS if argument == "large" else [argument])]
    if unknown_names := set(names) - set(parts):
        parser.error(f"there is no part {', '.join(sorted(unknown_names))}; choose from {', '.join(parts)}, large")
    cache_directory = get_cache_directory("benchmarks")
    cache_directory.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory(dir=cache_directory) as work_directory:
            rows += parts[name](Path(work_directory))
    print_table(("Workload", "Measured", "Target"), rows)


if __name__ == "__main__":
    main()
