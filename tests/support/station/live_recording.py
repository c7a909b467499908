"""Writes a synthetic recording step by step, as the recorder does, and polls it with a `RecordingMonitor`."""

import numpy as np

from clapboard.episodes.evaluation import evaluate_takes
from clapboard.episodes.feature_selection import select_exported_features
from clapboard.messages.serializer import generate_schema_text
from clapboard.recording.reader import open_recording
from clapboard.recording.writer import RecordingWriter
from clapboard.rig.loader import parse_rig
from clapboard.station.console.recording_monitor import RecordingMonitor
from clapboard.station.console.take_validation import INCLUDE_POLICY_TAKES
from clapboard.timeline.builder import build_timeline
from tests.support.bags import (
    JOINT_NAMES,
    RIG_TEXT,
    BagBuilder,
    encode_jpeg,
    make_numbered_image,
    make_sample_times,
    to_timestamp_ns,
)

CAMERA_TOPIC = "/cam/compressed"
JPEG_IMAGES = [encode_jpeg(make_numbered_image(number)) for number in range(7)]


def build_session(duration_s, dropout_s=(0, 0), freeze_s=(0, 0), has_command=True, rate_hz=30):
    """Return a bag for RIG_TEXT. The camera sends nothing within `dropout_s` and one image within `freeze_s`."""
    bag, image_index = BagBuilder(), 0
    times_s = make_sample_times(duration_s, rate_hz)
    for time_s in times_s:
        if not freeze_s[0] < time_s < freeze_s[1]:
            image_index = (image_index + 1) % len(JPEG_IMAGES)
        if not dropout_s[0] < time_s < dropout_s[1]:
            fields = {"format": "jpeg", "data": JPEG_IMAGES[image_index]}
            bag.add_stamped_message(CAMERA_TOPIC, "sensor_msgs/msg/CompressedImage", time_s, fields)
    for topic in ["/joint_states", "/command"] if has_command else ["/joint_states"]:
        bag.add_joint_states(topic, times_s, JOINT_NAMES, lambda time_s: [np.sin(time_s), 0])
    return bag


def add_take(bag, start_s, end_s):
    """Add the marks of a successful take to `bag`, and return the bag."""
    return bag.add_mark(start_s, "start", task="wave").add_mark(end_s, "stop")


def write_incrementally(bag, directory, rig_text=RIG_TEXT, flush_period_s=0.2, **writer_options):
    """Write `bag` to `directory`. After each flush, yield the time in seconds up to which it has been written."""
    with RecordingWriter(directory, rig_text, **writer_options) as writer:
        topic_ids, flush_s = {}, flush_period_s
        for receive_ns, topic, payload in sorted(bag.messages, key=lambda message: message[0]):
            while receive_ns > to_timestamp_ns(flush_s):
                writer.flush()
                yield flush_s
                flush_s += flush_period_s
            if topic not in topic_ids:
                topic_ids[topic] = writer.add_topic(topic, bag.types[topic], generate_schema_text(bag.types[topic]))
            writer.write_message(topic_ids[topic], payload, receive_ns, receive_ns)


def monitor_recording(bag, directory, rig_text=RIG_TEXT, **options):
    """Write `bag` incrementally, poll it after each flush, and return the updates by flush time in seconds."""
    monitor = RecordingMonitor(directory, parse_rig(rig_text, "rig"))
    flush_times_s = write_incrementally(bag, directory, rig_text, **options)
    return {time_s: monitor.poll_recording(to_timestamp_ns(time_s)) for time_s in flush_times_s}


def get_final_reasons(updates):
    """Return each take's last exclusion reason in the result of `monitor_recording`. None means accepted."""
    validations = {start_ns: value for update in updates.values() for start_ns, value in update.validations.items()}
    return [validation.exclusion_reason for validation in validations.values()]


def compute_export_reasons(directory, rig_text=RIG_TEXT):
    """Return each take's exclusion reason from evaluating the complete recording, as export does."""
    recording = open_recording(directory)
    features = select_exported_features(recording, parse_rig(rig_text, "rig"))
    takes = evaluate_takes(build_timeline(recording, features.timeline_rig), features, rules=INCLUDE_POLICY_TAKES).takes
    return [take.exclusion.message if take.exclusion else None for take in takes]
