"""Formatting of a generated rig."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard.rig.loader import parse_rig
from clapboard.station.rig_generator.yaml_writer import GeneratedRig, RigEntry, format_rig_yaml

EXPECTED_TEXT = """\
# Review it.
fps: 30
features:
  # One source.
  observation.state:
    topic: /joint_states
    joints: [pan, "no"]
  action:
    # First source.
    - topic: /arm
    # Second source.
    - topic: /gripper
      initial: 0
episodes:
  task_topic: /task
devices:
  # A pedal.
  pedal:
    type: pedal

# Topics that are not used:
#   /rosout: no messages
"""
SPECIAL_NAMES = ["1", "no", "null", "a: b", "~", "x\ny: 1", "#", "a" * 120, "a b " * 40, "\x85", "\u2028"]


def test_comments_precede_their_entries():
    features = {
        "observation.state": [RigEntry({"topic": "/joint_states", "joints": ["pan", "no"]}, ["One source."])],
        "action": [
            RigEntry({"topic": "/arm"}, ["First source."]),
            RigEntry({"topic": "/gripper", "initial": 0}, ["Second source."]),
        ],
    }
    devices = {"pedal": RigEntry({"type": "pedal"}, ["A pedal."])}
    rig = GeneratedRig(["Review it."], 30, features, {"task_topic": "/task"}, devices, {"/rosout": "no messages"})
    assert format_rig_yaml(rig) == EXPECTED_TEXT


@pytest.mark.slow
@given(st.lists(st.text() | st.sampled_from(SPECIAL_NAMES), min_size=1, unique=True))
def test_any_names_round_trip_as_strings(names):
    entry = RigEntry({"topic": "/j", "joints": names}, names)
    features = {"action": [entry], "other": [entry, entry]}
    rig = GeneratedRig(names, 30, features, unused_topics=dict.fromkeys(names, "reason"))
    sources_by_feature = parse_rig(format_rig_yaml(rig), "generated").sources
    assert {source.joints for sources in sources_by_feature.values() for source in sources} == {tuple(names)}
