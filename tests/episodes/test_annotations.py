import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard.episodes.annotations.columns import ANNOTATION_KEYS
from clapboard.episodes.annotations.conversion import build_annotation_rows, save_annotations
from clapboard.episodes.annotations.file_reader import MAX_ANNOTATION_BYTES, MAX_ROW_COUNT
from clapboard.episodes.annotations.parser import load_annotations, validate_recording_names
from clapboard.episodes.segmentation.segmenter import segment_recording
from clapboard.episodes.settings import SegmentationSettings
from clapboard.episodes.take import Take
from clapboard.errors import ClapboardError
from clapboard.sim.scenario import Scenario
from clapboard.sim.synthesize import synthesize
from tests.support.bags import JOINT_NAMES, BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.episodes.takes import build_ten_second_bag, get_spans_s, load_timeline, record_timeline

PLAIN_CSV = "start_s,end_s,task,success\n1.5,3,拿起杯子,true\n4,6.25,place it,false\n"
FILE_VARIANTS = {
    "clean.csv": PLAIN_CSV,
    "mark and crlf.csv": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "unicode text.txt": PLAIN_CSV.replace(",", "\t").encode("utf-16"),
    "german.csv": "sep=;\nStart_S;End_S;Task;Success\n1,5;3;拿起杯子;WAHR\n4;6,25;place it;FALSCH\n",
    "title.csv": "Monday's takes,,,\n,,,\n" + PLAIN_CSV.replace("true\n", "true\n,,,\n\n") + ",,,\n",
    "typed.csv": 'Start (s), End (s), Task, Success, Who\n0:01.5, 3 s, "拿起杯子", , me\n4, "6,25", place it , No\n',
    "index column.csv": ",start_s,end_s,task,success\n0,1.5,3.0,拿起杯子,1\n1,4.0,6.25,place it,0\n",
    "list.json": '[{"start": 45, "end": 90, "task": "拿起杯子"},\n'
    '{"start_s": 4, "end_s": 6.25, "task": "place it", "success": false},]',
    "by recording.yaml": "bag:\n- {start: 45, end_s: 3, task: 拿起杯子}\n"
    "- {Start_S: 4, end_s: 6.25, task: place it, success: no}\nother: [{start: 1, end: 2}]",
}


@pytest.fixture(scope="module")
def timeline(tmp_path_factory):
    return record_timeline(
        build_ten_second_bag().add_mark(0.5, "start").add_mark(9, "stop"), tmp_path_factory.mktemp("annotated") / "bag"
    )


def write_file(directory, content, name="takes.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode(errors="replace"))
    return directory / name


def segment_by_annotations(timeline, path, **settings):
    return segment_recording(timeline, SegmentationSettings(annotations=path, **settings)).takes


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_annotations_in_any_spreadsheet_dialect_give_same_takes(timeline, tmp_path, name):
    takes = segment_by_annotations(timeline, write_file(tmp_path, FILE_VARIANTS[name], name))
    assert get_spans_s(takes) == [(1.5, 3), (4, 6.25)]
    assert [(take.task, take.outcome) for take in takes] == [("拿起杯子", "success"), ("place it", "failed")]


def test_frame_annotation_includes_both_boundary_frames(timeline, tmp_path):
    takes = segment_by_annotations(timeline, write_file(tmp_path, "start,end\n121,300\n0,120"))
    frames = [timeline.build_rows(take.start_ns, take.end_ns, 30).frames["observation.images.world"] for take in takes]
    assert [frame_indexes.tolist() for frame_indexes in frames] == [list(range(121)), list(range(121, 301))]


def test_frame_annotation_beyond_joint_data_keeps_first_and_last_frame(tmp_path):
    bag = BagBuilder().add_images("/cam/compressed", make_sample_times(2, 30), delay_s=0)
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, make_sample_times(2, 100)[1:-1], JOINT_NAMES, lambda time_s: [time_s, 0], delay_s=0)
    timeline = record_timeline(bag, tmp_path / "bag")
    (take,) = segment_by_annotations(timeline, write_file(tmp_path, "start,end\n0,60"))
    assert not timeline.find_gaps(take.start_ns, take.end_ns)
    assert timeline.build_rows(take.start_ns, take.end_ns, 30).frames["observation.images.world"].tolist() == list(
        range(61)
    )


def test_adjacent_annotations_in_seconds_share_no_row(timeline, tmp_path):
    first, second = segment_by_annotations(timeline, write_file(tmp_path, "start_s,end_s\n0,4\n4,10"))
    assert first.end_ns < second.start_ns


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("start,end\n0,50\n100,150\n50,60", "row 4: it starts at frame 50, within row 2"),
        ("start,end,start_s,end_s\n0,90\n,,2.5,4", "row 3: .* within row 2"),
        ("start_s,end_s\n5,4", "row 2: it ends at 4 s, not after"),
        ("start,end_s\n200,1", "row 2: it ends at 1 s, before"),
        ("start,end\n0,301", "row 2: frame 301 is past the end .* 0 to 300"),
        ("title\n\nstart_s,end_s\n1,11", "row 4: 11 s is past the end .* 10.00 s"),
        ("start_s,end_s\n-1,2", "row 2: start_s is -1"),
        ("start,end\n1.5,3", "row 2: .* 'start_s' for seconds"),
        ("start;end\n10;1.000", "row 2: end is '1.000'"),
        ('start_s,end_s\n1,"1,234"', "row 2: end_s is '1,234'"),
        ("start_s;end_s\n0,5;1.234", "row 2: end_s is '1.234'"),
        ("start_s,end_s\n1,nan", "row 2: end_s is 'nan'"),
        ("start_s,end_s\n1,", "row 2: give 'end' in frames or 'end_s'"),
        ("start,end,sucess\n1,2,false", "row 2: unknown key 'sucess'. Did you mean 'success'"),
        ("start,end,task,good\n1,2,a,0", "row 2: unknown key 'good', which may say whether"),
        ("start,end,task,Erfolg\n1,2,a,ja\n3,4,a,nein", "unknown key 'erfolg', which may say whether"),
        ("start,end,task,label\n1,2,a,nice\n3,4,a,failed", "unknown key 'label', which may say whether"),
        ("start,end,task,\n1,2,a,failed", "unknown key 'column_4', which may say whether"),
        ("start,end,skill\n1,2,pour", "unknown key 'skill', which may be the task.*'ignore_skill'"),
        ("start,end,task,instruction\n1,2,a,b", "task and instruction give different tasks"),
        ("start,end,result\n1,2,0", "unknown result '0'"),
        ("start,end,succeeded\n1,2,yes\n3,4,", "row 3: succeeded is empty"),
        ("start,end,success,failed\n1,2,yes,yes", "success and failed disagree"),
        ("start,end,success\n1,2,maybe", "row 2: success is 'maybe'"),
        ("start,end,task\n1,2,pick, then place", "row 2 has 4 cells"),
        ('start,end,task\n1,2,"pick\n3,4,place\n', "row 2: a quote is opened"),
        ("start,end,end\n1,2,3", "row 2: 'end' is given twice"),
        ("1,2,pick", "no header row"),
        ("start,end\n", "lists no takes"),
        ("start,end,task\n1,2,café".encode("cp1252"), "line 2: .* not UTF-8"),
    ],
)
def test_invalid_annotation_error_names_its_row(timeline, tmp_path, content, message):
    with pytest.raises(ClapboardError, match=message):
        segment_by_annotations(timeline, write_file(tmp_path, content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", lambda: "start,end\n" + "1,2\n" * (MAX_ROW_COUNT + 1), "over 100,000 rows"),
        ("bytes.csv", lambda: " " * (MAX_ANNOTATION_BYTES + 1), "over the limit"),
        ("deep.json", lambda: "[" * 500 + "]" * 500, "row 1: write keys"),
        ("deeper.json", lambda: "[" * 2_000_000, "not JSON"),
        ("comma.yaml", lambda: "- {start: 1, end: 2, task: pick it, then place it}", "line 1.*comma.*Put quotes"),
        ("decimal.yaml", lambda: "- {start_s: 1, end_s: 2,5}", "the comma in '2,5'"),
        ("hash.yaml", lambda: "- start: 1\n  end: 2\n  task: pick cube #2", "line 3.*Put quotes"),
        ("top.yaml", lambda: "rejected: [0]\ntakes: [{start: 1, end: 2}]", "unknown key 'rejected'"),
        ("nested.json", lambda: '{"recording": ["a"], "takes": []}', "recording is not a name"),
        ("newer.json", lambda: '{"format_version": 2, "takes": []}', "Upgrade"),
    ],
)
@pytest.mark.slow
def test_load_annotations_with_oversized_or_malformed_file_raises(tmp_path, name, content, message):
    with pytest.raises(ClapboardError, match=message):
        load_annotations(write_file(tmp_path, content(), name))


RECORDING_PATHS = [Path("monday/a"), Path("tuesday/a"), Path("b.mcap")]


def test_validate_recording_names_with_extra_row_warns(tmp_path):
    path = write_file(tmp_path, "recording,start,end\nmonday\\a,1,2\ntuesday/a/,1,2\nb,1,2\nc,1,2")
    (warning,) = validate_recording_names(path, RECORDING_PATHS)
    assert "'c' is not among" in warning


@pytest.mark.parametrize(
    ("name", "message"), [("", "does not say which"), ("a", "matches both"), ("b.mcp", "Did you mean 'b.mcap'")]
)
def test_validate_recording_names_with_unresolvable_name_raises(tmp_path, name, message):
    with pytest.raises(ClapboardError, match=message):
        validate_recording_names(write_file(tmp_path, f"recording,start,end\n{name},1,2"), RECORDING_PATHS)


def test_overlap_error_names_both_rows_when_recording_name_has_comma(tmp_path):
    timeline = record_timeline(build_ten_second_bag(), tmp_path / "day 1, left")
    path = write_file(tmp_path, '{"day 1, left": [{"start": 0, "end": 50}, {"start": 40, "end": 60}]}', "takes.json")
    with pytest.raises(ClapboardError, match=r"row 2 of day 1, left: .* within row 1 of day 1, left, which"):
        segment_by_annotations(timeline, path)


@pytest.mark.parametrize("suffix", [".csv", ".json", ".yaml"])
def test_saved_annotations_reload_as_same_takes(tmp_path, suffix):
    truth = synthesize(tmp_path / "bag", Scenario(["success", "discarded", "failed", "unfinished"], cameras=()))
    timeline, settings = load_timeline(truth.directory), {"trim_idle": True, "pre_roll_s": 0.2}
    takes = segment_recording(timeline, SegmentationSettings(**settings)).takes
    save_annotations(tmp_path / f"takes{suffix}", build_annotation_rows(timeline, takes))
    assert segment_by_annotations(timeline, tmp_path / f"takes{suffix}", **settings) == takes


def test_annotation_seconds_with_sim_time_map_to_sim_clock(samples, tmp_path):
    timeline = load_timeline(samples / "bags/sim_time_mcap", "features: {observation.state: {topic: /joint_states}}")
    (take,) = segment_by_annotations(timeline, write_file(tmp_path, "start_s,end_s\n10,20"))
    assert timeline.start_ns < take.start_ns < take.end_ns < timeline.end_ns < 1000 * 10**9
    (row,) = build_annotation_rows(timeline, [take])
    assert (row["start_s"], row["end_s"]) == pytest.approx((10, 20), abs=1e-6)


TASKS = st.text(st.sampled_from("=+-@'\",; \t\n#:[{a1é字"), min_size=1).map(str.strip).filter(bool)


@given(task=TASKS, suffix=st.sampled_from([".csv", ".json", ".yaml"]))
@pytest.mark.slow
def test_saved_task_round_trips_without_formula_cells(timeline, task, suffix):
    path = timeline.recording.path.with_name(f"saved{suffix}")
    take = Take(0, to_timestamp_ns(1), to_timestamp_ns(2), task, meta={"note": task})
    save_annotations(
        path,
        build_annotation_rows(
            timeline, [take, replace(take, number=1, start_ns=to_timestamp_ns(3), end_ns=to_timestamp_ns(4))]
        ),
    )
    assert segment_by_annotations(timeline, path)[0] == take
    if suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in csv.reader(file) for cell in row)


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text("0123456789.,:-e s"), st.lists)
ENTRIES = st.lists(st.dictionaries(st.sampled_from(ANNOTATION_KEYS), VALUES, max_size=3), max_size=3)


def assert_takes_are_ordered(takes, timeline):
    boundaries_ns = [time_ns for take in takes for time_ns in (take.start_ns, take.end_ns)]
    assert [timeline.start_ns, *boundaries_ns, timeline.end_ns] == sorted(
        [timeline.start_ns, *boundaries_ns, timeline.end_ns]
    )


@given(entries=ENTRIES, noise=st.text('0123456789.,;:"\n-e\0'))
@pytest.mark.slow
def test_arbitrary_file_gives_ordered_takes_or_error_that_names_it(timeline, entries, noise):
    rows = json.dumps([{"start": 3, "end_s": 2, **entry} for entry in entries])
    for name, content in [("any.json", rows), ("any.csv", f"start_s,end_s\n{noise}"), ("any.yaml", noise)]:
        path = write_file(timeline.recording.path.parent, content, name)
        try:
            takes = segment_by_annotations(timeline, path)
        except ClapboardError as error:
            message = str(error)
        else:
            assert_takes_are_ordered(takes, timeline)
            continue
        assert message.startswith(str(path))


TIME_FORMATS = st.sampled_from(["{:g}", "{:.2f}", "{:.2f} s", "0:{:05.2f}", "0:00:{:05.2f}", " {:.4f} "])


@given(
    boundaries=st.lists(st.integers(0, 200), min_size=2, max_size=8, unique=True).map(sorted),
    time_format=TIME_FORMATS,
    dialect=st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("|", ".")]),
)
def test_valid_csv_in_any_number_format_gives_its_takes(timeline, boundaries, time_format, dialect):
    delimiter, decimal_separator = dialect
    spans_s = [(start / 20, end / 20) for start, end in zip(boundaries[::2], boundaries[1::2], strict=False)]
    rows = [[time_format.format(time_s).replace(".", decimal_separator) for time_s in span] for span in spans_s]
    content = "\n".join(delimiter.join(cells) for cells in [["start_s", "end_s"], *reversed(rows)])
    takes = segment_by_annotations(timeline, write_file(timeline.recording.path.parent, content, "valid.csv"))
    assert get_spans_s(takes) == spans_s


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "start,end,task,Succeeded\n1,2,pour,yes\n3,4,pour,no"),
        ("a.csv", "start,end,task,result\n1,2,pour,OK\n3,4,pour,failure"),
        ("a.csv", "start,end,instruction,failed\n1,2,pour,\n3,4,pour,x"),
        ("a.csv", ",id,start,end,task,failed,comment,ignore_good\n0,0,1,2,pour,0,ok,0\n1,1,3,4,pour,1,,1"),
        ("a.yaml", "task: pour\ntakes: [{start: 1, end: 2, note: }, {start: 3, end: 4, is_success: false}]"),
    ],
)
def test_outcome_and_task_under_other_names_are_read(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    entries = load_annotations(tmp_path / name).entries
    assert [(entry.task, entry.outcome) for entry in entries] == [("pour", "success"), ("pour", "failed")]
