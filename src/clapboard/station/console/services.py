"""Responds to the station's take services, each once its effect has been read back from the recording."""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from clapboard.messages.protocol.marks import Mark
from clapboard.station.console.controller import ConsoleController
from clapboard.station.console.events import format_take_event
from clapboard.station.console.state import ConsoleRequest, ConsoleState, encode_state

TakeAction = Literal["start", "stop", "fail", "discard"]
# Sends a response: `success`, then `message`.
Responder = Callable[[bool, str], None]

# The prefix and a take action, or `status`, form the relative name of a std_srvs/Trigger service.
TAKE_SERVICE_PREFIX = "clapboard/take/"
RESPONSE_TIMEOUT_S = 6.0


class _PendingRequest(NamedTuple):
    mark: Mark
    take_number: int
    send_response: Responder
    # Monotonic.
    deadline_s: float


class TakeServices:
    """Passes service requests to `controller`. `clock` returns monotonic seconds."""

    def __init__(self, controller: ConsoleController, clock: Callable[[], float] = time.monotonic) -> None:
        self._controller, self._clock = controller, clock
        self._pending_requests: list[_PendingRequest] = []

    def submit_request(self, action: TakeAction, send_response: Responder) -> None:
        """Send the mark for `action`. A refusal gets its response now, and any other request in `send_responses`."""
        controller = self._controller
        if mark := controller.handle_request(ConsoleRequest(action=action), time.time_ns()):
            deadline_s = self._clock() + RESPONSE_TIMEOUT_S
            self._pending_requests.append(_PendingRequest(mark, len(controller.takes) - 1, send_response, deadline_s))
        else:
            send_response(False, controller.notice)

    def send_responses(self, is_closing: bool = False) -> None:
        """Respond to each request whose mark is stored and whose take is evaluated, or that cannot wait longer."""
        for request in list(self._pending_requests):
            is_stored, takes = self._controller.is_mark_stored(request.mark), self._controller.takes
            # A lost start mark removes its take.
            take = takes[request.take_number] if request.take_number < len(takes) else None
            is_overdue = is_closing or self._clock() > request.deadline_s
            if is_stored and take and (take.verdict != "checking" or is_overdue):
                request.send_response(True, format_take_event(take))
            elif is_overdue:
                message = f"The {request.mark.event} mark was not found in the recording. Check the recorder."
                request.send_response(False, message)
            else:
                continue
            self._pending_requests.remove(request)


def build_status_response(state: ConsoleState) -> tuple[bool, str]:
    """Return whether a take is open or may start, and `state` as JSON."""
    return state.state in ("ready", "recording"), encode_state(state)
