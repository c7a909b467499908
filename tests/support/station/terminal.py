"""Runs `clapboard` on a real pseudo-terminal, and reconstructs the screen from its output."""

import fcntl
import os
import re
import select
import struct
import termios
import time

from clapboard.station.console.ui.keyboard import KEY_REPEAT_TIMEOUT_S
from tests.support.ros import wait_until

# The console draws each line as: move to the row, set the style, write the text.
DRAWN_LINE_PATTERN = re.compile(r"\x1b\[(\d+)H\x1b\[[0-9;]*m([^\x1b]*)")
# The console repaints the whole screen every 2 s, so older output is not needed.
SCREEN_HISTORY_LENGTH = 60_000
SCREEN_TIMEOUT_S = 60


class OperatorTerminal:
    """Runs `clapboard *arguments` as over SSH: with a controlling terminal of `size` (columns, rows) and no display."""

    def __init__(self, ros, *arguments, size=(100, 40)):
        self._master_fd, self._slave_fd = os.openpty()
        column_count, row_count = size
        fcntl.ioctl(self._master_fd, termios.TIOCSWINSZ, struct.pack("HHHH", row_count, column_count, 0, 0))
        self._received = b""
        environment = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
        self.process = ros.start_clapboard(
            *arguments,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave_fd),
            env=environment | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"},
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    @property
    def output(self):
        """Everything that the process has written so far."""
        while select.select([self._master_fd], [], [], 0)[0]:
            self._received += os.read(self._master_fd, 1 << 16)
        return self._received.decode(errors="replace")

    @property
    def screen(self):
        """The text that a terminal would display now."""
        drawn_lines = DRAWN_LINE_PATTERN.findall(self.output[-SCREEN_HISTORY_LENGTH:])
        text_by_row = {int(row): text.replace("\a", "") for row, text in drawn_lines}
        return "\n".join(text_by_row[row].rstrip() for row in sorted(text_by_row))

    @property
    def ring_count(self):
        """How often the bell has rung so far."""
        return self.output.count("\a")

    @property
    def is_canonical_mode(self):
        """Whether the terminal is line-buffered, as a shell expects."""
        return bool(termios.tcgetattr(self._slave_fd)[3] & termios.ICANON)

    def type_text(self, keys):
        """Send `keys` at once."""
        os.write(self._master_fd, keys.encode())

    def press_key(self, key):
        """Send `key` after a delay, so that it is not taken for auto-repeat of the previous key."""
        time.sleep(KEY_REPEAT_TIMEOUT_S + 0.2)
        self.type_text(key)

    def wait_for_pattern(self, pattern):
        """Wait until the screen matches the multiline regular expression `pattern`, and return the match."""
        try:
            return wait_until(lambda: re.search(pattern, self.screen, re.MULTILINE), timeout_s=SCREEN_TIMEOUT_S)
        except AssertionError:
            raise AssertionError(f"{pattern!r} did not appear:\n{self.screen}\n{self.output[-1500:]!r}") from None

    def wait_for_exit(self):
        """Assert that the process exits with status 0 and no traceback, and return its output."""
        wait_until(lambda: self.output and self.process.poll() is not None, "the process to exit")
        assert self.process.returncode == 0, self.output[-3000:]
        assert "Traceback" not in self.output
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._master_fd)
        os.close(self._slave_fd)
