"""Election of a station's primary console, the only one that sends marks.

The primary publishes its state four times per second, which serves as its heartbeat. The rules:

1. The console that the station started is always a primary.
2. An attached console takes over after `FAILOVER_TIMEOUT_S` without a heartbeat, if it can read the recording.
3. A primary that receives the heartbeat of a higher-ranking console steps down. The station's console outranks
   attached consoles, and among those the oldest ranks highest.
"""

import secrets
import time
from dataclasses import dataclass
from enum import IntEnum

# Four missed heartbeats.
UNRESPONSIVE_TIMEOUT_S = 1.0
FAILOVER_TIMEOUT_S = 4.0
# After a takeover fails, for example because the recording is on another computer.
TAKEOVER_RETRY_S = 3.0


class ConsolePriority(IntEnum):
    """The lower value wins an election."""

    STATION = 0
    ATTACHED = 1


@dataclass(frozen=True, order=True)
class ConsoleId:
    """Identifies a console. Of two ids, the smaller one ranks higher."""

    priority: ConsolePriority
    # Wall-clock time at which the console attached.
    start_ns: int
    # Breaks a tie between equal start times.
    suffix: str

    def __str__(self) -> str:
        """Return the id as `ConsoleState.keeper` spells it."""
        return f"{self.start_ns} {self.suffix}"


STATION_CONSOLE_ID = ConsoleId(ConsolePriority.STATION, 0, "station")


def generate_attached_console_id() -> ConsoleId:
    """Return a unique id for a console that attaches now."""
    return ConsoleId(ConsolePriority.ATTACHED, time.time_ns(), secrets.token_hex(2))


def parse_console_id(text: str) -> ConsoleId:
    """Parse the result of `str(console_id)`.

    An unknown format outranks every attached console, because stepping down cannot duplicate a mark.
    """
    if text == str(STATION_CONSOLE_ID):
        return STATION_CONSOLE_ID
    start_text, _, suffix = text.partition(" ")
    try:
        return ConsoleId(ConsolePriority.ATTACHED, int(start_text), suffix)
    except ValueError:
        return ConsoleId(ConsolePriority.ATTACHED, 0, text)


class PrimaryElection:
    """Tracks whether the console `console_id` is the primary. Times are seconds on the monotonic clock."""

    def __init__(self, console_id: ConsoleId, now_s: float) -> None:
        self.console_id = console_id
        self.is_primary = console_id.priority is ConsolePriority.STATION
        self._last_heartbeat_s = now_s
        self._takeover_due_s = now_s + FAILOVER_TIMEOUT_S

    def on_heartbeat(self, sender_id: ConsoleId, now_s: float) -> bool:
        """Handle a state that `sender_id` published, and return whether this console should display it.

        A primary steps down if the sender ranks higher.
        """
        if sender_id == self.console_id or (self.is_primary and self.console_id < sender_id):
            return False
        self.step_down(now_s)
        return True

    def step_down(self, now_s: float) -> None:
        """Stop being the primary, and restart both timeouts."""
        self.is_primary = False
        self._last_heartbeat_s = now_s
        self._takeover_due_s = now_s + FAILOVER_TIMEOUT_S

    def is_primary_unresponsive(self, now_s: float) -> bool:
        """Return whether another console should be sending heartbeats and none has for `UNRESPONSIVE_TIMEOUT_S`."""
        return not self.is_primary and now_s - self._last_heartbeat_s > UNRESPONSIVE_TIMEOUT_S

    def is_takeover_due(self, now_s: float) -> bool:
        """Return whether this console should try to take over, and then report the result to `on_takeover`."""
        return not self.is_primary and now_s > self._takeover_due_s

    def on_takeover(self, has_succeeded: bool, now_s: float) -> None:
        """Become the primary if the takeover `has_succeeded`. Otherwise retry after `TAKEOVER_RETRY_S`."""
        self.is_primary = has_succeeded
        self._takeover_due_s = now_s + TAKEOVER_RETRY_S
