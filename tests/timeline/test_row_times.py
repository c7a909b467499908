"""The placement of rows on exposures, control samples or a uniform grid."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard.timeline.row_times import compute_row_times
from tests.support.bags import make_sample_times, to_timestamp_ns
from tests.support.clock_streams import to_timestamps_ns


@pytest.mark.parametrize(("rate_hz", "expected_adjusted_count"), [(30, 0), (29.7, 6), (30.3, 6), (60, 0), (90, 0)])
def test_row_times_camera_near_multiple_of_fps_uses_exposures(rate_hz, expected_adjusted_count):
    exposure_ns = to_timestamps_ns(make_sample_times(20, rate_hz))
    time_ns, is_adjusted = compute_row_times(exposure_ns, None, to_timestamp_ns(0), to_timestamp_ns(20), 30)
    assert abs(len(time_ns) - 601) <= 1
    assert is_adjusted.sum() == expected_adjusted_count
    assert np.isin(time_ns[~is_adjusted], exposure_ns).all()


@pytest.mark.parametrize("rate_hz", [15, 25, 31, 45])
def test_row_times_camera_at_other_rate_uses_uniform_grid(rate_hz):
    exposure_ns = to_timestamps_ns(make_sample_times(5, rate_hz))
    time_ns, _ = compute_row_times(exposure_ns, None, to_timestamp_ns(0), to_timestamp_ns(5), 30)
    assert len(time_ns) == 151
    assert np.ptp(np.diff(time_ns)) <= 1


@given(
    rate_hz=st.sampled_from([15, 29.5, 29.97, 30, 30.5, 59.5, 60]),
    fps=st.sampled_from([10, 30, 100]),
    jitter_s=st.floats(0, 0.012),
    drop_fraction=st.floats(0, 0.3),
    start_s=st.floats(0, 2),
    duration_s=st.floats(0, 9),
    seed=st.integers(0, 999),
)
def test_row_times_increase_and_preserve_duration(rate_hz, fps, jitter_s, drop_fraction, start_s, duration_s, seed):
    rng = np.random.default_rng(seed)
    frames_s = make_sample_times(10, rate_hz)
    frames_s = (frames_s + rng.uniform(0, jitter_s, len(frames_s)))[rng.random(len(frames_s)) >= drop_fraction]
    start_ns, end_ns = to_timestamp_ns(start_s), to_timestamp_ns(start_s + duration_s)
    control_ns = to_timestamps_ns(make_sample_times(10, 100))
    time_ns, _ = compute_row_times(to_timestamps_ns(frames_s), control_ns, start_ns, end_ns, fps)
    assert (np.diff(time_ns) > 0).all()
    assert start_ns <= time_ns[0]
    assert time_ns[-1] <= end_ns
    max_extra_row_count = 2 if time_ns[-1] == end_ns else 1
    assert -1 - 1e-6 <= len(time_ns) - duration_s * fps <= max_extra_row_count + 1e-6
    assert np.abs((time_ns - time_ns[0]) * fps / 1e9 - np.arange(len(time_ns))).max() <= 1
