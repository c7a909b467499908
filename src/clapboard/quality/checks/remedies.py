"""Gives each finding the take that it comes from, and a shell command that drops its episode or fixes it."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

from clapboard.dataset.lerobot.reader import Dataset
from clapboard.errors import ClapboardError
from clapboard.quality.checks.findings import Finding, FindingSource

# `clapboard import` computes or omits the files that these checks concern.
REWRITABLE_CHECKS = {
    "statistics",
    "episode_statistics",
    "statistics_leak",
    "old_version",
    "stray_files",
    "linked_files",
}
# An episode with such an error cannot be copied, so every command must exclude it.
CORRUPTION_CHECKS = {"unreadable_table", "unreadable_video", "video_length", "video_format", "row_count", "columns"}
# No command can read a dataset that has such an error as a whole.
BLOCKING_CHECKS = {"unreadable_metadata", "episode_ranges", "features", *CORRUPTION_CHECKS}


def assign_remedies(findings: Sequence[Finding], dataset: Dataset, base_directory: Path | None = None) -> list[Finding]:
    """Return copies of the `findings` of `dataset` with their `source` and `command`, where those exist.

    An unedited export gets `clapboard drop`. Any other dataset is never modified, and gets `clapboard import`.
    The commands have paths relative to `base_directory`, or the dataset's path as it was given if that is None.
    """
    sources = _read_sources(dataset)
    errors = [finding for finding in findings if finding.severity == "error"]
    is_readable = not any(error.episode is None and error.check in BLOCKING_CHECKS for error in errors)
    corruption_checks = {error.check for error in errors} & CORRUPTION_CHECKS
    is_droppable = (
        (dataset.directory / "meta/clapboard/manifest.json").is_file()
        and not corruption_checks
        and all(finding.check != "edited" for finding in findings)
    )
    take_count = len({source.take_id for source in sources.values()})
    episodes_by_check = defaultdict(set)
    for finding in findings:
        episodes_by_check[finding.check].add(finding.episode)

    @cache
    def select_import_command(*requested_checks: str) -> str | None:
        checks = corruption_checks.union(requested_checks)
        excluded_episodes = {episode for check in checks for episode in episodes_by_check[check]} - {None}
        if len(excluded_episodes) >= len(dataset):
            return None
        return _format_command(_list_import_arguments(dataset.directory, checks), base_directory)

    def select_command(finding: Finding) -> str | None:
        if is_readable and finding.check in REWRITABLE_CHECKS:
            return select_import_command()
        if not is_readable or finding.episode is None:
            return None
        if is_droppable and (source := sources.get(finding.episode)):
            return (
                _format_command(["drop", dataset.directory, source.take_id], base_directory) if take_count > 1 else None
            )
        return select_import_command(finding.check)

    return [
        replace(finding, source=sources.get(finding.episode), command=select_command(finding)) for finding in findings
    ]


def _read_sources(dataset: Dataset) -> dict[int | None, FindingSource]:
    """Return the source of each episode by `episode_index`. It is empty unless a sidecar describes these episodes."""
    # Most datasets have no sidecar, and reading one imports pydantic. An openpi export has it in the parent directory.
    directory = dataset.directory.resolve()
    if not (_has_sidecar(directory) or _has_sidecar(directory.parent)):
        return {}
    from clapboard.dataset.sidecar.model import read_episode_sources

    try:
        records = read_episode_sources(directory)
    except ClapboardError:
        # `check_provenance` reports a corrupt sidecar.
        return {}
    if [record.length for _, record in records] != [entry.length for entry in dataset.entries]:
        return {}
    return {
        entry.index: FindingSource(
            recording.name, record.take_number, record.format_take_id(recording), round(max(record.start_s, 0), 3)
        )
        for entry, (recording, record) in zip(dataset.entries, records, strict=True)
    }


def _has_sidecar(directory: Path) -> bool:
    return (directory / "meta/clapboard.json").is_file()


def _list_import_arguments(dataset_directory: Path, excluded_checks: Iterable[str]) -> list[str | Path]:
    """Return the arguments that copy the dataset to an unused sibling, without the episodes of `excluded_checks`."""
    checks, directory = sorted(excluded_checks), dataset_directory
    # A directory that is added to an openpi export counts as an edit of it.
    if _has_sidecar(parent := directory.resolve().parent):
        directory = parent.with_name(f"{parent.name}-{directory.resolve().name}")
    elif directory.name in ("", ".."):
        directory = directory.resolve()
    name = f"{directory.name}-without-{'-'.join(checks)}" if checks else f"{directory.name}-rewritten"
    candidates = (directory.with_name(f"{name}-{number}" if number > 1 else name) for number in count(1))
    output_directory = next(path for path in candidates if not path.exists())
    if not dataset_directory.is_absolute() and output_directory.is_absolute():
        # Reports are shared, so a command reveals no more of a path than the user gave.
        output_directory = Path(os.path.relpath(output_directory))
    options = ["--exclude-finding", ",".join(checks)] if checks else []
    # Failed episodes have a finding of their own.
    return ["import", dataset_directory, "--out", output_directory, "--keep-failed", *options]


def _format_command(arguments: Sequence[str | Path], base_directory: Path | None) -> str:
    """Return the shell-quoted `clapboard` command with `arguments`, with paths relative to `base_directory`."""

    def format_path(path: Path) -> str:
        text = os.path.relpath(path.resolve(), base_directory) if base_directory else str(path)
        # A leading dash would make it an option.
        return f"./{text}" if text.startswith("-") else text

    return shlex.join(["clapboard", *(format_path(word) if isinstance(word, Path) else word for word in arguments)])
