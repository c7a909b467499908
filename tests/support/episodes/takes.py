"""Build short recordings and their timelines, and read the times of takes."""

import numpy as np

from clapboard.recording.reader import open_recording
from clapboard.rig.loader import parse_rig
from clapboard.timeline.builder import build_timeline
from tests.support.bags import JOINT_NAMES, RIG_TEXT, START_NS, BagBuilder, make_sample_times


def load_timeline(path, rig_text=None):
    """Return the timeline of the recording at `path`, with `rig_text` or else its embedded rig."""
    recording = open_recording(path)
    return build_timeline(recording, parse_rig(rig_text or recording.rig_text, "the test's rig"))


def build_ten_second_bag(motion=lambda time_s: [time_s, 0]):
    """Return a bag with the topics of RIG_TEXT at 30 Hz and no delay. `motion` gives the state and the action."""
    times_s = make_sample_times(10, 30)
    bag = BagBuilder().add_images("/cam/compressed", times_s, delay_s=0)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, times_s, JOINT_NAMES, motion, delay_s=0)
    return bag


def record_timeline(bag, directory, episodes_section="{}"):
    """Write `bag` as a Clapboard recording, with `episodes_section` added to RIG_TEXT, and return its timeline."""
    return load_timeline(bag.write_recording(directory, f"{RIG_TEXT}episodes: {episodes_section}\n"))


def get_spans_s(takes):
    """Return each take's (start, end) in seconds after START_NS, rounded to 0.01 s."""
    return [tuple(round((time_ns - START_NS) / 1e9, 2) for time_ns in (take.start_ns, take.end_ns)) for take in takes]


def add_depth_images(bag, topic, times_s, encoding="16UC1"):
    """Add a 16-bit depth camera whose image differs at each of `times_s`, and return `bag`."""
    for index, time_s in enumerate(times_s):
        millimeters = np.full((48, 64), 1000 + index, "<u2")
        fields = {"height": 48, "width": 64, "encoding": encoding, "step": 128, "data": millimeters.tobytes()}
        bag.add_stamped_message(topic, "sensor_msgs/msg/Image", time_s, fields)
    return bag
