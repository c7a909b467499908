"""Starts a module of `workers/` under another Python, and calls the methods of its service."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from clapboard.common.text import format_exit_status
from clapboard.errors import ClapboardError
from clapboard.interpreter.workers.channel import receive_message, send_message

WORKER_SCRIPT = Path(__file__).parent / "workers" / "__main__.py"
WORKER_VARIABLES = {
    # Keeps the script's directory, whose modules have common names, out of sys.path.
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# They select the packages of this interpreter, such as those of a sourced ROS.
INTERPRETER_VARIABLES = ("PYTHONPATH", "PYTHONHOME")
# How long a process may take to exit after its socket has closed, or after SIGKILL.
EXIT_TIMEOUT_S = 2.0


class WorkerLostError(ClapboardError):
    """The worker has exited, or has not replied in time. It answers no further calls."""


class WorkerProcess:
    """Runs the service of `module_name`, which is relative to `workers/` as in ".policy", under `python`.

    `subject` begins error messages, as in "The policy process".
    The two processes share an unnamed Unix socket pair. The worker is killed when this process exits for any reason.
    """

    def __init__(self, python: Path, module_name: str, subject: str) -> None:
        self._subject = subject
        self._requests: SimpleQueue[tuple[Any, Future[Any]] | None] = SimpleQueue()
        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=self._run, args=(python, module_name, started), daemon=True).start()
        self._process = started.result()

    @property
    def pid(self) -> int:
        """The worker's process id."""
        return self._process.pid

    def submit(self, method: str, **arguments: Any) -> "Future[Any]":
        """Queue a call without blocking. Its future holds the result, or a ClapboardError. Calls run in order.

        `arguments` are JSON values and NumPy arrays. The arrays must not be modified until the future is done.
        """
        future: Future[Any] = Future()
        self._requests.put(({"method": method, "arguments": arguments}, future))
        return future

    def call(self, method: str, timeout_s: float, **arguments: Any) -> Any:
        """Return the result of a call. If it takes over `timeout_s`, kill the worker and raise WorkerLostError."""
        future = self.submit(method, **arguments)
        if not wait([future], timeout_s).done:
            self.close()
            raise WorkerLostError(f"{self._subject} did not answer '{method}' within {timeout_s:g} s.")
        return future.result()

    def require_running(self) -> None:
        """Raise WorkerLostError if the worker has exited."""
        if (exit_status := self._process.poll()) is not None:
            raise WorkerLostError(f"{self._subject} {format_exit_status(exit_status)}.")

    def close(self) -> None:
        """Kill the worker and the processes that it started."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            # A process that is blocked in a device driver exits only when the driver returns.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_TIMEOUT_S)
        self._requests.put(None)

    def _run(self, python: Path, module_name: str, started: "Future[subprocess.Popen[bytes]]") -> None:
        """Start the worker and relay requests. The kernel kills the worker when the thread that started it ends."""
        connection, worker_connection = socket.socketpair()
        with connection:
            with worker_connection:
                try:
                    process = _start_worker(python, module_name, worker_connection.fileno())
                except OSError as error:
                    started.set_exception(ClapboardError(f"{python} cannot be started: {error.strerror}."))
                    return
            started.set_result(process)
            start_error = None
            try:
                self._exchange(process, connection)
            except ClapboardError as error:
                start_error = error
            while queued := self._requests.get():
                request, future = queued
                try:
                    if start_error:
                        raise start_error
                    future.set_result(self._exchange(process, connection, request))
                except Exception as error:
                    future.set_exception(error)

    def _exchange(self, process: "subprocess.Popen[bytes]", connection: socket.socket, request: Any = None) -> Any:
        """Send `request` if there is one, and return the result in the worker's next message."""
        try:
            if request:
                send_message(connection, request)
            reply = receive_message(connection)
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_TIMEOUT_S)
            raise WorkerLostError(f"{self._subject} {format_exit_status(process.returncode or 0)}.") from None
        if "cause" in reply:
            raise ClapboardError(reply["cause"], reply["advice"])
        return reply["result"]


def _start_worker(python: Path, module_name: str, descriptor: int) -> "subprocess.Popen[bytes]":
    excluded_names = () if python == Path(sys.executable) else INTERPRETER_VARIABLES
    variables = {name: value for name, value in os.environ.items() if name not in excluded_names}
    return subprocess.Popen(
        [python, WORKER_SCRIPT, module_name, str(descriptor)],
        # A prompt then fails at once, and whatever LeRobot prints stays out of this process's results.
        stdin=subprocess.DEVNULL,
        stdout=2,
        pass_fds=[descriptor],
        env=variables | WORKER_VARIABLES,
        # Ctrl-C reaches only this process, which stops the robot before it ends the worker.
        start_new_session=True,
    )
