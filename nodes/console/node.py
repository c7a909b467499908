"""The console node. A station starts one, and `clapboard console` attaches any number of others."""

import gc
import os
import shlex
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from std_msgs.msg import String

from clapboard.common.terminal_output import escape_control_characters, print_message
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.recorder_status import RecorderStatus
from clapboard.messages.protocol.topics import MARKS_TOPIC
from clapboard.nodes.clients.marks import format_no_recorder_error
from clapboard.nodes.console.primary import PrimaryConsole
from clapboard.nodes.console.terminal_view import TerminalView
from clapboard.nodes.support.protocol_subscriptions import RecorderStatusSubscription, StringSubscription
from clapboard.nodes.support.runtime import NodeRuntime, open_node, run_node, stop_on_signals
from clapboard.recording.embedded_rig import resolve_rig
from clapboard.recording.reader import open_recording
from clapboard.station.console.election import (
    FAILOVER_TIMEOUT_S,
    STATION_CONSOLE_ID,
    PrimaryElection,
    generate_attached_console_id,
    parse_console_id,
)
from clapboard.station.console.events import (
    UNRESPONSIVE_PRIMARY_ALERT,
    build_unresponsive_state,
    format_session_summary,
    format_state_changes,
    select_new_cues,
)
from clapboard.station.console.state import (
    CONSOLE_REQUEST_TOPIC,
    CONSOLE_STATE_TOPIC,
    ConsoleRequest,
    ConsoleState,
    encode_request,
    parse_state,
)
from clapboard.station.console.ui.sounds import TonePlayer
from clapboard.station.console.ui.terminal import has_foreground_terminal, open_terminal
from clapboard.station.views.references import get_views_path

UPDATE_PERIOD_S = 0.05
# Subscriptions are polled, so the executor only serves `ros2 param`.
SPIN_PERIOD_S = 1.0
QUEUE_DEPTH = 10


class ConsoleNode:
    """The station's own console if `recording_directory` is given, and otherwise an attached console."""

    def __init__(self, runtime: NodeRuntime, recording_directory: Path | None) -> None:
        self.state = ConsoleState()
        self._runtime, node = runtime, runtime.node
        self._is_station_console = recording_directory is not None
        console_id = STATION_CONSOLE_ID if recording_directory else generate_attached_console_id()
        self._election = PrimaryElection(console_id, time.monotonic())
        self._status_subscription = RecorderStatusSubscription(node, depth=QUEUE_DEPTH)
        self._recorder_status: RecorderStatus | None = None
        self._view: TerminalView | None = None
        self._tone_player = TonePlayer()
        # Exists exactly while this console is the primary.
        self._primary: PrimaryConsole | None = None
        if recording_directory:
            views_path = get_views_path(runtime.rig_file, node.get_namespace())
            self._primary = PrimaryConsole(node, console_id, runtime.rig_file.rig, recording_directory, views_path)
        else:
            self._state_subscription = StringSubscription(node, CONSOLE_STATE_TOPIC, depth=QUEUE_DEPTH)
            self._request_publisher = node.create_publisher(String, CONSOLE_REQUEST_TOPIC, QUEUE_DEPTH)

    def wait_for_station(self, timeout_s: float) -> None:
        """Wait for the first state of a primary, which may be this console. Raises if there is no station."""
        deadline_s, node = time.monotonic() + timeout_s, self._runtime.node
        while not self._runtime.stopping.wait(UPDATE_PERIOD_S):
            self._update_state()
            if self.state.keeper:
                return
            overdue_s = time.monotonic() - deadline_s
            if overdue_s > 0 and not self._recorder_status:
                marks_topic = f"{node.get_namespace().rstrip('/')}/{MARKS_TOPIC}"
                graph_topics = [name for name, _ in node.get_topic_names_and_types()]
                raise ClapboardError(format_no_recorder_error(marks_topic, graph_topics))
            # With a recorder, there must be time for a takeover even if `timeout_s` is short.
            if overdue_s > 2 * FAILOVER_TIMEOUT_S and self._recorder_status:
                raise ClapboardError(
                    f"The station has no console of its own, and {self._recorder_status.directory} cannot be read "
                    "from this computer.",
                    "Run `clapboard console` on the recorder's computer.",
                )

    def run(self) -> None:
        """Display the state, or log its changes if there is no terminal, until the node is stopped."""
        with ExitStack() as stack:
            stack.enter_context(closing(self._tone_player))
            if has_foreground_terminal():
                terminal = stack.enter_context(open_terminal())
                self._view = TerminalView(self._runtime, terminal, self._submit_request, self._is_station_console)
            else:
                self._log_message(_format_no_terminal_message(self._runtime.node.get_namespace()))
            # A full garbage collection would otherwise traverse every imported module.
            gc.freeze()
            last_spin_s = 0.0
            while not self._runtime.stopping.is_set():
                self._update_state()
                if self._view:
                    self._view.draw_state(self.state)
                    self._view.process_input(self.state, UPDATE_PERIOD_S)
                else:
                    time.sleep(UPDATE_PERIOD_S)
                if time.monotonic() - last_spin_s > SPIN_PERIOD_S:
                    last_spin_s = time.monotonic()
                    self._runtime.executor.spin_once(timeout_sec=0)
        self._close_primary()
        if self._is_station_console:
            # The terminal may have been closed.
            with suppress(OSError):
                print_message(format_session_summary(self.state))

    def _update_state(self) -> None:
        """Poll the subscriptions, update `state`, and log and play what is new in it."""
        new_statuses = [status for _, status in self._status_subscription.take_statuses()]
        if new_statuses:
            self._recorder_status = new_statuses[-1]
        previous_state, log_messages = self.state, []
        if not self._is_station_console:
            self._receive_states()
            self._update_role(is_recorder_alive=bool(new_statuses))
        if self._primary:
            if self._primary.update_state(new_statuses):
                self.state, log_messages = self._primary.state, self._primary.take_log_messages()
        elif self.state is not previous_state:
            log_messages = format_state_changes(previous_state, self.state)
        if not self._view:
            for message in log_messages:
                self._log_message(message)
        if self.state is not previous_state:
            self._play_new_cues(previous_state)

    def _receive_states(self) -> None:
        """Adopt the states that the primary has published, and step down if it outranks this console."""
        for _, text in self._state_subscription.take_strings():
            with suppress(ClapboardError):
                state = parse_state(text)
                if self._election.on_heartbeat(parse_console_id(state.keeper), time.monotonic()):
                    self._close_primary()
                    self.state = state

    def _update_role(self, is_recorder_alive: bool) -> None:
        """Take over from an absent primary, or step down once a new recording has replaced this primary's."""
        now_s, status = time.monotonic(), self._recorder_status
        if self._primary:
            has_stopped = self._primary.state.state == "stopped"
            if has_stopped and status and Path(status.directory) != self._primary.recording_directory:
                self._election.step_down(now_s)
                self._close_primary()
        elif status and is_recorder_alive and self._election.is_takeover_due(now_s):
            with suppress(ClapboardError, OSError):
                directory = Path(status.directory)
                rig = resolve_rig(open_recording(directory)).rig
                self._primary = PrimaryConsole(self._runtime.node, self._election.console_id, rig, directory)
            self._election.on_takeover(self._primary is not None, now_s)
        elif self._election.is_primary_unresponsive(now_s):
            self._report_unresponsive_primary()

    def _report_unresponsive_primary(self) -> None:
        if self.state.keeper and self.state.alerts != [UNRESPONSIVE_PRIMARY_ALERT]:
            self.state = build_unresponsive_state(self.state)
            # A rig with `sounds: false` never has cues.
            if self._view and self.state.cues:
                self._view.bell.play_cue("trouble")

    def _close_primary(self) -> None:
        if self._primary:
            self._primary.close()
            self._primary = None

    def _submit_request(self, request: ConsoleRequest, stamp_ns: int) -> None:
        if self._primary:
            self._primary.controller.handle_request(request, stamp_ns)
        else:
            self._request_publisher.publish(String(data=encode_request(request)))

    def _play_new_cues(self, previous_state: ConsoleState) -> None:
        """Ring the bell for each new cue. Only the primary, which is on the recording computer, also plays tones."""
        is_new_primary = (self.state.keeper, self.state.folder) != (previous_state.keeper, previous_state.folder)
        if is_new_primary and not self._is_station_console:
            # The first state of a primary lists cues that have already been played.
            return
        for cue in select_new_cues(previous_state, self.state):
            if self._view:
                self._view.bell.play_cue(cue)
            if self._primary:
                self._tone_player.play_cue(cue)

    def _log_message(self, text: str) -> None:
        self._runtime.log.info(escape_control_characters(text))


def _format_no_terminal_message(namespace: str) -> str:
    option = f" --namespace {shlex.quote(namespace)}" if namespace != "/" else ""
    return (
        "There is no terminal, so keys are disabled. Use a pedal, or from another terminal "
        f"`clapboard console{option}` or `clapboard mark start{option}`."
    )


def attach_console(namespace: str, timeout_s: float) -> None:
    """Run an attached console for the station in `namespace`, waiting up to `timeout_s` for the station."""
    with open_node(f"clapboard_console_{os.getpid()}", namespace) as node:
        runtime = NodeRuntime(node)
        stop_on_signals(runtime.stopping)
        try:
            console = ConsoleNode(runtime, None)
            console.wait_for_station(timeout_s)
            console.run()
        finally:
            runtime.executor.shutdown(timeout_sec=1)


def _run_console(runtime: NodeRuntime) -> None:
    directory = runtime.get_parameter("folder", "")
    ConsoleNode(runtime, Path(directory).absolute() if directory else None).run()


def main() -> None:
    """Run the node. With the ROS parameter `folder` it is the station's own console."""
    run_node("console", _run_console)
