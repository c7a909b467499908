"""Small synthetic datasets, in which every image shows its camera and its row's index in the dataset."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot.writer import write_lerobot
from clapboard.dataset.model import CameraShape, Column, DatasetSpec, Episode
from clapboard.dataset.video.clips import BT709_COLORSPACE
from clapboard.export.encoding.jobs import VideoJob, encode_videos
from tests.support.bags import make_numbered_image, read_image_number

WORLD, WRIST, DEPTH = "observation.images.world", "observation.images.wrist", "observation.images.world_depth"
JOINTS = ("shoulder", "elbow", "gripper")
SHAPE = CameraShape(64, 48)
SPEC = DatasetSpec(30, "test_arm", {STATE: Column(JOINTS), ACTION: Column(JOINTS)}, {WORLD: SHAPE, WRIST: SHAPE})
NUMERIC_SPEC = replace(SPEC, cameras={})
DEPTH_SPEC = replace(SPEC, cameras={WORLD: SHAPE, DEPTH: replace(SHAPE, depth=True)})
# Every kind of feature: vectors, a boolean scalar, color and depth.
MIXED_SPEC = replace(DEPTH_SPEC, columns=SPEC.columns | {"next.done": Column(None, "bool")})
HUMANOID_JOINTS = tuple(f"{side}_{index}.pos" for side in ("left", "right") for index in range(20))
HUMANOID_SPEC = replace(SPEC, columns=dict.fromkeys(SPEC.columns, Column(HUMANOID_JOINTS)))
CAMERA_COLORS = {WORLD: (200, 40, 30), WRIST: (30, 60, 200)}
TASKS = ("pick the red cube", "放下 \"it\", then <wait> & 'rest'")


def render_image(camera, number, shape=SHAPE):
    """Return an RGB image with `number` modulo 256 as bars in the upper half, and the color of `camera` below."""
    rgb = make_numbered_image(number % 256, shape.width, shape.height)
    rgb[shape.height // 2 :] = CAMERA_COLORS[camera]
    return rgb


def render_depth_image(number, shape=SHAPE):
    """Return a depth ramp in meters, offset by `number` millimeters. Its top four rows have no reading."""
    depth_m = np.tile(np.linspace(0.3, 4, shape.width, dtype=np.float32), (shape.height, 1)) + number / 1000
    depth_m[:4] = 0
    return depth_m


def assert_image(rgb, camera, number):
    """Assert that `rgb` is `render_image(camera, number)`, within the loss of video encoding."""
    rgb = np.asarray(rgb)
    assert read_image_number(rgb[: len(rgb) // 3]) == number % 256
    np.testing.assert_allclose(rgb[-len(rgb) // 4 :].mean(axis=(0, 1)), CAMERA_COLORS[camera], atol=6)


@dataclass(frozen=True)
class SyntheticClip:
    """A `Clip` that renders one image of `camera` for each of `numbers`."""

    camera: str
    shape: CameraShape
    numbers: range
    corrupt_frames = frozenset()

    def __len__(self):
        return len(self.numbers)

    def compute_digest(self):
        return json.dumps([self.camera, self.shape.width, self.shape.height, self.shape.depth, list(self.numbers)])

    def slice_rows(self, start, stop):
        return replace(self, numbers=self.numbers[start:stop])

    def rgb_frames(self):
        return (render_image(self.camera, number, self.shape) for number in self.numbers)

    def yuv_frames(self):
        return (cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420) for rgb in self.rgb_frames())

    def depth_frames(self):
        return (render_depth_image(number, self.shape) for number in self.numbers)


def make_episodes(lengths=(12, 9, 15, 10), spec=SPEC, held_out=(), tasks=TASKS, seed=0):
    """Return episodes of `lengths` rows with random values, cycling through `tasks`. `held_out` lists indices."""
    generator, episodes, first_row = np.random.default_rng(seed), [], 0
    for index, length in enumerate(lengths):
        values = {
            key: generator.normal(index, 2, (length, column.width) if column.names else length).astype(column.dtype)
            for key, column in spec.columns.items()
        }
        numbers = range(first_row, first_row + length)
        clips = {camera: SyntheticClip(camera, shape, numbers) for camera, shape in spec.cameras.items()}
        episodes.append(Episode(tasks[index % len(tasks)], length, values, clips, held_out=index in held_out))
        first_row += length
    return episodes


def write_dataset(directory, episodes=None, spec=SPEC, version="v3.0"):
    """Encode `episodes`, by default those of `make_episodes`, as a LeRobot dataset. Returns the `WriteResult`."""
    episodes = make_episodes(spec=spec) if episodes is None else episodes
    jobs = [
        VideoJob(episode.clips[camera], shape, spec.fps, spec.codec)
        for episode in episodes
        for camera, shape in spec.cameras.items()
    ]
    videos = iter(encode_videos(jobs, directory.with_name(f"{directory.name}-videos"), worker_count=1))
    encoded_episodes = [(episode, {camera: next(videos) for camera in spec.cameras}) for episode in episodes]
    return write_lerobot(directory, spec, encoded_episodes, version, workers=1)


def assert_dataset(dataset, expected_episodes):
    """Assert that Clapboard's reader returns `expected_episodes` from `dataset`, with every value and image."""
    assert len(dataset) == len(expected_episodes)
    for actual, expected in zip(dataset, expected_episodes, strict=True):
        assert actual.task == expected.task
        assert actual.length == expected.length
        assert actual.held_out == expected.held_out
        assert actual.values.keys() == expected.values.keys()
        assert actual.clips.keys() == expected.clips.keys()
        for key, values in expected.values.items():
            np.testing.assert_array_equal(actual.values[key], values)
        for camera, clip in expected.clips.items():
            actual_clip = actual.clips[camera]
            if clip.shape.depth:
                np.testing.assert_allclose(list(actual_clip.depth_frames()), list(clip.depth_frames()), atol=0.002)
                continue
            for rgb, number in zip(actual_clip.rgb_frames(), clip.numbers, strict=True):
                assert_image(rgb, camera, number)


def run_with_peer_packages(peer, script, *arguments, **environment_overrides):
    """Run `script` with the packages that `make setup` installs from tests/<peer>.txt. Returns its stdout."""
    package_directory = Path(sys.prefix) / peer
    if not package_directory.is_dir():
        pytest.skip(f"{package_directory} is absent; `make setup` installs it")
    command = [sys.executable, "-c", script, *map(str, arguments)]
    environment = os.environ | environment_overrides | {"PYTHONPATH": str(package_directory)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def edit_json(path, mutate):
    """Load the JSON file at `path`, call `mutate` on its content, and write it back."""
    content = json.loads(path.read_text())
    mutate(content)
    path.write_text(json.dumps(content))


def rewrite_video(path, clip, options, *, bt709=False):
    """Replace the video at `path` with `clip`, encoded with the x264 `options` as another tool might do."""
    path.unlink()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options)
        stream.codec_context.width, stream.codec_context.height = clip.shape.width, clip.shape.height
        if bt709:
            stream.codec_context.colorspace = BT709_COLORSPACE
        for rgb in clip.rgb_frames():
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709" if bt709 else None)))
        container.mux(stream.encode(None))
