"""A node that does what a person who evaluates a policy does: arm it for each trial, and pause it in between."""

import math
import time

from std_msgs.msg import String

from clapboard.messages.protocol.marks import parse_mark
from clapboard.messages.protocol.topics import ARBITER_NAME, MARKS_TOPIC
from clapboard.nodes.clients.arming import ArmingClient
from clapboard.nodes.support.runtime import run_node

POLL_PERIOD_S = 0.01
ARMING_RETRY_PERIOD_S = 1.0


def run_evaluator(runtime):
    """Disarm at each stop mark. From the parameter `pause_s` later, request arming until a trial starts."""
    client, pause_s = ArmingClient(runtime), runtime.get_parameter("pause_s", 1.0)
    next_request_s = 0.0

    def on_mark(message):
        nonlocal next_request_s
        next_request_s = math.inf
        if parse_mark(message.data, 0).event == "stop":
            client.send_request(ARBITER_NAME, False)
            next_request_s = time.monotonic() + pause_s

    runtime.node.create_subscription(String, MARKS_TOPIC, on_mark, 10)
    for _ in runtime.iter_ticks(POLL_PERIOD_S, POLL_PERIOD_S):
        if time.monotonic() >= next_request_s:
            next_request_s = time.monotonic() + ARMING_RETRY_PERIOD_S
            if ARBITER_NAME in client.discover_arms():
                client.send_request(ARBITER_NAME, True)


if __name__ == "__main__":
    run_node("evaluator", run_evaluator)
