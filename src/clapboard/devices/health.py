"""The health of a device, as drivers report it and as it is published on /diagnostics."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum


class HealthLevel(IntEnum):
    """A severity, numbered as in diagnostic_msgs/DiagnosticStatus."""

    OK = 0
    WARN = 1
    ERROR = 2


class ConnectionState(Enum):
    """Whether a driver has a connection to its device."""

    # No data has been received on the current connection, and no error has occurred.
    CONNECTING = "connecting"
    CONNECTED = "connected"
    # The last connection attempt ended in an error. The driver keeps trying to reconnect.
    FAILED = "failed"


@dataclass(frozen=True)
class DeviceHealth:
    """A device's status at one moment."""

    level: HealthLevel
    # Constant while its cause lasts, because each change is logged and shown to the operator as a new alert.
    message: str
    # Counters and settings, by their keys in DiagnosticStatus.values.
    values: dict[str, str] = field(default_factory=dict)
