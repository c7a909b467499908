"""Real ROS 2 for tests: a private loopback domain, processes that are always cleaned up, and a node in the test itself.

Use the `ros` fixture, and mark the test `ros`.
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import psutil
import pytest

from clapboard.station.dds import build_loopback_environment, reserve_private_domain
from clapboard.station.node_process import PARENT_PID_VARIABLE, NodeProcess

TIMEOUT_S = 90


def wait_until(condition, description="the condition", timeout_s=TIMEOUT_S, pause=lambda: time.sleep(0.02)):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        pause()
    return value


def kill_process(pid):
    """SIGKILL, and remove the 128 MiB segment that Fast DDS then leaves in shared memory."""
    with suppress(OSError):
        # A process holds the lock file of its own segment open, and of no other.
        links = []
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                links.append(str(descriptor.readlink()))
        os.kill(pid, signal.SIGKILL)
        for link in links:
            if re.fullmatch(r"/dev/shm/fast(dds|rtps)_[0-9a-f]+_el", link):
                Path(link).unlink(missing_ok=True)
                Path(link.removesuffix("_el")).unlink(missing_ok=True)


class Process(subprocess.Popen):
    """A process whose standard output and error go to a file, unless `options` redirect them."""

    def __init__(self, command, log, **options):
        self.log = log
        with log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            super().__init__(
                [str(argument) for argument in command], **{**streams, "start_new_session": True, **options}
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for_output(self, text):
        wait_until(lambda: text in self.output or self.poll() is not None, repr(text))
        assert text in self.output, self.output

    def finish(self, status=0):
        """Wait for its end, check how it ended, and return its output."""
        assert self.wait(TIMEOUT_S) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def stop(self, signal_number=signal.SIGINT, status=0):
        self.send_signal(signal_number)
        return self.finish(status)

    def list_process_tree(self):
        """Return this process and its descendants, as psutil processes."""
        with suppress(psutil.Error):
            if self.poll() is None:
                return [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
        return []

    def terminate_tree(self):
        """Send SIGTERM, and kill the process and its descendants if they do not exit."""
        processes = self.list_process_tree()
        self.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.wait(15)
        for process in processes:
            if process.is_running():
                kill_process(process.pid)
        self.wait()


class Ros:
    """Starts processes and an in-process node in the private `domain`. `stack` cleans them up."""

    def __init__(self, domain, directory, stack):
        self.domain = domain
        self.processes = []
        self._directory, self._stack = directory, stack
        self._runtime = None

    def start(self, *command, **options):
        process = Process(command, self._directory / f"process_{len(self.processes)}.log", **options)
        self.processes.append(process)
        self._stack.callback(process.terminate_tree)
        return process

    def start_node(self, module, namespace="", **parameters):
        """`python -m clapboard.nodes.<module>` with ROS parameters. It ends with the test, even a killed one."""
        values = {name: str(value) if isinstance(value, Path) else value for name, value in parameters.items()}
        node = NodeProcess(module, values.get("device", module), values, namespace)
        return self.start(*node.command, env={**os.environ, PARENT_PID_VARIABLE: str(os.getpid())})

    def start_clapboard(self, *arguments, **options):
        return self.start(sys.executable, "-m", "clapboard", *arguments, **options)

    @property
    def node(self):
        """An rclpy node in this process, whose callbacks run during `spin_until`."""
        if self._runtime is None:
            from clapboard.nodes.support.runtime import NodeRuntime, open_node

            self._runtime = NodeRuntime(self._stack.enter_context(open_node("test")))
            self._stack.callback(self._runtime.executor.shutdown, timeout_sec=1)
        return self._runtime.node

    def spin_until(self, condition, description="the condition", timeout_s=TIMEOUT_S):
        assert self.node
        return wait_until(condition, description, timeout_s, lambda: self._runtime.executor.spin_once(timeout_sec=0.02))

    def collect_messages(self, message_class, topic, qos=1000):
        """Return a list that grows with the topic's messages during `spin_until`."""
        messages = []
        self.node.create_subscription(message_class, topic, lambda message: messages.append(message), qos)
        return messages

    def create_publisher(self, message_class, topic, qos=1000, subscriber_count=1):
        """Return a publisher that has been matched with `subscriber_count` subscribers."""
        publisher = self.node.create_publisher(message_class, topic, qos)
        self.spin_until(lambda: publisher.get_subscription_count() >= subscriber_count, f"a subscriber of {topic}")
        return publisher


@contextmanager
def open_private_ros(directory):
    """For fixtures of wider scope, and benchmarks. Inside, os.environ puts every process in the private domain."""
    with ExitStack() as stack:
        domain = stack.enter_context(reserve_private_domain())
        environment = {**build_loopback_environment(os.environ, domain), "ROS_LOG_DIR": str(directory / "log")}
        stack.enter_context(mock.patch.dict(os.environ, environment, clear=True))
        yield Ros(domain, directory, stack)


@pytest.fixture
def ros(tmp_path_factory):
    if find_spec("rclpy") is None:
        pytest.skip("rclpy is not installed")
    with open_private_ros(tmp_path_factory.mktemp("ros")) as running:
        yield running
        for process in running.processes:
            # pytest shows this only for a test that failed.
            print(f"--- {' '.join(process.args)}\n{process.output}")
