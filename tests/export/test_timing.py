"""How an export or an import selects its timing, and what it stores about it."""

import json
import re
import shlex
import shutil

import pytest

from clapboard import open_dataset
from clapboard.common.names import STATE
from clapboard.dataset.sidecar.model import SIDECAR_FILE
from clapboard.dataset.sidecar.timing import read_image_timing
from clapboard.errors import ClapboardError
from clapboard.export.convert.importer import ImportSettings, import_dataset
from clapboard.export.hub.upload import plan_push
from clapboard.export.pipeline import export_dataset, preview_export
from clapboard.export.provenance.trace import trace_row
from clapboard.export.shards import merge_shards
from clapboard.quality.checks.runner import check_dataset
from clapboard.rig.calibration import Calibration
from clapboard.rig.loader import RigFile, parse_rig
from clapboard.rig.timing import ImageTiming
from clapboard.rollout.observations import ObservationBuilder
from clapboard.sim.scenario import Scenario, Timing
from clapboard.sim.synthesize import synthesize
from clapboard.web.review.session_cache import SessionCache
from tests.support.bags import JOINT_NAMES, RIG_TEXT, BagBuilder, make_sample_times
from tests.support.command import run_clapboard
from tests.support.exports import WORLD, add_take, build_settings, export_recordings, read_frame_numbers

# 80 ms from exposure to arrival, and half a period of 30 Hz.
AGE_MS = 96.7
ARRIVAL = ImageTiming("arrival", {WORLD: AGE_MS})
KNOWN_LATENCY_RIG = RIG_TEXT.replace("compressed}", "compressed, latency_ms: 0}")
ARRIVAL_RIG = f"timing: arrival\n{KNOWN_LATENCY_RIG}"


def write_recording(directory, offset, rig_text=RIG_TEXT):
    """Write one take whose first joint is the time, and whose second is `offset`, which makes it distinct."""
    bag = BagBuilder().add_images("/cam/compressed", make_sample_times(1.5, 30), delay_s=0.08)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, make_sample_times(1.5, 100), JOINT_NAMES, lambda time_s: [time_s, offset])
    return add_take(bag, 0.39 + offset / 100, 1.01).write_recording(directory / f"recording{offset}", rig_text)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Two recordings whose rig has no `timing`, and one whose rig has `arrival`."""
    directory = tmp_path_factory.mktemp("recordings")
    return [
        write_recording(directory, index, text) for index, text in enumerate([KNOWN_LATENCY_RIG, RIG_TEXT, ARRIVAL_RIG])
    ]


@pytest.fixture(scope="module")
def datasets(recordings, tmp_path_factory):
    """The first recording with each timing, and as a dataset that does not record one."""
    directory = tmp_path_factory.mktemp("datasets")
    for timing in ("exposure", "arrival"):
        export_recordings(recordings[:1], directory / timing, timing=timing)
    shutil.copytree(directory / "arrival", directory / "stock", ignore=shutil.ignore_patterns("clapboard*"))
    return directory


def preview_timing(recordings, output_directory=None, **options):
    return preview_export(recordings, build_settings(output_directory, **options), None).sidecar.timing


@pytest.mark.parametrize(("timing", "age_ms"), [("exposure", 0), ("arrival", AGE_MS)])
def test_export_images_are_steadily_older_than_state_by_age(datasets, timing, age_ms):
    times_s = open_dataset(datasets / timing).values(0)[STATE][:, 0]
    exposures_s = [number / 30 for number in read_frame_numbers(datasets / timing)]
    assert times_s - exposures_s == pytest.approx([age_ms / 1000] * len(times_s), abs=1e-4)
    assert trace_row(datasets / timing, 0, 5).streams[0].age_ms == pytest.approx(age_ms)


def test_timing_comes_from_option_then_dataset_then_reference_then_rig(recordings, datasets):
    assert preview_timing(recordings[:1]) == "exposure"
    assert preview_timing(recordings[2:]) == "arrival"
    assert preview_timing(recordings[2:], timing="exposure") == "exposure"
    assert preview_timing(recordings[2:], datasets / "exposure", append=True) == "exposure"
    assert preview_timing(recordings[:2], datasets / "arrival") == "arrival"
    assert preview_timing(recordings[2:], reference_directory=datasets / "exposure") == "exposure"
    assert preview_timing(recordings[:1], reference_directory=datasets / "stock") == "arrival"
    assert preview_timing(recordings[:1], reference_directory=datasets / "stock", timing="exposure") == "exposure"


def test_export_that_would_mix_timings_is_refused(recordings, datasets, tmp_path):
    with pytest.raises(ClapboardError, match=r"Choose one .* --timing"):
        preview_timing(recordings)
    with pytest.raises(ClapboardError, match="would not merge"):
        preview_timing(recordings[1:2], reference_directory=datasets / "exposure", timing="arrival")
    for options in ({"append": True}, {"reapply": True}):
        with pytest.raises(ClapboardError, match=r"cannot mix.*recording0"):
            preview_timing(recordings[1:2], datasets / "exposure", timing="arrival", **options)
    (tmp_path / "rig.yaml").write_text(ARRIVAL_RIG)
    with pytest.raises(ClapboardError, match="cannot mix"):
        preview_timing(recordings[:1], datasets / "exposure", rig=str(tmp_path / "rig.yaml"))


def test_review_of_rigs_with_different_timings_opens_with_warning(recordings):
    sessions = SessionCache(recordings, build_settings(None))
    assert sessions.open_session(2)
    assert any("--timing" in warning for warning in sessions.warnings)


def test_content_version_is_equal_for_default_and_explicit_fps(recordings, tmp_path):
    content_versions = set()
    for fps_line in ("", "fps: 30\n"):
        (tmp_path / "rig.yaml").write_text(fps_line + re.sub(r"(?m)^fps:.*", "", KNOWN_LATENCY_RIG))
        settings = build_settings(None, rig=str(tmp_path / "rig.yaml"))
        content_versions.add(preview_export(recordings[:1], settings, None).sidecar.content_version)
    assert len(content_versions) == 1


def test_reapply_with_other_timing_equals_new_export(recordings, datasets, output_directory):
    shutil.copytree(datasets / "exposure", output_directory)
    settings = build_settings(output_directory, timing="arrival", reapply=True)
    assert [change.kind for change in export_dataset(recordings[:1], settings).changes] == ["changed"]
    assert read_frame_numbers(output_directory) == read_frame_numbers(datasets / "arrival")
    assert read_image_timing(output_directory) == ARRIVAL


@pytest.mark.slow
def test_merge_refuses_dataset_that_got_other_timing_meanwhile(recordings, datasets, output_directory):
    options = ("--out", output_directory, "--append", "--workers", 1)
    run_clapboard("export", recordings[1], *options, "--timing", "arrival", "--shard", "0/1")
    shutil.copytree(datasets / "exposure", output_directory)
    with pytest.raises(ClapboardError, match="cannot mix"):
        merge_shards(output_directory, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dataset_format", ["hdf5", "npz", "lerobot-v2.1"])
def test_import_keeps_timing_and_push_publishes_it(recordings, tmp_path, dataset_format):
    export_recordings(recordings[2:], tmp_path / "export", format=dataset_format)
    if dataset_format in ("hdf5", "npz"):
        shutil.rmtree(tmp_path / "export/meta")
    import_dataset([tmp_path / "export"], ImportSettings(tmp_path / "import", worker_count=1))
    assert read_image_timing(tmp_path / "import") == ARRIVAL
    files = plan_push(open_dataset(tmp_path / "import"), "lab/cubes").files
    assert b"| Timing | arrival" in files["README.md"]
    assert json.loads(files["meta/clapboard/timing.json"])["timing"] == "arrival"


@pytest.mark.parametrize("other", ["arrival", "stock"])
def test_import_of_mixed_timings_is_refused(datasets, output_directory, other):
    with pytest.raises(ClapboardError, match="cannot mix"):
        import_dataset([datasets / "exposure", datasets / other], ImportSettings(output_directory))


@pytest.mark.slow
def test_check_reports_image_lag_only_if_dataset_does_not_record_arrival_timing(tmp_path, output_directory):
    def list_lag_findings():
        findings = check_dataset(output_directory, workers=1).findings
        return [finding for finding in findings if finding.check == "picture_lag"]

    scenario = Scenario(takes=["success"], cameras=["world"], size=(160, 120), rest_s=0.3, world=Timing(latency_ms=90))
    export_recordings([synthesize(tmp_path / "recording", scenario).directory], output_directory, timing="arrival")
    assert not list_lag_findings()
    (output_directory / SIDECAR_FILE).unlink()
    assert list_lag_findings()


def test_rollout_reads_timing_of_downloaded_and_stock_datasets(datasets, tmp_path):
    def read_timing(dataset_directory, rig_text=RIG_TEXT):
        rig_file = RigFile(parse_rig(rig_text, "rig"), rig_text, None, Calibration(), None)
        return ObservationBuilder(rig_file, dataset_directory).image_timing

    shutil.copytree(datasets / "stock", tmp_path / "download")
    uploaded_sidecar = plan_push(open_dataset(datasets / "arrival"), "lab/cubes").files[SIDECAR_FILE]
    (tmp_path / "download" / SIDECAR_FILE).write_bytes(uploaded_sidecar)
    assert read_timing(tmp_path / "download") == ARRIVAL
    assert read_timing(datasets / "exposure", ARRIVAL_RIG) == ImageTiming("exposure")
    assert read_timing(datasets / "stock") == ImageTiming("arrival")
    assert read_timing(datasets / "stock", f"timing: exposure\n{RIG_TEXT}") == ImageTiming("exposure")


def test_image_age_of_camera_with_unknown_latency_is_left_to_live_measurement(recordings, output_directory):
    export_recordings(recordings[1:2], output_directory, timing="arrival")
    assert read_image_timing(output_directory) == ImageTiming("arrival")


def test_export_prints_rollout_command_for_checkpoint_of_training_command(recordings, output_directory):
    lines = run_clapboard("export", recordings[2], "--out", output_directory, "--workers", 1).stdout.splitlines()
    training, running = shlex.split(next(line for line in lines if "lerobot-train" in line)), shlex.split(lines[-1])
    assert running[:2] == ["clapboard", "rollout"]
    assert f"--output_dir={running[running.index('--checkpoint') + 1]}" in training
    assert running[running.index("--dataset") + 1] == str(output_directory)
