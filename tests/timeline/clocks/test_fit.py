"""Clock offset, drift and steps, checked against known capture times.

A foreign clock is fitted to the earliest arrivals, so its expected error is the default delivery delay of 1 ms.
"""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clock_streams import SyntheticStream, compute_max_error, fit_synthetic_streams

DELAY_PROFILES = {
    "stall": lambda t: 0.01 + np.where((t > 10) & (t < 13), 13 - t, 0),
    "stall at the end": lambda t: 0.01 + np.where(t > 27, 30 - t, 0),
    "backlog at the start": lambda t: 0.01 + np.maximum(2 - t, 0),
    "slower from the middle": lambda t: np.where(t > 15, 0.2, 0.01),
    "oscillating": lambda t: 0.1 + 0.09 * np.sin(t / 2),
    "congestion": lambda t: np.where((t > 5) & (t < 25), 0.6, 0.02),
    "queue filling": lambda t: 0.007 * t,
    "queue filling slowly": lambda t: 0.02 + 0.003 * t,
    "bursts": lambda t: 0.2 - t % 0.2,
}


@given(st.floats(0, 0.2), st.floats(0, 0.03), st.floats(0, 0.2), st.sampled_from([2, 8, 30]), st.integers(0, 999))
def test_fit_shared_clock_leaves_stamps_unchanged(delay_s, jitter_s, drop_fraction, duration_s, seed):
    options = {"duration_s": duration_s, "seed": seed, "drop_fraction": drop_fraction}
    camera = SyntheticStream(30, delay_s=delay_s, jitter_s=jitter_s, **options)
    result = fit_synthetic_streams(camera, SyntheticStream(100, **options))
    assert [clock.kind for clock in result.clocks] == ["shared", "shared"]
    assert compute_max_error(*result.errors_ms) == 0


@pytest.mark.parametrize("profile", DELAY_PROFILES)
@pytest.mark.parametrize("drop_fraction", [0, 0.03])
def test_fit_varying_delivery_delay_leaves_stamps_unchanged(profile, drop_fraction):
    camera = SyntheticStream(30, delay_s=DELAY_PROFILES[profile], drop_fraction=drop_fraction)
    assert compute_max_error(*fit_synthetic_streams(camera, SyntheticStream(100)).errors_ms) == 0


@pytest.mark.parametrize("load", [lambda t: t, lambda t: 20 - t], ids=["rising", "falling"])
def test_fit_changing_cpu_load_leaves_stamps_unchanged(load):
    for seed in range(20):
        waits = np.random.default_rng(seed).gamma(6, size=600)
        camera = SyntheticStream(
            30, delay_s=lambda t, waits=waits: 0.002 + waits * 0.0002 * load(t), duration_s=20, seed=seed
        )
        assert compute_max_error(*fit_synthetic_streams(camera).errors_ms) == 0


@given(st.sampled_from([-3e7, -5, -1, -0.3, 0.05, 2]), st.floats(-0.002, 0.002), st.integers(0, 999))
def test_fit_foreign_clock_removes_offset_and_drift(offset_s, drift, seed):
    camera = SyntheticStream(
        30, lambda t: t + offset_s + drift * t, jitter_s=0.003, drop_fraction=0.02, duration_s=20, seed=seed
    )
    result = fit_synthetic_streams(camera, SyntheticStream(100, duration_s=20))
    assert compute_max_error(result.errors_ms[0], expected=1) < 1
    assert compute_max_error(result.errors_ms[1]) == 0
    assert result.clocks[0].offset_ns / 1e9 == pytest.approx(offset_s, abs=0.003)
    assert result.clocks[0].drift_ms_per_s == pytest.approx(1000 * drift, abs=0.05)


def test_fit_drift_within_delivery_range_is_corrected():
    result = fit_synthetic_streams(SyntheticStream(30, lambda t: t * 0.999, delay_s=0.04), SyntheticStream(100))
    assert "drifting -1.0" in result.clocks[0].describe_correction()
    assert compute_max_error(result.errors_ms[0]) < 1


def test_fit_drift_that_varies_over_an_hour_is_corrected():
    camera = SyntheticStream(30, lambda t: t + 4 + 0.05 * np.sin(t / 500), duration_s=3600)
    result = fit_synthetic_streams(camera, SyntheticStream(100, duration_s=3600))
    assert compute_max_error(result.errors_ms[0], expected=1) < 0.5


def test_fit_streams_on_one_foreign_clock_keeps_relative_timing():
    def read_robot_clock(t):
        return t - 7 + 0.0015 * t

    camera, joints = SyntheticStream(30, read_robot_clock, delay_s=0.08), SyntheticStream(100, read_robot_clock)
    result = fit_synthetic_streams(camera, joints, SyntheticStream(50))
    assert compute_max_error(result.errors_ms[0], expected=result.errors_ms[1].mean()) < 0.1
    assert result.clocks[0].shared_with == ("/at_100_hz",)
    assert result.clocks[0].delay_ns == pytest.approx(79e6, abs=0.5e6)


def test_fit_foreign_clocks_with_different_drift_are_separate():
    camera, joints = SyntheticStream(30, lambda t: t * 1.001 + 3), SyntheticStream(100, lambda t: t + 3)
    result = fit_synthetic_streams(camera, joints, SyntheticStream(50))
    assert result.clocks[0].shared_with == ()
    assert compute_max_error(*result.errors_ms[:2], expected=1) < 0.5


@pytest.mark.parametrize(("offset_s", "step_s"), [(3, 1), (3, -1), (3, 0.02), (0, 2), (0, -2), (0, -0.1), (-0.6, 0.6)])
def test_fit_clock_step_splits_model(offset_s, step_s):
    camera = SyntheticStream(30, lambda t: t + offset_s + step_s * (t > 12), drop_fraction=0.02)
    result = fit_synthetic_streams(camera, SyntheticStream(100))
    assert result.clocks[0].step_count == 1
    assert compute_max_error(result.errors_ms[0]) < 1.5


@pytest.mark.parametrize("steps_s", [(0.02, 0), (-0.02, 0), (-0.008, 0), (0.015, 0.012), (-0.1, -0.08), (-0.1, 0.1)])
def test_fit_steps_within_delivery_range_are_corrected(steps_s):
    camera = SyntheticStream(30, lambda t: t + steps_s[0] * (t > 10) + steps_s[1] * (t > 20), delay_s=0.04)
    assert compute_max_error(fit_synthetic_streams(camera, SyntheticStream(100)).errors_ms[0]) < 0.5


def test_fit_frame_dropped_from_queue_is_not_a_step():
    camera = SyntheticStream(30, delay_s=0.1)
    camera.true_ns = np.delete(camera.true_ns, 400)
    camera.timestamps = replace(
        camera.timestamps, stamp_ns=camera.true_ns, arrival_ns=camera.timestamps.arrival_ns[:-1]
    )
    assert compute_max_error(fit_synthetic_streams(camera, SyntheticStream(100)).errors_ms[0]) == 0


def test_fit_step_of_common_clock_keeps_relative_timing():
    def read_robot_clock(t):
        return t + 5 - 2 * (t > 12)

    camera, joints = SyntheticStream(30, read_robot_clock, delay_s=0.08), SyntheticStream(100, read_robot_clock)
    assert compute_max_error(*fit_synthetic_streams(camera, joints).errors_ms, expected=1) < 0.5


@pytest.mark.parametrize(("rig_keys", "max_error_ms"), [({"clock": "foreign"}, 2), ({"stamp": "receive"}, 4)])
def test_fit_rig_keys_force_correction_within_delivery_range(rig_keys, max_error_ms):
    camera = SyntheticStream(30, lambda t: t - 0.1).configure(**rig_keys)
    assert compute_max_error(*fit_synthetic_streams(camera).errors_ms) < max_error_ms


def test_fit_clock_shared_in_rig_disables_correction():
    camera = SyntheticStream(30, delay_s=0.7).configure(clock="shared")
    assert compute_max_error(*fit_synthetic_streams(camera).errors_ms) == 0
