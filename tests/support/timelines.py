"""Timelines of bags that tests build."""

import numpy as np

from clapboard.recording.reader import open_recording
from clapboard.rig.loader import parse_rig
from clapboard.timeline.builder import build_timeline
from tests.support.bags import RIG_TEXT

# The camera feature of RIG_TEXT.
CAMERA = "observation.images.world"


def compute_wave(time_s):
    """Return two smoothly moving joint positions at `time_s`."""
    return [np.sin(3 * time_s), np.cos(2 * time_s)]


def load_timeline(path, rig_text=RIG_TEXT):
    """Return the timeline of the recording at `path` under the rig `rig_text`."""
    return build_timeline(open_recording(path), parse_rig(rig_text, "rig"))


def build_bag_timeline(bag, directory, rig_text=RIG_TEXT):
    """Write the BagBuilder `bag` into `directory`, and return its timeline under the rig `rig_text`."""
    return load_timeline(bag.write_recording(directory / "bag", rig_text=rig_text), rig_text)
