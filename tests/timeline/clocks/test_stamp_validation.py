"""Streams whose stamps are partly or wholly unusable, and so are timed by their arrivals."""

import numpy as np
import pytest

from clapboard.timeline.clocks.model import StampFault
from clapboard.timeline.clocks.timebase import fit_streams
from tests.support.bags import START_NS
from tests.support.clock_streams import SyntheticStream, compute_max_error, fit_synthetic_streams
from tests.support.timelines import load_timeline


@pytest.mark.parametrize("invalid_stamp_ns", [0, 1, START_NS + 10**12])
def test_isolated_invalid_stamp_is_replaced_by_arrival_time(invalid_stamp_ns):
    camera = SyntheticStream(30, delay_s=0.05)
    camera.timestamps.stamp_ns[[0, 100, 400, -1]] = invalid_stamp_ns
    errors_ms = fit_synthetic_streams(camera, SyntheticStream(100)).errors_ms[0]
    assert compute_max_error(errors_ms) < 2
    assert np.count_nonzero(errors_ms) <= 4


@pytest.mark.parametrize(
    ("clock", "expected_fault", "expected_text"),
    [
        (None, StampFault.MISSING, "has no stamps"),
        (np.ones_like, StampFault.REPEATED, "repeats its stamps"),
        (np.floor, StampFault.REPEATED, "repeats its stamps"),
        (np.negative, StampFault.DECREASING, "has stamps that do not run forward"),
    ],
)
def test_unusable_stamps_fall_back_to_receive_time(clock, expected_fault, expected_text):
    result = fit_synthetic_streams(SyntheticStream(30, clock), SyntheticStream(100))
    assert result.clocks[0].stamp_fault is expected_fault
    assert result.clocks[0].describe_stamps() == f"/at_30_hz {expected_text}"
    assert f"{expected_text}; it is aligned by receive time" in result.clocks[0].describe_correction()
    assert compute_max_error(result.errors_ms[0]) < 4


@pytest.mark.parametrize(("rate_hz", "drop_fraction"), [(30, 0), (30, 0.05), (15, 0.2), (100, 0)])
@pytest.mark.parametrize("seed", range(4))
def test_smoothing_periodic_stream_removes_arrival_jitter(rate_hz, drop_fraction, seed):
    stream = SyntheticStream(rate_hz, None, delay_s=0, jitter_s=0.003, drop_fraction=drop_fraction, seed=seed)
    assert np.percentile(np.abs(fit_synthetic_streams(stream).errors_ms[0]), 99) < 3


def test_smoothing_irregular_stream_keeps_arrival_times():
    timestamps = SyntheticStream(10, None, drop_fraction=0.6, jitter_s=0.2).timestamps
    _, (fit,) = fit_streams([timestamps])
    assert np.array_equal(fit.fitted_ns, timestamps.arrival_ns)


def test_sample_bag_with_repeated_stamp_uses_receive_time(samples):
    features = "{observation.state: {topic: /joint_state}, observation.range: {topic: /range, fields: [range]}}"
    timeline = load_timeline(samples / "bags/sensor_msgs.mcap", f"features: {features}")
    kinds = {topic: clock.kind for topic, clock in timeline.clocks.items()}
    assert kinds == {"/joint_state": "shared", "/range": "receive"}
