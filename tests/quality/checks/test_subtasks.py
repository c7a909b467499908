import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clapboard import open_dataset
from clapboard.dataset.lerobot.layout import EPISODES_FILE
from clapboard.dataset.lerobot.sarm import PROPORTIONS_FILES
from clapboard.dataset.lerobot.text_columns import PERSISTENT_COLUMN, SUBTASK_SCHEMA
from clapboard.dataset.lerobot.writer import write_lerobot
from clapboard.quality.checks.runner import check_dataset
from tests.support.datasets import SPEC, make_episodes

DATA_FILE = "data/chunk-000/file-000.parquet"


@pytest.fixture
def directory(tmp_path):
    episodes = [(replace(episode, subtasks=((0, "reach"), (2, "grasp"))), {}) for episode in make_episodes()[:2]]
    write_lerobot(tmp_path, replace(SPEC, cameras={}), episodes, text_schema=SUBTASK_SCHEMA)
    return tmp_path


def list_subtask_findings(directory):
    findings = check_dataset(directory, workers=1).findings
    return [(finding.episode, finding.message) for finding in findings if "subtask" in finding.check]


def edit_first_episode(path, column, edit, row_count=1):
    table = pq.read_table(path)
    rows = table[column].to_pylist()
    rows[:row_count] = map(edit, rows[:row_count])
    index = table.column_names.index(column)
    pq.write_table(table.set_column(index, column, pa.array(rows, table[column].type)), path)


def test_check_dataset_with_valid_subtasks_has_no_subtask_finding(directory):
    assert list_subtask_findings(directory) == []


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("dense_subtask_names", ["reach", "lift"], "The proportions lack lift"),
        ("dense_subtask_names", ["reach"], "unequal lengths"),
        ("sparse_subtask_end_frames", [1, 9000], "the rows 2 to 9000"),
        ("sparse_subtask_end_frames", [3, 4], "starts before 'reach' ends"),
    ],
)
def test_check_dataset_with_invalid_stages_reports_them(directory, column, values, expected):
    edit_first_episode(directory / EPISODES_FILE, column, lambda _: values)
    [(_, message)] = list_subtask_findings(directory)
    assert expected in message


def test_check_dataset_with_invalid_proportions_reports_them(directory):
    (directory / PROPORTIONS_FILES["dense"]).unlink()
    (directory / PROPORTIONS_FILES["sparse"]).write_text(json.dumps({"reach": -1, "grasp": 2}))
    assert [episode for episode, _ in list_subtask_findings(directory)] == [None, None]


@pytest.mark.parametrize(
    ("change", "is_in_all_rows", "expected"),
    [
        ({"content": "lift"}, False, "not equal in all rows"),
        ({"timestamp": 0}, True, "start at one time"),
        ({"timestamp": 900}, True, "outside the episode"),
        ({"content": " "}, True, "no text"),
    ],
)
def test_check_dataset_with_invalid_language_column_reports_it(directory, change, is_in_all_rows, expected):
    row_count = open_dataset(directory).entries[0].length if is_in_all_rows else 1
    edit_first_episode(directory / DATA_FILE, PERSISTENT_COLUMN, lambda row: [row[0], row[1] | change], row_count)
    [(episode, message)] = list_subtask_findings(directory)
    assert episode == 0
    assert expected in message
