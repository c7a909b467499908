"""Marks whose `stamp_ns` comes from another clock, through export."""

import json

import pytest

from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.errors import ClapboardError
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import parse_rig
from clapboard.station.console.take_validation import validate_takes
from tests.support.bags import RIG_TEXT, BagMessage, build_simple_bag, to_timestamp_ns
from tests.support.exports import export_recordings

# A successful take, and then a failed one.
MARKS = [(0.2, "start", True), (1.2, "stop", True), (1.4, "start", True), (2.2, "stop", False)]
PEDAL = "devices: {pedal: {type: pedal, kind: joy, topic: /joy, buttons: {0: start_stop}}}"


def record_marks(directory, offset_s=0.0, delays_s=(0, 0, 0, 0), rig_section=""):
    """Write MARKS, stamped by a clock that is `offset_s` ahead and delivered `delays_s` late."""
    bag = build_simple_bag(2.5)
    for (time_s, event, success), delay_s in zip(MARKS, delays_s, strict=True):
        mark = {"event": event, "success": success, "stamp_ns": to_timestamp_ns(time_s + offset_s)}
        bag.add_scalar("/clapboard/marks", time_s + delay_s + 0.001, json.dumps(mark))
    return bag.write_recording(directory, rig_text=RIG_TEXT + rig_section)


@pytest.mark.parametrize(
    "options",
    [
        {"offset_s": 3},
        {"offset_s": 0.05},
        {"offset_s": -60},
        {"offset_s": -3, "rig_section": "episodes: {mark_clock: foreign}"},
        {"delays_s": [0.6] * 4, "rig_section": "episodes: {mark_clock: shared}"},
        {"delays_s": [0.4] * 4, "rig_section": PEDAL},
        {"delays_s": [1.5, 0.5, 0.9, 0.1]},
    ],
    ids=str,
)
def test_export_with_offset_or_late_marks_has_the_true_take(tmp_path, options):
    export_recordings([record_marks(tmp_path / "take", **options)], tmp_path / "dataset")
    (episode,) = read_sidecar(tmp_path / "dataset").episodes
    assert episode.take_span_ns == pytest.approx([to_timestamp_ns(0.2), to_timestamp_ns(1.2)], rel=0, abs=8e6)


@pytest.mark.parametrize("offset_s", [0, -2])
def test_export_with_marks_as_late_as_the_streams_has_the_true_take(tmp_path, offset_s):
    """Two stalls of 0.6 s delay all messages, including both marks. One clock stamps the marks and the streams."""
    bag = build_simple_bag(8)
    for time_s, event in ((2, "start"), (5, "stop")):
        bag.add_mark(time_s, event)

    def delay_message(receive_ns, topic, payload):
        for start_s in (1.99, 4.99):
            if to_timestamp_ns(start_s) <= receive_ns < to_timestamp_ns(start_s + 0.6):
                receive_ns = to_timestamp_ns(start_s + 0.6)
        return BagMessage(receive_ns - round(offset_s * 1e9), topic, payload)

    bag.messages = [delay_message(*message) for message in bag.get_sorted_messages()]
    export_recordings([bag.write_recording(tmp_path / "take")], tmp_path / "dataset")
    (episode,) = read_sidecar(tmp_path / "dataset").episodes
    expected_ns = [to_timestamp_ns(time_s - offset_s) for time_s in (2, 5)]
    assert episode.take_span_ns == pytest.approx(expected_ns, rel=0, abs=8e6)


@pytest.mark.parametrize("offset_s", [-0.3, -3])
def test_export_with_steadily_late_marks_raises_as_the_console_predicts(tmp_path, offset_s):
    recording = record_marks(tmp_path / "take", offset_s)
    with pytest.raises(ClapboardError, match="mark_clock: foreign"):
        export_recordings([recording], tmp_path / "dataset")
    start_ns = to_timestamp_ns(0.2 + offset_s)
    validations = validate_takes(open_recording(recording), parse_rig(RIG_TEXT, "rig"), [start_ns])
    assert "mark_clock" in validations[start_ns].exclusion_reason
