"""The recorder under load, over real DDS: lost messages, CPU, memory, a stalled disk, and SIGKILL.

python -m benchmarks.recording [--full] [--only CASE...] [--size N] [--jobs N]

It uses Cyclone DDS if RMW_IMPLEMENTATION names it, and otherwise Fast DDS.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import print_table, skip_benchmark
from clapboard.recording.reader import open_recording
from tests.support.command import run_clapboard
from tests.support.emulators.cameras import write_mjpeg
from tests.support.recorder_load import programs
from tests.support.recorder_load.harness import (
    count_missing_messages,
    count_stop_marks,
    start_load,
    start_program,
    stop_load,
    write_load_rig,
)
from tests.support.ros import kill_process, open_private_ros, wait_until

WARM_UP_S = 2.0
# A take that was stopped at least this long before the recorder is killed must be exported.
MAX_TAIL_LOSS_S = 0.5


class ResourceUsage(NamedTuple):
    """The usage of one group of processes."""

    # Of one core.
    cpu_percent: float
    # Resident memory without shared memory, sampled once a second.
    memory_samples_mb: list[float]


class KillResult(NamedTuple):
    """What is missing from a recording whose recorder was killed."""

    # The longest time, over all topics, between the last recorded message and the kill.
    tail_loss_s: float
    # Messages that are missing before the last recorded one.
    missing_count: int
    expected_take_count: int
    exported_take_count: int


class Case(NamedTuple):
    """`measure(ros, directory, size)` yields table rows. A size is in seconds, or in trials for the kill case."""

    measure: Callable
    default_size: int
    full_size: int


def read_cpu_time_s(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def read_private_memory_mb(processes):
    return sum(info.rss - info.shared for info in (process.memory_info() for process in processes)) / 1e6


def measure_usage(process_groups, duration_s):
    """Return the ResourceUsage of each list of psutil processes over `duration_s`, after WARM_UP_S."""
    time.sleep(WARM_UP_S)
    initial_cpu_s, start_s = [read_cpu_time_s(group) for group in process_groups], time.monotonic()
    memory_samples_mb = [[] for _ in process_groups]
    while time.monotonic() - start_s < duration_s:
        time.sleep(min(1, duration_s))
        for samples_mb, group in zip(memory_samples_mb, process_groups, strict=True):
            samples_mb.append(read_private_memory_mb(group))
    elapsed_s = time.monotonic() - start_s
    return [
        ResourceUsage(100 * (read_cpu_time_s(group) - cpu_s) / elapsed_s, samples_mb)
        for group, cpu_s, samples_mb in zip(process_groups, initial_cpu_s, memory_samples_mb, strict=True)
    ]


def start_recorder(ros, directory):
    return ros.start_node("recorder", rig=write_load_rig(directory), folder=directory / "recording")


def format_losses(directory, sent_counts):
    lost_count = sum(count_missing_messages(directory / "recording", sent_counts).values())
    return f"{lost_count:,} of {sum(sent_counts.values()):,}"


def measure_jpeg_load(ros, directory, duration_s):
    """Record JPEG cameras and 1 kHz joints, beside the baseline recorder."""
    recorder = start_recorder(ros, directory)
    baseline = start_program(ros, "record_baseline", out=directory / "baseline.mcap")
    publisher = start_load(ros, subscribers=2)
    usage, baseline_usage = measure_usage([recorder.list_process_tree(), baseline.list_process_tree()], duration_s)
    sent_counts = stop_load(publisher).sent_counts
    recorder.stop()
    baseline.stop()
    baseline_count = sum(map(len, open_recording(directory / "baseline.mcap").topics.values()))
    baseline_lost_count = sum(sent_counts.values()) - baseline_count
    samples_mb = usage.memory_samples_mb
    tenth = max(1, len(samples_mb) // 10)
    yield f"Three JPEG cameras and two 1 kHz topics, {duration_s:g} s: lost", format_losses(directory, sent_counts)
    yield "CPU, percent of a core", f"{usage.cpu_percent:.1f}"
    yield (
        "CPU of a conventional rclpy recorder in the same run",
        f"{baseline_usage.cpu_percent:.1f} (it lost {baseline_lost_count:,})",
    )
    yield "Clapboard's CPU as a fraction of that", f"1/{baseline_usage.cpu_percent / usage.cpu_percent:.1f}"
    yield "Memory in the first and last tenth", f"{max(samples_mb[:tenth]):.0f} MB, {max(samples_mb[-tenth:]):.0f} MB"


def measure_raw_load(ros, directory, duration_s):
    """Record three uncompressed 720p cameras."""
    recorder = start_recorder(ros, directory)
    publisher = start_load(ros, raw=True, joint_hz=100)
    [usage] = measure_usage([recorder.list_process_tree()], duration_s)
    sent_counts = stop_load(publisher).sent_counts
    recorder.stop()
    yield f"Three raw 720p cameras, {duration_s:g} s: lost", format_losses(directory, sent_counts)
    yield "CPU and peak memory", f"{usage.cpu_percent:.0f}% of a core, {max(usage.memory_samples_mb):.0f} MB"


def measure_disk_stall(ros, directory, duration_s):
    """Block the recorder's writes for `duration_s` while it records uncompressed cameras and 1 kHz joints."""
    stall_file, rig_path = directory / "stall", write_load_rig(directory)
    recorder = start_program(
        ros, "record_with_disk_stalls", rig=rig_path, folder=directory / "recording", stall_file=stall_file
    )
    publisher = start_load(ros, raw=True)
    time.sleep(0.5)
    stall_file.touch()
    time.sleep(duration_s)
    stall_file.unlink()
    time.sleep(1)
    sent_counts = stop_load(publisher).sent_counts
    recorder.stop()
    yield f"A {duration_s:g} s disk stall under raw 720p and 1 kHz: lost", format_losses(directory, sent_counts)


def run_kill_trial(ros, directory, delay_s):
    """Kill the recorder `delay_s` after the load starts, export the recording, and return a KillResult."""
    recorder = start_recorder(ros, directory)
    publisher = start_load(ros, marks=True)
    time.sleep(delay_s)
    kill_process(recorder.pid)
    kill_ns = time.time_ns()
    report = stop_load(publisher)
    recording_directory, dataset_directory = directory / "recording", directory / "dataset"
    recording = open_recording(recording_directory)
    tail_loss_s, missing_count = 0.0, 0
    for topic in report.sent_counts:
        stamps_ns = recording.topics[topic].times.stamp_ns
        rate_hz = programs.FPS if topic in programs.CAMERA_TOPICS else programs.DEFAULT_JOINT_HZ
        tail_loss_s = max(tail_loss_s, (kill_ns - stamps_ns[-1]) / 1e9)
        missing_count += round((stamps_ns[-1] - stamps_ns[0]) / 1e9 * rate_hz) + 1 - len(stamps_ns)
    # A take whose stop mark is in the file must be exported too, however close to the kill it is.
    stored_count = count_stop_marks(recording_directory)
    early_count = sum(stop_ns < kill_ns - MAX_TAIL_LOSS_S * 1e9 for stop_ns in report.stop_times_ns)
    export_arguments = ("export", recording_directory, "--out", dataset_directory, "--workers", 1)
    run_clapboard(*export_arguments, status=0 if stored_count else 1)
    info_path = dataset_directory / "meta/info.json"
    exported_count = json.loads(info_path.read_text())["total_episodes"] if stored_count else 0
    return KillResult(tail_loss_s, missing_count, max(stored_count, early_count), exported_count)


def run_isolated_kill_trial(delay_s):
    """Return the result of `run_kill_trial` in a domain of its own, so that several trials can run at once."""
    with open_environment() as (ros, directory):
        return run_kill_trial(ros, directory, delay_s)


def measure_kills(_ros, _directory, trial_count, job_count=1):
    """Kill the recorder at a random time in each of `trial_count` recordings, `job_count` of them at once."""
    generator = random.Random(0)
    delays_s = [generator.uniform(1.1, 2.5) for _ in range(trial_count)]
    with ProcessPoolExecutor(job_count, get_context("spawn")) as executor:
        results = list(executor.map(run_isolated_kill_trial, delays_s))
    max_loss_s = max(result.tail_loss_s for result in results)
    missing_count = sum(result.missing_count for result in results)
    exported_count = sum(result.exported_take_count for result in results)
    expected_count = sum(result.expected_take_count for result in results)
    yield f"kill -9 at {trial_count} random times: longest loss", f"{max_loss_s:.2f} s, and {missing_count} before it"
    yield "Finished takes exported", f"{exported_count} of {expected_count}"


def measure_station(ros, directory, duration_s):
    """Run all of `clapboard record`, with camera nodes that play a video file."""
    jpegs = [programs.encode_jpeg(image) for image in programs.iter_textured_images(640, 480, 90)]
    write_mjpeg(directory / "camera.avi", jpegs, (640, 480))
    devices_text = "devices:\n" + "".join(
        f"  {topic[-1]}: {{type: camera, path: camera.avi, topic: {topic}}}\n" for topic in programs.CAMERA_TOPICS
    )
    record = ros.start_clapboard("record", "--rig", write_load_rig(directory, devices_text), "--out", directory / "out")
    start_load(ros, cameras=False, joint_hz=100)
    wait_until(lambda: sum(path.stat().st_size for path in directory.glob("out/*/*.mcap")) > 10e6, "images")
    processes = record.list_process_tree()
    percents_by_module = Counter()
    for process, usage in zip(processes, measure_usage([[process] for process in processes], duration_s), strict=True):
        percents_by_module[process.cmdline()[2].rpartition(".")[2]] += usage.cpu_percent
    record.stop()
    breakdown = ", ".join(f"{module} {percent:.1f}" for module, percent in percents_by_module.most_common())
    yield (
        "All of `record` with three cameras and 100 Hz joints, percent of a core",
        f"{percents_by_module.total():.1f} ({breakdown})",
    )
    yield "Processes still running afterward", str(sum(process.is_running() for process in processes))


CASES = {
    "jpeg": Case(measure_jpeg_load, default_size=8, full_size=600),
    "raw": Case(measure_raw_load, default_size=3, full_size=30),
    "stall": Case(measure_disk_stall, default_size=2, full_size=2),
    "kill": Case(measure_kills, default_size=2, full_size=100),
    "bringup": Case(measure_station, default_size=5, full_size=30),
}


@contextmanager
def open_environment():
    """Yield a private ROS domain and a temporary directory, which also holds the cache."""
    with tempfile.TemporaryDirectory() as directory, open_private_ros(Path(directory)) as ros:
        os.environ["XDG_CACHE_HOME"] = str(Path(directory, "cache"))
        yield ros, Path(directory)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="a ten-minute soak, 30 s of raw video (8 GB), 100 kills")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--size", type=int, help="seconds, or trials, for each case that is run")
    parser.add_argument("--jobs", type=int, default=1, help="kill trials to run at once; each needs about half a core")
    options = parser.parse_args(arguments)
    if find_spec("rclpy") is None:
        skip_benchmark("rclpy is not installed.")
    rows = []
    for name in options.only:
        case = CASES[name]
        measure = partial(case.measure, job_count=options.jobs) if name == "kill" else case.measure
        size = options.size or (case.full_size if options.full else case.default_size)
        with open_environment() as (ros, directory):
            middleware_name = os.environ["RMW_IMPLEMENTATION"]
            rows += measure(ros, directory, size)
    print_table((f"Recording on {middleware_name}", "Result"), rows)


if __name__ == "__main__":
    main()
