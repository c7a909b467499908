"""Selects episodes by their findings, for the commands that exclude them."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from clapboard.common.progress import Progress
from clapboard.errors import ClapboardError, format_choices
from clapboard.quality.checks.findings import CHECKS, SEVERITIES, Finding, Severity


@dataclass(frozen=True)
class FlaggedEpisodes:
    """The findings that match a `FindingFilter`."""

    # By index in `Dataset.entries`, the findings as text for the user.
    reasons: dict[int, str]
    # One for each finding about the whole dataset, which flags no episode.
    warnings: list[str]


@dataclass(frozen=True)
class FindingFilter:
    """Matches the findings of `checks`, and those of `severity` or worse. An unknown check raises ClapboardError."""

    checks: tuple[str, ...] = ()
    severity: Severity | None = None

    def __post_init__(self) -> None:
        for check in self.checks:
            if check not in CHECKS:
                raise ClapboardError(f"No check has the id '{check}'.", format_choices(check, sorted(CHECKS), "ids"))

    def __bool__(self) -> bool:
        return bool(self.checks or self.severity)

    def matches_finding(self, finding: Finding) -> bool:
        """Return whether `finding` is of one of `checks`, or at least as severe as `severity`."""
        # `split_leak` replaces `duplicate` if the two episodes are in different splits.
        if finding.check in self.checks or (finding.check == "split_leak" and "duplicate" in self.checks):
            return True
        return self.severity is not None and SEVERITIES.index(finding.severity) <= SEVERITIES.index(self.severity)

    def find_episodes(self, dataset_directory: Path, worker_count: int | None, progress: Progress) -> FlaggedEpisodes:
        """Run `clapboard check` on the LeRobot dataset in `dataset_directory`, and return the matching findings."""
        # The checks are slow to import, and most exports run none.
        from clapboard.quality.checks.runner import DecodeMode, check_dataset

        needs_video = self.severity or any(CHECKS[check].evidence == "video" for check in self.checks)
        decode_mode: DecodeMode = "all" if "unreadable_video" in self.checks else "sampled" if needs_video else "none"
        result = check_dataset(dataset_directory, decode_mode, worker_count, progress)
        descriptions = defaultdict(list)
        for index, findings in enumerate(result.group_by_episode()):
            for finding in filter(self.matches_finding, findings):
                descriptions[index].append(f"{finding.check} ({finding.severity}): {finding.message}")
        warnings = [
            f"{finding.check} concerns the whole dataset, and excludes no episode: {finding.message}"
            for finding in result.findings
            if finding.episode is None and self.matches_finding(finding)
        ]
        return FlaggedEpisodes({index: " ".join(texts) for index, texts in descriptions.items()}, warnings)


def parse_finding_filter(check_lists: list[str] | None, severity: Severity | None) -> FindingFilter:
    """Return the filter of a command line. Each of `check_lists` has one or more ids, separated by commas."""
    return FindingFilter(tuple(check.strip() for text in check_lists or () for check in text.split(",")), severity)
