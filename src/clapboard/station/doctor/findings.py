"""The result type of all doctor checks, and the rate check that cameras and topics share."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["ok", "warning", "error"]
# A stream is reported if its rate is below this fraction of the expected rate.
MIN_RATE_FRACTION = 0.9
# Between these fractions of the expected rate, automatic exposure has probably halved a camera's rate.
MIN_HALVED_FRACTION, MAX_HALVED_FRACTION = 0.4, 0.6


@dataclass(frozen=True)
class Finding:
    """The result of one check. The field names are the keys of `doctor --json`."""

    # The check's id, such as `port` or `qos`.
    check: str
    # An error would prevent takes or make them unusable.
    severity: Severity
    # A topic, a device name, or a part of the computer.
    subject: str
    # For a warning or an error, it ends with the fix.
    message: str


def check_camera_rate(subject: str, rate_hz: float, expected_hz: float, exposure_advice: str) -> Finding | None:
    """Return a warning if `rate_hz` is well below `expected_hz`. `exposure_advice` says how to fix the exposure."""
    if rate_hz >= MIN_RATE_FRACTION * expected_hz:
        return None
    is_halved = MIN_HALVED_FRACTION <= rate_hz / expected_hz <= MAX_HALVED_FRACTION
    cause = "Automatic exposure halves a camera's rate" if is_halved else "Automatic exposure slows a camera"
    return Finding(
        "rate",
        "warning",
        subject,
        f"It delivers {rate_hz:.1f} images per second, not {expected_hz:g}, so images would repeat. {cause} in dim "
        f"light: add light, or {exposure_advice}. If this is its maximum rate, lower 'fps'.",
    )
