"""Publishes a plan to the arbiter."""

import math
from array import array
from collections.abc import Sequence

from rclpy.node import Node
from sensor_msgs.msg import JointState
from std_msgs.msg import String

from clapboard.common.arrays import NS_PER_S
from clapboard.common.clock_pair import read_clock_pair
from clapboard.messages.protocol.plan import PlanMessage
from clapboard.messages.protocol.topics import POLICY_ACTION_TOPIC, POLICY_PLAN_TOPIC
from clapboard.nodes.support.device_runner import set_stamp
from clapboard.rollout.plan import ActionPlan, convert_to_wall_ns

MAX_REPEAT_PERIOD_S = 0.03
QUEUE_DEPTH = 100


class PlanPublisher:
    """Publishes plans for the columns `names`. The arbiter follows one message for `command_timeout_s`."""

    def __init__(self, node: Node, names: Sequence[str], command_timeout_s: float) -> None:
        self.names, self._command_timeout_s = names, command_timeout_s
        self._plan_publisher = node.create_publisher(String, POLICY_PLAN_TOPIC, QUEUE_DEPTH)
        self._action_publisher = node.create_publisher(JointState, POLICY_ACTION_TOPIC, QUEUE_DEPTH)
        self._last_plan: ActionPlan | None = None
        self._last_reason = ""
        self._next_repeat_s = -math.inf

    def publish_plan(self, control_epoch: int, plan: ActionPlan | None, hold_reason: str = "") -> None:
        """Publish the next part of `plan`, or else `hold_reason`, if either has changed or a repetition is due."""
        monotonic_ns, wall_ns = clocks = read_clock_pair()
        now_s = monotonic_ns / NS_PER_S
        if plan is self._last_plan and hold_reason == self._last_reason and now_s < self._next_repeat_s:
            return
        self._last_plan, self._last_reason = plan, hold_reason
        self._next_repeat_s = now_s + min(MAX_REPEAT_PERIOD_S, self._command_timeout_s / 4)
        if plan is None:
            message = PlanMessage(control_epoch=control_epoch, reason=hold_reason)
            self._plan_publisher.publish(String(data=message.encode_json()))
            return
        window = plan.slice_interval(now_s, now_s + self._command_timeout_s)
        times_ns, values = convert_to_wall_ns(window.times_s, clocks), window.values.tolist()
        message = PlanMessage(control_epoch=control_epoch, names=list(self.names), times_ns=times_ns, values=values)
        self._plan_publisher.publish(String(data=message.encode_json()))
        action = JointState(name=list(self.names), position=array("d", window.interpolate_values(now_s).tolist()))
        set_stamp(action.header, wall_ns)
        action.header.frame_id = str(control_epoch)
        self._action_publisher.publish(action)
