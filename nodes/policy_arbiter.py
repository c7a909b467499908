"""The only publisher of robot commands during a rollout. It does not import torch, so inference cannot stall it."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from rclpy.node import Node
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import JointState
from std_msgs.msg import String
from std_srvs.srv import SetBool

from clapboard.common.arrays import NS_PER_S
from clapboard.common.clock_pair import read_clock_pair
from clapboard.common.terminal_output import escape_control_characters
from clapboard.errors import ClapboardError
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.protocol.control import ControlSource, ControlState, encode_control_state
from clapboard.messages.protocol.plan import parse_plan_message
from clapboard.messages.protocol.topics import (
    ARBITER_NAME,
    ARM_SERVICE_PREFIX,
    CONTROL_TOPIC,
    HANDOVER_TOPIC,
    POLICY_ACTION_TOPIC,
    POLICY_PLAN_TOPIC,
    get_operator_topic,
)
from clapboard.messages.streams import MessageTimes, ReceivedMessage
from clapboard.nodes.clients.arming import ArmingClient
from clapboard.nodes.support.message_types import build_schema_text, load_message_class
from clapboard.nodes.support.runtime import NodeRuntime, run_node
from clapboard.nodes.support.subscriptions import SubscriptionManager
from clapboard.rig.features import Source
from clapboard.rig.model import MAX_FPS
from clapboard.rollout.arbiter import OPERATOR_PAUSE_REASON
from clapboard.rollout.bringup import list_commanded_followers
from clapboard.rollout.command_config import CommandConfig, build_command_config, list_ramp_start_sources
from clapboard.rollout.plan import ActionPlan, convert_to_monotonic_s

# Time for DDS to discover competing publishers before the arbiter starts.
DISCOVERY_WAIT_S = 1.5
FOLLOWER_ARMING_TIMEOUT_S = 15.0
ARMING_RETRY_PERIOD_S = 0.2
CONTROL_STATE_PERIOD_S = 0.2
SPIN_PERIOD_S = 0.02
QUEUE_DEPTH = 100

# Receives values by column name, and their receive time on the monotonic clock.
ValuesCallback = Callable[[Mapping[str, float], float], None]


class _ValueReader(Protocol):
    def poll_messages(self) -> None:
        """Pass newly received values to the arbiter."""


class _PendingTransfer(NamedTuple):
    """A transfer of control to `source` that waits for the followers to be armed."""

    source: ControlSource
    deadline_s: float


def _convert_receive_time(receive_ns: int) -> float:
    """Return the wall-clock time `receive_ns` on the monotonic clock, so that time spent in a queue counts as age."""
    return time.monotonic() - max(time.time_ns() - receive_ns, 0) / NS_PER_S


class LatestValueReader:
    """Subscribes to `sources`, and passes the newest value of each column, in the dataset's units, to `on_values`."""

    def __init__(self, runtime: NodeRuntime, sources: Iterable[Source], on_values: ValuesCallback) -> None:
        self._log = runtime.log
        self._sources = tuple(sources)
        self._on_values = on_values
        self._subscriptions = SubscriptionManager(runtime.node, [source.topic for source in self._sources])
        self._decoders: dict[str, LiveDecoder] = {}

    def poll_messages(self) -> None:
        """Process the messages that have arrived. Undecodable ones are logged and ignored."""
        for subscription, messages in self._subscriptions.take_messages():
            try:
                if subscription.name not in self._decoders:
                    self._decoders[subscription.name] = LiveDecoder(subscription.type_name, subscription.schema_text)
                for source in self._sources:
                    if self._subscriptions.resolve_topic(source.topic) == subscription.graph_topic:
                        self._read_source(self._decoders[subscription.name], source, messages)
            except ClapboardError as error:
                self._log.warning(escape_control_characters(f"Ignored {error}"), throttle_duration_sec=5)

    def _read_source(self, decoder: LiveDecoder, source: Source, messages: list[ReceivedMessage]) -> None:
        receive_ns = np.array([message.receive_ns for message in messages], np.int64)
        times = MessageTimes(receive_ns, receive_ns, np.arange(len(messages)))
        data = decoder.read_numeric_source(source, [message.payload for message in messages], times)
        for stream in data.streams:
            names = (data.names[column] for column in stream.columns)
            values = dict(zip(names, stream.values[-1].tolist(), strict=True))
            self._on_values(values, _convert_receive_time(int(stream.times.receive_ns[-1])))


class FollowerArming:
    """Arms and disarms the rig's followers. A follower refuses until it receives commands, so requests are repeated."""

    def __init__(self, runtime: NodeRuntime) -> None:
        self.follower_names = list_commanded_followers(runtime.rig_file.rig)
        # The followers that still have to be armed, each with the reason why it is not.
        self.blocking_reasons: dict[str, str] = {}
        self._client = ArmingClient(runtime)
        # The followers whose last request was to arm.
        self._requested_names: set[str] = set()
        self._next_request_s = 0.0

    def start_arming(self) -> None:
        """Make `poll_requests` ask every follower to arm until it succeeds."""
        self.blocking_reasons = dict.fromkeys(self.follower_names, "It is not running.")

    def disarm_followers(self) -> None:
        """Cancel arming, and ask every running follower to disarm."""
        self.blocking_reasons, self._requested_names = {}, set()
        if self.follower_names:
            for name in set(self.follower_names).intersection(self._client.discover_arms()):
                self._client.send_request(name, False)

    def poll_requests(self, now_s: float) -> None:
        """Process responses, and send the arming requests that are due at the monotonic time `now_s`."""
        for result in self._client.poll_results():
            # Any other result belongs to a request to disarm.
            if result.arm_name not in self._requested_names or result.arm_name not in self.blocking_reasons:
                continue
            if result.success:
                del self.blocking_reasons[result.arm_name]
            else:
                self.blocking_reasons[result.arm_name] = result.message
        if self.blocking_reasons and now_s >= self._next_request_s:
            self._next_request_s = now_s + ARMING_RETRY_PERIOD_S
            idle_arms = set(self._client.discover_arms()) - set(self._client.pending_arms)
            for name in self.blocking_reasons.keys() & idle_arms:
                self._client.send_request(name, True)
                self._requested_names.add(name)


class ArbiterNode:
    """Connects an `Arbiter` to ROS: its inputs, the command topics, the arming service and the control state."""

    def __init__(self, runtime: NodeRuntime, config: CommandConfig) -> None:
        node = self._node = runtime.node
        self._log = runtime.log
        self._config = config
        self._arbiter = config.build_arbiter()
        self._command_publishers = [
            node.create_publisher(load_message_class(encoder.type_name), encoder.topic, QUEUE_DEPTH)
            for encoder in config.encoders
        ]
        operator_sources = [
            source.model_copy(update={"topic": get_operator_topic(source.topic)}) for source in config.sources
        ]
        self._value_readers: list[_ValueReader] = [
            LatestValueReader(runtime, list_ramp_start_sources(runtime.rig_file.rig), self._arbiter.on_state),
            LatestValueReader(runtime, operator_sources, self._arbiter.on_operator_command),
        ]
        for pose in (pose for pose in config.poses if pose.state_source):
            # Imported here because it loads SciPy.
            from clapboard.nodes.support.pose_state import PoseStateReader

            self._value_readers.append(PoseStateReader(runtime, pose, self._arbiter.on_state))
        known_types = {
            POLICY_PLAN_TOPIC: "std_msgs/msg/String",
            POLICY_ACTION_TOPIC: "sensor_msgs/msg/JointState",
            HANDOVER_TOPIC: "std_msgs/msg/Empty",
        }
        self._request_subscriptions = SubscriptionManager(node, [], known_types)
        self._arming = FollowerArming(runtime)
        self._pending_transfer: _PendingTransfer | None = None
        self._control_publisher = node.create_publisher(String, CONTROL_TOPIC, QUEUE_DEPTH)
        self._control_state = ControlState(control_source="nobody", control_epoch=-1, since_ns=0)
        self._next_control_state_s = 0.0
        node.create_service(SetBool, ARM_SERVICE_PREFIX + ARBITER_NAME, self._handle_arming_request)

    def run_cycle(self) -> None:
        """Read all inputs, apply any handover, and publish one command."""
        self._poll_value_readers()
        is_handover_requested = self._poll_requests()
        now_s = time.monotonic()
        if is_handover_requested:
            try:
                target = "nobody" if self._pending_transfer else self._arbiter.select_handover_target(now_s)
                self._request_transfer(target, now_s)
            except ClapboardError as error:
                self._log.warning(escape_control_characters(f"No handover: {error}."))
        is_commanding = self._arbiter.control_source != "nobody" or self._pending_transfer is not None
        if is_commanding and (conflict := self._find_competing_publisher()):
            self._pause_arbiter(conflict)
        self._arming.poll_requests(now_s)
        self._complete_pending_transfer(now_s)
        self._publish_command(now_s)

    def stop_robot(self, period_s: float) -> None:
        """Pause, and repeat the stop command every `period_s` until the arbiter ends it, so no velocity remains set."""
        self._pause_arbiter("the rollout has ended")
        while self._publish_command(time.monotonic()):
            time.sleep(period_s)

    def _publish_command(self, now_s: float) -> bool:
        """Publish the control state and the arbiter's command. Returns whether there was a command."""
        command, stamp_ns = self._arbiter.compute_command(now_s), time.time_ns()
        self._update_control_state(now_s, stamp_ns)
        if command is None:
            return False
        messages = self._config.encode_messages(command, stamp_ns)
        for publisher, message in zip(self._command_publishers, messages, strict=True):
            publisher.publish(message)
        return True

    def _pause_arbiter(self, reason: str) -> None:
        self._pending_transfer = None
        self._arbiter.pause(reason, time.monotonic())

    def _poll_value_readers(self) -> None:
        for reader in self._value_readers:
            reader.poll_messages()

    def _poll_requests(self) -> bool:
        """Pass new plans and actions to the arbiter, and return whether a handover was requested.

        Several handover requests that queued up during a stall count as one, so that they cannot cancel out.
        """
        is_handover_requested = False
        for subscription, messages in self._request_subscriptions.take_messages():
            if subscription.name.endswith(HANDOVER_TOPIC):
                is_handover_requested |= bool(messages)
            elif subscription.name.endswith(POLICY_PLAN_TOPIC):
                for message in messages:
                    self._read_plan(message)
            # A policy that sends plans publishes its single actions only for observers.
            elif not self._node.count_publishers(self._request_subscriptions.resolve_topic(POLICY_PLAN_TOPIC)):
                for message in messages:
                    self._read_action(message)
        return is_handover_requested

    def _read_plan(self, message: ReceivedMessage) -> None:
        try:
            received = parse_plan_message(deserialize_message(message.payload, String).data)
        except ClapboardError as error:
            self._arbiter.on_policy_fault(str(error))
            return
        if not received.times_ns:
            self._arbiter.on_policy_fault(received.reason)
            return
        plan = ActionPlan(convert_to_monotonic_s(received.times_ns, read_clock_pair()), np.array(received.values))
        receive_s = _convert_receive_time(message.receive_ns)
        self._arbiter.on_policy_plan(received.control_epoch, received.names, plan, receive_s)

    def _read_action(self, message: ReceivedMessage) -> None:
        action, epoch = deserialize_message(message.payload, JointState), self._arbiter.control_epoch
        is_complete = len(action.name) == len(action.position)
        self._arbiter.on_policy_action(
            epoch if action.header.frame_id == str(epoch) else None,
            dict(zip(action.name, action.position, strict=True)) if is_complete else {},
            _convert_receive_time(message.receive_ns),
        )

    def _request_transfer(self, source: ControlSource, now_s: float, force_arming: bool = False) -> None:
        """Give `source` control, or raise ClapboardError with the reason why not.

        After a pause, or with `force_arming`, the transfer stays pending until the followers are armed.
        """
        if source == "nobody":
            self._pause_arbiter(OPERATOR_PAUSE_REASON)
            return
        blocking_reason = (
            self._find_competing_publisher()
            or self._find_type_mismatch()
            or self._arbiter.get_blocking_reason(source, now_s)
        )
        if blocking_reason:
            raise ClapboardError(blocking_reason)
        if self._arming.follower_names and (force_arming or self._arbiter.control_source == "nobody"):
            # The hold outlasts the deadline, so that it is the deadline's pause that ends it and disarms the followers.
            self._arbiter.hold_for_arming(now_s, 2 * FOLLOWER_ARMING_TIMEOUT_S)
            self._arming.start_arming()
            self._pending_transfer = _PendingTransfer(source, now_s + FOLLOWER_ARMING_TIMEOUT_S)
        elif source != self._arbiter.control_source:
            self._arbiter.transfer_control(source, now_s)

    def _complete_pending_transfer(self, now_s: float) -> None:
        """Transfer control once every follower is armed, or pause if the deadline has passed."""
        if self._pending_transfer is None:
            return
        source, deadline_s = self._pending_transfer
        follower_reasons = (f"{name}: {reason}" for name, reason in self._arming.blocking_reasons.items())
        blocking_reason = " ".join(follower_reasons).rstrip(".")
        if not blocking_reason:
            try:
                self._arbiter.transfer_control(source, now_s)
                self._pending_transfer = None
            except ClapboardError as error:
                blocking_reason = str(error)
        if blocking_reason and now_s > deadline_s:
            self._pause_arbiter(f"it could not be armed: {blocking_reason}")

    def _find_competing_publisher(self) -> str | None:
        return find_competing_publisher(self._node, self._config, own_publisher_count=1)

    def _find_type_mismatch(self) -> str | None:
        """Describe a subscriber of a command topic that expects another message type, or return None."""
        for encoder, publisher in zip(self._config.encoders, self._command_publishers, strict=True):
            for subscriber in self._node.get_subscriptions_info_by_topic(publisher.topic_name):
                if subscriber.topic_type != encoder.type_name:
                    return (
                        f"{subscriber.node_name} expects {subscriber.topic_type} on {encoder.topic}, not "
                        f"{encoder.type_name}; give that type in the rig's policy.messages"
                    )
        return None

    def _update_control_state(self, now_s: float, stamp_ns: int) -> None:
        """Publish the control state if it has changed or is due, and handle the start of a new epoch."""
        arbiter, previous_state = self._arbiter, self._control_state
        is_new_epoch = arbiter.control_epoch != previous_state.control_epoch
        self._control_state = ControlState(
            control_source=arbiter.control_source,
            control_epoch=arbiter.control_epoch,
            since_ns=stamp_ns if is_new_epoch else previous_state.since_ns,
            mode=arbiter.mode,
            reason=arbiter.hold_reason,
        )
        if self._control_state != previous_state or now_s >= self._next_control_state_s:
            self._control_publisher.publish(String(data=encode_control_state(self._control_state)))
            self._next_control_state_s = now_s + CONTROL_STATE_PERIOD_S
        if is_new_epoch:
            self._on_new_epoch()
        elif previous_state.mode in ("ramping", "following") and arbiter.mode == "holding":
            self._log.warning(escape_control_characters(f"Holding: {arbiter.hold_reason}."), throttle_duration_sec=3)

    def _on_new_epoch(self) -> None:
        """Log the new control source. A pause disarms the followers, except at start-up and while they are arming."""
        arbiter = self._arbiter
        if arbiter.control_source != "nobody":
            self._log.info(f"The {arbiter.control_source} has control.")
            return
        self._log.warning(escape_control_characters(f"Paused: {arbiter.hold_reason}."))
        if arbiter.control_epoch > 0 and not self._pending_transfer:
            self._arming.disarm_followers()

    def _handle_arming_request(self, request: Any, response: Any) -> Any:
        """Serve `clapboard arm policy`. Arming never takes control from the operator."""
        source: ControlSource = "operator" if self._arbiter.control_source == "operator" else "policy"
        self._poll_value_readers()
        try:
            self._request_transfer(source if request.data else "nobody", time.monotonic(), force_arming=True)
        except ClapboardError as error:
            response.success, response.message = False, f"Control is unchanged: {error}."
        else:
            condition = " once the arms are armed" if self._pending_transfer else ""
            response.success = True
            response.message = f"The {source} has control{condition}." if request.data else "Paused."
        return response


def find_competing_publisher(node: Node, config: CommandConfig, own_publisher_count: int) -> str | None:
    """Describe a command topic that has more than `own_publisher_count` publishers, or return None."""
    for encoder in config.encoders:
        topic = node.resolve_topic_name(encoder.topic)
        if node.count_publishers(topic) > own_publisher_count:
            return f"another node publishes on {topic}; stop it, or remap it to {get_operator_topic(topic)}"
    return None


def run_arbiter(runtime: NodeRuntime) -> None:
    """Run the arbiter until the node is stopped, and then stop the robot. Raises if a command topic is in use."""
    rig = runtime.rig_file.rig
    # The dataset's rate, which converts a step per row to a twist.
    if not 0 < (fps := runtime.get_parameter("fps", float(rig.fps))) <= MAX_FPS:
        raise ClapboardError(f"The parameter 'fps' is {fps:g}.", f"Give the dataset's rate, up to {MAX_FPS}.")
    config = build_command_config(rig.model_copy(update={"fps": fps}), build_schema_text)
    if runtime.stopping.wait(DISCOVERY_WAIT_S):
        return
    if conflict := find_competing_publisher(runtime.node, config, own_publisher_count=0):
        raise ClapboardError(f"The arbiter must be the only publisher of commands, but {conflict}.")
    arbiter_node, period_s = ArbiterNode(runtime, config), 1 / config.settings.rate_hz
    try:
        for _ in runtime.iter_ticks(period_s, SPIN_PERIOD_S):
            arbiter_node.run_cycle()
    finally:
        arbiter_node.stop_robot(period_s)


def main() -> None:
    """Run the arbiter node."""
    run_node("arbiter", run_arbiter)


if __name__ == "__main__":
    main()
