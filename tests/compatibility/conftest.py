"""`release_0_1_0` has files that release 0.1.0 wrote. Never regenerate or edit them; add a directory for a new release.

Its recording has five takes of one camera, whose frames show their index, and two joints. The corrections trim and
relabel take 1 and discard take 3. Take 2 failed, and take 4 has a gap. The datasets were exported with --keep-failed.
"""

import shutil
from pathlib import Path

import pytest


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A writable copy of the release's files, which is also the working directory."""
    directory = shutil.copytree(Path(__file__).with_name("release_0_1_0"), tmp_path / "release")
    monkeypatch.chdir(directory)
    return directory
