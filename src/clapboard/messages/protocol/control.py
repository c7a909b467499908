"""The message on `CONTROL_TOPIC`: whether the policy or the operator controls the robot during a rollout."""

import json
from typing import Literal

from pydantic import Field

from clapboard.errors import ClapboardError
from clapboard.messages.protocol.json_message import PARSE_ERRORS, CoercedInt, CoercedStr, JsonMessage
from clapboard.messages.protocol.topics import CONTROL_TOPIC

ControlSource = Literal["nobody", "policy", "operator"]


class ControlState(JsonMessage):
    """The arbiter's state during a rollout."""

    control_source: ControlSource = Field(
        validation_alias="driver",
        serialization_alias="driver",
        description="Whose commands reach the robot. It is `nobody` while the rollout is paused.",
    )
    control_epoch: CoercedInt = Field(
        validation_alias="turn",
        serialization_alias="turn",
        description="A counter that increases whenever the control source changes.",
    )
    since_ns: CoercedInt = Field(
        description="When the current control source took over, in nanoseconds on the arbiter's wall clock."
    )
    mode: CoercedStr = Field(default="", description="`paused`, `ramping`, `following` or `holding`.")
    reason: CoercedStr = Field(default="", description="Why the arbiter is paused or holding. Otherwise it is empty.")


def encode_control_state(state: ControlState) -> str:
    """Return `state` as the JSON text of a message on `CONTROL_TOPIC`."""
    return state.encode_json(ensure_ascii=False)


def parse_control_state(text: str) -> ControlState:
    """Parse the JSON text of a message on `CONTROL_TOPIC`. Raises ClapboardError if it is not a control state."""
    try:
        return ControlState.validate_document(json.loads(text))
    except PARSE_ERRORS:
        raise ClapboardError(f"Ignored {text[:80]!r} on {CONTROL_TOPIC}, where only the arbiter may publish.") from None
