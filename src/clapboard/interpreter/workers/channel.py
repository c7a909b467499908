"""The message format between Clapboard and a worker: a length, a JSON document, and the raw bytes of its arrays.

Pickle is avoided, because the two processes have different versions of Python and NumPy.
"""

import json
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")
_ARRAY_KEY = "$array"


def send_message(connection: socket.socket, message: Any) -> None:
    """Send `message`, which consists of JSON values and NumPy arrays."""
    buffers: list[Any] = []

    def describe_array(value: Any) -> Any:
        if not value.shape:
            return value.item()
        buffers.append(value.ravel().view("uint8"))
        return {_ARRAY_KEY: [value.dtype.str, value.shape]}

    document = json.dumps(message, default=describe_array).encode()
    for buffer in (_LENGTH.pack(len(document)) + document, *buffers):
        connection.sendall(buffer)


def receive_message(connection: socket.socket) -> Any:
    """Return the next message, whose arrays are writable. Raises EOFError if the peer has closed `connection`."""

    def receive_array(value: dict[str, Any]) -> Any:
        if _ARRAY_KEY not in value:
            return value
        # Imported here, so that an interpreter without NumPy can still report that it lacks LeRobot.
        import numpy as np

        dtype, shape = value[_ARRAY_KEY]
        array = np.empty(shape, dtype)
        _receive_into(connection, array.reshape(-1).view("uint8"))
        return array

    (length,) = _LENGTH.unpack(_receive_into(connection, bytearray(_LENGTH.size)))
    return json.loads(_receive_into(connection, bytearray(length)), object_hook=receive_array)


def _receive_into(connection: socket.socket, buffer: Any) -> Any:
    """Fill the byte buffer `buffer`, and return it."""
    remaining = memoryview(buffer)
    while remaining:
        if not (byte_count := connection.recv_into(remaining, 0, socket.MSG_WAITALL)):
            raise EOFError
        remaining = remaining[byte_count:]
    return buffer
