"""The JSON that the review page reads. Times are seconds from the recording's first message.

The page throws when it reads a key that is absent, so every key is always present.
"""

from typing import TypedDict


class IntervalJson(TypedDict):
    """An interval that includes both ends."""

    start_s: float
    end_s: float


class GapJson(IntervalJson):
    """A gap in a stream, or in a follower's tracking."""

    message: str


class FindingJson(IntervalJson):
    """A warning or an error from the checks of one take."""

    severity: str
    message: str
    advice: str


class TakeCheckJson(TypedDict):
    """The result of checking one take."""

    findings: list[FindingJson]
    # The root mean square, in joint ranges per cubic second. None if the take is too short or has no joint positions.
    jerk: float | None


class ExclusionJson(TypedDict):
    """Why all or part of a take is not exported."""

    # The value of an ExclusionCode, or "no_task".
    code: str
    message: str


class SubtaskJson(IntervalJson):
    """A subtask, which ends where the next one starts. An empty `name` is an unlabeled interval."""

    # Into `Take.subtasks`.
    index: int
    name: str


class TaskStepsJson(TypedDict):
    """The steps that the rig lists for a task."""

    task: str
    steps: list[str]


class TakeJson(IntervalJson):
    """A take, and what export does with it."""

    number: int
    task: str | None
    outcome: str
    is_corrected: bool
    episode_count: int
    exclusions: list[ExclusionJson]
    subtasks: list[SubtaskJson]


class CameraJson(TypedDict):
    """A camera, with its image size after cropping and resizing."""

    feature: str
    width: int
    height: int
    dropout_timeout_s: float


class RecordingSummary(IntervalJson):
    """Everything that the page shows of a recording, except its images, plots and findings."""

    fps: float
    cameras: list[CameraJson]
    gaps: list[GapJson]
    # Identifies the content of the corrections file.
    revision: str
    takes: list[TakeJson]
    task_steps: list[TaskStepsJson]
    warnings: list[str]


class BoundaryJson(TypedDict):
    """A time at which a subtask probably starts."""

    time_s: float
    # "gripper" or "pause".
    kind: str


class TakeEventsJson(TypedDict):
    """The proposed subtask boundaries of one take, and all of its gripper events, by which a copy is aligned."""

    boundaries: list[BoundaryJson]
    gripper_events_s: list[float]


class ProposalsJson(TypedDict):
    """The takes that idle segmentation finds with a minimum rest of `rest_s`."""

    rest_s: float
    intervals: list[IntervalJson]
