"""The recorder with publishers on another host, which is a network namespace behind a link with delay and loss."""

import os
import time

import numpy as np
import pytest

from clapboard.recording.reader import open_recording
from tests.support.emulators.network import open_link
from tests.support.recorder_load.harness import start_load, start_program, stop_load
from tests.support.recorder_load.programs import JOINT_TOPICS, JOINTS
from tests.support.ros import wait_until

pytestmark = pytest.mark.ros
RATE_HZ, DELAY_S = 50, 0.02
RIG_TEXT = f"""fps: 30
features:
  observation.state: {{topic: {JOINT_TOPICS[0]}, joints: {JOINTS}}}
  action: {{topic: {JOINT_TOPICS[1]}, joints: {JOINTS}}}
"""


def test_recorder_over_lossy_link_stores_loss_counts_and_arrival_times(ros, tmp_path):
    rig_path = tmp_path / "rig.yaml"
    rig_path.write_text(RIG_TEXT)
    # Real Cyclone DDS has none of the metadata that the emulation of Humble passes on.
    names = ["native", "cyclone", "humble"] if "fastrtps" in os.environ["RMW_IMPLEMENTATION"] else ["native"]
    with open_link(DELAY_S, JOINTS[0].encode()) as link:
        # The two namespaces have no other interface, so discovery reaches only each other.
        station, robot = ((*host.command_prefix, "env", "ROS_AUTOMATIC_DISCOVERY_RANGE=SUBNET") for host in link.hosts)
        recorders = [
            start_program(ros, "record_with_emulation", station, rig=rig_path, folder=tmp_path / name, middleware=name)
            for name in names
        ]
        publisher = start_load(ros, command_prefix=robot, cameras=False, joint_hz=RATE_HZ, subscribers=len(names))
        for recorder in recorders:
            recorder.wait_for_output("Ready")
        link.loss_fraction = 0.2
        wait_until(lambda: link.dropped_count >= 50, "dropped frames")
        link.loss_fraction = 0
        # An inferred count includes a loss only after some further messages.
        time.sleep(0.5)
        stop_load(publisher)
        for recorder in recorders:
            assert "is losing messages" in recorder.stop()

    for name in names:
        recording = open_recording(tmp_path / name)
        is_inferred = recording.session_records["clapboard_middleware"]["loss_counts"] == "publish_times"
        assert any(topic.lost_count for topic in recording.topics.values())
        for topic in map(recording.get_topic, JOINT_TOPICS):
            times = topic.times
            missing_count = round(np.ptp(times.stamp_ns) / 1e9 * RATE_HZ) + 1 - len(times)
            # An inferred count misses a loss that coincides with a delay of the publisher on a busy computer.
            assert topic.lost_count == pytest.approx(missing_count, rel=0.3 if is_inferred else 0)
            assert (times.receive_ns - times.stamp_ns).min() >= DELAY_S * 1e9
