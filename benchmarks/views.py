"""How often a moved or swapped camera is found in real footage, and how often an unmoved one raises an alarm.

python -m benchmarks.views [DATASET...] [--on-robot TEXT...]

Each DATASET is a LeRobot dataset of one rig whose cameras stayed in place. The default is the samples. Directories with
the same name are one rig. A shift moves a crop of the frames, so it leaves no border, and the crop is compressed again.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from itertools import combinations, permutations
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import print_table, require_samples
from clapboard import open_dataset
from clapboard.dataset.lerobot.layout import get_camera_name
from clapboard.images.views.comparison import compare_views
from clapboard.images.views.view import VIEW_FRAME_COUNT, build_view
from clapboard.quality.checks.video.views import check_views

FRAME_WIDTH_PX = 320
# 15 pixels are 5.2% of the 290 that remain after the crop.
SHIFT_PX = 15
JPEG_QUALITY = 85
# Trials per episode: each has another direction, frame and lighting.
TRIAL_COUNT = 4
# A dataset with one episode is split into this many.
SINGLE_EPISODE_PART_COUNT = 4
COLUMNS = ("Shift found", "Swap found", "False alarms", "False alarms, relit")


def read_episodes(directories):
    """Return, for each episode, VIEW_FRAME_COUNT grayscale frames by camera."""
    episodes = []
    for dataset in map(open_dataset, directories):
        cameras = [camera for camera, shape in dataset.spec.cameras.items() if not shape.depth]
        for index, entry in enumerate(dataset.entries):
            clips = {camera: dataset.get_clip(index, camera) for camera in cameras}
            part_count = SINGLE_EPISODE_PART_COUNT if len(dataset) == 1 else 1
            for rows in np.linspace(0, entry.length - 1, (part_count * VIEW_FRAME_COUNT)).reshape(part_count, -1):
                episodes.append({key: [read_frame(clip, int(row)) for row in rows] for key, clip in clips.items()})
    return episodes


def read_frame(clip, row):
    (rgb,) = clip.slice_rows(row, row + 1).rgb_frames()
    size = (FRAME_WIDTH_PX, FRAME_WIDTH_PX * rgb.shape[0] // rgb.shape[1])
    return cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)


def compress_frame(gray):
    return cv2.imdecode(cv2.imencode(".jpg", gray, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1], cv2.IMREAD_GRAYSCALE)


def crop_frames(frames, direction_rad=None):
    """Return the central crop of `frames`, or the crop that is SHIFT_PX from it toward `direction_rad`."""
    offset = (0, 0) if direction_rad is None else (np.cos(direction_rad), np.sin(direction_rad))
    x, y = (round(SHIFT_PX * (1 + component)) for component in offset)
    height, width = (size - 2 * SHIFT_PX for size in frames[0].shape)
    return [compress_frame(frame[y : y + height, x : x + width]) for frame in frames]


def relight_frames(frames, rng):
    """Return `frames` with a random gain, gamma, brightness gradient and soft shadow, and with sensor noise."""
    height, width = frames[0].shape
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    gradient = 1 + rng.uniform(-0.25, 0.25) * x + rng.uniform(-0.25, 0.25) * y
    distance = np.hypot(x - rng.uniform(-1, 1), y - rng.uniform(-1, 1))
    shadow = 1 - 0.4 / (1 + np.exp((distance - 0.5) / 0.05))
    gain, gamma = 255 * rng.uniform(0.4, 1.4) * gradient * shadow, rng.uniform(0.7, 1.4)
    relit = (gain * (frame / 255) ** gamma + rng.normal(0, 1, frame.shape) for frame in frames)
    return [compress_frame(frame.clip(0, 255).astype(np.uint8)) for frame in relit]


def build_views(frames_by_camera, transform=list):
    return {camera: build_view(transform(frames)) for camera, frames in frames_by_camera.items()}


def swap_views(views, first, second):
    return {**views, first: views[second], second: views[first]}


def run_station_trials(episodes, fixed_cameras, rng):
    """Compare one frame per camera with the views of another episode, as `doctor` and the console do."""
    outcomes = defaultdict(list)
    references = [build_views(episode) for episode in episodes]
    cropped_references = [build_views(episode, crop_frames) for episode in episodes]
    for index, episode in enumerate(episodes):
        other_indexes = [other for other in range(len(episodes)) if other != index]
        for other in rng.choice(other_indexes, TRIAL_COUNT):
            frame_index = rng.integers(VIEW_FRAME_COUNT)
            frames = {camera: [frames[frame_index]] for camera, frames in episode.items()}
            views, relit_views = build_views(frames), build_views(frames, lambda frames: relight_frames(frames, rng))
            outcomes["False alarms"].append(bool(compare_views(references[other], views).cameras))
            outcomes["False alarms, relit"].append(bool(compare_views(references[other], relit_views).cameras))
            for pair in combinations(views, 2):
                changes = compare_views(references[other], swap_views(views, *pair))
                outcomes["Swap found"].append(changes.swapped == dict(permutations(pair)))
            for camera in fixed_cameras:
                shifted_view = build_view(crop_frames(frames[camera], rng.uniform(0, 2 * np.pi)))
                changes = compare_views(cropped_references[other], {camera: shifted_view})
                outcomes["Shift found"].append(camera in changes.moved)
    return outcomes


def run_check_trials(episodes, fixed_cameras, rng):
    """Alter one episode at a time, and run the comparison of `check`. It must report that episode and no other."""
    outcomes = defaultdict(list)
    views = {index: build_views(episode) for index, episode in enumerate(episodes)}
    cropped_views = {index: build_views(episode, crop_frames) for index, episode in enumerate(episodes)}

    def find_episodes(views_by_episode, check=None):
        return {finding.episode for finding in check_views(views_by_episode) if check in (None, finding.check)}

    relit_views = {
        index: build_views(episode, lambda frames: relight_frames(frames, rng))
        for index, episode in enumerate(episodes)
    }
    for column, views_by_episode in (("False alarms", views), ("False alarms, relit", relit_views)):
        reported_episodes = find_episodes(views_by_episode)
        outcomes[column] = [index in reported_episodes for index in views]
    # Of two episodes that differ, the second is reported.
    for index in range(0 if len(episodes) > 2 else 1, len(episodes)):
        for pair in combinations(views[index], 2):
            swapped_views = views | {index: swap_views(views[index], *pair)}
            outcomes["Swap found"].append(find_episodes(swapped_views, "swapped_cameras") == {index})
        for camera in fixed_cameras * TRIAL_COUNT:
            shifted_view = build_view(crop_frames(episodes[index][camera], rng.uniform(0, 2 * np.pi)))
            shifted_views = {other: {camera: cropped_views[other][camera]} for other in views}
            shifted_views[index] = {camera: shifted_view}
            outcomes["Shift found"].append(find_episodes(shifted_views, "moved_camera") == {index})
    return outcomes


def format_outcomes(outcomes):
    return [f"{sum(flags)} of {len(flags)}" if (flags := outcomes.get(column)) else "–" for column in COLUMNS]


def measure_cpu_ms(function, repeat_count=20):
    start_s = time.process_time()
    for _ in range(repeat_count):
        function()
    return f"{1000 * (time.process_time() - start_s) / repeat_count:.1f} ms"


def print_cpu_times(frames):
    reference, shifted = build_view(crop_frames(frames)), build_view(crop_frames(frames, 0))
    references = {"camera": replace(reference, is_fixed=True)}
    rows = [
        (f"Build a view from {len(frames)} frames", measure_cpu_ms(lambda: build_view(frames))),
        ("Compare, if the view matches closely", measure_cpu_ms(lambda: compare_views(references, references))),
        ("Compare, otherwise", measure_cpu_ms(lambda: compare_views(references, {"camera": shifted}))),
    ]
    print_table(("Step, per camera", "CPU time"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="*", type=Path, metavar="DATASET")
    parser.add_argument(
        "--on-robot",
        nargs="*",
        default=["wrist", "head", "unitree_g1"],
        metavar="TEXT",
        help="a camera with this in its name, or its dataset's, moves with the robot and gets no shift trials",
    )
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    directories_by_rig = defaultdict(list)
    for directory in arguments.directories or sorted((require_samples() / "real").iterdir()):
        directories_by_rig[directory.name].append(directory)
    rigs = {name: read_episodes(directories) for name, directories in directories_by_rig.items()}
    for heading, run_trials in (("doctor and console", run_station_trials), ("check", run_check_trials)):
        rows, totals = [], defaultdict(list)
        for name, episodes in rigs.items():
            fixed_cameras = [
                camera
                for camera in episodes[0]
                if not any(text in f"{name} {get_camera_name(camera)}" for text in arguments.on_robot)
            ]
            outcomes = run_trials(episodes, fixed_cameras, np.random.default_rng(0))
            rows.append((name, len(episodes), *format_outcomes(outcomes)))
            for column, flags in outcomes.items():
                totals[column] += flags
        episode_count = sum(map(len, rigs.values()))
        print_table((heading, "Episodes", *COLUMNS), [*rows, ("All", episode_count, *format_outcomes(totals))])
    print_cpu_times(next(frames for episodes in rigs.values() for frames in episodes[0].values()))


if __name__ == "__main__":
    main()
