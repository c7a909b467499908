"""The precedence of latency sources, pooling, and transferring a lag to other timestamps."""

from statistics import stdev

import pytest

from clapboard.rig.calibration import Calibration, Latency
from clapboard.rig.loader import parse_calibration, parse_rig
from clapboard.timeline.clocks.model import ClockModel
from clapboard.timeline.latency.latency_warnings import format_latency_warnings
from clapboard.timeline.latency.result import CameraMeasurement, LagEstimate, SearchScore
from clapboard.timeline.latency.selection import combine_measurements, select_latencies
from tests.support.worlds.recordings import CAMERA, RIG_TEXT

CALIBRATION = Calibration(latency={CAMERA: Latency(latency_ms=40, exposure_to_arrival_ms=45)})


def make_measurement(lag_ms=None, error_ms=0.5, delay_ms=5, clock_kind="shared", topic="/cam", leader_offset_ms=0.0):
    """Return a measurement of `lag_ms`. Without one, the camera shows no motion."""
    estimate = LagEstimate("static_image")
    if lag_ms is not None:
        estimate = LagEstimate("found", lag_ms, error_ms, leader_offset_ms=leader_offset_ms)
    return CameraMeasurement(estimate, ClockModel(topic, clock_kind, delay_ns=delay_ms * 10**6))


def select_camera_latencies(*measurements, calibration=None, rig_text=RIG_TEXT):
    """Return the camera's `Latency` in each recording, given one measurement per recording."""
    count = len(measurements)
    rigs, calibrations = [parse_rig(rig_text, "rig")] * count, [calibration or Calibration()] * count
    selected = select_latencies([{CAMERA: measurement} for measurement in measurements], rigs, calibrations)
    return [latencies[CAMERA] for latencies in selected]


def select_sources(*measurements, **options):
    """Like `select_camera_latencies`, but return (source, latency_ms) pairs."""
    return [(latency.source, latency.latency_ms) for latency in select_camera_latencies(*measurements, **options)]


UNMEASURED = make_measurement()


def test_rig_latency_takes_precedence_over_a_measurement():
    rig_text = RIG_TEXT.replace("/cam}", "/cam, latency_ms: 12}")
    assert select_sources(make_measurement(60), calibration=CALIBRATION, rig_text=rig_text) == [("rig", 12)]


def test_measurement_and_pool_take_precedence_over_the_calibration():
    sources = select_sources(make_measurement(60), UNMEASURED, calibration=CALIBRATION)
    assert sources == [("measured", 60), ("pooled", 60)]


def test_unmeasured_camera_uses_the_calibration_or_no_latency():
    assert select_sources(UNMEASURED, calibration=CALIBRATION) == [("calibration", 40)]
    assert select_sources(UNMEASURED) == [("none", 0)]


def test_measured_zero_overrides_the_calibration_at_any_delivery_delay():
    measurements = make_measurement(3.5, error_ms=1), make_measurement(delay_ms=150)
    assert select_sources(*measurements, calibration=CALIBRATION) == [("measured", 0), ("pooled", 0)]


def test_small_lag_is_applied_to_arrival_based_times():
    assert select_sources(make_measurement(2.5, delay_ms=0, clock_kind="receive")) == [("measured", 2.5)]


def test_imprecise_lags_pool_to_a_precise_one():
    measurements = [make_measurement(lag_ms, error_ms=4) for lag_ms in (14, 22, 18, 18)]
    assert select_sources(*measurements) == [("pooled", 18)] * 4


@pytest.mark.parametrize(
    ("lag_ms", "calibration", "expected"),
    [(5, None, ("measured", 0)), (45, CALIBRATION, ("calibration", 40)), (90, CALIBRATION, ("measured", 90))],
)
def test_single_imprecise_lag_yields_only_to_a_consistent_calibration(lag_ms, calibration, expected):
    assert select_sources(make_measurement(lag_ms, error_ms=4), calibration=calibration) == [expected]


def test_disagreeing_measurements_are_not_pooled():
    measurements = [make_measurement(30), make_measurement(90)]
    assert select_sources(*measurements, UNMEASURED) == [("measured", 30), ("measured", 90), ("pooled", 90)]
    assert "disagree" in combine_measurements(measurements).note


def test_measurement_of_another_topic_is_not_pooled():
    assert select_sources(make_measurement(30, topic="/other"), UNMEASURED)[1] == ("none", 0)


@pytest.mark.parametrize(
    ("target", "expected_ms"),
    [(make_measurement(delay_ms=205), -160), (make_measurement(delay_ms=0, clock_kind="foreign"), 45)],
)
def test_exposure_to_arrival_delay_transfers_to_shifted_stamps(target, expected_ms):
    assert select_sources(make_measurement(40), target)[1] == ("pooled", expected_ms)
    assert select_sources(target, calibration=CALIBRATION) == [("calibration", expected_ms)]


def test_calibrated_latency_is_clamped_to_the_arrival_time():
    calibration = Calibration(latency={CAMERA: Latency(latency_ms=-300)})
    assert select_sources(UNMEASURED, calibration=calibration) == [("calibration", -5)]


def test_adding_recordings_does_not_change_previous_latencies():
    previous = [make_measurement(60), UNMEASURED, make_measurement(62, error_ms=3)]
    assert select_sources(*previous, make_measurement(61), make_measurement(59))[:3] == select_sources(*previous)


def test_pool_keeps_the_leader_offset_if_every_recording_has_one():
    latency = combine_measurements([make_measurement(60, 2, leader_offset_ms=40)] * 2)
    assert latency.leader_offset_ms == 40
    assert "40 ms more if only the leader" in latency.note


def test_pool_drops_the_leader_offset_if_one_recording_rules_it_out():
    latency = combine_measurements([make_measurement(60, 2, leader_offset_ms=40), make_measurement(60, 2)])
    assert latency.leader_offset_ms is None
    assert "leader" not in latency.note


def test_leader_warning_depends_on_the_field_and_not_on_the_note():
    assert CAMERA in next(format_latency_warnings(CAMERA, Latency(latency_ms=60, leader_offset_ms=40)))
    assert not list(format_latency_warnings(CAMERA, Latency(latency_ms=60, note="if only the leader arm is in view")))
    assert not list(format_latency_warnings(CAMERA, Latency(latency_ms=0, leader_offset_ms=40)))


def test_calibration_with_a_leader_note_but_no_offset_is_still_used():
    """Release 0.1.0 stored the leader offset only in the note."""
    note = "the picture lags the joints by 60.0 ± 0.5 ms in 2 recordings"
    note += "; by 40 ms more if only the leader arm is in view"
    calibration = parse_calibration(
        f"latency:\n  {CAMERA}: {{latency_ms: 60, source: measured, note: '{note}'}}", "file"
    )
    assert calibration.latency[CAMERA].note == note
    assert select_sources(UNMEASURED, calibration=calibration) == [("calibration", 60)]


def test_note_names_a_misspelled_camera_in_the_calibration():
    calibration = Calibration(latency={"observation.images.cma": Latency(latency_ms=40)})
    (latency,) = select_camera_latencies(UNMEASURED, calibration=calibration)
    assert "observation.images.cma" in latency.note


SIDE_CAMERA = "observation.images.side"


def select_pair_latencies(measurement, side_estimate):
    """Return the latencies of one recording's camera and of a second camera with `side_estimate`."""
    rig = parse_rig(f"{RIG_TEXT}  {SIDE_CAMERA}: {{topic: /side}}\n", "rig")
    side = CameraMeasurement(side_estimate, ClockModel("/side", delay_ns=5 * 10**6))
    return list(select_latencies([{CAMERA: measurement, SIDE_CAMERA: side}], [rig], [Calibration()])[0].values())


def make_weak_estimate(lag_ms, score=3.2):
    curve = tuple(SearchScore(grid_ms, score * (abs(grid_ms - lag_ms) <= 25)) for grid_ms in range(-350, 551, 25))
    return LagEstimate("weak", lag_ms, 5.0, search_curve=curve, window_count=10)


def test_camera_is_not_corrected_away_from_an_unmeasured_neighbor():
    latency, _ = select_pair_latencies(make_measurement(44), LagEstimate("unrelated", window_count=10))
    assert (latency.source, latency.latency_ms) == ("none", 0)
    assert SIDE_CAMERA in latency.note


@pytest.mark.parametrize(
    ("measurement", "side_estimate", "expected_ms"),
    [
        (make_measurement(44), LagEstimate("static_image"), [44, 0]),
        (make_measurement(-700, delay_ms=750), LagEstimate("unrelated", window_count=10), [-700, 0]),
        (make_measurement(44), make_weak_estimate(50), [44, 50]),
        (make_measurement(7), LagEstimate("found", 5, 3), [7, 5]),
        (make_measurement(60), LagEstimate("found", 2, 1), [60, 0]),
    ],
    ids=["static neighbor", "implausible for the neighbor", "weak neighbor", "two small lags", "exact neighbor"],
)
def test_cameras_are_corrected_if_they_cannot_end_up_further_apart(measurement, side_estimate, expected_ms):
    assert [latency.latency_ms for latency in select_pair_latencies(measurement, side_estimate)] == expected_ms


@pytest.mark.parametrize(
    ("lags_ms", "expected"), [([50], ("none", 0)), ([50, 50], ("pooled", 50)), ([50, 300], ("none", 0))]
)
def test_weak_lags_give_a_latency_only_if_their_evidence_adds_up(lags_ms, expected):
    measurements = [CameraMeasurement(make_weak_estimate(lag_ms), ClockModel("/cam")) for lag_ms in lags_ms]
    assert select_sources(*measurements)[0] == expected


@pytest.mark.parametrize(("side_lag_ms", "expected_ms"), [(65, [60, 65]), (100, [0, 0]), (250, [0, 250])])
def test_lag_of_either_arm_is_applied_only_if_another_camera_agrees(side_lag_ms, expected_ms):
    latencies = select_pair_latencies(make_measurement(60, leader_offset_ms=40), LagEstimate("found", side_lag_ms, 1))
    assert [latency.latency_ms for latency in latencies] == expected_ms


def test_pooled_residual_of_backlash_is_treated_as_zero():
    measurement = CameraMeasurement(LagEstimate("found", 10, 3, backlash_ms=5), ClockModel("/cam"))
    assert select_sources(measurement, measurement) == [("pooled", 0)] * 2


def test_pooled_uncertainty_covers_the_scatter_between_recordings():
    lags_ms = [40, 52, 44, 56, 48, 48]
    latency = combine_measurements([make_measurement(lag_ms, error_ms=1) for lag_ms in lags_ms])
    assert latency.latency_ms == 48
    assert latency.uncertainty_ms == pytest.approx(stdev(lags_ms) / len(lags_ms) ** 0.5, abs=0.1)


def test_imprecise_outlier_gets_the_pooled_lag():
    measurements = [make_measurement(164, error_ms=14), *[make_measurement(49, error_ms=5)] * 3]
    assert select_sources(*measurements) == [("pooled", 49)] * 4
