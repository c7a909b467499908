"""Convert the episodes of a LeRobot dataset to one recording each, as if a station had recorded them."""

import json
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import xxhash

from benchmarks.harness import prepare_workload
from clapboard import open_dataset
from clapboard.common.names import ACTION, STATE
from tests.support.bags import BagBuilder

JPEG_QUALITY = 90
CAMERA_DELAY_S = 0.005
# Added to the cameras' timestamps and arrivals in the shifted recordings. It is no multiple of a usual frame period.
INJECTED_SHIFT_MS = 57
# The time from the start of one recording to the start of the next.
RECORDING_INTERVAL_S = 3600
JOINT_TOPICS = {STATE: "/joint_states", ACTION: "/command"}


class EpisodeRecordings(NamedTuple):
    """The recording of one episode, and its copy with INJECTED_SHIFT_MS more latency."""

    original: Path
    shifted: Path


def ensure_recordings(dataset_directory):
    """Return an `EpisodeRecordings` for each episode of the dataset. They are cached."""
    dataset = open_dataset(dataset_directory.resolve())
    digest = xxhash.xxh32_hexdigest(f"{dataset.entries} {JPEG_QUALITY} {CAMERA_DELAY_S} {INJECTED_SHIFT_MS}".encode())
    names = [f"episode_{entry.index:06d}" for entry in dataset.entries]

    def write_recordings(directory):
        for index, name in enumerate(names):
            jpegs = {camera: _encode_jpegs(dataset.get_clip(index, camera)) for camera in _list_cameras(dataset)}
            for variant, shift_s in (("original", 0), ("shifted", INJECTED_SHIFT_MS / 1000)):
                bag = _build_bag(dataset, index, jpegs, shift_s)
                bag.write_recording(directory / variant / name, _build_rig_text(dataset))

    directory = prepare_workload(f"episodes-{dataset.directory.name}-{digest}", write_recordings)
    return [EpisodeRecordings(directory / "original" / name, directory / "shifted" / name) for name in names]


def _list_cameras(dataset):
    return [camera for camera, shape in dataset.spec.cameras.items() if not shape.depth]


def _build_rig_text(dataset):
    features = {camera: {"topic": f"/camera_{index}"} for index, camera in enumerate(_list_cameras(dataset))}
    features |= {feature: {"topic": topic} for feature, topic in JOINT_TOPICS.items()}
    return json.dumps({"fps": dataset.spec.fps, "features": features})


def _encode_jpegs(clip):
    options = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY]
    return [
        cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), options)[1].tobytes() for rgb in clip.rgb_frames()
    ]


def _build_bag(dataset, index, jpegs, shift_s):
    """Return episode `index` as one take. A row's messages are stamped with its time, and images `shift_s` later."""
    times_s = index * RECORDING_INTERVAL_S + np.arange(dataset.entries[index].length) / dataset.spec.fps
    bag, values = BagBuilder(), dataset.values(index)
    for camera_index, camera_jpegs in enumerate(jpegs.values()):
        for time_s, jpeg in zip(times_s + shift_s, camera_jpegs, strict=True):
            fields = {"format": "jpeg", "data": jpeg}
            topic = f"/camera_{camera_index}"
            bag.add_stamped_message(topic, "sensor_msgs/msg/CompressedImage", time_s, fields, CAMERA_DELAY_S)
    for feature, topic in JOINT_TOPICS.items():
        bag.add_joint_states(topic, times_s, dataset.spec.columns[feature].names, values[feature])
    # The margins leave room for any measured latency.
    return bag.add_mark(times_s[0] + 0.5, "start", task="task").add_mark(times_s[-1] - 0.5, "stop")
