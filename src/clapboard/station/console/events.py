"""Log messages and sounds that follow from a console state, or from a change of state."""

from clapboard.station.console.state import ConsoleState, Cue, TakeSummary

UNRESPONSIVE_PRIMARY_ALERT = "The station does not respond. It may not be recording."


def format_take_event(take: TakeSummary) -> str:
    """Return the log message for a take that has just reached its current status."""
    if take.verdict == "open":
        return f"Take {take.number} started: {take.task}" if take.task else f"Take {take.number} started."
    status = "REDO" if take.verdict == "redo" else take.verdict
    reason = f" ({take.reason})" if take.reason else ""
    return f"Take {take.number}, {take.duration_s:.1f} s: {status}{reason}."


def format_alert_event(message: str) -> str:
    """Return the log message for a new alert."""
    return f"Alert: {message}"


def format_state_changes(previous: ConsoleState, current: ConsoleState) -> list[str]:
    """Return log messages for the takes, alerts and notice that are new in `current`, for a secondary console."""
    messages = [
        format_take_event(take) for take in current.takes if take not in previous.takes and take.verdict != "checking"
    ]
    messages += [format_alert_event(alert) for alert in current.alerts if alert not in previous.alerts]
    if current.notice not in ("", previous.notice):
        messages.append(current.notice)
    return messages


def select_new_cues(previous: ConsoleState, current: ConsoleState) -> list[Cue]:
    """Return the cues of `current` that are later than every cue of `previous`. Both must be from one primary."""
    last_played = previous.cues[-1].sequence_number if previous.cues else 0
    return [cue for sequence_number, cue in current.cues if sequence_number > last_played]


def build_unresponsive_state(last_state: ConsoleState) -> ConsoleState:
    """Return what to display when the primary has sent nothing since `last_state`: its takes, but no live values."""
    return last_state.model_copy(
        update={"state": "stopped", "alerts": [UNRESPONSIVE_PRIMARY_ALERT], "streams": [], "arms": {}, "warnings": []}
    )


def format_session_summary(state: ConsoleState) -> str:
    """Return the line that is printed when the recording ends in `state`."""
    count = f"{state.kept} of {state.target}" if state.target else str(state.kept)
    unchecked_count = sum(take.verdict == "checking" for take in state.takes)
    summary = f"Kept {count} take(s)" + (f", and {unchecked_count} not yet checked." if unchecked_count else ".")
    return f"{summary} The open take is unfinished." if state.state == "recording" else summary
