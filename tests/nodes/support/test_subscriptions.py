"""Polled subscriptions and the rclpy adapter, over real DDS."""

import os
import sys
import time
from array import array
from collections import defaultdict
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")

from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Int32, String

from clapboard.errors import ClapboardError
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.nodes.support import message_types
from clapboard.nodes.support.middleware import capabilities, raw_subscription
from clapboard.nodes.support.middleware.type_support import build_opaque_message_class
from clapboard.nodes.support.protocol_subscriptions import subscribe_reliably
from clapboard.nodes.support.runtime import RECORDER_NODE_NAME, open_node
from clapboard.nodes.support.subscriptions import SubscriptionManager
from clapboard.station.dds import CYCLONE_DDS_BUFFER_BYTES, FAST_DDS, PROFILE_VARIABLES
from tests.support.emulators.middleware import EMULATED_MIDDLEWARES, emulate_middleware

pytestmark = pytest.mark.ros
LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
RAW_PUBLISHER_SCRIPT = """
from array import array
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from clapboard.nodes.support.runtime import run_node

def publish_images(runtime):
    publisher = runtime.node.create_publisher(Image, "/raw", qos_profile_sensor_data)
    for _ in runtime.iter_ticks(0.02):
        if publisher.get_subscription_count():
            break
    runtime.stopping.wait(0.3)
    for index in range(20):
        publisher.publish(Image(width=index, data=array("B", bytes(1280 * 720 * 3))))
    for _ in runtime.iter_ticks(0.1):
        pass

run_node("raw", publish_images)
"""


class MessageCollector:
    """A SubscriptionManager on `node`, by default the test's own, and the messages that it has returned per topic."""

    def __init__(self, ros, *arguments, node=None, **options):
        self._ros, self.manager = ros, SubscriptionManager(node or ros.node, *arguments, **options)
        self.messages = defaultdict(list)

    def poll_until(self, condition):
        def poll_and_check():
            for subscription, messages in self.manager.take_messages():
                self.messages[subscription.name] += messages
            return condition()

        self._ros.spin_until(poll_and_check)

    def get_texts(self, topic):
        return [deserialize_message(message.payload, String).data for message in self.messages[topic]]


@pytest.fixture(params=["native", *EMULATED_MIDDLEWARES])
def middleware(ros, request, monkeypatch):
    if request.param == "humble" and os.environ["RMW_IMPLEMENTATION"] != FAST_DDS:
        pytest.skip("this emulation passes on the metadata of Fast DDS")
    emulate_middleware(request.param, monkeypatch.setattr)


@pytest.mark.usefixtures("middleware")
def test_manager_with_mixed_qos_publishers_returns_each_message_once(ros):
    collector = MessageCollector(ros, ["/mixed"])
    for text, qos in [("reliable", 10), ("best effort", qos_profile_sensor_data)]:
        publisher = ros.node.create_publisher(String, "/mixed", qos)
        collector.poll_until(publisher.get_subscription_count)
        publisher.publish(String(data=text))
        collector.poll_until(lambda text=text: text in collector.get_texts("/mixed"))
    # The existing subscriptions receive this, and so does the one that is then created for its QoS.
    latched_publisher = ros.node.create_publisher(String, "/mixed", LATCHED_QOS)
    latched_publisher.publish(String(data="latched"))
    collector.poll_until(lambda: latched_publisher.get_subscription_count() == 3)
    latched_publisher.publish(String(data="last"))
    collector.poll_until(lambda: "last" in collector.get_texts("/mixed"))
    assert collector.get_texts("/mixed") == ["reliable", "best effort", "latched", "last"]
    assert collector.manager.subscriptions["/mixed"].lost_count == 0


def test_manager_receives_latched_history_except_on_known_topics(ros):
    static_publisher = ros.node.create_publisher(String, "/static", LATCHED_QOS)
    mark_publisher = ros.node.create_publisher(String, "/marks", LATCHED_QOS)
    static_publisher.publish(String(data="transform"))
    mark_publisher.publish(String(data="old mark"))
    collector = MessageCollector(ros, ["/*"], known_types={"marks": "std_msgs/msg/String"})
    collector.poll_until(lambda: collector.messages["/static"])
    collector.poll_until(mark_publisher.get_subscription_count)
    mark_publisher.publish(String(data="new mark"))
    collector.poll_until(lambda: collector.messages["/marks"])
    assert collector.get_texts("/static") == ["transform"]
    assert collector.get_texts("/marks") == ["new mark"]
    assert "durability: 1" in collector.manager.subscriptions["/static"].qos_text


@pytest.mark.usefixtures("middleware")
def test_subscription_after_queue_overflow_counts_lost_messages(ros):
    collector = MessageCollector(ros, ["/fast"], depth=5)
    messages, publisher = collector.messages["/fast"], ros.node.create_publisher(Int32, "/fast", 100)
    collector.poll_until(publisher.get_subscription_count)
    publisher.publish(Int32())
    collector.poll_until(lambda: messages)
    for value in range(1, 51):
        publisher.publish(Int32(data=value))
    collector.poll_until(lambda: messages[-1].payload == serialize_message(Int32(data=50)))
    assert len(messages) < 51
    assert collector.manager.subscriptions["/fast"].lost_count == 51 - len(messages)


def test_subscription_at_size_limit_reports_backlog(ros, monkeypatch):
    monkeypatch.setattr(raw_subscription, "MAX_BYTES_PER_TAKE", 2 * raw_subscription.MESSAGE_OVERHEAD_BYTES)
    subscription = subscribe_reliably(ros.node, "/burst", "std_msgs/msg/Int32")
    publisher = ros.create_publisher(Int32, "/burst")
    for value in range(3):
        publisher.publish(Int32(data=value))
    assert publisher.wait_for_all_acked()
    assert len(subscription.take_messages()) == 2
    assert subscription.has_backlog
    assert len(subscription.take_messages()) == 1
    assert not subscription.has_backlog


@pytest.mark.parametrize("clock_offset_ns", [0, 20_000_000, -3600 * 10**9])
@pytest.mark.parametrize("name", ["cyclone", "humble_cyclone"])
def test_subscription_polled_late_has_arrival_times(ros, monkeypatch, name, clock_offset_ns):
    emulate_middleware(name, monkeypatch.setattr, clock_offset_ns)
    subscription = subscribe_reliably(ros.node, "/command", "std_msgs/msg/Int32")
    publisher, sent_ns = ros.create_publisher(Int32, "/command"), []
    for _ in range(15):
        sent_ns.append(time.time_ns())
        publisher.publish(Int32())
        time.sleep(0.007)
    receive_ns = np.array([message.receive_ns for message in subscription.take_messages()])
    assert (receive_ns >= sent_ns).all()
    # Most messages have a time before the next one was sent, which no time of a later poll would be.
    assert (receive_ns[:-1] < sent_ns[1:]).mean() > 0.5


@pytest.mark.parametrize("is_standard_type", [True, False], ids=["standard type", "described by its node"])
def test_manager_with_type_that_is_not_installed_reads_messages(ros, monkeypatch, is_standard_type):
    def raise_not_installed(_):
        raise ClapboardError("not installed")

    monkeypatch.setattr(message_types, "load_installed_type", raise_not_installed)
    if not is_standard_type:
        monkeypatch.setattr(message_types, "_find_local_type", lambda *_: None)
    publisher = ros.node.create_publisher(CameraInfo, "/info", LATCHED_QOS)
    publisher.publish(CameraInfo(width=640, distortion_model="plumb_bob", d=[0.5], binning_y=2))
    with open_node("station") as node:
        collector = MessageCollector(ros, ["/info"], node=node)
        collector.poll_until(lambda: collector.messages["/info"])
    subscription = collector.manager.subscriptions["/info"]
    codec = LiveDecoder(subscription.type_name, subscription.schema_text).codec
    message = codec.decode_message(collector.messages["/info"][0].payload)
    assert (message.width, message.distortion_model, list(message.d), message.binning_y) == (640, "plumb_bob", [0.5], 2)


def test_manager_with_other_version_of_installed_type_does_not_use_it(ros, monkeypatch):
    monkeypatch.setattr(message_types, "DESCRIPTION_TIMEOUT_S", 0)
    ros.node.create_publisher(build_opaque_message_class("std_msgs/msg/Int32", b"1" * 32), "/other", 1)
    collector = MessageCollector(ros, ["/other"])
    collector.poll_until(lambda: collector.manager.errors or collector.manager.subscriptions)
    assert "differs from the installed one" in collector.manager.errors["/other"]


def test_manager_waiting_for_recorder_subscribes_after_it(ros):
    collector, publisher = MessageCollector(ros, ["/joints"]), ros.node.create_publisher(String, "/joints", 10)
    collector.manager.waits_for_recorder = True
    collector.poll_until(lambda: collector.manager.pending_topics)
    assert not ros.node.count_subscribers("/joints")
    with open_node(RECORDER_NODE_NAME) as recorder:
        subscribe_reliably(recorder, "/joints", "std_msgs/msg/String")
        collector.poll_until(lambda: publisher.get_subscription_count() == 2)


@pytest.mark.parametrize("state", ["pending_topics", "errors"])
def test_manager_after_last_publisher_exits_clears_topic_state(ros, monkeypatch, state):
    def resolve_type(*_):
        if state == "errors":
            raise ClapboardError("not installed")

    monkeypatch.setattr(message_types.MessageTypeResolver, "resolve_type", resolve_type)
    collector, publisher = MessageCollector(ros, ["/custom"]), ros.node.create_publisher(String, "/custom", 10)
    collector.poll_until(lambda: getattr(collector.manager, state))
    ros.node.destroy_publisher(publisher)
    collector.poll_until(lambda: not getattr(collector.manager, state))


def test_manager_resolves_relative_names_and_skips_hidden_topics(ros):
    topics = ("/left/joints", "/right/joints", "/ft/a", "/ft/_hidden", "/move/_action/status")
    publishers = {topic: ros.node.create_publisher(String, topic, 10) for topic in topics}
    expected_topics = {"/joints": "/left/joints", "/ft/a": "/ft/a", "/move/_action/status": "/move/_action/status"}
    with open_node("station", "left") as node:
        collector = MessageCollector(ros, ["joints", "/ft/*", "/move/_action/*"], node=node)
        for topic in expected_topics.values():
            collector.poll_until(publishers[topic].get_subscription_count)
    subscriptions = collector.manager.subscriptions
    assert {name: subscription.graph_topic for name, subscription in subscriptions.items()} == expected_topics


@pytest.mark.parametrize("profile", [None, "fastdds.xml"])
def test_manager_receives_every_best_effort_720p_image(ros, profile):
    max_buffer_bytes = int(Path("/proc/sys/net/core/rmem_max").read_text())
    if os.environ["RMW_IMPLEMENTATION"] != FAST_DDS and max_buffer_bytes < CYCLONE_DDS_BUFFER_BYTES:
        pytest.skip("only Fast DDS uses shared memory, and net.core.rmem_max is too small for these images")
    if profile:
        os.environ[PROFILE_VARIABLES[capabilities.detect_distribution() in capabilities.BEFORE_KILTED]] = str(
            files("clapboard.config") / profile
        )
    collector = MessageCollector(ros, ["/raw"])
    publisher = ros.start(sys.executable, "-c", RAW_PUBLISHER_SCRIPT)
    collector.poll_until(lambda: len(collector.messages["/raw"]) == 20)
    image = deserialize_message(collector.messages["/raw"][-1].payload, Image)
    assert image.data == array("B", bytes(1280 * 720 * 3))
    assert publisher.stop() == ""
