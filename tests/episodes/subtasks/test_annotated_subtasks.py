import pytest

from clapboard.episodes.annotations.conversion import build_annotation_rows, save_annotations
from clapboard.episodes.segmentation.segmenter import segment_recording
from clapboard.episodes.settings import SegmentationSettings
from clapboard.errors import ClapboardError
from tests.support.episodes.subtasks import get_subtasks_s
from tests.support.episodes.takes import build_ten_second_bag, record_timeline

HEADER = "start_s,end_s,task,subtask\n"
EXPECTED = [[(1, "reach"), (2, "grasp")], [(5, ""), (6, "reach"), (7, "")]]
FILES = {
    "starts.csv": f"{HEADER}1,4,stack,\n1,,,reach\n2,,,grasp\n5,9,stack,\n6,7,,reach\n",
    "unordered.csv": f"{HEADER}6,7,stack,reach\n2,4,,grasp\n1,1.9,,reach\n1,4,stack,\n5,9,stack,\n",
    "first on take.csv": "recording,Start (s),End (s),Task,Sub-task\nbag,1,4,stack,reach\n,2,,,grasp\n"
    "bag,5,9,stack,\n,6,7,,reach\n",
    "nested.yaml": "- {start_s: 1, end_s: 4, task: stack, subtasks: [{start: 30, end: 59, name: reach}, "
    "{start_s: 2, subtask: grasp}]}\n"
    "- {start_s: 5, end_s: 9, task: stack, subtasks: [{start_s: 6, end_s: 7, name: reach}]}",
}


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    return record_timeline(build_ten_second_bag(), tmp_path_factory.mktemp("annotated") / "bag")


def segment_by_file(timeline, path, text=None):
    if text:
        path.write_text(text)
    return segment_recording(timeline, SegmentationSettings(annotations=path)).takes


@pytest.mark.parametrize("name", FILES)
def test_annotated_subtasks_in_any_layout_are_equal_and_survive_saving(timeline, tmp_path, name):
    takes = segment_by_file(timeline, tmp_path / name, FILES[name])
    assert list(map(get_subtasks_s, takes)) == EXPECTED
    save_annotations(tmp_path / f"saved {name}", build_annotation_rows(timeline, takes))
    assert list(map(get_subtasks_s, segment_by_file(timeline, tmp_path / f"saved {name}"))) == EXPECTED


def test_rows_with_task_and_subtask_remain_separate_takes(timeline, tmp_path):
    takes = segment_by_file(timeline, tmp_path / "takes.csv", f"{HEADER}1,2,stack,reach\n2,4,stack,grasp\n")
    assert list(map(get_subtasks_s, takes)) == [[(1, "reach")], [(2, "grasp")]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("4.5,,,reach", "row 3: the subtask starts at 4.5 s, which is not within a take"),
        ("2,5,,reach", "not within the take"),
        ("1,3,,reach\n2,,,grasp", "overlaps 'grasp'"),
        ("2,,,reach\n2,,,grasp", "overlaps 'grasp'"),
        ("3,2,,reach", "ends before that"),
        ("2,3,pour,reach", "another task or outcome"),
    ],
)
def test_invalid_subtask_row_raises(timeline, tmp_path, rows, message):
    with pytest.raises(ClapboardError, match=message):
        segment_by_file(timeline, tmp_path / "takes.csv", f"{HEADER}1,4,stack,\n{rows}\n")
