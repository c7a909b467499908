"""The message on `RECORDER_STATUS_TOPIC`: the recorder's progress and faults."""

import json
from typing import Any, Literal

from pydantic import Field, SkipValidation, computed_field, model_validator

from clapboard.errors import ClapboardError, require_known_version
from clapboard.messages.protocol.json_message import PARSE_ERRORS, CoercedStr, JsonMessage
from clapboard.messages.protocol.topics import RECORDER_STATUS_TOPIC

STATUS_FORMAT_VERSION = 1

FaultCode = Literal[
    "not_recordable",
    "no_publisher",
    "no_messages",
    "timed_out",
    "losing_messages",
    "disk_stalled",
    "disk_low",
    "write_failed",
    "unknown",
]


class RecorderFault(JsonMessage):
    """One condition of the recorder that needs the operator's attention."""

    code: SkipValidation[FaultCode] = Field(description="The kind of fault. Later versions may add codes.")
    topic: str | None = Field(default=None, description="The topic concerned, or null for a fault of the disk.")
    message: CoercedStr = Field(description="The fault in words. The text is constant while the fault lasts.")


class RecorderStatus(JsonMessage):
    """The recorder's state, published five times a second.

    Topics have their names in the recording: as written in the rig file, with a leading slash.
    """

    # Value types are not validated, so that one unexpected value does not hide the whole status from the operator.
    format_version: SkipValidation[int] = Field(
        default=STATUS_FORMAT_VERSION, description="The version of this message's format."
    )
    directory: SkipValidation[str] = Field(
        validation_alias="folder", serialization_alias="folder", description="The recording's directory."
    )
    is_recording: SkipValidation[bool] = Field(
        default=True,
        validation_alias="recording",
        serialization_alias="recording",
        description="False in the last message, which is sent after the recording is closed.",
    )
    written_counts: SkipValidation[dict[str, int]] = Field(
        default_factory=dict,
        validation_alias="written",
        serialization_alias="written",
        description="The number of messages per topic that are in the file. Queued messages are not counted.",
    )
    lost_counts: SkipValidation[dict[str, int]] = Field(
        default_factory=dict,
        validation_alias="lost",
        serialization_alias="lost",
        description="The number of messages per topic that were lost in transport or dropped from a full buffer.",
    )
    written_bytes: SkipValidation[int] = Field(default=0, description="The size of the recording so far.")
    disk_seconds_left: SkipValidation[float | None] = Field(
        default=None,
        description="Seconds until the recorder stops for lack of disk space, at the current write rate. "
        "It is null while that rate is close to zero.",
    )
    timed_out_topics: SkipValidation[list[str]] = Field(
        default_factory=list,
        validation_alias="silent",
        serialization_alias="silent",
        description="The rig's feature topics that have sent nothing yet, or have stopped sending.",
    )
    flushed_ns: SkipValidation[int] = Field(
        default=0,
        description="Every mark received up to this wall-clock time, in nanoseconds, is in the file, "
        "and so is every message received before that mark.",
    )
    faults: list[RecorderFault] = Field(
        default_factory=list, description="The current faults, each with a code. It is empty when there are none."
    )

    @computed_field(alias="trouble", description="The `message` of each entry of `faults`.")  # type: ignore[prop-decorator]
    @property
    def fault_messages(self) -> list[str]:
        return [fault.message for fault in self.faults]

    @model_validator(mode="before")
    @classmethod
    def _convert_uncoded_faults(cls, fields: Any) -> Any:
        """Accept the status of an older recorder, which sends the messages in `trouble` and no `faults`."""
        if isinstance(fields, dict) and "faults" not in fields and isinstance(fields.get("trouble"), list):
            return {**fields, "faults": [{"code": "unknown", "message": message} for message in fields["trouble"]]}
        return fields


def get_start_blocking_reason(status: RecorderStatus) -> str | None:
    """Return why a take must not start, or None if it may. The console, pedals and `clapboard mark` all use this."""
    if not status.timed_out_topics:
        return None
    return (
        f"Nothing arrives on {', '.join(status.timed_out_topics)}, so the take could not be exported. The likely "
        "causes are its device, its driver and a QoS mismatch: `clapboard doctor` checks them."
    )


def encode_recorder_status(status: RecorderStatus) -> str:
    """Return `status` as the JSON text of a message on `RECORDER_STATUS_TOPIC`."""
    return status.encode_json()


def parse_recorder_status(text: str) -> RecorderStatus:
    """Parse the JSON text of a message on `RECORDER_STATUS_TOPIC`.

    Raises ClapboardError if it is not a recorder status, or if its format version is newer than this one.
    """
    try:
        document = json.loads(text)
        require_known_version(document["format_version"], STATUS_FORMAT_VERSION, "The recorder's status")
        return RecorderStatus.validate_document(document)
    except PARSE_ERRORS:
        raise ClapboardError(
            f"{text[:80]!r} is not a recorder status. Only the recorder may publish on {RECORDER_STATUS_TOPIC}."
        ) from None
