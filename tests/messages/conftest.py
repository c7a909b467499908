import pytest

from clapboard.recording.reader import open_recording
from clapboard.rig.features import Source
from tests.support.bags import BagBuilder

CONTROL_DEFINITIONS = {
    "control_msgs/msg/State": "string[] joint_names\ntrajectory_msgs/JointTrajectoryPoint reference",
    "control_msgs/msg/Dynamic": "std_msgs/Header header\nstring[] joint_names\ncontrol_msgs/Values[] interface_values",
    "control_msgs/msg/Values": "string[] interface_names\nfloat64[] values",
}


@pytest.fixture
def read_source(tmp_path):
    """A function that records `messages` on /arm/topic at 2 Hz, and reads them as the source given by keywords."""

    def record_and_read(type_name, messages, **source_keys):
        bag = BagBuilder(CONTROL_DEFINITIONS if type_name in CONTROL_DEFINITIONS else None)
        for index, message in enumerate(messages):
            bag.add_message("/arm/topic", type_name, index / 2, message)
        recording = open_recording(bag.write_external_mcap(tmp_path / "bag.mcap"))
        return recording.read_numeric_source(Source(topic="/arm/topic", **source_keys))

    return record_and_read
