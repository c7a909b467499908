"""Creates what the trials need: demonstrations, a dataset and a policy for each timing, and a new calibration."""

import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import cv2

from benchmarks.harness import CLAPBOARD, measure_command
from benchmarks.rollout.conditions import CHANGED_LATENCY_MS, DEMONSTRATION_LATENCY_MS, TIMINGS
from clapboard.sim.scenario import Scenario, Timing
from clapboard.sim.synthesize import synthesize

IMAGE_SIZE = (64, 48)
TAKES_PER_RECORDING = 20
CALIBRATION_TAKE_COUNT = 5
# Recordings are seeded from here upward, so that trials with a smaller seed have unseen scenes.
FIRST_RECORDING_SEED = 1000
# About what DDS takes to deliver an image on one computer.
DELIVERY_DELAY_MS = 1.0
CALIBRATION_FILE = "calibration.yaml"


def write_recording(directory, take_count, seed, latency_ms):
    """Write `take_count` demonstrations whose images are stamped and delivered `latency_ms` after their exposure."""
    cv2.setNumThreads(1)
    timing = Timing(latency_ms=latency_ms, delay_ms=DELIVERY_DELAY_MS)
    start_ns = Scenario.start_ns + seed * 3600 * 10**9
    takes = ["success"] * take_count
    synthesize(directory, Scenario(takes, seed=seed, size=IMAGE_SIZE, world=timing, wrist=timing, start_ns=start_ns))


def write_demonstrations(directory, demonstration_count):
    """Write `demonstration_count` takes to recordings in `directory`."""
    with ProcessPoolExecutor() as executor:
        futures = [
            executor.submit(
                write_recording,
                directory / f"{index:03d}",
                min(TAKES_PER_RECORDING, demonstration_count - first_take_index),
                FIRST_RECORDING_SEED + index,
                DEMONSTRATION_LATENCY_MS,
            )
            for index, first_take_index in enumerate(range(0, demonstration_count, TAKES_PER_RECORDING), 1)
        ]
    for future in futures:
        future.result()


def calibrate_changed_camera(directory):
    """Measure the changed camera's latency from a short recording, as its user would, into CALIBRATION_FILE."""
    recording_directory = directory / "changed_camera"
    write_recording(recording_directory, CALIBRATION_TAKE_COUNT, FIRST_RECORDING_SEED, CHANGED_LATENCY_MS)
    options = ["--out", directory / CALIBRATION_FILE]
    print(measure_command(*CLAPBOARD, "calibrate", "latency", recording_directory, *options).output, file=sys.stderr)


def build_policy(directory, timing, step_count):
    """Export the demonstrations with `timing`, which measures their latency, and train a policy on that dataset."""
    dataset_directory, checkpoint_directory = directory / timing / "dataset", directory / timing / "checkpoint"
    for command in (
        (*CLAPBOARD, "export", directory / "recordings", "--out", dataset_directory, "--timing", timing),
        (sys.executable, "-m", "benchmarks.rollout.training", dataset_directory, checkpoint_directory, step_count),
    ):
        measurement = measure_command(*command, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
        print(f"{measurement.output}{timing}: {measurement.seconds:.0f} s", file=sys.stderr)


def prepare_policies(directory, demonstration_count, step_count):
    """Create `directory` with CALIBRATION_FILE, and with TIMING/dataset and TIMING/checkpoint for each timing."""
    write_demonstrations(directory / "recordings", demonstration_count)
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(build_policy, directory, timing, step_count) for timing in TIMINGS]
        calibrate_changed_camera(directory)
    for future in futures:
        future.result()
