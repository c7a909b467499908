"""The camera latency of a recording that is appended to a dataset."""

import json

import pytest

from clapboard.dataset.sidecar.model import SIDECAR_FILE, read_sidecar
from tests.support.exports import add_take, export_recordings
from tests.support.worlds.recordings import CAMERA, RIG_TEXT, TimestampModel, build_bag, make_world


@pytest.mark.slow
def test_append_unmeasurable_recording_uses_dataset_latency(tmp_path):
    world, dataset = make_world("fixed", seed=1, duration_s=13, disturbance=None), tmp_path / "dataset"

    def append_recording(start_s, end_s, **timing):
        bag = build_bag(world, TimestampModel(latency_s=0.08, **timing), (start_s, end_s))
        path = add_take(bag, start_s + 0.1, start_s + 1).write_recording(tmp_path / str(start_s), rig_text=RIG_TEXT)
        export_recordings([path], dataset, append=True)
        return read_sidecar(dataset).recordings[-1].latency[CAMERA]

    measured = append_recording(0, 10)
    assert measured.latency_ms == pytest.approx(80, abs=5)
    assert append_recording(10, 11.2).latency_ms == pytest.approx(measured.latency_ms, abs=0.5)

    # Release 0.1.0 stored no settings. The camera's driver has also restarted with another clock.
    sidecar = json.loads((dataset / SIDECAR_FILE).read_text())
    for recording in sidecar["recordings"]:
        recording["settings"] = None
    (dataset / SIDECAR_FILE).write_text(json.dumps(sidecar))
    restarted = append_recording(11.5, 12.7, offset_s=2)
    assert restarted.exposure_to_arrival_ms == pytest.approx(measured.exposure_to_arrival_ms, abs=0.5)
