"""Each injected fault is detected in its episode, and defect-free datasets have no findings."""

import pytest

from clapboard.quality.checks.findings import CHECKS
from clapboard.quality.checks.runner import check_dataset
from tests.support.quality.demonstrations import (
    FPS,
    build_sample_demonstrations,
    simulate_demonstrations,
    write_demonstrations,
    write_with_lerobot,
)
from tests.support.quality.faults import FAULTS, is_fault_detected, write_faulty_dataset

pytestmark = pytest.mark.slow

CHECKS_THAT_DECODE = {"black", "blown_out", "frozen", "blurred", "swapped_cameras", "picture_lag", "unreadable_video"}
# Encoding and analyzing real video is slow, so only benchmarks.checks injects the other faults into it.
SAMPLE_VIDEO_FAULTS = ["frozen_camera", "spike", "stalled_motor"]


@pytest.fixture(autouse=True)
def _empty_cache(_session_cache):
    """Override the empty cache of each test, so that only the videos that a fault changes are encoded again."""


@pytest.fixture(scope="module")
def simulated_demonstrations():
    return simulate_demonstrations(seed=0)


@pytest.fixture(scope="module")
def sample_demonstrations(samples):
    return build_sample_demonstrations(samples, seed=0, image_size=(160, 120), max_frame_count=170)


def assert_fault_detected(fault_name, directory, demonstrations):
    episode_index = write_faulty_dataset(fault_name, directory, demonstrations, seed=0)
    decode_mode = "sampled" if CHECKS_THAT_DECODE.intersection(FAULTS[fault_name].expected_checks) else "none"
    findings = check_dataset(directory, decode_mode, workers=1).findings
    assert is_fault_detected(fault_name, episode_index, findings), findings
    assert {finding.episode for finding in findings if finding.severity == "error"} <= {episode_index, None}
    assert {finding.check for finding in findings} <= CHECKS.keys()
    if decode_mode == "sampled":
        for finding in findings:
            assert not finding.end_s or finding.end_s <= len(demonstrations[finding.episode]) / FPS


@pytest.mark.parametrize("fault_name", FAULTS)
def test_check_simulated_fault_is_detected(fault_name, simulated_demonstrations, tmp_path):
    assert_fault_detected(fault_name, tmp_path / "dataset", simulated_demonstrations)


@pytest.mark.parametrize("fault_name", SAMPLE_VIDEO_FAULTS)
def test_check_fault_in_real_samples_is_detected(fault_name, sample_demonstrations, tmp_path):
    assert_fault_detected(fault_name, tmp_path / "dataset", sample_demonstrations)


@pytest.mark.parametrize(("version", "decode_mode"), [("v3.0", "sampled"), ("v2.1", "all")])
def test_check_clean_simulation_has_no_findings(version, decode_mode, simulated_demonstrations, tmp_path):
    directory = write_demonstrations(tmp_path / "dataset", simulated_demonstrations, version)
    result = check_dataset(directory, decode_mode, workers=1)
    assert [finding.check for finding in result.findings] == ([] if version == "v3.0" else ["old_version"])
    lags_ms = [lag.lag_ms for lags in result.camera_lags.values() for lag in lags.by_episode.values()]
    assert sum(abs(lag_ms) < 10 for lag_ms in lags_ms) >= 6


def test_check_clean_real_samples_have_no_errors(sample_demonstrations, tmp_path):
    result = check_dataset(write_demonstrations(tmp_path / "dataset", sample_demonstrations), workers=1)
    assert "error" not in result.get_episode_statuses()


@pytest.mark.lerobot
def test_check_dataset_written_by_lerobot_has_no_findings(simulated_demonstrations, tmp_path):
    pytest.importorskip("lerobot")
    result = check_dataset(write_with_lerobot(tmp_path / "stock", simulated_demonstrations[:3]), workers=1)
    assert result.findings == []
    assert result.get_episode_statuses() == ["ok"] * 3
