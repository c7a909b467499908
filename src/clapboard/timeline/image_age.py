"""The image age of the `arrival` timing. Export and live alignment share it."""

import numpy as np

from clapboard.common.arrays import NS_PER_MS, Ints
from clapboard.timeline.clocks.statistics import estimate_period_ns


def estimate_image_age_ms(capture_ns: Ints, arrival_ns: Ints) -> float:
    """Return the mean age of the newest frame that has arrived, for a reader that is not synchronized to the camera.

    That is the median time from `capture_ns` to `arrival_ns` plus half a frame period, rounded to 0.1 ms. The frame
    that is nearest to a row's time minus this age is the newest that has arrived by then, had delivery no jitter.
    """
    if not len(capture_ns):
        return 0.0
    delay_ns = max(float(np.median(arrival_ns - capture_ns)), 0.0)
    return round((delay_ns + estimate_period_ns(capture_ns) / 2) / NS_PER_MS, 1)
