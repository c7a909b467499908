"""The JSON messages between consoles, and the events derived from them."""

import json

import pytest

from clapboard.errors import ClapboardError
from clapboard.station.console.events import format_session_summary, format_state_changes, select_new_cues
from clapboard.station.console.state import (
    ConsoleRequest,
    ConsoleState,
    TakeSummary,
    encode_request,
    encode_state,
    parse_request,
    parse_state,
)


def build_take(number, status):
    return TakeSummary(number=number, task="wave", duration_s=2, verdict=status)


@pytest.mark.parametrize("parse", [parse_state, parse_request])
@pytest.mark.parametrize("text", ["", "[]", "3", '{"action": "arm"}', '{"format_version": 1}', '{"format_version": 2}'])
def test_parse_rejects_invalid_json(parse, text):
    with pytest.raises(ClapboardError):
        parse(text)


def test_parse_state_rejects_value_of_wrong_type():
    with pytest.raises(ClapboardError, match="not a console state"):
        parse_state(json.dumps(json.loads(encode_state(ConsoleState())) | {"alerts": 3}))


def test_parse_state_ignores_unknown_keys():
    assert parse_state(json.dumps(json.loads(encode_state(ConsoleState())) | {"later": 1})) == ConsoleState()


def test_state_with_undecodable_path_round_trips():
    state = ConsoleState(folder="/data/caf\udce9")
    assert parse_state(encode_state(state)) == state


def test_request_recipient_is_spelled_to():
    request = ConsoleRequest(action="task", text="lift", recipient="0 station")
    assert json.loads(encode_request(request)) == {"action": "task", "text": "lift", "to": "0 station"}
    assert parse_request(encode_request(request)) == request


def test_state_changes_list_only_new_events():
    previous = ConsoleState(takes=[build_take(0, "good")], alerts=["old"], notice="same")
    takes = [build_take(0, "good"), build_take(1, "failed"), build_take(2, "checking")]
    current = ConsoleState(takes=takes, alerts=["old", "new"], notice="same")
    assert format_state_changes(previous, current) == ["Take 1, 2.0 s: failed.", "Alert: new"]


def test_new_cues_exclude_played_ones():
    previous, current = ConsoleState(cues=[(1, "start")]), ConsoleState(cues=[(1, "start"), (2, "stop")])
    assert select_new_cues(previous, current) == ["stop"]


def test_session_summary_names_unchecked_and_open_takes():
    state = ConsoleState(state="recording", kept=1, target=5, takes=[build_take(1, "checking")])
    assert format_session_summary(state) == "Kept 1 of 5 take(s), and 1 not yet checked. The open take is unfinished."
