"""The export workload: recordings of three 640x480 JPEG cameras of real footage at 30 Hz, and six joints at 100 Hz.

The footage has no joint data, so the joints are sine waves. Each recording holds one marked take.
"""

from functools import partial

import av
import cv2
import numpy as np

from benchmarks.harness import prepare_workload, require_samples
from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.common.names import normalize_topic
from clapboard.messages.protocol.marks import Mark, encode_mark
from clapboard.messages.protocol.topics import MARKS_TOPIC
from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.recording.writer import RecordingWriter

FPS = 30
JOINT_RATE_HZ = 100
WIDTH, HEIGHT = 640, 480
JPEG_QUALITY = 90
# Recorded before and after each take.
MARGIN_FRAME_COUNT = 3
TASK = "move the rook"
# Camera name -> its sample video, and a range of frames without a scene cut.
CAMERAS = {
    "head_cam": ("umi_cup_720p.mp4", range(75, 1040)),
    "wrist_left": ("wrist_640x480_a.mp4", range(775)),
    "wrist_right": ("wrist_640x480_b.mp4", range(762)),
}
JOINT_NAMES = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
JOINT_TOPICS = {"observation.state": "/joint_states", "action": "/joint_command"}
CAMERA_TOPICS = {f"observation.images.{name}": f"/{name}/compressed" for name in CAMERAS}
RIG = "".join(
    [
        f"fps: {FPS}\nfeatures:\n",
        *(f"  {feature}: {{topic: {topic}}}\n" for feature, topic in CAMERA_TOPICS.items()),
        *(f"  {feature}: {{topic: {topic}, joints: {JOINT_NAMES}}}\n" for feature, topic in JOINT_TOPICS.items()),
    ]
)

_FIRST_START_NS = 1_750_000_000 * NS_PER_S
_COMMAND_LEAD_S = 0.05
# Each episode starts this much later in the footage than the previous one, so that their videos differ.
_EPISODE_FRAME_OFFSET = 53


def ensure_recordings(episode_count, duration_s):
    """Return a cached directory of `episode_count` recordings, each with one take of `duration_s`."""
    write_workload = partial(_write_recordings, episode_count=episode_count, duration_s=duration_s)
    return prepare_workload(f"footage-{episode_count}x{duration_s}s", write_workload)


def load_camera_jpegs():
    """Return a list of JPEGs for each of CAMERAS, which can be played in a loop."""
    return [_encode_video_as_jpegs(file_name, frame_range) for file_name, frame_range in CAMERAS.values()]


def build_messages(episode_index, duration_s, camera_jpegs, start_ns):
    """Return one recording's messages as (receive_ns, topic, type_name, fields), in order of arrival."""
    return sorted(_iter_messages(episode_index, duration_s, camera_jpegs, start_ns), key=lambda message: message[0])


def _write_recordings(directory, episode_count, duration_s):
    camera_jpegs = load_camera_jpegs()
    for index in range(episode_count):
        start_ns = _FIRST_START_NS + index * (duration_s + 60) * NS_PER_S
        with RecordingWriter(directory / f"episode_{index:04d}", rig_text=RIG) as writer:
            topic_ids = {}
            for receive_ns, topic, type_name, fields in build_messages(index, duration_s, camera_jpegs, start_ns):
                if topic not in topic_ids:
                    topic_ids[topic] = writer.add_topic(topic, type_name, generate_schema_text(type_name))
                writer.write_message(topic_ids[topic], serialize_message(type_name, fields), receive_ns, receive_ns)


def _encode_video_as_jpegs(file_name, frame_range):
    """Return the frames in `frame_range` forward and then backward, so that a loop has no jump."""
    jpegs = []
    with av.open(str(require_samples() / "footage" / file_name)) as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index in frame_range:
                bgr = cv2.resize(frame.to_ndarray(format="bgr24"), (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
                jpegs.append(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes())
    return jpegs + jpegs[-2:0:-1]


def _iter_messages(episode_index, duration_s, camera_jpegs, start_ns):
    frame_count = duration_s * FPS + 2 * MARGIN_FRAME_COUNT
    for topic, jpegs in zip(CAMERA_TOPICS.values(), camera_jpegs, strict=True):
        for frame_index in range(frame_count):
            stamp_ns = start_ns + frame_index * NS_PER_S // FPS
            data = jpegs[(episode_index * _EPISODE_FRAME_OFFSET + frame_index) % len(jpegs)]
            fields = {"header": {"stamp": stamp_ns}, "format": "jpeg", "data": data}
            yield stamp_ns + 8 * NS_PER_MS, topic, "sensor_msgs/msg/CompressedImage", fields
    angular_frequencies = np.linspace(0.7, 2.3, len(JOINT_NAMES))
    for lead_s, topic in zip((0, _COMMAND_LEAD_S), JOINT_TOPICS.values(), strict=True):
        for sample_index in range(-2, frame_count * JOINT_RATE_HZ // FPS + 2):
            stamp_ns = start_ns + sample_index * NS_PER_S // JOINT_RATE_HZ
            position = np.sin((sample_index / JOINT_RATE_HZ + lead_s) * angular_frequencies + episode_index)
            fields = {"header": {"stamp": stamp_ns}, "name": JOINT_NAMES, "position": position}
            yield stamp_ns + NS_PER_MS, topic, "sensor_msgs/msg/JointState", fields
    for event, frame_index in (("start", MARGIN_FRAME_COUNT), ("stop", frame_count - MARGIN_FRAME_COUNT)):
        stamp_ns = start_ns + frame_index * NS_PER_S // FPS - NS_PER_MS
        text = encode_mark(Mark(event, stamp_ns, TASK if event == "start" else None))
        yield stamp_ns, normalize_topic(MARKS_TOPIC), "std_msgs/msg/String", {"data": text}
