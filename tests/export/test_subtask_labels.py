"""Subtasks land on the right rows, and survive everything that rewrites a dataset."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clapboard import open_dataset
from clapboard.dataset.lerobot.layout import EPISODES_FILE
from clapboard.dataset.lerobot.sarm import PROPORTIONS_FILES, read_proportions, read_stages
from clapboard.dataset.lerobot.text_columns import PERSISTENT_COLUMN, read_text_columns
from clapboard.dataset.sidecar.model import SIDECAR_FILE, read_sidecar
from clapboard.episodes.corrections.store import save_corrections
from clapboard.episodes.corrections.subtask_edits import move_subtask, rename_subtask
from clapboard.episodes.segmentation.segmenter import Segmenter
from clapboard.episodes.settings import SegmentationSettings
from clapboard.errors import ClapboardError
from clapboard.export.hub.upload import plan_push
from tests.support.bags import JOINT_NAMES, BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.command import run_clapboard
from tests.support.episodes.subtasks import STEPS_RIG_TEXT, add_stepped_take
from tests.support.episodes.takes import load_timeline
from tests.support.exports import add_take, export_recordings, read_dataset_files

# The rows of the take that `write_recording` marks are at frames 15 to 75.
MARKED = [(0, "reach"), (16, "grasp"), (46, "place")]
RIG_TEXT = STEPS_RIG_TEXT.replace("compressed}", "compressed, latency_ms: 0}")


def write_recording(directory, has_subtasks=True, gap_s=(0, 0), stamp_offset_s=0.0):
    """Write one take whose state is the time in seconds. Its steps change at 1.01 and 2.01 s."""
    times_s = [time_s for time_s in make_sample_times(3, 30) if not gap_s[0] < time_s < gap_s[1]]
    bag = BagBuilder().add_images("/cam/compressed", times_s, delay_s=0, stamp_offset_s=stamp_offset_s)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, times_s, JOINT_NAMES, lambda time_s: [time_s, has_subtasks], delay_s=0)
    if has_subtasks:
        return add_stepped_take(bag, 0.49, [1.01, 2.01], 2.51).write_recording(directory, RIG_TEXT)
    return add_take(bag, 0.5, 1).write_recording(directory, RIG_TEXT)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("subtasks") / "marked")


@pytest.fixture(scope="module")
def unmarked_recording(tmp_path_factory):
    return write_recording(tmp_path_factory.mktemp("subtasks") / "unmarked", has_subtasks=False)


@pytest.fixture(scope="module")
def exported(recording):
    export_recordings([recording], recording.with_name("dataset"))
    return recording.with_name("dataset")


def read_subtasks(directory):
    """Return each episode's (first row, name) pairs in the language column, asserting that SARM's stages agree."""
    dataset, episodes = open_dataset(directory), []
    for index in range(len(dataset)):
        rows = read_text_columns(dataset, index)[PERSISTENT_COLUMN].to_pylist()
        assert rows == rows[:1] * dataset.entries[index].length
        timestamps = dataset.read_stored_rows(index)["timestamp"].tolist()
        episodes.append([(timestamps.index(entry["timestamp"]), entry["content"]) for entry in rows[0]])
        stages = read_stages(dataset).get(index, {}).get("dense", ())
        assert [(stage.first_row, stage.name) for stage in stages] == [
            item for item in episodes[-1] if item[1] != "stack"
        ]
    return episodes


def test_export_writes_language_column_stages_and_proportions(exported):
    assert read_subtasks(exported) == [MARKED]
    assert read_stages(open_dataset(exported))[0]["sparse"] == (("reach", 0, 15), ("grasp", 16, 45), ("place", 46, 60))
    assert list(read_proportions(exported)["dense"].items()) == [
        (name, pytest.approx(row_count / 61)) for name, row_count in [("reach", 16), ("grasp", 30), ("place", 15)]
    ]


@pytest.mark.parametrize("timing", ["exposure", "arrival"])
def test_export_with_late_camera_on_other_clock_changes_subtask_at_first_row_after_mark(tmp_path, timing):
    path = write_recording(tmp_path / "bag", stamp_offset_s=-500)
    (tmp_path / "rig.yaml").write_text(RIG_TEXT.replace("latency_ms: 0", "latency_ms: 85"))
    export_recordings([path], tmp_path / "out", rig=str(tmp_path / "rig.yaml"), timing=timing)
    times_s = open_dataset(tmp_path / "out").values(0)["observation.state"][:, 0]
    for (row, _), mark_s in zip(read_subtasks(tmp_path / "out")[0][1:], (1.01, 2.01), strict=True):
        assert times_s[row - 1] < mark_s <= times_s[row]


def test_export_split_at_gap_gives_each_episode_its_subtasks(tmp_path):
    path = write_recording(tmp_path / "bag", gap_s=(1.31, 1.69))
    run_clapboard("export", path, "--out", tmp_path / "out", "--workers", 1, "--on-gap", "split")
    assert read_subtasks(tmp_path / "out") == [MARKED[:2], [(0, "grasp"), (10, "place")]]
    assert list(read_proportions(tmp_path / "out")["sparse"]) == ["reach", "grasp", "place"]


@pytest.mark.parametrize("is_marked_first", [True, False])
def test_append_combines_episodes_with_and_without_subtasks(recording, unmarked_recording, tmp_path, is_marked_first):
    step = 1 if is_marked_first else -1
    for path in [recording, unmarked_recording][::step]:
        result = run_clapboard("export", path, "--out", tmp_path / "out", "--workers", 1, "--append")
    assert read_subtasks(tmp_path / "out") == [MARKED, []][::step]
    assert "1 of 2 episodes have no subtasks" in result.stdout + result.stderr


def test_export_after_subtask_edit_copies_video_and_changes_content_version(tmp_path):
    path, directory = write_recording(tmp_path / "bag"), tmp_path / "out"
    export_recordings([path], directory)
    version, video_inode = read_sidecar(directory).content_version, next(directory.rglob("*.mp4")).stat().st_ino
    editor = Segmenter(load_timeline(path), SegmentationSettings()).build_editor()
    editor = rename_subtask(move_subtask(editor, 0, 1, to_timestamp_ns(1.5)), 0, 1, "")
    save_corrections(editor.timeline.recording, editor.corrections)
    assert "subtasks" in run_clapboard("export", path, "--out", directory, "--workers", 1).stdout
    assert read_subtasks(directory) == [[(0, "reach"), (30, "stack"), (46, "place")]]
    assert next(directory.rglob("*.mp4")).stat().st_ino == video_inode
    assert read_sidecar(directory).content_version != version

    save_corrections(editor.timeline.recording, editor.edit_take(0, start_ns=to_timestamp_ns(1.19)).corrections)
    export_recordings([path], directory)
    assert read_subtasks(directory) == [[(0, "reach"), (9, "stack"), (25, "place")]]


def test_export_after_edit_of_annotated_subtask_relabels_episode(unmarked_recording, tmp_path):
    for start_frame in (20, 25):
        (tmp_path / "takes.csv").write_text(f"start,end,task,subtask\n10,30,stack,reach\n{start_frame},,,grasp\n")
        options = ("--annotations", tmp_path / "takes.csv", "--out", tmp_path / "out", "--workers", 1)
        run_clapboard("export", unmarked_recording, *options)
        assert read_subtasks(tmp_path / "out") == [[(0, "reach"), (start_frame - 10, "grasp")]]


def test_export_like_dataset_has_subtasks_only_if_that_does(recording, unmarked_recording, exported, tmp_path):
    export_recordings([unmarked_recording], tmp_path / "unmarked")
    export_recordings([recording], tmp_path / "without", reference_directory=tmp_path / "unmarked")
    export_recordings([unmarked_recording], tmp_path / "without", append=True)
    for name in ("unmarked", "without"):
        dataset = open_dataset(tmp_path / name)
        assert PERSISTENT_COLUMN not in dataset.features
        assert not read_stages(dataset)
        assert not read_proportions(dataset.directory)
    assert b"subtask" not in (tmp_path / "unmarked" / SIDECAR_FILE).read_bytes()
    export_recordings([unmarked_recording], tmp_path / "with", reference_directory=exported)
    assert read_subtasks(tmp_path / "with") == [[]]


@pytest.mark.parametrize("output_format", ["lerobot", "lerobot-v2.1", "hdf5", "npz"])
def test_import_of_any_export_format_keeps_subtasks(recording, exported, tmp_path, output_format):
    export_recordings([recording], tmp_path / "source", format=output_format)
    if output_format == "lerobot-v2.1":
        assert PERSISTENT_COLUMN not in open_dataset(tmp_path / "source").features
    run_clapboard("import", tmp_path / "source", "--out", tmp_path / "out", "--workers", 1)
    assert read_subtasks(tmp_path / "out") == [MARKED]
    assert read_proportions(tmp_path / "out") == read_proportions(exported)


def test_stages_of_another_tool_block_append_and_survive_import(recording, unmarked_recording, tmp_path):
    directory = tmp_path / "annotated"
    export_recordings([unmarked_recording], directory)
    table = pq.read_table(directory / EPISODES_FILE)
    for name, values in [("names", ["b", "a"]), ("start_frames", [0, 5]), ("end_frames", [5, 15])]:
        table = table.append_column(f"subtask_{name}", pa.array([values]))
    pq.write_table(table, directory / EPISODES_FILE)
    (directory / PROPORTIONS_FILES["sparse"]).write_text(json.dumps({"a": 0.6, "b": 0.4}))
    with pytest.raises(ClapboardError, match="another tool has changed"):
        export_recordings([recording], directory, append=True)
    run_clapboard("import", directory, "--out", tmp_path / "out", "--workers", 1)
    assert read_stages(open_dataset(tmp_path / "out")) == {0: {"sparse": (("b", 0, 5), ("a", 5, 15))}}
    assert list(read_proportions(tmp_path / "out")["sparse"]) == ["a", "b"]


def test_append_to_edited_dataset_keeps_its_subtasks(recording, unmarked_recording, tmp_path):
    export_recordings([recording], tmp_path / "out")
    pq.write_table(
        pq.read_table(tmp_path / "out" / EPISODES_FILE), tmp_path / "out" / EPISODES_FILE, compression="gzip"
    )
    export_recordings([unmarked_recording], tmp_path / "out", append=True)
    assert read_subtasks(tmp_path / "out") == [MARKED, []]


def test_merge_of_shards_has_subtasks(recording, exported, tmp_path):
    run_clapboard("export", recording, "--task", "wave", "--workers", 1, "--out", tmp_path / "out", "--shard", "0/1")
    run_clapboard("merge", tmp_path / "out")
    assert read_dataset_files(tmp_path / "out") == read_dataset_files(exported)


def test_plan_push_includes_proportions(exported):
    assert plan_push(open_dataset(exported), "lab/stack").files.keys() >= {*PROPORTIONS_FILES.values()}
