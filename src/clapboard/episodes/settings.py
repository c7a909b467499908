"""Command-line settings that control segmentation, and which takes are accepted."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from clapboard.common.files.user_files import get_error_key_path
from clapboard.errors import ClapboardError
from clapboard.rig.episodes import SegmentationConfig, SegmentationMode

OnGap = Literal["skip", "split"]
PolicyTakes = Literal["exclude", "include", "corrections"]


@dataclass(frozen=True)
class SegmentationSettings:
    """Overrides for the rig's `episodes` section. A field that is None keeps the rig's value."""

    segment: SegmentationMode | None = None
    annotations: Path | None = None
    # The task of takes that have none.
    task: str | None = None
    pre_roll_s: float | None = None
    post_roll_s: float | None = None
    min_length_s: float | None = None
    max_length_s: float | None = None
    trim_idle: bool | None = None
    max_pause_s: float | None = None
    idle_threshold: float | None = None
    idle_rest_s: float | None = None
    # False ignores the recording's corrections file.
    corrections: bool = True

    def apply_to(self, config: SegmentationConfig) -> SegmentationConfig:
        """Return `config` with these overrides. Raises ClapboardError if the result is invalid."""
        values = {key: value for key, value in vars(self).items() if value is not None}
        idle_overrides = {key.removeprefix("idle_"): value for key, value in values.items() if key.startswith("idle_")}
        overrides = {key: value for key, value in values.items() if key in SegmentationConfig.model_fields}
        if not overrides and not idle_overrides:
            return config
        merged = {**dict(config), **overrides, "idle": {**dict(config.idle), **idle_overrides}}
        try:
            return SegmentationConfig.model_validate(merged)
        except ValidationError as error:
            detail = error.errors()[0]
            name = "_".join(map(str, get_error_key_path(detail)))
            raise ClapboardError(f"The setting {name} is invalid: {detail['msg']}.") from None


@dataclass(frozen=True)
class AcceptanceRules:
    """Options that decide which takes become episodes."""

    # Whether a take with a gap is excluded entirely, or split into the spans between its gaps.
    on_gap: OnGap = "skip"
    keep_failed: bool = False
    # Metadata key (operator, robot_id, note) -> the accepted values, in which `*` is a wildcard.
    metadata_filters: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # What becomes of a take in which a policy had control. With `corrections`, each interval in which the operator had
    # control becomes an episode. None excludes such takes too, but leaves those that a dataset already has.
    policy_takes: PolicyTakes | None = None
