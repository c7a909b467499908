"""The calibration file: camera latencies and intrinsics, keyed by feature name."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from clapboard.rig.base_model import ConfigSection

CALIBRATION_FORMAT_VERSION = 1
MAX_LATENCY_MS = 10_000

Milliseconds = Annotated[float, Field(ge=-MAX_LATENCY_MS, le=MAX_LATENCY_MS)]


class LatencyChange(ConfigSection):
    """A new latency that applies from one frame of a recording."""

    start_ns: int = Field(description="The clock-corrected timestamp of the first frame, in nanoseconds.")
    latency_ms: Milliseconds = Field(description="The latency from that frame on, in milliseconds.")


class Latency(ConfigSection):
    """The time from a camera's exposure to its timestamp, and the origin of that value."""

    latency_ms: Milliseconds = Field(
        description="The time from exposure to the clock-corrected timestamp, in milliseconds. It is negative if the "
        "timestamps are early. It is valid only for the timestamps that it was measured against."
    )
    uncertainty_ms: NonNegativeFloat | None = Field(
        default=None, description="The standard error of `latency_ms`, in milliseconds."
    )
    exposure_to_arrival_ms: Milliseconds | None = Field(
        default=None,
        description="The time from exposure to the earliest arrivals, in milliseconds. Unlike `latency_ms`, it stays "
        "valid when the driver's timestamp offset changes between runs.",
    )
    source: Literal["rig", "measured", "pooled", "calibration", "none"] = Field(
        default="calibration",
        description="Where the value comes from: the rig file, a measurement of one recording, a measurement pooled "
        "over several recordings, or a calibration file. `none` means that no latency is known or applied.",
    )
    note: str = Field(default="", description="The evidence for the value, or the reason that there is none, as text.")
    leader_offset_ms: NonNegativeFloat | None = Field(
        default=None,
        description="How much larger the latency is if the camera sees only the leader arm, in milliseconds. It is "
        "absent if the camera is known to see the follower.",
    )
    changes: tuple[LatencyChange, ...] | None = Field(
        default=None,
        description="The changes of latency during one recording, in order. `latency_ms` applies before the first. "
        "Datasets store them, and they have no effect in a calibration file.",
    )


class Calibration(ConfigSection):
    """The contents of a calibration file."""

    format_version: PositiveInt = Field(
        default=CALIBRATION_FORMAT_VERSION, description="The version of the file format. A newer version is rejected."
    )
    latency: dict[str, Latency] = Field(
        default_factory=dict, description="The latency of each camera, keyed by feature name."
    )
    command_lag_ms: float | None = Field(
        default=None,
        description="The time from a command to the resulting motion, in milliseconds. This is the robot's real "
        "behavior, so it is reported and never corrected.",
    )
    camera_info: dict[str, dict[str, Any]] = Field(
        default_factory=dict,
        description="The lens intrinsics of each camera, keyed by feature name, in the layout of a ROS camera_info "
        "YAML file. They apply to the images as published, before any crop or resize.",
    )
