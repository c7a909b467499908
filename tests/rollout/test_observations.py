"""A policy's live observations have the timing, names and geometry of its training dataset."""

import shutil

import numpy as np
import pytest

from clapboard import open_dataset
from clapboard.dataset.sidecar.model import SIDECAR_FILE, read_sidecar
from clapboard.errors import ClapboardError
from clapboard.export.hub.redaction import redact_sidecar
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from clapboard.images.convert import decode_rgb
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.serializer import serialize_message
from clapboard.rig.calibration import Latency
from clapboard.rig.loader import load_rig
from clapboard.rollout.observations import ObservationBuilder
from clapboard.timeline.live.aligner import LiveAligner
from tests.support.bags import (
    JOINT_NAMES,
    RIG_TEXT,
    BagBuilder,
    build_simple_bag,
    encode_jpeg,
    make_numbered_image,
    make_sample_times,
    to_timestamp_ns,
)

WORLD_KEY, FRONT_KEY = "observation.images.world", "observation.images.front"
CAMERA_TOPIC = "/cam/compressed"


@pytest.fixture
def create_builder(tmp_path):
    def create_builder(dataset_directory, rig_text=RIG_TEXT):
        (tmp_path / "rig.yaml").write_text(rig_text)
        return ObservationBuilder(load_rig(tmp_path / "rig.yaml"), dataset_directory)

    return create_builder


@pytest.mark.slow
@pytest.mark.parametrize(("clock_offset_s", "tolerance_ms"), [(0, 0), (5, 20)])
def test_rows_ignore_growing_delay_but_correct_new_clock_offset(
    create_builder, dataset_directory, clock_offset_s, tolerance_ms
):
    builder = create_builder(dataset_directory)
    aligner = LiveAligner(builder.rig, builder.latencies, true_stamps=builder.shared_clock_topics)
    decoder, jpeg, rows = LiveDecoder("sensor_msgs/msg/CompressedImage"), encode_jpeg(make_numbered_image(0)), []
    for time_s in make_sample_times(10, 30):
        fields = {"header": {"stamp": to_timestamp_ns(time_s + clock_offset_s)}, "format": "jpeg", "data": jpeg}
        receive_ns = to_timestamp_ns(0.002 + time_s * 1.0015)
        aligner.add(CAMERA_TOPIC, decoder, [serialize_message(decoder.codec.type_name, fields)], [receive_ns])
        rows += aligner.poll_rows(receive_ns)
    assert abs(rows[-1].time_ns - to_timestamp_ns(10)) <= tolerance_ms * 1e6


@pytest.mark.slow
def test_camera_renamed_by_like_keeps_its_latency(create_builder, dataset_directory, tmp_path):
    rig_text, calibration_text = RIG_TEXT.replace(WORLD_KEY, FRONT_KEY), f"latency: {{{FRONT_KEY}: {{latency_ms: 40}}}}"
    bag = build_simple_bag().add_mark(0.5, "start", task="wave").add_mark(1.5, "stop")
    recordings = [bag.write_recording(tmp_path / "recording", rig_text, calibration_text=calibration_text)]
    adapted_directory = tmp_path / "adapted"
    settings = ExportSettings(adapted_directory, reference_directory=dataset_directory, worker_count=1)
    report = export_dataset(recordings, settings)
    assert open_dataset(adapted_directory).features == open_dataset(dataset_directory).features
    assert report.sidecar.recordings[0].latency[WORLD_KEY].latency_ms == 40
    assert any(f"{FRONT_KEY} becomes {WORLD_KEY}" in warning for warning in report.warnings)
    with pytest.raises(ClapboardError, match="--joints"):
        export_dataset(
            recordings, ExportSettings(tmp_path / "few", reference_directory=dataset_directory, joints=("a",))
        )

    # LeRobot's merge drops the sidecar.
    merged_directory = shutil.copytree(adapted_directory, tmp_path / "merged")
    (merged_directory / SIDECAR_FILE).unlink()
    for directory in (adapted_directory, merged_directory):
        builder = create_builder(directory, rig_text)
        assert list(builder.rig.cameras) == [WORLD_KEY]
        assert builder.latencies[WORLD_KEY].latency_ms == 40
        assert f"receives {FRONT_KEY} as {WORLD_KEY}" in builder.warnings[0]


def test_pushed_dataset_provides_timing_from_its_sidecar(create_builder, dataset_directory, tmp_path):
    sidecar = read_sidecar(dataset_directory)
    sidecar.recordings[0].latency[WORLD_KEY] = Latency(latency_ms=70, source="measured")
    shutil.copytree(dataset_directory / "meta", tmp_path / "pushed/meta", ignore=shutil.ignore_patterns("clapboard"))
    (tmp_path / "pushed" / SIDECAR_FILE).write_bytes(redact_sidecar(sidecar))
    builder = create_builder(tmp_path / "pushed")
    assert builder.latencies[WORLD_KEY].latency_ms == 70
    assert "/joint_states" in builder.shared_clock_topics


def test_calibration_made_after_the_dataset_replaces_its_latency(create_builder, dataset_directory, tmp_path):
    (tmp_path / "rig.calibration.yaml").write_text(f"latency: {{{WORLD_KEY}: {{latency_ms: 210}}}}")
    builder = create_builder(dataset_directory)
    assert builder.latencies[WORLD_KEY].latency_ms == 210
    assert "calibrated after the dataset" in builder.warnings[0]


def test_odd_sized_camera_is_trimmed_as_at_export(create_builder, tmp_path):
    image, times_s = np.random.default_rng(0).integers(0, 256, (171, 224, 3), np.uint8), make_sample_times(1, 30)
    bag = BagBuilder().add_images(CAMERA_TOPIC, times_s, lambda _: image, raw=True)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, times_s, JOINT_NAMES, lambda _: [0, 0])
    bag.add_mark(0.2, "start", task="wave").add_mark(0.8, "stop")
    export_dataset([bag.write_recording(tmp_path / "recording")], ExportSettings(tmp_path / "odd", worker_count=1))
    payload = next(payload for _, topic, payload in bag.messages if topic == CAMERA_TOPIC)
    camera = create_builder(tmp_path / "odd").rig.cameras[WORLD_KEY]
    assert np.array_equal(decode_rgb(LiveDecoder("sensor_msgs/msg/Image").read_image(payload), camera), image[:170])
