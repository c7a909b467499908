"""The simulator's entry in the `devices` section of a rig file."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from clapboard.rig.base_model import ConfigSection

SimImageSide = Annotated[int, Field(ge=16, le=1920)]


class SimDevice(ConfigSection):
    """The PushCube simulator. Every key except `type`, `width` and `height` is also a ROS parameter of its node."""

    type: Literal["sim"] = Field(description="Selects the simulator node.")
    seed: NonNegativeInt = Field(default=0, description="The random seed for the scenes and the operator's motion.")
    operator: bool = Field(
        default=True,
        description="Whether the scripted operator moves the arm. If false, the arm follows `/sim/joint_command` in "
        "trials of `trial_s`.",
    )
    takes: PositiveInt | None = Field(
        default=None,
        description="The number of takes or trials after which the recording ends. By default there is no limit.",
    )
    trial_s: PositiveFloat = Field(
        default=6.0, description="The duration of each trial when `operator` is false, in seconds."
    )
    rest_s: PositiveFloat = Field(
        default=1.0,
        description="The pause between takes, in seconds. `--segment idle` needs more than 2 with default settings.",
    )
    camera_latency_ms: float = Field(
        default=0.0,
        ge=0,
        le=1000,
        description="How long after its exposure each image is stamped and published, in milliseconds.",
    )
    width: SimImageSide = Field(default=320, description="The image width of both cameras, in pixels.")
    height: SimImageSide = Field(default=240, description="The image height of both cameras, in pixels.")
