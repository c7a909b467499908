"""The `gaps`, `recorder` and `console` sections of a rig file."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, StringConstraints, model_validator

from clapboard.common.arrays import NS_PER_S
from clapboard.common.files.user_files import build_validation_error
from clapboard.rig.base_model import ConfigSection
from clapboard.rig.features import Camera, TopicTimingConfig

MAX_TASK_COUNT = 10_000
MAX_TASK_LENGTH = 2000
MAX_STEP_COUNT = 1000

TakeCount = Annotated[int, Field(ge=1, le=1_000_000)]
Instruction = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_TASK_LENGTH)]


class GapLimits(ConfigSection):
    """The dropouts and frame loss that a take can contain without having a gap."""

    camera_s: PositiveFloat = Field(
        default=0.25,
        description="The longest allowed interval between a camera's frames, in seconds. It also limits how long an "
        "image can stay frozen while the robot moves.",
    )
    stream_s: PositiveFloat = Field(
        default=0.1, description="The longest allowed interval between a numeric source's messages, in seconds."
    )
    periods: PositiveFloat = Field(
        default=3.0,
        description="The longest allowed interval, in periods of the stream itself. It applies to slow streams, for "
        "which it is longer than `camera_s` or `stream_s`.",
    )
    lost_fraction: float = Field(
        default=0.05,
        ge=0,
        le=1,
        description="The largest fraction of a camera's frames in a take that can be missing or corrupt.",
    )

    def compute_timeout_ns(self, config: TopicTimingConfig, period_ns: float = 0.0) -> int:
        """Return the longest interval between messages of the camera or source `config` that is not a dropout.

        This is the topic's `max_gap_s` if it has one. Otherwise it is `camera_s` or `stream_s`, or `periods` times
        `period_ns` if that is longer. Pass 0 for `period_ns` if the stream's period is unknown.
        """
        if config.max_gap_s:
            return round(config.max_gap_s * NS_PER_S)
        min_timeout_s = self.camera_s if isinstance(config, Camera) else self.stream_s
        return round(max(min_timeout_s * NS_PER_S, self.periods * period_ns))


class RecorderSettings(ConfigSection):
    """The recorder's limits on file size, memory and disk space."""

    split_gb: float = Field(
        default=4.0, ge=0.001, le=1e6, description="The file size at which the recorder starts a new file, in GB."
    )
    buffer_mb: float = Field(
        default=1000,
        ge=1,
        le=1e6,
        description="The amount of data that is buffered in memory while the disk stalls, in MB. Beyond it, images "
        "are dropped first and marks last. The default holds four seconds of three raw 720p cameras.",
    )
    min_free_gb: float = Field(
        default=0.25, ge=0, le=1e6, description="The free disk space at which the recorder stops, in GB."
    )


class TaskEntry(ConfigSection):
    """One entry of the console's task list."""

    task: Instruction = Field(description="The instruction that labels the takes.")
    steps: tuple[Instruction, ...] = Field(
        default=(),
        max_length=MAX_STEP_COUNT,
        description="The task's subtasks, in order. A take starts with the first, and a pedal or a key moves to the "
        "next.",
    )
    takes: TakeCount | None = Field(
        default=None,
        description="The number of accepted takes after which the console advances to the next task. It defaults to "
        "`takes_per_task`.",
    )


def _expand_task_shorthand(value: Any) -> Any:
    """Accept a bare string as shorthand for `{task: string}`."""
    return value if isinstance(value, dict | TaskEntry) else {"task": value}


class ConsoleSettings(ConfigSection):
    """The tasks and take counts that the console shows to the operator."""

    tasks: tuple[Annotated[TaskEntry, BeforeValidator(_expand_task_shorthand)], ...] = Field(
        default=(),
        max_length=MAX_TASK_COUNT,
        description="The tasks to record, in order. Each is an instruction, or a mapping with `task`, `takes` and "
        "`steps`.",
    )
    takes_per_task: TakeCount | None = Field(
        default=None,
        description="The number of accepted takes to record for each task that has no `takes`. With neither, the "
        "task changes only when the operator presses a key.",
    )
    target: TakeCount | None = Field(
        default=None, description="The total number of accepted takes to record. It defaults to the sum over the tasks."
    )
    sounds: bool = Field(default=True, description="Whether the console plays sounds for takes and alerts.")

    @model_validator(mode="after")
    def _validate_unique_tasks(self) -> "ConsoleSettings":
        tasks = set()
        for entry in self.tasks:
            if entry.task in tasks:
                raise build_validation_error(f"'{entry.task}' is listed twice. List it once, with more takes", "tasks")
            tasks.add(entry.task)
        return self

    @property
    def quotas(self) -> dict[str, int | None]:
        """The number of accepted takes required for each task, in list order. None means no quota."""
        return {entry.task: entry.takes or self.takes_per_task for entry in self.tasks}

    @property
    def steps_by_task(self) -> dict[str, tuple[str, ...]]:
        """The steps of each task that has any."""
        return {entry.task: entry.steps for entry in self.tasks if entry.steps}
