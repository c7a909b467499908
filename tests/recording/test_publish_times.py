"""The correction of log times by publish times."""

import numpy as np
import pytest

from clapboard.messages.protocol.recording_format import MIDDLEWARE_NAME
from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.recording.publish_times import correct_log_times
from clapboard.recording.reader import open_recording
from clapboard.recording.writer import RecordingWriter

COMMAND_TYPE, POLL_PERIOD_NS = "std_msgs/msg/Float64MultiArray", 50_300_000
ARRIVAL_NS = 1_800_000_000 * 10**9 + np.arange(1000) * 10_000_000
POLLED_NS = -(-ARRIVAL_NS // POLL_PERIOD_NS) * POLL_PERIOD_NS
ELAPSED_NS = ARRIVAL_NS - ARRIVAL_NS[0]


def write_commands(directory, publish_ns, middleware_record):
    payload = serialize_message(COMMAND_TYPE, {"data": [0.0]})
    with RecordingWriter(directory, is_clapboard_recording=False) as writer:
        writer.write_metadata(MIDDLEWARE_NAME, middleware_record)
        topic_id = writer.add_topic("/command", COMMAND_TYPE, generate_schema_text(COMMAND_TYPE))
        for times_ns in zip(POLLED_NS, publish_ns, strict=True):
            writer.write_message(topic_id, payload, *times_ns)
    return open_recording(directory).topics["/command"].times.receive_ns


@pytest.mark.parametrize(
    "publish_ns", [ARRIVAL_NS, ARRIVAL_NS - 3600 * 10**9 + ELAPSED_NS // 20_000], ids=["same clock", "other clock"]
)
def test_topic_with_polled_log_times_has_arrival_times(tmp_path, publish_ns):
    assert np.abs(write_commands(tmp_path, publish_ns, {}) - ARRIVAL_NS).max() < 2_000_000


def test_topic_with_measured_receive_times_is_unchanged(tmp_path):
    assert (write_commands(tmp_path, ARRIVAL_NS, {"receive_times": "arrival"}) == POLLED_NS).all()


@pytest.mark.parametrize(
    ("log_ns", "publish_ns"),
    [
        (POLLED_NS, POLLED_NS),
        (POLLED_NS, 0 * ARRIVAL_NS),
        (POLLED_NS, ELAPSED_NS // 2),
        (POLLED_NS, ARRIVAL_NS + 200_000_000 * (ELAPSED_NS > 5 * 10**9)),
        (ARRIVAL_NS + np.random.default_rng(0).integers(500_000, size=1000), ARRIVAL_NS),
        (ARRIVAL_NS, ARRIVAL_NS - np.random.default_rng(0).integers(8_000_000, size=1000)),
    ],
    ids=["copies", "missing", "simulated time", "clock step", "precise log times", "irregular publish times"],
)
def test_correct_log_times_without_better_publish_times_returns_none(log_ns, publish_ns):
    assert correct_log_times(log_ns, publish_ns) is None
