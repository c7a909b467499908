import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from clapboard.errors import ClapboardError
from clapboard.interpreter.worker_process import WorkerLostError, WorkerProcess
from tests.support.interpreter.services import write_echo_python
from tests.support.ros import wait_until

TIMEOUT_S = 60


def start_echo_worker(directory):
    return closing(WorkerProcess(write_echo_python(directory), ".unused", "The worker"))


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONPATH", "/opt/ros/humble/lib/python3.10/site-packages")
        monkeypatch.setenv("PYTHONHOME", "/opt/other")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        context = start_echo_worker(tmp_path_factory.mktemp("worker"))
    with context as worker:
        yield worker


@pytest.mark.parametrize(
    "array",
    [
        np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8),
        np.arange(24, dtype=np.float32).reshape(4, 6).T[::-1],
        np.arange(6)[::2],
        np.zeros((0, 3), ">f8"),
        np.array([True, False]),
    ],
    ids=["image", "transposed", "strided", "empty", "boolean"],
)
def test_call_with_array_returns_equal_writable_array(worker, array):
    first, text, second = worker.call("echo", TIMEOUT_S, value=[array, "把\udc80", {"key": array[:1]}])
    assert text == "把\udc80"
    assert first.dtype == array.dtype
    assert first.flags.writeable
    assert np.array_equal(first, array)
    assert np.array_equal(second["key"], array[:1])


def test_worker_under_sourced_ros_gets_no_python_paths_and_is_offline(worker):
    variables = worker.call("get_variables", TIMEOUT_S)
    assert "/opt/ros" not in variables["PYTHONPATH"]
    assert "PYTHONHOME" not in variables
    assert variables["HF_HUB_OFFLINE"] == "1"


def test_call_that_prompts_fails_and_worker_continues(worker):
    with pytest.raises(ClapboardError, match="EOFError"):
        worker.call("prompt", TIMEOUT_S)
    assert worker.call("echo", TIMEOUT_S, value=np.float32(0.5)) == 0.5


def test_call_to_killed_worker_names_signal(tmp_path):
    with start_echo_worker(tmp_path) as worker:
        os.kill(worker.pid, signal.SIGKILL)
        with pytest.raises(WorkerLostError, match="The worker was ended by signal 9"):
            worker.call("echo", TIMEOUT_S, value=1)
        with pytest.raises(WorkerLostError, match="signal 9"):
            worker.require_running()


def test_call_past_timeout_kills_worker(tmp_path):
    with start_echo_worker(tmp_path) as worker:
        with pytest.raises(WorkerLostError, match=r"did not answer 'hang' within 0\.05 s"):
            worker.call("hang", 0.05, path=str(tmp_path / "pid"))
        assert not psutil.pid_exists(worker.pid)


def test_hung_worker_exits_when_parent_is_killed(tmp_path):
    pid_path = tmp_path / "pid"
    script = (
        "import sys; from clapboard.interpreter.worker_process import WorkerProcess\n"
        "WorkerProcess(sys.argv[1], '.unused', '').call('hang', 300, path=sys.argv[2])"
    )
    with subprocess.Popen([sys.executable, "-c", script, write_echo_python(tmp_path), pid_path]) as parent:
        try:
            wait_until(lambda: pid_path.exists() and pid_path.read_text())
            worker = psutil.Process(int(pid_path.read_text()))
        finally:
            parent.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_interpreter_without_lerobot_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    worker = WorkerProcess(tmp_path / "bin/python", ".policy", "The worker")
    with closing(worker), pytest.raises(ClapboardError, match=f"{tmp_path}/bin/python lacks LeRobot"):
        worker.call("load", TIMEOUT_S, blank_observation={"image": np.zeros((480, 640, 3), np.uint8)})


def test_start_of_file_that_is_no_program_fails():
    with pytest.raises(ClapboardError, match="cannot be started"):
        WorkerProcess(Path(__file__), ".policy", "The worker")
