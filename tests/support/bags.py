"""Builds small recordings for tests. Times are in seconds after START_NS.

bag = BagBuilder()
bag.add_images("/cam", make_sample_times(2, 30))
bag.add_joint_states("/joint_states", make_sample_times(2, 100), ["a", "b"], lambda time_s: [time_s, -time_s])
bag.add_mark(0.5, "start", task="wave")
bag.add_mark(1.5, "stop", success=True)
directory = bag.write_recording(tmp_path / "take", rig_text=RIG_TEXT)
"""

import json
from collections import Counter
from typing import NamedTuple

import cv2
import numpy as np
from mcap.writer import Writer

from clapboard.messages.serializer import generate_schema_text, serialize_message

START_NS = 1_750_000_000 * 10**9
JOINT_NAMES = ["a", "b"]
# The rig of `build_simple_bag`.
RIG_TEXT = """\
fps: 30
features:
  observation.images.world: {topic: /cam/compressed}
  observation.state: {topic: /joint_states, joints: [a, b]}
  action: {topic: /command, joints: [a, b]}
"""


class BagMessage(NamedTuple):
    """One serialized message of a BagBuilder."""

    receive_ns: int
    topic: str
    payload: bytes


def to_timestamp_ns(seconds):
    """Convert `seconds` after START_NS to nanoseconds since the epoch."""
    return START_NS + round(seconds * 1e9)


def make_sample_times(end_s, rate_hz, start_s=0.0):
    """Return times at `rate_hz` from `start_s` to `end_s`, both inclusive."""
    return start_s + np.arange(int((end_s - start_s) * rate_hz + 1e-6) + 1) / rate_hz


def encode_jpeg(rgb):
    """Return the RGB array `rgb` as JPEG bytes of quality 95."""
    return cv2.imencode(".jpg", np.ascontiguousarray(rgb[..., ::-1]), [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes()


def make_numbered_image(frame, width=64, height=48):
    """Return an RGB image that shows the low 8 bits of `frame` as vertical bars, for `read_image_number`."""
    bits = (frame >> (np.arange(width) * 8 // width)) & 1
    return np.broadcast_to((40 + 170 * bits).astype(np.uint8)[None, :, None], (height, width, 3)).copy()


def read_image_number(rgb):
    """Return the frame number that `make_numbered_image` drew into `rgb`."""
    bars = np.array_split(np.asarray(rgb).mean(axis=(0, 2)), 8)
    return sum(int(bar.mean() > 125) << bit for bit, bar in enumerate(bars))


def make_noise_image(seed, width=80, height=60):
    """Return an RGB image of random pixels, which does not compress."""
    return np.random.default_rng(seed).integers(0, 255, (height, width, 3), np.uint8)


class BagBuilder:
    """Collects messages in any order, and writes them sorted by receive time. Each `add_` method returns the builder.

    `definitions` maps the names of custom types to their .msg text.
    """

    def __init__(self, definitions=None):
        self.definitions = definitions
        # Type names by topic.
        self.types = {}
        self.messages = []

    def add_message(self, topic, type_name, time_s, fields):
        """Add a message that is received at `time_s`. `fields` is a mapping for `serialize_message`, or bytes."""
        self.types[topic] = type_name
        payload = fields if isinstance(fields, bytes) else serialize_message(type_name, fields, self.definitions)
        self.messages.append(BagMessage(to_timestamp_ns(time_s), topic, payload))
        return self

    def add_stamped_message(self, topic, type_name, time_s, fields, delay_s=0.001, stamp_offset_s=0.0):
        """Add a message that is captured at `time_s` and received `delay_s` later.

        Its header stamp is `time_s + stamp_offset_s`, or zero if `stamp_offset_s` is None.
        """
        stamp_ns = 0 if stamp_offset_s is None else to_timestamp_ns(time_s + stamp_offset_s)
        return self.add_message(topic, type_name, time_s + delay_s, {"header": {"stamp": stamp_ns}, **fields})

    def add_joint_states(self, topic, times_s, names, values, field="position", **timing):
        """Add a JointState at each of `times_s`. `values` has one row per time, or is a function of the time."""
        for index, time_s in enumerate(times_s):
            fields = {"name": list(names), field: values(time_s) if callable(values) else values[index]}
            self.add_stamped_message(topic, "sensor_msgs/msg/JointState", time_s, fields, **timing)
        return self

    def add_images(self, topic, times_s, make_image=make_numbered_image, raw=False, **timing):
        """Add a JPEG frame, or an rgb8 one if `raw`, at each of `times_s`. `make_image` maps a frame index to RGB."""
        for frame, time_s in enumerate(times_s):
            rgb = make_image(frame)
            if raw:
                height, width = rgb.shape[:2]
                fields = {"height": height, "width": width, "encoding": "rgb8", "step": 3 * width, "data": rgb}
                self.add_stamped_message(topic, "sensor_msgs/msg/Image", time_s, fields, **timing)
            else:
                fields = {"format": "jpeg", "data": encode_jpeg(rgb)}
                self.add_stamped_message(topic, "sensor_msgs/msg/CompressedImage", time_s, fields, **timing)
        return self

    def add_scalar(self, topic, time_s, value):
        """Add a std_msgs Bool, Int32, Float64 or String, according to the type of `value`."""
        name = {bool: "Bool", int: "Int32", float: "Float64", str: "String"}[type(value)]
        return self.add_message(topic, f"std_msgs/msg/{name}", time_s, {"data": value})

    def add_mark(self, time_s, event, **details):
        """Add a mark for `event` at `time_s`, with `details` as its other JSON keys."""
        text = json.dumps({"event": event, "stamp_ns": to_timestamp_ns(time_s), **details})
        return self.add_scalar("/clapboard/marks", time_s, text)

    def get_sorted_messages(self):
        """Return the messages by receive time, with ties in the order that they were added."""
        return sorted(self.messages, key=lambda message: message[0])

    def write_recording(self, directory, rig_text=RIG_TEXT, **writer_options):
        """Write the messages as Clapboard's recorder does, and return `directory`."""
        from clapboard.recording.writer import RecordingWriter

        sequence_numbers = Counter()
        with RecordingWriter(directory, rig_text=rig_text, **writer_options) as writer:
            topic_ids = {
                topic: writer.add_topic(topic, type_name, generate_schema_text(type_name, self.definitions))
                for topic, type_name in self.types.items()
            }
            for receive_ns, topic, payload in self.get_sorted_messages():
                sequence_numbers[topic] += 1
                writer.write_message(topic_ids[topic], payload, receive_ns, receive_ns, sequence_numbers[topic])
        return directory

    def write_external_mcap(self, path, sort_by_time=True, **writer_options):
        """Write a bare MCAP file without a rig, using the `mcap` package's writer, and return `path`.

        Without `sort_by_time`, the messages are written in the order that they were added.
        """
        with path.open("wb") as file:
            writer = Writer(file, **writer_options)
            writer.start(profile="ros2")
            channel_ids = {}
            for topic, type_name in self.types.items():
                schema_text = generate_schema_text(type_name, self.definitions)
                schema_id = writer.register_schema(type_name, "ros2msg", schema_text.encode())
                channel_ids[topic] = writer.register_channel(topic, "cdr", schema_id)
            for receive_ns, topic, payload in self.get_sorted_messages() if sort_by_time else self.messages:
                writer.add_message(channel_ids[topic], receive_ns, payload, receive_ns)
            writer.finish()
        return path


def build_simple_bag(duration_s=3.0, motion=lambda time_s: [time_s, -2 * time_s]):
    """Return the topics of RIG_TEXT without marks: numbered frames at 30 Hz, `motion` as state and action at 100 Hz."""
    bag = BagBuilder().add_images("/cam/compressed", make_sample_times(duration_s, 30))
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, make_sample_times(duration_s, 100), JOINT_NAMES, motion)
    return bag
