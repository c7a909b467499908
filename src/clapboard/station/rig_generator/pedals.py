"""Recognizes a foot pedal that publishes sensor_msgs/Joy, and whether its presses delimit takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from clapboard.common.arrays import NS_PER_S, Bools, Ints
from clapboard.episodes.segmentation.motion import find_runs
from clapboard.episodes.segmentation.pedal_replay import replay_presses
from clapboard.rig.devices import PedalDevice
from clapboard.station.rig_generator.names import has_any_word
from clapboard.station.rig_generator.numeric.candidates import Column
from clapboard.station.rig_generator.numeric.evidence import MIN_CORRELATION, compute_correlation
from clapboard.station.rig_generator.yaml_writer import RigEntry
from clapboard.station.topic_sample import TopicSample

# The action of each button, in order.
PEDAL_ACTIONS = ("start_stop", "fail", "discard")
# A pedal whose presses are typically longer than this is a clutch or a deadman switch.
MAX_TAP_S = 1.0
_PEDAL_WORDS = {"pedal", "pedals", "foot", "footswitch", "footpedal", "treadle"}


class JoyPedal(NamedTuple):
    """A pedal's device, and what the sample shows of its use."""

    device: RigEntry
    # The number of takes that its presses unambiguously delimit.
    take_count: int
    has_presses: bool


def find_joy_pedal(
    topics: Sequence[TopicSample], grippers: Sequence[Column], exclusion_reasons: dict[str, str]
) -> JoyPedal | None:
    """Return the first Joy topic that is named like a pedal, or has few buttons and no axis in use.

    A gamepad, a clutch and a button that toggles one of `grippers` control the robot, and so cannot mark takes.
    Adds to `exclusion_reasons`.
    """
    for topic in topics:
        if topic.short_type_name != "Joy" or (is_pressed := _read_buttons(topic)) is None:
            continue
        receive_ns = np.array([receive_ns for receive_ns, _ in topic.timed_messages], np.int64)
        pressed_indexes = np.flatnonzero(is_pressed.any(axis=0)).tolist()
        if reason := _find_robot_control(topic, receive_ns, is_pressed.any(axis=1), grippers):
            exclusion_reasons[topic.name] = reason
            continue
        indexes = list(range(is_pressed.shape[1]))
        if len(indexes) > len(PEDAL_ACTIONS) or len(pressed_indexes) == 1:
            # An adapter can have more inputs than pedals.
            indexes = pressed_indexes or [0]
        actions = {str(index): action for index, action in zip(indexes, PEDAL_ACTIONS, strict=False)}
        settings = {"type": "pedal", "kind": "joy", "topic": topic.name, "buttons": actions}
        try:
            pedal = PedalDevice.model_validate(settings)
        except ValidationError:
            exclusion_reasons[topic.name] = "a pedal needs a valid ROS topic name"
            continue
        take_count = 0
        if len(pressed_indexes) == 1 and topic.has_all_payloads:
            take_count = sum(mark.event == "stop" for mark in replay_presses(pedal, receive_ns, is_pressed[:, indexes]))
        reason = "a Joy topic that looks like a pedal"
        comment = "A tap of `start_stop` starts or stops a take. Check the action of each button."
        return JoyPedal(RigEntry(settings, [comment], reason), take_count, bool(pressed_indexes))
    return None


def _read_buttons(topic: TopicSample) -> Bools | None:
    """Return the [message, button] states of the Joy `topic`, or None if it is a gamepad or has no buttons."""
    rows = [message.get("buttons", ()) for message in topic.messages]
    button_count = min(map(len, rows), default=1)
    has_axes = any(np.any(message.get("axes", ())) for message in topic.messages)
    has_pedal_layout = bool(rows) and button_count <= len(PEDAL_ACTIONS) and not has_axes
    if not button_count or not (has_pedal_layout or has_any_word(topic.name, _PEDAL_WORDS)):
        return None
    return np.array([row[:button_count] for row in rows], bool).reshape(-1, button_count)


def _find_robot_control(
    topic: TopicSample, receive_ns: Ints, is_pressed: Bools, grippers: Sequence[Column]
) -> str | None:
    """Return the evidence that the presses `is_pressed` at `receive_ns` control the robot, or None if there is none."""
    presses = find_runs(is_pressed)
    if not len(presses):
        return None
    release_ns = receive_ns[(presses[:, 1] + 1).clip(max=len(receive_ns) - 1)]
    if np.median(release_ns - receive_ns[presses[:, 0]]) > MAX_TAP_S * NS_PER_S:
        return "it is held down for long periods, like a clutch"
    is_toggled = np.searchsorted(presses[:, 0], np.arange(len(receive_ns)), "right") % 2
    toggle = Column("toggle", "", topic, receive_ns=receive_ns, values=is_toggled.astype(float))
    if any(compute_correlation(toggle, gripper) >= MIN_CORRELATION for gripper in grippers):
        return "its presses open and close the gripper"
    return None
