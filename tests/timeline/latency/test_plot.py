"""The motion curves of the latency plots."""

import numpy as np
import pytest

from clapboard.timeline.latency.plot import CURVE_DURATION_S, select_motion_curves
from clapboard.timeline.latency.result import LagEstimate, MotionSample


def test_select_motion_curves_returns_the_busiest_window_on_the_joints_clock_with_its_gap():
    times_s = np.delete(np.arange(100) / 10, np.s_[60:65])
    velocities = np.where((times_s > 5) & (times_s < 7.5), np.sin(9 * times_s), 0)
    trace = tuple(
        MotionSample(time_s, *[velocity] * (len(MotionSample._fields) - 1))
        for time_s, velocity in zip(times_s, velocities, strict=True)
    )
    curves = select_motion_curves(LagEstimate("found", lag_ms=40, motion_trace=trace))
    assert curves.times_s[0] < 5 < 7.4 < curves.times_s[-1] <= curves.times_s[0] + CURVE_DURATION_S + 1e-9
    assert curves.times_s[np.nanargmax(curves.image)] == pytest.approx(times_s[velocities.argmax()] - 0.04)
    assert np.isnan(curves.image).sum() == np.isnan(curves.joints).sum() == 1
