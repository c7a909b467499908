"""One class for each `kind` of pedal. `read_edges` blocks briefly, and returns edges stamped on the wall clock."""

import fcntl
import os
import stat
import struct
import time
from collections.abc import Sequence
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from clapboard.devices.driver import build_open_error
from clapboard.devices.pedals.gestures import ANY_BUTTON, ButtonEdge, Debouncer
from clapboard.devices.serial_port import open_serial_port, read_available_bytes
from clapboard.errors import ClapboardError
from clapboard.rig.devices import PedalDevice
from clapboard.rig.key_codes import get_key_name, parse_key_code

READ_TIMEOUT_S = 0.05
MODEM_LINE_POLL_PERIOD_S = 0.005
# Opening a port raises the outputs that feed the switches, and the inputs need this long to follow.
MODEM_LINE_SETTLING_S = 0.05
# A button without a release character may repeat its byte while it is down. A shorter interval is not a new press.
MAX_REPEAT_INTERVAL_NS = 300_000_000
# A Joy topic times out only after its driver has repeated an unchanged state this many times. Some drivers publish
# only on a change, and would otherwise appear to be unplugged.
MIN_JOY_REPEAT_COUNT = 10
JOY_TIMEOUT_S = 0.6

# From linux/input.h.
INPUT_EVENT = struct.Struct("llHHi")
EV_SYN, EV_KEY = 0, 1
SYN_REPORT, SYN_DROPPED = 0, 3
AUTOREPEAT_VALUE = 2
EVIOCGRAB = 0x40044590
# Ctrl, Shift, Alt and Meta, left and right.
MODIFIER_KEY_CODES = {29, 42, 54, 56, 97, 100, 125, 126}
EVENT_READ_BYTES = 256 * INPUT_EVENT.size


class KeyboardPedal:
    """A USB pedal that acts as a keyboard. The device is grabbed, so that its keys reach no window."""

    def __init__(self, path: Path, pedal: PedalDevice) -> None:
        self._buttons_by_code = {parse_key_code(button): button for button in pedal.buttons}
        self._partial_event = b""
        # After SYN_DROPPED, events are unreliable until the next SYN_REPORT.
        self._is_resynchronizing = False
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise build_open_error(path, error.errno, "input") from None
        try:
            # A named pipe that relays events cannot be grabbed, and does not need to be.
            if not stat.S_ISFIFO(os.fstat(self._descriptor).st_mode):
                fcntl.ioctl(self._descriptor, EVIOCGRAB, 1)
        except OSError as error:
            self.close()
            raise build_open_error(path, error.errno, "input") from None

    def close(self) -> None:
        """Close the device, which releases the grab."""
        os.close(self._descriptor)

    def read_edges(self) -> list[ButtonEdge]:
        """Return the new edges with the kernel's timestamps. Repeats and unbound modifier keys are skipped."""
        edges = []
        for seconds, microseconds, event_type, code, value in INPUT_EVENT.iter_unpack(self._read_complete_events()):
            stamp_ns = seconds * 1_000_000_000 + microseconds * 1000
            if event_type == EV_SYN and code in (SYN_REPORT, SYN_DROPPED):
                self._is_resynchronizing = code == SYN_DROPPED
                if self._is_resynchronizing:
                    edges.append(ButtonEdge(ANY_BUTTON, None, stamp_ns))
            elif event_type == EV_KEY and value != AUTOREPEAT_VALUE and not self._is_resynchronizing:
                if code in MODIFIER_KEY_CODES and code not in self._buttons_by_code:
                    continue
                button = self._buttons_by_code.get(code, get_key_name(code)) if self._buttons_by_code else ANY_BUTTON
                edges.append(ButtonEdge(button, bool(value), stamp_ns))
        return edges

    def _read_complete_events(self) -> bytes:
        """Read all available bytes, and retain a trailing partial event for the next call."""
        data, timeout_s = self._partial_event, READ_TIMEOUT_S
        while chunk := read_available_bytes(self._descriptor, timeout_s, EVENT_READ_BYTES):
            data, timeout_s = data + chunk, 0
            if len(chunk) < EVENT_READ_BYTES:
                break
        complete_size = len(data) - len(data) % INPUT_EVENT.size
        self._partial_event = data[complete_size:]
        return data[:complete_size]


class ModemLinePedal:
    """Switches wired to a serial port's input lines. The level that a line has at first counts as released."""

    def __init__(self, path: Path, pedal: PedalDevice) -> None:
        self._port = open_serial_port(path, pedal.baud)
        self._debouncers = {line: Debouncer(line, round(pedal.debounce_ms * 1e6)) for line in pedal.buttons}
        time.sleep(MODEM_LINE_SETTLING_S)
        try:
            self._released_levels = {line: getattr(self._port, line) for line in pedal.buttons}
        except OSError:
            self.close()
            raise ClapboardError(f"{path} has no modem lines. Use another adapter, or 'kind: bytes'.") from None

    def close(self) -> None:
        """Close the serial port."""
        self._port.close()

    def read_edges(self) -> list[ButtonEdge]:
        """Poll each line once, and return the debounced edges."""
        time.sleep(MODEM_LINE_POLL_PERIOD_S)
        pressed = {line: getattr(self._port, line) != level for line, level in self._released_levels.items()}
        return [
            edge
            for line, is_pressed in pressed.items()
            for edge in self._debouncers[line].process_level(is_pressed, time.time_ns())
        ]


class BytePedal:
    """A microcontroller that sends one character for each press, and optionally another for each release."""

    def __init__(self, path: Path, pedal: PedalDevice) -> None:
        self._port = open_serial_port(path, pedal.baud)
        self._debouncers = {button: Debouncer(button, round(pedal.debounce_ms * 1e6)) for button in pedal.releases}
        self._buttons_by_release = {character: button for button, character in pedal.releases.items()}
        # For buttons without a release character.
        self._last_received_ns = {button: 0 for button in pedal.buttons if button not in pedal.releases}

    def close(self) -> None:
        """Close the serial port."""
        self._port.close()

    def read_edges(self) -> list[ButtonEdge]:
        """Return the edges for the received characters. A button without a release character is released at once."""
        text, now_ns = read_available_bytes(self._port.fileno(), READ_TIMEOUT_S).decode("latin-1"), time.time_ns()
        edges = []
        # A contact can stabilize without sending another character.
        for debouncer in self._debouncers.values():
            edges += debouncer.process_level(debouncer.level, now_ns)
        for character in text:
            if character in self._debouncers:
                edges += self._debouncers[character].process_level(True, now_ns)
            elif character in self._buttons_by_release:
                edges += self._debouncers[self._buttons_by_release[character]].process_level(False, now_ns)
            elif character in self._last_received_ns:
                if abs(now_ns - self._last_received_ns[character]) > MAX_REPEAT_INTERVAL_NS:
                    edges += [ButtonEdge(character, True, now_ns), ButtonEdge(character, False, now_ns)]
                self._last_received_ns[character] = now_ns
        return edges


class JoyState(NamedTuple):
    """The buttons of one sensor_msgs/Joy message, and its receive time on this computer's wall clock."""

    receive_ns: int
    buttons: Sequence[int]


class JoyPedal:
    """Joystick buttons, read from the queue `states`. The first state is the baseline, and produces no edges."""

    def __init__(self, states: "SimpleQueue[JoyState]", pedal: PedalDevice) -> None:
        self._states, self._pedal = states, pedal
        self._pressed: dict[str, bool] = {}
        self._last_received_s, self._repeat_count = 0.0, 0

    def close(self) -> None:
        """Discard the last state."""
        self._pressed = {}

    @property
    def has_baseline(self) -> bool:
        """Whether a first state has been received."""
        return bool(self._pressed)

    def read_edges(self) -> list[ButtonEdge]:
        """Return the changes in the queued states. Raises ClapboardError if a repeating driver has stopped."""
        edges: list[ButtonEdge] = []
        try:
            edges += self._process_state(self._states.get(timeout=READ_TIMEOUT_S))
            while True:
                edges += self._process_state(self._states.get_nowait())
        except Empty:
            if self._repeat_count >= MIN_JOY_REPEAT_COUNT and time.monotonic() - self._last_received_s > JOY_TIMEOUT_S:
                raise ClapboardError(
                    f"No message on {self._pedal.topic} for more than {JOY_TIMEOUT_S:g} s. Plug the joystick in again."
                ) from None
        return edges

    def _process_state(self, state: JoyState) -> list[ButtonEdge]:
        """Return an edge for each bound button that differs from the previous state. The first state gives none."""
        if (max_index := max(map(int, self._pedal.buttons))) >= len(state.buttons):
            raise ClapboardError(
                f"{self._pedal.topic} has {len(state.buttons)} buttons, so no button {max_index}. Choose another."
            )
        previous = self._pressed
        self._pressed = {button: bool(state.buttons[int(button)]) for button in self._pedal.buttons}
        if time.monotonic() - self._last_received_s < JOY_TIMEOUT_S and self._pressed == previous:
            self._repeat_count += 1
        self._last_received_s = time.monotonic()
        return [
            ButtonEdge(button, is_pressed, state.receive_ns)
            for button, is_pressed in self._pressed.items()
            if previous.get(button, is_pressed) != is_pressed
        ]
