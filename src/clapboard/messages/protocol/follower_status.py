"""The message on `FOLLOWER_STATUS_TOPIC`. It is recorded, so that export knows when a follower executed commands."""

import json
from typing import Literal

from pydantic import Field

from clapboard.messages.protocol.json_message import PARSE_ERRORS, CoercedStr, JsonMessage

FollowerMode = Literal["disarmed", "ramping", "following", "holding"]


class FollowerStatus(JsonMessage):
    """The mode of one follower arm, published about ten times a second."""

    arm_name: CoercedStr = Field(
        validation_alias="arm", serialization_alias="arm", description="The arm's key under `devices` in the rig file."
    )
    command_topic: CoercedStr = Field(
        validation_alias="commands",
        serialization_alias="commands",
        description="The topic that the arm takes its commands from, as written in the rig file.",
    )
    mode: FollowerMode = Field(
        description="`disarmed`; `ramping` slowly to the commanded pose after arming; `following` commands; "
        "or `holding` its pose after a fault."
    )


def encode_follower_status(status: FollowerStatus) -> str:
    """Return `status` as the JSON text of a message on `FOLLOWER_STATUS_TOPIC`."""
    return status.encode_json()


def parse_follower_status(text: str) -> FollowerStatus | None:
    """Parse the JSON text of a message on `FOLLOWER_STATUS_TOPIC`. Returns None if it is not a follower status."""
    try:
        return FollowerStatus.validate_document(json.loads(text))
    except PARSE_ERRORS:
        return None
