"""`clapboard demo` protects existing files. integration/test_installation.py runs the demo itself, from a wheel."""

import pytest

from tests.support.command import run_clapboard_process

pytestmark = pytest.mark.ros


def test_demo_refuses_directory_with_other_files(ros, tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "Choose another --out" in run_clapboard_process("demo", "--out", tmp_path, status=2).stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "thesis.tex"]
