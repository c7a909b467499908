"""The terminal of a console: it draws the state, rings the bell, and turns key presses into requests."""

import time
from collections.abc import Callable

from std_msgs.msg import Empty

from clapboard.messages.protocol.topics import ARBITER_NAME, HANDOVER_TOPIC
from clapboard.nodes.clients.arming import ArmingClient
from clapboard.nodes.support.runtime import NodeRuntime
from clapboard.station.console.controller import NOTICE_DURATION_S
from clapboard.station.console.state import ConsoleRequest, ConsoleState, RequestAction
from clapboard.station.console.ui.keyboard import KeyCommand, KeyDecoder
from clapboard.station.console.ui.screen import render_screen
from clapboard.station.console.ui.sounds import BellPlayer
from clapboard.station.console.ui.terminal import Terminal

# Arms are discovered ahead of a key press, because a new service client takes time to become ready.
ARM_DISCOVERY_PERIOD_S = 2.0


class TerminalView:
    """Passes take and task requests to `submit_request`, with the wall-clock time of the key press.

    Arming requests go directly to the arms, so that disarming works without a primary console. If
    `is_station_console`, quitting ends the recording.
    """

    def __init__(
        self,
        runtime: NodeRuntime,
        terminal: Terminal,
        submit_request: Callable[[ConsoleRequest, int], None],
        is_station_console: bool,
    ) -> None:
        self.bell = BellPlayer(terminal.ring_bell)
        self._runtime = runtime
        self._terminal = terminal
        self._submit_request = submit_request
        self._is_station_console = is_station_console
        self._key_decoder = KeyDecoder()
        self._arming_client = ArmingClient(runtime)
        self._handover_publisher = runtime.node.create_publisher(Empty, HANDOVER_TOPIC, 10)
        # A notice of this console alone, shown before the primary's.
        self._notice = ""
        self._notice_time_s = 0.0
        self._last_arm_discovery_s = 0.0
        self._last_frame_key: object = None

    def process_input(self, state: ConsoleState, timeout_s: float) -> None:
        """Wait up to `timeout_s` for key presses and execute them. `state` is what the screen displays."""
        data = self._terminal.read_input(timeout_s)
        now_s, stamp_ns = time.monotonic(), time.time_ns()
        for command in self._key_decoder.decode_input(data, now_s):
            self._execute_command(command, state, stamp_ns)
        self._poll_arms(now_s)
        if self._terminal.is_closed and not self._is_station_console:
            self._runtime.stopping.set()

    def draw_state(self, state: ConsoleState) -> None:
        """Ring the bell if that is due, and redraw if anything has changed or a second has passed."""
        now_s, size = time.monotonic(), self._terminal.size
        self.bell.ring_if_due(now_s)
        if self._notice and now_s - self._notice_time_s < NOTICE_DURATION_S:
            state = state.model_copy(update={"notice": f"{self._notice} {state.notice}"})
        prompt = ""
        if action := self._key_decoder.prompt_action:
            visible_text = self._key_decoder.prompt_text[-size.columns :]
            prompt = f"Type the {action.removesuffix('_id')} (Enter, or Esc): {visible_text}_"
        frame_key = state, prompt, size, int(now_s)
        if frame_key != self._last_frame_key:
            self._last_frame_key = frame_key
            lines = render_screen(state, size.columns, size.lines, prompt, self._terminal.supports_unicode)
            self._terminal.draw_lines(lines)

    def _execute_command(self, command: KeyCommand, state: ConsoleState, stamp_ns: int) -> None:
        """Quit, arm or hand over in this node, and send any other key `command` to the primary console."""
        action, self._notice = command.action, ""
        if action == "quit":
            if self._is_station_console and state.state == "recording":
                self._show_error("A take is open. Stop or discard it first, or press Ctrl-C to leave it unfinished.")
            else:
                self._runtime.stopping.set()
        elif action == "arm" or action == "disarm":
            self._set_arms_armed(action == "arm")
        elif action == "handover":
            if state.driver:
                self._handover_publisher.publish(Empty())
            else:
                self._show_notice("No policy is running, so there is nothing to hand over.")
        elif action == "start_stop":
            # Resolved against the displayed state, so that simultaneous presses at two consoles do not cancel out.
            toggle: RequestAction = "stop" if state.state == "recording" else "start"
            self._submit_request(ConsoleRequest(action=toggle, recipient=state.keeper), stamp_ns)
        else:
            self._submit_request(ConsoleRequest(action=action, text=command.text, recipient=state.keeper), stamp_ns)

    def _set_arms_armed(self, is_armed: bool) -> None:
        """Ask every follower to arm or disarm. In a rollout, only the arbiter is asked to arm."""
        arm_names = self._arming_client.discover_arms()
        if not arm_names:
            self._show_error("No Clapboard follower arm is running, so nothing has changed.")
        elif is_armed and ARBITER_NAME in arm_names:
            # In a rollout, the arbiter arms the followers.
            arm_names = [ARBITER_NAME]
        for arm_name in arm_names:
            self._arming_client.send_request(arm_name, is_armed)

    def _poll_arms(self, now_s: float) -> None:
        """Discover new arms, and show the responses to arming requests."""
        if now_s - self._last_arm_discovery_s > ARM_DISCOVERY_PERIOD_S:
            self._last_arm_discovery_s = now_s
            self._arming_client.discover_arms()
        if self._arming_client.pending_arms:
            self._runtime.executor.spin_once(timeout_sec=0)
            for result in self._arming_client.poll_results():
                show_result = self._show_notice if result.success else self._show_error
                show_result(f"{self._notice} {result.arm_name}: {result.message}".strip())

    def _show_notice(self, text: str) -> None:
        self._notice, self._notice_time_s = text, time.monotonic()

    def _show_error(self, text: str) -> None:
        self._show_notice(text)
        self.bell.play_cue("trouble")
