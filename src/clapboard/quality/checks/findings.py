"""The result type of all checks, and the catalog of checks with the advice for each."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

from clapboard.common.text import format_truncated_list

Severity = Literal["error", "warning", "info"]
Evidence = Literal["metadata", "tables", "video", "recording"]
# Most severe first.
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
MAX_LISTED_ITEMS = 6


class CheckDefinition(NamedTuple):
    """The part of a dataset that a check reads, and how to fix what it finds."""

    evidence: Evidence
    advice: str
    # Replaces `advice` for a dataset that another tool wrote, which cannot be exported again from recordings.
    foreign_advice: str | None = None


_RESTORE_ADVICE = "Copy, download or export the dataset again."
_RECOMPUTE_ADVICE = "Export again, or run LeRobot's recompute_stats."
_FOREIGN_RECOMPUTE_ADVICE = "Run LeRobot's recompute_stats, or `clapboard import`, which writes a copy with new ones."
_REWRITE_ADVICE = "Download or convert the dataset again"
_WATCH_ADVICE = "Watch the episode, and drop it if it is unusable."
CHECKS = {
    "unreadable_metadata": CheckDefinition("metadata", _RESTORE_ADVICE),
    "counts": CheckDefinition("metadata", "Correct meta/info.json, or restore the missing episodes."),
    "episode_ranges": CheckDefinition(
        "metadata",
        "Export again: LeRobot locates rows and frames by these ranges.",
        f"{_REWRITE_ADVICE}: LeRobot locates rows and frames by these ranges.",
    ),
    "subtask_stages": CheckDefinition("metadata", "Export again.", "Run LeRobot's SARM annotation again."),
    "missing_subtasks": CheckDefinition(
        "metadata",
        "Add them in `clapboard review`, and export again. SARM learns zero progress from an episode without them.",
        "Annotate the episode, or drop it. SARM learns zero progress from an episode without subtasks.",
    ),
    "splits": CheckDefinition("metadata", "Correct `splits` in meta/info.json."),
    "features": CheckDefinition("metadata", "Check the features in the rig or the converter."),
    "untrainable": CheckDefinition("metadata", "Correct the feature's `shape` and `names` in meta/info.json."),
    "old_version": CheckDefinition("metadata", "To train with LeRobot, write a v3.0 copy with `clapboard import`."),
    "stray_files": CheckDefinition("metadata", "Move them out of the dataset, or list their episodes in the metadata."),
    "linked_files": CheckDefinition("metadata", "Copy the dataset with `cp -rL` before moving or sharing it."),
    "joint_names": CheckDefinition("metadata", "Name each joint once, in the same order in state and action."),
    "empty_task": CheckDefinition("metadata", "Give the episode an instruction: language policies read it."),
    "similar_tasks": CheckDefinition("metadata", "Use one spelling, or the two count as different tasks."),
    "unreadable_table": CheckDefinition("tables", _RESTORE_ADVICE),
    "subtask_column": CheckDefinition("tables", "Export again.", "Annotate the episode again."),
    "columns": CheckDefinition("tables", "Make the tables and the features of meta/info.json agree."),
    "row_count": CheckDefinition("tables", "Export again, or drop the episode.", "Drop the episode."),
    "indices": CheckDefinition(
        "tables",
        "Export again: LeRobot locates rows and tasks by these columns.",
        f"{_REWRITE_ADVICE}: LeRobot locates rows and tasks by these columns.",
    ),
    "timestamps": CheckDefinition(
        "tables",
        "Export again, so that timestamp is frame_index / fps.",
        "Correct `fps` in meta/info.json, or resample the rows in the converter.",
    ),
    "statistics": CheckDefinition("tables", _RECOMPUTE_ADVICE, _FOREIGN_RECOMPUTE_ADVICE),
    "episode_statistics": CheckDefinition(
        "tables", "Export again.", "Run `clapboard import`, which writes a copy with new ones."
    ),
    "relative_statistics": CheckDefinition(
        "tables", "Train with --policy.use_relative_actions=true and that --policy.chunk_size."
    ),
    "statistics_leak": CheckDefinition("tables", "Compute the statistics from the training episodes only."),
    "not_finite": CheckDefinition("tables", "Drop the episode: one such value makes the training loss NaN."),
    "spike": CheckDefinition("tables", "Look for a loose cable or a misread encoder. Drop the episode if it is large."),
    "jump": CheckDefinition("tables", "Look for lost rows or a reset, and split the episode there."),
    "wrapped_angle": CheckDefinition(
        "tables",
        "A policy sees a step of one turn at the seam. If that matters, move the joint's zero, "
        "or use `rotation: rot6d_rows` for a pose.",
    ),
    "saturation": CheckDefinition("tables", "Check the joint's limits and calibration."),
    "dead_dimension": CheckDefinition(
        "tables",
        "Check its sensor, or exclude it with `export --joints`.",
        "Check its sensor, or remove the column in the converter.",
    ),
    "idle": CheckDefinition(
        "tables",
        "Trim the take in `clapboard review`, or export with --max-pause, or a policy will learn to wait.",
        "Trim the episode, or a policy will learn to wait.",
    ),
    "mixed_units": CheckDefinition("tables", "Convert to one unit in the rig or the converter."),
    "joint_order": CheckDefinition("tables", "Select joints by name in the rig or the converter."),
    "not_following": CheckDefinition("tables", "Look for a collision, a stalled motor or a frozen encoder."),
    "action_timing": CheckDefinition("tables", "Check the action's timestamps and which topic it comes from."),
    "duration": CheckDefinition("tables", "Look for a missed or repeated pedal press."),
    "duplicate": CheckDefinition("tables", "Keep one of the two."),
    "split_leak": CheckDefinition("tables", "Keep one of the two, or the validation loss will be too low."),
    "unlike_its_task": CheckDefinition("tables", "Watch the episode, and correct its task or drop it."),
    "unreadable_video": CheckDefinition("video", _RESTORE_ADVICE),
    "video_format": CheckDefinition("video", "Correct the camera's entry in meta/info.json, or encode again."),
    "video_length": CheckDefinition(
        "video",
        "Export again, or drop the episode: frames and rows may be misaligned.",
        "Drop the episode: frames and rows may be misaligned.",
    ),
    "same_video": CheckDefinition("video", "Check that each camera has its own topic, and each episode its own video."),
    "black": CheckDefinition("video", f"Check the lens cap, the lighting and the exposure. {_WATCH_ADVICE}"),
    "blown_out": CheckDefinition("video", f"Lower the exposure. {_WATCH_ADVICE}"),
    "frozen": CheckDefinition("video", f"Check the camera's cable and USB bandwidth. {_WATCH_ADVICE}"),
    "blurred": CheckDefinition("video", f"Clean the lens and fix the focus. {_WATCH_ADVICE}"),
    "swapped_cameras": CheckDefinition(
        "video",
        "If all of a recording is swapped, run `clapboard correct RECORDING --swap-cameras A B` and export again. "
        "Name cameras by /dev/v4l/by-id.",
        "Exchange the two videos of the episode, or drop it.",
    ),
    "moved_camera": CheckDefinition(
        "video",
        "Move the camera back with the live view's overlay. Drop the episode unless the policy should see both views.",
        "Drop the episode unless the policy should see both views.",
    ),
    "picture_lag": CheckDefinition(
        "video",
        "Run `clapboard calibrate latency` or set latency_ms, and export again.",
        "Run the policy with the same camera delay, or shift the video by it in the converter.",
    ),
    "unrelated_pictures": CheckDefinition("video", "Check that the video belongs to this episode."),
    "edited": CheckDefinition("recording", "Export again to make the dataset match its recordings."),
    "latency_unknown": CheckDefinition("recording", "Run `clapboard calibrate latency`, or set its latency_ms."),
    "stand_in_pictures": CheckDefinition("recording", "Run `clapboard inspect` on the recording to see what was lost."),
    "failed_take": CheckDefinition("recording", "Export without --keep-failed for imitation learning."),
}


@dataclass(frozen=True)
class FindingSource:
    """The take that an episode of a Clapboard export comes from. Its fields are keys of `clapboard check --json`."""

    # The name of the recording's directory or file.
    recording: str
    take: int
    # Identifies the take for `clapboard drop`. Unlike an episode index, it remains valid when other takes are dropped.
    take_id: str
    # Seconds from the recording's first message to the episode's start.
    start_s: float

    @property
    def label(self) -> str:
        """The source as text, such as "day1, take 3 at 41.2 s"."""
        return f"{self.recording}, take {self.take} at {self.start_s:.1f} s"


@dataclass(frozen=True)
class Finding:
    """One defect that a check found. Its fields, but for `cause_advice`, are keys of `clapboard check --json`."""

    # A key of CHECKS.
    check: str
    severity: Severity
    message: str
    feature: str | None = None
    # Seconds from the episode's first row. `time_s` is None for the whole episode, and `end_s` for an instant.
    time_s: float | None = None
    end_s: float | None = None
    # The `episode_index` in the dataset's metadata, or None for the whole dataset.
    episode: int | None = None
    # The affected columns of `feature`, if the check identifies any.
    joints: tuple[str, ...] = ()
    # Replaces the check's general advice, if the finding has a more specific cause.
    cause_advice: str | None = None
    # None for the whole dataset, and if no sidecar describes the episode.
    source: FindingSource | None = None
    # A shell command that drops the episode or fixes the defect, or None if there is none.
    command: str | None = None

    @property
    def evidence(self) -> Evidence:
        """The part of the dataset that the check read."""
        return CHECKS[self.check].evidence

    @property
    def advice(self) -> str:
        """How to fix the defect."""
        return self.cause_advice or CHECKS[self.check].advice

    @property
    def time_label(self) -> str:
        """The time or time range as text, or "" if the finding has no time."""
        if self.time_s is None:
            return ""
        return f"{self.time_s:.2f} s" if self.end_s is None else f"{self.time_s:.1f}–{self.end_s:.1f} s"

    def to_json(self) -> dict[str, Any]:
        """Return the finding as a JSON-compatible dict, with times rounded to milliseconds."""
        times = {"time_s": self.time_s, "end_s": self.end_s}
        rounded = {key: round(float(seconds), 3) for key, seconds in times.items() if seconds is not None}
        fields = {key: value for key, value in asdict(self).items() if key != "cause_advice"}
        return {"episode": self.episode, **fields, **rounded, "evidence": self.evidence, "advice": self.advice}


def assign_episode(episode: int, findings: Iterable[Finding]) -> list[Finding]:
    """Return copies of `findings` that refer to the episode whose `episode_index` is `episode`."""
    return [replace(finding, episode=episode) for finding in findings]


def assign_foreign_advice(findings: Iterable[Finding]) -> list[Finding]:
    """Return copies of `findings` with the advice for a dataset that Clapboard did not export."""
    return [
        replace(finding, cause_advice=finding.cause_advice or CHECKS[finding.check].foreign_advice)
        for finding in findings
    ]


def group_by_check(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group `findings` by severity, check and advice, with the most severe groups first."""
    groups: dict[tuple[int, str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((SEVERITIES.index(finding.severity), finding.check, finding.advice), []).append(finding)
    return [groups[key] for key in sorted(groups)]


def format_list(items: Iterable[object]) -> str:
    """Join `items` for a finding's message, truncated to MAX_LISTED_ITEMS."""
    return format_truncated_list(items, MAX_LISTED_ITEMS)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the matching number: "1 row", "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
