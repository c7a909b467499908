"""A client of a running arbiter, and rig settings for rollout tests."""

import time

from clapboard.messages.protocol.control import parse_control_state

# Long timeouts, so that load on the test machine is not detected as a fault.
LENIENT_POLICY = {"stale_s": 10, "give_up_s": 600, "max_age_s": 600}
LENIENT_GAPS = {"camera_s": 10, "stream_s": 10, "lost_fraction": 1}
# DDS can lose the first response to a new client.
RESPONSE_TIMEOUT_S = 5


class ArbiterClient:
    """Arms the arbiter in `namespace`, and receives its control state while `ros` spins."""

    def __init__(self, ros, namespace=""):
        from std_msgs.msg import String
        from std_srvs.srv import SetBool

        self._ros = ros
        self._arming_client = ros.node.create_client(SetBool, f"{namespace}/clapboard/arm/policy")
        self._control_messages = ros.collect_messages(String, f"{namespace}/clapboard/control")

    @property
    def control_state(self):
        """The latest control state, or None before the first."""
        return parse_control_state(self._control_messages[-1].data) if self._control_messages else None

    def wait_for_control(self, source, mode=None):
        """Wait until `source` has control, in `mode` if that is given, and return the control state."""

        def find_matching_state():
            state = self.control_state
            return state if state and state.control_source == source and mode in (None, state.mode) else None

        return self._ros.spin_until(find_matching_state, f"control by {source} in mode {mode or 'any'}")

    def request_arming(self, expected_response="The policy has control"):
        """Repeat the request until the response contains `expected_response`, since that depends on DDS discovery."""
        self._ros.spin_until(self._arming_client.service_is_ready, "the arbiter")

        def send_request():
            future = self._arming_client.call_async(self._arming_client.srv_type.Request(data=True))
            deadline_s = time.monotonic() + RESPONSE_TIMEOUT_S
            self._ros.spin_until(lambda: future.done() or time.monotonic() > deadline_s)
            return future.done() and expected_response in future.result().message

        self._ros.spin_until(send_request, f"the response {expected_response!r}")
