"""A conventional converter, for comparison: it decodes each message and passes the rows to LeRobot's own writer.

Arguments: CONFIGURATION RECORDINGS OUTPUT. It prints its wall time and CPU time in seconds, excluding imports.
"""

import os
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from mcap.reader import make_reader
from mcap_ros2.decoder import DecoderFactory

from benchmarks import footage

STREAMING_OPTIONS = {"streaming_encoding": True, "encoder_drop_on_full": False}
X264_OPTIONS = {"vcodec": "h264", "preset": "superfast", "crf": 23, "extra_options": {"tune": "psnr", "bf": 0}}
CONFIGURATIONS = {
    "default": {},
    "streaming": STREAMING_OPTIONS,
    "baseline": {**STREAMING_OPTIONS, "rgb_encoder": RGBEncoderConfig(**X264_OPTIONS)},
}


def convert_recordings(configuration, recordings_directory, output_directory):
    """Write one episode per MCAP file, with the writer options `CONFIGURATIONS[configuration]`."""
    image_shape = (footage.HEIGHT, footage.WIDTH, 3)
    video_feature = {"dtype": "video", "shape": image_shape, "names": ["height", "width", "channels"]}
    joint_feature = {"dtype": "float32", "shape": (len(footage.JOINT_NAMES),), "names": footage.JOINT_NAMES}
    features = {key: dict(video_feature) for key in footage.CAMERA_TOPICS}
    features |= {key: dict(joint_feature) for key in footage.JOINT_TOPICS}
    options = CONFIGURATIONS[configuration]
    dataset = LeRobotDataset.create("local/benchmark", footage.FPS, features, root=output_directory, **options)
    for path in sorted(recordings_directory.glob("*/*.mcap")):
        for row in iter_rows(path):
            dataset.add_frame({**row, "task": footage.TASK})
        dataset.save_episode()
    dataset.finalize()


def iter_rows(mcap_path):
    """Between the two marks, yield a row with the latest joint positions whenever every camera has a new image."""
    feature_by_topic = {topic: feature for feature, topic in (footage.CAMERA_TOPICS | footage.JOINT_TOPICS).items()}
    joint_positions, images, is_take_open = {}, {}, False
    with mcap_path.open("rb") as file:
        for _, channel, _, message in make_reader(file, decoder_factories=[DecoderFactory()]).iter_decoded_messages():
            feature = feature_by_topic.get(channel.topic)
            if channel.topic.endswith(footage.MARKS_TOPIC):
                is_take_open = not is_take_open
            elif feature in footage.JOINT_TOPICS:
                joint_positions[feature] = np.array(message.position, np.float32)
            elif feature and is_take_open:
                images[feature] = cv2.imdecode(np.frombuffer(message.data, np.uint8), cv2.IMREAD_COLOR_RGB)
                if len(images) == len(footage.CAMERAS):
                    yield joint_positions | images
                    images = {}


def get_cpu_time_s():
    """Return the CPU time of this process and of its finished children."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


if __name__ == "__main__":
    start_s, start_cpu_s = time.perf_counter(), get_cpu_time_s()
    convert_recordings(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
    print(time.perf_counter() - start_s, get_cpu_time_s() - start_cpu_s)
