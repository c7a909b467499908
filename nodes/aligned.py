"""Aligned rows from live topics, for use in any node."""

import time
from collections.abc import Collection, Mapping

from rclpy.node import Node

from clapboard.common.arrays import NS_PER_S
from clapboard.common.clock_pair import read_clock_pair
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.nodes.support.subscriptions import SubscriptionManager
from clapboard.rig.calibration import Latency
from clapboard.rig.model import Rig
from clapboard.rig.timing import ImageTiming
from clapboard.timeline.live.aligner import LiveAligner
from clapboard.timeline.live.rows import LiveRow
from clapboard.timeline.poses.rows import RotationReferences


class AlignedIntake:
    """Subscribes `node` to the rig's features, and aligns their messages. The other arguments are LiveAligner's.

    Call `poll` every few milliseconds, since the polling period adds directly to each row's delay.
    """

    def __init__(
        self,
        node: Node,
        rig: Rig,
        latencies: Mapping[str, Latency] | None = None,
        fps: float | None = None,
        true_stamps: Collection[str] = (),
        rotation_references: RotationReferences | None = None,
        image_timing: ImageTiming | None = None,
    ) -> None:
        self.aligner = LiveAligner(
            rig,
            latencies,
            fps,
            true_stamps=true_stamps,
            rotation_references=rotation_references,
            image_timing=image_timing,
        )
        self.subscriptions = SubscriptionManager(node, [*rig.feature_topics, *rig.description_topics])
        self._decoders: dict[str, LiveDecoder] = {}

    def poll(self) -> list[LiveRow]:
        """Return the new rows, oldest first. Check each row's `stale` before using it.

        There are no rows while the stream that sets the row times has a dropout.
        """
        # Read the clock before taking messages, so that a message that arrives in between cannot seem to be missing.
        now_ns = time.time_ns()
        for subscription, messages in self.subscriptions.take_messages():
            topic = subscription.name
            if topic not in self._decoders:
                self._decoders[topic] = LiveDecoder(subscription.type_name, subscription.schema_text)
            payloads = [message.payload for message in messages]
            self.on_messages(topic, self._decoders[topic], payloads, [message.receive_ns for message in messages])
        return self.aligner.poll_rows(now_ns)

    def compute_monotonic_time_s(self, row: LiveRow) -> float:
        """Return the time of `row` on the clock of `time.monotonic`."""
        monotonic_ns, wall_ns = read_clock_pair()
        return (monotonic_ns - self.aligner.compute_row_age_ns(row, wall_ns)) / NS_PER_S

    def on_messages(self, topic: str, decoder: LiveDecoder, payloads: list[bytes], receive_ns: list[int]) -> None:
        """Pass one topic's new serialized messages to the aligner. A subclass can extend this to observe them."""
        self.aligner.add(topic, decoder, payloads, receive_ns)
