"""Builds the recordings of rollouts."""

from clapboard.messages.protocol.checkpoint import Checkpoint, CheckpointState
from clapboard.messages.protocol.control import ControlState, encode_control_state
from clapboard.messages.protocol.topics import CHECKPOINT_TOPIC, CONTROL_TOPIC
from tests.support.bags import to_timestamp_ns

NAMESPACE = "/left"


def add_control_states(bag, source_by_start_s):
    """Add the arbiter's messages to the BagBuilder `bag`, late and repeatedly, and return it."""
    for epoch, (start_s, source) in enumerate(source_by_start_s.items()):
        for delay_s, mode in ((0.06, "ramping"), (0.1, "ramping"), (0.15, "following")):
            since_ns = to_timestamp_ns(start_s)
            state = ControlState(control_source=source, control_epoch=epoch, since_ns=since_ns, mode=mode)
            bag.add_scalar(f"{NAMESPACE}/{CONTROL_TOPIC}", start_s + delay_s, encode_control_state(state))
    return bag


def add_checkpoint_states(bag, digest_by_start_s, directory="/runs"):
    """Add the policy node's announcements to the BagBuilder `bag`, and return it. None is a replay's."""
    for start_s, digest in digest_by_start_s.items():
        checkpoint = Checkpoint(path=f"{directory}/{digest}", digest=digest) if digest else None
        state = CheckpointState(checkpoint=checkpoint, since_ns=to_timestamp_ns(start_s))
        bag.add_scalar(f"{NAMESPACE}/{CHECKPOINT_TOPIC}", start_s + 0.001, state.encode_json())
    return bag
