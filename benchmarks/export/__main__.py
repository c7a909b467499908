"""`clapboard export` of real video with an empty cache, compared with LeRobot's own writer and eastworlds-forge.

python -m benchmarks.export [--lerobot baseline streaming default] [--forge COMMAND] [--av1] [--repeat N]

LeRobot's times exclude its imports, and all other times cover the whole command. PSNR is in RGB against the recorded
JPEG images. A random read seeks in an open file and converts to RGB, both through PyAV as LeRobot does.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from benchmarks import footage
from benchmarks.harness import CLAPBOARD, LEROBOT_PYTHON, measure_command, print_table
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.recording.image_reader import read_images
from clapboard.recording.reader import open_recording

# By the name of the configuration in lerobot_writer.py.
LEROBOT_LABELS = {
    "baseline": "LeRobot, streaming x264 superfast (the baseline)",
    "streaming": "LeRobot, streaming AV1",
    "default": "LeRobot, defaults",
}
SAMPLED_FRAMES_PER_VIDEO = 30
MAX_SAMPLED_EPISODE_COUNT = 4


class VideoQuality(NamedTuple):
    """The total size of a dataset's video, and means over a sample of its frames."""

    size_mb: float
    psnr_db: float
    random_read_ms: float


def run_clapboard_export(recordings_directory, output_directory, options=()):
    return measure_command(*CLAPBOARD, "export", recordings_directory, "--out", output_directory, *options)


def run_lerobot_writer(recordings_directory, output_directory, configuration):
    """Return the measurement of lerobot_writer.py, with the times that it reports after its imports."""
    command = (LEROBOT_PYTHON, "-m", "benchmarks.export.lerobot_writer", configuration)
    measurement = measure_command(*command, recordings_directory, output_directory, HF_HUB_OFFLINE="1")
    seconds, cpu_seconds = map(float, measurement.output.split()[-2:])
    print(f"LeRobot, {configuration}: {measurement.seconds:.1f} s with its imports.\n")
    return replace(measurement, seconds=seconds, cpu_seconds=cpu_seconds)


def run_forge(recordings_directory, output_directory, executable):
    arguments = ("convert", "mcap-to-lerobot", recordings_directory, "-o", output_directory, "-j", "2")
    with tempfile.TemporaryDirectory() as home:
        return measure_command(
            executable, *arguments, FORGE_NO_UPDATE_CHECK="1", FORGE_HOME=home, FORGE_CONFIG_DIR=home
        )


def measure_video_quality(recordings_directory, dataset_directory, episode_duration_s):
    """Compare a dataset's frames with the recorded images. The same frames are sampled for every converter."""
    rng, row_count = np.random.default_rng(0), episode_duration_s * footage.FPS
    psnrs_db, read_times_s = [], []
    entries = open_dataset(dataset_directory).entries[:MAX_SAMPLED_EPISODE_COUNT]
    for entry, recording_path in zip(entries, sorted(recordings_directory.iterdir()), strict=False):
        # A converter that ignores marks also writes the frames before the take.
        row_offset = footage.MARGIN_FRAME_COUNT if entry.length > row_count + 1 else 0
        for feature, topic in footage.CAMERA_TOPICS.items():
            rows = rng.integers(row_count - 1, size=SAMPLED_FRAMES_PER_VIDEO)
            stream = open_recording(recording_path).get_image_stream(topic)
            source_images = read_images(stream.refs.select_frames(rows + footage.MARGIN_FRAME_COUNT))
            span = entry.videos[feature]
            with av.open(str(span.path)) as container:
                for row, source_image in zip(rows + row_offset, source_images, strict=True):
                    start_s = time.perf_counter()
                    rgb = read_frame(container, span.from_s + row / footage.FPS)
                    read_times_s.append(time.perf_counter() - start_s)
                    reference_rgb = cv2.imdecode(np.frombuffer(source_image.data, np.uint8), cv2.IMREAD_COLOR_RGB)
                    psnrs_db.append(cv2.PSNR(rgb, reference_rgb))
    size_mb = sum(path.stat().st_size for path in dataset_directory.rglob("*.mp4")) / 1e6
    return VideoQuality(size_mb, statistics.mean(psnrs_db), 1000 * statistics.mean(read_times_s))


def read_frame(container, time_s):
    """Seek to the frame at `time_s` in an open video, and return it as RGB."""
    stream = container.streams.video[0]
    container.seek(round(time_s / stream.time_base), stream=stream)
    frame = next(frame for frame in container.decode(stream) if frame.time > time_s - 0.5 / footage.FPS)
    return frame.to_ndarray(format="rgb24")


def select_converters(options):
    """Return, by label and with Clapboard first, functions of (recordings directory, output directory) to measure."""
    converters = {"`clapboard export`": run_clapboard_export}
    if options.av1:
        converters["`clapboard export --codec av1`"] = partial(run_clapboard_export, options=("--codec", "av1"))
    if LEROBOT_PYTHON.exists():
        for configuration in options.lerobot:
            converters[LEROBOT_LABELS[configuration]] = partial(run_lerobot_writer, configuration=configuration)
    else:
        print("Skipped LeRobot: `make setup` installs it.\n")
    if options.forge:
        converters["eastworlds-forge, `-j 2`"] = partial(run_forge, executable=options.forge)
    return converters


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=4, help="the number of episodes")
    parser.add_argument("--seconds", type=int, default=20, help="the duration of each episode")
    parser.add_argument("--lerobot", nargs="*", choices=LEROBOT_LABELS, default=["baseline"], help="its configurations")
    parser.add_argument("--forge", metavar="COMMAND", help="the forge executable, installed in its own environment")
    parser.add_argument("--av1", action="store_true", help="also measure --codec av1")
    parser.add_argument("--repeat", type=int, default=1, help="interleave this many runs, and report the median")
    options = parser.parse_args()

    recordings_directory = footage.ensure_recordings(options.episodes, options.seconds)
    converters = select_converters(options)
    measurements, qualities = {label: [] for label in converters}, {}
    with tempfile.TemporaryDirectory(dir=recordings_directory.parent) as scratch_directory:
        output_directory = Path(scratch_directory) / "dataset"
        for label in list(converters) * options.repeat:
            measurements[label].append(converters[label](recordings_directory, output_directory))
            if label not in qualities:
                qualities[label] = measure_video_quality(recordings_directory, output_directory, options.seconds)
            shutil.rmtree(output_directory)

    for runs in measurements.values():
        runs.sort(key=lambda run: run.seconds)
    median_runs = {label: runs[len(runs) // 2] for label, runs in measurements.items()}
    clapboard_s = next(iter(median_runs.values())).seconds
    print(f"{options.episodes} episodes of {options.seconds} s, {len(footage.CAMERAS)} cameras\n")
    print_table(
        ("Converter", "Time", "Relative to Clapboard", "CPU time", "Video", "PSNR", "Random read", "Peak memory"),
        [
            (
                label,
                f"{run.seconds:.1f} s ({measurements[label][0].seconds:.1f} to {measurements[label][-1].seconds:.1f})",
                f"{run.seconds / clapboard_s:.2f}×",
                f"{run.cpu_seconds:.1f} s",
                f"{qualities[label].size_mb:.1f} MB",
                f"{qualities[label].psnr_db:.2f} dB",
                f"{qualities[label].random_read_ms:.1f} ms",
                f"{run.peak_mb:.0f} MB",
            )
            for label, run in median_runs.items()
        ],
    )


if __name__ == "__main__":
    main()
