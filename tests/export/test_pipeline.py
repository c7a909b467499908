"""A first export: from marks to a dataset, and the takes and inputs that it excludes or refuses."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.model import CALIBRATION_FILE, ROWS_FILE, read_sidecar
from clapboard.episodes.settings import AcceptanceRules
from clapboard.errors import ClapboardError, NothingToExportError
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from clapboard.rig.loader import parse_calibration
from clapboard.sim.scenario import Scenario, Timing
from clapboard.sim.synthesize import synthesize
from tests.support.bags import (
    JOINT_NAMES,
    RIG_TEXT,
    BagBuilder,
    build_simple_bag,
    make_numbered_image,
    make_sample_times,
)
from tests.support.command import run_clapboard, run_clapboard_process
from tests.support.exports import WORLD, add_take, build_settings, list_entry_names, read_frame_numbers

CAMERA_TOPIC = "/cam/compressed"
MARKUP_TASK = "[bold]wave[/] $(id) 手"


def build_bag(image_times_s, duration_s, make_image=make_numbered_image):
    """Return a bag for RIG_TEXT, with images at `image_times_s` and joints at 100 Hz for `duration_s`."""
    bag = BagBuilder().add_images(CAMERA_TOPIC, image_times_s, make_image)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, make_sample_times(duration_s, 100), JOINT_NAMES, lambda time_s: [time_s, 0.0])
    return bag


def corrupt_jpeg_frame(bag, frame_index):
    """Overwrite the length of the frame's scan header, so that its JPEG header parses but decoding fails."""
    message_index = [index for index, (_, topic, _) in enumerate(bag.messages) if topic == CAMERA_TOPIC][frame_index]
    receive_ns, topic, payload = bag.messages[message_index]
    offset = payload.index(b"\xff\xda") + 2
    bag.messages[message_index] = (receive_ns, topic, payload[:offset] + b"\x00\x01" + payload[offset + 2 :])
    return bag


def run_export_command(recording, output_directory, *options, status=0):
    return run_clapboard("export", recording, "--out", output_directory, "--workers", 1, *options, status=status)


@pytest.fixture(scope="module")
def mixed_export(tmp_path_factory):
    """The dataset and the command output for takes that succeeded, failed, were discarded and have no stop mark."""
    directory = tmp_path_factory.mktemp("mixed")
    bag = add_take(build_simple_bag(7), 0.49, 1.51, MARKUP_TASK)
    add_take(bag, 2, 3, success=False)
    add_take(bag, 3.5, 4.5).add_mark(4.6, "discard").add_mark(4.7, "stop")
    add_take(bag, 4.99, 5.51, "bow").add_mark(6, "start", task="wave")
    return directory / "out", run_export_command(bag.write_recording(directory / "session"), directory / "out")


@pytest.fixture
def recording_with_gap(tmp_path):
    """One take from 0.49 to 3.51 s, whose camera publishes nothing from 1.51 to 2.49 s."""
    times_s = make_sample_times(4, 30)
    bag = build_bag(times_s[(times_s < 1.51) | (times_s > 2.49)], 4)
    return add_take(bag, 0.49, 3.51).write_recording(tmp_path / "session")


def test_export_successful_takes_become_episodes(mixed_export):
    directory, _ = mixed_export
    assert [entry.tasks for entry in open_dataset(directory).entries] == [(MARKUP_TASK,), ("bow",)]
    assert read_frame_numbers(directory, 0) == list(range(15, 46))
    assert read_frame_numbers(directory, 1) == list(range(150, 166))


def test_export_values_are_resampled_at_exposure_times(mixed_export):
    values, exposure_s = open_dataset(mixed_export[0]).values(0), np.arange(15, 46) / 30
    assert values[STATE] == pytest.approx(np.c_[exposure_s, -2 * exposure_s], abs=1e-5)
    assert values[ACTION][:, 0] == pytest.approx(np.floor(exposure_s * 100 + 1e-6) / 100, abs=1e-5)


def test_export_prints_tasks_exclusions_and_training_command(mixed_export):
    _, result = mixed_export
    for expected in (MARKUP_TASK, "failed", "discarded", "unfinished", "lerobot-train"):
        assert expected in result.stdout
    assert "Ignored a stop" in result.stderr


def test_export_sidecar_has_exclusion_codes(mixed_export):
    exclusions = read_sidecar(mixed_export[0]).excluded_takes
    assert [entry.code for entry in exclusions] == ["failed", "discarded", "unfinished"]


def test_export_leaves_no_temporary_files(mixed_export):
    assert list_entry_names(mixed_export[0].parent) == ["out", "session"]


@pytest.mark.slow
def test_export_ascii_terminal_escapes_task_only_in_output(tmp_path, output_directory, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    recording = add_take(build_simple_bag(2), 0.49, 1.51, "café").write_recording(tmp_path / "session")
    assert r"caf\xe9" in run_clapboard_process("export", recording, "--out", output_directory).stdout
    assert open_dataset(output_directory).episode(0).task == "café"
    assert "café" in str(json.loads(run_clapboard_process("inspect", recording, "--json").stdout))


@pytest.mark.slow
def test_export_shared_clock_aligns_image_and_state_within_1_ms(tmp_path, output_directory):
    timing = Timing(delay_ms=120, jitter_ms=5)
    truth = synthesize(tmp_path / "sim", Scenario(takes=("success", "success"), world=timing, wrist=timing))
    export_dataset([tmp_path / "sim"], ExportSettings(output_directory))
    rows = pq.read_table(output_directory / ROWS_FILE, filters=[("feature", "=", WORLD)])
    exposure_ns = truth.exposure_ns[WORLD][rows["before_index"].to_numpy()]
    dataset = open_dataset(output_directory)
    state = np.concatenate([dataset.values(index)[STATE] for index in (0, 1)])

    # The true time of a row is the one at which the simulated arm had the exported pose.
    offsets_ns = np.arange(-50, 51) * 100_000
    pose_errors = np.linalg.norm(truth.state_at(exposure_ns[:, None] + offsets_ns) - state[:, None], axis=-1)
    is_moving = np.ptp(pose_errors, axis=1) > 1e-3
    assert is_moving.sum() > 100
    assert np.abs(offsets_ns[pose_errors.argmin(axis=1)][is_moving]).max() <= 1e6
    assert np.abs(rows["row_ns"].to_numpy() - exposure_ns).max() <= 1e6


@pytest.mark.slow
def test_export_measured_latency_is_printed_and_saved(tmp_path, output_directory):
    timing = Timing(latency_ms=70)
    synthesize(tmp_path / "sim", Scenario(takes=("success",) * 4, world=timing, wrist=timing))
    result = run_clapboard("export", tmp_path / "sim", "--out", output_directory)
    latency_ms = parse_calibration((output_directory / CALIBRATION_FILE).read_text(), "saved").latency[WORLD].latency_ms
    assert latency_ms == pytest.approx(70, abs=5)
    assert f"{WORLD}: latency {latency_ms:.1f}" in result.stderr


def test_export_discarded_take_has_no_frames_in_video(tmp_path, output_directory):
    def make_red_then_blue_image(frame_index):
        return np.full((48, 64, 3), (255, 0, 0) if frame_index < 75 else (0, 0, 255), np.uint8)

    bag = build_bag(make_sample_times(4.5, 30), 4.5, make_red_then_blue_image)
    add_take(add_take(bag, 0.09, 2.08).add_mark(2.2, "discard"), 2.99, 3.98)
    export_dataset([bag.write_recording(tmp_path / "session")], build_settings(output_directory))
    dataset = open_dataset(output_directory)
    assert len(dataset) == 1
    mean_colors = np.array([rgb.mean(axis=(0, 1)) for rgb in dataset.get_clip(0, WORLD).rgb_frames()])
    assert mean_colors == pytest.approx(np.tile([0, 0, 255], (30, 1)), abs=5)


def test_export_take_with_gap_is_excluded(recording_with_gap, output_directory):
    with pytest.raises(NothingToExportError, match=r"(?s)take 0 .*gap: /cam/compressed silent.*--on-gap split"):
        export_dataset([recording_with_gap], build_settings(output_directory))
    assert not output_directory.exists()


def test_export_on_gap_split_keeps_both_segments(recording_with_gap, output_directory):
    settings = build_settings(output_directory, acceptance=AcceptanceRules(on_gap="split"))
    sidecar = export_dataset([recording_with_gap], settings).sidecar
    assert [(episode.take_number, episode.segment_index) for episode in sidecar.episodes] == [(0, 0), (0, 1)]
    assert read_frame_numbers(output_directory, 0) == list(range(15, 46))
    assert read_frame_numbers(output_directory, 1) == list(range(46, 77))
    assert [round(entry.duration_s, 1) for entry in sidecar.excluded_takes] == [1.0]


def test_export_corrupt_frame_is_replaced_by_neighbor(tmp_path, output_directory):
    bag = corrupt_jpeg_frame(add_take(build_simple_bag(3), 0.49, 2.51), 30)
    sidecar = export_dataset([bag.write_recording(tmp_path / "session")], build_settings(output_directory)).sidecar
    frame_numbers = read_frame_numbers(output_directory)
    assert frame_numbers[15] in (29, 31)
    assert frame_numbers[:15] + frame_numbers[16:] == [*range(15, 30), *range(31, 76)]
    assert sidecar.episodes[0].adjusted_row_count == 1


@pytest.mark.parametrize("dataset_format", ["lerobot", "npz"])
def test_export_corrupt_frames_affect_only_their_recording(dataset_format, tmp_path, output_directory):
    intact_bag = add_take(build_simple_bag(4), 0.49, 1.51)
    corrupt_bag = add_take(add_take(build_simple_bag(6), 0.49, 2.51), 2.99, 5.01)
    corrupt_jpeg_frame(corrupt_jpeg_frame(corrupt_bag, 30), 120)
    recordings = [intact_bag.write_recording(tmp_path / "intact"), corrupt_bag.write_recording(tmp_path / "partial")]
    sidecar = export_dataset(recordings, build_settings(output_directory, format=dataset_format)).sidecar
    assert [episode.adjusted_row_count for episode in sidecar.episodes] == [0, 1, 1]
    warning = f"{WORLD}: 2 corrupt image(s) are treated as lost."
    assert [warning in recording.warnings for recording in sidecar.recordings] == [False, True]


def test_export_outcomes_are_in_sidecar_and_columns(tmp_path, output_directory):
    bag = add_take(add_take(build_simple_bag(3), 0.49, 1.01), 1.49, 2.01, success=False)
    bag.add_scalar("/reward", 0.61, 0.25).add_scalar("/reward", 0.91, 1.0)
    recording = bag.write_recording(tmp_path / "session", RIG_TEXT + "episodes: {reward: /reward}\n")
    run_export_command(recording, output_directory, "--keep-failed", "--outcomes")

    episodes = read_sidecar(output_directory).episodes
    assert [episode.success for episode in episodes] == [True, False]
    assert episodes[0].total_reward == 1.25
    assert episodes[0].duration_s == 0.52
    dataset = open_dataset(output_directory)
    assert np.flatnonzero(dataset.values(0)["next.reward"]).tolist() == [3, 12]
    assert np.flatnonzero(dataset.values(0)["next.done"]).tolist() == [15]
    assert [dataset.values(index)["next.success"].sum() for index in (0, 1)] == [1, 0]


def test_export_operator_filter_excludes_other_operators(tmp_path, output_directory):
    bag = add_take(build_simple_bag(3).add_mark(0.1, "meta", operator="day shift"), 0.5, 1)
    add_take(bag.add_mark(1.2, "meta", operator="night shift"), 1.5, 2)
    result = run_export_command(bag.write_recording(tmp_path / "session"), output_directory, "--operator", "night*")
    assert [episode.meta for episode in read_sidecar(output_directory).episodes] == [{"operator": "night shift"}]
    assert "its operator is day shift" in result.stdout


def test_export_saved_annotations_reproduce_the_dataset(tmp_path):
    bag = add_take(add_take(build_simple_bag(3), 0.49, 1.01), 1.49, 2.51, "=bow")
    recording, annotations_path = bag.write_recording(tmp_path / "session"), tmp_path / "annotations.csv"
    result = run_clapboard("export", recording, "--save-annotations", annotations_path)
    assert "2 episode(s), 47 rows" in result.stdout
    assert f"Saved {annotations_path}." in result.stderr
    assert list_entry_names(tmp_path) == ["annotations.csv", "session"]

    run_export_command(recording, tmp_path / "annotated", "--annotations", annotations_path)
    expected_version = export_dataset([recording], build_settings(tmp_path / "marked")).sidecar.content_version
    assert read_sidecar(tmp_path / "annotated").content_version == expected_version


def test_export_at_control_rate_repeats_nearest_frame(tmp_path, output_directory):
    recording = add_take(build_simple_bag(2), 0.5, 1.5).write_recording(tmp_path / "session")
    export_dataset([recording], build_settings(output_directory, fps=100))
    # The first joint's command equals the time in seconds.
    row_times_s = open_dataset(output_directory).values(0)[ACTION][:, 0]
    assert row_times_s == pytest.approx(make_sample_times(1.5, 100, 0.5), abs=1e-6)
    assert np.abs(np.array(read_frame_numbers(output_directory)) - row_times_s * 30).max() <= 0.501


@pytest.mark.parametrize(
    ("rig_text", "take_options", "status", "expected_texts"),
    [
        (RIG_TEXT.replace("/command", "/comand"), {}, 2, ["no topic '/comand'", "/command", "/joint_states"]),
        (RIG_TEXT.replace("[a, b]", "[a, bb]"), {}, 2, ["'bb'", "a, b"]),
        (RIG_TEXT, None, 2, ["no marked take", "--segment"]),
        (RIG_TEXT, {"task": None}, 2, ["no task for take 0", "--task"]),
        (RIG_TEXT, {"success": False}, 1, ["take 0", "--keep-failed"]),
    ],
    ids=["unknown_topic", "unknown_joint", "no_marks", "no_task", "only_failed"],
)
def test_export_unusable_recording_gives_one_error_and_no_output(
    tmp_path, rig_text, take_options, status, expected_texts
):
    bag = build_simple_bag(1)
    if take_options is not None:
        add_take(bag, 0.2, 0.8, **take_options)
    recording = bag.write_recording(tmp_path / "session", rig_text)
    result = run_export_command(recording, tmp_path / "new" / "out", status=status)
    for expected in expected_texts:
        assert expected in result.stderr
    assert result.stderr.count("Error") == 1
    assert list_entry_names(tmp_path) == ["session"]


@pytest.mark.parametrize("content", [b"", b"not a bag at all"])
def test_export_unreadable_bag_is_named_in_error(content, tmp_path, output_directory):
    (tmp_path / "invalid.mcap").write_bytes(content)
    assert "invalid.mcap" in run_export_command(tmp_path / "invalid.mcap", output_directory, status=2).stderr
    assert not output_directory.exists()


def test_export_recordings_with_different_image_sizes_are_refused(tmp_path, output_directory):
    add_take(build_simple_bag(1), 0.2, 0.8).write_recording(tmp_path / "recordings" / "first")
    larger_bag = build_bag(make_sample_times(1, 30), 1, lambda frame_index: make_numbered_image(frame_index, 128, 96))
    add_take(larger_bag, 0.2, 0.8).write_recording(tmp_path / "recordings" / "second")
    with pytest.raises(ClapboardError, match="128x96 here, 64x48 there"):
        export_dataset([tmp_path / "recordings"], build_settings(output_directory))


def test_export_marks_from_two_stations_are_refused(tmp_path, output_directory):
    bag = build_simple_bag(2)
    for station, start_s in (("left", 0.2), ("right", 0.6)):
        bag.add_scalar(f"/{station}/clapboard/marks", start_s, '{"event": "start", "task": "wave"}')
        bag.add_scalar(f"/{station}/clapboard/marks", start_s + 1, '{"event": "stop"}')
    result = run_export_command(bag.write_recording(tmp_path / "session"), output_directory, status=2)
    assert "/left/clapboard/marks, /right/clapboard/marks" in result.stderr
