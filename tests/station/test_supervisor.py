"""Starting and stopping of nodes, with short Python scripts as the nodes."""

import os
import signal
import sys
from dataclasses import dataclass

import psutil
import pytest

from clapboard.errors import ClapboardError
from clapboard.station.bringup import build_export_nodes, plan_station
from clapboard.station.node_process import NodeProcess
from clapboard.station.supervisor import supervise_nodes
from tests.support.ros import wait_until

SCRIPT_PRELUDE = """\
import os, signal, subprocess, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
def wait_for_sigterm():
    signal.sigwait({signal.SIGTERM})
def wait_for_files(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)
"""


@dataclass(frozen=True)
class ScriptNode(NodeProcess):
    """Runs `module` as Python source after SCRIPT_PRELUDE, with SIGTERM blocked."""

    @property
    def command(self):
        return [sys.executable, "-c", SCRIPT_PRELUDE + self.module]


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def is_process_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_nodes_stop_in_order_and_stuck_process_group_is_killed(tmp_path):
    log_stop = "open({0!r}, 'w'); wait_for_sigterm(); time.sleep({1}); open('order', 'a').write({0!r})"
    hang = "open('p', 'w').write(str(subprocess.Popen(['sleep', '100']).pid)); os.rename('p', 'pid'); time.sleep(100)"
    nodes = [
        ScriptNode(log_stop.format("b", 0), "recorder", is_essential=True, stop_order=1),
        ScriptNode(log_stop.format("a", 0.3), "camera"),
        ScriptNode(hang, "stuck", stop_timeout_s=0.1),
        ScriptNode("wait_for_files('a', 'b', 'pid')", "console", ends_session=True),
    ]
    notifications = []
    assert supervise_nodes(nodes, notifications.append)
    assert (tmp_path / "order").read_text() == "ab"
    assert notifications[0] == "The stuck node has not finished, and is being killed."
    assert wait_until(lambda: not is_process_alive(int((tmp_path / "pid").read_text())))


def test_recorder_failure_is_reported_before_waiting_for_export(tmp_path):
    nodes = [
        ScriptNode("wait_for_files('started'); sys.exit(3)", "recorder", is_essential=True, stop_order=1),
        ScriptNode("open('started', 'w'); wait_for_files('notified')", "follow", stop_order=2, stop_timeout_s=60),
    ]

    def append_notification(text):
        with (tmp_path / "notified").open("a") as file:
            print(text, file=file)

    with pytest.raises(ClapboardError, match="RECORDING HAS STOPPED"):
        supervise_nodes(nodes, append_notification)
    assert (tmp_path / "notified").read_text().startswith("The recorder failed with exit status 3")


def test_starting_console_ignores_ctrl_c():
    script = "signal.raise_signal(signal.SIGINT)"
    console = ScriptNode(script, "console", uses_terminal=True, ends_session=True, is_essential=True)
    assert supervise_nodes([console], print)


def test_recorder_failure_during_shutdown_raises_and_prints_its_output():
    recorder_script = "open('started', 'w'); wait_for_sigterm(); sys.exit('the disk is gone')"
    ctrl_c_script = f"wait_for_files('started'); os.kill({os.getpid()}, {int(signal.SIGINT)}); wait_for_sigterm()"
    nodes = [ScriptNode(recorder_script, "recorder", is_essential=True), ScriptNode(ctrl_c_script, "operator")]
    notifications = []
    with pytest.raises(ClapboardError, match="recorder failed with exit status 1"):
        supervise_nodes(nodes, notifications.append, quiet=True)
    assert notifications[-1] == "the disk is gone"


@pytest.mark.parametrize(("script", "exit_status"), [("wait_for_sigterm(); sys.exit(1)", 1), ("sys.exit(2)", 2)])
def test_export_failure_during_or_after_session_raises(script, exit_status):
    (export_node,) = build_export_nodes(plan_station("sim", "takes", export="dataset"))
    nodes = [
        ScriptNode(f"open('started', 'w'); {script}", "follow", deliverable=export_node.deliverable),
        ScriptNode("wait_for_files('started')", "console", ends_session=True),
    ]
    with pytest.raises(ClapboardError, match="dataset is not up to date") as error_info:
        supervise_nodes(nodes, print)
    assert error_info.value.exit_status == exit_status


@pytest.mark.parametrize(("exit_status", "ends_session"), [(0, True), (1, False), (-signal.SIGKILL, False)])
def test_optional_node_ends_session_only_on_success(exit_status, ends_session):
    assert NodeProcess("sim", "sim", ends_session=True).handle_exit(exit_status).ends_session == ends_session
