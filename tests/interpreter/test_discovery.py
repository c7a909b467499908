import sys

import pytest

from clapboard.errors import ClapboardError
from clapboard.interpreter.discovery import PYTHON_VARIABLE, find_lerobot_python
from clapboard.rig.loader import load_rig


@pytest.fixture(autouse=True)
def _hide_environments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "project/.venv"))
    monkeypatch.setitem(sys.modules, "lerobot", None)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv(PYTHON_VARIABLE, raising=False)


def create_environment(directory):
    python = directory / "bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    return python


@pytest.mark.parametrize("name", ["named", "named/bin/python"])
def test_find_with_configured_path_keeps_symbolic_link_and_overrides_variable(tmp_path, monkeypatch, name):
    python = create_environment(tmp_path / "named")
    monkeypatch.setenv(PYTHON_VARIABLE, str(other := create_environment(tmp_path / "other")))
    assert find_lerobot_python(name) == python
    assert find_lerobot_python() == other


@pytest.mark.parametrize("parent", [".", "project"])
def test_find_uses_conventional_environment(tmp_path, parent):
    python = create_environment(tmp_path / parent / ".venv-lerobot")
    assert find_lerobot_python() == python


def test_find_follows_link_to_lerobot_script(tmp_path):
    python = create_environment(tmp_path / "tool")
    python.with_name("lerobot-train").touch(0o755)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/lerobot-train").symlink_to(python.with_name("lerobot-train"))
    assert find_lerobot_python() == python


def test_rig_key_is_relative_to_rig_file(tmp_path):
    python = create_environment(tmp_path / "rigs/environment")
    (tmp_path / "rigs/rig.yaml").write_text("features: {action: {topic: a}}\nlerobot_python: environment")
    assert find_lerobot_python(load_rig("rigs/rig.yaml").rig.lerobot_python) == python


@pytest.mark.parametrize(("configured", "message"), [(None, "uv venv --python 3.13"), ("absent", "absent is neither")])
def test_find_without_interpreter_gives_advice(configured, message):
    with pytest.raises(ClapboardError, match=message):
        find_lerobot_python(configured)
