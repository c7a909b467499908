"""Defect-free demonstrations in memory, either simulated or assembled from the sample video and joint motion."""

from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice

import av
import cv2
import numpy as np
import xxhash

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.model import CameraShape, Column, DatasetSpec, Episode
from clapboard.sim.render import SimCamera
from clapboard.sim.runner import PlannedTake, run_scripted_takes
from clapboard.sim.world import CONTROL_HZ
from tests.support.datasets import WORLD, WRIST, write_dataset
from tests.support.episodes.motion import load_real_episodes

FPS = 30
HAND = "observation.images.hand"
# Reachy 2's right arm, among the 19 columns of the sample.
RIGHT_ARM_COLUMNS = slice(8, 16)
REACHY_JOINTS = ("shoulder_pitch", "shoulder_roll", "elbow_yaw", "elbow_pitch", "roll", "pitch", "yaw", "gripper")


@dataclass
class Demonstration:
    """One episode. `state` and `action` have shape [rows, joints]."""

    task: str
    joint_names: tuple
    state: np.ndarray
    action: np.ndarray
    # A list of RGB frames per camera key. The last camera moves with the arm.
    frames: dict = field(default_factory=dict)
    held_out: bool = False

    def __len__(self):
        return len(self.state)

    def select_rows(self, rows):
        """Return a copy that has the rows at the indices `rows`. The frames' pixels are shared, not copied."""
        frames = {camera: [images[row] for row in rows] for camera, images in self.frames.items()}
        return replace(self, state=self.state[rows], action=self.action[rows], frames=frames)


@dataclass(frozen=True)
class InMemoryClip:
    """The part of the `Clip` protocol that the video encoder uses, over a list of RGB frames."""

    frames: list
    corrupt_frames = frozenset()

    def __len__(self):
        return len(self.frames)

    def compute_digest(self):
        return xxhash.xxh3_128_hexdigest(b"".join(xxhash.xxh3_64_digest(rgb) for rgb in self.frames))

    def slice_rows(self, start, stop):
        return InMemoryClip(self.frames[start:stop])

    def yuv_frames(self):
        return (cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420) for rgb in self.frames)


def simulate_demonstrations(seed, image_size=(160, 120), count=6):
    """Return `count` scripted PushCube episodes with a world and a wrist camera of `image_size` (width, height)."""
    cameras = {key: SimCamera(view, image_size, seed=seed) for key, view in ((WORLD, "world"), (WRIST, "wrist"))}
    demonstrations = []
    for index in range(count):
        all_ticks = list(run_scripted_takes([PlannedTake()], 1000 * seed + index, rest_s=0.1))
        ticks = [all_ticks[row * CONTROL_HZ // FPS] for row in range(len(all_ticks) * FPS // CONTROL_HZ)]
        state, action = np.array([tick.state.joints for tick in ticks]), np.array([tick.command for tick in ticks])
        frames = {
            key: [camera.render_bgr(tick.state)[..., ::-1].copy() for tick in ticks] for key, camera in cameras.items()
        }
        joint_names = ("shoulder", "elbow", "wrist")
        demonstrations.append(Demonstration("push the cube to the target", joint_names, state, action, frames))
    return demonstrations


@cache
def _decode_frames(path, start, stop, image_size):
    with av.open(str(path)) as container:
        images = (frame.to_ndarray(format="rgb24") for frame in islice(container.decode(video=0), start, stop))
        return [cv2.resize(rgb, image_size, interpolation=cv2.INTER_AREA) for rgb in images]


def build_sample_demonstrations(samples, seed, image_size=(320, 240), max_frame_count=760):
    """Return episodes that combine halves of real teleoperation episodes with real video from `samples`.

    No sample has both video and joints. So two cameras show unrelated video, and a third pans over a still image in
    proportion to the joint positions.
    """
    rng, video_directory = np.random.default_rng(seed), samples / "footage"
    scene_frames = _decode_frames(video_directory / "umi_cup_720p.mp4", 75, min(75 + max_frame_count, 600), image_size)
    wrist_videos = [
        _decode_frames(video_directory / f"wrist_640x480_{name}.mp4", 0, max_frame_count, image_size) for name in "ab"
    ]
    # Each half has shape [rows, 2, joints], with the state before the action.
    halves = [
        half
        for state_and_action in zip(
            load_real_episodes(samples, STATE), load_real_episodes(samples, ACTION), strict=True
        )
        for half in np.array_split(np.stack(state_and_action, axis=1)[..., RIGHT_ARM_COLUMNS], 2)
    ]
    arm_joint_count = len(REACHY_JOINTS) - 1
    pixels_per_radian = rng.normal(0, 0.1 * image_size[0], (arm_joint_count, 2))
    demonstrations = []
    for index in rng.permutation(len(halves)):
        state, action = halves[index].transpose(1, 0, 2)
        frames = {}
        for camera, video in ((WORLD, scene_frames), (WRIST, wrist_videos[index % 2])):
            start = rng.integers(len(video) - len(state))
            frames[camera] = video[start : start + len(state)]
        still_image = np.ascontiguousarray(scene_frames[rng.integers(len(scene_frames))][::-1])
        frames[HAND] = [
            cv2.warpAffine(still_image, np.c_[np.eye(2), shift_px], image_size, borderMode=cv2.BORDER_REFLECT)
            for shift_px in (state - state[0])[:, :arm_joint_count] @ pixels_per_radian
        ]
        demonstrations.append(Demonstration("place the apple in the plate", REACHY_JOINTS, state, action, frames))
    return demonstrations


def write_demonstrations(directory, demonstrations, version="v3.0"):
    """Write a LeRobot dataset to `directory` with Clapboard's writer, and return `directory`."""
    first = demonstrations[0]
    cameras = {camera: CameraShape(images[0].shape[1], images[0].shape[0]) for camera, images in first.frames.items()}
    spec = DatasetSpec(FPS, "test_arm", dict.fromkeys((STATE, ACTION), Column(first.joint_names)), cameras)
    episodes = [
        Episode(
            demonstration.task,
            len(demonstration),
            {STATE: demonstration.state.astype(np.float32), ACTION: demonstration.action.astype(np.float32)},
            {camera: InMemoryClip(images) for camera, images in demonstration.frames.items()},
            held_out=demonstration.held_out,
        )
        for demonstration in demonstrations
    ]
    write_dataset(directory, episodes, spec, version)
    return directory


def write_with_lerobot(directory, demonstrations):
    """Write a dataset to `directory` with LeRobot's own writer and default encoder, and return `directory`."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    first = demonstrations[0]
    joint_feature = {"dtype": "float32", "shape": (len(first.joint_names),), "names": list(first.joint_names)}
    features = {key: dict(joint_feature) for key in (STATE, ACTION)} | {
        camera: {"dtype": "video", "shape": images[0].shape, "names": ["height", "width", "channels"]}
        for camera, images in first.frames.items()
    }
    dataset = LeRobotDataset.create(
        "local/stock", FPS, features, root=directory, streaming_encoding=True, encoder_drop_on_full=False
    )
    for demonstration in demonstrations:
        state, action = np.float32(demonstration.state), np.float32(demonstration.action)
        for row in range(len(demonstration)):
            row_images = {camera: images[row] for camera, images in demonstration.frames.items()}
            dataset.add_frame({STATE: state[row], ACTION: action[row], "task": demonstration.task, **row_images})
        dataset.save_episode()
    dataset.finalize()
    return directory
