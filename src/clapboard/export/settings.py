"""The options of an export."""

from dataclasses import dataclass, field
from pathlib import Path

from clapboard.common.limits import MAX_CHUNK_SIZE
from clapboard.dataset.model import Codec, DatasetFormat
from clapboard.dataset.policies import POLICIES
from clapboard.dataset.splits import SplitUnit
from clapboard.episodes.settings import AcceptanceRules, SegmentationSettings
from clapboard.errors import ClapboardError
from clapboard.quality.checks.finding_filter import FindingFilter
from clapboard.rig.timing import Timing

MAX_FPS = 1000
DEFAULT_RELATIVE_POLICY = "pi05"


@dataclass(frozen=True)
class ExportSettings:
    """The options of `clapboard export`. A value of None comes from the rig, the reference dataset or the default.

    Contradictory options raise ClapboardError. Shard manifests store these fields by name, so renaming one requires a
    new SHARD_FORMAT_VERSION.
    """

    output_directory: Path | None = None
    # A path or the name of a shipped rig, which overrides the rig embedded in each recording.
    rig: str | None = None
    # Directories of .msg files, for message types whose definitions a bag lacks.
    message_directories: tuple[Path, ...] = ()
    fps: float | None = None
    timing: Timing | None = None
    segmentation: SegmentationSettings = field(default_factory=SegmentationSettings)
    acceptance: AcceptanceRules = field(default_factory=AcceptanceRules)
    # Exclude each take that has an episode with a matching finding.
    finding_filter: FindingFilter = field(default_factory=FindingFilter)
    # Evaluate the takes that `clapboard drop` removed like any other.
    restore_dropped: bool = False

    format: DatasetFormat | None = None
    codec: Codec | None = None
    include_depth: bool = False
    # Add next.done, next.success and next.reward.
    include_outcomes: bool = False
    # Names or wildcard patterns of the state and action columns to export. Empty exports all.
    joints: tuple[str, ...] = ()
    # The dataset to match, so that LeRobot can merge the two (`--like`).
    reference_directory: Path | None = None
    policy: str | None = None
    # Store the statistics of relative actions in chunks of this many rows. 0 stores those of absolute actions, and None
    # keeps the choice of the existing dataset.
    relative_chunk_size: int | None = None
    # None keeps the split of the existing dataset.
    validation_fraction: float | None = None
    split_unit: SplitUnit | None = None
    hold_out_tasks: tuple[str, ...] = ()

    append: bool = False
    replace: bool = False
    # Derive the episodes of the given recordings again under these options, instead of retaining them.
    reapply: bool = False
    # Derive them again under their stored options, with the latencies that are measured now (`record --export`).
    remeasure_latency: bool = False
    # Names or wildcard patterns of the features that mean the same in all rigs, however those convert them.
    equivalent_features: tuple[str, ...] = ()
    worker_count: int | None = None
    ray_address: str | None = None
    # Overrides the user's cache of encoded video.
    video_cache_directory: Path | None = None

    def __post_init__(self) -> None:
        if self.append and self.replace:
            raise ClapboardError("--append keeps the dataset in --out, and --replace deletes it.", "Give only one.")
        if self.reapply and self.replace:
            raise ClapboardError("--reapply updates the dataset in --out, and --replace deletes it.", "Give only one.")
        if self.fps is not None and not 0 < self.fps <= MAX_FPS:
            raise ClapboardError(f"--fps is {self.fps:g}, and must be above 0 and at most {MAX_FPS}.")
        if self.has_split_datasets and self.format not in (None, "lerobot-v2.1"):
            raise ClapboardError(f"--policy {self.policy} writes LeRobot v2.1, not {self.format}.", "Omit --format.")
        if self.relative_chunk_size:
            self._validate_relative_actions(self.relative_chunk_size)
        lerobot_options = {
            "--policy": self.policy,
            "--like": self.reference_directory,
            "--codec": self.codec,
            "--ray": self.ray_address,
        }
        for option, value in lerobot_options.items():
            if value and not self.has_video:
                raise ClapboardError(f"{option} is for LeRobot datasets, not --format {self.format}.", "Omit one.")

    def _validate_relative_actions(self, chunk_size: int) -> None:
        """Raise if `chunk_size` is out of range, or the format or policy does not support relative actions."""
        if not 2 <= chunk_size <= MAX_CHUNK_SIZE:
            raise ClapboardError(f"--relative-actions is {chunk_size}, and must be 0 or from 2 to {MAX_CHUNK_SIZE}.")
        policy_names = [name for name, policy in POLICIES.items() if policy.supports_relative_actions]
        if self.output_format != "lerobot" or self.policy not in (None, *policy_names):
            raise ClapboardError(
                f"Statistics of relative actions, in chunks of {chunk_size} rows, suit only LeRobot v3.0 datasets for "
                f"{' or '.join(policy_names)}.",
                "Change --policy and --format, or store absolute statistics with --relative-actions 0.",
            )

    @property
    def target_policy(self) -> str | None:
        """The policy that the dataset must suit. Relative actions imply one that supports them."""
        return self.policy or (DEFAULT_RELATIVE_POLICY if self.relative_chunk_size else None)

    @property
    def has_split_datasets(self) -> bool:
        """Whether the output is a training and a validation dataset, in train/ and val/."""
        return self.policy in POLICIES and POLICIES[self.policy].requires_split_datasets

    @property
    def output_format(self) -> str:
        """The format to write: a `DatasetFormat`, or "openpi" for a pair of v2.1 datasets."""
        return "openpi" if self.has_split_datasets else self.format or "lerobot"

    @property
    def has_video(self) -> bool:
        """Whether the output format stores images as video files."""
        return self.output_format not in ("hdf5", "npz")
