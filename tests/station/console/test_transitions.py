"""The session's phases and the cues of take transitions."""

from dataclasses import replace

import pytest

from clapboard.station.console.transitions import SessionConditions, compute_next_phase, select_take_cue

READY = SessionConditions(
    has_recorder_stopped=False, is_take_open=False, has_read_recording=True, blocking_reason=None, has_alerts=False
)


@pytest.mark.parametrize(
    ("phase", "changes", "expected_phase"),
    [
        ("waiting", {"has_read_recording": False}, "waiting"),
        ("waiting", {"blocking_reason": "timeout"}, "waiting"),
        ("waiting", {"blocking_reason": "timeout", "has_alerts": True}, "blocked"),
        ("waiting", {}, "ready"),
        ("ready", {"blocking_reason": "timeout"}, "blocked"),
        ("ready", {"has_alerts": True}, "ready"),
        ("blocked", {"blocking_reason": "timeout", "is_take_open": True}, "recording"),
        ("recording", {}, "ready"),
        ("recording", {"is_take_open": True, "has_recorder_stopped": True}, "stopped"),
        ("stopped", {}, "ready"),
    ],
)
def test_phase_follows_conditions(phase, changes, expected_phase):
    assert compute_next_phase(phase, replace(READY, **changes)) == expected_phase


@pytest.mark.parametrize(
    ("previous_status", "status", "expected_cue"),
    [
        (None, "open", "start"),
        ("open", "checking", "stop"),
        ("checking", "good", None),
        ("checking", "redo", "trouble"),
        ("redo", "good", "stop"),
        ("good", "discarded", "discard"),
        ("open", "unfinished", None),
    ],
)
def test_take_transition_selects_cue(previous_status, status, expected_cue):
    assert select_take_cue(previous_status, status) == expected_cue
