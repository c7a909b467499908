"""The ROS entry points, with the real colcon, `ros2 launch` and `ros2 run`."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from clapboard.recording.reader import open_recording
from tests.support.ros import kill_process, wait_until

REPOSITORY = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.ros,
    pytest.mark.skipif(not (shutil.which("colcon") and shutil.which("ros2")), reason="colcon and ros2 are not on PATH"),
]


@pytest.fixture(scope="module", params=[[], ["--symlink-install"]], ids=["copied", "symlinked"])
def workspace(request, tmp_path_factory):
    """A copy of the repository that colcon has built without warnings."""
    clone = tmp_path_factory.mktemp("clone") / "clapboard"
    ignore = shutil.ignore_patterns(".*", "build", "install", "log", "demo", "recordings", "outputs", "*.egg-info")
    shutil.copytree(REPOSITORY, clone, symlinks=True, ignore=ignore)
    # setuptools warns if bytecode is disabled.
    excluded_variables = ("_ROS_WHEELS_BOOTSTRAP_COMPLETE", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in excluded_variables}
    command = ["colcon", "build", *request.param]
    build = subprocess.run(command, cwd=clone / "ros2_ws", env=environment, capture_output=True, text=True, timeout=200)
    assert (build.returncode, build.stderr) == (0, "")
    return clone


def start_ros2(ros, workspace, *arguments, cwd):
    # Without the variable, a Python with the ROS wheels finds its own libraries rather than this one's.
    script = 'unset _ROS_WHEELS_BOOTSTRAP_COMPLETE; source "$0"; exec ros2 "$@"'
    return ros.start("bash", "-c", script, workspace / "ros2_ws/install/setup.bash", *arguments, cwd=cwd)


def has_finished_take(output_directory):
    files = [file for file in output_directory.glob("*/*.mcap") if file.stat().st_size > 100_000]
    return files and any('"stop"' in text for _, text in open_recording(files[0].parent).read_marks())


def test_launch_records_a_take_that_ros2_run_exports(ros, workspace, tmp_path):
    arguments = ["rig:=sim", "out:=my takes", "task:=42", "operator:=A: b"]
    launch = start_ros2(ros, workspace, "launch", "clapboard", "record.launch.py", *arguments, cwd=tmp_path)
    wait_until(lambda: has_finished_take(tmp_path / "my takes") or launch.poll() is not None, "a take")
    os.killpg(launch.pid, signal.SIGINT)
    assert "Saved" in launch.finish()
    (recording_directory,) = (tmp_path / "my takes").iterdir()
    task, meta = (json.loads(text) for _, text in open_recording(recording_directory).read_marks()[:2])
    assert (task["task"], meta["operator"]) == ("42", "A: b")
    start_ros2(ros, workspace, "run", "clapboard", "exporter", "my takes", "--out", "dataset", cwd=tmp_path).finish()
    assert json.loads((tmp_path / "dataset/meta/info.json").read_text())["total_episodes"] >= 1


def test_launch_by_file_name_fails_when_the_recorder_is_killed(ros, workspace, tmp_path):
    launch = start_ros2(
        ros, workspace, "launch", "record.launch.py", "rig:=sim", f"out:={tmp_path}", cwd=workspace / "launch"
    )
    launch.wait_for_output("Recording to")
    processes = launch.list_process_tree()
    kill_process(next(process.pid for process in processes if "clapboard.nodes.recorder" in process.cmdline()))
    assert "RECORDING HAS STOPPED" in launch.finish(1)
    assert not any(process.is_running() for process in processes)


def test_launch_with_unknown_rig_suggests_the_closest(ros, workspace, tmp_path):
    launch = start_ros2(ros, workspace, "launch", "clapboard", "record.launch.py", "rig:=so11", cwd=tmp_path)
    assert "Did you mean 'so101'" in launch.finish(1)
