"""Time the LeRobot writer at scale, then each output format, import, the Robo-DM cache and random reads on footage.

python -m benchmarks.formats [--episodes 4 --seconds 20] [--short-episodes 2000 --hours 10]
"""

import argparse
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import CLAPBOARD, measure_command, print_table
from clapboard import open_dataset
from clapboard.dataset.lerobot.writer import write_lerobot
from clapboard.dataset.model import CameraShape, Column, DatasetSpec, EncodedVideo, Episode
from clapboard.dataset.video.encoder_settings import build_video_info

FORMATS = ("lerobot", "lerobot-v2.1", "hdf5", "npz")
FPS = 30
RANDOM_READ_COUNT = 200
JOINT_COUNT = 32
# Every synthetic episode links to this one-second video, so that the writer is timed without encoding.
SHORT_VIDEO_FILE = "short.mp4"
SHORT_VIDEO_SHAPE = CameraShape(160, 120)


def compute_size_mb(directory):
    """Return the total size of the files under `directory`."""
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6


def benchmark_commands(directory, episode_count, duration_s):
    """Print the cost of exporting each format into `directory`, importing each, and building a Robo-DM cache."""
    from benchmarks.footage import ensure_recordings

    recordings = ensure_recordings(episode_count, duration_s)
    # Each case is (label, arguments, name of the output directory).
    cases = [(f"export --format {name}", ("export", recordings, "--format", name), name) for name in FORMATS]
    cases += [(f"import of {name}", ("import", directory / name), f"imported-{name}") for name in FORMATS[1:]]
    cases.append(("cache (Robo-DM)", ("cache", directory / "lerobot"), "robodm"))
    rows = []
    for label, arguments, output_name in cases:
        measurement = measure_command(*CLAPBOARD, *arguments, "--out", directory / output_name)
        rows.append(
            (
                label,
                f"{measurement.seconds:.1f} s",
                f"{measurement.cpu_seconds / measurement.seconds:.1f}",
                f"{measurement.peak_mb:.0f} MB",
                f"{compute_size_mb(directory / output_name):.0f} MB",
            )
        )
    print(f"{episode_count} episodes of {duration_s} s, three 640x480 cameras:\n")
    print_table(("Command", "Time", "Cores busy", "Peak memory", "Output"), rows)


def benchmark_random_reads(dataset_directory):
    """Print the mean time to read a random sample, without and with windows."""
    dataset = open_dataset(dataset_directory)
    cases = {"One row": dataset.samples(), "2 of history, 50 actions": dataset.samples(history=2, chunk=50)}
    rows = []
    for label, samples in cases.items():
        start_s = time.perf_counter()
        for index in np.random.default_rng(0).integers(len(samples), size=RANDOM_READ_COUNT):
            samples[index]
        rows.append((label, f"{(time.perf_counter() - start_s) / RANDOM_READ_COUNT * 1000:.1f} ms"))
    print_table(("Random sample through the Python API, all cameras", "Time"), rows)


def write_synthetic_dataset(output_path, episode_count, row_count, camera_count):
    """Write episodes of random values. Each video is a hard link to `SHORT_VIDEO_FILE` beside `output_path`."""
    directory, generator = Path(output_path), np.random.default_rng(0)
    column = Column(tuple(f"joint_{index}" for index in range(JOINT_COUNT)))
    cameras = {f"observation.images.camera{index}": SHORT_VIDEO_SHAPE for index in range(camera_count)}
    spec = DatasetSpec(FPS, None, dict.fromkeys(("observation.state", "action"), column), cameras)
    info = build_video_info(SHORT_VIDEO_SHAPE, FPS, "h264")
    video = EncodedVideo(directory.with_name(SHORT_VIDEO_FILE), row_count, np.ones((3, 256), int), frozenset(), info)

    def link_video(name):
        directory.with_name(name).hardlink_to(video.path)
        return replace(video, path=directory.with_name(name))

    def iter_episodes():
        for index in range(episode_count):
            values = {key: generator.random((row_count, JOINT_COUNT), np.float32) for key in spec.columns}
            videos = {camera: link_video(f"{index}-{camera}.mp4") for camera in cameras}
            yield Episode("task", row_count, values, {}), videos

    write_lerobot(directory, spec, iter_episodes())


def write_short_video(path):
    """Encode one second of gray frames to `path`."""
    import av

    width, height = SHORT_VIDEO_SHAPE.width, SHORT_VIDEO_SHAPE.height
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"g": "2", "bf": "0"}, width=width, height=height)
        for level in range(FPS):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((height, width, 3), level, np.uint8))))
        container.mux(stream.encode(None))


def benchmark_writer(directory, short_episode_count, max_hours):
    """Print the cost of writing many one-second episodes, and of writing hours of one-minute episodes."""
    write_short_video(directory / SHORT_VIDEO_FILE)
    # Each case is (episode count, rows per episode, camera count).
    cases = {f"{count} episodes of 1 s, two cameras": (count, FPS, 2) for count in (50, short_episode_count)}
    for hours in (max_hours / 10, max_hours):
        cases[f"{hours:g} h of {2 * JOINT_COUNT} values at {FPS} fps"] = (round(hours * 60), 60 * FPS, 0)
    output_directory, rows = directory / "synthetic", []
    for label, sizes in cases.items():
        # A new process, so that the time includes imports and the peak memory is that of this case alone.
        script = f"from benchmarks import formats; formats.write_synthetic_dataset({str(output_directory)!r}, *{sizes})"
        measurement = measure_command(sys.executable, "-c", script)
        video_count = len(list(output_directory.rglob("*.mp4")))
        rows.append((label, f"{measurement.seconds:.2f} s", f"{measurement.peak_mb:.0f} MB", video_count))
        shutil.rmtree(output_directory)
    print_table(("LeRobot writer alone, with exact statistics", "Time", "Peak memory", "Video files"), rows)


def main():
    """Run the three benchmarks in a temporary directory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2, help="the number of episodes of footage")
    parser.add_argument("--seconds", type=int, default=3, help="the duration of each episode of footage")
    parser.add_argument("--short-episodes", type=int, default=2000, help="the number of one-second episodes to write")
    parser.add_argument("--hours", type=float, default=10, help="the hours of numeric rows to write")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        benchmark_writer(directory, arguments.short_episodes, arguments.hours)
        benchmark_commands(directory, arguments.episodes, arguments.seconds)
        benchmark_random_reads(directory / "lerobot")


if __name__ == "__main__":
    main()
