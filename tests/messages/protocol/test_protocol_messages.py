"""The JSON keys of Clapboard's own messages, their handling of malformed input, and derived topic names."""

import json

import pytest

from clapboard.errors import ClapboardError
from clapboard.messages.protocol.control import ControlState, encode_control_state, parse_control_state
from clapboard.messages.protocol.follower_status import FollowerStatus, encode_follower_status, parse_follower_status
from clapboard.messages.protocol.recorder_status import (
    RecorderFault,
    RecorderStatus,
    encode_recorder_status,
    parse_recorder_status,
)
from clapboard.messages.protocol.topics import get_camera_info_topic

NON_OBJECTS = ["", "text", "null", "7", "[]", '"driver"', "[" * 100_000]


def shorten_id(text):
    return text[:40]


def test_control_state_encodes_to_documented_json():
    state = ControlState(control_source="policy", control_epoch=3, since_ns=5, mode="holding", reason="é")
    text = '{"driver": "policy", "turn": 3, "since_ns": 5, "mode": "holding", "reason": "é"}'
    assert encode_control_state(state) == text
    assert parse_control_state(text) == state


def test_parse_control_state_coerces_values_and_ignores_unknown_keys():
    state = parse_control_state('{"driver": "operator", "turn": "3", "since_ns": 5.9, "mode": 1, "extra": []}')
    assert state == ControlState(control_source="operator", control_epoch=3, since_ns=5, mode="1", reason="")


@pytest.mark.parametrize(
    "text",
    [
        *NON_OBJECTS,
        '{"driver": "robot", "turn": 1, "since_ns": 1}',
        '{"driver": "policy", "turn": null, "since_ns": 1}',
        '{"driver": "policy", "turn": 1, "since_ns": Infinity}',
        '{"control_source": "policy", "control_epoch": 1, "since_ns": 1}',
    ],
    ids=shorten_id,
)
def test_parse_control_state_with_malformed_text_raises(text):
    with pytest.raises(ClapboardError, match="only the arbiter may publish"):
        parse_control_state(text)


def test_follower_status_encodes_to_documented_json():
    status = FollowerStatus(arm_name="left", command_topic="leader/joint_states", mode="ramping")
    text = '{"arm": "left", "commands": "leader/joint_states", "mode": "ramping"}'
    assert encode_follower_status(status) == text
    assert parse_follower_status(text) == status


@pytest.mark.parametrize(
    "text",
    [*NON_OBJECTS, '{"arm": "a", "commands": "c", "mode": "flying"}', '{"arm": "a", "mode": "holding"}'],
    ids=shorten_id,
)
def test_parse_follower_status_with_malformed_text_returns_none(text):
    assert parse_follower_status(text) is None


def test_recorder_status_encodes_to_documented_json():
    fault = RecorderFault(code="timed_out", topic="/a", message="/a has stopped sending.")
    status = RecorderStatus(directory="out", written_counts={"/a": 2}, timed_out_topics=["/a"], faults=[fault])
    text = encode_recorder_status(status)
    assert json.loads(text) == {
        "format_version": 1,
        "folder": "out",
        "recording": True,
        "written": {"/a": 2},
        "lost": {},
        "written_bytes": 0,
        "disk_seconds_left": None,
        "silent": ["/a"],
        "flushed_ns": 0,
        "faults": [{"code": "timed_out", "topic": "/a", "message": "/a has stopped sending."}],
        "trouble": ["/a has stopped sending."],
    }
    assert parse_recorder_status(text) == status


def test_recorder_status_with_undecodable_directory_round_trips():
    status = RecorderStatus(directory="caf\udce9")
    assert parse_recorder_status(encode_recorder_status(status)) == status


def test_parse_recorder_status_without_faults_uses_trouble():
    status = parse_recorder_status('{"format_version": 1, "folder": "out", "trouble": ["Low."], "opening_marks": []}')
    assert status.faults == [RecorderFault(code="unknown", message="Low.")]


def test_parse_recorder_status_accepts_unknown_fault_code():
    text = '{"format_version": 1, "folder": "out", "faults": [{"code": "new", "message": "Low."}]}'
    assert parse_recorder_status(text).fault_messages == ["Low."]


def test_parse_recorder_status_with_newer_version_raises():
    with pytest.raises(ClapboardError, match="format version 2"):
        parse_recorder_status('{"format_version": 2, "folder": "out"}')


@pytest.mark.parametrize("text", [*NON_OBJECTS, '{"format_version": 1}', '{"folder": "out"}'], ids=shorten_id)
def test_parse_recorder_status_with_malformed_text_raises(text):
    with pytest.raises(ClapboardError, match="is not a recorder status"):
        parse_recorder_status(text)


@pytest.mark.parametrize("topic", ["cam/image_raw", "cam/image_raw/compressed", "cam/compressed", "cam"])
def test_camera_info_topic_is_sibling_of_image_topic(topic):
    assert get_camera_info_topic(topic) == "cam/camera_info"
