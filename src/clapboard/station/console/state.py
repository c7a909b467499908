"""The messages that consoles exchange, as JSON in a std_msgs/String.

One console of a station is the primary: it evaluates takes, sends marks and publishes `ConsoleState`. The others
display that state and send it a `ConsoleRequest` for each key press, so no mark is sent twice.

`parse_state` is public API, so the attributes of the state are spelled like its JSON keys.
"""

import json
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from clapboard.errors import ClapboardError, require_known_version

# Relative names, which resolve in the station's namespace.
CONSOLE_STATE_TOPIC = "clapboard/console"
CONSOLE_REQUEST_TOPIC = "clapboard/console/requests"
STATE_FORMAT_VERSION = 1
# Every field has a default, so these keys are what distinguishes a state from other JSON objects.
REQUIRED_STATE_KEYS = ("takes", "streams", "cues")

Phase = Literal["waiting", "blocked", "ready", "recording", "stopped"]
TakeStatus = Literal["open", "checking", "good", "redo", "failed", "discarded", "unfinished"]
Cue = Literal["start", "stop", "discard", "trouble", "done"]
RequestAction = Literal[
    "start", "force_start", "stop", "fail", "discard", "next", "previous", "task", "operator", "robot_id", "note",
    "step", "reset_views", "refused",
]  # fmt: skip


class NumberedCue(NamedTuple):
    """A sound to play. `sequence_number` increases by one per cue, so a console can tell which cues are new."""

    sequence_number: int
    cue: Cue


class _Message(BaseModel):
    # Unknown keys are ignored, so that a later release can add some.
    model_config = ConfigDict(frozen=True, populate_by_name=True)


class TakeSummary(_Message):
    """One take of the recording."""

    number: int = Field(description="Index of the take in the recording, from 0, as export numbers it.")
    task: str = Field(description="The take's task. Empty if it has none.")
    duration_s: float = Field(description="Duration in seconds, rounded to 0.1 s.")
    verdict: TakeStatus = Field(
        description="`good` if export will accept the take, `redo` if export will exclude it, and `checking` until "
        "that is known. The other values come from the take's marks."
    )
    reason: str = Field(default="", description="For `redo`, why export will exclude it. For `good`, any warning.")


class StreamSummary(_Message):
    """One feature topic, measured from the messages that have been written to the recording."""

    topic: str = Field(description="The topic's name in the recording.")
    rate_hz: float = Field(default=0.0, description="Message rate over the last 2 s.")
    age_s: float | None = Field(default=None, description="Age of the last message. Null before the first message.")
    lost: int = Field(default=0, description="Number of messages lost since the recording started.")
    ok: bool = Field(default=False, description="False while the topic has timed out or is frozen.")


class ConsoleState(_Message):
    """Everything that a console displays. The primary console publishes it on `clapboard/console`."""

    keeper: str = Field(default="", description="Id of the primary console. The station's own is `0 station`.")
    folder: str = Field(default="", description="The recording directory, on the recorder's computer.")
    state: Phase = Field(
        default="waiting",
        description="`waiting` while the nodes start, `blocked` while no take may start, `ready`, `recording` while "
        "a take is open, or `stopped` once the recorder has stopped.",
    )
    task: str = Field(default="", description="The task of the open take, or else of the next take.")
    task_kept: int = Field(default=0, description="Number of good takes of `task`.")
    task_target: int | None = Field(default=None, description="Number of good takes that `task` requires, if set.")
    subtask: str = Field(
        default="", description="The subtask of the open take, or else the first of the next take. Empty if none."
    )
    step_number: int | None = Field(
        default=None, description="The last step of `task` that was reached, from 1. Null if the rig lists no steps."
    )
    step_count: int = Field(default=0, description="Number of steps that the rig lists for `task`.")
    elapsed_s: float = Field(default=0.0, description="Duration of the open take so far. 0 between takes.")
    kept: int = Field(default=0, description="Number of good takes in the recording.")
    target: int | None = Field(default=None, description="Number of good takes that the session requires, if set.")
    meta: dict[str, str] = Field(default_factory=dict, description="The current `operator`, `robot_id` and `note`.")
    takes: list[TakeSummary] = Field(default_factory=list, description="The last 20 takes, oldest first.")
    streams: list[StreamSummary] = Field(default_factory=list, description="One entry per feature topic.")
    disk_seconds_left: float | None = Field(
        default=None, description="Time until the disk is full at the current data rate. Null if unknown."
    )
    alerts: list[str] = Field(default_factory=list, description="Current faults that the operator must act on.")
    warnings: list[str] = Field(default_factory=list, description="Current warnings of devices and reference views.")
    notice: str = Field(default="", description="The response to the last request. Cleared after 6 s.")
    arms: dict[str, str] = Field(default_factory=dict, description="The mode of each follower arm, by device name.")
    driver: str = Field(
        default="", description="In a rollout, the control source: `nobody`, `policy` or `operator`. Otherwise empty."
    )
    cues: list[NumberedCue] = Field(
        default_factory=list, description="The last 4 sounds, each as `[sequence number, cue]`."
    )


class ConsoleRequest(_Message):
    """A request to the primary console, on `clapboard/console/requests`."""

    action: RequestAction = Field(description="What to do. `refused` only reports a rejected pedal press.")
    text: str = Field(default="", description="The new task, operator, robot id or note; for `refused`, the reason.")
    recipient: str = Field(
        default="",
        validation_alias="to",
        serialization_alias="to",
        description="Id of the primary console that should act. Empty for any.",
    )


def encode_state(state: ConsoleState) -> str:
    """Return `state` as JSON, with its format version."""
    return json.dumps({"format_version": STATE_FORMAT_VERSION, **state.model_dump()})


def parse_state(text: str) -> ConsoleState:
    """Parse a message of `clapboard/console`. Raises ClapboardError if `text` is invalid or of a later format."""
    try:
        content = json.loads(text)
        require_known_version(content["format_version"], STATE_FORMAT_VERSION, "The console's state")
        if all(key in content for key in REQUIRED_STATE_KEYS):
            return ConsoleState.model_validate(content)
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise ClapboardError(f"{text[:80]!r} is not a console state.", f"Only consoles may publish {CONSOLE_STATE_TOPIC}.")


def encode_request(request: ConsoleRequest) -> str:
    """Return `request` as JSON."""
    return json.dumps(request.model_dump(by_alias=True))


def parse_request(text: str) -> ConsoleRequest:
    """Parse a message of `clapboard/console/requests`. Raises ClapboardError if `text` is invalid."""
    try:
        return ConsoleRequest.model_validate(json.loads(text))
    except (ValueError, RecursionError):
        raise ClapboardError(
            f"Ignored {text[:80]!r} on {CONSOLE_REQUEST_TOPIC}.", "Publish marks on clapboard/marks instead."
        ) from None
