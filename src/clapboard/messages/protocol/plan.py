"""The message on `POLICY_PLAN_TOPIC`: the next actions of a policy, with the times at which they are due."""

import json
from itertools import pairwise

from pydantic import Field, model_validator

from clapboard.errors import ClapboardError
from clapboard.messages.protocol.json_message import PARSE_ERRORS, JsonMessage
from clapboard.messages.protocol.topics import POLICY_PLAN_TOPIC


class PlanMessage(JsonMessage):
    """The actions that a policy proposes to the arbiter. Without actions, it makes the robot hold."""

    control_epoch: int = Field(description="The `turn` of the control state that the actions were planned in.")
    names: list[str] = Field(default=[], description="The columns of the action, as the dataset names them.")
    times_ns: list[int] = Field(
        default=[], description="When each action is due, in increasing order, in nanoseconds on the wall clock."
    )
    values: list[list[float]] = Field(default=[], description="One action per time, in the dataset's units.")
    reason: str = Field(default="", description="Why there are no actions. Otherwise it is empty.")

    @model_validator(mode="after")
    def _validate_shape(self) -> "PlanMessage":
        if len(self.values) != len(self.times_ns) or any(len(action) != len(self.names) for action in self.values):
            raise ValueError("'values' needs one action per time, and one value per name")
        if any(not 0 <= earlier_ns <= later_ns for earlier_ns, later_ns in pairwise([*self.times_ns, 2**63])):
            raise ValueError("'times_ns' must increase")
        return self


def parse_plan_message(text: str) -> PlanMessage:
    """Parse the JSON text of a message on `POLICY_PLAN_TOPIC`. Raises ClapboardError if it is not a plan."""
    try:
        return PlanMessage.validate_document(json.loads(text))
    except PARSE_ERRORS:
        raise ClapboardError(f"{text[:80]!r} on {POLICY_PLAN_TOPIC} is not a plan") from None
