"""Emulated pedals: kernel input events through a named pipe, and bytes through a pseudo-terminal."""

import os
import struct
import time

from tests.support.emulators.servos import PseudoTerminal

# From linux/input-event-codes.h.
KEY_A, KEY_B, KEY_C, KEY_LEFTCTRL = 30, 48, 46, 29
EV_SYN, EV_KEY, EV_MSC = 0, 1, 4
SYN_REPORT, SYN_DROPPED, MSC_SCAN = 0, 3, 4
RELEASE, PRESS, AUTOREPEAT = 0, 1, 2


def encode_input_event(stamp_ns, event_type, code, value):
    """Return one `struct input_event`."""
    return struct.pack("llHHi", *divmod(stamp_ns // 1000, 1_000_000), event_type, code, value)


def encode_key_report(stamp_ns, code, value):
    """Return the events with which a USB keyboard reports a key: its scan code, the key, and the end of the report."""
    events = [(EV_MSC, MSC_SCAN, 0x70004), (EV_KEY, code, value), (EV_SYN, SYN_REPORT, 0)]
    return b"".join(encode_input_event(stamp_ns, *event) for event in events)


class KeyboardPedals:
    """An input device at `path`. As a context manager, it is plugged in for the `with` block."""

    def __init__(self, path):
        self.path = path
        self._descriptor = None

    def plug(self):
        # The pipe gets its name only after it has a writer, because a reader sees one without a writer as unplugged.
        temporary_path = self.path.with_suffix(".new")
        os.mkfifo(temporary_path)
        self._descriptor = os.open(temporary_path, os.O_RDWR)
        temporary_path.rename(self.path)

    def unplug(self):
        if self._descriptor is not None:
            self.path.unlink()
            os.close(self._descriptor)
            self._descriptor = None

    def send_bytes(self, data):
        os.write(self._descriptor, data)

    def press(self, code=KEY_B, held_s=0.05):
        """Send a press that lasted `held_s` and ends now. Returns the wall-clock time of its start in nanoseconds."""
        release_ns = time.time_ns() // 1000 * 1000
        press_ns = release_ns - round(held_s * 1e6) * 1000
        self.send_bytes(encode_key_report(press_ns, code, PRESS) + encode_key_report(release_ns, code, RELEASE))
        return press_ns

    def __enter__(self):
        self.plug()
        return self

    def __exit__(self, *_):
        self.unplug()


class BytePedals(PseudoTerminal):
    """A microcontroller on a serial port."""

    def send_bytes(self, data):
        os.write(self.master, data)
