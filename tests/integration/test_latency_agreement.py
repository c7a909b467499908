"""`inspect`, export and `check` report the same camera latency."""

import json

import pytest

from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.quality.checks.runner import check_dataset
from clapboard.quality.report.render import write_report
from tests.support.command import run_clapboard
from tests.support.worlds.recordings import CAMERA, RIG_TEXT, TimestampModel, build_bag, make_world

pytestmark = pytest.mark.slow

LATENCY_MS = 100


@pytest.fixture(scope="module")
def recordings_directory(tmp_path_factory):
    """Two recordings of one camera with LATENCY_MS. The second is too short to be measured on its own."""
    directory, world = tmp_path_factory.mktemp("recordings"), make_world("wrist", seed=1, duration_s=9.5)
    for name, (start_s, end_s) in {"a": (0, 8), "b": (8.1, 9.5)}.items():
        bag = build_bag(world, TimestampModel(latency_s=LATENCY_MS / 1000), span_s=(start_s, end_s))
        bag.add_mark(start_s + 0.2, "start", task="reach").add_mark(end_s - 0.2, "stop")
        bag.write_recording(directory / name, RIG_TEXT)
    return directory


def test_inspect_of_several_recordings_shows_the_latencies_that_export_applies(recordings_directory, tmp_path):
    report = json.loads(run_clapboard("inspect", recordings_directory, "--json").stdout)
    inspected_ms = [recording["latency"][CAMERA]["latency_ms"] for recording in report["recordings"]]
    run_clapboard("export", recordings_directory, "--out", tmp_path / "dataset", "--workers", 1)
    exported_ms = [recording.latency[CAMERA].latency_ms for recording in read_sidecar(tmp_path / "dataset").recordings]
    assert inspected_ms == exported_ms == pytest.approx([LATENCY_MS] * 2, abs=5)


def test_check_finds_the_lag_that_export_removes(recordings_directory, tmp_path):
    rig_path = tmp_path / "uncorrected.yaml"
    rig_path.write_text(RIG_TEXT.replace("{topic: /cam}", "{topic: /cam, latency_ms: 0}"))
    results = {}
    for name, options in {"corrected": (), "uncorrected": ("--rig", rig_path)}.items():
        run_clapboard("export", recordings_directory / "a", "--out", tmp_path / name, "--workers", 1, *options)
        results[name] = check_dataset(tmp_path / name, workers=1)
    write_report(results["uncorrected"], tmp_path / "uncorrected.html", workers=1)
    applied_ms = read_sidecar(tmp_path / "corrected").recordings[0].latency[CAMERA].latency_ms

    assert results["uncorrected"].camera_lags[CAMERA].pooled.lag_ms == pytest.approx(applied_ms, abs=8)
    assert "picture_lag" in [finding.check for finding in results["uncorrected"].findings]
    assert "After: if the lag were removed" in (tmp_path / "uncorrected.html").read_text(encoding="utf-8")
    assert results["corrected"].camera_lags[CAMERA].pooled.lag_ms == pytest.approx(0, abs=8)
    assert "picture_lag" not in [finding.check for finding in results["corrected"].findings]
