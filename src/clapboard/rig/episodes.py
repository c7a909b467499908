"""The `episodes` section of a rig file, which configures segmentation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from clapboard.common.files.user_files import build_validation_error
from clapboard.common.limits import MAX_EPISODE_DURATION_S
from clapboard.rig.base_model import ConfigSection, TopicName
from clapboard.rig.features import Source

SegmentationMode = Literal["marks", "annotations", "idle", "done", "whole"]


def _expand_topic_shorthand(value: Any) -> Any:
    """Accept a bare string as shorthand for `{topic: string}`."""
    return {"topic": value} if isinstance(value, str) else value


# A topic name, or a source that selects one field of the topic.
Signal = Annotated[Source, BeforeValidator(_expand_topic_shorthand)]


class JumpSignal(Source):
    """A source whose discontinuities end a take, such as an object's pose when a simulator resets."""

    by: PositiveFloat = Field(
        description="The take ends when any column changes by more than this between two consecutive messages, in "
        "the source's units."
    )


class IdleConfig(ConfigSection):
    """How motion is distinguished from rest, for `segment: idle` and `trim_idle`."""

    feature: str | None = Field(
        default=None,
        description="The feature to detect motion in. It defaults to `action`, or to `observation.state` if the rig "
        "has no recorded action.",
    )
    kind: Literal["position", "velocity"] | None = Field(
        default=None,
        description="How to interpret the feature. A `position` moves when it changes, and a `velocity` (or a delta) "
        "moves when it is not zero. By default this is inferred from the message type and the data.",
    )
    threshold: PositiveFloat | None = Field(
        default=None,
        description="The smallest speed that counts as motion, in the feature's units (per second, for positions). "
        "The default is 0.01, after columns in degrees are converted to radians.",
    )
    rest_s: float = Field(
        default=2.0,
        ge=0.1,
        le=MAX_EPISODE_DURATION_S,
        description="The duration of rest that ends a take, in seconds. A shorter pause stays inside its take.",
    )
    jump: JumpSignal | None = Field(
        default=None, description="A source whose discontinuities end the take immediately, without a rest."
    )


class SegmentationConfig(ConfigSection):
    """How recordings are segmented into takes. The options of `clapboard export` override these values."""

    segment: SegmentationMode | None = Field(
        default=None,
        description="The segmentation mode. The default is `annotations` if an annotation file is provided, `marks` "
        "for Clapboard's recordings and any bag with marks, and `whole` for other bags.",
    )
    mark_clock: Literal["shared", "foreign"] | None = Field(
        default=None,
        description="`shared` times each mark by its `stamp_ns`, however late it arrives. `foreign` means that its "
        "sender has another clock, and times it by its arrival. By default this is detected from the receive times.",
    )
    pre_roll_s: float = Field(
        default=0.0,
        ge=0,
        le=MAX_EPISODE_DURATION_S,
        description="The time added before each take, in seconds. Adjacent takes never overlap as a result.",
    )
    post_roll_s: float = Field(
        default=0.0,
        ge=0,
        le=MAX_EPISODE_DURATION_S,
        description="The time added after each take, in seconds. Adjacent takes never overlap as a result.",
    )
    min_length_s: NonNegativeFloat = Field(
        default=0.0,
        description="Takes shorter than this are excluded, in seconds. Under `segment: idle` the default is 0.5.",
    )
    max_length_s: PositiveFloat = Field(
        default=float(MAX_EPISODE_DURATION_S),
        le=MAX_EPISODE_DURATION_S,
        description="Takes longer than this are excluded, in seconds.",
    )
    trim_idle: bool = Field(
        default=False,
        description="Whether to trim each take to its first and last motion, before pre-roll and post-roll are added.",
    )
    max_pause_s: PositiveFloat | None = Field(
        default=None,
        le=MAX_EPISODE_DURATION_S,
        description="Pauses longer than this are cut out of a take, in seconds. Each remaining segment becomes an "
        "episode. By default no pause is cut.",
    )
    idle: IdleConfig = Field(default_factory=IdleConfig, description="The settings of motion detection.")
    task_topic: TopicName | None = Field(
        default=None,
        description="A topic that carries the task as text. A take with no task of its own gets the text that is "
        "current at its midpoint.",
    )
    subtask_topic: TopicName | None = Field(
        default=None,
        description="A topic that carries the current subtask as text. Each message acts as a `subtask` mark, and a "
        "blank one ends the subtask.",
    )
    done: Signal | None = Field(
        default=None,
        description="A topic or source whose flag ends a take when it becomes true, under `segment: done`.",
    )
    truncated: Signal | None = Field(
        default=None,
        description="A topic or source whose flag ends a take as failed when it becomes true, under `segment: done`.",
    )
    reset: Signal | None = Field(
        default=None, description="A topic or source whose flag starts a take, under `segment: done`."
    )
    success: Signal | None = Field(
        default=None,
        description="A topic or source whose last value in a take decides whether the take succeeded, under "
        "`segment: done`, `idle` or `whole`. A take with no value fails.",
    )
    reward: Signal | None = Field(
        default=None, description="A topic or source of rewards, which are stored with their take in every mode."
    )

    @model_validator(mode="after")
    def _validate_length_limits(self) -> "SegmentationConfig":
        if self.min_length_s > self.max_length_s:
            raise build_validation_error(
                f"{self.min_length_s:g} is over max_length_s ({self.max_length_s:g}), so every take would be excluded. "
                "Lower it",
                "min_length_s",
            )
        return self

    def get_topics(self) -> tuple[str, ...]:
        """Return the topics that segmentation reads, which the recorder must therefore record."""
        sources = (self.done, self.truncated, self.reset, self.success, self.reward, self.idle.jump)
        topics = [self.task_topic, self.subtask_topic, *(source.topic for source in sources if source)]
        return tuple(dict.fromkeys(topic for topic in topics if topic))
