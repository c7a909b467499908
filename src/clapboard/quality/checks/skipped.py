"""The checks that could not run, and why. Without this record, a skipped check would look like one that passed."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from clapboard.dataset.lerobot.reader import Dataset
from clapboard.quality.checks.findings import CHECKS, Evidence, format_list

# The checks of an episode's state and action against those of the others.
TRACKING_CHECKS = ("not_following", "action_timing", "duplicate", "split_leak", "unlike_its_task")
MOTION_CHECKS = ("spike", "jump", "saturation", "idle", "mixed_units", *TRACKING_CHECKS)
# The video checks that decode no frame, and those that compare frames with the joints.
VIDEO_FILE_CHECKS = ("unreadable_video", "video_format", "video_length", "same_video")
VIDEO_MOTION_CHECKS = ("frozen", "picture_lag", "unrelated_pictures")


@dataclass(frozen=True)
class SkippedChecks:
    """Checks that did not run, or not in full, for one reason. Its fields are keys of `clapboard check --json`."""

    # Keys of CHECKS, all with the same evidence.
    checks: tuple[str, ...]
    reason: str
    # The `episode_index` of each affected episode, or None for the whole dataset.
    episodes: tuple[int, ...] | None = None

    @property
    def evidence(self) -> Evidence:
        """The part of the dataset that the checks would have read."""
        return CHECKS[self.checks[0]].evidence

    @property
    def scope_label(self) -> str:
        """The affected episodes as text."""
        if self.episodes is None:
            return "the whole dataset"
        return f"episode{'' if len(self.episodes) == 1 else 's'} {format_list(self.episodes)}"

    def to_json(self) -> dict[str, Any]:
        """Return the entry as a JSON-compatible dict."""
        return {"evidence": self.evidence, **asdict(self)}


def list_checks(evidence: Evidence, excluded: Collection[str] = ()) -> tuple[str, ...]:
    """Return the keys of CHECKS that read `evidence`, except those in `excluded`."""
    return tuple(name for name, check in CHECKS.items() if check.evidence == evidence and name not in excluded)


def iter_skipped(
    dataset: Dataset, indices: Iterable[int], checks: tuple[str, ...], reason: str
) -> Iterator[SkippedChecks]:
    """Yield one entry for the episodes at `indices` of `dataset.entries`, or nothing if there are none."""
    if episodes := tuple(dataset.entries[index].index for index in sorted(indices)):
        yield SkippedChecks(checks, reason, None if len(episodes) == len(dataset) else episodes)
