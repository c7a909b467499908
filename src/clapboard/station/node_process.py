"""Describes a node process: its command line, and what its exit means. Every node imports this, so it stays light."""

import json
import os
import re
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

from clapboard.common.text import format_exit_status
from clapboard.errors import ClapboardError, NothingToExportError

# The process id of whatever started a node. The node exits when that process does, even if it is killed.
PARENT_PID_VARIABLE = "CLAPBOARD_PARENT_PID"
# Tells a node that others are about to be stopped. SIGURG is ignored by default, so it is harmless during start-up.
SHUTDOWN_NOTICE_SIGNAL = signal.SIGURG
NAMESPACE_PATTERN = re.compile(r"(/[A-Za-z_][A-Za-z0-9_]*)*")

ParameterValue = str | bool | int | float


class StopOrder(IntEnum):
    """Nodes are stopped in ascending order. Each group is stopped after the previous one has exited."""

    # First, so that the robot receives its stop command while the drivers still run.
    ARBITER = -1
    DEFAULT = 0
    # After every publisher, so that their last messages are recorded.
    RECORDER = 1
    # Its last export reads the closed recording.
    EXPORT = 2
    # Last, so that the page can show how the recording ended.
    LIVE_VIEW = 3


class ExitDecision(NamedTuple):
    """What a supervisor does after a node has exited without being told to."""

    # True to stop all nodes normally, False to continue without this one.
    ends_session: bool
    message: str


def normalize_namespace(namespace: str) -> str:
    """Return `namespace` with one leading slash and none trailing, or `/` if it is empty. Raises if it is invalid."""
    absolute_name = f"/{namespace.strip('/')}".rstrip("/")
    if not NAMESPACE_PATTERN.fullmatch(absolute_name):
        raise ClapboardError(
            f"'{namespace}' is not a ROS namespace.", "Use letters, digits and underscores, and begin with a letter."
        )
    return absolute_name or "/"


def get_stop_signals() -> list[signal.Signals]:
    """Return the signals that end a recording normally. SIGHUP is omitted if it is ignored, as under nohup."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def get_child_variables() -> dict[str, str]:
    """Return the environment variables to add for a node that this process starts."""
    # Without PYTHONSAFEPATH, `python -m` would import modules from the working directory.
    return {PARENT_PID_VARIABLE: str(os.getpid()), "PYTHONSAFEPATH": "1"}


@dataclass(frozen=True)
class NodeProcess:
    """Runs `python -m clapboard.nodes.<module>` as the ROS node `clapboard_<name>`."""

    module: str
    name: str
    parameters: Mapping[str, ParameterValue] = field(default_factory=dict)
    namespace: str = ""
    # If it exits, the session fails.
    is_essential: bool = False
    # If it exits with status 0, the session ends normally. This takes precedence over `is_essential`.
    ends_session: bool = False
    # Names an output that the user expects of it. If the node fails, the others continue, but the session fails.
    deliverable: str = ""
    # It reads keys from the terminal and draws on it, if there is one.
    uses_terminal: bool = False
    stop_order: int = StopOrder.DEFAULT
    # The time between SIGTERM and SIGKILL.
    stop_timeout_s: float = 10.0
    # The topic to use instead, by the topic that the node would use.
    remappings: Mapping[str, str] = field(default_factory=dict)

    @property
    def command(self) -> list[str]:
        """The command line that starts the node."""
        node_name = "clapboard_" + re.sub(r"[^A-Za-z0-9_]", "_", self.name)
        arguments = [sys.executable, "-m", f"clapboard.nodes.{self.module}", "--ros-args"]
        arguments += ["-r", f"__node:={node_name}", "-r", f"__ns:={normalize_namespace(self.namespace)}"]
        for topic, new_topic in self.remappings.items():
            arguments += ["-r", f"{topic}:={new_topic}"]
        for name, value in self.parameters.items():
            arguments += ["-p", f"{name}:={_format_parameter(value)}"]
        return arguments

    def with_changes(self, **changes: Any) -> "NodeProcess":
        """Return a copy with the given fields replaced."""
        return replace(self, **changes)

    def handle_exit(self, exit_status: int) -> ExitDecision:
        """Decide what follows if the node exits during the session. Raises ClapboardError if the session fails."""
        if self.ends_session and exit_status == 0:
            return ExitDecision(True, f"the {self.name} has finished")
        outcome = format_exit_status(exit_status)
        if self.is_essential:
            raise ClapboardError(f"The {self.name} {outcome}, so RECORDING HAS STOPPED.")
        return ExitDecision(False, f"The {self.name} node {outcome}. Recording continues without it.")

    def get_shutdown_error(self, exit_status: int) -> ClapboardError | None:
        """Return the error to report once the session has been stopped, if the node's `exit_status` is a failure."""
        if self.deliverable and exit_status:
            error_type = NothingToExportError if exit_status == NothingToExportError.exit_status else ClapboardError
            cause = f"The recording is intact, but {self.deliverable} is not up to date."
            return error_type(cause, "Use `clapboard export`.")
        # A node that is stopped during start-up has not installed its signal handlers yet.
        if self.is_essential and exit_status not in (0, -signal.SIGTERM, -signal.SIGINT):
            return ClapboardError(f"The {self.name} {format_exit_status(exit_status)}.")
        return None


def _format_parameter(value: ParameterValue) -> str:
    """Return `value` as ASCII YAML, which is how ROS parses it. Strings are quoted, so that `no` stays a string."""
    if not isinstance(value, str):
        return json.dumps(value)
    text = value.encode(errors="replace").decode()
    return '"' + re.sub(r'[^ -~]|["\\]', lambda match: f"\\U{ord(match.group()):08x}", text) + '"'
