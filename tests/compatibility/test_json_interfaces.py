"""JSON output and topic messages keep the keys and values of release 0.1.0."""

import json

import pytest

from clapboard.messages.protocol.control import encode_control_state, parse_control_state
from clapboard.messages.protocol.follower_status import encode_follower_status, parse_follower_status
from clapboard.messages.protocol.marks import encode_mark, parse_mark
from clapboard.messages.protocol.recorder_status import encode_recorder_status, parse_recorder_status
from clapboard.station.console.state import encode_request, encode_state, parse_request, parse_state
from tests.support.command import run_clapboard
from tests.support.json_values import assert_contains

# Sentences for people may be reworded, and paths depend on the location of the files.
VARIABLE_KEYS = {"message", "advice", "note", "notes", "recording_path"}


@pytest.mark.parametrize(
    "arguments",
    [("inspect", "recording"), ("check", "lerobot_v3", "--workers", 1), ("trace", "lerobot_v3", 1, 5)],
    ids=lambda arguments: arguments[0],
)
def test_json_output_has_the_released_values(release, arguments):
    expected = json.loads((release / "json" / f"{arguments[0]}.json").read_text())
    assert_contains(json.loads(run_clapboard(*arguments, "--json").stdout), expected, VARIABLE_KEYS)


@pytest.mark.ros
def test_doctor_json_has_the_released_findings(release, ros):
    with (release / "actual.json").open("w") as output:
        ros.start_clapboard("doctor", "--rig", "rig.yaml", "--seconds", 1, "--json", stdout=output).finish(1)
    actual, expected = (
        # The other findings describe the computer.
        [finding for finding in json.loads(path.read_text())["findings"] if finding["subject"].startswith("/c")]
        for path in (release / "actual.json", release / "json/doctor.json")
    )
    assert expected
    assert_contains(actual, expected, VARIABLE_KEYS)


@pytest.mark.parametrize(
    ("name", "parse", "encode"),
    [
        ("console", parse_state, encode_state),
        ("console_request", parse_request, encode_request),
        ("recorder", parse_recorder_status, encode_recorder_status),
        ("followers", parse_follower_status, encode_follower_status),
        ("control", parse_control_state, encode_control_state),
        ("mark", lambda text: parse_mark(text, json.loads(text)["stamp_ns"]), encode_mark),
    ],
)
def test_released_topic_message_round_trips(release, name, parse, encode):
    text = (release / "topics" / f"{name}.json").read_text()
    expected = json.loads(text)
    # This key was never documented or read.
    expected.pop("opening_marks", None)
    assert_contains(json.loads(encode(parse(text))), expected)


def test_parse_state_has_an_attribute_for_each_documented_key(release):
    text = (release / "topics/console.json").read_text()
    state, expected = parse_state(text), json.loads(text)
    for key in ("state", "task", "task_kept", "task_target", "kept", "target", "elapsed_s", "meta", "alerts", "driver"):
        assert getattr(state, key) == expected[key]
    assert {key: getattr(state.takes[0], key) for key in expected["takes"][0]} == expected["takes"][0]
    assert {key: getattr(state.streams[0], key) for key in expected["streams"][0]} == expected["streams"][0]
