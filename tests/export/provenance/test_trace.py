"""`clapboard trace`, and the sidecar tables that it reads."""

import json

import pyarrow.parquet as pq
import pytest

from clapboard.dataset.sidecar.model import STREAMS_FILE
from tests.support.bags import build_simple_bag, to_timestamp_ns
from tests.support.command import run_clapboard
from tests.support.exports import add_take, export_recordings


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """One episode of the frames 15 to 45 of a 30 Hz camera, with joints at 100 Hz."""
    directory = tmp_path_factory.mktemp("trace")
    recording = add_take(build_simple_bag(2), 0.49, 1.51).write_recording(directory / "session")
    export_recordings([recording], directory / "out")
    return directory / "out"


def test_trace_json_lists_source_messages(dataset_directory):
    trace = json.loads(run_clapboard("trace", dataset_directory, 0, 1, "--json").stdout)
    indices = {stream["topic"]: [message["index"] for message in stream["messages"]] for stream in trace["streams"]}
    assert indices == {"/cam/compressed": [16], "/joint_states": [53, 54], "/command": [53]}
    assert trace["streams"][0]["messages"][0]["stamp_ns"] == to_timestamp_ns(16 / 30)
    assert trace["row_ns"] == to_timestamp_ns(16 / 30)


def test_trace_table_lists_both_interpolated_messages(dataset_directory):
    assert "53, 54" in run_clapboard("trace", dataset_directory, 0, 1).stdout


def test_trace_frame_out_of_range_gives_valid_range(dataset_directory):
    assert "has 0 to 30" in run_clapboard("trace", dataset_directory, 0, 31, status=2).stderr


def test_streams_table_has_every_sample_of_the_episode(dataset_directory):
    state_samples = pq.read_table(dataset_directory / STREAMS_FILE, filters=[("topic", "=", "/joint_states")])
    assert state_samples["message_index"].to_pylist() == list(range(48, 153))
    assert state_samples["values"][2].as_py() == [0.5, -1.0]
