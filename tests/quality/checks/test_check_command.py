"""`clapboard check`: its output, its exit status, and its handling of corrupt datasets."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import layout
from clapboard.quality.checks.runner import check_dataset
from tests.support.command import run_clapboard
from tests.support.datasets import NUMERIC_SPEC, edit_json, make_episodes, write_dataset
from tests.support.quality.demonstrations import simulate_demonstrations
from tests.support.quality.faults import write_faulty_dataset

# (file, path of keys within it)
METADATA_LOCATIONS = [
    *((layout.INFO_FILE, [key]) for key in ("fps", "total_frames", "splits", "data_path", "features")),
    *((layout.INFO_FILE, ["features", STATE, *keys]) for keys in ([], ["shape"], ["names"], ["dtype"])),
    *((layout.STATS_FILE, [ACTION, *keys]) for keys in ([], ["mean"], ["q01"])),
]


@pytest.fixture(scope="module")
def dataset_with_nan(tmp_path_factory):
    """A dataset's directory, and the index of its episode that has a non-finite value."""
    directory = tmp_path_factory.mktemp("nan") / "dataset"
    return directory, write_faulty_dataset("non_finite_value", directory, simulate_demonstrations(0, (64, 48), 3), 0)


def set_json_value(path, keys, value):
    def assign_value(content):
        for key in keys[:-1]:
            content = content[key]
        content[keys[-1]] = value

    edit_json(path, assign_value)


@pytest.mark.slow
def test_check_json_gives_episode_time_and_advice(dataset_with_nan):
    directory, episode_index = dataset_with_nan
    result = json.loads(run_clapboard("check", directory, "--json", status=1).stdout)
    finding = result["findings"][0]
    assert finding["episode"] == episode_index
    assert finding["check"] == "not_finite"
    assert finding["severity"] == "error"
    assert finding["evidence"] == "tables"
    assert finding["time_s"] > 0
    assert "Drop" in finding["advice"]
    assert [index for index, status in enumerate(result["episodes"]) if status == "error"] == [episode_index]


@pytest.mark.slow
def test_cache_command_excludes_episode_with_error(dataset_with_nan, tmp_path):
    directory, episode_index = dataset_with_nan
    cache_directory = Path(run_clapboard("cache", directory, "--out", tmp_path, "--workers", 1).stdout.strip())
    rows = pq.read_table(cache_directory / "manifest.parquet").to_pylist()
    assert {row["source_episode_index"] for row in rows} == {0, 1, 2} - {episode_index}
    assert {row["qa_status"] for row in rows} <= {"ok", "warning"}


def test_check_directory_without_dataset_exits_with_2(tmp_path):
    assert "not a LeRobot dataset" in run_clapboard("check", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("report_name", "expected_error"),
    [("dataset/report.html", "inside the dataset"), ("notes.txt", "is not a report"), (".", "is a directory")],
)
def test_check_unsafe_report_path_exits_with_2(report_name, expected_error, tmp_path):
    write_dataset(tmp_path / "dataset", make_episodes((12,), NUMERIC_SPEC), NUMERIC_SPEC)
    (tmp_path / "notes.txt").write_text("user data")
    result = run_clapboard("check", tmp_path / "dataset", "--html", tmp_path / report_name, status=2)
    assert expected_error in result.stderr


def test_check_real_sample_reports_its_known_defects(samples):
    findings = check_dataset(samples / "lerobot/reachy2_apple_no_video").findings
    assert {finding.check for finding in findings if finding.severity == "error"} == {"counts", "unreadable_video"}
    assert any("action_7" in finding.message for finding in findings if finding.check == "dead_dimension")
    assert "splits" in {finding.check for finding in findings}


def test_check_missing_file_message_has_relative_path_and_no_advice(tmp_path):
    write_dataset(tmp_path / "dataset", make_episodes((12,), NUMERIC_SPEC), NUMERIC_SPEC)
    (tmp_path / "dataset" / layout.TASKS_FILE).unlink()
    assert check_dataset(tmp_path / "dataset").findings[0].message == f"{layout.TASKS_FILE} is missing."


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v3.0", "v2.1"])
def test_check_any_missing_or_truncated_file_is_an_error(version, tmp_path):
    directory = tmp_path / "dataset"
    write_dataset(directory, make_episodes((12, 9)), version=version)
    assert check_dataset(directory, workers=1).count_findings("error") == 0
    optional_files = (
        (layout.MODALITY_FILE, layout.V21_EPISODE_STATS_FILE, layout.STATS_FILE) if version == "v2.1" else ()
    )
    for path in sorted(path for path in directory.rglob("*") if path.is_file()):
        original, name = path.read_bytes(), path.relative_to(directory).as_posix()
        replacements = [original[: len(original) // 2 - 3], b""]
        # Without info.json the directory is not a dataset, which is a usage error.
        if name != layout.INFO_FILE:
            replacements.append(None)
        for content in replacements:
            path.unlink(missing_ok=True)
            if content is not None:
                path.write_bytes(content)
            error_count = check_dataset(directory, workers=1).count_findings("error")
            assert error_count or name in optional_files, (name, content)
        path.write_bytes(original)


@pytest.mark.parametrize("value", [None, "x", -1, [], {}, [[1]], 1e300])
def test_check_invalid_metadata_value_still_gives_valid_json(value, tmp_path):
    directory = tmp_path / "dataset"
    write_dataset(directory, make_episodes((12, 9), NUMERIC_SPEC), NUMERIC_SPEC)
    for name, keys in METADATA_LOCATIONS:
        original = (directory / name).read_bytes()
        set_json_value(directory / name, keys, value)
        assert json.dumps(check_dataset(directory, workers=1).to_json(), allow_nan=False)
        (directory / name).write_bytes(original)
