"""Validation of a command's output directory."""

import pytest

from clapboard.common.files.output_guard import ReplaceableContent, validate_output_directory
from clapboard.errors import ClapboardError

DATASET = ReplaceableContent("meta/info.json", "a dataset")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Make a directory with one example of each kind of path the working directory."""
    for name in ("empty", "input", "dataset/meta", "dataset/source", "unrelated", "browsed"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("file", "dataset/meta/info.json", "unrelated/notes.txt", "browsed/.DS_Store"):
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "link").symlink_to("input")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["new/nested", "empty", "dataset", "browsed"])
def test_validate_safe_directory_passes_and_creates_nothing(name, workspace):
    original_paths = set(workspace.rglob("*"))
    validate_output_directory(workspace / name, [workspace / "input"], replaceable=DATASET, ignored_names={".DS_Store"})
    assert set(workspace.rglob("*")) == original_paths


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [
        ("file", "is a file"),
        ("file/out", "not a writable directory"),
        ("loop", "symbolic link loop"),
        ("/", "mount point"),
        ("input/out", "is inside the source"),
        ("link/out", "is inside the source"),
        ("dataset", "contains the source"),
        ("unrelated", "is not empty, and is not a dataset"),
    ],
)
def test_validate_unsafe_directory_is_refused(name, expected_error, workspace):
    inputs = [workspace / "input", workspace / "dataset/source"]
    with pytest.raises(ClapboardError, match=expected_error):
        validate_output_directory(workspace / name, inputs, "source", replaceable=DATASET)


def test_validate_without_replaceable_content_refuses_dataset(workspace):
    with pytest.raises(ClapboardError, match="exists and is not empty"):
        validate_output_directory(workspace / "dataset")


def test_validate_parent_of_working_directory_is_refused(workspace, monkeypatch):
    monkeypatch.chdir("dataset/meta")
    with pytest.raises(ClapboardError, match="working directory is inside"):
        validate_output_directory(workspace / "dataset", replaceable=DATASET)
