"""Unbuffered key input and non-blocking output on the operator's terminal. It needs no display, and works over SSH."""

import os
import select
import sys
import termios
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from clapboard.station.console.ui.screen import Line

STDIN_FD, STDOUT_FD, STDERR_FD = 0, 1, 2
# Alternate screen on, cursor hidden, line wrap off, bracketed paste on; and the reverse.
SETUP_SEQUENCE = b"\x1b[?1049h\x1b[?25l\x1b[?7l\x1b[?2004h"
RESTORE_SEQUENCE = b"\x1b[0m\x1b[?2004l\x1b[?7h\x1b[?25h\x1b[?1049l"
# A full repaint erases anything that other processes have written to the terminal.
REPAINT_PERIOD_S = 2.0
DEFAULT_SIZE = os.terminal_size((80, 24))
CLOSE_TIMEOUT_S = 1.0
READ_SIZE_BYTES = 4096
# Rings are dropped while this much output is waiting for a stalled connection.
MAX_PENDING_OUTPUT_BYTES = 1 << 16
# Indexes into the list that termios.tcgetattr returns.
_INPUT_FLAGS, _LOCAL_FLAGS, _CONTROL_CHARACTERS = 0, 3, 6


def has_foreground_terminal() -> bool:
    """Return whether all standard streams are a terminal, and this process is not a background job on it.

    Reading a key from a background job would suspend the whole recording.
    """
    if not all(map(os.isatty, (STDIN_FD, STDOUT_FD, STDERR_FD))):
        return False
    try:
        return os.tcgetpgrp(STDIN_FD) == os.getpgrp()
    except OSError:
        return True


class Terminal:
    """Reads standard input and draws on standard error. Writes never block, so a stalled connection delays no mark."""

    def __init__(self) -> None:
        self.supports_unicode = sys.stderr.encoding.lower() == "utf-8"
        self.is_closed = False
        try:
            # A separate open file description, so that O_NONBLOCK does not affect other writers.
            self._output_fd = os.open(os.ttyname(STDERR_FD), os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            # After su, the terminal device belongs to another user.
            self._output_fd = os.dup(STDERR_FD)
        self._pending_output = SETUP_SEQUENCE
        self._displayed_lines: Sequence[Line] = ()
        self._last_repaint_s = 0.0

    @property
    def size(self) -> os.terminal_size:
        """The window's size, or `DEFAULT_SIZE` if the terminal reports none."""
        with suppress(OSError):
            if all(size := os.get_terminal_size(STDERR_FD)):
                return size
        return DEFAULT_SIZE

    def read_input(self, timeout_s: float) -> bytes:
        """Return the available input as soon as there is any, or no bytes after `timeout_s`."""
        self._flush_output()
        readable_fds, _, _ = select.select([] if self.is_closed else [STDIN_FD], [], [], timeout_s)
        if not readable_fds:
            return b""
        with suppress(OSError):
            if data := os.read(STDIN_FD, READ_SIZE_BYTES):
                return data
        self.is_closed = True
        return b""

    def draw_lines(self, lines: Sequence[Line]) -> None:
        """Redraw those of `lines` that have changed. The frame is dropped if earlier output is still pending."""
        if self._pending_output:
            return
        if len(lines) != len(self._displayed_lines) or time.monotonic() - self._last_repaint_s > REPAINT_PERIOD_S:
            self._displayed_lines, self._last_repaint_s = [Line("")] * len(lines), time.monotonic()
        output = "".join(
            f"\x1b[{index + 1}H\x1b[0;{line.style}m{line.text}"
            for index, line in enumerate(lines)
            if line != self._displayed_lines[index]
        )
        self._pending_output, self._displayed_lines = output.encode(sys.stderr.encoding, "replace"), lines
        self._flush_output()

    def ring_bell(self) -> None:
        """Send the BEL character."""
        if len(self._pending_output) < MAX_PENDING_OUTPUT_BYTES:
            self._pending_output += b"\a"
            self._flush_output()

    def close(self) -> None:
        """Restore the normal screen. Times out if the terminal accepts no output for `CLOSE_TIMEOUT_S`."""
        self._pending_output += RESTORE_SEQUENCE
        while self._pending_output and select.select([], [self._output_fd], [], CLOSE_TIMEOUT_S)[1]:
            self._flush_output()
        os.close(self._output_fd)

    def _flush_output(self) -> None:
        """Write as much of the pending output as the terminal accepts without blocking."""
        if not self._pending_output:
            return
        try:
            written_count = os.write(self._output_fd, self._pending_output)
            self._pending_output = self._pending_output[written_count:]
        except BlockingIOError:
            pass
        except OSError:
            self._pending_output, self.is_closed = b"", True


@contextmanager
def open_terminal() -> Iterator[Terminal]:
    """Switch the terminal to unbuffered input without echo for the duration of the block.

    Ctrl-C works as usual. Ctrl-Z, Ctrl-S and Ctrl-\\ are disabled, since they would stop the console unnoticed.
    """
    original_attributes, attributes = termios.tcgetattr(STDIN_FD), termios.tcgetattr(STDIN_FD)
    attributes[_INPUT_FLAGS] &= ~termios.IXON
    attributes[_LOCAL_FLAGS] &= ~(termios.ICANON | termios.ECHO)
    for index, value in ((termios.VMIN, 1), (termios.VTIME, 0), (termios.VSUSP, 0), (termios.VQUIT, 0)):
        attributes[_CONTROL_CHARACTERS][index] = value
    termios.tcsetattr(STDIN_FD, termios.TCSANOW, attributes)
    # Discard what was typed while the nodes were starting.
    termios.tcflush(STDIN_FD, termios.TCIFLUSH)
    terminal = Terminal()
    try:
        yield terminal
    finally:
        terminal.close()
        with suppress(termios.error):
            termios.tcflush(STDIN_FD, termios.TCIFLUSH)
            termios.tcsetattr(STDIN_FD, termios.TCSANOW, original_attributes)
