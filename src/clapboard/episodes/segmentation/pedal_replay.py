"""Derive marks from a pedal's sensor_msgs/Joy topic, for a bag that was recorded without Clapboard's pedal node."""

import numpy as np

from clapboard.common.arrays import Bools, Ints
from clapboard.devices.pedals.gestures import ButtonEdge, GestureDetector, build_mark
from clapboard.episodes.segmentation.marks import TakeLog
from clapboard.messages.protocol.marks import Mark
from clapboard.recording.reader import Recording
from clapboard.rig.devices import PedalDevice
from clapboard.rig.features import Source
from clapboard.rig.model import Rig


def read_pedal_marks(recording: Recording, rig: Rig) -> list[Mark]:
    """Return the marks that the first `joy` pedal of `rig` with messages would have published."""
    for pedal in rig.devices.values():
        if pedal.type == "pedal" and pedal.kind == "joy" and recording.find_topic(pedal.topic):
            source = Source(topic=pedal.topic, fields=tuple(f"buttons[{button}]" for button in pedal.buttons))
            (stream,) = recording.read_numeric_source(source).streams
            return replay_presses(pedal, stream.times.receive_ns, stream.values != 0)
    return []


def replay_presses(pedal: PedalDevice, receive_ns: Ints, is_pressed: Bools) -> list[Mark]:
    """Return the marks for the [message, button] states `is_pressed`, whose columns are the `buttons` of `pedal`.

    As in the pedal node, the first message is the baseline and is not a press.
    """
    detector, log, buttons = GestureDetector(pedal.buttons, pedal.hold_s), TakeLog(), list(pedal.buttons)
    gestures = []
    for index, column in np.argwhere(is_pressed[1:] != is_pressed[:-1]).tolist():
        edge = ButtonEdge(buttons[column], bool(is_pressed[index + 1, column]), int(receive_ns[index + 1]))
        gestures += detector.process_edge(edge)
    marks = []
    for gesture in [*gestures, *detector.detect_holds(int(receive_ns[-1]))]:
        if mark := build_mark(gesture, is_take_open=log.open_take is not None):
            log.apply_mark(mark)
            marks.append(mark)
    return marks
