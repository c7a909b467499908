"""Which topics the recorder subscribes to for a rig, and which of them have stopped or are losing messages."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from clapboard.common.arrays import NS_PER_S
from clapboard.common.names import normalize_topic
from clapboard.messages.protocol.recording_format import SIM_CLOCK_TOPIC
from clapboard.messages.protocol.topics import (
    CHECKPOINT_TOPIC,
    CONTROL_TOPIC,
    FOLLOWER_STATUS_TOPIC,
    POLICY_ACTION_TOPIC,
    get_camera_info_topic,
    get_operator_topic,
)
from clapboard.rig.devices import JointDevice
from clapboard.rig.features import Camera, Source
from clapboard.rig.model import Rig

# Recorded both in the root namespace and in the station's.
STANDARD_TOPICS = ("tf", "tf_static", "robot_description", "diagnostics")
# Live detection sees delivery and polling jitter that export does not, so it never uses a shorter timeout than this.
MIN_LIVE_TIMEOUT_S = 0.6
# The weight of the newest interval in the exponential moving average of a topic's period.
PERIOD_SMOOTHING_FACTOR = 0.2
# Losses are compared with the messages of this period, and are reported for this long after the last one.
LOSS_WINDOW_S = 5.0
# An inferred loss can be a message that a delayed publisher skipped, so it is a fault only above this fraction.
MIN_INFERRED_LOSS_FRACTION = 0.02


def list_recorded_topics(rig: Rig, namespace: str) -> list[str]:
    """Return the topic names and glob patterns to record, except the marks topic, which is always recorded."""
    topics = [*rig.feature_topics, *rig.description_topics, *rig.episodes.get_topics(), *rig.record, SIM_CLOCK_TOPIC]
    topics += [f"{prefix}/{topic}" for prefix in ("", namespace.rstrip("/")) for topic in STANDARD_TOPICS]
    topics += [get_camera_info_topic(camera.topic) for camera in rig.cameras.values()]
    if any(isinstance(device, JointDevice) for device in rig.devices.values()):
        topics.append(FOLLOWER_STATUS_TOPIC)
    for source in rig.commands:
        topics += [source.topic, get_operator_topic(source.topic), POLICY_ACTION_TOPIC, CONTROL_TOPIC, CHECKPOINT_TOPIC]
    return list(dict.fromkeys(topics))


def get_continuous_topics(rig: Rig) -> dict[str, Camera | Source]:
    """Return the cameras and sources for which a dropout is a gap, by their topic's name in the recording."""
    configs: list[Camera | Source] = list(rig.cameras.values())
    configs += [source for sources in rig.sources.values() for source in sources if source.on_silence == "gap"]
    return {normalize_topic(config.topic): config for config in configs}


@dataclass
class _TopicTiming:
    config: Camera | Source
    last_receive_s: float | None = None
    mean_period_s: float = 0.0


class DropoutDetector:
    """Detects timeouts of the rig's continuous topics while recording. Times are seconds on the monotonic clock."""

    def __init__(self, rig: Rig) -> None:
        self._gap_limits = rig.gaps
        self._timings = {topic: _TopicTiming(config) for topic, config in get_continuous_topics(rig).items()}

    def on_message(self, topic: str, now_s: float) -> None:
        """Record that `topic`, named as in the recording, has delivered a message."""
        if timing := self._timings.get(topic):
            if timing.last_receive_s is not None:
                interval_s = now_s - timing.last_receive_s
                timing.mean_period_s += PERIOD_SMOOTHING_FACTOR * (interval_s - timing.mean_period_s)
            timing.last_receive_s = now_s

    def find_timed_out_topics(self, now_s: float) -> list[str]:
        """Return the topics that have delivered no message yet, or none within their dropout timeout."""
        return [topic for topic, timing in self._timings.items() if self._has_timed_out(timing, now_s)]

    def _has_timed_out(self, timing: _TopicTiming, now_s: float) -> bool:
        if timing.last_receive_s is None:
            return True
        timeout_s = self._gap_limits.compute_timeout_ns(timing.config, timing.mean_period_s * NS_PER_S) / NS_PER_S
        return now_s - timing.last_receive_s > max(MIN_LIVE_TIMEOUT_S, timeout_s)


class _MessageTotals(NamedTuple):
    time_s: float
    received_count: int
    lost_count: int


class LossDetector:
    """Detects losses on the topics that export needs while recording. Times are seconds on the monotonic clock.

    With `is_loss_inferred`, a pause of a publisher counts as a loss, so only continuous topics are monitored.
    """

    def __init__(self, rig: Rig, is_loss_inferred: bool) -> None:
        required_topics = map(
            normalize_topic, (*rig.feature_topics, *rig.description_topics, *rig.episodes.get_topics())
        )
        self._min_loss_fraction = MIN_INFERRED_LOSS_FRACTION if is_loss_inferred else 0.0
        self._histories: dict[str, deque[_MessageTotals]] = {
            topic: deque([_MessageTotals(0.0, 0, 0)])
            for topic in (get_continuous_topics(rig) if is_loss_inferred else required_topics)
        }
        self._last_loss_s: dict[str, float] = {}

    def update_counts(self, topic: str, received_count: int, lost_count: int, now_s: float) -> None:
        """Record the totals of `topic`, named as in the recording, at `now_s`."""
        if (history := self._histories.get(topic)) is None:
            return
        while len(history) > 1 and now_s - history[1].time_s >= LOSS_WINDOW_S:
            history.popleft()
        max_lost_count = history[0].lost_count + self._min_loss_fraction * (received_count - history[0].received_count)
        if lost_count > max(history[-1].lost_count, max_lost_count):
            self._last_loss_s[topic] = now_s
        history.append(_MessageTotals(now_s, received_count, lost_count))

    def find_lossy_topics(self, now_s: float) -> list[str]:
        """Return the topics that have lost messages within LOSS_WINDOW_S before `now_s`."""
        return [topic for topic, last_loss_s in self._last_loss_s.items() if now_s - last_loss_s < LOSS_WINDOW_S]
