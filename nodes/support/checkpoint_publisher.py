"""Announces the checkpoint that the policy node runs, so that the recording names it."""

import time

from rclpy.node import Node
from std_msgs.msg import String

from clapboard.messages.protocol.checkpoint import Checkpoint, CheckpointState
from clapboard.messages.protocol.topics import CHECKPOINT_TOPIC

# The message is repeated for a recorder that subscribes late, and for each file of a split recording.
REPEAT_PERIOD_S = 1.0
QUEUE_DEPTH = 10


class CheckpointPublisher:
    """Publishes on CHECKPOINT_TOPIC from `node`."""

    def __init__(self, node: Node) -> None:
        self._publisher = node.create_publisher(String, CHECKPOINT_TOPIC, QUEUE_DEPTH)
        self._state: CheckpointState | None = None
        self._next_repeat_s = 0.0

    def announce_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        """Publish `checkpoint` if it has changed, or if REPEAT_PERIOD_S has passed. Call it on every tick."""
        if self._state is None or self._state.checkpoint != checkpoint:
            self._state = CheckpointState(checkpoint=checkpoint, since_ns=time.time_ns())
        elif time.monotonic() < self._next_repeat_s:
            return
        self._next_repeat_s = time.monotonic() + REPEAT_PERIOD_S
        self._publisher.publish(String(data=self._state.encode_json()))
