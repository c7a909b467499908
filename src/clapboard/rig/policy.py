"""The `policy` section of a rig file: the limits within which a policy can command the robot."""

import re
from typing import Annotated

from pydantic import Field, PositiveFloat, field_validator, model_validator

from clapboard.rig.base_model import ConfigSection, TopicName
from clapboard.rig.features import Source

# The default ramp speed, as a fraction of max_speed.
DEFAULT_RAMP_FRACTION = 0.2


class ActionLimit(ConfigSection):
    """The limits of one action column, in the dataset's units.

    Exactly one of `max_speed` and `max_acceleration` is required. The choice declares the column a position or a
    velocity, which the message type cannot do for an unnamed array.
    """

    min: float = Field(
        description="The lower bound that commands are clipped to, including the operator's, in the dataset's units."
    )
    max: float = Field(
        description="The upper bound that commands are clipped to, including the operator's, in the dataset's units."
    )
    max_speed: PositiveFloat | None = Field(
        default=None,
        description="The largest rate of change, in the dataset's units per second. It declares the column a "
        "position, which is held when commands stop.",
    )
    max_acceleration: PositiveFloat | None = Field(
        default=None,
        description="The largest rate of change, in the dataset's units per second. It declares the column a "
        "velocity, which is set to zero immediately when commands stop.",
    )
    ramp_speed: PositiveFloat | None = Field(
        default=None,
        description="The speed of a position from a handover until it reaches its command, in the dataset's units per "
        "second. It defaults to one fifth of `max_speed`.",
    )
    state: str | None = Field(
        default=None,
        description="The column of `observation.state` that measures this position, where a ramp starts. It defaults "
        "to the column of the same name. If there is none, the ramp starts from the source's `initial`.",
    )

    @model_validator(mode="after")
    def _validate_limits(self) -> "ActionLimit":
        if self.min >= self.max:
            raise ValueError(f"'min' is {self.min:g} and 'max' {self.max:g}. Make 'min' the smaller")
        if (self.max_speed is None) == (self.max_acceleration is None):
            raise ValueError("give either 'max_speed', for a position, or 'max_acceleration', for a velocity")
        if self.max_acceleration and (self.ramp_speed or self.state):
            raise ValueError("'ramp_speed' and 'state' are for positions. Remove them from a velocity")
        return self


class PoseLimit(ConfigSection):
    """The limits of one end effector, in meters, radians and seconds, whatever the dataset's units are."""

    min: tuple[float, float, float] | None = Field(
        default=None,
        description="The lower corner of the workspace, as [x, y, z] in the frame of the measured pose. It is required "
        "unless the command is a twist and `observation.state` has no pose.",
    )
    max: tuple[float, float, float] | None = Field(default=None, description="The upper corner of the workspace.")
    max_speed: PositiveFloat = Field(description="The largest linear speed, in any direction.")
    max_angular_speed: PositiveFloat = Field(description="The largest angular speed, about any axis.")
    max_acceleration: PositiveFloat | None = Field(
        default=None, description="The largest linear acceleration. A twist requires it, and a pose must not have it."
    )
    max_angular_acceleration: PositiveFloat | None = Field(
        default=None, description="The largest angular acceleration. It is given together with `max_acceleration`."
    )
    response_s: PositiveFloat = Field(
        default=0.4,
        description="The time constant with which a twist approaches a target pose or the workspace's boundary. With "
        "less than four times the robot's delay, it can overshoot.",
    )
    state: str | None = Field(
        default=None,
        description="The child frame or the topic of the pose in `observation.state` that measures this end effector. "
        "By default, the state's poses are paired with the commands in order.",
    )

    @model_validator(mode="after")
    def _validate_limits(self) -> "PoseLimit":
        for first_key, second_key in (("min", "max"), ("max_acceleration", "max_angular_acceleration")):
            if (getattr(self, first_key) is None) != (getattr(self, second_key) is None):
                raise ValueError(f"give both '{first_key}' and '{second_key}', or neither")
        for axis, lower, upper in zip("xyz", self.min or (), self.max or (), strict=False):
            if lower >= upper:
                raise ValueError(f"'min' is {lower:g} and 'max' {upper:g} along {axis}. Make 'min' the smaller")
        return self


class CommandMessage(ConfigSection):
    """The format of the messages on one command topic."""

    type: str | None = Field(
        default=None,
        description="The ROS message type, such as `trajectory_msgs/JointTrajectory`. It defaults to `JointState` for "
        "a source with `joints`, to `Float64MultiArray` for one with `fields: [data]`, and to `PoseStamped` for an "
        "absolute pose.",
    )
    frame_id: str = Field(
        default="",
        description="The value of `header.frame_id`, for types that have a header. A pose or a twist requires it, "
        "unless the state's pose has `tf`.",
    )

    @field_validator("type")
    @classmethod
    def _normalize_type(cls, type_name: str) -> str:
        return re.sub(r"^(\w+)/(\w+)$", r"\1/msg/\2", type_name)


class PolicySettings(ConfigSection):
    """The limits, command topics and timeouts of a rollout."""

    limits: dict[str, ActionLimit] = Field(
        default_factory=dict,
        description="The limits of each column of `action`, keyed by column name. All but those of a pose need one.",
    )
    poses: dict[TopicName, PoseLimit] = Field(
        default_factory=dict, description="The limits of each pose of `action`, keyed by its command topic."
    )
    commands: Annotated[tuple[Source, ...], Field(min_length=1)] | None = Field(
        default=None,
        description="The topics and fields that actions are published to, written like a feature's sources. They "
        "default to the sources of `action`. Set this if the action is recorded from a topic that is not the robot's "
        "command topic.",
    )
    messages: dict[TopicName, CommandMessage] = Field(
        default_factory=dict, description="The message format of each command topic, keyed by topic."
    )
    rate_hz: float = Field(default=100, ge=10, le=500, description="The rate at which commands are published, in Hz.")
    stale_s: float = Field(
        default=0.25,
        ge=0.02,
        le=10,
        description="The time without a command after which the robot holds still, in seconds. It resumes on a ramp "
        "when commands return.",
    )
    disarm_timeout_s: float = Field(
        default=2.0,
        ge=0.02,
        le=600,
        alias="give_up_s",
        description="The time without a command after which the rollout pauses and must be armed again, in seconds. "
        "It must be at least `stale_s`, and should exceed the duration of one inference.",
    )
    max_age_s: float = Field(
        default=0.5,
        ge=0.02,
        le=600,
        description="The age above which a row is not passed to the policy, in seconds. It includes camera latency.",
    )
    blend_s: float = Field(
        default=0.2,
        ge=0,
        le=10,
        description="The minimum duration of the transition from one chunk of actions to the next, in seconds. The "
        "transition lasts at least the camera latency plus the inference time. A longer one is smoother, and reacts "
        "later. 0 disables blending. It does not apply to a policy that uses real-time chunking.",
    )

    @model_validator(mode="after")
    def _validate_timeouts(self) -> "PolicySettings":
        if self.disarm_timeout_s < self.stale_s:
            raise ValueError(
                f"'give_up_s' is shorter than 'stale_s' ({self.disarm_timeout_s:g} < {self.stale_s:g}). Raise it"
            )
        return self
