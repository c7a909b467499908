"""What the drivers of all followers share: arming requests from other threads, and the health of a motion guard."""

from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import NamedTuple

from clapboard.devices.health import HealthLevel
from clapboard.devices.motion_guard import MotionGuard
from clapboard.errors import ClapboardError

ARMING_TIMEOUT_S = 3.0


class _ArmingRequest(NamedTuple):
    """A request to the driver's thread, which completes `future` when it has handled it."""

    armed: bool
    future: futures.Future[None]


class ArmingQueue:
    """Passes requests to arm or disarm from any thread to a driver's thread."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[_ArmingRequest] = SimpleQueue()

    def submit_request(self, armed: bool, timeout_message: str) -> None:
        """Wait for the request's result. Raises ClapboardError if it fails, or takes over ARMING_TIMEOUT_S."""
        request = _ArmingRequest(armed, futures.Future())
        self._requests.put(request)
        try:
            request.future.result(ARMING_TIMEOUT_S)
        except futures.TimeoutError:
            # The caller is told that arming failed, so a request that is already running has to be undone.
            if armed and not request.future.cancel():
                self._requests.put(_ArmingRequest(False, futures.Future()))
            raise ClapboardError(timeout_message) from None

    def handle_requests(self, set_armed: Callable[[bool], None]) -> None:
        """Complete all queued requests by calling `set_armed`, which raises ClapboardError to refuse one."""
        while not self._requests.empty():
            request = self._requests.get()
            if not request.future.set_running_or_notify_cancel():
                continue
            try:
                set_armed(request.armed)
            except ClapboardError as error:
                request.future.set_exception(error)
            else:
                request.future.set_result(None)

    def reject_requests(self, reason: str) -> None:
        """Complete all queued requests while there is no connection: those to arm fail with `reason`."""

        def set_armed(armed: bool) -> None:
            if armed:
                raise ClapboardError(reason)

        self.handle_requests(set_armed)


def get_guard_status(guard: MotionGuard | None) -> tuple[HealthLevel, str]:
    """Return the level and message for the mode of a follower's `guard`. A leader has none."""
    if guard is None:
        return HealthLevel.OK, "Leading."
    if guard.mode == "holding":
        return HealthLevel.ERROR, f"Holding still: {guard.hold_reason}. Run `clapboard arm` to resume."
    if guard.mode == "disarmed":
        return HealthLevel.WARN, "Disarmed. Run `clapboard arm` to make it follow."
    return HealthLevel.OK, f"{guard.mode.capitalize()}."
