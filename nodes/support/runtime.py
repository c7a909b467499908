"""The life cycle of a node: starting ROS, reading parameters, stopping on signals, and reporting errors."""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from clapboard.errors import ClapboardError, format_choices
from clapboard.nodes.support.middleware.capabilities import BEFORE_KILTED, detect_distribution
from clapboard.station.dds import get_profile_variables
from clapboard.station.node_process import PARENT_PID_VARIABLE, get_stop_signals, normalize_namespace

if TYPE_CHECKING:
    from clapboard.rig.loader import RigFile

T = TypeVar("T")

RECORDER_NODE_NAME = "clapboard_recorder"
# A node whose parent has exited is killed if it has not stopped after this long.
ORPHAN_TIMEOUT_S = 30.0
PARENT_POLL_PERIOD_S = 0.2
MAX_SLEEP_S = 0.1


class NodeRuntime:
    """A node, its parameters, and whether it has been asked to stop."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.log = node.get_logger()
        # Set by SIGINT, SIGTERM, SIGHUP or the parent's end. ROS stays up, so a node can still drain and publish.
        self.stopping = threading.Event()
        self.executor = SingleThreadedExecutor(context=node.context)
        self.executor.add_node(node)

    def get_parameter(self, name: str, default: T) -> T:
        """Return the ROS parameter `name` in the type of `default`: `-p task:=42` is text, `-p seconds:=3` a float."""
        if not self.node.has_parameter(name):
            self.node.declare_parameter(name, default, ParameterDescriptor(dynamic_typing=True))
        value, kind = self.node.get_parameter(name).value, type(default)
        if not isinstance(value, kind) and kind is not str and (kind, type(value)) != (float, int):
            raise ClapboardError(f"The parameter '{name}' is {value!r}. Give a value like {default!r}.")
        convert: Callable[[Any], T] = kind
        return convert(value)

    def require_parameter(self, name: str) -> str:
        """Return the text parameter `name`, or raise ClapboardError if it is missing or empty."""
        if value := self.get_parameter(name, ""):
            return value
        raise ClapboardError(f"The parameter '{name}' is missing. Add: --ros-args -p {name}:=...")

    @cached_property
    def rig_file(self) -> "RigFile":
        """The rig that the `rig` parameter names."""
        from clapboard.rig.loader import load_rig

        return load_rig(self.require_parameter("rig"))

    def get_device(self, kind: type[T]) -> T:
        """Return the rig's device that the `device` parameter names, which must be an instance of `kind`."""
        name = self.require_parameter("device")
        candidates = {key: device for key, device in self.rig_file.rig.devices.items() if isinstance(device, kind)}
        if name not in candidates:
            raise ClapboardError(
                f"The rig has no device '{name}' for this node. {format_choices(name, candidates, 'devices')}"
            )
        return candidates[name]

    def iter_ticks(self, period_s: float, spin_period_s: float = MAX_SLEEP_S) -> Iterator[None]:
        """Yield every `period_s` until `stopping` is set. This costs much less CPU than a ROS timer.

        Missed ticks are skipped. Between ticks, one pending service or callback runs every `spin_period_s`.
        """
        # A full garbage collection would scan every imported module, and delay a tick by tens of milliseconds.
        gc.freeze()
        next_tick_s = next_spin_s = time.monotonic()
        while not self.stopping.is_set():
            yield
            now_s = time.monotonic()
            if now_s >= next_spin_s:
                next_spin_s = now_s + spin_period_s
                self.executor.spin_once(timeout_sec=0)
            next_tick_s = max(next_tick_s + period_s, now_s)
            while (remaining_s := next_tick_s - time.monotonic()) > 0 and not self.stopping.is_set():
                time.sleep(min(remaining_s, MAX_SLEEP_S))


@contextmanager
def open_node(name: str, namespace: str = "", arguments: Sequence[str] = ()) -> Iterator[Node]:
    """Yield a node in a new ROS context. No signal handler is installed, so Ctrl-C raises KeyboardInterrupt."""
    os.environ.update(get_profile_variables(os.environ, detect_distribution() in BEFORE_KILTED))
    context = rclpy.Context()
    try:
        rclpy.init(args=list(arguments), context=context, signal_handler_options=SignalHandlerOptions.NO)
        node = Node(name, namespace=normalize_namespace(namespace), context=context)
    except RuntimeError as error:
        raise ClapboardError(f"ROS did not start: {error}. Check ROS_DOMAIN_ID and the arguments.") from None
    try:
        yield node
    finally:
        node.destroy_node()
        context.try_shutdown()


def stop_on_signals(stopping: threading.Event) -> None:
    """Install handlers that set `stopping` on SIGINT, SIGTERM and SIGHUP."""
    for signal_number in get_stop_signals():
        # Event.set takes a lock that the interrupted thread may hold.
        signal.signal(signal_number, lambda *_: threading.Thread(target=stopping.set, daemon=True).start())


def run_node(name: str, body: Callable[[NodeRuntime], None]) -> None:
    """Start the node `clapboard_<name>` and call `body`. A ClapboardError or OSError prints a message and exits."""
    stopping = threading.Event()
    stop_on_signals(stopping)
    if parent := os.environ.pop(PARENT_PID_VARIABLE, None):
        threading.Thread(target=_exit_with_parent, args=(int(parent), stopping), daemon=True).start()
    try:
        with open_node(f"clapboard_{name}", arguments=sys.argv) as node:
            runtime = NodeRuntime(node)
            runtime.stopping = stopping
            try:
                body(runtime)
            finally:
                runtime.executor.shutdown(timeout_sec=1)
    except (ClapboardError, OSError) as error:
        from clapboard.common.terminal_output import print_message

        with suppress(OSError):
            print_message(f"Error in the {name} node: {error}", style="red")
        sys.exit(error.exit_status if isinstance(error, ClapboardError) else ClapboardError.exit_status)


def _exit_with_parent(parent_pid: int, stopping: threading.Event) -> None:
    """Set `stopping` when the process `parent_pid` exits, and kill this one ORPHAN_TIMEOUT_S later."""
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_PERIOD_S)
    stopping.set()
    time.sleep(ORPHAN_TIMEOUT_S)
    is_group_leader = os.getpgrp() == os.getpid()
    (os.killpg if is_group_leader else os.kill)(os.getpid(), signal.SIGKILL)
