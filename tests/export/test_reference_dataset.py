"""A feature that `--like` excludes from the dataset does not affect which takes are accepted."""

import json

import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.episodes.settings import SegmentationSettings
from clapboard.errors import ClapboardError
from clapboard.export.pipeline import export_dataset
from clapboard.export.settings import ExportSettings
from tests.support.bags import JOINT_NAMES, RIG_TEXT, build_simple_bag, make_sample_times
from tests.support.exports import add_take, export_recordings, read_frame_numbers

WRIST = "observation.images.wrist"
WRIST_FIRST_RIG = RIG_TEXT.replace("features:\n", f"features:\n  {WRIST}: {{topic: /wrist}}\n")
WRIST_LAST_RIG = f"{RIG_TEXT}  {WRIST}: {{topic: /wrist}}\n"
# A dropout of one second in the middle of the take.
TIMES_WITH_DROPOUT_S = [time_s + 0.01 for time_s in make_sample_times(3, 30) if not 1 < time_s < 2]


def build_marked_bag():
    return add_take(build_simple_bag(), 0.49, 2.51)


def export_reference(directory, rig_text):
    export_recordings([build_marked_bag().write_recording(directory / "recording", rig_text)], directory / "reference")
    return directory / "reference"


def export_with_reference(bag, rig_text, reference_directory, output_directory, **options):
    recording = bag.write_recording(output_directory.with_name("recording"), rig_text)
    settings = ExportSettings(output_directory, reference_directory=reference_directory, worker_count=1, **options)
    return export_dataset([recording], settings)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A dataset with a world camera, a state and an action."""
    return export_reference(tmp_path_factory.mktemp("reference"), RIG_TEXT)


@pytest.fixture(scope="module")
def stateless_reference(tmp_path_factory):
    return export_reference(tmp_path_factory.mktemp("stateless"), RIG_TEXT.replace(STATE, "# "))


@pytest.mark.parametrize("rig_text", [WRIST_FIRST_RIG, WRIST_LAST_RIG], ids=["first", "last"])
@pytest.mark.parametrize("wrist_times_s", [TIMES_WITH_DROPOUT_S, []], ids=["dropout", "no_images"])
def test_like_unused_camera_affects_neither_takes_nor_rows(rig_text, wrist_times_s, reference, output_directory):
    bag = build_marked_bag().add_images("/wrist", wrist_times_s)
    report = export_with_reference(bag, rig_text, reference, output_directory)
    assert f"{WRIST} is excluded, because {reference} lacks it." in report.warnings
    assert read_frame_numbers(output_directory) == list(range(15, 76))
    assert open_dataset(output_directory).values(0)[STATE][0, 0] == pytest.approx(0.5)


def test_like_dropout_in_unused_state_excludes_no_take(stateless_reference, output_directory):
    bag = build_marked_bag().add_joint_states("/dropout", TIMES_WITH_DROPOUT_S, JOINT_NAMES, lambda time_s: [time_s, 0])
    rig_text = RIG_TEXT.replace("/joint_states", "/dropout")
    assert len(export_with_reference(bag, rig_text, stateless_reference, output_directory).sidecar.episodes) == 1


def test_like_unused_state_still_provides_next_state_action(stateless_reference, output_directory):
    rig_text = RIG_TEXT.replace("{topic: /command, joints: [a, b]}", "{from: next_state}")
    export_with_reference(build_marked_bag(), rig_text, stateless_reference, output_directory)
    assert open_dataset(output_directory).values(0)[ACTION][0, 0] == pytest.approx(16 / 30)


def test_like_annotation_frames_count_unused_first_camera(reference, output_directory, tmp_path):
    annotations_path = tmp_path / "annotations.json"
    annotations_path.write_text(json.dumps([{"start": 5, "end": 15, "task": "wave"}]))
    bag = build_simple_bag().add_images("/wrist", [time_s for time_s in make_sample_times(3, 10) if not 1 < time_s < 2])
    segmentation = SegmentationSettings(annotations=annotations_path)
    export_with_reference(bag, WRIST_FIRST_RIG, reference, output_directory, segmentation=segmentation)
    assert read_frame_numbers(output_directory) == list(range(15, 73))


def test_like_rig_without_common_features_lists_differences(reference, output_directory):
    rig_text = "features: {observation.force: {topic: /command}}"
    with pytest.raises(ClapboardError, match=r"(?s)would not merge.*Only here: observation\.force"):
        export_with_reference(build_marked_bag(), rig_text, reference, output_directory)
