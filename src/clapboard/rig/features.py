"""The `features` section of a rig file: each feature is a camera, or one or more numeric sources."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from clapboard.common.limits import MAX_IMAGE_SIDE
from clapboard.common.names import ACTION
from clapboard.errors import ClapboardError
from clapboard.rig.base_model import ConfigSection, TopicName
from clapboard.rig.calibration import Milliseconds
from clapboard.rig.poses import JOINT_STATES_TOPIC, TF_TOPIC, DeltaFrame, FramePair, RotationForm, classify_urdf

ResamplingMethod = Literal["linear", "nearest", "previous", "mean", "peak"]
# One number for all columns, or one number per column.
PerColumn = float | tuple[float, ...]
NameList = Annotated[tuple[str, ...], Field(min_length=1)]

MAX_SAMPLES_PER_ROW = 1000

ImageSide = Annotated[int, Field(ge=2, le=MAX_IMAGE_SIDE)]
UNIT_CONVERSION_FACTORS = {
    "rad_to_deg": 180 / math.pi,
    "deg_to_rad": math.pi / 180,
    "m_to_mm": 1000.0,
    "mm_to_m": 0.001,
}


class InitialCommand(ConfigSection):
    """Selects a command's value before its first message by a joint's first measured position in each recording."""

    joint: str = Field(description="The joint's name, or that of its column in `observation.state`.")
    commands: tuple[float, ...] = Field(min_length=1, description="The possible values, in the dataset's units.")
    positions: tuple[float, ...] = Field(description="The joint's position under each command, in the dataset's units.")
    tolerance: PositiveFloat = Field(
        description="The greatest distance from the nearest of `positions`. Beyond it, there is no initial value."
    )

    @model_validator(mode="after")
    def _validate_lengths(self) -> "InitialCommand":
        if len(self.commands) != len(self.positions):
            raise ValueError(f"there are {len(self.commands)} commands and {len(self.positions)} positions")
        return self

    def select_command(self, position: float) -> float | None:
        """Return the command whose position is nearest to `position`, or None if none is within `tolerance`."""
        distance, command = min(zip((abs(other - position) for other in self.positions), self.commands, strict=True))
        return command if distance <= self.tolerance else None


class TopicTimingConfig(ConfigSection):
    """A topic and its timing. Timing keys that are omitted are inferred from the recording."""

    topic: TopicName = Field(
        description="The ROS topic. A name without a leading slash is relative to the station's namespace."
    )
    stamp: Literal["header", "receive"] | None = Field(
        default=None,
        description="Whether messages are timed by `header.stamp` or by their receive time. By default the header is "
        "used unless its timestamps are missing, mostly repeated or decreasing.",
    )
    clock: Literal["shared", "foreign"] | None = Field(
        default=None,
        description="`shared` means that the timestamps come from the recorder's clock, and they are never corrected. "
        "`foreign` means that they come from another clock, whose offset and drift are fitted and removed. By default "
        "this is detected from the receive times.",
    )
    latency_ms: Milliseconds | None = Field(
        default=None,
        description="The time from capture to the timestamp, in milliseconds. It is subtracted after the clock is "
        "corrected. For a camera it overrides the measured and the calibrated latency.",
    )
    max_gap_s: PositiveFloat | None = Field(
        default=None,
        description="The longest allowed interval between messages, in seconds. For this topic it replaces "
        "`camera_s`, `stream_s` and `periods` of the `gaps` section.",
    )


class Size(ConfigSection):
    """The size of an image."""

    width: ImageSide = Field(description="The width, in pixels.")
    height: ImageSide = Field(description="The height, in pixels.")


class Crop(Size):
    """A rectangle in the published image."""

    x: NonNegativeInt = Field(default=0, description="The distance from the image's left edge, in pixels.")
    y: NonNegativeInt = Field(default=0, description="The distance from the image's top edge, in pixels.")


class Camera(TopicTimingConfig):
    """An image topic. Its images are cropped, then rotated, then resized."""

    crop: Crop | None = Field(
        default=None, description="The rectangle to keep, in pixels of the published image. It is applied first."
    )
    rotate: Literal[0, 90, 180, 270] = Field(
        default=0, description="The clockwise rotation, in degrees. It is applied after `crop`."
    )
    resize: Size | None = Field(
        default=None,
        description="The output size, which is applied last. An odd side is rounded down, as video requires. Color is "
        "averaged, and depth takes the nearest pixel.",
    )


class Source(TopicTimingConfig):
    """Numeric columns from one topic. With neither `joints` nor `fields`, the message type's defaults are read."""

    joints: NameList | None = Field(
        default=None,
        description="The joints to read, in column order. They are matched by name in every message, and can come "
        "from several publishers on the topic.",
    )
    field: Literal["position", "velocity", "effort"] = Field(
        default="position", description="The quantity to read for each joint."
    )
    fields: NameList | None = Field(
        default=None,
        description="The paths of the message fields to read, such as `pose.position.x`, `data[0:6]` or "
        "`transforms[tool0].transform`. With `joints`, a path names the array that holds the joints' values.",
    )
    names: NameList | None = Field(
        default=None,
        description="The column names in the dataset. They default to the joint or field names, and are required "
        "for arrays that have no names, such as `Float64MultiArray`.",
    )
    convert: Literal["rad_to_deg", "deg_to_rad", "m_to_mm", "mm_to_m"] | None = Field(
        default=None, description="A unit conversion, which is applied before `scale` and `offset`."
    )
    scale: PerColumn = Field(
        default=1.0, description="The factor that multiplies each value, as one number or one per column."
    )
    offset: PerColumn = Field(
        default=0.0,
        description="The amount added after `scale`, in the dataset's units, as one number or one per column.",
    )
    method: ResamplingMethod | None = Field(
        default=None,
        description="How a row's value is computed from the messages. `linear`, `nearest` and `previous` give the "
        "value at the row's time. `mean` is the average, and `peak` the value of largest magnitude, over the row "
        "period that ends at that time. The default is `previous` for actions, `mean` for forces, torques and IMU "
        "data that are faster than the rows, and `linear` for other features.",
    )
    samples_per_row: int = Field(
        default=1,
        ge=1,
        le=MAX_SAMPLES_PER_ROW,
        description="The number of evenly spaced samples in each row, of which the last is at the row's time. Each "
        "adds one set of columns, oldest first. `method` applies to each sample's fraction of the row period.",
    )
    threshold: PerColumn | None = Field(
        default=None,
        description="Makes the resampled value 1 above this level and 0 otherwise, as one number or one per column. "
        "It is compared after `convert`. `scale` and `offset` then apply to the 0 or 1.",
    )
    wrap: PerColumn | None = Field(
        default=None,
        description="The period of an angle that wraps, in the dataset's units (such as 360), as one number or one "
        "per column. The angle is interpolated along the shorter arc. Use 0 for a column that does not wrap. By "
        "default, a period of one turn in radians or degrees is detected from the data.",
    )
    on_silence: Literal["gap", "hold", "zero"] = Field(
        default="gap",
        description="What a dropout means. `gap` makes it a gap in the take. `hold` keeps the last value, even one "
        "from before the take, and suits a topic that is published only on change. `zero` sets the value to 0 once "
        "the dropout exceeds the gap limit, and suits a velocity command.",
    )
    initial: PerColumn | Literal["state"] | InitialCommand | None = Field(
        default=None,
        description="The value before the first message, in the dataset's units, as one number or one per column. "
        "`state` takes the first measured position of the same joint in `observation.state`, and suits a command in "
        "the joint's own unit. It is the default for held `GripperCommand` goals. For one command in another unit, "
        "give `joint`, `commands`, `positions` and `tolerance`.",
    )
    tf: FramePair | None = Field(
        default=None,
        description="Reads the pose of `child` in `parent`, through any chain of transforms. `topic` then defaults to "
        "`/tf`, and the static transforms come from the same name with `_static` appended.",
    )
    urdf: str | None = Field(
        default=None,
        min_length=1,
        description="Computes the `tf` pose by forward kinematics, from the joints on `topic`, which then defaults to "
        "`/joint_states`. It is a topic such as `/robot_description`, a file relative to the rig file, or XML text.",
    )
    rotation: RotationForm | None = Field(
        default=None,
        description="Reads the message's pose as x, y and z, followed by the rotation in this form. With `tf` or "
        "`delta`, the default is `quaternion`, in the order x, y, z, w.",
    )
    rotation_reference: tuple[float, float, float, float] | None = Field(
        default=None,
        description="A typical orientation, as a quaternion in the order x, y, z, w. Of the equivalent values for a "
        "rotation, each episode starts with the one nearest to it. The default is taken from the first recording.",
    )
    delta: DeltaFrame | None = Field(
        default=None,
        description="Makes an action's pose a step from the same row's state, in the base frame or in the tool's. A "
        "twist in that frame is integrated over the row.",
    )

    @model_validator(mode="before")
    @classmethod
    def _set_default_topic(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("topic") is None and (data.get("tf") or data.get("urdf")):
            return data | {"topic": JOINT_STATES_TOPIC if data.get("urdf") else TF_TOPIC}
        return data

    @model_validator(mode="after")
    def _validate_pose(self) -> "Source":
        """Reject `urdf` without `tf`, a zero `rotation_reference`, and keys that do not apply to a pose."""
        if self.urdf and not self.tf:
            raise ValueError("'urdf' needs two links. Add them as in 'tf: {parent: base_link, child: tool0}'")
        if self.rotation_reference is not None and not any(self.rotation_reference):
            raise ValueError("'rotation_reference' is all zeros. Give a quaternion, such as [1, 0, 0, 0]")
        if not self.is_pose:
            return self
        is_set_by_key = {
            **{key: getattr(self, key) is not None for key in ("joints", "wrap", "initial", "threshold")},
            "fields": bool(self.fields and self.tf),
            "samples_per_row": self.samples_per_row != 1,
            f"field: {self.field}": self.field != "position",
            f"method: {self.method}": self.method in ("mean", "peak"),
            "convert: deg_to_rad": self.convert == "deg_to_rad" and not self.urdf,
        }
        if key := next((key for key, is_set in is_set_by_key.items() if is_set), None):
            raise ValueError(f"'{key}' does not apply to a pose. Remove it, or give it a source of its own")
        return self

    @property
    def is_pose(self) -> bool:
        """Whether the columns are computed from a pose or a twist, and not copied from the message."""
        return bool(self.tf or self.rotation or self.delta)

    @property
    def description_topic(self) -> str | None:
        """The latched topic with the URDF or the static transforms of a `tf` source. None if it needs neither."""
        if self.urdf:
            return self.urdf if classify_urdf(self.urdf) == "topic" else None
        return f"{self.topic}_static" if self.tf else None

    @model_validator(mode="after")
    def _validate_columns(self) -> "Source":
        _validate_column_names(self.joints, self.names)
        if columns := self.names or self.joints:
            try:
                for key in ("scale", "offset", "wrap", "initial", "threshold"):
                    self.get_column_values(key, len(columns))
            except ClapboardError as error:
                raise ValueError(str(error)) from None
        return self

    def get_column_values(self, key: str, column_count: int) -> tuple[float, ...] | None:
        """Return the setting `key` (such as `scale`, `wrap` or `initial`) as one number per column.

        Returns None if it is unset or comes from the state. Raises ClapboardError for a list of another length.
        """
        value = getattr(self, key)
        return _expand_setting(
            None if value == "state" or isinstance(value, InitialCommand) else value,
            column_count,
            f"'{key}' of {self.topic}",
        )

    def get_conversion(self, column_count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return per-column (factors, offsets) such that dataset value = message value * factor + offset.

        With `threshold`, this is only the unit conversion, since `scale` and `offset` apply after the comparison.
        """
        unit_factor = UNIT_CONVERSION_FACTORS[self.convert] if self.convert else 1.0
        if self.threshold is not None:
            return (unit_factor,) * column_count, (0.0,) * column_count
        factors = tuple(unit_factor * scale for scale in self.get_column_values("scale", column_count) or ())
        return factors, self.get_column_values("offset", column_count) or ()


class NextState(ConfigSection):
    """Action columns that have no command topic, such as those of a hand-guided arm or of a gripper."""

    from_: Literal["next_state"] = Field(
        alias="from", description="Each row's value is the `observation.state` of the following row."
    )
    joints: NameList | None = Field(
        default=None,
        description="The columns of `observation.state` to use, by column name or joint name. The default is all.",
    )
    names: NameList | None = Field(
        default=None, description="The column names in the dataset. They default to those of the state."
    )
    delta: DeltaFrame | None = Field(
        default=None,
        description="Makes each of the state's poses the step to the next row, in the base frame or in the tool's.",
    )
    threshold: PerColumn | None = Field(
        default=None,
        description="Makes the value 1 above this level and 0 otherwise, in the state's units, as one number or one "
        "per column.",
    )
    scale: PerColumn = Field(
        default=1.0,
        description="The factor that multiplies each value after `threshold`, as one number or one per column.",
    )
    offset: PerColumn = Field(
        default=0.0, description="The amount added after `scale`, as one number or one per column."
    )

    @model_validator(mode="after")
    def _validate_columns(self) -> "NextState":
        _validate_column_names(self.joints, self.names)
        return self

    def get_column_values(self, key: str, column_count: int) -> tuple[float, ...] | None:
        """Return the setting `key` (`threshold`, `scale` or `offset`) as `Source.get_column_values` does."""
        return _expand_setting(getattr(self, key), column_count, f"'{key}' of next_state")


def _validate_column_names(joints: tuple[str, ...] | None, names: tuple[str, ...] | None) -> None:
    """Raise ValueError if `joints` or `names` has a duplicate, or if their lengths differ."""
    for key, entries in (("joints", joints), ("names", names)):
        if entries and len(set(entries)) < len(entries):
            duplicate = next(name for name in entries if entries.count(name) > 1)
            raise ValueError(f"'{key}' lists '{duplicate}' twice. Remove one")
    if joints and names and len(joints) != len(names):
        raise ValueError(f"{len(names)} names for {len(joints)} joints. Give one name per joint")


def _expand_setting(value: PerColumn | None, column_count: int, label: str) -> tuple[float, ...] | None:
    """Return `value` as `column_count` numbers, or None if it is None. `label` names the setting in an error."""
    if value is None:
        return None
    if not isinstance(value, tuple):
        return (value,) * column_count
    if len(value) != column_count:
        raise ClapboardError(
            f"{label} has {len(value)} values for {column_count} columns. Give one, or one per column."
        )
    return value


def is_camera_key(feature: str) -> bool:
    """Return whether `feature` is a name that LeRobot treats as a camera."""
    return feature == "observation.image" or feature.startswith("observation.images.")


def get_default_method(feature: str) -> ResamplingMethod:
    """Return `previous` for an action, which is in effect until the next one, and `linear` for other features."""
    return "previous" if feature.startswith(ACTION) else "linear"
