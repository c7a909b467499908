"""The result of observing the live ROS graph for a few seconds. `init` generates a rig from it; `doctor` checks one."""

from dataclasses import dataclass, field

from clapboard.devices.health import DeviceHealth
from clapboard.messages.streams import ReceivedMessage
from clapboard.station.topic_sample import TopicSample


@dataclass(frozen=True)
class Endpoint:
    """A publisher or a subscriber, with its QoS."""

    node_name: str
    type_name: str
    is_reliable: bool
    is_transient_local: bool


@dataclass(frozen=True)
class TrialTopic:
    """All messages of one topic in a TrialRecording."""

    type_name: str
    schema_text: str
    messages: list[ReceivedMessage] = field(default_factory=list)


@dataclass
class TrialRecording:
    """What a recorder would have stored. From `start_ns` to `end_ns`, every topic that sends was being received."""

    start_ns: int = 0
    end_ns: int = 0
    # By fully qualified name. Only topics that sent a message are present.
    topics: dict[str, TrialTopic] = field(default_factory=dict)


@dataclass(frozen=True)
class GraphSnapshot:
    """All mappings except `device_health` and `middleware` are keyed by the topic's fully qualified name."""

    namespace: str = "/"
    # When the observation ended, on the same clock as the receive times.
    end_ns: int = 0
    publishers: dict[str, list[Endpoint]] = field(default_factory=dict)
    subscribers: dict[str, list[Endpoint]] = field(default_factory=dict)
    # The requested topics that have a publisher.
    samples: dict[str, TopicSample] = field(default_factory=dict)
    lost_counts: dict[str, int] = field(default_factory=dict)
    # Why a requested topic, or one of its publishers, cannot be subscribed to.
    subscription_errors: dict[str, str] = field(default_factory=dict)
    # The station's running device nodes, by device name.
    device_health: dict[str, DeviceHealth] = field(default_factory=dict)
    # The adapter's description of the middleware, as a recording stores it.
    middleware: dict[str, str] = field(default_factory=dict)
    trial_recording: TrialRecording | None = None

    def resolve_topic(self, topic: str) -> str:
        """Return the fully qualified name of `topic` in the snapshot's namespace."""
        return topic if topic.startswith("/") else f"{self.namespace.rstrip('/')}/{topic}"


def is_internal_topic(topic: str) -> bool:
    """Return whether the fully qualified `topic` is Clapboard's own, or hidden by ROS's underscore convention."""
    return "/clapboard/" in topic or "/_" in topic
