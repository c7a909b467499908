"""Runs nodes as child processes, stops them in order, and leaves no process behind."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from clapboard.errors import ClapboardError
from clapboard.station.node_process import (
    SHUTDOWN_NOTICE_SIGNAL,
    NodeProcess,
    StopOrder,
    get_child_variables,
    get_stop_signals,
)

POLL_PERIOD_S = 0.05
STOP_POLL_PERIOD_S = 0.01
# The user is told about a recorder or an export that takes longer than this to stop.
SLOW_STOP_NOTICE_S = 3.0
MAX_PRINTED_LOG_BYTES = 20_000


@dataclass
class _ChildProcess:
    node: NodeProcess
    process: "subprocess.Popen[bytes]"
    is_group_leader: bool

    def kill(self) -> None:
        """Send SIGKILL to the process, and to its process group if it leads one, and reap it."""
        with suppress(ProcessLookupError, PermissionError):
            if self.is_group_leader:
                os.killpg(self.process.pid, signal.SIGKILL)
            else:
                self.process.kill()
        self.process.wait()
        # The group's id may be reused from now on, so it must not be signaled again.
        self.is_group_leader = False


class _Supervisor:
    """The children of one session. `received_signals` is filled by the signal handlers."""

    def __init__(self, notify: Callable[[str], None], received_signals: list[int]) -> None:
        # Excludes non-essential nodes that exited during the session.
        self.children: list[_ChildProcess] = []
        self._notify = notify
        self._received_signals = received_signals

    def notify_user(self, text: str) -> None:
        """Report `text`. Errors are ignored: a closed terminal is a reason to stop, and must not prevent stopping."""
        with suppress(OSError):
            self._notify(text)

    def wait_for_session_end(self, timeout_s: float | None) -> bool:
        """Return True when a node ends the session, or False on a stop signal. Raises on a failure or a timeout."""
        start_s = time.monotonic()
        while not self._received_signals:
            for child in list(self.children):
                exit_status = child.process.poll()
                if exit_status is None or self._received_signals:
                    continue
                decision = child.node.handle_exit(exit_status)
                if decision.ends_session:
                    return True
                child.kill()
                self.children.remove(child)
                self.notify_user(decision.message)
            if timeout_s is not None and time.monotonic() - start_s > timeout_s:
                raise ClapboardError(
                    f"The nodes had not finished after {timeout_s:g} s.", "Check whether this computer is overloaded."
                )
            time.sleep(POLL_PERIOD_S)
        return False

    def stop_children(self, max_stop_order: float = math.inf) -> None:
        """Stop the children whose `stop_order` is at most `max_stop_order`, one group after the other."""
        for child in self.children:
            # The recorder outlives the devices, and must not report their shutdown as a fault.
            if child.node.is_essential:
                child.process.send_signal(SHUTDOWN_NOTICE_SIGNAL)
        for stop_order in sorted({child.node.stop_order for child in self.children}):
            if stop_order > max_stop_order:
                return
            group = [child for child in self.children if child.node.stop_order == stop_order]
            start_s = time.monotonic()
            for child in group:
                child.process.terminate()
            for child in group:
                self._wait_for_exit(child, start_s + child.node.stop_timeout_s)
                child.kill()

    def _wait_for_exit(self, child: _ChildProcess, deadline_s: float) -> None:
        """Wait until `deadline_s`. A second Ctrl-C ends the wait for an export, but never for an essential node."""
        node = child.node
        is_finishing_output = node.stop_order in (StopOrder.RECORDER, StopOrder.EXPORT)
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(min(SLOW_STOP_NOTICE_S, node.stop_timeout_s))
        if child.process.poll() is None and is_finishing_output:
            self.notify_user(f"Waiting for the {node.name} node to finish.")
        can_abort = is_finishing_output and not node.is_essential
        while child.process.poll() is None:
            if (can_abort and self._received_signals.count(signal.SIGINT) > 1) or time.monotonic() > deadline_s:
                self.notify_user(f"The {node.name} node has not finished, and is being killed.")
                return
            time.sleep(STOP_POLL_PERIOD_S)


def supervise_nodes(
    nodes: Sequence[NodeProcess],
    notify: Callable[[str], None],
    environment: Mapping[str, str] = os.environ,
    timeout_s: float | None = None,
    quiet: bool = False,
) -> bool:
    """Run `nodes` until one with `ends_session` succeeds (returns True) or a stop signal arrives (returns False).

    Raises ClapboardError, after stopping all nodes, if an essential node exits, a node fails to produce its
    deliverable, or `timeout_s` passes. The exit of any other node is only reported to `notify`.

    While a node draws on the terminal, the others' output is buffered and passed to `notify` at the end. With `quiet`
    it is always buffered, and passed on only after a failure.
    """
    is_terminal_in_use = any(node.uses_terminal for node in nodes) and all(map(os.isatty, (0, 1, 2)))
    has_failed = True
    with ExitStack() as stack:
        supervisor = _Supervisor(notify, stack.enter_context(_capture_stop_signals()))
        log_file = stack.enter_context(tempfile.TemporaryFile()) if is_terminal_in_use or quiet else None
        try:
            for node in nodes:
                supervisor.children.append(_start_node(node, {**environment, **get_child_variables()}, log_file))
            all_children = list(supervisor.children)
            has_finished = supervisor.wait_for_session_end(timeout_s)
            supervisor.stop_children()
            for child in all_children:
                if shutdown_error := child.node.get_shutdown_error(child.process.returncode):
                    raise shutdown_error
            has_failed = False
            return has_finished
        except ClapboardError as error:
            # An export may take minutes to finish. Report the failure first, so that the operator stops demonstrating.
            supervisor.stop_children(max_stop_order=StopOrder.DEFAULT)
            writers = [child for child in supervisor.children if child.node.stop_order != StopOrder.LIVE_VIEW]
            if any(child.process.poll() is None for child in writers):
                supervisor.notify_user(str(error))
            raise
        finally:
            supervisor.stop_children()
            if log_file and (has_failed or not quiet) and (log_text := _read_log_tail(log_file)):
                supervisor.notify_user(log_text)


@contextmanager
def _capture_stop_signals() -> Iterator[list[int]]:
    """Yield a list to which each stop signal is appended, instead of its usual effect."""
    received_signals: list[int] = []
    previous_handlers = {
        stop_signal: signal.signal(stop_signal, lambda number, _: received_signals.append(number))
        for stop_signal in get_stop_signals()
    }
    try:
        yield received_signals
    finally:
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)


def _start_node(node: NodeProcess, environment: Mapping[str, str], log_file: IO[bytes] | None) -> _ChildProcess:
    """Start `node`. Unless it uses the terminal, its output goes to `log_file`, or without one to standard error."""
    if node.uses_terminal:
        # It receives the terminal's Ctrl-C, which would print a traceback until its own handler is installed.
        process = subprocess.Popen(
            node.command, env=environment, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)
        )
        return _ChildProcess(node, process, is_group_leader=False)
    # In its own session a node does not receive the terminal's Ctrl-C, so the stop order can be enforced.
    output = log_file or sys.stderr
    process = subprocess.Popen(
        node.command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )
    return _ChildProcess(node, process, is_group_leader=True)


def _read_log_tail(log_file: IO[bytes]) -> str:
    log_file.seek(max(0, os.fstat(log_file.fileno()).st_size - MAX_PRINTED_LOG_BYTES))
    return log_file.read().decode(errors="replace").strip()
