"""Debouncing, gesture detection, and the mark for each gesture."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard.devices.pedals.gestures import ButtonEdge, Debouncer, Gesture, GestureDetector, build_mark
from clapboard.messages.protocol.marks import Mark

NS_PER_MS = 1_000_000
BOUNCE_DURATIONS_MS = st.lists(st.integers(1, 10), max_size=4)


@given(st.lists(st.tuples(BOUNCE_DURATIONS_MS, BOUNCE_DURATIONS_MS), min_size=1, max_size=5))
def test_debouncer_with_any_bounce_reports_each_change_once_at_its_start(presses):
    debouncer, edges, expected_edges, now_ms = Debouncer("b", 30 * NS_PER_MS), [], [], 0
    for press in presses:
        for is_pressed, durations_ms in zip((True, False), press, strict=True):
            expected_edges.append(ButtonEdge("b", is_pressed, now_ms * NS_PER_MS))
            levels = []
            for duration_ms in durations_ms:
                levels += [is_pressed] * duration_ms + [not is_pressed] * duration_ms
            for level in levels + [is_pressed] * 40:
                edges += debouncer.process_level(level, now_ms * NS_PER_MS)
                now_ms += 1
    assert edges == expected_edges


def test_detector_after_lost_events_cancels_pending_press():
    detector = GestureDetector({"any": "start_stop"}, hold_s=1)
    assert detector.process_edge(ButtonEdge("any", True, NS_PER_MS)) == []
    assert detector.process_edge(ButtonEdge("any", None, 2 * NS_PER_MS)) == []
    assert detector.detect_holds(10**12) == []


@pytest.mark.parametrize(
    ("action", "mark_between_takes", "mark_during_take"),
    [
        ("start_stop", Mark("start", 5), Mark("stop", 5)),
        ("start", Mark("start", 5), None),
        ("stop", None, Mark("stop", 5)),
        ("fail", None, Mark("stop", 5, success=False)),
        ("discard", Mark("discard", 5), Mark("discard", 5)),
        ("handover", None, None),
    ],
)
def test_build_mark_depends_on_open_take(action, mark_between_takes, mark_during_take):
    assert build_mark(Gesture(action, 5), is_take_open=False) == mark_between_takes
    assert build_mark(Gesture(action, 5), is_take_open=True) == mark_during_take
