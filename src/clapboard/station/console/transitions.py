"""The console's two state machines: the phase of the session, and the status of each take.

The phase is the first row that applies:

    stopped     the recorder has stopped
    recording   a take is open
    waiting     the recording has not been read yet, or takes are blocked during start-up and there is no alert
    blocked     a take may not start
    ready       otherwise

A take moves through these statuses. Marks cause the transitions out of `open`, and any ended take can be discarded:

    open -> checking -> good <-> redo     (evaluated after the stop mark, and again 3 s later)
    open -> failed | discarded | unfinished
"""

from dataclasses import dataclass

from clapboard.station.console.state import Cue, Phase, TakeStatus

_CUE_BY_STATUS: dict[TakeStatus, Cue] = {
    "open": "start",
    "checking": "stop",
    "good": "stop",
    "redo": "trouble",
    "failed": "discard",
    "discarded": "discard",
}


@dataclass(frozen=True)
class SessionConditions:
    """The inputs of the phase state machine."""

    has_recorder_stopped: bool
    is_take_open: bool
    has_read_recording: bool
    # Why no take may start, or None if one may.
    blocking_reason: str | None
    has_alerts: bool


def compute_next_phase(phase: Phase, conditions: SessionConditions) -> Phase:
    """Return the phase that follows `phase` under `conditions`."""
    if conditions.has_recorder_stopped:
        return "stopped"
    if conditions.is_take_open:
        return "recording"
    if not conditions.has_read_recording:
        return "waiting"
    if not conditions.blocking_reason:
        return "ready"
    # Topics time out until their drivers have started. That is not a fault before it raises an alert.
    return "waiting" if phase == "waiting" and not conditions.has_alerts else "blocked"


def format_phase_transition(previous_phase: Phase, phase: Phase, blocking_reason: str | None) -> str | None:
    """Return the log message for a transition from `previous_phase` to `phase`, or None if it has none."""
    if phase == "blocked" and previous_phase != "blocked":
        return f"No take can start. {blocking_reason}"
    if phase == "ready" and previous_phase not in ("ready", "recording"):
        return "Ready for a take."
    return None


def select_take_cue(previous_status: TakeStatus | None, status: TakeStatus) -> Cue | None:
    """Return the sound for a take that changes from `previous_status` (None if it is new) to `status`, if any."""
    if (previous_status, status) == ("checking", "good"):
        # The stop cue was played on entering `checking`.
        return None
    return _CUE_BY_STATUS.get(status)
