"""Opens serial ports exclusively, and reads file descriptors without busy-waiting."""

import errno
import os
import select
import termios
from contextlib import suppress
from pathlib import Path

import serial

from clapboard.devices.driver import build_open_error
from clapboard.errors import ClapboardError

WRITE_TIMEOUT_S = 0.5


def open_serial_port(path: Path, baud: int) -> serial.Serial:
    """Open the port at `path` for non-blocking reads, locked against other processes."""
    try:
        port = serial.Serial(str(path), baud, timeout=0, write_timeout=WRITE_TIMEOUT_S, exclusive=True)
    except OSError as error:
        raise build_open_error(path, error.errno, "dialout") from None
    except termios.error as error:
        raise OSError(*error.args) from None
    except ValueError:
        raise ClapboardError(f"{path} cannot run at {baud} baud. Correct 'baud' in the rig file.") from None
    # FTDI adapters otherwise buffer bytes for 16 ms. Other adapters have no such setting.
    with suppress(ValueError, NotImplementedError):
        port.set_low_latency_mode(True)
    return port


def read_available_bytes(descriptor: int, timeout_s: float, max_bytes: int = 4096) -> bytes:
    """Wait up to `timeout_s` for data on `descriptor`, and return up to `max_bytes` of it.

    Returns empty bytes after a timeout. Raises OSError if the device has been unplugged.
    """
    if not select.select([descriptor], [], [], max(timeout_s, 0))[0]:
        return b""
    if data := os.read(descriptor, max_bytes):
        return data
    raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))
