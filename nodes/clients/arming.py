"""The client of a station's arming services, used by `clapboard arm`, the console and the rollout arbiter."""

import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from std_srvs.srv import SetBool

from clapboard.errors import ClapboardError, format_choices
from clapboard.messages.protocol.topics import ARBITER_NAME, ARM_SERVICE_PREFIX
from clapboard.nodes.support.runtime import NodeRuntime, open_node

# When no arms are named, the search ends this long after the last arm was discovered.
DISCOVERY_WINDOW_S = 1.5
# DDS can lose the first response to a client that it has only just discovered, so a request is repeated.
RESPONSE_TIMEOUT_S = 4.0
MAX_ATTEMPT_COUNT = 3
SPIN_TIMEOUT_S = 0.02


class ArmingResult(NamedTuple):
    """The outcome of one request. `message` is the arm's confirmation, or the reason for the failure."""

    arm_name: str
    success: bool
    message: str


class _PendingRequest(NamedTuple):
    future: Any
    armed: bool
    sent_s: float
    # Including the attempt that is in progress.
    remaining_attempt_count: int


class ArmingClient:
    """Arms and disarms the followers in the node's namespace. No method blocks; the caller spins the executor."""

    def __init__(self, runtime: NodeRuntime) -> None:
        self._node = runtime.node
        self._service_prefix = f"{self._node.get_namespace().rstrip('/')}/{ARM_SERVICE_PREFIX}"
        self._clients: dict[str, Any] = {}
        self._pending_requests: dict[str, _PendingRequest] = {}

    @property
    def pending_arms(self) -> list[str]:
        """The names of the arms whose last request has no result yet."""
        return list(self._pending_requests)

    def discover_arms(self) -> list[str]:
        """Return the sorted names of the arms whose service is ready for `send_request`."""
        for service_name, _ in self._node.get_service_names_and_types():
            arm_name = service_name.removeprefix(self._service_prefix)
            if service_name.startswith(self._service_prefix) and arm_name not in self._clients:
                self._clients[arm_name] = self._node.create_client(SetBool, service_name)
        return sorted(arm_name for arm_name, client in self._clients.items() if client.service_is_ready())

    def send_request(self, arm_name: str, armed: bool, attempt_count: int = MAX_ATTEMPT_COUNT) -> None:
        """Request that a discovered arm be armed or disarmed. `poll_results` returns the outcome."""
        future = self._clients[arm_name].call_async(SetBool.Request(data=armed))
        self._pending_requests[arm_name] = _PendingRequest(future, armed, time.monotonic(), attempt_count)

    def poll_results(self) -> list[ArmingResult]:
        """Return the results since the last call. A request that times out is repeated, and finally fails."""
        results = []
        for arm_name, request in list(self._pending_requests.items()):
            has_timed_out = time.monotonic() - request.sent_s > RESPONSE_TIMEOUT_S
            if request.future.done():
                response = request.future.result()
                results.append(ArmingResult(arm_name, response.success, response.message))
            elif has_timed_out and request.remaining_attempt_count > 1:
                self.send_request(arm_name, request.armed, request.remaining_attempt_count - 1)
            elif has_timed_out:
                message = "It does not respond, so it may be armed. If in doubt, switch off its power."
                results.append(ArmingResult(arm_name, False, message))
        for result in results:
            del self._pending_requests[result.arm_name]
        return results


def set_arms_armed(armed: bool, arm_names: Collection[str], namespace: str, timeout_s: float) -> Iterator[ArmingResult]:
    """Arm or disarm `arm_names`, or all arms in `namespace` if it is empty, and yield each arm's result.

    After the results, raises ClapboardError if no arm, or one of `arm_names`, was not discovered within `timeout_s`.
    """
    with open_node("clapboard_arm_switch", namespace) as node:
        runtime = NodeRuntime(node)
        client = ArmingClient(runtime)
        results = _request_discovered_arms(runtime, client, armed, arm_names, timeout_s)
        # In a rollout, the arbiter arms the followers. Their own failures are expected, as they have no commands yet.
        is_armed_by_arbiter = armed and any(result.arm_name == ARBITER_NAME and result.success for result in results)
        yield from (result for result in results if result.success or not is_armed_by_arbiter)
        running_arms = client.discover_arms()
        runtime.executor.shutdown(timeout_sec=1)
        if not results and not running_arms:
            raise ClapboardError(
                f"No follower arm is running in the namespace {node.get_namespace()}. Start `clapboard record` "
                "first, with the same namespace and ROS_DOMAIN_ID."
            )
        if missing := sorted(set(arm_names) - {result.arm_name for result in results}):
            raise ClapboardError(
                f"No arm '{missing[0]}' is running. {format_choices(missing[0], running_arms, 'arms')}"
            )


def _request_discovered_arms(
    runtime: NodeRuntime, client: ArmingClient, armed: bool, arm_names: Collection[str], timeout_s: float
) -> list[ArmingResult]:
    """Send each selected arm a request as soon as it is discovered, and return one result for each request."""
    requested_arms: set[str] = set()
    results: list[ArmingResult] = []
    deadline_s = discovery_end_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s or client.pending_arms:
        for arm_name in client.discover_arms():
            if arm_name not in requested_arms and (arm_name in arm_names or not arm_names):
                client.send_request(arm_name, armed)
                requested_arms.add(arm_name)
                discovery_end_s = time.monotonic() + DISCOVERY_WINDOW_S
        runtime.executor.spin_once(timeout_sec=SPIN_TIMEOUT_S)
        results += client.poll_results()
        is_discovery_complete = requested_arms == set(arm_names) if arm_names else time.monotonic() > discovery_end_s
        if is_discovery_complete and not client.pending_arms:
            break
    return results
