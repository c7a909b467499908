"""clapboard inspect"""

import json

import cv2
import numpy as np
import pytest

from clapboard.quality.inspection.summary import inspect_recording
from clapboard.recording.discovery import find_recordings
from tests.support.bags import JOINT_NAMES, RIG_TEXT, BagBuilder, make_sample_times
from tests.support.command import run_clapboard


@pytest.fixture(scope="module")
def bag():
    """Four takes by two operators. The camera's clock is 2 s ahead, and it drops out during the second take."""

    def compute_pose(time_s):
        return [np.clip(time_s, 1, 2) + np.clip(time_s, 5, 6), 0]

    camera_times_s = np.r_[make_sample_times(3, 30), make_sample_times(8, 30, 3.5)]
    bag = BagBuilder().add_images("/cam/compressed", camera_times_s, stamp_offset_s=2.0)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, make_sample_times(8, 100), JOINT_NAMES, compute_pose)
    bag.add_mark(0.1, "meta", operator="left desk").add_mark(4.5, "meta", operator="right\x1b[2Jdesk")
    for start_s, is_success in ((0.5, True), (2.8, True), (5, False), (6.5, True)):
        bag.add_mark(start_s, "start", task="wave").add_mark(start_s + 1, "stop", success=is_success)
    return bag


@pytest.fixture(scope="module")
def report(bag, tmp_path_factory):
    directory = bag.write_recording(tmp_path_factory.mktemp("inspect") / "bag")
    return json.loads(run_clapboard("inspect", directory, "--json").stdout)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("/cam/compressed", {"clock": "foreign", "offset_ms": 1999, "gaps": 1, "longest_silence_s": 0.5}),
        ("/joint_states", {"clock": "shared", "rate_hz": 100, "features": ["observation.state"]}),
    ],
)
def test_json_describes_topic(report, name, expected):
    (topic,) = [topic for topic in report["recordings"][0]["topics"] if topic["name"] == name]
    assert {key: topic[key] for key in expected} == expected


def test_json_lists_latency_and_gaps(report):
    (recording,) = report["recordings"]
    assert recording["latency"]["observation.images.world"]["source"] == "none"
    assert [(gap["kind"], gap["start_s"]) for gap in recording["gaps"]] == [("silence", 3)]


def test_json_evaluates_takes_and_yield(report):
    takes = report["recordings"][0]["takes"]
    assert [take["kept"] for take in takes] == [True, False, False, True]
    assert [take["reason_code"] for take in takes] == [None, "gap", "failed", None]
    assert [(group["key"], group["takes"], group["kept"]) for group in report["yield"]] == [("operator", 2, 1)] * 2


def test_tables_of_external_bag_show_findings_without_control_characters(bag, tmp_path):
    (tmp_path / "rig.yaml").write_text(RIG_TEXT)
    path = bag.write_external_mcap(tmp_path / "bag.mcap")
    stdout = run_clapboard("inspect", path, "--rig", tmp_path / "rig.yaml").stdout
    assert "silent for 0.50 s" in stdout
    assert "another clock" in stdout
    assert "50%" in stdout
    assert "\x1b" not in stdout


@pytest.mark.slow
def test_plot_of_bag_with_math_markup_in_name_is_saved(bag, tmp_path):
    (tmp_path / "rig.yaml").write_text(RIG_TEXT)
    path, plot_path = bag.write_external_mcap(tmp_path / "$a^$.mcap"), tmp_path / "idle.png"
    result = run_clapboard("inspect", path, "--rig", tmp_path / "rig.yaml", "--plot", plot_path)
    assert "would find: 2" in result.stderr
    assert cv2.imread(str(plot_path)).std() > 10


def test_inspect_without_rig_shows_clocks_and_marked_takes(bag, tmp_path):
    inspection = inspect_recording(bag.write_external_mcap(tmp_path / "bag.mcap"))
    assert [take.outcome for take in inspection.takes] == ["success", "success", "failed", "success"]
    (camera,) = [topic for topic in inspection.topics if topic.name == "/cam/compressed"]
    assert camera.clock_kind == "foreign"
    assert camera.dropout_count == 1


def test_inspect_with_mismatched_embedded_rig_warns_and_lists_takes(bag, tmp_path):
    inspection = inspect_recording(bag.write_recording(tmp_path / "bag", RIG_TEXT.replace("/command", "/comand")))
    assert "Did you mean '/command'" in inspection.warnings[0]
    assert len(inspection.takes) == 4


def test_inspect_with_one_unreadable_recording_shows_the_others(bag, tmp_path):
    (tmp_path / "empty.mcap").touch()
    result = run_clapboard("inspect", tmp_path / "empty.mcap", bag.write_external_mcap(tmp_path / "bag.mcap"), status=2)
    assert "/joint_states" in result.stdout
    assert "empty.mcap" in result.stderr


@pytest.mark.slow
def test_inspect_reads_every_sample_bag(sample_bags):
    paths = find_recordings([sample_bags])
    assert len(paths) >= 11
    for path in paths:
        inspection = inspect_recording(path)
        assert sum(topic.message_count for topic in inspection.topics) > 0
        json.dumps(inspection.model_dump(by_alias=True), allow_nan=False)
