"""The message on `CHECKPOINT_TOPIC`: which checkpoint proposes the actions of a rollout."""

import json

from pydantic import Field

from clapboard.errors import ClapboardError
from clapboard.messages.protocol.json_message import PARSE_ERRORS, CoercedInt, JsonMessage
from clapboard.messages.protocol.topics import CHECKPOINT_TOPIC


class Checkpoint(JsonMessage):
    """Identifies a trained policy."""

    path: str = Field(description="The checkpoint's directory on the computer that ran it.")
    digest: str = Field(description="A digest of its weights, configuration and processors. Copies share it.")


class CheckpointState(JsonMessage):
    """The checkpoint that the policy node runs. The node publishes it at each switch, and once a second."""

    checkpoint: Checkpoint | None = Field(description="The checkpoint. It is null in a replay, which runs none.")
    since_ns: CoercedInt = Field(description="When it was selected, in nanoseconds on the policy node's wall clock.")


def parse_checkpoint_state(text: str) -> CheckpointState:
    """Parse the JSON text of a message on `CHECKPOINT_TOPIC`. Raises ClapboardError if it is anything else."""
    try:
        return CheckpointState.validate_document(json.loads(text))
    except PARSE_ERRORS:
        raise ClapboardError(
            f"Ignored {text[:80]!r} on {CHECKPOINT_TOPIC}, where only the policy node may publish."
        ) from None
