"""`clapboard calibrate latency`, and the latencies that export stores."""

import cv2
import pytest

from clapboard.rig.loader import load_rig, parse_calibration
from clapboard.sim.scenario import Scenario, Timing
from clapboard.sim.synthesize import synthesize
from tests.support.bags import RIG_TEXT, build_simple_bag
from tests.support.command import run_clapboard

WORLD, WRIST = "observation.images.world", "observation.images.wrist"


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    scenario = Scenario(size=(160, 120), world=Timing(latency_ms=70), wrist=Timing(latency_ms=40))
    return synthesize(tmp_path_factory.mktemp("sim") / "takes", scenario)


def get_latencies_ms(calibration):
    return {feature: latency.latency_ms for feature, latency in calibration.latency.items()}


@pytest.mark.slow
def test_command_merges_latencies_into_the_rigs_calibration_file(simulation, tmp_path):
    rig_path, calibration_path = tmp_path / "rig.yaml", tmp_path / "rig.calibration.yaml"
    rig_path.write_text(simulation.rig_text)
    calibration_path.write_text(f"# A comment\nlatency:\n  {WORLD}: {{latency_ms: 1}}\n  other: {{latency_ms: 2}}\n")
    result = run_clapboard("calibrate", "latency", simulation.directory, "--rig", rig_path)

    calibration = load_rig(rig_path).calibration
    assert get_latencies_ms(calibration) == pytest.approx({WORLD: 70, WRIST: 40, "other": 2}, abs=3)
    assert calibration.latency[WORLD].exposure_to_arrival_ms == pytest.approx(72, abs=3)
    assert 10 < calibration.command_lag_ms < 100
    assert "follow their commands" in result.stdout
    assert calibration_path.read_text().startswith("# A comment")
    assert cv2.imread(str(tmp_path / "rig.calibration.latency.png")).std() > 0


@pytest.mark.slow
def test_export_stores_the_measured_latencies_as_a_calibration_file(simulation, tmp_path):
    run_clapboard("export", simulation.directory, "--out", tmp_path / "dataset")
    calibration = parse_calibration((tmp_path / "dataset/meta/clapboard/calibration.yaml").read_text(), "sidecar")
    assert get_latencies_ms(calibration) == pytest.approx({WORLD: 70, WRIST: 40}, abs=3)


@pytest.mark.slow
def test_command_saves_nothing_when_no_camera_is_measured(tmp_path):
    recording = build_simple_bag(1).write_recording(tmp_path / "take")
    result = run_clapboard("calibrate", "latency", recording, "--out", tmp_path / "calibration.yaml", status=1)
    assert "not measured" in result.stdout
    assert not (tmp_path / "calibration.yaml").exists()


def test_command_does_not_overwrite_a_file_that_is_no_calibration(tmp_path):
    recording, rig_path = build_simple_bag(1).write_recording(tmp_path / "take"), tmp_path / "rig.yaml"
    rig_path.write_text(RIG_TEXT)
    run_clapboard("calibrate", "latency", recording, "--out", rig_path, status=2)
    assert rig_path.read_text() == RIG_TEXT
