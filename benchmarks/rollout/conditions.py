"""The pairings of dataset timing and runtime that are compared."""

from typing import Literal, NamedTuple

DEMONSTRATION_LATENCY_MS = 90
CHANGED_LATENCY_MS = 210
FAST_INFERENCE_MS = 30
SLOW_INFERENCE_MS = 150
TIMINGS = ("arrival", "exposure")
RUNTIME_DESCRIPTIONS = {
    "stock": "Stock-style loop",
    "blocking": "Aligned rows, blocking",
    "clapboard": "Clapboard",
    "recalibrated": "Clapboard, recalibrated",
}


class Condition(NamedTuple):
    """One row of the result table."""

    # The value of `export --timing`.
    timing: str
    runtime: Literal["stock", "blocking", "clapboard", "recalibrated"]
    latency_ms: int
    inference_ms: int

    @property
    def name(self):
        """An identifier such as exposure-clapboard-90-150."""
        return "-".join(map(str, self))


CONDITIONS = [
    Condition(*pairing, inference_ms)
    for inference_ms in (FAST_INFERENCE_MS, SLOW_INFERENCE_MS)
    for pairing in (
        ("arrival", "stock", DEMONSTRATION_LATENCY_MS),
        ("exposure", "stock", DEMONSTRATION_LATENCY_MS),
        ("exposure", "blocking", DEMONSTRATION_LATENCY_MS),
        ("exposure", "clapboard", DEMONSTRATION_LATENCY_MS),
        ("arrival", "clapboard", DEMONSTRATION_LATENCY_MS),
        ("arrival", "stock", CHANGED_LATENCY_MS),
        ("arrival", "clapboard", CHANGED_LATENCY_MS),
        ("exposure", "clapboard", CHANGED_LATENCY_MS),
        ("exposure", "recalibrated", CHANGED_LATENCY_MS),
    )
]
