"""Latency measurement end to end, on recordings of synthetic worlds."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from clapboard.common.files.operations import get_cache_directory
from clapboard.rig.calibration import Calibration, Latency
from clapboard.timeline.latency.measure import measure_command_lag_ms, measure_latencies, measure_recordings
from clapboard.timeline.latency.measurement_job import compute_source_digest
from clapboard.timeline.latency.selection import select_latencies
from tests.support.bags import build_simple_bag, encode_jpeg, make_sample_times, to_timestamp_ns
from tests.support.worlds import scenes
from tests.support.worlds.motion import (
    generate_periodic_motion,
    generate_random_motion,
    generate_reaching_motion,
    generate_rest_pose,
    generate_stick_slip_motion,
    simulate_motion,
)
from tests.support.worlds.recordings import (
    CAMERA,
    EXACT_TIMESTAMPS,
    RIG_TEXT,
    TimestampModel,
    World,
    build_bag,
    load_timeline,
    make_world,
    record_world,
)

DURATION_S = 12
LATE_80_MS = TimestampModel(latency_s=0.08)
# A follower that is a pure delay of 60 ms, and so moves exactly like its leader.
PURE_DELAY = {"time_constant_s": 0, "delay_s": 0.06}
CACHED_MEASUREMENT_SCRIPT = """
import sys, pathlib
from clapboard.recording.embedded_rig import resolve_rig
from clapboard.recording.reader import open_recording
from clapboard.timeline.builder import build_timeline
from clapboard.timeline.latency.measure import measure_latencies
recording = open_recording(pathlib.Path(sys.argv[1]))
print(measure_latencies(build_timeline(recording, resolve_rig(recording).rig)))
print(sorted({"av", "cv2"} & set(sys.modules)))
"""


@cache
def get_world(scene, seed=1, **options):
    """Return a cached world: by default DURATION_S long, with three joints and no disturbance."""
    return make_world(scene, seed, **{"duration_s": DURATION_S, "disturbance": None, "joint_count": 3} | options)


def get_wrist_world_with_motion(generator, seed, **options):
    """Return the images of the wrist world, paired with joints that move independently of them."""
    return replace(get_world("wrist"), motion=simulate_motion(generator, seed, DURATION_S, **options))


def get_unrelated_world():
    return get_wrist_world_with_motion(generate_random_motion, 9, joint_count=3)


def measure_directories(*directories):
    """Return the camera's `Latency` in each recording, measured together as an export does."""
    timelines = [load_timeline(directory) for directory in directories]
    rigs = [timeline.rig for timeline in timelines]
    selected = select_latencies(measure_recordings(timelines), rigs, [Calibration()] * len(rigs))
    return [latencies[CAMERA] for latencies in selected]


def load_corrected_timeline(directory):
    """Return the recording's timeline with its measured latency applied."""
    timeline = load_timeline(directory)
    (latencies,) = select_latencies([measure_latencies(timeline)], [timeline.rig], [Calibration()])
    return timeline.with_latencies(latencies)


@pytest.fixture
def measure_world(tmp_path):
    """A function with the arguments of `record_world`, less the directory, that returns the camera's `Latency`."""

    def record_and_measure(world, timestamps=EXACT_TIMESTAMPS, **options):
        return measure_directories(record_world(world, tmp_path / "take", timestamps, **options))[0]

    return record_and_measure


class TestAccuracy:
    @pytest.mark.parametrize(("scene", "tolerance_ms"), [("wrist", 3), ("fixed", 5)])
    @pytest.mark.parametrize("expected_ms", [150, 30, -200])
    def test_late_or_early_stamps_are_measured(self, measure_world, scene, tolerance_ms, expected_ms):
        latency = measure_world(get_world(scene), TimestampModel(latency_s=expected_ms / 1000))
        assert latency.source == "measured"
        assert abs(latency.latency_ms - expected_ms) <= min(tolerance_ms, 4 * latency.uncertainty_ms + 0.5)
        assert latency.exposure_to_arrival_ms == pytest.approx(max(expected_ms, 0) + 4, abs=tolerance_ms)

    @pytest.mark.parametrize("scene", ["wrist", "fixed"])
    def test_exact_stamps_measure_zero_despite_slow_delivery(self, measure_world, scene):
        latency = measure_world(get_world(scene), TimestampModel(delay_s=0.2))
        assert latency.source == "measured"
        assert latency.latency_ms == 0

    @pytest.mark.slow
    @pytest.mark.parametrize("disturbance", [scenes.add_moving_hand, scenes.add_overlay, scenes.add_changing_light])
    def test_visual_disturbance_is_ignored(self, measure_world, disturbance):
        latency = measure_world(get_world("fixed", disturbance=disturbance), LATE_80_MS)
        assert latency.latency_ms == pytest.approx(80, abs=5)

    @pytest.mark.slow
    @pytest.mark.parametrize(("joint_count", "joint_scale"), [(2, 1e-6), (64, 4096)])
    def test_joint_count_and_units_do_not_matter(self, measure_world, joint_count, joint_scale):
        latency = measure_world(get_world("fixed", 4, joint_count=joint_count), LATE_80_MS, joint_scale=joint_scale)
        assert latency.latency_ms == pytest.approx(80, abs=5)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "options",
        [{"rate_hz": 15}, {"rate_hz": 60}, {"generator": generate_stick_slip_motion, "time_constant_s": 0.015}],
        ids=["15 Hz", "60 Hz", "stick-slip"],
    )
    def test_frame_rate_and_stick_slip_do_not_matter(self, measure_world, options):
        assert measure_world(get_world("fixed", **options), LATE_80_MS).latency_ms == pytest.approx(80, abs=5)

    @pytest.mark.slow
    def test_one_slow_sine_wave_per_joint_is_measured(self, measure_world):
        def generate_sine_motion(rng, times_s, joint_count):
            return 0.2 * np.sin(np.linspace(1, 3.5, joint_count) * times_s[:, None] + np.arange(joint_count))

        world = get_world("wrist", generator=generate_sine_motion, joint_count=6, rate_hz=20)
        assert measure_world(world, LATE_80_MS).latency_ms == pytest.approx(80, abs=5)

    def test_lost_repeated_and_corrupt_frames_are_tolerated(self, measure_world):
        world = get_world("wrist")
        jpegs = list(world.jpegs)
        jpegs[40], jpegs[100], jpegs[200] = jpegs[40][:900], jpegs[99], b"not an image"
        delivered = np.flatnonzero(np.arange(len(jpegs)) % 37 != 36)
        world = replace(world, exposures_s=world.exposures_s[delivered], jpegs=[jpegs[index] for index in delivered])
        assert measure_world(world, LATE_80_MS).latency_ms == pytest.approx(80, abs=3)

    def test_duplicates_from_a_half_rate_sensor_are_skipped(self, measure_world):
        world = get_world("wrist")
        world = replace(world, jpegs=[world.jpegs[index // 2 * 2] for index in range(len(world.jpegs))])
        assert measure_world(world, LATE_80_MS).latency_ms == pytest.approx(80, abs=3)

    def test_noiseless_whole_pixel_motion_keeps_exact_stamps(self, measure_world):
        motion = simulate_motion(generate_reaching_motion, 3, DURATION_S, joint_count=2)
        exposures_s = make_sample_times(DURATION_S, 30)
        texture = scenes.generate_texture(np.random.default_rng(0))[::4, ::4]
        shifts_px = np.round(30 * motion.interpolate_positions("actual", exposures_s)).astype(int)
        jpegs = [encode_jpeg(np.dstack([np.roll(texture, shift_px, (0, 1))] * 3)) for shift_px in shifts_px]
        assert measure_world(World(motion, exposures_s, jpegs), TimestampModel(delay_s=0.1)).latency_ms == 0

    def test_velocities_and_wrapped_angles_in_the_state_add_no_lag(self, tmp_path):
        bag, times_s = build_bag(get_world("wrist"), LATE_80_MS), make_sample_times(DURATION_S, 100)
        angles = get_world("wrist").motion.interpolate_positions("measured", times_s)
        bag.add_joint_states("/speeds", times_s, "abc", np.gradient(angles, axis=0), field="velocity")
        bag.add_joint_states("/wrapped", times_s, "xyz", angles % (2 * np.pi))
        sources = "[{topic: /speeds, field: velocity}, {topic: /wrapped, wrap: 6.283185307}]"
        rig_text = RIG_TEXT.replace("{topic: /joint_states}", sources)
        (latency,) = measure_directories(bag.write_recording(tmp_path / "take", rig_text=rig_text))
        assert latency.latency_ms == pytest.approx(80, abs=3)

    @pytest.mark.slow
    def test_small_backlash_is_removed_from_the_lag(self, measure_world):
        latency = measure_world(get_world("fixed", backlash_rad=0.01), TimestampModel(latency_s=0.09))
        assert latency.latency_ms == pytest.approx(90, abs=4)
        assert "backlash" in latency.note

    @pytest.mark.slow
    def test_long_rest_before_the_motion_is_skipped(self, measure_world):
        def generate_delayed_motion(rng, times_s, joint_count):
            return generate_random_motion(rng, times_s, joint_count) * np.clip(times_s - 12, 0, 1)[:, None]

        world = get_world("fixed", duration_s=22, generator=generate_delayed_motion, rate_hz=20)
        assert measure_world(world, LATE_80_MS).latency_ms == pytest.approx(80, abs=5)

    @pytest.mark.slow
    def test_command_lag_is_measured(self, tmp_path):
        timeline = load_timeline(record_world(get_world("leader", **PURE_DELAY), tmp_path / "take"))
        assert measure_command_lag_ms(timeline) == pytest.approx(60, abs=2)


class TestAbstention:
    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("get_misleading_world", "reason"),
        [
            (get_unrelated_world, "does not follow the joints"),
            (lambda: get_world("empty"), "nothing in the image moves"),
            (lambda: get_wrist_world_with_motion(generate_rest_pose, 1), "joints move for too short"),
            (lambda: get_world("fixed", 2, generator=generate_periodic_motion, duration_s=6), "periodic"),
            (lambda: get_world("leader", **PURE_DELAY), "leader arm"),
        ],
        ids=["unrelated", "static image", "static joints", "periodic", "leader of a pure delay"],
    )
    def test_misleading_world_gives_no_latency_and_a_reason(self, measure_world, get_misleading_world, reason):
        latency = measure_world(get_misleading_world(), TimestampModel(delay_s=0.1))
        assert latency.source == "none"
        assert latency.latency_ms == 0
        assert reason in latency.note

    def test_undecodable_images_give_a_note_and_no_error(self, measure_world):
        world = get_world("wrist")
        # The markers are intact, so the recording opens. The declared size, 320x240, becomes 0x0.
        jpegs = [jpeg.replace(b"\x08\x00\xf0\x01\x40", b"\x08" + bytes(4), 1) for jpeg in world.jpegs]
        assert "cannot be decoded" in measure_world(replace(world, jpegs=jpegs)).note

    def test_lag_that_puts_exposure_after_arrival_is_rejected(self, measure_world):
        world = get_world("wrist")
        latency = measure_world(replace(world, exposures_s=world.exposures_s - 0.08))
        assert latency.latency_ms == 0
        assert "after their arrival" in latency.note

    @pytest.mark.parametrize("duration_s", [0.1, 3, 6])
    def test_tiny_images_of_a_frame_counter_give_no_lag(self, tmp_path, duration_s):
        timeline = load_timeline(build_simple_bag(duration_s).write_recording(tmp_path / "take"))
        (measurement,) = measure_latencies(timeline).values()
        assert not measurement.estimate.is_poolable


@pytest.mark.slow
class TestLeaderArm:
    def test_follower_is_used_when_both_arms_are_in_view(self, measure_world):
        latency = measure_world(get_world("both arms"), TimestampModel(latency_s=0.09))
        assert latency.latency_ms == pytest.approx(90, abs=5)

    def test_calibration_is_kept_when_the_lag_matches_the_leader(self, tmp_path):
        world = get_world("leader", **PURE_DELAY)
        timeline = load_timeline(record_world(world, tmp_path / "take", TimestampModel(latency_s=0.12)))
        measurements = measure_latencies(timeline)

        def select_latency(calibrated_ms):
            """Return the latency of the first of two such recordings, which could be pooled."""
            calibration = Calibration(latency={CAMERA: Latency(latency_ms=calibrated_ms)})
            return select_latencies([measurements] * 2, [timeline.rig] * 2, [calibration] * 2)[0][CAMERA]

        assert select_latency(120).source == "calibration"
        assert select_latency(120).latency_ms == 120
        assert select_latency(65).source == "measured"
        assert select_latency(200).source == "measured"
        assert select_latency(65).leader_offset_ms == pytest.approx(60, abs=2)
        assert "ms more if only the leader arm is in view" in select_latency(65).note

    def test_positive_lag_of_either_arm_is_refused_with_both_values(self, measure_world):
        latency = measure_world(get_world("leader", **PURE_DELAY), TimestampModel(0.12))
        assert latency.source == "none"
        match = re.search(r"latency_ms: (\S+) if it sees the follower, or (\S+) if only the leader", latency.note)
        assert list(map(int, match.groups())) == pytest.approx([60, 120], abs=5)

    def test_leader_of_a_sluggish_follower_is_measured_against_the_commands(self, measure_world):
        latency = measure_world(get_world("leader", time_constant_s=0.15), TimestampModel(0.03))
        assert latency.latency_ms == pytest.approx(30, abs=8)
        assert "against the commands" in latency.note

    def test_note_gives_both_latencies_when_either_arm_fits(self, measure_world):
        note = measure_world(get_world("fixed", **PURE_DELAY), TimestampModel(latency_s=-0.03)).note
        match = re.search(r"latency_ms: (\S+) if it sees the follower, or (\S+) if only the leader", note)
        assert list(map(int, match.groups())) == pytest.approx([-30, 30], abs=5)


class TestClocks:
    @pytest.mark.parametrize(
        "timestamps",
        [
            TimestampModel(latency_s=-0.9, delay_s=0.06),
            TimestampModel(offset_s=5, drift=0.002, delay_s=0.06),
            TimestampModel(has_stamps=False, jitter_s=0.003, delay_s=0.06),
        ],
        ids=["very early", "external clock", "no stamps"],
    )
    def test_arrival_based_times_are_corrected_to_the_exposure(self, tmp_path, timestamps):
        timeline = load_corrected_timeline(record_world(get_world("wrist"), tmp_path / "take", timestamps))
        capture_s = (timeline.lead_camera.capture_ns - timeline.get_series("action")[0].capture_ns[0]) / 1e9
        assert np.percentile(np.abs(capture_s - get_world("wrist").exposures_s), 99) < 0.005

    @pytest.mark.parametrize("camera_settings", ["", ", latency_ms: -700"])
    def test_early_stamps_are_corrected_when_receive_times_copy_them(self, tmp_path, camera_settings):
        timestamps = TimestampModel(latency_s=-0.7, delay_s=-0.7, jitter_s=0)
        rig_text = RIG_TEXT.replace("/cam}", f"/cam{camera_settings}}}")
        timeline = load_corrected_timeline(record_world(get_world("wrist"), tmp_path / "take", timestamps, rig_text))
        assert timeline.lead_camera.latency_ns == pytest.approx(-700e6, abs=3e6)
        assert timeline.latencies[CAMERA].exposure_to_arrival_ms is None

    @pytest.mark.parametrize(
        ("before", "after", "expected_text"),
        [
            # A driver that stamps early, by a different amount in each session.
            (TimestampModel(offset_s=-0.04), TimestampModel(offset_s=-0.19), "corrected"),
            (TimestampModel(offset_s=-0.2), TimestampModel(offset_s=-0.06), "corrected"),
            # Exact stamps, over a link that is slower after the restart.
            (TimestampModel(), TimestampModel(delay_s=0.06), "left alone"),
        ],
    )
    @pytest.mark.parametrize("stop_s", [2.5, 8])
    def test_exposure_times_are_correct_across_a_driver_restart(self, tmp_path, before, after, expected_text, stop_s):
        world, restart_s = get_world("wrist"), stop_s + 1.5
        bag = build_bag(world, before, span_s=(0, stop_s))
        build_bag(world, after, span_s=(restart_s, np.inf), bag=bag)
        timeline = load_corrected_timeline(bag.write_recording(tmp_path / "take", rig_text=RIG_TEXT))

        exposures_s = world.exposures_s[(world.exposures_s < stop_s) | (world.exposures_s >= restart_s)]
        errors_ns = timeline.lead_camera.capture_ns - list(map(to_timestamp_ns, exposures_s))
        assert np.abs(errors_ns).max() < 3e6
        (warning,) = (warning for warning in timeline.warnings if "resumed after a dropout" in warning)
        assert expected_text in warning

    @pytest.mark.parametrize("stamp_offset_s", [None, 3], ids=["no stamps", "external clock"])
    def test_images_are_aligned_to_joints_that_are_timed_by_arrival(self, tmp_path, stamp_offset_s):
        bag, times_s = build_bag(get_world("wrist")), make_sample_times(DURATION_S, 100)
        angles = get_world("wrist").motion.interpolate_positions("measured", times_s)
        bag.add_joint_states("/remote", times_s, "abc", angles, delay_s=0.04, stamp_offset_s=stamp_offset_s)
        rig_text = RIG_TEXT.replace("/joint_states", "/remote")
        (latency,) = measure_directories(bag.write_recording(tmp_path / "take", rig_text=rig_text))
        assert latency.latency_ms == pytest.approx(-40, abs=3)


class TestSeveralRecordings:
    def test_short_recordings_are_pooled_across_stamp_shifts(self, tmp_path):
        spans_by_latency_ms = {-20: (0, 4), -110: (4, 8), -200: (8, 12), -60: (2, 6), -150: (6, 7)}
        directories = []
        for latency_ms, span_s in spans_by_latency_ms.items():
            timestamps = TimestampModel(latency_s=latency_ms / 1000, delay_s=0.04)
            directories.append(record_world(get_world("wrist"), tmp_path / str(latency_ms), timestamps, span_s=span_s))
        latencies = measure_directories(*directories)
        assert [latency.latency_ms for latency in latencies] == pytest.approx(list(spans_by_latency_ms), abs=3)
        assert latencies[-1].source == "pooled"

    @pytest.mark.slow
    def test_later_recording_with_another_latency_is_measured(self, tmp_path):
        first = record_world(get_world("wrist"), tmp_path / "first", TimestampModel(latency_s=0.04))
        second = record_world(get_world("wrist"), tmp_path / "second", TimestampModel(latency_s=0.1))
        latencies_ms = [latency.latency_ms for latency in measure_directories(first, second)]
        assert latencies_ms == pytest.approx([40, 100], abs=3)

    @pytest.mark.slow
    def test_later_recording_is_measured_after_an_unrelated_first(self, tmp_path):
        first = record_world(get_unrelated_world(), tmp_path / "first")
        second = record_world(get_world("wrist"), tmp_path / "second", TimestampModel(latency_s=0.1))
        assert measure_directories(first, second)[1].source == "measured"


class TestCache:
    @pytest.mark.slow
    def test_cache_hit_imports_neither_pyav_nor_opencv(self, tmp_path):
        directory = record_world(get_world("wrist"), tmp_path / "take", TimestampModel(latency_s=0.05))
        expected = measure_latencies(load_timeline(directory))
        output = subprocess.check_output([sys.executable, "-c", CACHED_MEASUREMENT_SCRIPT, directory], text=True)
        assert output.splitlines() == [str(expected), "[]"]

    def test_corrupt_entry_is_measured_again(self, tmp_path):
        directory = record_world(get_world("wrist"), tmp_path / "take", TimestampModel(latency_s=0.05))
        expected = measure_latencies(load_timeline(directory))
        entry_paths = [path for path in get_cache_directory("index").iterdir() if b'"lag_ms": ' in path.read_bytes()]
        assert entry_paths
        for path in entry_paths:
            path.write_bytes(re.sub(rb'("lag_ms": )\d', rb"\g<1>9", path.read_bytes()))
        assert measure_latencies(load_timeline(directory)) == expected

    def test_source_digest_covers_subpackages(self, tmp_path):
        for name in ("original", "edited"):
            (tmp_path / name / "estimator").mkdir(parents=True)
            (tmp_path / name / "estimator" / "regression.py").write_text(f"VERSION = {name!r}")
        assert compute_source_digest(tmp_path / "edited") != compute_source_digest(tmp_path / "original")
