"""The message rate of a stream."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clapboard.common.arrays import Ints


def compute_rate_hz(times_ns: "Sequence[int] | Ints") -> float:
    """Return the mean rate of the samples at `times_ns` (ascending, on any one clock), or 0 if they span no time."""
    span_ns = int(times_ns[-1]) - int(times_ns[0]) if len(times_ns) else 0
    return (len(times_ns) - 1) * 1e9 / span_ns if span_ns > 0 else 0.0
