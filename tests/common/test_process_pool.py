import os
import signal
import subprocess
import sys
import time
from itertools import count, islice
from pathlib import Path

import psutil
import pytest

from clapboard.common.process_pool import JOBS_AHEAD_PER_WORKER, count_idle_workers, map_jobs, preload_workers
from clapboard.errors import ClapboardError
from tests.support import jobs
from tests.support.ros import wait_until

SLEEPING_JOBS_SCRIPT = """
import sys
from pathlib import Path
from clapboard.common.process_pool import map_jobs
from tests.support.jobs import write_pid_and_sleep
try:
    list(map_jobs(write_pid_and_sleep, [Path(sys.argv[1])] * 2, 2))
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_map_jobs_returns_results_in_order_from_workers():
    results = list(map_jobs(jobs.attach_pid, range(20), 2))
    assert [job for job, _ in results] == list(range(20))
    pids = {pid for _, pid in results}
    assert len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_preloaded_workers_are_reused_until_iteration_is_abandoned():
    before = set(psutil.Process().children())
    preload_workers(["tests.support.jobs"], 2)
    preloaded_pids = {child.pid for child in set(psutil.Process().children()) - before}
    for _ in range(2):
        assert {pid for _, pid in map_jobs(jobs.attach_pid, range(8), 2)} == preloaded_pids
    abandoned = map_jobs(jobs.attach_pid, range(8), 2)
    next(abandoned)
    abandoned.close()
    assert not any(map(psutil.pid_exists, preloaded_pids))


def test_preloaded_worker_that_exited_is_replaced():
    before = set(psutil.Process().children())
    preload_workers([], 2)
    for child in set(psutil.Process().children()) - before:
        child.kill()
    wait_until(lambda: not count_idle_workers())
    assert [job for job, _ in map_jobs(jobs.attach_pid, range(4), 2)] == [0, 1, 2, 3]


def test_preload_workers_with_missing_interpreter_starts_none(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    preload_workers([], 2)
    assert not count_idle_workers()


def test_map_jobs_with_one_worker_or_job_runs_in_process():
    assert list(map_jobs(jobs.attach_pid, "ab", 1)) == [("a", os.getpid()), ("b", os.getpid())]
    assert list(map_jobs(jobs.attach_pid, "a", 8)) == [("a", os.getpid())]
    assert list(map_jobs(jobs.attach_pid, [], 8)) == []


def test_map_jobs_with_endless_input_bounds_read_ahead():
    endless = count()
    results = map_jobs(abs, endless, 2)
    assert list(islice(results, 5)) == [0, 1, 2, 3, 4]
    results.close()
    assert next(endless) <= 5 + 2 * JOBS_AHEAD_PER_WORKER


def test_map_jobs_with_job_that_prints_returns_its_result():
    assert list(map_jobs(print, ["a" * 100_000] * 2, 2)) == [None, None]


def test_map_jobs_raises_job_exception_in_caller():
    with pytest.raises(ValueError, match="'two'"):
        list(map_jobs(int, ["1", "two", "3"], 2))


def test_map_jobs_with_killed_worker_names_signal_and_fix():
    with pytest.raises(ClapboardError, match=r"worker process ended.*Killed.*--workers"):
        list(map_jobs(signal.raise_signal, [signal.SIGKILL] * 4, 2))


@pytest.mark.parametrize("termination", ["Ctrl-C", "kill -9"])
def test_workers_exit_without_output_when_parent_exits(termination, tmp_path):
    command = [sys.executable, "-c", SLEEPING_JOBS_SCRIPT, tmp_path]
    parent = subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, start_new_session=True)
    while len(list(tmp_path.iterdir())) < 2:
        assert parent.poll() is None
        time.sleep(0.02)
    if termination == "Ctrl-C":
        os.killpg(parent.pid, signal.SIGINT)
    else:
        parent.kill()
    # The workers hold this pipe too, so it closes only when they have ended.
    assert parent.communicate(timeout=100)[1] == b""
    assert parent.returncode == (130 if termination == "Ctrl-C" else -signal.SIGKILL)
