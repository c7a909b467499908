"""Election of the primary console, without DDS."""

import pytest

from clapboard.station.console.election import (
    FAILOVER_TIMEOUT_S,
    STATION_CONSOLE_ID,
    TAKEOVER_RETRY_S,
    UNRESPONSIVE_TIMEOUT_S,
    ConsoleId,
    ConsolePriority,
    PrimaryElection,
    generate_attached_console_id,
    parse_console_id,
)

OLDER_ID = ConsoleId(ConsolePriority.ATTACHED, 900, "ffff")
NEWER_ID = ConsoleId(ConsolePriority.ATTACHED, 1000, "0000")
FAILOVER_S = FAILOVER_TIMEOUT_S + 0.1


def build_attached_primary(console_id):
    election = PrimaryElection(console_id, now_s=0)
    election.on_takeover(has_succeeded=True, now_s=FAILOVER_S)
    return election


@pytest.mark.parametrize("console_id", [STATION_CONSOLE_ID, OLDER_ID, generate_attached_console_id()])
def test_console_id_round_trips_through_text(console_id):
    assert parse_console_id(str(console_id)) == console_id


def test_station_console_id_keeps_its_published_spelling():
    assert str(STATION_CONSOLE_ID) == "0 station"


def test_station_console_never_steps_down():
    election = PrimaryElection(STATION_CONSOLE_ID, now_s=0)
    for sender_id in (OLDER_ID, parse_console_id("")):
        assert not election.on_heartbeat(sender_id, now_s=1)
    assert election.is_primary


def test_heartbeat_postpones_takeover():
    election = PrimaryElection(OLDER_ID, now_s=0)
    assert election.on_heartbeat(STATION_CONSOLE_ID, now_s=3)
    assert not election.is_takeover_due(FAILOVER_S)
    assert election.is_takeover_due(3 + FAILOVER_S)


def test_primary_is_unresponsive_before_takeover_is_due():
    election = PrimaryElection(OLDER_ID, now_s=0)
    assert not election.is_primary_unresponsive(UNRESPONSIVE_TIMEOUT_S - 0.1)
    assert election.is_primary_unresponsive(UNRESPONSIVE_TIMEOUT_S + 0.1)
    assert not election.is_takeover_due(UNRESPONSIVE_TIMEOUT_S + 0.1)


def test_failed_takeover_is_retried():
    election = PrimaryElection(OLDER_ID, now_s=0)
    election.on_takeover(has_succeeded=False, now_s=FAILOVER_S)
    assert not election.is_primary
    assert election.is_primary_unresponsive(FAILOVER_S)
    assert not election.is_takeover_due(FAILOVER_S + TAKEOVER_RETRY_S - 0.1)
    assert election.is_takeover_due(FAILOVER_S + TAKEOVER_RETRY_S + 0.1)


def test_simultaneous_takeovers_leave_only_the_oldest_console_primary():
    elections = [build_attached_primary(console_id) for console_id in (OLDER_ID, NEWER_ID)]
    for election in elections:
        for sender_id in (OLDER_ID, NEWER_ID):
            election.on_heartbeat(sender_id, now_s=5)
    assert [election.is_primary for election in elections] == [True, False]


@pytest.mark.parametrize("sender", ["0 station", "an unknown format"])
def test_attached_primary_steps_down_for_higher_rank(sender):
    election = build_attached_primary(OLDER_ID)
    assert election.on_heartbeat(parse_console_id(sender), now_s=60)
    assert not election.is_primary
    assert not election.is_takeover_due(61)


def test_own_heartbeat_is_ignored_after_stepping_down():
    election = build_attached_primary(OLDER_ID)
    election.step_down(now_s=5)
    assert not election.on_heartbeat(OLDER_ID, now_s=5.1)
