"""The process pool that all parallel work uses.

Workers are new interpreters, because forking is unsafe in a process with threads, and multiprocessing's other start
methods run the caller's script again. Workers ignore SIGINT, which the parent handles, and exit when the parent exits.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from itertools import chain, islice
from queue import SimpleQueue
from typing import IO, TypeVar

from clapboard.common.runtime_tuning import reuse_freed_memory, suspend_garbage_collection
from clapboard.errors import ClapboardError

Job = TypeVar("Job")
Result = TypeVar("Result")

# How far workers may run ahead of the caller. It bounds the results held in memory.
JOBS_AHEAD_PER_WORKER = 3
MAX_PRELOADED_WORKERS = 4
_WORKER_SCRIPT = """\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from clapboard.common.process_pool import _serve_jobs
_serve_jobs(sys.argv[1])
"""
_SINGLE_THREAD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
_CLOSED_PIPE_ERRORS = (EOFError, OSError, pickle.UnpicklingError)
_idle_workers: list["_Worker"] = []


def count_usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def preload_workers(modules: Sequence[str], workers: int | None = None) -> None:
    """Start up to `workers` processes (default: one per core) that import `modules` while the caller does other work.

    Later calls of `map_jobs` reuse them.
    """
    count = min(workers or count_usable_cores(), MAX_PRELOADED_WORKERS)
    if count > 1:
        # Preloading only saves time. If the failure persists, `map_jobs` reports it.
        with suppress(OSError):
            _idle_workers.extend(_Worker(modules) for _ in range(count - count_idle_workers()))


def count_idle_workers() -> int:
    """Return the number of preloaded workers that are alive and unused, and discard those that have exited."""
    for worker in [worker for worker in _idle_workers if worker.process.poll() is not None]:
        _idle_workers.remove(worker)
        worker.close()
    return len(_idle_workers)


def stop_idle_workers() -> None:
    """End the preloaded workers that are unused."""
    while _idle_workers:
        _idle_workers.pop().close()


def map_jobs(
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: int | None = None
) -> Generator[Result, None, None]:
    """Yield `function(job)` for each job, in order, computed by `workers` processes (default: one per core).

    `function` must be importable, and jobs and results picklable. A job's exception is raised here. With one worker
    or one job, the work runs in this process.
    """
    pending_jobs = iter(jobs)
    first_jobs = list(islice(pending_jobs, max(1, workers or count_usable_cores())))
    if len(first_jobs) <= 1:
        yield from map(function, chain(first_jobs, pending_jobs))
        return

    pool: list[_Worker] = []
    idle: SimpleQueue[_Worker] = SimpleQueue()
    threads = ThreadPoolExecutor(len(first_jobs))

    def run_job(job: Job) -> Result:
        worker = idle.get()
        try:
            return worker.call(function, job)
        finally:
            idle.put(worker)

    preloaded_count = min(len(first_jobs), count_idle_workers())
    try:
        for _ in first_jobs:
            pool.append(_idle_workers.pop() if _idle_workers else _Worker())
            idle.put(pool[-1])
        running: deque[Future[Result]] = deque()
        for job in chain(first_jobs, pending_jobs):
            running.append(threads.submit(run_job, job))
            if len(running) >= JOBS_AHEAD_PER_WORKER * len(pool):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
        _idle_workers.extend(pool[:preloaded_count])
        del pool[:preloaded_count]
    finally:
        for worker in pool:
            worker.process.kill()
        threads.shutdown(cancel_futures=True)
        for worker in pool:
            worker.close()


class _Worker:
    """A worker process, which reads jobs from its standard input and writes results to its standard output.

    It imports `modules` at start-up.
    """

    def __init__(self, modules: Sequence[str] = ()) -> None:
        with _block_interrupts():
            self.process = subprocess.Popen(
                [sys.executable, "-c", _WORKER_SCRIPT, " ".join(modules), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _SINGLE_THREAD_ENVIRONMENT,
            )

    def call(self, function: Callable[[Job], Result], job: Job) -> Result:
        """Return `function(job)` as computed by the worker, or raise its exception."""
        assert self.process.stdin and self.process.stdout
        request = pickle.dumps((function, job))
        try:
            _send_bytes(request, self.process.stdin)
            response = pickle.load(self.process.stdout)
        except _CLOSED_PIPE_ERRORS:
            status = self.process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ClapboardError(
                f"A worker process ended unexpectedly ({cause}). If memory ran out, try fewer --workers."
            ) from None
        result: Result
        result, error, traceback_text = pickle.loads(response)
        if error is not None:
            raise error from RuntimeError(f"in a worker process:\n{traceback_text}")
        return result

    def close(self) -> None:
        """End the process, if it is still running, and close its pipes."""
        self.process.kill()
        with suppress(OSError):
            self.process.communicate()


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Block SIGINT, which a child inherits, so that Ctrl-C cannot interrupt even the start of its interpreter."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield


def _send_bytes(content: bytes, pipe: IO[bytes]) -> None:
    """Write `content` as one pickle, which delimits it. An error in the content then leaves the pipe usable."""
    pickle.dump(content, pipe)
    pipe.flush()


def _serve_jobs(modules: str) -> None:
    """A worker's main loop: import the space-separated `modules`, then run the jobs from standard input."""
    # The pipes get descriptors of their own, so that a job can neither read from nor print into them.
    request_pipe, response_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_receive_requests, args=(request_pipe, requests), daemon=True).start()
    reuse_freed_memory()
    with suspend_garbage_collection():
        for module in modules.split():
            import_module(module)
    with suppress(OSError):
        while True:
            _send_bytes(_run_request(requests.get()), response_pipe)
    os._exit(0)


def _receive_requests(pipe: IO[bytes], requests: SimpleQueue[bytes]) -> None:
    """Queue each request until `pipe` closes, which happens when the parent exits for any reason, and then exit."""
    with suppress(*_CLOSED_PIPE_ERRORS):
        while True:
            requests.put(pickle.load(pipe))
    os._exit(0)


def _run_request(request: bytes) -> bytes:
    """Run the pickled (function, job) in `request`, and return the pickled (result, exception, traceback text)."""
    try:
        function, job = pickle.loads(request)
        return pickle.dumps((function(job), None, ""))
    except Exception as error:
        return pickle.dumps((None, error, traceback.format_exc()))
