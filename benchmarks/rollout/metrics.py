"""Measures each trial from the simulator's own positions in a recording."""

from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.episodes.segmentation.marks import replay_marks
from clapboard.messages.protocol.marks import parse_marks
from clapboard.recording.reader import open_recording
from clapboard.rig.features import Source
from clapboard.sim import topics
from clapboard.sim.arm import JOINTS
from clapboard.sim.world import CAMERA_HZ, SUCCESS_RADIUS_M


class Trial(NamedTuple):
    """The measurements of one trial."""

    # Whether the cube ends within SUCCESS_RADIUS_M of the target.
    success: bool
    # From the start until the cube first comes that close. For a failure, it is the whole trial.
    solve_time_s: float
    final_error_mm: float
    # The root mean square over all joints and the whole trial.
    acceleration_rad_s2: float


def read_positions(recording, topic, names):
    """Return the stamps and the [message, name] positions of the JointState `topic`."""
    (stream,) = recording.read_numeric_source(Source(topic=topic, joints=names)).streams
    return stream.times.stamp_ns, stream.values


def measure_trials(recording_directory):
    """Return a Trial for each take of the recording."""
    recording = open_recording(recording_directory)
    marks, _ = parse_marks(recording.read_marks())
    joint_stamps_ns, joints = read_positions(recording, topics.STATE, JOINTS)
    scene_stamps_ns, scenes = read_positions(recording, topics.ENVIRONMENT, topics.ENVIRONMENT_NAMES)
    trials = []
    for take in replay_marks(marks, recording.start_ns, recording.end_ns).takes:
        is_in_take = (take.start_ns <= scene_stamps_ns) & (scene_stamps_ns <= take.end_ns)
        errors_m = np.linalg.norm(scenes[is_in_take, :2] - scenes[is_in_take, 2:], axis=1)
        is_solved = errors_m <= SUCCESS_RADIUS_M
        solved_ns = scene_stamps_ns[is_in_take][is_solved.argmax()] if is_solved[-1] else take.end_ns
        # Sampled at the row rate. A faster rate would mostly measure the steps of a loop that does not interpolate.
        sample_offsets_ns = np.arange(0, take.end_ns - take.start_ns, NS_PER_S / CAMERA_HZ)
        samples = [np.interp(sample_offsets_ns, joint_stamps_ns - take.start_ns, angles) for angles in joints.T]
        accelerations = np.diff(samples, 2) * CAMERA_HZ**2
        trials.append(
            Trial(
                bool(is_solved[-1]),
                float(solved_ns - take.start_ns) / NS_PER_S,
                1000 * float(errors_m[-1]),
                float(np.sqrt(np.mean(accelerations**2))),
            )
        )
    return trials
