"""The results of `clapboard inspect`. With `model_dump(by_alias=True)` they are its JSON output."""

from pydantic import BaseModel, ConfigDict, Field

from clapboard.episodes.evaluation import ExclusionCode
from clapboard.episodes.take import Outcome
from clapboard.messages.protocol.checkpoint import Checkpoint
from clapboard.rig.calibration import Latency


class _ResultModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class TopicSummary(_ResultModel):
    """One topic. Keys from `gaps` on are null except for image and numeric topics."""

    name: str = Field(description="The topic's name.")
    type_name: str = Field(serialization_alias="type", description="The message type.")
    message_count: int = Field(serialization_alias="messages", description="The number of recorded messages.")
    lost_count: int = Field(
        serialization_alias="lost", description="Messages that were published but never reached Clapboard's recorder."
    )
    corrupt_count: int = Field(serialization_alias="damaged", description="The number of corrupt images.")
    decode_error: str | None = Field(
        serialization_alias="problem", description="Why the messages cannot be decoded, or null."
    )
    features: tuple[str, ...] = Field(default=(), description="The exported features that read the topic.")
    rate_hz: float | None = Field(default=None, description="The mean message rate.")
    max_interval_s: float | None = Field(
        default=None, serialization_alias="longest_silence_s", description="The longest time between two messages."
    )
    dropout_count: int | None = Field(
        default=None, serialization_alias="gaps", description="The number of intervals that exceed the gap limit."
    )
    clock_kind: str | None = Field(
        default=None, serialization_alias="clock", description="The kind of clock that the timestamps are on."
    )
    offset_ms: float | None = Field(
        default=None, description="The header timestamp minus the corrected time; positive if that clock is ahead."
    )
    drift_ms_per_s: float | None = Field(default=None, description="The rate at which that offset changes.")
    step_count: int | None = Field(
        default=None, serialization_alias="steps", description="The number of times that the clock jumped."
    )
    delay_ms: float | None = Field(
        default=None, description="The time from the corrected timestamp to the earliest arrivals."
    )


class Trial(_ResultModel):
    """The part of a policy in one take of a rollout."""

    checkpoints: list[Checkpoint] = Field(
        description="The checkpoints that had control, normally one. It is empty in a recording of Clapboard 0.1.0."
    )
    is_assisted: bool = Field(description="Whether the operator took control after the policy had started.")


class InspectedTake(_ResultModel):
    """One take, and what an export with default options does with it."""

    number: int = Field(description="The take's number within its recording.")
    start_s: float = Field(description="Seconds from the recording's first message, as in annotations.")
    duration_s: float = Field(description="The take's duration.")
    task: str | None = Field(description="The take's task, or null.")
    outcome: Outcome = Field(description="The take's outcome.")
    meta: dict[str, str] = Field(description="Those of `operator`, `robot_id` and `note` that are set.")
    is_accepted: bool = Field(
        serialization_alias="kept", description="Whether it becomes an episode. Without a rig, only its outcome counts."
    )
    reason: str | None = Field(description="Why it is excluded, in words, or null.")
    reason_code: ExclusionCode | None = Field(description="Why it is excluded, as a code, or null.")
    trial: Trial | None = Field(default=None, description="The part of a policy in it, or null if none had control.")


class GapSummary(_ResultModel):
    """One gap in an exported feature."""

    feature: str = Field(description="The feature that has no valid value.")
    kind: str = Field(description="`silence`, `frozen`, `publishers`, `lost_frames`, `corrupt` or `publishers`.")
    start_s: float = Field(description="Seconds from the recording's first message.")
    duration_s: float = Field(description="The gap's duration.")
    reason: str = Field(description="The gap in words.")


class Inspection(_ResultModel):
    """One recording."""

    name: str = Field(description="The recording's name.")
    path: str = Field(description="The recording's path.")
    duration_s: float = Field(description="The time from its first message to its last.")
    has_rig: bool = Field(description="Whether a rig was used. Without one, `latency` and `gaps` are empty.")
    topics: list[TopicSummary] = Field(description="Every recorded topic.")
    takes: list[InspectedTake] = Field(description="Every take, in time order.")
    warnings: list[str] = Field(serialization_alias="notes", description="What was corrected, ignored or uncertain.")
    latencies: dict[str, Latency] = Field(
        serialization_alias="latency", description="By camera, the latency that an export would subtract."
    )
    image_ages_ms: dict[str, float] = Field(
        description="By camera, the image age that an export would apply. It is empty unless the rig has `arrival` "
        "timing."
    )
    gaps: list[GapSummary] = Field(description="Every gap, whether or not it is in a take.")


class YieldSummary(_ResultModel):
    """The takes of all inspected recordings that have one value of a metadata key."""

    key: str = Field(description="`operator`, `robot_id` or `note`.")
    value: str | None = Field(description="The key's value, or null for the takes without one.")
    take_count: int = Field(serialization_alias="takes", description="The number of takes.")
    accepted_count: int = Field(serialization_alias="kept", description="The number that become episodes.")
    accepted_duration_s: float = Field(serialization_alias="kept_s", description="The total duration of those.")


class CheckpointSummary(_ResultModel):
    """The trials of one checkpoint in all inspected recordings."""

    path: str | None = Field(description="The checkpoint's directory, or null for the trials that name none.")
    digest: str | None = Field(description="The digest that identifies the checkpoint, or null.")
    trial_count: int = Field(description="The number of its takes that ended as a success or a failure.")
    success_count: int = Field(description="The number of those that succeeded without the operator's help.")
    assisted_count: int = Field(description="The number of those in which the operator took control.")
    uncounted_count: int = Field(
        description="The number of its other takes: discarded, unfinished, or shared with another checkpoint."
    )
    success_rate: float | None = Field(description="`success_count` over `trial_count`, or null without trials.")
    confidence_interval: tuple[float, float] | None = Field(description="The rate's 95% Wilson interval, or null.")


class InspectionReport(_ResultModel):
    """The output of `clapboard inspect --json`."""

    recordings: list[Inspection] = Field(description="Each recording that could be read.")
    yields: list[YieldSummary] = Field(serialization_alias="yield", description="Take counts by metadata value.")
    checkpoints: list[CheckpointSummary] = Field(description="The success rate of each checkpoint that had control.")
    errors: dict[str, str] = Field(
        serialization_alias="unreadable", description="By path, the error of each recording that could not be read."
    )
